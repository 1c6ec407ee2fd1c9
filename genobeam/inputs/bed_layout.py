"""Works out which column of a BED-like table is which: by --columns, the header, or BED's order."""

import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, TypeAlias

from genobeam.errors import InputError, Notes, some
from genobeam.inputs import columns
from genobeam.inputs.columns import COORDINATES
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.numbers import BLANKS, looks_numeric, whole_or_none
from genobeam.inputs.rows import ColumnFinder, Layout, RowFormat, RowOptions
from genobeam.inputs.table import INDEX_NAMES, Chunk, TableReader, normal_name, unnamed_columns

Anchor: TypeAlias = Literal["centre", "summit", "start", "end", "tss", "tes"]
ENDS = ("start", "end", "tss", "tes")
"""The anchors that depend on a row's strand."""
OF_GENES = ("tss", "tes")
"""The anchors that mean nothing where the strand is unknown."""
STRANDS = {"+": False, ".": False, "*": False, "-": True, "\u2212": True}
"""Whether each way of writing a strand means the minus strand."""
NUMBERED_STRANDS = {"1": False, "+1": False, "-1": True}
"""As Ensembl writes them. Only a header or --columns can show that such a column is the strand."""

_BIOMART = ("chromosome_name", "chromosome/scaffold_name", "chromosome.scaffold.name")
NAMES = {
    "chrom": (
        *("chrom", "chr", "chromosome", "seqname", "seqid", "contig", "genoname"),
        *("seqnames", *_BIOMART),
    ),
    "start": (
        *("start", "chromstart", "chrom_start", "begin", "start_position"),
        *("txstart", "genostart", "gene_start_(bp)", "gene.start..bp."),
    ),
    "end": (
        *("end", "chromend", "chrom_end", "stop", "end_position"),
        *("txend", "genoend", "gene_end_(bp)", "gene.end..bp."),
    ),
    "summit": ("summit", "summit_offset"),
    "width": ("width", "length"),
}
"""What headers call each role, where that is more than the role's own name."""
_ENDINGS = {
    "start": r"from|.+[_.]start([\W_]+bp\W*)?",
    "end": r"to|.+[_.](end|stop)([\W_]+bp\W*)?",
}
_NOT_AN_END = re.compile(r"len(gth)?|width|size|score|signal|label|count|summit|(p_?)?val(ue)?|p")
_LEAST_DEPTH = 0.05
"""Summits lie well inside their peaks. Flags and counts, read as offsets, hug the start."""
_OR_NUMBERS = ", or give their numbers, as in --columns chrom=2,start=3,end=4"
_ONE_BASE = " For single positions from 1, give one column as start and end, with --one-based."


@dataclass(frozen=True)
class ColumnOptions(RowOptions):
    """The options of `build` that say how to read a file of intervals, under the same names."""

    stranded: bool = False
    anchor: Anchor | None = None
    level: Literal["gene", "transcript"] | None = None
    where: Sequence[str] = ()

    @property
    def uses_strands(self) -> bool:
        """Whether the rows' strands turn or move their windows."""
        return self.stranded or self.anchor in ENDS


@dataclass
class BedLayout(Layout):
    """Which column of a BED-like table is which, by indexes from 0."""

    one_based: bool
    summit: int | None = None
    summits_are_positions: bool = False
    """Whether they count along the contig, as the start does, and not from the row's start."""

    def __post_init__(self) -> None:
        self.chrom, self.start, self.end = self.places.values()

    def reading(self) -> dict[str, str]:
        found = super().reading()
        return {"columns": found["columns"], "starts": f"from {int(self.one_based)}"} | found


