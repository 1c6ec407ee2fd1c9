"""A dataset's splits cover its genome, so later versions and --splits-from keep them."""

import random
from collections import Counter
from itertools import pairwise

import pytest
from helpers import build, opposite, random_bases, write_fasta, write_rows

from genobeam import InputError

GENOME = {name: random_bases(150_000, seed) for seed, name in enumerate(("chr1", "chr2", "chr3"))}


@pytest.fixture(scope="module")
def fasta(tmp_path_factory):
    return write_fasta(tmp_path_factory.mktemp("genome") / "g.fa", GENOME)


def places(dataset):
    return {
        (str(r["chrom"]), int(r["start"]), int(r["end"])): split
        for split in dataset.splits
        for r in dataset.numpy(split)
    }


def splits_of_bases(*versions):
    found = {}
    for (chrom, start, end), split in {item for version in versions for item in version.items()}:
        for at in range(start, end):
            found.setdefault((chrom, at), set()).add(split)
    return found


@pytest.fixture
def night(fasta, tmp_path):
    def run(rows, **options):
        rows = write_rows(tmp_path / "rows.bed", [(c, at, at + 100) for c, at in rows])
        job = {"fasta": fasta, "intervals": rows, "length": 100} | options
        return places(build(**job, out=tmp_path / "versions" / "{fingerprint}"))

    return run


@pytest.mark.parametrize("options", [{}, {"folds": 4}, {"negatives": 1}, {"test": "chr3"}])
def test_no_base_ever_changes_its_split(night, options):
    draw = random.Random(0)
    rows = [(draw.choice(list(GENOME)), draw.randrange(149_000)) for _ in range(900)]
    # Rows come, go for a night, and return.
    nights = [rows[:300], rows[:301], rows[200:600], rows]
    versions = [night(each, **options, accept_changes=True) for each in nights]
    assert {len(splits) for splits in splits_of_bases(*versions).values()} == {1}
    first_rows = {(c, at, at + 100) for c, at in nights[0]} & versions[0].keys()
    assert first_rows <= versions[-1].keys()
    assert len({(c, at, at + 100) for c, at in rows} & versions[-1].keys()) > 0.95 * len(rows)


def test_rows_on_contigs_that_had_none_are_divided_by_the_shares(night):
    first = [("chr1", 200 * n) for n in range(100)]
    night(first)
    more = [(chrom, 200 * n) for chrom in ("chr2", "chr3") for n in range(700)]
    second = night(first + more)
    assert len(second) == 1500
    counts = Counter(split for (chrom, _, _), split in second.items() if chrom != "chr1")
    assert all(0.03 < counts[name] / 1400 < 0.2 for name in ("valid", "test"))


def test_a_new_copy_of_an_old_element_joins_its_split(tmp_path):
    elements = {f"e{n}": random_bases(200, seed=n) for n in range(100)}
    job = {"fasta": tmp_path / "library.fa", "length": 200, "out": tmp_path / "v" / "{fingerprint}"}
    write_fasta(job["fasta"], elements)
    first = {chrom: split for (chrom, _, _), split in places(build(**job)).items()}
    write_fasta(job["fasta"], {f"{n}_copy": opposite(b) for n, b in elements.items()} | elements)
    second = {chrom: split for (chrom, _, _), split in places(build(**job)).items()}
    assert second == first | {f"{name}_copy": split for name, split in first.items()}


def test_a_new_row_gives_way_to_an_old_near_copy_even_if_it_would_be_held_out(tmp_path):
    contigs = {"a": GENOME["chr1"][:5000], "b": GENOME["chr2"][:1000] + GENOME["chr1"][:1000]}
    job = {"fasta": write_fasta(tmp_path / "g.fa", contigs), "length": 200, "test": "b", "valid": 0}
    job |= {"intervals": tmp_path / "r.bed", "out": tmp_path / "v" / "{fingerprint}"}
    rows = [("a", 200, 400), ("a", 3000, 3200), ("b", 200, 400)]
    write_rows(job["intervals"], rows)
    first = places(build(**job))
    write_rows(job["intervals"], [*rows, ("b", 1200, 1400)])
    assert places(build(**job)) == first


@pytest.mark.parametrize("options", [{"test": 0.2}, {"folds": 3}, {"valid": 0, "test": 0}])
def test_a_version_cannot_ask_for_other_splits(night, options):
    rows = [("chr1", 200 * n) for n in range(100)]
    first = night(rows)
    with pytest.raises(InputError, match="give --out another folder"):
        night(rows, **options)
    assert night(rows, seed=5) == first


def test_the_splits_survive_the_loss_of_the_pointer(night, tmp_path):
    rows = [("chr1", 200 * n) for n in range(150)]
    first = night(rows[:100])
    (tmp_path / "versions" / "latest").unlink()
    assert first.items() <= night(rows).items()


