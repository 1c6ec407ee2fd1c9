"""Shards as TFRecord files, each with an index of its blocks.

Inflating can resume between any two deflate blocks, given the 32 KiB that came before.
indexed_gzip finds such points. A cache file holds their windows, then the table, then its length.
"""

import hashlib
import io
import os
import shutil
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import BinaryIO, NamedTuple, Self, cast, get_args

import numpy as np

from genobeam import storage
from genobeam.arrays import Array, Ints
from genobeam.dataset import layout
from genobeam.dataset.containers.base import Container, Files
from genobeam.dataset.manifest import FileInfo, Manifest, ShardInfo
from genobeam.dataset.output import damage
from genobeam.errors import ValidationError, from_os_error
from genobeam.records import compression, example, tfrecord
from genobeam.records.batches import Batch
from genobeam.records.compression import Compression, Deflater, inflate, inflate_block
from genobeam.storage import cache, disk_space
from genobeam.storage.cache import locked
from genobeam.storage.threads import in_threads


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
    """The 32 KiB that came before, compressed."""

    def history(self) -> bytes:
        return zlib.decompress(self.window) if self.window else b""

    def aligned(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """The chunks from `start` on, as a stream that an inflater can begin with."""
        if not self.spare_bits:
            return chunks
        return chain([compression.restarted(next(chunks, b"\0"), self.spare_bits)], chunks)


@dataclass(frozen=True)
class ShardIndex:
    table: Ints
    """A row for each block, which begins with its `first`, `start` and `size`."""

    @staticmethod
    def dump(parts: list[tuple[int, int]]) -> bytes:
        """An index file, from the records and bytes of a shard's head, blocks and tail."""
        return np.cumsum(parts[:-1], axis=0).astype("<i8").tobytes()

    @classmethod
    def load(cls, path: str, info: FileInfo) -> Self:
        try:
            content = storage.read(path)
        except FileNotFoundError:
            raise ValidationError(f"{path} is missing.") from None
        if hashlib.sha256(content).hexdigest() != info.sha256:
            raise ValidationError(f"{path} fails its checksum.")
        firsts, starts = np.frombuffer(content, "<i8").reshape(-1, 2).T
        return cls(np.asfortranarray(np.stack([firsts[:-1], starts[:-1], np.diff(starts)], axis=1)))

    def blocks(self, places: Sequence[int]) -> list[tuple[Block, Sequence[int]]]:
        """Returns the blocks that hold these records, each with those that it holds.

        Blocks through which the records run without a gap are given as one.
        """
        numbers = (self.table[:, 0].searchsorted(places, side="right") - 1).tolist()
        cuts = [
            at
            for at in range(1, len(places))
            if numbers[at] != numbers[at - 1] and places[at] != places[at - 1] + 1
        ]
        blocks = []
        for at, stop in pairwise([0, *cuts, len(places)]):
            row, last = self.table[numbers[at]].tolist(), numbers[stop - 1]
            if last != numbers[at]:
                row[2] = int(self.table[last, 1] + self.table[last, 2]) - row[1]
            blocks.append((self._block(row), places[at:stop]))
        return blocks

    def _block(self, row: list[int]) -> Block:
        first, start, size = row
        return Block(first, start, size)


_COLUMNS = 7
_WINDOW = 1 << 15
_LEAST_SPACING = 1 << 16
_MOST_POINTS = 4096
_PLAIN_SPACING = 1 << 12
_POINT = np.dtype([("start", "<i8"), ("inflated", "<i8"), ("bits", "u1"), ("has_window", "?")])
_EXPORT_HEAD = 35
_ZLIB_HEAD = 2


@dataclass(frozen=True)
class _CachedIndex(ShardIndex):
    """Its rows go on with `skip`, `spare_bits`, and the offset and size of the window."""

    path: str
    shard_path: str
    shard: ShardInfo
    compression: Compression

    def _block(self, row: list[int]) -> Block:
        first, start, size, skip, spare_bits, offset, length = row
        if not storage.exists(self.path):  # the cache was cleared
            load(self.shard_path, self.shard, self.compression)
        return Block(first, start, size, skip, spare_bits, storage.read(self.path, offset, length))


def is_cached(path: str, shard: ShardInfo) -> bool:
    return storage.exists(f"{_stem(path, shard)}.index")


def load(path: str, shard: ShardInfo, compression: Compression) -> ShardIndex:
    """Of several processes that want one index, the first makes it and the others wait."""
    stem = _stem(path, shard)
    cached = f"{stem}.index"
    if not storage.exists(cached):
        try:
            with disk_space.cache(cache.root()).named_if_full(), locked(f"{stem}.lock", wait=True):
                if not storage.exists(cached):
                    with storage.local_copy(path) as local, storage.publish(cached) as file:
                        _write(file, local, _record_offsets(path, local, shard), compression)
        except OSError as error:
            raise from_os_error(error) from error
    with open(cached, "rb") as file:
        file.seek(-8, io.SEEK_END)
        size = int.from_bytes(file.read(), "little")
        file.seek(-8 - size, io.SEEK_END)
        table = np.frombuffer(zlib.decompress(file.read(size)), "<i8").reshape(-1, _COLUMNS)
    return _CachedIndex(np.asfortranarray(table), cached, path, shard, compression)


def _stem(path: str, shard: ShardInfo) -> str:
    return cache.path(
        "indexes", cache.key(shard.sha256 or (path, storage.stat(path)), shard.records)
    )


def _record_offsets(path: str, local: str, shard: ShardInfo) -> Ints:
    """Where each record starts in the inflated stream, and where the last one ends."""
    try:
        sizes = [len(data) + tfrecord.FRAME_BYTES for data in tfrecord.read(local)]
    except ValidationError as error:
        raise ValidationError(str(error).replace(local, path)) from None
    if len(sizes) != shard.records:
        raise ValidationError(f"{path} has {len(sizes):,} records, not {shard.records:,}.")
    if problem := damage(local, shard):
        raise ValidationError(f"{path} {problem}.")
    return np.cumsum([0, *sizes])


def _write(file: BinaryIO, local: str, offsets: Ints, compression: Compression) -> None:
    if compression == "none":
        points, windows = _plain_points(offsets), dict[int, memoryview]()
    elif compression == "gzip":
        points, windows = _gzip_points(local, offsets)
    else:
        points, windows = _zlib_points(local, offsets)
    # A record is read from the last point that is not after its start, up to the first point
    # that is not before its end.
    entries = points["inflated"].searchsorted(offsets[:-1], side="right") - 1
    used, firsts = np.unique(entries, return_index=True)
    after = points["inflated"].searchsorted(offsets[[*firsts[1:], -1]])
    stops = np.append(points["start"], os.path.getsize(local))[after]
    rows = []
    for number, first, stop in zip(used.tolist(), firsts.tolist(), stops.tolist(), strict=True):
        start, inflated, bits, _ = points[number].tolist()
        start -= 1 if bits else 0
        window = zlib.compress(windows[number], 1) if number in windows else b""
        skip, spare_bits = offsets[first] - inflated, -bits % 8
        rows.append([first, start, stop - start, skip, spare_bits, file.tell(), len(window)])
        file.write(window)
    table = zlib.compress(np.array(rows, "<i8").tobytes())
    file.write(table + len(table).to_bytes(8, "little"))


def _plain_points(offsets: Ints) -> Array:
    _, chosen = np.unique(offsets // _PLAIN_SPACING, return_index=True)
    points = np.zeros(len(chosen), _POINT)
    points["start"] = points["inflated"] = offsets[chosen]
    return points


def _zlib_points(local: str, offsets: Ints) -> tuple[Array, dict[int, memoryview]]:
    """indexed_gzip takes only gzip, so it gets the same blocks between gzip's head and tail."""
    head = Deflater("gzip", None).head()
    with storage.temporary_file("shard.gz") as copy:
        with open(local, "rb") as source, open(copy, "wb") as target:
            target.write(head)
            source.seek(_ZLIB_HEAD)
            shutil.copyfileobj(source, target)
            target.write(bytes(4))
        points, windows = _gzip_points(copy, offsets)
    points["start"] -= len(head) - _ZLIB_HEAD
    return points, windows


def _gzip_points(local: str, offsets: Ints) -> tuple[Array, dict[int, memoryview]]:
    """The points where inflating can resume, and the windows of those that need one."""
    import indexed_gzip

    spacing, exported = max(_LEAST_SPACING, int(offsets[-1]) // _MOST_POINTS), io.BytesIO()
    with indexed_gzip.IndexedGzipFile(local, spacing=spacing, skip_crc_check=True) as stream:
        stream.build_full_index()
        stream.export_index(fileobj=exported)
    content = exported.getbuffer()  # laid out as indexed_gzip's zran.h documents
    count = int.from_bytes(content[_EXPORT_HEAD - 4 : _EXPORT_HEAD], "little")
    points = np.frombuffer(content, _POINT, count, _EXPORT_HEAD)
    rest = content[_EXPORT_HEAD + points.nbytes :]
    having = np.flatnonzero(points["has_window"]).tolist()
    return points, {number: rest[n * _WINDOW :][:_WINDOW] for n, number in enumerate(having)}


_LONG_RUN = 8
"""From this many records in a row, it is quicker to inflate and check them together."""


class TFRecords(Container):
    name = "tfrecord"
    compressions = get_args(Compression)

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self._compression = cast(Compression, manifest.compression)
        self._indexes: dict[str, ShardIndex] = {}

    def shard_files(self, split: str, number: int) -> tuple[str, ...]:
        return layout.shard_file(split, number), layout.index_file(split, number)

    def write(self, batches: Iterable[Batch], level: int | None) -> Iterator[tuple[int, bytes]]:
        schema = self.manifest.record_schema
        chunked = schema.record == "SequenceExample"
        serialized = (example.serialize_all(batch, schema.features, chunked) for batch in batches)
        framed = chain.from_iterable(map(tfrecord.framed_all, serialized))
        parts = []
        for count, data in tfrecord.compress(framed, self._compression, level):
            parts.append((count, len(data)))
            yield 0, data
        yield 1, ShardIndex.dump(parts)

    def stream(
        self, files: Files, shard: ShardInfo, start: int, stop: int
    ) -> Generator[bytes, None, None]:
        path, place = files.path(shard.file), 0
        with files.unchanged():
            _check_size(path, shard)
            block = self._entry(files, shard, start)
        try:
            if block is None:
                stream = tfrecord.Stream(inflate(files.chunks(shard.file), self._compression))
            else:
                stream, place = (
                    self._open(block, files.chunks(shard.file, block.start)),
                    block.first,
                )
            records = stream.records()
            for data in islice(records, stop - place):
                if place >= start:
                    yield data
                place += 1
            if place < stop:
                raise ValidationError(f"{path} has {place:,} records, not {shard.records:,}.")
            if stop == shard.records and next(records, None) is not None:
                raise ValidationError(f"{path} has more than its {shard.records:,} records.")
        except ValueError as error:
            raise tfrecord.unreadable(path, place, error) from None

    def fetch(self, files: Files, shard: ShardInfo, places: Sequence[int]) -> list[bytes]:
        path = files.path(shard.file)
        wanted = self._index(files, shard).blocks(places)
        try:
            contents = _read_blocks(path, [block for block, _ in wanted])
        except FileNotFoundError:
            raise ValidationError(f"{path} is missing.") from None
        records: list[bytes] = []
        for (block, within), content in zip(wanted, contents, strict=True):
            at, done = block.first, len(records)
            try:
                if _LONG_RUN <= len(within) == within[-1] - within[0] + 1:
                    stream = self._open(block, iter([content]))
                    stream.skip(within[0] - at)
                    records.extend(islice(stream.records(), len(within)))
                else:
                    stream = self._open_whole(block, content)
                    stream.read(block.skip)
                    for place in within:
                        stream.skip(place - at)
                        if (found := stream.record()) is None:
                            break
                        records.append(found)
                        at = place + 1
                if len(records) < done + len(within):
                    raise ValueError("it is cut short")
            except ValueError as error:
                raise tfrecord.unreadable(path, places[len(records)], error) from None
        return records

    def _open(self, block: Block, chunks: Iterator[bytes]) -> tfrecord.Stream:
        """The rest of a shard, from the first record of a block."""
        if self._compression != "none":
            chunks = inflate(block.aligned(chunks), "raw", block.history())
        stream = tfrecord.Stream(chunks)
        stream.read(block.skip)
        return stream

    def _open_whole(self, block: Block, content: bytes) -> tfrecord.Stream:
        chunks = iter([content])
        if self._compression != "none":
            chunks = inflate_block(b"".join(block.aligned(chunks)), block.history())
        return tfrecord.Stream(chunks)

    def _entry(self, files: Files, shard: ShardInfo, place: int) -> Block | None:
        """The block to stream from. Making an index would cost more than reading up to it."""
        path = files.path(shard.file)
        if place == 0 or not (shard.parts or is_cached(path, shard)):
            return None
        ((block, _),) = self._index(files, shard).blocks([place])
        return block

    def _index(self, files: Files, shard: ShardInfo) -> ShardIndex:
        if shard.file not in self._indexes:
            path = files.path(shard.file)
            with files.unchanged():
                _check_size(path, shard)
                if shard.parts:
                    index = ShardIndex.load(files.path(shard.parts[0].file), shard.parts[0])
                else:
                    index = load(path, shard, self._compression)
            self._indexes[shard.file] = index
        return self._indexes[shard.file]


def _check_size(path: str, shard: ShardInfo) -> None:
    if problem := damage(path, shard, thorough=False):
        raise ValidationError(f"{path} {problem}.")


def _read_blocks(path: str, wanted: list[Block]) -> list[bytes]:
    if storage.is_remote(path):
        return list(in_threads(lambda block: storage.read(path, block.start, block.size), wanted))
    contents = []
    with open(path, "rb", buffering=0) as file:
        for block in wanted:
            file.seek(block.start)
            contents.append(file.read(block.size))
    return contents