class BedFormat(RowFormat):
    """Tells the rows of a BED-like table by their contigs and coordinates."""

    def __init__(self, contigs: Contigs, given: Mapping[str, str]) -> None:
        super().__init__(given)
        self._contigs = contigs
        start, end = self._numbered.get("start"), self._numbered.get("end")
        self._pairs = [(1, 2), (2, 3)] if start is None or end is None else [(start, end)]
        """Where the start and the end may be."""

    def is_row(self, cells: list[str]) -> bool:
        if len(cells) > 1 and cells[0] in self._contigs:
            return len(cells) > 2 or looks_numeric(cells[1])
        names_a_contig = any(cell in self._contigs and not cell.isdigit() for cell in cells[:50])
        return any(
            max(pair) < len(cells) and all(looks_numeric(cells[at]) for at in pair)
            for pair in ([*self._pairs, *pairwise(range(50))] if names_a_contig else self._pairs)
        )

    def is_header(self, cells: list[str]) -> bool:
        names, wanted = {normal_name(cell) for cell in cells[:1000]}, set(self._headed.values())
        has_coordinates = all(names.intersection(NAMES[role]) for role in COORDINATES)
        if has_coordinates or (wanted and wanted <= names and len(cells) > 1):
            return not (self._given and self.is_row(cells))
        counted = cells[1:] if cells[:1] == [""] else cells  # pandas numbers unnamed columns
        is_counted = len(counted) > 2 and all(cell == str(n) for n, cell in enumerate(counted))
        return is_counted and (len(counted) < len(cells) or "0" not in self._contigs)

    def may_be_row(self, line: str) -> bool:
        """Whether a line starts with a place, or has numbers in cells of their own."""
        first, *words = re.split(r'[\s,;|:"]+', line.strip(' \t,;"'), maxsplit=3)
        are_values = [word[:1].isdigit() or word.lower() in BLANKS for word in words[:2]]
        if sum(are_values) == 2 or (first in self._contigs and (not words or any(are_values))):
            return True
        cells = [cell.strip(' "') for cell in re.split(r"[\t;]|,(?! )", line)]
        places = [cells[at] for at in self._pairs[0] if at < len(cells) and cells[at]]
        return any(looks_numeric(cell) or cell.lower() in BLANKS for cell in places)

    def starts_with_row_names(self, header: list[str], rows: list[list[str]]) -> bool:
        """Whether rows have one cell more, and their contigs lie to the right of their heading."""
        names = list(map(normal_name, header))
        wanted = [self._headed["chrom"]] if "chrom" in self._headed else NAMES["chrom"]
        chrom = next((names.index(name) for name in wanted if name in names), 0)
        under, beside = (
            sum(at < len(row) and row[at] in self._contigs for row in rows)
            for at in (chrom, chrom + 1)
        )
        return unnamed_columns(header, rows) == 1 and beside >= max(under, 1)


