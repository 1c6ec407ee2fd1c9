"""Reads and writes Basenji's targets table."""

import csv
import io
import math
import os
from dataclasses import dataclass, replace
from typing import Self

from genobeam import storage
from genobeam.errors import InputError, counted, quote, suggest
from genobeam.inputs import numbers
from genobeam.inputs.table import Table, normal_name
from genobeam.notes import Notes
from genobeam.tracks.transforms import TRANSFORMS, TrackSpec

_NUMBERS = ("scale", "clip", "clip_soft")
_KNOWN = ("identifier", "file", *_NUMBERS, "sum_stat", "strand_pair", "description")
_INDEX_NAMES = ("", "index", "idx", "unnamed:_0")
_SHOWN = 20


@dataclass(frozen=True)
class TargetsTable:
    tracks: tuple[TrackSpec, ...]
    cells: tuple[dict[str, str], ...]
    """Each row as written, with any extra columns."""
    original: bytes | None = None
    """The file itself, where Basenji's tools could read it as it is."""

    def text(self) -> bytes:
        """The content of a dataset's targets.txt."""
        if self.original is not None:
            return self.original
        names = list(dict.fromkeys(name for row in self.cells for name in row))
        out = io.StringIO()
        writer = csv.writer(out, delimiter="\t", lineterminator="\n")
        writer.writerow(["", *names])
        for index, (track, row) in enumerate(zip(self.tracks, self.cells, strict=True)):
            row = row | {name: getattr(track, name) for name in names if name in _KNOWN[2:]}
            writer.writerow([index, *(row.get(name) for name in names)])
        return out.getvalue().encode()

    def take(self, positions: list[int]) -> Self:
        """These tracks. One whose strand pair is not among them becomes its own pair."""
        moved = {old: new for new, old in enumerate(positions)}
        tracks = tuple(
            self.tracks[old].model_copy(
                update={"strand_pair": moved.get(self.tracks[old].strand_pair, new)}
            )
            for new, old in enumerate(positions)
        )
        cells = tuple(self.cells[old] for old in positions)
        return replace(self, tracks=tracks, cells=cells, original=None)

    def joined(self, other: "TargetsTable") -> "TargetsTable":
        added = tuple(
            track.model_copy(update={"strand_pair": track.strand_pair + len(self.tracks)})
            for track in other.tracks
        )
        return TargetsTable(self.tracks + added, self.cells + other.cells)


def read_targets(path: str, notes: Notes, transform: str | None = None) -> TargetsTable:
    """Reads a table, and reports all its faults in one error.

    Args:
        path: The table.
        notes: Hears of doubtful columns.
        transform: Given where the tracks are about to be read: each `sum_stat` must then suit
            it, and each file is looked for and given its full path.
    """
    lines, rows, labels, is_standard = _read_rows(path, notes)
    problems: list[tuple[int, str]] = []
    numeric = [row.get(name, "") for row in rows for name in _NUMBERS]
    decimal_comma = any(map(numbers.has_decimal_comma, numeric))
    pairs = _strand_pairs(rows, labels, lines, problems)
    tracks = []
    for line, row, pair in zip(lines, rows, pairs, strict=True):
        found: list[str] = []
        tracks.append(_track(row, pair, decimal_comma, found))
        if transform is not None:
            tracks[-1] = _check(tracks[-1], path, transform, found)
        problems += [(line, problem) for problem in found]
    if problems:
        shown = [f"  line {line}: {problem}" for line, problem in sorted(problems)[:_SHOWN]]
        more = [f"  and {len(problems) - _SHOWN:,} more"] * (len(problems) > _SHOWN)
        title = f"{path} has {counted(len(problems), 'fault')} to correct."
        raise InputError("\n".join([title, *shown, *more]))
    original = storage.read(path) if is_standard and not decimal_comma else None
    return TargetsTable(tuple(tracks), tuple(rows), original)


