"""What `convert` and `predict` share: each of their records comes from one of a dataset."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from genobeam import storage
from genobeam.arrays import TEXT, Columns, Ints
from genobeam.dataset import basenji, layout, plan_file
from genobeam.dataset.output import damage
from genobeam.dataset.stored import StoredDataset
from genobeam.dataset.versions import root_of
from genobeam.errors import InputError, ValidationError
from genobeam.inputs.files import InputFile, identify
from genobeam.jobs.job import Planner
from genobeam.jobs.plan import Sharding
from genobeam.jobs.source import Shard, Source
from genobeam.options.groups import FromDatasetOptions
from genobeam.records import batches
from genobeam.records.batches import Batch
from genobeam.records.schema import Record, Schema, StoredFeature
from genobeam.storage import cache
from genobeam.storage.threads import in_threads
from genobeam.validation import plain_sequence
from genobeam.validation.checks import Mismatch
from genobeam.windows.windows import DROPPED_HEADER


@dataclass
class DatasetSource(Source):
    dataset: StoredDataset
    numbers: Ints
    """For each new record, the number of its original. They increase."""
    inputs: list[InputFile]

    def files(self) -> list[InputFile]:
        return self.inputs

    def original_batches(self, shard: Shard) -> Generator[tuple[Ints, Batch], None, None]:
        """The shard's originals with their numbers, checked against sequences.bed."""
        wanted = self.numbers[shard.first : shard.first + shard.count]
        first = int(wanted[0])
        with closing(self.dataset.batches(range(first, int(wanted[-1]) + 1))) as stored:
            for batch in stored:
                count = batches.count(batch)
                numbers = wanted[slice(*wanted.searchsorted([first, first + count]))]
                if len(numbers):
                    kept = batch if len(numbers) == count else batches.take(batch, numbers - first)
                    self._check_originals(numbers, kept)
                    yield numbers, kept
                first += count

    def originals(self, shard: Shard) -> Generator[tuple[int, Record], None, None]:
        """The same, one at a time."""
        with closing(self.original_batches(shard)) as found:
            for numbers, batch in found:
                yield from zip(numbers.tolist(), batches.rows(batch), strict=True)

    @contextmanager
    def original_finder(self, shard: Shard, deep: bool) -> Iterator[Callable[[int], Record]]:
        """Finds originals by their place in the shard, asked for in order."""

        def fetch(index: int) -> Record:
            numbers = [int(self.numbers[shard.first + index])]
            return batches.first(self.dataset.columns(self.dataset.fetch(numbers), numbers))

        if not deep and all(each.parts for each in self.dataset.manifest.shards):
            yield fetch  # the index leads straight to the few that are sampled
            return
        with closing(self.originals(shard)) as originals:
            placed = enumerate(originals)
            yield lambda index: next(record for at, (_, record) in placed if at == index)

    def lengths(self, originals: Batch) -> list[int]:
        if length := self.dataset.schema.length:
            return [length] * batches.count(originals)
        return [int(length) for length in originals["length"]]

    def letters(self, original: Record, name: str) -> bytes:
        schema = self.dataset.schema
        return schema.codec.letters(original[name], schema.length or int(original["length"]))

    def proven_letters(self, original: Record, name: str) -> str:
        """The same, shown by plain code to be what the original holds."""
        letters = self.letters(original, name).decode()
        if plain_sequence.encode(letters, self.dataset.schema.encoding) != original[name].tobytes():
            raise Mismatch(f"the {name} of its original was decoded wrongly")
        return letters

    def describe(self, number: int) -> str:
        """Names an original for people."""
        split = next(s for s in self.dataset.manifest.splits if number in self.dataset.numbers(s))
        name = f"record {split}:{number - self.dataset.numbers(split).start}"
        if not (known := self.dataset.coordinates):
            return name
        return f"{name} ({known['chrom'][number]}:{known['start'][number]}-{known['end'][number]})"

    def _check_originals(self, numbers: Ints, batch: Batch) -> None:
        schema, known = self.dataset.schema, self.dataset.coordinates
        for name, column in known.items():
            if (differs := column[numbers] != np.asarray(batch[name], column.dtype)).any():
                raise self._faulty(numbers[differs.argmax()], "is not where sequences.bed says")
        for name in schema.sequences:
            stored, lengths = batch[name], self.lengths(batch)
            if isinstance(stored, np.ndarray) and schema.codec.is_legal(stored, lengths[0]):
                continue
            if False in (legal := list(map(schema.codec.is_legal, stored, lengths))):
                problem = f"is not a legal {schema.encoding} encoding"
                raise self._faulty(numbers[legal.index(False)], problem)

    def _faulty(self, number: int, problem: str) -> ValidationError:
        return ValidationError(f"{self.dataset.folder}: {self.describe(int(number))} {problem}.")


