"""Reads and writes Basenji's targets table."""

import csv
import io
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from genobeam import storage
from genobeam.core.notes import Notes
from genobeam.errors import InputError, counted, quote, suggest
from genobeam.inputs import numbers
from genobeam.inputs.bed_layout import INDEX_NAMES
from genobeam.inputs.table import Table, normal_name
from genobeam.tracks.transforms import TRANSFORMS, TrackSpec

_NUMBERS = ("scale", "clip", "clip_soft")
_KNOWN = ("identifier", "file", *_NUMBERS, "sum_stat", "strand_pair", "description")
_PLAIN = re.compile(r"-?[0-9]+(\.[0-9]*)?(e[-+]?[0-9]+)?|\.[0-9]+")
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
            read = {name: getattr(track, name) for name in _KNOWN if name != "file"}
            row = row | read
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
    problems: list[tuple[int, str]] = []
    lines, rows, labels = _read_rows(path, notes, problems)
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
    content = storage.read(path)
    is_standard = _is_standard(content, rows, labels, tracks)
    return TargetsTable(tuple(tracks), tuple(rows), content if is_standard else None)


def _is_standard(
    content: bytes, rows: list[dict[str, str]], labels: list[str], tracks: list[TrackSpec]
) -> bool:
    """Whether pandas, as baskerville calls it, would find in the file just what genobeam found."""
    lines = [["", *rows[0]]]
    for at, (label, row, track) in enumerate(zip(labels, rows, tracks, strict=True)):
        # Training takes strand_pair for a position, and scoring takes it for an index label.
        is_position = label == str(at) and row.get("strand_pair") == str(track.strand_pair)
        if "strand_pair" in row and not is_position:
            return False
        written = [row[name] for name in _NUMBERS if name in row and (row[name] or name == "scale")]
        plain = all(map(_PLAIN.fullmatch, written))
        same = plain and all(float(row[n]) == getattr(track, n) for n in _NUMBERS if row.get(n))
        if not same or row["sum_stat"] != track.sum_stat:
            return False
        lines.append([label, *row.values()])
    text = "\n".join(map("\t".join, lines)).encode()
    return b'"' not in content and content.removeprefix(b"index").removesuffix(b"\n") == text


def _read_rows(
    path: str, notes: Notes, problems: list[tuple[int, str]]
) -> tuple[list[int], list[dict[str, str]], list[str]]:
    """Line numbers, cells by column name, and the labels that baskerville would index by."""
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
    table.tell_of_omissions(notes)
    names += [""] * (table.header_width - len(names))
    has_index = normal_name(names[0]) in INDEX_NAMES
    numbered = all(row and row[0].isdigit() for row in cells)
    if not has_index and numbered and max(map(len, cells)) > len(names):
        names, has_index = ["", *names], True  # as R writes row names
    if table.delimiter == " " and names[-1] == "description":
        cells = [[*row[: len(names) - 1], " ".join(row[len(names) - 1 :])] for row in cells]
    problems += [
        (line, "more cells than the header has; quote its text")
        for line, row in zip(lines, cells, strict=True)
        if len(row) > len(names)
    ]
    cells = [row + [""] * (len(names) - len(row)) for row in cells]
    kept = [(at, name) for at, name in enumerate(names) if name and at >= has_index]
    labels = ["" if names[0] in _KNOWN else row[0] for row in cells]
    return lines, [{name: row[at] for at, name in kept} for row in cells], labels


def _track(row: dict[str, str], pair: int, decimal_comma: bool, problems: list[str]) -> TrackSpec:
    if not row["file"] and not row["sum_stat"]:
        problems.append("the row has neither a file nor a sum_stat")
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
    """Each row's partner. A `strand_pair` names an index label, a position or an identifier."""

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
    positions = [str(at) for at in range(len(rows))]
    keys = (labels, positions, [row.get("identifier", "") for row in rows])
    pairs, faults = min(map(resolve, filter(any, keys)), key=lambda attempt: len(attempt[1]))
    problems += faults
    return pairs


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
                f"The dataset has {len(names):,}, numbered from 0."
            )
    if not positions:
        raise InputError("The choice of tracks is empty.")
    return positions