def _read_rows(path: str, notes: Notes) -> tuple[list[int], list[dict[str, str]], list[str], bool]:
    """Line numbers, cells by column name, index labels, and whether the form is Basenji's own."""
    table = Table(
        path,
        is_row=lambda cells: any(c.lower() in TRANSFORMS["baskerville"].statistics for c in cells),
        is_header=lambda cells: {"file", "sum_stat"} <= set(map(normal_name, cells[:1000])),
    )
    if table.header is None:
        raise InputError(f"{path} needs a header row with at least the columns file and sum_stat.")
    for name in _KNOWN:
        table.position(name)  # refuses a repeated column
    names = [normal_name(n) if normal_name(n) in _KNOWN else n for n in table.header]
    for name in names:
        near = suggest(normal_name(name), set(_NUMBERS).union(["strand_pair"]).difference(names))
        if name not in _KNOWN and near:
            notes.warn(f"{path}: the column {quote(name)} has no effect.{near}")
    lines: list[int] = []
    cells: list[list[str]] = []
    for chunk in table.chunks():
        lines += chunk.lines
        rows = zip(chunk.widths, zip(*chunk.columns, strict=True), strict=True)
        cells += [list(row[:width]) for width, row in rows]
    if not cells:
        raise InputError(f"{path} lists no tracks.")
    has_index = normal_name(names[0]) in _INDEX_NAMES
    numbered = all(row and row[0].isdigit() for row in cells)
    if not has_index and numbered and max(map(len, cells)) > len(names):
        names, has_index = ["", *names], True  # as R writes row names
    if table.delimiter == " " and names[-1] == "description":
        cells = [[*row[: len(names) - 1], " ".join(row[len(names) - 1 :])] for row in cells]
    for line, row in zip(lines, cells, strict=True):
        if len(row) > len(names):
            raise InputError(
                f"{path}, line {line}: more cells than the header has. Quote its text."
            )
    labels = [row[0] if has_index and row else "" for row in cells]
    named = [dict(zip(names, row + [""] * len(names), strict=False)) for row in cells]
    named = [dict(list(row.items())[has_index:]) for row in named]
    first_line = "\t".join(names).encode()
    is_standard = (
        has_index
        and lines == list(range(2, len(lines) + 2))
        and storage.read(path, 0, len(first_line) + 1) == first_line + b"\n"
    )
    return lines, named, labels, is_standard


def _track(row: dict[str, str], pair: int, decimal_comma: bool, problems: list[str]) -> TrackSpec:
    values = {}
    for name in _NUMBERS:
        cell = row.get(name, "")
        if cell.lower() in numbers.BLANKS | {"none"} or (name != "scale" and cell.lower() == "inf"):
            continue
        try:
            values[name] = float(numbers.number(cell, decimal_comma))
        except ValueError as error:
            problems.append(f"{name} {error}")
    for name, value in values.items():
        if not math.isfinite(value) or value == 0 or (value < 0 and name != "scale"):
            problems.append(f"{name} cannot be {row[name]}; leave the cell blank for none")
    return TrackSpec(
        identifier=row.get("identifier") or os.path.basename(row["file"]),
        description=row.get("description", ""),
        file=row["file"],
        sum_stat=row["sum_stat"].lower(),
        strand_pair=pair,
        **values,
    )


def _check(track: TrackSpec, table: str, transform: str, problems: list[str]) -> TrackSpec:
    known = TRANSFORMS[transform].statistics
    if track.sum_stat not in known:
        others = [name for name, other in TRANSFORMS.items() if track.sum_stat in other.statistics]
        problems.append(
            f"sum_stat {track.sum_stat} needs --transform {' or '.join(others)}, not {transform}"
            if others
            else f"sum_stat {quote(track.sum_stat)} is not one of {', '.join(known)}"
        )
    try:
        places = [storage.absolute(track.file, base) for base in (storage.parent(table), "")]
        for place in places:
            if storage.exists(place):
                return track.model_copy(update={"file": place})
        problems.append(f"there is no file {' or '.join(dict.fromkeys(places))}")
    except (InputError, OSError) as error:
        problems.append(f"the file cannot be read: {error}")
    return track


def _strand_pairs(
    rows: list[dict[str, str]], labels: list[str], lines: list[int], problems: list[tuple[int, str]]
) -> list[int]:
    """Each row's partner. A `strand_pair` names an index label, or else a position from 0."""

    def plain(cell: str) -> str:
        try:
            return str(numbers.whole_number(cell))
        except ValueError:
            return cell

    def resolve(keys: list[str]) -> tuple[list[int], list[tuple[int, str]]]:
        position = {plain(key): at for at, key in enumerate(keys)}
        pairs = [
            at if cell.lower() in numbers.BLANKS else position.get(plain(cell), -1)
            for at, cell in enumerate(cells)
        ]
        faults = [
            (lines[at], f"strand_pair {quote(cells[at])} names no row")
            if pair < 0
            else (lines[at], f"strand_pair is not mutual: line {lines[pair]} does not point back")
            for at, pair in enumerate(pairs)
            if pair < 0 or pairs[pair] != at
        ]
        return pairs, faults

    cells = [row.get("strand_pair", "") for row in rows]
    attempts = [resolve(labels), resolve([str(at) for at in range(len(rows))])]
    pairs, faults = min(attempts[not any(labels) :], key=lambda attempt: len(attempt[1]))
    problems += faults
    return pairs
