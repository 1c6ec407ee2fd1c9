"""`predict --scores`, against values that were worked out by hand."""

from math import dist, hypot, log2

import h5py
import keras
import numpy as np
import pytest
from helpers import build, random_bases, write_fasta, write_rows
from predict.linear import GENOME, KERNEL, TABLE, build_variants, keras_model, scores_in
from pyarrow import parquet

import genobeam
from genobeam.predict import calling, scores, source
from genobeam.tracks.spec import TrackSpec

ALL = ["SUM", "logSUM", "D2", "logD2", "logSED"]
REF, SNV = "AAAC CGGA TTTG GGAC", "AAAC CGGG TTTG GGAC"
INSERTED, INSERTED_MOVED = "AAAC CGGA CCTT TGGG", "ACCG GACC TTTG GGNN"
DELETED, DELETED_MOVED = "AAAC CGGA GGGA CNNN", "NNNA AACC GGAG GGAC"
REF_MOVED = "CCGG ATTT GGGA CNNN"
CENTRED = [
    [(REF, SNV)],
    [(REF, "AACC GGAC CTTT GGGA")],
    [("AACC GGAT TTGG GACC", "AAAC CGGA GGGA CCCC")],
]
"""For each variant, the pair of inputs that Borzoi's scripts make."""
SQUASHED = [(*TABLE[0], "clip_soft"), *((*row, 2) for row in TABLE[1:])]


def score(pairs, bases, bins=range(4)):
    """The five scores of a track that counts these bases, as a mean over pairs of inputs."""
    found = []
    for pair in pairs:
        r, a = ([sum(map(each.split()[at].count, bases)) for at in bins] for each in pair)
        lr, la = ([log2(x + 1) for x in each] for each in (r, a))
        sed = log2(sum(a) + 1) - log2(sum(r) + 1)
        found.append([sum(a) - sum(r), sum(la) - sum(lr), dist(a, r), dist(la, lr), sed])
    return np.mean(found, axis=0)


def strands_apart(pairs):
    """The unstranded track, and the pair with its strands' scores merged."""
    both = zip(ALL, score(pairs, "G"), score(pairs, "C"), strict=True)
    return [score(pairs, "A"), [hypot(g, c) if "D2" in name else g + c for name, g, c in both]]


BY_HAND = [
    [[-1, -1, 1, 1, log2(5 / 6)], [1, log2(4 / 3), 1, log2(4 / 3), log2(7 / 6)]],
    strands_apart([(REF, INSERTED), (REF, INSERTED_MOVED)]),
    strands_apart([(REF, DELETED), (REF_MOVED, DELETED)]),
]


def write_gtf(path, exons):
    """Each exon is a gene's name, a start from 0, an end and a strand."""
    rows = [
        ("c", ".", "exon", a + 1, b, ".", s, ".", f'gene_id "{n}"; transcript_id "{n}1";')
        for n, a, b, s in exons
    ]
    return write_rows(path, rows)


def gene_scores(out):
    rows = parquet.read_table(out / "gene_scores.parquet").to_pylist()
    return {(r["id"], r["gene_id"], r["track"]): [r[n] for n in ALL if n in r] for r in rows}


def counter(path, length, width, crop=0, tracks=3):
    """Saves a model like the linear one, with other sizes."""
    layer = keras.layers.Conv1D(tracks, width, strides=width, use_bias=False)
    model = keras.Sequential([keras.Input((length, 4)), keras.layers.Cropping1D(crop), layer])
    layer.set_weights([np.tile(KERNEL[:1, :, :tracks], (width, 1, 1))])
    model.save(path)
    return path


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
    def run(
        *flags, dataset=folder / "variants", table=folder / "targets.txt", model=None, status=0
    ):
        words = ["predict", dataset, "--model", model or folder / "model.keras", "--out", out]
        result = cli(*words, *flags, *(["--targets", table] if table else []))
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
        assert file["SUM_pct"][0, file["percentiles"][:].tolist().index(0.5)] == -1
        assert file["cov/SUM_quantiles"].shape == (2, len(file["quantiles"]))
    rows = parquet.read_table(out / "scores.parquet").to_pylist()
    site = {"id": "insertion", "chrom": "c", "pos": 13, "ref": "A", "alt": "ACC", "track": "pair"}
    assert len(rows) == 6
    assert rows[3] == pytest.approx(site | dict(zip(ALL, BY_HAND[1][1], strict=True)))
    record = genobeam.open_dataset(out).records("test")[0]
    assert not [name for name in record if "prediction" in name]
    assert cli("validate", out, "--deep").status == 0
    assert "is up to date" in run("--scores", ",".join(ALL)).out


