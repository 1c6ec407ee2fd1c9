"""Writes report.html. The same dataset gives the same bytes: only a version's page holds a time."""

import logging
import math
import posixpath
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from genobeam import storage
from genobeam.arrays import Columns
from genobeam.dataset import layout, plan_file
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.output import Output
from genobeam.errors import counted, sized
from genobeam.report import bases, charts, findings
from genobeam.report.gather import ShardTally
from genobeam.report.places import Places
from genobeam.report.signals import ReportedTrack, TrackTable
from genobeam.report.summary import Comparison, Summary, SummaryAccumulator
from genobeam.storage.threads import in_threads

if TYPE_CHECKING:
    import jinja2

_log = logging.getLogger("genobeam")

_LARGE_SHARD = 10_000
_SPLIT_COLOURS = (
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#332288", "#999933",
)  # fmt: skip
_DROP_COLOURS = ("#222222", "#cc3311", "#aa4499", "#8c6d31", "#777777", "#ee8866")
_MOST_LINES = len(_SPLIT_COLOURS)
_KIND_COLOURS = {"peaks": "#d55e00", "negatives": "#555555"}
_BARS = "·▁▂▃▄▅▆▇█"


def render(summary: Summary, warnings: list[str], against: Comparison | None = None) -> bytes:
    """Returns the page, with these warnings at its top."""
    manifest = summary.manifest
    colours = _colours(manifest.splits, _SPLIT_COLOURS)
    page = _template().render(
        mark=layout.REPORT_MARK,
        summary=summary,
        manifest=manifest,
        schema=manifest.record_schema,
        records=sum(manifest.splits.values()),
        warnings=warnings,
        against=against,
        colours=colours,
        drop_colours=_colours(manifest.dropped, _DROP_COLOURS),
        places=summary.places,
        map=_map(summary.places) if summary.places else [],
        histograms=_histograms(summary, colours, against),
        negatives_chart=charts.histogram(
            [charts.Series(gc, _KIND_COLOURS[kind]) for kind, gc in summary.gc_by_kind.items()],
            "GC content of peaks and negatives",
        ),
        curves=_curves(summary, colours),
        command=_command(manifest),
        options=_options(manifest),
        changes=manifest.changes.lines(_file_name) if manifest.changes else [],
        with_faults=_with_faults,
        bases=bases,
        charts=charts,
        KIND_COLOURS=_KIND_COLOURS,
        MOST_LINES=_MOST_LINES,
    )
    return page.encode(errors="backslashreplace")


class StagedReport:
    """The report of a dataset that is being written. It is an `Accumulator`, and its observer.

    A failure here becomes a warning, and never costs the dataset. A shard's part is its tally, or
    else the reason why it has none.
    """

    def __init__(
        self,
        manifest: Manifest,
        shards: Sequence[Any],
        shard_rows: Callable[[int], Columns],
        output: Output,
    ) -> None:
        """Takes the plan's manifest and shards, and what loads a shard's planned rows."""
        self._rows, self._count, self._output = shard_rows, len(shards), output
        self._failure, starts = "", [(shard.split, shard.first) for shard in shards]
        self._accumulator = self._attempt(lambda: SummaryAccumulator(manifest, starts))

    def observer(self, shard: int) -> Self:
        self._gatherer = self._attempt(lambda: self._accumulator.observer(shard))
        return self

    def add(self, batch: Columns) -> None:
        self._attempt(lambda: self._gatherer.add(batch))

    def result(self) -> ShardTally | str:
        return self._attempt(lambda: self._gatherer.result()) or self._failure

    def merge(self, part: ShardTally | str) -> None:
        if isinstance(part, str):
            self._failure = part
        self._attempt(lambda: self._accumulator.merge(part))

    def finish(self, manifest: Manifest) -> Manifest:
        """Stages report.html, and returns the manifest with it and with the report's warnings."""
        self._manifest = manifest
        self._attempt(self._stage)
        if not self._failure:
            return self._manifest
        warning = (
            f"The dataset is validated, but its report could not be made ({self._failure}), so the "
            "report's warnings may be missing. 'genobeam report' tries again."
        )
        return self._manifest.with_warnings(self._manifest.coded_warnings | {warning: "no-report"})

    def _stage(self) -> None:
        plan = storage.read(self._output.waiting(layout.PLAN))
        tables = plan_file.tables_in(plan, "dropped", "near_copies")
        # Threads hide the wait for many small shards' rows, but would hold all of them at once.
        are_large = sum(self._manifest.splits.values()) > _LARGE_SHARD * self._count
        shards = range(self._count)
        rows = map(self._rows, shards) if are_large else in_threads(self._rows, shards)
        places = Places.of(self._manifest, rows, *tables)
        summary = replace(self._accumulator.finish(self._manifest), places=places)
        self._manifest = manifest = self._manifest.with_warnings(findings.warnings(summary))
        if not layout.is_foreign_report(self._output.path(layout.REPORT)):
            file = self._output.stage(layout.REPORT, [render(summary, manifest.warnings)])
            self._manifest = manifest.model_copy(update={"files": [*manifest.files, file]})

    def _attempt(self, step: Callable[[], Any]) -> Any:
        """Returns what a step does, or None if it or an earlier step failed."""
        try:
            return None if self._failure else step()
        except Exception as error:
            _log.warning("The report could not be made.", exc_info=error)
            self._failure = f"{type(error).__name__}: {error}"[:300].rstrip(". :")
            return None


