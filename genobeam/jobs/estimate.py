"""Estimates what a planned build needs on a cluster: workers, memory, disk, scratch and CPU time.

The costs are CPU seconds on the machine of docs/explanation/performance.md.
`benchmarks/estimates.py` compares their sum with real builds.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from genobeam import storage
from genobeam.dataset.output import Output
from genobeam.inputs import genome
from genobeam.inputs.files import InputFile
from genobeam.inputs.genome_set import fasta_inputs
from genobeam.jobs.plan import Plan, spread
from genobeam.jobs.targets import Tracks
from genobeam.options.groups import JobOptions
from genobeam.tracks.binning import ReadBatch, TrackWindows, plan_batches, sharing_a_file
from genobeam.tracks.formats import FORMATS, is_streamed_whole, open_track
from genobeam.tracks.formats.bam import Alignments
from genobeam.tracks.formats.base import RunsFile, TrackFile, regions
from genobeam.tracks.formats.reads import ReadsFile

# What each of these costs to write and validate.
_WORKER, _SHARD, _RECORD = 3.0, 0.05, 5e-6
_BASE, _BYTE, _DEFLATED_BYTE = 3e-9, 2e-9, 25e-9
_SHORT_RECORD_BYTE = 3e-9
"""Records of under `_SHORT_RECORD` bytes get a slower encoder."""
_SHORT_RECORD = 1 << 12
_ZLIB_BYTE, _ZLIB_GROWTH = 1.2e-9, 2
"""With --compression-level, the cost grows by this factor at each level."""

# What each of these costs to bin.
_BIN, _STRETCH, _TRACK_BASE = 15e-9, 30e-6, 7e-9
_RUN_READ, _RUN_POOLED = 30e-9, 6e-9
_ALIGNMENT, _TEXT_READ, _READ_COUNTED = 2e-6, 30e-9, 30e-9

_SAMPLED_FILES, _SAMPLED_PLACES = 4, 8
_PLACE_BASES, _PLACE_WINDOWS = 1 << 20, 512
_PARSED_TEXT = 2
"""The most that a text track grows when it is parsed into the cache."""
_INDEX_BYTES, _REGION_SHARE = 10_000_000, 0.01
"""A BAM or CRAM file leaves an index in the cache. From a store, a region at a time is copied."""


@dataclass(frozen=True)
class Needs:
    """What a job needs on a cluster. A worker is one process, on one core."""

    workers: int
    most_tasks: int
    """How many tasks the largest stage has, which is the most workers that the job can use."""
    worker_memory_bytes: int
    worker_disk_bytes: int
    """In the temporary folder, for a file on its way to or from a store."""
    machine_disk_bytes: int
    """In the cache, which a machine's workers share."""
    scratch: str | None
    scratch_bytes: int
    cpu_hours: float
    """Of all workers together. Planning is not included, since the command itself does that."""


def cluster_needs(plan: Plan, config: JobOptions, workers: int) -> Needs:
    """Returns what a build needs if it may have this many workers. Nothing is written."""
    output = Output(config.out or "OUT")
    root = config.scratch or output.work("tracks")
    tracks = [
        replace(each, bins=each.bins.placed(workers, None, root))
        for each in plan.source.prepared
        if isinstance(each, Tracks)
    ]
    tasks = [task for each in tracks for task in each.tasks()]
    most_tasks = max(len(tasks), len(plan.shards))
    workers = min(workers, most_tasks)

    files = {t.file: FORMATS[t.spec.format] for each in tracks for t in each.bins.tracks}
    temporary = [task.bytes for task in tasks if storage.is_remote(root)]
    if storage.is_remote(output.folder):
        temporary += [plan.estimated_bytes([shard]) for shard in plan.shards]
    temporary += [
        math.ceil(file.size * _REGION_SHARE)
        for file, kind in files.items()
        if issubclass(kind, Alignments) and storage.is_remote(file.path)
    ]
    seconds = workers * _WORKER + _writing_seconds(plan, config.compression_level)
    for each in tracks:
        if left := sum(task.size for task in each.tasks()):
            seconds += left * _binning_seconds(each.bins)
    return Needs(
        workers=workers,
        most_tasks=most_tasks,
        worker_memory_bytes=gibibytes_a_worker(plan) << 30,
        worker_disk_bytes=max(temporary, default=0),
        machine_disk_bytes=_cached_bytes(plan.source.inputs[0], files),
        scratch=(config.scratch or "the output") if tracks else None,
        scratch_bytes=sum(task.bytes for task in tasks),
        cpu_hours=float(f"{seconds / 3600:.2g}"),
    )


