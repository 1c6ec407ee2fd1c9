"""The NumPy reader. The other two wrap it, which is why all three give the same values."""

import itertools
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np

from genobeam.core.arrays import Columns
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError
from genobeam.reading import order
from genobeam.reading.buffers import Buffers
from genobeam.reading.decoder import Decoder
from genobeam.reading.options import ReadOptions, whole_number
from genobeam.records.schema import Record

_Numbered = tuple[int, Record]

_BATCHES_SORTED = 32
_GROUP_BYTES = 1 << 20


class Reader:
    """Iterable any number of times. Each pass starts the epoch after the last one's."""

    def __init__(self, dataset: StoredDataset, split: str, options: ReadOptions) -> None:
        self._dataset, self._options = dataset, options
        self._numbers = dataset.numbers(split)
        self._decoder = Decoder(dataset, options)
        self._epoch = options.epoch
        if options.bucket and dataset.schema.length is not None:
            raise InputError("bucket applies to variable-length records only.")

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch that the next pass starts with."""
        self._epoch = whole_number("epoch", epoch, 0)

    def __len__(self) -> int:
        """The records, or the batches, of one pass on this rank."""
        if self._options.epochs is None:
            raise TypeError("A reader that repeats without end has no length.")
        return self._per_epoch * self._options.epochs

    def __iter__(self) -> Iterator[Record]:
        return self._elements(self._take_epoch())

    @property
    def _per_epoch(self) -> int:
        count = sum(map(len, order.share(self._numbers, self._options)))
        whole, rest = divmod(count, self._options.batch_size or 1)
        return whole + bool(rest and not self._options.drop_remainder)

    def _take_epoch(self) -> int:
        self._epoch += self._options.epochs or 1
        return self._epoch - (self._options.epochs or 1)

    def _elements(self, epoch: int, worker: int = 0, workers: int = 1) -> Iterator[Record]:
        with closing(self._batches(epoch, worker, workers)) as batches:
            for batch in batches:
                if self._options.batch_size:
                    yield batch
                else:
                    for values in zip(*batch.values(), strict=True):
                        yield dict(zip(batch, values, strict=True))

    @property
    def _group_size(self) -> int:
        """The batch size. Without one, small records are still decoded many at a time."""
        schema = self._dataset.schema
        if self._options.batch_size or schema.length is None:
            return self._options.batch_size or 1
        size = 16 * schema.length + 2 * sum(feature.size for feature in schema.features.values())
        return max(1, _GROUP_BYTES // size)

    def _batches(
        self, first: int, worker: int = 0, workers: int = 1
    ) -> Generator[Columns, None, None]:
        options, buffers = self._options, defaultdict[str, Buffers](Buffers)
        if not self._per_epoch:
            return
        for turn in itertools.islice(itertools.count(), options.epochs):
            # A DataLoader takes from its workers in turn. Were one always to have the smallest
            # share, those records would come round more often than the others.
            place, epoch = (worker + turn) % workers, first + turn
            parts = order.share(self._numbers, options, place, workers)
            seed = [options.seed, epoch, options.rank, place]
            for_records, for_batches = np.random.default_rng(seed).spawn(2)
            with closing(order.items(self._dataset, parts, options, for_records)) as items:
                parsed = ((number, self._dataset.parse(data, number)) for number, data in items)
                for group in self._groups(parsed, for_batches):
                    numbers, records = zip(*group, strict=True)
                    yield self._decoder.batch(records, np.array(numbers), epoch, buffers)

    def _groups(
        self, records: Iterator[_Numbered], random: np.random.Generator
    ) -> Iterator[list[_Numbered]]:
        options, size = self._options, self._group_size
        pool_size = size * (_BATCHES_SORTED if options.bucket else 1)
        while pool := list(itertools.islice(records, pool_size)):
            if options.drop_remainder:
                del pool[len(pool) - len(pool) % size :]
            if options.bucket:
                pool.sort(key=lambda numbered: numbered[1]["length"])
            starts = np.arange(0, len(pool), size)
            for at in random.permutation(starts) if options.bucket and options.shuffle else starts:
                yield pool[at : at + size]
