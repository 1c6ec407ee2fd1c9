"""The cache of binned tracks."""

import itertools
import os
import pickle
import resource
import shutil
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import build, shard_bytes, write_rows, write_targets
from isal import isal_zlib
from tracks.binned import binned_targets, planned_store
from tracks.per_base import assert_rounds_to, built_targets, coverage, expected, inputs, write_bases

from genobeam import storage
from genobeam.errors import GenobeamError
from genobeam.inputs import files
from genobeam.inputs.contigs import Contigs
from genobeam.intervals import Spans
from genobeam.tracks.bin_cache import BinCache
from genobeam.tracks.binning import Binner, Grid, Rules
from genobeam.tracks.formats.base import cached_header
from genobeam.tracks.spec import Track, TrackSpec

LENGTHS = {"a": 1024, "b": 1024}
TRACK = {"file": "0.bw", "sum_stat": "mean", "scale": 1, "clip": 30, "clip_soft": 20}


def _values(seed):
    return {name: coverage(size, seed + ord(name)) for name, size in LENGTHS.items()}


@pytest.fixture
def job(tmp_path, cache):
    for number in range(3):
        write_bases(tmp_path / f"{number}.bw", _values(10 * number))
    rows = [(name, start, start + 256) for name in LENGTHS for start in (0, 300)]
    return inputs(tmp_path, LENGTHS, [TRACK], rows) | {
        "length": 256,
        "bin": 16,
        "blacklist": write_rows(tmp_path / "black.bed", [("a", 40, 90)]),
        "unmappable": write_rows(tmp_path / "umap.bed", [("b", 40, 120)]),
        "unmappable_clip": 0.5,
        "overwrite": True,
    }


@pytest.fixture
def binned(monkeypatch):
    """The identifiers of the tracks that tasks bin."""
    seen, run, bin_track = set(), BinCache.run, Binner.__init__

    def listen(self, wanted, step):
        seen.update(track.spec.identifier for track in wanted.tracks)
        bin_track(self, wanted, step)

    def watched(*arguments, **more):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Binner, "__init__", listen)
            run(*arguments, **more)

    monkeypatch.setattr(BinCache, "run", watched)
    return seen


def _assert_as_if_uncached(job, found):
    np.testing.assert_equal(found, binned_targets(**job, scratch=job["out"].with_name("empty")))


def test_adding_a_track_bins_only_that_track(job, binned):
    write_targets(job["targets"], [TRACK, TRACK | {"file": "1.bw"}])
    build(**job)
    assert binned == {"0.bw", "1.bw"}
    binned.clear()
    write_targets(job["targets"], [TRACK | {"file": f"{n}.bw"} for n in (1, 2, 0)])
    found = built_targets(3, **job)
    assert binned == {"2.bw"}
    _assert_as_if_uncached(job, found)


def test_dropping_a_track_or_changing_the_storage_bins_nothing(job, binned):
    write_targets(job["targets"], [TRACK, TRACK | {"file": "1.bw"}])
    binned_targets(**job)
    binned.clear()
    write_targets(job["targets"], [TRACK | {"file": "1.bw", "identifier": "renamed"}])
    found = binned_targets(**job, encoding="index", records_per_shard=1)
    assert binned == set()
    _assert_as_if_uncached(job, found)


def test_another_order_or_split_of_the_same_windows_bins_nothing(job, binned):
    first = binned_targets(**job)
    binned.clear()
    shuffled = binned_targets(**job, seed=5)
    split = binned_targets(**job | {"valid": "b"})
    assert binned == set()
    assert list(first) != list(shuffled)
    np.testing.assert_equal([shuffled, split], [first, first])


def _table(**cells):
    return lambda job: write_targets(job["targets"], [TRACK | cells])


def _option(**options):
    return lambda job: job.update(options)


def _rows(name, rows):
    return lambda job: write_rows(job[name], rows)


def _rewrite_track(job):
    path = job["targets"].with_name("0.bw")
    before = path.stat()
    write_bases(path, _values(99))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def _swap_contig_names(job):
    text = job["fasta"].read_text()
    job["fasta"].write_text(text.replace(">a", ">x").replace(">b", ">a").replace(">x", ">b"))
    for name in ("intervals", "blacklist", "unmappable"):
        job[name].write_text(job[name].read_text().translate(str.maketrans("ab", "ba")))


