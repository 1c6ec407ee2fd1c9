"""Replicates: the rows of a targets table that share a `merge` value become one track."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from genobeam.errors import Notes, quote, some
from genobeam.inputs import numbers
from genobeam.tracks.discovery import refuse_all
from genobeam.tracks.spec import Replicate, Track, TrackSpec, Transform
from genobeam.tracks.table import TargetRow

_SHARED = ("sum_stat", "clip", "clip_soft", "depth")


def merged(rows: Sequence[TargetRow], transform: Transform, notes: Notes) -> list[TargetRow]:
    """Returns a row for each track. A merged one stands where the first of its rows stood."""
    by_name: dict[object, list[int]] = defaultdict(list)
    for at, ((spec, *_), cells) in enumerate(rows):
        name = cells.get("merge", "")
        by_name[at if name.lower() in numbers.BLANKS else (spec.output, name)].append(at)
    if len(groups := list(by_name.values())) == len(rows):
        return list(rows)
    place = {at: new for new, group in enumerate(groups) for at in group}
    found, problems = list[TargetRow](), []
    for group in groups:
        own = [rows[at] for at in group]
        pairs = [-1 if (pair := rows[at].spec.strand_pair) == at else place[pair] for at in group]
        if problem := _conflict(own, pairs, len(found), transform):
            problems.append(f"The rows with {quote(own[0].cells['merge'])} in merge {problem}")
        row = _mean_of(own) if len(own) > 1 else own[0]
        found.append(row.changed(strand_pair=len(found) if pairs[0] < 0 else pairs[0]))
    refuse_all(problems)
    means = [f"{r.spec.identifier} ({len(r.spec.merged)} rows)" for r in found if r.spec.merged]
    notes.tell(f"Merged into their mean: {some(means, 12)}.")
    return found


def _conflict(rows: list[TargetRow], pairs: list[int], place: int, transform: Transform) -> str:
    """Says why rows cannot be merged. `pairs` has the places of their opposite strands, or -1."""
    specs = [row.spec for row in rows]
    stated = {row.cells.get("strand", "").lower() for row in rows}
    if place in pairs or (stated & {"+", "plus"} and stated & {"-", "minus"}):
        return "are of both strands. Give each strand a value of its own."
    if len(set(pairs)) > 1:
        return "have opposite strands that are not merged alike. Check strand_pair and merge."
    for name in _SHARED:
        if len({getattr(spec, name) for spec in specs}) > 1:
            return f"differ in {name}. Give them the same."
    if len({abs(spec.scale) for spec in specs}) > 1 and not _is_scaled_alike(specs[0], transform):
        return "differ in scale, which this transform applies after they are merged. Give them one."
    return ""


def _is_scaled_alike(spec: TrackSpec, transform: Transform) -> bool:
    """Returns whether the scale has the same effect on the bases as where it is applied."""
    is_linear = transform.statistics[spec.sum_stat].squash is np.asarray
    return transform.scales_first or (is_linear and not spec.clip and not spec.clip_soft)


def _mean_of(rows: list[TargetRow]) -> TargetRow:
    """Returns the row of their mean. Scales that differ in size go into the weights."""
    first, specs = rows[0], [row.spec for row in rows]
    scale = first.spec.scale
    if any(abs(spec.scale) != abs(scale) for spec in specs):
        scale /= abs(scale)
    replicates = tuple(
        Replicate(
            **{name: getattr(spec, name) for name in Replicate.model_fields if name != "weight"},
            weight=spec.scale / scale / len(rows),
        )
        for spec in specs
    )
    names = {spec.identifier for spec in specs}
    cells = {
        name: cell if all(row.cells.get(name) == cell for row in rows) else ""
        for name, cell in first.cells.items()
    }
    cells["file"] = ";".join(row.cells["file"] for row in rows)
    track = Track(first.spec, first.track.file, tuple(row.track.file for row in rows))
    return TargetRow(track, cells).changed(
        identifier=names.pop() if len(names) == 1 else cells["merge"],
        lone_strand=any(spec.lone_strand for spec in specs),
        scale=scale,
        merged=replicates,
    )
