import json
import random

import numpy as np
import pytest
from helpers import build, manifest, opposite, random_bases, write_fasta, write_rows
from planting import diverged, plan, planted, splits_of, table

from genobeam.errors import InputError
from genobeam.windows.homology import search, seeds
from genobeam.windows.homology.align import _edits

A, B = random_bases(60_000, 1), random_bases(60_000, 2)
HELD_OUT = {"length": 30_000, "valid": 0, "test": "b"}
KEPT = HELD_OUT | {"homology": "warn"}


def with_copy(tmp_path, copy):
    return write_fasta(tmp_path / "g.fa", {"a": A, "b": planted(B, 33_000, copy)})


def test_edit_distances_equal_those_of_the_plain_recurrence():
    def plain(pattern, text):
        row = list(range(len(text) + 1))
        for number, base in enumerate(pattern, 1):
            above, row = row, [number]
            for at, other in enumerate(text):
                cost = base != other or base == "N"
                row.append(min(above[at] + cost, above[at + 1] + 1, row[-1] + 1))
        return row

    chance, masks = random.Random(0), np.zeros(6, np.uint64)
    for size in (8, 10, 33, 64) * 8:
        pattern, text = ("".join(chance.choices("ACGTN", k=count)) for count in (size, 80))
        row = plain(pattern, text)
        letters = np.frombuffer((pattern + text + opposite(text).lower()).encode(), np.uint8)
        for start, way in ((size, 1), (len(letters) - 1, -1)):
            edits, used = _edits(letters, (0, 1, size, start, way, 80), masks)
            assert edits == min(row) == row[used]


@pytest.mark.parametrize("strand", "+-")
def test_a_copy_is_listed_with_its_place_length_and_identity(tmp_path, strand):
    copy = diverged(A[5000:19_000], 0.06)
    copy = (copy[:4000] + copy[4200:9000] + "ACGTTGA" + copy[9000:]).lower()
    made = plan(fasta=with_copy(tmp_path, opposite(copy) if strand == "-" else copy), **KEPT)
    (pair,) = table(made, "homology.tsv")
    names = ("split", "chrom", "start", "other_split", "other_chrom", "other_start", "strand")
    assert [pair[name] for name in names] == ["test", "b", "30000", "train", "a", "0", strand]
    figures = [int(pair[name]) for name in ("copy_start", "other_copy_start", "shared_length")]
    assert figures == pytest.approx([33_000, 5000, len(copy)], abs=100)
    assert float(pair["identity"]) == pytest.approx(0.94, abs=0.01)
    assert "1 of 2 held-out windows has a near-copy" in made.manifest.warnings[0]


@pytest.mark.parametrize(
    ("length", "share", "looser"),
    [(9000, 0, {"homology_length": 8000}), (20_000, 0.14, {"homology_identity": "85%"})],
)
def test_a_lesser_copy_counts_only_under_looser_thresholds(tmp_path, length, share, looser):
    fasta = with_copy(tmp_path, diverged(A[:length], share))
    usual, loose = plan(fasta=fasta, **KEPT), plan(fasta=fasta, **KEPT, **looser)
    assert (usual.manifest.homology.windows, loose.manifest.homology.windows) == (0, 1)
    assert not usual.manifest.warnings
    unchecked = plan(fasta=fasta, homology="off", **HELD_OUT)
    assert len({made.manifest.fingerprint for made in (usual, loose, unchecked)}) == 1
    assert unchecked.manifest.homology is None


def test_unknown_bases_are_no_copy(tmp_path):
    contigs = {"a": planted(A, 100, "N" * 20_000), "b": planted(B, 100, "N" * 20_000)}
    made = plan(fasta=write_fasta(tmp_path / "g.fa", contigs), max_n=1, **KEPT)
    assert made.manifest.homology.pairs == 0


def test_error_stops_and_the_default_drops_the_training_side(tmp_path):
    fasta = with_copy(tmp_path, A[5000:19_000])
    with pytest.raises(InputError, match=r"1 of 2 held-out .* --homology warn"):
        plan(fasta=fasta, homology="error", **HELD_OUT)
    made = plan(fasta=fasta, **HELD_OUT)
    assert splits_of(made) == {("a", 30_000): "train", ("b", 0): "test", ("b", 30_000): "test"}
    assert [(r["chrom"], r["start"], r["reason"]) for r in table(made, "dropped.tsv")] == [
        ("a", "0", "near-copy")
    ]


