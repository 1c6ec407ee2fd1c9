"""Counts the cores that this process may use, and spreads work over them."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def usable_cores() -> int:
    """Returns the cores that an affinity mask and a container's quota leave this process."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def on_all_cores(
    function: Callable[[T], R], items: Iterable[T], most_threads: int = 8, ahead: int = 2
) -> Iterator[R]:
    """Yields a function's results in order. Each thread works up to `ahead` items in advance."""
    threads = min(usable_cores(), most_threads)
    begun: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            begun.append(pool.submit(function, item))
            if len(begun) > ahead * threads:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
