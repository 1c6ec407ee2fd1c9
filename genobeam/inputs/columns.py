"""Finds the columns that an option names, and a column of splits, in any table."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from genobeam.arrays import TEXT, Array, Ints
from genobeam.errors import InputError, quote, some, suggest
from genobeam.inputs.numbers import BLANKS
from genobeam.inputs.table import normal_name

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
    """Returns the index, from 0, that a number from 1 stands for. None for a name."""
    return int(text) - 1 if re.fullmatch(r"[0-9]{1,8}", text) else None


def expand_range(text: str) -> list[str]:
    """Returns `4-6` as 4, 5 and 6. Anything else stays as it is."""
    ends = re.fullmatch(r"([0-9]{1,8})-([0-9]{1,8})", text)
    if ends is None or not int(ends[1]) <= int(ends[2]) <= _MOST_COLUMNS:
        return [text]
    return [str(number) for number in range(int(ends[1]), int(ends[2]) + 1)]


def as_ranges(indexes: Sequence[int]) -> list[str]:
    """Returns column indexes as a user would give them: 3, 4, 5 and 8 as `4-6` and `9`."""
    runs: list[list[int]] = []
    for number in (index + 1 for index in indexes):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]


OR_NONE = "If the column does not give splits, use --columns split=none."

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("valid", "val", "validation"), "valid")
_SPLIT_HEADING = re.compile(r"(.+[_.])?(split|partition)([_.]?(id|name|\d+))?")
_FOLD_HEADING = re.compile(r"((cv|k|test|.*val(id\w*)?)[_.]?)?fold([_.]?(idx?|index|n[ou].*))?")
_MARK_HEADING = re.compile(r"(i[sn][_.]?)?(train(ing)?|test|val(id|idation)?|h[oe]ld.?out)(.set)?")
_MARK = "[01tfynx]|true|false|yes|no"


def split_name(cell: str) -> str:
    """Returns the split that a cell names, or nothing."""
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
    """Whether a heading is usual for a column of splits or folds."""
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


def is_named_narrow_peak(path: str) -> bool:
    """Whether a file's name says that its tenth column holds summits."""
    return ".narrowpeak" in path.rpartition("/")[2].lower()