@pytest.mark.parametrize("shape", [{"length": 200}, {"variable_length": True}])
def test_short_rows(tmp_path, shape):
    contigs, rows = {}, []
    for n in range(60):
        size = 200 if "length" in shape else 150 + 7 * n
        contigs[f"r{n}"] = bases = random_bases(size, n)
        copy = diverged(opposite(bases) if n % 2 else bases, 0.07, n)
        contigs[f"t{n}"] = copy if n < 20 else random_bases(size, 100 + n)
        rows += [(f"r{n}", 0, size, "train"), (f"t{n}", 0, size, "test")]
    fasta, bed = write_fasta(tmp_path / "g.fa", contigs), write_rows(tmp_path / "r.bed", rows)
    pairs = table(plan(fasta=fasta, intervals=bed, homology="warn", **shape), "homology.tsv")
    assert {(p["chrom"], p["other_chrom"]) for p in pairs} == {
        (f"t{n}", f"r{n}") for n in range(20)
    }


@pytest.mark.parametrize("options", [{}, {"folds": 4}, {"stride": 500}, {"crop": 250}])
def test_group_keeps_copies_together_despite_a_short_repeat_in_every_window(tmp_path, options):
    repeat = random_bases(400, 3)
    blocks = [random_bases(600, 10 + n) + diverged(repeat, 0.02, n) for n in range(300)]
    twins = np.reshape(random.Random(0).sample(range(300), 20), (10, 2)).tolist()
    for one, other in twins:
        blocks[one] = random_bases(1000, 1000 + one)
        blocks[other] = opposite(diverged(blocks[one], 0.03))
    fasta = write_fasta(tmp_path / "g.fa", {"a": "".join(blocks)})
    made = plan(fasta=fasta, length=1000, homology_length=550, **options)
    split, counts = splits_of(made), made.manifest.splits
    for twin in twins:
        near = {s for (_, at), s in split.items() for n in twin if abs(at - 1000 * n) <= 250}
        assert len(near) <= 1
    wanted = [0.25] * 4 if "folds" in options else [0.8, 0.1, 0.1]
    assert [n / len(split) for n in counts.values()] == pytest.approx(wanted, abs=0.03)
    assert sum(made.manifest.dropped.values()) <= 0.1 * len(split)
    assert not made.manifest.leakage
    assert not made.manifest.warnings


def test_group_says_why_it_misses_the_fractions(tmp_path):
    blocks = [A[:1000]] * 18 + [B[:1000], B[1000:2000]]
    fasta = write_fasta(tmp_path / "g.fa", {"a": "".join(blocks)})
    (warning,) = plan(fasta=fasta, length=1000).manifest.warnings
    assert "test has 5.0% of the windows, not 10.0%" in warning
    assert "Near-copies join 18 of 20 windows" in warning


def test_a_search_too_large_for_memory_finds_the_same(tmp_path, monkeypatch):
    options = KEPT | {"fasta": with_copy(tmp_path, diverged(A[5000:19_000], 0.05)), "length": 1000}
    whole = table(plan(**options), "homology.tsv")
    monkeypatch.setattr(seeds, "_SEEDS_IN_MEMORY", 0)
    monkeypatch.setattr(seeds, "_BATCH_BASES", 7000)
    monkeypatch.setattr(seeds, "_SHELF_SEEDS", 2000)
    monkeypatch.setattr(search, "_HELD_BASES", 0)
    for found in (whole, table(plan(**options), "homology.tsv")):
        assert sorted((int(p["start"]), int(p["other_start"])) for p in found) == [
            (33_000 + at, 5000 + at) for at in range(0, 14_000, 1000)
        ]


