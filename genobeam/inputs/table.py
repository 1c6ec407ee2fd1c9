"""Reads a table in a text file, whatever its delimiter, titles and header.

`sniff` judges a file's first lines and gives its `Dialect`. `TableReader` then gives its rows as
columns of text, with their line numbers. `delimited.py` cuts the lines for both.
"""

import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, zip_longest

from genobeam import limits
from genobeam.errors import InputError, Notes, counted, quote
from genobeam.inputs.delimited import (
    is_blank,
    is_comment,
    is_open,
    regular_columns,
    split,
    unclosed_quote,
)
from genobeam.inputs.text import LineBlock, TextFile

DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
INDEX_NAMES = ("", "index", "idx", "unnamed:_0")
"""What R and pandas call a column of row names."""

_SAMPLE = 200
"""The number of lines that a table, or a column, is judged by."""
_QUOTED_LINES = 1000
_CHUNK_ROWS = 20_000
_UCSC_TABLE = re.compile(r"^\w+\d\.\w+\.(?=(chrom|strand|(chrom|tx)(start|end))$)")
"""The prefix in `hg38.knownGene.chrom`."""

Line = tuple[int, str]
"""A line's number and its text."""


class TableFormat(ABC):
    """How the rows and the header of one kind of table are told from other lines."""

    has_any_headings = False
    """Whether a title that is as wide as the rows names their columns, as R's V1, V2, V3 do."""

    @abstractmethod
    def is_row(self, cells: list[str]) -> bool:
        """Whether cells look like data."""

    @abstractmethod
    def is_header(self, cells: list[str]) -> bool:
        """Whether cells are column names."""

    def may_be_row(self, line: str) -> bool:
        """Whether a line could be a damaged row, and so must not be taken for a title."""
        return False

    def starts_with_row_names(self, header: list[str], rows: list[list[str]]) -> bool:
        """Whether the first column is the unnamed one, where rows are wider than the header."""
        # A header that ends with a delimiter leaves its last column unnamed instead.
        return max(map(len, rows)) > len(header)


@dataclass
class Dialect:
    """How a table was saved, and so how its lines are cut."""

    table_format: TableFormat
    delimiter: str
    widest: int
    """The most cells in any of its first lines."""
    first_row: int = 1
    """The number of the line on which its rows start."""
    header: list[str] = field(default_factory=list)
    """The header's cells as written. It is empty if there is no header."""
    headings: list[str] = field(default_factory=list)
    """The header's cells, each at its column's index. An unnamed column's is empty."""
    titles: list[Line] = field(default_factory=list)
    """The prose above the header or the first row."""
    guessed_header: Line | None = None
    """The header, if it was taken for one only by its width."""

    def split(self, line: str) -> list[str]:
        """Returns a line's cells. One typed with spaces among lines with tabs is understood too."""
        cells = split(line, self.delimiter)
        if len(cells) < 3 and self.delimiter != " " and not self.table_format.is_row(cells):
            spaced = split(line, " ")
            fits = len(spaced) <= self.widest  # else a cell with a space in it has been cut
            return spaced if fits and self.table_format.is_row(spaced) else cells
        return cells

    def closed(self, line: str, queue: "_LineQueue") -> str | None:
        """Joins a line to those that its quoted cell runs over. None if one could be a row."""
        if not is_open(line, self.delimiter):
            return line
        taken = []
        for number, more in islice(iter(queue.take, None), _QUOTED_LINES):
            taken.append((number, more))
            quoted = split(more.partition('"')[0], self.delimiter)
            as_wide = self.delimiter != " " and len(quoted) >= max(3, self.widest)
            closes = more.count('"') % 2 == 1  # if so, the rest of it belongs to this row
            cells = quoted if closes else split(more, self.delimiter)
            if as_wide or self.table_format.is_row(cells) or len(line) > limits.LINE_BYTES:
                break
            line += f" {more}" if more.strip() else ""
            if closes and not is_open(line, self.delimiter):
                return line
        queue.lines.extendleft(reversed(taken))
        return None


