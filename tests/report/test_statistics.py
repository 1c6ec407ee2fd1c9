import itertools
import math
import pickle
import re
from collections import Counter

import helpers
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.inputs.contigs import Contigs
from genobeam.intervals import Spans
from genobeam.records.encodings import ENCODINGS
from genobeam.records.schema import Schema, StoredFeature
from genobeam.report import bases, charts, findings
from genobeam.report.gather import Design, Gatherer
from genobeam.report.summary import SummaryAccumulator
from genobeam.tracks.spec import TrackSpec

WORDS = ["".join(word) for word in itertools.product("ACGT", repeat=3)]


def measured(letters, encoding):
    codec = ENCODINGS[encoding]
    return bases.measure(bases.excerpt(codec.encode(letters.encode()), len(letters), codec), codec)


def assert_composition(found, pieces):
    letters = Counter("".join(pieces))
    words = Counter(piece[at : at + 3] for piece in pieces for at in range(len(piece)))
    known, total = letters.total() - letters["N"], sum(words[word] for word in WORDS)
    assert found.unknown == letters["N"] / letters.total()
    np.testing.assert_allclose(found.gc, (letters["G"] + letters["C"]) / (known or math.nan))
    np.testing.assert_allclose(found.kmers, [words[w] / (total or math.nan) for w in WORDS], 1e-6)


@given(st.text("ACGTN", min_size=1, max_size=40), st.sampled_from(list(ENCODINGS)))
def test_a_short_window_is_counted_letter_by_letter(letters, encoding):
    assert_composition(measured(letters, encoding), [letters])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_long_window_is_counted_in_pieces_from_end_to_end(encoding):
    letters = helpers.random_bases(63 * 300 + 128, letters="AACGTN")
    pieces = [letters[at : at + 128] for at in range(0, len(letters), 300)]
    assert_composition(measured(letters, encoding), pieces)


def cloud(count, seed, columns=6):
    return np.random.default_rng(seed).normal(size=(count, columns))


@pytest.mark.parametrize("count", [4, 50])
def test_the_distance_of_a_moved_and_stretched_copy_has_its_closed_form(count):
    rows = cloud(count, 0)
    moved = rows.mean(axis=0) + 2 + 3 * (rows - rows.mean(axis=0))
    square = 6 * 2**2 + (3 - 1) ** 2 * rows.var(axis=0, ddof=1).sum()
    assert bases.frechet(rows, moved) == pytest.approx(math.sqrt(square))
    assert bases.frechet(rows, rows[::-1]) == 0


def test_the_distance_follows_the_textbook_formula_for_unlike_covariances():
    first, second = cloud(40, 1) @ cloud(6, 2), cloud(70, 3) @ cloud(6, 4) + 1
    a, b = np.cov(first.T), np.cov(second.T)
    square = np.square(first.mean(axis=0) - second.mean(axis=0)).sum() + np.trace(a + b)
    square -= 2 * np.sqrt(np.linalg.eigvals(a @ b).real).sum()
    assert bases.frechet(first, second) == pytest.approx(math.sqrt(square))


@pytest.mark.parametrize("count", [10, 40, 600])
def test_a_split_of_any_size_from_the_same_population_lies_at_the_baseline(count):
    train, other = cloud(512, 0, 64), cloud(count, 1, 64)
    same, moved = bases.compare(train, other), bases.compare(train, other + 2)
    assert same.windows == min(count, 256)
    assert same.distance == pytest.approx(same.baseline, rel=0.1)
    assert moved.distance > 1.5 * moved.baseline


def test_too_few_windows_give_no_distance():
    assert bases.compare(cloud(500, 0), cloud(7, 1)) is None
    assert bases.compare(cloud(15, 0), cloud(500, 1)) is None


def manifest_of(shape, shards, per_shard, transform="baskerville", **track):
    tracks = [
        TrackSpec(identifier=f"t{n}", file="", strand_pair=n, **{"sum_stat": "sum"} | track)
        for n in range(shape[1])
    ]
    features = {"target": StoredFeature.of_tracks(*shape)}
    info = ShardInfo(file="f", size=0, sha256=None, split="train", records=per_shard)
    return Manifest(
        command="build",
        fingerprint="",
        options={},
        inputs={},
        record_schema=Schema(record="Example", length=8, encoding="index", features=features),
        compression="none",
        splits={"train": shards * per_shard},
        tracks=tracks,
        transform=transform,
        shards=[info] * shards,
    )


def summarised(targets, batch=2, shards=1, **facts):
    per_shard = len(targets) // shards
    manifest = manifest_of(targets.shape[1:], shards, per_shard, **facts)
    places = [("train", index * per_shard) for index in range(shards)]
    accumulator = SummaryAccumulator(manifest, places)
    for index, records in enumerate(np.split(targets.astype(np.float16), shards)):
        gatherer = accumulator.observer(index)
        for at in range(0, per_shard, batch):
            gatherer.add({"target": records[at : at + batch]})
        accumulator.merge(gatherer.result())
    return accumulator.finish(manifest)


