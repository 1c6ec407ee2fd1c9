"""A finished dataset, whoever wrote it: where its records are, and how to read them."""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from genobeam import storage
from genobeam.arrays import Columns, Ints
from genobeam.dataset import basenji, layout, plan_file
from genobeam.dataset.containers import CONTAINERS, Container, container_of
from genobeam.dataset.layout import Files
from genobeam.dataset.manifest import Manifest, ShardInfo, read_manifest
from genobeam.errors import InputError, ValidationError, quote, some, suggest
from genobeam.records import batches
from genobeam.records.batches import Batch, Features, Packed
from genobeam.records.schema import Record, Schema
from genobeam.storage.threads import in_threads

Numbers: TypeAlias = Sequence[int] | Ints
Names: TypeAlias = Collection[str] | None
"""The features to read. None stands for all."""

_REUSED_BYTES = 16 << 20


class Segment(NamedTuple):
    """Records `start..stop` of a shard, whose own first is number `first` of the dataset."""

    shard: ShardInfo
    first: int
    start: int
    stop: int

    @property
    def numbers(self) -> range:
        """The numbers of its records in the dataset."""
        return range(self.first + self.start, self.first + self.stop)

    @property
    def rows(self) -> range:
        """The rows of its records in the shard."""
        return range(self.start, self.stop)