class LayoutFinder(ColumnFinder[ColumnOptions]):
    """Finds a BED-like table's layout from its headings and its first rows."""

    names = NAMES

    def __init__(
        self,
        table: TableReader,
        first: Chunk,
        contigs: Contigs,
        options: ColumnOptions,
        notes: Notes,
    ) -> None:
        super().__init__(table, first, options)
        self._contigs, self._notes = contigs, notes
        self._way_out = f"Name them chrom, start and end in a header{self._advice(_OR_NUMBERS)}."

    def layout(self) -> BedLayout:
        """Returns the layout, or refuses a table that could be read in two ways."""
        chrom, start, end = self._coordinates()
        width = max(self._width, len(self._header))
        places, labels = {"chrom": chrom, "start": start, "end": end}, self._labels()
        layout = BedLayout(bool(self._options.one_based), places=places, width=width, labels=labels)
        if self._options.one_based is None:
            layout.one_based = self._counts_from_one(layout)
        if self._options.is_mask:
            return layout
        in_bed_order = (start, end) == (chrom + 1, chrom + 2)
        layout.strand = self._strand(chrom + 5 if in_bed_order else None)
        layout.split = self._split(layout)
        if self._options.anchor in (None, "summit"):
            layout.summit, layout.summits_are_positions = self._summits(layout)
        layout.name, given = self._find("name"), self._options.given
        taken = (layout.strand, layout.split, layout.summit, self._find("width"))
        fourth_is_free = chrom + 3 < len(self._first.columns) and chrom + 3 not in taken
        if layout.name == layout.split and "name" not in given:
            layout.name = None
        if layout.name is None and "name" not in given and in_bed_order and fourth_is_free:
            layout.name = chrom + 3
        self._check_labels(layout, ("start", "end"))
        self._check_strands_are_no_labels(layout)
        return layout

    def _known(self, column: int) -> int:
        """Counts the first cells of a column that name a contig."""
        return sum(cell in self._contigs for cell in self._first.sample(column))

    def _coordinates(self) -> tuple[int, int, int]:
        """Finds the coordinates by --columns, by name, or else as in BED, after any row numbers."""
        found = {role: self._find(role) for role in COORDINATES}
        for role, ending in _ENDINGS.items():
            names = [name for name in self._header if re.fullmatch(ending, normal_name(name))]
            if found[role] is None and len(names) == 1:
                found[role] = self._table.position(names[0])
        first = found["chrom"] if "chrom" in self._options.given else None
        if first is None and None in found.values():
            first = self._first_of_bed(found["start"], found["end"])
        chrom, start, end = (
            (first or 0) + n if at is None else at for n, at in enumerate(found.values())
        )
        name_of_end = normal_name("".join(self._header[end : end + 1]))
        is_chosen = "end" in self._options.given
        is_one_base = is_chosen and self._options.one_based and chrom != start == end
        is_odd = not is_chosen and _NOT_AN_END.fullmatch(name_of_end)
        if is_odd or (len({chrom, start, end}) < 3 and not is_one_base):
            names = self._table.dialect.header
            header = f" Its header is {some(names, 12)}." if names else ""
            raise InputError(
                f"{self._path}: it is not clear which three columns are the contig, the start and "
                f"the end.{header} {self._way_out}{self._advice(_ONE_BASE)}"
            )
        return chrom, start, end

    def _first_of_bed(self, start: int | None, end: int | None) -> int:
        """Returns the contig's column, where nothing names it."""
        if self._header and normal_name(self._header[0]) in INDEX_NAMES:
            return 1
        if start is not None and end is not None and not self._known(0):
            others = (at for at in range(min(self._width, 50)) if at not in (start, end))
            holding = [at for at in others if 2 * self._known(at) > len(self._first.sample(at))]
            if len(holding) == 1:
                return holding[0]
        cells, plain, shifted = self._first.sample(0), self._known(0), self._known(1)
        if not (all(map(str.isdecimal, cells)) and _mostly(looks_numeric, self._first.sample(3))):
            return 0
        if shifted > plain or (shifted and not _mostly(looks_numeric, self._first.sample(1))):
            return 1
        counts_up = {int(cell[:18]) - n for n, cell in enumerate(cells)} in ({0}, {1})
        if counts_up and 1 < shifted == len(cells) and not self._header:
            raise InputError(
                f"{self._path}: column 1 may hold contigs or row numbers, so it is not clear "
                f"which columns are the coordinates. {self._way_out}"
            )
        return 0

    def _counts_from_one(self, layout: BedLayout) -> bool:
        """Whether both ends are included, as widths prove or the headings of a known tool show."""
        first, coordinates = self._first, (layout.start, layout.end)
        if (size := self._find("width")) is not None:
            rows = _whole_rows(first, *coordinates, size)
            if 2 * sum(b - a + 1 == n for a, b, n in rows) > len(rows):
                self._notes.tell(f"{self._path}: its widths show that starts count from 1.")
                return True
            if 2 * sum(b - a == n for a, b, n in rows) > len(rows):
                return False
        rows = _whole_rows(first, *coordinates)
        if not rows or any(start == 0 for start, _ in rows):
            return False
        from_one = _headings_count_from_one(self._names, layout.chrom, layout.start)
        if from_one:
            undo = self._advice(" If they count from 0, add --no-one-based.")
            self._notes.tell(f"{self._path}: its headings show that starts count from 1.{undo}")
            return True
        if from_one is None or all(start == end for start, end in rows):
            sign = "headings that are" if from_one is None else "ends equal to its starts, as is"
            way_out = "Give --one-based if it does, and --no-one-based if it counts from 0."
            if self._options.is_mask:
                way_out = "Save it as BED, with no header and with starts from 0."
            raise InputError(
                f"{self._path} has {sign} usual in tables that count from 1. {way_out}"
            )
        is_id = layout.chrom > 0 and normal_name(self._names[0]) not in INDEX_NAMES
        if is_id and self._table.position("chromstart", "txstart", "genostart") is None:
            hint = self._advice(" If they count from 1, add --one-based.")
            self._notes.tell(f"{self._path}: read its starts as counting from 0.{hint}")
        return False

    def _strand(self, sixth: int | None) -> int | None:
        strand, first, options = self._find("strand"), self._first, self._options
        is_open = strand is None and "strand" not in options.given
        if is_open and sixth is not None and _mostly(STRANDS.__contains__, first.sample(sixth)):
            strand = sixth
        if not options.uses_strands:
            return strand
        signed = [at for at in range(min(len(first.columns), 50)) if _are_signs(first.sample(at))]
        if is_open and strand is None and len(signed) == 1:
            return signed[0]
        if strand is None:
            if not options.stranded and options.anchor not in OF_GENES:
                return None  # all rows are then on +
            flag = "--stranded" if options.stranded else f"--anchor {options.anchor}"
            raise InputError(
                f"{flag}: {self._path} has no strand in column 6, or in one "
                "named strand. Give its column with --columns strand=NUMBER."
            )
        if is_open and signed and not {"+", "-"} & set(first.sample(strand)):
            raise InputError(
                f"{self._path}: the strands should be in column {strand + 1}, but column "
                f"{signed[0] + 1} looks more like them. Choose with --columns strand=NUMBER."
            )
        return strand

    def _summits(self, layout: BedLayout) -> tuple[int | None, bool]:
        """Returns the column of summits, and whether they count along the contig."""
        given, roles = self._options.given, ("abs_summit", "summit")
        for role in given.keys() & roles or roles:
            if (column := self._find(role)) is not None or role in given:
                if role not in given and column in layout.labels.values():
                    column = None
                break
        else:
            role, column = "summit", self._tenth_column(layout)
        if column is None or all(cell.lower() in BLANKS for cell in self._first.column(column)):
            return None, False
        are_positions = _are_positions(self._first, column, layout.start, layout.end)
        return column, are_positions or role == "abs_summit"

    def _tenth_column(self, layout: BedLayout) -> int | None:
        """Returns the column of a narrowPeak's summits, if the table is one."""
        tenth = layout.chrom + 9
        is_named = tenth == self._table.position("peak")
        if self._header and not is_named and tenth != self._table.position("9", "v10", "x10"):
            return None
        is_taken = tenth in (*layout.labels.values(), layout.split, self._find("name"))
        if layout.strand != layout.chrom + 5 or self._width <= tenth or is_taken:
            return None
        is_named = is_named or columns.is_named_narrow_peak(self._path)
        return tenth if is_named or _is_narrow_peak(self._path, self._first, layout.chrom) else None

    def _check_strands_are_no_labels(self, layout: BedLayout) -> None:
        for index in layout.labels.values():
            if index == layout.strand:
                raise InputError(
                    f"{self._path}: column {index + 1} is the strand, not a label. Use --stranded "
                    "to reverse-complement rows on -, or use --columns strand=none."
                )
            if not self._header and _mostly(("+", "-").__contains__, self._first.sample(index)):
                self._notes.warn(
                    "labels-like-strands",
                    f"{self._path}: the labels in column {index + 1} look like strands.",
                )


