"""Finds the column in which a user's table gives splits, and reads its names."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from genobeam.core.arrays import TEXT, Array, Ints
from genobeam.errors import InputError, quote
from genobeam.inputs.numbers import BLANKS
from genobeam.inputs.table import normal_name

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
