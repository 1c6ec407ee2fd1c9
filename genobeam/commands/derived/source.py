"""What `convert` and `predict` share: each of their records comes from one of another dataset."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np

from genobeam.core.arrays import Columns, Ints
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import ValidationError
from genobeam.inputs.files import InputFile
from genobeam.jobs.source import Shard, Source
from genobeam.records import batches
from genobeam.records.batches import Batch
from genobeam.records.schema import Record
from genobeam.validation import plain_sequence
from genobeam.validation.checks import Mismatch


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
