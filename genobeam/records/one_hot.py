"""One-hot encoding by table lookup, and its inverse."""

from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from genobeam.core.arrays import Array
from genobeam.errors import InputError, quote


def one_hot_encode(
    sequence: str | bytes | bytearray | memoryview,
    alphabet: str = "ACGT",
    neutral_alphabet: str = "N",
    neutral_value: float = 0,
    dtype: npt.DTypeLike = np.float32,
) -> Array:
    """Encodes a sequence, in either case, as an array of shape (length, len(alphabet)).

    Args:
        sequence: The letters. One in neither alphabet gives a row of zeros.
        alphabet: The letters that get a column each, in order.
        neutral_alphabet: The letters whose row is `neutral_value` throughout.
        neutral_value: For example 0.25, to spread an unknown base over the four columns.
        dtype: The result's type, which must be able to hold `neutral_value`.

    Example:
        >>> genobeam.one_hot_encode("Cn", neutral_value=0.25).tolist()
        [[0.0, 1.0, 0.0, 0.0], [0.25, 0.25, 0.25, 0.25]]
    """
    if isinstance(sequence, str):
        sequence = sequence.encode("ascii", "replace")
    table = _table(alphabet, neutral_alphabet, neutral_value, np.dtype(dtype))
    return table.take(np.frombuffer(sequence, np.uint8), axis=0)


def one_hot_decode(one_hot: npt.ArrayLike, alphabet: str = "ACGT", neutral: str = "N") -> str:
    """The inverse of `one_hot_encode`.

    Args:
        one_hot: An array of shape (length, len(alphabet)).
        alphabet: The letter of each column.
        neutral: The letter for a row that is not a single 1.

    Example:
        >>> genobeam.one_hot_decode([[0, 1, 0, 0], [0, 0, 0, 0]])
        'CN'
    """
    rows = np.asarray(one_hot)
    if rows.ndim != 2 or rows.shape[1] != len(alphabet):
        raise InputError(f"Expected an array of shape (length, {len(alphabet)}), not {rows.shape}.")
    if len(neutral) != 1 or not (alphabet + neutral).isascii():
        raise InputError("The alphabet must be ASCII, and `neutral` one ASCII letter.")
    letters = np.frombuffer((alphabet + neutral).encode(), np.uint8)
    single = (np.count_nonzero(rows, axis=1) == 1) & (rows.max(axis=1) == 1)
    return letters[np.where(single, rows.argmax(axis=1), len(alphabet))].tobytes().decode()


@lru_cache(maxsize=32)
def _table(alphabet: str, neutral: str, neutral_value: float, dtype: np.dtype[Any]) -> Array:
    letters = (alphabet + neutral).upper()
    if not alphabet or not letters.isascii() or len(set(letters)) != len(letters):
        raise InputError(
            f"The alphabets {quote(alphabet)} and {quote(neutral)} must be ASCII letters "
            "that do not repeat, in either case."
        )
    if dtype.kind != "f" and np.asarray(neutral_value).astype(dtype) != neutral_value:
        raise InputError(f"{dtype} cannot hold the neutral value {neutral_value}.")
    table = np.zeros((256, len(alphabet)), dtype)
    for column, letter in enumerate(alphabet):
        table[[ord(letter.upper()), ord(letter.lower())], column] = 1
    table[list((neutral.upper() + neutral.lower()).encode())] = neutral_value
    table.flags.writeable = False
    return table
