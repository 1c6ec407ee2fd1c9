"""The TFRecord container: each shard is a file of framed Examples, with an index of its blocks.

A block holds whole records and can be inflated alone.
"""

import hashlib
import os
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache, partial
from itertools import chain, islice, pairwise
from typing import NamedTuple, cast, get_args

import numpy as np

from genobeam import limits, storage
from genobeam.arrays import Ints
from genobeam.dataset import layout
from genobeam.dataset.containers import seek_points, tfrecord_writing
from genobeam.dataset.containers.base import Container
from genobeam.dataset.layout import Files
from genobeam.dataset.manifest import FileInfo, Manifest, ShardInfo
from genobeam.errors import ValidationError
from genobeam.records.batches import Batch, Features
from genobeam.records.checksums import checksum, checksums
from genobeam.records.compression import Compression, inflate, inflate_block, restarted
from genobeam.records.example import Parser
from genobeam.storage import cache
from genobeam.storage.threads import in_threads

_BATCH_BYTES = 2 << 20
_LONG_RUN = 8
"""From this many records in a row, it is quicker to inflate and check them together."""

_FRAME_BYTES = 16  # a record's length and the two checksums
_CHUNK_BYTES = 1 << 18


class TFRecords(Container):
    """Stores a shard as one TFRecord file. Its packed records are the Examples themselves."""

    name = "tfrecord"
    folder, suffix = layout.SHARDS, ".tfr"
    compressions = get_args(Compression)
    is_native_to_tensorflow = True

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self._compression = cast(Compression, manifest.compression)
        self._indexes: dict[str, BlockIndex] = {}
        self._parsers: dict[tuple[str, ...], Parser] = {}

    def shard_files(self, split: str, number: int) -> tuple[str, ...]:
        return shard_file(split, number), f"index/{split}-{number}.idx"

    def record_files(self, shard: ShardInfo) -> list[FileInfo]:
        return [shard]  # its index is checked if it is needed

    def write(self, batches: Iterable[Batch], level: int | None) -> Iterator[tuple[int, bytes]]:
        return tfrecord_writing.write(
            batches, self.manifest.record_schema, self._compression, level
        )

    def stream(
        self, files: Files, shard: ShardInfo, rows: range, features: Features
    ) -> Generator[Batch, None, None]:
        schema, path = self.manifest.record_schema, files.path(shard.file)
        size = 1 if schema.length is None else max(1, _BATCH_BYTES // schema.fixed_bytes)
        with closing(self.stream_packed(files, shard, rows, features)) as examples:
            while records := list(islice(examples, size)):
                yield self._parse(records, features, path, rows[:size])
                rows = rows[size:]

    def take(
        self, files: Files, shard: ShardInfo, rows: Sequence[int], features: Features
    ) -> Batch:
        records = self.take_packed(files, shard, rows, features)
        return self._parse(records, features, files.path(shard.file), rows)

    def stream_packed(
        self, files: Files, shard: ShardInfo, rows: range, features: Features
    ) -> Generator[bytes, None, None]:
        path, row, start, stop = files.path(shard.file), 0, rows.start, rows.stop
        with files.unchanged():
            layout.check_file(path, shard, thorough=False)
            block = self._block_to_stream_from(files, shard, start)
        try:
            if block is None:
                frames = Frames(inflate(files.chunks(shard.file), self._compression))
            else:
                frames = self._frames_from(block, files.chunks(shard.file, block.start))
                row = block.first
            records = frames.records()
            for data in islice(records, stop - row):
                if row >= start:
                    yield data
                row += 1
            if row < stop:
                raise ValidationError(f"{path} has {row:,} records, not {shard.records:,}.")
            if stop == shard.records and next(records, None) is not None:
                raise ValidationError(f"{path} has more than its {shard.records:,} records.")
        except ValueError as error:
            raise _unreadable(path, row, error) from None

    def take_packed(
        self, files: Files, shard: ShardInfo, rows: Sequence[int], features: Features
    ) -> list[bytes]:
        path = files.path(shard.file)
        wanted = self._index(files, shard).blocks(rows)
        contents = _read_blocks(path, [block for block, _ in wanted])
        records: list[bytes] = []
        try:
            for (block, within), content in zip(wanted, contents, strict=True):
                expected = len(records) + len(within)
                records.extend(self._records_in(block, content, within))
                if len(records) < expected:
                    raise ValueError("it is cut short")
        except ValueError as error:
            raise _unreadable(path, rows[len(records)], error) from None
        return records

    def unpack(self, records: Sequence[bytes], features: Features) -> Batch:
        names = tuple(features)
        if names not in self._parsers:
            self._parsers[names] = Parser(self.manifest.record_schema, names)
        return self._parsers[names].parse(records)

    weight = staticmethod(len)  # type: ignore[assignment]

    def _parse(
        self, records: list[bytes], features: Features, path: str, rows: Sequence[int]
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

    def _records_in(self, block: "Block", content: bytes, rows: Sequence[int]) -> Iterator[bytes]:
        """Yields these rows of a block, as far as its content goes."""
        is_long_run = _LONG_RUN <= len(rows) == rows[-1] - rows[0] + 1
        frames = self._frames_from(block, iter([content]), is_sparing=not is_long_run)
        if is_long_run:
            frames.skip(rows[0] - block.first)
            yield from islice(frames.records(), len(rows))
            return
        for previous, row in pairwise([block.first - 1, *rows]):
            frames.skip(row - previous - 1)
            if (record := frames.record()) is None:
                return
            yield record

    def _frames_from(
        self, block: "Block", chunks: Iterator[bytes], is_sparing: bool = False
    ) -> "Frames":
        """Returns a shard from a block's first record. `is_sparing` inflates little at a time."""
        if self._compression != "none":
            history = zlib.decompress(block.window) if block.window else b""
            if block.spare_bits:
                chunks = chain([restarted(next(chunks, b"\0"), block.spare_bits)], chunks)
            if is_sparing:
                chunks = inflate_block(b"".join(chunks), history)
            else:
                chunks = inflate(chunks, "raw", history)
        frames = Frames(chunks)
        frames.read(block.skip)
        return frames

    def _block_to_stream_from(self, files: Files, shard: ShardInfo, row: int) -> "Block | None":
        """Returns a row's block, or None if making an index costs more than reading up to it."""
        if row == 0 or not (shard.parts or _has_cached_index(files.path(shard.file), shard)):
            return None
        ((block, _),) = self._index(files, shard).blocks([row])
        return block

    def _index(self, files: Files, shard: ShardInfo) -> "BlockIndex":
        if shard.file not in self._indexes:
            with files.unchanged():
                if shard.parts:
                    index = _written_index(files.path(shard.parts[0].file), shard.parts[0])
                else:
                    index = _found_index(files.path(shard.file), shard, self._compression)
            self._indexes[shard.file] = index
        return self._indexes[shard.file]


def shard_file(split: str, number: int) -> str:
    """Returns the name of a shard's TFRecord file, as Basenji has it."""
    return f"{TFRecords.folder}/{split}-{number}{TFRecords.suffix}"


class Block(NamedTuple):
    """Bytes `start..start + size` of a shard, which hold whole records from number `first` on.

    The other fields serve shards that were not written in blocks.
    """

    first: int
    start: int
    size: int
    skip: int = 0
    """Inflated bytes before the first record."""
    spare_bits: int = 0
    """Bits of the first byte that belong to what came before."""
    window: bytes = b""
    """The 32 KiB that came before, to which the block may refer, compressed."""


class BlockIndex(NamedTuple):
    """Finds the blocks of a shard that hold given records."""

    table: Ints
    """A row for each block, which begins with its `first`, `start` and `size`."""
    block: Callable[..., Block] = Block
    """Makes a block from the numbers of its row."""

    def blocks(self, rows: Sequence[int]) -> list[tuple[Block, Sequence[int]]]:
        """Returns the blocks that hold these records, each with those that it holds.

        Blocks through which the records run without a gap are given as one.
        """
        numbers = (self.table[:, 0].searchsorted(rows, side="right") - 1).tolist()
        cuts = [
            at
            for at in range(1, len(rows))
            if numbers[at] != numbers[at - 1] and rows[at] != rows[at - 1] + 1
        ]
        blocks = []
        for at, stop in pairwise([0, *cuts, len(rows)]):
            entry, last = self.table[numbers[at]].tolist(), numbers[stop - 1]
            if last != numbers[at]:
                entry[2] = int(self.table[last, 1] + self.table[last, 2]) - entry[1]
            blocks.append((self.block(*entry), rows[at:stop]))
        return blocks


def _written_index(path: str, info: FileInfo) -> BlockIndex:
    try:
        content = storage.read(path)
    except FileNotFoundError:
        raise ValidationError(f"{path} is missing.") from None
    if hashlib.sha256(content).hexdigest() != info.sha256:
        raise ValidationError(f"{path} fails its checksum.")
    firsts, starts = np.frombuffer(content, "<i8").reshape(-1, 2).T
    return BlockIndex(np.stack([firsts[:-1], starts[:-1], np.diff(starts)]).T)


def _found_index(path: str, shard: ShardInfo, compression: Compression) -> BlockIndex:
    """Returns the index of a shard that was written without one. Its windows stay on disk."""
    cached = _cached_index(path, shard, compression)

    def block(first: int, start: int, size: int, skip: int, bits: int, *window: int) -> Block:
        nonlocal cached
        if not storage.exists(cached):  # it was cleared or evicted
            cached = _cached_index(path, shard, compression)
        return Block(first, start, size, skip, bits, storage.read(cached, *window))

    return BlockIndex(np.asfortranarray(seek_points.read_table(cached)), block)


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
        sizes = [len(data) + _FRAME_BYTES for data in read(local)]
    except ValidationError as error:
        raise ValidationError(str(error).replace(local, path)) from None
    if len(sizes) != shard.records:
        raise ValidationError(f"{path} has {len(sizes):,} records, not {shard.records:,}.")
    if problem := layout.damage(local, shard):
        raise ValidationError(f"{path} {problem}.")
    return np.cumsum([0, *sizes])


def _read_blocks(path: str, wanted: list[Block]) -> list[bytes]:
    try:
        if storage.is_remote(path):
            return list(in_threads(lambda each: storage.read(path, each.start, each.size), wanted))
        with open(path, "rb", buffering=0) as file:
            return [os.pread(file.fileno(), block.size, block.start) for block in wanted]
    except FileNotFoundError:
        raise ValidationError(f"{path} is missing.") from None


class Frames:
    """Takes records from the chunks of a TFRecord stream. Raises ValueError at a damaged one."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk, self._at = chunks, b"", 0

    def record(self) -> bytes | None:
        """Returns the next record, checked, or None at the end."""
        if not (head := self.read(12)):
            return None
        data = self.read(_size(head))
        stated = self.read(4)
        if len(stated) < 4:
            raise ValueError("it is cut short")
        if stated != checksum(data):
            raise ValueError("that record fails its checksum")
        return data

    def records(self) -> Iterator[bytes]:
        """Yields all the remaining records, checked."""
        while (data := self.record()) is not None:
            yield data
            yield from self._rest_of_chunk()

    def skip(self, records: int) -> None:
        """Passes over records, and checks only their lengths."""
        for _ in range(records):
            self.read(_size(self.read(12)) + 4)

    def read(self, size: int) -> bytes:
        """Returns `size` bytes, or fewer where the stream ends."""
        start = self._at
        self._at += size
        if self._at <= len(self._chunk):
            return self._chunk[start : self._at]
        parts = [memoryview(self._chunk)[start:]]
        while self._at > len(self._chunk) and (chunk := next(self._chunks, None)) is not None:
            self._at -= len(self._chunk)
            self._chunk = chunk
            parts.append(memoryview(chunk)[: self._at])
        return b"".join(parts)

    def _rest_of_chunk(self) -> list[bytes]:
        """Returns the chunk's whole records up to a damaged one, which `record` then explains."""
        chunk, at, records, stated = self._chunk, self._at, [], []
        with suppress(ValueError):
            while (after := at + _FRAME_BYTES + _size(chunk[at : at + 12])) <= len(chunk):
                records.append(chunk[at + 12 : after - 4])
                stated.append(chunk[after - 4 : after])
                at = after
        is_sound = checksums(records) == np.frombuffer(b"".join(stated), "<u4")
        if not is_sound.all():
            del records[is_sound.argmin() :]
        self._at += sum(map(len, records)) + _FRAME_BYTES * len(records)
        return records


def read(path: str, compression: Compression | None = None) -> Generator[bytes, None, None]:
    """Streams a file's records, checked. By default, its first bytes tell its compression.

    Raises:
        ValidationError: Naming the file, if it is missing, damaged or cut short.
    """
    count = 0
    try:
        with storage.open_read(path) as file:
            chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
            for data in Frames(inflate(chunks, compression or sniff(path))).records():
                yield data
                count += 1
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


@lru_cache(maxsize=1024)
def _size(head: bytes) -> int:
    """Returns the length that a record's first twelve bytes state."""
    if len(head) < 12:
        raise ValueError("it is cut short")
    size = int.from_bytes(head[:8], "little")
    if checksum(head[:8]) != head[8:] or size > 2 * limits.RECORD_BYTES:
        raise ValueError("that record's length is damaged")
    return size
