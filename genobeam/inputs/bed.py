"""Reads BED3 to BED12, narrowPeak and tables with the same columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, islice, product

import numpy as np

from genobeam import limits
from genobeam.arrays import TEXT, Array, Bools, Columns, Ints
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs import numbers
from genobeam.inputs.bed_layout import (
    NUMBERED_STRANDS,
    STRANDS,
    BedLayout,
    ColumnOptions,
    LayoutFinder,
)
from genobeam.inputs.columns import OR_NONE, has_split_names, open_table, read_splits
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.numbers import may_group_with_points
from genobeam.inputs.table import DELIMITERS, BadRow, BadRows, Chunk
from genobeam.inputs.text import TextFile
from genobeam.intervals import Spans

_MOST_COMMENTS = 100_000
_CELL = r"[^\t]*\t"
_WORD = r"(?=[^\t]*[^\t\d.eE+ -])[^\t]*\t"
_NUMBER = r'[ "]*\d[\d.eE+]*[ "]*\t'
_ANNOTATION = (
    rf'##gff-version|(?!#){_CELL}{_CELL}{_WORD}{_NUMBER}{_NUMBER}{_CELL}"?[-+.?*]"?\t"?[012.]"?\t'
)
_FORMATS = {
    rf"##fileformat=VCF|#CHROM\tPOS\tID\tREF|{_CELL}\d+\t(\.|rs\d+)\t[ACGTN]+\t": (
        "a VCF. Give it to --variants"
    ),
    _ANNOTATION: (
        "GFF or GTF, which counts from 1. Only --intervals takes one, so make a BED of it"
    ),
    r"@(HD\tVN|SQ\tSN):": ("SAM or a Picard interval list, which count from 1. Convert it to BED"),
    r"(fixed|variable)Step\s": "a wiggle track. Convert it to bigWig, and list it in --targets",
    r">[^\t,;]*$": "a FASTA. A genome goes after --fasta",
    r"(?i:\s*<(!doctype|html|\?xml))": "a web page (HTML). Download the file itself",
}


def is_annotation(file: TextFile) -> bool:
    """Whether a file is GTF or GFF3, by its first lines that are not comments."""
    lines = (line[:10_000] for _, batch in file.lines() for line in batch)
    rows = (line for line in islice(lines, _MOST_COMMENTS) if not re.match(r"#(?!#gff-v)|$", line))
    return any(re.match(_ANNOTATION, line) for line in islice(rows, 20))


def check_is_bed(file: TextFile, notes: Notes, values_unused: bool) -> None:
    """Judges by the first lines.

    Args:
        file: The table.
        notes: Hears of a bedGraph, which is a BED but is seldom meant as one.
        values_unused: The rows are to become records, with no label.
    """
    path = file.path
    _, lines = next(file.lines(), (1, []))
    for number, line in enumerate(lines[:20], 1):
        for pattern, kind in _FORMATS.items():
            if re.match(pattern, line[:10_000]):
                raise InputError(f"{path}, line {number}: this is not BED; it looks like {kind}.")
        if values_unused and line.startswith("track") and "type=bedgraph" in line.lower():
            notes.warn(
                "bedgraph-as-rows",
                f"{path} is a bedGraph, and each of its runs becomes a record. To predict its "
                "values, give it to --targets, or give --label-column 4.",
            )


UNKNOWN, PAST_END = "unknown contig", "past the contig's end"
NO_STRAND = "no strand"
_FAR = 1 << 60
_EVERY_BLANK = frozenset(
    "".join(letters)
    for blank in numbers.BLANKS
    for letters in product(*zip(blank, blank.upper(), strict=True))
)
"""In every letter case, which is quicker than putting each cell in lower case."""


class ChunkParser:
    def __init__(
        self,
        delimiter: str,
        layout: BedLayout,
        wishes: ColumnOptions,
        contigs: Contigs,
        bad: BadRows,
    ) -> None:
        self._delimiter, self._layout, self._wishes = delimiter, layout, wishes
        self._contigs, self._bad = contigs, bad
        self.contig_numbers: dict[str, int] = {}
        self.labels: dict[str, list[str]] = {label: [] for label in layout.labels}

    def parse(self, chunk: Chunk) -> Columns:
        """The columns of a chunk's good rows. Their labels are added to `labels`."""
        self._chunk, self._good = chunk, np.ones(len(chunk.lines), bool)
        layout, widths = self._layout, np.array(chunk.widths)
        # Among commas or spaces, a cell too many or too few moves the others into its place.
        may_slip = self._delimiter != "\t" and bool(layout.labels or self._wishes.stranded)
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
            why = "--one-based says" if self._wishes.one_based else "the table shows"
            self._note(i, "bad start", f"the start is 0, though {why} that 1 is first")
        contig = self._contig(start, end)
        columns = {"line": np.array(chunk.lines), "contig": contig, "start": start, "end": end}
        if not self._wishes.is_mask:
            columns |= {"twice_centre": self._twice_centre(start, end), "minus": self._minus()}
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
            if not self._wishes.is_mask:
                self._note(i, UNKNOWN, f"the FASTA has no contig {quote(names[i])}")
        lengths = self._contigs.lengths[contig]
        for i in self._reject((start >= lengths) & (end > lengths)):
            detail = f"{names[i]}:{start[i]}-{end[i]} is past the contig's end, {lengths[i]}"
            self._note(i, PAST_END, detail)
        return contig

    def _twice_centre(self, start: Ints, end: Ints) -> Ints:
        summits = self._layout.summits
        if summits.column is None:
            return start + end
        offset = self._whole_numbers(summits.column, "summit")
        cells = self._chunk.column(summits.column)
        lowest = -1  # which means none
        if summits.are_positions:
            offset, lowest = offset - start - self._layout.one_based, 0
        for i in self._reject((offset < lowest) | (offset > end - start)):
            self._note(i, "bad summit", f"the summit, {cells[i]}, is not in the row")
        return np.where(offset < 0, start + end, 2 * (start + offset) + 1)

    def _minus(self) -> Array:
        if not self._wishes.stranded or self._layout.strand is None:
            return np.zeros(len(self._good), bool)
        cells, is_minus = self._chunk.column(self._layout.strand), STRANDS | NUMBERED_STRANDS
        for i in self._reject(np.array([cell not in is_minus for cell in cells])):
            self._note(i, "bad strand", f"the strand {quote(cells[i])} is not +, - or .")
        if flag := self._wishes.every_strand_needed_by:
            for i in self._reject(np.array([cell in (".", "*") for cell in cells])):
                self._note(i, NO_STRAND, f"it has no strand, which {flag} needs")
        return np.array([is_minus.get(cell, False) for cell in cells])

    def _label(self, label: str, index: int) -> Sequence[str]:
        cells = self._chunk.column(index)
        if _EVERY_BLANK.isdisjoint(cells):
            return cells
        for i in self._reject(np.array([cell in _EVERY_BLANK for cell in cells])):
            self._note(i, "empty label", f"the label in column {label} is empty")
        return cells


