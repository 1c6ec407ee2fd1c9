"""The feature sources that start from a window of a genome: its bases, its mask, and a user's."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from operator import add

import numpy as np

from genobeam.arrays import Columns, Ints
from genobeam.errors import InputError, quote
from genobeam.inputs import genome
from genobeam.inputs.files import InputFile
from genobeam.inputs.genome import GenomeReader
from genobeam.jobs.source import FeatureSource, Shard
from genobeam.records import batches
from genobeam.records.batches import Batch
from genobeam.records.encodings import Encoding, reverse_complement
from genobeam.records.feature import conform, place_of
from genobeam.records.schema import Record, Schema, StoredFeature
from genobeam.tracks.binning import Grid
from genobeam.validation import plain_sequence, plain_targets
from genobeam.validation.checks import Check, Mismatch

SEQUENCES = ("sequence", "alt_sequence")


@dataclass
class Sequences(FeatureSource):
    """Each window's bases from the FASTA and, for a variant, the same with its ALT."""

    fasta: InputFile
    schema: Schema

    def files(self) -> list[InputFile]:
        return [self.fasta]

    def make(self, shard: Shard, made: Iterator[Batch]) -> Iterator[Batch]:
        reader = genome.reader(self.fasta)
        return (windows | self._read(reader, windows) for windows in made)

    def _read(self, reader: GenomeReader, windows: Batch) -> dict[str, list[bytes]]:
        if len(self.schema.sequences) > 1:  # a user's own `ref` and `alt` do not make a variant
            return read_letters(reader, windows)
        return {"sequence": read_sequences(reader, windows)}

    def checker(self, shard: Shard, rows: Columns, deep: bool) -> AbstractContextManager[Check]:
        prepared, encoding = genome.reader(self.fasta).genome, self.schema.encoding
        return nullcontext(lambda index, record: plain_sequence.check(prepared, record, encoding))


@dataclass
class Mask(FeatureSource):
    """Marks the unmappable bins of each window's labelled span, which starts at base `offset`."""

    name: str
    grid: Grid
    offset: int

    def make(self, shard: Shard, made: Iterator[Batch]) -> Iterator[Batch]:
        for windows in made:
            contig = np.array([self.grid.contigs.find(name) for name in windows["chrom"].tolist()])
            marked = self.grid.unmappable_bins(contig, windows["start"] + self.offset)
            is_minus = (windows["strand"] == "-")[:, None]
            yield windows | {self.name: np.where(is_minus, marked[:, ::-1], marked)}

    def checker(self, shard: Shard, rows: Columns, deep: bool) -> AbstractContextManager[Check]:
        def check(index: int, record: Record) -> None:
            contig = self.grid.contigs.find(record["chrom"])
            assert contig is not None  # `Sequences` has checked it
            marked = plain_targets.unmappable_bins(self.grid, contig, record["start"] + self.offset)
            if (record[self.name] != (marked[::-1] if record["strand"] == "-" else marked)).any():
                raise Mismatch(f"its {self.name} differs from the unmappable regions")

        return nullcontext(check)


@dataclass
class UserFeatures(FeatureSource):
    """What a user's functions make of each window. They have no second route."""

    schema: Schema
    makers: dict[str, bytes]
    """The pickled function of each feature. Only `make` unpickles them."""

    def make(self, shard: Shard, made: Iterator[Batch]) -> Iterator[Batch]:
        makers = {name: pickle.loads(packed) for name, packed in self.makers.items()}
        features = self.schema.features
        for batch in made:
            lists = {name: batch[name].tolist() for name in batch if not features[name].is_array}
            windows = batches.rows(batch | lists)
            yield batch | batches.of(make_features(each, makers, features) for each in windows)

    def checker(self, shard: Shard, rows: Columns, deep: bool) -> AbstractContextManager[Check]:
        return nullcontext(lambda index, record: None)


def read_sequences(reader: GenomeReader, windows: Batch) -> list[bytes]:
    """Reads each window's bases on its strand."""
    return _on_strands(reader.fetch_all(*_places(windows)), windows)


def read_letters(reader: GenomeReader, windows: Batch) -> dict[str, list[bytes]]:
    """Reads each window's `sequence` and, for variants, its `alt_sequence`, on its strand."""
    letters = {"sequence": reader.fetch_all(*_places(windows))}
    if windows.keys() >= {"position", "ref", "alt"}:
        letters["alt_sequence"] = _apply_alleles(reader, windows, letters["sequence"])
    return {name: _on_strands(sequences, windows) for name, sequences in letters.items()}


def _apply_alleles(reader: GenomeReader, variants: Batch, bases: list[bytes]) -> list[bytes]:
    """Returns the plus strand with each ALT in place of its REF, cut or filled at the right."""
    chroms, starts, ends = _places(variants)
    positions = np.asarray(variants["position"], np.int64)
    lefts = [
        (letters[:before] + alt.encode())[: len(letters)]
        for letters, before, alt in zip(bases, positions - starts, variants["alt"], strict=True)
    ]
    after_refs = positions + np.array([len(ref) for ref in variants["ref"]], np.int64)
    missing = ends - starts - np.array([len(left) for left in lefts], np.int64)
    return list(map(add, lefts, reader.fetch_all(chroms, after_refs, after_refs + missing)))


def read_one(reader: GenomeReader, window: Record) -> bytes:
    """Reads one window's bases on its strand."""
    bases = reader.fetch(window["chrom"], int(window["start"]), int(window["end"]))
    return reverse_complement(bases) if window["strand"] == "-" else bases


def _places(windows: Batch) -> tuple[list[str], Ints, Ints]:
    starts, ends = (np.asarray(windows[name], np.int64) for name in ("start", "end"))
    return np.asarray(windows["chrom"], object).tolist(), starts, ends


def _on_strands(sequences: list[bytes], windows: Batch) -> list[bytes]:
    for at in np.flatnonzero(np.asarray(windows["strand"]) == "-").tolist():
        sequences[at] = reverse_complement(sequences[at])
    return sequences


def make_features(
    window: Record,
    makers: Mapping[str, Callable[[Record], object]],
    declared: Mapping[str, StoredFeature],
) -> Record:
    """Returns the user's features of a window that still has its letters."""
    made = {}
    for name, make in makers.items():
        try:
            value = make(dict(window))
        except (MemoryError, OSError):
            raise
        except Exception as error:
            raise InputError(
                f"The feature {quote(name)} failed on {place_of(window)} with "
                f"{type(error).__name__}: {error}"
            ) from error
        made[name] = conform(name, declared[name], value, window)
    return made


def encode_one(window: Record, codec: Encoding) -> Record:
    """Returns the stored form of each sequence that a window has as letters."""
    letters = {name: window[name] for name in SEQUENCES if name in window}
    return {
        name: codec.encode(bases.encode("ascii", "replace") if isinstance(bases, str) else bases)
        for name, bases in letters.items()
    }
