"""Cuts a table's lines into cells, with the csv module."""

import csv
import re
from collections.abc import Iterator, Sequence

from genobeam.core import limits

PADDING = " \t\xa0\u200b\x0b\x0c\x1a"

_COMMENT = re.compile(
    r"""\s*"?(
        \#(?!N/A\b|[A-Z/0]{3,5}[!?])  # but a spreadsheet's #N/A or #REF! is a cell
        | track\s+"*\w+= | track\s*$ | browser\s+[a-z] | sep=.?"?$ | ```\w*$
    )""",
    re.VERBOSE,
)
_ORDINARY_START = re.compile(r"(?!track|browser|sep=)\w")


def is_blank(line: str) -> bool:
    return not line.strip(PADDING + ',;"')


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def is_open(line: str, delimiter: str) -> bool:
    """Whether the line ends inside a quoted cell."""
    return line.count('"') % 2 == 1 and len(list(_parse([line + "\n", "x"], delimiter))) == 1


def split(line: str, delimiter: str) -> list[str]:
    """The cells, unquoted and unpadded, less any empty ones at the end."""
    if delimiter == " ":
        line = " ".join(line.split()) if '"' not in line else line.replace("\t", " ").strip()
    cells = [cell.strip(PADDING) for cell in next(_parse([line], delimiter))]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def regular_columns(lines: list[str], delimiter: str) -> list[Sequence[str]] | None:
    """What `split` would give, by column, if all lines are rows of one width of three or more."""
    text, rows = "".join(lines), list(_parse([*lines, ""], delimiter))
    if rows.pop() or len(rows) != len(lines) or len(set(map(len, rows))) > 1:
        return None  # a quote is open at the end of a line, or the widths differ
    if delimiter == " " and not text.isprintable():
        return None
    columns: list[Sequence[str]] = list(zip(*rows, strict=True))
    if '"' in text or any(mark in text for mark in PADDING.replace(delimiter, "")):
        columns = [[cell.strip(PADDING) for cell in column] for column in columns]
    while columns and not any(columns[-1]):
        columns.pop()
    if len(columns) > 2 and all(columns[-1]) and all(map(_ORDINARY_START.match, set(columns[0]))):
        return columns
    return None


def _parse(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), 8 * limits.LINE_BYTES))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
