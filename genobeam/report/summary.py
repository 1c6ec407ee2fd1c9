"""Joins all that the report knows of a dataset from its shards."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import accumulate
from threading import Event
from typing import NamedTuple, Self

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
from genobeam.windows.homology import audit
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
        gc, unknown, kmers = map(np.array, zip(*windows, strict=True))
        return cls(gc[~np.isnan(gc)], unknown, kmers[~np.isnan(kmers[:, 0])])


class TrackTable(NamedTuple):
    signal: signals.Signal
    tracks: list[signals.ReportedTrack]
    sampled_bins: int
    likeness: Likeness

    @property
    def is_sampled(self) -> bool:
        return self.sampled_bins < self.signal.all_bins


@dataclass(frozen=True)
class Summary:
    manifest: Manifest
    samples: dict[str, Sample]
    """Empty where records hold no sequence."""
    tables: list[TrackTable]
    labels: list[gather.Balance]
    examples: list[Example]
    places: Places | None
    dropped: Dropped
    copies: Copies | None = None
    gc_by_kind: dict[str, Array] = field(default_factory=dict)
    """Where there are negatives, the GC of the sampled `peaks` and `negatives`."""

    @classmethod
    def of(
        cls,
        manifest: Manifest,
        shards: Iterable[ShardTally],
        places: Places | None,
        dropped: Columns | None,
        copies_file: str | None = None,
    ) -> Self:
        """Joins the tallies of the manifest's shards, given in order."""
        design, examples = Design(manifest, len(manifest.shards)), []
        windows: defaultdict[str, list[bases.Composition]] = defaultdict(list)
        counts, gc_by_kind = defaultdict(list), defaultdict(list)
        totals: dict[str, signals.SignalTally] = {}
        for shard in shards:
            examples += shard.examples
            windows[shard.split] += shard.compositions
            counts[shard.split].append(shard.columns)
            for is_peak, window in zip(shard.are_peaks, shard.compositions, strict=False):
                if not np.isnan(window.gc):
                    gc_by_kind["peaks" if is_peak else "negatives"].append(window.gc)
            for name, tally in shard.tracks.items():
                totals[name] = totals[name] + tally if name in totals else tally
        balances = [
            gather.balance(
                column,
                {s: reduce(operator.add, (c[at] for c in found)) for s, found in counts.items()},
            )
            for at, column in enumerate(design.labels)
        ]
        return cls(
            manifest,
            {split: Sample.of(found) for split, found in windows.items() if found},
            [_table(signal, totals[signal.name]) for signal in design.signals],
            balances,
            examples,
            places,
            Dropped.of(dropped, places.contigs) if places and dropped else Dropped({}, False),
            Copies.read(copies_file, places.contigs) if places and copies_file else None,
            {kind: np.array(gc) for kind, gc in sorted(gc_by_kind.items(), reverse=True)},
        )

    @property
    def reference(self) -> str:
        return reference_split(self.manifest)

    @cached_property
    def leakage(self) -> list[Leak] | None:
        """None where there are no coordinates to audit."""
        if self.places is None:
            return None
        return self.manifest.leakage if self.manifest.command in _AUDITED else self.places.audit()

    @cached_property
    def distances(self) -> dict[str, bases.Distance | None]:
        """Of each other split from the reference."""
        return {
            split: bases.compare(self.samples[self.reference].kmers, sample.kmers)
            for split, sample in self.samples.items()
            if split != self.reference
        }

    def is_sampled(self, split: str) -> bool:
        """Whether the figures about a split's bases leave any of them out."""
        length = self.manifest.record_schema.length
        in_pieces = length is None or length > bases.MOST_BASES
        return in_pieces or len(self.samples[split].unknown) < self.manifest.splits[split]


class Pair(NamedTuple):
    split: str
    other_split: str
    distance: bases.Distance | None


@dataclass(frozen=True)
class Comparison:
    """Another dataset, split by split. Where no name is shared, reference with reference."""

    name: str
    other: Summary
    pairs: list[Pair]
    copies: Across | None = None

    @classmethod
    def of(cls, summary: Summary, other: Summary, name: str) -> Self:
        shared = [(s, s) for s in summary.manifest.splits if s in other.manifest.splits]
        pairs = []
        for ours, theirs in shared or [(summary.reference, other.reference)]:
            found = None
            if summary.samples and other.samples:
                found = bases.compare(summary.samples[ours].kmers, other.samples[theirs].kmers)
            pairs.append(Pair(ours, theirs, found))
        return cls(name, other, pairs)


def _table(signal: signals.Signal, tally: signals.SignalTally) -> TrackTable:
    assert tally.sums is not None
    likeness = Likeness.of(tally.sums.kept, signal.specs)
    return TrackTable(signal, signal.tracks(tally), tally.sums.bins, likeness)


def survey(dataset: StoredDataset, threads: int, advance: Callable[[int], None]) -> Summary:
    """Reads every record. `advance` hears how many more have been read."""
    manifest, stopped = dataset.manifest, Event()
    places = Places.of(manifest, [dataset.coordinates])
    design = Design(manifest, len(manifest.shards))
    firsts = [0, *accumulate(shard.records for shard in manifest.shards)]

    def gather(index: int) -> ShardTally:
        gatherer = Gatherer(design, index, manifest.shards[index].split, firsts[index])
        for batch in _batches(dataset, range(firsts[index], firsts[index + 1])):
            if stopped.is_set():
                break
            gatherer.add(batch)
        return gatherer.result()

    tallies, pool = [], ThreadPoolExecutor(threads)
    try:
        for index, tally in enumerate(pool.map(gather, range(len(manifest.shards)))):
            tallies.append(tally)
            advance(manifest.shards[index].records)
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
    dropped = plan_file.dropped_of(dataset)
    with dataset.files.unchanged():
        copies = dataset.path(audit.TABLE) if manifest.homology else None
        return Summary.of(manifest, tallies, places, dropped, copies)


def _batches(dataset: StoredDataset, numbers: range) -> Iterator[Columns]:
    with closing(dataset.batches(numbers)) as batches:
        for batch in batches:
            yield {name: _stacked(column) for name, column in batch.items()}


def _stacked(column: Array | list[Array]) -> Array:
    array = np.asarray(column)
    return array.astype(TEXT) if array.dtype == object else array
