"""--sequences, a FASTA with --label-table, data frames, and --subsample."""

import csv
import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import build, one_hot, opposite, random_bases, write_bigwig, write_fasta, write_rows
from planting import plan, table

from genobeam import InputError, combine, open_dataset
from genobeam.jobs.source import Shard
from genobeam.windows import subsample
from genobeam.windows.homology.audit import Audit

ADAPTER = "AGGACCGGATCAACT"
ROWS = [(f"e {n}", random_bases(40, n), n / 4 - 1) for n in range(12)]
FRAME = pd.DataFrame(ROWS, columns=["id", "sequence", "activity"])
ONE_SPLIT = {"valid": 0, "test": 0, "encoding": "index"}


def records(made):
    """Each planned record's name, letters and label, as its source makes them."""
    count = len(made.rows["start"])
    batches = made.source.batches(Shard("train", 0, 0, count), made.rows)
    letters = ["".join("ACGTN"[code] for code in row) for b in batches for row in b["sequence"]]
    names, labels = (made.rows.get(key, np.full(count, None)).tolist() for key in ("name", "label"))
    return sorted(zip(names, letters, labels, strict=True), key=lambda record: record[1])


def by_letters(rows):
    return sorted(rows, key=lambda row: row[1])


def splits_by_name(made):
    splits = np.repeat(list(made.manifest.splits), list(made.manifest.splits.values()))
    return dict(zip(made.rows["name"].tolist(), splits.tolist(), strict=True))


def library(elements):
    """Each element with a variant, with another barcode, and turned round."""
    rows = []
    for n in elements:
        bases = random_bases(100, 1000 + n)
        forms = [bases, bases[:50] + opposite(bases[50]) + bases[51:], bases, opposite(bases)]
        rows += [
            (f"e{n}_{k}", ADAPTER + form + random_bases(12, 4 * n + k), n + k / 4)
            for k, form in enumerate(forms)
        ]
    random.Random(0).shuffle(rows)
    return pd.DataFrame(rows, columns=FRAME.columns)