class Headings:
    """Finds a table's columns by name, in any letter case. An unnamed column's heading is empty."""

    def __init__(self, path: str, names: Sequence[str]) -> None:
        self.path, self.names = path, names
        self._places = defaultdict(list)
        for at, name in enumerate(names):
            self._places[normal_name(name)].append(at)

    def position(self, *names: str, prefer_exact: bool = False) -> int | None:
        """Returns the index of the one column that has the first of these names, if any has."""
        for name in names:
            found = self._places.get(normal_name(name), [])
            if prefer_exact:
                found = [at for at in found if self.names[at] == name] or found
            if len(found) > 1:
                raise InputError(f"{self.path} has two columns named {quote(name)}. Rename one.")
            if found:
                return found[0]
        return None


@dataclass(frozen=True)
class Chunk:
    """Some of a table's rows, as columns of text."""

    lines: list[int]
    columns: list[Sequence[str]]
    """Short rows are filled with empty cells."""
    widths: list[int]

    def column(self, index: int) -> Sequence[str]:
        """Returns a column's cells, which are all empty if no row reaches it."""
        return self.columns[index] if index < len(self.columns) else ("",) * len(self.lines)

    def sample(self, index: int) -> Sequence[str]:
        """Returns enough of a column's cells to judge it by."""
        return self.column(index)[:_SAMPLE]


class TableReader:
    """Reads a delimited text file, in one pass.

    Comments, `track` and `browser` lines, blank rows, titles and repeats of the header are passed
    over.
    """

    def __init__(self, file: TextFile, table_format: TableFormat) -> None:
        self.path, self._format = file.path, table_format
        self._commented_rows = 0
        # Counting lines as well as bytes keeps the columns of a wide table's blocks long.
        self._blocks = file.line_blocks(limits.LINE_BYTES, _SAMPLE)
        head = self._read_head()
        self.dialect = sniff(head, table_format)
        self.position = Headings(self.path, self.dialect.headings).position
        self._queue = _LineQueue(head, self._blocks)

    def chunks(self) -> Iterator[Chunk]:
        """Yields all the rows, a chunk at a time."""
        delimiter, header = self.dialect.delimiter, self.dialect.header
        yield from self._queued_chunks()
        fewest = min(3, self.dialect.widest)
        for block in self._blocks:
            is_long = block.line_count >= _SAMPLE
            columns = regular_columns(block, delimiter, fewest) if is_long else None
            if columns and not (header and header[0] in columns[0]):
                lines = range(block.first_line, block.first_line + block.line_count)
                yield Chunk(list(lines), columns, [len(columns)] * len(lines))
            else:
                self._queue.add(block)
                yield from self._queued_chunks()

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yields each row's line number and cells, less any empty ones at its end."""
        for chunk in self.chunks():
            for line, width, *cells in zip(chunk.lines, chunk.widths, *chunk.columns, strict=True):
                yield line, cells[:width]

    def report(self, notes: Notes) -> None:
        """Tells how the table was read, and what was passed over. Call it after the last row."""
        path, dialect = self.path, self.dialect
        if dialect.guessed_header:
            number, line = dialect.guessed_header
            notes.tell(f"{path}, line {number}: took {quote(line)} for a header.")
        for number, title in dialect.titles[:3]:
            notes.tell(f"{path}, line {number}: skipped {quote(title)} as a title.")
        if len(dialect.titles) > 3:
            notes.tell(f"{path}: skipped {counted(len(dialect.titles), 'title line')}.")
        if self._commented_rows:
            rows = counted(self._commented_rows, "row")
            notes.tell(f"{path}: skipped {rows} commented out with #.")
        header = "yes" if dialect.header else "no"
        notes.record(path, delimiter=DELIMITERS[dialect.delimiter], header=header)

    def _read_head(self) -> list[Line]:
        """Reads enough lines to judge by. A block of nothing but comments is not kept."""
        head: list[Line] = []
        found = size = 0
        for block in self._blocks:
            lines = block.lines()
            telling = (line for line in lines if _shows_dialect(line, self._format))
            if sizes := list(map(len, islice(telling, _SAMPLE))):
                head += enumerate(lines, block.first_line)
                found, size = found + len(sizes), size + sum(sizes)
            else:
                self._commented_rows += sum(map(self._is_commented_row, filter(is_comment, lines)))
            if found >= _SAMPLE or size > 4 * limits.LINE_BYTES:
                break
        return head

    def _is_commented_row(self, comment: str) -> bool:
        cells = (split(comment[:10_000].lstrip("#"), delimiter) for delimiter in "\t;,")
        is_row, is_header = self._format.is_row, self._format.is_header
        return any(len(row) > 1 and is_row(row) and not is_header(row) for row in cells)

    def _queued_chunks(self) -> Iterator[Chunk]:
        while rows := list(islice(self._queued_rows(), _CHUNK_ROWS)):
            lines, cells = zip(*rows, strict=True)
            widths = list(map(len, cells))
            if max(widths) * len(widths) > 20 * sum(widths) + limits.LINE_BYTES:
                line = lines[widths.index(max(widths))]
                raise InputError(f"{self.path}, line {line}: far more columns than other lines.")
            yield Chunk(list(lines), list(zip_longest(*cells, fillvalue="")), widths)

    def _queued_rows(self) -> Iterator[tuple[int, list[str]]]:
        while self._queue.lines:
            number, line = self._queue.lines.popleft()
            if is_comment(line):
                self._commented_rows += self._is_commented_row(line)
            elif number >= self.dialect.first_row and not is_blank(line):
                if (whole := self.dialect.closed(line, self._queue)) is None:
                    raise unclosed_quote(self.path, number)
                if (cells := self.dialect.split(whole)) != self.dialect.header:
                    yield number, cells


