"""Turns the cells of a BED-like table into numbers, and sets its bad rows aside."""

from collections.abc import Sequence
from itertools import compress, product

import numpy as np

from genobeam.core.arrays import TEXT, Array, Columns, Ints
from genobeam.errors import InputError, quote
from genobeam.inputs import numbers
from genobeam.inputs.bad_rows import BadRow, BadRows
from genobeam.inputs.bed_layout import NUMBERED_STRANDS, STRANDS, Layout, Wishes
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.split_columns import OR_NONE, has_split_names
from genobeam.inputs.table import Chunk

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
        layout: Layout,
        wishes: Wishes,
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
