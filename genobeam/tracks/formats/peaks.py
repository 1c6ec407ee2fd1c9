"""Peak calls as a track, from a BED or a bigBed: 1 inside any interval, else 0."""

import struct
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from genobeam import storage
from genobeam.arrays import Array, Bools, Ints
from genobeam.errors import Notes
from genobeam.inputs import bed
from genobeam.inputs.bed_layout import BedFormat, ColumnOptions, LayoutFinder
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.inputs.numbers import whole_number
from genobeam.inputs.table import TableReader
from genobeam.inputs.text import TextFile
from genobeam.intervals import Spans
from genobeam.tracks.formats import text_rows
from genobeam.tracks.formats.base import Match, RunsFile, cached_header, match_lengths
from genobeam.tracks.formats.plain import Pile, Steps
from genobeam.tracks.formats.runs import Runs
from genobeam.tracks.spec import Track

_STRIDE = 1 << 36
"""The peaks' axis has this much for each contig, so that a peak past a contig's end is seen."""
_MOST_MISSED = 10
"""By chance alone, a contig that should have this many peaks has none once in 22,000 times."""


class Peaks(RunsFile):
    """Peaks in a BED or a table like one."""

    suffix = r"\.(bed|(narrow|broad|gapped)peak)"
    other_names = ("peak", "narrowpeak", "broadpeak", "gappedpeak")
    holds_peaks = True
    between_runs = 0.0
    check_is_meant = staticmethod(text_rows.check_not_coverage)
    strands_of_rows = staticmethod(text_rows.strands_in)

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        self._file, self._contigs, self._lengths = track.file, contigs, contigs.lengths
        self._spans, self.match = cached_header(
            track.file, contigs, "peaks", lambda: _read(track.file, contigs)
        )

    @classmethod
    def accepts(cls, path: str, head: bytes) -> bool:
        return text_rows.kind_of_text(path) == "peaks"

    def measured(self) -> Bools:
        origins = np.arange(len(self._lengths) + 1) * _STRIDE
        has_peaks = np.diff(self._spans.starts.searchsorted(origins)) > 0
        return _searched_contigs(has_peaks, len(self._spans), self._lengths)

    def runs(self, contig: int, starts: Ints, ends: Ints) -> Runs:
        origin, spans = contig * _STRIDE, self._spans
        first = spans.ends.searchsorted(origin + starts.min(), "right")
        near = slice(first, spans.starts.searchsorted(origin + ends.max()))
        found = spans.starts[near] - origin
        return Runs(found, spans.ends[near] - origin, np.ones(len(found)))

    def plain_steps(self, contig: int, starts: Ints, ends: Ints) -> Steps:
        numbers, positions, levels = self._plain_table
        own = slice(*numbers.searchsorted([contig, contig + 1]))
        if own.start == own.stop:
            return Pile().steps()
        first, last = own.start + positions[own].searchsorted([starts.min(), ends.max()], "right")
        return Steps(positions[first - 1 : last], levels[first - 1 : last].astype(np.float64))

    @cached_property
    def _plain_table(self) -> tuple[Array, Ints, Bools]:
        read = partial(_read_plainly, self._file, self._contigs)
        return cached_header(self._file, self._contigs, "plain peaks", read)


def _searched_contigs(has_peaks: Bools, peaks: int, lengths: Ints) -> Bools:
    """Returns the contigs that have peaks, and those that are short enough to have none."""
    density = peaks / max(int(lengths[has_peaks].sum()), 1)
    return has_peaks | (density * lengths < _MOST_MISSED)


