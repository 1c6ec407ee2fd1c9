"""`open_dataset` and what it returns."""

import copy
import glob
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import numpy.typing as npt

from genobeam import imports, storage
from genobeam.arrays import Array
from genobeam.dataset.containers import tfrecord
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, quote, some
from genobeam.reading.options import ReadOptions, RecordOptions, whole_number
from genobeam.reading.records import Records
from genobeam.reading.splits import Leakage, SplitNames, Splits
from genobeam.reading.stream import AnySource, Mixture, Reader, SplitStream
from genobeam.reading.table import windows_table
from genobeam.reading.tensorflow_reader import TensorFlowReader, native_dataset
from genobeam.tracks.spec import TRANSFORMS
from genobeam.tracks.table import track_positions

StrPath = str | os.PathLike[str]


class _Readers(ABC):
    """The three streaming readers. `split` is a split's name, or a list of them."""

    def numpy(self, split: SplitNames, **options: Any) -> Reader:
        """Returns an iterable of dicts of NumPy arrays.

        Args:
            split: A split's name, or a list of them.
            options: The reader options, such as `batch_size`, `shuffle` and `shift`.

        Example:
            >>> batch = next(iter(dataset.numpy("train", batch_size=8, shuffle=True)))
        """
        return Reader(self._source(split, options))

    def tensorflow(self, split: SplitNames, *, native: bool = False, **options: Any) -> Any:
        """Returns a `tf.data.Dataset` of dicts of tensors.

        Args:
            split: A split's name, or a list of them.
            native: Use TensorFlow's own operations alone, so that the pipeline can be checkpointed
                or sent to other machines.
            options: As for `numpy`.

        Example:
            >>> batches = dataset.tensorflow("train", batch_size=8, shuffle=True)
        """
        source = self._source(split, options)
        return native_dataset(source) if native else TensorFlowReader(source).dataset()

    def torch(self, split: SplitNames, **options: Any) -> Any:
        """Returns a `torch.utils.data.IterableDataset` of dicts of tensors.

        Args:
            split: A split's name, or a list of them.
            options: As for `numpy`.

        Example:
            >>> batches = dataset.torch("train", batch_size=8, channels_first=True)
        """
        imports.require("torch", "This", "torchdata")
        from genobeam.reading.torch_reader import TorchReader

        return TorchReader(self._source(split, options))

    @abstractmethod
    def _source(self, split: SplitNames, options: Mapping[str, Any]) -> AnySource: ...