def _are_signs(cells: Sequence[str]) -> bool:
    return set(cells) <= STRANDS.keys() and not set(cells) <= {".", "*"}


def _mostly(test: Callable[[str], bool], cells: Sequence[str]) -> bool:
    return 2 * sum(map(test, cells)) > len(cells)


def _headings_count_from_one(headings: Sequence[str], chrom: int, start: int) -> bool | None:
    """Whether a table's headings show that it counts from 1. None if they only suggest it."""
    names = [normal_name(name) for name in headings]
    if names[start] in ("chromstart", "chrom_start", "txstart", "genostart"):
        return False
    is_biomart = names[chrom] in _BIOMART or re.search(r"start[\W_]+bp\W*$", names[start])
    is_maf = names[start] == "start_position" and "hugo_symbol" in names
    is_homer_or_saf = chrom > 0 and re.match(r"peakid|geneid$", names[chrom - 1])
    has_their_order = names[chrom : chrom + 4] == ["chr", "start", "end", "strand"]
    if is_biomart or is_maf or (is_homer_or_saf and has_their_order):
        return True
    is_r_or_gff = names[chrom] in ("seqnames", "seqname", "seqid") or names[start] == "loc.start"
    return None if is_r_or_gff or is_homer_or_saf or names[start] == "start_position" else False