class _LineQueue:
    """Lines that wait to be split. A quoted cell may draw more from the blocks that follow."""

    def __init__(self, lines: Iterable[Line], blocks: Iterable[LineBlock] = ()) -> None:
        self.lines, self._blocks = deque(lines), iter(blocks)

    def add(self, block: LineBlock) -> None:
        self.lines.extend(enumerate(block.lines(), block.first_line))

    def take(self) -> Line | None:
        if not self.lines and (block := next(self._blocks, None)):
            self.add(block)
        return self.lines.popleft() if self.lines else None


def sniff(head: Sequence[Line], table_format: TableFormat) -> Dialect:
    """Finds a table's delimiter, titles, header and row names from its first lines."""
    sample = list(islice((line for _, line in head if _shows_dialect(line, table_format)), _SAMPLE))
    delimiter = _find_delimiter(sample, table_format)
    dialect = Dialect(table_format, delimiter, _widest(sample, delimiter))
    # Quoted cells can be followed from line to line only now that the delimiter is known.
    queue = _LineQueue(head)
    lines = [
        (number, line if is_comment(line) else dialect.closed(line, queue) or line)
        for number, line in iter(queue.take, None)
        if _shows_dialect(line, table_format)
    ]
    dialect.widest = _widest([line for _, line in lines[:_SAMPLE]], delimiter)
    header, title_count, start = _find_header([line for _, line in lines[:_SAMPLE]], dialect)
    titles = [(number, line) for number, line in lines[:title_count] if not is_comment(line)]

    below = (line for _, line in lines[start:] if not is_comment(line))
    repeat = _named(header)
    rows = [row for row in map(dialect.split, below) if row != repeat] if header or titles else []
    if titles and not header and table_format.has_any_headings:
        cells, width = dialect.split(titles[-1][1]), usual_width(map(len, rows))
        is_prose = delimiter == " " and len(cells) > width
        if len(cells) >= max(min(3, width or 3), width - 1) and not is_prose:
            header, dialect.guessed_header = cells, titles.pop()
    dialect.header, dialect.headings, dialect.titles = _named(header), header, titles
    if unnamed_columns(header, rows) > 0 and table_format.starts_with_row_names(header, rows):
        dialect.headings = ["", *header]
    if head:
        dialect.first_row = lines[start][0] if start < len(lines) else head[-1][0] + 1
    return dialect


