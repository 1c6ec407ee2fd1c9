"""bigWig tracks.

Data blocks carry their own checksums, but the trees do not. Given a damaged tree, a reader can
skip data in silence, loop for ever, or abort the process. So all of a tree is checked before use.

Writers are loose with their indexes: libBigWig overstates where blocks end, and lists empty ones.
So an odd entry is only a reason to read its block, and the file is refused if values would be lost.

Binning inflates the data blocks itself and parses them in a kernel, which is several times faster
than a library's loop over intervals. Validation reads the same file with pybigtools and, for all
the records at once, with `plain.PlainBigWig`.
"""

import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
from isal import isal_zlib

from genobeam import storage
from genobeam.arrays import Array, Ints, distinct
from genobeam.errors import InputError
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.intervals import IntervalIndex, Spans, ranges
from genobeam.kernels import kernel
from genobeam.storage import ReadRanges, open_ranges
from genobeam.tracks.formats.base import Match, RunsFile, cached_header, match_lengths
from genobeam.tracks.formats.plain import PlainBigWig, Steps
from genobeam.tracks.formats.runs import Pooling, Runs
from genobeam.tracks.spec import Track

_BYTE_ORDERS = {b"\x26\xfc\x8f\x88": "<", b"\x88\x8f\xfc\x26": ">"}
_LARGEST_BLOCK = 1 << 26
FIRST, LAST, OFFSET, SIZE = range(4)
"""The columns of an array of blocks. A position has its contig's number in its upper half."""

_INDEX_MAGIC = 0x2468ACE0
_DEEPEST = 32

_LONGEST_CONTIG = 2**31 - 1
_KEPT = 1 << 13
_PIECE_BLOCKS = 16
"""So few are parsed and pooled at once that they stay in the processor's cache."""
_BEDGRAPH, _VARIABLE_STEP, _FIXED_STEP = 1, 2, 3
_HEAD_WORDS = 6
_LARGEST_INFLATED = 4 * _HEAD_WORDS + 12 * 0xFFFF
_SOUND, _OUT_OF_ORDER, _UNREADABLE, _MISPLACED = range(4)
_FAULTS = {
    _UNREADABLE: "a block of its data is unreadable",
    _MISPLACED: "its index does not lead to all of its data",
}

_Block: TypeAlias = bytes | memoryview


def _damaged(file: InputFile, reason: str) -> InputError:
    return InputError(
        f"The track {file.path} is cut short or damaged: {reason}. Download or make it again."
    )


@dataclass(frozen=True)
class Header:
    """The fields of a bigWig's header that reading needs."""

    order: str
    """Of bytes, as `struct` writes it."""
    data: range
    """Where in the file the data blocks are."""
    index: int
    block_bytes: int
    """The most that a block inflates to; 0 if blocks are not compressed."""
    is_empty: bool


def read_header(file: InputFile, read: ReadRanges) -> tuple[Header, list[tuple[str, int, int]]]:
    """Returns the header, and each contig's name, number and length, in a few small reads."""
    pages = _Pages(file, read)
    zooms, names, data, index, block_bytes = pages.unpack(6, "HQQQ20xI")
    if block_bytes > _LARGEST_BLOCK:
        raise _damaged(file, "its header is wrong")
    key_size, value_size, count = pages.unpack(names + 8, "IIQ")
    if value_size != 8 or key_size >= 1 << 16:
        raise _damaged(file, "its list of contigs is wrong")
    contigs = list(pages.contigs(names + 32, key_size))
    if not len({number for _, number, _ in contigs}) == len(contigs) == count:
        raise _damaged(file, "its list of contigs is wrong")
    zoomed = pages.unpack(64, "8xQQ" * zooms)
    data_end = min((at for at in (names, index, *zoomed) if at > data), default=file.size)
    has_end_mark = pages.read(file.size - 4, 4) == pages.magic
    if not has_end_mark:  # not every writer leaves one, so see if the last part is whole
        pages.blocks(max(index, *zoomed[1::2], 0))
    is_empty = has_end_mark and not index and file.size <= data + 12
    return Header(pages.order, range(data, data_end), index, block_bytes, is_empty), contigs


