"""sequences.bed, read back."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

import numpy as np

from genobeam import storage
from genobeam.arrays import TEXT, Columns, Ints
from genobeam.dataset import layout
from genobeam.errors import ValidationError
from genobeam.inputs.text import TextFile
from genobeam.records import batches


def read_spans(folder: str) -> dict[str, Columns] | None:
    """Each split's `chrom`, `start` and `end` as the file has them; None if there are no rows."""
    path = storage.join(folder, layout.SEQUENCES)
    if not storage.exists(path):
        return None
    parts: dict[str, list[Columns]] = {}
    for first, lines in TextFile(path).lines():
        try:
            found = _by_split(lines)
        except ValueError:
            number = next(n for n, line in enumerate(lines, first) if not _is_sound(line))
            raise ValidationError(
                f"{path}, line {number}: expected a contig, a start, an end and a split."
            ) from None
        for split, columns in found.items():
            parts.setdefault(split, []).append(columns)
    return {split: concatenate(columns) for split, columns in parts.items()} or None


def as_stored(spans: Columns, length: int | None) -> Columns:
    """The stored bases of each row. Early Basenji's rows already include the flanks."""
    if length is None:
        return spans
    start = (spans["start"] + spans["end"]) // 2 - length // 2
    return {"chrom": spans["chrom"], "start": start, "end": start + length}


def concatenate(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _by_split(lines: list[str]) -> dict[str, Columns]:
    if not (rows := list(filter(None, map(str.split, lines)))):
        return {}
    chroms, starts, ends, splits = islice(zip(*rows, strict=False), 4)
    columns = {
        "chrom": np.array(chroms, TEXT),
        "start": _positions(starts),
        "end": _positions(ends),
    }
    places = defaultdict(list)
    for place, split in enumerate(splits):
        places[split].append(place)
    if len(places) == 1:
        return {splits[0]: columns}
    return {split: batches.take(columns, np.array(own)) for split, own in places.items()}


def _is_sound(line: str) -> bool:
    try:
        _by_split([line])
    except ValueError:
        return False
    return True


def _positions(texts: Sequence[str]) -> Ints:
    numbers = list(map(int, texts))
    if max(-min(numbers), max(numbers)) >= 1 << 62:
        raise ValueError
    return np.array(numbers, np.int64)
