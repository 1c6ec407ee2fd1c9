"""Reads BED3 to BED12, narrowPeak and tables with the same columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from genobeam.core import limits
from genobeam.core.arrays import Bools, Columns, Ints
from genobeam.core.notes import Notes
from genobeam.core.spans import Spans
from genobeam.errors import InputError, counted, some
from genobeam.inputs.bad_rows import BadRow, BadRows
from genobeam.inputs.bed_chunk import PAST_END, UNKNOWN, ChunkParser
from genobeam.inputs.bed_layout import Layout, LayoutFinder, Wishes
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.headers import open_table
from genobeam.inputs.numbers import may_group_with_points
from genobeam.inputs.other_formats import check_is_bed, is_annotation
from genobeam.inputs.split_columns import read_splits
from genobeam.inputs.table import DELIMITERS
from genobeam.inputs.text import TextFile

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
    wishes = Wishes.of(columns, labels, stranded, one_based)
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
    reader = _Reader(path, contigs, notes, Wishes({}, is_mask=True), skip_bad, encoding)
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
        wishes: Wishes,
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

    def read(self) -> Layout | None:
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

    def _hint(self, total: int, layout: Layout) -> str:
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
            f"{rows.path}, line {rows.line[outside[0]]}: the row's centre is outside its contig "
            f"({counted(len(outside), 'such row')}). The rows may be for another assembly than "
            "the FASTA."
        )
