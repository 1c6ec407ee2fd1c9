"""The cache of binned tracks.

A job takes what it can from the blocks that earlier jobs left, and makes new blocks of the rest.
A block is some tracks over some windows, cut into parts that are contiguous along the genome. One
task bins one part of one block into one file, and opens each of the block's track files once.
When a job would read too many blocks, its tasks copy them into new ones instead.

Outputs that share a file are cut into the same parts, and one task bins a part of each.

Only when all are binned is it known whether float16 holds them. If not, they are binned again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import xxhash

from genobeam import storage
from genobeam.arrays import Array, Ints
from genobeam.dataset.output import Output
from genobeam.storage import cache
from genobeam.storage.threads import in_threads
from genobeam.tracks import bin_blocks
from genobeam.tracks.bin_blocks import Gap, TrackBlock, Use, cover
from genobeam.tracks.bin_file import PartFile, stored_share
from genobeam.tracks.binning import Binned, TrackWindows, bin_outputs, sharing_a_file
from genobeam.tracks.spec import Track
from genobeam.version import __version__

_CACHE_VERSION = 7
_BLOCK_TRACKS = 64
_MOST_SHARING = 256
"""A block takes up to this many more tracks, so that reads are counted once for all rows."""
_PART_BYTES = 384 << 20
"""A task holds its part in memory."""
_PART_BINS = 12 << 20
_EXTREMES_BYTES = 12
"""What a task holds for each track and window, besides the bins."""
_TASKS_A_WORKER = 2
_FEW_BASES = 1 << 20
"""A worker that adds fewer to what is binned has one task, since each opens all its tracks."""
_MOST_SCATTERED = 16
"""A job reads at most this many times the blocks that it would with an empty cache."""
_START_BITS, _START_BIAS = 38, 1 << 32
"""A window's place is its contig and its start, which may be negative, in one number."""
_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Its multiples, less their whole parts, are evenly spread however many there are."""


class _Layout(NamedTuple):
    """Where a job's bins of one dtype are, or will be."""

    uses: Sequence[Use] = ()
    tasks: Sequence[tuple[TrackBlock, int]] = ()
    found: Sequence[TrackBlock] = ()
    """The blocks of earlier jobs that it reads."""
    copies: bool = False
    """The tasks copy from those, and the shards read only the new blocks."""
    reused: int = 0
    binned: int = 0


