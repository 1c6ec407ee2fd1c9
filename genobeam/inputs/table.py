"""The one table reader: finds the delimiter and the header, and keeps true line numbers."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest

from genobeam.core import limits
from genobeam.core.notes import Notes
from genobeam.errors import InputError, counted, quote
from genobeam.inputs.cells import (
    QUOTED_LINES,
    is_blank,
    is_comment,
    is_open,
    regular_columns,
    split,
)
from genobeam.inputs.text import TextFile

Test = Callable[[list[str]], bool]
Line = tuple[int, str]

_DELIMITERS = ("\t", ";", ",", "|", " ")
_UCSC_TABLE = re.compile(r"^\w+\d\.\w+\.(?=(chrom|strand|(chrom|tx)(start|end))$)")
"""The prefix in `hg38.knownGene.chrom`."""
_SAMPLE = 200
_CHUNK = 20_000


@dataclass(frozen=True)
class Chunk:
    lines: list[int]
    columns: list[Sequence[str]]
    """Short rows are filled with empty cells."""
    widths: list[int]

    def column(self, index: int) -> Sequence[str]:
        return self.columns[index] if index < len(self.columns) else ("",) * len(self.lines)


class Table:
    """A delimited text file.

    Comments, `track` and `browser` lines, blank rows and repeats of the header are passed over.
    So is prose above the header or the first row; it is kept in `titles`.

    Args:
        path: The file.
        is_row: Whether cells look like data.
        is_header: Whether cells are column names.
        may_be_row: Whether a line could be a damaged row, and so must not be taken for a title.
    """

    def __init__(
        self,
        path: str,
        is_row: Test,
        is_header: Test,
        may_be_row: Callable[[str], bool] = lambda line: False,
    ) -> None:
        self.path = path
        self.header: list[str] | None = None
        self.header_width = 0
        """Counts unnamed columns at the header's end, too."""
        self.titles: list[Line] = []
        self._is_row, self._is_header, self._may_be_row = is_row, is_header, may_be_row
        self._commented_rows = 0
        self._batches = TextFile(path).lines()
        self._pending: deque[Line] = deque()
        sample = self._first_lines()
        self.delimiter = self._find_delimiter(sample)
        self._widest = max((len(split(line, self.delimiter)) for _, line in sample), default=0)
        self._pending.extendleft(reversed(sample[self._read_preamble(sample) :]))
        self.first_line = self._pending[0][0] if self._pending else 1
        """No row stands above this line."""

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
        """A line's cells. One typed with spaces among lines with tabs is understood too."""
        cells = split(line, self.delimiter)
        if len(cells) < 3 and self.delimiter != " " and not self._is_row(cells):
            spaced = split(line, " ")
            fits = len(spaced) <= self._widest  # else a cell with a space in it has been cut
            return spaced if fits and self._is_row(spaced) else cells
        return cells

    def chunks(self) -> Iterator[Chunk]:
        while True:
            while rows := list(islice(self._pending_rows(), _CHUNK)):
                yield self._chunk_of(rows)
            if (batch := next(self._batches, None)) is None:
                return
            first, lines = batch
            columns = regular_columns(lines, self.delimiter)
            if columns and not (self.header and self.header[0] in columns[0]):
                numbers = list(range(first, first + len(lines)))
                yield Chunk(numbers, columns, [len(columns)] * len(lines))
            else:
                self._queue(first, lines)

    def tell_of_omissions(self, notes: Notes) -> None:
        """Once all is read, names what was passed over though it might have been data."""
        for line, title in self.titles[:3]:
            notes.tell(f"{self.path}, line {line}: passed over {quote(title)} as a title.")
        if len(self.titles) > 3:
            notes.tell(f"{self.path}: passed over {counted(len(self.titles), 'title line')}.")
        if self._commented_rows:
            rows = counted(self._commented_rows, "row")
            notes.tell(f"{self.path}: passed over {rows} commented out with #.")

    def _chunk_of(self, rows: list[tuple[int, list[str]]]) -> Chunk:
        lines, cells = zip(*rows, strict=True)
        widths = list(map(len, cells))
        if max(widths) * len(widths) > 20 * sum(widths) + limits.LINE_BYTES:
            line = lines[widths.index(max(widths))]
            raise InputError(f"{self.path}, line {line}: far more columns than other lines.")
        return Chunk(list(lines), list(zip_longest(*cells, fillvalue="")), widths)

    def _queue(self, first: int, lines: list[str]) -> None:
        self._pending.extend(item for item in enumerate(lines, first) if not is_blank(item[1]))

    def _next_line(self) -> Line | None:
        while not self._pending:
            if (batch := next(self._batches, None)) is None:
                return None
            self._queue(*batch)
        return self._pending.popleft()

    def _first_lines(self) -> list[Line]:
        """Enough lines to judge by. Of the comments, only those that may be a header."""
        sample: list[Line] = []
        size = 0
        for number, line in iter(self._next_line, None):
            if is_comment(line):
                cells = (split(_uncommented(line[:10_000]), d) for d in _DELIMITERS)
                if not line.startswith(("#", '"#')) or not any(map(self._is_header, cells)):
                    self._pass_comment(line)
                    continue
            sample.append((number, line))
            size += len(line)
            if len(sample) == _SAMPLE or size > 4 * limits.LINE_BYTES:
                break
        return sample

    def _pass_comment(self, line: str) -> None:
        cells = (split(_uncommented(line[:10_000]), d) for d in "\t;,")
        self._commented_rows += any(len(row) > 1 and self._is_row(row) for row in cells)

    def _pending_rows(self) -> Iterator[tuple[int, list[str]]]:
        while self._pending:
            number, line = self._pending.popleft()
            if is_comment(line):
                self._pass_comment(line)
                continue
            if '"' in line and is_open(line, self.delimiter):
                line = self._close_quote(number, line)
            if (cells := self.split(line)) != self.header:
                yield number, cells

    def _close_quote(self, number: int, line: str) -> str:
        """Joins the lines of a quoted cell. Swallowing a row by mistake would lose it."""
        usual = max(2, line.count(self.delimiter))
        for _, more in islice(iter(self._next_line, None), QUOTED_LINES):
            quoted = more.partition('"')[0]
            as_wide = self.delimiter != " " and quoted.count(self.delimiter) >= usual
            if as_wide or self._is_row(split(more, self.delimiter)):
                break
            line += " " + more
            if not is_open(line, self.delimiter):
                return line
        raise InputError(f'{self.path}, line {number}: a quote (") is not closed. Remove it.')

    def _find_delimiter(self, sample: list[Line]) -> str:
        scores = []
        for delimiter in _DELIMITERS:
            rows = [split(line, delimiter) for _, line in sample if not is_comment(line)]
            scores.append(sum(map(self._is_row, rows)))
            if delimiter != " " and any(map(self._is_header, rows)) and len(rows[-1]) > 1:
                return delimiter
        if not any(scores):  # only a header is left to go by
            for delimiter in _DELIMITERS:
                if any(self._is_header(split(_uncommented(line), delimiter)) for _, line in sample):
                    return delimiter
        return next(d for d, s in zip(_DELIMITERS, scores, strict=True) if 2 * s >= max(scores))

    def _read_preamble(self, sample: list[Line]) -> int:
        """Finds the header and the titles. Returns the place in `sample` where the rows start."""
        start = None
        for index, (_, line) in enumerate(sample):
            if self._take_header(line, sample[-1][1]):
                if not is_comment(line):
                    self.titles = [item for item in sample[:index] if not is_comment(item[1])]
                    return index + 1
            elif not is_comment(line):
                if self.header or self._is_row(split(line, self.delimiter)):
                    start = index if start is None else start
                    break
                if start is None and (self._may_be_row(line) or self._is_row(self.split(line))):
                    start = index
        # With no row in sight nothing is a title, and the caller explains the first line.
        self.titles = [item for item in sample[: start or 0] if not is_comment(item[1])]
        return start or 0

    def _take_header(self, line: str, row: str) -> bool:
        text = _uncommented(line)
        cells = split(text, self.delimiter)
        if len(cells) == 1 and not is_comment(line):
            cells = split(text, " ")
        is_prose = self.delimiter == " " and is_comment(line) and len(cells) > len(self.split(row))
        if is_prose or not self._is_header(cells):
            return False
        unnamed = 0 if self.delimiter == " " else len(text) - len(text.rstrip(self.delimiter))
        self.header, self.header_width = cells, len(cells) + unnamed
        return True


def normal_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", _UCSC_TABLE.sub("", name.strip("# ").lower()))


def _uncommented(line: str) -> str:
    return line.lstrip("#")
