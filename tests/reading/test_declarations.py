"""Arrays are cropped, shifted and flipped as their features declare, whatever their names."""

from collections import defaultdict

import numpy as np
import pytest

from genobeam import InputError
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.stored import StoredDataset
from genobeam.reading.decoder import Buffers, Decoder
from genobeam.reading.options import ReadOptions
from genobeam.records.schema import Schema, StoredFeature
from genobeam.tracks.spec import TrackSpec

array = StoredFeature.array
TRACKS = [
    TrackSpec(identifier=name, file="", sum_stat="sum", strand_pair=pair)
    for name, pair in zip("abc", (0, 2, 1), strict=True)
]


def decoded(features, records, stored_length=8, **options):
    schema = Schema(
        record="Example", length=stored_length, bin=2, encoding="index", features=features
    )
    manifest = Manifest.model_construct(command="build", record_schema=schema, tracks=TRACKS)
    decoder = Decoder(StoredDataset("", manifest), ReadOptions.of(options))
    columns = {name: [record[name] for record in records] for name in features}
    batch = decoder.batch(columns, np.arange(len(records)), 0, defaultdict(Buffers))
    for name, (dtype, shape) in decoder.specs.items():
        assert batch[name].dtype == dtype
        assert all(n in (None, m) for n, m in zip(shape, batch[name].shape[1:], strict=True))
    return {name: values.tolist() for name, values in batch.items()}


@pytest.mark.parametrize("dtype", ["float16", "float64", "int16"])
def test_a_per_base_array_is_cropped_and_reversed_without_a_sequence_or_coordinates(dtype):
    features = {"x": array(dtype, 8, 1, 2, per="base")}
    record = {"x": np.arange(16, dtype=dtype).reshape(8, 1, 2)}
    options = {"length": 2, "reverse_complement": "always"}
    assert decoded(features, [record], **options) == {"x": [[[[8, 9]], [[6, 7]]]]}
    assert decoded(features, [record], channels_first=True, **options) == {
        "x": [[[[8, 6], [9, 7]]]]
    }


@pytest.mark.parametrize("length", [8, None])
def test_a_per_base_array_moves_with_its_sequence(length):
    """Each base's value is its code plus one, so zero is where the sequence has no base."""
    features = {
        "dna": StoredFeature.of_sequence("index", length),
        "x": array("int32", length, per="base"),
        "length": StoredFeature(type="int64", dtype="int64"),
    }
    random = np.random.default_rng(0)
    codes = [random.integers(0, 4, length or 3 + n % 6).astype("u1") for n in range(40)]
    records = [{"dna": c, "x": c.astype("i4") + 1, "length": len(c)} for c in codes]
    batch = decoded(features, records, length, shift=4)
    assert np.shape(batch["x"]) == (40, 8)
    assert (np.array(batch["dna"]) @ [1, 2, 3, 4]).tolist() == batch["x"]
    assert 10 < sum(row[0] == 0 for row in batch["x"]) < 30
    flipped = decoded(features, records, length, shift=4, reverse_complement="always")
    assert (np.array(flipped["dna"]) @ [4, 3, 2, 1]).tolist() == flipped["x"]
    for forward, backward, own in zip(batch["x"], flipped["x"], codes, strict=True):
        assert backward == forward[: len(own)][::-1] + [0] * (8 - len(own))


@pytest.mark.parametrize(
    ("channels", "plain", "flipped"),
    [
        (None, [0, 1, 2, 3], [0, 1, 2, 3]),
        ("bases", [0, 1, 2, 3], [3, 2, 1, 0]),
        ("strands", [0, 1, 2, 3], [1, 0, 3, 2]),
        ("tracks", [2, 0], [1, 0]),
    ],
)
def test_channels_change_places_on_a_flip(channels, plain, flipped):
    row = np.arange(3 if channels == "tracks" else 4, dtype="f2")
    features = {
        "once": array("float16", len(row), channels=channels),
        "binned": array("float16", 4, len(row), per="bin", channels=channels),
    }
    record = {"once": row, "binned": row + np.arange(0, 40, 10, dtype="f2")[:, None]}
    for flip, order, bins in [(False, plain, (10, 20)), ("always", flipped, (20, 10))]:
        assert decoded(features, [record], bins=2, tracks=["c", 0], reverse_complement=flip) == {
            "once": [order],
            "binned": [[[first + at for at in order] for first in bins]],
        }


def test_a_familiar_name_declares_nothing():
    features = {"x": array("uint8", 8, per="base"), "target": array("int32", 4)}
    record = {"x": np.zeros(8, "u1"), "target": np.arange(4, dtype="i4")}
    batch = decoded(features, [record], length=4, reverse_complement="always")
    assert batch["target"] == [[0, 1, 2, 3]]
    with pytest.raises(InputError, match="cannot be cropped"):
        decoded({"target": features["target"]}, [record], length=4)


def test_numpy_numbers_are_options_too():
    given = {"batch_size": np.int32(2), "repeat": np.int64(3), "shuffle": np.True_, "tracks": "a"}
    expected = {"batch_size": 2, "repeat": 3, "shuffle": True, "tracks": ["a"]}
    assert repr(ReadOptions.of(given)) == repr(ReadOptions.of(expected))
