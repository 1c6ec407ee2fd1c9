"""Reads BED3 to BED12, narrowPeak and tables with the same columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from genobeam.core import limits
from genobeam.core.arrays import TEXT, Array, Bools, Columns, Ints
from genobeam.core.notes import Notes
from genobeam.core.spans import Spans
from genobeam.errors import InputError, counted, quote, some
from genobeam.inputs import numbers
from genobeam.inputs.bad_rows import BadRow, BadRows
from genobeam.inputs.bed_layout import NUMBERED_STRANDS, STRANDS, Layout, find_layout, open_table
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.other_formats import check_is_bed
from genobeam.inputs.table import Chunk, Table
from genobeam.inputs.text import TextFile

_UNKNOWN, _PAST_END = "unknown contig", "past the contig's end"
_FAR = 1 << 60


@dataclass(frozen=True)
class BedRows:
    """A file's usable rows, in its order."""

    path: str
    line: Ints
    contig: Ints
    start: Ints
    end: Ints
    centre: Ints
    minus: Bools
    text: Columns
    """`name`, `split` and `label:<column>` as written, where the file has them."""
    bad: list[BadRow]


def read_rows(
    path: str,
    contigs: Contigs,
    notes: Notes,
    labels: Sequence[str] = (),
    stranded: bool = False,
    skip_bad: bool = False,
) -> BedRows:
    """Reads rows that are to become records."""
    check_is_bed(path, notes, values_unused=not labels)
    table = open_table(path, contigs)
    _check_row_count(path, table.first_line - 1)
    parser = _Parser(table, contigs, notes, skip_bad)
    columns = parser.run(labels, stranded, as_mask=False)
    if not columns:
        raise InputError(f"{path} has no rows. Each needs a contig, a start and an end.")
    fields = [columns.pop(name) for name in ("line", "contig", "start", "end", "centre", "minus")]
    line, contig, start, end, centre, minus = fields
    return BedRows(path, line, contig, start, end, centre, minus, columns, parser.bad.rows)


def read_spans(
    path: str, contigs: Contigs, notes: Notes, skip_bad: bool = False, widen: int = 0
) -> Spans:
    """Reads regions, such as gaps or peaks. Those on contigs that the FASTA lacks are ignored."""
    check_is_bed(path, notes, values_unused=False)
    columns = _Parser(open_table(path, contigs), contigs, notes, skip_bad).run((), False, True)
    if not columns:
        notes.warn(f"{path} has no rows.")
        return Spans.union()
    starts, ends = columns["start"] - widen, columns["end"] + widen
    return Spans.union(*contigs.on_axis(columns["contig"], starts, ends))


def _check_row_count(path: str, preamble: int) -> None:
    """Refuses too many rows before any is parsed."""
    rows, line_is_new = 0, True
    for block in TextFile(path).blocks():
        letters = np.frombuffer(block, np.uint8)
        firsts = letters[np.append(line_is_new, letters[:-1] == ord("\n"))]
        firsts, preamble = firsts[preamble:], max(preamble - len(firsts), 0)
        rows += int(np.count_nonzero((firsts != ord("\n")) & (firsts != ord("#"))))
        line_is_new = block.endswith(b"\n")
        if rows > limits.WINDOWS:
            raise InputError(
                f"{path} has more rows than the limit of {limits.WINDOWS:,} windows in one "
                "dataset. Divide it, and build a dataset from each part."
            )


