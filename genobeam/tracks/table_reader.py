"""Reads a targets table from its file, and reports every fault of its rows and columns."""

import math
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from genobeam import storage
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs import numbers
from genobeam.inputs.paths import places_of
from genobeam.inputs.table import INDEX_NAMES, TableFormat, TableReader, normal_name
from genobeam.inputs.text import TextFile
from genobeam.storage.threads import in_threads
from genobeam.tracks.spec import (
    OUTPUT_COLUMNS,
    READ_COLUMNS,
    TOTAL_COLUMNS,
    TRANSFORMS,
    TrackSpec,
)
from genobeam.tracks.strands import look_stranded
from genobeam.tracks.table import ALWAYS_WRITTEN, NUMBERS, TargetsTable

_KNOWN = (
    *("identifier", "file", "format", *NUMBERS, "sum_stat", "strand_pair", "description"),
    *(*OUTPUT_COLUMNS, *TOTAL_COLUMNS, "merge"),
)
_REQUIRED = ("file", "sum_stat")
_FLAGS = (
    *("transform", "blacklist", "unmappable", "unmappable_clip"),
    *("interpolate", "decimals", "crop", "target_dtype"),
)
_NOTES = ("chip", "counts")
"""Ordinary headings that are one letter away from a column of ours."""
_OTHER_WORDS = {
    "clip": ("cliphard", "hardclip", "clipmax", "maxclip", "clipping"),
    "scale": ("scalefactor", "scalingfactor", "scaling"),
    "strand_pair": ("strandpartner", "pairedstrand", "oppositestrand", "pairstrand"),
    "shift": ("cutshift",),
    "min_mapq": ("mapq",),
    "bin": ("binsize", "binwidth", "resolution", "poolwidth"),
}
_NUMERIC = re.compile(r"(?i)[-+]?[\d.,]+(e[-+]?\d+)?|inf|nan?|none")
_STATISTICS = TRANSFORMS["baskerville"].statistics
_PANDAS_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]*)?(e[-+]?[0-9]+)?|\.[0-9]+")
_SHOWN = 20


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
    only_sums = transform is not None and [*TRANSFORMS[transform].statistics] == ["sum"]
    rows = _read_rows(TextFile(path, encoding, notes), notes, needs_files, only_sums)
    is_strict = transform is not None
    numeric = [row.cells.get(name, "") for row in rows for name in NUMBERS]
    decimal_comma = any(map(numbers.has_decimal_comma, numeric))
    pairs = _strand_pairs(rows, is_strict)
    tracks = []
    for row, pair, is_lone in zip(rows, pairs, _lone_strands(rows, pairs), strict=True):
        file = row.cells.get("file", "")
        fields: dict[str, object] = {
            "identifier": row.cells.get("identifier") or posixpath.basename(file),
            "description": row.cells.get("description", ""),
            "file": file,
            "sum_stat": row.cells["sum_stat"].lower(),
            "strand_pair": pair,
            "lone_strand": is_lone,
        }
        tracks.append(TrackSpec.model_validate(fields | _numbers(row, decimal_comma, is_strict)))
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


@dataclass
class _Row:
    """A row of the table, and what is wrong with it."""

    line: int
    cells: dict[str, str]
    """By the name of their column."""
    label: str
    """What baskerville would index it by."""
    lacking: int
    """How many fewer cells it has than the header. Blank ones at its end are not counted."""
    faults: list[str] = field(default_factory=list)

    def add_misfit(self, fault: str) -> None:
        """Adds the fault of a cell whose text may have moved there from another column."""
        self.faults.append(f"{fault} ({self._shortage()})" if self.lacking else fault)

    def report(self) -> list[str]:
        """Returns its faults or, where a cell was left out and the others moved, their cause."""
        names = list(self.cells)
        for name in names[: names.index("sum_stat")] if self.lacking and self.faults else ():
            if self.cells[name].lower() in _STATISTICS:
                moved = f"so its sum_stat stands under {name}; keep a blank cell's tab"
                return [f"{self._shortage()}, {moved}"]
        return self.faults

    def _shortage(self) -> str:
        return f"the row has {counted(self.lacking, 'cell')} fewer than the header"


class _TargetsFormat(TableFormat):
    """Tells the rows of a targets table by their `sum_stat`."""

    def is_row(self, cells: list[str]) -> bool:
        return any(cell.lower() in _STATISTICS for cell in cells)

    def is_header(self, cells: list[str]) -> bool:
        # One that lacks a required column counts too, so that the refusal can say which.
        names = set(map(normal_name, cells[:1000])).intersection(_KNOWN)
        is_complete = names.issuperset(_REQUIRED) or names.issuperset(("file", "output"))
        return is_complete or (len(names) > 1 and 2 * len(names) >= len(cells))

    def starts_with_row_names(self, header: list[str], rows: list[list[str]]) -> bool:
        is_numbered = all(row and row[0].isdigit() for row in rows)
        has_index = normal_name(header[0]) in INDEX_NAMES
        return is_numbered and not has_index and super().starts_with_row_names(header, rows)


