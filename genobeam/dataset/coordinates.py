"""sequences.bed, read back."""

import numpy as np

from genobeam import storage
from genobeam.core.arrays import TEXT, Columns
from genobeam.dataset import layout
from genobeam.errors import ValidationError
from genobeam.inputs.text import TextFile


def read_spans(folder: str) -> dict[str, Columns] | None:
    """Each split's `chrom`, `start` and `end` as the file has them; None if there are no rows."""
    path = storage.join(folder, layout.SEQUENCES)
    if not storage.exists(path):
        return None
    parts: dict[str, list[Columns]] = {}
    for first, lines in TextFile(path).lines():
        rows: dict[str, list[tuple[str, int, int]]] = {}
        for number, line in enumerate(lines, first):
            try:
                if line.strip():
                    chrom, start, end, split = line.split()[:4]
                    rows.setdefault(split, []).append((chrom, _position(start), _position(end)))
            except ValueError:
                raise ValidationError(
                    f"{path}, line {number}: expected a contig, a start, an end and a split."
                ) from None
        for split, found in rows.items():
            chroms, starts, ends = zip(*found, strict=True)
            columns = {
                "chrom": np.array(chroms, TEXT),
                "start": np.array(starts),
                "end": np.array(ends),
            }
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


def _position(text: str) -> int:
    if abs(number := int(text)) >= 1 << 62:
        raise ValueError(text)
    return number
