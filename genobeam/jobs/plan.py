"""A dataset that is decided in every detail, and not yet written."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from genobeam import limits
from genobeam.arrays import Array, Columns
from genobeam.dataset.manifest import Manifest
from genobeam.errors import InputError, sized
from genobeam.inputs.files import InputFile
from genobeam.jobs.source import Shard, Source
from genobeam.records.compression import compress

_SHARD_BYTES = (32 << 20, 256 << 20)
_SHARDS_WANTED = 32
_BED_BATCH = 100_000


@dataclass
class Plan:
    manifest: Manifest
    """All but what only writing can tell."""
    rows: Columns
    """The features known in advance, in record order."""
    source: Source
    inputs: list[InputFile]
    side_files: dict[str, Callable[[], Iterable[bytes]]]
    """The content of each file that is known in advance."""
    compression_level: int | None
    records_per_shard: int | None
    stored_share: float
    """The estimated size on disk over the serialized size."""
    shards: list[Shard] = field(init=False)
    record_bytes: Array = field(init=False)

    def __post_init__(self) -> None:
        schema, count = self.manifest.record_schema, sum(self.manifest.splits.values())
        self.record_bytes = schema.record_bytes(self.rows.get("length", np.zeros(count, np.int64)))
        self.shards = list(_cut(self.manifest.splits, self.record_bytes, self.records_per_shard))

    def estimated_bytes(self, shards: Iterable[Shard] | None = None) -> int:
        spans = ((s.first, s.first + s.count) for s in (self.shards if shards is None else shards))
        return int(sum(self.record_bytes[a:b].sum() for a, b in spans) * self.stored_share)


def check_record_size(size: int) -> None:
    if size > limits.RECORD_BYTES:
        raise InputError(
            f"One record would take {sized(size)}, over the limit of 1 GiB. Use fewer tracks or "
            "outputs, a larger --bin or --crop, or a shorter --length."
        )


def stored_share(
    samples: list[tuple[float, list[bytes]]], manifest: Manifest, level: int | None
) -> float:
    """How well records will compress, from (weight, sample pieces) for each of their parts."""
    shares = [
        sum(map(len, compress(pieces, manifest.compression, level))) / sum(map(len, pieces))
        for _, pieces in samples
    ]
    return float(np.average(shares, weights=[weight for weight, _ in samples]))


def sequences_bed(rows: Columns, splits: dict[str, int], crop: int) -> Iterator[bytes]:
    """The labelled spans, in record order."""
    first = 0
    for split, count in splits.items():
        for at in range(first, first + count, _BED_BATCH):
            part = slice(at, min(at + _BED_BATCH, first + count))
            spans = (rows["chrom"][part], rows["start"][part] + crop, rows["end"][part] - crop)
            yield "".join(
                f"{chrom}\t{start}\t{end}\t{split}\n"
                for chrom, start, end in zip(*(column.tolist() for column in spans), strict=True)
            ).encode()
        first += count


def _cut(splits: dict[str, int], sizes: Array, per_shard: int | None) -> Iterator[Shard]:
    """Shards of about equal size, small enough that even a modest dataset keeps all cores busy."""
    budget, first = np.clip(sizes.sum() / _SHARDS_WANTED, *_SHARD_BYTES), 0
    for split, count in splits.items():
        if per_shard is not None:
            edges = np.arange(0, count, per_shard)
        else:
            before = np.cumsum(sizes[first : first + count]) - sizes[first : first + count]
            total = sizes[first : first + count].sum()
            shards = math.ceil(total / budget)
            edges = np.unique(np.searchsorted(before, np.arange(shards) * (total / max(shards, 1))))
        starts: list[int] = edges[edges < count].tolist()
        for number, (start, end) in enumerate(zip(starts, [*starts[1:], count], strict=False)):
            yield Shard(split, number, first + start, end - start)
        first += count
