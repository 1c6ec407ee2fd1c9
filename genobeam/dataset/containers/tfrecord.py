"""The TFRecord container: each shard is a file of framed Examples, with an index of its blocks.

A block holds whole records and can be inflated alone.
"""

import os
import zlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice, pairwise
from typing import cast, get_args

import numpy as np

from genobeam import storage
from genobeam.arrays import Ints
from genobeam.dataset import layout
from genobeam.dataset.containers import seek_points, tfrecord_writing
from genobeam.dataset.containers.base import Container
from genobeam.dataset.containers.block_index import Block, BlockIndex, written_index
from genobeam.dataset.layout import Files
from genobeam.dataset.manifest import FileInfo, Manifest, ShardInfo
from genobeam.errors import ValidationError
from genobeam.records.batches import Batch, Features, Packed
from genobeam.records.checksums import checksum
from genobeam.records.compression import Compression, inflate, inflate_whole, restarted
from genobeam.records.example import Parser
from genobeam.records.frames import FRAME_BYTES, Frames
from genobeam.storage import cache

_LONG_RUN = 32
"""From this many records in a row, it is quicker to check them together."""
_TEXT_BYTES = 192
_MOST_RATIO = 64
"""Guesses for a block's size: a record's text, and how far bases of unknown number deflate."""
_CHUNK_BYTES = 1 << 18
_JOINED_BYTES = 2 << 20
_ALONE = 1 << 18
"""A record of this size is inflated alone, which spares copying it."""


