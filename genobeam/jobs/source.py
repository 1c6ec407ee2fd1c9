"""Where a job's records come from: a list of feature sources, each of which adds its columns.

`build` has `Sequences`, `Mask` and `UserFeatures`, which are here, and `Tracks`. `convert` has
`Copied`, `ComparedSequences` and `Tracks`. `predict` has `Predictions`, and `WriteDataset` `Parts`.
"""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from operator import add
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from genobeam.arrays import Coded, Columns, coded
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.output import Output
from genobeam.errors import InputError, quote
from genobeam.inputs import genome
from genobeam.inputs.files import InputFile
from genobeam.records import batches
from genobeam.records.batches import Batch
from genobeam.records.encodings import reverse_complement
from genobeam.records.feature import conform, place_of
from genobeam.records.schema import Record, Schema, StoredFeature
from genobeam.tracks.binning import Grid
from genobeam.validation import plain_sequence, plain_targets
from genobeam.validation.checks import Accumulator, Check, Mismatch

if TYPE_CHECKING:
    from genobeam.jobs.derived import Originals

Sample = tuple[float, list[bytes]]
"""The size of one part of a record, and some pieces of that part, to see how they compress."""
Advance = Callable[[int], None]
"""Hears how many more units of work are done."""
MakesFiles = Accumulator[dict[str, Iterator[bytes]]]
"""Gathers something over all records, and gives the content of some files by their names."""

_BATCH_BYTES = 4 << 20
_FILES_A_BATCH, _MOST_BATCHES = 16, 32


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

    def part_of(self, columns: Columns) -> Columns:
        """Returns this shard's rows, of columns that have a row for each record of the dataset."""
        return {name: each[self.first : self.first + self.count] for name, each in columns.items()}


class FeatureSource(ABC):
    """Makes some features of each record, and checks them by a second route. It is pickled."""

    @abstractmethod
    def make(self, shard: Shard, made: Iterator[Batch]) -> Iterator[Batch]:
        """Yields a shard's batches with this source's features added.

        `made` has the planned features and those of the earlier sources. A sequence may be given
        as letters, which the later sources then see.
        """

    @abstractmethod
    def checker(self, shard: Shard, deep: bool) -> AbstractContextManager[Check]:
        """Returns a check of the shard's records, which must be given to it in order.

        With `deep` it is given every record, and checks every value. Otherwise it may sample.
        """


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


class Reuse(NamedTuple):
    """How much of a job's binning earlier jobs had done, in tracks times distinct windows."""

    reused: int
    binned: int

    def __str__(self) -> str:
        total = self.reused + self.binned
        return (
            f"Reused {100 * self.reused // max(total, 1)}% of the binning: "
            f"{self.reused:,} of {total:,} tracks times windows."
        )


class PreparedSource(FeatureSource):
    """A feature source that has tasks to be done before it can make any shard."""

    @property
    @abstractmethod
    def scratch(self) -> str:
        """The folder that the tasks write under."""

    @abstractmethod
    def sample(self) -> Sample:
        """Returns a little of what it will make, by which the shards are sized."""

    @abstractmethod
    def scheduled(self, workers: int, output: Output | None, in_output: bool) -> Self:
        """Returns this source with tasks for what is left to prepare. See `Plan.scheduled`."""

    @abstractmethod
    def tasks(self, others: Sequence[Self] = ()) -> list[Task]:
        """Returns the tasks that were scheduled for it and for `others`. One may serve several."""

    @abstractmethod
    def reuse(self, manifest: Manifest) -> Reuse:
        """Returns how much was found prepared when it was scheduled."""

    @abstractmethod
    def settled(self, manifest: Manifest) -> tuple[Manifest, Self]:
        """Returns the manifest and this source with what the finished tasks have found."""


