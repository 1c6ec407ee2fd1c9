"""A finished dataset, whoever wrote it: where its records are, and how to read them."""

import logging
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple, Self

import numpy as np

from genobeam import storage
from genobeam.arrays import Columns, Ints
from genobeam.dataset import basenji, coordinates, layout
from genobeam.dataset.containers import Container, container_of
from genobeam.dataset.containers.base import Files, has_other_ends
from genobeam.dataset.manifest import Manifest, ShardInfo, read_manifest
from genobeam.dataset.output import damage
from genobeam.errors import InputError, ValidationError, quote, some, suggest
from genobeam.records.batches import Batch
from genobeam.records.example import Parser, rows
from genobeam.records.schema import Record, Schema
from genobeam.storage.threads import in_threads

_BATCH_BYTES = 2 << 20

_log = logging.getLogger("genobeam")


class Segment(NamedTuple):
    """Records `start..stop` of a shard, whose own first is number `first` of the dataset."""

    shard: ShardInfo
    first: int
    start: int
    stop: int

    @property
    def numbers(self) -> range:
        return range(self.first + self.start, self.first + self.stop)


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

    @property
    def is_shuffled(self) -> bool:
        """Whether the stored order is known to be random. Older builds of tiles do not say so."""
        manifest = self.manifest
        if manifest.command == "build" and manifest.rules is None:
            return not {"intervals", "variants"} & manifest.inputs.keys()
        return manifest.shuffled or manifest.command == "write"

    def path(self, name: str) -> str:
        return self.files.path(name)

    def check_unchanged(self) -> None:
        """Raises a ValidationError if the dataset was replaced after it was opened."""
        self.files.check_unchanged()

    def log_warnings(self) -> None:
        """Logs what `genobeam inspect` would warn of."""
        for warning in self.manifest.warnings:
            _log.warning("%s: %s", self.folder, warning)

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
        if {split: len(each["start"]) for split, each in spans.items()} != splits:
            raise ValidationError(f"{self.path(layout.SEQUENCES)} does not list every record.")
        joined = coordinates.concatenate([spans[split] for split in splits])
        return coordinates.as_stored(joined, self.schema.length)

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
        self.check_shard(segment.shard)
        yield from self._container.stream(self.files, segment.shard, segment.start, segment.stop)

    def check_shard(self, shard: ShardInfo, places: Sequence[int] = ()) -> None:
        """Raises a ValidationError if a shard's files are not the manifest's, by size or ends.

        The error names a record if one is damaged: one of those at `places`, if any are given.
        """
        if shard.file in self._checked:
            return
        with self.files.unchanged():
            # A TFRecord shard's index is checked if it is needed.
            for info in shard.all_files if self.manifest.container == "zarr" else [shard]:
                path = self.path(info.file)
                if problem := damage(path, info, thorough=False):
                    raise ValidationError(f"{path} {problem}.")
                if has_other_ends(path, info):
                    if places:
                        self._container.fetch(self.files, shard, places)
                    else:
                        deque(self._container.stream(self.files, shard, 0, shard.records), 0)
                    raise ValidationError(
                        f"{path} fails its checksum: it is not the file that {layout.MANIFEST} "
                        "lists. Copy the dataset again."
                    )
        self._checked.add(shard.file)

    def fetch(self, numbers: Sequence[int] | Ints) -> list[bytes]:
        """The serialized records of these numbers, which may be in any order and repeat."""
        asked = np.asarray(numbers).tolist()
        wanted, places, at = sorted(set(asked)), dict[int, list[int]](), 0
        while at < len(wanted):
            shard = bisect_right(self._firsts, wanted[at]) - 1
            first, stop = self._firsts[shard], bisect_left(wanted, self._firsts[shard + 1], at)
            places[shard], at = [number - first for number in wanted[at:stop]], stop

        def read(shard: int) -> list[bytes]:
            self.check_shard(self.manifest.shards[shard], places[shard])
            return self._container.fetch(self.files, self.manifest.shards[shard], places[shard])

        with self.files.unchanged():
            each = in_threads if storage.is_remote(self.folder) else map
            found = list(chain.from_iterable(each(read, list(places))))
        if asked == wanted:
            return found
        return list(map(dict(zip(wanted, found, strict=True)).__getitem__, asked))

    def columns(self, records: Sequence[bytes], numbers: Sequence[int] | Ints) -> Batch:
        """Parses records into their stored form, with coordinates wherever those are kept."""
        if not storage.is_remote(self.folder):  # where it costs nothing, what was read ahead stops
            self.check_unchanged()
        try:
            batch = self._parser.parse(records)
        except ValueError:
            for data, number in zip(records, numbers, strict=True):
                self._check_parses(data, int(number))
            raise
        if self.is_basenji and "chrom" not in batch and self.coordinates:
            batch |= {
                name: column[np.asarray(numbers)] for name, column in self.coordinates.items()
            }
            batch["chrom"] = batch["chrom"].astype(object)
            batch["strand"] = np.full(len(records), "+", object)
        return batch

    def parse(self, data: bytes, number: int) -> Record:
        return next(rows(self.columns([data], [number])))

    def batches(self, numbers: range) -> Generator[Batch, None, None]:
        """These records in order, two megabytes at a time. Those of varying length come alone."""
        size = 1 if self.schema.length is None else max(1, _BATCH_BYTES // self.schema.fixed_bytes)
        for segment in self.segments(numbers):
            first = segment.first + segment.start
            with closing(self.serialized(segment)) as serialized:
                while records := list(islice(serialized, size)):
                    yield self.columns(records, range(first, first + len(records)))
                    first += len(records)

    def records(self, numbers: range) -> Generator[Record, None, None]:
        with closing(self.batches(numbers)) as batches:
            for batch in batches:
                yield from rows(batch)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves behind what has been loaded, which another process may have no use for."""
        return type(self), (self.files, self.manifest)

    @cached_property
    def _container(self) -> Container:
        return container_of(self.manifest)

    @cached_property
    def _parser(self) -> Parser:
        return Parser(self.schema)

    @cached_property
    def _checked(self) -> set[str]:
        return set()

    @cached_property
    def _firsts(self) -> list[int]:
        return [0, *accumulate(shard.records for shard in self.manifest.shards)]

    def _check_parses(self, data: bytes, number: int) -> None:
        try:
            self._parser.parse([data])
        except ValueError as error:
            ((shard, _, place, _),) = self.segments(range(number, number + 1))
            raise ValidationError(f"{self.path(shard.file)}, record {place}: {error}.") from None
