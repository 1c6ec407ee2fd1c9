"""Turns label columns into numbers: int64, float32, or class numbers for words."""

from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from genobeam.arrays import Array, Ints
from genobeam.errors import InputError, quote, some
from genobeam.inputs import numbers
from genobeam.inputs.bed import BedRows
from genobeam.notes import Notes

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_NOT_FINITE = frozenset({"inf", "+inf", "-inf", "infinity", "-infinity"})
_FEW_CLASSES = 30


@dataclass(frozen=True)
class Labels:
    values: Array
    """(rows,) for one column, else (rows, columns)."""
    classes: dict[str, list[str]]
    """For each column of words, the words in the order of their class numbers."""


def read_labels(rows: BedRows, notes: Notes) -> Labels | None:
    columns, classes = [], {}
    for key, cells in rows.text.items():
        if key.startswith("label:"):
            column = _Column(rows.path, key.removeprefix("label:"), cells, rows.line)
            if column.holds_words(notes):
                classes[column.name] = column.distinct
                columns.append(column.codes)
            else:
                columns.append(column.numbers()[column.codes])
    if not columns:
        return None
    dtype = np.float32 if any(column.dtype.kind == "f" for column in columns) else np.int64
    values = np.stack([column.astype(dtype) for column in columns], axis=1)
    return Labels(values[:, 0] if len(columns) == 1 else values, classes)


class _Column:
    def __init__(self, path: str, name: str, cells: Array, lines: Ints) -> None:
        self.name, self._path, self._lines = name, path, lines
        texts: list[str] = cells.tolist()
        self.distinct = sorted(set(texts))
        code_of = {text: code for code, text in enumerate(self.distinct)}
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
        if len({word.lower() for word in words}) < len(words):
            notes.warn(
                f"{self._path}: column {self.name} has classes that differ only in letter case: "
                f"{some(sorted(words, key=str.lower), 8)}."
            )
        return True

    def numbers(self) -> Array:
        """The value of each distinct cell."""
        decimal_comma = any(map(numbers.has_decimal_comma, self.distinct))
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
        return np.array(list(map(float, values)), np.float32)

    def _error(self, text: str, problem: str) -> InputError:
        line = self._lines[np.argmax(self.codes == self.distinct.index(text))]
        return InputError(
            f"{self._path}, line {line}, column {self.name}: the label {problem}. Correct it."
        )
