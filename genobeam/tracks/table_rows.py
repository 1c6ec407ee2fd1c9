"""The rows of a targets table as text, and how they pair up."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from genobeam.core.notes import Notes
from genobeam.errors import InputError, counted, quote, some
from genobeam.inputs import numbers
from genobeam.inputs.bed_layout import INDEX_NAMES
from genobeam.inputs.table import DELIMITERS, Table, normal_name
from genobeam.inputs.text import TextFile
from genobeam.tracks.strands import look_stranded
from genobeam.tracks.transforms import TRANSFORMS

NUMBERS = ("scale", "clip", "clip_soft")
_KNOWN = ("identifier", "file", "format", *NUMBERS, "sum_stat", "strand_pair", "description")
_REQUIRED = ("file", "sum_stat")
_OF_READS = (
    *("count", "shift", "strand", "library"),
    *("min_mapq", "exclude_flags", "require_flags", "barcodes"),
)
_FLAGS = (
    *("transform", "blacklist", "unmappable", "unmappable_clip"),
    *("interpolate", "decimals", "bin", "crop", "target_dtype"),
)
_NOTES = ("chip", "counts")
"""Ordinary headings that are one letter away from a column of ours."""
_OTHER_WORDS = {
    "clip": ("cliphard", "hardclip", "clipmax", "maxclip", "clipping"),
    "scale": ("scalefactor", "scalingfactor", "scaling"),
    "strand_pair": ("strandpartner", "pairedstrand", "oppositestrand", "pairstrand"),
    "shift": ("cutshift",),
    "min_mapq": ("mapq",),
}
_NUMERIC = re.compile(r"(?i)[-+]?[\d.,]+(e[-+]?\d+)?|inf|nan?|none")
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
    names = _column_names(table, needs_files)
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


def _column_names(table: Table, needs_files: bool) -> list[str]:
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
    return names


def check_columns(path: str, rows: Sequence[dict[str, str]], has_reads: bool = False) -> None:
    """Refuses a filled column that was meant to shape the tracks, and would be passed over."""
    filled = dict.fromkeys(name for row in rows for name, cell in row.items() if cell)
    known = [*NUMBERS, "strand_pair", "identifier", "format", *(_OF_READS if has_reads else ())]
    absent = [name for name in known if name not in map(normal_name, rows[0])]
    for heading in filled:
        if (name := normal_name(heading)) in (*_KNOWN, *_OF_READS, *_NOTES):
            continue
        is_numeric = all(_NUMERIC.fullmatch(row[heading]) for row in rows if row[heading])
        meant = [word for word in absent if is_numeric or word not in NUMBERS]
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
    """Whether it is another word for a column, or the same letters but for one slip."""
    ours, theirs = known.replace("_", ""), re.sub(r"[\W_]", "", name)
    if theirs in _OTHER_WORDS.get(known, ()) or sorted(theirs) == sorted(ours):
        return True
    changes = SequenceMatcher(None, ours, theirs).get_opcodes()
    return sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal") <= 1


def lone_strands(rows: list[Row], pairs: list[int]) -> list[bool]:
    """Which rows have no pair, though their `strand` or their names say that they need one."""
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
