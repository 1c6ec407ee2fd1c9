from collections import Counter

import numpy as np
import pytest
from helpers import NO_SPLITS, build, random_bases, write_fasta
from hypothesis import given, settings
from hypothesis import strategies as st

import genobeam
from genobeam import InputError

ALL = list(range(23))


def labels(elements):
    return [int(label) for element in elements for label in np.atleast_1d(element["label"])]


def stacked(records):
    return {name: np.array([record[name] for record in records]) for name in records[0]}


def test_records_come_in_stored_order_with_the_values_of_the_inputs(toy, reader, plain):
    assert plain(getattr(toy.dataset, reader)("train")) == plain(toy.records)


@pytest.mark.parametrize(
    ("encoding", "compression"),
    [("index", "gzip"), ("bits", "none"), ("float16", "zlib"), ("float32", "none")],
)
def test_every_stored_form_reads_alike(toy, plain, encoding, compression):
    dataset = toy.make(encoding, encoding=encoding, compression=compression)
    assert plain(dataset.numpy("train")) == plain(toy.records)


@pytest.mark.parametrize(("drop", "stop"), [(False, 23), (True, 20)])
def test_batches_run_across_shards(toy, reader, plain, drop, stop):
    batches = getattr(toy.dataset, reader)("train", batch_size=5, drop_remainder=drop)
    expected = [stacked(toy.records[at : at + 5]) for at in range(0, stop, 5)]
    assert plain(batches) == plain(expected)
    assert len(batches) == len(expected)


@pytest.mark.parametrize("reader", ["tensorflow", "torch"], indirect=True)
@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "seed": 3, "epoch": 2, "repeat": 2},
        {"batch_size": 4, "shuffle": True, "shuffle_buffer": 5, "drop_remainder": True},
        {"batch_size": 1, "tracks": ["c", 0], "length": 40, "bins": 2},
        {"batch_size": 7, "shift": 3, "reverse_complement": True},
        {"rank": 1, "world_size": 4, "even_ranks": True, "reverse_complement": "always"},
        {"rank": 0, "world_size": 30, "repeat": True},
    ],
    ids=str,
)
def test_the_readers_agree_over_two_passes(toy, reader, plain, options):
    ours, theirs = (getattr(toy.dataset, name)("train", **options) for name in ("numpy", reader))
    assert [plain(theirs), plain(theirs)] == [plain(ours), plain(ours)]


def test_shuffling_follows_the_seed_and_the_epoch_alone(toy):
    def shuffled(**options):
        return toy.dataset.numpy("train", shuffle=True, **options)

    passes = shuffled()
    orders = [labels(passes) for _ in range(3)]
    assert all(sorted(order) == ALL for order in orders)
    assert len({tuple(order) for order in [*orders, ALL, labels(shuffled(seed=1))]}) == 5
    assert labels(shuffled(repeat=3)) == orders[0] + orders[1] + orders[2]
    assert labels(shuffled(epoch=2, batch_size=4)) == orders[2]
    passes.set_epoch(1)
    assert labels(passes) == orders[1]


def test_a_small_buffer_draws_from_several_shards_of_shuffled_records(tmp_path):
    fasta = write_fasta(tmp_path / "genome.fa", {"c": random_bases(230)})
    dataset = build(fasta=fasta, length=10, records_per_shard=9, out=tmp_path / "o", **NO_SPLITS)
    stored = [record["start"] for record in dataset.numpy("train")]
    passes = dataset.numpy("train", shuffle=True, shuffle_buffer=6)
    assert {stored.index(next(iter(passes))["start"]) for _ in range(60)} == {0, 1, 9, 10, 18, 19}


def test_repeat_can_have_no_end(toy, reader):
    endless = getattr(toy.dataset, reader)("train", repeat=True)
    assert labels(record for record, _ in zip(endless, range(69), strict=False)) == ALL * 3
    with pytest.raises(TypeError):
        len(endless)


def test_batches_that_are_kept_are_not_written_over(toy):
    views = [batch["sequence"][0, 2:] for batch in toy.dataset.numpy("train", batch_size=1)]
    np.testing.assert_array_equal(views, [record["sequence"][2:] for record in toy.records])


def test_tracks_are_chosen_by_identifier_or_position(toy, plain):
    expected = [record | {"target": record["target"][:, [2, 0]]} for record in toy.records]
    assert plain(toy.dataset.numpy("train", tracks=["c", 0])) == plain(expected)


@pytest.mark.parametrize(
    ("options", "bases", "bins"),
    [({"length": 56}, 4, 0), ({"length": 32}, 16, 1), ({"bins": 2}, 0, 2)],
)
def test_a_crop_keeps_the_centre_and_its_coordinates(toy, plain, options, bases, bins):
    expected = [
        record
        | {"sequence": record["sequence"][bases : 64 - bases]}
        | {"target": record["target"][bins : 6 - bins]}
        | {"start": record["start"] + bases, "end": record["end"] - bases}
        for record in toy.records
    ]
    assert plain(toy.dataset.numpy("train", **options)) == plain(expected)


