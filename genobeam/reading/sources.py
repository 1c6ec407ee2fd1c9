"""What one consumer gets in one epoch: from one dataset, or from several in turn.

An element is a batch, or without a batch size a single record.
"""

from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np

from genobeam.core.arrays import Columns, Ints
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError
from genobeam.reading.buffers import Buffers
from genobeam.reading.decoder import Decoder
from genobeam.reading.options import ReadOptions
from genobeam.reading.order import Order
from genobeam.reading.selection import Selection
from genobeam.reading.shuffle import Item, Logs, ShuffleBuffer
from genobeam.records.parser import Batch, rows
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


class Source:
    """Some splits of one dataset."""

    def __init__(self, dataset: StoredDataset, selection: Selection, options: ReadOptions) -> None:
        self.dataset, self.selection, self.options = dataset, selection, options
        self.order = Order(dataset, selection, options)
        self._decoder = Decoder(dataset, options)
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
        return self.options.elements(self.order.share(turn.place, turn.workers).records)

    def elements(
        self, turn: Turn, skip: int, logs: Logs, name: str = "records"
    ) -> Generator[Record, None, None]:
        """All but the first `skip`. The shuffle buffer keeps its log in `logs`, under `name`."""
        with closing(self.groups(turn, skip, logs, name)) as groups:
            for group in groups:
                if self.options.batch_size:
                    yield group
                else:
                    yield from rows(group)

    def groups(
        self, turn: Turn, skip: int, logs: Logs, name: str = "records"
    ) -> Generator[Columns, None, None]:
        """The same elements, in groups of `group_size` records."""
        options, buffers = self.options, defaultdict[str, Buffers](Buffers)
        share = self.order.share(turn.place, turn.workers)
        seed = [options.seed, turn.epoch, options.rank, turn.place]
        for_records, for_batches = np.random.default_rng(seed).spawn(2)
        # Sorted batches can be skipped unread only a whole pool at a time.
        pools, rest = divmod(skip, BATCHES_SORTED) if options.bucket else (0, 0)
        for _ in range(pools):
            for_batches.permutation(BATCHES_SORTED)
        unread = (skip - rest) * (options.batch_size or 1)
        buffer = ShuffleBuffer(options.shuffle_buffer, logs.get(name), unread)
        logs[name] = buffer.log
        items = self.order.items(share, for_records, unread, buffer)
        with closing(items):
            for group in islice(self._grouped(items, for_batches), rest, None):
                yield self._decoder.batch(*self._parse(group), turn.epoch, buffers)

    def _grouped(self, items: Iterator[Item], random: np.random.Generator) -> Iterator[list[Item]]:
        options, size = self.options, self.group_size
        pool_size = size * BATCHES_SORTED if options.bucket else size
        while pool := list(islice(items, pool_size)):
            if options.drop_remainder:
                del pool[len(pool) - len(pool) % size :]
            starts = np.arange(0, len(pool), size)
            if options.bucket and pool:
                lengths = self._parse(pool)[0]["length"]
                pool = [pool[at] for at in np.argsort(lengths, kind="stable")]
                starts = random.permutation(starts) if options.shuffle else starts
            for at in starts:
                yield pool[at : at + size]

    def _parse(self, items: list[Item]) -> tuple[Batch, Ints]:
        numbers, records = zip(*items, strict=True)
        return self.dataset.columns(records, numbers), np.array(numbers)


class Mixture:
    """Several sources. An epoch has every element of each, and each element names its source."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self.sources = dict(sources)
        self.options = next(iter(sources.values())).options
        if clashes := [name for name, source in sources.items() if ORIGIN in source.specs]:
            raise InputError(
                f"{clashes[0]} has a feature called {ORIGIN!r}, which is the key that names each "
                "batch's dataset. Leave it out with features=."
            )

    @property
    def identity(self) -> str:
        return " ".join(source.identity for source in self.sources.values())

    def count(self, turn: Turn) -> int:
        return sum(source.count(turn) for source in self.sources.values())

    def elements(self, turn: Turn, skip: int, logs: Logs) -> Generator[Record, None, None]:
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


AnySource: TypeAlias = Source | Mixture
