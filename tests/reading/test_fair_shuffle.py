"""Shuffled reading of rows that are stored sorted, on one rank and on several."""

from itertools import islice

import numpy as np
import pytest
from helpers import build, random_bases, write_fasta, write_rows

import genobeam

ROWS = 3001


def labels(elements):
    return np.array([label for element in elements for label in np.ravel(element["label"])], int)


def read(dataset, kind, split="train", **options):
    options = {"shuffle": True, "features": ["label"]} | options
    if kind == "native":
        import tensorflow as tf

        tf.random.set_seed(None)  # one that an earlier test left would change the order
        return dataset.tensorflow(split, native=True, **options)
    if kind == "torch":
        pytest.importorskip("torch")
    return getattr(dataset, kind)(split, **options)


def quarters(found):
    """The share of these rows that is from each quarter of the file."""
    return np.bincount(found * 4 // ROWS, minlength=4) / len(found)


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Builds rows that keep their file's order, each labelled with its number."""
    folder = tmp_path_factory.mktemp("sorted")
    rows = [("c", 20 * n, 20 * n + 20, "train", n) for n in range(ROWS)]
    options = {
        "fasta": write_fasta(folder / "genome.fa", {"c": random_bases(20 * ROWS)}),
        "intervals": write_rows(folder / "rows.bed", rows),
        "label_column": 5,
    }
    return lambda name, **more: build(out=folder / name, **options | more)


@pytest.fixture(scope="module")
def in_order(make):
    return make("two-shards", length=20, records_per_shard=2000)


@pytest.mark.parametrize("kind", ["numpy", "torch", "tensorflow", "native"])
def test_ranks_get_as_many_batches_and_a_fair_sample(in_order, kind):
    ranks = [list(read(in_order, kind, batch_size=250, rank=n, world_size=3)) for n in range(3)]
    assert list(map(len, ranks)) == [5, 5, 5]  # 1,000 rows would make only four
    assert set(labels(batch for rank in ranks for batch in rank)) == set(range(ROWS))
    for batches in ranks:
        np.testing.assert_allclose(quarters(labels(batches)), 0.25, atol=0.03)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"batch_size": 5}, [[5, 5, 1], [5, 5, 2]]),
        ({"batch_size": 11}, [[11, 1], [11, 1]]),
        ({"batch_size": 6, "drop_remainder": True}, [[6, 6], [6, 6]]),
        ({"batch_size": 11, "even_ranks": False}, [[11], [11, 1]]),
    ],
    ids=str,
)
def test_a_record_is_repeated_only_where_a_rank_would_be_a_batch_short(toy, options, sizes):
    ranks = [read(toy.dataset, "numpy", rank=n, world_size=2, **options) for n in range(2)]
    assert [[len(batch["label"]) for batch in rank] for rank in ranks] == sizes


@pytest.mark.parametrize("kind", ["numpy", "native"])
def test_unshuffled_ranks_give_each_record_once(in_order, kind):
    options = {"shuffle": False, "batch_size": 250, "world_size": 3}
    found = [labels(read(in_order, kind, rank=n, **options)) for n in range(3)]
    assert np.concatenate(found).tolist() == list(range(ROWS))


@pytest.mark.parametrize("kind", ["numpy", "native", "zarr", "variable"])
def test_a_small_buffer_gives_a_fair_sample_throughout_the_epoch(in_order, make, kind):
    if kind == "zarr":
        pytest.importorskip("zarr")
        in_order, kind = make("zarr", length=20, format="zarr"), "numpy"
    elif kind == "variable":
        in_order, kind = make("variable", variable_length=True), "numpy"
    found = labels(read(in_order, kind, batch_size=100, shuffle_buffer=128))
    assert sorted(found) == list(range(ROWS))
    for stretch in np.array_split(found, 6):
        np.testing.assert_allclose(quarters(stretch), 0.25, atol=0.1)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_each_workers_batches_are_fair(in_order):
    seen = []
    for rank in range(2):
        reader = read(in_order, "torch", batch_size=500, rank=rank, world_size=2)
        options = {"batch_size": None, "num_workers": 3, "multiprocessing_context": "fork"}
        batches = list(genobeam.torch_loader(reader, **options))
        assert sorted(len(batch["label"]) for batch in batches) == [1, 500, 500, 500]
        for found in (labels([batch]) for batch in batches if len(batch["label"]) > 1):
            np.testing.assert_allclose(quarters(found), 0.25, atol=0.06)
        seen += labels(batches).tolist()
    assert set(seen) == set(range(ROWS))


def test_rows_that_alternate_are_shared_fairly_too(toy):
    for rank in range(2):
        assert 0.3 < np.mean(labels(read(toy.dataset, "numpy", rank=rank, world_size=2)) % 2) < 0.7


def test_each_rank_gets_some_of_every_fold(tmp_path):
    fasta = write_fasta(tmp_path / "genome.fa", {f"c{n}": random_bases(200, n) for n in range(4)})
    dataset = build(fasta=fasta, length=20, folds=4, out=tmp_path / "out")
    for rank in range(2):
        records = dataset.numpy(list(dataset.splits), shuffle=True, rank=rank, world_size=2)
        assert len({record["chrom"] for record in records}) == 4


def test_runs_of_rows_are_resumed_exactly(in_order):
    options = {"batch_size": 50, "shuffle_buffer": 640, "rank": 1, "world_size": 2}
    unbroken, stopped, resumed = (read(in_order, "numpy", **options) for _ in range(3))
    before = list(islice(stopped, 7))
    resumed.load_state_dict(stopped.state_dict())
    assert labels([*before, *resumed]).tolist() == labels(unbroken).tolist()
