"""Reads the splits that --splits-from gives: BED rows, or ChromBPNet's lists of chromosomes."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from genobeam.core.arrays import TEXT, Array, Ints
from genobeam.errors import InputError, quote
from genobeam.inputs import numbers
from genobeam.inputs.bed_layout import split_name
from genobeam.inputs.text import TextFile

WHOLE_CONTIG = 1 << 40
"""The end of a region that is all of its contig."""
_SPLITS = "train, valid, test or foldN"
_CELL = re.compile(r'[^\s,;"]+')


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

    @classmethod
    def of(cls, path: str, rows: Iterable[tuple[str, int, int, str]]) -> Self:
        columns = list(zip(*rows, strict=True))
        if not columns:
            raise InputError(f"{path} gives no splits: it names no region or contig.")
        chrom, start, end, split = columns
        return cls(
            path, np.array(chrom, TEXT), np.array(start), np.array(end), np.array(split, TEXT)
        )


def read_regions(file: TextFile) -> Regions:
    file.check_size()
    if next(file.blocks(), b"").lstrip().startswith((b"{", b"[")):
        return Regions.of(file.path, _listed_contigs(file))
    return Regions.of(file.path, _rows(file))


def _rows(file: TextFile) -> Iterator[tuple[str, int, int, str]]:
    column, may_be_header = None, True
    for first, lines in file.lines():
        for number, line in enumerate(lines, first):
            cells = line.replace('"', "").split("\t") if "\t" in line else _CELL.findall(line)
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells[0].startswith("#") or re.match(r"(track|browser) ", line):
                continue
            where = f"{file.path}, line {number}"
            is_first, may_be_header = may_be_header, False
            try:
                start, end = numbers.whole_number(cells[1]), numbers.whole_number(cells[2])
            except (IndexError, ValueError):
                if is_first and not any(cell[:1].isdigit() for cell in cells[1:3]):
                    continue
                raise InputError(
                    f"{where}: {quote(line)} is not a contig, a start, an end and a split."
                ) from None
            if not -WHOLE_CONTIG < start <= end < WHOLE_CONTIG:
                raise InputError(f"{where}: {start} to {end} is not a region.")
            if column is None:
                column = next((n for n in range(3, len(cells)) if split_name(cells[n])), 3)
            if not (split := split_name("".join(cells[column : column + 1]))):
                raise InputError(f"{where}: column {column + 1} should be a split: {_SPLITS}.")
            yield cells[0], start, end, split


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
