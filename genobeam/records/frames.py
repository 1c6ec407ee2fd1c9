"""Takes records out of a TFRecord stream, in which a length and two checksums frame each."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Self, cast

import google_crc32c
import numpy as np

from genobeam import limits
from genobeam.records.batches import LARGE_BYTES, Packed, Run, unaligned
from genobeam.records.checksums import MASK, checksum

FRAME_BYTES = 16
_HEAD_BYTES = 12
_LENGTH = struct.Struct("<I")
_NEUTRAL = 0x9BE09BAB
"""The four bytes whose CRC-32C is 0, as that of no bytes is."""


class Frames:
    """Takes records from the chunks of a TFRecord stream. Raises ValueError at a damaged one."""

    def __init__(self, chunks: Iterator[Packed]) -> None:
        self._chunks, self._at = chunks, 0
        self._chunk: Packed = b""
        self._own: bytearray | None = None

    @classmethod
    def of(cls, stream: bytearray) -> Self:
        """Takes over a whole stream, whose records can then be checked where they lie."""
        stream += bytes(Run.PADDING)
        frames = cls(iter(()))
        frames._chunk, frames._own = memoryview(stream)[: -Run.PADDING].toreadonly(), stream
        return frames

    def record(self) -> Packed | None:
        """Returns the next record, checked, or None at the end."""
        if not (head := self.read(_HEAD_BYTES)):
            return None
        data = self.read(_size(bytes(head)))
        stated = self.read(4)
        if len(stated) < 4:
            raise ValueError("it is cut short")
        if len(data) < max(LARGE_BYTES, len(self._chunk) // 2):  # a view keeps its chunk alive
            data = bytes(data)
        # google-crc32c takes an array, but not a memoryview.
        viewed = data if isinstance(data, bytes) else np.frombuffer(data, np.uint8)
        if stated != checksum(cast(bytes, viewed)):
            raise ValueError("that record fails its checksum")
        return data

    def runs(self) -> Iterator[Sequence[Packed]]:
        """Yields all the remaining records, checked, up to a chunk at a time."""
        while self._reach():
            if run := self._rest_of_chunk():
                yield run
            if (data := self.record()) is None:
                return
            yield [data]

    def skip(self, records: int) -> None:
        """Passes over records, and checks only their lengths."""
        for _ in range(records):
            size = _size(bytes(self.read(_HEAD_BYTES))) + 4
            self._at += size  # the next `read` makes up for any that are in later chunks

    def read(self, size: int) -> Packed:
        """Returns `size` bytes, or fewer where the stream ends."""
        if size and self._at >= len(self._chunk) and not self._reach():
            return b""
        start = self._at
        self._at += size
        if self._at <= len(self._chunk):
            return self._chunk[start : self._at]
        parts = [memoryview(self._chunk)[start:]]
        while self._at > len(self._chunk) and (chunk := next(self._chunks, None)) is not None:
            self._at -= len(self._chunk)
            self._chunk = chunk
            parts.append(memoryview(chunk)[: self._at])
        return b"".join(parts)

    def _reach(self) -> bool:
        """Moves on to the chunk that has the next byte. Returns False if there is none."""
        while self._at >= len(self._chunk):
            if (chunk := next(self._chunks, None)) is None:
                return False
            self._chunk, self._at = chunk, self._at - len(self._chunk)
        return True

    def _rest_of_chunk(self) -> Run | None:
        """Returns the chunk's whole records, unless one is damaged, which `record` then finds.

        Bytes that are followed by their own CRC, XORed with `_NEUTRAL`, bring the CRC back to where
        it started. So with every checksum in that form, one CRC checks all the records.
        """
        rest = memoryview(self._chunk)[self._at :]
        length_at, size, at, found = _LENGTH.unpack_from, len(rest), 0, [0]
        with suppress(struct.error):
            while (at := at + length_at(rest, at)[0] + FRAME_BYTES) <= size:
                found.append(at)
        if len(found) == 1:
            return None
        edges, whole = np.fromiter(found, np.int64, len(found)), found[-1]
        if self._own is None:
            data = np.empty(whole + Run.PADDING, np.uint8)
            data[:whole] = rest[:whole]
        else:
            data = np.frombuffer(self._own, np.uint8, offset=self._at)
        words, places = unaligned(data.data, "<u4"), np.append(edges[:-1] + 8, edges[1:] - 4)
        turned = (stated := words[places]) - MASK
        words[places] = (turned >> 17 | turned << 15) ^ _NEUTRAL
        if google_crc32c.value(data[:whole]) or words[edges[:-1] + 4].any():
            words[places] = stated
            return None
        self._at += whole
        return Run(data.data, edges[:-1] + _HEAD_BYTES, edges[1:] - 4)


@lru_cache(maxsize=1024)
def _size(head: bytes) -> int:
    """Returns the length that a record's first twelve bytes state."""
    if len(head) < _HEAD_BYTES:
        raise ValueError("it is cut short")
    size = int.from_bytes(head[:8], "little")
    if checksum(head[:8]) != head[8:] or size > 2 * limits.RECORD_BYTES:
        raise ValueError("that record's length is damaged")
    return size
