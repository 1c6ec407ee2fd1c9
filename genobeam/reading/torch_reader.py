"""The reader as a `torch.utils.data.IterableDataset`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from genobeam.dataset.stored import StoredDataset
from genobeam.reading.options import ReadOptions, whole_number
from genobeam.reading.reader import Reader
from genobeam.records.schema import Record

_MOST_WORKERS = 1024


class TorchReader(Reader, torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Divides itself among a DataLoader's workers."""

    def __init__(self, dataset: StoredDataset, split: str, options: ReadOptions) -> None:
        super().__init__(dataset, split, options)
        # Workers get copies of this object, so each counts its epochs in shared memory.
        self._epochs = torch.full((_MOST_WORKERS,), options.epoch).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        self._epochs[:] = whole_number("epoch", epoch, 0)

    def __iter__(self) -> Iterator[Record]:
        info = torch.utils.data.get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        epoch = int(self._epochs[worker])
        self._epochs[worker::workers] = epoch + (self._options.epochs or 1)
        elements = self._elements(epoch, worker, workers)
        return ({name: _tensor(value) for name, value in each.items()} for each in elements)


def _tensor(value: Any) -> Any:
    if isinstance(value, str):
        return value
    return value.tolist() if value.dtype == object else torch.from_numpy(np.asarray(value))
