"""Lays out the report's pictures: line charts, the genome map and the arcs of near-copies.

The templates turn what is returned here into SVG.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from genobeam.arrays import Array, Ints, distinct
from genobeam.errors import some
from genobeam.inputs.contigs import Contigs
from genobeam.intervals import Spans
from genobeam.report.places import SIDES, Copy

_BARS = 25
_HEADROOM = 1.05


class Series(NamedTuple):
    """The values of one line, and how it is drawn."""

    values: Array
    colour: str
    dashed: bool = False


class Scale(NamedTuple):
    """A linear axis from `low` to `high`, which is `pixels` long."""

    low: float
    high: float
    pixels: int
    most_ticks: int
    unit: str

    def place(self, values: Array) -> list[float]:
        """Returns how far along the axis each value lies, rounded so that the page stays small."""
        return list(np.round(self.pixels * (values - self.low) / self._range, 1).tolist())

    def ticks(self) -> list[tuple[float, str]]:
        """Returns the place and the label of some round values."""
        rough = self._range / self.most_ticks
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * n for n in (1, 2, 5, 10) if power * n >= rough * 0.999)
        last = math.floor((self.low + self._range) / step + 1e-9)
        values = np.arange(math.ceil(self.low / step), last + 1) * step
        return list(zip(self.place(values), (f"{v:.6g}{self.unit}" for v in values), strict=True))

    @property
    def _range(self) -> float:
        return self.high - self.low or 1


class Chart(NamedTuple):
    """Lines of equally wide steps, which span the x axis."""

    title: str
    x: Scale
    y: Scale
    lines: Sequence[Series]

    def path(self, line: Series) -> str:
        """Returns a line's SVG path, with y counting upwards."""
        rights = self.x.place(np.linspace(self.x.low, self.x.high, len(line.values) + 1)[1:])
        heights = self.y.place(line.values.astype(float))
        steps = (f"V{y:g}H{x:g}" for x, y in zip(rights, heights, strict=True))
        return f"M0 {heights[0]:g}{''.join(steps)}"


def histogram(series: Sequence[Series], title: str) -> Chart | None:
    """Returns the share of each series' windows by percentage, or None if every value is 0."""
    series = [one for one in series if len(one.values)]
    if not any(one.values.any() for one in series):
        return None
    low = math.floor(100 * min(one.values.min() for one in series))
    high = math.ceil(100 * max(one.values.max() for one in series))
    bars = int(np.clip(2 * math.sqrt(min(len(one.values) for one in series)), 10, _BARS))
    low, high = (low, high) if high > low else (min(low, 99), min(low, 99) + 1)
    edges = np.linspace(low, high, bars + 1)
    shares = [
        one._replace(values=100 * np.histogram(100 * one.values, edges)[0] / len(one.values))
        for one in series
    ]
    top = max(float(one.values.max()) for one in shares)
    x = Scale(low, high, 420, 6, "%")
    return Chart(title, x, Scale(0, top * _HEADROOM, 160, 5, "%"), shares)


def curve(series: Series, span: float, unit: str, limits: tuple[float, float], title: str) -> Chart:
    """Returns the chart of one track along a window."""
    y = Scale(limits[0], limits[1] * _HEADROOM, 72, 3, "")
    return Chart(title, Scale(0, span, 280, 4, unit), y, [series])


COLUMNS = 400
STEPS = 12
"""The height of a lane."""
_FULL_ROWS = 16
_MOST_OWN_ROWS = 40


class MapRow(NamedTuple):
    """One row of the genome map: a long contig, or several short ones."""

    name: str
    contigs: str
    bases: int
    columns: int
    lanes: list[list[tuple[str, str]]]
    """For each lane, the names of its layers with their SVG paths, in the order of painting."""


def rows(contigs: Contigs, lanes: list[dict[str, Spans]]) -> list[MapRow]:
    """Returns the map's rows on one scale: each long contig, then the short ones end to end."""
    lengths = contigs.lengths
    width = max(int(lengths.max()), math.ceil(lengths.sum() / _FULL_ROWS))
    longest = np.argsort(-lengths, kind="stable")[:_MOST_OWN_ROWS]
    if len(lengths) > _MOST_OWN_ROWS:
        longest = longest[lengths[longest] * 8 >= width]
    short = np.delete(np.arange(len(lengths)), longest)
    groups = [*np.sort(longest)[:, None], *_wrapped(short, lengths, width)]
    return [_row(contigs, group, width, lanes) for group in groups]


