"""Parses the lines of a GTF or GFF3 file with pyarrow, and the attributes in their last column."""

import re
from collections.abc import Iterator
from enum import IntEnum
from functools import cache
from itertools import islice, repeat
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from genobeam.arrays import Ints
from genobeam.errors import quote
from genobeam.inputs import numbers
from genobeam.inputs.bad_rows import BadRow, BadRows
from genobeam.inputs.delimited import PADDING, arrow_table, is_open, split, unclosed_quote
from genobeam.inputs.text import LineBlock, TextFile

_COLUMNS = ("chrom", "source", "type", "start", "end", "score", "strand", "frame", "attributes")
_SCHEMA = pa.schema([*((name, pa.string()) for name in _COLUMNS), ("line", pa.int64())])
_NOT_ROWS = ("#", '"#', "track ", "browser ")
_BATCH_LINES = 20_000
_FAR = 1 << 60
_GFF3_START = r"^[\s;]*[^\s=;\"]+\s*="


class Kind(IntEnum):
    """What the type in a line's third column makes it."""

    GENE = 0
    TRANSCRIPT = 1
    EXON = 2
    EXON_PART = 3
    OTHER = 4


_TYPES = {
    Kind.GENE: r"(\w+_)?(pseudo)?gene",
    Kind.EXON: r"(\w+_)?exon",
    Kind.EXON_PART: r"cds|(\w+_|[35]'?-?)?utr|(start|stop)_codon",
    Kind.TRANSCRIPT: r"\w*(rna|transcript|gene_segment)",
}


class Lines(NamedTuple):
    """Lines that differ only in their coordinates, such as the exons of one transcript."""

    chrom: str
    strand: str
    kind: Kind
    is_gff3: bool
    id: str
    """GFF3's `ID`, or GTF's `transcript_id`."""
    parent: str
    """GFF3's `Parent`, or GTF's `gene_id`."""
    line: int
    attributes: str
    """Those of the first line."""
    starts: list[int]
    """From 0."""
    ends: list[int]


def read_lines(file: TextFile, bad: BadRows) -> Iterator[Lines]:
    """Reads all that comes before a GFF3's sequences. Lines that cannot be read go to `bad`."""
    rows = _rows(file)
    while lines := dict(islice(rows, _BATCH_LINES)):
        table = _checked(_parse(file.path, lines, bad), bad)
        is_gff3 = pc.match_substring_regex(table["attributes"], _GFF3_START)
        yield from _grouped(table.filter(is_gff3), is_gff3=True)
        yield from _grouped(table.filter(pc.invert(is_gff3)), is_gff3=False)


def values(attributes: str, key: str) -> list[str]:
    """Returns an attribute's values. GTF repeats a key or its quotes, and GFF3 uses commas."""
    found = []
    for equals, value in _finder(key).findall(";" + attributes) if key in attributes else ():
        for item in value.split('"')[1::2] if value.startswith('"') else [value.strip(' "')]:
            found += [unquote(part) for part in item.split(",")] if equals else [item]
    return [value for value in found if value]


def keys(attributes: str) -> list[str]:
    """Returns the names of a line's attributes."""
    return re.findall(r'(?:^|;)\s*([^\s=;"]+)(?:\s*=|\s+"[^"]*"|\s)', attributes)


@cache
def _finder(key: str) -> re.Pattern[str]:
    return re.compile(rf';\s*{re.escape(key)}(?:\s*(=)\s*|\s+)("[^"]*"(?:[\s,]*"[^"]*")*|[^;]*)')


def _rows(file: TextFile) -> Iterator[tuple[int, str]]:
    for first, batch in file.lines():
        for number, padded in enumerate(batch, first):
            line = padded.strip(PADDING)
            if line.startswith(("##FASTA", ">")):
                return
            if line and not line.startswith(_NOT_ROWS):
                yield number, line


def _parse(path: str, lines: dict[int, str], bad: BadRows) -> pa.Table:
    """Returns the nine columns as text, and each line's number."""
    block = LineBlock(1, len(lines), "\n".join([*lines.values(), ""]).encode())
    table = arrow_table(block, "\t")
    if table is not None and table.num_columns == len(_COLUMNS):
        columns = map(pc.utf8_trim_whitespace, table.columns)
        return pa.table([*columns, np.array(list(lines))], schema=_SCHEMA)
    rows = []
    for number, line in lines.items():
        if is_open(line, "\t"):
            raise unclosed_quote(path, number)
        if len(cells := split(line, "\t")) == len(_COLUMNS):
            rows.append(dict(zip(_COLUMNS, cells, strict=True), line=number))
        else:
            detail = f"{quote(line)} does not have nine columns with tabs between them"
            bad.add(BadRow(number, "", "", "", "not nine columns", detail))
    return pa.Table.from_pylist(rows, _SCHEMA)


