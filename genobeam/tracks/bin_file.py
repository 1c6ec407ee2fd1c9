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
from genobeam.kernels import kernel
from genobeam.storage import cache, open_ranges
from genobeam.tracks.arithmetic import FLOAT16_MAX, FLOAT16_TINY
from genobeam.tracks.binning import Binned

_SEAL_BYTES = 4
_HEAD_PLACE, _EXTREMES_PLACE, _PALETTES_PLACE, _FIRST_ROW_PLACE = -1, 0, 1, 2
# Short matches among ranks are mostly chance, and cost more time than they save bytes.
_SETTINGS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=10)
_TILE_BINS = 128
"""So few bins are transposed at once that they stay in the processor's cache."""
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
        """Writes the file."""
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
    _, *rows = _packed(np.ascontiguousarray(sample))
    overhead = (4 + _SEAL_BYTES) / (sample.itemsize * sample.shape[2] * tracks)
    return float(sum(map(len, rows)) / sample.nbytes + overhead)


def _packed(values: Array) -> Iterator[bytes]:
    """Yields the palettes and then each row, compressed."""
    compress = zstandard.ZstdCompressor(compression_params=_SETTINGS).compress
    if values.dtype == np.float32:
        yield b""
        yield from (compress(row.view(np.uint8).reshape(-1, 4).T.tobytes()) for row in values)
        return
    bits = values.view(np.uint16)
    ranks = np.zeros((bits.shape[1], 1 << 16), np.uint16)
    _mark(bits, ranks)
    palettes = [np.flatnonzero(seen != 0) for seen in ranks]
    for own, palette in zip(ranks, palettes, strict=True):
        own[palette] = np.arange(len(palette))
    sizes = np.array([len(palette) for palette in palettes], "<u4")
    steps = np.diff(np.concatenate(palettes), prepend=0).astype("<u2")
    yield compress(sizes.tobytes() + steps.tobytes())
    planes = np.empty((2, *bits.shape[1:]), np.uint8)
    for row in bits:
        _rank(row, ranks, planes)
        yield compress(planes.data)


def _unpacked(palettes: bytes, rows: list[bytes], tracks: int) -> Array:
    decompress = zstandard.ZstdDecompressor().decompress
    if not palettes:
        planes = np.frombuffer(b"".join(map(decompress, rows)), np.uint8)
        in_order = np.stack(list(planes.reshape(len(rows), 4, tracks, -1).swapaxes(0, 1)), -1)
        return np.asarray(in_order.view(np.float32)[..., 0])
    listed = decompress(palettes)
    sizes = np.frombuffer(listed, "<u4", tracks).astype(np.int64)
    values = np.cumsum(np.frombuffer(listed, "<u2", offset=4 * tracks), dtype=np.uint16)
    bins = zstandard.frame_content_size(rows[0]) // (2 * tracks)
    bits = np.empty((len(rows), bins, tracks), np.uint16)
    for row, own in zip(rows, bits, strict=True):
        planes = np.frombuffer(decompress(row), np.uint8).reshape(2, tracks, bins)
        _look_up(planes, values, sizes, own)
    return np.asarray(bits.view(np.float16).swapaxes(1, 2))


@kernel
def _mark(bits: Array, seen: Array) -> None:
    """Marks the values that each track has in (windows, tracks, bins)."""
    for track in range(bits.shape[1]):
        for window in range(bits.shape[0]):
            for at in range(bits.shape[2]):
                seen[track, bits[window, track, at]] = 1


@kernel
def _rank(bits: Array, ranks: Array, planes: Array) -> None:
    """Writes the low and the high bytes of the ranks of (tracks, bins)."""
    for track in range(bits.shape[0]):
        for at in range(bits.shape[1]):
            rank = ranks[track, bits[track, at]]
            planes[0, track, at], planes[1, track, at] = rank & 0xFF, rank >> 8


@kernel
def _look_up(planes: Array, palettes: Array, sizes: Ints, bits: Array) -> None:
    """Writes the values of ranks as (bins, tracks), which is how records hold them."""
    for low in range(0, len(bits), _TILE_BINS):
        first = 0
        for track in range(len(sizes)):
            for at in range(np.uint64(low), np.uint64(min(low + _TILE_BINS, len(bits)))):
                rank = np.int64(planes[0, track, at]) | np.int64(planes[1, track, at]) << 8
                bits[at, track] = palettes[np.uint64(first + min(rank, sizes[track] - 1))]
            first += sizes[track]
