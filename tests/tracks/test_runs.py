"""Several stretches read in one pass, against a value for each base."""

import numpy as np
import pytest

from genobeam.tracks.formats.base import Runs


@pytest.mark.parametrize("longest", [3, 200], ids=["many runs", "few runs"])
def test_stretches_that_overlap_or_lie_apart_give_their_own_bins(longest):
    chance = np.random.default_rng(longest)
    edges = np.cumsum(chance.integers(1, longest + 1, 20_000), dtype=np.int32)
    kept = chance.random(len(edges) - 1) < 0.8
    runs = Runs(edges[:-1][kept], edges[1:][kept], chance.integers(9, size=kept.sum()) / 4)
    bases = np.zeros(edges[-1] + 5_000)
    for start, end, value in zip(*runs, strict=True):
        bases[start:end] = value
    starts = np.array([0, 1_003, 9_001, edges[-1] - 7, edges[-1] + 1])
    expected = np.concatenate([bases[at : at + 4_000] for at in starts]).reshape(-1, 8)
    within = runs.within(starts, starts + 4_000)
    np.testing.assert_array_equal(within.sums(len(expected), 8), expected.sum(axis=1))
    np.testing.assert_array_equal(within.maxima(len(expected), 8), expected.max(axis=1))
