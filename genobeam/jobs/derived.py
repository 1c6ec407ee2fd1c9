"""What `convert` and `predict` share: each of their records comes from one of a dataset."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from genobeam import storage
from genobeam.arrays import TEXT, Array, Columns, Ints
from genobeam.dataset import layout, plan_file
from genobeam.dataset.stored import Names, StoredDataset
from genobeam.dataset.versions import root_of
from genobeam.errors import InputError, Notes, ValidationError
from genobeam.inputs.files import InputFile, identify
from genobeam.jobs.plan import Job
from genobeam.jobs.source import Shard
from genobeam.options.groups import FromDatasetOptions
from genobeam.records import batches
from genobeam.records.batches import Batch
from genobeam.records.schema import Record, Schema, StoredFeature
from genobeam.storage import cache
from genobeam.storage.threads import in_threads
from genobeam.validation import plain_sequence
from genobeam.validation.checks import Mismatch
from genobeam.windows.windows import DROPPED_HEADER

C = TypeVar("C", bound=FromDatasetOptions, covariant=True)

_SWOLLEN = 4
"""Records that grow by more than this factor get more shards than their originals have."""


@dataclass(frozen=True, eq=False)
class DerivedJob(Job[C]):
    """A job whose records come from those of a dataset."""

    dataset: StoredDataset


def resolve_source(
    config: FromDatasetOptions,
) -> tuple[StoredDataset, dict[str, InputFile], dict[str, str]]:
    """Opens the source dataset, and returns it with its part of a job's inputs and decisions.

    A manifest stands for its whole dataset, since it holds every file's checksum.
    """
    path = config.source
    if path.rpartition("/")[2] in (layout.MANIFEST, layout.STATISTICS):
        path = storage.parent(path)
    dataset = StoredDataset.open(path)
    if config.out and root_of(config.out) in (path, dataset.folder):
        raise InputError("--out is the dataset to be read. Choose another folder.")
    if not dataset.is_basenji:
        return dataset, {"source": identify(dataset.path(layout.MANIFEST))}, {}

    def identified(name: str) -> InputFile | None:
        file = dataset.path(name)
        return identify(file, ends_suffice=True) if storage.exists(file) else None

    names = [layout.SEQUENCES, layout.TARGETS, *(shard.file for shard in dataset.manifest.shards)]
    inputs = {"source": identify(dataset.path(layout.STATISTICS))}
    inputs |= {f"source {name}": file for name in names if (file := identified(name))}
    decisions = {}
    if unlisted := dataset.container.unlisted_files(dataset.files):  # too many to list as inputs
        files = in_threads(identified, unlisted)
        decisions["source.arrays"] = cache.key([file and file.digest for file in files])[:16]
    return dataset, inputs, decisions


def check_source(dataset: StoredDataset, notes: Notes) -> None:
    """Refuses a dataset that has a missing or damaged file."""
    manifest = dataset.manifest
    with dataset.files.unchanged():
        for info in layout.to_check([*manifest.files, *manifest.shards]):
            layout.check_file(dataset.path(info.file), info, thorough=info in manifest.files)
    for warning in manifest.warnings if dataset.is_basenji else ():
        notes.tell(f"{dataset.folder}: {warning}")


def dropped_table(dataset: StoredDataset) -> Iterator[bytes]:
    """Gives the content of a dataset's dropped.tsv, or of an empty one."""
    yield dataset.side_file(layout.DROPPED) or DROPPED_HEADER


