"""A build bins only what earlier ones have not, and stores what it would have without them."""

import random
from collections import Counter

import numpy as np
import pytest
from helpers import build, manifest, shard_bytes, write_bigwig, write_rows, write_targets
from tracks.binned import planned_store
from tracks.per_base import coverage, inputs, write_bases

from genobeam.dataset.output import Output
from genobeam.tracks import bin_cache

SIZE, LENGTH = 8192, 64
DEEP, FAINT = 640, 1280
"""The windows in which track 0 is beyond float16, and outside which track 1 is below it."""


@pytest.fixture
def night(tmp_path, cache, monkeypatch):
    """Gives the options for some tracks and rows. `night.binned` counts what tasks bin."""
    runs = [(0, DEEP, 1), (DEEP, DEEP + 32, 5000), (DEEP + 32, SIZE, 2)]
    write_bigwig(tmp_path / "0.bw", {"a": SIZE}, [("a", *run) for run in runs])
    runs = [(0, FAINT, 1e-9), (FAINT, FAINT + 16, 1), (FAINT + 16, 4096, 2e-9)]
    write_bigwig(tmp_path / "1.bw", {"a": SIZE}, [("a", *run) for run in runs])
    write_bases(tmp_path / "2.bw", {"a": coverage(SIZE, 2)})
    job = inputs(tmp_path, {"a": SIZE}, [{"file": "0.bw"}], []) | {"length": LENGTH, "bin": 16}

    def options(tracks, starts, **more):
        rows = [{"file": f"{min(n, 2)}.bw", "sum_stat": "sum", "scale": max(n, 1)} for n in tracks]
        write_targets(
            job["targets"], [r | {"identifier": f"t{n}"} for n, r in zip(tracks, rows, strict=True)]
        )
        write_rows(job["intervals"], [("a", at, at + LENGTH) for at in starts])
        options.binned.clear()
        return job | {"overwrite": True} | more

    def listen(outputs, advance, bin_outputs=bin_cache.bin_outputs):
        for wanted in outputs:
            names = [int(track.spec.identifier[1:]) for track in wanted.tracks]
            options.binned.update((name, at) for name in names for at in wanted.start.tolist())
        return bin_outputs(outputs, advance)

    options.binned = Counter()
    monkeypatch.setattr(bin_cache, "bin_outputs", listen)
    return options


def run_all(store):
    for task in range(len(store.tasks)):
        store.run(task, lambda done: None)
    return store


def claimed(options, version=0):
    """Bins as a build of one version does."""
    output = Output(f"{options['out']}/{version}")
    return run_all(planned_store(**options).placed(1, output))


def assert_as_with_no_cache(options, folder):
    """Returns the manifest."""
    build(**options | {"out": folder / "out", "scratch": folder / "scratch"})
    assert shard_bytes(options["out"]) == shard_bytes(folder / "out")
    ours, theirs = manifest(options["out"]), manifest(folder / "out")
    for name in ("schema", "saturated", "warnings"):
        assert ours[name] == theirs[name]
    return ours


@pytest.mark.parametrize("scratch", [None, "scratch"])
def test_night_after_night_bins_what_is_new_and_keeps_few_files(
    night, tmp_path, cache, monkeypatch, scratch
):
    monkeypatch.setattr(bin_cache, "_MOST_SCATTERED", 4)
    draw, tracks, starts, sizes = random.Random(0), [0, 2, 3], [*range(600, 2000, 70)], []
    root = tmp_path / scratch if scratch else cache / "genobeam-entries/tracks"
    more = {"scratch": scratch and root, "target_dtype": "float16"}
    before = set()
    for number in range(24):
        if number % 3:
            starts = [*starts[:-2], 4000 + number, starts[-1], 5000 + number][: 20 + number % 2]
        if number % 3 != 1:
            tracks.insert(draw.randrange(len(tracks)), 10 + number)
        if len(tracks) > 5:
            tracks.remove(min(set(tracks) - {0, 2}))
        store = claimed(options := night(tracks, starts, **more), number)
        wanted = {(track, start) for track in tracks for start in starts}
        assert night.binned == Counter(wanted - before)
        assert store.reuse("float16") == (len(wanted & before), len(wanted - before))
        alone = run_all(planned_store(**options | {"scratch": tmp_path / f"empty{number}"}))
        np.testing.assert_equal(store.read(0, len(starts)), alone.read(0, len(starts)))
        np.testing.assert_equal(store.extremes(), alone.extremes())
        assert store.extremes()[1].sum() == 1  # the bin at 648
        before = wanted
        sizes.append(len(list(root.rglob("*"))))
    assert max(sizes[12:]) <= max(sizes[:12]), sizes


def test_only_the_windows_in_use_decide_the_dtype(night, tmp_path):
    usual, nights = [0, 128, 5000], []
    for number, more in enumerate([[DEEP, FAINT], [FAINT], [], [DEEP, FAINT, 256], [256, 6000]]):
        build(**(options := night([0, 1], usual + more)))
        new = {start for _, start in night.binned}
        found = assert_as_with_no_cache(options, tmp_path / str(number))
        nights.append((found["schema"]["features"]["target"]["dtype"][-2:], new))
    first = {*usual, DEEP, FAINT}
    assert nights == [("32", first), ("16", set()), ("32", set()), ("32", {256}), ("32", {6000})]


def test_saturated_bins_are_counted_in_each_record_that_has_them(night, tmp_path):
    counts = []
    for number, more in enumerate([[DEEP, DEEP + 16], [DEEP + 16], [], [DEEP, DEEP]]):
        options = night([2, 0], [0, 5000, *more], target_dtype="float16")
        rows = [
            ("a", at, at + LENGTH, ".", 0, "+-"[n % 2]) for n, at in enumerate([0, 5000, *more])
        ]
        write_rows(options["intervals"], rows)
        build(**options)
        assert not number or not night.binned
        counts.append(assert_as_with_no_cache(options, tmp_path / str(number))["saturated"])
    assert counts == [[0, 3], [0, 1], [0, 0], [0, 4]]


def test_bins_are_deleted_only_once_no_series_and_no_unfinished_build_needs_them(night, tmp_path):
    def bins_again(series, tracks, version=0):
        claimed(night(tracks, [0, 128], out=tmp_path / series, scratch=tmp_path / "s"), version)
        return bool(night.binned)

    assert [bins_again("a", [2]), bins_again("b", [2]), bins_again("a", [3], 1)] == [1, 0, 1]
    assert bins_again("a", [4], 2)
    (tmp_path / "a/2/.genobeam/jobs").mkdir(parents=True)
    assert all(bins_again("a", [number + 2], number) for number in (3, 4, 5))
    assert [bins_again("c", [track]) for track in (2, 3, 4, 5, 6, 7)] == [0, 1, 0, 1, 0, 0]


def test_a_task_that_runs_again_keeps_its_file_unless_it_is_cut(night, cache):
    store = run_all(planned_store(**night([0, 2], [0, 128])))
    expected, done = store.read(0, 2), []
    night.binned.clear()
    [last] = cache.rglob("*-1.f16")
    last.write_bytes(last.read_bytes()[:-1])
    for task in range(len(store.tasks)):
        store.run(task, done.append)
    assert (night.binned, sum(done)) == ({(0, 128): 1, (2, 128): 1}, 4)
    np.testing.assert_equal(store.read(0, 2), expected)