def test_the_report_draws_copies_within_a_dataset_and_finds_them_in_another(tmp_path, cli):
    first, second = tmp_path / "first", tmp_path / "second"
    build(fasta=with_copy(tmp_path, A[5000:19_000]), out=first, **KEPT)
    page = (first / "report.html").read_text()
    assert 'class="arcs"' in page
    assert "b:30000-60000" in page
    assert manifest(first)["homology"]["splits"] == [
        {"split": "test", "other": "train", "windows": 1}
    ]
    assert cli("report", first).status == 0
    assert (first / "report.html").read_text() == page

    fasta = write_fasta(tmp_path / "h.fa", {"x": diverged(B[:30_000], 0.03) + A[:30_000][::-1]})
    rows = [("x", 0, 30_000, "train", 0, "-"), ("x", 30_000, 60_000, "test", 0, "+")]
    bed = write_rows(tmp_path / "r.bed", rows)
    build(fasta=fasta, intervals=bed, stranded=True, length=30_000, encoding="bits", out=second)
    fasta.unlink()
    found = cli("report", first, "--against", second, "--json").json
    assert found["homology_against"] == [
        {"split": "test", "other_split": "train", "windows": 1, "other_windows": 1}
    ]
    assert "1 of 2 held-out windows of this dataset has a near-copy" in found["warnings"][-1]

    shorter = plan(fasta=tmp_path / "g.fa", length=20_000, splits_from=first)
    # No window of b has 10,000 bp of the copy, but two of them have it in sum.
    assert splits_of(shorter) == {
        (chrom, start): split
        for chrom, split in (("a", "train"), ("b", "test"))
        for start in (0, 20_000, 40_000)
        if (chrom, start) != ("a", 0)
    }


def test_the_report_takes_copies_from_the_plan_or_else_from_the_list(tmp_path, cli):
    fasta = with_copy(tmp_path, A[5000:19_000])
    fasta.write_text(fasta.read_text().replace(">a", ">=a"))  # which homology.tsv escapes
    build(fasta=fasta, out=(out := tmp_path / "out"), **KEPT)

    def section():
        return (out / "report.html").read_text().split('id="copies"')[1].split("</section>")[0]

    built, listed = section(), (out / "homology.tsv").read_bytes()
    assert ">=a:0-30000" in built and b"\t'=a\t" in listed
    (out / "homology.tsv").write_text("edited")
    assert cli("report", out).status == 0 and section() == built

    (out / "homology.tsv").write_bytes(listed)
    older = manifest(out)
    older["files"] = [info for info in older["files"] if info["file"] != "plan.npz.gz"]
    (out / "manifest.json").write_text(json.dumps(older))
    assert cli("report", out).status == 0 and section() == built


@pytest.mark.parametrize("strand", "+-")
def test_a_copy_counts_though_it_runs_on_into_sequence_that_is_less_alike(tmp_path, strand):
    copy = diverged(A[2000:15_000], 0.17) + diverged(A[15_000:25_200], 0.04)
    made = plan(fasta=with_copy(tmp_path, opposite(copy) if strand == "-" else copy), **KEPT)
    (pair,) = table(made, "homology.tsv")
    starts = [int(pair[name]) for name in ("copy_start", "other_copy_start")]
    assert starts == pytest.approx([46_000 if strand == "+" else 33_000, 15_000], abs=300)
    assert float(pair["identity"]) == pytest.approx(0.96, abs=0.01)


@pytest.mark.parametrize("held_out", "ab")
def test_a_long_gap_is_one_difference(tmp_path, held_out):
    copy = diverged(A[5000:16_000], 0.07)
    fasta = with_copy(tmp_path, copy[:5000] + random_bases(1000, 9) + copy[5000:])
    made = plan(fasta=fasta, length=30_000, valid=0, test=held_out)
    assert made.manifest.dropped == {"near-copy": 1}


def test_a_copy_counts_by_its_best_part(tmp_path):
    fasta = with_copy(tmp_path, diverged(A[2000:15_000], 0.17) + diverged(A[15_000:25_200], 0.09))
    assert plan(fasta=fasta, **HELD_OUT).manifest.dropped == {"near-copy": 1}


def test_one_short_row_does_not_hide_the_copies_of_long_ones(tmp_path):
    rows = [
        ("a", 0, 30_000, "train"),
        ("a", 40_000, 40_064, "train"),
        ("a", 50_000, 50_064, "train"),
    ]
    rows += [("b", 30_000, 60_000, "test")]
    fasta = with_copy(tmp_path, diverged(A[5000:16_000], 0.095) + A[50_000:50_064])
    made = plan(fasta=fasta, intervals=write_rows(tmp_path / "r.bed", rows), variable_length=True)
    assert splits_of(made) == {("a", 40_000): "train", ("b", 30_000): "test"}
