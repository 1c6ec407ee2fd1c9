"""The cache of binned tracks.

Tracks are grouped into blocks, and windows into parts that are contiguous along the genome. One
task bins one part of one block into one file, and opens each of the block's track files once.
Rows are in the genome's order, so the same windows in any order or split share their files.

Only when all are binned is it known whether float16 holds them. If not, they are binned again.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash

from genobeam import storage
from genobeam.core.arrays import Array, Ints
from genobeam.core.threads import in_threads
from genobeam.storage import cache
from genobeam.tracks.binning import Binner, Rules
from genobeam.tracks.formats import open_track
from genobeam.tracks.grid import Grid
from genobeam.tracks.part_file import PartFile
from genobeam.tracks.track import Track
from genobeam.version import __version__

_CACHE_VERSION = 6
_BLOCK_TRACKS = 64
_PART_BYTES = 384 << 20
"""A task holds its part in memory."""
_PART_BINS = 12 << 20
_TASKS_A_WORKER = 2
_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Its multiples, less their whole parts, are evenly spread however many there are."""


@dataclass(frozen=True)
class Block:
    keys: tuple[str, ...]
    parts: int
    dtype: str

    @cached_property
    def name(self) -> str:
        return cache.key(self.keys, self.parts, self.dtype)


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
    stored_share: float = 1.0
    """How small compression is expected to make the bins."""
    uses: list[_Use] = field(default_factory=list)
    tasks: list[tuple[Block, int]] = field(default_factory=list)
    """The files that are still to be made."""
    hashes: Any = None
    """Deep validation's `TargetHashes`, where it has worked out those of all records at once."""
    _is_deferred: bool = False
    """No runner deals out its tasks, so `catch_up` does them."""
    _files: dict[tuple[str, int], PartFile] = field(default_factory=dict)

    @cached_property
    def folder(self) -> str:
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

    @property
    def itemsize(self) -> int:
        return np.dtype(self.rules.dtype).itemsize

    def schedule(self, workers: int) -> None:
        """Finds what the cache holds, and divides the rest into even tasks. Writes nothing."""
        files = storage.listing(self.folder)
        wanted, blocks, self.tasks = set(self._keys), [], []
        for block, missing in self._cached_blocks(files):
            if wanted.issuperset(block.keys) if missing else wanted.intersection(block.keys):
                blocks.append(block)
                self.tasks += [(block, part) for part in missing]
                wanted.difference_update(block.keys)
        for block in self._new_blocks(wanted, workers):
            blocks.append(block)
            self.tasks += [(block, part) for part in range(block.parts)]
        self.uses = self._uses(blocks)

    def task_size(self, task: int) -> int:
        """Tracks times windows."""
        block, part = self.tasks[task]
        return len(block.keys) * len(self._part(block, part))

    def bytes_to_write(self) -> int:
        bins = sum(map(self.task_size, range(len(self.tasks)))) * self.grid.bins
        return math.ceil(self.itemsize * bins * self.stored_share)

    def run(self, task: int, advance: Callable[[int], None]) -> None:
        block, part = self.tasks[task]
        if task == 0 or self.tasks[task - 1][0] != block:
            listed = storage.join(self.folder, f"{block.name}.json")
            storage.write(listed, json.dumps(astuple(block)).encode())
        tracks, ranks = [self._by_key[key] for key in block.keys], self._part(block, part)
        windows = self._genome_order[ranks.start : ranks.stop]
        binner = Binner(self.grid, self.rules, self.contig[windows], self.start[windows])
        values = np.empty((len(windows), len(tracks), self.grid.bins), self.rules.dtype)
        extremes = np.zeros((len(tracks), 2))
        with ExitStack() as watched:
            for columns in _sharing_a_file(tracks):
                watched.enter_context(tracks[columns[0]].file.held_still())
                with open_track(tracks[columns[0]], self.grid.contigs) as opened:
                    binned = binner.bin_each(opened, [tracks[column].spec for column in columns])
                    for column in columns:
                        values[:, column], extremes[column] = next(binned)
                        advance(len(windows))
        self._file(block, part).write(values, extremes, self.drafts)

    def widened(self) -> Self:
        """The same in float32, for a store whose tracks are binned and do not fit float16."""
        blocks = [
            Block(
                tuple(key for key in block.keys if key in self._by_key),
                min(2 * block.parts, len(self.start)),
                "float32",
            )
            for block, _, _ in self.uses
        ]
        tasks = [(block, part) for block in blocks for part in range(block.parts)]
        rules, uses = self.rules.widened(), self._uses(blocks)
        return replace(self, rules=rules, uses=uses, tasks=tasks, _is_deferred=True)

    def catch_up(self, shard: int) -> None:
        """Makes the files that a widened store lacks.

        Each shard starts at another place and skips what it finds, so that they share the work.
        """
        if not self._is_deferred:
            return
        first = int(shard * _GOLDEN_RATIO % 1 * len(self.tasks))
        for task in [*range(first, len(self.tasks)), *range(first)]:
            file = self._file(*self.tasks[task])
            if not ((found := storage.stat(file.path)) and file.is_whole(found.size)):
                self.run(task, lambda done: None)
        self._is_deferred = False

    def read(self, first: int, count: int) -> Array:
        """The (count, bins, tracks) targets of consecutive records, on the forward strand."""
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
        """Of each track, once all are binned: its peak, and how many of its bins saturated."""
        peaks, saturated = np.zeros(len(self.tracks)), np.zeros(len(self.tracks), np.int64)
        for block, source, target in self.uses:
            files = [self._file(block, part) for part in range(block.parts)]
            found = np.array([head.extremes[source] for head in in_threads(PartFile.head, files)])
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

    def _part(self, block: Block, part: int) -> range:
        count = len(self.start)
        return range(count * part // block.parts, count * (part + 1) // block.parts)

    def _file(self, block: Block, part: int) -> PartFile:
        """The same object each time, since it keeps the file's head."""
        if (block.name, part) not in self._files:
            path = storage.join(self.folder, f"{block.name}-{part}.f{8 * self.itemsize}")
            file = PartFile(path, len(self._part(block, part)), len(block.keys))
            self._files[block.name, part] = file
        return self._files[block.name, part]

    def _cached_blocks(self, files: dict[str, int]) -> list[tuple[Block, list[int]]]:
        """Those with a wanted track, with their missing parts. The most nearly complete first."""
        blocks = []
        for name in sorted(name for name in files if name.endswith(".json")):
            try:
                keys, parts, dtype = json.loads(storage.read(storage.join(self.folder, name)))
                block = Block(tuple(keys), int(parts), dtype)
            except (OSError, ValueError, TypeError):
                continue
            is_usable = name == f"{block.name}.json" and dtype == self.rules.dtype
            if is_usable and any(key in self._by_key for key in block.keys):
                blocks.append((block, self._missing_parts(block, files)))
        return sorted(blocks, key=lambda found: len(found[1]) / found[0].parts)

    def _missing_parts(self, block: Block, files: dict[str, int]) -> list[int]:
        parts = [self._file(block, part) for part in range(block.parts)]
        whole = in_threads(lambda file: file.is_whole(files.get(file.path.split("/")[-1])), parts)
        return [part for part, is_whole in enumerate(whole) if not is_whole]

    def _new_blocks(self, wanted: set[str], workers: int) -> list[Block]:
        keys = [key for key in self._by_key if key in wanted]
        if not keys:
            return []
        groups = _sharing_a_file([self._by_key[key] for key in keys])
        if len(keys) > _BLOCK_TRACKS:  # so that the rows of one file fall in one block
            keys = [keys[at] for group in groups for at in group]
        count = math.ceil(len(keys) / _BLOCK_TRACKS)
        bins = min(_PART_BINS, _PART_BYTES // (self.itemsize * math.ceil(len(keys) / count)))
        fewest = math.ceil(len(self.start) / max(1, bins // self.grid.bins))
        parts = min(_even_parts(count, workers, fewest), len(self.start))
        edges = [len(keys) * k // count for k in range(count + 1)]
        return [Block(tuple(keys[a:b]), parts, self.rules.dtype) for a, b in pairwise(edges)]

    def _uses(self, blocks: list[Block]) -> list[_Use]:
        places = {key: (b, at) for b in reversed(blocks) for at, key in enumerate(b.keys)}
        columns: dict[Block, list[tuple[int, int]]] = {}
        for target, key in enumerate(self._keys):
            block, source = places[key]
            columns.setdefault(block, []).append((source, target))
        return [_Use(block, *map(_as_slice, np.array(pairs).T)) for block, pairs in columns.items()]


def _sharing_a_file(tracks: Sequence[Track]) -> list[list[int]]:
    """The tracks' positions, in groups that one reading serves."""
    groups = defaultdict(list)
    for at, track in enumerate(tracks):
        groups[track.reading].append(at)
    return list(groups.values())


def _as_slice(indexes: Array) -> Array | slice:
    """A slice where that selects the same, since it copies several times faster."""
    return slice(indexes[0], indexes[-1] + 1) if (np.diff(indexes) == 1).all() else indexes


def _even_parts(blocks: int, workers: int, fewest: int) -> int:
    """Parts a block, so that each worker gets a few tasks and as near the same number as can be."""
    least = max(math.ceil(_TASKS_A_WORKER * workers / blocks), fewest)
    if blocks * fewest >= 8 * _TASKS_A_WORKER * workers:
        return least
    return min(range(least, 2 * least + 1), key=lambda parts: -blocks * parts % workers / parts)
