"""Lists of splits, folds held out, and several datasets as one stream."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import build, manifest, random_bases, write_fasta, write_rows

import genobeam
from genobeam import InputError
from genobeam.windows.splits import hold_out

ROWS = 22


def labels(elements):
    return [int(label) for element in elements for label in np.atleast_1d(element["label"])]


def in_folds(*folds):
    return [n for fold in folds for n in range(ROWS) if n % 4 == fold]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Builds rows that are labelled with their number n, and lie in fold n % 4."""
    folder = tmp_path_factory.mktemp("folds")
    rows = [("c", 40 * n, 40 * n + 20, f"fold{n % 4}", n) for n in range(ROWS)]
    options = {
        "fasta": write_fasta(folder / "genome.fa", {"c": random_bases(1000)}),
        "intervals": write_rows(folder / "rows.bed", rows),
        "label_column": 5,
        "length": 20,
    }
    return lambda name, **more: build(out=folder / name, **options, **more)


@pytest.fixture(scope="module")
def folds(make):
    return make("plain")


def test_a_list_of_splits_is_read_as_one(folds, reader):
    batches = list(getattr(folds, reader)(["fold2", "fold0"], batch_size=4))
    assert labels(batches) == in_folds(2, 0)
    assert (len(batches), folds.count(["fold2", "fold0"])) == (3, 11)


def test_ranks_share_a_list_of_splits(folds):
    options = {"world_size": 3, "shuffle": True}
    shares = [labels(folds.numpy(("fold3", "fold1"), rank=n, **options)) for n in range(3)]
    assert list(map(len, shares)) == [4, 4, 4]
    assert set().union(*shares) == set(in_folds(1, 3))


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"test": "fold2", "valid": "fold0"}, {"train": (1, 3), "valid": (0,), "test": (2,)}),
        ({"test": ["fold3", "fold1"]}, {"train": (0, 2), "test": (3, 1)}),
        ({"fold": 0}, {"train": (2, 3), "valid": (1,), "test": (0,)}),
        ({"fold": 3}, {"train": (1, 2), "valid": (0,), "test": (3,)}),
    ],
)
def test_folds_are_held_out(folds, choice, expected):
    dataset = genobeam.open_dataset(folds.path, **choice)
    assert dataset.splits == {name: len(in_folds(*parts)) for name, parts in expected.items()}
    for name, parts in expected.items():
        assert labels(dataset.numpy(name)) == in_folds(*parts)
    assert (dataset.count(), labels(dataset.numpy("fold1"))) == (ROWS, in_folds(1))


@pytest.mark.parametrize(
    ("choice", "split", "message"),
    [
        ({}, "train", "no split 'train'. To make it from folds"),
        ({}, [], "list of splits is empty"),
        ({"fold": 0}, ["train", "fold2"], "hold fold2 twice"),
        ({"fold": 4}, "train", "no fold 4: .* has 4 folds"),
        ({"fold": 1, "test": "fold1"}, "train", "fold does not go with test"),
        ({"test": "fold9"}, "train", "no fold 'fold9' to hold out"),
        ({"test": "fold1", "valid": "fold1"}, "train", "fold1 is held out twice"),
        ({"test": [f"fold{n}" for n in range(4)]}, "train", "nothing for train"),
    ],
)
def test_a_bad_choice_of_splits_is_refused(folds, choice, split, message):
    with pytest.raises(InputError, match=message):
        genobeam.open_dataset(folds.path, **choice).numpy(split)


def test_build_records_the_folds_that_it_holds_out(make, cli, tmp_path):
    dataset = make("held", test="fold3", valid="fold0")
    chosen = {"train": ["fold1", "fold2"], "valid": ["fold0"], "test": ["fold3"]}
    assert manifest(Path(dataset.path))["folds"] == dataset.folds == chosen
    assert not any("no effect" in warning for warning in dataset.metadata["warnings"])
    assert labels(dataset.numpy("train")) == in_folds(1, 2)
    assert labels(genobeam.open_dataset(dataset.path, fold=1).numpy("train")) == in_folds(0, 3)
    assert cli("convert", dataset.path, "--out", tmp_path / "converted").status == 0
    assert genobeam.open_dataset(tmp_path / "converted").folds == chosen
    with pytest.raises(InputError, match="no fold 'fold9' to hold out"):
        make("unknown", test="fold3", valid="fold9")
    with pytest.raises(InputError, match="names of its folds, and not a fraction"):
        make("fraction", test="fold3", valid=0.1)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"valid": "fold1"}, {"train": [0, 2], "valid": [1], "test": [3]}),
        ({"test": "fold1"}, {"train": [2, 3], "valid": [0], "test": [1]}),
        ({"valid": "fold3"}, {"train": [0, 1, 2], "valid": [3]}),
        ({"test": []}, {"train": [1, 2, 3], "valid": [0]}),
    ],
)
def test_a_role_that_is_not_chosen_keeps_its_recorded_folds(make, choice, expected):
    dataset = genobeam.open_dataset(make("held", test="fold3", valid="fold0").path, **choice)
    found = {name: labels(dataset.numpy(name)) for name in dataset.splits}
    assert found == {name: in_folds(*folds) for name, folds in expected.items()}


def test_a_stored_test_split_never_becomes_training_data():
    stored = ["test", "fold0", "fold1"]
    assert hold_out(stored, ["fold1"], [])["train"] == ["fold0"]
    with pytest.raises(InputError, match="already a split called test"):
        hold_out(stored, [], ["fold1"])


@pytest.mark.parametrize("kind", ["numpy", "torch", "tensorflow", "native"])
def test_each_batch_of_several_datasets_comes_from_one(toy, kind):
    if kind == "torch":
        pytest.importorskip("torch")
    short = toy.make(f"short-{kind}", length=48)
    both = genobeam.combine({"human": toy.dataset, "mouse": short.path})
    options = {"batch_size": 4, "shuffle": True, "tracks": {"mouse": ["b"]}}
    if kind == "native":
        stream = both.tensorflow("train", native=True, **options)
    else:
        stream = getattr(both, kind)("train", **options)
    batches = list(stream)
    names = [np.unique(np.asarray(batch["dataset"]).astype(str)).item() for batch in batches]
    assert (len(stream), both.count("train"), Counter(names)) == (12, 46, {"human": 6, "mouse": 6})
    assert names != sorted(names)
    for name, shape in [("human", (6, 3)), ("mouse", (4, 1))]:
        own = [batch for batch, origin in zip(batches, names, strict=True) if origin == name]
        assert sorted(labels(own)) == list(range(23))
        assert {tuple(batch["target"].shape[1:]) for batch in own} == {shape}


def test_all_ranks_take_the_same_dataset_in_each_step(toy):
    both = genobeam.combine({"a": toy.dataset, "b": toy.dataset})
    options = {"batch_size": 2, "shuffle": True, "world_size": 2}
    first, second = ([b["dataset"] for b in both.numpy("train", rank=n, **options)] for n in (0, 1))
    assert first == second != sorted(first)


def test_an_error_names_the_dataset(toy, folds):
    both = genobeam.combine({"a": toy.dataset, "b": genobeam.open_dataset(folds.path, fold=0)})
    with pytest.raises(InputError, match="b: length 32 is more than"):
        both.numpy("train", length=32)
    with pytest.raises(InputError, match="target is missing from one"):
        both.tensorflow("train")
    with pytest.raises(InputError, match="tracks names 'c'"):
        both.numpy("train", tracks={"c": [0]})
