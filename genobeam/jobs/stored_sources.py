"""The feature sources of `convert`, and the stored records that it and `predict` start from."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np

from genobeam.arrays import Columns, Ints
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, ValidationError
from genobeam.inputs import genome
from genobeam.inputs.files import InputFile
from genobeam.jobs.genome_source import Sequences
from genobeam.jobs.source import FeatureSource, Shard
from genobeam.records import batches
from genobeam.records.batches import Batch
from genobeam.records.encodings import ENCODINGS, UNKNOWN_CODE
from genobeam.records.schema import Record, Schema
from genobeam.validation import plain_sequence
from genobeam.validation.checks import Check, Mismatch


@dataclass
class Originals:
    """The records of a dataset from which `convert` or `predict` makes new ones."""

    dataset: StoredDataset
    numbers: Ints
    """For each new record, the number of its original. They increase."""
    inputs: list[InputFile]
    """The files that must not change while they are read."""

    def with_rows(self, shard: Shard, rows: Columns) -> Iterator[Batch]:
        """Yields the shard's originals, with the planned features in place of their own."""
        done = 0
        for numbers, originals in self._batches(shard):
            yield originals | {name: rows[name][done : done + len(numbers)] for name in rows}
            done += len(numbers)

    def _batches(self, shard: Shard) -> Generator[tuple[Ints, Batch], None, None]:
        """Yields the shard's originals with their numbers, checked against sequences.bed."""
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

    def lengths(self, originals: Batch) -> list[int]:
        """Returns how many bases each original has."""
        if length := self.dataset.schema.length:
            return [length] * batches.count(originals)
        return [int(length) for length in originals["length"]]

    def letters(self, originals: Batch, name: str) -> list[bytes]:
        """Returns one sequence of each original as letters."""
        return self.dataset.schema.codec.letters_of_all(originals[name], self.lengths(originals))

    def proven_letters(self, original: Record, name: str) -> str:
        """Returns an original's letters, once validation's own encoder has confirmed them."""
        schema = self.dataset.schema
        length = schema.length or int(original["length"])
        letters = schema.codec.letters(original[name], length).decode()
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


def check_carried(record: Record, original: Record, changed: set[str]) -> None:
    """Checks that every feature of both, but the `changed`, is the same in both."""
    for name in (record.keys() & original.keys()).difference(changed):
        new, old = np.asarray(record[name]), np.asarray(original[name])
        if (new != old).any() if new.dtype.kind in "UT" else new.tobytes() != old.tobytes():
            raise Mismatch(f"its {name} differs from its original's")


_INDEX = ENCODINGS["index"]
_GAPS, _BASES_A_GAP = 8, 4096


@dataclass
class Copied(FeatureSource):
    """What `convert` takes from the originals: all but the tracks that it leaves out."""

    originals: Originals
    schema: Schema
    """Of the new records."""
    tracks: list[int]
    """The positions of the tracks that are kept, among all of the dataset's."""

    def make(self, shard: Shard, made: Iterator[Batch]) -> Iterator[Batch]:
        old = self.originals.dataset.schema
        recoded = old.sequences if self.schema.encoding != old.encoding else []
        for batch in made:
            batch |= {name: self.originals.letters(batch, name) for name in recoded}
            for name, channels in self._channels().items():
                if channels != [*range(len(old.features[name].tracks))]:
                    batch[name] = [target[:, channels] for target in batch[name]]
            yield batch

    @contextmanager
    def checker(self, shard: Shard, rows: Columns, deep: bool) -> Iterator[Check]:
        schema, old = self.schema, self.originals.dataset.schema
        same_bases = schema.sequences if schema.length == old.length else []

        def check(index: int, record: Record) -> None:
            original = find(index)
            check_carried(record, original, {*rows, *schema.sequences, *old.targets})
            for name in same_bases:
                letters = self.originals.proven_letters(original, name)
                if plain_sequence.encode(letters, schema.encoding) != record[name].tobytes():
                    raise Mismatch(f"its {name} differs from its original's")
            for name in old.targets:
                held = old.features[name].tracks
                for new, track in enumerate(track for track in self.tracks if track in held):
                    kept = original[name][:, track - held.start].astype(record[name].dtype)
                    if record[name][:, new].tobytes() != kept.tobytes():
                        raise Mismatch(f"its track {new} differs from its original's track {track}")

        with self.originals.finder(shard, deep) as find:
            yield check

    def _channels(self) -> dict[str, list[int]]:
        """Returns the channels that are kept of each feature that holds tracks."""
        old = self.originals.dataset.schema
        held = {name: old.features[name].tracks for name in old.targets}
        return {
            name: [at - own.start for at in self.tracks if at in own] for name, own in held.items()
        }


@dataclass
class ComparedSequences(Sequences):
    """Compares the originals' bases with the FASTA, and takes wider windows from it if asked."""

    originals: Originals

    @property
    def _widens(self) -> bool:
        return self.schema.length != self.originals.dataset.schema.length

    def make(self, shard: Shard, made: Iterator[Batch]) -> Iterator[Batch]:
        reader, place = genome.reader(self.fasta), shard.first
        for batch in made:
            fetched, stored = self._read(reader, batch), batch["sequence"]
            if not isinstance(stored[0], bytes):
                stored = self.originals.letters(batch, "sequence")
            numbers = self.originals.numbers[place : place + len(stored)].tolist()
            for each in zip(numbers, stored, fetched["sequence"], strict=True):
                self._check_centre(*each)
            place += len(stored)
            yield batch | fetched if self._widens else batch

    def checker(self, shard: Shard, rows: Columns, deep: bool) -> AbstractContextManager[Check]:
        if self._widens:
            return super().checker(shard, rows, deep)
        return nullcontext(lambda index, record: None)  # `Copied` checks the stored bases

    def _check_centre(self, number: int, old: bytes, new: bytes) -> None:
        margin = (len(new) - len(old)) // 2
        if (centre := new[margin : margin + len(old)].upper()) == old:
            return
        stored, fetched = _INDEX.encode(old), _INDEX.encode(centre)
        differs = stored != fetched
        if self.originals.dataset.manifest.random_n and UNKNOWN_CODE not in stored:
            unknown = fetched == UNKNOWN_CODE
            # An assembly's gaps are few. A hard-masked FASTA has an N run every kilobase or so.
            if np.count_nonzero(unknown[1:] > unknown[:-1]) <= _GAPS + len(old) // _BASES_A_GAP:
                differs &= ~unknown
        if differs.any():
            raise InputError(
                f"{self.originals.dataset.folder}: {self.originals.describe(number)} differs from "
                f"{self.fasta.path} at {differs.sum():,} of {len(old):,} bases. Either the FASTA "
                "is another assembly or hard-masked, or the rows of sequences.bed are not in the "
                "order of the records."
            )
