"""Tracks that are text with a row for each interval: bedGraph, fragments and tagAlign."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import ClassVar

import numpy as np
import xxhash

from genobeam.arrays import Ints, text_hashes
from genobeam.errors import InputError, Notes, counted, quote
from genobeam.inputs import numbers
from genobeam.inputs.contigs import Contigs
from genobeam.intervals import Spans
from genobeam.tracks.formats import plain, text_rows
from genobeam.tracks.formats.base import NEAR, RunsFile, regions
from genobeam.tracks.formats.plain import PlainReads, Steps
from genobeam.tracks.formats.reads import Reads, ReadsFile, find_hashes
from genobeam.tracks.formats.row_store import RowStore, StoredRows, reaches
from genobeam.tracks.formats.runs import Runs
from genobeam.tracks.formats.text_rows import TextLayout, check_plain_bedgraph, kind_of_text
from genobeam.tracks.spec import REVERSE, Track, shift_text


def _value(cell: str) -> float:
    if not cell:
        raise ValueError("the row has no value")
    if cell.lower() in numbers.BLANKS:
        return math.nan
    try:
        return float(cell)
    except ValueError:
        return float(numbers.number(cell))


_BEDGRAPH = TextLayout("a bedGraph", 3, "<f4", _value, may_be_empty=False)


class BedGraph(RunsFile):
    """A text file with a row for each run of bases, and its value in column 4.

    Values are rounded to float32, so a file equals the bigWig made from it.
    """

    suffix = r"\.(bg|bdg|bedgraph)"
    other_names = ("bg", "bdg")
    upstream_reads_float16 = True
    check_is_meant = staticmethod(check_plain_bedgraph)

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        self._path = track.file.path
        self._store = RowStore(track.file, _BEDGRAPH, contigs, stack)
        self.match = self._store.match

    @classmethod
    def accepts(cls, path: str, head: bytes) -> bool:
        return kind_of_text(path) == "bedgraph"

    @staticmethod
    def own_lengths(track: Track) -> dict[str, int]:
        return reaches(track.file, _BEDGRAPH)

    def runs(self, contig: int, starts: Ints, ends: Ints) -> Runs:
        wanted = Spans.union(starts, ends)
        parts = [StoredRows(starts[:0], ends[:0], np.zeros(0, np.float32))]
        for start, end in regions(starts, ends):
            for firsts, lasts, values in self._store.rows(contig, start, end):
                firsts, lasts = firsts.clip(start, end), lasts.clip(start, end)
                inside = wanted.overlaps(firsts, lasts)  # the gaps may hold far more rows
                parts.append(StoredRows(firsts[inside], lasts[inside], values[inside]))
        firsts, lasts, values = map(np.concatenate, zip(*parts, strict=True))
        filled = np.flatnonzero(firsts < lasts)
        order = filled[np.argsort(firsts[filled], kind="stable")]
        runs = Runs(firsts[order], lasts[order], values[order])
        if len(shared := np.flatnonzero(runs.starts[1:] < runs.ends[:-1])):
            raise self._overlap(contig, int(runs.starts[shared[0] + 1]))
        return runs

    def plain_steps(self, contig: int, starts: Ints, ends: Ints) -> Steps:
        parts = [(starts[:0], ends[:0], np.zeros(0, np.float32))]
        wanted = Spans.union(starts, ends)
        for start, end in plain.regions(starts, ends, NEAR):
            for firsts, lasts, values in self._store.plain_rows(contig, start, end):
                firsts, lasts = firsts.clip(start, end), lasts.clip(start, end)
                inside = wanted.overlaps(firsts, lasts)
                parts.append((firsts[inside], lasts[inside], values[inside]))
        firsts, lasts, values = map(np.concatenate, zip(*parts, strict=True))
        return Steps.of_intervals(firsts, lasts, values, partial(self._overlap, contig))

    def _overlap(self, contig: int, position: int) -> InputError:
        return InputError(
            f"The bedGraph {self._path} has rows that overlap, as at "
            f"{self.match.name(contig)}:{position}, so some bases have two values. If it holds "
            "peaks, write peaks in a format column of the targets table."
        )


class TextReads(ReadsFile):
    """A text file with a row for each read or fragment."""

    kind: ClassVar[str]
    """What `kind_of_text` calls it."""
    layout: ClassVar[TextLayout]

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        super().__init__(track, contigs, stack)
        self._store = RowStore(track.file, self.layout, contigs, stack)
        self.match = self._store.match

    @classmethod
    def accepts(cls, path: str, head: bytes) -> bool:
        return kind_of_text(path) == cls.kind

    @classmethod
    def check_has_reads(cls, path: str) -> None:
        text_rows.check_one_kind_of_read(path, cls.kind)


def _barcode_hash(barcode: str) -> int:
    return xxhash.xxh3_64_intdigest(barcode.encode())  # as `text_hashes` gives it


class Fragments(TextReads):
    """A file with a row for each fragment, and its cell's barcode in column 4.

    A fragment counts as a forward read and a reverse one. Its number of duplicates is not read.
    """

    suffix = r"((?<=fragments)|(?<=frags))(\.sorted)?\.tsv"
    other_names = ("fragment",)
    read_columns = ("count", "shift", "strand", "barcodes", "barcodes_cluster")
    kind = "fragments"
    layout = TextLayout("a fragments file", 3, "<u8", _barcode_hash)
    _comes_shifted = True

    def check(self, notes: Notes) -> None:
        counting, path, held = self._counting, self._file.path, self._store.distinct
        if counting.count == "coverage" and counting.strand:
            raise InputError(f"A fragment covers both strands, so leave strand blank for {path}.")
        forward, reverse = counting.shift
        is_tn5 = forward in (4, 5) and reverse in (-4, -5)
        if is_tn5 and self._comes_shifted and self._first_barcode() not in ("", ".", "N"):
            raise InputError(
                f"{path} would be shifted twice, by {shift_text(counting.shift)} after the +4/-5 "
                "that the fragments of single cells come with. Give 0/+1, in --cut-shift or a "
                "shift column. If they are not shifted yet, write unshifted-fragments in a format "
                "column of the targets table."
            )
        if not counting.barcodes:
            return
        listed, absent = sorted(self._listed), []
        if len(held):  # or else there were too many to keep
            absent = np.flatnonzero(find_hashes(text_hashes(listed), held) < 0).tolist()
        if len(absent) == len(listed) or not (len(held) or self._has_listed_read()):
            raise self._no_barcode_matches(self._first_barcode())
        if absent:
            notes.warn(
                "missing-barcodes",
                f"{path} lacks {len(absent):,} of the {counted(len(listed), 'barcode')} in "
                f"{counting.barcodes}, such as {quote(listed[absent[0]])}.",
            )

    def _reads(self, contig: int, start: int, end: int) -> Iterator[Reads]:
        for starts, ends, codes in self._store.rows(contig, start, end):
            count = len(starts)
            yield Reads(
                np.tile(starts, 2),
                np.tile(ends, 2),
                np.repeat(np.array([0, REVERSE], np.uint8), count),
                cells=np.tile(self._cells.numbers(codes), 2) if self._cells else None,
                blocks=(np.arange(count), starts, ends),
            )

    def _plain_reads(self, contig: int, start: int, end: int) -> Iterator[PlainReads]:
        for starts, ends, cells in self._store.plain_rows(contig, start, end):
            listed = cells.tolist() if self._lists else None
            forward, nothing = np.zeros(len(starts), np.uint16), starts[:0]
            yield PlainReads(starts, ends, forward, None, listed)
            yield PlainReads(starts, ends, forward + 16, None, listed, (nothing, nothing, nothing))

    def _first_barcode(self) -> str:
        first = next(text_rows.chunks(self._file)).text.partition(b"\n")[0]
        return text_rows.read_row(first.decode(), self.layout)[3]


class UnshiftedFragments(Fragments):
    """Fragments that the targets table says have had no shift. `Fragments` accepts them first."""

    _comes_shifted = False


def _flags(strand: str) -> int:
    if strand not in ("+", "-"):
        raise ValueError(f"the strand in column 6 is {quote(strand)}, and not + or -")
    return REVERSE if strand == "-" else 0


class TagAlign(TextReads):
    """A file with a row for each read, and its strand in column 6."""

    suffix = r"\.tagalign"
    read_columns = ("count", "shift", "strand")
    kind = "tagalign"
    layout = TextLayout("a tagAlign file", 5, "u1", _flags)

    def _reads(self, contig: int, start: int, end: int) -> Iterator[Reads]:
        return (Reads(*rows) for rows in self._store.rows(contig, start, end))

    def _plain_reads(self, contig: int, start: int, end: int) -> Iterator[PlainReads]:
        for starts, ends, strands in self._store.plain_rows(contig, start, end):
            yield PlainReads(starts, ends, 16 * (strands == "-"))