class TFRecords(Container):
    """Stores a shard as one TFRecord file. Its packed records are the Examples themselves."""

    name = "tfrecord"
    folder, suffix = layout.SHARDS, ".tfr"
    compressions = get_args(Compression)
    is_native_to_tensorflow = reads_by_ranges = True

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self._compression = cast(Compression, manifest.compression)
        self._record_bytes = manifest.record_schema.fixed_bytes
        self._indexes: dict[str, BlockIndex] = {}
        self._parsers: dict[tuple[str, ...], Parser] = {}

    def shard_files(self, split: str, number: int) -> tuple[str, ...]:
        return shard_file(split, number), f"index/{split}-{number}.idx"

    def record_files(self, shard: ShardInfo) -> list[FileInfo]:
        return [shard]  # its index is checked if it is needed

    def read_through(self, files: Files, shard: ShardInfo) -> None:
        deque(self._inflated_in_one(files, shard, range(shard.records), None), 0)

    def write(self, batches: Iterable[Batch], level: int | None) -> Iterator[tuple[int, bytes]]:
        return tfrecord_writing.write(
            batches, self.manifest.record_schema, self._compression, level
        )

    def stream(
        self, files: Files, shard: ShardInfo, rows: range, features: Features
    ) -> Generator[Batch, None, None]:
        path, is_ragged = files.path(shard.file), self.manifest.record_schema.length is None
        with closing(self.stream_packed(files, shard, rows, features)) as runs:
            for run in zip(chain.from_iterable(runs)) if is_ragged else runs:
                yield self._parse(run, features, path, rows[: len(run)])
                rows = rows[len(run) :]

    def take(
        self, files: Files, shard: ShardInfo, rows: Sequence[int], features: Features
    ) -> Batch:
        records = self.take_packed(files, shard, rows, features)
        return self._parse(records, features, files.path(shard.file), rows)

    def stream_packed(
        self, files: Files, shard: ShardInfo, rows: range, features: Features
    ) -> Generator[Sequence[Packed], None, None]:
        path, index = files.path(shard.file), None
        with files.unchanged():
            layout.check_file(path, shard, thorough=False)
            # To find an index costs more than to read up to a row.
            if shard.parts or (rows.start and _has_cached_index(path, shard)):
                with suppress(ValidationError):
                    index = self._index(files, shard)
        if index is None or not shard.parts or self._compression == "none":
            yield from self._inflated_in_one(files, shard, rows, index)
            return
        blocks = index.covering(rows)
        chunks = Frames(files.chunks(shard.file, blocks[0].start))
        for block in blocks:
            within = range(
                max(block.first, rows.start), min(block.first + block.records, rows.stop)
            )
            yield self._records_in(path, block, bytes(chunks.read(block.size)), within)

    def take_packed(
        self, files: Files, shard: ShardInfo, rows: Sequence[int], features: Features
    ) -> list[Packed]:
        path, wanted = files.path(shard.file), self._index(files, shard).blocks(rows)
        try:
            contents = files.ranges(shard.file, [(block.start, block.size) for block, _ in wanted])
        except FileNotFoundError:
            raise ValidationError(f"{path} is missing.") from None
        records: list[Packed] = []
        for (block, within), content in zip(wanted, contents, strict=True):
            records += self._records_in(path, block, content, within)
        return records

    def unpack(self, records: Sequence[Packed], features: Features) -> Batch:
        names = tuple(features)
        if names not in self._parsers:
            self._parsers[names] = Parser(self.manifest.record_schema, names)
        return self._parsers[names].parse(records)

    weight = staticmethod(len)  # type: ignore[assignment]

    def _parse(
        self, records: Sequence[Packed], features: Features, path: str, rows: Sequence[int]
    ) -> Batch:
        try:
            return self.unpack(records, features)
        except ValueError:
            for record, row in zip(records, rows, strict=True):
                try:
                    self.unpack([record], features)
                except ValueError as error:
                    raise ValidationError(f"{path}, record {row}: {error}.") from None
            raise

    def _inflated_in_one(
        self, files: Files, shard: ShardInfo, rows: range, index: BlockIndex | None
    ) -> Iterator[Sequence[Packed]]:
        """Yields runs of these rows, from a shard that is inflated as one stream."""
        path, row = files.path(shard.file), 0
        try:
            if index is None or not rows.start:
                frames = Frames(inflate(files.chunks(shard.file), self._compression))
            else:
                ((block, _),) = index.blocks([rows.start])
                frames = self._frames_from(block, files.chunks(shard.file, block.start))
                row = block.first
            for run in frames.runs():
                if wanted := run[max(rows.start - row, 0) : rows.stop - row]:
                    yield wanted
                if (row := row + len(run)) >= rows.stop and rows.stop < shard.records:
                    return
                if row > shard.records:
                    raise ValidationError(f"{path} has more than its {shard.records:,} records.")
        except ValueError as error:
            raise _unreadable(path, row, error) from None
        if row < rows.stop:
            raise ValidationError(f"{path} has {row:,} records, not {shard.records:,}.")

    def _records_in(
        self, path: str, block: Block, content: bytes, rows: Sequence[int]
    ) -> Sequence[Packed]:
        """Returns these rows of a block."""
        records: list[Packed] = []
        try:
            frames = self._frames_in(block, content)
            if _LONG_RUN <= len(rows) == rows[-1] - rows[0] + 1:
                frames.skip(rows[0] - block.first)
                runs = frames.runs()
                if len(first := next(runs, [])) >= len(rows):
                    return first[: len(rows)]
                records.extend(islice(chain(first, chain.from_iterable(runs)), len(rows)))
            else:
                for previous, row in pairwise([block.first - 1, *rows]):
                    frames.skip(row - previous - 1)
                    if (record := frames.record()) is None:
                        break
                    records.append(record)
            if len(records) < len(rows):
                raise ValueError("it is cut short")
        except ValueError as error:
            raise _unreadable(path, rows[len(records)], error) from None
        return records

    def _frames_in(self, block: Block, content: bytes) -> Frames:
        """Inflates a block at once if it can, and else as a stream, which explains any damage."""
        if block.stands_alone and self._compression != "none":
            most = block.records * (self._record_bytes * 9 // 8 + _TEXT_BYTES)
            if self.manifest.record_schema.length is None:
                most += _MOST_RATIO * block.size
            if whole := inflate_whole(content, most):
                return Frames.of(whole)
        return self._frames_from(block, iter([content]))

    def _frames_from(self, block: Block, chunks: Iterator[bytes]) -> Frames:
        """Returns a shard from a block's first record."""
        if self._compression != "none":
            if block.spare_bits:
                chunks = chain([restarted(next(chunks, b"\0"), block.spare_bits)], chunks)
            chunks = inflate(chunks, "raw", zlib.decompress(block.window) if block.window else b"")
        frames = Frames(chunks)
        frames.read(block.skip)
        return frames

    def _index(self, files: Files, shard: ShardInfo) -> BlockIndex:
        if shard.file not in self._indexes:
            together = _JOINED_BYTES // self._record_bytes if self._record_bytes < _ALONE else 1
            with files.unchanged():
                if shard.parts:
                    index = written_index(files.path(shard.parts[0].file), shard, together)
                else:
                    index = _found_index(files.path(shard.file), shard, self._compression, together)
            self._indexes[shard.file] = index
        return self._indexes[shard.file]


def shard_file(split: str, number: int) -> str:
    """Returns the name of a shard's TFRecord file, as Basenji has it."""
    return f"{TFRecords.folder}/{split}-{number}{TFRecords.suffix}"


def _found_index(
    path: str, shard: ShardInfo, compression: Compression, together: int
) -> BlockIndex:
    """Returns the index of a shard that was written without one. Its windows stay on disk."""
    cached = _cached_index(path, shard, compression)

    def block(count: int, first: int, start: int, size: int, *more: int) -> Block:
        nonlocal cached
        if not storage.exists(cached):  # it was cleared or evicted
            cached = _cached_index(path, shard, compression)
        skip, bits, *window = more
        return Block(count, first, start, size, False, skip, bits, storage.read(cached, *window))

    return BlockIndex(seek_points.read_table(cached), shard.records, together, block)


def _cached_index(path: str, shard: ShardInfo, compression: Compression) -> str:
    def make(folder: str) -> None:
        with storage.local_copy(path) as local, open(storage.join(folder, "index"), "wb") as file:
            seek_points.write_index(file, local, _record_offsets(path, local, shard), compression)

    return storage.join(cache.entry("indexes", _cache_key(path, shard), make), "index")


def _has_cached_index(path: str, shard: ShardInfo) -> bool:
    return os.path.isdir(cache.path("indexes", cache.key(*_cache_key(path, shard))))


def _cache_key(path: str, shard: ShardInfo) -> tuple[object, int]:
    return shard.sha256 or (path, storage.stat(path)), shard.records


def _record_offsets(path: str, local: str, shard: ShardInfo) -> Ints:
    """Returns where each record starts in the inflated stream, and where the last one ends."""
    try:
        sizes = [len(data) + FRAME_BYTES for data in read(local)]
    except ValidationError as error:
        raise ValidationError(str(error).replace(local, path)) from None
    if len(sizes) != shard.records:
        raise ValidationError(f"{path} has {len(sizes):,} records, not {shard.records:,}.")
    if problem := layout.damage(local, shard):
        raise ValidationError(f"{path} {problem}.")
    return np.cumsum([0, *sizes])


def read(path: str, compression: Compression | None = None) -> Generator[bytes, None, None]:
    """Streams a file's records, checked. By default, its first bytes tell its compression.

    Raises:
        ValidationError: Naming the file, if it is missing, damaged or cut short.
    """
    count = 0
    try:
        with storage.open_read(path) as file:
            chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
            for run in Frames(inflate(chunks, compression or sniff(path))).runs():
                yield from map(bytes, run)
                count += len(run)
    except FileNotFoundError:
        raise ValidationError(f"{path} is missing.") from None
    except ValueError as error:
        raise _unreadable(path, count, error) from None


def _unreadable(path: str, row: int, reason: Exception) -> ValidationError:
    return ValidationError(f"{path} cannot be read at record {row}: {reason}.")


def sniff(path: str) -> Compression:
    """Returns the compression of a TFRecord file, from its first bytes."""
    head = storage.read(path, 0, 12)
    if not head or checksum(head[:8]) == head[8:]:
        return "none"
    return "gzip" if head.startswith(b"\x1f\x8b") else "zlib"