_TITLE_LINES = 1000
"""Room for a header and titles in the quick count of rows. The exact count comes later."""


@dataclass(frozen=True)
class BedRows:
    """A file's usable rows, in its order."""

    path: str
    line: Ints
    contig: Ints
    start: Ints
    end: Ints
    twice_centre: Ints
    """The middle of each row, or of its summit's base, in half bases."""
    minus: Bools
    text: Columns
    """`name` as written, and `split` in genobeam's spelling, where the file has them."""
    labels: dict[str, list[str]]
    """Each label column as written, in pieces. To save memory, a piece has one cell a line."""
    bad: list[BadRow]
    has_summits: bool = False
    may_group_with_points: bool = False
    circular: Sequence[int] = ()
    """The contigs on which a row may run past the end, and on from the start."""

    @property
    def centre(self) -> Ints:
        return self.twice_centre // 2


def read_rows(
    path: str,
    contigs: Contigs,
    notes: Notes,
    labels: Sequence[str] = (),
    stranded: bool = False,
    skip_bad: bool = False,
    columns: Sequence[str] = (),
    one_based: bool | None = None,
    encoding: str | None = None,
    strand_needed_by: str = "--stranded",
    every_strand_needed_by: str = "",
) -> BedRows:
    """Reads rows that are to become records. The arguments are the options of `build`.

    With `stranded` and no flag in `strand_needed_by`, a file with no strands is all on +. With a
    flag in `every_strand_needed_by`, a row whose strand is `.` is bad.
    """
    wishes = ColumnOptions.of(columns, labels, stranded, one_based)
    wishes = replace(
        wishes, strand_needed_by=strand_needed_by, every_strand_needed_by=every_strand_needed_by
    )
    if one_based is None and "start" in wishes.columns and is_annotation(TextFile(path, encoding)):
        wishes = replace(wishes, one_based=True)
    reader = _Reader(path, contigs, notes, wishes, skip_bad, encoding)
    if (layout := reader.read()) is None:
        raise InputError(f"{path} has no rows. Each needs a contig, a start and an end.")
    found = reader.columns
    if len(found["line"]) > limits.WINDOWS:
        raise TextFile(path).too_many_rows()
    notes.record(path, **layout.reading(), centre=str(layout.summits))
    if layout.summits.column is not None and not wishes.columns.keys() & {"summit", "abs_summit"}:
        notes.tell(
            f"{path}: windows are centred on the summits in column {layout.summits.column + 1}. "
            "For midpoints, use --columns summit=none."
        )
    text: Columns = {name: found.pop(name) for name in ("name", "split") if name in found}
    if "split" in text:
        text["split"] = read_splits(path, text["split"].tolist(), found["line"])
    rows = BedRows(
        path,
        **found,
        text=text,
        labels=reader.labels,
        bad=reader.bad.rows,
        has_summits=layout.summits.column is not None,
        may_group_with_points=reader.may_group_with_points,
        circular=(),
    )
    _warn_of_overruns(rows, contigs, notes)
    return rows


