"""--preset alphagenome: its outputs, its tiles, and the model's folds."""

import csv
from itertools import pairwise

import numpy as np
import pytest
from helpers import (
    NO_SPLITS,
    build,
    one_hot,
    opposite,
    random_bases,
    write_bigwig,
    write_fasta,
    write_rows,
    write_targets,
)

import genobeam
from genobeam import InputError

SIZE, LENGTH, MARGIN = 10_000, 1024, 1024
WIDTHS = dict.fromkeys(["atac", "dnase", "cage", "procap", "rna_seq"], 1)
WIDTHS |= {"chip_tf": 128, "chip_histone": 128}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The options of a small build, its bases, and the (bases, 2) of a strand pair."""
    folder, bases = tmp_path_factory.mktemp("alphagenome"), random_bases(SIZE)
    coverage = np.random.default_rng(0).integers(0, 16, (SIZE, 2))
    for name, values, sign in zip(("plus", "minus"), coverage.T, (1, -1), strict=True):
        runs = [("c", at, at + 1, sign * value) for at, value in enumerate(values) if value]
        write_bigwig(folder / f"{name}.bw", {"c": SIZE}, runs)
    rows = [
        {"identifier": name, "file": f"{name}.bw", "output": output, "scale": scale}
        | {"strand_pair": pair}
        for output in WIDTHS
        for name, pair, scale in (("plus", "minus", 1), ("minus", "plus", -1))
    ]
    options = {"fasta": write_fasta(folder / "g.fa", {"c": bases}), "preset": "alphagenome"}
    options |= {"targets": write_targets(folder / "t.txt", rows), "length": LENGTH + 2 * MARGIN}
    return options | NO_SPLITS, bases, coverage


def test_the_window_has_a_margin_and_tiles_share_no_base():
    config = genobeam.BuildConfig(fasta="g.fa", preset="alphagenome")
    assert (config.length, config.crop) == (1_048_576 + 2 * 1024, 0)
    assert config.resolved()["stride"] == config.length


def test_each_output_holds_unscaled_sums_in_its_own_bins_on_both_strands(small, out):
    options, bases, coverage = small
    dataset = build(**options, out=out)
    starts = sorted(int(record["start"]) for record in dataset.numpy("train"))
    assert starts == [0, 3072, 6144]
    read = {"length": LENGTH, "jitter": MARGIN - 128, "reverse_complement": True, "repeat": 8}
    strands = set()
    for record in dataset.numpy("train", **read):
        start, is_minus = int(record["start"]), record["strand"] == "-"
        letters = bases[start : start + LENGTH]
        expected = one_hot(opposite(letters) if is_minus else letters)
        np.testing.assert_array_equal(record["sequence"], expected)
        for output, width in WIDTHS.items():
            sums = coverage[start : start + LENGTH].reshape(-1, width, 2).sum(axis=1)
            expected = sums[::-1, ::-1] if is_minus else sums
            if is_minus and output == "dnase":
                expected = np.array([coverage[start + LENGTH - i, ::-1] for i in range(LENGTH)])
            np.testing.assert_array_equal(record[f"target/{output}"], expected)
        strands.add(record["strand"])
    assert strands == {"+", "-"}

    forward = dataset.records("train")[0]["target/dnase"]
    flipped = dataset.records("train", reverse_complement="always")[0]["target/dnase"]
    np.testing.assert_array_equal(flipped, [[0, 0], *forward[:0:-1, ::-1]])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({}, "each track needs an output: atac, dnase"),
        ({"output": "rna-seq"}, "Did you mean rna_seq"),
        ({"output": "atac", "clip": 384}, "Leave clip and clip_soft blank"),
        ({"output": "rna_seq", "file": "minus.bw"}, "negative values, and the model takes rna_seq"),
        ({"output": "atac", "dpeth": "1e8"}, "Did you mean depth"),
        ({"output": "atac", "merged": "liver"}, "Did you mean merge"),
        ({"output": "atac", "sum_stat": "mean"}, "sum_stat mean needs --transform"),
    ],
)
def test_a_row_that_the_model_could_not_take_is_refused(small, out, cells, message):
    options = small[0]
    row = {"identifier": "a", "file": "plus.bw"} | cells
    table = write_targets(options["targets"].with_name("faulty.txt"), [row])
    with pytest.raises(InputError, match=message):
        build(**options | {"targets": table}, out=out)


def test_the_saved_table_keeps_dnase_on_its_bases_if_asked(small, out):
    row = {"identifier": "a", "file": small[0]["targets"].with_name("plus.bw"), "output": "dnase"}
    table = write_targets(
        out.with_name("t.txt"), [row | {"between_bases": "no", "strand_pair": "a"}]
    )
    build(**small[0] | {"targets": table}, out=out)
    again = build(**small[0] | {"targets": out / "targets.txt"}, out=out.with_name("again"))
    record = again.records("train", reverse_complement="always")[0]
    expected = small[2][record["start"] : record["end"], :1][::-1]
    np.testing.assert_array_equal(record["target/dnase"], expected)


def test_a_proposed_table_has_each_assays_output_and_no_clip(small, cli, tmp_path):
    assays = {
        "dnase": ("DNase-seq", ""),
        "procap": ("PRO-cap", ""),
        "rna_seq": ("polyA plus RNA-seq", ""),
        "chip_histone": ("Histone ChIP-seq", "H3K27ac-human"),
        "chip_tf": ("TF ChIP-seq", "HNF4A-human"),
        "": ("WGBS", ""),
    }
    rows = [(f"ENCFF00{n}AAA", *cells) for n, cells in enumerate(assays.values())]
    for name, *_ in rows:
        (tmp_path / f"{name}.bw").symlink_to(small[0]["targets"].with_name("plus.bw"))
    header = ("File accession", "Assay", "Experiment target")
    metadata = write_rows(tmp_path / "metadata.tsv", [header, *rows])
    flags = ["--preset", "alphagenome", "--metadata", metadata, "--out", tmp_path / "t.txt"]
    assert cli("targets", tmp_path / "*.bw", *flags).status == 0
    written = list(csv.DictReader((tmp_path / "t.txt").read_text().splitlines(), delimiter="\t"))
    assert [row["output"] for row in written] == list(assays)
    assert {(row["sum_stat"], row["scale"], row["clip"]) for row in written} == {("sum", "1.0", "")}
    assert "Fill in output" in written[-1]["reason"]


TILE, HALF = 65_536, 524_288
EDGES = {"fold1": 0, "fold0": 1_500_000, "fold2": 3_700_000, "fold3": 5_000_000}
GENOME = 6_000_000


@pytest.fixture(scope="module")
def folds(tmp_path_factory):
    """The options of a build with Borzoi's kind of rows, and each row's fold and widened bases."""
    folder = tmp_path_factory.mktemp("folds")
    bases = np.random.default_rng(0).choice(list(b"ACGT"), GENOME).astype(np.uint8).tobytes()
    rows = [
        ("c", start, start + 196_608, fold)
        for fold, (first, last) in zip(EDGES, pairwise([*EDGES.values(), GENOME]), strict=True)
        for start in range(first, last - 196_608, 49_173)
    ]
    middles = [min(max((start + end) // 2, HALF), GENOME - HALF) for _, start, end, _ in rows]
    options = {
        "fasta": write_fasta(folder / "g.fa", {"c": bases.decode()}),
        "splits_from": write_rows(folder / "sequences_human.bed", rows),
        "preset": "alphagenome",
        "length": TILE,
        "homology": "off",
    }
    seen = [(row[3], slice(at - HALF, at + HALF)) for row, at in zip(rows, middles, strict=True)]
    return options, seen


def check_tiles(dataset, seen):
    """A tile is in a split if that has its centre, and no other has any of its bases."""
    expected = {name: [] for name in seen}
    for start in range(0, GENOME - TILE + 1, TILE):
        names = [name for name in seen if seen[name][start : start + TILE].any()]
        if len(names) == 1 and seen[names[0]][start + TILE // 2]:
            expected[names[0]].append(start)
    for name, starts in expected.items():
        found = sorted(int(each["start"]) for each in dataset.numpy(name, features=["start"]))
        assert found == starts != []
    return expected


def test_no_fold_has_a_base_that_the_model_saw_in_another(folds, out):
    seen = {name: np.zeros(GENOME, bool) for name in EDGES}
    for fold, bases in folds[1]:
        seen[fold][bases] = True
    check_tiles(build(**folds[0], out=out), seen)


def test_held_out_folds_give_the_models_own_train_valid_and_test(folds, out):
    seen = {name: np.zeros(GENOME, bool) for name in ("train", "valid", "test")}
    held = {"fold0": "valid", "fold1": "test"}
    for fold, bases in sorted(folds[1], key=lambda row: row[0] in held):
        if fold not in held or not seen["train"][bases].any():
            seen[held.get(fold, "train")][bases] = True
    tiles = check_tiles(build(**folds[0], valid="fold0", test="fold1", out=out), seen)
    assert EDGES["fold3"] // TILE * TILE in tiles["train"]


@pytest.mark.parametrize(
    ("held", "message"),
    [
        ({"test": "fold2"}, "Each row of fold2 in .* touches one of a training fold"),
        ({"test": "fold9"}, "no fold 'fold9' to hold out"),
    ],
)
def test_folds_that_cannot_be_held_out_are_refused(folds, out, held, message):
    with pytest.raises(InputError, match=message):
        build(**folds[0], **held, out=out)