@dataclass(frozen=True)
class Source:
    """Makes a job's whole records, and checks them, by way of its feature sources."""

    schema: Schema
    feature_sources: Sequence[FeatureSource]
    """In the order in which they add their features."""
    inputs: Sequence[InputFile]
    """The files that must not change while a shard is made."""
    originals: "Originals | None" = None
    """The stored records that the new ones start from, if the job reads a dataset."""
    needs_tensorflow: bool = False
    """Whether making records does, as well as validating them."""
    accumulator: Callable[[Sequence[Shard], Output], MakesFiles] | None = None
    """Makes what sees every record as validation reads it back, and gives the `later_files`."""
    later_files: Sequence[str] = ()

    def batches(self, shard: Shard, rows: Columns) -> Iterator[Batch]:
        """Yields the shard's records in their stored form, given their planned features."""
        made: Iterator[Batch]
        if self.originals is None:
            sizes = self.schema.record_bytes(rows.get("length", np.zeros(shard.count, int)))
            parts = batches.cut(sizes, _BATCH_BYTES)
            made = ({name: rows[name][part] for name in rows} for part in parts)
        else:
            made = self.originals.with_rows(shard, rows)
        for source in self.feature_sources:
            made = source.make(shard, made)
        codec, sequences = self.schema.codec, self.schema.sequences
        for batch in made:
            as_letters = [name for name in sequences if isinstance(batch[name][0], bytes)]
            yield batch | {name: codec.encode_all(batch[name]) for name in as_letters}

    @contextmanager
    def checker(self, shard: Shard, deep: bool) -> Iterator[Check]:
        """Gives a check of all features of the shard's records, which must come in order."""

        def check_all(index: int, record: Record) -> None:
            for check in checks:
                check(index, record)

        with ExitStack() as stack:
            checks = [stack.enter_context(s.checker(shard, deep)) for s in self.feature_sources]
            yield check_all

    @property
    def prepared(self) -> list[PreparedSource]:
        """The feature sources that have tasks to be done before any shard is written."""
        return [source for source in self.feature_sources if isinstance(source, PreparedSource)]

    @property
    def scratch_folders(self) -> list[str]:
        """The folders that those tasks write under, which every worker must reach."""
        return sorted({source.scratch for source in self.prepared})

    def tasks(self) -> list[Task]:
        """Returns those tasks, once they are scheduled."""
        return self.prepared[0].tasks(self.prepared[1:]) if self.prepared else []

    def reuse(self, manifest: Manifest) -> Reuse | None:
        """Returns what those tasks were spared, given the planned or the finished manifest."""
        found = [source.reuse(manifest) for source in self.prepared]
        return Reuse(*map(sum, zip(*found, strict=True))) if found else None

    def with_prepared(self, prepared: Sequence[PreparedSource]) -> Self:
        """Returns this source with others in the places of its `prepared` ones."""
        new = iter(prepared)
        sources = [next(new) if isinstance(s, PreparedSource) else s for s in self.feature_sources]
        return replace(self, feature_sources=sources)


@dataclass
class Sequences(FeatureSource):
    """Each window's bases from the FASTA and, for a variant, the same with its ALT."""

    fasta: InputFile
    schema: Schema

    def make(self, shard: Shard, made: Iterator[Batch]) -> Iterator[Batch]:
        # Each file is opened once for a reading, so many genomes are read well ahead.
        ahead = min(1 + len(self.fasta.members) // _FILES_A_BATCH, _MOST_BATCHES)
        while held := list(islice(made, ahead)):
            letters, at = self._read(held[0] if ahead == 1 else _places_in(held)), 0
            for windows in held:
                yield windows | batches.part(letters, slice(at, at := at + batches.count(windows)))

    def _read(self, windows: Batch) -> Batch:
        return read_letters(self.fasta, windows, are_variants=len(self.schema.sequences) > 1)

    def checker(self, shard: Shard, deep: bool) -> AbstractContextManager[Check]:
        prepared, encoding = genome.reader(self.fasta).genome, self.schema.encoding
        return nullcontext(lambda index, record: plain_sequence.check(prepared, record, encoding))


def _places_in(parts: list[Batch]) -> Batch:
    """Joins the columns that say where the windows of many genomes lie."""
    names = ("genome", "chrom", "start", "end", "strand")
    joined = {name: [part[name] for part in parts] for name in names}
    return {
        name: coded(each[0].texts, np.concatenate([column.codes for column in each]))
        if isinstance(each[0], Coded)
        else np.concatenate(each)
        for name, each in joined.items()
    }


def read_letters(fasta: InputFile, windows: Batch, are_variants: bool = False) -> Batch:
    """Reads each window's `sequence` and, for variants, its `alt_sequence`, on its strand."""
    reader = genome.reader(fasta)
    fetch = partial(reader.fetch_all, reader.names_of(windows))
    starts, ends = (np.asarray(windows[name], np.int64) for name in ("start", "end"))
    letters = {"sequence": fetch(starts, ends)}
    if are_variants:  # each ALT takes the place of its REF, and the right end is cut or filled
        positions = np.asarray(windows["position"], np.int64)
        refs, befores = map(bytes, letters["sequence"]), (positions - starts).tolist()
        alleles = zip(refs, befores, windows["alt"], strict=True)
        lefts = [(bases[:before] + alt.encode())[: len(bases)] for bases, before, alt in alleles]
        after_refs = positions + np.array([len(ref) for ref in windows["ref"]], np.int64)
        missing = ends - starts - np.array([len(left) for left in lefts], np.int64)
        rights = map(bytes, fetch(after_refs, after_refs + missing))
        letters["alt_sequence"] = list(map(add, lefts, rights))
    strand = windows["strand"]
    for at in np.flatnonzero(
        (np.array(strand) if isinstance(strand, list) else strand) == "-"
    ).tolist():
        for sequences in letters.values():
            sequences[at] = reverse_complement(sequences[at])
    return letters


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

    def checker(self, shard: Shard, deep: bool) -> AbstractContextManager[Check]:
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
            lists |= {name: list(map(bytes, batch[name])) for name in self.schema.sequences}
            windows = batches.rows(batch | lists)
            yield batch | batches.of(make_features(each, makers, features) for each in windows)

    def checker(self, shard: Shard, deep: bool) -> AbstractContextManager[Check]:
        return nullcontext(lambda index, record: None)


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
