"""Splits in any column of the rows or of the label table are used or refused, never replaced."""

import pytest
from helpers import random_bases, write_fasta, write_rows
from planting import plan, splits_of, table

from genobeam import InputError

HEADER = ("chrom", "start", "end")
GIVEN = ["test", "train", "valid", "train"]


@pytest.fixture
def planned(tmp_path):
    fasta = write_fasta(tmp_path / "g.fa", {"chr1": random_bases(40_000)})

    def run(cells, headings=None, labels=None, **options):
        """Row n has the window that starts at 10 n, and then `cells[n]`."""
        rows = [("chr1", 10 * n, 10 * n + 8, *more) for n, more in enumerate(cells)]
        header = [(*HEADER, *headings)] if headings else []
        if labels:
            options["label_table"] = write_rows(tmp_path / "labels.tsv", labels)
        path = write_rows(tmp_path / "rows.tsv", header + rows)
        return plan(fasta=fasta, intervals=path, length=8, **options)

    return run


def in_row_order(made):
    return [split for _, split in sorted(splits_of(made).items())]


@pytest.mark.parametrize("before", [0, 1, 3, 80])
@pytest.mark.parametrize("heading", [None, "usage", "Data Split"])
def test_a_column_of_split_names_is_used_wherever_it_is(planned, before, heading):
    spelled = ["Test set", "training", "val", "TRAIN"]
    cells = [(*["x"] * before, split) for split in spelled]
    headings = heading and (*(f"c{n}" for n in range(before)), heading)
    assert in_row_order(planned(cells, headings)) == GIVEN


@pytest.mark.parametrize("heading", ["fold", "cv_fold", "Fold ID", "kfold", "partition"])
def test_numbers_under_a_heading_of_folds_are_folds(planned, heading):
    made = planned([("a", 2), ("b", 0), ("c", 2)], ("name", heading))
    assert in_row_order(made) == ["fold2", "fold0", "fold2"]


@pytest.mark.parametrize(
    "cells, headings, options, words",
    [
        ([("train", "test"), ("test", "test")], None, {}, "columns 4 and 5 .* split=NUMBER"),
        ([("train", 0), ("test", 1)], ("set", "fold"), {}, "columns 4 and 5"),
        ([("train",), *[("holdout",)] * 9], None, {}, "line 2: 'holdout' is not a split"),
        ([("a", "test"), *[("b", ".")] * 9], None, {}, "line 2: '.' is not a split"),
        ([("A",), ("B",)], ("data_split",), {}, "'A' is not a split"),
        ([("TRUE",), ("FALSE",)], ("is_test",), {}, "'is_test', seems to mark a split"),
        ([*[("x" * 20, "dev")] * 3000, ("y", "train")], None, {}, "column 5 names splits"),
        ([(0.5, "train"), (1.5, "test")], None, {"label_column": "4-5"}, "gives the splits"),
    ],
)
def test_splits_that_cannot_be_used_are_refused(planned, cells, headings, options, words):
    with pytest.raises(InputError, match=words) as refusal:
        planned(cells, headings, **options)
    assert "--columns split=none" in str(refusal.value)
    made = planned(cells, headings, columns="split=none", valid=0, test=0, **options)
    assert made.manifest.splits == {"train": len(cells)}


def test_columns_that_only_resemble_splits_give_none(planned):
    amino_acids = ["Ala", "Val", "Gly", "Ser", "Leu"]
    cells = [(f"test_{n}", acid, n + 2, "testis") for n, acid in enumerate(amino_acids)]
    made = planned(cells, ("name", "isotype", "fold_change", "tissue"), valid=0, test=0)
    assert made.manifest.splits == {"train": 5}


NAMED = [("a",), ("b",), ("c",), ("d",)]


@pytest.mark.parametrize("header", [[], [("id", "y", "split")], [("id", "y", "usage")]])
def test_a_label_table_gives_its_splits(planned, header):
    rows = [(name, n + 0.5, GIVEN[n]) for n, name in enumerate("abcd")]
    made = planned(NAMED, labels=header + rows[::-1])
    assert in_row_order(made) == GIVEN
    assert dict(zip(made.rows["name"], made.rows["label"], strict=True)) == {
        name: value for name, value, _ in rows
    }


def test_a_label_table_s_folds_are_no_labels_and_a_row_that_it_lacks_has_no_split(planned):
    labels = [("fold", "id", "y", "z"), (1, "a", 7, "NA"), (0, "b", 8, 5), (1, "d", 9, 6)]
    made = planned(NAMED, labels=labels, keep_missing=True)
    assert splits_of(made) == {("chr1", 0): "fold1", ("chr1", 10): "fold0", ("chr1", 30): "fold1"}
    assert made.manifest.label_names == ["y", "z"]
    assert [row["line"] for row in table(made, "dropped.tsv")] == ["3"]


def test_the_rows_and_the_label_table_must_agree(planned):
    labels = [("id", "y", "split"), ("a", 1, "Test"), ("b", 2, "train")]
    assert in_row_order(planned([("a", "test"), ("b", "train")], labels=labels)) == GIVEN[:2]
    with pytest.raises(InputError, match=r"line 3: 'b' is in train, but .* puts it in valid"):
        planned([("a", "test"), ("b", "valid")], labels=labels)
    made = planned(NAMED[:2], labels=labels, columns="split=none", valid=0, test=0)
    assert (made.manifest.splits, made.manifest.label_names) == ({"train": 2}, ["y"])
