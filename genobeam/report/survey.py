"""Reads a finished dataset, to gather what a build gathers as it validates."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import accumulate
from threading import Event

import numpy as np

from genobeam.core.arrays import TEXT, Array, Columns
from genobeam.dataset import plan_file
from genobeam.dataset.stored import StoredDataset
from genobeam.report.gather import Design, Gatherer, ShardTally
from genobeam.report.places import Places
from genobeam.report.summary import Summary
from genobeam.windows.homology import audit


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