class _Parser:
    def __init__(self, table: Table, contigs: Contigs, notes: Notes, skip_bad: bool) -> None:
        self.bad = BadRows(table.path, skip_bad)
        self._table, self._contigs, self._notes = table, contigs, notes
        self._found: dict[str, int] = {}

    def run(self, labels: Sequence[str], stranded: bool, as_mask: bool) -> Columns:
        path, chunks = self._table.path, self._table.chunks()
        if (first := next(chunks, None)) is None:
            return {}
        layout = find_layout(self._table, first, self._contigs, labels, self._notes)
        if stranded and layout.strand is None:
            raise InputError(
                f"--stranded: {path} has no strand. It goes in column 6, or in one named strand."
            )
        parts, total = [], 0
        for chunk in chain([first], chunks):
            total += len(chunk.lines)
            parts.append(self._parse(chunk, layout, stranded, as_mask))
        self.bad.settle(total, self._notes, self._hint())
        columns = {name: np.concatenate([part.pop(name) for part in parts]) for name in [*parts[0]]}
        self._report(layout, as_mask, total - self.bad.count - len(columns["line"]))
        if not as_mask:
            self._warn_of_overruns(columns)
        return columns

    def _parse(self, chunk: Chunk, layout: Layout, stranded: bool, as_mask: bool) -> Columns:
        rows = _Rows(chunk, layout, self.bad, self._notes, self._table.delimiter == ";")
        widths = np.array(chunk.widths)
        # Among commas or spaces, a cell too many or too few moves the others into its place.
        may_slip = self._table.delimiter != "\t" and (layout.labels or stranded)
        for i in rows.reject(widths > layout.width) if may_slip else ():
            rows.note(i, "too many columns", f"more than {layout.width} columns; quote its text")
        for i in rows.reject(widths <= max(layout.chrom, layout.start, layout.end)):
            cells = quote(" ".join(column[i] for column in chunk.columns).strip())
            rows.note(i, "too few columns", f"{cells} is not a contig, a start and an end")
        start = rows.whole_numbers(layout.start, "start") - layout.one_based
        end = rows.whole_numbers(layout.end, "end")
        for i in rows.reject(end < start):
            rows.note(i, "end before start", f"the end, {end[i]}, is before the start, {start[i]}")
        for i in rows.reject((start < 0) & (end <= 0)):
            rows.note(i, "before the contig's start", f"the end, {end[i]}, is not positive")
        contig = self._contig_numbers(rows, start, end, as_mask)
        columns = {"line": np.array(chunk.lines), "contig": contig, "start": start, "end": end}
        if not as_mask:
            columns |= rows.details(start, end, stranded)
        if may_slip and self._table.delimiter == " ":
            for i in rows.reject(widths < layout.width):
                rows.note(i, "too few columns", f"fewer than {layout.width} columns; use tabs")
        if rows.good.all():
            return columns
        return {name: column[rows.good] for name, column in columns.items()}

    def _contig_numbers(self, rows: "_Rows", start: Ints, end: Ints, as_mask: bool) -> Ints:
        names, found = rows.chunk.column(rows.layout.chrom), self._found
        for name in set(names).difference(found):
            index = self._contigs.find(name)
            found[name] = -1 if index is None else index
        contig = np.fromiter(map(found.__getitem__, names), np.int64, len(names))
        for i in rows.reject(contig < 0):
            if not as_mask:
                rows.note(i, _UNKNOWN, f"the FASTA has no contig {quote(names[i])}")
        lengths = self._contigs.lengths[contig]
        for i in rows.reject((start >= lengths) & (end > lengths)):
            detail = f"{names[i]}:{start[i]}-{end[i]} is past the contig's end, {lengths[i]}"
            rows.note(i, _PAST_END, detail)
        return contig

    def _hint(self) -> str:
        reasons = {row.reason for row in self.bad.rows}
        if _PAST_END in reasons:
            return "The rows may be for another assembly than the FASTA."
        return f"The FASTA has {some(self._contigs.names)}." if _UNKNOWN in reasons else ""

    def _report(self, layout: Layout, as_mask: bool, ignored: int) -> None:
        path, notes = self._table.path, self._notes
        known = {name: index for name, index in sorted(self._found.items()) if index >= 0}
        if not known:
            raise InputError(
                f"{path} shares no contig with the FASTA: it has {some(sorted(self._found))}, "
                f"and the FASTA has {some(self._contigs.names)}. It may be for another assembly."
            )
        self._contigs.tell_of_spellings(path, known, notes)
        if ignored:
            notes.tell(f"{path}: ignored {counted(ignored, 'row')} on contigs the FASTA lacks.")
        self._table.tell_of_omissions(notes)
        if layout.summit is not None and not as_mask:
            notes.tell(f"{path}: windows are centred on the summits in column {layout.summit + 1}.")

    def _warn_of_overruns(self, columns: Columns) -> None:
        """A row may overhang its contig. One that is mostly outside it gives a window of N."""
        centre, lengths = columns["centre"], self._contigs.lengths[columns["contig"]]
        if len(outside := np.flatnonzero((centre < 0) | (centre > lengths))):
            self._notes.warn(
                f"{self._table.path}, line {columns['line'][outside[0]]}: the row's centre is "
                f"outside its contig ({counted(len(outside), 'such row')}). "
                "The rows may be for another assembly than the FASTA."
            )


