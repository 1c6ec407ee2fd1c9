"""Recognises a table's header and its special columns: places, splits and summits."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from genobeam.arrays import TEXT, Array, Ints
from genobeam.errors import InputError, Notes, quote, some, suggest
from genobeam.inputs.numbers import BLANKS, looks_numeric, whole_or_none
from genobeam.inputs.table import Chunk, Table, normal_name

ROLES = ("chrom", "start", "end", "name", "strand", "split", "summit", "abs_summit", "width")
NONE = "none"
_MOST_COLUMNS = 1_000_000


def parse_columns(value: object) -> object:
    """Checks --columns, and gives its `role=column` items in one order, for the fingerprint."""
    if isinstance(value, Mapping):
        value = [f"{role}={NONE if column is None else column}" for role, column in value.items()]
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        raise ValueError("expected items such as chrom=2,start=3,end=4")
    given: dict[str, str] = {}
    for item in filter(str.strip, map(str, items)):
        role, _, column = (part.strip() for part in item.partition("="))
        role, column = role.lower(), NONE if column.lower() == NONE else column
        if role not in ROLES or not column:
            raise ValueError(
                f"{quote(item)} is not ROLE=COLUMN.{suggest(role, set(ROLES) - {role})} "
                f"The roles are {', '.join(ROLES)}"
            )
        if given.setdefault(role, column) != column:
            raise ValueError(f"{role} is given twice")
        if column == NONE and role in ROLES[:3]:
            raise ValueError(f"{role} cannot be {NONE}")
    if "summit" in given and "abs_summit" in given:
        raise ValueError("give either summit or abs_summit")
    return tuple(f"{role}={given[role]}" for role in ROLES if role in given)


class Headings:
    """Finds a table's columns by their headings or their numbers.

    Args:
        path: The table.
        names: Each column's heading, which is empty where it has none.
    """

    def __init__(self, path: str, names: Sequence[str]) -> None:
        self._path, self.names = path, names
        self._places = defaultdict(list)
        for at, name in enumerate(names):
            self._places[normal_name(name)].append(at)

    def find(self, given: str, flag: str) -> dict[str, int]:
        """Returns the index of each column that a heading, a number or a range stands for.

        `heading=4` and `number=4` tell the column headed 4 from the fourth.
        """
        kind, _, text = given.partition("=")
        if kind not in ("heading", "number") or not text:
            kind, text = "", given
        is_whole = kind != "number" and normal_name(text) in self._places
        items = [text] if is_whole else expand_range(text)
        are_numbers = kind != "heading" and None not in map(column_number, items)
        numbers = {n: int(n) - 1 for n in items if are_numbers and 0 < int(n) <= len(self.names)}
        headed = {item: self._headed(item) for item in items if kind != "number"}
        headings = {item: at for item, at in headed.items() if at is not None}
        if len(numbers) == len(headings) == len(items) and numbers != headings:
            raise InputError(
                f"{flag}{given} is unclear, since {self._path} has numbers as headings. Give "
                f"{flag}heading={text} to go by them, or {flag}number={text} to count from 1."
            )
        for found in (headings, numbers):
            if len(found) == len(items):
                return found
        if are_numbers:
            problem = f"has {len(self.names):,} columns, counted from 1."
        else:
            known = list(filter(None, self.names))
            listed = f"It has {some(known, 12)}." if known else "It has no header; give a number."
            lacking = next(item for item in items if item not in headings)
            problem = f"has no column named {quote(lacking)}.{suggest(lacking, known)} {listed}"
        raise InputError(f"{flag}{given}: {self._path} {problem}")

    def _headed(self, name: str) -> int | None:
        alike = self._places.get(normal_name(name), [])
        found = [at for at in alike if self.names[at] == name] or alike
        if len(found) > 1:
            raise InputError(f"{self._path} has two columns named {quote(name)}. Rename one.")
        return found[0] if found else None


def column_number(text: str) -> int | None:
    """The index, from 0, that a number from 1 stands for. None for a name."""
    return int(text) - 1 if re.fullmatch(r"[0-9]{1,8}", text) else None


def expand_range(text: str) -> list[str]:
    """`4-6` as 4, 5 and 6. Anything else stays as it is."""
    ends = re.fullmatch(r"([0-9]{1,8})-([0-9]{1,8})", text)
    if ends is None or not int(ends[1]) <= int(ends[2]) <= _MOST_COLUMNS:
        return [text]
    return [str(number) for number in range(int(ends[1]), int(ends[2]) + 1)]


def as_ranges(indexes: Sequence[int]) -> list[str]:
    """Column indexes as a user would give them: 3, 4, 5 and 8 as `4-6` and `9`."""
    runs: list[list[int]] = []
    for number in (index + 1 for index in indexes):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]


IsContig = Callable[[str], bool]

_BIOMART = ("chromosome_name", "chromosome/scaffold_name", "chromosome.scaffold.name")
NAMES = {
    "chrom": (
        *("chrom", "chr", "chromosome", "seqname", "seqid", "contig", "genoname"),
        *("seqnames", *_BIOMART),
    ),
    "start": (
        *("start", "chromstart", "chrom_start", "begin", "start_position"),
        *("txstart", "genostart", "gene_start_(bp)", "gene.start..bp."),
    ),
    "end": (
        *("end", "chromend", "chrom_end", "stop", "end_position"),
        *("txend", "genoend", "gene_end_(bp)", "gene.end..bp."),
    ),
    "summit": ("summit", "summit_offset"),
    "width": ("width", "length"),
}
"""What headers call each role, where that is more than the role's own name."""


