"""Finds the bytes of a TFRecord shard that hold given records."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from genobeam import storage
from genobeam.arrays import Ints, run_starts
from genobeam.dataset.manifest import ShardInfo
from genobeam.errors import ValidationError

_JOINED_BYTES = 1 << 19


class Block(NamedTuple):
    """Bytes `start..start + size` of a shard, which hold whole `records` from number `first` on.

    The other fields serve shards that were not written in blocks.
    """

    records: int
    first: int
    start: int
    size: int
    stands_alone: bool = True
    skip: int = 0
    """Inflated bytes before the first record."""
    spare_bits: int = 0
    """Bits of the first byte that belong to what came before."""
    window: bytes = b""
    """The 32 KiB that came before, to which the block may refer, compressed."""


class BlockIndex:
    """Finds the blocks of a shard. Neighbours that are all needed are given as one.

    Args:
        table: A row for each block, which begins with its `first`, `start` and `size`.
        records: How many the shard has.
        together: About how many records may be in blocks that are given as one.
        block: Makes a block from its `records` and the numbers of its row.
    """

    def __init__(
        self, table: Ints, records: int, together: int, block: Callable[..., Block] = Block
    ) -> None:
        self._table, self._together, self._block = table, together, block
        self._firsts = np.append(table[:, 0], records)

    def blocks(self, rows: Sequence[int]) -> list[tuple[Block, Sequence[int]]]:
        """Returns the blocks that hold these records, each with those that it holds."""
        if len(rows) == 1:
            number = bisect_right(self._firsts.data, rows[0]) - 1
            return [(self._joined(number, number), rows)]
        numbers = [after - 1 for after in self._firsts.searchsorted(rows, "right").tolist()]
        cuts = [0]
        for at in range(1, len(rows)):
            if numbers[at] != numbers[at - 1] and (
                rows[at] != rows[at - 1] + 1 or rows[at] - rows[cuts[-1]] >= self._together
            ):
                cuts.append(at)
        return [
            (self._joined(numbers[at], numbers[stop - 1]), rows[at:stop])
            for at, stop in pairwise([*cuts, len(rows)])
        ]

    def covering(self, rows: range) -> list[Block]:
        """Returns the blocks that hold a run of records."""
        low, last = (self._firsts.searchsorted([rows[0], rows[-1]], "right") - 1).tolist()
        firsts, starts = self._table[low : last + 1, :2].T
        cuts = (low + run_starts(firsts // self._together, starts // _JOINED_BYTES)).tolist()
        return [self._joined(at, stop - 1) for at, stop in pairwise([*cuts, last + 1])]

    def _joined(self, number: int, last: int) -> Block:
        entry = self._table[number].tolist()
        if last != number:
            entry[2] = self._table.item(last, 1) + self._table.item(last, 2) - entry[1]
        return self._block(self._firsts.item(last + 1) - entry[0], *entry)


def written_index(path: str, shard: ShardInfo, together: int) -> BlockIndex:
    """Reads the index that was written beside a shard."""
    try:
        content = storage.read(path)
    except FileNotFoundError:
        raise ValidationError(f"{path} is missing.") from None
    if hashlib.sha256(content).hexdigest() != shard.parts[0].sha256:
        raise ValidationError(f"{path} fails its checksum.")
    firsts, starts = np.frombuffer(content, "<i8").reshape(-1, 2).T
    if firsts[-1] != shard.records:
        raise ValidationError(f"{path} has {firsts[-1]:,} records, not {shard.records:,}.")
    table = np.stack([firsts[:-1], starts[:-1], np.diff(starts)], axis=1)
    return BlockIndex(table, shard.records, together)
