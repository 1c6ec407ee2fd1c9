import json
from itertools import islice

import pytest
from helpers import NO_SPLITS, build, random_bases, write_fasta

import genobeam
from genobeam import InputError
from genobeam.dataset.stored import StoredDataset
from genobeam.reading import order

OPTIONS = [
    {},
    {"shuffle": True, "shift": 2, "reverse_complement": True},
    {"shuffle": True, "shuffle_buffer": 4, "batch_size": 3, "repeat": 2, "epoch": 5},
    {"shuffle": True, "batch_size": 2, "drop_remainder": True, "rank": 1, "world_size": 2},
    {"shuffle": True, "rank": 0, "world_size": 2, "even_ranks": True},
]


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    """About six of the toy's records, so that their sizes decide the order."""
    monkeypatch.setattr(order, "BUFFER_BYTES", 3400)


def check_every_place(make, plain, step=1):
    unbroken = make()
    expected = [plain(unbroken), plain(unbroken)]
    for stop in range(0, len(expected[0]) + 1, step):
        stopped, resumed = make(), make()
        before = plain(islice(stopped, stop))
        resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
        assert [before + plain(resumed), plain(resumed)] == expected


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_resumed_reader_gives_what_it_would_have_given(toy, plain, options):
    check_every_place(lambda: toy.dataset.numpy("train", **options), plain, step=2)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "shuffle_buffer": 4}])
def test_what_came_before_is_not_read(toy, options, monkeypatch):
    stopped, resumed = (toy.dataset.numpy("train", batch_size=2, **options) for _ in range(2))
    before = {label for batch in islice(stopped, 7) for label in batch["label"].tolist()}
    resumed.load_state_dict(stopped.state_dict())
    read, take, stream = [], StoredDataset.take_packed, StoredDataset.stream_packed

    def fetching(dataset, numbers, names):
        read.extend(numbers)
        return take(dataset, numbers, names)

    def streaming(dataset, segment, names):
        read.extend(range(segment.first + segment.start, segment.first + segment.stop))
        return stream(dataset, segment, names)

    def in_batches(dataset, numbers, names, batches=StoredDataset.batches):
        read.extend(numbers)
        return batches(dataset, numbers, names)

    monkeypatch.setattr(StoredDataset, "batches", in_batches)
    monkeypatch.setattr(StoredDataset, "take_packed", fetching)
    monkeypatch.setattr(StoredDataset, "stream_packed", streaming)
    list(resumed)
    assert sorted(read) == sorted(set(range(23)) - before)


def test_sorted_batches_are_resumed_too(toy, plain, uneven):
    options = {"batch_size": 2, "bucket": True, "shuffle": True}
    check_every_place(lambda: uneven.numpy("train", **options), plain, step=9)


def test_the_state_of_one_rank_resumes_another(plain, uneven):
    """The records' sizes differ, so each rank's buffer fills in its own way."""
    first, second, resumed = (
        uneven.numpy("train", shuffle=True, rank=rank, world_size=2) for rank in (0, 1, 1)
    )
    list(islice(first, 20))
    resumed.load_state_dict(first.state_dict())
    assert plain(resumed) == plain(second)[20:]


def test_several_datasets_are_resumed_too(toy, plain):
    both = genobeam.combine({"a": toy.dataset, "b": toy.dataset})
    check_every_place(lambda: both.numpy("train", shuffle=True, batch_size=4), plain, step=3)


def test_a_state_saved_after_a_pass_starts_the_next_epoch(toy, plain):
    first, second = (toy.dataset.numpy("train", shuffle=True) for _ in range(2))
    list(first)
    second.load_state_dict(first.state_dict())
    assert plain(second) == plain(toy.dataset.numpy("train", shuffle=True, epoch=1))


def test_set_epoch_keeps_a_place_only_in_the_same_epoch(toy):
    reader = toy.dataset.numpy("train", epoch=3)
    list(islice(reader, 20))
    state = reader.state_dict()
    for epoch, rest in [(3, 3), (4, 23)]:
        reader.load_state_dict(state)
        reader.set_epoch(epoch)
        assert sum(1 for _ in reader) == rest


def test_the_state_of_another_reader_is_refused(toy):
    reader = toy.dataset.numpy("train", batch_size=2, shuffle=True)
    next(iter(reader))
    other = toy.dataset.numpy("train", batch_size=4, shuffle=True)
    with pytest.raises(InputError, match="different reader: batch_size was 2 and is 4"):
        other.load_state_dict(reader.state_dict())
    with pytest.raises(InputError, match="not what a reader's state_dict"):
        other.load_state_dict({"step": 3})
    reader.load_state_dict(reader.state_dict() | {"workers": 2})
    with pytest.raises(InputError, match="with 2 workers, and cannot be resumed with 1"):
        iter(reader)


def test_shuffled_records_keep_the_order_that_a_seed_has_always_given(tmp_path):
    fasta = write_fasta(tmp_path / "genome.fa", {"c": random_bases(230)})
    dataset = build(fasta=fasta, length=10, records_per_shard=9, out=tmp_path / "o", **NO_SPLITS)
    stored = [record["start"] for record in dataset.numpy("train")]
    options = {"seed": 7, "shuffle_buffer": 3, "rank": 1, "world_size": 2, "epoch": 2}
    found = [
        stored.index(each["start"]) for each in dataset.numpy("train", shuffle=True, **options)
    ]
    assert found == [19, 11, 12, 20, 18, 13, 21, 22, 16, 17, 15, 14]
