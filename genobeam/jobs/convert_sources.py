"""Makes the records of `convert` from the originals, and checks them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np

from genobeam.errors import InputError
from genobeam.jobs.derived import Originals, check_carried
from genobeam.jobs.source import FeatureSource, Sequences, Shard
from genobeam.records.batches import Batch
from genobeam.records.encodings import ENCODINGS, UNKNOWN_CODE
from genobeam.records.schema import Record, Schema
from genobeam.validation import plain_sequence
from genobeam.validation.checks import Check, Mismatch

_GAPS, _BASES_A_GAP = 8, 4096
"""An assembly's gaps are few. A hard-masked FASTA has a run of N every kilobase or so."""


@dataclass
class Copied(FeatureSource):
    """What `convert` takes from the originals: all but the tracks that it leaves out."""

    originals: Originals
    schema: Schema
    """Of the new records."""
    tracks: list[int]
    """The positions of the tracks that are kept, among all of the dataset's."""
    planned: set[str]
    """The features that the plan gives, in place of the originals' own."""
    keeps_bases: bool
    """False if the sequences are read anew from the FASTA."""

    def make(self, shard: Shard, made: Iterator[Batch]) -> Iterator[Batch]:
        old = self.originals.dataset.schema
        recoded = old.sequences if self.schema.encoding != old.encoding else []
        for batch in made:
            batch |= {name: self.originals.letters(batch, name) for name in recoded}
            for name in old.targets:
                held = old.features[name].tracks
                channels = [track - held.start for track in self.tracks if track in held]
                if channels != [*range(len(held))]:
                    batch[name] = [target[:, channels] for target in batch[name]]
            yield batch

    @contextmanager
    def checker(self, shard: Shard, deep: bool) -> Iterator[Check]:
        schema, old = self.schema, self.originals.dataset.schema
        same_bases = schema.sequences if self.keeps_bases else []

        def check(index: int, record: Record) -> None:
            original = find(index)
            check_carried(record, original, {*self.planned, *schema.sequences, *old.targets})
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


@dataclass
class ComparedSequences(Sequences):
    """Compares the originals' bases with the FASTA, and may take the FASTA's in their place."""

    originals: Originals
    replaces: bool
    """It does so for wider windows, and for lower case that the originals have lost."""

    def make(self, shard: Shard, made: Iterator[Batch]) -> Iterator[Batch]:
        place = shard.first
        for batch in made:
            fetched, stored = self._read(batch), batch["sequence"]
            if not isinstance(stored[0], bytes):
                stored = self.originals.letters(batch, "sequence")
            numbers = self.originals.numbers[place : place + len(stored)].tolist()
            for each in zip(numbers, stored, fetched["sequence"], strict=True):
                self._check_centre(*each)
            place += len(stored)
            yield batch | fetched if self.replaces else batch

    def checker(self, shard: Shard, deep: bool) -> AbstractContextManager[Check]:
        if self.replaces:
            return super().checker(shard, deep)
        return nullcontext(lambda index, record: None)  # `Copied` checks the stored bases

    def _check_centre(self, number: int, old: bytes, new: bytes) -> None:
        margin = (len(new) - len(old)) // 2
        if (centre := new[margin : margin + len(old)].upper()) == old:
            return
        stored, fetched = map(ENCODINGS["index"].encode, (old, centre))
        differs = stored != fetched
        if self.originals.dataset.manifest.random_n and UNKNOWN_CODE not in stored:
            unknown = fetched == UNKNOWN_CODE
            if np.count_nonzero(unknown[1:] > unknown[:-1]) <= _GAPS + len(old) // _BASES_A_GAP:
                differs &= ~unknown
        if differs.any():
            raise InputError(
                f"{self.originals.dataset.folder}: {self.originals.describe(number)} differs from "
                f"{self.fasta.path} at {differs.sum():,} of {len(old):,} bases. Either the FASTA "
                "is another assembly or hard-masked, or the rows of sequences.bed are not in the "
                "order of the records."
            )