@pytest.mark.parametrize("mirror", [True, False])
def test_an_odd_crop_equals_a_build_of_that_length_on_both_strands(toy, plain, cli, out, mirror):
    options = {"strands": "+-", "stranded": True, "targets": None, "crop": 0, "encoding": "index"}
    wide, narrow = (
        toy.make(f"odd{length}{mirror}", length=length, mirror_strands=mirror, **options)
        for length in (64, 31)
    )
    expected = plain(narrow.numpy("train"))
    assert cli("convert", wide.path, "--out", out, "--encoding", "bits").status == 0
    for dataset in (wide, genobeam.open_dataset(out)):
        assert plain(dataset.numpy("train", length=31)) == expected
        assert plain(dataset.tensorflow("train", length=31, native=True)) == expected


@settings(max_examples=max(settings().max_examples // 3, 1))
@given(st.integers(1, 30), st.sampled_from([None, 1, 4]), st.booleans())
def test_ranks_share_an_epoch_even_if_their_seeds_differ(toy, ranks, batch_size, even):
    options = {"world_size": ranks, "batch_size": batch_size, "even_ranks": even, "shuffle": True}
    readers = [toy.dataset.numpy("train", rank=n, seed=n, **options) for n in range(ranks)]
    shares = [list(each) for each in readers]
    assert list(map(len, shares)) == list(map(len, readers))
    seen = Counter(label for share in shares for label in labels(share))
    assert sorted(seen) == ALL
    assert seen.total() == (-(-23 // ranks) * ranks if even else 23)
    assert not even or len(set(map(len, shares))) == 1


def test_counts_can_stop_early(toy):
    assert (toy.dataset.count(), toy.dataset.count("train", stop_at=5)) == (23, 5)
    pattern = f"{toy.dataset.path}/tfrecords/*.tfr"
    assert [genobeam.count(pattern, stop_at=n) for n in (None, 0, 10, 99)] == [23, 0, 10, 23]
    with pytest.raises(InputError, match="stop_at must be a whole number from 0, not -1"):
        genobeam.count(pattern, stop_at=-1)
    with pytest.raises(InputError, match=r"nothing\* is not a file"):
        genobeam.count([pattern, f"{toy.dataset.path}/nothing*"], stop_at=1)


def test_any_tfrecord_files_can_be_counted(tmp_path):
    import tensorflow as tf

    paths = [tmp_path / f"[{kind}].tfrecord" for kind in ("plain", "zlib", "gzip")]
    for path, kind in zip(paths, ("", "ZLIB", "GZIP"), strict=True):
        with tf.io.TFRecordWriter(str(path), kind) as writer:
            for size in (0, 1, 70_000, 5):
                writer.write(b"x" * size)
    assert genobeam.count(paths) == 12
    paths[0].write_bytes(paths[0].read_bytes()[:-1])
    assert genobeam.count(paths[0], stop_at=3) == 3
    with pytest.raises(genobeam.ValidationError, match=r"\[plain\].tfrecord .* cut short"):
        genobeam.count(paths)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batchsize": 2}, "no option 'batchsize'. Did you mean batch_size"),
        ({"batch_size": 0}, "batch_size must be a whole number from 1, not 0"),
        ({"shift": True}, "shift must be a whole number from 0, not True"),
        ({"seed": None}, "seed must be a whole number"),
        ({"shuffle": 1000}, "shuffle must be True or False, not 1000"),
        ({"shuffle_buffer": 10}, "no effect without shuffle"),
        ({"repeat": 0}, "repeat must be a number of epochs"),
        ({"rank": 2, "world_size": 2}, "rank 2 is not below world_size 2"),
        ({"reverse_complement": "yes"}, "reverse_complement must be"),
        ({"drop_remainder": True}, "needs a batch_size"),
        ({"batch_size": 2, "bucket": True}, "variable-length records only"),
        ({"tracks": [3]}, "no track '3'. There are 3"),
        ({"tracks": []}, "choice of tracks is empty"),
        ({"length": 65}, "more than the 64 bases stored"),
        ({"bins": 3}, "3 bins cannot be centred"),
        ({"length": 16, "bins": 4}, "4 bins cannot be centred"),
    ],
)
def test_a_bad_option_is_refused_before_reading(toy, options, message):
    with pytest.raises(InputError, match=message):
        toy.dataset.numpy("train", **options)


def test_an_unknown_split_is_refused(toy, reader):
    with pytest.raises(InputError, match=r"no split 'trian'\. Did you mean train"):
        getattr(toy.dataset, reader)("trian")


def test_keras_gets_a_new_whole_epoch_each_time(toy):
    import keras
    import tensorflow as tf

    seen = []

    class Recorder(keras.Model):
        def train_step(self, batch):
            tf.numpy_function(lambda found: seen.extend(found.tolist()), [batch["label"]], [])
            return {}

    model = Recorder()
    model.compile(jit_compile=False)
    batches = toy.dataset.tensorflow("train", batch_size=5, shuffle=True)
    model.fit(batches, epochs=3, shuffle=False, verbose=0)
    assert seen == labels(toy.dataset.numpy("train", shuffle=True, repeat=3))
