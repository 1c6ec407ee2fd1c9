from collections import Counter
from itertools import islice

import pytest

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
ALL = list(range(23))


def labels(batches):
    return [label for batch in batches for label in batch["label"].reshape(-1).tolist()]


def forked(reader, workers, **options):
    options = {"batch_size": None, "multiprocessing_context": "fork", "timeout": 300} | options
    return DataLoader(reader, num_workers=workers, **options)


@pytest.mark.parametrize(("ranks", "workers", "batch_size"), [(1, 5, None), (2, 4, 5), (3, 2, 2)])
def test_each_record_comes_once_with_more_workers_than_shards(toy, ranks, workers, batch_size):
    seen = []
    for rank in range(ranks):
        options = {"rank": rank, "world_size": ranks, "batch_size": batch_size, "shuffle": True}
        loader = forked(toy.dataset.torch("train", **options), workers)
        batches = list(loader)
        assert len(batches) == len(loader)
        seen += labels(batches)
    assert sorted(seen) == ALL


@pytest.mark.parametrize(
    ("context", "persistent"), [("fork", False), ("fork", True), ("spawn", True)]
)
def test_workers_move_on_to_the_next_epoch(toy, context, persistent):
    reader = toy.dataset.torch("train", shuffle=True, batch_size=4)
    loader = forked(reader, 2, multiprocessing_context=context, persistent_workers=persistent)
    first, second = labels(loader), labels(loader)
    assert sorted(first) == sorted(second) == ALL
    assert first != second
    reader.set_epoch(0)
    assert [labels(loader), labels(loader)] == [first, second]


@pytest.mark.parametrize("who_batches", ["reader", "loader"])
def test_even_ranks_take_the_same_number_of_steps(toy, who_batches):
    def batches(rank, even):
        sizes = {"reader": None, "loader": None, who_batches: 11}
        reader = toy.dataset.torch(
            "train", rank=rank, world_size=2, even_ranks=even, batch_size=sizes["reader"]
        )
        return list(forked(reader, 2, batch_size=sizes["loader"]))

    first, second = batches(0, even=True), batches(1, even=True)
    assert [len(batch["label"]) for batch in first] == [len(batch["label"]) for batch in second]
    assert sorted(labels(first + second)) == [0, *ALL]


def test_endless_workers_favour_no_record(toy):
    loader = forked(toy.dataset.torch("train", batch_size=8, repeat=True), 2)
    assert Counter(labels(islice(loader, 3 * 6))) == dict.fromkeys(ALL, 6)


def test_workers_give_the_values_of_the_numpy_reader(toy, plain):
    options = {"shift": 2, "reverse_complement": True}
    records = forked(toy.dataset.torch("train", **options), 3)
    in_order = sorted(records, key=lambda record: record["label"])
    assert plain(in_order) == plain(toy.dataset.numpy("train", **options))


def test_a_reader_that_is_made_under_another_default_device_still_reads(toy):
    with torch.device("meta"):  # as with "cuda", which a forked worker cannot use
        reader = toy.dataset.torch("train")
    assert sorted(labels(forked(reader, 2))) == ALL
