"""Reads --intervals and other BED-like tables, and decides where each row is centred."""

from dataclasses import dataclass, replace

import numpy as np

from genobeam import limits
from genobeam.arrays import TEXT, Array, Bools, Columns, Ints
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs import bed_layout
from genobeam.inputs.bad_rows import NO_STRAND, PAST_END, UNKNOWN, BadRow
from genobeam.inputs.bed_layout import (
    ENDS,
    Anchor,
    BedFormat,
    BedLayout,
    ColumnOptions,
    LayoutFinder,
)
from genobeam.inputs.contigs import Contigs, full_name
from genobeam.inputs.rows import LabelledRows, OpenTable, RowParser, open_table
from genobeam.inputs.text import TextFile
from genobeam.intervals import Spans


@dataclass(frozen=True)
class Rows(LabelledRows):
    """A file's usable rows, in its order."""

    contig: Ints
    start: Ints
    end: Ints
    minus: Bools
    """Whether each window is to be stored on the minus strand."""
    anchor: Ints
    """The base on which each window is centred."""
    anchor_between_bases: Bools
    """Whether the centre lies just before that base instead, as in a row of even length."""
    text: Columns
    """`name` as written, and `split` in genobeam's spelling, where the file has them."""
    bad: list[BadRow]
    are_genes: bool = False


def read_rows(file: TextFile, contigs: Contigs, notes: Notes, options: ColumnOptions) -> Rows:
    """Reads the rows that are to become records.

    With --columns for its start, an annotation is read as any table, with a row for each line.
    """
    if file.kind.format == "genes" and "start" not in options.given:
        rows = _gene_rows(file, contigs, notes, options)
    else:
        rows = _bed_rows(file, contigs, notes, options)
    if options.anchor in ENDS:
        notes.record(file.path, centre=f"the {options.anchor} of each row, by its strand")
    if not options.stranded and (count := int(rows.minus.sum())):
        notes.tell(
            f"{file.path} has {counted(count, 'row')} on the minus strand, but every window is "
            "stored on the plus strand. To turn them with their rows, add --stranded."
        )
        rows = replace(rows, minus=np.zeros_like(rows.minus))
    return rows


def _bed_rows(file: TextFile, contigs: Contigs, notes: Notes, options: ColumnOptions) -> Rows:
    path, given = file.path, options.given
    for flag, value in (("--level", options.level), ("--where", options.where)):
        if value:
            raise InputError(f"{flag} has no effect, since {path} is not read as genes.")
    if file.kind.format == "bedgraph" and not options.label_column and "start" not in given:
        notes.warn(
            "bedgraph-as-rows",
            f"{path} is a bedGraph, and each of its runs becomes a record. To predict its "
            "values, give it to --targets, or give --label-column 4.",
        )
    if file.kind.format == "genes" and options.one_based is None:
        options = replace(options, one_based=True)
    if (bed := read_bed(file, contigs, options, notes)) is None:
        raise InputError(f"{path} has no rows. Each needs a contig, a start and an end.")

    columns, summit = bed.columns, bed.layout.summit
    notes.record(path, centre="the midpoint")
    if summit is not None:
        how = "along the contig" if bed.layout.summits_are_positions else "from the row's start"
        notes.record(path, centre=f"the summit in column {summit + 1}, counted {how}")
        if not given.keys() & {"summit", "abs_summit"}:
            notes.tell(
                f"{path}: windows are centred on the summits in column {summit + 1}. "
                "For midpoints, use --columns summit=none."
            )
    text: Columns = {name: columns[name] for name in ("name", "split") if name in columns}
    _warn_of_overruns(path, columns, contigs, notes)
    line, contig, start, end, minus = (
        columns[name] for name in ("line", "contig", "start", "end", "minus")
    )
    anchors = _anchors(path, columns, options.anchor)
    rows = Rows(path, line, contig, start, end, minus, *anchors, text, bed.bad.rows)
    return replace(rows, labels=bed.labels, may_group_with_points=bed.may_group_with_points)


def _warn_of_overruns(path: str, columns: Columns, contigs: Contigs, notes: Notes) -> None:
    """Warns of rows that lie mostly outside their contigs. To overhang one is ordinary."""
    (centre, _), lengths = _anchors(path, columns, None), contigs.lengths[columns["contig"]]
    if len(outside := np.flatnonzero((centre < 0) | (centre > lengths))):
        notes.warn(
            "rows-outside-contig",
            f"{path}, line {columns['line'][outside[0]]}: the row's centre is outside its contig "
            f"({counted(len(outside), 'such row')}). The rows may be for another assembly than "
            "the FASTA.",
        )