def _wrapped(numbers: Ints, lengths: Ints, width: int) -> Iterator[Ints]:
    while len(numbers):
        fit = int(np.searchsorted(np.cumsum(lengths[numbers]), width, "right"))
        yield numbers[:fit]
        numbers = numbers[fit:]


def _row(contigs: Contigs, group: Ints, width: int, lanes: list[dict[str, Spans]]) -> MapRow:
    ends = np.cumsum(contigs.lengths[group])
    bases = int(ends[-1])
    columns = max(round(COLUMNS * bases / width), 1)
    edges = np.arange(columns + 1) * bases // columns
    cuts = distinct(edges, ends)
    # Each stretch between cuts lies in one column and one contig.
    member = np.searchsorted(ends, cuts[:-1], "right")
    starts = cuts[:-1] + (contigs.offsets[group] + contigs.lengths[group] - ends)[member]
    stops, column = starts + np.diff(cuts), np.searchsorted(edges, cuts[:-1], "right") - 1
    painted = []
    for lane in lanes:
        covered = {name: spans.covered(starts, stops) for name, spans in lane.items()}
        painted.append(
            _stacked({n: np.bincount(column, c, columns) for n, c in covered.items() if c.any()})
        )
    names = [contigs.names[number] for number in group]
    name = names[0] if len(names) == 1 else f"{len(names):,} contigs"
    return MapRow(name, some(names), bases, columns, painted)


def _stacked(covered: dict[str, Array]) -> list[tuple[str, str]]:
    """Divides each column's height among the layers by their bases, so sparse windows show."""
    if not covered:
        return []
    below = np.cumsum(list(covered.values()), axis=0)
    heights = np.rint(STEPS * below / np.maximum(below[-1], 1)).astype(int)
    return [(name, _outline(top)) for name, top in zip(covered, heights, strict=True)][::-1]


def _outline(heights: Ints) -> str:
    changes = np.flatnonzero(np.diff(heights, prepend=0))
    steps = zip(changes.tolist(), heights[changes].tolist(), strict=True)
    return "M0 0" + "".join(f"H{x}V{y}" for x, y in steps) + f"H{len(heights)}V0Z"


ARCS_WIDTH, ARCS_HEIGHT = 1000, 130
_LETTER_WIDTH = 7


class Bar(NamedTuple):
    """A contig under the arcs. Its name is empty where that would not fit."""

    name: str
    left: float
    width: float


class Arc(NamedTuple):
    """A pair of near-copies, its SVG path, and the place and the split of each end."""

    copy: Copy
    path: str
    ends: list[tuple[float, str]]


def bars(contigs: Contigs) -> list[Bar]:
    """Returns the contigs that are wide enough to see, laid end to end."""
    scale, found = _arc_scale(contigs), []
    for number in np.flatnonzero(contigs.lengths * scale >= 3).tolist():
        name, width = contigs.names[number], round(float(contigs.lengths[number] * scale) - 1, 1)
        name = name if len(name) * _LETTER_WIDTH <= width + _LETTER_WIDTH else ""
        found.append(Bar(name, round(float(contigs.offsets[number] * scale), 1), width))
    return found


def arcs(contigs: Contigs, copies: list[Copy]) -> list[Arc]:
    """Returns an arc over the bars for each pair."""
    scale, found = _arc_scale(contigs), []
    offsets = dict(zip(contigs.names, contigs.offsets.tolist(), strict=True))
    for copy in copies:
        ends = []
        for side in SIDES:
            place = offsets[copy[side + "chrom"]] + copy[side + "copy_start"]
            ends.append((round(place * scale, 1), copy[side + "split"]))
        ends.sort()
        (left, _), (right, _) = ends
        rise = 10 + (ARCS_HEIGHT - 14) * ((right - left) / ARCS_WIDTH) ** 0.5
        radius = max(right - left, 0.1) / 2
        path = f"M{left} {ARCS_HEIGHT}A{radius:.2f} {rise:.0f} 0 0 1 {right} {ARCS_HEIGHT}"
        found.append(Arc(copy, path, ends))
    return found


def _arc_scale(contigs: Contigs) -> float:
    return ARCS_WIDTH / int(contigs.offsets[-1] + contigs.lengths[-1])