def unnamed_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> int:
    """Returns how much wider rows are than the header's names. R's row names make it 1."""
    return max(map(len, rows), default=0) - len(_named(header)) if header else 0


def _named(header: Sequence[str]) -> list[str]:
    """Returns a header without the empty cells at its end."""
    width = max((at + 1 for at, cell in enumerate(header) if cell), default=0)
    return list(header[:width])


def usual_width(widths: Iterable[int]) -> int:
    """Returns the commonest number of cells in a row; of two as common, the larger."""
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _shows_dialect(line: str, table_format: TableFormat) -> bool:
    """Whether a line is worth judging by. Of comments, only one that may be the header is."""
    if not is_comment(line):
        return not is_blank(line)
    cells = (split(line[:10_000].lstrip("#"), delimiter) for delimiter in DELIMITERS)
    return line.startswith(("#", '"#')) and any(map(table_format.is_header, cells))


def _widest(lines: list[str], delimiter: str) -> int:
    return max((len(split(line, delimiter)) for line in lines), default=0)


def _find_delimiter(sample: list[str], table_format: TableFormat) -> str:
    scores = {}
    for delimiter in DELIMITERS:
        rows = [split(line, delimiter) for line in sample if not is_comment(line)]
        scores[delimiter] = sum(map(table_format.is_row, rows))
        if delimiter != " " and any(map(table_format.is_header, rows)) and len(rows[-1]) > 1:
            return delimiter
    if not (best := max(scores.values())):  # only a header is left to go by
        for delimiter in DELIMITERS:
            if any(table_format.is_header(split(line.lstrip("#"), delimiter)) for line in sample):
                return delimiter
    return next(delimiter for delimiter, score in scores.items() if 2 * score >= best)


def _find_header(sample: list[str], dialect: Dialect) -> tuple[list[str], int, int]:
    """Returns the header's cells, and the places in `sample` where titles end and rows start."""
    table_format, start = dialect.table_format, None
    header: list[str] = []
    for index, line in enumerate(sample):
        if cells := _header_cells(line, sample[-1], dialect):
            header = cells
            if is_comment(line):
                continue
            if index + 1 == len(sample) or not _is_title(line, sample[index + 1], dialect):
                return header, index, index + 1
            header = []
        elif not is_comment(line):
            if header or table_format.is_row(split(line, dialect.delimiter)):
                start = index if start is None else start
                break
            is_doubtful = table_format.may_be_row(line) or table_format.is_row(dialect.split(line))
            if start is None and is_doubtful:
                start = index
    # With no row in sight nothing is a title, and the caller explains the first line.
    return header, start or 0, start or 0


def _header_cells(line: str, row: str, dialect: Dialect) -> list[str]:
    """Returns a header's cells, with those of unnamed columns at its end; none for another line."""
    text, delimiter = line.lstrip("#"), dialect.delimiter
    cells = split(text, delimiter)
    if len(cells) == 1 and not is_comment(line):
        cells = split(text, " ")
    is_prose = delimiter == " " and is_comment(line) and len(cells) > len(dialect.split(row))
    if is_prose or not dialect.table_format.is_header(cells):
        return []
    unnamed = 0 if delimiter == " " else len(text) - len(text.rstrip(delimiter))
    return cells + [""] * unnamed


def _is_title(line: str, next_line: str, dialect: Dialect) -> bool:
    """Whether what could be the header is a title above it, or names groups of columns."""
    cells, below = split(line, dialect.delimiter), split(next_line, dialect.delimiter)
    is_sparse = sum(map(bool, cells)) <= max(1, len(below) - 2)
    is_short = len(cells) < len(below) <= len(_header_cells(line, next_line, dialect))
    is_above_header = dialect.table_format.is_header(below)
    return (is_sparse or is_short) and is_above_header and not dialect.table_format.is_row(below)


def normal_name(name: str) -> str:
    """Returns a heading in the one spelling by which headings are compared."""
    return re.sub(r"[\s_-]+", "_", _UCSC_TABLE.sub("", name.strip("# ").lower()))