class BigWigIndex:
    """All the data blocks of a file, in the order of their positions."""

    def __init__(self, file: InputFile, read: ReadRanges, header: Header, numbers: Array) -> None:
        pages = _Pages(file, read)
        blocks, odd = pages.blocks(header.index)
        if not _fill_their_place(blocks, pages.unpack(header.index + 8, "Q")[0], header, file.size):
            raise _damaged(file, "its index does not match its data")
        odd |= ~np.isin(blocks[:, FIRST] >> 32, numbers)
        odd[:1] = True  # shows whether the header is right about compression
        self.doubtful = blocks[odd & (blocks[:, SIZE] > 0)]
        """Blocks that must be read before the index can be trusted."""
        blocks = blocks[(blocks[:, FIRST] <= blocks[:, LAST]) & (blocks[:, SIZE] > 0)]
        self.blocks = blocks[np.argsort(blocks[:, FIRST], kind="stable")]
        # An empty block at each end of the axis spares `find` its edge cases.
        bounds = np.pad(self.blocks[:, :OFFSET].T, ((0, 0), (1, 1)))
        bounds[:, -1] = 2**64 - 1
        self._padded = IntervalIndex((bounds[FIRST], bounds[LAST]), np.arange(bounds.shape[1]))

    def find(self, contig: int, starts: Ints, ends: Ints) -> Ints:
        """Returns the places in `blocks` of those that some stretches need.

        Where a stretch ends between blocks, the next one out is among them: its bounds may have
        been damaged, and reading it will show that.
        """
        origin = np.uint64(contig << 32)
        lows, highs = origin + starts.astype(np.uint64), origin + ends.astype(np.uint64)
        first, last = self._padded.bounds(lows, highs)
        first = np.maximum(first - 1 - (self._padded.starts[first] > lows), 0)
        last = np.minimum(last - 1 + (self._padded.reach[last - 1] < highs), len(self.blocks))
        last = np.maximum(last, 0)
        if len(starts) == 1:
            return np.arange(first[0], last[0])
        return distinct(ranges(first, last - first))


def _fill_their_place(blocks: Array, promised: int, header: Header, file_size: int) -> bool:
    starts, sizes = blocks[np.argsort(blocks[:, OFFSET], kind="stable")][:, OFFSET:].T
    return not (
        (sizes > _LARGEST_BLOCK).any()
        or (starts < header.data.start).any()
        or (starts > file_size).any()
        or (starts + sizes > np.append(starts[1:], np.uint64(file_size))).any()
        or (len(blocks) < promised and int(sizes.sum()) < header.data.stop - header.data.start - 8)
    )


