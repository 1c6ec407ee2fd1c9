"""Reads the splits that --splits-from gives: BED rows, or ChromBPNet's lists of chromosomes."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from genobeam.arrays import TEXT, Array, Bools, Ints
from genobeam.errors import InputError, Notes, quote
from genobeam.inputs import numbers
from genobeam.inputs.bed_layout import NAMES
from genobeam.inputs.columns import split_name
from genobeam.inputs.delimited import split_lines
from genobeam.inputs.table import normal_name
from genobeam.inputs.text import TextFile

WHOLE_CONTIG = 1 << 40
"""The end of a region that is all of its contig."""
_SPLITS = "train, valid, test or foldN"


@dataclass(frozen=True)
class Regions:
    """Stretches of some genome, each in a split. They may overlap."""

    path: str
    chrom: Array
    start: Ints
    end: Ints
    split: Array
    lengths: dict[str, int] = field(default_factory=dict)
    """Of that genome's contigs, as far as they are known."""
    is_free: Bools | None = None
    """For a dataset that genobeam made, the regions where it has had no window."""

    @classmethod
    def of(cls, path: str, rows: Iterable[tuple[str, int, int, str]]) -> Self:
        """Makes regions from rows of a contig, a start, an end and a split."""
        columns = list(zip(*rows, strict=True))
        if not columns:
            raise InputError(f"{path} gives no splits: it names no region or contig.")
        chrom, start, end, split = columns
        return cls(
            path, np.array(chrom, TEXT), np.array(start), np.array(end), np.array(split, TEXT)
        )


def read_regions(file: TextFile, notes: Notes) -> Regions:
    """Reads a table of regions and their splits, or JSON lists of whole contigs."""
    file.check_size()
    if next(file.blocks(), b"").lstrip().startswith((b"{", b"[")):
        return Regions.of(file.path, _listed_contigs(file))
    return Regions.of(file.path, _rows(file, notes))


def _rows(file: TextFile, notes: Notes) -> Iterator[tuple[str, int, int, str]]:
    places, column, may_be_header = [0, 1, 2], None, True
    for number, cells in split_lines(file):
        if may_be_header and (named := _named_columns(cells)):
            places, column, may_be_header = list(named[:3]), named[3], False
            continue
        line = " ".join(cells)
        if line.startswith(("#", "track ", "browser ")):
            continue
        where = f"{file.path}, line {number}"
        is_first, may_be_header = may_be_header, False
        try:
            start, end = (numbers.whole_number(cells[at]) for at in places[1:])
        except (IndexError, ValueError):
            if is_first and not any(cell[:1].isdigit() for cell in cells[1:3]):
                continue
            raise InputError(
                f"{where}: {quote(line)} is not a contig, a start, an end and a split. If its "
                "columns are in another order, name them chrom, start, end and split in a "
                "header."
            ) from None
        if not -WHOLE_CONTIG < start <= end < WHOLE_CONTIG:
            raise InputError(f"{where}: {start} to {end} is not a region.")
        if column is None:
            column = next((n for n, cell in enumerate(cells) if n and split_name(cell)), 3)
        if not (split := split_name("".join(cells[column : column + 1]))):
            raise InputError(f"{where}: column {column + 1} should be a split: {_SPLITS}.")
        yield cells[places[0]], start, end, split
    if column is not None:
        roles = zip(("chrom", "start", "end", "split"), (*places, column), strict=True)
        notes.record(file.path, columns=",".join(f"{role}={at + 1}" for role, at in roles))


def _named_columns(cells: Sequence[str]) -> tuple[int, int, int, int | None] | None:
    """Returns where a header has the contig, the start, the end and any split."""
    names = [normal_name(cell) for cell in cells]
    chrom, start, end, split = (
        next((names.index(name) for name in wanted if name in names), None)
        for wanted in (NAMES["chrom"], NAMES["start"], NAMES["end"], ["split"])
    )
    return None if chrom is None or start is None or end is None else (chrom, start, end, split)


def _listed_contigs(file: TextFile) -> Iterator[tuple[str, int, int, str]]:
    shape = 'It should look like {"train": ["chr2", "chr4"], "valid": ["chr8"], "test": ["chr1"]}.'
    try:
        lists = json.loads(b"".join(file.blocks()), object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file.path} is not valid JSON: {error}. {shape}") from None
    if not isinstance(lists, tuple):
        raise InputError(f"{file.path} does not give each split a list of contigs. {shape}")
    seen: dict[str, str] = {}
    for key, names in lists:
        if not (split := split_name(key)):
            raise InputError(f"{file.path}: {quote(key)} is not {_SPLITS}. {shape}")
        if not isinstance(names, list) or not all(isinstance(name, str | int) for name in names):
            raise InputError(f"{file.path}: {key} is not a list of contigs. {shape}")
        for name in map(str, names):
            if seen.setdefault(name, split) != split:
                raise InputError(
                    f"{file.path} lists {quote(name)} in both {seen[name]} and {split}. "
                    "Give each contig to one."
                )
            yield name, 0, WHOLE_CONTIG, split
