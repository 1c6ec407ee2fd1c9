"""Reads --intervals, a BED-like table or genes, and decides where each row's window is centred."""

from dataclasses import dataclass, field, replace

import numpy as np

from genobeam.arrays import TEXT, Bools, Columns, Ints
from genobeam.errors import InputError, Notes, counted
from genobeam.inputs.bad_rows import BadRow
from genobeam.inputs.bed import read_bed
from genobeam.inputs.bed_layout import ENDS, Anchor, ColumnOptions
from genobeam.inputs.columns import read_splits
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.text import TextFile


@dataclass(frozen=True)
class Rows:
    """A file's usable rows, in its order."""

    path: str
    line: Ints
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
    labels: dict[str, list[str]] = field(default_factory=dict)
    """Each label column as written, in pieces. To save memory, a piece has one cell a line."""
    may_group_with_points: bool = False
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
    if "split" in text:
        text["split"] = read_splits(path, text["split"].tolist(), columns["line"])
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
