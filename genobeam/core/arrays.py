"""Array types used throughout, and operations that NumPy is slow at."""

from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Ints: TypeAlias = npt.NDArray[np.int64]
Bools: TypeAlias = npt.NDArray[np.bool_]
Columns: TypeAlias = dict[str, Array]
"""Equally long arrays keyed by feature name, one row a record."""

TEXT = np.dtypes.StringDType()

_CACHED_ITEMS = 1 << 12


def search_sorted(table: Array, values: Array, side: Literal["left", "right"] = "left") -> Ints:
    """As NumPy's. Many values in no order are found several times sooner if sorted first."""
    if min(len(table), len(values)) < _CACHED_ITEMS:
        return table.searchsorted(values, side)
    order, found = np.argsort(values), np.empty(len(values), np.int64)
    found[order] = table.searchsorted(values[order], side)
    return found


def numbered(texts: Array) -> tuple[list[str], Ints]:
    """The different texts in order of appearance, and the number of each element among them."""
    listed = texts.tolist()
    numbers = {text: number for number, text in enumerate(dict.fromkeys(listed))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, listed), np.int64, len(listed))