def _gene_rows(file: TextFile, contigs: Contigs, notes: Notes, options: ColumnOptions) -> Rows:
    from genobeam.inputs.genes import read_genes  # it needs Arrow, which is slow to import

    path = file.path
    if set(options.columns) - {"split=none"} or options.one_based or options.label_column:
        raise InputError(
            f"{path} is read as genes, so --columns, --one-based and --label-column do not apply "
            "to it. For labels, give --label-table."
        )
    level, anchor = options.level or "gene", options.anchor or "centre"
    found = read_genes(file, contigs, notes, level, options.where, options.skip_bad_rows, anchor)
    notes.record(path, centre="the midpoint")
    line, contig, start, end = np.array(
        [(gene.line, gene.contig, gene.start, gene.end) for gene in found.genes], np.int64
    ).T
    minus = np.array([gene.strand == "-" for gene in found.genes])
    columns = {"start": start, "end": end, "minus": minus}
    base, is_between = _anchors(path, columns, anchor)
    lengths = contigs.lengths[contig]
    is_past_origin = np.isin(contig, found.circular) & (base >= lengths)
    base = np.where(is_past_origin, base - lengths, base)
    text: Columns = {"name": np.array([gene.id for gene in found.genes], TEXT)}
    return Rows(
        path, line, contig, start, end, minus, base, is_between, text, found.bad, are_genes=True
    )


def _anchors(path: str, columns: Columns, anchor: Anchor | None) -> tuple[Ints, Bools]:
    """Returns the base on which each window is centred, and whether it is centred just before it.

    That is the row's first or last base along its strand if --anchor says so, or else its summit
    if it has one, or else its midpoint.
    """
    start, end = columns["start"], columns["end"]
    if anchor in ENDS:
        is_left = columns["minus"] != (anchor in ("start", "tss"))
        return np.where(is_left, start, np.maximum(end - 1, start)), np.zeros(len(start), bool)
    middle, is_even = (start + end) // 2, (end - start) % 2 == 0
    if "summit" in columns:
        has_summit = columns["summit"] >= 0
        return np.where(has_summit, start + columns["summit"], middle), is_even & ~has_summit
    if anchor == "summit":
        raise InputError(
            f"--anchor summit: {path} has no summits. Give their column with --columns "
            "summit=NUMBER, or choose another anchor."
        )
    return middle, is_even


_NOT_BED = {
    "vcf": "a VCF. Give it to --variants",
    "genes": "GFF or GTF, which counts from 1. Only --intervals takes one, so make a BED of it",
    "sam": "SAM or a Picard interval list, which count from 1. Convert it to BED",
    "wiggle": "a wiggle track. Convert it to bigWig, and list it in --targets",
    "fasta": "a FASTA. A genome goes after --fasta",
    "html": "a web page (HTML). Download the file itself",
}


def read_bed(
    file: TextFile, contigs: Contigs, options: ColumnOptions, notes: Notes
) -> "Bed | None":
    """Reads a table, or returns None if it has no rows."""
    if file.kind.format in _NOT_BED and "start" not in options.given:
        where, looks = f"{file.path}, line {file.kind.line}", _NOT_BED[file.kind.format]
        raise InputError(f"{where}: this is not BED; it looks like {looks}.")
    most_rows = limits.LINES if options.is_mask else limits.WINDOWS
    if (table := open_table(file, BedFormat(contigs, options.given), most_rows)) is None:
        return None
    bed = Bed(table, contigs, options, notes)
    bed.read(notes)
    contigs.tell_of_spellings(file.path, dict(sorted(bed.contig_numbers.items())), notes)
    return bed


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
    if (bed := read_bed(file, contigs, options, notes)) is None:
        if must_apply:
            raise InputError(f"{path} has no rows, so it would have no effect. Leave it out.")
        return Spans.union()
    found = bed.columns
    if must_apply and (ignored := bed.total - bed.bad.count - len(found["line"])):
        if ignored > len(found["line"]):
            _check_names_match(path, bed.contig_numbers, contigs)
        notes.tell(f"{path}: ignored {counted(ignored, 'row')} on contigs the FASTA lacks.")
    if not may_be_empty and len(empty := np.flatnonzero(found["start"] == found["end"])):
        raise InputError(
            f"{path}, line {found['line'][empty[0]]}: the row ends where it starts, so it covers "
            "no base. If the file counts from 1, subtract 1 from every start."
        )
    starts, ends = found["start"] - widen, found["end"] + widen
    return Spans.union(*contigs.on_axis(found["contig"], starts, ends))


def _check_names_match(path: str, found: dict[str, int], contigs: Contigs) -> None:
    """Refuses regions that name contigs in another way, where only chrM or chrX may agree."""
    shared = sorted(set(found.values()) - {-1})
    # A name that --aliases lists is known to be a contig that this FASTA does not have.
    unknown = sorted(name for name, at in found.items() if at < 0 and name not in contigs.aliases)
    if unknown and 2 * contigs.lengths[shared].sum() < contigs.lengths.sum():
        names = f"only {some([contigs.names[at] for at in shared])}" if shared else "no contig"
        raise InputError(
            f"{path} shares {names} with the FASTA, and may be for another assembly: it has "
            f"{some(unknown)}. {contigs.hint()} If the FASTA is a part of that genome, remove the "
            "other contigs' rows, or leave the file out."
        )