def headings_count_from_one(headings: Sequence[str], chrom: int, start: int) -> bool | None:
    """Whether a table's headings show that it counts from 1. None if they only suggest it."""
    names = [normal_name(name) for name in headings]
    if names[start] in ("chromstart", "chrom_start", "txstart", "genostart"):
        return False
    is_biomart = names[chrom] in _BIOMART or re.search(r"start[\W_]+bp\W*$", names[start])
    is_maf = names[start] == "start_position" and "hugo_symbol" in names
    is_homer_or_saf = chrom > 0 and re.match(r"peakid|geneid$", names[chrom - 1])
    has_their_order = names[chrom : chrom + 4] == ["chr", "start", "end", "strand"]
    if is_biomart or is_maf or (is_homer_or_saf and has_their_order):
        return True
    is_r_or_gff = names[chrom] in ("seqnames", "seqname", "seqid") or names[start] == "loc.start"
    return None if is_r_or_gff or is_homer_or_saf or names[start] == "start_position" else False


def open_table(
    path: str, is_contig: IsContig, given: Mapping[str, str], encoding: str | None, notes: Notes
) -> Table:
    """Opens a table, of whose columns `given` holds what --columns says."""
    numbered = {role: column_number(text.removeprefix("number=")) for role, text in given.items()}
    headings = (given[role].removeprefix("heading=") for role in given if numbered[role] is None)
    named = set(map(normal_name, headings)) - {NONE}
    start, end = numbered.get("start"), numbered.get("end")
    pairs = [(1, 2), (2, 3)] if start is None or end is None else [(start, end)]

    def is_header(cells: list[str]) -> bool:
        names = {normal_name(cell) for cell in cells[:1000]}
        known = [role for role in ROLES[:3] if names.intersection(NAMES[role])]
        if len(known) == 3 or (named and named <= names and len(cells) > 1):
            return not (given and is_row(cells))
        counted = cells[1:] if cells[:1] == [""] else cells  # pandas numbers unnamed columns
        is_counted = len(counted) > 2 and all(cell == str(n) for n, cell in enumerate(counted))
        return is_counted and (len(counted) < len(cells) or not is_contig("0"))

    def is_row(cells: list[str]) -> bool:
        if len(cells) > 1 and is_contig(cells[0]):
            return len(cells) > 2 or looks_numeric(cells[1])
        names_a_contig = any(is_contig(cell) and not cell.isdigit() for cell in cells[:50])
        return any(
            max(pair) < len(cells) and all(looks_numeric(cells[at]) for at in pair)
            for pair in ([*pairs, *pairwise(range(50))] if names_a_contig else pairs)
        )

    def may_be_row(line: str) -> bool:
        """A title is prose: it neither starts with a place nor has numbers in cells of its own."""
        first, *words = re.split(r'[\s,;|:"]+', line.strip(' \t,;"'), maxsplit=3)
        values = [word[:1].isdigit() or word.lower() in BLANKS for word in words[:2]]
        if is_contig(first) and (not values or any(values)):
            return True
        cells = [cell.strip(' "') for cell in re.split(r"[\t;]|,(?! )", line)]
        places = [cells[at] for at in pairs[0] if at < len(cells) and cells[at]]
        return any(looks_numeric(c) or c.lower() in BLANKS for c in places) or values == [
            True,
            True,
        ]

    return Table(path, is_row, is_header, may_be_row, encoding, notes)


