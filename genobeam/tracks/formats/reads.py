"""What all files of reads share: filtering by quality and barcode, and counting."""

import copy
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import pairwise, repeat
from typing import NamedTuple

import numpy as np

from genobeam.arrays import Array, Bools, Ints, distinct, text_hashes
from genobeam.errors import InputError, quote, suggest
from genobeam.inputs.clusters import read_clusters
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.delimited import split_lines
from genobeam.inputs.files import identify
from genobeam.inputs.text import TextFile
from genobeam.intervals import Spans
from genobeam.tracks.formats import plain
from genobeam.tracks.formats.base import (
    BATCH_BASES,
    NEAR,
    RunsFile,
    TrackFile,
    cached_header,
    regions,
)
from genobeam.tracks.formats.plain import Pile, PlainReads, Steps
from genobeam.tracks.formats.runs import Runs
from genobeam.tracks.spec import REVERSE, SECOND, Counting, Track, TrackSpec

_MOST = 10_000_000
_HEADINGS = {"x", "0", "barcode", "barcodes", "cell", "cells"}
"""R calls a lone column x, and pandas calls it 0."""

_KEPT_BASES = 2 * BATCH_BASES
"""Enough for each row of the table to find a whole batch still counted."""
_MOST_WAITING = 1 << 17


class Reads(NamedTuple):
    """A batch of reads. What no row of the table needs may be None."""

    starts: Array
    ends: Array
    flags: Array
    """As in SAM."""
    mapq: Array | None = None
    cells: Array | None = None
    """Each read's barcode, as `Cells` numbers it."""
    blocks: tuple[Array, Array, Array] | None = None
    """The read, start and end of each gapless piece of alignment. If None, each read is one."""


