"""Peak calls as a track: 1 inside any interval, else 0."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from genobeam.core.arrays import Array, Bools, Ints
from genobeam.core.notes import Notes
from genobeam.core.spans import Spans
from genobeam.errors import InputError
from genobeam.inputs import bed
from genobeam.inputs.bad_rows import OR_SKIP
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.tracks.formats import text_kinds, text_rows
from genobeam.tracks.formats.base import RunsFile
from genobeam.tracks.formats.matching import Match
from genobeam.tracks.formats.memo import remembered
from genobeam.tracks.formats.plain import Pile, Steps
from genobeam.tracks.runs import Runs
from genobeam.tracks.track import Track

_ROOM = 1 << 36
"""The peaks' axis has this much for each contig, so that a peak past a contig's end is seen."""
_MOST_MISSED = 10
"""By chance alone, a contig that should have this many peaks has none once in 22,000 times."""


class Peaks(RunsFile):
    other_names = ("peak", "narrowpeak", "broadpeak", "gappedpeak")
    is_known_by_content = False

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        self._lengths = contigs.lengths
        self._spans, self.match = remembered(
            contigs, ("peaks", track.file), lambda: _read(track.file, contigs)
        )

    @staticmethod
    def accepts(path: str, head: bytes) -> bool:
        return text_kinds.kind_of_text(path) == "peaks"

    @staticmethod
    def check_is_meant(path: str) -> None:
        text_kinds.check_not_coverage(path)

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
