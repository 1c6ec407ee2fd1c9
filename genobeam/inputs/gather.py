"""Reads many stretches of bases from FASTA files, in one compiled loop that calls the C library.

It does not map the files, whose pages would then count as the memory of every worker.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from genobeam.arrays import Array, Ints
from genobeam.kernels import CFunction, kernel

_BUFFER = 1 << 17
_WORTH_READING = 2048
"""A gap of fewer bytes between two stretches costs less to read than another call does."""
_NEWLINE, _READ_ONLY = ord("\n"), os.O_RDONLY | os.O_CLOEXEC

_open: Any = CFunction("open", "intc", "voidptr", "intc")
_pread: Any = CFunction("pread", "intp", "intc", "voidptr", "intp", "int64")
_close: Any = CFunction("close", "intc", "intc")


def as_c_strings(paths: Sequence[str]) -> Array:
    """Returns paths as the rows of bytes that `gather` takes."""
    return np.array([os.fsencode(path) + b"\0\0" for path in paths])[:, None].view(np.uint8)


@kernel
def gather(paths: Array, stretches: Ints, letters: Array) -> int:
    """Fills `letters`, with one file open at a time. Returns a file that did not fit, or -1.

    Args:
        paths: From `as_c_strings`.
        stretches: A row for each, in the order of the files and their bytes: its file, its record's
            offset and line width, its start and end in the record, and its place in `letters`.
        letters: Receives the bases.
    """
    buffer, opened, descriptor = np.empty(_BUFFER, np.uint8), -1, -1
    low = high = 0  # the bytes of the file that the buffer holds
    for at in range(len(stretches)):
        file, offset, width, base, end, place = stretches[at]
        if file != opened:
            if descriptor >= 0:
                _close(descriptor)
            opened, descriptor, high = file, _open(paths[file].ctypes, _READ_ONLY), 0
        byte, left = offset + base + base // width, width - base % width
        while base < end:
            if not low <= byte < high:
                last = byte
                for near in range(at, len(stretches)):
                    its_file, origin, line, first, stop, _ = stretches[near]
                    is_far = origin + first + first // line > last + _WORTH_READING
                    if its_file != file or is_far or last > byte + _BUFFER:
                        break
                    last = max(last, origin + stop + stop // line)
                low = byte
                high = byte + _pread(descriptor, buffer.ctypes, min(last - byte, _BUFFER), byte)
            if high <= byte or (not left and buffer[byte - low] != _NEWLINE):
                _close(descriptor)
                return int(file)
            if not left:
                byte, left = byte + 1, width
                continue
            count = min(left, end - base, high - byte)
            source, target = np.uint64(byte - low), np.uint64(place)
            for step in range(np.uint64(count)):
                letters[target + step] = buffer[source + step]
            base, byte, place, left = base + count, byte + count, place + count, left - count
    if descriptor >= 0:
        _close(descriptor)
    return -1
