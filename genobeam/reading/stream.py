"""The NumPy reader. The other two wrap it, which is why all three give the same batches.

An element is a batch, or without a batch size a single record.
"""

import itertools
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from genobeam.arrays import Columns
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError
from genobeam.reading.decoder import Buffers, Decoder
from genobeam.reading.options import ReadOptions, whole_number
from genobeam.reading.order import NUMBER, Item, Logs, Order, ShuffleBuffer
from genobeam.reading.records import ChosenRecords
from genobeam.records import batches
from genobeam.records.batches import BATCH_BYTES, Batch, rows
from genobeam.records.schema import Record

ORIGIN = "dataset"
"""The key under which an element of a mixture names its dataset."""

BATCHES_SORTED = 32
_GROUP_BYTES = 1 << 20


class Turn(NamedTuple):
    """An epoch of share number `place`, of the `workers` shares of this rank."""

    epoch: int
    place: int = 0
    workers: int = 1


class SplitStream:
    """Streams the decoded records of some splits of one dataset."""

    def __init__(
        self, dataset: StoredDataset, selection: ChosenRecords, options: ReadOptions
    ) -> None:
        self.dataset, self.selection, self.options = dataset, selection, options
        self._decoder = Decoder(dataset, options)
        self.order = Order(dataset, selection, options, self._decoder.needs)
        self.specs = self._decoder.specs
        if options.bucket and dataset.schema.length is not None:
            raise InputError("bucket applies to variable-length records only.")

    @property
    def identity(self) -> str:
        """Tells which records these are and how they are dealt, wherever the dataset lies."""
        spans = ",".join(f"{numbers.start}-{numbers.stop}" for numbers in self.selection.splits)
        dealt = self.selection.omission + self.order.manner
        return f"{self.dataset.manifest.fingerprint}:{spans}{dealt}"

    @property
    def group_size(self) -> int:
        """The batch size. Without one, small records are still decoded many at a time."""
        schema = self.dataset.schema
        if self.options.batch_size or schema.length is None:
            return self.options.batch_size or 1
        size = 16 * schema.length + 2 * sum(feature.size for feature in schema.features.values())
        return max(1, _GROUP_BYTES // size)

    def count(self, turn: Turn) -> int:
        """Returns how many elements the share has in an epoch."""
        return self.options.elements(self.order.share(turn.place, turn.workers).records)

    def elements(
        self, turn: Turn, skip: int, logs: Logs, name: str = "records"
    ) -> Generator[Record, None, None]:
        """Yields all but the first `skip`. The shuffle buffer keeps its log in `logs[name]`."""
        with closing(self.groups(turn, skip, logs, name)) as groups:
            for group in groups:
                if self.options.batch_size:
                    yield group
                else:
                    yield from rows(group)

    def groups(
        self, turn: Turn, skip: int, logs: Logs, name: str = "records"
    ) -> Generator[Columns, None, None]:
        """Yields the same elements, in groups of `group_size` records."""
        options, buffers = self.options, defaultdict[str, Buffers](Buffers)
        share = self.order.share(turn.place, turn.workers)
        seed = [options.seed, turn.epoch, options.rank, turn.place]
        for_records, for_batches = np.random.default_rng(seed).spawn(2)
        # Sorted batches can be skipped unread only a whole pool at a time.
        pools, rest = divmod(skip, BATCHES_SORTED) if options.bucket else (0, 0)
        for _ in range(pools):
            for_batches.permutation(BATCHES_SORTED)
        unread = (skip - rest) * (options.batch_size or 1)
        weight = self.dataset.container.weight
        buffer = ShuffleBuffer(options.shuffle_buffer, weight, logs.get(name), unread)
        logs[name] = buffer.log
        if options.shuffle or self.dataset.schema.length is None:
            supply: Any = self.order.items(share, for_records, unread, buffer)
            groups = self._grouped(supply, for_batches)
        else:
            supply = self.order.in_stored_order(share, unread)
            groups = batches.regrouped(supply, self.group_size)
        with closing(supply):
            for group in islice(groups, rest, None):
                if len(group[NUMBER]) == self.group_size or not options.drop_remainder:
                    self.dataset.files.check_now_and_then()
                    yield self._decoder.batch(group, group[NUMBER], turn.epoch, buffers)

    def _grouped(self, items: Iterator[Item], random: np.random.Generator) -> Iterator[Batch]:
        """Yields groups of stored records, with their `NUMBER`. Several are unpacked at once."""
        options, size, features = self.options, self.group_size, self.order.features
        groups = max(2 * BATCH_BYTES // (size * self.order.record_bytes), 1)
        while pool := list(islice(items, size * (BATCHES_SORTED if options.bucket else groups))):
            if options.drop_remainder:
                del pool[len(pool) - len(pool) % size :]
            if not pool:
                return
            numbers = np.fromiter(map(itemgetter(0), pool), np.int64, len(pool))
            records = self.dataset.unpack(list(map(itemgetter(1), pool)), numbers, features)
            records[NUMBER], starts = numbers, np.arange(0, len(pool), size)
            if options.bucket:
                records = batches.take(records, np.argsort(records["length"], kind="stable"))
                starts = random.permutation(starts) if options.shuffle else starts
            for at in starts.tolist():
                yield batches.part(records, slice(at, at + size))


class Mixture:
    """Mixes streams. An epoch has every element of each, and each element names its source."""

    def __init__(self, sources: Mapping[str, SplitStream]) -> None:
        self.sources = dict(sources)
        self.options = next(iter(sources.values())).options
        if clashes := [name for name, source in sources.items() if ORIGIN in source.specs]:
            raise InputError(
                f"{clashes[0]} has a feature called {ORIGIN!r}, which is the key that names each "
                "batch's dataset. Leave it out with features=."
            )

    @property
    def identity(self) -> str:
        """Tells which records these are and how they are dealt."""
        return " ".join(source.identity for source in self.sources.values())

    def count(self, turn: Turn) -> int:
        """Returns how many elements the share has in an epoch."""
        return sum(source.count(turn) for source in self.sources.values())

    def elements(self, turn: Turn, skip: int, logs: Logs) -> Generator[Record, None, None]:
        """Yields all but the first `skip` elements."""
        names, sources = list(self.sources), list(self.sources.values())
        choices = np.repeat(np.arange(len(sources)), [source.count(turn) for source in sources])
        if self.options.shuffle:
            # Not by rank: in each step, all ranks must train the same part of a model.
            np.random.default_rng([self.options.seed, turn.epoch, turn.place]).shuffle(choices)
        skipped = np.bincount(choices[:skip], minlength=len(sources)).tolist()
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(source.elements(turn, done, logs, name)))
                for name, source, done in zip(names, sources, skipped, strict=True)
            ]
            for choice in choices[skip:]:
                yield next(streams[choice]) | {ORIGIN: names[choice]}
            for stream in streams:
                next(stream, None)  # the end of its last shard is still to be checked