def test_a_version_cannot_be_of_another_assembly(night, tmp_path):
    rows = [("chr1", 200 * n) for n in range(100)]
    night(rows)
    shifted = write_fasta(tmp_path / "new.fa", GENOME | {"chr1": "A" * 500 + GENOME["chr1"]})
    with pytest.raises(InputError, match="another assembly"):
        night(rows, fasta=shifted)


def test_the_regions_hold_each_base_once_and_give_any_window_a_split(fasta, tmp_path):
    rows = write_rows(tmp_path / "r.bed", [("chr1", 700 * n, 700 * n + 100) for n in range(100)])
    sparse = places(build(fasta=fasta, intervals=rows, length=100, out=tmp_path / "sparse"))
    lines = [line.split() for line in (tmp_path / "sparse/splits.bed").read_text().splitlines()]
    regions = {(chrom, int(start), int(end)): split for chrom, start, end, split in lines}
    assert sum(end - start for _, start, end in regions) == 450_000
    assert len(covered := splits_of_bases(regions, sparse)) == 450_000
    assert {len(splits) for splits in covered.values()} == {1}

    job = {"fasta": fasta, "length": 50, "homology": "off"}
    tiled = build(**job, splits_from=tmp_path / "sparse", out=tmp_path / "tiled")
    assert len(places(tiled)) == 450_000 // 50
    assert {len(splits) for splits in splits_of_bases(sparse, places(tiled)).values()} == {1}


def test_splits_of_another_genome_with_the_same_contigs_are_refused(fasta, tmp_path):
    build(fasta=fasta, length=5000, out=tmp_path / "first")
    job = {"length": 1000, "splits_from": tmp_path / "first", "out": tmp_path / "second"}
    other = write_fasta(tmp_path / "other.fa", {name: b[::-1] for name, b in GENOME.items()})
    with pytest.raises(InputError, match="is of another genome"):
        build(fasta=other, **job)
    masked = {name.removeprefix("chr"): "N" * 9 + b[9:].lower() for name, b in GENOME.items()}
    assert len(places(build(fasta=write_fasta(tmp_path / "masked.fa", masked), **job))) == 450


def test_renamed_contigs_need_aliases(night, tmp_path):
    rows = [("chr1", 200 * n) for n in range(100)]
    first = night(rows)
    renamed = write_fasta(tmp_path / "new.fa", {f"NC_{name[3:]}": b for name, b in GENOME.items()})
    rows = [("NC_1", at) for _, at in rows]
    with pytest.raises(InputError, match=r"has no contig of .*--aliases"):
        night(rows, fasta=renamed)
    aliases = write_rows(tmp_path / "aliases.tsv", [(f"NC_{n}", f"chr{n}") for n in (1, 2, 3)])
    second = night(rows, fasta=renamed, aliases=aliases)
    assert second == {("NC_1", start, end): split for (_, start, end), split in first.items()}


def test_a_renumbered_library_is_refused(tmp_path):
    """Its names and lengths are as they were, but half of the names have another sequence."""
    elements = [random_bases(200, seed) for seed in range(100)]
    job = {"fasta": tmp_path / "library.fa", "length": 200, "out": tmp_path / "v" / "{fingerprint}"}
    write_fasta(job["fasta"], dict(enumerate(elements[:50] + elements[51:])))
    build(**job)
    write_fasta(job["fasta"], dict(enumerate(elements)))
    with pytest.raises(InputError, match="of a sample of its bases"):
        build(**job)


def test_negatives_do_not_change_sides_when_your_own_splits_grow(fasta, tmp_path):
    def night(*more):
        rows = [("chr1", 200 * n, 200 * n + 100, "train") for n in range(100)]
        rows += [("chr2", 0, 100, "test"), *more]
        job = {"fasta": fasta, "intervals": write_rows(tmp_path / "r.bed", rows), "length": 100}
        job |= {"negatives": 5, "accept_changes": True}  # train gives up half of its negatives
        return places(build(**job, out=tmp_path / "v" / "{fingerprint}"))

    first = night()
    taken = splits_of_bases(first)
    free = [at for at in range(30_000, 149_000, 500) if ("chr1", at) not in taken]
    new = [("chr1", at, at + 100, "test") for at in free if ("chr1", at + 99) not in taken]
    assert {len(splits) for splits in splits_of_bases(first, night(*new)).values()} == {1}


def test_bases_keep_their_split_after_the_inputs_go_back(night, tmp_path, cli):
    root, rows = tmp_path / "versions", [("chr1", 200 * n) for n in range(100)]
    first = night(rows)
    (regions,) = root.glob("*/splits.bed")
    lines = [line.split() for line in regions.read_text().splitlines()]
    chrom, edge = next(
        (b[0], int(b[1]))
        for a, b in pairwise(lines)
        if a[0] == b[0] != "chr1" and (a[3], b[3]) == ("train", "test")
    )
    second = night([*rows, (chrom, edge - 60)])
    assert second[chrom, edge - 60, edge + 40] == "train"
    assert night(rows) == first and cli("versions", root, "--keep", 1).status == 0
    assert night([*rows, (chrom, edge - 40)])[chrom, edge - 40, edge + 60] == "train"
