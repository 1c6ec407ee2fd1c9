"""All that the report knows of a dataset, gathered from its shards and its plan."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from operator import add
from threading import Event
from typing import NamedTuple, Protocol, Self

import numpy as np

from genobeam.arrays import TEXT, Array, Columns
from genobeam.dataset import plan_file
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.stored import StoredDataset
from genobeam.report import bases, gather, signals
from genobeam.report.across import Across
from genobeam.report.gather import Design, Example, Gatherer, ShardTally, reference_split
from genobeam.report.places import Copies, Dropped, Places
from genobeam.report.signals import Likeness
from genobeam.windows.leakage import Leak

_AUDITED = ("build", "convert")
"""The commands whose manifests hold the leakage audit."""


class Sample(NamedTuple):
    """The sampled windows of a split. Those with no known base have no `gc` or `kmers`."""

    gc: Array
    unknown: Array
    kmers: Array

    @classmethod
    def of(cls, windows: list[bases.Composition]) -> "Sample":
        """Returns the sample of some measured windows."""
        gc, unknown, kmers = map(np.array, zip(*windows, strict=True))
        return cls(gc[~np.isnan(gc)], unknown, kmers[~np.isnan(kmers[:, 0])])


class TrackTable(NamedTuple):
    """The statistics of each track of one feature."""

    signal: signals.Signal
    tracks: list[signals.ReportedTrack]
    sampled_bins: int
    likeness: Likeness

    @classmethod
    def of(cls, signal: signals.Signal, tally: signals.SignalTally) -> Self:
        """Returns the table for a feature's tally over all shards."""
        assert tally.sums is not None
        likeness = Likeness.of(tally.sums.kept, signal.specs)
        return cls(signal, signal.tracks(tally), tally.sums.bins, likeness)

    @property
    def is_sampled(self) -> bool:
        """Whether the sums leave some bins out."""
        return self.sampled_bins < self.signal.all_bins


@dataclass(frozen=True)
class Summary:
    """What the report shows of one dataset."""

    manifest: Manifest
    samples: dict[str, Sample]
    """Empty where records hold no sequence."""
    tables: list[TrackTable]
    labels: list[gather.Balance]
    examples: list[Example]
    gc_by_kind: dict[str, Array]
    """Where there are negatives, the GC of the sampled `peaks` and `negatives`."""
    places: Places | None = None
    dropped: Dropped = field(default_factory=lambda: Dropped({}, False))
    copies: Copies | None = None

    def with_plan(self, rows: Iterable[Columns], dropped: Columns, pairs: Columns) -> Self:
        """Returns the summary with what a plan tells: where records, drops and near-copies lie.

        Args:
            rows: The records' coordinates, in parts and in order.
            dropped: The tiles and rows that were left out.
            pairs: The near-copies. It has no columns if there was no search.
        """
        if (places := Places.of(self.manifest, rows)) is None:
            return self
        left_out = Dropped.of(dropped, places.contigs) if dropped else self.dropped
        copies = Copies.of(pairs, places.contigs) if pairs else None
        return replace(self, places=places, dropped=left_out, copies=copies)

    @property
    def reference(self) -> str:
        """The split that the others are compared with."""
        return reference_split(self.manifest)

    @cached_property
    def leakage(self) -> list[Leak] | None:
        """The overlaps between splits, or None where there are no coordinates."""
        if self.places is None:
            return None
        return self.manifest.leakage if self.manifest.command in _AUDITED else self.places.audit()

    @cached_property
    def distances(self) -> dict[str, bases.Distance | None]:
        """The distance in k-mer composition of each other split from the reference."""
        return {
            split: bases.compare(self.samples[self.reference].kmers, sample.kmers)
            for split, sample in self.samples.items()
            if split != self.reference
        }

    def is_sampled(self, split: str) -> bool:
        """Returns whether the figures about a split's bases leave any of them out."""
        length = self.manifest.record_schema.length
        in_pieces = length is None or length > bases.MOST_BASES
        return in_pieces or len(self.samples[split].unknown) < self.manifest.splits[split]


class SplitPair(NamedTuple):
    """A split of each of two datasets, and the distance between them."""

    split: str
    other_split: str
    distance: bases.Distance | None