class Dataset(_Readers):
    """A finished dataset. The arguments are those of `open_dataset`.

    Attributes:
        path: The folder.
        splits: The number of records in each split.
        left_out: The records that train leaves out because they would leak, each as a dict of
            `chrom`, `start`, `end` and `reason`.
        folds: The stored splits that make up train, valid and test, where those are made of folds.
        length: The window length in base pairs, or None if records differ in length.
        crop: The bases at each end of a window that are outside its labelled span.
        bin: The bin width in base pairs, or None if there are no bins.
        encoding: How the sequence is stored.
        classes: For each label column of words, the words in the order of their class numbers.
        tracks: The rows of the targets table, in the order of the targets' last axis.
        metadata: The whole manifest, as a dict.

    Example:
        >>> dataset = genobeam.Dataset("genobeam-demo")
        >>> dataset.splits
        {'train': 3200, 'valid': 400, 'test': 400}
    """

    def __init__(
        self,
        path: StrPath,
        *,
        test: SplitNames | None = None,
        valid: SplitNames | None = None,
        fold: int | None = None,
        leakage: Leakage = None,
    ) -> None:
        self._stored = StoredDataset.open(storage.absolute(path))
        self._splits = Splits(self._stored, test, valid, fold, leakage)
        manifest, schema = self._stored.manifest, self._stored.schema
        self.path = self._stored.folder
        self.splits = self._splits.counts
        self.folds = {name: list(parts) for name, parts in self._splits.folds.items()}
        self.length = schema.length
        self.crop = schema.crop
        self.bin = schema.bin
        self.encoding = schema.encoding
        self.classes = dict(manifest.classes)
        self.tracks = [track.model_dump() for track in manifest.tracks]

    def __repr__(self) -> str:
        return f"Dataset({self.path!r}, splits={self.splits})"

    @property
    def metadata(self) -> dict[str, Any]:
        """The manifest."""
        return self._stored.manifest.model_dump(mode="json", by_alias=True)

    @property
    def left_out(self) -> list[dict[str, Any]]:
        """The records that train leaves out."""
        return self._splits.left_out()

    def count(self, split: SplitNames | None = None, stop_at: int | None = None) -> int:
        """Returns the number of records.

        Args:
            split: A split's name, or a list of them. By default, all.
            stop_at: The most to count.

        Example:
            >>> dataset.count(["valid", "test"])
            800
        """
        total = sum(self.splits.values()) if split is None else len(self._splits.select(split))
        return min(total, _limit(stop_at))

    def records(self, split: SplitNames, **options: Any) -> Records:
        """Returns a sequence of dicts of NumPy arrays, for any `DataLoader` sampler or for Grain.

        Augmentation is drawn anew at each read, until `epoch` or `set_epoch` gives an epoch.

        Args:
            split: A split's name, or a list of them.
            options: The reader options that decide the values of one record, such as `shift`.

        Example:
            >>> dataset.records("train", shift=3)[0]["sequence"].shape
            (1024, 4)
        """
        return Records(self._stored, self._splits.select(split), RecordOptions.of(options))

    def table(self, split: SplitNames | None = None) -> Any:
        """Returns the windows, splits and labels as a `pyarrow.Table`, without reading shards.

        Row `i` describes `records(split)[i]`. One label is the column `label`, and several are
        `label/NAME`. Classes are given as words, and a missing label as null. Only labels that your
        own function made are read from the shards.

        Args:
            split: A split's name, or a list of them. By default, all.

        Example:
            >>> dataset.table("test").column_names
            ['name', 'chrom', 'start', 'end', 'strand', 'split', 'label']
        """
        return windows_table(self._splits, list(self.splits) if split is None else split)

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
            tracks: Which tracks the last axis holds, if not all. It may be an output's name.
            transform: The arithmetic that made a Basenji dataset, which does not record it.

        Example:
            >>> coverage = dataset.inverse_transform(dataset.records("test")[0]["target"])
        """
        manifest, values = self._stored.manifest, np.asarray(targets, np.float64)
        specs = manifest.tracks
        specs = specs if tracks is None else [specs[at] for at in track_positions(specs, tracks)]
        if not specs or values.shape[-1:] != (len(specs),):
            raise InputError(
                f"Expected a last axis of {len(specs)} tracks, not {values.shape}. Say in tracks= "
                "which tracks, or which output, it holds."
            )
        rules = TRANSFORMS.get(transform or manifest.transform or "")
        if rules is None:
            raise InputError(f"Give the transform that made the targets: {some([*TRANSFORMS])}.")
        if unknown := [spec.identifier for spec in specs if spec.sum_stat not in rules.statistics]:
            raise InputError(f"That transform has no sum_stat for {some(unknown)}.")
        has_soft_clips = any(spec.clip_soft is not None for spec in manifest.tracks)
        if manifest.transform is None and rules.clip_was_soft and not has_soft_clips:
            specs = [spec.softened() for spec in specs]  # as in Basenji2's published datasets
        columns = [rules.inverse(values[..., at], spec) for at, spec in enumerate(specs)]
        return np.stack(columns, axis=-1).astype(np.float32)

    def _source(self, split: SplitNames, options: Mapping[str, Any]) -> SplitStream:
        return SplitStream(self._stored, self._splits.select(split), ReadOptions.of(options))

    def _with(self, splits: Splits) -> "Dataset":
        other = copy.copy(self)
        other._splits, other.splits = splits, splits.counts
        return other


class Combined(_Readers):
    """Several datasets, read as one stream."""

    def __init__(self, datasets: Mapping[str, Dataset], leakage: Leakage = None) -> None:
        splits = Splits.kept_apart({name: each._splits for name, each in datasets.items()}, leakage)
        self.datasets = {name: each._with(splits[name]) for name, each in datasets.items()}

    def __repr__(self) -> str:
        return f"combine({self.datasets})"

    def count(self, split: SplitNames | None = None, stop_at: int | None = None) -> int:
        """Returns the number of records in all the datasets together."""
        return min(sum(dataset.count(split) for dataset in self.datasets.values()), _limit(stop_at))

    def _source(self, split: SplitNames, options: Mapping[str, Any]) -> Mixture:
        tracks, sources = options.get("tracks"), {}
        if not isinstance(tracks, Mapping):
            tracks = dict.fromkeys(self.datasets, tracks)
        if unknown := [name for name in tracks if name not in self.datasets]:
            raise InputError(
                f"tracks names {quote(unknown[0])}, but the datasets are {some([*self.datasets])}."
            )
        for name, dataset in self.datasets.items():
            try:
                sources[name] = dataset._source(split, {**options, "tracks": tracks.get(name)})
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
        return Mixture(sources)


def open_dataset(
    path: StrPath,
    *,
    test: SplitNames | None = None,
    valid: SplitNames | None = None,
    fold: int | None = None,
    leakage: Leakage = None,
) -> Dataset:
    """Opens a dataset that genobeam, Basenji or baskerville wrote, following a `latest` pointer.

    The dataset's warnings go to the `genobeam` logger.

    Args:
        path: Its folder.
        test: The fold, or folds, to offer as the split `test`. By default, those that the build
            held out for it. All that is neither this nor `valid` is then `train`.
        valid: Likewise, for the split `valid`.
        fold: The number of the test fold. As in baskerville, the fold after it is `valid`.
        leakage: With `"drop"`, `train` leaves out each record that overlaps a window of the folds
            chosen here, or is a near-copy of one. `"warn"` keeps them. The default is to drop,
            unless the dataset was built with `--leakage warn` or `--homology warn`.

    Example:
        >>> dataset = genobeam.open_dataset("genobeam-demo")
    """
    dataset = Dataset(path, test=test, valid=valid, fold=fold, leakage=leakage)
    dataset._stored.log_warnings()
    return dataset


def combine(datasets: Mapping[str, Dataset | StrPath], *, leakage: Leakage = None) -> Combined:
    """Reads several datasets as one stream.

    Each batch comes from one dataset, and its key `dataset` gives that dataset's name.

    Args:
        datasets: Each open dataset, or its folder, by a name of your choice.
        leakage: As for `open_dataset`, for the training records that another dataset holds out.

    Example:
        >>> both = genobeam.combine({"human": dataset, "mouse": "genobeam-demo"})
        >>> batch = next(iter(both.numpy("train", batch_size=2)))
    """
    if not isinstance(datasets, Mapping) or not datasets:
        raise InputError('combine takes datasets by name, such as {"human": ..., "mouse": ...}.')
    opened = {
        str(name): dataset if isinstance(dataset, Dataset) else open_dataset(dataset)
        for name, dataset in datasets.items()
    }
    return Combined(opened, leakage)


def torch_loader(source: Any, **options: Any) -> Any:
    """Returns a PyTorch `DataLoader` that counts the epochs, and can resume in the middle of one.

    Args:
        source: What `Dataset.torch` or `Dataset.records` returned.
        options: Those of `DataLoader`.

    Example:
        >>> loader = genobeam.torch_loader(dataset.records("train"), batch_size=8, shuffle=True)
    """
    imports.require("torch", "This", "torchdata")
    from genobeam.reading.torch_reader import Loader

    return Loader(source, **options)


def count(files: StrPath | Iterable[StrPath], stop_at: int | None = None) -> int:
    """Counts the records of any TFRecord files, checking each, and stops early at `stop_at`.

    Args:
        files: Paths or local glob patterns. Each file's compression is found from its content.
        stop_at: The most to count.

    Example:
        >>> genobeam.count("genobeam-demo/tfrecords/test-*.tfr")
        400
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
