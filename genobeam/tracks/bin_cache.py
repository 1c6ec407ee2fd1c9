"""The cache of binned tracks.

Tracks are grouped into blocks, and windows into parts that are contiguous along the genome. One
task bins one part of one block into one file, and opens each of the block's track files once.
Rows are in the genome's order, so the same windows in any order or split share their files.

Only when all are binned is it known whether float16 holds them. If not, they are binned again.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import google_crc32c
import numpy as np
import xxhash
import zstandard

from genobeam import storage
from genobeam.arrays import Array, Ints
from genobeam.storage import cache, open_ranges
from genobeam.storage.threads import in_threads
from genobeam.tracks.binning import TrackWindows, bin_windows, sharing_a_file
from genobeam.tracks.spec import Track
from genobeam.version import __version__

_SEAL_BYTES = 4
_HEAD_PLACE, _PALETTES_PLACE = -1, 0
_FIRST_ROW_PLACE = 1
# Short matches among ranks are mostly chance, and cost more time than they save bytes.
_SETTINGS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=10)

_CACHE_VERSION = 6
_BLOCK_TRACKS = 64
_PART_BYTES = 384 << 20
"""A task holds its part in memory."""
_PART_BINS = 12 << 20
_TASKS_A_WORKER = 2
_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Its multiples, less their whole parts, are evenly spread however many there are."""


@dataclass(frozen=True)
class TrackBlock:
    """Tracks that are stored together, in one file for each part of the windows."""

    keys: tuple[str, ...]
    parts: int
    dtype: str

    @cached_property
    def name(self) -> str:
        """The start of its files' names."""
        return cache.key(self.keys, self.parts, self.dtype)


class _Use(NamedTuple):
    """Columns `source` of a block are the dataset's tracks `target`."""

    block: TrackBlock
    source: Array | slice
    target: Array | slice


