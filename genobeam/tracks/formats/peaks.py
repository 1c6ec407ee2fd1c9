"""Peak calls as a track, from a BED or a bigBed: 1 inside any interval, else 0."""

import struct
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from genobeam import storage
from genobeam.arrays import Array, Bools, Ints
from genobeam.errors import InputError, Notes
from genobeam.inputs import bed
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.inputs.table import OR_SKIP
from genobeam.intervals import Spans
from genobeam.tracks.cached import remembered
from genobeam.tracks.formats import text_rows
from genobeam.tracks.formats.base import Match, Runs, RunsFile, match_lengths
from genobeam.tracks.formats.plain import Pile, Steps
from genobeam.tracks.spec import Track

_ROOM = 1 << 36
"""The peaks' axis has this much for each contig, so that a peak past a contig's end is seen."""
_MOST_MISSED = 10
"""By chance alone, a contig that should have this many peaks has none once in 22,000 times."""


class Peaks(RunsFile):
    other_names = ("peak", "narrowpeak", "broadpeak", "gappedpeak")
    is_known_by_content = False
    holds_peaks = True

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        self._lengths = contigs.lengths
        self._spans, self.match = remembered(
            contigs, ("peaks", track.file), lambda: _read(track.file, contigs)
        )

    @staticmethod
    def accepts(path: str, head: bytes) -> bool:
        return text_rows.kind_of_text(path) == "peaks"

    @staticmethod
    def check_is_meant(path: str) -> None:
        text_rows.check_not_coverage(path)

    def measured(self) -> Bools:
        origins = np.arange(len(self._lengths) + 1) * _ROOM
        has_peaks = np.diff(self._spans.starts.searchsorted(origins)) > 0
        return searched_contigs(has_peaks, len(self._spans), self._lengths)

    def runs(self, contig: int, starts: Ints, ends: Ints) -> Runs:
        origin, spans = contig * _ROOM, self._spans
        first = spans.ends.searchsorted(origin + starts.min(), "right")
        near = slice(first, spans.starts.searchsorted(origin + ends.max()))
        found = spans.starts[near] - origin
        return Runs(found, spans.ends[near] - origin, np.ones(len(found)))

    def bases(self, contig: int, start: int, end: int) -> Array:
        return np.nan_to_num(super().bases(contig, start, end), copy=False)

    def plain_steps(self, contig: int, starts: Ints, ends: Ints) -> Steps:
        origin, spans, pile = contig * _ROOM, self._spans, Pile()
        first, last = spans.starts.searchsorted([origin + starts.min(), origin + ends.max()])
        near = slice(max(first - 1, spans.starts.searchsorted(origin)), last)
        pile.add(spans.starts[near] - origin, spans.ends[near] - origin)
        return pile.steps()


def searched_contigs(has_peaks: Bools, peaks: int, lengths: Ints) -> Bools:
    """Returns the contigs that have peaks, and those that are short enough to have none."""
    density = peaks / max(int(lengths[has_peaks].sum()), 1)
    return has_peaks | (density * lengths < _MOST_MISSED)


def _read(file: InputFile, contigs: Contigs) -> tuple[Spans, Match]:
    text_rows.check_one_track(file)
    notes, count = Notes(), len(contigs.names)
    roomy = replace(contigs, lengths=np.full(count, _ROOM - 1))
    try:
        spans = bed.read_spans(file.path, roomy, notes, encoding=file.encoding, may_be_empty=False)
    except InputError as error:  # a track's rows are never skipped
        raise InputError(str(error).replace(OR_SKIP, "")) from None
    contig, start = np.divmod(spans.starts, _ROOM)
    past = start >= contigs.lengths[contig]
    conflicts = {
        number: f"it has a peak at {contigs.names[number]}:{at}, past that contig's end"
        for number, at in zip(contig[past].tolist(), start[past].tolist(), strict=True)
    }
    held, names = np.ones(count, bool), np.zeros(0, "S1")
    return spans, Match(file.path, held, names, conflicts, notes, has_lengths=False)


class BigBed(RunsFile):
    other_names = ("bb",)
    holds_peaks = True

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        import pybigtools

        path = self._path = track.file.path
        self._lengths = contigs.lengths
        self._library = pybigtools.open(stack.enter_context(storage.open_read(path)))
        stack.callback(self._library.close)
        self.match = remembered(
            contigs,
            ("bigbed", track.file),
            lambda: match_lengths(path, self._library.chroms(), contigs),
        )

    @staticmethod
    def accepts(path: str, head: bytes) -> bool:
        return head[:4] in (b"\xeb\xf2\x89\x87", b"\x87\x89\xf2\xeb")

    def measured(self) -> Bools:
        # The header lists only contigs with peaks. The data begins with the number of peaks.
        head = storage.read(self._path, 0, 24)
        word = struct.Struct("<Q" if head[0] == 0xEB else ">Q")
        [peaks] = word.unpack(storage.read(self._path, word.unpack_from(head, 16)[0], 8))
        return searched_contigs(self.match.held, peaks, self._lengths)

    def runs(self, contig: int, starts: Ints, ends: Ints) -> Runs:
        rows = self._library.records(self.match.name(contig), int(starts.min()), int(ends.max()))
        edges = np.array([row[:2] for row in rows], np.int64).reshape(-1, 2)
        peaks = Spans.union(edges[:, 0], edges[:, 1])
        return Runs(peaks.starts, peaks.ends, np.ones(len(peaks)))

    def bases(self, contig: int, start: int, end: int) -> Array:
        return np.nan_to_num(super().bases(contig, start, end), copy=False)

    def plain_steps(self, contig: int, starts: Ints, ends: Ints) -> Steps:
        rows = list(
            self._library.records(self.match.name(contig), int(starts.min()), int(ends.max()))
        )
        pile = Pile()
        pile.add(*(np.array([row[at] for row in rows], np.int64) for at in (0, 1)))
        positions, depths = pile.steps()
        return Steps(positions, depths.clip(max=1))
