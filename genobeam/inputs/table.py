"""The table reader: finds the delimiter and the header, and cuts lines into cells."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, zip_longest
from typing import NamedTuple

from genobeam import limits
from genobeam.errors import InputError, Notes, counted, quote
from genobeam.inputs.text import TextFile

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


Test = Callable[[list[str]], bool]
Line = tuple[int, str]

DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
_UCSC_TABLE = re.compile(r"^\w+\d\.\w+\.(?=(chrom|strand|(chrom|tx)(start|end))$)")
"""The prefix in `hg38.knownGene.chrom`."""
_SAMPLE = 200
_QUOTED_LINES = 1000


@dataclass(frozen=True)
class Chunk:
    lines: list[int]
    columns: list[Sequence[str]]
    """Short rows are filled with empty cells."""
    widths: list[int]

    def column(self, index: int) -> Sequence[str]:
        return self.columns[index] if index < len(self.columns) else ("",) * len(self.lines)

    def sample(self, index: int) -> Sequence[str]:
        """Enough of a column's cells to judge it by."""
        return self.column(index)[:_SAMPLE]


class Table:
    """A delimited text file.

    Comments, `track` and `browser` lines, blank rows and repeats of the header are passed over.
    So is prose above the header or the first row; it is kept in `titles`.

    Args:
        path: The file.
        is_row: Whether cells look like data.
        is_header: Whether cells are column names.
        may_be_row: Whether a line could be a damaged row, and so must not be taken for a title.
        encoding: What --text-encoding says.
        notes: Is told of the file's encoding.
    """

    def __init__(
        self,
        path: str,
        is_row: Test,
        is_header: Test,
        may_be_row: Callable[[str], bool] = lambda line: False,
        encoding: str | None = None,
        notes: Notes | None = None,
    ) -> None:
        self.path = path
        self.header: list[str] | None = None
        self.header_width = 0
        """Counts unnamed columns at the header's end, too."""
        self.titles: list[Line] = []
        self._is_row, self._is_header, self._may_be_row = is_row, is_header, may_be_row
        self.delimiter = ""
        for _ in range(2):  # quoted cells can be followed only once the delimiter is known
            self._batches = _batches(TextFile(path, encoding, notes))
            self._pending: deque[Line] = deque()
            self._commented_rows = 0
            sample = self._first_lines()
            self.delimiter = self.delimiter or self._find_delimiter(sample)
            widths = (len(split(line, self.delimiter)) for _, line in sample)
            self._widest: int = max(widths, default=0)
        self._pending.extendleft(reversed(sample[self._read_preamble(sample) :]))

    def position(self, *names: str) -> int | None:
        """The index of the column with the first of these names, in any letter case."""
        for name in map(normal_name, names):
            found = self._positions.get(name, ())
            if len(found) > 1:
                raise InputError(f"{self.path} has two columns named {quote(name)}. Rename one.")
            if found:
                return found[0]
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
            while rows := list(islice(self._pending_rows(), 20_000)):
                yield self._chunk_of(rows)
            if (batch := next(self._batches, None)) is None:
                return
            first, lines = batch
            columns = regular_columns(lines, self.delimiter)
            if columns and not (self.header and self.header[0] in columns[0]):
                numbers = list(range(first, first + len(lines)))
                yield Chunk(numbers, columns, [len(columns)] * len(lines))
            else:
                self._pending.extend(enumerate(lines, first))

    def tell_of_omissions(self, notes: Notes) -> None:
        """Once all is read, names what was passed over though it might have been data."""
        for line, title in self.titles[:3]:
            notes.tell(f"{self.path}, line {line}: skipped {quote(title)} as a title.")
        if len(self.titles) > 3:
            notes.tell(f"{self.path}: skipped {counted(len(self.titles), 'title line')}.")
        if self._commented_rows:
            rows = counted(self._commented_rows, "row")
            notes.tell(f"{self.path}: skipped {rows} commented out with #.")

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for index, cell in enumerate(self.header or ()):
            positions.setdefault(normal_name(cell), []).append(index)
        return positions

    def _chunk_of(self, rows: list[tuple[int, list[str]]]) -> Chunk:
        lines, cells = zip(*rows, strict=True)
        widths = list(map(len, cells))
        if max(widths) * len(widths) > 20 * sum(widths) + limits.LINE_BYTES:
            line = lines[widths.index(max(widths))]
            raise InputError(f"{self.path}, line {line}: far more columns than other lines.")
        return Chunk(list(lines), list(zip_longest(*cells, fillvalue="")), widths)

    def _next_line(self) -> Line | None:
        if not self._pending and (batch := next(self._batches, None)):
            self._pending.extend(enumerate(batch[1], batch[0]))
        return self._pending.popleft() if self._pending else None

    def _first_lines(self) -> list[Line]:
        """Enough lines to judge by. Of the comments, only those that may be a header."""
        sample: list[Line] = []
        size = 0
        for number, line in iter(self._next_line, None):
            if is_blank(line):
                continue
            if is_comment(line):
                cells = (split(line[:10_000].lstrip("#"), d) for d in DELIMITERS)
                if not line.startswith(("#", '"#')) or not any(map(self._is_header, cells)):
                    self._pass_comment(line)
                    continue
            elif self.delimiter and is_open(line, self.delimiter):
                line = self._closed(line) or line
            sample.append((number, line))
            size += len(line)
            if len(sample) == _SAMPLE or size > 4 * limits.LINE_BYTES:
                break
        return sample

    def _pass_comment(self, line: str) -> None:
        cells = (split(line[:10_000].lstrip("#"), d) for d in "\t;,")
        self._commented_rows += any(len(row) > 1 and self._is_row(row) for row in cells)

    def _pending_rows(self) -> Iterator[tuple[int, list[str]]]:
        while self._pending:
            number, line = self._pending.popleft()
            if is_comment(line):
                self._pass_comment(line)
            elif not is_blank(line):
                whole = self._closed(line) if is_open(line, self.delimiter) else line
                if whole is None:
                    raise InputError(
                        f'{self.path}, line {number}: a quote (") is not closed. Remove it.'
                    )
                if (cells := self.split(whole)) != self.header:
                    yield number, cells

    def _closed(self, line: str) -> str | None:
        """The line, joined to those that its quoted cell runs over, unless one could be a row."""
        taken = []
        for number, more in islice(iter(self._next_line, None), _QUOTED_LINES):
            taken.append((number, more))
            quoted = split(more.partition('"')[0], self.delimiter)
            as_wide = self.delimiter != " " and len(quoted) >= max(3, self._widest)
            closes = more.count('"') % 2 == 1  # if so, the rest of it belongs to this row
            cells = quoted if closes else split(more, self.delimiter)
            if as_wide or self._is_row(cells) or len(line) > limits.LINE_BYTES:
                break
            line += f" {more}" if more.strip() else ""
            if closes and not is_open(line, self.delimiter):
                return line
        self._pending.extendleft(reversed(taken))
        return None

    def _find_delimiter(self, sample: list[Line]) -> str:
        scores = {}
        for delimiter in DELIMITERS:
            rows = [split(line, delimiter) for _, line in sample if not is_comment(line)]
            scores[delimiter] = sum(map(self._is_row, rows))
            if delimiter != " " and any(map(self._is_header, rows)) and len(rows[-1]) > 1:
                return delimiter
        if not (best := max(scores.values())):  # only a header is left to go by
            for delimiter in DELIMITERS:
                if any(self._is_header(split(line.lstrip("#"), delimiter)) for _, line in sample):
                    return delimiter
        return next(delimiter for delimiter, score in scores.items() if 2 * score >= best)

    def _read_preamble(self, sample: list[Line]) -> int:
        """Finds the header and the titles. Returns the place in `sample` where the rows start."""
        start = None
        for index, (_, line) in enumerate(sample):
            if self._take_header(line, sample[-1][1]):
                if self._is_above_header(line, sample[index + 1 : index + 2]):
                    self.header, self.header_width = None, 0
                elif not is_comment(line):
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

    def _is_above_header(self, line: str, following: list[Line]) -> bool:
        """Whether what was taken for the header is a title, or names groups of columns."""
        if is_comment(line) or not following:
            return False
        cells, below = split(line, self.delimiter), split(following[0][1], self.delimiter)
        is_sparse = sum(map(bool, cells)) <= max(1, len(below) - 2)
        is_short = len(cells) < len(below) <= self.header_width
        return (is_sparse or is_short) and self._is_header(below) and not self._is_row(below)

    def _take_header(self, line: str, row: str) -> bool:
        text = line.lstrip("#")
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