CHANGES = {
    "sum_stat": _table(sum_stat="max"),
    "scale": _table(scale=1.5),
    "clip": _table(clip=5),
    "clip_soft": _table(clip_soft=2),
    "file": _table(file="1.bw"),
    "track content": _rewrite_track,
    "transform": _option(transform="basenji2"),
    "bit_compatible": _option(bit_compatible=True),
    "interpolate": _option(interpolate=True),
    "decimals": _option(decimals=0),
    "unmappable_clip": _option(unmappable_clip=0.1),
    "bin": _option(bin=32),
    "length and bin": _option(length=512, bin=32),
    "crop": _option(crop=16),
    "soft clip": lambda job: (_table(clip=5, clip_soft="")(job), job.update(clip="soft")),
    "blacklist": _rows("blacklist", [("a", 40, 190)]),
    "unmappable": _rows("unmappable", [("b", 140, 220)]),
    "windows": _rows("intervals", [(n, s, s + 256) for n in LENGTHS for s in (0, 301)]),
    "contig names": _swap_contig_names,
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_is_served_a_stale_value(job, change):
    def targets(**more):
        return [values.tobytes() for values in binned_targets(**job | more).values()]

    before = targets()
    CHANGES[change](job)
    after = targets()
    assert after != before
    assert after == targets(scratch=job["out"].with_name("empty"))


def test_an_edit_to_the_middle_of_a_huge_track_changes_its_key(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(files, "_SMALL", 16)
    monkeypatch.setattr(files, "_END", 4)
    path, keys = tmp_path / "t.bw", set()
    spec = TrackSpec(identifier="t", file=str(path), sum_stat="sum", strand_pair=0)
    for second, middle in enumerate([b"1", b"2"]):
        path.write_bytes(b"x" * 20 + middle + b"x" * 20)
        os.utime(path, (second, second))
        keys.add(Track(spec, files.identify(str(path), ends_suffice=True)).key)
    assert len(keys) == 2


def _flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda paths: _flip(paths[0], -12),
        lambda paths: _flip(paths[0], 5),
        lambda paths: shutil.copy(paths[1], paths[0]),
    ],
    ids=["a value", "the head", "another part"],
)
def test_a_damaged_cache_file_stops_one_run_and_is_remade_by_the_next(job, cache, damage):
    build(**job)
    damage(sorted(cache.rglob("*.f16")))
    again = job | {"out": job["out"].with_name("again")}
    with pytest.raises(GenobeamError, match="was damaged, and is now removed"):
        build(**again)
    assert not (again["out"] / "manifest.json").exists()
    build(**again)
    assert shard_bytes(again["out"]) == shard_bytes(job["out"])


@pytest.mark.parametrize("pattern", ["*.f16", "*.json"])
def test_a_cut_cache_file_is_passed_over(job, cache, pattern):
    before = binned_targets(**job)
    os.truncate(min(cache.glob(f"*/tracks/*/{pattern}")), 10)
    np.testing.assert_equal(binned_targets(**job), before)


def test_a_header_is_read_once_and_may_hold_nothing_but_values(tmp_path, cache):
    file = files.identify(str(write_bases(tmp_path / "t.bw", _values(0))))
    contigs = Contigs(tuple(LENGTHS), np.array([*LENGTHS.values()]))
    assert cached_header(file, contigs, "small", lambda: 1) == 1
    assert cached_header(file, contigs, "small", lambda: 2) == 1
    assert not list(cache.glob("*/headers/*"))
    large = bytes(1 << 14)
    assert cached_header(file, contigs, "a", lambda: large) == large
    assert cached_header(file, replace(contigs), "a", lambda: 2) == large
    next(cache.glob("*/headers/*")).unlink()  # a process that has read it does not do so again
    assert cached_header(file, contigs, "a", lambda: 2) == large
    assert cached_header(file, replace(contigs, aliases={"c": 0}), "a", lambda: 3) == 3
    with pytest.raises(pickle.UnpicklingError, match=r"cannot hold builtins\.print"):
        cached_header(file, contigs, "b", lambda: print)


def _store(path, tracks, windows, root):
    file = files.identify(str(path))
    specs = [
        TrackSpec(identifier=str(n), file=str(path), sum_stat="sum", scale=1 + n, strand_pair=n)
        for n in range(tracks)
    ]
    contigs = Contigs(tuple(LENGTHS), np.array([*LENGTHS.values()]))
    grid = Grid(contigs, 2, 4, Spans.union(), Spans.union())
    start = np.random.default_rng(0).permutation(max(1000, windows))[:windows]
    listed = [Track(spec, file) for spec in specs]
    return BinCache(grid, Rules("baskerville"), listed, start % 2, start, str(root))


