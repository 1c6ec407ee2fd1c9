"""Reads and writes Basenji's targets table."""

import csv
import io
import math
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Self

from genobeam import storage
from genobeam.core import tsv
from genobeam.core.notes import Notes
from genobeam.core.threads import in_threads
from genobeam.errors import InputError, counted, quote, some, suggest
from genobeam.inputs import numbers
from genobeam.tracks.table_rows import (
    NUMBERS,
    Row,
    check_columns,
    lone_strands,
    read_rows,
    strand_pairs,
)
from genobeam.tracks.transforms import TRANSFORMS, TrackSpec

_ALWAYS = ("identifier", "description")
"""baskerville's scoring scripts fail without these columns."""
_FROM_SPEC = ("identifier", *NUMBERS, "sum_stat", "strand_pair", "description")
_PLAIN = re.compile(r"-?[0-9]+(\.[0-9]*)?(e[-+]?[0-9]+)?|\.[0-9]+")
_SHIFT = re.compile(r"[-+]?[0-9]+ ?[/,] ?[-+]?[0-9]+")
_SHOWN = 20


@dataclass(frozen=True)
class TargetsTable:
    tracks: tuple[TrackSpec, ...]
    cells: tuple[dict[str, str], ...]
    """Each row as written, with any extra columns."""
    original: bytes | None = None
    """The file itself, where Basenji's tools could read it as it is."""
    labels: tuple[str, ...] = ()
    """Its index column, as it was read."""

    def text(self) -> bytes:
        """The content of a dataset's targets.txt."""
        if self.original is not None:
            return self.original
        names = [name for row in self.cells for name in row]
        if any(track.clip_soft is not None for track in self.tracks):
            names.append("clip_soft")
        if any(track.lone_strand for track in self.tracks):
            names.append("lone_strand")  # baskerville cannot take a blank strand_pair
        names = list(dict.fromkeys([*names, *_ALWAYS]))
        out = io.StringIO()
        writer = csv.writer(out, delimiter="\t", lineterminator="\n")
        writer.writerow(["", *names])
        for index, (track, row) in enumerate(zip(self.tracks, self.cells, strict=True)):
            read = {name: getattr(track, name) for name in _FROM_SPEC}
            if "description" not in row:  # pandas would read a blank one as a number
                read["description"] = track.description or track.identifier
            read["lone_strand"] = "yes" if track.lone_strand else ""
            row = row | read
            writer.writerow([index, *(row.get(name) for name in names)])
        return out.getvalue().encode()

    def has_column(self, name: str) -> bool:
        return any(name in row for row in self.cells)

    def softened(self) -> Self:
        """With each `clip` as a soft threshold."""
        if both := [t.identifier for t in self.tracks if t.clip and t.clip_soft]:
            raise InputError(
                f"--clip soft would make clip a second soft threshold for {some(both)}, beside "
                "clip_soft. Blank one of the two cells, or give --clip hard."
            )
        tracks = tuple(track.softened() for track in self.tracks)
        return self if tracks == self.tracks else replace(self, tracks=tracks, original=None)

    def warn_of_formulas(self, notes: Notes) -> None:
        """They cannot be escaped, since training programs need the exact text."""
        cells = dict.fromkeys(text for row in self.cells for item in row.items() for text in item)
        if formulas := [quote(c) for c in cells if tsv.is_formula(c) and not _SHIFT.fullmatch(c)]:
            notes.warn(
                f"targets.txt keeps {some(formulas, 3)} as written, which a spreadsheet would run "
                "as a formula. Import the file as text, or change those cells."
            )

    def take(self, positions: list[int]) -> Self:
        """These tracks. One whose strand pair is not among them becomes a lone strand."""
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
        added = tuple(
            track.model_copy(update={"strand_pair": track.strand_pair + len(self.tracks)})
            for track in other.tracks
        )
        return TargetsTable(self.tracks + added, self.cells + other.cells)


def read_targets(
    path: str,
    notes: Notes,
    transform: str | None = None,
    encoding: str | None = None,
    needs_files: bool = True,
) -> TargetsTable:
    """Reads a table, and reports all its faults in one error.

    Args:
        path: The table.
        notes: Hears how the file was read.
        transform: Given where the tracks are about to be read: each `sum_stat` must then suit
            it, only a blank cell is a default, and each file is found and given its full path.
        encoding: What --text-encoding says.
        needs_files: Whether it must have a column `file`. That of a model need not.
    """
    rows = read_rows(path, notes, encoding, needs_files)
    is_strict = transform is not None
    numeric = [row.cells.get(name, "") for row in rows for name in NUMBERS]
    decimal_comma = any(map(numbers.has_decimal_comma, numeric))
    tracks = []
    pairs = strand_pairs(rows, is_strict)
    for row, pair, is_lone in zip(rows, pairs, lone_strands(rows, pairs), strict=True):
        values = _numbers(row, decimal_comma, is_strict)
        tracks.append(_track(row.cells, pair, values | {"lone_strand": is_lone}))
        _check_sum_stat(row, transform)
    if is_strict:
        files = in_threads(lambda row: _find_file(row, path), rows)
        tracks = [
            track.model_copy(update={"file": file, "format": row.cells.get("format", "")})
            for track, row, file in zip(tracks, rows, files, strict=True)
        ]
    if problems := [f"  line {row.line}: {problem}" for row in rows for problem in row.report()]:
        lines = [f"{path} has {counted(len(problems), 'fault')} to correct.", *problems[:_SHOWN]]
        if len(problems) > _SHOWN:
            lines.append(f"  and {len(problems) - _SHOWN:,} more")
        raise InputError("\n".join(lines))
    content, cells = storage.read(path), [row.cells for row in rows]
    if not needs_files:
        check_columns(path, cells)
    labels = [row.label for row in rows]
    original = content if _is_standard(content, cells, labels, tracks) else None
    return TargetsTable(tuple(tracks), tuple(cells), original, tuple(labels))


