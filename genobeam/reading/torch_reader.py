"""The reader as a `torch.utils.data.IterableDataset`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from genobeam.errors import InputError
from genobeam.reading.reader import Reader, State
from genobeam.reading.sources import AnySource
from genobeam.records.schema import Record

_MOST_WORKERS = 1024


class TorchReader(Reader, torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Divides itself among a DataLoader's workers."""

    def __init__(self, source: AnySource) -> None:
        super().__init__(source)
        # Workers get copies of this object, so what must outlast them is in shared memory.
        self._next = torch.from_numpy(self._next).repeat(_MOST_WORKERS, 1).share_memory_()
        self._read_by_workers = torch.tensor(False).share_memory_()

    def __iter__(self) -> Iterator[Record]:
        self._read_by_workers.fill_(_in_worker())
        return super().__iter__()

    def state_dict(self) -> State:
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
