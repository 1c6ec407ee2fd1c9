"""Which records a consumer reads in an epoch, and in what order.

A consumer's share of a split depends on neither seed nor epoch. So each record comes exactly once
an epoch even where ranks or workers disagree about those.

To resume, the order is played again on the records' numbers alone,
up to the place where it stopped.
"""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from genobeam.dataset.stored import Segment, StoredDataset
from genobeam.reading.options import ReadOptions
from genobeam.reading.shuffle import ITEM_BYTES, UNREAD, Item, ShuffleBuffer
from genobeam.records.schema import Schema

_BUNDLE_BYTES = 1 << 20
_AHEAD_BYTES = 64 << 20
_FEWEST_BUNDLES_AHEAD = 3
SHARDS_MIXED = 4


def share(
    ranges: Sequence[range], options: ReadOptions, worker: int = 0, workers: int = 1
) -> list[range]:
    """One worker's records. A rank that is a record short repeats one, if ranks are to be even."""
    places = range(sum(map(len, ranges)))
    count, rank, ranks = len(places), options.rank, options.world_size
    own = places[count * rank // ranks : count * (rank + 1) // ranks]
    size = -(-count // ranks) if options.even_ranks else len(own)
    unit = options.batch_size or 1  # whole batches, so that only one can come out short
    units = -(-size // unit)
    start, stop = (min(units * n // workers * unit, size) for n in (worker, worker + 1))
    repeated = (own or places)[:1] if start <= len(own) < stop else range(0)
    return _numbers_at(own[start:stop], ranges) + _numbers_at(repeated, ranges)


def _numbers_at(places: range, ranges: Sequence[range]) -> list[range]:
    """The numbers at these places of the ranges, as if those were laid end to end."""
    parts, first = [], 0
    for numbers in ranges:
        if part := numbers[max(places.start - first, 0) : max(places.stop - first, 0)]:
            parts.append(part)
        first += len(numbers)
    return parts


def items(
    dataset: StoredDataset,
    parts: list[range],
    options: ReadOptions,
    random: np.random.Generator,
    skip: int,
    buffer: ShuffleBuffer,
) -> Generator[Item, None, None]:
    """The records of `parts` after the first `skip`.

    It draws from `random` lazily, so nothing else may.
    """
    segments = [segment for part in parts for segment in dataset.segments(part)]
    if options.shuffle:
        segments = [segments[at] for at in random.permutation(len(segments))]
    with closing(_Mixer(dataset, segments, SHARDS_MIXED if options.shuffle else 1)) as mixer:
        stream = buffer.shuffled(iter(mixer), random) if options.shuffle else iter(mixer)
        if options.shuffle and not buffer.can_replay:
            mixer.start_reading()
        deque(islice(stream, skip), maxlen=0)
        mixer.start_reading()
        buffer.fill_in(dataset.fetch)
        yield from stream


@dataclass
class _Cursor:
    """A place in a segment."""

    segment: Segment
    at: int
    records: "_ReadAhead | None" = None


class _Mixer:
    """Takes records from `mixed` segments in turn, while one more is already being read.

    Until `start_reading`, it gives records without their content.
    """

    def __init__(self, dataset: StoredDataset, segments: list[Segment], mixed: int) -> None:
        self._dataset = dataset
        self._bundles = _bundles_ahead(dataset.schema, mixed + 1)
        cursors = [_Cursor(segment, segment.start) for segment in segments]
        self._active, self._waiting = deque(cursors[:mixed]), deque(cursors[mixed:])
        self._is_reading = False

    def start_reading(self) -> None:
        self._is_reading = True
        for cursor in self._open_cursors():
            if cursor.records is None and cursor.at < cursor.segment.stop:
                rest = self._dataset.serialized(cursor.segment._replace(start=cursor.at))
                cursor.records = _ReadAhead(rest, self._bundles)

    def __iter__(self) -> Iterator[Item]:
        active = self._active
        while active:
            if (item := self._take(active[0])) is not None:
                yield item
                active.rotate(-1)
                continue
            if (finished := active.popleft()).records:
                finished.records.close()
            if self._waiting:
                active.appendleft(self._waiting.popleft())
            if self._is_reading:
                self.start_reading()

    def close(self) -> None:
        for cursor in self._open_cursors():
            if cursor.records:
                cursor.records.close()

    def _open_cursors(self) -> list[_Cursor]:
        return [*self._active, *islice(self._waiting, 1)]

    def _take(self, cursor: _Cursor) -> Item | None:
        if cursor.records:  # read to its end, where a shard that is too long shows
            data = cursor.records.take()
        else:
            data = UNREAD if cursor.at < cursor.segment.stop else None
        if data is None:
            return None
        cursor.at += 1
        return cursor.segment.first + cursor.at - 1, data


class _ReadAhead:
    """A thread inflates the records, starting now, a bounded distance ahead."""

    def __init__(self, records: Iterator[bytes], bundles: int) -> None:
        self._bundle = partial(_bundle, records)
        self._thread = ThreadPoolExecutor(1, "genobeam-reader")
        self._coming = deque(self._thread.submit(self._bundle) for _ in range(bundles))
        self._ready: deque[bytes] = deque()

    def take(self) -> bytes | None:
        if not self._ready:
            self._ready.extend(self._coming.popleft().result())
            if not self._ready:
                return None
            self._coming.append(self._thread.submit(self._bundle))
        return self._ready.popleft()

    def close(self) -> None:
        """Does not wait, because the garbage collector may call it from any thread."""
        for future in self._coming:
            future.cancel()
        self._thread.shutdown(wait=False)


def _bundle(records: Iterator[bytes]) -> list[bytes]:
    bundle, size = [], 0
    while size < _BUNDLE_BYTES and (data := next(records, None)) is not None:
        bundle.append(data)
        size += len(data) + ITEM_BYTES
    return bundle


def _bundles_ahead(schema: Schema, streams: int) -> int:
    """Far enough that a second core inflates much of the next shard while this one is read."""
    if schema.length is None:
        return _FEWEST_BUNDLES_AHEAD
    largest = _BUNDLE_BYTES + schema.fixed_bytes
    return max(_AHEAD_BYTES // streams // largest, _FEWEST_BUNDLES_AHEAD)