def _read(file: InputFile, contigs: Contigs) -> tuple[Spans, Match]:
    text_rows.check_one_track(file)
    notes, count = Notes(), len(contigs.names)
    unbounded = replace(contigs, lengths=np.full(count, _STRIDE - 1))
    spans = bed.read_spans(
        file.path, unbounded, notes, skip_bad=None, encoding=file.encoding, may_be_empty=False
    )
    contig, start = np.divmod(spans.starts, _STRIDE)
    past = start >= contigs.lengths[contig]
    conflicts = {
        number: f"it has a peak at {contigs.names[number]}:{at}, past that contig's end"
        for number, at in zip(contig[past].tolist(), start[past].tolist(), strict=True)
    }
    held, names = np.ones(count, bool), np.zeros(0, "S1")
    return spans, Match(file.path, held, names, conflicts, notes, has_lengths=False)


def _read_plainly(file: InputFile, contigs: Contigs) -> tuple[Array, Ints, Bools]:
    """Returns the contig, position and level of each step, for validation.

    It shares with `_read` only how lines are cut into cells, and which column is which.
    """
    table = TableReader(TextFile(file.path, file.encoding), BedFormat(contigs, {}))
    chunks = table.chunks()
    first = next(chunks)
    layout = LayoutFinder(table, first, contigs, ColumnOptions(is_mask=True), Notes()).layout()
    decimal_comma = table.dialect.delimiter == ";"

    def position(cell: str) -> int:
        try:
            return int(cell)
        except ValueError:
            return whole_number(cell, decimal_comma)

    edges: dict[str, list[int]] = defaultdict(list)
    for chunk in chain([first], chunks):
        columns = map(chunk.column, (layout.chrom, layout.start, layout.end))
        for name, start, end in zip(*columns, strict=True):
            edges[name] += position(start) - layout.one_based, position(end)
    piles: dict[int, Pile] = defaultdict(Pile)
    for name, own in edges.items():
        if (contig := contigs.find(name)) is not None:
            pairs = np.array(own, np.float64).clip(0, contigs.lengths[contig]).astype(np.int64)
            piles[contig].add(pairs[0::2], pairs[1::2])
    found = sorted(piles) or [0]
    positions, depths = zip(*(piles[contig].steps() for contig in found), strict=True)
    numbers = np.repeat(np.array(found, np.int32), list(map(len, positions)))
    return numbers, np.concatenate(positions), np.concatenate(depths) > 0


class BigBed(RunsFile):
    """Peaks in a bigBed file."""

    suffix = r"\.(bb|bigbed)"
    other_names = ("bb",)
    magic = b"\xeb\xf2\x89\x87|\x87\x89\xf2\xeb"
    holds_peaks = True
    between_runs = 0.0

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        import pybigtools

        path = self._path = track.file.path
        self._lengths = contigs.lengths
        self._library = pybigtools.open(stack.enter_context(storage.open_read(path)))
        stack.callback(self._library.close)
        self.match = cached_header(
            track.file,
            contigs,
            "bigbed",
            lambda: match_lengths(path, self._library.chroms(), contigs),
        )

    def measured(self) -> Bools:
        # The header lists only contigs with peaks. The data begins with the number of peaks.
        head = storage.read(self._path, 0, 24)
        word = struct.Struct("<Q" if head[0] == 0xEB else ">Q")
        [peaks] = word.unpack(storage.read(self._path, word.unpack_from(head, 16)[0], 8))
        return _searched_contigs(self.match.held, peaks, self._lengths)

    def runs(self, contig: int, starts: Ints, ends: Ints) -> Runs:
        rows = self._library.records(self.match.name(contig), int(starts.min()), int(ends.max()))
        peaks = Spans.union(*np.array([row[:2] for row in rows], np.int64).reshape(-1, 2).T)
        return Runs(peaks.starts, peaks.ends, np.ones(len(peaks)))

    def plain_steps(self, contig: int, starts: Ints, ends: Ints) -> Steps:
        rows = list(
            self._library.records(self.match.name(contig), int(starts.min()), int(ends.max()))
        )
        pile = Pile()
        pile.add(*(np.array([row[at] for row in rows], np.int64) for at in (0, 1)))
        positions, depths = pile.steps()
        return Steps(positions, depths.clip(max=1))
