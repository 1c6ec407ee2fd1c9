"""Which records a consumer reads in an epoch, and in what order.

A consumer's share of a split depends on neither seed nor epoch. So each record comes exactly once
an epoch even where ranks or workers disagree about those.
"""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice

import numpy as np

from genobeam.dataset.stored import Segment, StoredDataset
from genobeam.reading.options import ReadOptions
from genobeam.records.schema import Schema

Item = tuple[int, bytes]
"""A record's number, and the record."""

_BUFFER_BYTES = 256 << 20
_BUNDLE_BYTES = 1 << 20
_AHEAD_BYTES = 64 << 20
_FEWEST_BUNDLES_AHEAD = 3
_ITEM_BYTES = 128  # Python's own, for each record held
_SHARDS_MIXED = 4


def share(numbers: range, options: ReadOptions, worker: int = 0, workers: int = 1) -> list[range]:
    """One worker's records. A rank that is a record short repeats one, if ranks are to be even."""
    count, rank, ranks = len(numbers), options.rank, options.world_size
    own = numbers[count * rank // ranks : count * (rank + 1) // ranks]
    size = -(-count // ranks) if options.even_ranks else len(own)
    unit = options.batch_size or 1  # whole batches, so that only one can come out short
    units = -(-size // unit)
    start, stop = (min(units * n // workers * unit, size) for n in (worker, worker + 1))
    repeated = (own or numbers)[:1] if start <= len(own) < stop else range(0)
    return [part for part in (own[start:stop], repeated) if part]


def items(
    dataset: StoredDataset, parts: list[range], options: ReadOptions, random: np.random.Generator
) -> Generator[Item, None, None]:
    """The records of `parts`. It draws from `random` lazily, so nothing else may."""
    segments = [segment for part in parts for segment in dataset.segments(part)]
    if options.shuffle:
        segments = [segments[at] for at in random.permutation(len(segments))]
    with closing(_read(dataset, segments, _SHARDS_MIXED if options.shuffle else 1)) as stream:
        yield from _shuffled(stream, options.shuffle_buffer, random) if options.shuffle else stream


class _ReadAhead:
    """A segment's records. A thread inflates them, starting now, a bounded distance ahead."""

    def __init__(self, dataset: StoredDataset, segment: Segment, bundles: int) -> None:
        self._bundle = partial(_bundle, dataset.serialized(segment))
        self._number = segment.first + segment.start
        self._thread = ThreadPoolExecutor(1, "genobeam-reader")
        self._coming = deque(self._thread.submit(self._bundle) for _ in range(bundles))
        self._ready: deque[bytes] = deque()

    def take(self) -> Item | None:
        if not self._ready:
            self._ready.extend(self._coming.popleft().result())
            if not self._ready:
                return None
            self._coming.append(self._thread.submit(self._bundle))
        self._number += 1
        return self._number - 1, self._ready.popleft()

    def close(self) -> None:
        """Does not wait, because the garbage collector may call it from any thread."""
        for future in self._coming:
            future.cancel()
        self._thread.shutdown(wait=False)


def _bundle(records: Iterator[bytes]) -> list[bytes]:
    bundle, size = [], 0
    while size < _BUNDLE_BYTES and (data := next(records, None)) is not None:
        bundle.append(data)
        size += len(data) + _ITEM_BYTES
    return bundle


def _bundles_ahead(schema: Schema, streams: int) -> int:
    """Far enough that a second core inflates much of the next shard while this one is read."""
    if schema.length is None:
        return _FEWEST_BUNDLES_AHEAD
    largest = _BUNDLE_BYTES + schema.fixed_bytes
    return max(_AHEAD_BYTES // streams // largest, _FEWEST_BUNDLES_AHEAD)


def _read(
    dataset: StoredDataset, segments: list[Segment], mixed: int
) -> Generator[Item, None, None]:
    """Takes records from `mixed` segments in turn, while one more is already being read."""
    bundles = _bundles_ahead(dataset.schema, mixed + 1)
    waiting = (_ReadAhead(dataset, segment, bundles) for segment in segments)
    active, upcoming = deque(islice(waiting, mixed)), list(islice(waiting, 1))
    try:
        while active:
            if (item := active[0].take()) is not None:
                yield item
                active.rotate(-1)
            else:
                active.popleft().close()
                active.extendleft(upcoming)
                upcoming = list(islice(waiting, 1))
    finally:
        for stream in (*active, *upcoming):
            stream.close()


def _shuffled(
    stream: Iterator[Item], most: int | None, random: np.random.Generator
) -> Iterator[Item]:
    buffer: list[Item] = []
    size = 0
    for item in stream:
        buffer.append(item)
        size += len(item[1]) + _ITEM_BYTES
        while buffer and (size > _BUFFER_BYTES if most is None else len(buffer) >= most):
            at = int(random.random() * len(buffer))
            buffer[at], buffer[-1] = buffer[-1], buffer[at]
            size -= len(buffer[-1][1]) + _ITEM_BYTES
            yield buffer.pop()
    random.shuffle(buffer)
    while buffer:
        yield buffer.pop()
