"""The tf.data pipeline that has no Python in it."""

import json
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import manifest, one_hot, opposite, window
from tensorflow.python.distribute.input_ops import auto_shard_dataset

import genobeam

ALL = list(range(23))


def labels(elements):
    return [int(label) for element in elements for label in np.atleast_1d(element["label"])]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 5, "tracks": ["c", 0], "length": 33, "bins": 2, "channels_first": True},
        {"batch_size": 4, "drop_remainder": True, "reverse_complement": "always", "dtype": "int8"},
        {"rank": 1, "world_size": 4, "even_ranks": True, "repeat": 2, "features": ["sequence"]},
        {"rank": 0, "world_size": 30, "repeat": True, "shuffle": True, "even_ranks": False},
    ],
    ids=str,
)
def test_it_gives_the_values_of_the_numpy_reader(toy, plain, options):
    native = toy.dataset.tensorflow("train", native=True, **options)
    assert plain(native) == plain(toy.dataset.numpy("train", **options))
    assert native.element_spec == toy.dataset.tensorflow("train", **options).element_spec


@pytest.mark.parametrize(("encoding", "compression"), [("index", "gzip"), ("float16", "none")])
def test_other_stored_forms(toy, plain, encoding, compression):
    dataset = toy.make(f"native-{encoding}", encoding=encoding, compression=compression)
    assert plain(dataset.tensorflow("train", native=True)) == plain(toy.records)


@pytest.mark.parametrize(
    "options",
    [{"reverse_complement": "always", "dtype": "int64"}, {"bucket": True, "drop_remainder": True}],
    ids=str,
)
def test_variable_lengths(uneven, plain, options):
    native = uneven.tensorflow("train", native=True, batch_size=2, **options)
    assert plain(native) == plain(uneven.numpy("train", batch_size=2, **options))


def test_each_pass_has_a_new_order_and_new_augmentation(toy):
    options = {"shuffle": True, "shift": 3, "reverse_complement": True}
    dataset = toy.dataset.tensorflow("train", native=True, **options)
    passes = [list(dataset.as_numpy_iterator()) for _ in range(2)]
    assert labels(passes[0]) != labels(passes[1])
    assert sorted(labels(passes[0])) == sorted(labels(passes[1])) == ALL
    places = [{(r["start"], r["strand"]) for r in records} for records in passes]
    assert places[0] != places[1]
    for record in passes[0]:
        stored = toy.records[record["label"]]
        shift = record["start"] - stored["start"]
        bases = window(toy.bases[stored["start"] : stored["end"]], shift, shift + 64)
        bases = opposite(bases) if record["strand"] == b"-" else bases
        assert abs(shift) <= 3
        np.testing.assert_array_equal(record["sequence"], one_hot(bases))


def test_an_epoch_is_the_same_by_whichever_way_it_is_reached(toy, plain):
    def reader(**options):
        return toy.dataset.tensorflow("train", native=True, shuffle=True, shift=3, **options)

    looped, resumed, doubled = reader(), reader(epoch=2), reader(repeat=2)
    epochs = [plain(looped) for _ in range(4)]
    assert [plain(resumed), plain(resumed)] == epochs[2:]
    assert [plain(doubled), plain(doubled)] == [epochs[0] + epochs[1], epochs[2] + epochs[3]]
    assert epochs[0] != epochs[1]


MIRRORED = """
import json, sys, tensorflow as tf, genobeam
halves = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
both, passes = genobeam.combine({"a": sys.argv[1], "b": sys.argv[1]}), []
for native in (False, True):
    batches = both.tensorflow("train", native=native, batch_size=8, shuffle=True)
    shared = strategy.experimental_distribute_dataset(batches)
    for _ in range(2):
        parts = [part for batch in shared for part in strategy.experimental_local_results(batch)]
        pairs = [zip(p["dataset"].numpy(), p["label"].numpy(), strict=True) for p in parts]
        passes.append([[name.decode(), int(label)] for each in pairs for name, label in each])
print(json.dumps(passes))
"""


def test_a_mirrored_strategy_divides_the_batches_of_several_datasets(toy):
    command = [sys.executable, "-c", MIRRORED, toy.dataset.path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    passes = json.loads(done.stdout)
    assert [sorted(each) for each in passes] == [[[name, n] for name in "ab" for n in ALL]] * 4
    assert passes[0] != passes[1] and passes[2] != passes[3]


@pytest.mark.parametrize(("ranks", "batches"), [(1, 10), (2, 1)])
def test_a_checkpoint_resumes_it_exactly(toy, plain, tmp_path, ranks, batches):
    def start():
        options = {"shuffle_buffer": 6, "batch_size": 4, "reverse_complement": True, "repeat": 3}
        options |= {"world_size": ranks}
        return iter(toy.dataset.tensorflow("train", native=True, shuffle=True, **options))

    unbroken, resumed = start(), start()
    list(islice(unbroken, 8))
    path = tf.train.Checkpoint(batches=unbroken).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(batches=resumed).read(path)
    rest = plain(resumed)
    assert len(rest) == batches
    assert rest == plain(unbroken)


def test_its_graph_holds_no_python(toy):
    def operations(**options):
        dataset = toy.dataset.tensorflow("train", shuffle=True, shift=1, **options)
        graph = tf.compat.v1.GraphDef.FromString(dataset._as_serialized_graph().numpy())
        return {node.op for function in graph.library.function for node in function.node_def}

    assert "PyFunc" in operations()
    assert not {"PyFunc", "EagerPyFunc"} & operations(native=True)


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("by_rank", [False, True])
def test_tf_distribute_divides_the_records_once(toy, native, by_rank):
    """`auto_shard_dataset` is what a strategy applies to a dataset on each of its workers."""
    seen = []
    for rank in range(2):
        options = {"rank": rank, "world_size": 2, "even_ranks": False} if by_rank else {}
        dataset = toy.dataset.tensorflow("train", native=native, shuffle=True, **options)
        seen += labels(auto_shard_dataset(dataset, 2, rank))
    assert sorted(seen) == ALL


def test_a_shard_that_lacks_records_is_an_error(toy, tmp_path):
    folder = Path(shutil.copytree(toy.dataset.path, tmp_path / "copy"))
    shutil.copy(folder / "tfrecords/train-2.tfr", folder / "tfrecords/train-0.tfr")
    with pytest.raises(genobeam.ValidationError, match=r"train-0\.tfr has .* bytes, not"):
        genobeam.open_dataset(folder).tensorflow("train", native=True)
    listed = manifest(folder)
    listed["shards"][0] |= {key: listed["shards"][2][key] for key in ("size", "sha256")}
    (folder / "manifest.json").write_text(json.dumps(listed))
    with pytest.raises(tf.errors.OpError, match="expected to contain 9 elements"):
        list(genobeam.open_dataset(folder).tensorflow("train", native=True))
