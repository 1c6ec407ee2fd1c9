"""Histograms of tracks, their correlation, and the faults that these show."""

import numpy as np
import pytest
from report.test_statistics import summarised

from genobeam.report import findings, signals
from genobeam.report.signals import Likeness
from genobeam.tracks.spec import TrackSpec

CHANCE = np.random.default_rng(0)


def specs(names):
    """Names that differ only in a last + or - are a pair."""
    other = [name.translate(str.maketrans("+-", "-+")) for name in names]
    return [
        TrackSpec(identifier=name, file="", sum_stat="sum", strand_pair=names.index(partner))
        for name, partner in zip(names, other, strict=True)
    ]


def test_a_histogram_is_numpys():
    targets = CHANCE.integers(-7, 90, (6, 50, 2))
    (table,) = summarised(targets, shards=2).tables
    for track, values in zip(table.tracks, targets.reshape(-1, 2).T, strict=True):
        assert track.histogram == np.histogram(values, 12)[0].tolist()


def test_correlations_are_numpys_across_blocks(monkeypatch):
    monkeypatch.setattr(signals, "_BLOCK", 3)
    sample = (CHANCE.normal(size=(200, 4)) @ CHANCE.normal(size=(4, 10))).astype(np.float16)
    expected = np.corrcoef(sample.T.astype(float))
    found = Likeness.of(np.insert(sample, 10, 7, axis=1), [])
    np.testing.assert_allclose(found.matrix[:10, :10], expected, atol=1e-4)
    assert np.isnan(found.matrix[10]).all()
    np.fill_diagonal(expected, -1)
    assert found.closest.tolist() == [*expected.argmax(axis=1), -1]


def test_a_scaled_copy_is_called_out_and_a_replicate_or_a_shared_spike_is_not():
    rates = CHANCE.gamma(0.5, 20, (4, 500))
    one, replicate, spiked, other = CHANCE.poisson([rates, rates, rates / 9, rates[::-1] / 9])
    spiked[0, 0] = other[0, 0] = 60_000
    summary = summarised(np.stack([one, replicate, spiked, other, one * 0.3], axis=-1))
    (warning,) = findings.warnings(summary)
    assert "1 track is a copy of another" in warning and "t4 of t0" in warning
    assert findings.fault(summary.tables[0].tracks[4], summary.tables[0]) == "copy of #0"


@pytest.mark.parametrize("swapped", [False, True])
def test_a_pair_whose_strands_go_against_the_others_is_called_out(swapped):
    genes = CHANCE.gamma(1, 9, (2, 2000)) * (CHANCE.random((2, 2000)) < 0.2)
    a, b, c = (CHANCE.poisson(genes + 0.2) for _ in range(3))
    sample = np.concatenate([a, b[::-1], c[::-1] if swapped else c]).T.astype(np.float16)
    found = Likeness.of(sample, specs(["a+", "a-", "b-", "b+", "c+", "c-"]))
    assert found.swapped == ([4] if swapped else [])
