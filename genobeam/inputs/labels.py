"""Turns label columns into numbers: int64, float32, or class numbers for words."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from itertools import compress
from typing import Literal, TypeAlias

import numpy as np

from genobeam.core.arrays import Array, Columns, Ints
from genobeam.core.notes import Notes
from genobeam.errors import InputError, quote, some
from genobeam.inputs import numbers
from genobeam.inputs.bed import BedRows
from genobeam.inputs.label_table import Joined, are_present

LabelType: TypeAlias = Literal["auto", "number", "float", "class"]

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_NOT_FINITE = frozenset({"inf", "+inf", "-inf", "infinity", "-infinity"})
_FEW_CLASSES = 30
_ACCEPT = "To accept the rounding, use --label-type float."
_OUTLINE_NUMBER = re.compile(r"[1-9]\d*\.[1-9]\d*")


@dataclass(frozen=True)
class Labels:
    values: Array
    """(rows,) for one column, else (rows, columns)."""
    classes: dict[str, list[str]]
    """For each column of words, the words in the order of their class numbers."""
    names: list[str]
    mask: Array | None = None
    """Of the shape of `values`: 0 where a label is missing, else 1."""


def read_labels(rows: BedRows | Joined, notes: Notes, kind: LabelType = "auto") -> Labels | None:
    """The labels as --label-type says. This uses up the text in `rows.labels`, to save memory."""
    if not rows.labels:
        return None
    columns = (
        _Column(rows.path, name, "\n".join(rows.labels.pop(name)), rows.line, notes)
        for name in list(rows.labels)
    )
    return _stacked(*_typed(columns, kind), rows.path, notes)


def read_labels_with_gaps(joined: Joined, notes: Notes, kind: LabelType) -> Labels:
    """The same for all rows, matched or not, with 0 and a mask where a label is missing."""
    names, matched = list(joined.labels), np.flatnonzero(joined.is_matched)
    mask = np.zeros((len(joined.is_matched), len(names)), np.int8)

    def present() -> Iterator[_Column]:
        for at, name in enumerate(names):
            cells = "\n".join(joined.labels.pop(name)).split("\n")
            if not (is_there := are_present(cells)).any():
                raise InputError(
                    f"{joined.path}: column {name} has no value for any row. Leave it out, with "
                    "--label-column."
                )
            mask[matched[is_there], at] = 1
            text = "\n".join(compress(cells, is_there))
            yield _Column(joined.path, name, text, joined.line[is_there], notes)

    columns, classes, is_float = _typed(present(), kind)
    for at, name in enumerate(names):
        values, columns[name] = columns[name], np.zeros(len(mask), columns[name].dtype)
        columns[name][mask[:, at] == 1] = values
    notes.record(joined.path, missing=f"{mask.size - np.count_nonzero(mask):,} of {mask.size:,}")
    labels = _stacked(columns, classes, is_float, joined.path, notes)
    return replace(labels, mask=mask.astype(np.int64).reshape(labels.values.shape))


def _typed(
    given: Iterable["_Column"], kind: LabelType
) -> tuple[Columns, dict[str, list[str]], bool]:
    """Each column's numbers, the classes of those that are words, and whether all become floats."""
    columns, classes, is_float = {}, {}, kind == "float"
    refusal = None
    for column in given:
        name = column.name
        values = None if kind == "class" else column.plain_numbers()
        if values is None and (kind == "class" or (kind == "auto" and column.holds_words())):
            classes[name], values = column.distinct, column.codes
        else:
            values = column.numbers() if values is None else values
            if kind == "auto":
                column.check_spellings(values)
        if values.dtype.kind == "f":
            is_float = True
            columns[name] = column.as_float32(values, is_wanted=kind == "float")
        else:
            refusal = refusal or column.refusal_to_round(values)
            columns[name] = values.astype(np.int8) if abs(values).max() < 128 else values
    if is_float and refusal and kind != "float":
        raise refusal
    return columns, classes, is_float


def _stacked(
    columns: Columns, classes: dict[str, list[str]], is_float: bool, path: str, notes: Notes
) -> Labels:
    dtype = np.float32 if is_float else np.int64
    values = np.stack(list(columns.values()), axis=1, dtype=dtype, casting="unsafe")
    notes.record(path, **{"label type": values.dtype.name})
    return Labels(values[:, 0] if len(columns) == 1 else values, classes, list(columns))


def _letters(word: str) -> str:
    """What is left of a class's name without its case, its spacing and a full stop."""
    return re.sub(r"[\s_]+|\.$", "", unicodedata.normalize("NFKC", word).casefold())