def gibibytes_a_worker(plan: Plan) -> int:
    """Returns enough memory for TensorFlow, and for the records that validation holds at once."""
    libraries = 3 if plan.source.needs_tensorflow else 1.5
    return math.ceil(libraries + 12 * int(plan.record_bytes.max()) / 2**30)


def _cached_bytes(fasta: InputFile, files: dict[InputFile, type[TrackFile]]) -> int:
    """Returns the size of a cache with the genome, if that is copied, and what the tracks leave."""
    given = {file.path for file in fasta_inputs(fasta).values()}
    size = sum(map(os.path.getsize, {*genome.prepare(fasta).clean_paths} - given))
    size += _PARSED_TEXT * sum(file.size for file, kind in files.items() if not kind.magic)
    return size + _INDEX_BYTES * sum(issubclass(kind, Alignments) for kind in files.values())


def _writing_seconds(plan: Plan, level: int | None) -> float:
    """Returns the CPU time to write every shard and validate it."""
    records, size = len(plan.record_bytes), float(plan.record_bytes.sum())
    bases = int((plan.rows["end"] - plan.rows["start"]).sum()) * len(plan.source.schema.sequences)
    seconds = len(plan.shards) * _SHARD + records * _RECORD + bases * _BASE + size * _BYTE
    if plan.manifest.compression != "none":
        seconds += plan.estimated_bytes() * _DEFLATED_BYTE
        if level is not None:
            seconds += size * _ZLIB_BYTE * _ZLIB_GROWTH**level
        elif size < records * _SHORT_RECORD:
            seconds += size * _SHORT_RECORD_BYTE
    return seconds


def _binning_seconds(targets: TrackWindows) -> float:
    """Returns the mean CPU time to bin one track in one window.

    A few files of each format are read at a few places, and stand for the others by their sizes.
    """
    places, total = list(_sampled_places(targets)), 0.0
    by_format = defaultdict(list)
    for rows in sharing_a_file(targets.tracks):
        track = targets.tracks[rows[0]]
        by_format[track.spec.format].append((track, len(rows)))
    for files in by_format.values():
        files.sort(key=lambda found: found[0].file.size)
        sizes = np.cumsum([track.file.size for track, _ in files])
        chosen = sizes.searchsorted((np.arange(_SAMPLED_FILES) + 0.5) / _SAMPLED_FILES * sizes[-1])
        for at, times in zip(*np.unique(chosen, return_counts=True), strict=True):
            # Planning has already streamed the smallest of such files.
            track, tracks = files[0 if is_streamed_whole(files[at][0]) else at]
            with open_track(track, targets.grid.contigs) as file:
                costs = [
                    sum(_batch_seconds(file, tracks, batch) for batch in batches) / windows
                    for batches, windows in places
                ]
            total += np.mean(costs) * sizes[-1] / track.file.size * times / _SAMPLED_FILES
    return float(total / len(targets.tracks) + targets.grid.bins * _BIN)


def _sampled_places(targets: TrackWindows) -> Iterator[tuple[list[ReadBatch], int]]:
    """Yields what binning would read for a few runs of neighbouring windows, with their number."""
    grid, rules = targets.grid, targets.rules
    positions = grid.contigs.offsets[targets.contig] + targets.start
    order = np.argsort(positions)
    for first in spread(len(order), _SAMPLED_PLACES).tolist():
        near = order[first : first + _PLACE_WINDOWS]
        near = near[positions[near] < positions[near[0]] + _PLACE_BASES]
        per_base = rules.interpolate or rules.bit_compatible
        yield plan_batches(grid, targets.contig[near], targets.start[near], per_base)[0], len(near)


def _batch_seconds(file: TrackFile, tracks: int, batch: ReadBatch) -> float:
    """Returns the CPU time to read a batch from a file, and pool it for the tracks that name it."""
    if not file.match.held[batch.contig]:
        return 0.0
    contig, starts, ends = batch.contig, batch.starts.clip(0), batch.ends.clip(1)
    per_base = len(starts) * _STRETCH + int((ends - starts).sum()) * _TRACK_BASE * tracks
    if isinstance(file, ReadsFile):
        read = _ALIGNMENT if isinstance(file, Alignments) else _TEXT_READ
        found = file.reads_near(contig, starts, ends)
        seconds = found * (read + tracks * _READ_COUNTED)
    elif isinstance(file, RunsFile):
        runs = file.runs(contig, starts, ends)
        pooled = (runs.starts.searchsorted(ends) - runs.ends.searchsorted(starts, "right")).sum()
        seconds = len(runs.starts) * _RUN_READ + int(pooled) * _RUN_POOLED
    else:
        return per_base + sum(end - start for start, end in regions(starts, ends)) * _TRACK_BASE
    return seconds + per_base * batch.needs_bases
