"""`open_dataset` and what it returns."""

import glob
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import numpy.typing as npt

from genobeam import storage
from genobeam.core.arrays import Array
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, some
from genobeam.reading.options import ReadOptions, whole_number
from genobeam.reading.reader import Reader
from genobeam.reading.tensorflow_reader import TensorFlowReader
from genobeam.records import tfrecord
from genobeam.tracks.table import track_positions
from genobeam.tracks.transforms import TRANSFORMS

StrPath = str | os.PathLike[str]


class Dataset:
    """A finished dataset.

    Its three readers take the same options and yield the same dicts, keyed by feature name, with
    `sequence` as float32 (length, 4) whatever was stored.
    """

    def __init__(self, path: StrPath) -> None:
        self._stored = StoredDataset.open(storage.absolute(path))
        manifest, schema = self._stored.manifest, self._stored.schema
        self.path = self._stored.folder
        self.splits = dict(manifest.splits)
        """The number of records in each split."""
        self.length = schema.length
        """Stored bases a record; None where that varies."""
        self.crop = schema.crop
        self.bin = schema.bin
        self.encoding = schema.encoding
        self.classes = dict(manifest.classes)
        """For each label column of words, the words in the order of their class numbers."""
        self.tracks = [track.model_dump() for track in manifest.tracks]
        """The rows of the targets table, in the order of the targets' last axis."""

    def __repr__(self) -> str:
        return f"Dataset({self.path!r}, splits={self.splits})"

    @property
    def metadata(self) -> dict[str, Any]:
        """The manifest."""
        return self._stored.manifest.model_dump(mode="json", by_alias=True)

    def count(self, split: str | None = None, stop_at: int | None = None) -> int:
        """The records of a split, or of all, up to `stop_at`."""
        total = sum(self.splits.values()) if split is None else len(self._stored.numbers(split))
        return min(total, _limit(stop_at))

    def numpy(self, split: str, **options: Any) -> Reader:
        """An iterable of dicts of NumPy arrays."""
        return Reader(self._stored, split, ReadOptions.of(options))

    def tensorflow(self, split: str, **options: Any) -> Any:
        """A `tf.data.Dataset` of dicts of tensors."""
        return TensorFlowReader(self._stored, split, ReadOptions.of(options)).dataset()

    def torch(self, split: str, **options: Any) -> Any:
        """A `torch.utils.data.IterableDataset` of dicts of tensors."""
        try:
            from genobeam.reading.torch_reader import TorchReader
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise InputError(
                "This needs the 'torch' extra. In genobeam's checkout, run: pip install '.[torch]'"
            ) from None
        return TorchReader(self._stored, split, ReadOptions.of(options))

    def inverse_transform(
        self,
        targets: npt.ArrayLike,
        tracks: Sequence[int | str] | None = None,
        transform: str | None = None,
    ) -> Array:
        """Turns targets or predictions back into each bin's pooled coverage.

        It undoes `scale`, `clip_soft` and the root of `sum_stat`. What `clip` cut off is lost.

        Args:
            targets: Shaped (..., tracks).
            tracks: Which tracks the last axis holds, if not all.
            transform: The arithmetic that made a Basenji dataset, which does not record it.
        """
        manifest, values = self._stored.manifest, np.asarray(targets, np.float64)
        specs = manifest.tracks
        specs = specs if tracks is None else [specs[at] for at in track_positions(specs, tracks)]
        if not specs or values.shape[-1:] != (len(specs),):
            raise InputError(f"Expected a last axis of {len(specs)} tracks, not {values.shape}.")
        rules = TRANSFORMS.get(transform or manifest.transform or "")
        if rules is None:
            raise InputError(f"Give the transform that made the targets: {some([*TRANSFORMS])}.")
        if unknown := [spec.identifier for spec in specs if spec.sum_stat not in rules.statistics]:
            raise InputError(f"That transform has no sum_stat for {some(unknown)}.")
        columns = [rules.inverse(values[..., at], spec) for at, spec in enumerate(specs)]
        return np.stack(columns, axis=-1).astype(np.float32)


def open_dataset(path: StrPath) -> Dataset:
    """Opens a dataset that genobeam, Basenji or baskerville wrote, following a `latest` pointer."""
    return Dataset(path)


def count(files: StrPath | Iterable[StrPath], stop_at: int | None = None) -> int:
    """Counts the records of any TFRecord files, checking each, and stops early at `stop_at`.

    Args:
        files: Paths or local glob patterns. Each file's compression is found from its content.
        stop_at: The most to count.
    """
    patterns = [files] if isinstance(files, str | os.PathLike) else files
    total, most = 0, _limit(stop_at)
    for path in [path for pattern in patterns for path in _matches(storage.absolute(pattern))]:
        with closing(tfrecord.read(path)) as records:
            total += sum(1 for _ in islice(records, most - total))
    return total


def _limit(stop_at: int | None) -> int:
    return sys.maxsize if stop_at is None else min(whole_number("stop_at", stop_at, 0), sys.maxsize)


def _matches(pattern: str) -> list[str]:
    paths = [pattern] if storage.exists(pattern) else sorted(glob.glob(pattern))
    if not paths or not all(map(storage.exists, paths)):
        raise InputError(f"{pattern} is not a file, or a pattern that matches only files.")
    return paths
