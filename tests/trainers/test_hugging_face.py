"""Hugging Face's `datasets` opens a Parquet dataset as it is, and its `Trainer` trains on one."""

import re

import datasets
import pytest
import test_docs
from helpers import build, random_bases, write_fasta, write_rows

pytestmark = pytest.mark.filterwarnings("ignore")
BASES = random_bases(4000, letters="ACGTacgt")
KINDS = ("weak", "strong")


@pytest.fixture(autouse=True)
def _private_hugging_face_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hugging-face")


def labelled(folder, splits, bases=BASES, **options):
    rows = [
        ("c", 100 * n, 100 * n + 30, splits[n % len(splits)], KINDS[n // 20]) for n in range(40)
    ]
    return build(
        fasta=write_fasta(folder / "yeast.fa", {"c": bases}),
        intervals=write_rows(folder / "rows.bed", rows),
        label_column=5,
        length=30,
        records_per_shard=6,
        format="parquet",
        out=folder / "out",
        **options,
    ).path


@pytest.mark.parametrize("streaming", [False, True])
def test_the_three_splits_have_text_places_and_named_classes(tmp_path, streaming):
    loaded = datasets.load_dataset(
        labelled(tmp_path, ["train", "valid", "train", "test"]), streaming=streaming
    )
    assert list(loaded) == ["train", "validation", "test"]
    for split, rests in (("train", (0, 2)), ("validation", (1,)), ("test", (3,))):
        rows, label = list(loaded[split]), loaded[split].features["label"]
        assert sorted(r["start"] // 100 for r in rows) == [n for n in range(40) if n % 4 in rests]
        for row in rows:
            assert row["sequence"] == BASES[row["start"] : row["end"]]
            assert (row["genome"], row["chrom"], len(row["sequence"])) == ("yeast", "c", 30)
            assert label.int2str(row["label"]) == KINDS[row["start"] // 2000]


def test_held_out_folds_make_the_splits(tmp_path):
    folds = [f"fold{n}" for n in (1, 10, 2, 3)]
    loaded = datasets.load_dataset(labelled(tmp_path, folds, test="fold1", valid="fold2"))
    found = {split: {start // 100 % 4 for start in rows["start"]} for split, rows in loaded.items()}
    assert found == {"train": {1, 3}, "validation": {2}, "test": {0}}


def test_a_rebuilt_dataset_is_not_taken_from_the_cache(tmp_path):
    for bases in (BASES, BASES[::-1]):
        folder = labelled(tmp_path, ["train"], bases, overwrite=True)
        row = datasets.load_dataset(folder)["train"][0]
        assert row["sequence"] == bases[row["start"] : row["end"]]


def test_the_tutorial_runs_and_its_model_learns(cli, demo, tmp_path, monkeypatch, capfd):
    run = test_docs.test_the_pages_commands_and_snippets_run
    run(test_docs.NEEDS_TRAINERS, cli, demo, tmp_path, monkeypatch)
    losses = re.search(r"Validation loss: (\S+) before, (\S+) after", capfd.readouterr().out)
    assert float(losses[1]) > 4 and 1.2 < float(losses[2]) < 1.6
