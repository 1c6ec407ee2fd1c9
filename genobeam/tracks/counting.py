"""Settles how each file of reads in a targets table is counted, from its cells and the flags."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from genobeam import storage
from genobeam.errors import InputError, Notes, quote, some
from genobeam.inputs import numbers
from genobeam.inputs.files import identify
from genobeam.inputs.table import normal_name
from genobeam.tracks.discovery import refuse_all
from genobeam.tracks.formats import FORMATS, is_vague
from genobeam.tracks.spec import UNMAPPED, USUALLY_EXCLUDED, Counting, Track, TrackSpec, read_shift

_FLAGS = {"count": "--count", "shift": "--cut-shift", "min_mapq": "--min-mapq"}
_SHIFTS = (
    "To equal ChromBPNet, the shift is +4/-4 for unshifted ATAC-seq reads, and 0/+1 for DNase-seq "
    "or for files already shifted by +4/-5, such as 10x fragments."
)


def with_countings(
    tracks: Sequence[Track],
    rows: Sequence[dict[str, str]],
    flags: dict[str, Any],
    folder: str,
    notes: Notes,
) -> list[Track]:
    """Returns the tracks, with `reads` set in the spec of each file of reads.

    Args:
        tracks: With their formats settled.
        rows: The cells of each, by column.
        flags: By column, what the command gives for blank cells; None where it gives nothing.
        folder: The table's, where a list of barcodes is looked for first.
        notes: Hears how each file is counted.
    """
    flags = {column: value for column, value in flags.items() if value is not None}
    settled, problems, used = [], [], set[str]()
    strands: dict[str, set[str]] = defaultdict(set)
    for track, row in zip(tracks, rows, strict=True):
        try:
            if (kind := FORMATS[track.spec.format]).read_columns:
                stated = _stated(track, row)
                filled = _from_flags(track, stated, flags)
                used.update(filled)
                counting = _counting(track, stated | filled, folder)
                if counting.count != "coverage" and is_vague(row.get("format", "")):
                    kind.check_has_reads(track.file.path)
                track = track._replace(spec=track.spec.model_copy(update={"reads": counting}))
            else:
                _check_nothing_to_count(track, row, strands[track.file.digest])
        except ValueError as error:
            problems.append(f"Track {quote(track.spec.identifier)}: {error}")
        settled.append(track)
    refuse_all(problems)
    if unused := sorted(flags.keys() - used):
        raise InputError(
            f"{_FLAGS[unused[0]]} has no effect, since no track is a file of reads that needs it."
        )
    _tell(settled, notes)
    return settled


def settled_cells(spec: TrackSpec) -> dict[str, str]:
    """Returns the cells that flags may have filled in, so that a saved table needs no flag."""
    if (reads := spec.reads) is None:
        return {}
    cells: dict[str, str] = {"count": reads.count}
    if reads.count == "cuts":
        cells["shift"] = "/".join(map(str, reads.shift))
    return cells | ({"min_mapq": str(reads.min_mapq)} if reads.min_mapq else {})


def _one_of(*words: str, **others: str) -> Callable[[str], str]:
    def read(cell: str) -> str:
        word = others.get(cell.lower(), cell.lower())
        if word not in words:
            raise ValueError(f"{quote(cell)} is not {' or '.join(words)}")
        return word

    return read


def _up_to(most: int) -> Callable[[str], int]:
    def read(cell: str) -> int:
        is_hex = re.fullmatch("0[xX][0-9a-fA-F]+", cell)
        value = int(cell, 16) if is_hex else numbers.whole_number(cell)
        if not 0 <= value <= most:
            raise ValueError(f"{quote(cell)} is not from 0 to {most}")
        return value

    return read


_READERS: dict[str, Callable[[str], object]] = {
    "count": _one_of("cuts", "5prime", "coverage"),
    "shift": read_shift,
    "strand": _one_of("+", "-", plus="+", minus="-"),
    "library": _one_of("forward", "reverse"),
    "min_mapq": _up_to(255),
    "exclude_flags": _up_to(0xFFF),
    "require_flags": _up_to(0xFFF),
    "barcodes": str,
    "barcodes_cluster": str,
}


def _stated(track: Track, row: dict[str, str]) -> dict[str, Any]:
    """Returns the values of the cells that are not blank."""
    stated, name = {}, track.spec.format
    for heading, cell in row.items():
        column = normal_name(heading)
        if column not in _READERS or not cell or (column, cell) == ("strand", "."):
            continue
        if column not in FORMATS[name].read_columns:
            raise ValueError(f"{column} does not apply to the format {name}. Leave it blank.")
        try:
            stated[column] = _READERS[column](cell)
        except ValueError as error:
            raise ValueError(f"{column} {error}.") from None
    return stated


def _check_nothing_to_count(track: Track, row: dict[str, str], strands: set[str]) -> None:
    """Refuses the cells for reads in the row of another file, unless they only describe it.

    `strands` has those that other rows gave the same file. This row's is added.
    """
    path, name = track.file.path, track.spec.format
    for heading, cell in row.items():
        column = normal_name(heading)
        if column not in _READERS or cell.lower() in numbers.BLANKS:
            continue
        try:
            value = _READERS[column](cell)
        except ValueError:  # such as a library's accession, or a count of reads
            if column in ("count", "library", "strand"):
                continue
        if column == "strand":
            strands |= {str(value), *FORMATS[name].strands_of_rows(path)}
            if len(strands) < 2:
                continue
        raise ValueError(
            f"{column} {quote(cell)} would have no effect, since {path} is read as {name}, and "
            "not as reads. Leave the cell blank or, if the rows are reads, write tagalign or "
            "fragments in a format column."
        )


def _from_flags(track: Track, stated: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that apply to a row. A shift, wherever it is given, asks for cuts."""
    columns = FORMATS[track.spec.format].read_columns
    filled = {name: flags[name] for name in flags if name in columns and name not in stated}
    if "shift" in stated:
        filled.pop("count", None)
    if (stated | filled).get("count", "cuts") != "cuts":
        filled.pop("shift", None)
    return filled