def _batches(file: TextFile) -> Iterator[tuple[int, list[str]]]:
    """The file's lines, with enough in each batch that a wide table's columns are not tiny."""
    first, batch = 1, []
    for _, lines in file.lines():
        batch += lines
        if len(batch) >= _SAMPLE or sum(map(len, batch)) > limits.LINE_BYTES:
            yield first, batch
            first, batch = first + len(batch), []
    if batch:
        yield first, batch


OR_SKIP = ", or leave them out with --skip-bad-rows, which lists each"
_SHOWN = 5


class BadRow(NamedTuple):
    line: int
    chrom: str
    start: str
    end: str
    reason: str
    """One of a few short phrases, for counting."""
    detail: str


@dataclass
class BadRows:
    path: str
    skip: bool
    rows: list[BadRow] = field(default_factory=list)
    count: int = 0

    def add(self, row: BadRow) -> None:
        self.count += 1
        if self.skip or len(self.rows) < 1000:
            self.rows.append(row)

    def settle(self, total: int, notes: Notes, hint: str = "") -> None:
        """Refuses the file, or warns, if any of its `total` rows is bad."""
        if not self.count:
            return
        self.rows.sort()
        if self.skip and self.count < total:
            first = self.rows[0]
            notes.warn(
                "skipped-rows",
                f"{self.path}: skipped {counted(self.count, 'bad row')}, "
                f"the first on line {first.line}: {first.detail}. {hint}".strip(),
            )
            return
        lines = [f"{self.path}: {self.count:,} of {counted(total, 'row')} cannot be used."]
        lines += [f"  line {row.line}: {row.detail}" for row in self.rows[:_SHOWN]]
        if self.count > _SHOWN:
            lines.append(f"  and {self.count - _SHOWN:,} more")
        lines += [hint] if hint else []
        lines.append(f"Correct them{'' if self.skip else OR_SKIP}.")
        raise InputError("\n".join(lines))