SAVED = {
    "pandas": lambda f, path: f.to_csv(path),
    "tabs": lambda f, path: f.to_csv(path, sep="\t", index=False),
    "write.csv": lambda f, path: f.to_csv(path, quoting=csv.QUOTE_NONNUMERIC),
    "write.table": lambda f, path: f.set_index("id").to_csv(
        path, sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC
    ),
    "German Excel": lambda f, path: f.to_csv(
        path, sep=";", decimal=",", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "other headings": lambda f, path: (
        f.set_axis(["Gene", "utr", "activity"], axis=1)
        .assign(barcode="ACGTACGTAC")
        .to_csv(path, index=False)
    ),
    "RNA": lambda f, path: f.assign(sequence=f.sequence.str.lower().str.replace("t", "u")).to_csv(
        path
    ),
    "Parquet": lambda f, path: f.set_index("id").to_parquet(path),
    "Feather": lambda f, path: f.to_feather(path),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_gives_its_rows_however_it_was_saved(form, tmp_path):
    SAVED[form](FRAME, tmp_path / "t")
    made = plan(sequences=tmp_path / "t", label_column="activity", **ONE_SPLIT)
    assert records(made) == by_letters(ROWS)
    assert made.manifest.record_schema.length == 40


@pytest.mark.parametrize("header", [[], [("utr", "rl")]])
def test_a_long_table_needs_no_names_and_no_known_heading(header, tmp_path):
    rows = [(random_bases(200, n), n) for n in range(700)]
    path = write_rows(tmp_path / "t", header + rows)
    made = plan(sequences=path, label_column="rl" if header else 2, **ONE_SPLIT)
    assert records(made) == by_letters([(None, *row) for row in rows])


def test_sequences_of_several_lengths_are_refused_padded_cut_or_kept():
    frame = pd.DataFrame({"seq": ["AACCGGTTAC", "ACGTTGCAAT", "CCATGG"]})
    with pytest.raises(InputError, match=r"6 to 10 .*line 4.*--length 10 .*--variable-length"):
        plan(sequences=frame)

    def letters(**options):
        return {row[1] for row in records(plan(sequences=frame, **options, **ONE_SPLIT))}

    assert letters(length=10) == {"AACCGGTTAC", "ACGTTGCAAT", "NNCCATGGNN"}
    assert letters(length=6) == {"CCGGTT", "GTTGCA", "CCATGG"}
    assert letters(variable_length=True) == set(frame.seq)


def test_bad_rows_are_refused_skipped_or_masked():
    frame = FRAME.copy()
    frame.loc[0, "sequence"], frame.loc[1, "sequence"] = "NA", "MEEPQSDPSVEPPLSQETF"
    frame.loc[2, "activity"] = np.nan
    options = {"sequences": frame, "label_column": "activity", **ONE_SPLIT}
    with pytest.raises(InputError, match=r"(?s)line 2: .*empty.*line 3: .*'E'.*--keep-missing"):
        plan(**options)
    made = plan(skip_bad_rows=True, **options)
    assert records(made) == by_letters(ROWS[3:])
    assert [row["line"] for row in table(made, "dropped.tsv")] == ["2", "3", "4"]
    rows = plan(skip_bad_rows=True, keep_missing=True, **options).rows
    assert np.asarray(rows["name"])[rows["label_mask"] == 0].tolist() == ["e 2"]


@pytest.mark.parametrize(
    ("frame", "options", "words"),
    [
        (FRAME.rename(columns={"sequence": "a"}).assign(b=FRAME.sequence), {}, "sequence=a"),
        (FRAME.drop(columns="sequence"), {}, "no column of DNA"),
        (FRAME.assign(sequence="MEEPQSDPSVEPPLSQETF"), {}, "12 of 12 rows"),
        (FRAME.sequence, {}, "data frame, and not a Series"),
        (FRAME, {"test": "chr7"}, "add a column named split"),
        (FRAME, {"label_column": "sequence"}, "is the sequence"),
        (FRAME, {"columns": "chrom=1"}, "roles are sequence, name, split"),
        (FRAME, {"subsample": 2, "out": "v/{date}"}, "series"),
    ],
)
def test_a_refusal_says_what_to_do(frame, options, words):
    with pytest.raises(InputError, match=words):
        plan(sequences=frame, **options)


def test_a_column_of_splits_is_followed():
    splits = ["train"] * 8 + ["val", "val", "test", "test"]
    made = plan(sequences=FRAME.assign(set=splits))
    spelled = [split.replace("val", "valid") for split in splits]
    assert splits_by_name(made) == dict(zip(FRAME.id, spelled, strict=True))


def test_a_fasta_is_joined_to_its_labels_by_name(tmp_path):
    rows = [(name.replace(" ", ""), *rest) for name, *rest in ROWS]
    fasta = write_fasta(tmp_path / "l.fa", {name: bases for name, bases, _ in rows}, width=30)
    labels = pd.DataFrame([(row[0], row[2]) for row in rows[:0:-1]], columns=["id", "activity"])
    for option in ("fasta", "sequences"):
        made = plan(label_table=labels, **{option: fasta}, **ONE_SPLIT)
        assert records(made) == by_letters(rows[1:])
        assert made.manifest.dropped == {"no label": 1}


def test_an_elements_rows_share_a_split_in_every_version(cli, tmp_path):
    def version(elements):
        frame = library(elements)
        dataset = build(sequences=frame, label_column="activity", out=tmp_path / "v/{fingerprint}")
        wanted, splits = frame.set_index("id"), {}
        for split in ("train", "valid", "test"):
            for record in dataset.records(split):
                row = wanted.loc[record["name"]]
                assert (record["sequence"] == one_hot(row.sequence)).all()
                assert record["label"] == row.activity
                splits.setdefault(record["name"].partition("_")[0], []).append(split)
        assert [len(own) for own in splits.values()] == [4] * len(elements)
        assert all(len(set(own)) == 1 for own in splits.values())
        return splits

    first, second = version(range(40)), version(range(60))
    assert [own[0] for own in first.values()].count("test") == 4
    assert first.items() <= second.items()
    assert cli("validate", tmp_path / "v", "--deep").status == 0
    assert cli("convert", tmp_path / "v", "--encoding", "bits", "--out", tmp_path / "c").status == 0
    assert len(open_dataset(tmp_path / "c").records("train")) > 100


def test_libraries_list_no_contigs_and_are_still_kept_apart_when_combined(tmp_path):
    bases = [random_bases(100, n) for n in range(4)]
    variant = bases[0][:50] + opposite(bases[0][50]) + bases[0][51:]
    tables = {"a": [bases[0], bases[1], bases[2]], "b": [bases[3], bases[1][::-1], variant]}
    datasets = {}
    for name, sequences in tables.items():
        rows = {"id": ["r0", "r1", "r2"], "seq": sequences, "split": ["train", "train", "test"]}
        datasets[name] = build(sequences=pd.DataFrame(rows), out=tmp_path / name)
    assert json.loads((tmp_path / "a/manifest.json").read_text())["contigs"] == {}
    train = combine(datasets).numpy("train")
    assert sorted(record["name"] for record in train) == ["r0", "r1", "r1"]


@pytest.mark.parametrize("kept", [range(12), range(3, 12), [9, 2, 7, 4]])
def test_a_frames_columns_keep_their_numbers_when_it_is_filtered(kept):
    frame = FRAME.assign(other=FRAME.activity + 100).iloc[kept]
    made = plan(sequences=frame, label_column=4, **ONE_SPLIT)
    assert records(made) == by_letters([(*ROWS[n][:2], ROWS[n][2] + 100) for n in kept])


def test_a_frames_content_is_its_fingerprint(tmp_path):
    def fingerprint(frame, **options):
        return plan(sequences=frame, **options, **ONE_SPLIT).manifest.fingerprint

    same = fingerprint(FRAME)
    assert fingerprint(pa.Table.from_pylist(FRAME.to_dict("records"))) == same
    assert fingerprint(FRAME.astype({"id": "category"}), scratch=tmp_path) == same
    assert list(tmp_path.rglob("sequences.tsv"))
    assert fingerprint(FRAME.assign(activity=FRAME.activity + 1e-9)) != same
    assert fingerprint(pytest.importorskip("polars").DataFrame(FRAME.to_dict("list"))) == same


def test_intervals_and_targets_may_be_frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fasta = write_fasta(tmp_path / "g.fa", {"1": random_bases(99, 1), "X": random_bases(99, 2)})
    write_bigwig(tmp_path / "a.bw", {"1": 99, "X": 99}, [("1", 0, 99, 2.0), ("X", 0, 99, 3.0)])
    intervals = pd.DataFrame({"chrom": [1, "X"], "start": [8.0, 16.0], "end": [24, 32]})
    targets = pd.DataFrame({"file": "a.bw", "sum_stat": "sum", "clip": [np.nan, 20]})
    options = {"length": 16, "bin": 8, "valid": 0, "test": 0, "out": "d"}
    dataset = build(fasta=fasta, intervals=intervals, targets=targets, **options)
    found = {
        (r["chrom"], int(r["start"])): r["target"][0].tolist() for r in dataset.records("train")
    }
    assert found == {("1", 8): [16, 16], ("X", 16): [24, 20]}


def test_a_subsample_has_some_records_of_each_of_the_jobs_splits():
    frame = library(range(40))
    whole, few = (plan(sequences=frame, subsample=count) for count in (None, 20))
    assert few.manifest.splits == {"train": 20, "valid": 16, "test": 16}
    assert splits_by_name(few).items() <= splits_by_name(whole).items()
    assert few.manifest.homology.held_out == 32
    names = [
        set(plan(sequences=frame, subsample=20, seed=seed, **ONE_SPLIT).rows["name"].tolist())
        for seed in (0, 0, 1)
    ]
    assert names[0] == names[1] != names[2]


@pytest.mark.parametrize(
    ("options", "splits", "pooled"),
    [
        ({}, ["train", "valid", "test"], 150),
        ({"folds": 2}, ["fold0", "fold1"], 30),
        ({"valid": "b"}, ["train", "valid", "test"], 165),
        ({"valid": "b", "test": "c"}, ["train", "valid", "test"], 45),
    ],
)
def test_a_subsample_of_a_large_job_searches_few_windows(
    tmp_path, monkeypatch, options, splits, pooled
):
    searched, start = [], Audit.__init__

    def count(self, genome, windows, thresholds):
        searched.append(len(windows))
        start(self, genome, windows, thresholds)

    monkeypatch.setattr(Audit, "__init__", count)
    monkeypatch.setattr(subsample, "_QUICK_BASES", 1000)
    contigs = {"a": random_bases(90_000), "b": random_bases(2000, 1), "c": random_bases(2000, 2)}
    made = plan(fasta=write_fasta(tmp_path / "g.fa", contigs), length=100, subsample=5, **options)
    assert made.manifest.splits == dict.fromkeys(splits, 5)
    assert max(searched) == pooled
    if "valid" in options:
        assert made.rows["chrom"].tolist()[5:10] == ["b"] * 5


def test_a_promoter_in_every_row_joins_no_rows_and_hides_no_variant():
    promoter, rows = random_bases(150, 7), []
    for n in range(100):
        bases = random_bases(50 + n % 3, 100 + n)
        for k, form in enumerate([bases, bases[:25] + opposite(bases[25]) + bases[26:]]):
            rows.append((f"{n}_{k}", ADAPTER + form + promoter + random_bases(20, 2 * n + k)))
    made = plan(sequences=pd.DataFrame(rows, columns=["id", "seq"]), length=240)
    assert made.manifest.splits == {"train": 160, "valid": 20, "test": 20}
    splits = splits_by_name(made)
    assert all(splits[f"{n}_0"] == splits[f"{n}_1"] for n in range(100))