@pytest.mark.parametrize(
    ("tracks", "workers"), list(itertools.product([1, 65, 570, 5313], [1, 2, 7, 64]))
)
def test_work_divides_evenly_among_workers(tmp_path, tracks, workers):
    store = _store(write_bases(tmp_path / "t.bw", _values(0)), tracks, 30_000, tmp_path)
    store = store.placed(workers)
    sizes = [store.task_size(task) for task in range(len(store.tasks))]
    assert sum(sizes) == tracks * 30_000
    assert max(sum(sizes[n::workers]) for n in range(workers)) <= 1.07 * sum(sizes) / workers


def test_a_shard_opens_one_file_for_each_block_of_tracks(tmp_path, monkeypatch):
    values = _values(0)
    store = _store(write_bases(tmp_path / "t.bw", values), 640, 5, tmp_path)
    store = store.placed(1)
    for task in range(len(store.tasks)):
        store.run(task, lambda done: None)
    store.extremes()  # reads each file's head, which is kept
    opened, open_read = [], storage.open_read
    monkeypatch.setattr(storage, "open_read", lambda path: opened.append(path) or open_read(path))
    found = store.read(1, 4)
    assert len(opened) == 10
    for row, start in enumerate(store.start[1:]):
        sums = expected(values["ab"[start % 2]], start, 2, 4, {"sum_stat": "sum"})
        assert_rounds_to(found[row], np.outer(sums, np.arange(1, 641)).clip(0, 65504))


def test_300_tracks_build_with_few_files_open(job, tmp_path):
    values = [{name: np.full(size, n + 1.0) for name, size in LENGTHS.items()} for n in range(300)]
    paths = [write_bases(tmp_path / f"{n}.bw", each) for n, each in enumerate(values)]
    write_targets(job["targets"], [{"file": path, "sum_stat": "max"} for path in paths])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    held = len(os.listdir("/dev/fd"))  # by the test run, where a command holds a handful
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(64, held + 32), limits[1]))
    try:
        found = built_targets(300, **job)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.array_equal([*found.values()], np.broadcast_to(np.arange(1, 301), (4, 16, 300)))


def test_a_task_opens_each_file_once_and_inflates_each_block_once(tmp_path, monkeypatch):
    values = {"a": coverage(60_000, run=2)}
    file = write_bases(tmp_path / "t.bw", values)
    tracks = [{"file": file, "sum_stat": stat} for stat in ("sum", "max", "mean_sqrt")]
    options = inputs(tmp_path, {"a": 60_000}, tracks) | {"length": 4096, "bin": 32, "stride": 1001}
    monkeypatch.setattr("genobeam.tracks.bin_cache._TASKS_A_WORKER", 1)
    store = planned_store(**options)
    blocks, open_read = Counter(), Mock(wraps=storage.open_read)

    def inflater():
        real = isal_zlib.decompressobj()

        def decompress(stored, most):
            blocks[bytes(stored)] += 1
            return real.decompress(stored, most)

        return Mock(decompress=decompress, eof=True)

    monkeypatch.setattr(
        "genobeam.tracks.formats.bigwig.isal_zlib",
        Mock(decompressobj=inflater, error=isal_zlib.error),
    )
    monkeypatch.setattr(storage, "open_read", open_read)
    store.run(0, lambda done: None)
    # The first block is also read when the index is checked.
    assert (len(store.tasks), open_read.call_count) == (1, 1)
    assert len(blocks) > 5
    assert sorted(blocks.values()) == [1] * (len(blocks) - 1) + [2]


def test_a_borzoi_sized_build_opens_each_track_once_for_hundreds_of_windows(tmp_path):
    store = _store(write_bases(tmp_path / "t.bw", _values(0)), 7611, 55_497, tmp_path)
    store = replace(store, grid=replace(store.grid, bins=6144, width=32))
    store = store.placed(128)
    assert sum(len(block.keys) for block, _ in store.tasks) < 1_000_000
    assert max(map(store.task_size, range(len(store.tasks)))) * 6144 * 2 <= 384 << 20


def test_a_build_larger_than_the_limit_finishes_and_is_then_trimmed(job, cache, monkeypatch):
    monkeypatch.setenv("GENOBEAM_CACHE_GB", "0")
    assert len(built_targets(**job)) == 4
    assert not list(cache.rglob("*.f16"))
    monkeypatch.setenv("GENOBEAM_CACHE_GB", "lots")
    with pytest.raises(GenobeamError, match="GENOBEAM_CACHE_GB is 'lots'"):
        build(**job, seed=1)