def _checked(table: pa.Table, bad: BadRows) -> pa.Table:
    """Returns the sound lines, with coordinates counted from 0 and types as kinds."""
    start, end = _positions(table["start"]), _positions(table["end"])
    strands = pc.is_in(table["strand"], pa.array(["+", "-", ".", "?", "*"])).to_numpy()
    good = np.ones(len(table), bool)
    for failing, reason, detail in (
        (start < 1, "bad start", "the start, {start}, is not a whole number from 1, in full"),
        (end < 1, "bad end", "the end, {end}, is not a whole number from 1, in full"),
        (end < start, "end before start", "the end, {end}, is before the start, {start}"),
        (~strands, "bad strand", "the strand, {strand}, is not +, - or ."),
    ):
        for row in table.filter(failing & good).to_pylist():
            cells = {name: quote(row[name]) for name in ("start", "end", "strand")}
            chrom, first, last = (row[name][:200] for name in ("chrom", "start", "end"))
            bad.add(BadRow(row["line"], chrom, first, last, reason, detail.format(**cells)))
        good &= ~failing
    types = pc.unique(table["type"])
    kinds = np.array([_kind(name) for name in types.to_pylist()], np.int8)
    columns = {name: table[name] for name in ("chrom", "strand", "line", "attributes")}
    columns["kind"] = kinds[pc.index_in(table["type"], types).to_numpy()]
    return pa.table(columns | {"start": start - 1, "end": end}).filter(good)


def _positions(cells: pa.ChunkedArray) -> Ints:
    """Reads whole numbers, with 0 for a cell that is not one."""
    try:
        return np.asarray(pc.cast(cells, pa.int64()).to_numpy().clip(0, _FAR))
    except pa.ArrowInvalid:  # R writes 100000 as 1e+05
        found = [numbers.whole_or_none(cell) or 0 for cell in cells.to_pylist()]
        return np.array(found, np.int64).clip(0, _FAR)


def _kind(name: str) -> Kind:
    matches = (kind for kind, form in _TYPES.items() if re.fullmatch(form, name, re.IGNORECASE))
    return next(matches, Kind.OTHER)


def _grouped(table: pa.Table, is_gff3: bool) -> Iterator[Lines]:
    own, parent = ("ID", "Parent") if is_gff3 else ("transcript_id", "gene_id")
    ids, parents = _first_values(table, own), _first_values(table, parent)
    if is_gff3:  # the id of an exon that has a parent says nothing, and would keep exons apart
        is_part = pc.is_in(table["kind"], pa.array([Kind.EXON, Kind.EXON_PART], pa.int8()))
        ids = pc.if_else(pc.and_(is_part, pc.not_equal(parents, "")), "", ids)
    table = table.append_column("id", ids).append_column("parent", parents)
    table = table.append_column("row", pa.array(np.arange(len(table))))
    groups = table.group_by(["chrom", "strand", "kind", "id", "parent"], use_threads=False)
    lists = groups.aggregate([("row", "min"), ("start", "list"), ("end", "list")])
    lists = lists.sort_by("row_min")
    rows = table.take(lists["row_min"])
    # Arrow's own `to_pylist` is several times slower than the way through NumPy.
    first = {name: rows[name].to_numpy().tolist() for name in rows.column_names}
    places = (map(np.ndarray.tolist, lists[name].to_numpy()) for name in ("start_list", "end_list"))
    kinds = map(list(Kind).__getitem__, first["kind"])
    shared = first["chrom"], first["strand"], kinds, repeat(is_gff3), first["id"], first["parent"]
    return map(Lines, *shared, first["line"], first["attributes"], *places)


def _first_values(table: pa.Table, key: str) -> pa.ChunkedArray:
    """Returns each line's value of one attribute, as written; empty where there is none."""
    pattern = rf'(?:^|;)\s*{key}(?:\s*=\s*|\s+)(?P<value>"[^"]*"|[^;]*)'
    found = pc.struct_field(pc.extract_regex(table["attributes"], pattern), "value")
    return pc.utf8_trim(found.fill_null(""), ' "')