class _Pages:
    """Reads a file's structures, a page at a time."""

    def __init__(self, file: InputFile, read: ReadRanges) -> None:
        self._file, self._read, self._start, self._page = file, read, 0, b""
        self._page_size = 1 << (20 if storage.is_remote(file.path) else 15)
        self._visited: set[int] = set()
        self.magic = self.read(0, 4)
        self.order = _BYTE_ORDERS[self.magic]

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self._file.size:
            raise _damaged(self._file, "it points past its own end")
        if not self._start <= offset <= self._start + len(self._page) - size:
            wanted = min(max(size, self._page_size), self._file.size - offset)
            [page] = self._read(np.array([offset]), np.array([offset + wanted]))
            self._start, self._page = offset, bytes(page)
        return self._page[offset - self._start : offset - self._start + size]

    def unpack(self, offset: int, fields: str) -> tuple[int, ...]:
        fields = self.order + fields
        return struct.unpack(fields, self.read(offset, struct.calcsize(fields)))

    def contigs(self, offset: int, key_size: int, depth: int = 0) -> Iterator[tuple[str, int, int]]:
        """Yields the name, number and length of each contig below a node of their tree."""
        is_leaf, count = self._enter(offset, depth)
        data = self.read(offset + 4, count * (key_size + 8))
        fields = f"{self.order}{key_size}s{'II' if is_leaf else 'Q'}"
        for key, *values in struct.iter_unpack(fields, data):
            if is_leaf:
                yield key.strip(b"\0").decode(errors="replace"), *values
            else:
                yield from self.contigs(values[0], key_size, depth + 1)

    def blocks(self, index: int) -> tuple[Array, Array]:
        """Returns an index's blocks, cut to the bounds of their nodes, and which are odd."""
        if self.unpack(index, "I")[0] != _INDEX_MAGIC:
            raise _damaged(self._file, "its index is missing")
        leaves = [np.zeros((0, 6), np.uint64), *self._leaves(index + 48, 0, 2**64 - 1, 0)]
        blocks, limits = np.split(np.concatenate(leaves), [4], axis=1)
        odd = (blocks[:, FIRST] < limits[:, 0]) | (blocks[:, LAST] > limits[:, 1])
        blocks[:, FIRST] = np.maximum(blocks[:, FIRST], limits[:, 0])
        blocks[:, LAST] = np.minimum(blocks[:, LAST], limits[:, 1])
        return blocks, odd | (blocks[:, FIRST] > blocks[:, LAST])

    def _leaves(self, offset: int, low: int, high: int, depth: int) -> Iterator[Array]:
        """Yields the blocks of each leaf below a node, with columns for `low` and `high`."""
        is_leaf, count = self._enter(offset, depth)
        width = 4 if is_leaf else 3
        data = self.read(offset + 4, count * width * 8)
        items = np.empty((count, 6), np.uint64)
        items[:, :width] = np.frombuffer(data, self.order + "u8").reshape(count, width)
        if self.order == "<":  # puts each contig above its base
            items[:, :2] = items[:, :2] << 32 | items[:, :2] >> 32
        items[:, 4], items[:, 5] = low, high
        if is_leaf:
            yield items
        else:
            for first, last, child in items[:, :3].tolist():
                yield from self._leaves(child, max(first, low), min(last, high), depth + 1)

    def _enter(self, offset: int, depth: int) -> tuple[bool, int]:
        is_leaf, count = self.unpack(offset, "BxH")
        if is_leaf > 1 or depth > _DEEPEST or offset in self._visited:
            raise _damaged(self._file, "its index is not a tree")
        self._visited.add(offset)
        return bool(is_leaf), count


