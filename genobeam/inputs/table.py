"""The one table reader: finds the delimiter and the header, and keeps true line numbers."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from genobeam import limits
from genobeam.errors import InputError, quote
from genobeam.inputs.text import TextFile

Test = Callable[[list[str]], bool]

_DELIMITERS = ("\t", ";", ",", "|", " ")
_SAMPLE = 200
_CHUNK = 20_000
_QUOTED_LINES = 20
_DIRECTIVE = re.compile(r"\"?(track\s+\"*\w+=|track\s*$|browser\s+[a-z]|sep=.?\"?$)")
_PADDING = " \t\xa0\u200b\x0b\x0c\x1a"


@dataclass(frozen=True)
class Chunk:
    lines: list[int]
    columns: list[tuple[str, ...]]
    """Short rows are filled with empty cells."""
    widths: list[int]

    def column(self, index: int) -> tuple[str, ...]:
        return self.columns[index] if index < len(self.columns) else ("",) * len(self.lines)


class Table:
    """A delimited text file.

    Comments, `track` and `browser` lines, blank rows and repeats of the header are passed over.
    So is whatever stands above the header or the first row; it is kept in `titles`.

    Args:
        path: The file.
        is_row: Whether cells look like data.
        is_header: Whether cells are column names.
    """

    def __init__(self, path: str, is_row: Test, is_header: Test) -> None:
        self.path = path
        self.header: list[str] | None = None
        self.titles: list[tuple[int, str]] = []
        self._is_row, self._is_header = is_row, is_header
        self._lines = self._filled_lines()
        self._sample = self._first_lines()
        self.delimiter = self._find_delimiter()
        self._skip_preamble()

    def position(self, *names: str) -> int | None:
        """The index of the column with the first of these names, in any letter case."""
        header = [normal_name(cell) for cell in self.header or ()]
        for name in map(normal_name, names):
            if header.count(name) > 1:
                raise InputError(f"{self.path} has two columns named {quote(name)}. Rename one.")
            if name in header:
                return header.index(name)
        return None

    def split(self, line: str) -> list[str]:
        return _split(line, self.delimiter)

    def chunks(self) -> Iterator[Chunk]:
        rows = self._rows()
        while batch := list(islice(rows, _CHUNK)):
            lines, cells = zip(*batch, strict=True)
            widths = list(map(len, cells))
            if max(widths) * len(widths) > 20 * sum(widths) + limits.LINE_BYTES:
                line = lines[widths.index(max(widths))]
                raise InputError(f"{self.path}, line {line}: far more columns than other lines.")
            yield Chunk(list(lines), list(zip_longest(*cells, fillvalue="")), widths)

    def _filled_lines(self) -> Iterator[tuple[int, str]]:
        for first, batch in TextFile(self.path).lines():
            for number, line in enumerate(batch, first):
                if line.strip(_PADDING + ',;"'):
                    yield number, line

    def _first_lines(self) -> list[tuple[int, str]]:
        """Enough lines to judge by. Of the comments, only those that may be a header."""
        sample: list[tuple[int, str]] = []
        size = 0
        for number, line in self._lines:
            if _is_comment(line):
                cells = (_split(line[:10_000].lstrip("#"), d) for d in _DELIMITERS)
                if not line.startswith("#") or not any(map(self._is_header, cells)):
                    continue
            sample.append((number, line))
            size += len(line)
            if len(sample) == _SAMPLE or size > 4 * limits.LINE_BYTES:
                break
        return sample

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        lines, header, delimiter = chain(self._sample, self._lines), self.header, self.delimiter
        for number, line in lines:
            if line[0] in '#tbs" \t' and _is_comment(line):
                continue
            if '"' in line and _is_open(line, delimiter):
                line = self._close_quote(number, line, lines)
            cells = _split(line, delimiter)
            if len(cells) < 3 and delimiter != " " and self._is_row(spaced := _split(line, " ")):
                cells = cells if self._is_row(cells) else spaced
            if cells != header:
                yield number, cells

    def _close_quote(self, number: int, line: str, lines: Iterator[tuple[int, str]]) -> str:
        """Joins the lines of a quoted cell. Swallowing a row by mistake would lose it."""
        for _, more in islice(lines, _QUOTED_LINES):
            if self._is_row(_split(more, self.delimiter)):
                break
            line += " " + more
            if not _is_open(line, self.delimiter):
                return line
        raise InputError(f'{self.path}, line {number}: a quote (") is not closed. Remove it.')

    def _find_delimiter(self) -> str:
        def score(delimiter: str) -> int:
            rows = [_split(line.lstrip("#"), delimiter) for _, line in self._sample]
            return sum(self._is_row(row) or self._is_header(row) for row in rows)

        scores = [score(delimiter) for delimiter in _DELIMITERS]
        return next(d for d, s in zip(_DELIMITERS, scores, strict=True) if 2 * s >= max(scores))

    def _skip_preamble(self) -> None:
        for index, (number, line) in enumerate(self._sample):
            cells = _split(line.lstrip("#"), self.delimiter)
            if self._is_header(cells):
                self.header = cells
                if not _is_comment(line):
                    self._sample = self._sample[index + 1 :]
                    return
            elif not _is_comment(line):
                if self._is_row(cells) or self.header:
                    self._sample = self._sample[index:]
                    return
                self.titles.append((number, line))
        self.titles = []  # with no row in sight, let the caller explain the first line


def normal_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip("# ").lower())


def _is_comment(line: str) -> bool:
    line = line.lstrip()
    return line.startswith(("#", '"#')) or _DIRECTIVE.match(line) is not None


def _is_open(line: str, delimiter: str) -> bool:
    """Whether the line ends inside a quoted cell."""
    return line.count('"') % 2 == 1 and len(_parse_quoted([line + "\n", "x"], delimiter)) == 1


def _parse_quoted(lines: list[str], delimiter: str) -> list[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), _QUOTED_LINES * 2 * limits.LINE_BYTES))
    return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


def _split(line: str, delimiter: str) -> list[str]:
    if '"' in line:
        if delimiter == " ":
            line = line.replace("\t", " ").strip()
        cells = _parse_quoted([line], delimiter)[0]
    else:
        cells = line.split(None if delimiter == " " else delimiter)
    if " " in line or not line.isascii():
        cells = [cell.strip(_PADDING) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
