"""Numbers as people, R, pandas and spreadsheets write them. What is ambiguous is refused."""

import re
from collections.abc import Iterable
from decimal import Decimal

from genobeam.errors import quote

BLANKS = frozenset({"", ".", "na", "n/a", "#n/a", "nan", "null", "<na>"})
"""Ways to write a missing value, in lower case."""

_DECIMAL = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,. _'’\xa0\u202f])\d{3}(\1\d{3})*([.,]\d+)?", re.ASCII)  # noqa: RUF001
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d{1,3})?", re.ASCII)
_NUMBER_LIKE = re.compile(r"[-+(\u2212$€£]*\s?\d[\d.,_'\s]*([eE][+-]?\d+)?\s?[-%)$€£]?")
_COMMA_IS_DECIMAL = re.compile(r"^[+-]?(0,\d+|[\d.]*\d,(\d\d?|\d{4,}))$", re.MULTILINE)
_POINT_IS_DECIMAL = re.compile(r"^[+-]?((0?|\d{4,})\.\d+|\d+\.(\d\d?|\d{4,}))$", re.MULTILINE)
_LARGEST = 2**63 - 1


def looks_numeric(text: str) -> bool:
    """Whether a person would take it for a number, even one that cannot be read safely."""
    return bool(_DECIMAL.fullmatch(text) or _NUMBER_LIKE.fullmatch(text))


def number(text: str, decimal_comma: bool = False, whole: bool = False) -> Decimal:
    """Reads a number exactly. Raises ValueError, saying why, where it cannot.

    `1,250` is ambiguous unless the file shows a `decimal_comma`, or the value has to be `whole`.
    """
    bare = text.replace("\u2212", "-")
    if grouped := _GROUPED.fullmatch(bare):
        mark, repeated, fraction = grouped.groups()
        if fraction and fraction[0] == mark:
            raise ValueError(f"{quote(text)} is not a number")
        if repeated or fraction or mark not in ",.":
            bare = bare.replace(mark, "").replace(",", ".")
        elif mark == "," and not decimal_comma and whole:
            bare = bare.replace(",", "")
        elif whole or (mark == ",") != decimal_comma:
            raise ValueError(
                f"{quote(text)} may have a decimal mark or a thousands mark; "
                "write it with no thousands mark, and a point for decimals"
            )
    if _DECIMAL_COMMA.fullmatch(bare):
        bare = bare.replace(",", ".")
    if len(bare) > 400 or not _DECIMAL.fullmatch(bare):
        raise ValueError(f"{quote(text)} is not a number")
    return Decimal(bare)


def whole_number(text: str, decimal_comma: bool = False) -> int:
    """Reads a whole number that fits int64. Raises ValueError, saying why, where it cannot."""
    if (digits := text.removesuffix(".0")).isdecimal() and len(digits) < 19:
        return int(digits)
    value = number(text, decimal_comma, whole=True)
    if abs(value) > _LARGEST:
        raise ValueError(f"{quote(text)} is too large")
    if value != int(value):
        raise ValueError(f"{quote(text)} is not a whole number")
    if _may_be_rounded(text):
        raise ValueError(f"{quote(text)} may have lost digits in a spreadsheet; write it in full")
    return int(value)


def whole_or_none(text: str) -> int | None:
    """Reads a whole number, or returns None."""
    try:
        return whole_number(text)
    except ValueError:
        return None


def has_decimal_comma(text: str) -> bool:
    """Whether this cell can only be read with a comma as its decimal mark."""
    return bool(_DECIMAL_COMMA.fullmatch(text) and not _GROUPED.fullmatch(text))


def shows_decimal_point(column: str) -> bool:
    """Whether a column, with one cell a line, has a point that cannot be a thousands mark."""
    return "." in column and bool(_POINT_IS_DECIMAL.search(column))


def may_group_with_points(columns: Iterable[str], delimiter: str) -> bool:
    """Whether a table was saved where a comma marks decimals, so that `1.400` may be 1400."""
    by_default = delimiter == ";"
    for column in columns:
        if "," in column and _COMMA_IS_DECIMAL.search(column):
            return True
        by_default = by_default and not shows_decimal_point(column)
    return by_default


def _may_be_rounded(text: str) -> bool:
    """Whether it reads like `1.23457E+07`, which is what a spreadsheet makes of 12345678."""
    written = re.fullmatch(r"\d[.,](\d{2,})([eE])\+?(\d{1,2})", text)
    if written is None or len(written[1]) >= int(written[3]):
        return False
    return written[2] == "E" or int(written[3]) < len(text)  # R's form is exact, and the shorter
