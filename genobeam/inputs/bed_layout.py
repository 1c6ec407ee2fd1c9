"""Works out which column of a BED-like table is which."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from genobeam.core.notes import Notes
from genobeam.errors import InputError, quote, some, suggest
from genobeam.inputs import numbers, summits
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.numbers import looks_numeric
from genobeam.inputs.table import Chunk, Table, normal_name

STRANDS = {"+": False, ".": False, "*": False, "-": True, "\u2212": True}
"""Whether each way of writing a strand means the minus strand."""
NUMBERED_STRANDS = {"1": False, "+1": False, "-1": True}
"""As Ensembl writes them. Only a header can show that such a column is the strand."""
INDEX_NAMES = ("", "index", "idx", "unnamed:_0")
"""What R and pandas call a column of row names."""

_FROM_ONE = ("seqnames", "chromosome_name", "chromosome/scaffold_name")
_CHROM = ("chrom", "chr", "chromosome", "seqname", "seqid", "contig", "genoname", *_FROM_ONE)
_START = ["start", "chromstart", "chrom_start", "begin", "start_position"]
_START += ["txstart", "genostart", "gene_start_(bp)"]
_END = ["end", "chromend", "chrom_end", "stop", "end_position", "txend", "genoend", "gene_end_(bp)"]
_NOT_AN_END = re.compile(r"len(gth)?|width|size|score|signal|label|count|summit|(p_?)?val(ue)?|p")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("valid", "val", "validation"), "valid")
_JUDGED = 200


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
    summit_is_position: bool
    """It counts along the contig, as the start does, and not from the row's start."""
    labels: dict[str, int]
    width: int
    """How many cells a row should have at the most."""
    one_based: bool


def split_name(cell: str) -> str:
    """The split that a cell names, or nothing."""
    if fold := re.fullmatch(r"fold[ _]?0*([0-9]{1,3})", cell.lower()):
        return f"fold{fold[1]}"
    return _SPLITS.get(cell.lower(), "")


def open_table(path: str, contigs: Contigs) -> Table:
    def is_header(cells: list[str]) -> bool:
        names = {normal_name(cell) for cell in cells[:1000]}
        if all(names.intersection(known) for known in (_CHROM, _START, _END)):
            return True
        counted = cells[1:] if cells[:1] == [""] else cells  # pandas numbers unnamed columns
        is_counted = len(counted) > 2 and all(cell == str(n) for n, cell in enumerate(counted))
        return is_counted and (len(counted) < len(cells) or contigs.find("0") is None)

    def is_row(cells: list[str]) -> bool:
        if cells and contigs.find(cells[0]) is not None and len(cells) > 1:
            return len(cells) > 2 or looks_numeric(cells[1])
        pairs = (cells[at : at + 2] for at in (1, 2))
        return any(len(pair) == 2 and all(map(looks_numeric, pair)) for pair in pairs)

    def may_be_row(line: str) -> bool:
        """A title is prose: it neither starts with a place nor has numbers in cells of its own."""
        first, *words = re.split(r'[\s,;|:"]+', line.strip(' \t,;"'), maxsplit=3)
        values = [word[:1].isdigit() or word.lower() in numbers.BLANKS for word in words[:2]]
        if contigs.find(first) is not None and (not values or any(values)):
            return True
        cells = [cell.strip(' "') for cell in re.split(r"[\t;]|,(?! )", line, maxsplit=3)[1:3]]
        filled = (c and (looks_numeric(c) or c.lower() in numbers.BLANKS) for c in cells)
        return any(filled) or values == [True, True]

    return Table(path, is_row, is_header, may_be_row)