def test_the_longer_allele_of_an_indel_can_be_stitched_at_the_middle_bin(run, out):
    run("--scores", ",".join(ALL), "--indels", "stitch", "--tracks", "a", "--keep-predictions")
    expected = [
        [score([(REF, "AAAC CGGA TTTG GGNN")], "A")],
        [score([("AAAC CGGA GGGA CNNN", DELETED)], "A")],
    ]
    np.testing.assert_allclose(scores_in(out, ALL)[1:], expected, atol=1e-6)
    stored = genobeam.open_dataset(out).records("test")[1]["alt_prediction/output_0"]
    assert stored.ravel().tolist() == [3, 1, 0, 0]


@pytest.mark.parametrize("flag", ["--transform", "--script"])
def test_borzoi_centres_an_indel_and_adds_the_strands_first(run, out, cli, flag):
    run("--scores", ",".join(ALL), flag, "borzoi")
    expected = [[score(pairs, "A"), score(pairs, "GC")] for pairs in CENTRED]
    np.testing.assert_allclose(scores_in(out, ALL), expected, atol=1e-6)
    assert cli("validate", out, "--deep").status == 0


def test_borzoi_gives_a_quarter_for_each_base_past_the_contig(run, out, tmp_path):
    """The contig ends with the window, so ALT is padded: NAAA CCGG AGGG ACNN."""
    build_variants(tmp_path)
    fasta = write_fasta(tmp_path / "short.fa", {"c": GENOME[:21]})
    build(fasta=fasta, variants=tmp_path / "v.vcf", length=16, out=tmp_path / "v")
    run("--scores", "D2", "--transform", "borzoi", dataset=tmp_path / "v")
    expected = dist([3, 1, 0, 1], [3.25, 0, 1, 1.5])
    assert scores_in(out, ["D2"])[2, 0, 0] == pytest.approx(expected)


def test_baskerville_averages_the_scores_of_shifts_and_borzoi_their_predictions(run, out):
    """With A and T averaged, the SNV's bin goes from 0.5 to 0, or from 2 to 1.5 when shifted."""
    flags = ["--scores", "logSUM", "--rc", "--shifts", "0,1", "--tracks", "a", "--overwrite"]
    run(*flags)
    expected = (log2(1 / 1.5) + log2(2.5 / 3)) / 2
    assert scores_in(out, ["logSUM"])[0, 0, 0] == pytest.approx(expected)
    run(*flags, "--transform", "borzoi")
    # The mean of the second bin goes from 0.25 to 0, and that of the third from 1.75 to 1.5.
    assert scores_in(out, ["logSUM"])[0, 0, 0] == pytest.approx(log2(1 / 1.25) + log2(2.5 / 2.75))


def test_any_dataset_can_be_averaged(run, out):
    """On the other strand the first track counts T, and the pair's two trade places."""
    run("--rc", "--shifts", "0,4")
    stored = genobeam.open_dataset(out).records("test")[0]["prediction/output_0"]
    assert stored.T.tolist() == [[1, 1, 1, 1.25], [0, 1, 1, 1.5], [0, 1, 1, 0]]


def test_a_transform_that_nothing_states_is_not_guessed(run, out, tmp_path):
    """The SNV takes a bin of G from 2 to 3, which is above the soft clip."""
    table, flags = write_rows(tmp_path / "t.txt", SQUASHED), ["--scores", "SUM", "--overwrite"]
    assert "--transform" in run(*flags, table=table, status=2).err
    run(*flags, "--transform", "baskerville", table=table)
    assert scores_in(out, ["SUM"])[0, 1, 0] == (1 + 2**2) - 2
    (tmp_path / "stated").mkdir()
    run(*flags, table=table, dataset=build_variants(tmp_path / "stated", transform="baskerville"))
    assert scores_in(out, ["SUM"])[0, 1, 0] == (1 + 2**2) - 2
    run(*flags, table=table, dataset=build_variants(tmp_path, preset="borzoi", crop=0))
    assert scores_in(out, ["SUM"])[0, 1, 0] == (2 + 1**2) - 2


