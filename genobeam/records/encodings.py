"""One-hot encoding by table lookup, and the other stored forms of a sequence."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import numpy.typing as npt

from genobeam.arrays import Array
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
    """Returns the letters of a one-hot array: the inverse of `one_hot_encode`.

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


UNKNOWN_CODE = 4
"""The code of any letter but A, C, G and T, which are 0 to 3."""
COMPLEMENT = bytes.maketrans(
    b"ACGTRYKMBDHVacgtrykmbdhv\0\1\2\3", b"TGCAYRMKVHDBtgcayrmkvhdb\3\2\1\0"
)
"""For `bytes.translate`: the opposite of each IUPAC letter, in its own case, and of each code."""
COMPLEMENT_CODES = np.frombuffer(COMPLEMENT, np.uint8, UNKNOWN_CODE + 1)

_CODES = dict(zip(b"ACGTacgt", [0, 1, 2, 3] * 2, strict=True))
_CODE_OF_LETTER = bytes(_CODES.get(byte, UNKNOWN_CODE) for byte in range(256))
_LETTER_OF_CODE = b"ACGT".ljust(256, b"N")
_LETTER_OF_WEIGHT = b"NTGCA".ljust(256, b"N")


def reverse_complement(bases: bytes) -> bytes:
    """Returns the other strand of some letters, or of some codes."""
    return bases.translate(COMPLEMENT)[::-1]


class Encoding(ABC):
    """A stored form of a sequence."""

    dtype = "uint8"

    @abstractmethod
    def shape(self, length: int) -> tuple[int, ...]:
        """Returns the stored array's shape for `length` bases."""

    @abstractmethod
    def encode(self, bases: bytes) -> Array:
        """Returns the stored array of some letters."""

    @abstractmethod
    def one_hot(self, stored: Array, length: int) -> Array:
        """Returns a stored array, or a view of it, as (length, 4) in the cheapest dtype."""

    @abstractmethod
    def is_legal(self, stored: Array, length: int) -> bool:
        """Tells whether `encode` could have made this array, or each of this stack of arrays."""

    def decode(self, stored: Array, length: int) -> Array:
        """Returns a stored array as float32 (length, 4)."""
        return self.one_hot(stored, length).astype(np.float32)

    def encode_all(self, sequences: Array | Sequence[bytes]) -> Array | list[Array]:
        """Encodes several sequences: into one stack if they are alike, and else into a list."""
        length = len(sequences[0])
        is_array = isinstance(sequences, np.ndarray) and sequences.dtype == f"S{length}"
        if not (is_array or set(map(len, sequences)) == {length}) or not self.abuts(length):
            return [self.encode(bases) for bases in sequences]
        joined = np.asarray(sequences).tobytes() if is_array else b"".join(sequences)
        return self.encode(joined).reshape(len(sequences), *self.shape(length))

    def letters_of_all(
        self, stored: Array | list[Array], lengths: Sequence[int]
    ) -> Array | list[bytes]:
        """Returns the letters of several stored arrays, which have these numbers of bases.

        Those of a stack come as an array of `bytes`.
        """
        length = lengths[0]
        if isinstance(stored, list) or not self.abuts(length):
            return [self.letters(*each) for each in zip(stored, lengths, strict=True)]
        letters = self.letters(stored.reshape(-1, *stored.shape[2:]), len(stored) * length)
        return np.frombuffer(letters, f"S{length}")

    def abuts(self, length: int) -> bool:
        """Tells whether sequences of this length are stored with no padding after them."""
        return length > 0 and self.shape(2 * length)[0] == 2 * self.shape(length)[0]

    def size(self, length: int) -> int:
        """Returns how many bytes `length` bases take."""
        return int(np.prod(self.shape(length))) * np.dtype(self.dtype).itemsize

    def letters(self, stored: Array, length: int) -> bytes:
        """Returns a stored array as upper-case letters, with N for unknown."""
        return _letters(self.one_hot(stored, length).astype(np.uint8, copy=False))

    def text(self, stored: Array, length: int) -> bytes:
        """Returns a stored array as letters, with any lower case and IUPAC codes that it keeps."""
        return self.letters(stored, length)