OR_NONE = "If the column does not give splits, use --columns split=none."

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("valid", "val", "validation"), "valid")
_SPLIT_HEADING = re.compile(r"(.+[_.])?(split|partition)([_.]?(id|name|\d+))?")
_FOLD_HEADING = re.compile(r"((cv|k|test|.*val(id\w*)?)[_.]?)?fold([_.]?(idx?|index|n[ou].*))?")
_MARK_HEADING = re.compile(r"(i[sn][_.]?)?(train(ing)?|test|val(id|idation)?|h[oe]ld.?out)(.set)?")
_MARK = "[01tfynx]|true|false|yes|no"


def split_name(cell: str) -> str:
    """The split that a cell names, or nothing."""
    if fold := re.fullmatch(r"fold[ _-]?0*([0-9]{1,3})", cell.lower()):
        return f"fold{fold[1]}"
    return _SPLITS.get(re.sub(r"[ _-]?set$", "", cell.lower()), "")


def has_split_names(cells: Sequence[str]) -> bool:
    """Whether over a quarter of the cells, or of their distinct values, name splits."""
    text = "\n" + "\n".join(cells).lower()
    if not any(f"\n{start}" in text for start in ("train", "test", "val", "fold")):
        return False
    counts = Counter(cell for cell in cells if cell.lower() not in BLANKS)
    named = [count for cell, count in counts.items() if split_name(cell)]
    return 4 * len(named) > len(counts) or 4 * sum(named) > counts.total()


def is_split_heading(heading: str) -> bool:
    return any(kind.fullmatch(normal_name(heading)) for kind in (_SPLIT_HEADING, _FOLD_HEADING))


def find_split_column(
    path: str, columns: Iterable[tuple[int, str, Sequence[str]]], way_out: str
) -> int | None:
    """Returns the one column that is meant to give splits, by its cells or by its heading.

    Args:
        path: The table.
        columns: The index, the heading (which may be empty) and the cells of each to consider.
        way_out: How to choose among several.
    """
    found, marks = [], []
    for at, heading, cells in columns:
        name = normal_name(heading)
        if has_split_names(cells):
            found.append(at)
        elif _SPLIT_HEADING.fullmatch(name) and _are_all(r"[^.]+", cells):
            found.append(at)  # `read_splits` refuses words that it does not know
        elif _FOLD_HEADING.fullmatch(name) and _are_all(r"-?\d{1,3}", cells):
            found.append(at)
        elif _MARK_HEADING.fullmatch(name) and _are_all(_MARK, cells):
            marks.append(f"column {at + 1}, {quote(heading)},")
    if len(found) > 1:
        raise InputError(
            f"{path}: columns {found[0] + 1} and {found[1] + 1} both seem to give splits. "
            f"{way_out}, or ignore them with --columns split=none."
        )
    if marks and not found:
        raise InputError(
            f"{path}: {marks[0]} seems to mark a split. Add a column named split that says "
            f"train, valid or test. {OR_NONE}"
        )
    return found[0] if found else None


def read_splits(path: str, cells: list[str], lines: Ints) -> Array:
    """Returns each cell's split, in genobeam's spelling. Numbers are folds."""
    bare = {cell: cell.removesuffix(".0") for cell in set(cells)}  # pandas may write folds so
    prefix = "fold" if all(map(str.isdigit, bare.values())) else ""
    name_of = {cell: split_name(prefix + name) for cell, name in bare.items()}
    if not all(name_of.values()):
        at = next(at for at, cell in enumerate(cells) if not name_of[cell])
        raise InputError(
            f"{path}, line {lines[at]}: {quote(cells[at])} is not a split. "
            f"Every row must say train, valid, test or foldN. {OR_NONE}"
        )
    return np.array([name_of[cell] for cell in cells], TEXT)