def _is_standard(
    content: bytes, rows: list[dict[str, str]], labels: list[str], tracks: list[TrackSpec]
) -> bool:
    """Whether pandas, as baskerville calls it, would find in the file just what genobeam found."""
    if not all(name in rows[0] for name in _ALWAYS):
        return False
    lines = [["", *rows[0]]]
    for at, (label, row, track) in enumerate(zip(labels, rows, tracks, strict=True)):
        # Training takes strand_pair for a position, and scoring takes it for an index label.
        is_position = label == str(at) and row.get("strand_pair") == str(track.strand_pair)
        if "strand_pair" in row and not is_position:
            return False
        written = [row[name] for name in NUMBERS if name in row and (row[name] or name == "scale")]
        plain = all(map(_PLAIN.fullmatch, written))
        same = plain and all(float(row[n]) == getattr(track, n) for n in NUMBERS if row.get(n))
        if not same or row["sum_stat"] != track.sum_stat:
            return False
        lines.append([label, *row.values()])
    text = "\n".join(map("\t".join, lines)).encode()
    return b'"' not in content and content.removeprefix(b"index").removesuffix(b"\n") == text


def _numbers(row: Row, decimal_comma: bool, is_strict: bool) -> dict[str, float]:
    values = {}
    for name in NUMBERS:
        cell = row.cells.get(name, "")
        is_missing = cell.lower() in numbers.BLANKS | {"none"}
        # baskerville takes a missing clip for none, so the table of a dataset may hold one.
        is_no_clip = name != "scale" and (cell.lower() == "inf" or (is_missing and not is_strict))
        if not cell or is_no_clip:
            continue
        blank = f"leave the cell blank for {'1' if name == 'scale' else 'none'}"
        try:
            value = float(numbers.number(cell, decimal_comma))
        except ValueError as error:
            row.faults.append(f"{name} {error}; {blank}" if is_missing else f"{name} {error}")
            continue
        if not math.isfinite(value) or value == 0 or (value < 0 and name != "scale"):
            row.faults.append(f"{name} cannot be {cell}; {blank}")
        values[name] = value
    return values


def _track(cells: dict[str, str], pair: int, values: dict[str, Any]) -> TrackSpec:
    return TrackSpec(
        identifier=cells.get("identifier") or os.path.basename(cells.get("file", "")),
        description=cells.get("description", ""),
        file=cells.get("file", ""),
        sum_stat=cells["sum_stat"].lower(),
        strand_pair=pair,
        **values,
    )


def _check_sum_stat(row: Row, transform: str | None) -> None:
    stated = row.cells["sum_stat"].lower()
    if not stated and not row.cells.get("file"):
        row.faults.append("the row has neither a file nor a sum_stat")
        return
    if transform is None or stated in TRANSFORMS[transform].statistics:
        return
    known = ", ".join(TRANSFORMS[transform].statistics)
    if others := [name for name, other in TRANSFORMS.items() if stated in other.statistics]:
        fault = f"sum_stat {stated} needs --transform {' or '.join(others)}, not {transform}"
    elif stated:
        fault = f"sum_stat {quote(stated)} is not one of {known}"
    else:
        fault = f"the row has no sum_stat; give one of {known}"
    row.faults.append(fault)


def _find_file(row: Row, table: str) -> str:
    name = row.cells["file"]
    if not name:
        if row.cells["sum_stat"]:
            row.faults.append("the row has no file")
        return name
    try:
        places = [storage.absolute(name, base) for base in (storage.parent(table), "")]
        for place in places:
            if storage.exists(place):
                return place
        row.faults.append(f"there is no file {' or '.join(dict.fromkeys(places))}")
    except (InputError, OSError) as error:
        row.faults.append(f"the file cannot be read: {error}")
    return name


def in_order_of(previous: Sequence[TrackSpec], tracks: Sequence[TrackSpec]) -> dict[int, int]:
    """For each position in `previous` whose track is still there, its position in `tracks`.

    A track is known by its name or, failing that, by its file.
    """
    found: dict[int, int] = {}
    for key in (attrgetter("identifier", "file"), attrgetter("identifier"), attrgetter("file")):
        taken, waiting = set(found.values()), defaultdict[object, deque[int]](deque)
        for at, track in enumerate(tracks):
            if at not in taken:
                waiting[key(track)].append(at)
        for old, track in enumerate(previous):
            if old not in found and waiting[key(track)]:
                found[old] = waiting[key(track)].popleft()
    return dict(sorted(found.items()))


def track_positions(tracks: Sequence[TrackSpec], chosen: Sequence[int | str]) -> list[int]:
    """Positions for tracks that are given by identifier, or by position from 0."""
    names = [track.identifier for track in tracks]
    positions = []
    is_list = isinstance(chosen, Iterable) and not isinstance(chosen, str)
    for track in chosen if is_list else [chosen]:
        if isinstance(track, str) and names.count(track) > 1:
            raise InputError(f"Several tracks are called {quote(track)}. Give a position instead.")
        if isinstance(track, str) and track in names:
            positions.append(names.index(track))
        elif str(track).isdecimal() and int(str(track)) < len(names):
            positions.append(int(str(track)))
        else:
            raise InputError(
                f"There is no track {quote(track)}.{suggest(str(track), names)} "
                f"There are {len(names):,}, numbered from 0."
            )
    if not positions:
        raise InputError("The choice of tracks is empty.")
    return positions
