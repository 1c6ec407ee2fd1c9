"""The transforms that build, read and validate a whole dataset."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import compress
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.typehints import with_input_types, with_output_types

from genobeam import storage
from genobeam.dataset import layout
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, Notes
from genobeam.jobs import build
from genobeam.jobs.staging import prepare_for_pipeline
from genobeam.jobs.validate import Validation, failure
from genobeam.options.build import BuildConfig
from genobeam.options.job_file import configured
from genobeam.reading.splits import Leakage, SplitNames, Splits
from genobeam.transforms.stages import Deal, count, run_job
from genobeam.transforms.windows import HasMetadata, Window


@with_input_types(beam.pvalue.PBegin)
@with_output_types(str)
class BuildDataset(beam.PTransform):
    """Builds a dataset as `genobeam build` does, and gives its folder once it is finished.

    The inputs are checked, and the job is planned, when the transform is applied. No record
    crosses a shuffle. Every worker must reach the inputs and the output by the same paths.

    Args:
        config: A `genobeam.BuildConfig`, or the path of a YAML job file.
        options: Named as the flags are, with underscores. They override `config`.

    Example:
        >>> pipeline | BuildDataset(genobeam.BuildConfig(fasta="genome.fa", out="dataset"))
    """

    def __init__(
        self, config: BuildConfig | str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        super().__init__()
        self._config = configured(BuildConfig, config, options)

    def expand(self, start: Any) -> Any:
        notes = Notes()
        staged = prepare_for_pipeline(build.resolve(self._config, notes), build.plan, notes)
        if not staged.shards:
            return start | "UpToDate" >> beam.Create([staged.output.folder])
        return run_job(start, staged)


@with_input_types(beam.pvalue.PBegin)
@with_output_types(Window)
class ReadDataset(HasMetadata):
    """Gives the records of a dataset that genobeam, Basenji or baskerville wrote.

    Each is a dict of its features as they are stored, with its `split`. `WriteDataset` takes them
    as they are, and keeps the dataset's tracks and declarations.

    Args:
        path: The dataset's folder.
        split: One split or several; `train`, `valid` or `test` too, where the dataset holds folds
            out. By default, every stored split, or with a choice of folds those three.
        test: As for `open_dataset`.
        valid: As for `open_dataset`.
        fold: As for `open_dataset`.
        leakage: As for `open_dataset`.

    Example:
        >>> pipeline | ReadDataset("dataset", "test") | beam.Map(lambda record: record["start"])
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        split: str | Sequence[str] | None = None,
        *,
        test: SplitNames | None = None,
        valid: SplitNames | None = None,
        fold: int | None = None,
        leakage: Leakage = None,
    ) -> None:
        super().__init__()
        self._dataset = dataset = StoredDataset.open(storage.absolute(path))
        dataset.log_warnings()
        manifest, schema = dataset.manifest, dataset.schema
        splits = Splits(dataset, test, valid, fold, leakage)
        if split or (test, valid, fold) != (None, None, None):
            names = list(
                dict.fromkeys([split] if isinstance(split, str) else split or splits.folds)
            )
            self._left_out = splits.select(names).left_out.tolist()
            parts = [(name, part) for name in names for part in splits.select(name).splits]
        else:
            self._left_out = []
            parts = [(name, dataset.numbers(name)) for name in manifest.splits]
        self._shards = [
            (name, segment.numbers) for name, part in parts for segment in dataset.segments(part)
        ]
        self.metadata = {
            "contigs": dataset.contig_lengths,
            "encoding": schema.encoding,
            "crop": schema.crop if schema.bin or schema.crop else None,
            "bin": schema.bin,
            "tracks": manifest.tracks,
            "transform": manifest.transform,
            "targets_text": dataset.side_file(layout.TARGETS),
            "features": schema.features,
            "classes": manifest.classes,
            "folds": splits.folds,
            "mirrored": schema.mirrored,
        }

    def expand(self, start: Any) -> Any:
        numbers = start | Deal(len(self._shards))
        return numbers | "Read" >> beam.FlatMap(
            _records, self._dataset, self._shards, self._left_out
        )


def _records(
    number: int, dataset: StoredDataset, shards: list[tuple[str, range]], left_out: list[int]
) -> Iterator[Window]:
    split, numbers = shards[number]
    with closing(dataset.records(numbers)) as records:
        for record in compress(records, np.isin(numbers, left_out, invert=True)):
            count("records_read")
            plain = {n: v.item() for n, v in record.items() if isinstance(v, np.integer)}
            yield record | plain | {"split": split}


Problems = tuple[str, list[str]]
"""A dataset's folder, and some of what is wrong with it."""


@with_output_types(str)
class ValidateDataset(beam.PTransform):
    """Checks datasets as `genobeam validate` does, and gives the folder of each once it has passed.

    Apply it to a collection of folders, or with `path` to the pipeline itself. `WriteDataset` and
    `BuildDataset` already validate what they write.

    Args:
        path: The dataset's folder.
        deep: Also derive every record again from the inputs that the manifest names.

    Example:
        >>> pipeline | ValidateDataset("dataset", deep=True)
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, deep: bool = False) -> None:
        super().__init__()
        self._path, self._deep = path and storage.absolute(path), deep

    def expand(self, folders: Any) -> Any:
        if isinstance(folders, beam.pvalue.PBegin):
            if not self._path:
                raise InputError("ValidateDataset needs a path, or a collection of folders.")
            folders |= "Folder" >> beam.Create([self._path])
        elif self._path:  # it waits for whatever comes before
            folders |= "Wait" >> beam.combiners.Count.Globally()
            folders |= "Folder" >> beam.Map(lambda _, path: path, self._path)
        return (
            folders
            | "NumberShards" >> beam.FlatMap(_tasks)  # (folder, shard number)
            | beam.Reshuffle()
            | "Validate" >> beam.ParDo(_Validate(self._deep))  # Problems
            | beam.GroupByKey()
            | "Conclude" >> beam.MapTuple(_conclude)
        )


class _Validate(beam.DoFn):
    def __init__(self, deep: bool) -> None:
        super().__init__()
        self._deep = deep

    def start_bundle(self) -> None:
        self._open: dict[str, Validation] = {}

    def process(self, task: tuple[str, int]) -> Iterator[Problems]:
        folder, number = task
        if folder not in self._open:
            self._open[folder] = Validation(StoredDataset.open(folder), self._deep)
        validation = self._open[folder]
        found = validation.shard_problems(number, lambda done: count("windows_validated", done))
        yield folder, validation.file_problems + found if number == 0 else found


def _tasks(path: Any) -> list[tuple[str, int]]:
    dataset = StoredDataset.open(storage.absolute(path))
    Notes(warnings=dataset.manifest.coded_warnings).log()
    return [(dataset.folder, number) for number in range(len(dataset.manifest.shards))]


def _conclude(folder: str, found: Iterable[list[str]]) -> str:
    if problems := sorted(problem for some in found for problem in some):
        raise failure(folder, problems)
    return folder
