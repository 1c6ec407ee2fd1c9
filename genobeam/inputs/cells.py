"""Cuts a table's lines into cells: any line by itself, or many regular lines at once."""

import csv
import re
from collections.abc import Sequence
from itertools import repeat

from genobeam.core import limits

PADDING = " \t\xa0\u200b\x0b\x0c\x1a"
QUOTED_LINES = 20
"""The most lines that one quoted cell may run over."""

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
    return line.count('"') % 2 == 1 and len(_parse_quoted([line + "\n", "x"], delimiter)) == 1


def split(line: str, delimiter: str) -> list[str]:
    """The cells, unquoted and unpadded, less any empty ones at the end."""
    if '"' in line:
        if delimiter == " ":
            line = line.replace("\t", " ").strip()
        cells = _parse_quoted([line], delimiter)[0]
    else:
        cells = line.split(None if delimiter == " " else delimiter)
    cells = [cell.strip(PADDING) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def regular_columns(lines: list[str], delimiter: str) -> list[Sequence[str]] | None:
    """What `split` would give, by column, if all lines are rows of one width of three or more."""
    width = lines[0].count(delimiter) + 1
    if width < 3 or set(map(str.count, lines, repeat(delimiter))) != {width - 1}:
        return None
    text = delimiter.join(lines)
    if delimiter == " " and ("  " in text or not text.isprintable()):
        return None
    cells = text.split(delimiter)
    columns = [cells[at::width] for at in range(width)]
    if '"' in text:
        columns = list(map(_unquoted, columns))
    if any(mark in text for mark in PADDING.replace(delimiter, "")):
        columns = [list(map(str.strip, column, repeat(PADDING))) for column in columns]
    if all(columns) and all(columns[-1]) and all(map(_ORDINARY_START.match, set(columns[0]))):
        return list(columns)
    return None


def _unquoted(column: list[str]) -> list[str]:
    """The cells, if none is quoted or each is simply quoted. Otherwise nothing."""
    text = "\n".join(column)
    if '"' not in text:
        return column
    inner = text[1:-1].split('"\n"')
    simple = text[0] == text[-1] == '"' and text.count('"') == 2 * len(inner) == 2 * len(column)
    return inner if simple else []


def _parse_quoted(lines: list[str], delimiter: str) -> list[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), QUOTED_LINES * 2 * limits.LINE_BYTES))
    return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