def _counting(track: Track, values: dict[str, Any], folder: str) -> Counting:
    count = values.setdefault("count", "cuts" if "shift" in values else None)
    if count is None:
        raise ValueError(
            f"{track.file.path} holds reads, so say what to count: --cut-shift SHIFT for cut "
            "sites, --count 5prime or --count coverage; or, in a targets table, the columns "
            f"shift and count. {_SHIFTS}"
        )
    if count == "cuts" and "shift" not in values:
        raise ValueError(
            "cut sites need a shift, which is never guessed. Give --cut-shift, or a shift column "
            f"in the targets table. {_SHIFTS}"
        )
    if count != "cuts" and "shift" in values:
        raise ValueError(f"only cuts are shifted, not {count}. Change count, or leave shift blank.")
    if "library" in values and "strand" not in values:
        raise ValueError("library has no effect without a strand.")
    if "exclude_flags" in FORMATS[track.spec.format].read_columns:
        required = values.get("require_flags", 0)
        values["exclude_flags"] = values.get("exclude_flags", USUALLY_EXCLUDED) | UNMAPPED
        if both := values["exclude_flags"] & required:
            raise ValueError(f"the flag {both} is in both require_flags and exclude_flags.")
    if "barcodes_cluster" in values and "barcodes" not in values:
        raise ValueError("barcodes_cluster needs a table of cells in the column barcodes.")
    if "barcodes" in values:
        places = [storage.absolute(values["barcodes"], base) for base in (folder, "")]
        listed = identify(next(filter(storage.exists, places), places[0]))
        values |= {"barcodes": listed.path, "barcodes_hash": listed.digest}
    return Counting(**values)


def _tell(tracks: list[Track], notes: Notes) -> None:
    names = defaultdict(list)
    for spec, *_ in tracks:
        if spec.reads is not None:
            names[spec.reads.in_words()].append(spec.identifier)
    for words, alike in names.items():
        notes.tell(f"{some(alike, 3)}: counting {words}.")
