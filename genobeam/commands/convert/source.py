"""The source of `convert`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from genobeam.commands.build.steps import read_letters
from genobeam.commands.derived.source import DatasetSource, check_carried
from genobeam.core.arrays import Array, Columns
from genobeam.errors import InputError
from genobeam.inputs import genome
from genobeam.inputs.files import InputFile
from genobeam.jobs import targets
from genobeam.jobs.source import Shard, each_row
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

    def records(self, shard: Shard, rows: Columns) -> Iterator[Record]:
        added = targets.ShardTargets(self.store, shard) if self.store else None
        planned, target = each_row(shard, rows), self.schema.target or ""
        for row, (number, original) in zip(planned, self.originals(shard), strict=True):
            record = original | row
            record |= self.sequences(number, record)
            parts = [self._kept_tracks(original[target])] if self.columns else []
            parts += [added.take(record["strand"])] if added else []
            if parts:
                record[target] = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
            yield record

    def sequences(self, number: int, record: Record) -> Record:
        """The new sequences, for an original that already has its new coordinates."""
        names, codec = self.schema.sequences, self.schema.codec
        if self.fasta is not None:
            fetched = read_letters(genome.reader(self.fasta), record)
            self._check_centre(number, self.letters(record, "sequence"), fetched["sequence"])
            if self._widens:
                return {name: codec.encode(fetched[name]) for name in names}
        if self.schema.encoding == self.dataset.schema.encoding:
            return {name: record[name] for name in names}
        return {name: codec.encode(self.letters(record, name)) for name in names}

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
                if record[target][:, new].tobytes() != original[target][:, old].tobytes():
                    raise Mismatch(f"its track {new} differs from its original's track {old}")
            if binned is not None:
                binned.check(index, record[target][:, len(self.columns) :], record["strand"])

        with self.original_finder(shard) as find:
            yield check

    def _kept_tracks(self, target: Array) -> Array:
        return target if self.columns == [*range(target.shape[1])] else target[:, self.columns]

    def _check_centre(self, number: int, old: bytes, new: bytes) -> None:
        margin = (len(new) - len(old)) // 2
        stored, fetched = _INDEX.encode(old), _INDEX.encode(new[margin : margin + len(old)])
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
