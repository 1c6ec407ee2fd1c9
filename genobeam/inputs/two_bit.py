"""A genome in UCSC's 2bit format, read as the FASTA that it stands for.

py2bit is not used, since it reads only one of the format's two byte orders.
"""

import io
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from genobeam import storage
from genobeam.core.arrays import Bools, Ints
from genobeam.core.spans import Spans
from genobeam.errors import InputError
from genobeam.inputs.text import TextFile
from genobeam.inputs.unpacking import BLOCK

_BYTE_ORDERS = {b"\x43\x27\x41\x1a": "<", b"\x1a\x41\x27\x43": ">"}
_STRETCH = 16 * BLOCK
_LETTERS = np.frombuffer(b"TCAG", np.uint8)[np.arange(256)[:, None] >> [6, 4, 2, 0] & 3]
"""The four bases in each byte."""


def is_two_bit(path: str) -> bool:
    return storage.read(path, 0, 4) in _BYTE_ORDERS


class TwoBitFile(TextFile):
    @property
    def verbatim(self) -> bool:
        return False

    def blocks(self, errors: str = "strict") -> Iterator[bytes]:
        try:
            with storage.open_read(self.path) as file:
                yield from _Reader(file).as_fasta()
        except EOFError:
            raise InputError(
                f"{self.path} is a 2bit file that is cut short or damaged. Download it again."
            ) from None


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, file.seek(0, io.SEEK_END)
        file.seek(0)
        self._order = _BYTE_ORDERS[file.read(4)]

    def as_fasta(self) -> Iterator[bytes]:
        version, count, _ = self._numbers(3).tolist()
        if version > 1 or not count:
            raise EOFError
        offset_size = 8 if version else 4  # version 1 is what faToTwoBit -long writes
        index = [
            (self._read(self._read(1)[0]), int(self._numbers(1, offset_size)[0]))
            for _ in range(count)
        ]
        for name, offset in index:
            if not 0 <= offset < self._size:
                raise EOFError
            self._file.seek(offset)
            yield b">" + name + b"\n"
            yield from self._bases()
            yield b"\n"

    def _bases(self) -> Iterator[bytes]:
        length = int(self._numbers(1)[0])
        unknown, masked = self._spans(length), self._spans(length)
        self._read(4)
        for start in range(0, length, _STRETCH):
            size = min(_STRETCH, length - start)
            packed = np.frombuffer(self._read((size + 3) // 4), np.uint8)
            letters = _LETTERS.take(packed, axis=0).ravel()[:size]
            letters |= _covered(masked, start, size).view(np.uint8) << 5  # lower case
            letters[_covered(unknown, start, size)] = ord("N")
            yield from (letters[at : at + BLOCK].tobytes() for at in range(0, size, BLOCK))

    def _spans(self, length: int) -> Spans:
        starts, sizes = self._numbers(2 * int(self._numbers(1)[0])).reshape(2, -1)
        if (starts + sizes > length).any():
            raise EOFError
        return Spans.union(starts, starts + sizes)

    def _numbers(self, count: int, size: int = 4) -> Ints:
        return np.frombuffer(self._read(count * size), f"{self._order}u{size}").astype(np.int64)

    def _read(self, size: int) -> bytes:
        if self._file.tell() + size > self._size:
            raise EOFError
        return self._file.read(size)


def _covered(spans: Spans, start: int, size: int) -> Bools:
    edges = np.array(spans.within(start, start + size), np.int64).ravel()
    runs = np.diff(edges, prepend=0, append=size)
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)
