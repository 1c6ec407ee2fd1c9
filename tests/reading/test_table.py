"""`dataset.table()`."""

import shutil

import pytest
from helpers import NO_SPLITS, build, random_bases, write_fasta, write_rows

import genobeam

KINDS = ("weak", "strong", "none")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    rows = [("chrom", "start", "end", "name", "fold", "kind", "level")]
    rows += [
        ("c", 50 * n, 50 * n + 20, f"é{n}", f"fold{n // 10}", KINDS[n % 3], n / 2)
        for n in range(40)
    ]
    return {
        "fasta": write_fasta(folder / "genome.fa", {"c": random_bases(2000)}),
        "intervals": write_rows(folder / "rows.tsv", rows),
        "length": 20,
    }


def test_a_row_describes_the_record_in_its_place_and_no_shard_is_read(job, out):
    build(**job, label_column=["kind", "level"], out=out)
    dataset = genobeam.open_dataset(out, test="fold0", valid="fold2")
    starts = [int(r["start"]) for split in dataset.splits for r in dataset.records(split)]
    shutil.rmtree(out / "tfrecords")
    rows = dataset.table().to_pylist()
    assert [row["start"] for row in rows] == starts and len(rows) == 40
    for row in rows:
        n = row["start"] // 50
        assert row == {
            "name": f"é{n}",
            "chrom": "c",
            "start": 50 * n,
            "end": 50 * n + 20,
            "strand": "+",
            "split": ("test", "train", "valid", "train")[n // 10],
            "fold": f"fold{n // 10}",
            "label/kind": KINDS[n % 3],
            "label/level": n / 2,
        }
    assert dataset.table("valid").to_pylist() == [row for row in rows if row["split"] == "valid"]


def test_the_rows_are_those_of_sequences_bed(demo):
    dataset = genobeam.open_dataset(demo)
    lines = (demo / "sequences.bed").read_text().splitlines()
    rows = dataset.table().select(["chrom", "start", "end", "split"]).to_pylist()
    assert ["\t".join(map(str, row.values())) for row in rows] == lines


def test_a_missing_label_is_null(job, tmp_path, out):
    cells = [("name", "level"), *((f"é{n}", n if n % 4 else "NA") for n in range(40))]
    labels = {"label_table": write_rows(tmp_path / "levels.tsv", cells), "label_column": "level"}
    table = build(**job, **labels, keep_missing=True, out=out).table()
    found = dict(zip(table["name"].to_pylist(), table["label"].to_pylist(), strict=True))
    assert found == {f"é{n}": n if n % 4 else None for n in range(40)}


def test_a_label_that_a_function_made_is_not_left_out(job, out):
    features = {"label": genobeam.Feature("int64", make=lambda window: window["start"] + 1)}
    table = build(fasta=job["fasta"], length=500, features=features, out=out, **NO_SPLITS).table()
    assert table["label"].to_pylist() == [start + 1 for start in table["start"].to_pylist()]
