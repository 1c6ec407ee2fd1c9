"""Where a job's records come from: a list of feature sources, each of which adds its columns.

`build` has `Sequences`, `Tracks`, `Mask` and `UserFeatures`. `convert` has `Copied`,
`ComparedSequences` and `Tracks`. `predict` has `Predictions`, and `WriteDataset` has `Parts`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from genobeam.accumulator import Accumulator
from genobeam.arrays import Columns
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.output import Output
from genobeam.inputs.files import InputFile
from genobeam.records import batches
from genobeam.records.batches import Batch
from genobeam.records.schema import Record, Schema
from genobeam.validation.checks import Check

if TYPE_CHECKING:
    from genobeam.jobs.stored_sources import Originals

Advance = Callable[[int], None]
"""Hears how many more units of work are done."""
MakesFiles = Accumulator[dict[str, Iterator[bytes]]]
"""Gathers something over all records, and gives the content of some files by their names."""


@dataclass(frozen=True)
class Shard:
    """Consecutive records of one split, which one task writes."""

    split: str
    number: int
    first: int
    """The place of its first record in the whole dataset."""
    count: int
    files: tuple[str, ...] = ()
    """Their names, where the shard is to be written."""

    @property
    def file(self) -> str:
        """The file that stands for the shard."""
        return self.files[0]


class Task(NamedTuple):
    """Work that must be done before any shard is written, such as binning some tracks."""

    run: Callable[[Advance], None]
    size: int
    """The units of work that `run` reports."""
    bytes: int
    """The estimated size of the file that it writes."""
    folder: str
    """Where it writes that file."""
    scratch: str
    """The scratch folder that holds `folder`."""


class FeatureSource(ABC):
    """Makes some features of each record, and checks them by a second route.

    It is pickled and sent to workers. Only `make` and `checker` have no default.
    """

    needs_tensorflow = False

    @abstractmethod
    def make(self, shard: Shard, made: Iterator[Batch]) -> Iterator[Batch]:
        """Yields a shard's batches with this source's features added.

        `made` has the planned features and those of the earlier sources. A sequence may be given
        as letters, which the later sources then see.
        """

    @abstractmethod
    def checker(self, shard: Shard, rows: Columns, deep: bool) -> AbstractContextManager[Check]:
        """Returns a check of the shard's records, which must be given to it in order.

        With `deep` it is given every record, and checks every value. Otherwise it may sample.
        """

    def files(self) -> list[InputFile]:
        """Returns the files that `make` reads, which must not change meanwhile."""
        return []

    # Preparation, before any shard is written.

    @property
    def scratch(self) -> str | None:
        """The folder that the tasks write under."""
        return None

    def scheduled(self, workers: int, output: Output | None, in_output: bool) -> Self:
        """Returns this source with tasks for what is left to prepare. See `Source.schedule`."""
        return self

    def tasks(self) -> list[Task]:
        """Returns the tasks that must be done before any shard is written."""
        return []

    def settled(self, manifest: Manifest) -> tuple[Manifest, Self]:
        """Returns the manifest and this source with what the finished tasks have found."""
        return manifest, self

    # Validation of a finished dataset.

    def as_recorded(self, manifest: Manifest) -> Self:
        """Returns this source with the rules by which the dataset was made."""
        return self

    @property
    def check_ahead_size(self) -> int:
        """The units of work that `check_ahead` reports."""
        return 0

    def check_ahead(self, threads: int, advance: Advance) -> None:  # noqa: B027
        """Does the work that the deep checks of all shards share, if one process runs them all."""

    # Files that sum up all records.

    @property
    def later_files(self) -> tuple[str, ...]:
        """The names of the files that are made from all records, once they are validated."""
        return ()

    def accumulators(self, shards: Sequence[Shard], output: Output) -> list[MakesFiles]:
        """Returns what sees every record as validation reads it back, and makes those files."""
        return []


class Source:
    """Makes a job's whole records, and checks them, by way of its feature sources.

    Args:
        schema: Of the records.
        feature_sources: In the order in which they add their features.
        originals: The stored records that the new ones start from, if the job reads a dataset.
    """

    def __init__(
        self,
        schema: Schema,
        feature_sources: Sequence[FeatureSource],
        originals: "Originals | None" = None,
    ) -> None:
        self.schema, self.feature_sources, self.originals = schema, feature_sources, originals

    def batches(self, shard: Shard, rows: Columns) -> Iterator[Batch]:
        """Yields the shard's records in their stored form, given their planned features."""
        made: Iterator[Batch]
        if self.originals is None:
            sizes = self.schema.record_bytes(rows.get("length", np.zeros(shard.count, int)))
            made = ({name: rows[name][part] for name in rows} for part in batches.cut(sizes))
        else:
            made = self.originals.with_rows(shard, rows)
        for source in self.feature_sources:
            made = source.make(shard, made)
        codec, sequences = self.schema.codec, self.schema.sequences
        for batch in made:
            as_letters = [name for name in sequences if isinstance(batch[name][0], bytes)]
            yield batch | {name: codec.encode_all(batch[name]) for name in as_letters}

    @contextmanager
    def checker(self, shard: Shard, rows: Columns, deep: bool) -> Iterator[Check]:
        """Gives a check of all features of the shard's records, which must come in order."""

        def check_all(index: int, record: Record) -> None:
            for check in checks:
                check(index, record)

        with ExitStack() as stack:
            checkers = (source.checker(shard, rows, deep) for source in self.feature_sources)
            checks = [stack.enter_context(checker) for checker in checkers]
            yield check_all

    def files(self) -> list[InputFile]:
        """Returns the files that `batches` reads."""
        files = [file for source in self.feature_sources for file in source.files()]
        return [*files, *(self.originals.inputs if self.originals else ())]

    @property
    def needs_tensorflow(self) -> bool:
        """Whether making records does, as well as validating them."""
        return any(source.needs_tensorflow for source in self.feature_sources)

    @property
    def scratch_folders(self) -> list[str]:
        """The folders that tasks write under, which every worker must reach."""
        return sorted({source.scratch for source in self.feature_sources if source.scratch})

    def schedule(self, workers: int, output: Output | None = None, in_output: bool = False) -> None:
        """Divides what is left to prepare into tasks.

        Args:
            workers: How many will share the tasks.
            output: The output that this run has claimed. Without it, nothing is written.
            in_output: The tasks write in its work folder, which every worker can reach.
        """
        sources = self.feature_sources
        self.feature_sources = [source.scheduled(workers, output, in_output) for source in sources]

    def tasks(self) -> list[Task]:
        """Returns all that must be done before any shard is written."""
        return [task for source in self.feature_sources for task in source.tasks()]

    def settled(self, manifest: Manifest) -> tuple[Manifest, "Source"]:
        """Returns the manifest and the source with what the finished tasks have found."""
        sources = []
        for source in self.feature_sources:
            manifest, settled = source.settled(manifest)
            sources.append(settled)
        return manifest, Source(self.schema, sources, self.originals)

    def use_recorded_rules(self, manifest: Manifest) -> None:
        """Takes on the rules by which a finished dataset was made."""
        self.feature_sources = [source.as_recorded(manifest) for source in self.feature_sources]

    @property
    def check_ahead_size(self) -> int:
        """The units of work that `check_ahead` reports."""
        return sum(source.check_ahead_size for source in self.feature_sources)

    def check_ahead(self, threads: int, advance: Advance) -> None:
        """Does the work that the deep checks of all shards share."""
        for source in self.feature_sources:
            source.check_ahead(threads, advance)

    @property
    def later_files(self) -> tuple[str, ...]:
        """The names of the files that are made from all records, once they are validated."""
        return tuple(name for source in self.feature_sources for name in source.later_files)

    def accumulators(self, shards: Sequence[Shard], output: Output) -> list[MakesFiles]:
        """Returns what sees every record as validation reads it back, and makes those files."""
        return [a for source in self.feature_sources for a in source.accumulators(shards, output)]
