"""A DataLoader that keeps count of the epochs, for trainers that tell a dataset nothing."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torchdata.stateful_dataloader import StatefulDataLoader


class Loader(StatefulDataLoader):  # type: ignore[misc]
    """Tells its dataset and its sampler each epoch, and keeps the epoch in its state.

    Lightning saves and loads that state by itself. It makes a resumed run's first iterator before
    it sets any epoch, and never takes an iterator to its end. So with a plain loader it repeats
    the first epoch, and with a plain `StatefulDataLoader` it may resume into an empty one.
    """

    def __init__(self, dataset: Any, **options: Any) -> None:
        if options.get("generator") is None:
            options["generator"] = torch.Generator().manual_seed(0)
        super().__init__(dataset, **options)
        self._seed = self.generator.initial_seed()
        self._epoch, self._given = dataset.epoch, 0
        self._is_under_way = False

    def __iter__(self) -> Iterator[Any]:
        if self._is_under_way:  # the last pass was left unfinished
            self._end_pass()
        self._is_under_way = True
        self.dataset.set_epoch(self._epoch)
        for sampler in (self.sampler, getattr(self.batch_sampler, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._epoch)  # type: ignore[union-attr]
        self.generator.manual_seed((self._seed + self._epoch) % (1 << 64))
        return self._counted(super().__iter__())

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the next pass. A loaded place within that same epoch is kept."""
        if self._is_under_way or epoch != self._epoch:
            self.load_state_dict({"epoch": epoch, "given": 0})

    def state_dict(self) -> dict[str, Any]:
        with suppress(TypeError):  # a reader that repeats without end has no length
            if self._given and self._given == len(self):
                return {"epoch": self._epoch + self._epochs_in_pass, "given": 0}
        state = {"epoch": self._epoch, "given": self._given}
        if self._given:
            state["loader"] = super().state_dict() if self._is_under_way else self.next_iter_state
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._epoch, self._given, self._is_under_way = state["epoch"], state["given"], False
        self.next_iter_state = None
        if self._given:
            super().load_state_dict(state["loader"])

    @property
    def _epochs_in_pass(self) -> int:
        return getattr(self.dataset, "epochs_in_pass", 1)

    def _end_pass(self) -> None:
        self.load_state_dict({"epoch": self._epoch + self._epochs_in_pass, "given": 0})

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._given += 1
            yield batch
        self._end_pass()