class ReadsFile(RunsFile):
    """A track that is counted from reads. A base with no read is 0, and is never uncovered."""

    between_runs = 0.0

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        assert track.spec.reads is not None
        self._file, self._contigs, self._counting = track.file, contigs, track.spec.reads
        self._countings = [self._counting]
        """Those that each reading of the file serves."""
        self._counted: dict[tuple[int, bytes, bytes], dict[Counting, Runs]] = {}
        """The latest results, for the other rows that will ask for them."""
        self._plain: dict[tuple[int, bytes, bytes], dict[Counting, Steps]] = {}
        """The same for validation."""
        self._tables: dict[object, dict[str, frozenset[str]]] = {}

    @abstractmethod
    def _reads(self, contig: int, start: int, end: int) -> Iterator[Reads]:
        """Yields the reads that touch a stretch, and perhaps others, in bounded batches."""

    @abstractmethod
    def _plain_reads(self, contig: int, start: int, end: int) -> Iterator[PlainReads]:
        """Yields the same by another route, for validation."""

    def for_tracks(self, tracks: Sequence[TrackSpec]) -> list[TrackFile]:
        """Returns views that share what is counted. The file must not have been read yet."""
        countings = [track.reads or self._counting for track in tracks]
        self._countings = list(dict.fromkeys(countings))
        views: dict[Counting, TrackFile] = {}
        for counting in self._countings:
            views[counting] = view = copy.copy(self)
            view._counting = counting
        return [views[counting] for counting in countings]

    def runs(self, contig: int, starts: Ints, ends: Ints) -> Runs:
        request = contig, starts.tobytes(), ends.tobytes()
        if request not in self._counted:
            if len(self._counted) * (ends - starts).sum() > _KEPT_BASES:
                self._counted.clear()
            self._counted[request] = self._count(contig, starts, ends)
        return self._counted[request][self._counting]

    def reads_near(self, contig: int, starts: Ints, ends: Ints) -> int:
        """Returns how many reads `runs` would go through for these stretches."""
        batches = (reads for span in regions(starts, ends) for reads in self._reads(contig, *span))
        return sum(len(reads.starts) for reads in batches)

    def plain_steps(self, contig: int, starts: Ints, ends: Ints) -> Steps:
        request = contig, starts.tobytes(), ends.tobytes()
        if request not in self._plain:
            if len(self._plain) * (ends - starts).sum() > _KEPT_BASES // 2:
                self._plain.clear()
            self._plain[request] = self._count_plainly(contig, starts, ends)
        return self._plain[request][self._counting]

    def _count_plainly(self, contig: int, starts: Ints, ends: Ints) -> dict[Counting, Steps]:
        piles, wanted = {each: Pile() for each in self._countings}, Spans.union(starts, ends)
        reach = max(max(map(abs, counting.shift)) for counting in piles)
        for start, end in plain.regions(starts, ends, NEAR):
            for reads in self._plain_reads(contig, max(start - reach, 0), end + reach):
                numbers, members = self._plain_lists
                cells = np.fromiter(map(numbers.get, reads.barcodes or (), repeat(-1)), np.int64)
                for counting, pile in piles.items():
                    is_listed = members[counting][cells] if counting.barcodes else None
                    firsts, lasts = plain.counted(reads, counting, is_listed)
                    firsts, lasts = firsts.clip(start, end), lasts.clip(start, end)
                    inside = wanted.overlaps(firsts, lasts) if len(wanted) > 1 else firsts < lasts
                    pile.add(firsts[inside], lasts[inside])
        return {counting: pile.steps() for counting, pile in piles.items()}

    @cached_property
    def _plain_lists(self) -> tuple[dict[str, int], dict[Counting, Bools]]:
        """A number for each listed barcode, and which each row lists. The last is for others."""
        lists = self._lists
        numbers = {barcode: at for at, barcode in enumerate(frozenset().union(*lists.values()))}
        members = {counting: np.zeros(len(numbers) + 1, bool) for counting in lists}
        for counting, listed in lists.items():
            members[counting][[numbers[barcode] for barcode in listed]] = True
        return numbers, members

    @cached_property
    def _lists(self) -> dict[Counting, frozenset[str]]:
        """The barcodes of each row that lists some."""
        lists = {}
        for counting in self._countings:
            if name := counting.barcodes_cluster:
                if name not in (clusters := self._clusters(counting)):
                    hint = suggest(name, clusters)
                    raise InputError(f"{counting.barcodes} has no cluster {quote(name)}.{hint}")
                lists[counting] = clusters[name]
            elif counting.barcodes:
                lists[counting] = self._clusters(counting)[""]
        return lists

    @property
    def _listed(self) -> frozenset[str]:
        """All the barcodes in the row's list or table, of whichever cluster."""
        return frozenset().union(*self._clusters(self._counting).values())

    def _clusters(self, counting: Counting) -> dict[str, frozenset[str]]:
        """Returns the barcodes of each cluster of a table. A list is one cluster with no name."""
        what = "clusters", counting.barcodes_hash, bool(counting.barcodes_cluster)
        if what not in self._tables:
            read = partial(_read_barcodes, counting, self._file.encoding)
            self._tables[what] = cached_header(self._file, self._contigs, what, read)
        return self._tables[what]

    def _no_barcode_matches(self, held: str) -> InputError:
        """Returns the refusal of a list that matches nothing, given one barcode of the reads."""
        return InputError(
            f"No barcode of {self._counting.barcodes} is in {self._file.path}: the list has "
            f"{quote(min(self._listed))}, where the reads have {quote(held)}. "
            f"{'' if self._counting.barcodes_cluster else 'A list has one column. '}"
            "Check for a prefix, or a suffix such as -1."
        )

    def _has_listed_read(self) -> bool:
        """Reads until it finds a read of a listed cell."""
        (everyone := copy.copy(self))._cells = Cells({self._counting: self._listed})
        return any(
            reads.cells is not None and (reads.cells >= 0).any()
            for contig in np.flatnonzero(self.match.held).tolist()
            for reads in everyone._reads(contig, 0, int(self._contigs.lengths[contig]))
        )

    @cached_property
    def _cells(self) -> "Cells | None":
        """None where no row that this reading serves has a list."""
        return Cells(self._lists) if self._lists else None

    def _count(self, contig: int, starts: Ints, ends: Ints) -> dict[Counting, Runs]:
        """Counts the reads for each row, only within the stretches, so that little is kept."""
        rules, wanted = _by_rule(self._countings), Spans.union(starts, ends)
        margin = max(abs(bases) for rule in rules for bases in rule.shift)
        depths = {rule: [Depth() for _ in rows] for rule, rows in rules.items()}
        for start, end in regions(starts, ends):
            for reads in self._reads(contig, max(start - margin, 0), end + margin):
                for rule, own in depths.items():
                    rows = self._cells.rows(rule, reads) if self._cells else None
                    owners, firsts, lasts = _intervals(reads, rule, rows)
                    # A read may touch two regions, and each takes its own part of it.
                    firsts, lasts = firsts.clip(start, end), lasts.clip(start, end)
                    inside = wanted.overlaps(firsts, lasts) if len(wanted) > 1 else firsts < lasts
                    in_row = rows[owners[inside]] if rows is not None and own[1:] else None
                    _deal(firsts[inside], lasts[inside], in_row, own)
        return {
            counting: depth.runs()
            for rule, rows in rules.items()
            for counting, depth in zip(rows, depths[rule], strict=True)
        }


