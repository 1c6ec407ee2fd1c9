"""`predict --scores`, against values that were worked out by hand."""

from math import log2, sqrt

import h5py
import numpy as np
import pytest
from derived.linear import TABLE, build_variants, keras_model, scores_in
from helpers import write_rows
from pyarrow import parquet

import genobeam
from genobeam.commands.predict import calling
from genobeam.commands.predict.scores import formulas, scorer
from genobeam.tracks.transforms import TrackSpec

ALL = ["SUM", "logSUM", "D2", "logD2", "logSED"]
# REF has 4 0 1 1 of A, 0 2 0 3 of G, and 0 2 0 0 of C. The third bin becomes GTTT, ACCT or AGGG.
BY_HAND = [
    [[-1, -1, 1, 1, log2(6 / 7)], [1, 1, 1, 1, log2(7 / 6)]],
    [[0, 0, 0, 0, 0], [2, log2(3), 2, log2(3), log2(5 / 3)]],
    [[0, 0, 0, 0, 0], [3, 2, 3, 2, log2(9 / 6)]],
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linear")
    keras_model().save(folder / "model.keras")
    write_rows(folder / "targets.txt", TABLE)
    build_variants(folder)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(cli, folder, out):
    def run(*flags, dataset=folder / "variants", table=folder / "targets.txt", status=0):
        words = ["predict", dataset, "--model", folder / "model.keras", "--out", out, *flags]
        result = cli(*words, *(["--targets", table] if table else []))
        assert result.status == status, result.err
        return result

    return run


def test_every_score_of_an_snv_an_insertion_and_a_deletion(run, out, cli):
    assert "scores.h5, scores.parquet" in run("--scores", ",".join(ALL)).out
    np.testing.assert_allclose(scores_in(out, ALL), BY_HAND, atol=1e-6)
    with h5py.File(out / "scores.h5") as file:
        assert file["snp"][:].tolist() == [b"snv", b"insertion", b"deletion"]
        assert file["target_ids"][:].tolist() == [b"a", b"pair"]
        assert (file["chr"][2], file["pos"][2], file["ref_allele"][2]) == (b"c", 13, b"ATTT")
        assert file["cov/D2"] == file["D2"]
        assert file["SUM_pct"][1, file["percentiles"][:].tolist().index(0.5)] == 2
    rows = parquet.read_table(out / "scores.parquet").to_pylist()
    site = {"id": "insertion", "chrom": "c", "pos": 13, "ref": "A", "alt": "ACC", "track": "pair"}
    assert len(rows) == 6
    assert rows[3] == pytest.approx(site | dict(zip(ALL, BY_HAND[1][1], strict=True)))
    record = genobeam.open_dataset(out).records("test")[0]
    assert not [name for name in record if "prediction" in name]
    assert cli("validate", out, "--deep").status == 0
    assert "is up to date" in run("--scores", ",".join(ALL)).out


def test_indels_can_be_averaged_as_baskerville_does(run, out):
    """The insertion gives 4 0 1 0 of A with its left flank in place, and 2 1 0 1 with its right."""
    run("--scores", "sum,d2", "--indels", "average", "--tracks", "a", "--keep-predictions")
    np.testing.assert_allclose(scores_in(out, ["SUM", "D2"])[1], [[-1.5, (1 + sqrt(6)) / 2]], 1e-6)
    stored = genobeam.open_dataset(out).records("test")[1]["alt_prediction/output_0"]
    assert stored.ravel().tolist() == [4, 0, 1, 0]


def test_both_strands_and_shifts_are_averaged(run, out):
    """On the other strand the first track counts T, and the pair's two trade places."""
    run("--scores", "SUM,logSUM", "--rc", "--shifts", "-1,0")
    # With A and T averaged, the SNV's bin goes from 2 to 1.5, or from 0.5 to 0 when shifted.
    # G goes from 0 to 1, or from 2 to 3.
    expected = [[-0.5, (log2(2.5 / 3) + log2(1 / 1.5)) / 2], [1, (1 + log2(4 / 3)) / 2]]
    np.testing.assert_allclose(scores_in(out, ["SUM", "logSUM"])[0], expected, atol=1e-6)


def test_any_dataset_can_be_averaged(run, out):
    run("--rc", "--shifts", "0,4")
    stored = genobeam.open_dataset(out).records("test")[0]["prediction/output_0"]
    assert stored.T.tolist() == [[1, 1, 1, 1.25], [0, 1, 1, 1.5], [0, 1, 1, 0]]


@pytest.mark.parametrize(
    ("transform", "rule", "stored", "coverage"),
    [
        ("baskerville", {"sum_stat": "sum_sqrt", "scale": 0.5}, 3, 15),
        ("baskerville", {"sum_stat": "sum_sqrt", "clip_soft": 2}, 4, 120),
        ("baskerville", {"sum_stat": "sum_exp75"}, 7, 15),
        ("borzoi", {"sum_stat": "sum_sqrt", "scale": 0.5, "clip_soft": 4}, 3, 8),
        ("borzoi", {"sum_stat": "mean", "scale": -2, "clip_soft": 32}, 70, 82),
    ],
)
def test_a_transform_is_undone_with_its_scale_left_in(transform, rule, stored, coverage):
    tracks = [
        TrackSpec(identifier="", file="", strand_pair=0, **r) for r in (rule, {"sum_stat": "sum"})
    ]
    undone = formulas.Untransform(transform, tracks)(np.array([[0, 9], [stored, 5]], "f4"))
    np.testing.assert_allclose(undone, [[0, 9], [coverage, 5]], 1e-6)


def test_scores_are_of_untransformed_values_and_a_table_may_be_a_subset(run, out, tmp_path):
    """Squared, the bin's 1 of A is (1 + 1)² - 1."""
    table = write_rows(tmp_path / "t.txt", [TABLE[0][:3], (1, "g", "sum"), (0, "a", "sum_sqrt")])
    run("--scores", "SUM", table=table)
    assert scores_in(out, ["SUM"])[0].ravel().tolist() == [1, -3]


def test_genes_are_scored_over_their_exons_and_on_their_strand(run, out, tmp_path):
    exons = [("up", 5, 6, "+"), ("up", 16, 16, "+"), ("down", 14, 24, "-"), ("far", 22, 24, "+")]
    gtf = write_rows(
        tmp_path / "g.gtf",
        [
            ("c", ".", "exon", a, b, ".", s, ".", f'gene_id "{n}"; transcript_id "{n}1";')
            for n, a, b, s in exons
        ],
    )
    run("--scores", "SUM,logSED", "--genes", gtf)
    rows = parquet.read_table(out / "gene_scores.parquet").to_pylist()
    found = {(r["id"], r["gene_id"], r["track"]): (r["SUM"], r["logSED"]) for r in rows}
    assert len(found) == 3 * 2 * 2
    assert found["snv", "up", "a"] == pytest.approx((-1, log2(5 / 6)))
    assert found["snv", "down", "a"] == pytest.approx((-1, log2(2 / 3)))
    assert found["snv", "up", "pair"] == (1, 1)
    assert found["snv", "down", "pair"] == found["insertion", "up", "pair"] == (0, 0)
    assert found["insertion", "down", "pair"] == pytest.approx((2, log2(3)))
    assert found["deletion", "up", "pair"] == (3, 2)
    assert [row["exon_share"] for row in rows[:4:2]] == pytest.approx([1, 7 / 11])
    with h5py.File(out / "scores.h5") as file:
        assert file["snp_idx"][:].tolist() == [0, 0, 1, 1, 2, 2]
        assert file["gene_ids"][file["gene_idx"][3]] == b"down"
        assert file["covgene/SUM"][3].tolist() == [0, 2]


def test_exons_and_the_stitch_move_with_a_shift(run, out, tmp_path):
    """The model counts within bins, so a shift by a whole bin changes none of these scores."""
    exon = ("c", ".", "exon", 13, 16, ".", "-", ".", 'gene_id "g"; transcript_id "t";')
    unnamed = [TABLE[0], TABLE[1], (1, "x", *TABLE[2][2:]), (2, "y", *TABLE[3][2:])]
    flags = ["--genes", write_rows(tmp_path / "g.gtf", [exon]), "--tracks", "y", "--shifts", "4"]
    run("--scores", "D2", *flags, table=write_rows(tmp_path / "t.txt", unnamed))
    assert scores_in(out, ["D2"]).ravel().tolist() == [1, 2, 3]
    assert scores_in(out, ["covgene/D2"]).ravel().tolist() == [0, 2, 0]


def test_a_table_in_another_order_goes_by_its_first_column(run, out, tmp_path):
    rows = [TABLE[0][:3], (2, "c", "sum"), (0, "a", "sum"), (1, "g", "sum")]
    run("--scores", "SUM", table=write_rows(tmp_path / "t.txt", rows))
    assert scores_in(out, ["SUM"])[0].ravel().tolist() == [0, -1, 1]


def test_the_variant_can_lie_where_baskerville_puts_it(run, out, tmp_path):
    """One base further left, the SNV is in a bin that already has two G."""
    run("--scores", "logSUM", dataset=build_variants(tmp_path, variant_index=7))
    assert scores_in(out, ["logSUM"])[0, 1, 0] == pytest.approx(log2(4 / 3))


def test_alleles_at_one_site_share_the_references_prediction(run, monkeypatch):
    counts, predict = [], calling.Caller.predict
    monkeypatch.setattr(
        calling.Caller, "predict", lambda s, r: counts.append(len(r)) or predict(s, r)
    )
    run("--scores", "SUM", "--batch-size", 1)
    assert counts == [2, 2, 2]  # REF and ALT, and then each indel's two alignments


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (formulas, "scores", lambda real: lambda ref, alt, names: real(alt, ref, names)),
        (scorer.Scorer, "_alts", lambda real: lambda self, variant, alleles: [alleles.alt]),
        (calling.Caller, "placed", lambda real: lambda self, row, shift=0: real(self, row, 1)),
    ],
    ids=["swapped alleles", "no compensation", "off by one"],
)
def test_validation_catches_a_planted_fault(run, monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    assert "where the model gives" in run("--scores", "logD2,SUM", status=1).err


def test_what_cannot_be_scored_is_refused(run, demo, tmp_path):
    assert "Did you mean logSED?" in run("--scores", "logSEE", status=2).err
    assert "needs variants" in run("--scores", "SUM", dataset=demo, status=2).err
    short = write_rows(tmp_path / "t.txt", TABLE[:2])
    assert "no output has as many" in run("--scores", "SUM", table=short, status=2).err
    assert "longer than its input" in run("--scores", "SUM", "--bin", 5, status=2).err
    assert "TensorFlow has only" in run("--scores", "SUM", "--device", "gpu:9", status=2).err
