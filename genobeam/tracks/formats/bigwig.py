"""bigWig tracks.

Binning inflates the data blocks itself and views them as arrays, which is several times faster
than a library's loop over intervals. Validation reads the same file with pybigtools and, for all
the records at once, with `bigwig_plain`.
"""

import struct
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import deflate
import numpy as np

from genobeam import storage
from genobeam.core.arrays import Array, Ints
from genobeam.core.spans import Spans
from genobeam.errors import InputError
from genobeam.inputs.contigs import Contigs
from genobeam.tracks.formats import bigwig_index
from genobeam.tracks.formats.base import RunsFile
from genobeam.tracks.formats.bigwig_index import OFFSET, SIZE, Header, Index, damaged
from genobeam.tracks.formats.bigwig_plain import PlainBigWig
from genobeam.tracks.formats.matching import Match, match_lengths
from genobeam.tracks.formats.memo import remembered
from genobeam.tracks.formats.plain import Steps
from genobeam.tracks.ranged import open_ranges
from genobeam.tracks.runs import Runs
from genobeam.tracks.track import Track

_LONGEST_CONTIG = 2**31 - 1
_KEPT = 1 << 13
_BEDGRAPH, _VARIABLE_STEP, _FIXED_STEP = 1, 2, 3
_ITEM_WORDS = {_BEDGRAPH: 3, _VARIABLE_STEP: 2, _FIXED_STEP: 1}
_BLOCK_HEADERS = {order: struct.Struct(order + "II4xIIBxH") for order in "<>"}
_BLOCK_HEADER_BYTES = 24
_LARGEST_INFLATED = _BLOCK_HEADER_BYTES + 12 * 0xFFFF
_WORD = struct.Struct("<I")