def _by_rule(countings: Iterable[Counting]) -> dict[Counting, list[Counting]]:
    """Groups the rows that differ only in their cluster. No read counts for two of a group."""
    rules = defaultdict(list)
    for counting in countings:
        rules[counting.of_all_clusters].append(counting)
    return rules


def _deal(starts: Array, ends: Array, rows: Array | None, depths: list["Depth"]) -> None:
    """Adds each interval to the depth of its row, or without `rows` to the only one."""
    edges = [0, len(starts)]
    if rows is not None:
        order = np.argsort(rows, kind="stable")
        starts, ends = starts[order], ends[order]
        edges = rows[order].searchsorted(np.arange(len(depths) + 1)).tolist()
    for depth, (low, high) in zip(depths, pairwise(edges), strict=True):
        if high > low:
            depth.add(starts[low:high], ends[low:high])


def _read_barcodes(counting: Counting, encoding: str | None) -> dict[str, frozenset[str]]:
    """Reads the list or the table of cells that a row names."""
    path, is_table = counting.barcodes, bool(counting.barcodes_cluster)
    found = read_clusters(path, encoding) if is_table else {"": _read_list(path, encoding)}
    if identify(path).digest != counting.barcodes_hash:
        raise InputError(f"{path} changed while the job was running. Run the command again.")
    return found


def _read_list(path: str, encoding: str | None) -> frozenset[str]:
    found = []
    text = TextFile(path, encoding)
    if text.check_size() > _MOST:
        raise text.over_limit(f"{_MOST:,} barcodes")
    for number, cells in split_lines(text, "\t"):  # a barcode may have commas
        if (barcode := cells[0]).startswith("#"):
            continue
        if len(cells) > 1 or '"' in barcode:
            raise InputError(
                f"{path}, line {number}: a list of barcodes has one column, but this line is "
                f"{quote(' '.join(cells))}. For a table of clusters, give --cells."
            )
        found.append(barcode)
    if found and found[0].lower() in _HEADINGS:
        del found[0]
    if not found:
        raise InputError(f"{path} lists no barcodes.")
    return frozenset(found)


def find_hashes(wanted: Array, among: Array) -> Ints:
    """Returns where each hash is in a sorted array that is not empty, or else -1."""
    found = among.searchsorted(wanted).clip(max=len(among) - 1)
    return np.where(among[found] == wanted, found, -1)