def _file_name(path: str) -> str:
    """Returns a path without its folder, so that a page is the same wherever it is built."""
    return posixpath.basename(path.rstrip("/"))


def _command(manifest: Manifest) -> str:
    """Returns the command that makes the dataset, for a shell in its inputs' common folder."""
    paths = [word for word in manifest.arguments if word.startswith("/")]
    shared = posixpath.commonpath([*map(posixpath.dirname, paths)] or ["/"])

    def relative(word: str) -> str:
        path = posixpath.relpath(word, shared)
        return f"./{path}" if path.startswith(("-", "~")) else path

    words = [relative(word) if word.startswith("/") else word for word in manifest.arguments]
    return shlex.join(["genobeam", *words])


def _options(manifest: Manifest) -> list[str]:
    """Lists each option that has a value, for a dataset that no command makes."""
    return [
        f"{name}={value}"
        for name, value in manifest.options.items()
        if value not in (None, []) and value is not False
    ]


def _colours(names: Iterable[str], first: tuple[str, ...]) -> dict[str, str]:
    """Returns a colour for each name. After `first`, hues step by the golden angle."""
    return {
        name: first[at] if at < len(first) else f"hsl({at * 137.5 % 360:g} 45% {(72, 28)[at % 2]}%)"
        for at, name in enumerate(names)
    }


def _map(places: Places) -> list[charts.MapRow]:
    dropped = {why: s for why, s in places.dropped.items() if why in places.manifest.dropped}
    return charts.rows(places.contigs, [places.labelled(), dropped, {"near-copy": places.copied}])


def _histograms(
    summary: Summary, colours: dict[str, str], against: Comparison | None
) -> dict[str, charts.Chart | None]:
    lines = [(s, colours[split], False) for split, s in summary.samples.items()][:_MOST_LINES]
    if against and against.other.samples:
        theirs, pairs = against.other.samples, against.pairs[:_MOST_LINES]
        lines += [(theirs[pair.other_split], colours[pair.split], True) for pair in pairs]
    gc = [charts.Series(sample.gc, colour, dashed) for sample, colour, dashed in lines]
    unknown = [charts.Series(sample.unknown, colour, dashed) for sample, colour, dashed in lines]
    titled = {"GC content": gc, "Unknown bases": unknown}
    return {title: charts.histogram(series, title) for title, series in titled.items()}


def _curves(summary: Summary, colours: dict[str, str]) -> list[tuple[str, list[charts.Chart]]]:
    """Returns each drawn track's name, and its chart in each example, on one scale."""
    table = next((table for table in summary.tables if table.signal.bins > 1), None)
    if table is None:
        return []
    span, unit = float(table.signal.bins), ""
    if axis := summary.manifest.record_schema.features[table.signal.name].axis:
        span *= axis.step
        span, unit = (span / 1000, " kb") if span > 2000 else (span, " bp")
    rows = []
    for number in summary.examples[0].curves:
        lines = [
            charts.Series(np.nan_to_num(e.curves[number], posinf=0, neginf=0), colours[e.split])
            for e in summary.examples
        ]
        values, name = np.concatenate([line.values for line in lines]), table.tracks[number].name
        limits = min(float(values.min()), 0), max(float(values.max()), 0)
        rows.append((name, [charts.curve(line, span, unit, limits, name) for line in lines]))
    return rows


def _with_faults(table: TrackTable) -> list[tuple[ReportedTrack, str]]:
    """Returns each track with its fault. Those with one come first, to be seen among many."""
    rows = [(track, findings.fault(track, table)) for track in table.tracks]
    return sorted(rows, key=lambda row: not row[1])


def _bars(counts: list[int]) -> str:
    """Returns a histogram as text, which stays light where there are thousands."""
    top = math.log1p(max(*counts, 1))
    return "".join(_BARS[math.ceil(math.log1p(n) / top * (len(_BARS) - 1))] for n in counts)


def _heat(r: float) -> str:
    if math.isnan(r):
        return "#ddd"
    return f"{'#e69f00' if r < 0 else '#3d9bd6'}{round(min(abs(r), 1) * 255):02x}"


def _percent(share: float) -> str:
    """Formats a share, and never as 0% or 100% unless it is just that."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e15 else f"{value + 0.0:.3g}"


def _bases(count: int) -> str:
    return f"{count} bp" if count < 1000 else sized(count).replace("B", "b")


@cache
def _template() -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("genobeam.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # which would add a fifth to the compiling, and each page is made once
    )
    for function in (_percent, _figure, _bases, _bars, _heat, _file_name, counted, sized):
        environment.filters[function.__name__.removeprefix("_")] = function
    environment.filters["n"] = "{:,}".format
    return environment.get_template("report.html")
