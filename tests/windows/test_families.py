"""Families of any size, sets of strains, sorted libraries, and findings that are carried on."""

import random
from collections import defaultdict

import numpy as np
import pytest
from helpers import build, manifest, opposite, random_bases, write_fasta, write_rows
from planting import diverged, plan, planted, splits_of, table

from genobeam.errors import InputError


def library(tmp_path, rows):
    """Each row is a contig, named by its family and its number in it."""
    return write_fasta(tmp_path / "rows.fa", {f"{f}_{n}": row for (f, n), row in rows.items()})


def families(count, size, length=200, share=0.04, offsets=0):
    """Variants of some elements, on either strand. With offsets, each also lacks one base."""
    rows, chance = {}, random.Random(0)
    for family in range(count):
        element = random_bases(length + offsets + 1, family)
        for n in range(size):
            row = diverged(element, share, family * size + n)[chance.randint(0, offsets) :]
            gone = chance.randrange(length) if offsets else length
            row = (row[:gone] + row[gone + 1 :])[:length]
            rows[family, n] = opposite(row) if n % 2 else row
    return rows


def unrelated(count, length=200):
    return {(10_000 + n, 0): random_bases(length, 10_000 + n) for n in range(count)}


def splits_by_family(made):
    found = defaultdict(set)
    for (name, _), split in splits_of(made).items():
        found[name.partition("_")[0]].add(split)
    return found


def shares(made):
    counts = made.manifest.splits.values()
    return [count / sum(counts) for count in counts]


@pytest.mark.parametrize(
    ("count", "size", "length", "share", "offsets"),
    [
        (100, 2, 200, 0.04, 0),
        (1000, 10, 200, 0, 0),
        (10, 65, 200, 0.05, 0),
        (10, 200, 200, 0.03, 60),
        (10, 100, 23, 0.05, 0),
        (10, 70, 6000, 0.045, 2000),
    ],
)
def test_families_stay_whole(tmp_path, count, size, length, share, offsets):
    made = plan(
        fasta=library(tmp_path, families(count, size, length, share, offsets)), length=length
    )
    assert [len(found) for found in splits_by_family(made).values()] == [1] * count
    assert shares(made) == pytest.approx([0.8, 0.1, 0.1], abs=0.01)
    assert not made.manifest.dropped


def test_variants_that_are_near_only_their_parent_stay_with_it(tmp_path):
    rows = families(10, 150, share=0.1) | {(n, 150): random_bases(201, n)[:200] for n in range(10)}
    made = plan(fasta=library(tmp_path, rows), length=200, folds=5)
    assert [len(found) for found in splits_by_family(made).values()] == [1] * 10
    assert list(made.manifest.splits.values()) == [302] * 5


def test_adapters_and_barcodes_join_no_unrelated_elements(tmp_path):
    left, middle, right = (random_bases(size, 500 + size) for size in (30, 20, 15))
    rows = families(20, 80, 120, 0.02) | unrelated(800, 120)
    rows = {
        key: left + row + middle + random_bases(15, 50_000 + n) + right
        for n, (key, row) in enumerate(rows.items())
    }
    made = plan(fasta=library(tmp_path, rows), length=200)
    assert [len(found) for found in splits_by_family(made).values()] == [1] * 820
    assert shares(made) == pytest.approx([0.8, 0.1, 0.1], abs=0.01)


@pytest.mark.parametrize("held_out", [1, 100, 299])
def test_given_splits_lose_the_whole_training_side_of_a_family(tmp_path, held_out):
    rows = families(3, 300, offsets=30) | unrelated(100)
    splits = {f"{f}_{n}": "test" if f < 2 and n < held_out else "train" for f, n in rows}
    bed = write_rows(tmp_path / "r.bed", [(name, 0, 200, s) for name, s in splits.items()])
    made = plan(fasta=library(tmp_path, rows), intervals=bed, length=200)
    assert made.manifest.splits == {"train": 400, "test": 2 * held_out}
    assert made.manifest.dropped == {"near-copy": 600 - 2 * held_out}


@pytest.mark.parametrize("length", [23, 200])
def test_each_copy_is_listed_with_one_in_every_other_fold(tmp_path, length):
    rows = families(2, 400, length, 0.02) | unrelated(100, length)
    folds = {f"{f}_{n}": f"fold{(f + n) % 4}" for f, n in rows}
    bed = write_rows(tmp_path / "r.bed", [(name, 0, length, s) for name, s in folds.items()])
    options = {"fasta": library(tmp_path, rows), "intervals": bed, "length": length}
    listed = set()
    for pair in table(plan(**options, homology="warn"), "homology.tsv"):
        listed |= {(pair["chrom"], pair["other_split"]), (pair["other_chrom"], pair["split"])}
    copies = list(folds)[:800]
    assert listed == {(n, fold) for n in copies for fold in set(folds.values()) - {folds[n]}}
    with pytest.raises(InputError, match="Near-copies"):
        plan(**options, homology="error")


def test_a_fraction_beside_a_named_contig_keeps_families_whole(tmp_path):
    made = plan(fasta=library(tmp_path, families(40, 5)), length=200, valid="7_0", test=0.2)
    found = splits_by_family(made)
    assert found["7"] == {"valid"}
    assert [len(splits) for splits in found.values()] == [1] * 40
    assert made.manifest.dropped == {"near-copy": 4}
    assert shares(made)[2] == pytest.approx(0.2, abs=0.03)


def test_one_family_alone_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"join 300 of 300 windows .* --homology warn"):
        plan(fasta=library(tmp_path, families(1, 300)), length=200)