class Cells:
    """Numbers the barcodes of several lists, so that a read's is looked up once for them all."""

    def __init__(self, lists: dict[Counting, frozenset[str]]) -> None:
        coded = {counting: text_hashes(list(listed)) for counting, listed in lists.items()}
        self._codes = distinct(*coded.values())
        self._rows: dict[Counting, Array] = {}
        for rule, countings in _by_rule(lists).items():
            # The last item stands for the number -1. A small type is sorted sooner.
            rows = np.full(len(self._codes) + 1, -1, np.min_scalar_type(-len(countings) - 1))
            for row, counting in enumerate(countings):
                rows[self.numbers(coded[counting])] = row
            self._rows[rule] = rows

    def rows(self, rule: Counting, reads: Reads) -> Array | None:
        """Returns which of a rule's rows lists each read's cell, or -1; None if it has no list."""
        if rule not in self._rows or reads.cells is None:
            return None
        return np.asarray(self._rows[rule].take(reads.cells))

    def numbers(self, wanted: Array) -> Ints:
        """Returns the number for each barcode's hash, or -1 if no list has it."""
        return find_hashes(wanted, self._codes)


def _intervals(reads: Reads, counting: Counting, rows: Array | None) -> tuple[Array, Array, Array]:
    """Returns the read, the start and the end of each interval that a read adds 1 to."""
    kept = _passing(reads, counting, rows)
    if counting.count == "coverage" and reads.blocks is not None:
        owners, starts, ends = reads.blocks
        places = np.flatnonzero(kept[owners])
        return owners[places], starts[places], ends[places]
    places = np.flatnonzero(kept)
    starts, ends = reads.starts[places], reads.ends[places]
    if counting.count == "coverage":
        return places, starts, ends
    forward, reverse = counting.shift
    sites = np.where(reads.flags[places] & REVERSE, ends + (reverse - 1), starts + forward)
    return places, sites, sites + 1


def _passing(reads: Reads, counting: Counting, rows: Array | None) -> Bools:
    flags, required = reads.flags, counting.require_flags
    kept: Bools = flags & (counting.exclude_flags | required) == required
    if counting.min_mapq and reads.mapq is not None:
        kept &= reads.mapq >= counting.min_mapq
    if rows is not None:
        kept &= rows >= 0
    if counting.strand:
        is_minus = flags & REVERSE != 0
        if counting.library:
            is_minus ^= (flags & SECOND != 0) ^ (counting.library == "reverse")
        kept &= is_minus == (counting.strand == "-")
    return kept


class Depth:
    """A running count of the intervals that lie on each base."""

    def __init__(self) -> None:
        self._edges: Ints = np.zeros(0, np.int64)
        self._steps: Ints = np.zeros(0, np.int64)
        """How the depth changes at each edge."""
        self._starts: list[Array] = []
        self._ends: list[Array] = []
        self._waiting = 0

    def add(self, starts: Array, ends: Array) -> None:
        """Adds intervals, in any order. Empty ones count for nothing."""
        self._starts.append(starts)
        self._ends.append(ends)
        self._waiting += len(starts)
        if self._waiting > max(_MOST_WAITING, len(self._edges)):
            self._merge()

    def runs(self) -> Runs:
        """Returns the depth wherever it is not 0."""
        self._merge()
        depths = np.cumsum(self._steps)
        covered = np.flatnonzero(depths)
        return Runs(self._edges[covered], self._edges[covered + 1], depths[covered].astype(float))

    def _merge(self) -> None:
        if not self._waiting:
            return
        starts, ends = (np.sort(np.concatenate(parts)) for parts in (self._starts, self._ends))
        edges = np.concatenate([self._edges, starts, ends])
        steps = np.concatenate([self._steps, np.repeat([1, -1], len(starts))])
        order = np.argsort(edges, kind="stable")  # quick, since it merges three sorted lists
        edges = edges[order]
        lasts = np.flatnonzero(np.append(edges[1:] != edges[:-1], True))
        self._edges = edges[lasts]
        self._steps = np.diff(np.cumsum(steps[order])[lasts], prepend=0)
        self._starts, self._ends, self._waiting = [], [], 0
