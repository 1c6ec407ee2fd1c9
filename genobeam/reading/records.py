"""Records by their position, for a DataLoader with any sampler, or for Grain."""

import multiprocessing
import operator
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any, SupportsIndex, overload

import numpy as np

from genobeam.core.arrays import Ints
from genobeam.dataset.stored import StoredDataset
from genobeam.reading.buffers import Buffers
from genobeam.reading.decoder import Decoder
from genobeam.reading.options import RecordOptions, whole_number
from genobeam.records.parser import rows
from genobeam.records.schema import Record


class _Epoch:
    """A number in shared memory, so that it reaches workers that are already running."""

    def __init__(self, value: int, shared: Any = None) -> None:
        self.shared = multiprocessing.RawValue("q", value) if shared is None else shared

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that is being started shares it. Any other copy has its own."""
        return _Epoch, (self.shared.value, self.shared if get_spawning_popen() else None)


class _Scratch(threading.local):
    """Each thread's buffers. A copy starts with none."""

    def __init__(self) -> None:
        self.buffers = defaultdict[str, Buffers](Buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Scratch, ()


class Records(Sequence[Record]):
    """A sequence of dicts of NumPy arrays, with the values that the streaming readers give."""

    def __init__(self, dataset: StoredDataset, parts: list[range], options: RecordOptions) -> None:
        self._dataset, self._parts, self._options = dataset, parts, options
        self._decoder = Decoder(dataset, options)
        self._ends = np.cumsum([len(part) for part in parts])
        self._offsets = np.array([part.stop for part in parts]) - self._ends
        self._is_ragged = any(None in shape for _, shape in self._decoder.specs.values())
        self._epoch, self._scratch = _Epoch(options.epoch), _Scratch()

    def __repr__(self) -> str:
        """The same in every run, and wherever the dataset lies: Grain's checkpoints compare it."""
        dataset = self._dataset
        names = {dataset.numbers(name): name for name in dataset.manifest.splits}
        splits = [names[part] for part in self._parts]
        chosen = "".join(
            f", {name}={value!r}"
            for name, value in self._options
            if name != "epoch" and value != RecordOptions.model_fields[name].default
        )
        return f"Records({dataset.manifest.fingerprint or dataset.folder!r}, {splits}{chosen})"

    @property
    def epoch(self) -> int:
        return int(self._epoch.shared.value)

    def set_epoch(self, epoch: int) -> None:
        """Draws each record's augmentation anew, in a DataLoader's workers too."""
        self._epoch.shared.value = whole_number("epoch", epoch, 0)

    def __len__(self) -> int:
        return int(self._ends[-1])

    @overload
    def __getitem__(self, position: SupportsIndex) -> Record: ...

    @overload
    def __getitem__(self, position: slice) -> list[Record]: ...

    def __getitem__(self, position: SupportsIndex | slice) -> Record | list[Record]:
        if isinstance(position, slice):
            return self.__getitems__(range(len(self))[position])
        return self.__getitems__([position])[0]

    def __getitems__(self, positions: Iterable[SupportsIndex]) -> list[Record]:
        """Several records, for much less than the cost of each alone."""
        numbers, epoch = self._numbers(positions), self.epoch
        if not len(numbers):
            return []
        serialized = self._dataset.fetch(numbers)
        size = 1 if self._is_ragged else len(numbers)  # a batch would be padded
        records: list[Record] = []
        for at in range(0, len(numbers), size):
            some = numbers[at : at + size]
            columns = self._dataset.columns(serialized[at : at + size], some)
            records += rows(self._decoder.batch(columns, some, epoch, self._scratch.buffers))
        return records

    def _numbers(self, positions: Iterable[SupportsIndex]) -> Ints:
        """Their numbers in the whole dataset."""
        count, asked = len(self), [operator.index(position) for position in positions]
        if outside := [position for position in asked if not -count <= position < count]:
            raise IndexError(f"There is no record {outside[0]:,} among {count:,}.")
        places = np.array(asked, np.int64) % count
        return np.asarray(places + self._offsets[self._ends.searchsorted(places, side="right")])