@dataclass(frozen=True, eq=False)
class BinCache(TrackWindows):
    """The targets of a plan's windows, which are in record order, and the files that hold them.

    It has no files until it is `placed`.
    """

    root: str
    """--scratch, or the cache's own folder for tracks."""
    drafts: str | None = None
    """Where this run's unfinished files go, so that the next run can clear them."""
    stored_share: float = 1.0
    """How small compression is expected to make the bins."""
    uses: list[_Use] = field(default_factory=list)
    tasks: list[tuple[TrackBlock, int]] = field(default_factory=list)
    """The files that were missing when it was placed."""
    _unassigned: list[int] = field(default_factory=list)
    """The tasks that no runner deals out, so that `catch_up` must do them."""

    def placed(self, workers: int, out: str | None = None, root: str | None = None) -> Self:
        """Returns a copy that knows which files exist, and has a task for each of the others.

        Args:
            workers: How many will share the tasks.
            out: The output that this run has claimed. The drafts of an earlier run for it are
                then removed, and the cache makes room. Without it, nothing is written.
            root: Stands in for `root`.
        """
        root = root or self.root
        drafts = storage.join(root, "drafts", cache.key(out)) if out else None
        share = _stored_share(self.sample, len(self.tracks))
        placed = replace(self, root=root, drafts=drafts, stored_share=share, uses=[], tasks=[])
        is_in_cache = root == cache.path("tracks")
        if drafts:
            storage.remove_tree(drafts)
            if is_in_cache:
                cache.keep(placed.folder)
        placed._schedule(workers)
        if drafts and is_in_cache:
            cache.trim(reserve=placed.bytes_to_write())
        return placed

    @cached_property
    def folder(self) -> str:
        """The folder for these windows and rules, whatever the tracks."""
        grid, order = self.grid, self._genome_order
        masks = [grid.blacklist]
        if self.rules.unmappable_clip < 1:
            masks.append(grid.unmappable)
        arrays = [self.contig[order], self.start[order], grid.contigs.lengths]
        arrays += [edges for mask in masks for edges in (mask.starts, mask.ends)]
        digests = [xxhash.xxh3_128_hexdigest(array.astype(np.int64).tobytes()) for array in arrays]
        names = grid.contigs.names, sorted(grid.contigs.aliases.items())
        options = (names, grid.bins, grid.width, astuple(self.rules.widened()))  # for both dtypes
        return storage.join(self.root, cache.key(_CACHE_VERSION, __version__, digests, options))

    def task_size(self, task: int) -> int:
        """Returns a task's tracks times its windows."""
        block, part = self.tasks[task]
        return len(block.keys) * len(self._part(block, part))

    def bytes_to_write(self) -> int:
        """Returns about how many bytes all the tasks will write."""
        bins = sum(map(self.task_size, range(len(self.tasks)))) * self.grid.bins
        return math.ceil(self.itemsize * bins * self.stored_share)

    def run(self, task: int, advance: Callable[[int], None]) -> None:
        """Does one task: bins a block of tracks over a part of the windows, into a file."""
        block, part = self.tasks[task]
        if task == 0 or self.tasks[task - 1][0] != block:
            listed = storage.join(self.folder, f"{block.name}.json")
            storage.write(listed, json.dumps(astuple(block)).encode())
        tracks, ranks = [self._by_key[key] for key in block.keys], self._part(block, part)
        windows = self._genome_order[ranks.start : ranks.stop]
        own = TrackWindows(self.grid, self.rules, tracks, self.contig[windows], self.start[windows])
        values, *extremes = bin_windows(own, advance)
        self._file(block, part).write(values, np.column_stack(extremes), self.drafts)

    def widened(self) -> Self:
        """Returns the same in float32, for tracks that were binned and do not fit float16."""
        blocks = [
            TrackBlock(
                tuple(key for key in block.keys if key in self._by_key),
                min(2 * block.parts, len(self.start)),
                "float32",
            )
            for block, _, _ in self.uses
        ]
        tasks = [(block, part) for block in blocks for part in range(block.parts)]
        rules, uses = self.rules.widened(), self._uses(blocks)
        return replace(self, rules=rules, uses=uses, tasks=tasks, _unassigned=[*range(len(tasks))])

    def catch_up(self, shard: int) -> None:
        """Makes the files that a widened cache lacks.

        Each shard starts at another place and skips what it finds, so that they share the work.
        """
        first = int(shard * _GOLDEN_RATIO % 1 * len(self._unassigned))
        for task in self._unassigned[first:] + self._unassigned[:first]:
            file = self._file(*self.tasks[task])
            if not ((found := storage.stat(file.path)) and file.is_whole(found.size)):
                self.run(task, lambda done: None)
        self._unassigned.clear()

    def read(self, first: int, count: int) -> Array:
        """Returns the (count, bins, tracks) of consecutive records, on the forward strand."""
        targets = np.empty((count, self.grid.bins, len(self.tracks)), self.rules.dtype)
        records = np.argsort(self._ranks[first : first + count])
        ranks = self._ranks[first + records]
        for block, source, target in self.uses:
            parts = ((ranks + 1) * block.parts - 1) // len(self.start)
            for part in np.unique(parts).tolist():
                here = parts == part
                rows = self._file(block, part).rows(ranks[here] - self._part(block, part).start)
                for record, row in zip(records[here].tolist(), rows, strict=True):
                    targets[record][:, target] = row[source].T
        return targets

    def extremes(self) -> tuple[Array, Ints]:
        """Returns each track's peak and its count of saturated bins, once all are binned."""
        peaks, saturated = np.zeros(len(self.tracks)), np.zeros(len(self.tracks), np.int64)
        for block, source, target in self.uses:
            files = [self._file(block, part) for part in range(block.parts)]
            found = np.array([each[source] for _, each in in_threads(PartFile.head, files)])
            peaks[target], saturated[target] = found[..., 0].max(axis=0), found[..., 1].sum(axis=0)
        return peaks, saturated

    @cached_property
    def _keys(self) -> list[str]:
        return [track.key for track in self.tracks]

    @cached_property
    def _by_key(self) -> dict[str, Track]:
        return dict(zip(self._keys, self.tracks, strict=True))

    @cached_property
    def _genome_order(self) -> Ints:
        return np.lexsort((self.start, self.contig))

    @cached_property
    def _ranks(self) -> Ints:
        """Each record's place along the genome."""
        return np.argsort(self._genome_order)

    def _part(self, block: TrackBlock, part: int) -> range:
        count = len(self.start)
        return range(count * part // block.parts, count * (part + 1) // block.parts)

    @cached_property
    def _files(self) -> dict[tuple[str, int], "PartFile"]:
        return {}

    def _file(self, block: TrackBlock, part: int) -> "PartFile":
        """Returns a part's file, as the same object each time, since that keeps its head."""
        if (block.name, part) not in self._files:
            path = storage.join(self.folder, f"{block.name}-{part}.f{8 * self.itemsize}")
            file = PartFile(path, len(self._part(block, part)), len(block.keys))
            self._files[block.name, part] = file
        return self._files[block.name, part]

    def _schedule(self, workers: int) -> None:
        """Fills in a new copy's `uses` and `tasks`, from the files that exist."""
        files = storage.listing(self.folder)
        wanted, blocks = set(self._keys), []
        for block, missing in self._cached_blocks(files):
            if wanted.issuperset(block.keys) if missing else wanted.intersection(block.keys):
                blocks.append(block)
                self.tasks.extend((block, part) for part in missing)
                wanted.difference_update(block.keys)
        for block in self._new_blocks(wanted, workers):
            blocks.append(block)
            self.tasks.extend((block, part) for part in range(block.parts))
        self.uses.extend(self._uses(blocks))

    def _cached_blocks(self, files: dict[str, int]) -> list[tuple[TrackBlock, list[int]]]:
        """Returns the blocks with a wanted track and their missing parts, the fullest first."""
        blocks = []
        for name in sorted(name for name in files if name.endswith(".json")):
            try:
                keys, parts, dtype = json.loads(storage.read(storage.join(self.folder, name)))
                block = TrackBlock(tuple(keys), int(parts), dtype)
            except (OSError, ValueError, TypeError):
                continue
            is_usable = name == f"{block.name}.json" and dtype == self.rules.dtype
            if is_usable and any(key in self._by_key for key in block.keys):
                blocks.append((block, self._missing_parts(block, files)))
        return sorted(blocks, key=lambda found: len(found[1]) / found[0].parts)

    def _missing_parts(self, block: TrackBlock, files: dict[str, int]) -> list[int]:
        parts = [self._file(block, part) for part in range(block.parts)]
        whole = in_threads(lambda file: file.is_whole(files.get(file.path.split("/")[-1])), parts)
        return [part for part, is_whole in enumerate(whole) if not is_whole]

    def _new_blocks(self, wanted: set[str], workers: int) -> list[TrackBlock]:
        keys = [key for key in self._by_key if key in wanted]
        if not keys:
            return []
        groups = sharing_a_file([self._by_key[key] for key in keys])
        if len(keys) > _BLOCK_TRACKS:  # so that the rows of one file fall in one block
            keys = [keys[at] for group in groups for at in group]
        count = math.ceil(len(keys) / _BLOCK_TRACKS)
        bins = min(_PART_BINS, _PART_BYTES // (self.itemsize * math.ceil(len(keys) / count)))
        fewest = math.ceil(len(self.start) / max(1, bins // self.grid.bins))
        parts = min(_even_parts(count, workers, fewest), len(self.start))
        edges = [len(keys) * k // count for k in range(count + 1)]
        return [TrackBlock(tuple(keys[a:b]), parts, self.rules.dtype) for a, b in pairwise(edges)]

    def _uses(self, blocks: list[TrackBlock]) -> list[_Use]:
        places = {key: (b, at) for b in reversed(blocks) for at, key in enumerate(b.keys)}
        columns: dict[TrackBlock, list[tuple[int, int]]] = {}
        for target, key in enumerate(self._keys):
            block, source = places[key]
            columns.setdefault(block, []).append((source, target))
        return [_Use(block, *map(_as_slice, np.array(pairs).T)) for block, pairs in columns.items()]


def _as_slice(indexes: Array) -> Array | slice:
    """Returns a slice where that selects the same, since it copies several times faster."""
    return slice(indexes[0], indexes[-1] + 1) if (np.diff(indexes) == 1).all() else indexes


def _even_parts(blocks: int, workers: int, fewest: int) -> int:
    """Returns the parts of a block that give each worker a few tasks, as evenly as can be."""
    least = max(math.ceil(_TASKS_A_WORKER * workers / blocks), fewest)
    if blocks * fewest >= 8 * _TASKS_A_WORKER * workers:
        return least
    return min(range(least, 2 * least + 1), key=lambda parts: -blocks * parts % workers / parts)


class PartFile:
    """The file of one block of tracks over one part of the windows.

    It has a head, the palettes, and a row for each window. The head says where each of the others
    starts, and has each track's extremes. A track's palette is its distinct values, and a row gives
    each bin's rank there: all the low bytes, then all the high ones. Coverage has few distinct
    values, so its ranks compress far better than its float16 bytes do. A file of float32 has no
    palettes, and its rows hold the bins' own bytes in the same way.

    Each piece ends in a CRC32C that covers its place too.
    """

    def __init__(self, path: str, windows: int, tracks: int) -> None:
        self.path, self._pieces, self._tracks = path, _FIRST_ROW_PLACE + windows, tracks
        self._seed = xxhash.xxh32_intdigest("/".join(path.split("/")[-2:]).encode())
        self._head_bytes = 4 * (self._pieces + 1) + 16 * tracks + _SEAL_BYTES
        self._head: tuple[Array, Array] | None = None

    def write(self, values: Array, extremes: Array, drafts: str | None) -> None:
        """Writes (windows, tracks, bins), and overwrites them in doing so."""
        sizes = [self._head_bytes]
        with storage.publish(self.path, drafts) as file:
            file.seek(self._head_bytes)
            for place, data in enumerate(_packed(values)):
                sizes.append(file.write(data) + file.write(self._seal(data, place)))
            head = np.cumsum(sizes).astype("<u4").tobytes() + extremes.astype("<f8").tobytes()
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

    def head(self) -> tuple[Array, Array]:
        """Returns where the pieces start and end, and each track's peak and saturated bins."""
        if self._head is None:
            [data] = self._read([_HEAD_PLACE], np.array([0]), np.array([self._head_bytes]))
            edges = np.frombuffer(data, "<u4", self._pieces + 1)
            extremes = np.frombuffer(data, "<f8", offset=edges.nbytes).reshape(-1, 2)
            self._head = edges, extremes
        return self._head

    def rows(self, windows: Ints) -> Array:
        """Returns the (windows, tracks, bins) of some of its windows, given in order."""
        (edges, _), places = self.head(), np.append(_PALETTES_PLACE, _FIRST_ROW_PLACE + windows)
        starts, ends = edges[places].astype(np.int64), edges[places + 1].astype(np.int64)
        palettes, *rows = self._read(places.tolist(), starts, ends)
        return _unpacked(palettes, rows, self._tracks)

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


def _stored_share(sample: Array, tracks: int) -> float:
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
