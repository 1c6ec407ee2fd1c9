"""Finds the columns that an option names, and a column of splits, in any table."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from genobeam.arrays import TEXT, Array, Ints
from genobeam.errors import InputError, quote, some, suggest
from genobeam.inputs.numbers import BLANKS
from genobeam.inputs.table import Headings, normal_name

COORDINATES = ("chrom", "start", "end")
ROLES_OF = {
    "intervals": (
        *("chrom", "start", "end", "name", "strand", "split"),
        *("summit", "abs_summit", "width"),
    ),
    "sequences": ("sequence", "name", "split"),
    "variants": ("chrom", "pos", "ref", "alt", "name", "split"),
    "label_table": ("split",),
}
"""The roles that --columns may give, in the table of each option."""
ROLES = tuple(dict.fromkeys(role for roles in ROLES_OF.values() for role in roles))
NONE = "none"
OR_NONE = "If the column does not give splits, use --columns split=none."

_MOST_COLUMNS = 1_000_000
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("valid", "val", "validation"), "valid")
_SPLIT_HEADING = re.compile(r"(.+[_.])?(split|partition)([_.]?(id|name|\d+))?")
_FOLD_HEADING = re.compile(r"((cv|k|test|.*val(id\w*)?)[_.]?)?fold([_.]?(idx?|index|n[ou].*))?")
_MARK_HEADING = re.compile(r"(i[sn][_.]?)?(train(ing)?|test|val(id|idation)?|h[oe]ld.?out)(.set)?")
_MARK = "[01tfynx]|true|false|yes|no"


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
        if column == NONE and role in (*COORDINATES, "sequence", "pos", "ref", "alt"):
            raise ValueError(f"{role} cannot be {NONE}")
    if "summit" in given and "abs_summit" in given:
        raise ValueError("give either summit or abs_summit")
    return tuple(f"{role}={given[role]}" for role in ROLES if role in given)


def find_columns(headings: Headings, given: str, flag: str) -> dict[str, int]:
    """Returns the index of each column that a heading, a number or a range such as `4-6` names.

    `heading=4` and `number=4` tell the column headed 4 from the fourth.
    """
    path, width = headings.path, len(headings.names)
    kind, _, text = given.partition("=")
    if kind not in ("heading", "number") or not text:
        kind, text = "", given
    is_heading = kind != "number" and headings.position(text, prefer_exact=True) is not None
    items, ends = [text], re.fullmatch(r"([0-9]{1,8})-([0-9]{1,8})", text)
    if not is_heading and ends and int(ends[1]) <= int(ends[2]) <= _MOST_COLUMNS:
        items = list(map(str, range(int(ends[1]), int(ends[2]) + 1)))
    are_numbers = kind != "heading" and None not in map(column_number, items)
    by_number = {n: int(n) - 1 for n in items if are_numbers and 0 < int(n) <= width}
    by_heading = {
        item: at
        for item in items
        if kind != "number" and (at := headings.position(item, prefer_exact=True)) is not None
    }
    if len(by_number) == len(by_heading) == len(items) and by_number != by_heading:
        raise InputError(
            f"{flag}{given} is unclear, since {path} has numbers as headings. Give "
            f"{flag}heading={text} to go by them, or {flag}number={text} to count from 1."
        )
    for found in (by_heading, by_number):
        if len(found) == len(items):
            return found
    if are_numbers:
        raise InputError(f"{flag}{given}: {path} has {width:,} columns, counted from 1.")
    known = list(filter(None, headings.names))
    listed = f"It has {some(known, 12)}." if known else "It has no header; give a number."
    lacking = next(item for item in items if item not in by_heading)
    problem = f"has no column named {quote(lacking)}.{suggest(lacking, known)} {listed}"
    raise InputError(f"{flag}{given}: {path} {problem}")


def column_number(text: str) -> int | None:
    """Returns the index, from 0, that a number from 1 stands for. None for a name."""
    return int(text) - 1 if re.fullmatch(r"[0-9]{1,8}", text) else None


def as_ranges(indexes: Sequence[int]) -> list[str]:
    """Returns column indexes as a user would give them: 3, 4, 5 and 8 as `4-6` and `9`."""
    runs: list[list[int]] = []
    for number in (index + 1 for index in indexes):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]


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

    `columns` has the index, heading and cells of each candidate. `way_out` tells how to choose.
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


def splits_as_labels(path: str, at: int) -> InputError:
    """Returns the refusal of a --label-column that gives the splits."""
    return InputError(
        f"{path}: column {at + 1} gives the splits, so leave it out of --label-column. {OR_NONE}"
    )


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