def _are_all(pattern: str, cells: Sequence[str]) -> bool:
    values = {cell.lower().removesuffix(".0") for cell in set(cells)} - BLANKS
    return bool(values) and all(re.fullmatch(pattern, value) for value in values)


_LEAST_DEPTH = 0.05
"""Summits lie well inside their peaks. Flags and counts, read as offsets, hug the start."""


@dataclass(frozen=True)
class Summits:
    column: int | None = None
    are_positions: bool = False
    """They count along the contig, as the start does, and not from the row's start."""

    def __str__(self) -> str:
        if self.column is None:
            return "the midpoint"
        counted = "along the contig" if self.are_positions else "from the row's start"
        return f"the summit in column {self.column + 1}, counted {counted}"


def in_column(first: Chunk, column: int, start: int, end: int, absolute: bool) -> Summits:
    """The summits in a column that a header or the user has named."""
    if all(cell.lower() in BLANKS for cell in first.column(column)):
        return Summits()
    return Summits(column, absolute or _are_positions(first, column, start, end))


def is_named_narrow_peak(path: str) -> bool:
    """Whether a file's name says that its tenth column holds summits."""
    return ".narrowpeak" in path.rpartition("/")[2].lower()


def in_tenth_column(path: str, first: Chunk, chrom: int, is_named: bool) -> Summits:
    """A narrowPeak's summits, if a table that begins as BED6 is one. Many have ten columns.

    Args:
        path: The file.
        first: Its first rows.
        chrom: The index of the contig's column.
        is_named: The header calls the tenth column `peak`.
    """
    start, end, signal, p, q, tenth = (chrom + n for n in (1, 2, 6, 7, 8, 9))
    scores = [cell for at in (signal, p, q) for cell in first.sample(at)]
    is_bed9 = first.sample(signal) == first.sample(start) or all(
        _are_positions(first, at, start, end) for at in (signal, p)
    )
    found = in_column(first, tenth, start, end, absolute=False)
    rows = whole_rows(first, tenth, start, end)
    depths = [summit / max(b - a, 1) for summit, a, b in rows if summit != -1]
    are_deep = not depths or statistics.median(depths) >= _LEAST_DEPTH
    if is_named or is_named_narrow_peak(path):
        return found

    are_scores = all(_mostly_numbers(first, at) for at in (signal, p, q)) or all(
        looks_numeric(cell) or cell == "." for cell in scores
    )
    are_whole = 2 * len(rows) > len(first.sample(tenth))
    if is_bed9 or not (are_scores and are_whole) or _count_blocks(first, tenth):
        return Summits()
    # A narrowPeak's summits lie deep in its rows, and its scores are placeholders or fractions.
    has_ten, are_counts = len(first.columns) == tenth + 1, all(map(str.isdecimal, scores))
    are_constant = all(len(set(first.sample(at))) == 1 for at in (signal, p, q))
    if are_deep and (not are_counts or (has_ten and are_constant)):
        return found
    if not are_deep and (are_counts or not has_ten):
        return Summits()
    raise InputError(
        f"{path}: it is not clear whether column {tenth + 1} holds a narrowPeak's summits. If it "
        f"does, give --columns summit={tenth + 1}, and if not, --columns summit=none."
    )


def _count_blocks(first: Chunk, column: int) -> bool:
    """Whether a column counts the items of the next two, as in BED12 and gappedPeak."""
    counts = first.sample(column)
    return all(
        [str(len(re.findall(r"\d+", cell))) for cell in first.sample(at)] == list(counts)
        for at in (column + 1, column + 2)
    )


def _mostly_numbers(first: Chunk, column: int) -> bool:
    cells = first.sample(column)
    return 2 * sum(map(looks_numeric, cells)) > len(cells)


def _are_positions(first: Chunk, column: int, start: int, end: int) -> bool:
    """Whether cells count along the contig: they lie in their rows, and offsets could not."""
    inside = [a <= at <= b and at > b - a for at, a, b in whole_rows(first, column, start, end)]
    return 2 * sum(inside) > len(first.sample(column))


def whole_rows(first: Chunk, *columns: int) -> list[tuple[int, ...]]:
    """Of the first rows, these columns' values, where all are whole numbers."""
    rows = zip(*(map(whole_or_none, first.sample(at)) for at in columns), strict=True)
    return [row for row in rows if None not in row]
