"""Recognises and reads BED3 to BED12, narrowPeak and tables with the same columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice, product
from typing import NamedTuple

import numpy as np

from genobeam import limits
from genobeam.arrays import TEXT, Array, Columns, Ints
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs import numbers
from genobeam.inputs.bad_rows import NO_STRAND, PAST_END, UNKNOWN, BadRow, BadRows
from genobeam.inputs.bed_layout import (
    NUMBERED_STRANDS,
    OF_GENES,
    STRANDS,
    BedFormat,
    BedLayout,
    ColumnOptions,
    LayoutFinder,
)
from genobeam.inputs.columns import OR_NONE, has_split_names
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.table import Chunk, TableReader
from genobeam.inputs.text import TextFile
from genobeam.intervals import Spans

_JUDGED_LINES = 20
_MOST_COMMENTS = 100_000
_COMMENT = re.compile(r"#(?!#gff-v)|$")
_CELL = r"[^\t]*\t"
_WORD = r"(?=[^\t]*[^\t\d.eE+ -])[^\t]*\t"
_NUMBER = r'[ "]*\d[\d.eE+]*[ "]*\t'
_GENES = (
    rf'##gff-version|(?!#){_CELL}{_CELL}{_WORD}{_NUMBER}{_NUMBER}{_CELL}"?[-+.?*]"?\t"?[012.]"?\t'
)
_OTHERS = {
    "vcf": rf"##fileformat=VCF|#CHROM\tPOS\tID\tREF|{_CELL}\d+\t(\.|rs\d+)\t[ACGTN]+\t",
    "sam": r"@(HD\tVN|SQ\tSN):",
    "wiggle": r"(fixed|variable)Step\s",
    "fasta": r">[^\t,;]*$",
    "html": r"(?i)\s*<(!doctype|html|\?xml)",
    "bedgraph": r"track.*(?i:type=bedgraph)",
}
_NOT_BED = {
    "vcf": "a VCF. Give it to --variants",
    "genes": "GFF or GTF, which counts from 1. Only --intervals takes one, so make a BED of it",
    "sam": "SAM or a Picard interval list, which count from 1. Convert it to BED",
    "wiggle": "a wiggle track. Convert it to bigWig, and list it in --targets",
    "fasta": "a FASTA. A genome goes after --fasta",
    "html": "a web page (HTML). Download the file itself",
}
_TITLE_LINES = 1000
"""Room for a header and titles in the quick count of rows. The exact count comes later."""
_FAR = 1 << 60
_EVERY_BLANK = frozenset(
    "".join(letters)
    for blank in numbers.BLANKS
    for letters in product(*zip(blank, blank.upper(), strict=True))
)
"""In every letter case, which is quicker than putting each cell in lower case."""


class TableKind(NamedTuple):
    """A file's format, and the line that shows it. Any table of no other format is `bed`."""

    format: str
    line: int


def table_kind(file: TextFile) -> TableKind:
    """Recognises a file. `genes` is GTF or GFF3, which may begin with many comments."""
    lines = islice((line[:10_000] for _, batch in file.lines() for line in batch), _MOST_COMMENTS)
    head, rows = [], 0
    for number, line in enumerate(lines, 1):
        if re.match(_GENES, line):
            return TableKind("genes", number)
        if number <= _JUDGED_LINES:
            head.append(line)
        rows += not _COMMENT.match(line)
        if rows == _JUDGED_LINES:
            break
    for name, pattern in _OTHERS.items():
        for number, line in enumerate(head, 1):
            if re.match(pattern, line):
                return TableKind(name, number)
    return TableKind("bed", 1)


@dataclass(frozen=True)
class Bed:
    """What a BED-like table holds."""

    layout: BedLayout
    columns: Columns
    """Of its usable rows: `line`, `contig`, `start` and `end`. Unless it is a mask, also `minus`
    and, where it has them, `name`, `split` and `summit` (from the row's start, or -1 for none)."""
    labels: dict[str, list[str]]
    """Each label column as written, in pieces. To save memory, a piece has one cell a line."""
    may_group_with_points: bool
    bad: list[BadRow]
    ignored: int
    """The number of a mask's rows that are on contigs that the FASTA lacks."""
    contig_numbers: dict[str, int]
    """For each name in the file; -1 where the FASTA lacks it."""


