"""Blocks of binned tracks: finding those that a job can use, and deleting those that none does.

    <root>/<rules>-<windows>/     the hashes of all that decides a bin, and of a set of windows
        windows                   that set
        <block>.json              a block's tracks, parts and dtype
        <block>-<part>.f16        its bins for one part of the windows
    <root>/claims/<series>.json   the blocks that the latest builds for one --out have used
    <root>/drafts/<output>/       a build's unfinished files

A finished file is never changed, so jobs may share a root.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash
import zstandard

from genobeam import storage
from genobeam.arrays import Array, Ints
from genobeam.dataset.output import Output
from genobeam.storage import cache
from genobeam.storage.threads import in_threads
from genobeam.tracks.bin_file import PartFile

CLAIMS = "claims"
_WINDOWS = "windows"
_CLAIMED_BUILDS = 2
"""So a night on which a track went missing does not cost the next night that track's bins."""
_LABEL = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}/[0-9a-f]{32}")


@dataclass(frozen=True, eq=False)
class TrackBlock:
    """Tracks that are stored together for a set of windows, in one file for each part of it."""

    folder: str
    places: Ints
    """A number for each window, rising along the genome."""
    keys: tuple[str, ...]
    parts: int
    dtype: str
    missing: tuple[int, ...] = ()
    """The parts that had no whole file when the block was found."""

    @cached_property
    def name(self) -> str:
        """The start of its files' names."""
        return cache.key(self.keys, self.parts, self.dtype)

    @property
    def label(self) -> str:
        """Its name in a claim."""
        return f"{self.folder.rpartition('/')[2]}/{self.name}"

    @property
    def description(self) -> str:
        """The path of the file by which it is found."""
        return storage.join(self.folder, f"{self.name}.json")

    def part(self, number: int) -> slice:
        """Returns the rows of one part."""
        count = len(self.places)
        return slice(count * number // self.parts, count * (number + 1) // self.parts)

    def part_of(self, rows: Ints) -> Ints:
        """Returns the part that holds each row."""
        return ((rows + 1) * self.parts - 1) // len(self.places)

    def file(self, part: int) -> PartFile:
        """Returns a part's file, as the same object each time, since that keeps its head."""
        if part not in self._files:
            name = f"{self.name}-{part}.f{self.dtype.removeprefix('float')}"
            windows = len(self.places[self.part(part)])
            self._files[part] = PartFile(storage.join(self.folder, name), windows, len(self.keys))
        return self._files[part]

    @cached_property
    def _files(self) -> dict[int, PartFile]:
        return {}

    def find(self, places: Ints) -> tuple[Ints, Ints]:
        """Returns which of these windows it has in a whole file, and their rows."""
        found, rows = _among(places, self.places)
        is_whole = ~np.isin(self.part_of(rows), self.missing)
        return found[is_whole], rows[is_whole]

    def describe(self, drafts: str | None) -> None:
        """Writes what a later job needs to find the block, unless that is there."""
        steps = zstandard.compress(np.diff(self.places, prepend=0).astype("<i8").tobytes(), 1)
        listed = json.dumps([self.keys, self.parts, self.dtype]).encode()
        files = {storage.join(self.folder, _WINDOWS): steps, self.description: listed}
        for path, content in files.items():
            if not storage.exists(path) or storage.read(path) != content:
                storage.write(path, content, drafts)


def _among(wanted: Ints, held: Ints) -> tuple[Ints, Ints]:
    """Returns the positions of the wanted values that a sorted array has, and theirs in it."""
    at = held.searchsorted(wanted).clip(max=len(held) - 1)
    found = np.flatnonzero(held[at] == wanted)
    return found, at[found]


def folder_for(root: str, rules: str, places: Ints) -> str:
    """Returns the folder of the blocks that have these windows."""
    digest = xxhash.xxh3_128_hexdigest(places.astype("<i8").tobytes())
    return storage.join(root, f"{rules}-{digest}")


def drafts_for(root: str, out: str) -> str:
    """Returns the folder for the unfinished files of the build of an output folder."""
    return storage.join(root, "drafts", cache.key(out))


def stored_blocks(root: str, rules: str, keys: set[str], places: Ints) -> list[TrackBlock]:
    """Returns the blocks that have any of these tracks and windows, those with the most first."""

    def blocks_in(name: str) -> list[tuple[int, TrackBlock, dict[str, int]]]:
        files = storage.listing(folder := storage.join(root, name))
        names = sorted(name for name in files if name.endswith(".json"))
        described = in_threads(partial(_described, folder), names)
        blocks = [block for block in described if block and not keys.isdisjoint(block.keys)]
        own = _windows_in(folder) if blocks else places[:0]
        if folder != folder_for(root, rules, own) or not (shared := len(_among(places, own)[0])):
            return []
        return [(shared, replace(block, places=own), files) for block in blocks]

    found = []
    for name in sorted(name for name in storage.listing(root) if name.startswith(rules)):
        for shared, block, files in blocks_in(name):
            parts = [block.file(part) for part in range(block.parts)]
            whole = in_threads(partial(_is_whole, files), parts)
            missing = tuple(part for part, is_whole in enumerate(whole) if not is_whole)
            gives = shared * len(keys.intersection(block.keys)) * (1 - len(missing) / block.parts)
            size = len(block.keys) * len(block.places)
            found.append(((-gives, size), replace(block, missing=missing)))
    return [block for _, block in sorted(found, key=lambda each: each[0])]


def _is_whole(sizes: dict[str, int], file: PartFile) -> bool:
    return file.is_whole(sizes.get(file.path.rpartition("/")[2]))


def _described(folder: str, name: str) -> TrackBlock | None:
    """Returns a block without its windows, unless its description is damaged."""
    with suppress(OSError, ValueError, TypeError):
        keys, parts, dtype = json.loads(storage.read(storage.join(folder, name)))
        block = TrackBlock(folder, np.zeros(0, np.int64), tuple(keys), parts, dtype)
        if name == f"{block.name}.json":
            return block
    return None


def _windows_in(folder: str) -> Ints:
    with suppress(OSError, ValueError, zstandard.ZstdError):
        data = storage.read(storage.join(folder, _WINDOWS))
        steps = zstandard.ZstdDecompressor().decompressobj().decompress(data)
        return np.cumsum(np.frombuffer(steps, "<i8"))
    return np.zeros(0, np.int64)


class Use(NamedTuple):
    """Columns `source` and `rows` of a block are a job's tracks `target` and `windows`."""

    block: TrackBlock
    source: Array | slice
    target: Array | slice
    windows: Ints
    rows: Ints

    def files(self, windows: Ints) -> Iterator[tuple[PartFile, Ints, Ints]]:
        """Yields each file with any of these sorted windows, which of them, and their rows."""
        found, at = _among(windows, self.windows)
        rows = self.rows[at]
        parts, firsts = np.unique(self.block.part_of(rows), return_index=True)
        for part, (a, b) in zip(parts.tolist(), pairwise([*firsts, len(rows)]), strict=True):
            yield self.block.file(part), found[a:b], rows[a:b] - self.block.part(part).start


class Gap(NamedTuple):
    """Tracks and windows of a job that no block has."""

    tracks: list[int]
    windows: Ints


def cover(
    keys: Sequence[str], places: Ints, blocks: Sequence[TrackBlock]
) -> tuple[list[Use], list[Gap]]:
    """Takes each window of each track from the first block that has it, and returns the rest.

    Tracks that lack the same windows share one array of them, so thousands cost no more than one.
    """
    positions, uses = defaultdict(list), []
    for target, key in enumerate(keys):
        positions[key].append(target)
    lacking, sets = [0] * len(keys), [np.arange(len(places))]
    taken: dict[tuple[object, ...], tuple[Ints, Ints, int]] = {}
    for block in blocks:
        groups = defaultdict(list)
        for source, key in enumerate(block.keys):
            for target in positions.get(key, ()):
                groups[lacking[target]].append((source, target))
        for number, pairs in groups.items():
            case = number, block.folder, block.missing and (block.parts, block.missing)
            if case not in taken:
                found, rows = block.find(places[wanted := sets[number]])
                windows = wanted[found]
                taken[case] = windows, windows if np.array_equal(windows, rows) else rows, len(sets)
                sets.append(np.delete(wanted, found))
            windows, rows, left = taken[case]
            if len(windows):
                sources, targets = map(_as_slice, np.array(pairs).T)
                uses.append(Use(block, sources, targets, windows, rows))
                for _, target in pairs:
                    lacking[target] = left
    contents = {number: sets[number].tobytes() for number in set(lacking)}
    gaps: dict[bytes, Gap] = {}
    for target, number in enumerate(lacking):
        if contents[number]:
            gaps.setdefault(contents[number], Gap([], sets[number])).tracks.append(target)
    return uses, list(gaps.values())


def _as_slice(indexes: Array) -> Array | slice:
    """Returns a slice where that selects the same, since it copies several times faster."""
    return slice(indexes[0], indexes[-1] + 1) if (np.diff(indexes) == 1).all() else indexes


def claim(root: str, series: str, output: Output, blocks: Sequence[TrackBlock]) -> None:
    """Records that a build uses these blocks, and deletes those that its series has outgrown.

    A block stays while any series claims it, and a claim while its build is unfinished.
    """
    folder, labels = storage.join(root, CLAIMS), sorted({block.label for block in blocks})
    path, before = storage.join(folder, f"{cache.key(series)}.json"), []
    with suppress(OSError, ValueError, TypeError):
        before = _claims_in(path)
    builds = [(output.folder, labels)]
    with suppress(OSError, ValueError, TypeError):  # it may be read-only, or have others' files
        for out, claimed in before:
            is_unfinished = out != output.folder and Output(out).has_work()
            if not is_unfinished:
                storage.remove_tree(drafts_for(root, out))
            if is_unfinished or (len(builds) < _CLAIMED_BUILDS and claimed != labels):
                builds.append((out, claimed))
        storage.write(path, json.dumps(builds).encode())
        if dropped := _labels(before) - _labels(builds):
            names = [name for name in storage.listing(folder) if name.endswith(".json")]
            claims = in_threads(_claims_in, [storage.join(folder, name) for name in names])
            _delete(root, dropped, set().union(*map(_labels, claims)))


def _claims_in(path: str) -> list[tuple[str, list[str]]]:
    """Returns the output folder of each build, the latest first, with its blocks' labels."""
    builds = json.loads(storage.read(path))
    return [(str(out), list(filter(_LABEL.fullmatch, labels))) for out, labels in builds]


def _labels(builds: list[tuple[str, list[str]]]) -> set[str]:
    return {label for _, labels in builds for label in labels}


def _delete(root: str, dropped: set[str], claimed: set[str]) -> None:
    """Deletes the dropped blocks that are not claimed, and any folder that then has no claim."""
    in_use = {label.partition("/")[0] for label in claimed}
    for label in dropped - claimed:
        windows, name = label.split("/")
        folder = storage.join(root, windows)
        storage.remove(storage.join(folder, f"{name}.json"))  # first, so that no job chooses it
        if windows in in_use:
            files = [file for file in storage.listing(folder) if file.startswith(name)]
            list(in_threads(storage.remove, [storage.join(folder, file) for file in files]))
        else:
            storage.remove_tree(folder)