class _Rows:
    """One chunk's rows, and which of them are still good."""

    def __init__(
        self, chunk: Chunk, layout: Layout, bad: BadRows, notes: Notes, decimal_comma: bool
    ) -> None:
        self.chunk, self.layout = chunk, layout
        self.good = np.ones(len(chunk.lines), bool)
        self._bad, self._notes, self._decimal_comma = bad, notes, decimal_comma

    def reject(self, failing: Array) -> list[int]:
        """Marks rows as not good, and returns those that were good until now."""
        rejected: list[int] = np.flatnonzero(failing & self.good).tolist()
        self.good[rejected] = False
        return rejected

    def note(self, i: int, reason: str, detail: str) -> None:
        at = (self.layout.chrom, self.layout.start, self.layout.end)
        chrom, start, end = (self.chunk.column(index)[i][:200] for index in at)
        self._bad.add(BadRow(self.chunk.lines[i], chrom, start, end, reason, detail))

    def whole_numbers(self, index: int, what: str) -> Ints:
        cells = self.chunk.column(index)
        try:
            return np.fromiter(map(int, cells), np.int64, len(cells)).clip(-_FAR, _FAR)
        except (ValueError, OverflowError):
            values = np.zeros(len(cells), np.int64)
        rounded = None
        for i in np.flatnonzero(self.good).tolist():
            if (digits := cells[i].removesuffix(".0")).isdecimal() and len(digits) < 18:
                values[i] = int(digits)
                continue
            try:
                values[i] = numbers.whole_number(cells[i], self._decimal_comma)
            except ValueError as error:
                self.good[i] = False
                self.note(i, f"bad {what}", f"the {what} {error}")
            if rounded is None and numbers.may_be_rounded(cells[i]):
                rounded = f"line {self.chunk.lines[i]}: {quote(cells[i])}"
        if rounded and not any("lost digits" in text for text in self._notes.warnings):
            self._notes.warn(f"{self._bad.path}, {rounded} may have lost digits in a spreadsheet.")
        return values.clip(-_FAR, _FAR)

    def details(self, start: Ints, end: Ints, stranded: bool) -> Columns:
        """What a record needs besides coordinates."""
        layout, column = self.layout, self.chunk.column
        columns: Columns = {"centre": (start + end) // 2, "minus": np.zeros(len(start), bool)}
        if layout.summit is not None:
            summit = self.whole_numbers(layout.summit, "summit")
            if layout.summit_is_position:
                summit -= start + layout.one_based
            lowest = 0 if layout.summit_is_position else -1
            for i in self.reject((summit < lowest) | (summit > end - start)):
                self.note(
                    i, "bad summit", f"the summit, {column(layout.summit)[i]}, is not in the row"
                )
            columns["centre"] = np.where(summit < 0, columns["centre"], start + summit)
        if stranded and layout.strand is not None:
            cells, is_minus = column(layout.strand), STRANDS | NUMBERED_STRANDS
            for i in self.reject(np.array([cell not in is_minus for cell in cells])):
                self.note(i, "bad strand", f"the strand {quote(cells[i])} is not +, - or .")
            columns["minus"] = np.array([is_minus.get(cell, False) for cell in cells])
        for label, index in layout.labels.items():
            cells = column(index)
            blank = map(numbers.BLANKS.__contains__, map(str.lower, cells))
            for i in self.reject(np.fromiter(blank, bool, len(cells))):
                self.note(i, "empty label", f"the label in column {label} is empty")
            columns[f"label:{label}"] = np.array(cells, TEXT)
        for name, at in (("name", layout.name), ("split", layout.split)):
            if at is not None:
                columns[name] = np.array(column(at), TEXT)
        return columns