def find_layout(
    table: Table, first: Chunk, contigs: Contigs, labels: Sequence[str], notes: Notes
) -> Layout:
    """The layout, from the header where there is one and from the first rows."""
    width = max(Counter(first.widths).items(), key=lambda item: item[::-1])[0]
    if table.header is None:
        _adopt_title_as_header(table, width, notes)
    shift = _unnamed_row_names(table, first, contigs)

    def named(*names: str) -> int | None:
        index = table.position(*names)
        return None if index is None else index + shift

    chrom, start, end = _place_columns(table, first, contigs, named, shift)
    in_bed_order = (start, end) == (chrom + 1, chrom + 2)
    label_columns = {label: _label_index(table, label, named(label), first) for label in labels}
    size, split = named("width", "length"), _split_column(first, named, label_columns)
    name, strand = named("name"), named("strand")
    if name is None and in_bed_order and chrom + 3 not in (strand, size, split):
        name = chrom + 3 if len(first.columns) > chrom + 3 else None
    if strand is None and in_bed_order and _mostly(STRANDS.__contains__, first.column(chrom + 5)):
        strand = chrom + 5
    _check_labels_are_not_strands(table, first, label_columns, strand, notes)
    for label in (label for label, at in label_columns.items() if at in (start, end)):
        raise InputError(
            f"--label-column {label} is a coordinate of {table.path}. Numbers count all its "
            "columns from 1, whatever the header calls them."
        )

    one_based = size is not None and _is_one_based(first, start, end, size)
    if one_based:
        notes.tell(f"{table.path}: its widths show that starts count from 1; read as such.")
    elif size is None and _may_count_from_one(table, chrom - shift):
        notes.tell(f"{table.path}: read its starts as counting from 0, as BED's do.")
    summit = named("abs_summit", "summit", "summit_offset")
    if summit is None and strand == chrom + 5 and width >= chrom + 10:
        summit = _narrow_peak_summit(table, first, chrom, named, width, notes)
    cells, starts, ends = (first.column(at)[:_JUDGED] for at in (summit or 0, start, end))
    if summit in label_columns.values() or not summits.are_offsets(
        cells, starts, ends, is_declared=True
    ):
        summit = None
    name = None if name == summit else name
    if split is None:
        _warn_of_unused_splits(table, first, name, label_columns, notes)
    width = max(width, table.header_width + shift)
    return Layout(
        *(chrom, start, end, name, strand, split, summit),
        summit_is_position=summit is not None and summits.are_positions(cells, starts, ends),
        labels=label_columns,
        width=width,
        one_based=one_based,
    )


def _adopt_title_as_header(table: Table, width: int, notes: Notes) -> None:
    """Column names that genobeam does not know, such as R's V1, V2, V3, still name columns."""
    if not table.titles:
        return
    line, title = table.titles[-1]
    cells = table.split(title)
    is_prose = table.delimiter == " " and len(cells) > width
    if len(cells) >= max(3, width - 1) and not is_prose:
        table.header, table.header_width = cells, len(cells)
        table.titles.pop()
        notes.tell(
            f"{table.path}, line {line}: took {quote(title)} for a header, over columns in "
            "BED's order."
        )


def _known(contigs: Contigs, cells: Sequence[str]) -> int:
    return sum(contigs.find(cell) is not None for cell in cells[:_JUDGED])


def _unnamed_row_names(table: Table, first: Chunk, contigs: Contigs) -> int:
    """1 where R has put row names before the columns without naming them in the header."""
    if table.header is None or max(first.widths) != len(table.header) + 1:
        return 0
    chrom = table.position(*_CHROM) or 0
    as_named, shifted = (_known(contigs, first.column(chrom + n)) for n in (0, 1))
    return int(shifted >= max(as_named, 1))


def _place_columns(
    table: Table, first: Chunk, contigs: Contigs, named: Callable[..., int | None], shift: int
) -> tuple[int, int, int]:
    """Contig, start and end: by name, or else as in BED, after any column of row numbers."""
    shift_of_header = shift
    if not shift and table.header and normal_name(table.header[0]) in INDEX_NAMES:
        shift = 1
    elif not shift and all(cell.isdecimal() for cell in first.column(0)[:_JUDGED]):
        plain, shifted = (_known(contigs, first.column(n)) for n in (0, 1))
        fits = shifted > plain or (shifted and not _mostly(looks_numeric, first.column(1)))
        shift = int(bool(fits) and _mostly(looks_numeric, first.column(3)))
        counts_up = [int(cell[:18]) - n for n, cell in enumerate(first.column(0)[:_JUDGED])]
        is_either = not shift and 1 < shifted == len(counts_up) and set(counts_up) in ({0}, {1})
        if is_either and table.header is None and _mostly(looks_numeric, first.column(3)):
            raise InputError(
                f"{table.path}: column 1 may hold contigs or row numbers. Add a header that names "
                "chrom, start and end."
            )
    found = [named(*names) for names in (_CHROM, _START, _END)]
    for side, ending in ((1, r"from|.+[_.]start"), (2, r"to|.+[_.](end|stop)")):
        names = [name for name in table.header or () if re.fullmatch(ending, normal_name(name))]
        found[side] = named(names[0]) if found[side] is None and len(names) == 1 else found[side]
    chrom, start, end = (shift + n if at is None else at for n, at in enumerate(found))
    name_of_end = normal_name("".join((table.header or [])[end - shift_of_header :][:1]))
    if len({chrom, start, end}) < 3 or _NOT_AN_END.fullmatch(name_of_end):
        raise InputError(
            f"{table.path}: the header, {some(table.header or [], 12)}, does not show which "
            "columns are the contig, the start and the end. Name them chrom, start and end."
        )
    return chrom, start, end


