"""The cache of binned tracks.

Tracks are grouped into blocks, and windows into parts that are contiguous along the genome. One
task bins one part of one block into one file. A file's rows are in record order, so a shard
reads a single range of it. Each row is (bins, tracks) float16; a last row counts each track's
saturated bins. Every row ends in a CRC32C that covers its place too.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import google_crc32c
import numpy as np
import xxhash

from genobeam import storage
from genobeam.core.arrays import Array, Ints
from genobeam.errors import GenobeamError
from genobeam.inputs.files import InputFile
from genobeam.storage import cache
from genobeam.tracks.binning import Binner, Rules
from genobeam.tracks.formats import open_track
from genobeam.tracks.grid import Grid
from genobeam.tracks.transforms import TrackSpec
from genobeam.version import __version__

_CACHE_VERSION = 3
_BLOCK_TRACKS = 64
_BATCH_BYTES = 32 << 20
_BATCH_BINS = 1 << 20
_TASKS_A_WORKER = 4


class Track(NamedTuple):
    spec: TrackSpec
    file: InputFile

    @property
    def key(self) -> str:
        spec, file = self
        stamp = "" if file.is_hashed_whole else file.modified  # an edit may spare both ends
        return cache.key(file.digest, stamp, spec.sum_stat, spec.scale, spec.clip, spec.clip_soft)


class Block(NamedTuple):
    keys: tuple[str, ...]
    parts: int

    @property
    def name(self) -> str:
        return cache.key(*self)


class _Use(NamedTuple):
    """Columns `source` of a block are the dataset's tracks `target`."""

    block: Block
    source: Array | slice
    target: Array | slice


