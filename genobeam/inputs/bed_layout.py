"""Works out which column of a BED-like table is which: by --columns, the header, or BED's order."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from genobeam.errors import InputError, Notes, quote, some
from genobeam.inputs import columns as summits
from genobeam.inputs.columns import (
    NAMES,
    NONE,
    OR_NONE,
    ROLES,
    Headings,
    IsContig,
    Summits,
    as_ranges,
    find_split_column,
    headings_count_from_one,
)
from genobeam.inputs.numbers import looks_numeric
from genobeam.inputs.table import Chunk, Table, normal_name

STRANDS = {"+": False, ".": False, "*": False, "-": True, "\u2212": True}
"""Whether each way of writing a strand means the minus strand."""
NUMBERED_STRANDS = {"1": False, "+1": False, "-1": True}
"""As Ensembl writes them. Only a header or --columns can show that such a column is the strand."""
INDEX_NAMES = ("", "index", "idx", "unnamed:_0")
"""What R and pandas call a column of row names."""

_ENDINGS = {
    "start": r"from|.+[_.]start([\W_]+bp\W*)?",
    "end": r"to|.+[_.](end|stop)([\W_]+bp\W*)?",
}
_NOT_AN_END = re.compile(r"len(gth)?|width|size|score|signal|label|count|summit|(p_?)?val(ue)?|p")
_ONE_BASE = " For single positions from 1, give one column as start and end, with --one-based."


@dataclass(frozen=True)
class ColumnOptions:
    """What the options say about a table."""

    columns: Mapping[str, str]
    labels: Sequence[str] = ()
    stranded: bool = False
    one_based: bool | None = None
    is_mask: bool = False
    """Only its coordinates matter, and no option describes it."""
    strand_needed_by: str = "--stranded"
    every_strand_needed_by: str = ""
    """The flag that cannot place a row whose strand is unknown."""

    @classmethod
    def of(
        cls,
        columns: Sequence[str],
        labels: Sequence[str],
        stranded: bool = False,
        one_based: bool | None = None,
    ) -> "ColumnOptions":
        return cls(dict(item.split("=", 1) for item in columns), labels, stranded, one_based)

    @property
    def way_out(self) -> str:
        if self.is_mask:
            return "Name them chrom, start and end in a header."
        return (
            "Name them chrom, start and end in a header, or give their numbers, as in "
            "--columns chrom=2,start=3,end=4."
        )


@dataclass
class BedLayout:
    """0-based column indexes."""

    chrom: int
    start: int
    end: int
    width: int
    """How many cells a row should have at the most."""
    one_based: bool
    labels: dict[str, int]
    name: int | None = None
    strand: int | None = None
    split: int | None = None
    unused: Sequence[int] = ()
    """Where no column gives splits, those that might yet do so further down."""
    summits: Summits = field(default_factory=Summits)

    def reading(self) -> dict[str, str]:
        """In words, for the plan and the manifest."""
        indexes = {role: getattr(self, role) for role in ROLES[:6]}
        columns = [f"{role}={at + 1}" for role, at in indexes.items() if at is not None]
        found = {"columns": ",".join(columns), "starts": f"from {int(self.one_based)}"}
        if self.labels:
            found["label columns"] = ",".join(as_ranges(list(self.labels.values())))
        return found


def mostly(test: Callable[[str], object], cells: Sequence[str]) -> bool:
    return 2 * sum(bool(test(cell)) for cell in cells) > len(cells)


class LayoutFinder:
    """Judges by a table's header and its first rows."""

    def __init__(
        self, table: Table, first: Chunk, is_contig: IsContig, wishes: ColumnOptions, notes: Notes
    ) -> None:
        self._table, self._first, self._is_contig = table, first, is_contig
        self._wishes, self._notes, self._path = wishes, notes, table.path
        self._width = max(Counter(first.widths).items(), key=lambda item: item[::-1])[0]
        if table.header is None and table.titles:
            self._adopt_title_as_header()
        self._header = table.header or []
        self._shift = 0
        """1 where R has put row names before the columns without naming them in the header."""
        if self._header and max(first.widths) == len(self._header) + 1:
            chrom = self._find("chrom") or 0
            self._shift = int(self._known(chrom + 1) >= max(self._known(chrom), 1))
        names = [""] * self._shift + self._header
        self._names = names + [""] * (len(first.columns) - len(names))
        is_counted = list(filter(None, names))[:3] == [
            "0",
            "1",
            "2",
        ]  # as pandas does
        self._headings = Headings(
            self._path, [""] * len(self._names) if is_counted else self._names
        )

    def layout(self) -> BedLayout:
        chrom, start, end = self._coordinates()
        width = max(self._width, self._table.header_width + self._shift)
        layout = BedLayout(chrom, start, end, width, bool(self._wishes.one_based), self._labels())
        if self._wishes.one_based is None:
            layout.one_based = self._counts_from_one(layout)
        if self._wishes.is_mask:
            return layout
        in_bed_order = (start, end) == (chrom + 1, chrom + 2)
        layout.strand = self._strand(chrom + 5 if in_bed_order else None)
        layout.split = self._split(layout)
        layout.summits = self._summits(layout)
        layout.name, given = self._find("name"), self._wishes.columns
        taken = (layout.strand, layout.split, layout.summits.column, self._find("width"))
        fourth_is_free = chrom + 3 < len(self._first.columns) and chrom + 3 not in taken
        if layout.name == layout.split and "name" not in given:
            layout.name = None
        if layout.name is None and "name" not in given and in_bed_order and fourth_is_free:
            layout.name = chrom + 3
        self._check_labels(layout)
        return layout

    def _adopt_title_as_header(self) -> None:
        """Column names that genobeam does not know, such as R's V1, V2, V3, still name columns."""
        table = self._table
        line, title = table.titles[-1]
        cells = table.split(title)
        is_prose = table.delimiter == " " and len(cells) > self._width
        if len(cells) >= max(3, self._width - 1) and not is_prose:
            table.header, table.header_width = cells, len(cells)
            table.titles.pop()
            self._notes.tell(f"{self._path}, line {line}: took {quote(title)} for a header.")

    def _known(self, column: int) -> int:
        return sum(map(self._is_contig, self._first.sample(column)))

    def _named(self, *names: str) -> int | None:
        index = self._table.position(*names)
        return None if index is None else index + self._shift

    def _find(self, role: str) -> int | None:
        """The column that --columns gives for a role, or else the one that the header does."""
        if (given := self._wishes.columns.get(role)) is not None:
            return None if given == NONE else self._index(given, f"--columns {role}=")
        try:
            return self._named(*NAMES.get(role, [role]))
        except InputError as error:
            hint = "" if self._wishes.is_mask else f" Or choose one with --columns {role}=NUMBER."
            raise InputError(f"{error}{hint}") from None

    def _index(self, column: str, flag: str) -> int:
        index, *others = self._headings.find(column, flag).values()
        if others:
            raise InputError(f"{flag}{column} gives several columns. Choose one.")
        return index

    def _coordinates(self) -> tuple[int, int, int]:
        """By --columns, by name, or else as in BED, after any column of row numbers."""
        found = {role: self._find(role) for role in ROLES[:3]}
        for role, ending in _ENDINGS.items():
            names = [name for name in self._header if re.fullmatch(ending, normal_name(name))]
            if found[role] is None and len(names) == 1:
                found[role] = self._named(names[0])
        first = found["chrom"] if "chrom" in self._wishes.columns else None
        if first is None and None in found.values():
            first = self._first_of_bed(found["start"], found["end"])
        chrom, start, end = (
            (first or 0) + n if at is None else at for n, at in enumerate(found.values())
        )
        name_of_end = normal_name("".join(self._header[end - self._shift :][:1]))
        is_chosen = "end" in self._wishes.columns
        is_one_base = is_chosen and self._wishes.one_based and chrom != start == end
        is_odd = not is_chosen and _NOT_AN_END.fullmatch(name_of_end)
        if is_odd or (len({chrom, start, end}) < 3 and not is_one_base):
            header = f" Its header is {some(self._header, 12)}." if self._header else ""
            one_base = "" if self._wishes.is_mask else _ONE_BASE
            raise InputError(
                f"{self._path}: it is not clear which three columns are the contig, the start and "
                f"the end.{header} {self._wishes.way_out}{one_base}"
            )
        return chrom, start, end

    def _first_of_bed(self, start: int | None, end: int | None) -> int:
        """The contig's column, where nothing names it."""
        if self._shift or (self._header and normal_name(self._header[0]) in INDEX_NAMES):
            return 1
        if start is not None and end is not None and not self._known(0):
            others = (at for at in range(min(self._width, 50)) if at not in (start, end))
            holding = [at for at in others if mostly(self._is_contig, self._first.sample(at))]
            if len(holding) == 1:
                return holding[0]
        cells, plain, shifted = self._first.sample(0), self._known(0), self._known(1)
        if not (all(map(str.isdecimal, cells)) and mostly(looks_numeric, self._first.sample(3))):
            return 0
        if shifted > plain or (shifted and not mostly(looks_numeric, self._first.sample(1))):
            return 1
        counts_up = {int(cell[:18]) - n for n, cell in enumerate(cells)} in ({0}, {1})
        if counts_up and 1 < shifted == len(cells) and not self._header:
            raise InputError(
                f"{self._path}: column 1 may hold contigs or row numbers, so it is not clear "
                f"which columns are the coordinates. {self._wishes.way_out}"
            )
        return 0

    def _counts_from_one(self, layout: BedLayout) -> bool:
        """Whether both ends are included, as widths prove or the headings of a known tool show."""
        first, coordinates = self._first, (layout.start, layout.end)
        if (size := self._find("width")) is not None:
            rows = summits.whole_rows(first, *coordinates, size)
            if 2 * sum(b - a + 1 == n for a, b, n in rows) > len(rows):
                self._notes.tell(f"{self._path}: its widths show that starts count from 1.")
                return True
            if 2 * sum(b - a == n for a, b, n in rows) > len(rows):
                return False
        rows = summits.whole_rows(first, *coordinates)
        if not rows or any(start == 0 for start, _ in rows):
            return False
        from_one = headings_count_from_one(self._names, layout.chrom, layout.start)
        if from_one:
            undo = "" if self._wishes.is_mask else " If they count from 0, add --no-one-based."
            self._notes.tell(f"{self._path}: its headings show that starts count from 1.{undo}")
            return True
        if from_one is None or all(start == end for start, end in rows):
            sign = (
                "has headings that are"
                if from_one is None
                else "has ends equal to its starts, as is"
            )
            way_out = "Give --one-based if it does, and --no-one-based if it counts from 0."
            if self._wishes.is_mask:
                way_out = "Save it as BED, with no header and with starts from 0."
            raise InputError(f"{self._path} {sign} usual in tables that count from 1. {way_out}")
        is_id = layout.chrom > self._shift and normal_name(self._names[0]) not in INDEX_NAMES
        if is_id and self._named("chromstart", "txstart", "genostart") is None:
            hint = "" if self._wishes.is_mask else " If they count from 1, add --one-based."
            self._notes.tell(f"{self._path}: read its starts as counting from 0.{hint}")
        return False

    def _strand(self, sixth: int | None) -> int | None:
        strand, first, wishes = self._find("strand"), self._first, self._wishes
        is_open = strand is None and "strand" not in wishes.columns
        if is_open and sixth is not None and mostly(STRANDS.__contains__, first.sample(sixth)):
            strand = sixth
        if not wishes.stranded:
            return strand
        signed = [at for at in range(min(len(first.columns), 50)) if _are_signs(first.sample(at))]
        if is_open and strand is None and len(signed) == 1:
            return signed[0]
        if strand is None and not wishes.strand_needed_by:
            return None
        if strand is None:
            raise InputError(
                f"{wishes.strand_needed_by}: {self._path} has no strand in column 6, or in one "
                "named strand. Give its column with --columns strand=NUMBER."
            )
        if is_open and signed and not {"+", "-"} & set(first.sample(strand)):
            raise InputError(
                f"{self._path}: the strands should be in column {strand + 1}, but column "
                f"{signed[0] + 1} looks more like them. Choose with --columns strand=NUMBER."
            )
        return strand

    def _split(self, layout: BedLayout) -> int | None:
        given = self._wishes.columns
        if (split := self._find("split")) is not None or "split" in given:
            return split
        taken = {layout.chrom, layout.start, layout.end, layout.strand}
        taken |= {self._find(role) for role in given}
        others = [at for at in range(len(self._names)) if at not in taken]
        columns = ((at, self._names[at], self._first.column(at)) for at in others)
        split = find_split_column(self._path, columns, "Choose one with --columns split=NUMBER")
        if split is None:
            layout.unused = sorted(set(others).difference(layout.labels.values()))
        return split

    def _summits(self, layout: BedLayout) -> Summits:
        first, given, tenth = self._first, self._wishes.columns.keys(), layout.chrom + 9
        roles = ("abs_summit", "summit")
        for role in given & roles or roles:
            column = self._find(role)
            if column is not None and (role in given or column not in layout.labels.values()):
                absolute = role == "abs_summit"
                return summits.in_column(first, column, layout.start, layout.end, absolute)
            if role in given or column is not None:
                return Summits()
        is_named = tenth == self._named("peak")
        if self._header and not is_named and tenth != self._named("9", "v10", "x10"):
            return Summits()
        is_taken = tenth in (*layout.labels.values(), layout.split, self._find("name"))
        if layout.strand != layout.chrom + 5 or self._width <= tenth or is_taken:
            return Summits()
        return summits.in_tenth_column(self._path, first, layout.chrom, is_named)

    def _labels(self) -> dict[str, int]:
        labels = {}
        for given in self._wishes.labels:
            for label, at in self._headings.find(given, "--label-column ").items():
                heading = self._headings.names[at]
                labels[heading if heading.isdecimal() and label.isdecimal() else label] = at
        return labels

    def _check_labels(self, layout: BedLayout) -> None:
        for label, index in layout.labels.items():
            if index in (layout.start, layout.end):
                raise InputError(
                    f"--label-column {label} is a coordinate of {self._path}. Numbers count all "
                    "its columns from 1."
                )
            if index == layout.split and "split" not in self._wishes.columns:
                raise InputError(
                    f"{self._path}: column {index + 1} gives the splits, so leave it out of "
                    f"--label-column. {OR_NONE}"
                )
            if index == layout.strand:
                raise InputError(
                    f"{self._path}: column {index + 1} is the strand, not a label. Use --stranded "
                    "to reverse-complement rows on -, or use --columns strand=none."
                )
            if not self._header and mostly(("+", "-").__contains__, self._first.sample(index)):
                self._notes.warn(
                    "labels-like-strands",
                    f"{self._path}: the labels in column {index + 1} look like strands.",
                )


def _are_signs(cells: Sequence[str]) -> bool:
    return set(cells) <= STRANDS.keys() and not set(cells) <= {".", "*"}