@pytest.mark.parametrize(
    ("count", "share", "options"),
    [
        (3, 0.01, {}),
        (16, 0.04, {"folds": 3}),
        (16, 0.01, {"stride": 500}),
        (80, 0.003, {}),
        (200, 0.02, {}),
    ],
)
def test_strains_are_held_out_by_homologous_region(tmp_path, count, share, options):
    ancestor, chance = random_bases(30_000), random.Random(1)
    origins = [chance.randrange(len(ancestor)) for _ in range(count)]
    strains = {
        f"{at}_{n}": diverged(ancestor[at:] + ancestor[:at], share, n)
        for n, at in enumerate(origins)
    }
    made = plan(fasta=write_fasta(tmp_path / "g.fa", strains), length=1000, **options)
    places = defaultdict(list)
    for (name, start), split in splits_of(made).items():
        places[split].append((int(name.partition("_")[0]) + start + np.arange(1000)) % 30_000)
    for split, own in places.items():
        elsewhere = np.concatenate([p for other in places if other != split for p in places[other]])
        assert np.isin(own, elsewhere).mean(axis=1).max() < 0.5
    wanted = [1 / 3] * 3 if "folds" in options else [0.8, 0.1, 0.1]
    assert shares(made) == pytest.approx(wanted, abs=0.03)
    assert sum(made.manifest.dropped.values()) < 0.3 * sum(made.manifest.splits.values())


@pytest.mark.parametrize("copies", [0, 20])
@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize(
    "options", [{"length": 100}, {"length": 60, "stride": 20}, {"length": 50, "folds": 4}]
)
def test_the_order_of_a_library_does_not_decide_its_splits(tmp_path, options, rows, copies):
    elements = [(f"e{n}", random_bases(100, max(n, copies))) for n in range(1000)]
    found = []
    for order in (elements, random.Random(0).sample(elements, 1000)):
        given = options | {"fasta": write_fasta(tmp_path / f"{len(found)}.fa", dict(order))}
        if rows:
            given.pop("stride", None)
            given["intervals"] = write_rows(tmp_path / "r.bed", [(n, 0, 100) for n, _ in order])
        found.append(splits_of(plan(**given)))
    assert found[0] == found[1]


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
    build(fasta=fasta, out=old, length=200, valid=0, test="b", homology="warn")
    assert "1 of 1 held-out window has" in cli("convert", old, "--out", new).out
    assert manifest(new)["homology"] == manifest(old)["homology"]
    assert (new / "homology.tsv").read_text() == (old / "homology.tsv").read_text()
    words = ["build", "--fasta", fasta, "--out", old, "--length", 200, "--valid", 0, "--test", "b"]
    words += ["--homology", "warn"]
    assert "not searched" not in cli(*words).err
    assert "not searched" in cli(*words, "--homology-identity", 0.99).err


def rearranged_strains(folder):
    """Writes two species of four strains, each with an inversion and copies of a transposon.

    Returns, for each strain, the ancestral base that each of its bases comes from.
    """
    size, chance, origins = 250_000, random.Random(2), {}
    ancestral = random_bases(2 * size + 1300, 5)
    folder.mkdir()
    for number in range(8):
        own = np.roll(np.arange(size) + number // 4 * size, chance.randrange(size))
        for at in chance.sample(range(size), 5):
            own = np.concatenate([own[:at], 2 * size + np.arange(1300), own[at:]])
        bases = diverged("".join(np.array(list(ancestral))[own]), 0.02, number)
        low, high = sorted(chance.sample(range(size), 2))
        own[low:high] = own[low:high][::-1]
        bases = bases[:low] + opposite(bases[low:high]) + bases[high:]
        write_fasta(folder / f"strain{number}.fa", {"c": bases})
        origins[f"strain{number}"] = own
    return origins


def test_strains_leak_little_and_the_estimate_says_how_much(tmp_path):
    origins, leaks = rearranged_strains(tmp_path / "genomes"), {}
    for policy in ("warn", "group"):
        made = plan(fasta=tmp_path / "genomes", length=4096, homology=policy)
        places = zip(made.rows["genome"].tolist(), made.rows["start"].tolist(), strict=True)
        bases = np.array([origins[genome][start : start + 4096] for genome, start in places])
        train, held_out = np.split(bases, [made.manifest.splits["train"]])
        leaks[policy] = np.isin(held_out, train).mean()
        assert made.manifest.homology.found_in_train == pytest.approx(leaks[policy], abs=0.015)
    assert leaks["warn"] > 0.9 and leaks["group"] < 0.02
    assert len(bases) > 0.8 * 8 * 62
    for counts in made.manifest.genomes.values():
        assert min(counts.values()) >= 3


@pytest.mark.parametrize(("pieces", "dropped"), [(3, {}), (6, {"near-copy": 1})])
def test_a_training_window_goes_if_half_of_it_is_pieces_of_held_out_ones(tmp_path, pieces, dropped):
    held, trained = random_bases(48_000, 1), random_bases(16_000, 2)
    for n in range(pieces):
        trained = planted(trained, 1300 * n, diverged(held[8000 * n : 8000 * n + 800], 0.04, n))
    fasta = write_fasta(tmp_path / "g.fa", {"a": trained, "b": held})
    made = plan(fasta=fasta, length=8000, valid=0, test="b")
    assert made.manifest.dropped == dropped
    expected = 0 if dropped else 2400 / 48_000
    assert made.manifest.homology.found_in_train == pytest.approx(expected, abs=0.003)