def _read_rows(file: TextFile, notes: Notes, needs_files: bool, only_sums: bool) -> list[_Row]:
    file.check_size()
    table = TableReader(file, _TargetsFormat())
    names = _column_names(table, needs_files, only_sums)
    has_index = normal_name(names[0]) in INDEX_NAMES
    kept = [(at, name) for at, name in enumerate(names) if name and (at or not has_index)]
    ends_in_words = table.dialect.delimiter == " " and names[-1] == "description"
    rows = []
    for line, found in table.rows():
        if ends_in_words:
            found = [*found[: len(names) - 1], " ".join(found[len(names) - 1 :])]
        lacking = max(len(names) - len(found), 0)
        filled = found + [""] * lacking
        label = "" if names[0] in _KNOWN else filled[0]
        rows.append(_Row(line, {name: filled[at] for at, name in kept}, label, lacking))
        if only_sums and not rows[-1].cells.get("sum_stat"):
            rows[-1].cells["sum_stat"] = "sum"
        if len(found) > len(names):
            rows[-1].faults.append("more cells than the header has; quote its text")
    if not rows:
        raise InputError(f"{file.path} lists no tracks.")
    table.report(notes)
    return rows


def _column_names(table: TableReader, needs_files: bool, only_sums: bool) -> list[str]:
    path = table.path
    if not table.dialect.header:
        second = "output" if only_sums else "sum_stat"
        raise InputError(f"{path} needs a header row with at least the columns file and {second}.")
    for name in _KNOWN:
        table.position(name)  # refuses a repeated column
    names = [normal_name(n) if normal_name(n) in _KNOWN else n for n in table.dialect.headings]
    required = _REQUIRED if needs_files or "identifier" not in names else ("sum_stat",)
    if lacking := [name for name in (["file"] if only_sums else required) if name not in names]:
        use = {
            "file": "names each track's file",
            "sum_stat": "says how each track's bases are pooled, such as sum or mean",
        }
        raise InputError(
            f"{path} has no column named {lacking[0]}, which {use[lacking[0]]}. "
            f"Its columns are {some([quote(name) for name in names if name], 10)}."
        )
    return names


def check_columns(path: str, rows: Sequence[dict[str, str]], has_reads: bool = False) -> None:
    """Refuses a filled column that was meant to shape the tracks, and would be passed over."""
    filled = dict.fromkeys(name for row in rows for name, cell in row.items() if cell)
    known = [*NUMBERS, "strand_pair", "identifier", "format", *(READ_COLUMNS if has_reads else ())]
    known += [*OUTPUT_COLUMNS, "depth", "merge"] if "output" in filled else ["output"]
    absent = [name for name in known if name not in map(normal_name, rows[0])]
    for heading in filled:
        if (name := normal_name(heading)) in (*_KNOWN, *READ_COLUMNS, *_NOTES):
            continue
        is_numeric = all(_NUMERIC.fullmatch(row[heading]) for row in rows if row[heading])
        meant = [word for word in absent if is_numeric or word not in (*NUMBERS, "bin", "depth")]
        if near := next((word for word in meant if _is_near(name, word)), None):
            way_out = f"Did you mean {near}?"
        elif name in _FLAGS:
            way_out = f"--{name.replace('_', '-')} sets that for all tracks."
        elif is_numeric and re.match(r"clip_|(scale|size|norm\w*)_?factor|scaling|multipl", name):
            way_out = f"The columns for values are {some(NUMBERS)}."
        else:
            continue
        raise InputError(
            f"{path}: the column {quote(heading)} would have no effect. {way_out} If it is only "
            f"a note, call it {quote('note_' + name)}."
        )


def _is_near(name: str, known: str) -> bool:
    """Returns whether it is another word for a column, or the same letters but for one slip."""
    ours, theirs = known.replace("_", ""), re.sub(r"[\W_]", "", name)
    if theirs in _OTHER_WORDS.get(known, ()) or sorted(theirs) == sorted(ours):
        return True
    changes = SequenceMatcher(None, ours, theirs).get_opcodes()
    return sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal") <= 1


def _lone_strands(rows: list[_Row], pairs: list[int]) -> list[bool]:
    """Returns which rows have no pair, though their `strand` or their names call for one."""
    files = [posixpath.splitext(posixpath.basename(row.cells.get("file", "")))[0] for row in rows]
    names = [row.cells.get("identifier", "") for row in rows]
    lone = []
    for at, looks in enumerate(zip(look_stranded(names), look_stranded(files), strict=True)):
        cells = {normal_name(name): cell.lower() for name, cell in rows[at].cells.items()}
        is_settled = (
            cells.get("strand_pair", "") not in numbers.BLANKS or cells.get("strand") == "."
        )
        is_stated = cells.get("strand") in ("+", "-", "plus", "minus")
        is_stated |= cells.get("lone_strand") == "yes"
        lone.append(pairs[at] == at and (is_stated or (any(looks) and not is_settled)))
    return lone


