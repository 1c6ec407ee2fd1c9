"""Records by their place in some splits, for a DataLoader with any sampler, or for Grain."""

import itertools
import multiprocessing
import operator
import os
import random
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any, SupportsIndex, overload

import numpy as np
import xxhash

from genobeam.arrays import Ints
from genobeam.dataset.stored import StoredDataset
from genobeam.reading.decoder import Buffers, Decoder
from genobeam.reading.options import RecordOptions, whole_number
from genobeam.records.batches import first, rows
from genobeam.records.schema import Record

NO_RECORDS: Ints = np.zeros(0, np.int64)
_NO_EPOCH = -1
_ODD = np.int64(0x5851F42D4C957F2D)


class ChosenRecords:
    """Some stored splits laid end to end, less the records that are left out.

    A record has a *number* in the whole dataset, and a *place* among those selected.

    Args:
        splits: The numbers of each split's records.
        left_out: Numbers among those, in increasing order.

    Attributes:
        places: The places of each split's records.
    """

    def __init__(self, splits: Sequence[range], left_out: Ints = NO_RECORDS) -> None:
        self.splits, self.left_out = list(splits), left_out
        self._ends = np.cumsum([len(split) for split in splits])
        self._offsets = np.array([split.stop for split in splits]) - self._ends
        gaps = [
            left_out[slice(*left_out.searchsorted([split.start, split.stop]))] - offset
            for split, offset in zip(splits, self._offsets, strict=True)
        ]
        self._kept_before_gap = np.concatenate(gaps) - np.arange(len(left_out))
        ends = (self._ends - np.cumsum([len(each) for each in gaps])).tolist()
        self.places = list(map(range, [0, *ends], ends))

    def __len__(self) -> int:
        return self.places[-1].stop

    @property
    def omission(self) -> str:
        """Text that differs with the records left out, and is empty if there are none."""
        if not len(self.left_out):
            return ""
        return f" less {len(self.left_out)} ({xxhash.xxh32_hexdigest(self.left_out.tobytes())})"

    def numbers(self, places: Ints) -> Ints:
        """Returns the numbers of the records at these places."""
        if len(self.left_out):
            places = places + self._kept_before_gap.searchsorted(places, side="right")
        if len(self.splits) == 1:
            return places + self.splits[0].start
        return np.asarray(places + self._offsets[self._ends.searchsorted(places, side="right")])

    def covering(self, places: range) -> list[range]:
        """Returns the stretches of numbers that hold these places, with any left out between."""
        parts = (split[max(places.start - split.start, 0) :] for split in self.places)
        parts = (part[: max(places.stop - part.start, 0)] for part in parts)
        edges = (self.numbers(np.array([part[0], part[-1]])).tolist() for part in parts if part)
        return [range(low, last + 1) for low, last in edges]


class Records(Sequence[Record]):
    """A sequence of dicts of NumPy arrays.

    Once it has an epoch, it gives the values that the streaming readers give in that epoch.
    Until then, a record's augmentation is drawn anew each time it is read.
    """

    def __init__(
        self, dataset: StoredDataset, selection: ChosenRecords, options: RecordOptions
    ) -> None:
        self._dataset, self._selection, self._options = dataset, selection, options
        self._decoder = Decoder(dataset, options)
        self._is_ragged = any(None in shape for _, shape in self._decoder.specs.values())
        self._is_random = options.shift or options.jitter or options.reverse_complement is True
        self._epoch = _Epoch(options.epoch if "epoch" in options.model_fields_set else _NO_EPOCH)
        self._reads, self._buffers = _Reads(os.getpid()), defaultdict[str, Buffers](Buffers)

    def __repr__(self) -> str:
        """Names the records alike in every run and place, since Grain's checkpoints compare it."""
        dataset = self._dataset
        names = {dataset.numbers(name): name for name in dataset.manifest.splits}
        splits = f"{[names[part] for part in self._selection.splits]}{self._selection.omission}"
        chosen = "".join(
            f", {name}={value!r}"
            for name, value in self._options
            if name != "epoch" and value != RecordOptions.model_fields[name].default
        )
        return f"Records({dataset.manifest.fingerprint or dataset.folder!r}, {splits}{chosen})"

    @property
    def epoch(self) -> int:
        """The epoch that was set, or 0."""
        return max(int(self._epoch.shared.value), 0)

    def set_epoch(self, epoch: int) -> None:
        """Fixes each record's augmentation to this epoch's, in a DataLoader's workers too."""
        self._epoch.shared.value = whole_number("epoch", epoch, 0)

    def __len__(self) -> int:
        return len(self._selection)

    @overload
    def __getitem__(self, position: SupportsIndex) -> Record: ...

    @overload
    def __getitem__(self, position: slice) -> list[Record]: ...

    def __getitem__(self, position: SupportsIndex | slice) -> Record | list[Record]:
        if isinstance(position, slice):
            return self.__getitems__(range(len(self))[position])
        return self.__getitems__([position])[0]

    def __getitems__(self, positions: Iterable[SupportsIndex]) -> list[Record]:
        """Returns several records, for much less than the cost of each alone."""
        places, epoch = self._places(positions), int(self._epoch.shared.value)
        if not len(places):
            return []
        keys = numbers = self._selection.numbers(places)
        if (
            epoch == _NO_EPOCH and self._is_random
        ):  # a first pass in order adds nothing, and so is epoch 0
            keys, epoch = numbers + (self._reads.take(len(places)) - places) * _ODD, 0
        stored, buffers = self._dataset.take(numbers, self._decoder.needs), self._buffers
        if len(numbers) == 1:
            return [first(self._decoder.batch(stored, keys, epoch, buffers))]
        if not self._is_ragged:
            return list(rows(self._decoder.batch(stored, keys, epoch, buffers)))
        records: list[Record] = []
        for at in range(len(numbers)):  # one at a time, since a batch would be padded
            one = {name: column[at : at + 1] for name, column in stored.items()}
            records += rows(self._decoder.batch(one, keys[at : at + 1], epoch, buffers))
        return records

    def _places(self, positions: Iterable[SupportsIndex]) -> Ints:
        count, asked = len(self), [operator.index(position) for position in positions]
        if outside := [position for position in asked if not -count <= position < count]:
            raise IndexError(f"There is no record {outside[0]:,} among {count:,}.")
        return np.array([position % count for position in asked], np.int64)


class _Epoch:
    """A number in shared memory, so that it reaches workers that are already running."""

    def __init__(self, value: int, shared: Any = None) -> None:
        self.shared = multiprocessing.RawValue("q", value) if shared is None else shared

    def __reduce__(self) -> tuple[Any, ...]:
        """Shares the number with a process that is being started. Any other copy has its own."""
        return _Epoch, (self.shared.value, self.shared if get_spawning_popen() else None)


class _Reads:
    """Counts the records that a process has read, so that each reading has a draw of its own.

    A worker's count is lost with the worker, so every other process starts somewhere else. In a
    DataLoader, that is at the worker's seed, which `torch.manual_seed` decides.
    """

    def __init__(self, process: int | None) -> None:
        self._process, self._count = process, itertools.count()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reads, (None,)

    def take(self, records: int) -> Ints:
        """Returns the count at each of the next records."""
        if self._process != os.getpid():
            loading = sys.modules.get("torch.utils.data")
            worker = loading.get_worker_info() if loading else None
            start = random.Random(worker.seed if worker else None).getrandbits(62)
            self._process, self._count = os.getpid(), itertools.count(start)
        return np.fromiter(self._count, np.int64, records)
