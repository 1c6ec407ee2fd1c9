"""Finds the column in which a user's table gives splits, and reads its names."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from genobeam.core.arrays import TEXT, Array, Ints
from genobeam.errors import InputError, quote
from genobeam.inputs.numbers import BLANKS
from genobeam.inputs.table import normal_name

OR_NONE = "If the column does not give splits, use --columns split=none."

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("valid", "val", "validation"), "valid")
_SPLIT_HEADING = re.compile(r"(.+[_.])?(split|partition)([_.]?(id|name|\d+))?")
_FOLD_HEADING = re.compile(r"(.*(cv|k|test|val|valid|ion)[_.]?)?fold([_.]?(id|idx|index|n[ou].*))?")
_MARK_HEADING = re.compile(r"(i[sn][_.]?)?(train(ing)?|test|val(id|idation)?|h[oe]ld.?out)(.set)?")
_MARKS = {"0", "1", "true", "false", "t", "f", "yes", "no", "y", "n"}


@lru_cache(maxsize=4096)
def split_name(cell: str) -> str:
    """The split that a cell names, or nothing."""
    if fold := re.fullmatch(r"fold[ _-]?0*([0-9]{1,3})", cell.lower()):
        return f"fold{fold[1]}"
    return _SPLITS.get(re.sub(r"[ _-]?set$", "", cell.lower()), "")


def has_split_names(cells: Sequence[str]) -> bool:
    """Whether over a quarter of the cells, or of their distinct values, name splits."""
    filled = [cell for cell in cells if cell.lower() not in BLANKS]
    return any(
        4 * sum(map(bool, map(split_name, some))) > len(some) for some in (filled, {*filled})
    )


def gives_splits(heading: str, cells: Sequence[str]) -> bool:
    """Whether a column is meant to give splits, even if in words that `read_splits` refuses."""
    heading = normal_name(heading)
    values = {cell.lower().removesuffix(".0") for cell in set(cells)} - BLANKS
    if not values:
        return False
    are_numbered = all(re.fullmatch(r"-?\d{1,3}", value) for value in values)
    return bool(
        (any(map(split_name, values)) and has_split_names(cells))
        or (_SPLIT_HEADING.fullmatch(heading) and (are_numbered or "." not in "".join(values)))
        or (_FOLD_HEADING.fullmatch(heading) and are_numbered)
        or _marks_a_split(heading, values)
    )


def find_split_column(
    path: str, headings: Mapping[int, str], cells: Callable[[int], Sequence[str]], way_out: str
) -> int | None:
    """Returns the one column that gives splits, if any does.

    Args:
        path: The table.
        headings: Of each column to consider, by its index. They are empty without a header.
        cells: Gives the cells of a column.
        way_out: How to choose among several.
    """
    found = [at for at, heading in headings.items() if gives_splits(heading, cells(at))]
    for at in found:
        values = {cell.lower().removesuffix(".0") for cell in cells(at)} - BLANKS
        if _marks_a_split(normal_name(headings[at]), values):
            raise InputError(
                f"{path}: column {at + 1}, {quote(headings[at])}, seems to mark a split. Add a "
                f"column named split that says train, valid or test. {OR_NONE}"
            )
    if len(found) > 1:
        raise InputError(
            f"{path}: columns {found[0] + 1} and {found[1] + 1} both seem to give splits. "
            f"{way_out}, or ignore them with --columns split=none."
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


def _marks_a_split(heading: str, values: set[str]) -> bool:
    return bool(_MARK_HEADING.fullmatch(heading)) and values <= _MARKS
