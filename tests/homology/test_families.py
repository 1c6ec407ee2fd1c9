"""Rows that seeds cannot pair, folds that are held out, and findings that are carried on."""

import pytest
from helpers import build, manifest, opposite, random_bases, write_fasta, write_rows
from planting import diverged, plan, planted, splits_of, table

from genobeam.errors import InputError


def library(tmp_path, rows):
    return write_fasta(tmp_path / "rows.fa", {f"r{n}": row for n, row in enumerate(rows)})


def families(length, count, size):
    """Single-base variants of a few elements, on either strand, and then unrelated rows."""
    elements = [random_bases(length, seed) for seed in range(count)]
    rows = [diverged(row, 1 / length, n) for row in elements for n in range(size)]
    rows = [opposite(row) if n % 2 else row for n, row in enumerate(rows)]
    return rows + [random_bases(length, 100 + n) for n in range(700)]


@pytest.mark.parametrize("length", [23, 200])
def test_a_large_family_of_rows_is_found_and_kept_together(tmp_path, length):
    rows = families(length, 3, 100)
    if length < 32:
        rows[:300] = [rows[100 * (n // 100)] for n in range(300)]
    options = {"fasta": library(tmp_path, rows), "length": length}
    made = plan(**options)
    held_out = {name for (name, _), split in splits_of(made).items() if split != "train"}
    assert made.manifest.homology.windows == len(held_out & {f"r{n}" for n in range(300)}) > 20
    with pytest.raises(InputError, match="Near-copies"):
        plan(**options, homology="error")
    split = splits_of(plan(**options, homology="group"))
    assert len(split) == len(rows)
    for first in (0, 100, 200):
        assert len({split[f"r{n}", 0] for n in range(first, first + 100)}) == 1


@pytest.mark.parametrize("given_by", ["intervals", "splits_from"])
def test_drop_spares_the_held_out_folds_whatever_their_numbers(tmp_path, given_by):
    bases = random_bases(1800)
    bases = planted(planted(bases, 1200, bases[:200]), 1400, bases[800:1000])
    rows = [("c", at, at + 200, f"fold{at // 600}") for at in range(0, 1800, 200)]
    options = {given_by: write_rows(tmp_path / "folds.bed", rows), "test": "fold0"}
    fasta = write_fasta(tmp_path / "g.fa", {"c": bases})
    made = plan(fasta=fasta, length=200, homology="drop", **options)
    assert [row["start"] for row in table(made, "dropped.tsv")] == ["1200"]
    assert made.manifest.folds == {"train": ["fold1", "fold2"], "test": ["fold0"]}


def test_the_header_of_splits_from_says_which_column_is_which(tmp_path):
    rows = [("split", "chrom", "start", "end", "fold"), ("test", "c", 0, 100, "fold0")]
    regions = write_rows(tmp_path / "r.tsv", [*rows, ("train", "c", 100, 300, "fold1")])
    fasta = write_fasta(tmp_path / "g.fa", {"c": random_bases(300)})
    made = plan(fasta=fasta, length=100, splits_from=regions)
    assert splits_of(made) == {("c", 0): "test", ("c", 100): "train", ("c", 200): "train"}


def test_convert_and_a_rerun_keep_what_was_found(tmp_path, cli):
    bases = random_bases(400)
    fasta = write_fasta(tmp_path / "g.fa", {"a": bases, "b": bases[:200]})
    old, new = tmp_path / "old", tmp_path / "new"
    build(fasta=fasta, out=old, length=200, valid=0, test="b")
    assert "1 of 1 held-out window has" in cli("convert", old, "--out", new).err
    assert manifest(new)["homology"] == manifest(old)["homology"]
    assert (new / "homology.tsv").read_text() == (old / "homology.tsv").read_text()
    words = ["build", "--fasta", fasta, "--out", old, "--length", 200, "--valid", 0, "--test", "b"]
    assert "not searched" not in cli(*words).err
    assert "not searched" in cli(*words, "--homology-identity", 0.99).err