def read_bed(
    file: TextFile, kind: TableKind, contigs: Contigs, options: ColumnOptions, notes: Notes
) -> Bed | None:
    """Reads a table, or returns None if it has no rows."""
    if kind.format in _NOT_BED and "start" not in options.given:
        where, looks = f"{file.path}, line {kind.line}", _NOT_BED[kind.format]
        raise InputError(f"{where}: this is not BED; it looks like {looks}.")
    most_rows = limits.LINES if options.is_mask else limits.WINDOWS
    counted_rows = file.check_size(most_rows + _TITLE_LINES)
    table = TableReader(file, BedFormat(contigs, options.given))
    chunks = table.chunks()
    if (first := next(chunks, None)) is None:
        return None
    if counted_rows - (first.lines[0] - 1) > most_rows:
        raise file.too_many_rows()
    layout = LayoutFinder(table, first, contigs, options, notes).layout()

    bad, delimiter = BadRows(file.path, options.skip_bad_rows), table.dialect.delimiter
    parser = _ChunkParser(delimiter, layout, options, contigs, bad)
    parts, total = [], 0
    for chunk in chain([first], chunks):
        total += len(chunk.lines)
        parts.append(parser.parse(chunk))
    table.report(notes)
    bad.settle(total, notes, _hint(bad, total, layout, options, contigs))
    if total - bad.count > most_rows:
        raise file.too_many_rows()
    columns = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}

    known = {name: at for name, at in sorted(parser.contig_numbers.items()) if at >= 0}
    contigs.tell_of_spellings(file.path, known, notes)
    notes.record(file.path, **layout.reading())
    texts = chain(map("\n".join, first.columns), *parser.labels.values())
    may_group = bool(parser.labels) and numbers.may_group_with_points(texts, delimiter)
    ignored = total - bad.count - len(columns["line"])
    return Bed(layout, columns, parser.labels, may_group, bad.rows, ignored, parser.contig_numbers)


def read_spans(
    path: str,
    contigs: Contigs,
    notes: Notes,
    skip_bad: bool | None = False,
    widen: int = 0,
    encoding: str | None = None,
    must_apply: bool = True,
    may_be_empty: bool = True,
) -> Spans:
    """Reads regions, such as gaps or peaks. Those on contigs that the FASTA lacks are ignored.

    With `must_apply`, a file that would have no effect, or matches only a stray contig, is refused.
    Without `may_be_empty`, so is a row that covers no base. `skip_bad` is as for `BadRows`.
    """
    file = TextFile(path, encoding, notes)
    options = ColumnOptions(skip_bad_rows=skip_bad, is_mask=True)
    if (bed := read_bed(file, table_kind(file), contigs, options, notes)) is None:
        if must_apply:
            raise InputError(f"{path} has no rows, so it would have no effect. Leave it out.")
        return Spans.union()
    if bed.ignored and must_apply:
        _check_names_match(path, bed, contigs)
        notes.tell(f"{path}: ignored {counted(bed.ignored, 'row')} on contigs the FASTA lacks.")
    found = bed.columns
    if not may_be_empty and len(empty := np.flatnonzero(found["start"] == found["end"])):
        raise InputError(
            f"{path}, line {found['line'][empty[0]]}: the row ends where it starts, so it covers "
            "no base. If the file counts from 1, subtract 1 from every start."
        )
    starts, ends = found["start"] - widen, found["end"] + widen
    return Spans.union(*contigs.on_axis(found["contig"], starts, ends))


def _hint(
    bad: BadRows, total: int, layout: BedLayout, options: ColumnOptions, contigs: Contigs
) -> str:
    """Returns the likely cause of the bad rows, and the flag that settles it."""
    reasons, hints = {row.reason for row in bad.rows}, []
    if PAST_END in reasons:
        hints.append("The rows may be for another assembly than the FASTA.")
    elif UNKNOWN in reasons:
        hints.append(contigs.hint())
    if "bad summit" in reasons:
        hints.append("If that column holds no summits, use --columns summit=none.")
    elif 2 * bad.count > total and options.is_mask:
        hints.append("If the columns are in another order, name them in a header.")
    elif 2 * bad.count > total:
        columns = layout.reading()["columns"]
        hints.append(f"It was read as {columns}. If that is wrong, correct it with --columns.")
    return " ".join(hints)


