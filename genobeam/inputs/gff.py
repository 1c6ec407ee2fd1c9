"""Parses the lines of a GTF or GFF3 file with pyarrow, and the attributes in their last column."""

import re
from collections.abc import Iterator
from enum import IntEnum
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from genobeam.arrays import Ints
from genobeam.errors import InputError, quote
from genobeam.inputs import numbers
from genobeam.inputs.table import PADDING, BadRow, BadRows
from genobeam.inputs.text import TextFile

_COLUMNS = ("chrom", "source", "type", "start", "end", "score", "strand", "frame", "attributes")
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
    """All that comes before a GFF3's sequences. Lines that cannot be read go to `bad`."""
    for line_numbers, lines in _batches(file):
        table = _checked(_parse(file.path, line_numbers, lines, bad), bad)
        is_gff3 = pc.match_substring_regex(table["attributes"], _GFF3_START)
        yield from _grouped(table.filter(is_gff3), is_gff3=True)
        yield from _grouped(table.filter(pc.invert(is_gff3)), is_gff3=False)


def values(attributes: str, key: str) -> list[str]:
    """An attribute's values. GTF repeats a key or its quotes, and GFF3 puts commas between."""
    found = []
    for equals, value in _finder(key).findall(";" + attributes) if key in attributes else ():
        for item in value.split('"')[1::2] if value.startswith('"') else [value.strip(' "')]:
            found += [unquote(part) for part in item.split(",")] if equals else [item]
    return [value for value in found if value]


def keys(attributes: str) -> list[str]:
    return re.findall(r'(?:^|;)\s*([^\s=;"]+)(?:\s*=|\s+"[^"]*"|\s)', attributes)


@cache
def _finder(key: str) -> re.Pattern[str]:
    return re.compile(rf';\s*{re.escape(key)}(?:\s*(=)\s*|\s+)("[^"]*"(?:[\s,]*"[^"]*")*|[^;]*)')


def _batches(file: TextFile) -> Iterator[tuple[list[int], list[str]]]:
    line_numbers: list[int] = []
    lines: list[str] = []
    for number, line in _rows(file):
        line_numbers.append(number)
        lines.append(line)
        if len(lines) == _BATCH_LINES:
            yield line_numbers, lines
            line_numbers, lines = [], []
    if lines:
        yield line_numbers, lines


def _rows(file: TextFile) -> Iterator[tuple[int, str]]:
    for first, batch in file.lines():
        for number, padded in enumerate(batch, first):
            line = padded.strip(PADDING)
            if line.startswith(("##FASTA", ">")):
                return
            if line and not line.startswith(_NOT_ROWS):
                yield number, line


def _parse(path: str, line_numbers: list[int], lines: list[str], bad: BadRows) -> pa.Table:
    """The nine columns as text, and each line's number."""
    skipped = []

    def set_aside(row: csv.InvalidRow) -> str:
        skipped.append(row.number - 1)
        detail = f"{quote(row.text)} does not have nine columns with tabs between them"
        bad.add(BadRow(line_numbers[row.number - 1], "", "", "", "not nine columns", detail))
        return "skip"

    data = "\n".join([*lines, ""]).encode()
    table = csv.read_csv(
        pa.BufferReader(data),
        csv.ReadOptions(column_names=_COLUMNS, use_threads=False, block_size=len(data) + 1),
        csv.ParseOptions(delimiter="\t", invalid_row_handler=set_aside),
        csv.ConvertOptions(column_types=dict.fromkeys(_COLUMNS, pa.string())),
    )
    if len(table) + len(skipped) < len(lines):
        at = next((at for at, line in enumerate(lines) if line.count('"') % 2), 0)
        raise InputError(f'{path}, line {line_numbers[at]}: a quote (") is not closed. Remove it.')
    columns = {name: pc.utf8_trim_whitespace(table[name]) for name in _COLUMNS}
    return pa.table(columns | {"line": np.delete(line_numbers, skipped)})


def _checked(table: pa.Table, bad: BadRows) -> pa.Table:
    """The sound lines, with their coordinates counted from 0 and their types as kinds."""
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
    """0 for a cell that is not a whole number."""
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
    first = table.take(lists["row_min"]).to_pydict()
    for at, (starts, ends) in enumerate(
        zip(lists["start_list"].to_pylist(), lists["end_list"].to_pylist(), strict=True)
    ):
        yield Lines(
            first["chrom"][at],
            first["strand"][at],
            Kind(first["kind"][at]),
            is_gff3,
            first["id"][at],
            first["parent"][at],
            first["line"][at],
            first["attributes"][at],
            starts,
            ends,
        )


def _first_values(table: pa.Table, key: str) -> pa.ChunkedArray:
    """Each line's value of one attribute, as it is written; empty where there is none."""
    pattern = rf'(?:^|;)\s*{key}(?:\s*=\s*|\s+)(?P<value>"[^"]*"|[^;]*)'
    found = pc.struct_field(pc.extract_regex(table["attributes"], pattern), "value")
    return pc.utf8_trim(found.fill_null(""), ' "')
