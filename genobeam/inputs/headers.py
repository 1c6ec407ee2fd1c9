"""Tells the rows of a BED-like table from its header and its titles."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

from genobeam.core.notes import Notes
from genobeam.inputs.columns import NONE, ROLES, column_number
from genobeam.inputs.numbers import BLANKS, looks_numeric
from genobeam.inputs.table import Table, normal_name

IsContig = Callable[[str], bool]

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


def headings_count_from_one(headings: Sequence[str], chrom: int, start: int) -> bool | None:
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


def open_table(
    path: str, is_contig: IsContig, given: Mapping[str, str], encoding: str | None, notes: Notes
) -> Table:
    """Opens a table, of whose columns `given` holds what --columns says."""
    numbered = {role: column_number(text.removeprefix("number=")) for role, text in given.items()}
    headings = (given[role].removeprefix("heading=") for role in given if numbered[role] is None)
    named = set(map(normal_name, headings)) - {NONE}
    start, end = numbered.get("start"), numbered.get("end")
    pairs = [(1, 2), (2, 3)] if start is None or end is None else [(start, end)]

    def is_header(cells: list[str]) -> bool:
        names = {normal_name(cell) for cell in cells[:1000]}
        known = [role for role in ROLES[:3] if names.intersection(NAMES[role])]
        if len(known) == 3 or (named and named <= names and len(cells) > 1):
            return not (given and is_row(cells))
        counted = cells[1:] if cells[:1] == [""] else cells  # pandas numbers unnamed columns
        is_counted = len(counted) > 2 and all(cell == str(n) for n, cell in enumerate(counted))
        return is_counted and (len(counted) < len(cells) or not is_contig("0"))

    def is_row(cells: list[str]) -> bool:
        if len(cells) > 1 and is_contig(cells[0]):
            return len(cells) > 2 or looks_numeric(cells[1])
        names_a_contig = any(is_contig(cell) and not cell.isdigit() for cell in cells[:50])
        return any(
            max(pair) < len(cells) and all(looks_numeric(cells[at]) for at in pair)
            for pair in ([*pairs, *pairwise(range(50))] if names_a_contig else pairs)
        )

    def may_be_row(line: str) -> bool:
        """A title is prose: it neither starts with a place nor has numbers in cells of its own."""
        first, *words = re.split(r'[\s,;|:"]+', line.strip(' \t,;"'), maxsplit=3)
        values = [word[:1].isdigit() or word.lower() in BLANKS for word in words[:2]]
        if is_contig(first) and (not values or any(values)):
            return True
        cells = [cell.strip(' "') for cell in re.split(r"[\t;]|,(?! )", line)]
        places = [cells[at] for at in pairs[0] if at < len(cells) and cells[at]]
        return any(looks_numeric(c) or c.lower() in BLANKS for c in places) or values == [
            True,
            True,
        ]

    return Table(path, is_row, is_header, may_be_row, encoding, notes)
