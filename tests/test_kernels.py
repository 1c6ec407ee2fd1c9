"""Kernels load late, are cached wherever something can be written, and are checked in tests."""

import os
import subprocess
import sys

import numpy as np
import pytest

from genobeam.kernels import kernel

SCRIPT = """
import sys
import numpy as np
from genobeam.kernels import kernel

@kernel
def double(value):
    return 2 * value

@kernel
def total(values):
    found = 0
    for value in values:
        found += double(value)
    return found

assert "numba" not in sys.modules
print(total(np.arange(5, dtype=sys.argv[1])), len(total._compiled.stats.cache_hits))
"""


def start(folder, dtype="int64", **environment):
    inherited = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
    command = [sys.executable, folder / "loops.py", dtype]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=inherited | environment)


def test_workers_that_start_at_once_compile_each_kernel_once(tmp_path):
    (tmp_path / "loops.py").write_text(SCRIPT)
    workers = [start(tmp_path, dtype) for dtype in ("int64", "float32") * 2]
    printed = sorted(worker.communicate()[0] for worker in workers)
    assert printed == ["20 0\n", "20 1\n", "20.0 0\n", "20.0 1\n"]


def test_a_read_only_install_with_no_home_uses_the_cache(tmp_path, cache):
    (tmp_path / "loops.py").write_text(SCRIPT)
    blocked = tmp_path / "__pycache__"
    blocked.touch()  # not even root can make a folder where a file is
    runs = [start(tmp_path, XDG_CACHE_HOME=str(blocked)).communicate()[0] for _ in range(2)]
    assert runs == ["20 0\n", "20 1\n"]
    assert list(cache.rglob("*total*.nbc"))


@kernel
def item(values, at):
    return values[at]


def test_the_tests_check_bounds():
    with pytest.raises(IndexError):
        item(np.arange(3), 3)


def test_threads_may_all_call_their_first_kernel_at_once():
    script = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import numba, numpy as np
from genobeam.arrays import connected

def call(_):
    together.wait()
    return connected(2, np.array([0]), np.array([1])).tolist()

sys.setswitchinterval(1e-6)
together = threading.Barrier(16)
assert list(ThreadPoolExecutor(16).map(call, range(16))) == [[0, 0]] * 16
"""
    subprocess.run([sys.executable, "-c", script], check=True)