@dataclass(frozen=True, eq=False)
class BinCache(TrackWindows):
    """The targets of a plan's windows, which are in record order, and the files that hold them.

    It has no files until it is `placed`.
    """

    root: str
    """--scratch, or the cache's own folder for tracks."""
    series: str | None = None
    """--out as it was given, which is the same for every version."""
    company: Sequence[tuple[int, int]] = ()
    """If it shares a file with another output, the bins and the tracks of each one that does."""
    drafts: str | None = None
    """Where this run's unfinished files go, so that the next run can clear them."""
    stored_share: float = 1.0
    """How small compression is expected to make the bins."""
    _layouts: dict[str, _Layout] = field(default_factory=dict)
    """By dtype. That for float32 is chosen in advance, so that all workers agree on it."""
    _unassigned: list[int] = field(default_factory=list)
    """The tasks that no runner deals out, so that `catch_up` must do them."""

    def placed(self, workers: int, output: Output | None = None, root: str | None = None) -> Self:
        """Returns a copy that knows which files exist, and has a task for each of the others.

        Args:
            workers: How many will share the tasks.
            output: The output that this run has claimed. The drafts of an earlier run for it are
                then removed, and the cache makes room. Without it, nothing is written.
            root: Stands in for `root`.
        """
        root, places = root or self.root, np.unique(self._places())
        stored = bin_blocks.stored_blocks(root, self._rules_key, set(self._by_key), places)
        layouts: dict[str, _Layout] = {
            dtype: self._layout(root, places, stored, dtype, workers)
            for dtype in {self.rules.dtype, "float32"}
        }
        share = stored_share(self.sample, len(self.tracks))
        placed = replace(self, root=root, stored_share=share, _layouts=layouts)
        if output is None:
            return placed
        found = [block for layout in layouts.values() for block in layout.found]
        new = [block for layout in layouts.values() for block, part in layout.tasks if not part]
        if is_in_cache := root == cache.path("tracks"):
            folders = {block.folder for block in found} | {b.folder for b, _ in placed.tasks}
            for folder in folders | {storage.join(root, bin_blocks.CLAIMS)}:
                cache.keep(folder)
        bin_blocks.claim(root, self.series or output.folder, output, found + new)
        if not all(in_threads(storage.exists, [block.description for block in found])):
            return self.placed(workers, output, root)  # another job deleted one just before
        storage.remove_tree(drafts := bin_blocks.drafts_for(root, output.folder))
        if is_in_cache:
            cache.trim(reserve=sum(map(placed.task_bytes, range(len(placed.tasks)))))
        return replace(placed, drafts=drafts)

    @property
    def tasks(self) -> Sequence[tuple[TrackBlock, int]]:
        """The block and the part of each file that was missing when it was placed."""
        return self._layouts.get(self.rules.dtype, _Layout()).tasks

    def reuse(self, dtype: str) -> tuple[int, int]:
        """Returns the tracks times distinct windows that were binned before, and the others."""
        layouts = (self._layouts.get(each, _Layout()) for each in (self.rules.dtype, dtype))
        return min((layout.reused, layout.binned) for layout in layouts)

    def task_size(self, task: int) -> int:
        """Returns a task's tracks times its windows."""
        block, part = self.tasks[task]
        return len(block.keys) * len(block.places[block.part(part)])

    def task_bytes(self, task: int) -> int:
        """Returns about how many bytes a task will write."""
        return math.ceil(self.task_size(task) * self.grid.bins * self.itemsize * self.stored_share)

    def run(
        self, task: int, advance: Callable[[int], None], beside: Sequence["BinTask"] = ()
    ) -> None:
        """Does one task: makes the file of one part of one block, unless it is there by now.

        The tasks `beside` it are other outputs', and are done from the same reading of the tracks.
        """
        waiting = []
        for bins, number in [(self, task), *beside]:
            block, part = bins.tasks[number]
            if part == 0:
                block.describe(bins.drafts)
            file, places = block.file(part), block.places[block.part(part)]
            if (found := storage.stat(file.path)) and file.is_whole(found.size):
                advance(bins.task_size(number))
            elif bins._layouts[bins.rules.dtype].copies:
                file.write(bins._gathered(block.keys, places, advance), bins.drafts)
            else:
                waiting.append((file, bins._wanted(block.keys, places), bins.drafts))
        binned = bin_outputs([wanted for _, wanted, _ in waiting], advance)
        for (file, _, drafts), values in zip(waiting, binned, strict=True):
            file.write(values, drafts)

    @staticmethod
    def grouped_tasks(outputs: Sequence["BinCache"]) -> list[list["BinTask"]]:
        """Returns the tasks of a job's outputs, with those that read the same files together."""
        groups: list[list[BinTask]] = []
        by_file: dict[object, list[BinTask]] = {}
        for bins in outputs:
            for first, (block, part) in enumerate(bins.tasks):
                if part:
                    continue
                keys = block.keys if bins.company else ()
                files = [(bins._by_key[key].reading, block.parts) for key in keys]
                others = (by_file[file] for file in files if file in by_file)
                if not (group := next((each for each in others if each[-1][0] is not bins), [])):
                    groups.append(group)
                group.append((bins, first))
                by_file |= dict.fromkeys(files, group)
        return [
            [(bins, first + part) for bins, first in group]
            for group in groups
            for part in range(group[0][0].tasks[group[0][1]][0].parts)
        ]

    def widened(self) -> Self:
        """Returns the same in float32, for tracks that were binned and do not fit float16."""
        unassigned = [*range(len(self._layouts["float32"].tasks))]
        return replace(self, rules=self.rules.widened(), _unassigned=unassigned)

    def catch_up(self, shard: int) -> None:
        """Makes the files that a widened cache lacks.

        Each shard starts at another place and skips what it finds, so that they share the work.
        """
        first = int(shard * _GOLDEN_RATIO % 1 * len(self._unassigned))
        for task in self._unassigned[first:] + self._unassigned[:first]:
            self.run(task, lambda done: None)
        self._unassigned.clear()

    def read(self, first: int, count: int) -> Array:
        """Returns the (count, bins, tracks) of consecutive records, on the forward strand."""
        targets = np.empty((count, self.grid.bins, len(self.tracks)), self.rules.dtype)
        records = np.argsort(self._windows[first : first + count])
        windows = self._windows[first + records]
        for use in self._layouts[self.rules.dtype].uses:
            source, target = use.source, use.target
            for file, found, rows in use.files(windows):
                for record, row in zip(records[found].tolist(), file.rows(rows), strict=True):
                    targets[record][:, target] = row[source].T
        return targets

    def extremes(self) -> tuple[Array, Ints]:
        """Returns each track's peak and its count of saturated bins, once all are binned.

        A peak is exact only where float16 may not hold it.
        """

        def of_file(part: tuple[PartFile, Ints, Ints]) -> tuple[Array, Ints]:
            file, windows, rows = part
            in_file = np.zeros(file.windows, np.int64)
            in_file[rows] = records[windows]
            return file.extremes().by_track(in_file)

        peaks, saturated = np.zeros(len(self.tracks)), np.zeros(len(self.tracks), np.int64)
        records = np.bincount(self._windows)
        for use in self._layouts[self.rules.dtype].uses:
            for highest, counts in in_threads(of_file, list(use.files(np.arange(len(records))))):
                peaks[use.target] = np.maximum(peaks[use.target], highest[use.source])
                saturated[use.target] += counts[use.source]
        return peaks, saturated

    @cached_property
    def _rules_key(self) -> str:
        """A hash of all that decides a window's bins, but for the track and the dtype."""
        grid = self.grid
        masks = [grid.blacklist]
        if self.rules.unmappable_clip < 1:
            masks.append(grid.unmappable)
        arrays = [grid.contigs.lengths]
        arrays += [edges for mask in masks for edges in (mask.starts, mask.ends)]
        digests = [xxhash.xxh3_128_hexdigest(array.astype(np.int64).tobytes()) for array in arrays]
        names = grid.contigs.names, sorted(grid.contigs.aliases.items())
        options = (names, grid.bins, grid.width, astuple(self.rules.widened()))
        return cache.key(_CACHE_VERSION, __version__, digests, options)

    @cached_property
    def _keys(self) -> list[str]:
        return [track.key for track in self.tracks]

    @cached_property
    def _by_key(self) -> dict[str, Track]:
        return dict(zip(self._keys, self.tracks, strict=True))

    def _places(self) -> Ints:
        return (self.contig.astype(np.int64) << _START_BITS) + self.start + _START_BIAS

    @cached_property
    def _windows(self) -> Ints:
        """Each record's rank among the distinct windows, along the genome."""
        return np.unique(self._places(), return_inverse=True)[1]

    def _wanted(self, keys: Sequence[str], places: Ints) -> TrackWindows:
        tracks = [self._by_key[key] for key in keys]
        contig, start = np.divmod(places, 1 << _START_BITS)
        return TrackWindows(self.grid, self.rules, tracks, contig, start - _START_BIAS)

    def _gathered(
        self, keys: Sequence[str], places: Ints, advance: Callable[[int], None]
    ) -> Binned:
        """Returns these tracks' bins, copied where earlier blocks have them, or else binned."""
        uses, gaps = cover(keys, places, self._layouts[self.rules.dtype].found)
        whole = Binned.empty(len(places), len(keys), self.grid.bins, self.rules.dtype)
        for gap in gaps:
            wanted = self._wanted([keys[at] for at in gap.tracks], places[gap.windows])
            whole.put(gap.windows, np.array(gap.tracks), *bin_outputs([wanted], advance))
        for use in uses:
            tracks = np.arange(len(keys))[use.target]
            for file, windows, rows in use.files(np.arange(len(places))):
                extremes = file.extremes().by_window(file.windows)
                peaks, saturated = (each[use.source][:, rows] for each in extremes)
                whole.put(windows, tracks, Binned(file.rows(rows)[:, use.source], peaks, saturated))
                advance(peaks.size)
        return whole

    def _layout(
        self, root: str, places: Ints, stored: list[TrackBlock], dtype: str, workers: int
    ) -> _Layout:
        """Chooses the stored blocks to read, and the new ones to make."""

        def blocks_for(gap: Gap) -> list[TrackBlock]:
            own = places if len(gap.windows) == len(places) else places[gap.windows]
            folder = bin_blocks.folder_for(root, self._rules_key, own)
            groups, parts = self._cut([keys[at] for at in gap.tracks], len(own), dtype, workers)
            return [TrackBlock(folder, own, group, parts, dtype) for group in groups]

        keys = list(self._by_key)
        uses, gaps = cover(keys, places, [block for block in stored if block.dtype == dtype])
        found = list(dict.fromkeys(use.block for use in uses))
        new = [block for gap in gaps for block in blocks_for(gap)]
        fewest = math.ceil(len(keys) / _BLOCK_TRACKS)
        if copies := len(found) + len(new) > _MOST_SCATTERED * fewest:
            new = blocks_for(Gap([*range(len(keys))], np.arange(len(places))))
        uses, _ = cover(self._keys, places, new if copies else found + new)
        tasks = [(block, part) for block in new for part in range(block.parts)]
        binned = sum(len(gap.tracks) * len(gap.windows) for gap in gaps)
        return _Layout(uses, tasks, found, copies, len(keys) * len(places) - binned, binned)

    def _cut(
        self, keys: list[str], windows: int, dtype: str, workers: int
    ) -> tuple[list[tuple[str, ...]], int]:
        """Returns the tracks of each new block, and the number of its parts."""
        count, itemsize = math.ceil(len(keys) / _BLOCK_TRACKS), np.dtype(dtype).itemsize
        edges = [len(keys) * k // count for k in range(count + 1)]
        if count > 1:  # so that the rows of one file, such as clusters of cells, fall in one block
            groups = sharing_a_file([self._by_key[key] for key in keys])
            keys = [keys[at] for group in groups for at in group]
            if not self.company:
                edges = _past_reads(edges, [self._by_key[key] for key in keys])
        bins, tracks = np.array(self.company or [(self.grid.bins, len(keys))]).T
        blocks = -(-tracks // _BLOCK_TRACKS)
        widest = -(-tracks // blocks)
        if not self.company:
            blocks, widest = np.array(len(edges) - 1), np.diff(edges).max()
        row = ((itemsize * bins + _EXTREMES_BYTES) * widest).sum()
        fewest = math.ceil(windows / max(1, min(_PART_BINS // bins.max(), _PART_BYTES // row)))
        is_top_up = (
            2 * windows < len(self.start) and windows * self.grid.span < workers * _FEW_BASES
        )
        each = 1 if is_top_up else _TASKS_A_WORKER
        parts = min(_even_parts(int(blocks.max()), workers, each, fewest), windows)
        return [tuple(keys[a:b]) for a, b in pairwise(edges)], parts


BinTask: TypeAlias = tuple[BinCache, int]
"""An output, and the number of one of its tasks."""


def _past_reads(edges: list[int], tracks: list[Track]) -> list[int]:
    """Moves each edge past the rows of any file of reads that it would part, unless that is far."""
    groups = [group for group in sharing_a_file(tracks) if tracks[group[0]].spec.reads]
    ends = {at: group[-1] + 1 for group in groups for at in group[1:][-_MOST_SHARING:]}
    return sorted({ends.get(edge, edge) for edge in edges})


def _even_parts(blocks: int, workers: int, each: int, fewest: int) -> int:
    """Returns the parts of a block that give a worker `each` tasks or more, as evenly as can be."""
    least = max(math.ceil(each * workers / blocks), fewest)
    if blocks * fewest >= 8 * _TASKS_A_WORKER * workers:
        return least
    return min(range(least, 2 * least + 1), key=lambda parts: -blocks * parts % workers / parts)
