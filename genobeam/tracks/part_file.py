"""A file of the cache: some tracks' bins for some windows.

It starts with a head: where each row ends, then how many of each track's bins saturated. A row for
each window follows, which is its (tracks, bins) float16, compressed. The head and every row end in
a CRC32C that covers their place too.
"""

import struct
from typing import NamedTuple

import google_crc32c
import numpy as np
import xxhash
import zstandard

from genobeam import storage
from genobeam.core.arrays import Array, Ints
from genobeam.errors import GenobeamError
from genobeam.tracks.ranged import open_ranges

_SEAL_BYTES = 4
_HEAD_PLACE = -1


class Head(NamedTuple):
    edges: Array
    """Where each row starts, and where the last ends."""
    saturated: Array


def stored_share(sample: Array, tracks: int) -> float:
    """About how small the files make bins like these, which are (windows, some tracks, bins)."""
    packed = sum(len(zstandard.compress(row.data, 1)) for row in sample) / sample.nbytes
    return float(packed + (4 + _SEAL_BYTES) / (2 * sample.shape[2] * tracks))


class PartFile:
    def __init__(self, path: str, windows: int, tracks: int) -> None:
        self.path, self._windows, self._tracks = path, windows, tracks
        self._seed = xxhash.xxh32_intdigest("/".join(path.split("/")[-2:]).encode())
        self._head_bytes = 4 * (windows + 1) + 8 * tracks + _SEAL_BYTES
        self._head: Head | None = None

    def write(self, values: Array, saturated: Array, drafts: str | None) -> None:
        """Takes (windows, tracks, bins)."""
        compress, sizes = zstandard.ZstdCompressor(level=1).compress, [self._head_bytes]
        with storage.publish(self.path, drafts) as file:
            file.seek(self._head_bytes)
            for place, row in enumerate(values):
                data = compress(row.data)
                sizes.append(file.write(data) + file.write(self._seal(data, place)))
            head = np.cumsum(sizes).astype("<u4").tobytes() + saturated.astype("<i8").tobytes()
            file.seek(0)
            file.write(head + self._seal(head, _HEAD_PLACE))

    def is_whole(self, size: int | None) -> bool:
        """Whether the file, which has this size, ends where its head says."""
        if size is None or size < self._head_bytes:
            return False
        try:
            return storage.read(self.path, 4 * self._windows, 4) == struct.pack("<I", size % 2**32)
        except FileNotFoundError:
            return False

    def head(self) -> Head:
        if self._head is None:
            [data] = self._read([_HEAD_PLACE], np.array([0]), np.array([self._head_bytes]))
            edges = np.frombuffer(data, "<u4", self._windows + 1)
            self._head = Head(edges, np.frombuffer(data, "<i8", offset=edges.nbytes))
        return self._head

    def rows(self, places: Ints) -> Array:
        """The (rows, tracks, bins) at these places, which should be in order."""
        edges, decompress = self.head().edges, zstandard.ZstdDecompressor().decompress
        starts, ends = edges[places].astype(np.int64), edges[places + 1].astype(np.int64)
        data = b"".join(map(decompress, self._read(places.tolist(), starts, ends)))
        return np.frombuffer(data, np.float16).reshape(len(places), self._tracks, -1)

    def _read(self, places: list[int], starts: Ints, ends: Ints) -> list[bytes]:
        try:
            with open_ranges(self.path) as read:
                pieces = read(starts, ends)
        except FileNotFoundError:
            raise GenobeamError(f"{self.path} has left the cache. Run the command again.") from None
        found = [bytes(piece[:-_SEAL_BYTES]) for piece in pieces]
        for place, data, piece in zip(places, found, pieces, strict=True):
            if self._seal(data, place) != piece[-_SEAL_BYTES:]:
                storage.remove(self.path)
                raise GenobeamError(
                    f"{self.path} was damaged, and is now removed. Run the command again."
                )
        return found

    def _seal(self, data: bytes, place: int) -> bytes:
        return struct.pack("<I", google_crc32c.extend((self._seed + place) % 2**32, data))
