"""The reader as a PyTorch `IterableDataset`, and a `DataLoader` that counts its epochs."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from genobeam.errors import InputError
from genobeam.reading.stream import AnySource, Reader, State
from genobeam.records.schema import Record

_MOST_WORKERS = 1024


class TorchReader(Reader, torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Divides itself among a DataLoader's workers."""

    def __init__(self, source: AnySource) -> None:
        super().__init__(source)
        # Workers get copies of this object, so what must outlast them is in shared memory.
        self._next = torch.from_numpy(self._next).repeat(_MOST_WORKERS, 1).share_memory_()
        self._read_by_workers = torch.tensor(False, device="cpu").share_memory_()

    def __iter__(self) -> Iterator[Record]:
        self._read_by_workers.fill_(_in_worker())
        return super().__iter__()

    def state_dict(self) -> State:
        """Returns the reader's place, which only a worker or a reader with no workers knows."""
        if self._read_by_workers and not _in_worker():
            raise InputError(
                "A DataLoader's workers read ahead, so the reader cannot know which batches were "
                "used. Use torchdata's StatefulDataLoader, and save its state_dict()."
            )
        return super().state_dict()

    def _worker(self) -> tuple[int, int]:
        info = torch.utils.data.get_worker_info()
        return (info.id, info.num_workers) if info else (0, 1)

    def _convert(self, element: Record) -> Record:
        return {name: _tensor(value) for name, value in element.items()}


def _in_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def _tensor(value: Any) -> Any:
    if isinstance(value, str):
        return value
    return value.tolist() if value.dtype == object else torch.from_numpy(np.asarray(value))


class _Shuffled(torch.utils.data.RandomSampler):  # type: ignore[misc]
    """An order that the seed and the epoch alone decide, so that a resumed run has it again.

    Lightning knows a RandomSampler, and on several ranks puts a DistributedSampler in its place.
    """

    def __init__(self, records: Any, seed: int) -> None:
        super().__init__(records)
        self._seed, self.epoch = seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        generator = np.random.default_rng([self._seed, self.epoch])
        order: list[int] = generator.permutation(len(self)).tolist()
        return iter(order)


class _Listed(list[int]):
    """Positions in a fixed order. Unlike an ordinary list, it can be given `set_epoch`."""


def _sources(dataset: Any) -> list[Any]:
    """Returns genobeam's readers or records, within any Subset or ConcatDataset."""
    if isinstance(dataset, torch.utils.data.Subset):
        return _sources(dataset.dataset)
    if isinstance(dataset, torch.utils.data.ConcatDataset):
        return [source for part in dataset.datasets for source in _sources(part)]
    if not hasattr(dataset, "epoch"):
        raise InputError("torch_loader takes dataset.records(...) or dataset.torch(...).")
    return [dataset]


class Loader(StatefulDataLoader):  # type: ignore[misc]
    """Tells its dataset and its sampler each epoch, and keeps the epoch in its state.

    Lightning saves that state by itself, but loads it only in mid-epoch. It tells the epoch to a
    sampler alone, and does so after it has made a resumed run's first iterator. So a pass starts
    only when its first batch is wanted, and follows an epoch that the sampler was told meanwhile.
    """

    def __init__(self, dataset: Any, **options: Any) -> None:
        if options.get("shuffle") and options.get("sampler") is None:
            if isinstance(dataset, torch.utils.data.IterableDataset):
                raise InputError("Give shuffle=True to the reader, and not to its loader.")
            generator = options.get("generator")
            seed = 0 if generator is None else generator.initial_seed()
            options |= {"shuffle": False, "sampler": _Shuffled(dataset, seed)}
        if type(options.get("sampler")) in (list, tuple, range):
            options["sampler"] = _Listed(options["sampler"])
        with warnings.catch_warnings():  # torchdata calls a function that torch has deprecated
            warnings.filterwarnings("ignore", "'set_vital' is deprecated")
            super().__init__(dataset, **options)
        self._sources = _sources(dataset)
        self._epoch, self._given = self._sources[0].epoch, 0
        self._source_epoch = self._epoch
        """As the loader last left it. Another one was set by the user."""
        self._is_under_way = False
        if not hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch = partial(setattr, self.sampler, "epoch")
        self._told = getattr(self.sampler, "epoch", None)

    def __iter__(self) -> Iterator[Any]:
        asked, left = self._sources[0].epoch, self._source_epoch
        if self._is_under_way:  # the last pass was not taken to its end
            self._end_pass()
        if asked != left:
            self.set_epoch(asked)
        if (told := getattr(self.sampler, "epoch", None)) not in (None, self._told):
            self.set_epoch(told * self._epochs_in_pass)
        self._is_under_way, self._told = True, self._epoch
        self._source_epoch = self._epoch
        for listener in (
            *self._sources,
            self.sampler,
            getattr(self.batch_sampler, "sampler", None),
        ):
            if listener is not None and hasattr(listener, "set_epoch"):
                listener.set_epoch(self._epoch)
        for batch in super().__iter__():
            self._given += 1
            yield batch
        self._end_pass()

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the next pass. A loaded place within that same epoch is kept."""
        if self._is_under_way or epoch != self._epoch:
            self.load_state_dict({"epoch": epoch, "given": 0})

    def state_dict(self) -> dict[str, Any]:
        """Returns the epoch, and the place after the last batch given."""
        with suppress(TypeError):  # a reader that repeats without end has no length
            if self._given and self._given == len(self):
                return {"epoch": self._epoch + self._epochs_in_pass, "given": 0}
        state = {"epoch": self._epoch, "given": self._given}
        if self._given:
            state["source"] = self._source
            state["loader"] = super().state_dict() if self._is_under_way else self.next_iter_state
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from where `state_dict` was called."""
        if state.get("source", self._source) != self._source:
            raise InputError(
                f"This state was saved in mid-epoch from {state['source']}, and cannot resume "
                f"{self._source}."
            )
        self._epoch, self._given, self._is_under_way = state["epoch"], state["given"], False
        self._source_epoch = self._sources[0].epoch
        self.next_iter_state = None
        if self._given:
            super().load_state_dict(state["loader"])

    @property
    def _source(self) -> str:
        """What a place within an epoch depends on. A streaming reader checks its own state."""
        if isinstance(self.dataset, torch.utils.data.IterableDataset):
            return "a streaming reader"
        return f"{', '.join(map(repr, self._sources))} in batches of {self.batch_size}"

    @property
    def _epochs_in_pass(self) -> int:
        return getattr(self.dataset, "epochs_in_pass", 1)

    def _end_pass(self) -> None:
        self.load_state_dict({"epoch": self._epoch + self._epochs_in_pass, "given": 0})
