"""channels_first, dtype, features and jitter."""

import numpy as np
import pytest
from helpers import one_hot, opposite, window

from genobeam import InputError

AUGMENTED = {"batch_size": 23, "shift": 3, "reverse_complement": True}


def test_channels_first_transposes_what_runs_along_the_window(toy, reader, plain):
    expected = [r | {"sequence": r["sequence"].T, "target": r["target"].T} for r in toy.records]
    assert plain(getattr(toy.dataset, reader)("train", channels_first=True)) == plain(expected)
    (batch,) = toy.dataset.numpy("train", channels_first=True, **AUGMENTED)
    (usual,) = toy.dataset.numpy("train", **AUGMENTED)
    for name in ("sequence", "target"):
        assert batch[name].flags.c_contiguous
        np.testing.assert_array_equal(batch[name], usual[name].transpose(0, 2, 1))


@pytest.mark.parametrize("dtype", ["float16", np.float64, bool, np.dtype("uint8"), "int64"])
def test_dtype_gives_one_hot_or_codes(toy, dtype):
    (batch,) = toy.dataset.numpy("train", dtype=dtype, **AUGMENTED)
    (usual,) = toy.dataset.numpy("train", **AUGMENTED)
    expected = usual["sequence"]
    if np.dtype(dtype).kind in "iu":
        expected = np.where(expected.any(axis=2), expected.argmax(axis=2), 4)
    assert (batch["sequence"].dtype, batch["target"].dtype) == (dtype, np.float32)
    np.testing.assert_array_equal(batch["sequence"], expected)


def test_codes_are_padded_as_unknown_bases(uneven):
    batch = next(iter(uneven.numpy("train", batch_size=2, dtype="int8", channels_first=True)))
    assert batch["sequence"].shape == (2, 16)
    assert batch["sequence"][0, 5:].tolist() == [4] * 11


def test_torch_takes_its_own_types(toy):
    torch = pytest.importorskip("torch")
    record = next(iter(toy.dataset.torch("train", dtype=torch.long)))
    assert record["sequence"].dtype == torch.int64


def test_features_chooses_the_keys(toy, reader, plain):
    options = {"length": 32, "reverse_complement": "always"}
    expected = [
        {n: r[n] for n in ("start", "target")} for r in toy.dataset.numpy("train", **options)
    ]
    chosen = getattr(toy.dataset, reader)("train", features=["start", "target"], **options)
    assert plain(chosen) == plain(expected)


@pytest.mark.parametrize("native", [False, True])
def test_jitter_moves_the_window_with_its_targets(toy, native):
    dataset = toy.make(f"jitter{native}", strands="+-", stranded=True)
    options = {"length": 32, "bins": 2, "jitter": 19, "reverse_complement": True, "repeat": 3}
    records = dataset.numpy("train", **options)
    if native:
        records = dataset.tensorflow("train", native=True, **options).as_numpy_iterator()
    moves = set()
    for record in records:
        stored, start = toy.records[record["label"]], record["start"]
        move = start - stored["start"] - 16
        bases, target = window(toy.bases, start, start + 32), stored["target"][2 + move // 8 :][:2]
        if record["strand"] in ("-", b"-"):
            bases, target = opposite(bases), target[::-1, [0, 2, 1]]
        np.testing.assert_array_equal(record["sequence"], one_hot(bases))
        np.testing.assert_array_equal(record["target"], target)
        moves.add(move)
    assert moves == {-16, -8, 0, 8, 16}


def test_the_build_that_too_little_margin_asks_for_serves(toy):
    advice = "leave 0. .* build with --length 96 --crop 8 and read with length=64, bins=6"
    with pytest.raises(InputError, match=f"jitter=16 needs 16 bp .* {advice}"):
        toy.dataset.numpy("train", jitter=16)
    wide = toy.make("wide", length=96, crop=8)
    record = next(iter(wide.numpy("train", jitter=16, length=64, bins=6)))
    assert (record["sequence"].shape, record["target"].shape) == ((64, 4), (6, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jitter": 7, "length": 32}, "less than one bin. Give it in base pairs, from 8"),
        ({"jitter": 16, "length": 32}, "leave 8"),
        ({"jitter": 8, "bins": 2}, "leave 0"),
        ({"dtype": "bfloat16"}, "dtype cannot be 'bfloat16'"),
        ({"features": ["targets"]}, "no feature 'targets'. Did you mean target"),
        ({"features": []}, "choice of features is empty"),
    ],
)
def test_a_bad_choice_is_refused(toy, options, message):
    with pytest.raises(InputError, match=message):
        toy.dataset.numpy("train", **options)
