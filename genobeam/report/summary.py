"""All that the report knows of a dataset, gathered from its shards and its plan."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from operator import add
from threading import Event
from typing import NamedTuple, Self

import numpy as np

from genobeam.arrays import Array
from genobeam.dataset import plan_file
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.stored import StoredDataset
from genobeam.report import bases, gather
from genobeam.report.across import Across
from genobeam.report.gather import Design, Example, Gatherer, ShardTally, reference_split
from genobeam.report.places import Places
from genobeam.report.signals import SignalTally, TrackTable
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
    """None where there are no coordinates."""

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


class SummaryAccumulator:
    """Gathers a `Summary` of the records. It is an `Accumulator`."""

    def __init__(self, manifest: Manifest, starts: Sequence[tuple[str, int]]) -> None:
        """Takes each shard's split, and the number of its first record in the whole dataset."""
        self._design, self._starts = Design(manifest, len(starts)), starts
        self._examples: list[Example] = []
        self._windows: defaultdict[str, list[bases.Composition]] = defaultdict(list)
        self._gc_by_kind: defaultdict[str, list[float]] = defaultdict(list)
        self._labels: dict[str, list[gather.LabelTally]] = {}
        self._tracks: dict[str, SignalTally] = {}

    def observer(self, shard: int) -> Gatherer:
        return Gatherer(self._design, shard, *self._starts[shard])

    def merge(self, part: ShardTally) -> None:
        self._examples += part.examples
        self._windows[part.split] += part.compositions
        for is_peak, window in zip(part.are_peaks, part.compositions, strict=False):
            if not np.isnan(window.gc):
                self._gc_by_kind["peaks" if is_peak else "negatives"].append(window.gc)
        before = self._labels.get(part.split)
        self._labels[part.split] = list(map(add, before, part.columns)) if before else part.columns
        for name, tally in part.tracks.items():
            self._tracks[name] = self._tracks[name] + tally if name in self._tracks else tally

    def finish(self, manifest: Manifest) -> Summary:
        labels = [
            gather.balance(column, {split: found[at] for split, found in self._labels.items()})
            for at, column in enumerate(self._design.labels)
        ]
        return Summary(
            manifest,
            {split: Sample.of(found) for split, found in self._windows.items() if found},
            [signal.table(self._tracks[signal.name]) for signal in self._design.signals],
            labels,
            self._examples,
            {kind: np.array(gc) for kind, gc in sorted(self._gc_by_kind.items(), reverse=True)},
        )


def survey(dataset: StoredDataset, threads: int, advance: Callable[[int], None]) -> Summary:
    """Reads every record and returns the summary. `advance` hears how many more have been read."""
    manifest, stopped = dataset.manifest, Event()
    plan = plan_file.read_plan(dataset, plan_file.PLACES)
    firsts = [0, *accumulate(shard.records for shard in manifest.shards)]
    starts = [(shard.split, first) for shard, first in zip(manifest.shards, firsts, strict=False)]
    accumulator = SummaryAccumulator(manifest, starts)

    def observe(shard: int) -> ShardTally:
        observer, numbers = accumulator.observer(shard), range(firsts[shard], firsts[shard + 1])
        with closing(dataset.batches(numbers, observer.needs)) as batches:
            for batch in batches:
                if stopped.is_set():
                    break
                observer.add({name: np.asarray(column) for name, column in batch.items()})
        return observer.result()

    pool = ThreadPoolExecutor(threads)
    try:
        for shard, part in zip(manifest.shards, pool.map(observe, range(len(starts))), strict=True):
            accumulator.merge(part)
            advance(shard.records)
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
    places = Places.of(manifest, [plan.rows or dataset.coordinates], plan.dropped, plan.near_copies)
    return replace(accumulator.finish(manifest), places=places)
