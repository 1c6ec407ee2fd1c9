"""Reads many byte ranges of one file, in few requests."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from genobeam import storage
from genobeam.arrays import Ints
from genobeam.storage.threads import in_threads

ReadRanges: TypeAlias = Callable[[Ints, Ints], list[memoryview]]
"""Takes starts and ends. A range that passes the end of the file comes back short."""

_LOCAL_GAP = 1 << 12
_REMOTE_GAP = 1 << 18
"""Ranges this close are fetched together, with the bytes between them."""


@contextmanager
def open_ranges(path: str) -> Iterator[ReadRanges]:
    if storage.is_remote(path):

        def download(spans: list[tuple[int, int]]) -> list[bytes]:
            return list(in_threads(lambda span: storage.read(path, *span), spans))

        yield lambda starts, ends: _read(download, starts, ends, _REMOTE_GAP)
        return
    with storage.open_read(path) as file:

        def read(spans: list[tuple[int, int]]) -> list[bytes]:
            return [os.pread(file.fileno(), size, start) for start, size in spans]

        yield lambda starts, ends: _read(read, starts, ends, _LOCAL_GAP)


def _read(
    fetch: Callable[[list[tuple[int, int]]], list[bytes]], starts: Ints, ends: Ints, gap: int
) -> list[memoryview]:
    if not len(starts):
        return []
    between = starts[1:] - ends[:-1]
    cuts = [0, *(np.flatnonzero((between < 0) | (between > gap)) + 1).tolist(), len(starts)]
    lows, highs, groups = starts.tolist(), ends.tolist(), list(pairwise(cuts))
    fetched = fetch([(lows[first], highs[last - 1] - lows[first]) for first, last in groups])
    pieces = []
    for (first, last), content in zip(groups, fetched, strict=True):
        data, origin = memoryview(content), lows[first]
        pieces += [data[lows[at] - origin : highs[at] - origin] for at in range(first, last)]
    return pieces