class Bed(RowParser[BedLayout, ColumnOptions]):
    """Parses a BED-like table.

    Its own columns are `contig`, `start` and `end`. Unless it is a mask, it also has `minus` and
    any `summit` (from the row's start, or -1 for none).
    """

    def __init__(
        self, table: OpenTable, contigs: Contigs, options: ColumnOptions, notes: Notes
    ) -> None:
        layout = LayoutFinder(table.reader, table.first, contigs, options, notes).layout()
        super().__init__(table, layout, options)
        self.contigs = contigs
        self._genome = table.reader.position("genome") if contigs.genomes else None
        self.contig_numbers: dict[str, int] = {}
        """For each name in the file; -1 where the FASTA lacks it."""

    @property
    def _needs_every_column(self) -> bool:
        return bool(self.layout.labels) or self.options.uses_strands

    def _hint(self) -> str:
        hint = super()._hint()
        if any(row.reason == "bad summit" for row in self.bad.rows):
            hint = "If that column holds no summits, use --columns summit=none."
        elif hint and self.options.is_mask:
            hint = "If the columns are in another order, name them in a header."
        return f"{self.bad.assembly_hint(self.contigs)} {hint}".strip()

    def _places(self, widths: Ints) -> Columns:
        columns = self._coordinates(widths)
        if self.layout.summit is not None:
            columns["summit"] = self._summits(self.layout.summit, columns["start"], columns["end"])
        if not self.options.is_mask:
            columns["minus"] = self._minus()
        return columns

    def _coordinates(self, widths: Ints) -> Columns:
        layout = self.layout
        for row in self._failing(widths <= max(layout.chrom, layout.start, layout.end)):
            cells = quote(" ".join(column[row] for column in self._chunk.columns).strip())
            self._set_aside(row, "too few columns", f"{cells} is not a contig, a start and an end")
        start = self._whole_numbers(layout.start, "start") - layout.one_based
        end = self._whole_numbers(layout.end, "end")
        for row in self._failing(end < start):
            detail = f"the end, {end[row]}, is before the start, {start[row]}"
            self._set_aside(row, "end before start", detail)
        for row in self._failing((start < 0) & (end <= 0)):
            detail = f"the end, {end[row]}, is not positive"
            self._set_aside(row, "before the contig's start", detail)
        for row in self._failing(layout.one_based & (start == -1)):
            why = "--one-based says" if self.options.one_based else "the table shows"
            self._set_aside(row, "bad start", f"the start is 0, though {why} that 1 is first")

        names, found = self._chunk.column(layout.chrom), self.contig_numbers
        if self._genome is not None:
            names = list(map(full_name, self._chunk.column(self._genome), names))
        for name in set(names).difference(found):
            found[name] = -1 if (index := self.contigs.find(name)) is None else index
        contig = np.fromiter(map(found.__getitem__, names), np.int64, len(names))
        if self.options.is_mask:
            self._good &= contig >= 0
        for row in self._failing(contig < 0):
            self._set_aside(row, UNKNOWN, f"the FASTA has no contig {quote(names[row])}")
        lengths = self.contigs.lengths[contig]
        for row in self._failing((start >= lengths) & (end > lengths)):
            place = f"{names[row]}:{start[row]}-{end[row]}"
            self._set_aside(row, PAST_END, f"{place} is past the contig's end, {lengths[row]}")
        return {"contig": contig, "start": start, "end": end}

    def _summits(self, index: int, start: Ints, end: Ints) -> Ints:
        offset, cells = self._whole_numbers(index, "summit"), self._chunk.column(index)
        lowest = -1  # which means none
        if self.layout.summits_are_positions:
            offset, lowest = offset - start - self.layout.one_based, 0
        for row in self._failing((offset < lowest) | (offset > end - start)):
            self._set_aside(row, "bad summit", f"the summit, {cells[row]}, is not in the row")
        return offset

    def _minus(self) -> Array:
        if not self.options.uses_strands or self.layout.strand is None:
            return np.zeros(len(self._good), bool)
        cells = self._chunk.column(self.layout.strand)
        is_minus = bed_layout.STRANDS | bed_layout.NUMBERED_STRANDS
        for row in self._failing([cell not in is_minus for cell in cells]):
            self._set_aside(row, "bad strand", f"the strand {quote(cells[row])} is not +, - or .")
        if (anchor := self.options.anchor) in bed_layout.OF_GENES:
            for row in self._failing([cell in (".", "*") for cell in cells]):
                self._set_aside(row, NO_STRAND, f"it has no strand, which --anchor {anchor} needs")
        return np.array([is_minus.get(cell, False) for cell in cells])