@dataclass(frozen=True)
class Comparison:
    """A comparison with another dataset, split by split."""

    name: str
    other: Summary
    pairs: list[SplitPair]
    copies: Across | None = None

    @classmethod
    def of(cls, summary: Summary, other: Summary, name: str) -> Self:
        """Pairs the splits by name, or the two reference splits where no name is shared."""
        shared = [(s, s) for s in summary.manifest.splits if s in other.manifest.splits]
        pairs = []
        for ours, theirs in shared or [(summary.reference, other.reference)]:
            found = None
            if summary.samples and other.samples:
                found = bases.compare(summary.samples[ours].kmers, other.samples[theirs].kmers)
            pairs.append(SplitPair(ours, theirs, found))
        return cls(name, other, pairs)


class CountedShard(Protocol):
    """What is known of a shard before it is read."""

    @property
    def split(self) -> str: ...

    @property
    def first(self) -> int:
        """The number of its first record in the whole dataset."""


class SummaryAccumulator:
    """Gathers a `Summary` of the records. It is an `Accumulator`."""

    def __init__(self, manifest: Manifest, shards: Sequence[CountedShard]) -> None:
        self._design, self._shards = Design(manifest, len(shards)), shards
        self._examples: list[Example] = []
        self._windows: defaultdict[str, list[bases.Composition]] = defaultdict(list)
        self._gc_by_kind: defaultdict[str, list[float]] = defaultdict(list)
        self._labels: dict[str, list[gather.LabelTally]] = {}
        self._tracks: dict[str, signals.SignalTally] = {}

    def observer(self, shard: int) -> Gatherer:
        """Returns what gathers one shard's tally."""
        return Gatherer(self._design, shard, self._shards[shard].split, self._shards[shard].first)

    def merge(self, part: ShardTally) -> None:
        """Adds the next shard's tally to the running totals."""
        self._examples += part.examples
        self._windows[part.split] += part.compositions
        for is_peak, window in zip(part.are_peaks, part.compositions, strict=False):
            if not np.isnan(window.gc):
                self._gc_by_kind["peaks" if is_peak else "negatives"].append(window.gc)
        earlier = self._labels.get(part.split)
        self._labels[part.split] = (
            list(map(add, earlier, part.columns)) if earlier else part.columns
        )
        for name, tally in part.tracks.items():
            self._tracks[name] = self._tracks[name] + tally if name in self._tracks else tally

    def finish(self, manifest: Manifest) -> Summary:
        """Returns the summary of all the merged shards."""
        labels = [
            gather.balance(column, {split: found[at] for split, found in self._labels.items()})
            for at, column in enumerate(self._design.labels)
        ]
        return Summary(
            manifest,
            {split: Sample.of(found) for split, found in self._windows.items() if found},
            [TrackTable.of(signal, self._tracks[signal.name]) for signal in self._design.signals],
            labels,
            self._examples,
            {kind: np.array(gc) for kind, gc in sorted(self._gc_by_kind.items(), reverse=True)},
        )


class _StoredShard(NamedTuple):
    split: str
    first: int
    records: int


def survey(dataset: StoredDataset, threads: int, advance: Callable[[int], None]) -> Summary:
    """Reads every record and returns the summary. `advance` hears how many more have been read."""
    manifest, coordinates, stopped = dataset.manifest, dataset.coordinates, Event()
    firsts = accumulate((shard.records for shard in manifest.shards), initial=0)
    shards = [_StoredShard(shard.split, next(firsts), shard.records) for shard in manifest.shards]
    accumulator = SummaryAccumulator(manifest, shards)

    def observe(number: int) -> ShardTally:
        observer, shard = accumulator.observer(number), shards[number]
        for batch in _batches(dataset, range(shard.first, shard.first + shard.records)):
            if stopped.is_set():
                break
            observer.add(batch)
        return observer.result()

    pool = ThreadPoolExecutor(threads)
    try:
        for shard, part in zip(shards, pool.map(observe, range(len(shards))), strict=True):
            accumulator.merge(part)
            advance(shard.records)
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
    dropped, pairs = plan_file.dropped_of(dataset), plan_file.near_copies_of(dataset)
    return accumulator.finish(manifest).with_plan([coordinates], dropped, pairs)


def _batches(dataset: StoredDataset, numbers: range) -> Iterator[Columns]:
    with closing(dataset.batches(numbers)) as batches:
        for batch in batches:
            yield {name: _stacked(column) for name, column in batch.items()}


def _stacked(column: Array | list[Array]) -> Array:
    array = np.asarray(column)
    return array.astype(TEXT) if array.dtype == object else array