def _strand_pairs(rows: list[_Row], is_strict: bool) -> list[int]:
    """Finds each row's partner, which is named by index label, position or identifier."""
    cells = [row.cells.get("strand_pair", "") for row in rows]
    outputs = [row.cells.get("output", "") for row in rows]
    blanks = {""} if is_strict else numbers.BLANKS

    def resolve(keys: list[str]) -> tuple[list[int], dict[int, str]]:
        position = {_as_key(key): at for at, key in enumerate(keys)}
        in_output = {(outputs[at], _as_key(key)): at for at, key in enumerate(keys)}
        pairs = [
            at if cell.lower() in blanks else in_output.get((output, key), position.get(key, -1))
            for at, (cell, output) in enumerate(zip(cells, outputs, strict=True))
            for key in [_as_key(cell)]
        ]
        faults = {}
        for at, pair in enumerate(pairs):
            if pair < 0 and cells[at].lower() in numbers.BLANKS:
                faults[at] = f"{quote(cells[at])} names no row; leave the cell blank for none"
            elif pair < 0:
                faults[at] = f"{quote(cells[at])} names no row"
            elif pairs[pair] != at and not (pairs[pair] < 0 and rows[pair].lacking):
                faults[at] = f"is not mutual: line {rows[pair].line} does not point back"
        return pairs, faults

    labels, positions = [row.label for row in rows], [str(at) for at in range(len(rows))]
    keys = (labels, positions, [row.cells.get("identifier", "") for row in rows])
    pairs, faults = min(map(resolve, filter(any, keys)), key=lambda attempt: len(attempt[1]))
    for at, fault in faults.items():
        rows[at].faults.append(f"strand_pair {fault}")
    return pairs


def _as_key(cell: str) -> str:
    try:
        return str(numbers.whole_number(cell))
    except ValueError:
        return cell


def _is_standard(
    content: bytes, rows: list[dict[str, str]], labels: list[str], tracks: list[TrackSpec]
) -> bool:
    """Returns whether pandas, as baskerville calls it, would find just what genobeam found."""
    if not all(name in rows[0] for name in ALWAYS_WRITTEN):
        return False
    lines = [["", *rows[0]]]
    for at, (label, row, track) in enumerate(zip(labels, rows, tracks, strict=True)):
        # Training takes strand_pair for a position, and scoring takes it for an index label.
        is_position = label == str(at) and row.get("strand_pair") == str(track.strand_pair)
        if "strand_pair" in row and not is_position:
            return False
        written = [row[name] for name in NUMBERS if name in row and (row[name] or name == "scale")]
        is_readable = all(map(_PANDAS_NUMBER.fullmatch, written))
        same = is_readable and all(
            float(row[n]) == getattr(track, n) for n in NUMBERS if row.get(n)
        )
        if not same or row["sum_stat"] != track.sum_stat:
            return False
        lines.append([label, *row.values()])
    text = "\n".join(map("\t".join, lines)).encode()
    return b'"' not in content and content.removeprefix(b"index").removesuffix(b"\n") == text


def _numbers(row: _Row, decimal_comma: bool, is_strict: bool) -> dict[str, float]:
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
            if is_missing:
                row.faults.append(f"{name} {error}; {blank}")
            elif numbers.looks_numeric(cell):
                row.faults.append(f"{name} {error}")
            else:
                row.add_misfit(f"{name} {error}")
            continue
        if not math.isfinite(value) or value == 0 or (value < 0 and name != "scale"):
            row.faults.append(f"{name} cannot be {cell}; {blank}")
        values[name] = value
    return values


def _check_sum_stat(row: _Row, transform: str | None) -> None:
    stated = row.cells["sum_stat"].lower()
    if not stated and not row.cells.get("file"):
        row.faults.append("the row has neither a file nor a sum_stat")
        return
    if transform is None or stated in TRANSFORMS[transform].statistics:
        return
    known = ", ".join(TRANSFORMS[transform].statistics)
    if others := [name for name, other in TRANSFORMS.items() if stated in other.statistics]:
        needed = " or ".join(others)
        row.faults.append(f"sum_stat {stated} needs --transform {needed}, not {transform}")
    elif stated:
        row.add_misfit(f"sum_stat {quote(stated)} is not one of {known}")
    else:
        row.faults.append(f"the row has no sum_stat; give one of {known}")


def _find_file(row: _Row, table: str) -> str:
    name = row.cells["file"]
    if not name:
        if row.cells["sum_stat"]:
            row.faults.append("the row has no file")
        return name
    try:
        places = places_of(name, table)
        for place in places:
            if storage.exists(place):
                return place
        row.faults.append(f"there is no file {' or '.join(places)}")
    except (InputError, OSError) as error:
        row.faults.append(f"the file cannot be read: {error}")
    return name
