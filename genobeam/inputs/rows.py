"""What tables of intervals, sequences and variants share: names, splits, labels and bad rows.

Each kind of table has a `RowFormat` to tell its rows, a `ColumnFinder` to find its `Layout`, and a
`RowParser` to read its cells.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, compress, product
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from genobeam import limits
from genobeam.arrays import TEXT, Array, Columns, Ints
from genobeam.errors import InputError, Notes
from genobeam.inputs import columns, numbers
from genobeam.inputs.bad_rows import BadRow, BadRows
from genobeam.inputs.columns import COORDINATES, NONE, OR_NONE, column_number, find_columns
from genobeam.inputs.table import (
    Chunk,
    Headings,
    TableFormat,
    TableReader,
    normal_name,
    usual_width,
)
from genobeam.inputs.text import TextFile

EVERY_BLANK = frozenset(
    "".join(letters)
    for blank in numbers.BLANKS
    for letters in product(*zip(blank, blank.upper(), strict=True))
)
"""In every letter case, which is quicker than putting each cell in lower case."""
EMPTY_LABEL = "empty label"
OR_MASK = "To keep rows with missing labels, and mask those labels, add --keep-missing."

_CHOOSE_SPLIT = "Choose one with --columns split=NUMBER"
_TITLE_LINES = 1000
"""Room for a header and titles in the quick count of rows. The exact count comes later."""
_FAR = 1 << 60


@dataclass(frozen=True)
class RowOptions:
    """The options of `build` that say how to read any table of rows, under the same names."""

    columns: Sequence[str] = ()
    label_column: Sequence[str] = ()
    one_based: bool | None = None
    keep_missing: bool = False
    skip_bad_rows: bool | None = False
    """None for a file that the flag does not apply to."""
    is_mask: bool = False
    """Only the file's coordinates matter, and no option describes it."""

    @cached_property
    def given(self) -> dict[str, str]:
        """The column that --columns gives for each role."""
        return dict(item.split("=", 1) for item in self.columns)


@dataclass(frozen=True)
class LabelledRows:
    """Some rows of a file, with their labels as written."""

    path: str
    line: Ints
    labels: dict[str, list[str]] = field(default_factory=dict, kw_only=True)
    """Each label column, in pieces. To save memory, a piece has one cell a line."""
    may_group_with_points: bool = field(default=False, kw_only=True)


class RowFormat(TableFormat):
    """Tells the rows of a table whose columns --columns may give, as in `given`."""

    has_any_headings = True

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given
        self._numbered = {
            role: column_number(text.removeprefix("number=")) for role, text in given.items()
        }
        self._headed = {
            role: normal_name(text.removeprefix("heading="))
            for role, text in given.items()
            if self._numbered[role] is None and text != NONE
        }


class OpenTable(NamedTuple):
    """A table of which the first chunk has been read."""

    file: TextFile
    reader: TableReader
    first: Chunk
    chunks: Iterator[Chunk]
    """All of them, from the first."""
    most_rows: int


def open_table(
    file: TextFile, table_format: TableFormat, most_rows: int | None = None
) -> OpenTable | None:
    """Starts to read a table, or returns None if it has no rows. It refuses one with too many."""
    most_rows = most_rows or limits.WINDOWS
    counted_rows = file.check_size(most_rows + _TITLE_LINES)
    reader = TableReader(file, table_format)
    chunks = reader.chunks()
    if (first := next(chunks, None)) is None:
        return None
    if counted_rows - (first.lines[0] - 1) > most_rows:
        raise file.too_many_rows()
    return OpenTable(file, reader, first, chain([first], chunks), most_rows)


@dataclass(kw_only=True)
class Layout:
    """Which column of a table is which, by indexes from 0."""

    places: dict[str, int]
    """By role, the columns that every row needs, such as `chrom` or `sequence`."""
    width: int
    """How many cells a row should have at the most."""
    labels: dict[str, int]
    name: int | None = None
    strand: int | None = None
    split: int | None = None
    unused: Sequence[int] = ()
    """Where no column gives splits, those that might yet do so further down."""

    def reading(self) -> dict[str, str]:
        """Returns the layout in words, for the plan and the manifest."""
        indexes = self.places | {role: getattr(self, role) for role in ("name", "strand", "split")}
        roles = [f"{role}={at + 1}" for role, at in indexes.items() if at is not None]
        found = {"columns": ",".join(roles)}
        if self.labels:
            found["label columns"] = ",".join(columns.as_ranges(list(self.labels.values())))
        return found


