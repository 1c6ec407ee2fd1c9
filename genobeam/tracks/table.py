"""A dataset's tracks as Basenji's targets table, and how a track is found in it."""

import csv
import io
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple, Self

from genobeam import tsv
from genobeam.errors import InputError, Notes, quote, some, suggest
from genobeam.tracks.spec import (
    Track,
    TrackSpec,
)

NUMBERS = ("scale", "clip", "clip_soft")
ALWAYS_WRITTEN = ("identifier", "description")
"""baskerville's scoring scripts fail without these columns."""
_FROM_SPEC = ("identifier", *NUMBERS, "sum_stat", "strand_pair", "description")
_SHIFT = re.compile(r"[-+]?[0-9]+ ?[/,] ?[-+]?[0-9]+")


class TargetRow(NamedTuple):
    """A track, and its row as written."""

    track: Track
    cells: dict[str, str]

    @property
    def spec(self) -> TrackSpec:
        """The track's spec."""
        return self.track.spec

    def changed(self, **fields: object) -> Self:
        """Returns the row with other values in its spec."""
        return self._replace(track=self.track._replace(spec=self.spec.model_copy(update=fields)))


@dataclass(frozen=True)
class TargetsTable:
    """A dataset's tracks, and the table that lists them."""

    tracks: tuple[TrackSpec, ...]
    cells: tuple[dict[str, str], ...]
    """Each row as written, with any extra columns."""
    original: bytes | None = None
    """The file itself, where Basenji's tools could read it as it is."""
    labels: tuple[str, ...] = ()
    """Its index column, as it was read."""

    def text(self) -> bytes:
        """Returns the content of a dataset's targets.txt."""
        if self.original is not None:
            return self.original
        names = [name for row in self.cells for name in row]
        if any(track.clip_soft is not None for track in self.tracks):
            names.append("clip_soft")
        if any(track.lone_strand for track in self.tracks):
            names.append("lone_strand")  # baskerville cannot take a blank strand_pair
        if any(track.depth for track in self.tracks):
            names.append("depth_factor")
        if any(track.nonzero_mean is not None for track in self.tracks):
            names.append("nonzero_mean")
        names = list(dict.fromkeys([*names, *ALWAYS_WRITTEN]))
        out = io.StringIO()
        writer = csv.writer(out, delimiter="\t", lineterminator="\n")
        writer.writerow(["", *names])
        for index, (track, row) in enumerate(zip(self.tracks, self.cells, strict=True)):
            read = {name: getattr(track, name) for name in _FROM_SPEC}
            if "description" not in row:  # pandas would read a blank one as a number
                read["description"] = track.description or track.identifier
            read["lone_strand"] = "yes" if track.lone_strand else ""
            if track.nonzero_mean is not None:
                read["nonzero_mean"] = track.nonzero_mean
                read["depth_factor"] = track.depth and track.depth_factor
            row = row | read
            writer.writerow([index, *(row.get(name) for name in names)])
        return out.getvalue().encode()

    def has_column(self, name: str) -> bool:
        """Returns whether the table was written with a column of this name."""
        return any(name in row for row in self.cells)

    def softened(self) -> Self:
        """Returns the table with each `clip` as a soft threshold."""
        if both := [t.identifier for t in self.tracks if t.clip and t.clip_soft]:
            raise InputError(
                f"--clip soft would make clip a second soft threshold for {some(both)}, beside "
                "clip_soft. Blank one of the two cells, or give --clip hard."
            )
        tracks = tuple(track.softened() for track in self.tracks)
        return self if tracks == self.tracks else replace(self, tracks=tracks, original=None)

    def warn_of_formulas(self, notes: Notes) -> None:
        """Warns of cells that a spreadsheet would run. Training needs them unescaped."""
        cells = dict.fromkeys(text for row in self.cells for item in row.items() for text in item)
        if formulas := [quote(c) for c in cells if tsv.is_formula(c) and not _SHIFT.fullmatch(c)]:
            notes.warn(
                "formula-text",
                f"targets.txt keeps {some(formulas, 3)} as written, which a spreadsheet would run "
                "as a formula. Import the file as text, or change those cells.",
            )

    def take(self, positions: list[int]) -> Self:
        """Returns these tracks. One whose strand pair is not among them becomes a lone strand."""
        moved = {old: new for new, old in enumerate(positions)}
        tracks = tuple(
            track.model_copy(
                update={
                    "strand_pair": moved.get(track.strand_pair, new),
                    "lone_strand": track.lone_strand or track.strand_pair not in moved,
                }
            )
            for new, track in enumerate(self.tracks[old] for old in positions)
        )
        cells = tuple(self.cells[old] for old in positions)
        return replace(self, tracks=tracks, cells=cells, original=None)

    def joined(self, other: "TargetsTable") -> "TargetsTable":
        """Returns this table's tracks, followed by another's."""
        added = tuple(
            track.model_copy(update={"strand_pair": track.strand_pair + len(self.tracks)})
            for track in other.tracks
        )
        return TargetsTable(self.tracks + added, self.cells + other.cells)


def in_order_of(previous: Sequence[TrackSpec], tracks: Sequence[TrackSpec]) -> dict[int, int]:
    """Maps each position in `previous` whose track is still there to its place in `tracks`.

    Within its output, a track is known by its name or, failing that, by its file.
    """
    found: dict[int, int] = {}
    for names in (("identifier", "file"), ("identifier",), ("file",)):
        key = attrgetter("output", *names)
        taken, waiting = set(found.values()), defaultdict[object, deque[int]](deque)
        for at, track in enumerate(tracks):
            if at not in taken:
                waiting[key(track)].append(at)
        for old, track in enumerate(previous):
            if old not in found and waiting[key(track)]:
                found[old] = waiting[key(track)].popleft()
    return dict(sorted(found.items()))


def track_positions(tracks: Sequence[TrackSpec], chosen: Sequence[int | str]) -> list[int]:
    """Returns the positions of tracks that are given by identifier, or by position from 0.

    Where tracks have outputs, `atac/K562` is one track of `atac`, and `atac` or `target/atac` all.
    """
    names = [track.identifier for track in tracks]
    of_outputs = defaultdict(list)
    for at, spec in enumerate(tracks):
        for name in (spec.output, spec.feature, spec.full_name):
            if spec.output:
                of_outputs[name].append(at)
    positions = []
    is_list = isinstance(chosen, Iterable) and not isinstance(chosen, str)
    for track in chosen if is_list else [chosen]:
        if isinstance(track, str) and names.count(track) > 1:
            output = tracks[names.index(track)].output
            longer = f", or a name such as {quote(f'{output}/{track}')}" if output else ""
            raise InputError(
                f"Several tracks are called {quote(track)}. Give a position instead{longer}."
            )
        if isinstance(track, str) and track in names:
            positions.append(at := names.index(track))
            if of_outputs.get(track, [at]) != [at]:
                raise InputError(
                    f"{quote(track)} names both a track and an output. Give "
                    f"{quote(tracks[at].full_name)} or {quote(f'target/{track}')}."
                )
        elif isinstance(track, str) and track in of_outputs:
            positions += of_outputs[track]
        elif str(track).isdecimal() and int(str(track)) < len(names):
            positions.append(int(str(track)))
        else:
            raise InputError(
                f"There is no track {quote(track)}.{suggest(str(track), [*names, *of_outputs])} "
                f"There are {len(names):,}, numbered from 0."
            )
    if not positions:
        raise InputError("The choice of tracks is empty.")
    return positions
