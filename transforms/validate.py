"""The step that reads a finished dataset back, and checks it."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.typehints import with_output_types

from genobeam import storage
from genobeam.commands.validate import Validation, failure
from genobeam.core.notes import Notes
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError
from genobeam.transforms.shards import count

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
    Notes(warnings=dataset.manifest.warnings).log()
    return [(dataset.folder, number) for number in range(len(dataset.manifest.shards))]


def _conclude(folder: str, found: Iterable[list[str]]) -> str:
    if problems := sorted(problem for some in found for problem in some):
        raise failure(folder, problems)
    return folder