O = TypeVar("O", bound=RowOptions)  # noqa: E741
L = TypeVar("L", bound=Layout)


class ColumnFinder(Generic[O]):
    """Finds a table's columns from --columns, its headings and its first rows."""

    names: ClassVar[Mapping[str, Sequence[str]]] = {}
    """What headers call each role, where that is more than the role's own name."""

    def __init__(self, table: TableReader, first: Chunk, options: O) -> None:
        self._table, self._first, self._options, self._path = table, first, options, table.path
        self._width = usual_width(first.widths)
        self._header = table.dialect.headings
        self._names = self._header + [""] * (len(first.columns) - len(self._header))
        is_counted = list(filter(None, self._names))[:3] == ["0", "1", "2"]  # as pandas does
        names = [""] * len(self._names) if is_counted else self._names
        self._headings = Headings(table.path, names)

    def _layout_around(self, places: dict[str, int]) -> Layout:
        """Returns the layout of a table that has these columns, and no strands."""
        width = max(self._width, len(self._header))
        layout = Layout(places=places, width=width, labels=self._labels(), name=self._find("name"))
        layout.split = self._split(layout)
        self._check_labels(layout, places)
        return layout

    def _advice(self, text: str) -> str:
        """Returns advice to use a flag, unless no flag applies to this file."""
        return "" if self._options.is_mask else text

    def _find(self, role: str) -> int | None:
        """Returns the column that --columns gives for a role, or else the header does."""
        given, flag = self._options.given.get(role), f"--columns {role}="
        if given == NONE:
            return None
        if given is not None:
            index, *others = find_columns(self._headings, given, flag).values()
            if others:
                raise InputError(f"{flag}{given} gives several columns. Choose one.")
            return index
        try:
            return self._table.position(*self.names.get(role, [role]))
        except InputError as error:
            hint = self._advice(f" Or choose one with {flag}NUMBER.")
            raise InputError(f"{error}{hint}") from None

    def _split(self, layout: Layout) -> int | None:
        given = self._options.given
        if (split := self._find("split")) is not None or "split" in given:
            return split
        taken = {*layout.places.values(), layout.strand}
        taken |= {self._find(role) for role in given}
        others = [at for at in range(len(self._names)) if at not in taken]
        cells = ((at, self._names[at], self._first.column(at)) for at in others)
        split = columns.find_split_column(self._path, cells, _CHOOSE_SPLIT)
        if split is None:
            layout.unused = sorted(set(others).difference(layout.labels.values()))
        return split

    def _labels(self) -> dict[str, int]:
        labels = {}
        for given in self._options.label_column:
            for label, at in find_columns(self._headings, given, "--label-column ").items():
                heading = self._headings.names[at]
                labels[heading if heading.isdecimal() and label.isdecimal() else label] = at
        return labels

    def _check_labels(self, layout: Layout, barred: Iterable[str]) -> None:
        """Refuses a label that gives the splits, or has one of the `barred` roles."""
        roles = {layout.places[role]: role for role in barred}
        for label, index in layout.labels.items():
            if index in roles:
                what = "a coordinate" if roles[index] in ("start", "end") else f"the {roles[index]}"
                raise InputError(
                    f"--label-column {label} is {what} of {self._path}. Numbers count all "
                    "its columns from 1."
                )
            if index == layout.split and "split" not in self._options.given:
                raise columns.splits_as_labels(self._path, index)


