"""Windows from the rows of a BED file."""

from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from genobeam.core import limits
from genobeam.core.arrays import Array, Columns, Ints
from genobeam.core.notes import Notes
from genobeam.errors import InputError, counted
from genobeam.inputs.bed import BedRows
from genobeam.inputs.contigs import Contigs
from genobeam.windows.splits import split_order
from genobeam.windows.windows import Drops, Origin, Windows

Edge: TypeAlias = Literal["pad", "shift", "drop", "error"]


def from_rows(rows: BedRows, contigs: Contigs, length: int | None, mirror: bool = True) -> Windows:
    """A window of `length` centred on each row or, with no length, each row as it is."""
    drops = Drops(contigs, Origin(rows.contig, rows.start, rows.end, rows.line), rows.bad)
    features: Columns = {}
    if "name" in rows.text:
        features["name"] = rows.text["name"]
    start = rows.start if length is None else _starts(rows, length, mirror)
    end = rows.end if length is None else start + length
    windows = replace(Windows.of(drops, start, end, features), minus=rows.minus)
    return with_splits(windows, rows.text["split"]) if "split" in rows.text else windows


def with_splits(windows: Windows, splits: Array) -> Windows:
    """Puts each window in the split that is named for it."""
    cells: list[str] = splits.tolist()
    names = tuple(sorted(set(cells), key=split_order))
    numbers = {name: at for at, name in enumerate(names)}
    split = np.fromiter(map(numbers.__getitem__, cells), np.int16, len(cells))
    return replace(windows, split_names=names, split=split)


def _starts(rows: BedRows, length: int, mirror: bool) -> Ints:
    """Where a window cannot be centred exactly, it leans one way along the contig or its strand."""
    forward = rows.centre - length // 2
    if not mirror:
        return forward
    return np.where(rows.minus, (rows.twice_centre - 1) // 2 - (length - 1) // 2, forward)


def whole_contigs(contigs: Contigs) -> Windows:
    """Each FASTA record as it is."""
    start = np.zeros(len(contigs.names), np.int64)
    origin = Origin(np.arange(len(start)), start, contigs.lengths)
    return Windows.of(Drops(contigs, origin), start, contigs.lengths)


def check_lengths(windows: Windows, path: str) -> Windows:
    """Holds windows of their own lengths to the limit, and drops those with no bases."""
    lengths = windows.end - windows.start
    if len(over := np.flatnonzero(lengths > limits.WINDOW_LENGTH)):
        raise InputError(
            f"{_describe(windows, over[0], path)} has {lengths[over[0]]:,} bases, over the limit "
            f"of {limits.WINDOW_LENGTH:,} for one record ({len(over):,} in all). "
            "Shorten or exclude them, or tile without --variable-length."
        )
    return windows.drop(lengths == 0, "no bases")


def fit_to_contigs(windows: Windows, edge: Edge, path: str, notes: Notes) -> Windows:
    """Deals with windows whose stored bases leave their contig."""
    lengths = windows.contigs.lengths[windows.contig]
    outside = (windows.start < 0) | (windows.end > lengths)
    if not outside.any():
        return windows
    how_many = counted(int(outside.sum()), "window")
    if edge == "error":
        raise InputError(
            f"{_describe(windows, int(np.argmax(outside)), path)} gives a window that leaves its "
            f"contig ({how_many} in all). Use --edge pad, shift or drop."
        )
    if edge == "drop":
        return windows.drop(outside, "leaves its contig")
    if edge == "pad":
        notes.tell(f"Padded {how_many} with N past a contig's end; see --edge.")
        return windows
    size = windows.end - windows.start
    start = np.maximum(np.minimum(windows.start, lengths - size), 0)
    notes.tell(f"Shifted {how_many} to fit inside a contig.")
    shifted = replace(windows, start=start, end=start + size)
    return shifted.drop(size > lengths, "longer than its contig")


def warn_of_repeats(windows: Windows, path: str, notes: Notes) -> None:
    """Counts repeats within a split. Those across splits overlap, and are left to --leakage."""
    origin, rows = windows.drops.origin, windows.origin
    keys = [windows.minus, windows.split, origin.end[rows], origin.start[rows]]
    keys += [windows.start, windows.contig]
    order = np.lexsort(keys)
    repeats = np.logical_and.reduce([key[order][1:] == key[order][:-1] for key in keys])
    if repeats.any():
        first = _describe(windows, int(order[1:][repeats].min()), path)
        count = counted(int(repeats.sum()), "repeat")
        notes.warn(f"{first} repeats another row of its split, and counts twice ({count}).")


def _describe(windows: Windows, index: int, path: str) -> str:
    origin, row = windows.drops.origin, windows.origin[index]
    line = "" if origin.line is None else f", line {origin.line[row]}"
    name = windows.contigs.names[origin.contig[row]]
    return f"{path}{line}: {name}:{origin.start[row]}-{origin.end[row]}"
