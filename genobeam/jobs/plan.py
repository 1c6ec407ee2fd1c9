"""A dataset that is decided in every detail, and not yet written."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np

from genobeam import limits, tsv
from genobeam.arrays import Array, Columns
from genobeam.dataset import layout
from genobeam.dataset.containers import container_of
from genobeam.dataset.manifest import Manifest
from genobeam.errors import InputError, quote, sized, some
from genobeam.inputs.files import InputFile
from genobeam.jobs.source import Shard, Source
from genobeam.records import batches, example
from genobeam.records.compression import compress

_SHARD_BYTES = (32 << 20, 256 << 20)
_SHARDS_WANTED = 32
_BED_BATCH = 100_000
_SAMPLED_CELLS = 100_000
_BREAKS_BED = re.compile(r'^["#]|\s|^$')


@dataclass(frozen=True)
class Sharding:
    records: int | None
    """A fixed number for each shard, which overrides the rest."""
    cuts: Sequence[int] = ()
    """Records that must start a shard."""
    by_bytes: bool = True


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
    sharding: Sharding
    stored_share: float
    """The estimated size on disk over the serialized size, of what is not in `rows`."""
    shards: list[Shard] = field(init=False)
    record_bytes: Array = field(init=False)
    stored_bytes: Array = field(init=False)

    def __post_init__(self) -> None:
        self._weigh()
        self._check_contigs()
        container = container_of(self.manifest)
        container.check()
        fitting = max(int(_budget(self.record_bytes) // self.record_bytes.max()), 1)
        if fixed := container.shard_records(self.sharding.records, fitting):
            self.manifest.shard_records, self.sharding = fixed, Sharding(fixed)
        for name, content in container.side_files().items():
            self.side_files[name] = partial(iter, [content])
        self.shards = [
            replace(shard, files=container.shard_files(shard.split, shard.number))
            for shard in _cut(self.manifest.splits, self.record_bytes, self.sharding)
        ]

    def estimated_bytes(self, shards: Iterable[Shard] | None = None) -> int:
        spans = ((s.first, s.first + s.count) for s in (self.shards if shards is None else shards))
        return int(sum(self.stored_bytes[a:b].sum() for a, b in spans))

    @property
    def file_names(self) -> set[str]:
        """Those of the finished dataset, but for its report."""
        shards = {name for shard in self.shards for name in shard.files}
        return {
            *shards,
            *self.side_files,
            *self.source.later_files,
            layout.MANIFEST,
            layout.STATISTICS,
        }

    def _weigh(self) -> None:
        """Estimates each record's size. Planned columns are measured on a sample of the rows."""
        schema, count = self.manifest.record_schema, sum(self.manifest.splits.values())
        planned = {name: f for name, f in schema.features.items() if name in self.rows}
        rest = {name: f for name, f in schema.features.items() if name not in planned}
        others = schema.model_copy(update={"features": rest}).record_bytes(
            self.rows.get("length", np.zeros(count, np.int64))
        )
        self.record_bytes, self.stored_bytes = others, others * self.stored_share
        if not planned:
            return
        texts = [np.strings.str_len(c) for c in self.rows.values() if c.dtype.kind == "T"]
        letters = sum(texts, np.zeros(count, np.int64))
        cells = sum(column[:1].size for column in self.rows.values())
        chosen = np.linspace(0, count - 1, min(count, _SAMPLED_CELLS // cells + 1, 200), dtype=int)
        sample = batches.rows(batches.take(self.rows, chosen))
        pieces = [b"".join(example.serialize(row, planned)) for row in sample]
        own = letters + (sum(map(len, pieces)) - letters[chosen].sum()) // len(chosen)
        share = stored_share([(1, [b"".join(pieces)])], self.manifest, self.compression_level)
        self.record_bytes, self.stored_bytes = others + own, self.stored_bytes + own * share

    def _check_contigs(self) -> None:
        """sequences.bed holds the contigs' names as they are, since other programs look them up."""
        if "chrom" not in self.rows:
            return
        chroms = self.rows["chrom"]
        known = self.manifest.contigs or set(chroms.tolist())
        odd = [name for name in known if _BREAKS_BED.search(name) or tsv.is_formula(name)]
        odd = sorted(set(odd).intersection(chroms.tolist())) if odd else []
        broken = [quote(name) for name in odd if _BREAKS_BED.search(name)]
        if broken and "source" not in self.manifest.inputs:  # a stored dataset has no way out
            raise InputError(
                f"{layout.SEQUENCES} cannot hold a contig whose name starts with # or a double "
                f"quote, or has white space: {some(broken)}. Rename such contigs, or leave them "
                "out with --exclude-contigs."
            )
        if formulas := [quote(name) for name in odd if tsv.is_formula(name)]:
            warning = (
                f"{layout.SEQUENCES} names contigs that a spreadsheet would run as formulas: "
                f"{some(formulas)}. Import it as text."
            )
            self.manifest.warnings.append(warning)
            self.manifest.warning_codes.append("formula-text")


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
    kind = "zlib" if manifest.compression == "zstd" else manifest.compression  # much the same size
    shares = [
        sum(map(len, compress(pieces, kind, level))) / sum(map(len, pieces))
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


def _budget(sizes: Array) -> float:
    """The bytes of a shard before compression."""
    return float(np.clip(sizes.sum() / _SHARDS_WANTED, *_SHARD_BYTES))


def _cut(splits: dict[str, int], sizes: Array, sharding: Sharding) -> Iterator[Shard]:
    """By default, of about equal size and small enough to keep all cores busy on a modest job."""
    budget, first = _budget(sizes), 0
    for split, count in splits.items():
        edges = {0, *(cut - first for cut in sharding.cuts if first < cut < first + count)}
        if sharding.records is not None:
            edges = set(range(0, count, sharding.records))
        elif sharding.by_bytes:
            ends = np.cumsum(sizes[first : first + count])
            shards = math.ceil(ends[-1] / budget)
            edges.update(
                (np.searchsorted(ends, np.arange(1, shards) * ends[-1] / shards) + 1).tolist()
            )
        for number, (start, end) in enumerate(pairwise(sorted(edges | {count}))):
            yield Shard(split, number, first + start, end - start)
        first += count
