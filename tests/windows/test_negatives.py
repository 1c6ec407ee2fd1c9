"""--negatives."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from helpers import build, random_bases, write_fasta, write_rows
from planting import plan
from report.pages import Page
from tracks.made_reads import Read, counts, write_reads

import genobeam
from genobeam import InputError
from genobeam.windows import negatives

LENGTH = 50
DRAW = random.Random(0)
LETTERS = ["ACGT", "AACGTT", "accggt", "AAACGTTT"]
GENOME = {
    name: "".join(random_bases(500, DRAW.random(), DRAW.choice(LETTERS)) for _ in range(60))
    for name in ("chr1", "chr2", "chr3")
}
GENOME["chr1"] = GENOME["chr1"][:9000] + "N" * 700 + GENOME["chr1"][9700:]
ROWS = [
    (name, at, at + 30, f"p{at}", "ab"[at % 3 == 0])
    for name in GENOME
    for at in range(200, 29_000, 1100)
    if "N" not in GENOME[name][at - 20 : at + 50]
]


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(negatives, "_READ_BASES", 1000)
    fasta = write_fasta(tmp_path / "g.fa", GENOME)
    return {"fasta": fasta, "intervals": write_rows(tmp_path / "p.bed", ROWS), "length": LENGTH}


def windows(made):
    """(split, is_peak, contig, start) of each."""
    splits = np.repeat(list(made.manifest.splits), list(made.manifest.splits.values())).tolist()
    columns = (made.rows[name].tolist() for name in ("is_peak", "chrom", "start"))
    return list(zip(splits, *columns, strict=True))


def percent_gc(contig, start):
    return 2 * sum(letter in "CGcg" for letter in GENOME[contig][start : start + LENGTH])


@pytest.mark.parametrize("splits", [{}, {"folds": 3}, {"test": "chr3", "valid": "chr2"}])
def test_negatives_match_in_gc_within_each_split_and_keep_clear(job, tmp_path, splits):
    barred = {"blacklist": ("chr2", 3000, 9000), "gaps": ("chr3", 100, 5000)}
    masks = {name: write_rows(tmp_path / f"{name}.bed", [row]) for name, row in barred.items()}
    found = windows(made := plan(**job, **masks, **splits, negatives=2))
    tally = Counter((split, is_peak, percent_gc(*place)) for split, is_peak, *place in found)
    peaks = {(split, percent): n for (split, is_peak, percent), n in tally.items() if is_peak}
    exact = sum(min(2 * n, tally[split, 0, percent]) for (split, percent), n in peaks.items())
    assert exact > 0.93 * 2 * sum(peaks.values())
    sizes = Counter(window[:2] for window in found)
    assert all(sizes[split, 0] == 2 * sizes[split, 1] for split in made.manifest.splits)
    taken = {(c, at) for c, a, b, *_ in [*ROWS, *barred.values()] for at in range(a, b)}
    taken |= {(c, s + n) for _, is_peak, c, s in found if is_peak for n in range(LENGTH)}
    owners = {}
    for split, is_peak, contig, start in found:
        bases = [(contig, at) for at in range(start, start + LENGTH)]
        assert all(owners.setdefault(base, split) == split for base in bases)
        if not is_peak:
            assert taken.isdisjoint(bases)
            assert "N" not in GENOME[contig][start : start + LENGTH]
            assert 0 <= start <= 30_000 - LENGTH
    assert len(set(found)) == len(found)
    if "test" in splits:
        assert {contig for split, _, contig, _ in found if split == "test"} == {"chr3"}


def test_the_seed_decides_and_a_fraction_is_rounded(job):
    options = job | {"negatives": 0.5, "valid": 0, "test": 0}
    first = windows(plan(**options))
    assert first == windows(plan(**options))
    assert set(first) != set(windows(plan(**options, seed=1)))
    assert len(first) == len(ROWS) + round(len(ROWS) / 2)


def test_negatives_lie_in_the_regions_of_splits_from(job, tmp_path):
    regions = [("chr1", 0, 1250, "test"), ("chr1", 1250, 20_000, "train")]
    found = windows(plan(**job, negatives=9, splits_from=write_rows(tmp_path / "r.bed", regions)))
    assert Counter(split for split, is_peak, *_ in found if not is_peak)["test"] == 9
    for split, _, contig, start in found:
        assert contig == "chr1" and start < 20_000 and (split == "test") == (start < 1250)


def test_a_shortfall_is_reported_with_the_match_and_no_room_is_refused(job):
    (warning,) = plan(**job, negatives=500, valid=0, test=0).manifest.warnings
    assert f"of {500 * len(ROWS):,}" in warning and "points of their row's GC" in warning
    with pytest.raises(InputError, match="no stretch of 2,000 bp"):
        plan(**job | {"length": 2000}, negatives=1, valid=0, test=0)


def test_negatives_get_a_class_of_their_own_and_a_chart(job, tmp_path, cli):
    dataset = build(**job, negatives=1, label_column=5, out=tmp_path / "out")
    assert dataset.classes == {"5": ["a", "b", "background"]}
    for record in dataset.numpy("train"):
        assert (record["label"] == 2) == (record["name"] == "background") == (not record["is_peak"])
    assert f"in {len(ROWS)} windows" in Page(tmp_path / "out/report.html").text["negatives"]
    assert cli("validate", tmp_path / "out", "--deep").status == 0


def test_a_bam_peaks_and_a_fold_json_give_a_chrombpnet_set(tmp_path, cli):
    lengths = dict.fromkeys(GENOME, 30_000)
    reads = [Read(c, at, flag=16 * (at % 2)) for c in GENOME for at in range(3000, 7000, 37)]
    peaks = [(c, 4800, 5300, ".", 0, ".", 5.5, 9.5, 7.5, 123) for c in GENOME]
    (tmp_path / "f.json").write_text(json.dumps({"test": ["chr1"], "train": ["chr2", "chr3"]}))
    result = cli(
        *("build", "--preset", "chrombpnet", "--fasta", write_fasta(tmp_path / "g.fa", GENOME)),
        *("--targets", write_reads(tmp_path / "r.bam", reads, lengths), "--cut-shift", "+4/-4"),
        *("--intervals", write_rows(tmp_path / "p.narrowPeak", peaks), "--negatives", 1),
        *("--splits-from", tmp_path / "f.json", "--out", tmp_path / "out"),
    )
    assert result.status == 0, result.err
    dataset, cuts = genobeam.open_dataset(tmp_path / "out"), counts(reads, (4, -4), lengths)
    assert "\tcuts\t4/-4" in (tmp_path / "out/targets.txt").read_text()
    (peak,) = [r for r in dataset.numpy("test", length=2114, bins=1000) if r["is_peak"]]
    assert (peak["start"], peak["end"]) == (4923 - 1057, 4923 + 1057)
    np.testing.assert_array_equal(peak["target"][:, 0], cuts["chr1"][4423:5423])
    for moved in dataset.numpy("train", length=2114, bins=1000, jitter=500):
        middle = cuts[moved["chrom"]][moved["start"] + 557 : moved["end"] - 557]
        np.testing.assert_array_equal(moved["target"][:, 0], middle)
