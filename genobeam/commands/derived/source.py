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

    def originals(self, shard: Shard) -> Generator[tuple[int, Record], None, None]:
        """The shard's originals, each with its number, checked against sequences.bed."""
        wanted = self.numbers[shard.first : shard.first + shard.count].tolist()
        numbers, kept = range(wanted[0], wanted[-1] + 1), set(wanted)
        with closing(self.dataset.records(numbers)) as records:
            for number, record in zip(numbers, records, strict=True):
                if number in kept:
                    self._check_original(number, record)
                    yield number, record

    @contextmanager
    def original_finder(self, shard: Shard) -> Iterator[Callable[[int], Record]]:
        """Finds originals by their place in the shard, asked for in order."""
        with closing(self.originals(shard)) as originals:
            placed = enumerate(originals)
            yield lambda index: next(record for at, (_, record) in placed if at == index)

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

    def _check_original(self, number: int, record: Record) -> None:
        schema, known = self.dataset.schema, self.dataset.coordinates
        length = schema.length or int(record["length"])
        if any(record[name] != column[number] for name, column in known.items()):
            problem = "is not where sequences.bed says"
        elif not all(schema.codec.is_legal(record[name], length) for name in schema.sequences):
            problem = f"is not a legal {schema.encoding} encoding"
        else:
            return
        raise ValidationError(f"{self.dataset.folder}: {self.describe(number)} {problem}.")


def check_carried(record: Record, original: Record, changed: Columns | set[str]) -> None:
    """Checks that every feature of both, but the `changed`, is the same in both."""
    for name in (record.keys() & original.keys()).difference(changed):
        new, old = np.asarray(record[name]), np.asarray(original[name])
        if (new != old).any() if new.dtype.kind in "UT" else new.tobytes() != old.tobytes():
            raise Mismatch(f"its {name} differs from its original's")
