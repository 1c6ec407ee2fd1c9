"""Binning's kernels, against a value for each base."""

import numpy as np
import pytest

from genobeam.tracks.arithmetic import store_bins
from genobeam.tracks.formats.runs import INFINITY, Pooling, Runs


@pytest.mark.parametrize("width", [1, 8, 125])
@pytest.mark.parametrize("longest", [3, 200], ids=["many runs", "few runs"])
def test_stretches_that_overlap_or_lie_apart_give_their_own_bins(longest, width):
    chance = np.random.default_rng(longest)
    edges = np.cumsum(chance.integers(1, longest + 1, 20_000), dtype=np.int32)
    kept = chance.random(len(edges) - 1) < 0.8
    values = chance.choice([np.nan, *np.arange(-8, 9) / 4], kept.sum())
    runs, bases = Runs(edges[:-1][kept], edges[1:][kept], values), np.full(edges[-1] + 5000, np.nan)
    for start, end, value in zip(*runs, strict=True):
        bases[start:end] = value
    starts = np.array([0, 1_003, 9_001, edges[-1] - 7, edges[-1] + 1])
    wanted = np.concatenate([bases[at : at + 4_000] for at in starts])
    for pool in ("sum", "max", "min", "bases"):
        pooling = Pooling(starts, starts + 4_000, 1 if pool == "bases" else width, pool, np.nan)
        for piece in (slice(0, 0), slice(0, 7), slice(7, None)):
            pooling.add(Runs(*(column[piece] for column in runs)))
        rows = np.nan_to_num(wanted).reshape(-1, width)
        right = wanted if pool == "bases" else getattr(rows, pool)(axis=1)
        np.testing.assert_array_equal(pooling.bins(), right)


def test_infinite_bases_of_both_signs_make_no_nan():
    pooling = Pooling(np.array([0]), np.array([4]), 2, "sum")
    pooling.add(Runs(np.array([0, 1]), np.array([1, 3]), np.array([-np.inf, np.inf])))
    assert pooling.bins().tolist() == [0, INFINITY]


def test_bins_are_rounded_to_float16_as_numpy_rounds_them():
    every = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = (every[1:] + every[:-1]) / 2
    sizes = np.r_[every, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), 1e-300, 1e9]
    values, first = np.r_[sizes, -sizes], np.zeros(1, np.int64)
    stored, peaks, beyond = np.empty((1, len(values)), np.uint16), np.zeros(1), first.copy()
    store_bins(values, first, first, len(values), 65504.0, stored, peaks, beyond)
    right = values.clip(-65504, 65504).astype(np.float16)
    np.testing.assert_array_equal(stored[0], right.view(np.uint16))
    assert (peaks[0], beyond[0]) == (1e9, 2)