def read_spans(
    path: str,
    contigs: Contigs,
    notes: Notes,
    skip_bad: bool = False,
    widen: int = 0,
    encoding: str | None = None,
    must_apply: bool = True,
    may_be_empty: bool = True,
) -> Spans:
    """Reads regions, such as gaps or peaks. Those on contigs that the FASTA lacks are ignored.

    With `must_apply`, a file that would have no effect, or matches only a stray contig, is refused.
    Without `may_be_empty`, so is a row that covers no base.
    """
    reader = _Reader(path, contigs, notes, ColumnOptions({}, is_mask=True), skip_bad, encoding)
    if (layout := reader.read()) is None:
        if must_apply:
            raise InputError(f"{path} has no rows, so it would have no effect. Leave it out.")
        return Spans.union()
    notes.record(path, **layout.reading())
    if reader.ignored and must_apply:
        _check_names_match(path, reader, contigs)
        notes.tell(f"{path}: ignored {counted(reader.ignored, 'row')} on contigs the FASTA lacks.")
    found = reader.columns
    if not may_be_empty and len(empty := np.flatnonzero(found["start"] == found["end"])):
        raise InputError(
            f"{path}, line {found['line'][empty[0]]}: the row ends where it starts, so it covers "
            "no base. If the file counts from 1, subtract 1 from every start."
        )
    starts, ends = found["start"] - widen, found["end"] + widen
    return Spans.union(*contigs.on_axis(found["contig"], starts, ends))