def test_the_table_of_a_dataset_brings_its_transform(run, out, tmp_path):
    variants = build_variants(tmp_path, preset="borzoi", crop=0)
    track = write_rows(tmp_path / "t.bedGraph", [("c", 0, 24, 1)])
    rows = [("identifier", "file", "sum_stat", "clip_soft"), *((n, track, "sum", 2) for n in "xyz")]
    sizes = {"length": 16, "bin": 4, "valid": 0, "test": 0}
    table = write_rows(tmp_path / "t.txt", rows)
    build(fasta=tmp_path / "g.fa", targets=table, out=tmp_path / "trained", **sizes)
    run("--scores", "SUM", dataset=variants, table=tmp_path / "trained/targets.txt")
    assert scores_in(out, ["SUM"])[0].ravel().tolist() == [-1, (1 + 2**2) - 2, 0]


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
    undone = scores.Untransform(transform, tracks)(np.array([[0, 9], [stored, 5]], "f4"))
    np.testing.assert_allclose(undone, [[0, 9], [coverage, 5]], 1e-6)


def test_scores_are_of_untransformed_values_and_a_table_may_be_a_subset(run, out, tmp_path):
    """Squared, the bin's 1 of A is (1 + 1)² - 1."""
    table = write_rows(tmp_path / "t.txt", [TABLE[0][:3], (1, "g", "sum"), (0, "a", "sum_sqrt")])
    run("--scores", "SUM", "--transform", "baskerville", table=table)
    assert scores_in(out, ["SUM"])[0].ravel().tolist() == [1, -3]


EXONS = [("tiny", 9, 10, "+"), ("up", 9, 15, "+"), ("down", 12, 24, "-"), ("far", 22, 24, "+")]
"""The bins' edges are 5, 9, 13, 17 and 21."""


def test_baskerville_scores_a_gene_on_its_strand_over_the_bins_it_touches(run, out, tmp_path):
    run("--scores", ",".join(ALL), "--genes", write_gtf(tmp_path / "g.gtf", EXONS))
    found = gene_scores(out)
    variants = {
        "snv": [(REF, SNV)],
        "insertion": [(REF, INSERTED), (REF, INSERTED_MOVED)],
        "deletion": [(REF, DELETED), (REF, DELETED_MOVED)],
    }
    assert len(found) == 3 * 3 * 2
    for name, pairs in variants.items():
        for gene, base, bins in (("tiny", "G", [1]), ("up", "G", [1, 2]), ("down", "C", [1, 2, 3])):
            assert found[name, gene, "a"] == pytest.approx(score(pairs, "A", bins), abs=1e-6)
            assert found[name, gene, "pair"] == pytest.approx(score(pairs, base, bins), abs=1e-6)
    np.testing.assert_allclose(scores_in(out, ALL), BY_HAND, atol=1e-6)
    shares = parquet.read_table(out / "gene_scores.parquet")["exon_share"].to_pylist()
    assert shares[:6:2] == [1, 1, 9 / 12]
    with h5py.File(out / "scores.h5") as file:
        assert file["snp_idx"][:].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
        assert file["gene_ids"][file["gene_idx"][2]] == b"down"
        assert file["covgene/SUM"][2].tolist() == [-1, 0]


def test_borzoi_rounds_exons_to_bins_and_moves_them_for_a_deletion(run, out, tmp_path):
    """`up` ends half-way through a bin. For the deletion, the edges are 8, 12, 16, 20 and 24."""
    gtf = write_gtf(tmp_path / "g.gtf", EXONS[:3])
    run("--scores", ",".join(ALL), "--transform", "borzoi", "--genes", gtf)
    found = gene_scores(out)
    assert {gene for _, gene, _ in found} == {"up", "down"}
    for name, pairs, up, down in [
        ("snv", CENTRED[0], [1], [2, 3]),
        ("insertion", CENTRED[1], [1], [2, 3]),
        ("deletion", CENTRED[2], [0, 1], [1, 2, 3]),
    ]:
        assert found[name, "up", "pair"] == pytest.approx(score(pairs, "G", up), abs=1e-6)
        assert found[name, "down", "pair"] == pytest.approx(score(pairs, "C", down), abs=1e-6)
        assert found[name, "down", "a"] == pytest.approx(score(pairs, "A", down), abs=1e-6)