AnySource: TypeAlias = SplitStream | Mixture


State = dict[str, Any]

_ORDER_OPTIONS = {
    "batch_size",
    "bucket",
    "drop_remainder",
    "repeat",
    "seed",
    "shuffle",
    "shuffle_buffer",
    "world_size",
}


@dataclass
class Position:
    """How far one of `workers` consumers is in the pass that starts with `epoch`."""

    epoch: int
    given: int = 0
    workers: int = 1
    logs: Logs = field(default_factory=dict)
    has_ended: bool = False


class Reader:
    """Iterates over a source any number of times. Each pass starts with the next epoch."""

    def __init__(self, source: AnySource) -> None:
        self._source, self._options = source, source.options
        self._next: Any = np.array([[self._options.epoch, 0, 1]])
        """For each worker, the Position that its next pass starts at."""
        self._current: Position | None = None
        self._loaded: Position | None = None

    @property
    def epoch(self) -> int:
        """The epoch that the next pass starts with."""
        return self._next_position().epoch

    @property
    def epochs_in_pass(self) -> int:
        """How far each pass moves `epoch` on."""
        return self._options.epochs or 1

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch that the next pass starts with.

        A place within that same epoch, from `load_state_dict`, is kept.
        """
        epoch = whole_number("epoch", epoch, 0)
        self._next[self._next[:, 0] != epoch, 1] = 0
        self._next[:, 0] = epoch
        self._current = None

    def state_dict(self) -> State:
        """Returns the place after the last element given, as a few plain values."""
        position = self._current
        if position is None or position.has_ended:
            position = self._next_position()
        return self._state(position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from where `state_dict` was called."""
        self._loaded = self._position(state)
        self._set_next(self._loaded)
        self._current = None

    def __len__(self) -> int:
        """Returns the records, or the batches, of one pass on this rank."""
        if self._options.epochs is None:
            raise TypeError("A reader that repeats without end has no length.")
        return self._source.count(Turn(0)) * self._options.epochs

    def __iter__(self) -> Iterator[Record]:
        return ReaderIterator(self, self._begin())

    def _worker(self) -> tuple[int, int]:
        """Returns this consumer's number, and how many divide the rank's records."""
        return 0, 1

    def _convert(self, element: Record) -> Record:
        return element

    def _next_position(self) -> Position:
        epoch, given, workers = self._next[self._worker()[0]].tolist()
        loaded = self._loaded
        is_loaded = loaded and (loaded.epoch, loaded.given) == (epoch, given)
        return Position(epoch, given, workers, _copied(loaded.logs) if loaded and is_loaded else {})

    def _set_next(self, position: Position) -> None:
        worker, workers = self._worker()
        for column, value in enumerate((position.epoch, position.given, position.workers)):
            self._next[worker::workers, column] = value

    def _begin(self, position: Position | None = None) -> Position:
        """Starts a pass at this position, or else at the next."""
        position, workers = position or self._next_position(), self._worker()[1]
        if position.given and position.workers != workers:
            raise InputError(
                f"The state was saved in mid-epoch with {position.workers} workers, and cannot be "
                f"resumed with {workers}. Use the same number, or start an epoch with epoch=."
            )
        self._current = replace(position, workers=workers)
        self._set_next(Position(position.epoch + self.epochs_in_pass))
        return self._current

    def _settings(self) -> State:
        """Returns what decides the order, less the rank: Lightning gives one's state to all."""
        return self._options.model_dump(include=_ORDER_OPTIONS) | {"records": self._source.identity}

    def _state(self, position: Position) -> State:
        place = {"epoch": position.epoch, "given": position.given, "workers": position.workers}
        return (
            place | self._settings() | {"rank": self._options.rank, "logs": _copied(position.logs)}
        )

    def _position(self, state: Mapping[str, Any]) -> Position:
        if not isinstance(state, Mapping) or not {"epoch", "given", "workers"} <= state.keys():
            raise InputError("That is not what a reader's state_dict() returns.")
        epoch, given, workers = (
            whole_number(k, state[k], 0) for k in ("epoch", "given", "workers")
        )
        changes = [
            f"{name} was {state.get(name)!r} and is {value!r}"
            for name, value in self._settings().items()
            if state.get(name) != value
        ]
        if given and changes:
            raise InputError(
                f"The state was saved in mid-epoch by a different reader: {', '.join(changes)}. "
                f"Make the same reader, or start the epoch again with epoch={epoch}."
            )
        is_own = state.get("rank") == self._options.rank
        return Position(epoch, given, workers, _copied(state.get("logs", {})) if is_own else {})

    def _turns(self, first: int) -> Iterator[Turn]:
        worker, workers = self._worker()
        if not self._source.count(Turn(first)):
            return
        for number in itertools.islice(itertools.count(), self._options.epochs):
            # A DataLoader takes from its workers in turn. Were one always to have the smallest
            # share, those records would come round more often than the others.
            yield Turn(first + number, (worker + number) % workers, workers)

    def _elements(self, position: Position) -> Generator[Record, None, None]:
        """Yields the rest of a pass, and keeps `position` up to date."""
        skip = position.given
        for turn in self._turns(position.epoch):
            if skip and skip >= (count := self._source.count(turn)):
                skip -= count
                continue
            if not skip:
                position.logs = {}
            with closing(self._source.elements(turn, skip, position.logs)) as elements:
                for element in elements:
                    position.given += 1
                    yield self._convert(element)
            skip = 0
        position.has_ended = True


def _copied(logs: Logs) -> Logs:
    return {name: list(log) for name, log in logs.items()}


class ReaderIterator(Iterator[Record]):
    """One pass over a reader.

    It has a state of its own for `StatefulDataLoader`, which restores a worker's iterator even
    if that had ended. The reader's state has by then moved on to the next epoch.
    """

    def __init__(self, reader: Reader, position: Position) -> None:
        self._reader, self._position = reader, position
        self._elements = reader._elements(position)

    def __next__(self) -> Record:
        return next(self._elements)

    def close(self) -> None:
        """Stops reading ahead."""
        self._elements.close()

    def state_dict(self) -> State:
        """Returns the place after the last element given, even if the pass has ended."""
        return self._reader._state(self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from where `state_dict` was called."""
        self.close()
        self._position = self._reader._begin(self._reader._position(state))
        self._elements = self._reader._elements(self._position)
