"""The NumPy reader. The other two wrap it, which is why all three give the same values."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np

from genobeam.arrays import Columns
from genobeam.dataset.stored import StoredDataset
from genobeam.reading import order
from genobeam.reading.decoder import Decoder
from genobeam.reading.options import ReadOptions
from genobeam.records.schema import Record

_BATCHES_SORTED = 32
_GROUP_BYTES = 1 << 20


class Reader:
    """Iterable any number of times. Each pass starts the epoch after the last one's."""

    def __init__(self, dataset: StoredDataset, split: str, options: ReadOptions) -> None:
        self._dataset, self._options = dataset, options
        self._numbers = dataset.numbers(split)
        self._decoder = Decoder(dataset, options)
        self._epoch = options.epoch

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch that the next pass starts with."""
        self._epoch = epoch

    def __len__(self) -> int:
        """The records, or the batches, of one pass on this rank."""
        if self._options.epochs is None:
            raise TypeError("A reader that repeats without end has no length.")
        count = sum(map(len, order.share(self._numbers, self._options)))
        whole, rest = divmod(count, self._options.batch_size or 1)
        return (whole + bool(rest and not self._options.drop_remainder)) * self._options.epochs

    def __iter__(self) -> Iterator[Record]:
        return self._elements(self._take_epoch())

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
        options = self._options
        parts = order.share(self._numbers, options, worker, workers)
        if sum(map(len, parts)) < (self._group_size if options.drop_remainder else 1):
            return
        for epoch in itertools.islice(itertools.count(first), options.epochs):
            random = np.random.default_rng([options.seed, epoch, parts[0].start])
            with closing(order.items(self._dataset, parts, options, random)) as items:
                for group in self._groups(items, np.random.default_rng(random.integers(2**63))):
                    records = [self._dataset.parse(data, number) for number, data in group]
                    numbers = np.array([number for number, _ in group])
                    yield self._decoder.batch(records, numbers, epoch)

    def _groups(
        self, items: Iterator[order.Item], random: np.random.Generator
    ) -> Iterator[list[order.Item]]:
        options, size = self._options, self._group_size
        while pool := list(
            itertools.islice(items, size * (_BATCHES_SORTED if options.bucket else 1))
        ):
            if options.drop_remainder:
                del pool[len(pool) - len(pool) % size :]
            if options.bucket:
                pool.sort(key=lambda item: self._dataset.parse(item[1], item[0])["length"])
            starts = np.arange(0, len(pool), size)
            for at in random.permutation(starts) if options.bucket and options.shuffle else starts:
                yield pool[at : at + size]
