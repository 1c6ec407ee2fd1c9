"""A second reader of a bigWig's index and blocks, for deep validation.

pybigtools takes several times as long as binning does. This reader trusts its input, so it is only
for a file whose index has been checked.
"""

import struct

import numpy as np
from isal import isal_zlib

from genobeam.core.arrays import Array, Ints
from genobeam.tracks.ranged import ReadRanges

_HEADER_BYTES, _INDEX_HEADER_BYTES, _BLOCK_HEADER_BYTES = 64, 48, 24


class PlainBigWig:
    def __init__(self, read: ReadRanges) -> None:
        self._read = read
        [head] = read(np.array([0]), np.array([_HEADER_BYTES]))
        self._order = "<" if head[0] == 0x26 else ">"
        self._index, self._is_packed = struct.unpack_from(self._order + "24xQ20xI", head)

    def leaves(self) -> Array:
        """Returns each block's first and last place, as contig << 32 | base, offset and size."""
        places, found = np.array([self._index + _INDEX_HEADER_BYTES]), [np.zeros((4, 0), np.int64)]
        while len(places):
            heads = [struct.unpack(self._order + "?xH", h) for h in self._read(places, places + 4)]
            sizes = np.array([count * (32 if is_leaf else 24) for is_leaf, count in heads])
            children = [places[:0]]
            for (is_leaf, _), node in zip(
                heads, self._read(places + 4, places + 4 + sizes), strict=True
            ):
                fields = [("at", self._order + "u4", 4), ("to", self._order + "u8", 1 + is_leaf)]
                items = np.frombuffer(node, fields)
                at, to = items["at"].astype(np.int64).T, items["to"].astype(np.int64).T
                if is_leaf:
                    found.append(np.stack([at[0] << 32 | at[1], at[2] << 32 | at[3], *to]))
                else:
                    children.append(to[0])
            places = np.concatenate(children)
        leaves = np.hstack(found)
        leaves = leaves[:, np.argsort(leaves[0], kind="stable")]
        leaves[1] = np.maximum.accumulate(leaves[1])  # so that it can be searched
        return leaves

    def intervals(self, leaves: Array, contig: int, starts: Ints, ends: Ints) -> list[Array]:
        """Returns the starts, ends and values in the blocks that these stretches touch."""
        firsts = leaves[1].searchsorted((contig << 32) + starts, "right")
        lasts = leaves[0].searchsorted((contig << 32) + ends)
        low, size = firsts.min(), max(lasts.max(), firsts.max()) + 1
        changes = np.bincount(firsts, minlength=size) - np.bincount(lasts, minlength=size)
        offsets, sizes = leaves[2:, low + np.flatnonzero(changes[low:].cumsum() > 0)]
        word, parts = self._order + "u4", [(starts[:0], ends[:0], np.zeros(0, np.uint32))]
        for stored in self._read(offsets, offsets + sizes):
            block = isal_zlib.decompress(stored) if self._is_packed else stored
            owner, start, step, span, kind, count = struct.unpack_from(
                self._order + "II4xIIBxH", block
            )
            if owner != contig or not count:
                continue
            width = 4 - kind  # the words of a bedGraph, variableStep or fixedStep item
            items = np.frombuffer(block, word, count * width, _BLOCK_HEADER_BYTES).reshape(
                count, -1
            )
            own = start + step * np.arange(count) if width == 1 else items[:, 0]
            parts.append((own, items[:, 1] if width == 3 else own + span, items[:, -1]))
        begins, stops, bits = map(np.concatenate, zip(*parts, strict=True))
        return [begins, stops, bits.view(np.float32)]