def test_exons_stay_in_their_bins_under_a_shift(run, out, tmp_path):
    """Shifted by a bin, the SNV lies in the third, which is the gene's only one."""
    unnamed = [TABLE[0], TABLE[1], (1, "x", *TABLE[2][2:]), (2, "y", *TABLE[3][2:])]
    gtf = write_gtf(tmp_path / "g.gtf", [("g", 13, 17, "+")])
    flags = ["--genes", gtf, "--tracks", "y", "--shifts", "4"]
    run("--scores", "SUM", *flags, table=write_rows(tmp_path / "t.txt", unnamed))
    assert scores_in(out, ["covgene/SUM"])[0].ravel().tolist() == [1]


def one_variant(folder, bases, position, ref, alt, **options):
    vcf = write_rows(folder / "v.vcf", [["#CHROM"], ("c", position + 1, "v", ref, alt)])
    fasta = write_fasta(folder / "g.fa", {"c": bases})
    build(fasta=fasta, variants=vcf, out=folder / "v", **options)
    return folder / "v"


def test_the_bins_of_a_preset_are_the_models(run, out, tmp_path):
    """ChromBPNet's are 1,000 of 1 bp, though the preset labels 2,000 bp."""
    variants = one_variant(tmp_path, "A" * 4000, 2000, "A", "C", preset="chrombpnet")
    gtf = write_gtf(tmp_path / "g.gtf", [("near", 1990, 2010, "+"), ("far", 2600, 2900, "+")])
    model = counter(tmp_path / "m.keras", 2114, 1, crop=557, tracks=1)
    run("--scores", "logSED", "--genes", gtf, "--fit", dataset=variants, table=None, model=model)
    assert gene_scores(out) == {("v", "near", "output_0:0"): [pytest.approx(log2(20 / 21))]}


def test_bins_that_may_not_fill_the_input_need_their_width(run, out, tmp_path):
    variants = one_variant(tmp_path, "A" * 400, 200, "A", "C", length=128)
    flags = ["--scores", "logSED", "--genes", write_gtf(tmp_path / "g.gtf", [("g", 197, 205, "+")])]
    given = {"dataset": variants, "model": counter(tmp_path / "m.keras", 128, 4, crop=32)}
    assert "Give it with --bin" in run(*flags, **given, status=2).err
    run(*flags, "--bin", 4, **given)
    assert gene_scores(out)["v", "g", "a"] == [pytest.approx(log2(8 / 9))]


def test_a_local_track_is_scored_over_2048_bp_with_alt_moved(run, out, cli, tmp_path):
    bases = random_bases(6000)
    variants = one_variant(tmp_path, bases, 3000, bases[3000:3041], bases[3000], length=4096)
    rows = [("identifier", "sum_stat", "window"), ("a", "sum", "local")]
    table = write_rows(tmp_path / "t.txt", [*rows, ("g", "sum", "global"), ("c", "sum", "")])
    model = counter(tmp_path / "m.keras", 4096, 256)
    run("--scores", ",".join(ALL), dataset=variants, table=table, model=model)
    ref = bases[953:5049]
    alt = ref[:2048] + ref[2088:] + "N" * 40
    ref, alt, moved_ref, moved_alt = (
        " ".join(each[at : at + 256] for at in range(0, 4096, 256))
        for each in (ref, alt, ref[40:] + "N" * 40, "N" * 40 + alt[:-40])
    )
    near = score([(ref, alt), (ref, moved_alt)], "A", range(4, 12))
    before = bases[1977:4025].count("A")
    near[-1] = log2((before + near[0] + 1) / (before + 1))
    whole = score([(ref, alt), (moved_ref, alt)], "G", range(16))
    np.testing.assert_allclose(scores_in(out, ALL)[0, :2], [near, whole], rtol=1e-4, atol=1e-6)
    assert cli("validate", out, "--deep").status == 0


