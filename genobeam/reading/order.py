"""Decides which records a consumer reads in an epoch, and in what order.

A consumer's share of a split depends on neither seed nor epoch. So each record comes exactly once
an epoch even where ranks or workers disagree about those.

Records that are stored in a random order are streamed, since any stretch of them is a fair sample.
Others may be sorted by their label, so a shuffled reader takes short runs from all over them.

To resume, the order is played again on the records' numbers alone, up to the place where it
stopped.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, islice, repeat
from operator import length_hint
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from genobeam import storage
from genobeam.dataset.stored import Segment, StoredDataset
from genobeam.intervals import Spans
from genobeam.reading.options import ReadOptions
from genobeam.reading.records import ChosenRecords
from genobeam.records import batches
from genobeam.records.batches import Batch, Packed
from genobeam.records.example import varies_in_size

Item: TypeAlias = tuple[int, Any]
"""A record's number, and the record as its container packs it. Unshuffled, it may be a batch."""
Bundle: TypeAlias = tuple[list[int], list[Any]]
"""Some records' numbers, and those records."""
Read: TypeAlias = Callable[[], Bundle]
"""Work for a thread. An empty bundle means that there are no more records."""
Logs: TypeAlias = dict[str, list[int]]
"""The log of each dataset's buffer."""

NUMBER = ""
"""The column of a batch that has its records' numbers. No feature has that name."""
UNREAD = b""
BUFFER_BYTES = 256 << 20
ITEM_BYTES = 128  # Python's own, for each record held
_DRAINING = 0
_BUNDLE_BYTES = 2 << 20
_STREAMED_BYTES = 4 << 20  # the most that a container gives at a time
_AHEAD_BYTES = 64 << 20
_FEWEST_BUNDLES_AHEAD = 3
SHARDS_MIXED = 4
_RUNS_IN_A_RANK = 128
_RUNS_IN_A_BUFFER = 64
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_FETCH_BYTES = 4 << 20
_FETCHES_AHEAD = 8
_MANY_RECORDS = 1024
_NUMBERS_AT_ONCE = 4096


class Share(NamedTuple):
    """One consumer's places in a selection."""

    own: list[range]
    repeated: list[range]
    """The record, if any, that it reads once more to have as many as the other ranks."""

    @property
    def records(self) -> int:
        """How many records it reads."""
        return sum(map(len, self.own + self.repeated))