class _Column:
    def __init__(self, path: str, name: str, text: str, lines: Ints, notes: Notes) -> None:
        self.name, self._path, self._lines, self._notes = name, path, lines, notes
        self._text = text

    @cached_property
    def _cells(self) -> list[str]:
        return self._text.split("\n")

    @cached_property
    def distinct(self) -> list[str]:
        return sorted({unicodedata.normalize("NFC", cell) for cell in set(self._cells)})

    @cached_property
    def codes(self) -> Ints:
        """Each cell's place in `distinct`."""
        place = {text: code for code, text in enumerate(self.distinct)}
        code_of = {cell: place[unicodedata.normalize("NFC", cell)] for cell in set(self._cells)}
        return np.array([code_of[cell] for cell in self._cells], np.int64)

    def plain_numbers(self) -> Array | None:
        """The usual case, read quickly: nothing but digits, of a size that needs no care."""
        has_exponent = "e" in self._text or "E" in self._text
        if has_exponent and re.search(r"[eE]-\d{3}", self._text):  # float64 may make it 0
            return None
        dtype = np.float64 if has_exponent or "." in self._text else np.int64
        try:
            line = self._text.replace("\n", ";")
            values = np.loadtxt([line], dtype, comments=None, delimiter=";", ndmin=1)
        except ValueError:
            return None
        if len(values) != len(self._lines) or not -(2**53) < values.min() <= values.max() < 2**53:
            return None
        return values.astype(np.int64) if (values == np.rint(values)).all() else values

    def check_spellings(self, values: Array) -> None:
        """Cells that differ only in their zeros, such as 1.1 and 1.10, may be names."""
        is_bare = len(self._text) == 2 * len(values) - 1  # each cell is one digit
        if is_bare or not re.search(r"[.eE]|\n0\d", "\n" + self._text):
            return
        spellings = set(self._cells)
        if len(spellings) == len(np.unique(values)):
            return
        seen: dict[float, str] = {}
        for cell, value in zip(self._cells, values.tolist(), strict=True):
            other = seen.setdefault(value, cell)
            if cell.removesuffix(".0") != other.removesuffix(".0"):
                problem = (
                    f"{quote(cell)} is the same number as {quote(other)}. If they are names, use "
                    "--label-type class; if they are numbers, --label-type number."
                )
                message = self._about(self._cells.index(cell), problem)
                if all(map(_OUTLINE_NUMBER.fullmatch, spellings)):
                    raise InputError(message)
                self._notes.warn(message)
                return

    def as_float32(self, values: Array, is_wanted: bool) -> Array:
        """Warns of what loses more than its last decimals."""
        stored = values.astype(np.float32)
        if len(lost := np.flatnonzero((values != 0) & (stored == 0))):
            problem = f"is too small for float32, and is stored as 0 ({len(lost):,} in all)"
            cell = quote(self._cells[lost[0]])
            self._notes.warn(self._about(lost[0], f"{cell} {problem}. Take logarithms."))
        if not is_wanted and len(lost := np.flatnonzero(np.abs(values - stored) >= 1)):
            problem = f"is stored in float32 as {stored[lost[0]]:.0f} ({len(lost):,} are rounded)"
            cell = quote(self._cells[lost[0]])
            self._notes.warn(self._about(lost[0], f"{cell} {problem}. {_ACCEPT}"))
        return stored

    def refusal_to_round(self, values: Ints) -> InputError | None:
        """The error to raise if another column makes these whole numbers float32."""
        for row in np.flatnonzero(np.abs(values) > 2**24).tolist():
            if (stored := int(np.float32(values[row]))) != int(values[row]):
                problem = (
                    f"{quote(self._cells[row])} would become {stored}, since another column has "
                    f"fractions and all are stored as float32. Leave one of the two out. {_ACCEPT}"
                )
                return InputError(self._about(row, problem))
        return None

    def holds_words(self) -> bool:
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
            self._notes.warn(
                f"{self._path}: column {self.name} mixes numbers and words, "
                f"so each value is a class: {some(self.distinct)}."
            )
        spellings = Counter(map(_letters, words))
        if alike := sorted((w for w in words if spellings[_letters(w)] > 1), key=_letters):
            self._notes.warn(
                f"{self._path}: column {self.name} has classes that differ only in letter case "
                f"or spacing: {some(list(map(quote, alike)), 8)}."
            )
        return True

    def numbers(self) -> Array:
        """The value of each cell, however it is written."""
        decimal_comma = any(map(numbers.has_decimal_comma, self.distinct))
        if decimal_comma:
            shown = quote(next(filter(numbers.has_decimal_comma, self.distinct)))
            self._notes.warn(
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
            return np.array(list(map(int, values)), np.int64)[self.codes]
        if abs(values[largest]) > _FLOAT32_MAX:
            text = self.distinct[largest]
            raise self._error(text, f"{quote(text)} is too large for float32")
        if whole and self.distinct[largest].lstrip("+-").isdecimal():
            text = self.distinct[largest]
            raise self._error(text, f"{quote(text)} is too large for int64")
        # What is too small even for float64 stays above 0, so that its loss is warned of.
        floats = [float(value) or math.ulp(0) * bool(value) for value in values]
        return np.array(floats)[self.codes]

    def _error(self, text: str, problem: str) -> InputError:
        row = int(np.argmax(self.codes == self.distinct.index(text)))
        way_out = "Correct it, or make each value a class with --label-type class."
        return InputError(self._about(row, f"{problem}. {way_out}"))

    def _about(self, row: int, problem: str) -> str:
        return f"{self._path}, line {self._lines[row]}, column {self.name}: the label {problem}"
