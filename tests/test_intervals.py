"""The module of intervals, against arrays with a flag for each position or each pair."""

import numpy as np
import pytest

from genobeam.intervals import IntervalIndex, Spans, SplitOverlaps, expand


@pytest.mark.parametrize("count", [0, 1, 30, 20_000])  # many positions are searched another way
def test_spans_hold_the_positions_of_their_intervals(count):
    chance, size = np.random.default_rng(count), 20 * count + 50

    def intervals(number):
        starts = chance.integers(size - 12, size=number)
        return starts, starts + chance.integers(12, size=number)

    given, asked = intervals(count), intervals(count + 50)
    is_in = np.zeros(size, bool)
    for start, end in zip(*given, strict=True):
        is_in[start:end] = True
    spans = Spans.union(*given)
    edges = np.flatnonzero(np.diff(is_in, prepend=False, append=False))
    assert (spans.starts.tolist(), spans.ends.tolist()) == (list(edges[::2]), list(edges[1::2]))
    expected = [int(is_in[start:end].sum()) for start, end in zip(*asked, strict=True)]
    assert spans.covered(*asked).tolist() == expected
    assert spans.overlaps(*asked).tolist() == [bases > 0 for bases in expected]


def random_windows(seed):
    """Some are empty, and a few are long enough to hold many others."""
    chance = np.random.default_rng(seed)
    starts = chance.integers(-20, 600, size=chance.integers(1, 80))
    ends = starts + chance.choice([0, 1, 5, 20, 150], len(starts), p=[0.1, 0.2, 0.4, 0.25, 0.05])
    split = (starts // 90 + (chance.random(len(starts)) < 0.1)) % 4
    shares_a_base = np.maximum.outer(starts, starts) < np.minimum.outer(ends, ends)
    return (starts, ends), split, shares_a_base


@pytest.mark.parametrize("seed", range(30))
def test_the_index_misses_no_overlap(seed):
    intervals, _, shares_a_base = random_windows(seed)
    offered = np.zeros_like(shares_a_base)
    offered[IntervalIndex(intervals).candidates(*intervals)] = True
    assert offered[shares_a_base].all()


@pytest.mark.parametrize("seed", range(30))
def test_overlaps_between_splits_are_those_of_all_pairs(seed):
    intervals, split, shares_a_base = random_windows(seed)
    overlaps = SplitOverlaps(IntervalIndex(intervals), split)
    touches = (shares_a_base & (split[:, None] != split)).any(axis=1)
    assert overlaps.touches_another().tolist() == touches.tolist()
    lost = np.zeros(len(split), bool)
    for window in np.argsort(-split):
        lost[window] = (shares_a_base[window] & (split > split[window]) & ~lost).any()
    assert overlaps.giving_way().tolist() == lost.tolist()


def test_ranges_are_laid_end_to_end():
    owners, numbers = expand(np.array([7, 3, 0]), np.array([2, 0, 3]))
    assert (owners.tolist(), numbers.tolist()) == ([0, 0, 2, 2, 2], [7, 8, 0, 1, 2])