class Order:
    """Divides a selection among ranks and workers, and gives each its records.

    Args:
        features: The stored features that the reader needs.

    Attributes:
        features: Those that the records are packed with.
        may_be_sorted: Whether the records are to be shuffled, and their stored order is no help.
        record_bytes: About how much memory a stored record takes.
        held: About how many records the shuffle buffer holds.
    """

    def __init__(
        self,
        dataset: StoredDataset,
        selection: ChosenRecords,
        options: ReadOptions,
        features: list[str],
    ) -> None:
        self._dataset, self._selection, self._options = dataset, selection, options
        is_weighed = options.shuffle and not options.shuffle_buffer
        self.features = [
            name
            for name, feature in dataset.schema.features.items()
            if name in features or (is_weighed and varies_in_size(feature))
        ]
        self.may_be_sorted = options.shuffle and not dataset.manifest.shuffled
        self.record_bytes = _record_bytes(dataset) + ITEM_BYTES
        self.held = options.shuffle_buffer or max(BUFFER_BYTES // self.record_bytes, 1)
        self._runs = self._lined_up()
        fewest, rest = divmod(len(selection), options.world_size)
        # In training, ranks with a batch more would wait for the others for ever.
        would_wait = options.shuffle and options.elements(fewest) < options.elements(fewest + 1)
        is_even = would_wait if options.even_ranks is None else options.even_ranks
        self._repeats = is_even and rest > 0

    @property
    def manner(self) -> str:
        """Text that differs with the way in which the records are dealt."""
        in_runs = self.may_be_sorted or len(self._runs) > max(
            len(self._selection.splits), self._options.world_size
        )
        return " in runs" * in_runs + " with repeats" * self._repeats

    def share(self, worker: int = 0, workers: int = 1) -> Share:
        """Returns one worker's records, out of those of this rank."""
        options, line = self._options, range(len(self._selection))
        count, rank, ranks = len(line), options.rank, options.world_size
        own = line[count * rank // ranks : count * (rank + 1) // ranks]
        size = -(-count // ranks) if self._repeats else len(own)
        unit = options.batch_size or 1  # whole batches, so that only one can come out short
        units = -(-size // unit)
        start, stop = (min(units * n // workers * unit, size) for n in (worker, worker + 1))
        repeated = (own or line)[:1] if start <= len(own) < stop else range(0)
        return Share(_joined(_cut(self._runs, own[start:stop])), _cut(self._runs, repeated))

    def segments(self, places: list[range]) -> list[Segment]:
        """Returns the parts of shards that hold these places, with any left-out records between."""
        parts = (part for each in places for part in self._selection.covering(each))
        return [segment for part in parts for segment in self._dataset.segments(part)]

    def items(
        self, share: Share, random: np.random.Generator, skip: int, buffer: "ShuffleBuffer"
    ) -> Generator[Item, None, None]:
        """Yields the records of a share after the first `skip`.

        It draws from `random` lazily, so nothing else may.
        """
        with closing(self._supply(share, random)) as supply:
            stream = iter(supply)
            if left_out := set(self._selection.left_out.tolist()):
                stream = (item for item in stream if item[0] not in left_out)
            if self._options.shuffle:
                stream = buffer.shuffled(stream, random)
                if not buffer.can_replay:
                    supply.start_reading()
            deque(islice(stream, skip), maxlen=0)
            supply.start_reading()
            buffer.fill_in(self._fetch)
            yield from stream

    def in_stored_order(self, share: Share, skip: int) -> Generator[Batch, None, None]:
        """Yields the records that `items` would without a shuffle, unpacked, with their `NUMBER`.

        They never become objects of their own, which costs small records more than reading does.
        """
        dataset, left_out = self._dataset, self._selection.left_out

        def reads(numbers: range, _: object) -> Iterator[Read]:
            stream = dataset.batches(numbers, self.features)
            return repeat(lambda: ([0], [batch]) if (batch := next(stream, None)) else ([], []))

        segments = self.segments(_cut(share.own + share.repeated, range(skip, share.records)))
        numbers, done = ChosenRecords([each.numbers for each in segments] or [range(0)]), 0
        ahead = self._bundles_ahead(2, _STREAMED_BYTES)
        sources = (_ReadAhead(iter(()), partial(reads, each.numbers), ahead) for each in segments)
        with closing(_Mixer(sources, 1)) as supply:
            supply.start_reading()
            for _, batch in supply:
                batch[NUMBER] = numbers.numbers(
                    np.arange(done, done := done + batches.count(batch))
                )
                if len(left_out):
                    at = left_out.take(left_out.searchsorted(batch[NUMBER]), mode="clip")
                    batch = batches.take(batch, np.flatnonzero(at != batch[NUMBER]))
                yield batch

    def _lined_up(self) -> list[range]:
        """Returns runs of all the places. For shuffling, each rank's stretch of them is fair."""
        count, ranks = len(self._selection), self._options.world_size
        if self.may_be_sorted:
            runs = min(count, _RUNS_IN_A_RANK * ranks)
            # Any stretch of this order is spread evenly, and keeps step with no pattern of rows.
            spread = np.argsort(np.arange(runs) * _GOLDEN_RATIO % 1).tolist()
            return [range(count * n // runs, count * (n + 1) // runs) for n in spread]
        ranks = ranks if self._options.shuffle else 1
        return [
            split[len(split) * n // ranks : len(split) * (n + 1) // ranks]
            for n in range(ranks)
            for split in self._selection.places
        ]

    def _supply(self, share: Share, random: np.random.Generator) -> "_Mixer":
        places = share.own + share.repeated
        if self.may_be_sorted and (len(share.own) > 1 or share.records > self.held):
            return _Mixer([self._fetched(self._in_random_runs(ChosenRecords(places), random))], 1)
        segments, mixed = self.segments(places), 1
        if self._options.shuffle:
            segments = [segments[at] for at in random.permutation(len(segments))]
            mixed = SHARDS_MIXED
        return _Mixer((self._streamed(segment, mixed + 1) for segment in segments), mixed)

    def _fetched(self, numbers: Iterator[int]) -> "_ReadAhead":
        """Returns a reader of scattered records, which fetches several megabytes at a time."""
        size = max(_FETCH_BYTES // self.record_bytes, 1)

        def fetches(rest: Iterator[int]) -> Iterator[Read]:
            while some := list(islice(rest, size)):
                yield partial(self._fetch, some)

        # Small records on a disk cost mostly Python's time, for which threads would only compete.
        waits = size < _MANY_RECORDS or storage.is_remote(self._dataset.folder)
        return _ReadAhead(numbers, fetches, _FETCHES_AHEAD, SHARDS_MIXED if waits else 1)

    def _fetch(self, numbers: list[int]) -> Bundle:
        return numbers, self._dataset.take_packed(numbers, self.features)

    def _streamed(self, segment: Segment, streams: int) -> "_ReadAhead":
        """Returns a reader of a segment. It reads to the end, where a shard too long shows."""

        def bundles(rest: Iterator[int]) -> Iterator[Read]:
            if (first := next(rest, None)) is not None:
                unread = segment._replace(start=first - segment.first)
                runs = self._dataset.stream_packed(unread, self.features)
                yield from repeat(partial(_bundle, iter(unread.numbers), runs))

        return _ReadAhead(iter(segment.numbers), bundles, self._bundles_ahead(streams))

    def _bundles_ahead(self, streams: int, size: int = _BUNDLE_BYTES) -> int:
        """Returns enough for a second core to inflate much of the next shard while one is read."""
        if (schema := self._dataset.schema).length is None:
            return _FEWEST_BUNDLES_AHEAD
        bundle_bytes = size + schema.fixed_bytes
        return max(_AHEAD_BYTES // streams // bundle_bytes, _FEWEST_BUNDLES_AHEAD)

    def _in_random_runs(self, own: ChosenRecords, random: np.random.Generator) -> Iterator[int]:
        """Yields the numbers at these places, in runs so short that the buffer holds many."""
        run = len(own) if len(own) <= self.held else max(self.held // _RUNS_IN_A_BUFFER, 1)
        starts, step = random.permutation(-(-len(own) // run)) * run, -(-_NUMBERS_AT_ONCE // run)
        for at in range(0, len(starts), step):
            some = (starts[at : at + step, None] + np.arange(run)).ravel()
            yield from self._selection.numbers(own.numbers(some[some < len(own)])).tolist()


def _cut(runs: Sequence[range], stretch: range) -> list[range]:
    """Returns a stretch of the runs, as if those were laid end to end."""
    parts, first = [], 0
    for run in runs:
        if part := run[max(stretch.start - first, 0) : max(stretch.stop - first, 0)]:
            parts.append(part)
        first += len(run)
    return parts


def _joined(runs: Sequence[range]) -> list[range]:
    """Returns the runs in order, with those that touch made one."""
    spans = Spans.union([run.start for run in runs], [run.stop for run in runs])
    return list(map(range, spans.starts.tolist(), spans.ends.tolist()))


def _record_bytes(dataset: StoredDataset) -> int:
    """Returns about the size of a record. Where that varies, it errs on the large side."""
    manifest, schema = dataset.manifest, dataset.schema
    if schema.length is not None:
        return schema.fixed_bytes
    stored = sum(shard.size for shard in manifest.shards) // max(sum(manifest.splits.values()), 1)
    if manifest.compression == "none":
        return stored
    return int(schema.record_bytes(np.array([4 * stored]))[0])  # a base deflates to two bits


class ShuffleBuffer:
    """Holds `most` records, or without that number as many as fit in BUFFER_BYTES.

    How many fit depends on each record's `weight`, and decides each draw. So `log` notes each
    change, as the number of the draw and then the number of records held. Given the log of an
    earlier run, the first `skip` draws need no weights.
    """

    def __init__(
        self, most: int | None, weight: Callable[[Packed], int], log: list[int] | None, skip: int
    ) -> None:
        self._weight = weight
        self._most, self._items, self._bytes = most, list[Item](), 0
        self.can_replay = most is not None or log is not None
        self._replayed = 0 if log is None else skip
        changes = zip((log or [])[::2], (log or [])[1::2], strict=True)
        self._logged = {draw: held for draw, held in changes if draw < skip}
        self.log = [number for change in self._logged.items() for number in change]
        self._draws, self._held = 0, _DRAINING

    def shuffled(self, stream: Iterator[Item], random: np.random.Generator) -> Iterator[Item]:
        """Yields the items of a stream in a random order."""
        items, weight, draws = self._items, self._weight, _fractions(random)
        for item in stream:
            items.append(item)
            self._bytes += weight(item[1]) + ITEM_BYTES
            while items and self._is_full():
                self._note(held := len(items))
                at = int(next(draws) * held)
                item, items[at] = items[at], items[-1]
                items.pop()
                self._bytes -= weight(item[1]) + ITEM_BYTES
                yield item
        draws.close()
        self._note(_DRAINING)
        random.shuffle(items)
        while items:
            yield items.pop()

    def fill_in(self, fetch: Callable[[list[int]], Bundle]) -> None:
        """Reads the records that entered while draws were played again."""
        if self._items and self.can_replay:
            self._items[:] = zip(*fetch([number for number, _ in self._items]), strict=True)
            self._bytes = sum(self._weight(data) + ITEM_BYTES for _, data in self._items)

    def _is_full(self) -> bool:
        if self._most is not None:
            return len(self._items) >= self._most
        if self._draws < self._replayed:
            return len(self._items) == self._logged.get(self._draws, self._held)
        return self._bytes > BUFFER_BYTES

    def _note(self, held: int) -> None:
        if held != self._held and self._draws >= self._replayed:
            self.log += [self._draws, held]
        self._draws, self._held = self._draws + 1, held


def _fractions(random: np.random.Generator) -> Generator[float, None, None]:
    """Yields what `random.random()` would, but draws many at a time, which is far quicker.

    Closing it leaves `random` as if only those that were given had been drawn.
    """
    while True:
        state, rest = random.bit_generator.state, iter(random.random(_NUMBERS_AT_ONCE).tolist())
        try:
            yield from rest
        except GeneratorExit:
            random.bit_generator.state = state
            random.random(_NUMBERS_AT_ONCE - length_hint(rest))
            raise


class _ReadAhead:
    """Gives the records with some numbers, which threads read a bounded distance ahead.

    Until `start`, it gives them without their content.

    Args:
        numbers: The records' numbers.
        reads: Takes the numbers that are left at the start, and gives the work of reading them.
        ahead: How many reads are under way at once.
    """

    def __init__(
        self,
        numbers: Iterator[int],
        reads: Callable[[Iterator[int]], Iterator[Read]],
        ahead: int,
        threads: int = 1,
    ) -> None:
        self._numbers, self._reads, self._ahead = numbers, reads(numbers), ahead
        self._threads = ThreadPoolExecutor(threads, "genobeam-reader")
        self._coming: deque[Future[Bundle]] = deque()
        self._has_started = False

    def start(self) -> None:
        self._has_started = True
        for read in islice(self._reads, self._ahead - len(self._coming)):
            self._coming.append(self._threads.submit(read))

    def __iter__(self) -> Iterator[Item]:
        return chain.from_iterable(self._bundles())

    def _bundles(self) -> Iterator[Iterable[Item]]:
        while not self._has_started and (number := next(self._numbers, None)) is not None:
            yield [(number, UNREAD)]
        while self._coming:
            numbers, records = self._coming.popleft().result()
            if not records:
                break
            self.start()
            yield zip(numbers, records, strict=True)
        self.close()

    def close(self) -> None:
        """Cancels what is to come. It does not wait, because the garbage collector may call it."""
        for future in self._coming:
            future.cancel()
        self._threads.shutdown(wait=False)


class _Mixer:
    """Takes records from `mixed` sources in turn, while one more is already being read."""

    def __init__(self, sources: Iterable[_ReadAhead], mixed: int) -> None:
        self._waiting = iter(sources)
        self._open = list(islice(self._waiting, mixed + 1))
        self._mixed, self._is_reading = mixed, False

    def start_reading(self) -> None:
        self._is_reading = True
        for source in self._open:
            source.start()

    def __iter__(self) -> Iterator[Item]:
        turns = deque((source, iter(source)) for source in self._open[: self._mixed])
        while turns:
            if len(turns) == 1:
                yield from turns[0][1]
            elif (item := next(turns[0][1], None)) is not None:
                yield item
                turns.rotate(-1)
                continue
            self._open.remove(turns.popleft()[0])
            if len(self._open) == self._mixed:  # the last of them has been waiting for its turn
                turns.appendleft((self._open[-1], iter(self._open[-1])))
                self._open += islice(self._waiting, 1)
                if self._is_reading:
                    self._open[-1].start()

    def close(self) -> None:
        for source in self._open:
            source.close()


def _bundle(numbers: Iterator[int], runs: Iterator[Sequence[Packed]]) -> Bundle:
    taken, size = list[Packed](), 0
    while size < _BUNDLE_BYTES // 2 and (run := next(runs, None)):
        taken += (records := list(run))
        size += sum(map(len, records)) + ITEM_BYTES * len(records)
    return list(islice(numbers, len(taken))), taken