@given(
    arrays(
        np.float16,
        st.tuples(st.sampled_from([2, 6]), st.integers(1, 8), st.sampled_from([1, 3, 33])),
        elements=st.sampled_from([0, -0.0, 0.5, 4, -4, -0.25, 2**-14]),
    )
)
def test_track_statistics_are_those_of_all_the_values(targets):
    (table,) = summarised(targets, shards=2, clip=4).tables
    columns = targets.astype(float).reshape(-1, targets.shape[2]).T
    assert not table.is_sampled
    assert [track.minimum for track in table.tracks] == columns.min(axis=1).tolist()
    assert [(t.mean, t.maximum, t.zero, t.clipped, t.is_empty) for t in table.tracks] == [
        (pytest.approx(c.mean()), c.max(), np.mean(c == 0), np.mean(abs(c) == 4), not c.any())
        for c in columns
    ]


@pytest.mark.parametrize(
    ("transform", "ceiling"), [("baskerville", 4), ("borzoi", 8), (None, 4), (None, 8)]
)
def test_a_clipped_bin_is_known_by_the_transform_or_else_by_the_maximum(transform, ceiling):
    targets = np.array([0, 0, ceiling / 2, ceiling]).reshape(1, 4, 1)
    (table,) = summarised(targets, transform=transform, clip=4, scale=2).tables
    assert table.tracks[0].clipped == 0.25


def test_a_sample_decides_neither_a_maximum_nor_that_a_track_is_all_zero():
    targets = np.zeros((6, 1 << 15, 64), np.float16)
    targets[:, :, 3:], targets[:, :, 2], targets[4, 12_345, 1] = 1, 4, 3
    targets[:, : 1 << 13, 3] = 0
    summary = summarised(targets, clip=4)
    (table,) = summary.tables
    assert table.sampled_bins == 1 << 16
    assert (table.tracks[1].mean, table.tracks[1].maximum) == (0, 3)
    assert table.tracks[3].zero == pytest.approx(0.25, abs=0.001)
    assert table.tracks == summarised(targets, batch=1, clip=4).tables[0].tracks
    assert list(findings.warnings(summary)) == [
        "1 track is zero in every bin of every record: t0. "
        "Check the files, their contig names and the scale.",
        "1 track is clipped in most bins that are not zero, in a sample of 65,536 bins: "
        "t2 (100%). Raise clip, or lower scale.",
    ]


def test_peak_calls_at_their_clip_are_no_fault_but_a_nan_is():
    targets = np.array([[[1, 1], [0, np.nan]]])
    assert list(findings.warnings(summarised(targets, clip=1, sum_stat="peak"))) == [
        "1 track is NaN or infinite in some bins: t1."
    ]


def test_most_shards_of_a_huge_dataset_send_about_four_bytes_a_track():
    design, sizes = Design(manifest_of((2, 5313), 1300, 1, clip=4), 1300), []
    for index in range(1300):
        gatherer = Gatherer(design, index, "train", index)
        gatherer.add({"target": np.zeros((1, 2, 5313), np.float16)})
        sizes.append(len(pickle.dumps(gatherer.result())))
    assert np.median(sizes) < 4.3 * 5313
    assert sum(sizes) < 40e6


def heights(path, columns):
    found = np.zeros(columns, int)
    for x, y in re.findall(r"H(\d+)V(\d+)", path):
        found[int(x) :] = int(y)
    return found.tolist()


def test_the_map_gives_a_column_to_the_splits_in_it_by_their_bases():
    contigs = Contigs(("long", "half"), np.array([4000, 2000]))
    lane = {"train": Spans.union([0, 5001], [1005, 5002]), "test": Spans.union([1005], [2000])}
    long, half = charts.rows(contigs, [lane])
    assert [(name, heights(path, long.columns)) for name, path in long.lanes[0]] == [
        ("test", [12] * 200 + [0] * 200),
        ("train", [12] * 100 + [6] + [0] * 299),
    ]
    assert [(name, heights(path, half.columns)) for name, path in half.lanes[0]] == [
        ("train", [0] * 100 + [12] + [0] * 99)
    ]


def test_thousands_of_contigs_are_laid_end_to_end_in_a_few_rows():
    contigs = Contigs(
        tuple(map(str, range(8001))), np.array([100] * 4000 + [200_000] + [100] * 4000)
    )
    last = contigs.offsets[-1000:]
    rows = charts.rows(contigs, [{"test": Spans.union(last, last + 100)}])
    assert [row.name for row in rows] == ["4000"] + ["2,000 contigs"] * 4
    assert [[heights(path, 400) for _, path in row.lanes[0]] for row in rows] == [
        *[[]] * 4,
        [[0] * 200 + [12] * 200],
    ]
