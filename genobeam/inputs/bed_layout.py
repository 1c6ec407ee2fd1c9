"""Works out which column of a BED-like table is which."""

from collections.abc import Sequence
from dataclasses import dataclass

from genobeam.errors import InputError, quote, some, suggest
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.numbers import looks_numeric
from genobeam.inputs.table import Chunk, Table, normal_name

STRANDS = {"+": False, ".": False, "*": False, "-": True, "\u2212": True}
"""Whether each way of writing a strand means the minus strand."""

_CHROM = ("chrom", "chr", "chromosome", "seqnames", "seqname", "seqid", "contig")
_START = ("start", "chromstart", "chrom_start", "begin")
_END = ("end", "chromend", "chrom_end", "stop")


@dataclass(frozen=True)
class Layout:
    """0-based column indexes."""

    chrom: int
    start: int
    end: int
    name: int | None
    strand: int | None
    split: int | None
    """A column that its header calls the split. Without one, `name` may hold splits."""
    summit: int | None
    labels: dict[str, int]
    width: int
    """How many cells a row should have at the most."""
    one_based: bool


def open_table(path: str, contigs: Contigs) -> Table:
    def is_header(cells: list[str]) -> bool:
        names = {normal_name(cell) for cell in cells[:1000]}
        return all(names.intersection(known) for known in (_CHROM, _START, _END))

    def is_row(cells: list[str]) -> bool:
        if cells and contigs.find(cells[0]) is not None and len(cells) > 1:
            return len(cells) > 2 or looks_numeric(cells[1])
        pairs = (cells[at : at + 2] for at in (1, 2))
        return any(len(pair) == 2 and all(map(looks_numeric, pair)) for pair in pairs)

    return Table(path, is_row, is_header)


def find_layout(table: Table, first: Chunk, contigs: Contigs, labels: Sequence[str]) -> Layout:
    """The layout, from the header where there is one and from the first rows."""
    width = max(set(first.widths), key=lambda n: (first.widths.count(n), n))
    if table.header is None:
        _adopt_title_as_header(table, width)
    shift = _row_name_columns(table, first, contigs)

    def named(*names: str) -> int | None:
        index = table.position(*names)
        return None if index is None else index + shift

    found = [named(*names) for names in (_CHROM, _START, _END)]
    chrom, start, end = (shift + n if at is None else at for n, at in enumerate(found))
    in_bed_order = (start, end) == (chrom + 1, chrom + 2)
    label_columns = {label: _label_index(table, label, named(label), first) for label in labels}

    name, strand, split = named("name"), named("strand"), named("split", "fold", "set")
    if name is None and in_bed_order and chrom + 3 not in (strand, named("width")):
        name = chrom + 3 if len(first.columns) > chrom + 3 else None
    if strand is None and in_bed_order and _mostly_strands(first.column(chrom + 5)):
        strand = chrom + 5
    if strand is not None and strand in label_columns.values():
        raise InputError(
            f"{table.path}: column {strand + 1} is the strand, not a label. "
            "Use --stranded to reverse-complement rows on -, and another --label-column."
        )
    summit = None
    if strand == chrom + 5 and width == chrom + 10 and chrom + 9 not in label_columns.values():
        numeric = all(_mostly_numbers(first.column(chrom + n)) for n in range(6, 10))
        named_otherwise = table.header is not None and chrom + 9 not in (
            named("peak", "summit", "summit_offset"),
            named("10", "9", "v10", "x10"),
        )
        summit = chrom + 9 if numeric and not named_otherwise else None
    width = max(width, len(table.header or ()) + shift)
    one_based = _is_one_based(first, start, end, named("width"))
    return Layout(chrom, start, end, name, strand, split, summit, label_columns, width, one_based)


def _adopt_title_as_header(table: Table, width: int) -> None:
    """Column names that genobeam does not know, such as R's V1, V2, V3, still name columns."""
    if table.titles and len(cells := table.split(table.titles[-1][1])) >= max(3, width - 1):
        table.header = cells
        table.titles.pop()


def _row_name_columns(table: Table, first: Chunk, contigs: Contigs) -> int:
    """1 where R has put row names before the columns without naming them in the header."""
    if table.header is None:
        return 0
    chrom = table.position(*_CHROM) or 0

    def known(index: int) -> int:
        return sum(contigs.find(cell) is not None for cell in first.column(index)[:100])

    longer = min(first.widths) == len(table.header) + 1
    return int(longer and known(chrom + 1) >= max(known(chrom), 1))


def _label_index(table: Table, label: str, named: int | None, first: Chunk) -> int:
    index = int(label) - 1 if label.isascii() and label.isdigit() and len(label) < 9 else named
    if index is None:
        known = table.header or []
        listed = f"It has {some(known, 12)}." if known else "It has no header; give a number."
        raise InputError(
            f"{table.path} has no column named {quote(label)}.{suggest(label, known)} {listed}"
        )
    if not 0 <= index < max(len(first.columns), len(table.header or ())):
        raise InputError(
            f"--label-column {label}: {table.path} has {len(first.columns)} columns, "
            "counted from 1."
        )
    return index


def _mostly_strands(cells: Sequence[str]) -> bool:
    return 2 * sum(cell in STRANDS for cell in cells) > len(cells)


def _mostly_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(map(looks_numeric, cells[:200])) > len(cells[:200])


def _is_one_based(first: Chunk, start: int, end: int, width: int | None) -> bool:
    """Whether a `width` column proves that both ends are included, as in a GRanges export."""
    if width is None:
        return False
    rows = zip(first.column(start), first.column(end), first.column(width), strict=True)
    try:
        return all(float(b) - float(a) + 1 == float(w) for a, b, w in rows)
    except ValueError:
        return False
