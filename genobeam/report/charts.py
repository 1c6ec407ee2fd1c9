"""Draws the report's line charts and its map of the genome."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

import leather  # type: ignore[import-untyped]
import numpy as np
from markupsafe import Markup

from genobeam.arrays import Array, Ints
from genobeam.errors import some
from genobeam.inputs.contigs import Contigs
from genobeam.intervals import Spans

_BARS = 25
_LABEL_WIDTH = 4


class Series(NamedTuple):
    values: Array
    colour: str
    dashed: bool = False


class _Scale(leather.Scale):  # type: ignore[misc]
    """Linear, with round ticks, and rounded so that the page stays small."""

    def __init__(self, low: float, high: float, most_ticks: int) -> None:
        self._low, self._high = low, high if high > low else low + 1
        rough = (self._high - low) / most_ticks
        unit = 10.0 ** math.floor(math.log10(rough))
        self._step = next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough * 0.999)

    def contains(self, value: float) -> bool:
        return self._low <= value <= self._high

    def project(self, value: float, first: float, last: float) -> float:
        return round(first + (last - first) * (value - self._low) / (self._high - self._low), 1)

    def ticks(self) -> list[float]:
        first, last = math.ceil(self._low / self._step), math.floor(self._high / self._step + 1e-9)
        return [number * self._step for number in range(first, last + 1)]


class _Line(leather.Line):  # type: ignore[misc]
    def legend_to_svg(self, series: Any, palette: Any) -> list[Any]:
        """The page has one legend for all charts."""
        return []


def histogram(series: Sequence[Series], title: str) -> Markup:
    """The share of each series' windows in each stretch of a percentage. Empty if all are 0."""
    series = [one for one in series if len(one.values)]
    if not any(one.values.any() for one in series):
        return Markup()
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
    return _steps(shares, edges, (0, top * 1.05, 5), ("%", "%"), (480, 220), title)


def curve(
    series: Series, span: float, unit: str, limits: tuple[float, float], title: str
) -> Markup:
    """One track along a window."""
    edges = np.linspace(0, span, len(series.values) + 1)
    return _steps([series], edges, (limits[0], limits[1] * 1.05, 3), (unit, ""), (340, 120), title)


def _steps(
    series: Sequence[Series],
    edges: Array,
    heights: tuple[float, float, int],
    units: tuple[str, str],
    size: tuple[int, int],
    title: str,
) -> Markup:
    chart = leather.Chart()
    chart.set_x_scale(_Scale(float(edges[0]), float(edges[-1]), size[0] // 75))
    chart.set_y_scale(_Scale(*heights))
    chart.add_x_axis(tick_formatter=_labeller(units[0], 0))
    chart.add_y_axis(tick_formatter=_labeller(units[1], _LABEL_WIDTH))
    for one in series:
        points = zip(edges.repeat(2)[1:-1].tolist(), one.values.repeat(2).tolist(), strict=True)
        line = _Line(one.colour, 1.5, "4 3" if one.dashed else None)
        chart.add_series(leather.Series(list(points)), line)
    box = f"0 0 {size[0]} {size[1]}"
    root = ElementTree.Element("svg", {"class": "chart", "viewBox": box, "role": "img"})
    ElementTree.SubElement(root, "title").text = title
    root.append(chart.to_svg_group(*size))
    return Markup(ElementTree.tostring(root, "unicode"))  # which has escaped all text


def _labeller(unit: str, width: int) -> Callable[[float, int, int], str]:
    return lambda value, index, count: f"{value:.6g}{unit}".rjust(width)


COLUMNS = 400
STEPS = 12
"""The height of a lane."""
_FULL_ROWS = 16
_MOST_OWN_ROWS = 40


class MapRow(NamedTuple):
    name: str
    contigs: str
    bases: int
    columns: int
    lanes: list[list[tuple[str, str]]]
    """For each lane, the names of its layers with their SVG paths, in the order of painting."""


def rows(contigs: Contigs, lanes: list[dict[str, Spans]]) -> list[MapRow]:
    """A row for each long contig, then the short ones end to end. All share one scale."""
    lengths = contigs.lengths
    width = max(int(lengths.max()), math.ceil(lengths.sum() / _FULL_ROWS))
    longest = np.argsort(-lengths, kind="stable")[:_MOST_OWN_ROWS]
    if len(lengths) > _MOST_OWN_ROWS:
        longest = longest[lengths[longest] * 8 >= width]
    short = np.setdiff1d(np.arange(len(lengths)), longest)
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
    cuts = np.union1d(edges, ends)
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
    """Layers share a column's height by their bases in it, so that sparse windows still show."""
    if not covered:
        return []
    below = np.cumsum(list(covered.values()), axis=0)
    heights = np.rint(STEPS * below / np.maximum(below[-1], 1)).astype(int)
    return [(name, _outline(top)) for name, top in zip(covered, heights, strict=True)][::-1]


def _outline(heights: Ints) -> str:
    changes = np.flatnonzero(np.diff(heights, prepend=0))
    steps = zip(changes.tolist(), heights[changes].tolist(), strict=True)
    return "M0 0" + "".join(f"H{x}V{y}" for x, y in steps) + f"H{len(heights)}V0Z"
