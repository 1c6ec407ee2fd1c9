"""Where each block of a TFRecord shard starts."""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple, Self

import numpy as np

from genobeam import storage
from genobeam.core.arrays import Ints
from genobeam.dataset.manifest import FileInfo
from genobeam.errors import ValidationError
from genobeam.records import binary_deflate


class Block(NamedTuple):
    """Bytes `start..start + size` of a shard, which hold whole records from number `first` on.

    The other fields serve shards that were not written in blocks.
    """

    first: int
    start: int
    size: int
    skip: int = 0
    """Inflated bytes before the first record."""
    spare_bits: int = 0
    """Bits of the first byte that belong to what came before."""
    window: bytes = b""
    """The 32 KiB that came before, compressed."""

    def history(self) -> bytes:
        return zlib.decompress(self.window) if self.window else b""

    def aligned(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """The chunks from `start` on, as a stream that an inflater can begin with."""
        if not self.spare_bits:
            return chunks
        return chain([binary_deflate.restarted(next(chunks, b"\0"), self.spare_bits)], chunks)


@dataclass(frozen=True)
class Index:
    table: Ints
    """A row for each block, which begins with its `first`, `start` and `size`."""

    @staticmethod
    def dump(parts: list[tuple[int, int]]) -> bytes:
        """An index file, from the records and bytes of a shard's head, blocks and tail."""
        return np.cumsum(parts[:-1], axis=0).astype("<i8").tobytes()

    @classmethod
    def load(cls, path: str, info: FileInfo) -> Self:
        try:
            content = storage.read(path)
        except FileNotFoundError:
            raise ValidationError(f"{path} is missing.") from None
        if hashlib.sha256(content).hexdigest() != info.sha256:
            raise ValidationError(f"{path} fails its checksum.")
        firsts, starts = np.frombuffer(content, "<i8").reshape(-1, 2).T
        return cls(np.asfortranarray(np.stack([firsts[:-1], starts[:-1], np.diff(starts)], axis=1)))

    def blocks(self, places: Sequence[int]) -> list[tuple[Block, Sequence[int]]]:
        """Returns the blocks that hold these records, each with those that it holds.

        Blocks through which the records run without a gap are given as one.
        """
        numbers = (self.table[:, 0].searchsorted(places, side="right") - 1).tolist()
        cuts = [
            at
            for at in range(1, len(places))
            if numbers[at] != numbers[at - 1] and places[at] != places[at - 1] + 1
        ]
        blocks = []
        for at, stop in pairwise([0, *cuts, len(places)]):
            row, last = self.table[numbers[at]].tolist(), numbers[stop - 1]
            if last != numbers[at]:
                row[2] = int(self.table[last, 1] + self.table[last, 2]) - row[1]
            blocks.append((self._block(row), places[at:stop]))
        return blocks

    def _block(self, row: list[int]) -> Block:
        first, start, size = row
        return Block(first, start, size)