def _check_names_match(path: str, bed: Bed, contigs: Contigs) -> None:
    """Refuses regions that name contigs in another way, where only chrM or chrX may agree."""
    numbers = bed.contig_numbers
    shared = sorted({number for number in numbers.values() if number >= 0})
    # A name that --aliases lists is known to be a contig that this FASTA does not have.
    unknown = sorted(name for name, at in numbers.items() if at < 0 and name not in contigs.aliases)
    is_mostly_lost = bed.ignored > len(bed.columns["line"])
    if unknown and is_mostly_lost and 2 * contigs.lengths[shared].sum() < contigs.lengths.sum():
        names = f"only {some([contigs.names[at] for at in shared])}" if shared else "no contig"
        raise InputError(
            f"{path} shares {names} with the FASTA, and may be for another assembly: it has "
            f"{some(unknown)}. {contigs.hint()} If the FASTA is a part of that genome, remove the "
            "other contigs' rows, or leave the file out."
        )


class _ChunkParser:
    """Turns chunks of text into typed columns, and gives the rows that it cannot to `bad`."""

    def __init__(
        self,
        delimiter: str,
        layout: BedLayout,
        options: ColumnOptions,
        contigs: Contigs,
        bad: BadRows,
    ) -> None:
        self._delimiter, self._layout, self._options = delimiter, layout, options
        self._contigs, self._bad = contigs, bad
        self.contig_numbers: dict[str, int] = {}
        self.labels: dict[str, list[str]] = {label: [] for label in layout.labels}

    def parse(self, chunk: Chunk) -> Columns:
        """Returns the columns of a chunk's good rows. Their labels are added to `labels`."""
        self._chunk, self._good = chunk, np.ones(len(chunk.lines), bool)
        layout, widths = self._layout, np.array(chunk.widths)
        # Among commas or spaces, a cell too many or too few moves the others into its place.
        may_slip = self._delimiter != "\t" and bool(layout.labels or self._options.uses_strands)
        for i in self._reject(may_slip & (widths > layout.width)):
            self._note(i, "too many columns", f"more than {layout.width} columns; quote its text")
        for i in self._reject(widths <= max(layout.chrom, layout.start, layout.end)):
            cells = quote(" ".join(column[i] for column in chunk.columns).strip())
            self._note(i, "too few columns", f"{cells} is not a contig, a start and an end")
        start = self._whole_numbers(layout.start, "start") - layout.one_based
        end = self._whole_numbers(layout.end, "end")
        for i in self._reject(end < start):
            self._note(i, "end before start", f"the end, {end[i]}, is before the start, {start[i]}")
        for i in self._reject((start < 0) & (end <= 0)):
            self._note(i, "before the contig's start", f"the end, {end[i]}, is not positive")
        for i in self._reject(layout.one_based & (start == -1)):
            why = "--one-based says" if self._options.one_based else "the table shows"
            self._note(i, "bad start", f"the start is 0, though {why} that 1 is first")
        contig = self._contig(start, end)
        columns = {"line": np.array(chunk.lines), "contig": contig, "start": start, "end": end}
        if layout.summits.column is not None:
            columns["summit"] = self._summits(layout.summits.column, start, end)
        if not self._options.is_mask:
            columns["minus"] = self._minus()
        for name, at in (("name", layout.name), ("split", layout.split)):
            if at is not None:
                columns[name] = np.array(chunk.column(at), TEXT)
        labels = {label: self._label(label, at) for label, at in layout.labels.items()}
        if may_slip and self._delimiter == " ":
            for i in self._reject(widths < layout.width):
                self._note(i, "too few columns", f"fewer than {layout.width} columns; use tabs")
        for at in layout.unused:
            if has_split_names(chunk.column(at)):
                raise InputError(
                    f"{self._bad.path}: column {at + 1} names splits, but not in its first rows. "
                    f"Every row must say train, valid, test or foldN. {OR_NONE}"
                )
        if not self._good.all():
            columns = {name: column[self._good] for name, column in columns.items()}
            good = self._good.tolist()
            labels = {label: list(compress(cells, good)) for label, cells in labels.items()}
        for label, kept in labels.items():
            if kept:
                self.labels[label].append("\n".join(kept))
        return columns

    def _reject(self, failing: Array) -> list[int]:
        """Marks rows as not good, and returns those that were good until now."""
        rejected: list[int] = np.flatnonzero(failing & self._good).tolist()
        self._good[rejected] = False
        return rejected

    def _note(self, i: int, reason: str, detail: str) -> None:
        at = (self._layout.chrom, self._layout.start, self._layout.end)
        chrom, start, end = (self._chunk.column(index)[i][:200] for index in at)
        self._bad.add(BadRow(self._chunk.lines[i], chrom, start, end, reason, detail))

    def _whole_numbers(self, index: int, what: str) -> Ints:
        cells, decimal_comma = self._chunk.column(index), self._delimiter == ";"
        try:
            return np.fromiter(map(int, cells), np.int64, len(cells)).clip(-_FAR, _FAR)
        except (ValueError, OverflowError):
            values = np.zeros(len(cells), np.int64)
        for i in np.flatnonzero(self._good).tolist():
            if (digits := cells[i].removesuffix(".0")).isdecimal() and len(digits) < 18:
                values[i] = int(digits)
                continue
            try:
                values[i] = numbers.whole_number(cells[i], decimal_comma)
            except ValueError as error:
                self._good[i] = False
                self._note(i, f"bad {what}", f"the {what} {error}")
        return values.clip(-_FAR, _FAR)

    def _contig(self, start: Ints, end: Ints) -> Ints:
        names, found = self._chunk.column(self._layout.chrom), self.contig_numbers
        for name in set(names).difference(found):
            index = self._contigs.find(name)
            found[name] = -1 if index is None else index
        contig = np.fromiter(map(found.__getitem__, names), np.int64, len(names))
        for i in self._reject(contig < 0):
            if not self._options.is_mask:
                self._note(i, UNKNOWN, f"the FASTA has no contig {quote(names[i])}")
        lengths = self._contigs.lengths[contig]
        for i in self._reject((start >= lengths) & (end > lengths)):
            detail = f"{names[i]}:{start[i]}-{end[i]} is past the contig's end, {lengths[i]}"
            self._note(i, PAST_END, detail)
        return contig

    def _summits(self, index: int, start: Ints, end: Ints) -> Ints:
        offset, cells = self._whole_numbers(index, "summit"), self._chunk.column(index)
        lowest = -1  # which means none
        if self._layout.summits.are_positions:
            offset, lowest = offset - start - self._layout.one_based, 0
        for i in self._reject((offset < lowest) | (offset > end - start)):
            self._note(i, "bad summit", f"the summit, {cells[i]}, is not in the row")
        return offset

    def _minus(self) -> Array:
        if not self._options.uses_strands or self._layout.strand is None:
            return np.zeros(len(self._good), bool)
        cells, is_minus = self._chunk.column(self._layout.strand), STRANDS | NUMBERED_STRANDS
        for i in self._reject(np.array([cell not in is_minus for cell in cells])):
            self._note(i, "bad strand", f"the strand {quote(cells[i])} is not +, - or .")
        if (anchor := self._options.anchor) in OF_GENES:
            for i in self._reject(np.array([cell in (".", "*") for cell in cells])):
                self._note(i, NO_STRAND, f"it has no strand, which --anchor {anchor} needs")
        return np.array([is_minus.get(cell, False) for cell in cells])

    def _label(self, label: str, index: int) -> Sequence[str]:
        cells = self._chunk.column(index)
        if _EVERY_BLANK.isdisjoint(cells):
            return cells
        for i in self._reject(np.array([cell in _EVERY_BLANK for cell in cells])):
            self._note(i, "empty label", f"the label in column {label} is empty")
        return cells
