"""The index of a shard that was written without one, made once and kept in the cache.

Inflating can resume between any two deflate blocks, given the 32 KiB that came before.
indexed_gzip finds such points. A cache file holds their windows, then the table, then its length.
"""

import io
import os
import shutil
import zlib
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from genobeam import storage
from genobeam.core import room
from genobeam.core.arrays import Array, Ints
from genobeam.dataset.containers.index import Block, Index
from genobeam.dataset.manifest import ShardInfo
from genobeam.dataset.output import damage
from genobeam.errors import ValidationError, from_os_error
from genobeam.records import tfrecord
from genobeam.records.compression import Compression, Deflater
from genobeam.storage import cache
from genobeam.storage.locks import locked

_COLUMNS = 7
_WINDOW = 1 << 15
_LEAST_SPACING = 1 << 16
_MOST_POINTS = 4096
_PLAIN_SPACING = 1 << 12
_POINT = np.dtype([("start", "<i8"), ("inflated", "<i8"), ("bits", "u1"), ("has_window", "?")])
_EXPORT_HEAD = 35
_ZLIB_HEAD = 2


@dataclass(frozen=True)
class _CachedIndex(Index):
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


def load(path: str, shard: ShardInfo, compression: Compression) -> Index:
    """Of several processes that want one index, the first makes it and the others wait."""
    stem = _stem(path, shard)
    cached = f"{stem}.index"
    if not storage.exists(cached):
        try:
            with room.cache(cache.root()).named_if_full(), locked(f"{stem}.lock", wait=True):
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
