"""Turns label columns into numbers: int64, float32, or class numbers for words."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from genobeam.core.arrays import Array, Ints
from genobeam.core.notes import Notes
from genobeam.errors import InputError, quote, some
from genobeam.inputs import numbers
from genobeam.inputs.bed import BedRows

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_NOT_FINITE = frozenset({"inf", "+inf", "-inf", "infinity", "-infinity"})
_FEW_CLASSES = 30
_BATCH = 100_000
_PLAIN_DIGITS = re.compile(r"[-+.0-9eE]*")


@dataclass(frozen=True)
class Labels:
    values: Array
    """(rows,) for one column, else (rows, columns)."""
    classes: dict[str, list[str]]
    """For each column of words, the words in the order of their class numbers."""


def read_labels(rows: BedRows, notes: Notes) -> Labels | None:
    columns, classes = [], {}
    for key, cells in rows.text.items():
        if not key.startswith("label:"):
            continue
        name = key.removeprefix("label:")
        if (values := _plain_numbers(cells)) is None:
            column = _Column(rows.path, name, cells, rows.line)
            if column.holds_words(notes):
                classes[name], values = column.distinct, column.codes
            else:
                values = column.numbers(notes)[column.codes]
        if len(lost := np.flatnonzero((values != 0) & (values.astype(np.float32) == 0))):
            notes.warn(
                f"{rows.path}, line {rows.line[lost[0]]}: the label {quote(cells[lost[0]])} is too "
                f"small for float32, and is stored as 0 ({len(lost):,} in all). Take logarithms."
            )
        columns.append(values)
    if not columns:
        return None
    dtype = np.float32 if any(column.dtype.kind == "f" for column in columns) else np.int64
    values = np.stack([column.astype(dtype) for column in columns], axis=1)
    return Labels(values[:, 0] if len(columns) == 1 else values, classes)


def _plain_numbers(cells: Array) -> Array | None:
    """The usual case, read quickly: nothing but digits, of a size that needs no care."""
    values = np.empty(len(cells))
    for at in range(0, len(cells), _BATCH):
        texts: list[str] = cells[at : at + _BATCH].tolist()
        if not _PLAIN_DIGITS.fullmatch("".join(texts)):
            return None
        try:
            values[at : at + _BATCH] = list(map(float, texts))
        except ValueError:
            return None
    if np.abs(values).max(initial=0) >= 2**53:
        return None
    return values.astype(np.int64) if (values == np.rint(values)).all() else values


def _letters(word: str) -> str:
    """What is left of a class's name without its case, its spacing and a full stop."""
    return re.sub(r"[\s_]+|\.$", "", unicodedata.normalize("NFKC", word).casefold())


class _Column:
    def __init__(self, path: str, name: str, cells: Array, lines: Ints) -> None:
        self.name, self._path, self._lines = name, path, lines
        texts: list[str] = cells.tolist()
        composed = {text: unicodedata.normalize("NFC", text) for text in set(texts)}
        self.distinct = sorted(set(composed.values()))
        code_of = {text: code for code, text in enumerate(self.distinct)}
        code_of = {text: code_of[same] for text, same in composed.items()}
        self.codes = np.array([code_of[text] for text in texts], np.int64)

    def holds_words(self, notes: Notes) -> bool:
        """Whether these are classes. A stray word among measurements is an error, not a class."""
        numeric = np.array([numbers.looks_numeric(text) for text in self.distinct])
        if numeric.all():
            return False
        words = [self.distinct[code] for code in np.flatnonzero(~numeric)]
        if numeric.any():
            digits = all(self.distinct[code].isdigit() for code in np.flatnonzero(numeric))
            counts = np.bincount(self.codes)
            stray = counts[~numeric].sum() < counts[numeric].sum() and (
                not digits
                or numeric.sum() > _FEW_CLASSES
                or counts[~numeric].sum() <= max(1, 0.01 * len(self.codes))
            )
            if stray or _NOT_FINITE.intersection(map(str.lower, words)):
                raise self._error(words[0], f"{quote(words[0])} is not a number like the others")
            notes.warn(
                f"{self._path}: column {self.name} mixes numbers and words, "
                f"so each value is a class: {some(self.distinct)}."
            )
        spellings = Counter(map(_letters, words))
        if alike := sorted((w for w in words if spellings[_letters(w)] > 1), key=_letters):
            notes.warn(
                f"{self._path}: column {self.name} has classes that differ only in letter case "
                f"or spacing: {some(list(map(quote, alike)), 8)}."
            )
        return True

    def numbers(self, notes: Notes) -> Array:
        """The value of each distinct cell."""
        decimal_comma = any(map(numbers.has_decimal_comma, self.distinct))
        if decimal_comma:
            shown = quote(next(filter(numbers.has_decimal_comma, self.distinct)))
            notes.warn(
                f"{self._path}: column {self.name} is read with a decimal comma, as in {shown}. "
                "If these are lists, give each label a column of its own."
            )
        values: list[Decimal] = []
        for text in self.distinct:
            try:
                values.append(numbers.number(text, decimal_comma))
            except ValueError as error:
                raise self._error(text, str(error)) from None
        whole = all(value == value.to_integral_value() for value in values)
        largest = max(range(len(values)), key=lambda code: abs(values[code]))
        if whole and abs(values[largest]) < 2**63:
            return np.array(list(map(int, values)), np.int64)
        if abs(values[largest]) > _FLOAT32_MAX:
            text = self.distinct[largest]
            raise self._error(text, f"{quote(text)} is too large for float32")
        return np.array(list(map(float, values)))

    def _error(self, text: str, problem: str) -> InputError:
        line = self._lines[np.argmax(self.codes == self.distinct.index(text))]
        return InputError(
            f"{self._path}, line {line}, column {self.name}: the label {problem}. Correct it."
        )