def check_carried(record: Record, original: Record, changed: Columns | set[str]) -> None:
    """Checks that every feature of both, but the `changed`, is the same in both."""
    for name in (record.keys() & original.keys()).difference(changed):
        new, old = np.asarray(record[name]), np.asarray(original[name])
        if (new != old).any() if new.dtype.kind in "UT" else new.tobytes() != old.tobytes():
            raise Mismatch(f"its {name} differs from its original's")


C = TypeVar("C", bound=FromDatasetOptions)

_SWOLLEN = 4


class DatasetPlanner(Planner[C]):
    @cached_property
    def dataset(self) -> StoredDataset:
        path = self.config.source
        if path.rpartition("/")[2] in (layout.MANIFEST, layout.STATISTICS):
            path = storage.parent(path)
        dataset = StoredDataset.open(path)
        if self.config.out and root_of(self.config.out) in (path, dataset.folder):
            raise InputError("--out is the dataset to be read. Choose another folder.")
        return dataset

    def _identify(self, name: str, path: str) -> dict[str, InputFile]:
        """A manifest stands for its whole dataset, since it holds every file's checksum."""
        if name != "source":
            return super()._identify(name, path)
        dataset = self.dataset
        if not dataset.is_basenji:
            return {name: identify(dataset.path(layout.MANIFEST))}
        files = {name: identify(dataset.path(layout.STATISTICS))}
        others = [layout.SEQUENCES, layout.TARGETS, *(s.file for s in dataset.manifest.shards)]
        for file in others:
            if storage.exists(dataset.path(file)):
                files[f"{name} {file}"] = identify(dataset.path(file), ends_suffice=True)
        return files

    def _decide(self) -> dict[str, str]:
        """baskerville's Zarr groups have a file for each row, too many to list as inputs."""
        dataset = self.dataset
        if not (dataset.is_basenji and dataset.manifest.container == "zarr"):
            return {}

        def digest(name: str) -> str | None:
            path = dataset.path(name)
            return identify(path, ends_suffice=True).digest if storage.exists(path) else None

        digests = in_threads(digest, basenji.zarr_files(dataset.folder, dataset.manifest))
        return {"the hash of the source's arrays": cache.key(list(digests))[:16]}

    def _check_source(self) -> None:
        dataset, manifest = self.dataset, self.dataset.manifest
        with dataset.files.unchanged():
            for info in (*manifest.files, *manifest.shards):
                path = dataset.path(info.file)
                if problem := damage(path, info, thorough=info in manifest.files):
                    raise ValidationError(f"{path} {problem}.")
        for warning in manifest.warnings if dataset.is_basenji else ():
            self.notes.tell(f"{dataset.folder}: {warning}")

    def _watched(self) -> list[InputFile]:
        """The inputs that every task checks for changes; the commit checks all."""
        return [file for role, file in self.inputs.items() if " " not in role]

    def _dropped(self) -> bytes:
        """What the originals' dataset left out."""
        return self.dataset.side_file(layout.DROPPED) or DROPPED_HEADER

    def _rows(self, numbers: Ints) -> Columns:
        """What is known of these originals without reading them."""
        known = plan_file.rows_of(self.dataset) | self.dataset.coordinates
        rows = {name: column[numbers] for name, column in known.items()}
        if self.dataset.schema.length is None:
            rows["length"] = rows["end"] - rows["start"]
        if rows and self.dataset.is_basenji and "strand" not in self.dataset.schema.features:
            rows["strand"] = np.full(len(numbers), "+", TEXT)
        return rows

    def _carried(self, rows: Columns) -> dict[str, StoredFeature]:
        """The features that do not run along the window."""
        features = self.dataset.schema.features
        carried = {name: feature for name, feature in features.items() if feature.per == "record"}
        return carried | {n: StoredFeature.of_column(rows[n]) for n in rows if n not in carried}

    def _splits(self, numbers: Ints) -> dict[str, int]:
        spans = {split: self.dataset.numbers(split) for split in self.dataset.manifest.splits}
        edges = {split: np.searchsorted(numbers, [s.start, s.stop]) for split, s in spans.items()}
        return {split: int(last - first) for split, (first, last) in edges.items() if last > first}

    def _folds(self, numbers: Ints) -> dict[str, list[str]]:
        """The source's choice of folds, among those that are kept."""
        kept, folds = self._splits(numbers), self.dataset.manifest.folds
        left = {name: [part for part in parts if part in kept] for name, parts in folds.items()}
        return {name: parts for name, parts in left.items() if parts}

    def _sharding(self, schema: Schema, source: Source) -> Sharding:
        """The originals' shards, since one can only be read from its start, unless they swell."""
        assert isinstance(source, DatasetSource)
        firsts = np.cumsum([shard.records for shard in self.dataset.manifest.shards])
        new, old = (s.record_bytes(np.array([1 << 20]))[0] for s in (schema, self.dataset.schema))
        cuts = np.searchsorted(source.numbers, firsts).tolist()
        return Sharding(self.config.records_per_shard, cuts, by_bytes=new > _SWOLLEN * old)
