"""Datasets with an index, and in Zarr, keep opening. The fixtures are never rewritten."""

from pathlib import Path

import numpy as np
import pytest
from helpers import one_hot

import genobeam

FROZEN = Path(__file__).parents[1] / "fixtures/containers"
BASES = "".join((FROZEN / "genome.fa").read_text().split()[1:])


@pytest.mark.parametrize("name", ["indexed", "zarr"])
def test_a_frozen_dataset_validates_and_gives_any_record(cli, cache, name):
    """Row n starts at 10 n and has the label n. Its track's bins hold n and n + 1."""
    if name == "zarr":
        pytest.importorskip("zarr")
    assert cli("validate", FROZEN / name).status == 0
    records = genobeam.open_dataset(FROZEN / name).records("train")
    assert len(records) == 90
    for n in (89, 0, 45, 63, 64):
        assert (records[n]["start"], records[n]["label"]) == (10 * n, n)
        assert np.array_equal(records[n]["sequence"], one_hot(BASES[10 * n : 10 * n + 20]))
        assert records[n]["target"].tolist() == [[n], [n + 1]]
    assert not list(cache.rglob("indexes"))