class BigWig(RunsFile):
    """A bigWig file, in either byte order."""

    suffix = r"\.(bw|bigwig)"
    other_names = ("bw",)
    magic = b"|".join(_BYTE_ORDERS)
    upstream_reads_float16 = True

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        self._file, self._contigs, self._stack = track.file, contigs, stack
        self._read = stack.enter_context(open_ranges(track.file.path))
        self._header, self._listed, self._numbers, self.match = cached_header(
            track.file, contigs, "bigwig", self._read_header
        )
        self._kept: dict[int, _Block] = {}
        """The inflated blocks that the next stretch may need too, by their place in the index."""

    @staticmethod
    def own_lengths(track: Track) -> dict[str, int]:
        with open_ranges(track.file.path) as read:
            return {name: size for name, _, size in read_header(track.file, read)[1]}

    def runs(self, contig: int, starts: Ints, ends: Ints) -> Runs:
        pieces, are_in_order = zip(*self._pieces(contig, starts, ends), strict=True)
        runs = Runs(*map(np.concatenate, zip(*pieces, strict=True)))
        if all(are_in_order):
            return runs
        return self._put_in_order(runs, contig, Spans.union(starts, ends))

    def pool(self, contig: int, pooling: Pooling) -> None:
        for runs, is_in_order in self._pieces(contig, pooling.starts, pooling.ends):
            if not is_in_order:
                pooling.clear()
                super().pool(contig, pooling)
                return
            pooling.add(runs)

    def plain_bases(self, contig: int, start: int, end: int) -> Array:
        records = np.fromiter(
            self._library.records(self.match.name(contig), start, end), "i8,i8,f8"
        )
        firsts, lasts = records["f0"].clip(start, end), records["f1"].clip(start, end)
        steps = Steps.of_intervals(firsts, lasts, records["f2"], partial(self._overlap, contig))
        return steps.bases(start, end)

    def plain_steps(self, contig: int, starts: Ints, ends: Ints) -> Steps | None:
        library, (reader, leaves) = self._library, self._plain_reader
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
    def _plain_reader(self) -> tuple[PlainBigWig, Array]:
        reader = PlainBigWig(self._read)
        return reader, cached_header(self._file, self._contigs, "leaves", reader.leaves)

    def _read_header(self) -> tuple[Header, Array, Ints, Match]:
        """Returns the header, the file's contig numbers, those of the FASTA's, and the match."""
        path = self._file.path
        header, listed = read_header(self._file, self._read)
        match = match_lengths(path, {name: length for name, _, length in listed}, self._contigs)
        if header.is_empty:
            match = replace(match, held=np.zeros_like(match.held))
        by_name = {name.encode(): number for name, number, _ in listed}
        numbers = np.array([by_name.get(name, -1) for name in match.names.tolist()])
        return header, np.array([number for _, number, _ in listed], np.uint64), numbers, match

    @cached_property
    def _index(self) -> BigWigIndex:
        if (self._contigs.lengths[self.match.held] > _LONGEST_CONTIG).any():
            raise InputError(
                f"{self._file.path}: bigWig contigs of 2,147,483,648 bp or more are not supported."
            )
        index = BigWigIndex(self._file, self._read, self._header, self._listed)
        for at in range(0, len(index.doubtful), 256):
            blocks = index.doubtful[at : at + 256]
            *_, owners = self._parsed(list(map(self._inflate, self._stored(blocks))), blocks, -1, 0)
            if not np.isin(owners[owners >= 0], self._listed).all():
                raise _damaged(self._file, "it has data for a contig that it does not list")
        return index

    @cached_property
    def _library(self) -> Any:
        import pybigtools

        # A damaged index could make the library abort the process.
        cached_header(self._file, self._contigs, "sound index", lambda: len(self._index.blocks))
        path = self._file.path
        by_path = path.endswith((".bw", ".bigWig", ".bigwig")) and path.isprintable()
        if by_path and not storage.is_remote(path):
            reader = pybigtools.open(path)
        else:
            reader = pybigtools.open(self._stack.enter_context(storage.open_read(path)))
        self._stack.callback(reader.close)
        return reader

    def _pieces(self, contig: int, starts: Ints, ends: Ints) -> Iterator[tuple[Runs, bool]]:
        """Yields the intervals that some stretches need, and whether they are in order so far."""
        number, reached = int(self._numbers[contig]), 0
        places = self._index.find(number, starts, ends).tolist()
        first, blocks = places[0] if places else 0, self._index.blocks[places]
        kept = self._kept = {at: own for at, own in self._kept.items() if 0 <= at - first < _KEPT}
        new = [at for at in places if at not in kept]
        stored = dict(zip(new, self._stored(self._index.blocks[new]), strict=True))
        for low in range(0, max(len(places), 1), _PIECE_BLOCKS):
            own = places[piece := slice(low, low + _PIECE_BLOCKS)]
            kept |= {at: self._inflate(stored[at]) for at in own if at in stored}
            inflated = [kept[at] for at in own]
            runs, is_in_order, _ = self._parsed(inflated, blocks[piece], number, reached)
            reached = int(runs.ends[-1]) if len(runs.ends) else reached
            yield runs, is_in_order

    def _stored(self, blocks: Array) -> list[memoryview]:
        offsets, sizes = blocks[:, OFFSET].astype(np.int64), blocks[:, SIZE].astype(np.int64)
        return self._read(offsets, offsets + sizes)

    def _inflate(self, stored: memoryview) -> _Block:
        """Returns the whole words of a block. The header may understate how many there are."""
        block: _Block = stored
        if self._header.block_bytes:
            inflater = isal_zlib.decompressobj()
            with suppress(isal_zlib.error):
                block = inflater.decompress(
                    stored, max(self._header.block_bytes, _LARGEST_INFLATED)
                )
            if not inflater.eof:
                raise _damaged(self._file, _FAULTS[_UNREADABLE])
        return block[: len(block) & ~3]

    def _parsed(
        self, inflated: list[_Block], blocks: Array, number: int, reached: int
    ) -> tuple[Runs, bool, Ints]:
        """Returns one contig's intervals, whether they are in order, and each block's contig."""
        order, owners = self._header.order, np.full(len(inflated), -1)
        words = np.frombuffer(bytearray().join(inflated), order + "u4").astype("u4", copy=False)
        sizes = np.array([len(block) // 4 for block in inflated], np.int64)
        found = np.empty((3, len(words)), np.int64)
        runs = found[0], found[1], found[2].view(np.float64)
        state, count = _parse(words, sizes, blocks, order == ">", number, reached, owners, *runs)
        if state in _FAULTS:
            raise _damaged(self._file, _FAULTS[state])
        return Runs(*(column[:count] for column in runs)), state == _SOUND, owners

    def _put_in_order(self, runs: Runs, contig: int, wanted: Spans) -> Runs:
        """Sorts intervals and drops empty ones. Refuses any that overlap where they are wanted."""
        starts, ends, _ = runs
        if (ends < starts).any():
            raise _damaged(self._file, "one of its intervals ends before it starts")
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


@kernel
def _parse(
    words: Array,
    sizes: Ints,
    blocks: Array,
    is_big_endian: bool,
    contig: int,
    reached: int,
    owners: Ints,
    starts: Ints,
    ends: Ints,
    values: Array,
) -> tuple[int, int]:
    """Lists the intervals of one contig in some inflated blocks. Returns their state and number.

    The blocks lie end to end in `words`, and have these `sizes` and entries in the index. Their
    intervals are in order if none is empty, or starts before `reached` or the end of another.
    """
    floats, head, found, is_out_of_order = words.view(np.float32), 0, 0, False
    for block in range(len(sizes)):
        if sizes[block] < _HEAD_WORDS:
            return _UNREADABLE, 0
        owner, origin = _word(words, head), _word(words, head + 1)
        step, span = _word(words, head + 3), _word(words, head + 4)
        last = _word(words, head + 5)
        kind, count = (last >> 24, last & 0xFFFF) if is_big_endian else (last & 0xFF, last >> 16)
        width, body = 4 - kind, head + _HEAD_WORDS
        if not _BEDGRAPH <= kind <= _FIXED_STEP or _HEAD_WORDS + count * width > sizes[block]:
            return _UNREADABLE, 0
        head += sizes[block]
        if not count:
            continue
        previous, is_odd = reached, False
        for item in range(count):
            at, to = body + item * width, np.uint64(found + item)
            start = origin + item * step if kind == _FIXED_STEP else _word(words, at)
            end = _word(words, at + 1) if kind == _BEDGRAPH else start + span
            starts[to], ends[to], values[to] = start, end, floats[np.uint64(at + width - 1)]
            is_odd |= (start < previous) | (end <= start)
            previous = end
        place = np.uint64(owner) << np.uint64(32)
        low, high = place + np.uint64(starts[found]), place + np.uint64(previous)
        if low < blocks[block, FIRST] or high > blocks[block, LAST]:
            return _MISPLACED, 0
        owners[block] = owner
        if owner == contig:
            found, reached, is_out_of_order = found + count, previous, is_out_of_order | is_odd
    return _OUT_OF_ORDER if is_out_of_order else _SOUND, found


@kernel
def _word(words: Array, at: int) -> Any:
    """Returns a word as an int64. An unsigned index spares the test for a negative one."""
    return np.int64(words[np.uint64(at)])
