"""A finished dataset, whoever wrote it: where its records are, and how to read them."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Self

from genobeam import storage
from genobeam.core.arrays import Columns
from genobeam.dataset import basenji, coordinates, layout
from genobeam.dataset.files import Files
from genobeam.dataset.manifest import Manifest, ShardInfo, read_manifest
from genobeam.dataset.output import damage
from genobeam.errors import InputError, ValidationError, quote, some, suggest
from genobeam.records import example, tfrecord
from genobeam.records.compression import inflate
from genobeam.records.schema import Record, Schema


class Segment(NamedTuple):
    """Records `start..stop` of a shard, whose own first is number `first` of the dataset."""

    shard: ShardInfo
    first: int
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class StoredDataset:
    """Records are numbered through the whole dataset, split after split."""

    files: Files
    manifest: Manifest

    @classmethod
    def open(cls, path: str) -> Self:
        try:
            folder = layout.follow_latest(path)
            files = Files(folder, [storage.join(folder, layout.MANIFEST)])
            with files.unchanged():
                if manifest := read_manifest(folder):
                    return cls(files, manifest)
            names = storage.listing(folder)
            if layout.WORK in names:
                raise ValidationError(f"{folder} is not finished. Run its command again to resume.")
            if layout.STATISTICS not in names:
                raise InputError(f"{folder} is not a dataset: it has no {layout.MANIFEST}.")
            if layout.DROPPED in names:
                raise basenji.lost_manifest(folder)
            files = Files(folder, basenji.marks(folder))
            with files.unchanged():
                return cls(files, basenji.describe(folder))
        except OSError as error:
            raise InputError(
                f"{error.filename or path} cannot be read: {error.strerror}."
            ) from None

    @property
    def folder(self) -> str:
        return self.files.folder

    @property
    def schema(self) -> Schema:
        return self.manifest.record_schema

    @property
    def is_basenji(self) -> bool:
        return self.manifest.command == basenji.COMMAND

    def path(self, name: str) -> str:
        return self.files.path(name)

    def check_unchanged(self) -> None:
        """Raises a ValidationError if the dataset was replaced after it was opened."""
        self.files.check_unchanged()

    def side_file(self, name: str) -> bytes | None:
        """The content of a file that the dataset may lack."""
        try:
            return self.files.read(name)
        except FileNotFoundError:
            return None

    @cached_property
    def coordinates(self) -> Columns:
        """`chrom`, `start` and `end` of every record, from sequences.bed; empty with no file."""
        with self.files.unchanged():
            spans, splits = coordinates.read_spans(self.folder), self.manifest.splits
        if spans is None:
            return {}
        if {split: len(rows["start"]) for split, rows in spans.items()} != splits:
            raise ValidationError(f"{self.path(layout.SEQUENCES)} does not list every record.")
        rows = coordinates.concatenate([spans[split] for split in splits])
        return coordinates.as_stored(rows, self.schema.length)

    def numbers(self, split: str) -> range:
        first = 0
        for name, count in self.manifest.splits.items():
            if name == split:
                return range(first, first + count)
            first += count
        known = list(self.manifest.splits)
        raise InputError(
            f"{self.folder} has no split {quote(split)}.{suggest(str(split), known)} "
            f"It has {some(known, 12)}."
        )

    def segments(self, numbers: range) -> list[Segment]:
        segments, first = [], 0
        for shard in self.manifest.shards:
            start, stop = max(numbers.start - first, 0), min(numbers.stop - first, shard.records)
            if start < stop:
                segments.append(Segment(shard, first, start, stop))
            first += shard.records
        return segments

    def serialized(self, segment: Segment) -> Generator[bytes, None, None]:
        """Raises a ValidationError that names the shard, if it is damaged or short."""
        shard, _, start, stop = segment
        path, count = self.path(shard.file), 0
        with self.files.unchanged():
            if problem := damage(path, shard, thorough=False):
                raise ValidationError(f"{path} {problem}.")
        try:
            chunks = inflate(self.files.chunks(shard.file), self.manifest.compression)
            records = tfrecord.unframe(chunks)
            for count, data in enumerate(islice(records, stop), 1):
                if count > start:
                    yield data
            if count < stop:
                raise ValidationError(f"{path} has {count:,} records, not {shard.records:,}.")
            if stop == shard.records and next(records, None) is not None:
                raise ValidationError(f"{path} has more than its {shard.records:,} records.")
        except ValueError as error:
            raise tfrecord.unreadable(path, count, error) from None

    def parse(self, data: bytes, number: int) -> Record:
        """A record in its stored form, with its coordinates wherever those are kept."""
        try:
            record = example.parse(data, self.schema)
        except ValueError as error:
            ((shard, _, place, _),) = self.segments(range(number, number + 1))
            raise ValidationError(f"{self.path(shard.file)}, record {place}: {error}.") from None
        if self.is_basenji and "chrom" not in record and self.coordinates:
            record |= {name: column[number] for name, column in self.coordinates.items()}
            record["strand"] = "+"
        return record

    def records(self, numbers: range) -> Generator[Record, None, None]:
        for segment in self.segments(numbers):
            with closing(self.serialized(segment)) as serialized:
                for number, data in enumerate(serialized, segment.first + segment.start):
                    yield self.parse(data, number)
