"""Records in batches, which is how they are made, written and parsed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from genobeam.arrays import Ints
from genobeam.records.schema import Record

Batch: TypeAlias = dict[str, Any]
"""One value a record, for each feature: an array with a row for each, or a list.

Arrays that are large or differ in shape need not be copied into one.
"""

BATCH_BYTES = 1 << 20
"""Enough records to spread the cost of an array operation, and few enough to stay in cache."""


def count(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def rows(batch: Batch) -> Iterator[Record]:
    """Each record of a batch."""
    for values in zip(*batch.values(), strict=True):
        yield dict(zip(batch, values, strict=True))


def first(batch: Batch) -> Record:
    return {name: column[0] for name, column in batch.items()}


def of(records: Iterable[Mapping[str, Any]]) -> Batch:
    """The batch of one or more records."""
    listed = list(records)
    return {name: [record[name] for record in listed] for name in listed[0]}


def take(batch: Batch, places: Ints) -> Batch:
    return {
        name: column[places] if isinstance(column, np.ndarray) else [column[at] for at in places]
        for name, column in batch.items()
    }


def cut(sizes: Ints) -> list[slice]:
    """Batches of records that have these numbers of bytes."""
    firsts = np.flatnonzero(np.diff(sizes.cumsum() // BATCH_BYTES, prepend=-1))
    return [slice(*ends) for ends in pairwise([*firsts.tolist(), len(sizes)])]


def split(data: bytes, sizes: Sequence[int] | Ints) -> list[bytes]:
    """Consecutive parts of these sizes."""
    return [data[start:stop] for start, stop in pairwise([0, *np.cumsum(sizes).tolist()])]
