"""Which records a consumer reads in an epoch, and in what order.

A consumer's share of a split depends on neither seed nor epoch. So each record comes exactly once
an epoch even where ranks or workers disagree about those.
"""

import queue
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import islice

import numpy as np

from genobeam.dataset.stored import Segment, StoredDataset
from genobeam.reading.options import ReadOptions

Item = tuple[int, bytes]
"""A record's number, and the record."""

_BUFFER_BYTES = 256 << 20
_BUNDLE_BYTES = 1 << 20
_BUNDLES_AHEAD = 8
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
    segments = [segment for part in parts for segment in dataset.segments(part)]
    if options.shuffle:
        segments = [segments[at] for at in random.permutation(len(segments))]
    with closing(_read(dataset, segments, _SHARDS_MIXED if options.shuffle else 1)) as stream:
        yield from _shuffled(stream, options.shuffle_buffer, random) if options.shuffle else stream


def _read(
    dataset: StoredDataset, segments: list[Segment], mixed: int
) -> Generator[Item, None, None]:
    """Takes records from `mixed` segments in turn, while one more is already being read."""
    with ExitStack() as stack:
        stop = threading.Event()
        stack.callback(stop.set)
        waiting = (_in_background(dataset, segment, stop) for segment in segments)
        active, upcoming = deque(islice(waiting, mixed)), next(waiting, None)
        while active:
            if (item := next(active[0], None)) is not None:
                yield item
                active.rotate(-1)
            elif upcoming is None:
                active.popleft()
            else:
                active[0], upcoming = upcoming, next(waiting, None)


def _in_background(
    dataset: StoredDataset, segment: Segment, stop: threading.Event
) -> Iterator[Item]:
    """Inflates in a thread, which starts now and keeps a bounded distance ahead."""
    bundles: queue.Queue[list[Item] | Exception] = queue.Queue(_BUNDLES_AHEAD)

    def put(bundle: list[Item] | Exception) -> bool:
        while not stop.is_set():
            with suppress(queue.Full):
                bundles.put(bundle, timeout=0.1)
                return True
        return False

    def produce() -> None:
        bundle: list[Item] = []
        size = 0
        try:
            with closing(dataset.serialized(segment)) as records:
                for item in enumerate(records, segment.first + segment.start):
                    if size >= _BUNDLE_BYTES:
                        if not put(bundle):
                            return
                        bundle, size = [], 0
                    bundle.append(item)
                    size += len(item[1])
            put(bundle)
            put([])
        except Exception as error:
            put(error)

    def consume() -> Iterator[Item]:
        while bundle := bundles.get():
            if isinstance(bundle, Exception):
                raise bundle
            yield from bundle

    threading.Thread(target=produce, daemon=True).start()
    return consume()


def _shuffled(
    stream: Iterator[Item], most: int | None, random: np.random.Generator
) -> Iterator[Item]:
    buffer: list[Item] = []
    size = 0
    for item in stream:
        buffer.append(item)
        size += len(item[1])
        while buffer and (size > _BUFFER_BYTES if most is None else len(buffer) >= most):
            at = int(random.random() * len(buffer))
            buffer[at], buffer[-1] = buffer[-1], buffer[at]
            size -= len(buffer[-1][1])
            yield buffer.pop()
    random.shuffle(buffer)
    while buffer:
        yield buffer.pop()
