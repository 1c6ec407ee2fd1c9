"""What a local build does to its machine and shows on its terminal, when nothing goes wrong."""

import os
import pty
import re
import select
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from faults.processes import PATIENCE, VALIDATE, WRITE, Run, stamps, tree, wait_for

PROXIES = ("http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY")


def sockets(run):
    found = set()
    for process in run.family():
        with suppress(psutil.Error):
            found |= {(s.status, s.laddr, s.raddr) for s in process.net_connections("inet")}
    return found


@pytest.fixture(scope="module")
def observed(job, tmp_path_factory):
    """One build on two workers, by an interpreter with an awkward path, behind a proxy."""
    folder = tmp_path_factory.mktemp("observed")
    out, prefix = folder / "my dataset", folder / "Ann's python env"
    prefix.symlink_to(sys.prefix)
    python = prefix / Path(sys.executable).relative_to(sys.prefix)
    command = [python, *job.command(out, workers=2)[1:], "--runner", "DirectRunner"]
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        env = dict.fromkeys(PROXIES, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        env |= dict.fromkeys(("no_proxy", "NO_PROXY"), "")
        run = Run(folder / "run", command, env, write=WRITE, validate=VALIDATE)
        try:
            run.reach("write", 2)
            programs, seen = [process.cmdline()[0] for process in run.family()], sockets(run)
            run.open("write")
            run.reach("validate")
            wait_for(lambda: len(run.family()) == 2)  # the writers have ended
            seen |= sockets(run)
            run.open("validate")
            deadline = time.monotonic() + PATIENCE
            while run.process.poll() is None and time.monotonic() < deadline:
                seen |= sockets(run)
                time.sleep(0.1)
            assert run.process.poll() == 0, run.err
            left = run.family()
        finally:
            run.kill()
        proxied = bool(select.select([proxy], [], [], 0)[0])
    return SimpleNamespace(
        run=run, out=out, python=python, programs=programs, sockets=seen, proxied=proxied, left=left
    )


def test_shards_are_the_same_at_one_and_two_workers_and_across_runs(observed, job, unbroken, out):
    assert tree(observed.out) == unbroken
    assert job.build(out) == unbroken


def test_the_shards_are_shared_among_the_workers(observed):
    writers = [pid for pid, text in observed.run.logged("os.rename") if text.endswith(".tfr")]
    assert (len(writers), len(set(writers))) == (12, 2)
    assert observed.run.process.pid not in writers


def test_no_worker_imports_beam(observed):
    importers = {pid for pid, module in observed.run.logged("import") if module == "apache_beam"}
    assert importers == {observed.run.process.pid}


def test_an_interpreter_path_with_a_space_works(observed):
    assert observed.programs == [str(observed.python)] * 4
    assert observed.left == []


def test_a_local_build_opens_no_port_and_connects_to_nothing(observed):
    assert observed.sockets == set()
    assert not observed.proxied
    for event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        assert observed.run.logged(event) == []


def test_standard_error_has_plain_lines_of_progress_and_no_library_noise(observed):
    lines = observed.run.err.splitlines()
    progress = re.compile(r"(Binning tracks|Writing|Validating): \d+% \(\d+ of 468\)")
    assert [line for line in lines if not progress.fullmatch(line)] == []
    assert {"Writing: 100% (468 of 468)", "Validating: 100% (468 of 468)"} <= set(lines)


def test_a_terminal_gets_a_live_bar_and_its_cursor_back(job, out, start):
    screen, terminal = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    run = start(job.command(out), env=env, stderr=terminal, write=WRITE)
    shown = bytearray()

    def shows(pattern):
        while select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 1 << 16))
        plain = re.sub(r"\x1b\[[\d;]*m", "", shown.decode(errors="ignore"))
        return re.search(pattern, plain, re.DOTALL)

    run.reach("write")
    wait_for(lambda: shows(r"\x1b\[\?25l.*Writing +[━╸╺]{10,} +\d\d% +\d+/468"))
    run.process.terminate()
    run.open("write")
    wait_for(lambda: shows(r"\x1b\[\?25h.*Stopped\. Run the same command"))
    assert not shows(r"Writing: ")
    os.close(terminal)
    os.close(screen)


def test_a_rerun_changes_no_file_and_loads_neither_beam_nor_tensorflow(job, out, start):
    job.build(out)
    before = stamps(out)
    run = start(job.command(out, workers=2))

    assert (run.wait(), run.err) == (0, "")
    assert "is up to date" in run.out
    assert stamps(out) == before
    pids, modules = map(set, zip(*run.logged("import"), strict=True))
    assert pids == {run.process.pid}
    assert "pydantic" in modules
    assert not modules & {"apache_beam", "tensorflow", "grpc"}


def test_a_second_run_exits_75_and_a_dead_runs_lock_does_not_block(job, unbroken, out, start, cli):
    first = start(job.command(out), write=WRITE)
    first.reach("write")
    before = stamps(out)
    second = start(job.command(out))
    busy = f"Error: Another run is writing to {out}. Wait for it to end.\n"
    assert (second.wait(), second.err) == (75, busy)
    assert cli(*job.words(out, seed=5), "--overwrite") == (75, "", busy)
    assert stamps(out) == before

    first.kill()
    assert list((out / ".genobeam/lock").iterdir())
    assert job.build(out) == unbroken
