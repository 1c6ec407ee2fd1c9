"""The source of `convert`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from genobeam.commands.build.steps import read_letters, read_sequences
from genobeam.commands.derived.source import DatasetSource, check_carried
from genobeam.core.arrays import Array, Columns, Ints
from genobeam.errors import InputError
from genobeam.inputs import genome
from genobeam.inputs.files import InputFile
from genobeam.jobs import targets
from genobeam.jobs.source import Shard
from genobeam.records.batches import Batch
from genobeam.records.encodings import ENCODINGS
from genobeam.records.schema import Record, Schema
from genobeam.tracks.store import TrackStore
from genobeam.validation import plain_sequence
from genobeam.validation.checks import Check, Mismatch

_INDEX = ENCODINGS["index"]
_UNKNOWN = 4
_GAPS, _BASES_A_GAP = 8, 4096


@dataclass
class ConvertSource(DatasetSource):
    schema: Schema
    columns: list[int]
    """The original tracks that are kept. Those of `store` follow them."""
    fasta: InputFile | None
    """Given where the old bases are to be compared with it, and perhaps widened from it."""
    store: TrackStore | None = None

    @property
    def _widens(self) -> bool:
        return self.schema.length != self.dataset.schema.length

    def batches(self, shard: Shard, rows: Columns) -> Iterator[Batch]:
        added = targets.ShardTargets(self.store, shard) if self.store else None
        done, target = 0, self.schema.target or ""
        for numbers, originals in self.original_batches(shard):
            batch = originals | {name: rows[name][done : done + len(numbers)] for name in rows}
            batch |= self._sequences(numbers, batch)
            parts = [list(map(self._kept_tracks, originals[target]))] if self.columns else []
            if added:
                parts.append([added.take(strand) for strand in batch["strand"]])
            if parts:
                batch[target] = (
                    parts[0] if len(parts) == 1 else list(map(np.hstack, zip(*parts, strict=True)))
                )
            done += len(numbers)
            yield batch

    def _sequences(self, numbers: Ints, batch: Batch) -> Batch:
        """The new sequences, for originals that already have their new coordinates."""
        names, codec, old = self.schema.sequences, self.schema.codec, self.dataset.schema.codec
        if self.fasta is not None:
            reader = genome.reader(self.fasta)
            if len(names) > 1:
                fetched = read_letters(reader, batch)
            else:  # a user's own `ref`, `alt` and `position` do not make a variant
                fetched = {"sequence": read_sequences(reader, batch)}
            stored = old.letters_of_all(batch["sequence"], self.lengths(batch))
            for each in zip(numbers.tolist(), stored, fetched["sequence"], strict=True):
                self._check_centre(*each)
            if self._widens:
                return {name: codec.encode_all(fetched[name]) for name in names}
        if codec is old:
            return {}
        return {
            name: codec.encode_all(old.letters_of_all(batch[name], self.lengths(batch)))
            for name in names
        }

    @contextmanager
    def checker(self, shard: Shard, rows: Columns, deep: bool) -> Iterator[Check]:
        schema, target = self.schema, self.schema.target or ""
        unchanged = [] if self._widens else schema.sequences
        binned = targets.TargetsChecker(self.store, shard, deep) if self.store else None

        def check(index: int, record: Record) -> None:
            original = find(index)
            check_carried(record, original, {*rows, *schema.sequences, target})
            if self._widens and self.fasta is not None:
                plain_sequence.check(genome.reader(self.fasta).genome, record, schema.encoding)
            for name in unchanged:
                letters = self.proven_letters(original, name)
                if plain_sequence.encode(letters, schema.encoding) != record[name].tobytes():
                    raise Mismatch(f"its {name} differs from its original's")
            for new, old in enumerate(self.columns):
                kept = original[target][:, old].astype(record[target].dtype)
                if record[target][:, new].tobytes() != kept.tobytes():
                    raise Mismatch(f"its track {new} differs from its original's track {old}")
            if binned is not None:
                binned.check(index, record[target][:, len(self.columns) :], record["strand"])

        with self.original_finder(shard, deep) as find:
            yield check

    def _kept_tracks(self, target: Array) -> Array:
        return target if self.columns == [*range(target.shape[1])] else target[:, self.columns]

    def _check_centre(self, number: int, old: bytes, new: bytes) -> None:
        margin = (len(new) - len(old)) // 2
        if (centre := new[margin : margin + len(old)].upper()) == old:
            return
        stored, fetched = _INDEX.encode(old), _INDEX.encode(centre)
        differs = stored != fetched
        if self.dataset.manifest.random_n and _UNKNOWN not in stored:
            unknown = fetched == _UNKNOWN
            # An assembly's gaps are few. A hard-masked FASTA has an N run every kilobase or so.
            if np.count_nonzero(unknown[1:] > unknown[:-1]) <= _GAPS + len(old) // _BASES_A_GAP:
                differs &= ~unknown
        if differs.any():
            assert self.fasta is not None
            raise InputError(
                f"{self.dataset.folder}: {self.describe(number)} differs from {self.fasta.path} at "
                f"{differs.sum():,} of {len(old):,} bases. Either the FASTA is another assembly "
                "or hard-masked, or the rows of sequences.bed are not in the order of the records."
            )