def _split_column(
    first: Chunk, named: Callable[..., int | None], labels: dict[str, int]
) -> int | None:
    """`fold` and `set` have other meanings too, so their cells must bear the name out."""
    if (split := named("split")) is not None:
        return split
    for name in ("fold", "set", "subset", "partition"):
        if (at := named(name)) is not None and at not in labels.values():
            cells = first.column(at)
            numbered = name == "fold" and all(_whole(cell) is not None for cell in cells if cell)
            if _mostly(split_name, cells) or (numbered and any(cells)):
                return at
    return None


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


def _check_labels_are_not_strands(
    table: Table, first: Chunk, labels: dict[str, int], strand: int | None, notes: Notes
) -> None:
    for index in labels.values():
        if index == strand:
            raise InputError(
                f"{table.path}: column {index + 1} is the strand, not a label. "
                "Use --stranded to reverse-complement rows on -, and another --label-column."
            )
        if table.header is None and _mostly(("+", "-").__contains__, first.column(index)):
            notes.warn(f"{table.path}: the labels in column {index + 1} look like strands.")


def _mostly(test: Callable[[str], object], cells: Sequence[str]) -> bool:
    return 2 * sum(bool(test(cell)) for cell in cells[:_JUDGED]) > len(cells[:_JUDGED])


def _whole(cell: str) -> int | None:
    try:
        return numbers.whole_number(cell)
    except ValueError:
        return None


def _narrow_peak_summit(
    table: Table,
    first: Chunk,
    chrom: int,
    named: Callable[..., int | None],
    width: int,
    notes: Notes,
) -> int | None:
    """The tenth column, if the first ten are a narrowPeak's. Many other tables have as many."""
    start, end, *_, signal, p, q, summit = (first.column(chrom + n)[:_JUDGED] for n in range(1, 10))
    is_named = chrom + 9 == named("peak")
    if table.header is not None and not is_named and chrom + 9 != named("9", "v10", "x10"):
        return None
    is_bed9 = signal == start or all(summits.are_positions(c, start, end) for c in (signal, p))
    if is_bed9 or not all(_mostly(looks_numeric, cells) for cells in (signal, p, q)):
        return None
    if is_named or ".narrowpeak" in table.path.rpartition("/")[2].lower():
        return chrom + 9
    if not summits.are_offsets(summit, start, end, is_declared=False):
        return None
    if width > chrom + 10:
        notes.warn(
            f"{table.path}: took column {chrom + 10} for a narrowPeak's summits. If it is not, "
            "give the file a header."
        )
    return chrom + 9


def _warn_of_unused_splits(
    table: Table, first: Chunk, name: int | None, labels: dict[str, int], notes: Notes
) -> None:
    for at, cells in enumerate(first.columns[:50]):
        is_used = at in labels.values() or (at == name and _mostly(split_name, cells))
        if not is_used and 4 * sum(map(bool, map(split_name, cells[:_JUDGED]))) > len(
            cells[:_JUDGED]
        ):
            notes.warn(
                f"{table.path}: column {at + 1} has split names, but does not give the splits. For "
                "that it must be column 4 or be named split, with train, valid, test or foldN only."
            )


def _may_count_from_one(table: Table, chrom: int) -> bool:
    """Whether the header is Bioconductor's or Ensembl's, or has an identifier first, as HOMER's."""
    if not table.header or table.position("chromstart", "txstart", "genostart") is not None:
        return False
    if table.position(*_FROM_ONE) is not None:
        return True
    return chrom > 0 and normal_name(table.header[0]) not in INDEX_NAMES


def _is_one_based(first: Chunk, start: int, end: int, size: int) -> bool:
    """Whether a column of widths proves that both ends are included, as in a GRanges export."""
    rows = zip(*(map(_whole, first.column(at)[:_JUDGED]) for at in (start, end, size)), strict=True)
    proofs = [b - a + 1 == n for a, b, n in rows if not (a is None or b is None or n is None)]
    return 2 * sum(proofs) > len(proofs)
