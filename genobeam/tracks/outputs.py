"""Named outputs: which feature holds each track of a targets table, and in bins of what width."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from genobeam import limits
from genobeam.errors import InputError, quote, some, suggest
from genobeam.inputs import numbers
from genobeam.tracks.discovery import refuse_all
from genobeam.tracks.spec import TRANSFORMS, Head, TrackSpec
from genobeam.tracks.table import TargetsTable

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
"""It is also the name of a folder, in a Zarr dataset."""
ANSWERS = {"yes": True, "true": True, "no": False, "false": False}


def with_outputs(table: TargetsTable, transform: str) -> TargetsTable:
    """Returns the table with each row's `output`, `bin` and `between_bases` in its spec.

    What the transform's model fills in goes into the cells too, so that the saved table says it.
    """
    heads, is_named = TRANSFORMS[transform].heads, any(row.get("output") for row in table.cells)
    if heads and not is_named:
        raise InputError(
            f"For {transform}, each track needs an output: {some([*heads], len(heads))}. Give "
            "--targets a table with the columns file and output. 'genobeam targets' writes one."
        )
    tracks, cells, problems = [], [], []
    for track, row in zip(table.tracks, table.cells, strict=True):
        try:
            found = _read(row, is_named, heads)
            if heads and (track.clip or track.clip_soft):
                raise ValueError(f"{transform} clips in its heads. Leave clip and clip_soft blank.")
        except ValueError as error:
            problems.append(f"Track {quote(track.identifier)}: {error}")
            continue
        tracks.append(track.model_copy(update=found))
        between_bases = row.get("between_bases") or "yes" * found["between_bases"]
        settled = {"bin": str(found["bin"]), "between_bases": between_bases}
        cells.append(row | settled if heads else row)
    refuse_all(problems or _conflicts(tracks))
    original = None if heads else table.original
    return replace(table, tracks=tuple(tracks), cells=tuple(cells), original=original)


def _read(row: dict[str, str], is_named: bool, heads: dict[str, Head]) -> dict[str, Any]:
    """Returns the fields that a row's cells give, or raises a ValueError with the reason."""
    name, stated = row.get("output", ""), row.get("between_bases", "").lower()
    if is_named and not name:
        raise ValueError("it has no output, though other rows do. Give each row one.")
    if is_named and not _NAME.fullmatch(name):
        raise ValueError(
            f"the output {quote(name)} is not a name of letters, digits, _ and -. If that column "
            "is only a note, call it 'note_output'."
        )
    head, width = heads.get(name), _width(row.get("bin", ""))
    if heads and not (head or width):
        raise ValueError(
            f"the output {quote(name)} is not one of {some([*heads], len(heads))}."
            f"{suggest(name.lower(), heads)} Any other needs a bin."
        )
    if stated and stated not in ANSWERS:
        raise ValueError(f"between_bases {quote(stated)} is not yes or no.")
    width = width or (head.bin if head else None)
    between_bases = ANSWERS.get(stated, bool(head and head.between_bases and width == 1))
    if between_bases and width != 1:
        raise ValueError("between_bases needs 1 in the column bin.")
    return {"output": name, "bin": width, "between_bases": between_bases}


def _width(cell: str) -> int | None:
    try:
        width = numbers.whole_number(cell) if cell else None
    except ValueError as error:
        raise ValueError(f"bin {error}.") from None
    if width is not None and not 1 <= width <= limits.WINDOW_LENGTH:
        raise ValueError(f"bin cannot be {cell}. Give a width in base pairs, or leave it blank.")
    return width


def _conflicts(tracks: Sequence[TrackSpec]) -> list[str]:
    """Says where the rows of an output disagree, or are paired with those of another."""
    problems, spellings = [], dict[str, str]()
    for name, positions in by_feature(tracks).items():
        if (other := spellings.setdefault(name.lower(), name)) != name:
            problems.append(f"{other} and {name} differ only in case. Give them one spelling.")
        first = tracks[positions[0]]
        for track in (tracks[at] for at in positions):
            if (track.bin, track.between_bases) != (first.bin, first.between_bases):
                problems.append(
                    f"Tracks {quote(first.identifier)} and {quote(track.identifier)} are both in "
                    f"{name}, and differ in {'between_bases' if track.bin == first.bin else 'bin'}."
                    " Give them the same, or different names in the column output."
                )
            if (pair := tracks[track.strand_pair]).output != track.output:
                problems.append(
                    f"Track {quote(track.identifier)} is in {name}, and its strand_pair is in "
                    f"{pair.feature}. Give both strands one output."
                )
    return problems


def by_feature(tracks: Sequence[TrackSpec]) -> dict[str, list[int]]:
    """Returns the positions of each feature's tracks. Features come as they first appear."""
    positions = defaultdict(list)
    for at, track in enumerate(tracks):
        positions[track.feature].append(at)
    return dict(positions)


def grouped(tracks: Sequence[TrackSpec], order: Sequence[int] | None = None) -> list[int]:
    """Returns the tracks' positions, or these, with those of each feature brought together."""
    order = range(len(tracks)) if order is None else order
    groups = by_feature([tracks[at] for at in order]).values()
    return [order[at] for group in groups for at in group]


def widths(tracks: Sequence[TrackSpec], default: int, span: int | None = None) -> dict[str, int]:
    """Returns each feature's bin width, and refuses one that does not divide the labelled span."""
    found = {track.feature: track.bin or default for track in tracks}
    for name, width in found.items():
        if span is not None and span % width:
            raise InputError(
                f"The labelled span, {span:,} bp, is not a whole number of the {width:,} bp bins "
                f"of {name}. Change that output's bin, or the span."
            )
    return found
