"""Turns label columns into numbers: int64, float32, or class numbers for words."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import compress
from typing import Literal, TypeAlias

import numpy as np

from genobeam.arrays import Array, Ints
from genobeam.errors import InputError, Notes, quote, some
from genobeam.inputs import numbers
from genobeam.inputs.label_table import Joined, are_present
from genobeam.inputs.rows import LabelledRows

LabelType: TypeAlias = Literal["auto", "number", "float", "class"]

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_NOT_FINITE = frozenset({"inf", "+inf", "-inf", "infinity", "-infinity"})
_MOST_LONE_CLASSES = 100
_ACCEPT = "To accept the rounding, use --label-type float."
_OUTLINE_NUMBER = re.compile(r"[1-9]\d*\.[1-9]\d*")


@dataclass(frozen=True)
class Labels:
    """The labels of all rows, as numbers."""

    values: Array
    """(rows,) for one column, else (rows, columns). Whole numbers have a type no wider than they
    need, to save memory, and are stored as int64."""
    classes: dict[str, list[str]]
    """For each column of words, the words in the order of their class numbers."""
    names: list[str]
    mask: Array | None = None
    """Of the shape of `values`: 0 where a label is missing, else 1."""


def read_labels(rows: LabelledRows, notes: Notes, kind: LabelType = "auto") -> Labels | None:
    """Types the labels as --label-type says. To save memory, it empties `rows.labels`."""
    if not rows.labels:
        return None
    columns = (
        _Column(rows, name, "\n".join(rows.labels.pop(name)), rows.line, notes)
        for name in list(rows.labels)
    )
    return _typed(columns, kind, rows.path, notes)


def read_labels_with_gaps(rows: LabelledRows, notes: Notes, kind: LabelType) -> Labels:
    """Types the labels of all rows, matched or not, with 0 and a mask where one is missing."""
    is_matched = rows.is_matched if isinstance(rows, Joined) else np.ones(len(rows.line))
    names, matched = list(rows.labels), np.flatnonzero(is_matched)
    mask = np.zeros((len(is_matched), len(names)), np.int8)

    def present() -> Iterator[_Column]:
        for at, name in enumerate(names):
            cells = "\n".join(rows.labels.pop(name)).split("\n")
            if not (is_there := are_present(cells)).any():
                raise InputError(
                    f"{rows.path}: column {name} has no value for any row. Leave it out, with "
                    "--label-column."
                )
            mask[matched[is_there], at] = 1
            text = "\n".join(compress(cells, is_there))
            yield _Column(rows, name, text, rows.line[is_there], notes)
        missing = mask.size - np.count_nonzero(mask)
        notes.record(rows.path, missing=f"{missing:,} of {mask.size:,}")

    return _typed(present(), kind, rows.path, notes, mask)


def _typed(
    given: Iterable["_Column"], kind: LabelType, path: str, notes: Notes, mask: Array | None = None
) -> Labels:
    """Types each column, and joins them. With a mask, a column has only the cells that it marks."""
    columns, classes, is_float, refusal = {}, {}, kind == "float", None
    for at, column in enumerate(given):
        if kind in ("auto", "number"):
            column.check_points()
        values = None if kind == "class" else column.simple_numbers()
        if values is None and (kind == "class" or (kind == "auto" and column.holds_words())):
            classes[column.name], values = column.distinct, column.codes
        else:
            values = column.numbers(may_be_lists=kind == "auto") if values is None else values
            if kind == "auto":
                column.check_spellings(values)
        if values.dtype.kind == "f":
            is_float = True
            values = column.as_float32(values, is_wanted=kind == "float")
        else:
            refusal = refusal or column.refusal_to_round(values)
            values = _narrowed(values)
        if mask is not None:
            present, values = values, np.zeros(len(mask), values.dtype)
            values[mask[:, at] == 1] = present
        columns[column.name] = values
    if is_float and refusal and kind != "float":
        raise refusal
    notes.record(path, **{"label type": "float32" if is_float else "int64"})
    dtype = np.float32 if is_float else np.result_type(*{c.dtype for c in columns.values()})
    values = np.stack(list(columns.values()), axis=1, dtype=dtype, casting="unsafe")
    if len(columns) == 1:
        values, mask = values[:, 0], None if mask is None else mask[:, 0]
    return Labels(values, classes, list(columns), mask)


def _narrowed(values: Ints) -> Array:
    """Returns values in the smallest signed type that leaves room for one more class."""
    largest = min(max(int(values.max()), -int(values.min())) + 2, 2**63)
    return values.astype(np.min_scalar_type(-largest))


def _letters(word: str) -> str:
    """Returns a class's name without its case, its spacing and a full stop."""
    return re.sub(r"[\s_]+|\.$", "", unicodedata.normalize("NFKC", word).casefold())