class BigWig(RunsFile):
    other_names = ("bw",)
    upstream_reads_float16 = True

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        self._file, self._contigs, self._stack = track.file, contigs, stack
        self._read = stack.enter_context(open_ranges(track.file.path))
        self._header, self._listed, self._numbers, self.match = remembered(
            contigs, ("bigwig", track.file), self._read_header
        )
        self._kept: dict[int, tuple[int, memoryview]] = {}
        """The blocks that the next stretch may need too, by their place in the index."""

    @staticmethod
    def accepts(path: str, head: bytes) -> bool:
        return head[:4] in bigwig_index.BYTE_ORDERS

    @staticmethod
    def own_lengths(track: Track) -> dict[str, int]:
        with open_ranges(track.file.path) as read:
            return {name: size for name, _, size in bigwig_index.read_header(track.file, read)[1]}

    def runs(self, contig: int, starts: Ints, ends: Ints) -> Runs:
        number = int(self._numbers[contig])
        places = self._index.find(number, starts, ends).tolist()
        first = places[0] if places else 0
        self._kept = {at: kept for at, kept in self._kept.items() if first <= at < first + _KEPT}
        new = [at for at in places if at not in self._kept]
        self._kept.update(zip(new, self._decode(self._index.blocks[new]), strict=True))
        blocks = map(self._kept.__getitem__, places)
        joined = b"".join([items for owner, items in blocks if owner == number])
        items = np.frombuffer(joined, "<i4").reshape(-1, 3)
        runs = Runs(items[:, 0].copy(), items[:, 1].copy(), items[:, 2].view("<f4"))
        if _are_in_order(runs):
            return runs
        return self._put_in_order(runs, contig, Spans.union(starts, ends))

    def plain_bases(self, contig: int, start: int, end: int) -> Array:
        records = np.fromiter(
            self._library.records(self.match.name(contig), start, end), "i8,i8,f8"
        )
        firsts, lasts = records["f0"].clip(start, end), records["f1"].clip(start, end)
        steps = Steps.of_intervals(firsts, lasts, records["f2"], partial(self._overlap, contig))
        return steps.bases(start, end)

    def plain_steps(self, contig: int, starts: Ints, ends: Ints) -> Steps | None:
        library, reader = self._library, self._second_reader
        leaves = remembered(self._contigs, ("leaves", self._file), reader.leaves)
        firsts, lasts, values = reader.intervals(leaves, int(self._numbers[contig]), starts, ends)
        try:
            steps = Steps.of_intervals(firsts, lasts, values, ValueError)
        except ValueError:  # they overlap, though perhaps not in any window
            return None
        # Only the contig's number is shared with binning, so the library confirms one interval.
        if len(values):
            first = int(firsts[0])
            found = library.records(self.match.name(contig), first, int(lasts[0]))
            if not np.array_equal([row[2] for row in found], values[:1], equal_nan=True):
                return None
        return steps

    @cached_property
    def _second_reader(self) -> PlainBigWig:
        return PlainBigWig(self._read)

    def _read_header(self) -> tuple[Header, Array, Ints, Match]:
        """With the numbers of the file's contigs, and the number for each contig of the FASTA."""
        path = self._file.path
        header, listed = bigwig_index.read_header(self._file, self._read)
        match = match_lengths(path, {name: length for name, _, length in listed}, self._contigs)
        if header.is_empty:
            match = replace(match, held=np.zeros_like(match.held))
        by_name = {name.encode(): number for name, number, _ in listed}
        numbers = np.array([by_name.get(name, -1) for name in match.names.tolist()])
        return header, np.array([number for _, number, _ in listed], np.uint64), numbers, match

    @cached_property
    def _index(self) -> Index:
        if (self._contigs.lengths[self.match.held] > _LONGEST_CONTIG).any():
            raise InputError(
                f"{self._file.path}: bigWig contigs of 2,147,483,648 bp or more are not supported."
            )
        index = Index(self._file, self._read, self._header, self._listed)
        for at in range(0, len(index.doubtful), 256):
            found = self._decode(index.doubtful[at : at + 256])
            if not np.isin([owner for owner, items in found if items], self._listed).all():
                raise damaged(self._file, "it has data for a contig that it does not list")
        return index

    @cached_property
    def _library(self) -> Any:
        import pybigtools

        # A damaged index could make the library abort the process.
        remembered(self._contigs, ("sound index", self._file), lambda: len(self._index.blocks))
        path = self._file.path
        by_path = path.endswith((".bw", ".bigWig", ".bigwig")) and path.isprintable()
        if by_path and not storage.is_remote(path):
            reader = pybigtools.open(path)
        else:
            reader = pybigtools.open(self._stack.enter_context(storage.open_read(path)))
        self._stack.callback(reader.close)
        return reader

    def _decode(self, blocks: Array) -> list[tuple[int, memoryview]]:
        """Each block's contig number, and its items as little-endian (start, end, value)."""
        offsets, sizes = blocks[:, OFFSET].astype(np.int64), blocks[:, SIZE].astype(np.int64)
        pieces, decoded = self._read(offsets, offsets + sizes), []
        for (first, last), stored in zip(blocks[:, :OFFSET].tolist(), pieces, strict=True):
            try:
                owner, items = _items(self._inflate(stored), self._header.order)
            except (deflate.DeflateError, struct.error, KeyError, ValueError):
                raise damaged(self._file, "a block of its data is unreadable") from None
            if items:
                [start], [end] = _WORD.unpack_from(items), _WORD.unpack_from(items, len(items) - 8)
                if (owner << 32) + start < first or (owner << 32) + end > last:
                    raise damaged(self._file, "its index does not lead to all of its data")
            decoded.append((owner, items))
        return decoded

    def _inflate(self, stored: memoryview) -> memoryview:
        if not self._header.block_bytes:
            return stored
        try:
            return memoryview(deflate.zlib_decompress(stored, self._header.block_bytes))
        except deflate.DeflateError:  # some writers understate the size of their blocks
            return memoryview(deflate.zlib_decompress(stored, _LARGEST_INFLATED))

    def _put_in_order(self, runs: Runs, contig: int, wanted: Spans) -> Runs:
        """Sorts intervals and drops empty ones. Refuses any that overlap where they are wanted."""
        starts, ends = (edges.view("<u4").astype(np.int64) for edges in runs[:2])
        if (ends < starts).any():
            raise damaged(self._file, "one of its intervals ends before it starts")
        order = np.argsort(starts, kind="stable")
        starts, ends, values = starts[order], ends[order], runs.values[order]
        reached = np.maximum(starts, np.append(0, np.maximum.accumulate(ends)[:-1]))
        shared = wanted.overlaps(starts, np.minimum(ends, reached))
        if shared.any():
            raise self._overlap(contig, int(starts[shared.argmax()]))
        kept = ends > reached
        return Runs(reached[kept], ends[kept], values[kept])

    def _overlap(self, contig: int, position: int) -> InputError:
        return InputError(
            f"The track {self._file.path} has intervals that overlap, as at "
            f"{self.match.name(contig)}:{position}, so some bases have two values. Make it again "
            "from intervals that do not overlap."
        )


def _are_in_order(runs: Runs) -> bool:
    starts, ends, _ = runs
    if not len(starts):
        return True
    return bool(starts[0] >= 0 and (starts < ends).all() and (ends[:-1] <= starts[1:]).all())


def _items(block: memoryview, order: str) -> tuple[int, memoryview]:
    """The contig number of an inflated block, and its items in the form of a bedGraph block's."""
    owner, start, step, span, kind, count = _BLOCK_HEADERS[order].unpack_from(block)
    size = 4 * _ITEM_WORDS[kind] * count
    stored = block[_BLOCK_HEADER_BYTES : _BLOCK_HEADER_BYTES + size]
    if len(stored) != size:
        raise ValueError("The block is shorter than its items.")
    if not count or (kind == _BEDGRAPH and order == "<"):
        return owner, stored
    words = np.frombuffer(stored, order + "u4").reshape(count, -1)
    items = np.empty((count, 3), "<u4")
    items[:, 0] = start + step * np.arange(count) if kind == _FIXED_STEP else words[:, 0]
    items[:, 1] = words[:, 1] if kind == _BEDGRAPH else items[:, 0] + span
    items[:, 2] = words[:, -1]
    return owner, items.data.cast("B")
