"""Sets of positions, against an array with a flag for each position."""

import numpy as np
import pytest

from genobeam.intervals import Spans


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