def _are_lists(cells: list[str]) -> bool:
    """Whether cells such as `1,2` and `3` read as sorted lists drawn from one set of classes."""
    if not all(re.fullmatch(r"\d{1,4}(,[1-9]\d{0,3})?", cell) for cell in cells):
        return False
    lists = [[int(item) for item in cell.split(",")] for cell in cells]
    largest = max(items[0] for items in lists)
    pairs = [items for items in lists if len(items) == 2]
    return len(pairs) < len(lists) and all(first < last <= largest + 1 for first, last in pairs)


def _has_fixed_decimals(text: str) -> bool:
    """Whether all lines are as one format such as `%.4f` writes, which has one form for a number.

    Up to 15 digits are allowed, since longer numbers that differ may be equal in float64.
    """
    places = len(text.partition("\n")[0].partition(".")[2])
    other = rf"\n(?!-?(?:0|[1-9][0-9]{{0,{14 - places}}})\.[0-9]{{{places}}}$)"
    return 0 < places < 15 and not re.search(other, "\n" + text, re.MULTILINE)


class _Column:
    """One column of labels, as text with one cell a line."""

    def __init__(
        self, table: LabelledRows, name: str, text: str, lines: Ints, notes: Notes
    ) -> None:
        self.name, self._path, self._lines, self._notes = name, table.path, lines, notes
        self._text, self._may_group_with_points = text, table.may_group_with_points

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

    def simple_numbers(self) -> Array | None:
        """Reads the usual case quickly: nothing but digits, of a size that needs no care."""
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

    def check_points(self) -> None:
        """Refuses `1.400` where it may be 1400: beside decimal commas, or beside plain `27`."""
        text = self._text
        if "." not in text or numbers.shows_decimal_point(text):
            return
        has_whole = re.search(r"^[+-]?[1-9]\d{0,2}$", text, re.MULTILINE)
        # Whatever writes 27 for 27.000 also writes 1.4 for 1.400.
        last = r"\d" if self._may_group_with_points else "0" if has_whole else None
        if last and (cell := re.search(rf"^[+-]?[1-9]\d{{0,2}}\.\d\d{last}$", text, re.MULTILINE)):
            raise InputError(
                f"{self._label(self._cells.index(cell[0]))} may have a decimal point or a "
                "thousands mark. Write it with no thousands mark or, if the point marks decimals, "
                "use --label-type float."
            )

    def check_spellings(self, values: Array) -> None:
        """Points out cells that differ only in their zeros, such as 1.1 and 1.10."""
        is_bare = len(self._text) == 2 * len(values) - 1  # each cell is one digit
        if is_bare or not re.search(r"[.eE]|\n0\d", "\n" + self._text):
            return
        if _has_fixed_decimals(self._text):
            return
        spellings = dict(zip(self._cells, values.tolist(), strict=True))
        if len(spellings) == len(np.unique(values)):
            return
        seen: dict[float, str] = {}
        for cell, value in spellings.items():
            other = seen.setdefault(value, cell)
            signs = "" if value else "-"  # rounding makes -0.00 of a small negative number
            if cell.lstrip(signs).removesuffix(".0") != other.lstrip(signs).removesuffix(".0"):
                message = (
                    f"{self._label(self._cells.index(cell))} is the same number as {quote(other)}. "
                    "If they are names, use --label-type class; if numbers, --label-type number."
                )
                if (cell + other).isdecimal() or all(map(_OUTLINE_NUMBER.fullmatch, spellings)):
                    raise InputError(message)
                self._notes.warn("same-number", message)
                return

    def as_float32(self, values: Array, is_wanted: bool) -> Array:
        """Refuses what would lose more than its last decimals, unless float32 is wanted."""
        stored = values.astype(np.float32)
        if is_wanted:
            return stored
        if len(lost := np.flatnonzero((values != 0) & (stored == 0))):
            raise InputError(
                f"{self._label(lost[0])} is too small for float32, and would become 0 "
                f"({len(lost):,} in all). Take logarithms. {_ACCEPT}"
            )
        for row in np.flatnonzero(np.abs(values - stored) >= 1).tolist():
            if float(str(stored[row])) != values[row]:  # 1.5e30 keeps the digits that it has
                problem = f"would become {stored[row]:.0f} in float32"
                raise InputError(f"{self._label(row)} {problem}. {_ACCEPT}")
        return stored

    def refusal_to_round(self, values: Ints) -> InputError | None:
        """Returns the error to raise if another column makes these whole numbers float32."""
        for row in np.flatnonzero(np.abs(values) > 2**24).tolist():
            if (stored := int(np.float32(values[row]))) != int(values[row]):
                return InputError(
                    f"{self._label(row)} would become {stored}, since another column has "
                    f"fractions and all are stored as float32. Leave one of the two out. {_ACCEPT}"
                )
        return None

    def holds_words(self) -> bool:
        """Whether these are classes. A stray word among measurements is an error, not a class."""
        numeric = np.array([numbers.looks_numeric(text) for text in self.distinct])
        if numeric.all():
            return False
        words = [self.distinct[code] for code in np.flatnonzero(~numeric)]
        if numeric.any():
            digits = all(self.distinct[code].isdigit() for code in np.flatnonzero(numeric))
            is_stray = not digits or numeric.sum() >= len(words)
            if is_stray or _NOT_FINITE.intersection(map(str.lower, words)):
                raise self._error(words[0], f"{quote(words[0])} is a word among numbers")
            self._notes.warn(
                "numbers-as-classes",
                f"{self._path}: column {self.name} has numbers among its words, "
                f"and each is a class: {some(self.distinct)}.",
            )
        if len(self.distinct) == len(self.codes) > _MOST_LONE_CLASSES:
            raise InputError(
                f"{self._path}: column {self.name} has another word in every row, so it holds "
                "names, not labels. Choose another --label-column, or use --label-type class."
            )
        first_spelling: dict[str, str] = {}
        for word in words:
            if (other := first_spelling.setdefault(_letters(word), word)) != word:
                problem = f"{quote(word)} and {quote(other)} differ only in letter case or spacing"
                raise self._error(word, problem)
        return True

    def numbers(self, may_be_lists: bool) -> Array:
        """Returns the value of each cell, however it is written."""
        commas = list(filter(numbers.has_decimal_comma, self.distinct))
        if decimal_comma := bool(commas):
            if may_be_lists and _are_lists(self.distinct):
                raise InputError(
                    f"{self._label(self._cells.index(commas[0]))} may be a list of classes. If so, "
                    "give each a column; if the comma marks decimals, use --label-type number."
                )
            self._notes.tell(
                f"{self._path}: column {self.name} has decimal commas, as in {quote(commas[0])}."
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
        text, is_huge = self.distinct[largest], abs(values[largest]) > _FLOAT32_MAX
        if is_huge or (whole and text.lstrip("+-").isdecimal()):
            dtype = "float32" if is_huge else "int64"
            raise self._error(text, f"{quote(text)} is too large for {dtype}")
        # What is too small even for float64 stays above 0, so that its loss is noticed.
        floats = [float(value) or math.ulp(0) * bool(value) for value in values]
        return np.array(floats)[self.codes]

    def _error(self, text: str, problem: str) -> InputError:
        row = int(np.argmax(self.codes == self.distinct.index(text)))
        way_out = "Correct it, or make each value a class with --label-type class."
        return InputError(f"{self._place(row)} {problem}. {way_out}")

    def _label(self, row: int) -> str:
        return f"{self._place(row)} {quote(self._cells[row])}"

    def _place(self, row: int) -> str:
        return f"{self._path}, line {self._lines[row]}, column {self.name}: the label"