@dataclass(frozen=True, eq=False)
class StoredDataset:
    """An opened dataset, whose records are numbered from 0, split after split."""

    files: Files
    manifest: Manifest
    _checked: set[str] = field(default_factory=set, init=False, repr=False)

    @classmethod
    def open(cls, path: str) -> Self:
        """Opens the dataset in a folder, or the one that the folder's `latest` names."""
        try:
            folder = layout.follow_latest(path)
            files = Files(folder, [storage.join(folder, layout.MANIFEST)])
            with files.unchanged():
                if manifest := read_manifest(folder):
                    _check_container(folder, manifest)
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
        """The dataset's folder."""
        return self.files.folder

    @property
    def schema(self) -> Schema:
        """The features of its records."""
        return self.manifest.record_schema

    @cached_property
    def container(self) -> Container:
        """The reader of its shards."""
        # Until glibc has once freed so large a block, it hands the memory of each batch back to the
        # system. Getting it again, page by page, takes a third of the time of reading.
        np.empty(_REUSED_BYTES, np.uint8)
        return container_of(self.manifest)

    @property
    def is_basenji(self) -> bool:
        """Whether Basenji or baskerville wrote it, and so it has no manifest of its own."""
        return self.manifest.command == basenji.COMMAND

    def path(self, name: str) -> str:
        """Returns the path of one of its files."""
        return self.files.path(name)

    def check_unchanged(self) -> None:
        """Raises a ValidationError if the dataset was replaced after it was opened."""
        self.files.check_unchanged()

    def log_warnings(self) -> None:
        """Logs what `genobeam inspect` would warn of."""
        for warning in self.manifest.warnings:
            logging.getLogger("genobeam").warning("%s: %s", self.folder, warning)

    def side_file(self, name: str) -> bytes | None:
        """Returns the content of a file that the dataset may lack."""
        try:
            return self.files.read(name)
        except FileNotFoundError:
            return None

    def check_listed(self, name: str) -> bool:
        """Returns whether the manifest lists a side file, and refuses one that is damaged."""
        for info in self.manifest.files:
            if info.file == name:
                with self.files.unchanged():
                    layout.check_file(self.path(name), info)
                return True
        return False

    def listed_file(self, name: str) -> bytes:
        """Returns the checked content of a side file. One that the manifest lacks is empty."""
        return self.files.read(name) if self.check_listed(name) else b""

    @cached_property
    def coordinates(self) -> Columns:
        """`chrom`, `start` and `end` of every record, or nothing if there is no sequences.bed.

        That file is parsed only if the plan does not have them.
        """
        if {layout.SEQUENCES, layout.PLAN} <= {info.file for info in self.manifest.files}:
            rows = plan_file.table_of(self, "rows", plan_file.PLACES)
            if rows.keys() >= {"chrom", "start", "end"}:
                chrom = self.manifest.contig_names(rows)
                return {"chrom": chrom, "start": rows["start"], "end": rows["end"]}
        self.check_listed(layout.SEQUENCES)
        with self.files.unchanged():
            spans, splits = basenji.read_spans(self.folder), self.manifest.splits
        if spans is None:
            return {}
        if {split: len(each["start"]) for split, each in spans.items()} != splits:
            raise ValidationError(f"{self.path(layout.SEQUENCES)} does not list every record.")
        joined = batches.concatenate([spans[split] for split in splits])
        if (length := self.schema.length) is None:
            return joined
        # The file has the labelled spans, or in early Basenji the whole windows.
        start = (joined["start"] + joined["end"]) // 2 - length // 2
        return {"chrom": joined["chrom"], "start": start, "end": start + length}

    @cached_property
    def contig_lengths(self) -> dict[str, int]:
        """The lengths of its contigs, if known. A library has too many to list in its manifest."""
        if self.manifest.contigs or self.is_basenji:
            return self.manifest.contigs
        return plan_file.contig_lengths(plan_file.table_of(self, "regions"))

    def numbers(self, split: str) -> range:
        """Returns the numbers of a split's records."""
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
        """Returns the parts of shards that hold these records."""
        segments = []
        for shard, first in zip(self.manifest.shards, self._firsts, strict=False):
            start, stop = max(numbers.start - first, 0), min(numbers.stop - first, shard.records)
            if start < stop:
                segments.append(Segment(shard, first, start, stop))
        return segments

    def take(self, numbers: Numbers, names: Names = None) -> Batch:
        """Returns these records as they are stored. Numbers may be in any order, and repeat."""
        asked, features = np.asarray(numbers).tolist(), self._features(names)
        number = bisect_right(self._firsts, asked[0]) - 1
        if asked[-1] >= self._firsts[number + 1] or asked != sorted(set(asked)):
            return self.unpack(self.take_packed(asked, names), asked, names)
        shard, rows = self.manifest.shards[number], [each - self._firsts[number] for each in asked]
        with self.files.unchanged(self.container.reads_by_ranges):
            self.check_shard(shard, rows)
            batch = self.container.take(self.files, shard, rows, features)
        return self._with_coordinates(batch, asked)

    def batches(self, numbers: range, names: Names = None) -> Generator[Batch, None, None]:
        """Yields these records in order, in batches. Those of varying length come alone."""
        features = self._features(names)
        for segment in self.segments(numbers):
            self.check_shard(segment.shard)
            stream = self.container.stream(self.files, segment.shard, segment.rows, features)
            rest = segment.numbers
            with closing(stream):
                for batch in stream:
                    count = batches.count(batch)
                    yield self._with_coordinates(batch, rest[:count])
                    rest = rest[count:]

    def records(self, numbers: range, names: Names = None) -> Generator[Record, None, None]:
        """Yields these records in order, one at a time."""
        with closing(self.batches(numbers, names)) as stream:
            for batch in stream:
                yield from batches.rows(batch)

    def stream_packed(
        self, segment: Segment, names: Names = None
    ) -> Generator[Sequence[Packed], None, None]:
        """Yields runs of a segment's records, each packed into bytes for a shuffle to hold."""
        self.check_shard(segment.shard)
        features = self._features(names)
        yield from self.container.stream_packed(self.files, segment.shard, segment.rows, features)

    def take_packed(self, numbers: Numbers, names: Names = None) -> list[Packed]:
        """Returns these records, each packed into bytes for a shuffle to hold."""
        asked, features = np.asarray(numbers).tolist(), self._features(names)
        wanted, parts, at = sorted(set(asked)), [], 0
        while at < len(wanted):
            number = bisect_right(self._firsts, wanted[at]) - 1
            first, stop = self._firsts[number], bisect_left(wanted, self._firsts[number + 1], at)
            parts.append((self.manifest.shards[number], [each - first for each in wanted[at:stop]]))
            at = stop

        def read(part: tuple[ShardInfo, list[int]]) -> list[Packed]:
            self.check_shard(*part)
            return self.container.take_packed(self.files, *part, features)

        with self.files.unchanged(self.container.reads_by_ranges):
            mapped = in_threads if storage.is_remote(self.folder) else map
            found = list(chain.from_iterable(mapped(read, parts)))
        if asked == wanted:
            return found
        return list(map(dict(zip(wanted, found, strict=True)).__getitem__, asked))

    def unpack(self, records: Sequence[Packed], numbers: Numbers, names: Names = None) -> Batch:
        """Returns the batch of records that have these numbers, and were packed with `names`."""
        try:
            batch = self.container.unpack(records, self._features(names))
        except ValueError:
            for number in numbers:  # read alone, the one at fault is named
                self.take([number], names)
            raise
        return self._with_coordinates(batch, numbers)

    def check_shard(self, shard: ShardInfo, rows: Sequence[int] = ()) -> None:
        """Raises a ValidationError if a shard's files are not the manifest's, by size or ends.

        The error names a record if one is damaged: one of `rows`, if any are given.
        """
        if shard.file in self._checked:
            return
        files, features = self.files, self.schema.features
        with files.unchanged():
            for info in self.container.record_files(shard):
                path = self.path(info.file)
                layout.check_file(path, info, thorough=False)
                if layout.has_other_ends(path, info):
                    if rows:
                        self.container.take_packed(files, shard, rows, features)
                    else:
                        self.container.read_through(files, shard)
                    raise ValidationError(
                        f"{path} fails its checksum: it is not the file that {layout.MANIFEST} "
                        "lists. Copy the dataset again."
                    )
        self._checked.add(shard.file)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves behind what has been loaded, which another process may have no use for."""
        return type(self), (self.files, self.manifest)

    def _features(self, names: Names) -> Features:
        """Returns the stored features among these, and at least one, to count the records by."""
        stored = self.schema.features
        if names is None:
            return stored
        chosen = {name: stored[name] for name in names if name in stored}
        return chosen or dict(islice(stored.items(), 1))

    def _with_coordinates(self, batch: Batch, numbers: Numbers) -> Batch:
        """Adds the coordinates that Basenji keeps in sequences.bed, and not in its records."""
        if self.is_basenji and "chrom" not in self.schema.features and self.coordinates:
            batch |= batches.take(self.coordinates, np.asarray(numbers))
            batch["chrom"] = batch["chrom"].astype(object)
            batch["strand"] = np.full(len(numbers), "+", object)
        return batch

    @cached_property
    def _firsts(self) -> list[int]:
        """The number of each shard's first record, and then the number of records."""
        return [0, *accumulate(shard.records for shard in self.manifest.shards)]


def _check_container(folder: str, manifest: Manifest) -> None:
    container = CONTAINERS.get(manifest.container)
    if container is None or manifest.compression not in container.compressions:
        raise ValidationError(
            f"{storage.join(folder, layout.MANIFEST)} is damaged, or needs a later genobeam: this "
            f"one reads no format {quote(manifest.container)} with the compression "
            f"{quote(manifest.compression)}."
        )
