"""Indexes a TFRecord file that was not written in blocks, such as one of Basenji's.

Inflating can resume between any two deflate blocks, given the 32 KiB that came before: its window.
indexed_gzip finds such points. An index file holds their windows, then a table, then its length.
"""

import io
import os
import shutil
import zlib
from typing import BinaryIO

import numpy as np

from genobeam import storage
from genobeam.arrays import Array, Ints
from genobeam.records.compression import Compression
from genobeam.records.deflating import Deflater

_COLUMNS = 7
_WINDOW = 1 << 15
_LEAST_SPACING = 1 << 16
_MOST_POINTS = 4096
_UNCOMPRESSED_SPACING = 1 << 12
_POINT = np.dtype([("start", "<i8"), ("inflated", "<i8"), ("bits", "u1"), ("has_window", "?")])
_EXPORT_HEAD = 35
_ZLIB_HEAD = 2


def read_table(path: str) -> Ints:
    """Returns the table of an index file, which has a row for each point.

    A row has a `Block`'s `first`, `start`, `size`, `skip` and `spare_bits`, and then the offset and
    the size of the point's window in the index file.
    """
    with open(path, "rb") as file:
        file.seek(-8, io.SEEK_END)
        size = int.from_bytes(file.read(), "little")
        file.seek(-8 - size, io.SEEK_END)
        return np.frombuffer(zlib.decompress(file.read(size)), "<i8").reshape(-1, _COLUMNS)


def write_index(file: BinaryIO, local: str, offsets: Ints, compression: Compression) -> None:
    """Writes the index of a shard.

    Args:
        file: Takes the index.
        local: The shard's local path.
        offsets: Where each record starts in the inflated stream, and where the last one ends.
        compression: The shard's compression.
    """
    if compression == "none":
        points, windows = _uncompressed_points(offsets), dict[int, memoryview]()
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


def _uncompressed_points(offsets: Ints) -> Array:
    _, chosen = np.unique(offsets // _UNCOMPRESSED_SPACING, return_index=True)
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
    """Returns the points where inflating can resume, and the windows of those that need one."""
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