def _is_narrow_peak(path: str, first: Chunk, chrom: int) -> bool:
    """Whether a table that begins as BED6 is a narrowPeak, by its cells. Refuses one in doubt."""
    start, end, signal, p, q, tenth = (chrom + n for n in (1, 2, 6, 7, 8, 9))
    is_bed9 = first.sample(signal) == first.sample(start) or all(
        _are_positions(first, at, start, end) for at in (signal, p)
    )
    scores = [cell for at in (signal, p, q) for cell in first.sample(at)]
    are_scores = all(_mostly(looks_numeric, first.sample(at)) for at in (signal, p, q)) or all(
        looks_numeric(cell) or cell == "." for cell in scores
    )
    rows = _whole_rows(first, tenth, start, end)
    are_whole = 2 * len(rows) > len(first.sample(tenth))
    if is_bed9 or not (are_scores and are_whole) or _count_blocks(first, tenth):
        return False
    # A narrowPeak's summits lie deep in its rows, and its scores are placeholders or fractions.
    depths = [summit / max(b - a, 1) for summit, a, b in rows if summit != -1]
    are_deep = not depths or statistics.median(depths) >= _LEAST_DEPTH
    has_ten, are_counts = len(first.columns) == tenth + 1, all(map(str.isdecimal, scores))
    are_constant = all(len(set(first.sample(at))) == 1 for at in (signal, p, q))
    if are_deep and (not are_counts or (has_ten and are_constant)):
        return True
    if not are_deep and (are_counts or not has_ten):
        return False
    raise InputError(
        f"{path}: it is not clear whether column {tenth + 1} holds a narrowPeak's summits. If it "
        f"does, give --columns summit={tenth + 1}, and if not, --columns summit=none."
    )


def _count_blocks(first: Chunk, column: int) -> bool:
    """Whether a column counts the items of the next two, as in BED12 and gappedPeak."""
    counts = first.sample(column)
    return all(
        [str(len(re.findall(r"\d+", cell))) for cell in first.sample(at)] == list(counts)
        for at in (column + 1, column + 2)
    )


def _are_positions(first: Chunk, column: int, start: int, end: int) -> bool:
    """Whether cells count along the contig: they lie in their rows, and offsets could not."""
    inside = [a <= at <= b and at > b - a for at, a, b in _whole_rows(first, column, start, end)]
    return 2 * sum(inside) > len(first.sample(column))


def _whole_rows(first: Chunk, *indexes: int) -> list[tuple[int, ...]]:
    """Returns these columns' values in those of the first rows where all are whole numbers."""
    rows = zip(*(map(whole_or_none, first.sample(at)) for at in indexes), strict=True)
    return [row for row in rows if None not in row]