@dataclass
class TrackStore:
    """Targets for the windows of one plan, given in record order by their labelled spans."""

    grid: Grid
    rules: Rules
    tracks: Sequence[Track]
    contig: Ints
    start: Ints
    root: str
    drafts: str | None = None
    """Where this run's unfinished files go, so that the next run can clear them."""
    uses: list[_Use] = field(default_factory=list)
    tasks: list[tuple[Block, int]] = field(default_factory=list)
    """The files that are still to be made."""
    _slots: dict[int, Ints] = field(default_factory=dict)

    @cached_property
    def folder(self) -> str:
        grid = self.grid
        masks = (grid.blacklist, grid.unmappable)[: 1 + (self.rules.unmappable_clip < 1)]
        arrays = [self.contig, self.start, grid.contigs.lengths]
        arrays += [edges for mask in masks for edges in (mask.starts, mask.ends)]
        digests = [xxhash.xxh3_128_hexdigest(array.astype(np.int64).tobytes()) for array in arrays]
        options = (grid.contigs.names, grid.bins, grid.width, astuple(self.rules))
        return storage.join(self.root, cache.key(_CACHE_VERSION, __version__, digests, options))

    def schedule(self, workers: int) -> None:
        """Finds what the cache holds, and divides the rest into even tasks. Writes nothing."""
        files = storage.listing(self.folder)
        wanted, blocks = dict.fromkeys(self._keys), []
        for block in self._cached_blocks(files):
            missing = self._missing_parts(block, files)
            if (all if missing else any)(key in wanted for key in block.keys):
                blocks.append(block)
                wanted = {key: None for key in wanted if key not in block.keys}
        if new := list(wanted):
            count = math.ceil(len(new) / _BLOCK_TRACKS)
            parts = min(_even_parts(count, workers), len(self.start))
            edges = [len(new) * k // count for k in range(count + 1)]
            blocks += [Block(tuple(new[edges[k] : edges[k + 1]]), parts) for k in range(count)]
        self.tasks = [(b, part) for b in blocks for part in self._missing_parts(b, files)]
        self.uses = self._uses(blocks)

    def task_size(self, task: int) -> int:
        """Tracks times windows."""
        block, part = self.tasks[task]
        return len(block.keys) * len(self._part(block, part))

    def bytes_to_write(self) -> int:
        return sum(map(self.task_size, range(len(self.tasks)))) * self.grid.bins * 2

    def run(self, task: int, advance: Callable[[int], None]) -> None:
        block, part = self.tasks[task]
        if task == 0 or self.tasks[task - 1][0] != block:
            listed = storage.join(self.folder, f"{block.name}.json")
            storage.write(listed, json.dumps(block).encode())
        tracks = [self._by_key[key] for key in block.keys]
        ranks, row_size = self._part(block, part), self._row_size(block)
        windows, slots = self._genome_order[ranks.start : ranks.stop], self._slots_of(block)
        step = max(1, min(_BATCH_BYTES // row_size, _BATCH_BINS // self.grid.bins))
        saturated = np.zeros(len(tracks), "<i8")
        path = self._path(block, part)
        with storage.publish(path, self.drafts) as file:
            for at in range(0, len(windows), step):
                batch = windows[at : at + step]
                binner = Binner(self.grid, self.rules, self.contig[batch], self.start[batch])
                values = np.empty((len(batch), len(tracks), self.grid.bins), np.float16)
                for column, track in enumerate(tracks):
                    with open_track(track.file, self.grid.contigs) as opened:
                        values[:, column], count = binner.bin(opened, track.spec)
                    saturated[column] += count
                    advance(len(batch))
                for slot, row in zip(slots[batch].tolist(), values, strict=True):
                    data, offset = row.T.tobytes(), (slot - ranks.start) * row_size
                    file.seek(offset)
                    file.write(data + _seal(data, path, offset))
            data, offset = saturated.tobytes(), len(windows) * row_size
            file.seek(offset)
            file.write(data + _seal(data, path, offset))
            for track in tracks:
                track.file.check_unchanged()

    def read(self, first: int, count: int) -> Array:
        """The (count, bins, tracks) targets of consecutive records, on the forward strand."""
        targets = np.empty((count, self.grid.bins, len(self.tracks)), np.float16)
        for block, source, target in self.uses:
            slots, size = self._slots_of(block)[first : first + count], self._row_size(block)
            parts = ((slots + 1) * block.parts - 1) // len(self.start)
            for part in np.unique(parts).tolist():
                rows, path = np.flatnonzero(parts == part), self._path(block, part)
                offset = (int(slots[rows[0]]) - self._part(block, part).start) * size
                found = _read_rows(path, offset, size, len(rows))
                for row, data in zip(rows.tolist(), found, strict=True):
                    values = np.frombuffer(data, np.float16).reshape(self.grid.bins, -1)
                    targets[row][:, target] = values[:, source]
        return targets

    def saturated(self) -> list[int]:
        """For each track, how many bins were beyond float16's range."""
        counts = np.zeros(len(self.tracks), np.int64)
        for block, source, target in self.uses:
            for part in range(block.parts):
                offset = len(self._part(block, part)) * self._row_size(block)
                [data] = _read_rows(self._path(block, part), offset, 8 * len(block.keys) + 4, 1)
                counts[target] += np.frombuffer(data, "<i8")[source]
        return list(counts.tolist())

    @cached_property
    def _keys(self) -> list[str]:
        return [track.key for track in self.tracks]

    @cached_property
    def _by_key(self) -> dict[str, Track]:
        return dict(zip(self._keys, self.tracks, strict=True))

    @cached_property
    def _genome_order(self) -> Ints:
        return np.lexsort((self.start, self.contig))

    def _slots_of(self, block: Block) -> Ints:
        """Each record's row, were the block's files laid end to end."""
        if block.parts not in self._slots:
            count = len(self.start)
            part = np.empty(count, np.int64)
            part[self._genome_order] = ((np.arange(count) + 1) * block.parts - 1) // count
            self._slots[block.parts] = np.argsort(np.argsort(part, kind="stable"))
        return self._slots[block.parts]

    def _part(self, block: Block, part: int) -> range:
        count = len(self.start)
        return range(count * part // block.parts, count * (part + 1) // block.parts)

    def _row_size(self, block: Block) -> int:
        return self.grid.bins * len(block.keys) * 2 + 4

    def _path(self, block: Block, part: int) -> str:
        return storage.join(self.folder, f"{block.name}-{part}.f16")

    def _missing_parts(self, block: Block, files: dict[str, int]) -> list[int]:
        name, row_size = block.name, self._row_size(block)
        return [
            part
            for part in range(block.parts)
            if files.get(f"{name}-{part}.f16")
            != len(self._part(block, part)) * row_size + 8 * len(block.keys) + 4
        ]

    def _cached_blocks(self, files: dict[str, int]) -> list[Block]:
        """The most nearly complete first."""
        blocks = []
        for name in sorted(name for name in files if name.endswith(".json")):
            try:
                keys, parts = json.loads(storage.read(storage.join(self.folder, name)))
                block = Block(tuple(keys), int(parts))
            except (OSError, ValueError, TypeError):
                continue
            blocks += [block] * (name == f"{block.name}.json")
        return sorted(blocks, key=lambda b: len(self._missing_parts(b, files)) / b.parts)

    def _uses(self, blocks: list[Block]) -> list[_Use]:
        places = {key: (b, at) for b in reversed(blocks) for at, key in enumerate(b.keys)}
        columns: dict[Block, list[tuple[int, int]]] = {}
        for target, key in enumerate(self._keys):
            block, source = places[key]
            columns.setdefault(block, []).append((source, target))
        return [_Use(block, *map(_as_slice, np.array(pairs).T)) for block, pairs in columns.items()]


def _as_slice(indexes: Array) -> Array | slice:
    """A slice where that selects the same, since it copies several times faster."""
    return slice(indexes[0], indexes[-1] + 1) if (np.diff(indexes) == 1).all() else indexes


def _even_parts(blocks: int, workers: int) -> int:
    """Parts a block, so that each worker gets a few tasks and as near the same number as can be."""
    least = math.ceil(_TASKS_A_WORKER * workers / blocks)
    if blocks >= 8 * _TASKS_A_WORKER * workers:
        return least
    return min(range(least, 2 * least + 1), key=lambda parts: -blocks * parts % workers / parts)


def _seal(data: bytes, path: str, offset: int) -> bytes:
    return struct.pack("<I", google_crc32c.extend((_seed(path) + offset) % 2**32, data))


@lru_cache(maxsize=16)
def _seed(path: str) -> int:
    return xxhash.xxh32_intdigest("/".join(path.split("/")[-2:]).encode())


def _read_rows(path: str, offset: int, size: int, count: int) -> Iterator[bytes]:
    try:
        data = storage.read(path, offset, size * count)
    except FileNotFoundError:
        raise GenobeamError(f"{path} has left the cache. Run the command again.") from None
    for at in range(0, size * count, size):
        row = data[at : at + size - 4]
        if _seal(row, path, offset + at) != data[at + size - 4 : at + size]:
            storage.remove(path)
            raise GenobeamError(f"{path} was damaged, and is now removed. Run the command again.")
        yield row