@dataclass
class Originals:
    """The records of a dataset from which `convert` or `predict` makes new ones."""

    dataset: StoredDataset
    numbers: Ints
    """For each new record, the number of its original. They increase."""

    def rows(self, planned: Columns) -> Columns:
        """Returns what is known of the originals without reading them, given the dataset's plan."""
        dataset, rows = self.dataset, planned.copy()
        rows |= {name: column for name, column in dataset.coordinates.items() if name not in rows}
        if len(self.numbers) < sum(dataset.manifest.splits.values()):
            rows = {name: column[self.numbers] for name, column in rows.items()}
        if dataset.schema.length is None:
            rows["length"] = rows["end"] - rows["start"]
        if rows and dataset.is_basenji and "strand" not in dataset.schema.features:
            rows["strand"] = np.full(len(self.numbers), "+", TEXT)
        return rows

    def carried_features(self, rows: Columns) -> dict[str, StoredFeature]:
        """Returns the features that do not run along the window, which new records keep."""
        features = self.dataset.schema.features
        carried = {name: feature for name, feature in features.items() if feature.per == "record"}
        return carried | {n: StoredFeature.of_column(rows[n]) for n in rows if n not in carried}

    def manifest_fields(self) -> dict[str, Any]:
        """Returns what the new manifest keeps of the old. A split with no record left goes."""
        old = self.dataset.manifest
        counts = np.diff(self.numbers.searchsorted([0, *accumulate(old.splits.values())])).tolist()
        splits = {name: count for name, count in zip(old.splits, counts, strict=True) if count}
        folds = {name: [p for p in parts if p in splits] for name, parts in old.folds.items()}
        return {
            "splits": splits,
            "folds": {name: parts for name, parts in folds.items() if parts},
            "classes": old.classes,
            "label_names": old.label_names,
            "contigs": old.contigs,
            "dropped": old.dropped,
        }

    def shard_starts(self) -> list[int]:
        """Returns the new records whose originals are the first in their shards."""
        firsts = np.cumsum([shard.records for shard in self.dataset.manifest.shards])
        return list(self.numbers.searchsorted(firsts).tolist())

    def swell_in(self, schema: Schema) -> bool:
        """Says whether records of this schema are many times as large as the originals."""
        new, old = (s.record_bytes(np.array([1 << 20]))[0] for s in (schema, self.dataset.schema))
        return bool(new > _SWOLLEN * old)

    def with_rows(self, shard: Shard, rows: Columns) -> Iterator[Batch]:
        """Yields the shard's originals, with the planned features in place of their own."""
        features, done = self.dataset.schema.features, 0
        checked = {*plan_file.PLACES, "length"}
        names = [name for name in features if name in checked or name not in rows]
        for numbers, originals in self._batches(shard, names):
            yield originals | {name: rows[name][done : done + len(numbers)] for name in rows}
            done += len(numbers)

    def _batches(
        self, shard: Shard, names: Names = None
    ) -> Generator[tuple[Ints, Batch], None, None]:
        """Yields the shard's originals with their numbers, checked against their coordinates."""
        wanted = self.numbers[shard.first : shard.first + shard.count]
        first = int(wanted[0])
        with closing(self.dataset.batches(range(first, int(wanted[-1]) + 1), names)) as stored:
            for batch in stored:
                count = batches.count(batch)
                numbers = wanted[slice(*wanted.searchsorted([first, first + count]))]
                if len(numbers):
                    kept = batch if len(numbers) == count else batches.take(batch, numbers - first)
                    self._check(numbers, kept)
                    yield numbers, kept
                first += count

    def records(self, shard: Shard) -> Generator[tuple[int, Record], None, None]:
        """Yields each of the shard's originals with its number."""
        with closing(self._batches(shard)) as found:
            for numbers, batch in found:
                yield from zip(numbers.tolist(), batches.rows(batch), strict=True)

    @contextmanager
    def finder(self, shard: Shard, deep: bool) -> Iterator[Callable[[int], Record]]:
        """Finds originals by their place in the shard, asked for in order."""

        def fetch(index: int) -> Record:
            return batches.first(self.dataset.take([int(self.numbers[shard.first + index])]))

        if not deep and all(each.parts for each in self.dataset.manifest.shards):
            yield fetch  # the index leads straight to the few that are sampled
            return
        with closing(self.records(shard)) as originals:
            placed = enumerate(originals)
            yield lambda index: next(record for at, (_, record) in placed if at == index)

    def _lengths(self, originals: Batch) -> list[int]:
        """Returns how many bases each original has."""
        if length := self.dataset.schema.length:
            return [length] * batches.count(originals)
        return [int(length) for length in originals["length"]]

    def letters(self, originals: Batch, name: str) -> Array | list[bytes]:
        """Returns one sequence of each original as letters."""
        return self.dataset.schema.codec.letters_of_all(originals[name], self._lengths(originals))

    def proven_letters(self, original: Record, name: str) -> str:
        """Returns an original's letters, once validation's own encoder has confirmed them."""
        schema = self.dataset.schema
        length = schema.length or int(original["length"])
        letters = schema.codec.text(original[name], length).decode()
        if plain_sequence.encode(letters, schema.encoding) != original[name].tobytes():
            raise Mismatch(f"the {name} of its original was decoded wrongly")
        return letters

    def describe(self, number: int) -> str:
        """Names an original for people."""
        split = next(s for s in self.dataset.manifest.splits if number in self.dataset.numbers(s))
        name = f"record {split}:{number - self.dataset.numbers(split).start}"
        if not (known := self.dataset.coordinates):
            return name
        return f"{name} ({known['chrom'][number]}:{known['start'][number]}-{known['end'][number]})"

    def _check(self, numbers: Ints, batch: Batch) -> None:
        schema, known = self.dataset.schema, self.dataset.coordinates
        for name, column in known.items():
            found = self.dataset.manifest.contig_names(batch) if name == "chrom" else batch[name]
            if column[numbers].tolist() != np.asarray(found).tolist():
                differs = column[numbers] != np.asarray(found, column.dtype)
                raise self._faulty(numbers[differs.argmax()], "is not where sequences.bed says")
        for name in schema.sequences:
            stored, lengths = batch[name], self._lengths(batch)
            if isinstance(stored, np.ndarray) and schema.codec.is_legal(stored, lengths[0]):
                continue
            if False in (legal := list(map(schema.codec.is_legal, stored, lengths))):
                problem = f"is not a legal {schema.encoding} encoding"
                raise self._faulty(numbers[legal.index(False)], problem)

    def _faulty(self, number: int, problem: str) -> ValidationError:
        return ValidationError(f"{self.dataset.folder}: {self.describe(int(number))} {problem}.")


def check_carried(record: Record, original: Record, changed: set[str]) -> None:
    """Checks that every feature of both, but the `changed`, is the same in both."""
    for name in (record.keys() & original.keys()).difference(changed):
        new, old = np.asarray(record[name]), np.asarray(original[name])
        if (new != old).any() if new.dtype.kind in "UT" else new.tobytes() != old.tobytes():
            raise Mismatch(f"its {name} differs from its original's")
