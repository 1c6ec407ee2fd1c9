"""Reads the alleles of a table that has columns of contigs, positions, REFs and ALTs."""

from collections.abc import Mapping
from itertools import chain

import numpy as np

from genobeam.arrays import TEXT, Columns, Ints
from genobeam.errors import InputError, Notes, some
from genobeam.inputs import bed_layout
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.numbers import looks_numeric
from genobeam.inputs.rows import ColumnFinder, Layout, RowFormat, RowOptions, RowParser, open_table
from genobeam.inputs.table import normal_name
from genobeam.inputs.text import TextFile

_NAMES = {
    "chrom": bed_layout.NAMES["chrom"],
    "pos": ("pos", "positionvcf", "position", "bp", "base_pair_location"),
    "ref": ("ref", "referenceallelevcf", "ref_allele", "reference_allele", "reference"),
    "alt": (
        *("alt", "alternateallelevcf", "alt_allele", "alternate_allele", "alternative_allele"),
        *("alternate", "alternative"),
    ),
    "name": ("name", "id", "variant_id", "variant", "rsid", "rs_id", "snp", "snp_id"),
}
_NEEDED = {"chrom": "contigs", "pos": "positions", "ref": "REF alleles", "alt": "ALT alleles"}


class VariantFormat(RowFormat):
    """Tells the rows of a table of variants by their contigs, positions and alleles."""

    def __init__(self, contigs: Contigs, given: Mapping[str, str]) -> None:
        super().__init__(given)
        self._contigs = contigs

    def is_row(self, cells: list[str]) -> bool:
        cells = cells[:50]
        has_place = any(cell in self._contigs for cell in cells) and len(cells) > 3
        has_alleles = sum(bool(cell) and not cell.upper().strip("ACGTN,") for cell in cells) > 1
        return any(map(looks_numeric, cells)) and (has_place or has_alleles)

    def is_header(self, cells: list[str]) -> bool:
        names, wanted = set(map(normal_name, cells[:1000])), set(self._headed.values())
        known = sum(not names.isdisjoint(_NAMES[role]) for role in _NEEDED)
        is_named = known > 1 or (known and len(cells) > 3) or (wanted and wanted <= names)
        return bool(is_named) and len(cells) > 1 and (known > 2 or not self.is_row(cells))

    def may_be_row(self, line: str) -> bool:
        return any(map(looks_numeric, line.replace(";", ",").replace("\t", ",").split(",")))


class _Finder(ColumnFinder[RowOptions]):
    names = _NAMES

    def layout(self) -> Layout:
        found = {role: at for role in _NEEDED if (at := self._find(role)) is not None}
        if lacking := [role for role in _NEEDED if role not in found]:
            header = f" Its header is {some(self._header, 12)}." if self._header else ""
            hint = " Positions count from 1, unless you add --no-one-based." * ("pos" in lacking)
            raise InputError(
                f"{self._path} has no column of {' or '.join(map(_NEEDED.__getitem__, lacking))}."
                f"{header} Say which, with --columns "
                f"{','.join(f'{role}=COLUMN' for role in lacking)}.{hint}"
            )
        if len(set(found.values())) < len(found):
            raise InputError(f"--columns gives one column of {self._path} two roles. Correct it.")
        return self._layout_around(found)


class VariantRows(RowParser[Layout, RowOptions]):
    """Parses a table of variants. Its own columns are `chrom`, `position`, `ref` and `alt`."""

    @property
    def _needs_every_column(self) -> bool:
        return True

    def alleles(self) -> Columns:
        """Returns the columns with a row for each ALT allele. `row` is its row in the labels."""
        count = len(self.columns["line"])
        found = {"name": np.full(count, ".", TEXT), **self.columns, "row": np.arange(count)}
        if (commas := np.strings.count(found["alt"], ",")).any():
            alts = chain.from_iterable(cell.split(",") for cell in found["alt"].tolist())
            found = {name: column.repeat(commas + 1) for name, column in found.items()}
            found["alt"] = np.array([alt.strip() for alt in alts], TEXT)
        return found

    def _places(self, widths: Ints) -> Columns:
        places, chunk = self.layout.places, self._chunk
        found = {role: chunk.column(places[role]) for role in ("chrom", "ref", "alt")}
        for row in self._failing([not cell for cell in found["ref"]]):
            self._set_aside(row, "no REF", "its REF is empty")
        first = self.options.one_based is not False
        return {
            "chrom": np.array(found["chrom"], TEXT),
            "position": self._whole_numbers(places["pos"], "position") - first,
            **{role: np.array([*map(str.upper, found[role])], TEXT) for role in ("ref", "alt")},
        }


def read_table(file: TextFile, contigs: Contigs, options: RowOptions, notes: Notes) -> VariantRows:
    """Reads all rows of a table of variants."""
    if (table := open_table(file, VariantFormat(contigs, options.given))) is None:
        raise InputError(f"{file.path} has no rows. Each needs a contig, a position, REF and ALT.")
    rows = VariantRows(table, _Finder(table.reader, table.first, options).layout(), options)
    rows.read(notes)
    notes.record(file.path, positions=f"from {int(options.one_based is not False)}")
    return rows
