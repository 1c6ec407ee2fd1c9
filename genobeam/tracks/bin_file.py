"""The format of one file of binned tracks."""

import struct
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple, Self

import google_crc32c
import numpy as np
import xxhash
import zstandard

from genobeam import storage
from genobeam.arrays import Array, Ints
from genobeam.storage import cache, open_ranges
from genobeam.tracks.binning import FLOAT16_MAX, FLOAT16_TINY, Binned

_SEAL_BYTES = 4
_HEAD_PLACE, _EXTREMES_PLACE, _PALETTES_PLACE, _FIRST_ROW_PLACE = -1, 0, 1, 2
# Short matches among ranks are mostly chance, and cost more time than they save bytes.
_SETTINGS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=10)
_UNUSUAL = np.dtype([("track", "<u4"), ("window", "<u4"), ("peak", "<f8"), ("saturated", "<u4")])


class Extremes(NamedTuple):
    """The peak and the saturated bins of each track in each window.

    A later job may use only some of the windows, and the others must not decide its dtype. A peak
    that float16 holds, however it is rounded, takes one bit and comes back as 1.
    """

    ordinary: Array
    """Packed bits, (tracks, windows), that mark such peaks."""
    unusual: Array
    """A record for each other peak that is not 0."""

    @classmethod
    def of(cls, binned: Binned) -> Self:
        """Returns the extremes of what was binned."""
        peaks = binned.peaks
        ordinary = (peaks >= 2 * FLOAT16_TINY) & (peaks <= FLOAT16_MAX)
        at = np.nonzero(~ordinary & (peaks > 0))
        unusual = np.empty(len(at[0]), _UNUSUAL)
        unusual["track"], unusual["window"] = at
        unusual["peak"], unusual["saturated"] = peaks[at], binned.saturated[at]
        return cls(np.packbits(ordinary, axis=1), unusual)

    def by_window(self, windows: int) -> tuple[Array, Array]:
        """Returns the (tracks, windows) of peaks, and of saturated bins."""
        peaks = np.unpackbits(self.ordinary, axis=1, count=windows).astype(np.float64)
        saturated, at = (
            np.zeros(peaks.shape, np.int32),
            (self.unusual["track"], self.unusual["window"]),
        )
        peaks[at], saturated[at] = self.unusual["peak"], self.unusual["saturated"]
        return peaks, saturated

    def by_track(self, records: Ints) -> tuple[Array, Ints]:
        """Returns each track's peak and saturated bins, given how many records each window has."""
        peaks = np.where((self.ordinary & np.packbits(records > 0)).any(axis=1), 1.0, 0.0)
        saturated = np.zeros(len(peaks), np.int64)
        used = self.unusual[records[self.unusual["window"]] > 0]
        np.maximum.at(peaks, used["track"], used["peak"])
        np.add.at(saturated, used["track"], used["saturated"] * records[used["window"]])
        return peaks, saturated


class PartFile:
    """The file of one block of tracks over one part of the windows.

    It has a head, the `Extremes`, the palettes, and a row for each window. The head says where each
    of the others starts. A track's palette is its distinct values, and a row gives each bin's rank
    there: all the low bytes, then all the high ones. Coverage has few distinct values, so its ranks
    compress far better than its float16 bytes do. A file of float32 has no palettes, and its rows
    hold the bins' own bytes in the same way.

    Each piece ends in a CRC32C that covers its place too.
    """

    def __init__(self, path: str, windows: int, tracks: int) -> None:
        self.path, self.windows, self._tracks = path, windows, tracks
        self._pieces = _FIRST_ROW_PLACE + windows
        self._seed = xxhash.xxh32_intdigest("/".join(path.split("/")[-2:]).encode())
        self._head_bytes = 4 * (self._pieces + 1) + _SEAL_BYTES
        self._edges: Array | None = None

    def write(self, binned: Binned, drafts: str | None) -> None:
        """Writes the file, and overwrites the values in doing so."""
        sizes = [self._head_bytes]
        extremes = zstandard.compress(b"".join(each.tobytes() for each in Extremes.of(binned)), 1)
        with storage.publish(self.path, drafts) as file:
            file.seek(self._head_bytes)
            for place, data in enumerate(chain([extremes], _packed(binned.values))):
                sizes.append(file.write(data) + file.write(self._seal(data, place)))
            head = np.cumsum(sizes).astype("<u4").tobytes()
            file.seek(0)
            file.write(head + self._seal(head, _HEAD_PLACE))

    def is_whole(self, size: int | None) -> bool:
        """Returns whether the file, which has this size, ends where its head says."""
        if size is None or size < self._head_bytes:
            return False
        try:
            return storage.read(self.path, 4 * self._pieces, 4) == struct.pack("<I", size % 2**32)
        except FileNotFoundError:
            return False

    def extremes(self) -> Extremes:
        """Reads the peaks and the counts of saturated bins."""
        data = zstandard.decompress(self._pieces_at(np.array([_EXTREMES_PLACE]))[0])
        bits = np.frombuffer(data, np.uint8, self._tracks * -(-self.windows // 8))
        unusual = np.frombuffer(data[bits.nbytes :], _UNUSUAL)
        return Extremes(bits.reshape(self._tracks, -1), unusual)

    def rows(self, windows: Ints) -> Array:
        """Returns the (windows, tracks, bins) of some of its windows, given in order."""
        palettes, *rows = self._pieces_at(np.append(_PALETTES_PLACE, _FIRST_ROW_PLACE + windows))
        return _unpacked(palettes, rows, self._tracks)

    def _pieces_at(self, places: Ints) -> list[bytes]:
        if self._edges is None:
            [head] = self._read([_HEAD_PLACE], np.array([0]), np.array([self._head_bytes]))
            self._edges = np.frombuffer(head, "<u4")
        starts, ends = (self._edges[at].astype(np.int64) for at in (places, places + 1))
        return self._read(places.tolist(), starts, ends)

    def _read(self, places: list[int], starts: Ints, ends: Ints) -> list[bytes]:
        try:
            with open_ranges(self.path) as read:
                pieces = read(starts, ends)
        except FileNotFoundError:
            raise cache.vanished(self.path) from None
        found = [bytes(piece[:-_SEAL_BYTES]) for piece in pieces]
        for place, data, piece in zip(places, found, pieces, strict=True):
            if self._seal(data, place) != piece[-_SEAL_BYTES:]:
                raise cache.damaged(self.path)
        return found

    def _seal(self, data: bytes, place: int) -> bytes:
        return struct.pack("<I", google_crc32c.extend((self._seed + place) % 2**32, data))


def stored_share(sample: Array, tracks: int) -> float:
    """Returns about how small the files make bins like these (windows, some tracks, bins)."""
    _, *rows = _packed(sample.copy())
    overhead = (4 + _SEAL_BYTES) / (sample.itemsize * sample.shape[2] * tracks)
    return float(sum(map(len, rows)) / sample.nbytes + overhead)


def _packed(values: Array) -> Iterator[bytes]:
    """Yields the palettes and then each row, compressed. It may overwrite `values`."""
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