def test_a_table_in_another_order_goes_by_its_first_column(run, out, tmp_path):
    rows = [TABLE[0][:3], (2, "c", "sum"), (0, "a", "sum"), (1, "g", "sum")]
    run("--scores", "SUM", table=write_rows(tmp_path / "t.txt", rows))
    assert scores_in(out, ["SUM"])[0].ravel().tolist() == [0, -1, 1]


@pytest.mark.parametrize(
    ("options", "flags"),
    [({"variant_index": 7}, []), ({"length": 20, "variant_index": 9}, ["--fit"])],
)
def test_windows_that_hold_the_models_input_need_no_genome(run, out, tmp_path, options, flags):
    variants = build_variants(tmp_path, **options)
    (tmp_path / "g.fa").unlink()
    run("--scores", ",".join(ALL), *flags, dataset=variants)
    np.testing.assert_allclose(scores_in(out, ALL), BY_HAND, atol=1e-6)


def test_converted_variants_keep_their_genome_and_their_preset(run, out, cli, tmp_path):
    variants = build_variants(tmp_path, preset="borzoi", crop=0)
    assert cli("convert", variants, "--encoding", "bits", "--out", tmp_path / "bits").status == 0
    run("--scores", ",".join(ALL), dataset=tmp_path / "bits")
    expected = [[score(pairs, "A"), score(pairs, "GC")] for pairs in CENTRED]
    np.testing.assert_allclose(scores_in(out, ALL), expected, atol=1e-6)


def test_a_shifted_window_is_put_back_around_its_variant(run, out, tmp_path):
    """The model sees NNNN NAAC GGGG GGGG, where the window is AACG GGGG GGGG GGGG."""
    variants = one_variant(tmp_path, "AAC" + "G" * 20, 2, "C", "A", length=16, edge="shift")
    run("--scores", "SUM", "--keep-predictions", dataset=variants)
    stored = genobeam.open_dataset(out).records("test")[0]["alt_prediction/output_0"]
    assert stored.T.tolist() == [[0, 3, 0, 0], [0, 0, 4, 4], [0, 0, 0, 0]]


@pytest.mark.parametrize("fault", [6, 9, "changed", "gone"])
def test_windows_that_lack_bases_of_the_models_input_are_refused(run, tmp_path, fault):
    variants = build_variants(tmp_path, variant_index=fault if isinstance(fault, int) else None)
    if fault == "changed":
        write_fasta(tmp_path / "g.fa", {"c": GENOME[::-1]})
    if fault == "gone":
        (tmp_path / "g.fa").unlink()
    assert "--variant-index 7" in run("--scores", "SUM", dataset=variants, status=2).err


def test_alleles_at_one_site_share_the_references_prediction(run, monkeypatch):
    counts, predict = [], calling.Caller.predict
    monkeypatch.setattr(
        calling.Caller, "predict", lambda s, r: counts.append(len(r)) or predict(s, r)
    )
    run("--scores", "SUM", "--batch-size", 1)
    assert counts == [2, 2, 2]  # REF and ALT, and then each indel's ALT and its moved allele


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (scores, "apply_formulas", lambda real: lambda ref, alt, *rest: real(alt, ref, *rest)),
        (scores.Scorer, "_pairs", lambda real: lambda self, views, moved: real(self, views, "")),
        (source, "views_of", lambda real: lambda s, v, stored, last: real(s, v, stored, "")),
        (calling.Caller, "placed", lambda real: lambda self, row, shift=0: real(self, row, 1)),
    ],
    ids=["swapped alleles", "no compensation", "a base short", "off by one"],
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
    windows = [(*row, cell) for row, cell in zip(TABLE, ["window", "", "local", ""], strict=True)]
    lopsided = write_rows(tmp_path / "w.txt", windows)
    assert "on one strand only" in run("--scores", "SUM", table=lopsided, status=2).err
    assert "TensorFlow has only" in run("--scores", "SUM", "--device", "gpu:9", status=2).err