class _OneHot(Encoding):
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def shape(self, length: int) -> tuple[int, ...]:
        return (length, 4)

    def encode(self, bases: bytes) -> Array:
        if len(bases) % 2:
            return one_hot_encode(bases, dtype=self.dtype)
        return self._pairs.take(np.frombuffer(bases, "<u2"), axis=0).reshape(-1, 4)

    @cached_property
    def _pairs(self) -> Array:
        """A table for two letters at a time, which halves the lookups."""
        rows = one_hot_encode(bytes(range(256)), dtype=self.dtype)
        return np.hstack([np.tile(rows, (256, 1)), rows.repeat(256, axis=0)])

    def one_hot(self, stored: Array, length: int) -> Array:
        if self.dtype == "float16":  # NumPy converts float16 slowly
            return np.asarray(stored.view(np.uint16) != 0).view(np.uint8)
        return stored

    def is_legal(self, stored: Array, length: int) -> bool:
        if self.dtype != "uint8":
            patterns = stored.view(f"u{stored.itemsize}")
            ones = patterns == np.ones(1, self.dtype).view(patterns.dtype)[0]
            if np.count_nonzero(ones) != np.count_nonzero(patterns):
                return False
            stored = ones.view(np.uint8)
        bases = stored.reshape(-1).view(np.uint32)
        if stored.max(initial=0) > 1:
            return False
        return bool(np.count_nonzero(stored.view(bool)) == np.count_nonzero(bases))


class _Index(Encoding):
    _ROWS = np.eye(256, 4, dtype=np.uint8)
    _PAIRS = np.hstack([np.tile(_ROWS, (5, 1)), _ROWS[:5].repeat(256, axis=0)])

    def shape(self, length: int) -> tuple[int, ...]:
        return (length,)

    def encode(self, bases: bytes) -> Array:
        return np.frombuffer(bases.translate(_CODE_OF_LETTER), np.uint8)

    def one_hot(self, stored: Array, length: int) -> Array:
        if length % 2:
            return self._ROWS.take(stored, axis=0)
        pairs = np.ascontiguousarray(stored).view("<u2")  # two bases a lookup, which is faster
        return self._PAIRS.take(pairs, axis=0, mode="clip").reshape(-1, 4)

    def letters(self, stored: Array, length: int) -> bytes:
        return stored.tobytes().translate(_LETTER_OF_CODE)

    def is_legal(self, stored: Array, length: int) -> bool:
        return bool(stored.max(initial=0) <= UNKNOWN_CODE)


class _Bits(Encoding):
    def shape(self, length: int) -> tuple[int, ...]:
        return ((length + 1) // 2,)

    def encode(self, bases: bytes) -> Array:
        return np.packbits(ENCODINGS["uint8"].encode(bases))

    def one_hot(self, stored: Array, length: int) -> Array:
        return np.unpackbits(stored, count=4 * length).reshape(length, 4)

    def is_legal(self, stored: Array, length: int) -> bool:
        high, low = stored & 0xF0, stored & 0x0F
        if length % 2 and low[..., -1].any():
            return False
        return not np.count_nonzero((high & (high - 1)) | (low & (low - 1)))


class _Letters(Encoding):
    _PLAIN = _CODE_OF_LETTER.translate(_LETTER_OF_CODE)

    def shape(self, length: int) -> tuple[int, ...]:
        return (length,)

    def encode(self, bases: bytes) -> Array:
        stored = np.frombuffer(bases, np.uint8)
        if self.is_legal(stored, len(stored)):
            return stored
        return np.where((stored >= ord("!")) & (stored <= ord("~")), stored, np.uint8(ord("N")))

    def one_hot(self, stored: Array, length: int) -> Array:
        index = ENCODINGS["index"]
        return index.one_hot(index.encode(stored.tobytes()), length)

    def letters(self, stored: Array, length: int) -> bytes:
        return stored.tobytes().translate(self._PLAIN)

    def text(self, stored: Array, length: int) -> bytes:
        return stored.tobytes()

    def is_legal(self, stored: Array, length: int) -> bool:
        return not stored.size or bool(stored.min() >= ord("!") and stored.max() <= ord("~"))


def _letters(one_hot: Array) -> bytes:
    """Takes a base's four bytes as one word, whose product has their weighted sum in its top."""
    words = np.ascontiguousarray(one_hot).view("<u4") * np.uint32(0x04030201)
    return bytes(words.view(np.uint8)[..., 3].copy().data).translate(_LETTER_OF_WEIGHT)


ENCODINGS: dict[str, Encoding] = {
    "uint8": _OneHot("uint8"),
    "float32": _OneHot("float32"),
    "float16": _OneHot("float16"),
    "index": _Index(),
    "bits": _Bits(),
    "letters": _Letters(),
}
if TYPE_CHECKING:
    EncodingName = str
else:
    EncodingName = Literal[tuple(ENCODINGS)]
