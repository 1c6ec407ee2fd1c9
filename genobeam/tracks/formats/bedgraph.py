"""bedGraph tracks. Values are rounded to float32, so a file equals the bigWig made from it."""

import math
from contextlib import ExitStack
from functools import partial

import numpy as np

from genobeam.arrays import Ints
from genobeam.errors import InputError
from genobeam.inputs import numbers
from genobeam.inputs.contigs import Contigs
from genobeam.intervals import Spans
from genobeam.tracks.formats import plain
from genobeam.tracks.formats.base import Runs, RunsFile
from genobeam.tracks.formats.plain import Steps
from genobeam.tracks.formats.row_store import Rows, RowStore, reaches
from genobeam.tracks.formats.text_rows import TextLayout, check_plain_bedgraph, kind_of_text
from genobeam.tracks.spec import Track

_NEAR = 1 << 15


def _value(cell: str) -> float:
    if not cell:
        raise ValueError("the row has no value")
    if cell.lower() in numbers.BLANKS:
        return math.nan
    try:
        return float(cell)
    except ValueError:
        return float(numbers.number(cell))


_LAYOUT = TextLayout("a bedGraph", 3, "<f4", _value, may_be_empty=False)


class BedGraph(RunsFile):
    """A text file with a row for each run of bases, and its value in column 4."""

    suffix = r"\.(bg|bdg|bedgraph)"
    other_names = ("bg", "bdg")
    is_known_by_content = False
    upstream_reads_float16 = True

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        self._path = track.file.path
        self._store = RowStore(track.file, _LAYOUT, contigs, stack)
        self.match = self._store.match

    @staticmethod
    def accepts(path: str, head: bytes) -> bool:
        return kind_of_text(path) == "bedgraph"

    @staticmethod
    def check_is_meant(path: str) -> None:
        check_plain_bedgraph(path)

    @staticmethod
    def own_lengths(track: Track) -> dict[str, int]:
        return reaches(track.file, _LAYOUT)

    def runs(self, contig: int, starts: Ints, ends: Ints) -> Runs:
        wanted, regions = Spans.union(starts, ends), Spans.union(starts, ends + _NEAR)
        parts = [Rows(starts[:0], ends[:0], np.zeros(0, np.float32))]
        for start, end in zip(
            regions.starts.tolist(), (regions.ends - _NEAR).tolist(), strict=True
        ):
            for firsts, lasts, values in self._store.rows(contig, start, end):
                firsts, lasts = firsts.clip(start, end), lasts.clip(start, end)
                inside = wanted.overlaps(firsts, lasts)  # the gaps may hold far more rows
                parts.append(Rows(firsts[inside], lasts[inside], values[inside]))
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
        for start, end in plain.regions(starts, ends, _NEAR):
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
