"""Array types, and arithmetic on whole arrays that NumPy lacks or is slow at."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias, cast

import numpy as np
import numpy.typing as npt
import xxhash

from genobeam.kernels import kernel

Array: TypeAlias = npt.NDArray[Any]
Ints: TypeAlias = npt.NDArray[np.int64]
Bools: TypeAlias = npt.NDArray[np.bool_]
Columns: TypeAlias = dict[str, Array]
"""Equally long arrays keyed by feature name, one row a record."""

TEXT = np.dtypes.StringDType()

_CACHED_ITEMS = 1 << 12


class Coded:
    """A column of text that is held as its few texts, and a number for each row.

    It acts as a read-only array of `TEXT`, which would take 16 bytes a row and more, and be slow to
    copy. `texts` may have repeats, and texts that no row has.
    """

    dtype, ndim = TEXT, 1

    def __init__(self, texts: Array, codes: Array) -> None:
        self.texts, self.codes = texts, codes
        self.shape, self.size = codes.shape, len(codes)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, which: Any) -> Any:
        codes = self.codes[which]
        return Coded(self.texts, codes) if codes.ndim == 1 else self.texts[codes]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tolist())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.texts[self.codes], dtype)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return (self.texts == other)[self.codes]
        if not isinstance(other, Coded) or len(self.texts) + len(other.texts) > self.size:
            return np.asarray(self) == np.asarray(other)
        ours, theirs = np.split(numbered(np.append(self.texts, other.texts))[1], [len(self.texts)])
        return ours[self.codes] == theirs[other.codes]

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the texts that rows have."""
        used, codes = _renumbered(self.codes, len(self.texts))
        return Coded, (self.texts[used], codes.astype(np.min_scalar_type(len(used))))

    def item(self, row: int) -> str:
        """Returns one row's text."""
        return str(self[row])

    def tolist(self) -> list[str]:
        """Returns each row's text."""
        if len(self.texts) > self.size:
            return cast(list[str], np.asarray(self).tolist())
        return cast(list[str], self.texts.astype(object)[self.codes].tolist())

    def astype(self, dtype: Any) -> Array:
        """Returns the rows as an ordinary array."""
        return np.asarray(self, dtype)


def coded(texts: Sequence[str] | Array, codes: Array) -> Array:
    """Returns `texts[codes]` as a `Coded` column."""
    is_array = isinstance(texts, np.ndarray) and texts.dtype.kind == "T"
    return cast(Array, Coded(cast(Array, texts) if is_array else np.array(texts, TEXT), codes))


def _renumbered(codes: Array, count: int) -> tuple[Ints, Ints]:
    """Returns the distinct codes in order of appearance, and each row's number among them."""
    if count > len(codes):
        present, codes = np.unique(codes, return_inverse=True)
        used, places = _renumbered(codes, len(present))
        return present[used], places
    firsts, numbers = np.full(count, len(codes)), np.empty(count, np.int64)
    np.minimum.at(firsts, codes, np.arange(len(codes)))
    used = np.argsort(firsts)[: np.count_nonzero(firsts < len(codes))]
    numbers[used] = np.arange(len(used))
    return used, numbers[codes]


def search_sorted(table: Array, values: Array, side: Literal["left", "right"] = "left") -> Ints:
    """Returns what np.searchsorted does, several times sooner for many values in no order."""
    if min(len(table), len(values)) < _CACHED_ITEMS:
        return table.searchsorted(values, side)
    order, found = np.argsort(values), np.empty(len(values), np.int64)
    found[order] = table.searchsorted(values[order], side)
    return found


def numbered(texts: Array) -> tuple[list[str], Ints]:
    """Returns the distinct texts in order of appearance, and each element's number among them."""
    if isinstance(texts, Coded):
        used, places = _renumbered(texts.codes, len(texts.texts))
        found, which = numbered(texts.texts[used])
        return found, places if len(found) == len(used) else which[places]
    listed = texts.tolist()
    numbers = {text: number for number, text in enumerate(dict.fromkeys(listed))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, listed), np.int64, len(listed))


def salted_hash(salt: str, *columns: Array) -> Array:
    """Returns a well-mixed uint64 for each row of whole numbers."""
    state = np.full(len(columns[0]), text_hashes([salt])[0])
    for column in columns:
        state ^= column.astype(np.uint64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
            state ^= state >> np.uint64(shift)
            state *= np.uint64(factor)
        state ^= state >> np.uint64(31)
    return state


def text_hashes(texts: Sequence[str]) -> Array:
    """Returns a uint64 for each text."""
    return np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in texts], np.uint64)


def distinct(*numbers: Array) -> Array:
    """Returns what np.union1d does. That hashes whole numbers, which is far slower than a sort."""
    ordered = np.sort(np.concatenate(numbers))
    return ordered[run_starts(ordered)]


def run_starts(*columns: Array) -> Ints:
    """Returns the first row of each run of equal rows."""
    is_new = np.zeros(len(columns[0]), bool)
    is_new[:1] = True
    for column in columns:
        is_new[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(is_new)


def connected(count: int, one: Array, other: Array) -> Array:
    """Returns, for each of `count` items, the lowest item that a path of links joins it to."""
    root = np.arange(count, dtype=np.int32)
    join(root, *(np.ascontiguousarray(items, np.int32) for items in (one, other)))
    while not np.array_equal(above := root[root], root):
        root = above
    return root


@kernel
def join(root: Array, one: Array, other: Array) -> None:
    """Adds links to a union-find forest, in which each item points to itself or a lower one."""
    for at in range(len(one)):
        low, high = one[at], other[at]
        while root[low] != root[high]:  # Rem's algorithm, which shortens the paths that it walks
            if root[low] > root[high]:
                low, high = high, low
            above, root[high] = root[high], root[low]
            high = above
