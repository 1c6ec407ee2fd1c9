"""The rows of a targets table as text, and how they pair up."""

import re
from dataclasses import dataclass, field

from genobeam.core.notes import Notes
from genobeam.errors import InputError, counted, quote, some, suggest
from genobeam.inputs import numbers
from genobeam.inputs.bed_layout import INDEX_NAMES
from genobeam.inputs.table import DELIMITERS, Table, normal_name
from genobeam.inputs.text import TextFile
from genobeam.tracks.transforms import TRANSFORMS

NUMBERS = ("scale", "clip", "clip_soft")
_KNOWN = ("identifier", "file", "format", *NUMBERS, "sum_stat", "strand_pair", "description")
_REQUIRED = ("file", "sum_stat")
_STATISTICS = TRANSFORMS["baskerville"].statistics
_MISPLACED = re.compile("is not a number$|is not one of")


@dataclass
class Row:
    line: int
    cells: dict[str, str]
    """By the name of their column."""
    label: str
    """What baskerville would index it by."""
    lacking: int
    """How many fewer cells it has than the header. Blank ones at its end are not counted."""
    faults: list[str] = field(default_factory=list)

    def report(self) -> list[str]:
        """Its faults or, where a cell was left out and the others moved, their one cause."""
        if not (self.lacking and self.faults):
            return self.faults
        fewer = f"the row has {counted(self.lacking, 'cell')} fewer than the header"
        names = list(self.cells)
        for name in names[: names.index("sum_stat")]:
            if self.cells[name].lower() in _STATISTICS:
                return [f"{fewer}, so its sum_stat stands under {name}; keep a blank cell's tab"]
        # Otherwise its last cells may just be blank, unless text has moved under another column.
        moved = [fault for fault in self.faults if _MISPLACED.search(fault)]
        return [f"{fault} ({fewer})" if fault in moved else fault for fault in self.faults]


def read_rows(path: str, notes: Notes, encoding: str | None, needs_files: bool) -> list[Row]:
    TextFile(path, encoding).check_size()
    table = Table(
        path,
        is_row=lambda cells: any(c.lower() in _STATISTICS for c in cells),
        is_header=_is_header,
        encoding=encoding,
        notes=notes,
    )
    names = _column_names(table, notes, needs_files)
    lines: list[int] = []
    cells: list[list[str]] = []
    for chunk in table.chunks():
        lines += chunk.lines
        padded = zip(chunk.widths, zip(*chunk.columns, strict=True), strict=True)
        cells += [list(row[:width]) for width, row in padded]
    if not cells:
        raise InputError(f"{path} lists no tracks.")
    table.tell_of_omissions(notes)
    notes.record(path, delimiter=DELIMITERS[table.delimiter], header="yes")
    names += [""] * (table.header_width - len(names))
    has_index = normal_name(names[0]) in INDEX_NAMES
    numbered = all(row and row[0].isdigit() for row in cells)
    if not has_index and numbered and max(map(len, cells)) > len(names):
        names, has_index = ["", *names], True  # as R writes row names
    if table.delimiter == " " and names[-1] == "description":
        cells = [[*row[: len(names) - 1], " ".join(row[len(names) - 1 :])] for row in cells]
    kept = [(at, name) for at, name in enumerate(names) if name and (at or not has_index)]
    rows = []
    for line, found in zip(lines, cells, strict=True):
        filled = found + [""] * (len(names) - len(found))
        label = "" if names[0] in _KNOWN else filled[0]
        row = Row(
            line, {name: filled[at] for at, name in kept}, label, max(len(names) - len(found), 0)
        )
        if len(found) > len(names):
            row.faults.append("more cells than the header has; quote its text")
        rows.append(row)
    return rows


def _is_header(cells: list[str]) -> bool:
    """Also one that lacks a required column, so that the refusal can say which."""
    names = set(map(normal_name, cells[:1000])).intersection(_KNOWN)
    return names.issuperset(_REQUIRED) or (len(names) > 1 and 2 * len(names) >= len(cells))


def _column_names(table: Table, notes: Notes, needs_files: bool) -> list[str]:
    path = table.path
    if table.header is None:
        raise InputError(f"{path} needs a header row with at least the columns file and sum_stat.")
    for name in _KNOWN:
        table.position(name)  # refuses a repeated column
    names = [normal_name(n) if normal_name(n) in _KNOWN else n for n in table.header]
    required = _REQUIRED if needs_files or "identifier" not in names else ("sum_stat",)
    if lacking := [name for name in required if name not in names]:
        use = {
            "file": "names each track's file",
            "sum_stat": "says how each track's bases are pooled, such as sum or mean",
        }
        raise InputError(
            f"{path} has no column named {lacking[0]}, which {use[lacking[0]]}. "
            f"Its columns are {some([quote(name) for name in names if name], 10)}."
        )
    for name in names:
        near = suggest(normal_name(name), {*NUMBERS, "strand_pair"}.difference(names))
        if name not in _KNOWN and near and normal_name(name) != "strand":  # that of reads
            notes.warn(f"{path}: the column {quote(name)} has no effect.{near}")
    return names


def strand_pairs(rows: list[Row], is_strict: bool) -> list[int]:
    """Each row's partner. A `strand_pair` names an index label, a position or an identifier."""
    cells = [row.cells.get("strand_pair", "") for row in rows]
    blanks = {""} if is_strict else numbers.BLANKS

    def resolve(keys: list[str]) -> tuple[list[int], dict[int, str]]:
        position = {_plain(key): at for at, key in enumerate(keys)}
        pairs = [
            at if cell.lower() in blanks else position.get(_plain(cell), -1)
            for at, cell in enumerate(cells)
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


def _plain(cell: str) -> str:
    try:
        return str(numbers.whole_number(cell))
    except ValueError:
        return cell