class RowParser(ABC, Generic[L, O]):
    """Parses a table a chunk at a time, and holds what it has."""

    def __init__(self, table: OpenTable, layout: L, options: O) -> None:
        self.layout, self.options, self._table = layout, options, table
        self.delimiter = table.reader.dialect.delimiter
        self.bad = BadRows(table.file.path, options.skip_bad_rows)
        self.total = 0
        """The number of its rows, usable or not."""
        self.columns: Columns = {}
        """Of its usable rows: `line`, what `_places` gives, and any `name` and `split`."""
        self.labels: dict[str, list[str]] = defaultdict(list)
        """As in `LabelledRows`."""
        self.may_group_with_points = False

    def read(self, notes: Notes) -> None:
        """Reads every row, and refuses the table or warns if some are bad."""
        table, path = self._table, self._table.file.path
        parts = list(map(self._parse, table.chunks))
        table.reader.report(notes)
        lacks_labels = any(row.reason == EMPTY_LABEL for row in self.bad.rows)
        self.bad.settle(self.total, notes, f"{self._hint()} {OR_MASK * lacks_labels}".strip())
        if self.total - self.bad.count > table.most_rows:
            raise table.file.too_many_rows()
        found = self.columns
        for name in list(parts[0]):
            found[name] = np.concatenate([part.pop(name) for part in parts])
        if "split" in found:
            found["split"] = columns.read_splits(path, found["split"].tolist(), found["line"])
        notes.record(path, **self.layout.reading())
        if self.labels:
            texts = chain(map("\n".join, table.first.columns), *self.labels.values())
            self.may_group_with_points = numbers.may_group_with_points(texts, self.delimiter)

    @abstractmethod
    def _places(self, widths: Ints) -> Columns:
        """Returns the columns that are this kind of table's own, for every row of the chunk."""

    def _hint(self) -> str:
        """Returns the likely cause of the bad rows, and the flag that settles it."""
        if 2 * self.bad.count <= self.total or self.bad.rows[0].reason == EMPTY_LABEL:
            return ""
        columns = self.layout.reading()["columns"]
        return f"It was read as {columns}. If that is wrong, correct it with --columns."

    @property
    def _needs_every_column(self) -> bool:
        return bool(self.layout.labels)

    def _parse(self, chunk: Chunk) -> Columns:
        """Returns the columns of a chunk's good rows. Their labels are added to `labels`."""
        self._chunk, self._good = chunk, np.ones(len(chunk.lines), bool)
        self.total += len(chunk.lines)
        layout, widths, width = self.layout, np.array(chunk.widths), self.layout.width
        # Among commas or spaces, a cell too many or too few moves the others into its place.
        may_slip = self.delimiter != "\t" and self._needs_every_column
        for row in self._failing(may_slip & (widths > width)):
            self._set_aside(row, "too many columns", f"more than {width} columns; quote its text")
        found = {"line": np.array(chunk.lines), **self._places(widths)}
        for name, at in (("name", layout.name), ("split", layout.split)):
            if at is not None:
                found[name] = np.array(chunk.column(at), TEXT)
        for label, at in () if self.options.keep_missing else layout.labels.items():
            if not EVERY_BLANK.isdisjoint(chunk.column(at)):
                for row in self._failing([cell in EVERY_BLANK for cell in chunk.column(at)]):
                    self._set_aside(row, EMPTY_LABEL, f"the label in column {label} is empty")
        for row in self._failing((may_slip and self.delimiter == " ") & (widths < width)):
            self._set_aside(row, "too few columns", f"fewer than {width} columns; use tabs")
        for at in layout.unused:
            if columns.has_split_names(chunk.column(at)):
                raise InputError(
                    f"{self.bad.path}: column {at + 1} names splits, but not in its first rows. "
                    f"Every row must say train, valid, test or foldN. {OR_NONE}"
                )
        good, are_all_good = self._good.tolist(), self._good.all()
        for label, at in layout.labels.items() if any(good) else ():
            cells = chunk.column(at)
            self.labels[label].append("\n".join(cells if are_all_good else compress(cells, good)))
        return found if are_all_good else {name: found[name][self._good] for name in found}

    def _whole_numbers(self, index: int, what: str) -> Ints:
        cells = self._chunk.column(index)
        try:
            return np.fromiter(map(int, cells), np.int64, len(cells)).clip(-_FAR, _FAR)
        except (ValueError, OverflowError):
            values = np.zeros(len(cells), np.int64)
        for row in np.flatnonzero(self._good).tolist():
            try:
                values[row] = numbers.whole_number(cells[row], self.delimiter == ";")
            except ValueError as error:
                self._set_aside(row, f"bad {what}", f"the {what} {error}")
        return values.clip(-_FAR, _FAR)

    def _failing(self, fails: Array | list[bool]) -> list[int]:
        """Returns the rows that fail a test, and were good until now."""
        rows: list[int] = np.flatnonzero(self._good & fails).tolist()
        return rows

    def _set_aside(self, row: int, reason: str, detail: str) -> None:
        at = map(self.layout.places.get, COORDINATES)
        chrom, start, end = ("" if n is None else self._chunk.column(n)[row][:200] for n in at)
        self.bad.add(BadRow(self._chunk.lines[row], chrom, start, end, reason, detail))
        self._good[row] = False
