"""Holds more numbers than fit in memory."""

import os
import tempfile
import threading
import weakref

import numpy as np

from genobeam.arrays import Array, Ints
from genobeam.kernels import kernel


class Shelves:
    """Numbered piles of int64, which any thread may add to."""

    def __init__(self, count: int, on_disk: bool) -> None:
        self.count, self._lock, self._file = count, threading.Lock(), None
        self._parts: list[tuple[Ints | int, Ints]] = []
        """Numbers in the order of their shelves, or their place in the file, and the edges."""
        if on_disk:
            self._file = tempfile.TemporaryFile(prefix="genobeam-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def add(self, numbers: Ints, shelf: Array) -> None:
        """Puts each number on its shelf."""
        numbers, edges = _by_shelf(numbers, shelf, self.count)
        with self._lock:
            self._parts.append((self._file.tell() if self._file else numbers, edges))
            if self._file:
                self._file.write(numbers.data)
                self._file.flush()

    def __getitem__(self, shelf: int) -> Ints:
        """Returns a shelf, and not always a copy. What one call added to it stays in order."""
        found = []
        for part, edges in self._parts:
            low, high = edges[shelf : shelf + 2].tolist()
            if high > low and not isinstance(part, int):
                found.append(part[low:high])
            elif high > low and self._file:
                content = os.pread(self._file.fileno(), 8 * (high - low), int(part) + 8 * low)
                found.append(np.frombuffer(content, np.int64))
        if len(found) == 1 and not self._file:
            return found[0]
        return np.concatenate([np.zeros(0, np.int64), *found])


@kernel
def _by_shelf(numbers: Ints, shelf: Array, count: int) -> tuple[Ints, Ints]:
    """Sorts numbers by their shelves, and returns them with the edges of the shelves."""
    edges = np.zeros(count + 2, np.int64)
    for own in shelf:
        edges[own + 2] += 1
    for at in range(2, count + 2):
        edges[at] += edges[at - 1]
    placed = np.empty_like(numbers)
    for at in range(len(numbers)):
        placed[edges[shelf[at] + 1]] = numbers[at]
        edges[shelf[at] + 1] += 1
    return placed, edges[:-1]