class _Reader:
    def __init__(
        self,
        path: str,
        contigs: Contigs,
        notes: Notes,
        wishes: ColumnOptions,
        skip_bad: bool,
        encoding: str | None,
    ) -> None:
        self._contigs, self._notes, self._wishes = contigs, notes, wishes
        file = TextFile(path, encoding)
        self._rows = file.check_size(None if wishes.is_mask else limits.WINDOWS + _TITLE_LINES)
        if "start" not in wishes.columns:
            check_is_bed(file, notes, values_unused=not (wishes.is_mask or wishes.labels))
        self._table = open_table(path, self._is_contig, wishes.columns, encoding, notes)
        self.bad, self.ignored = BadRows(path, skip_bad), 0
        self.contig_numbers: dict[str, int] = {}
        """For each name in the file; -1 where the FASTA lacks it."""
        self.columns: Columns = {}
        self.labels: dict[str, list[str]] = {}
        self.may_group_with_points = False

    def read(self) -> BedLayout | None:
        """Reads all rows, and returns their layout if there are any."""
        table, notes, chunks = self._table, self._notes, self._table.chunks()
        if (first := next(chunks, None)) is None:
            return None
        lines_above = first.lines[0] - 1
        if self._rows - lines_above > limits.WINDOWS and not self._wishes.is_mask:
            raise TextFile(table.path).too_many_rows()
        layout = LayoutFinder(table, first, self._is_contig, self._wishes, notes).layout()
        parser = ChunkParser(table.delimiter, layout, self._wishes, self._contigs, self.bad)
        parts, total = [], 0
        for chunk in chain([first], chunks):
            total += len(chunk.lines)
            parts.append(parser.parse(chunk))
        self.bad.settle(total, notes, self._hint(total, layout))
        for name in list(parts[0]):
            self.columns[name] = np.concatenate([part.pop(name) for part in parts])
        self.labels, self.contig_numbers = parser.labels, parser.contig_numbers
        if self.labels:
            texts = chain(map("\n".join, first.columns), *self.labels.values())
            self.may_group_with_points = may_group_with_points(texts, table.delimiter)
        self.ignored = total - self.bad.count - len(self.columns["line"])
        known = {name: at for name, at in sorted(self.contig_numbers.items()) if at >= 0}
        self._contigs.tell_of_spellings(table.path, known, notes)
        table.tell_of_omissions(notes)
        header = "yes" if table.header else "no"
        notes.record(table.path, delimiter=DELIMITERS[table.delimiter], header=header)
        return layout

    def _is_contig(self, name: str) -> bool:
        return self._contigs.find(name) is not None

    def _hint(self, total: int, layout: BedLayout) -> str:
        """The likely cause of the bad rows, and the flag that settles it."""
        reasons, hints = {row.reason for row in self.bad.rows}, []
        if PAST_END in reasons:
            hints.append("The rows may be for another assembly than the FASTA.")
        elif UNKNOWN in reasons:
            hints.append(self._contigs.hint())
        if "bad summit" in reasons:
            hints.append("If that column holds no summits, use --columns summit=none.")
        elif 2 * self.bad.count > total and self._wishes.is_mask:
            hints.append("If the columns are in another order, name them in a header.")
        elif 2 * self.bad.count > total:
            columns = layout.reading()["columns"]
            hints.append(f"It was read as {columns}. If that is wrong, correct it with --columns.")
        return " ".join(hints)


def _check_names_match(path: str, reader: _Reader, contigs: Contigs) -> None:
    """Refuses regions that name contigs in another way, where only chrM or chrX may agree."""
    numbers = reader.contig_numbers
    shared = sorted({number for number in numbers.values() if number >= 0})
    # A name that --aliases lists is known to be a contig that this FASTA does not have.
    unknown = sorted(name for name, at in numbers.items() if at < 0 and name not in contigs.aliases)
    is_mostly_lost = reader.ignored > len(reader.columns["line"])
    if unknown and is_mostly_lost and 2 * contigs.lengths[shared].sum() < contigs.lengths.sum():
        names = f"only {some([contigs.names[at] for at in shared])}" if shared else "no contig"
        raise InputError(
            f"{path} shares {names} with the FASTA, and may be for another assembly: it has "
            f"{some(unknown)}. {contigs.hint()} If the FASTA is a part of that genome, remove the "
            "other contigs' rows, or leave the file out."
        )


def _warn_of_overruns(rows: BedRows, contigs: Contigs, notes: Notes) -> None:
    """A row may overhang its contig, but one that is mostly outside it is surprising."""
    centre, lengths = rows.centre, contigs.lengths[rows.contig]
    if len(outside := np.flatnonzero((centre < 0) | (centre > lengths))):
        notes.warn(
            "rows-outside-contig",
            f"{rows.path}, line {rows.line[outside[0]]}: the row's centre is outside its contig "
            f"({counted(len(outside), 'such row')}). The rows may be for another assembly than "
            "the FASTA.",
        )
