"""A file of the cache: some tracks' bins for some windows.

It has a head, the palettes, and a row for each window. The head says where each of the others
starts, and has each track's extremes. A track's palette is its distinct values, and a row gives
each bin's rank there: all the low bytes, then all the high ones. Coverage has few distinct values,
so its ranks compress far better than its float16 bytes do. A file of float32 has no palettes, and
its rows hold the bins' own bytes in the same way.

Each piece ends in a CRC32C that covers its place too.
"""

import struct
from collections.abc import Iterator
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
_HEAD_PLACE, _PALETTES_PLACE = -1, 0
_FIRST_ROW_PLACE = 1
# Short matches among ranks are mostly chance, and cost more time than they save bytes.
_SETTINGS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=10)


class Head(NamedTuple):
    edges: Array
    """Where the palettes and each row start, and where the last row ends."""
    extremes: Array
    """(tracks, 2): the peak of each, and how many of its bins saturated."""


def stored_share(sample: Array, tracks: int) -> float:
    """About how small the files make bins like these, which are (windows, some tracks, bins)."""
    _, *rows = _packed(sample.copy())
    overhead = (4 + _SEAL_BYTES) / (sample.itemsize * sample.shape[2] * tracks)
    return float(sum(map(len, rows)) / sample.nbytes + overhead)


def _packed(values: Array) -> Iterator[bytes]:
    """The palettes and then each row, compressed. It may overwrite `values`."""
    compress = zstandard.ZstdCompressor(compression_params=_SETTINGS).compress
    if values.dtype == np.float32:
        yield b""
        yield from (compress(row.view(np.uint8).reshape(-1, 4).T.tobytes()) for row in values)
        return
    bits, palettes, ranks = values.view(np.uint16), [], np.zeros(1 << 16, np.uint16)
    for track in range(bits.shape[1]):
        column = bits[:, track].astype(np.intp)
        seen = np.zeros(1 << 16, bool)
        seen[column] = True
        palettes.append(np.flatnonzero(seen))
        ranks[palettes[-1]] = np.arange(len(palettes[-1]))
        bits[:, track] = ranks.take(column)
    sizes = np.array([len(palette) for palette in palettes], "<u4")
    steps = np.diff(np.concatenate(palettes), prepend=0).astype("<u2")
    yield compress(sizes.tobytes() + steps.tobytes())
    for row in bits:
        yield compress(row.astype(np.uint8).tobytes() + (row >> 8).astype(np.uint8).tobytes())


def _unpacked(palettes: bytes, rows: list[bytes], tracks: int) -> Array:
    decompress = zstandard.ZstdDecompressor().decompress
    planes = np.frombuffer(b"".join(map(decompress, rows)), np.uint8)
    if not palettes:
        in_order = np.stack(list(planes.reshape(len(rows), 4, tracks, -1).swapaxes(0, 1)), -1)
        return np.asarray(in_order.view(np.float32)[..., 0])
    listed = decompress(palettes)
    sizes = np.frombuffer(listed, "<u4", tracks)
    values = np.cumsum(np.frombuffer(listed, "<u2", offset=sizes.nbytes), dtype=np.uint16)
    low, high = planes.reshape(len(rows), 2, tracks, -1).swapaxes(0, 1)
    ranks = high.astype(np.uint16) << 8 | low
    first = 0
    for track, size in enumerate(sizes.tolist()):
        ranks[:, track] = values[first : first + size].take(ranks[:, track])
        first += size
    return np.asarray(ranks.view(np.float16))


class PartFile:
    def __init__(self, path: str, windows: int, tracks: int) -> None:
        self.path, self._pieces, self._tracks = path, _FIRST_ROW_PLACE + windows, tracks
        self._seed = xxhash.xxh32_intdigest("/".join(path.split("/")[-2:]).encode())
        self._head_bytes = 4 * (self._pieces + 1) + 16 * tracks + _SEAL_BYTES
        self._head: Head | None = None

    def write(self, values: Array, extremes: Array, drafts: str | None) -> None:
        """Takes (windows, tracks, bins), and overwrites them."""
        sizes = [self._head_bytes]
        with storage.publish(self.path, drafts) as file:
            file.seek(self._head_bytes)
            for place, data in enumerate(_packed(values)):
                sizes.append(file.write(data) + file.write(self._seal(data, place)))
            head = np.cumsum(sizes).astype("<u4").tobytes() + extremes.astype("<f8").tobytes()
            file.seek(0)
            file.write(head + self._seal(head, _HEAD_PLACE))

    def is_whole(self, size: int | None) -> bool:
        """Whether the file, which has this size, ends where its head says."""
        if size is None or size < self._head_bytes:
            return False
        try:
            return storage.read(self.path, 4 * self._pieces, 4) == struct.pack("<I", size % 2**32)
        except FileNotFoundError:
            return False

    def head(self) -> Head:
        if self._head is None:
            [data] = self._read([_HEAD_PLACE], np.array([0]), np.array([self._head_bytes]))
            edges = np.frombuffer(data, "<u4", self._pieces + 1)
            extremes = np.frombuffer(data, "<f8", offset=edges.nbytes).reshape(-1, 2)
            self._head = Head(edges, extremes)
        return self._head

    def rows(self, windows: Ints) -> Array:
        """The (windows, tracks, bins) of some of its windows, which should be in order."""
        edges, places = self.head().edges, np.append(_PALETTES_PLACE, _FIRST_ROW_PLACE + windows)
        starts, ends = edges[places].astype(np.int64), edges[places + 1].astype(np.int64)
        palettes, *rows = self._read(places.tolist(), starts, ends)
        return _unpacked(palettes, rows, self._tracks)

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
