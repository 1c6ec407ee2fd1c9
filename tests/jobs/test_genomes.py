"""Datasets of many genomes."""

import gzip
import os
import resource
import shutil
from collections import Counter
from pathlib import Path

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from helpers import build, fasta_text, manifest, random_bases, shard_bytes, write_fasta, write_rows

import genobeam
from genobeam import InputError
from genobeam.errors import Notes
from genobeam.inputs.genome import prepare
from genobeam.inputs.genome_set import identify_fasta
from genobeam.transforms import OneHotEncode, PlanWindows, ReadWindows, WriteDataset

LENGTH = 50
OPTIONS = {"length": LENGTH, "encoding": "letters", "homology": "off"}
GENOMES = {
    name: {"chr1": random_bases(size, seed, "ACGTacgt"), "p1": random_bases(520, seed + 10)}
    for seed, (name, size) in enumerate({"a": 4500, "E coli": 9500, "s10": 2000}.items())
}


def write_genomes(folder):
    folder.mkdir()
    write_fasta(folder / "a.fa", GENOMES["a"])
    (folder / "E coli.fna.gz").write_bytes(gzip.compress(fasta_text(GENOMES["E coli"]).encode()))
    write_fasta(folder / "s10.fasta", GENOMES["s10"], width=7)
    (folder / "README.txt").write_text("Three genomes.\n")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_genomes(tmp_path_factory.mktemp("set") / "genomes")


@pytest.fixture(scope="module")
def table(folder):
    path = folder.parent / "genomes.csv"
    path.write_bytes(
        b"\xef\xbb\xbfclade,Genome,file\r\nx,s10,genomes/s10.fasta\r\n"
        b'"y, z",E coli,genomes/E coli.fna.gz\r\n007,a,genomes/a.fa\r\n'
    )
    return path


@pytest.fixture(scope="module")
def built(table):
    build(fasta=table, out=table.parent / "built", **OPTIONS)
    return table.parent / "built"


def records_of(out, genomes=GENOMES):
    """Returns every record with its split, having compared its letters with its genome's."""
    dataset, found = genobeam.open_dataset(out), []
    for split in dataset.splits:
        records = dataset.records(split, dtype="letters")
        for record in map(records.__getitem__, range(len(records))):
            bases = genomes[record["genome"]][record["chrom"]]
            start, end = int(record["start"]), int(record["end"])
            padded = "N" * -start + bases[max(start, 0) : end] + "N" * (end - len(bases))
            assert record["sequence"] == padded
            found.append(record | {"split": split})
    counted = Counter((record["genome"], record["split"]) for record in found)
    listed = manifest(out)["genomes"]
    assert {(g, s): n for g in listed for s, n in listed[g].items() if n} == counted
    return found


def test_each_genome_has_its_own_bases_its_traits_and_its_share(built):
    records = records_of(built)
    assert {(r["genome"], r["clade"]) for r in records} == {
        ("a", "007"),
        ("E coli", "y, z"),
        ("s10", "x"),
    }
    assert manifest(built)["genomes"] == {
        name: {"train": 8 * tenth, "valid": tenth, "test": tenth}
        for name, tenth in {"a": 10, "E coli": 20, "s10": 5}.items()
    }
    assert {record["genome"] for record in records[:40]} == GENOMES.keys()
    listed = [line.split("\t")[0] for line in (built / "sequences.bed").read_text().splitlines()]
    assert listed == [f"{r['genome']}/{r['chrom']}".replace(" ", "_") for r in records]


def test_the_summary_and_the_report_count_by_genome(cli, built):
    assert "E coli: train 160, valid 20, test 20" in cli("inspect", built).out
    assert "E coli<td>200<td>160<td>20<td>20" in (built / "report.html").read_text()
    first = genobeam.open_dataset(built).records("test")[0]
    assert "{genome}/{chrom}:{start:,}..".format(**first) in (built / "report.html").read_text()
    assert cli("validate", built, "--deep").status == 0


def test_a_folder_a_pattern_and_files_are_one_job(cli, folder, out):
    flags = ["--length", LENGTH, "--homology", "off", "--out", out]
    assert "README.txt" in cli("build", "--fasta", folder, *flags).err
    for given in ([folder / "*.f*"], sorted(folder.glob("*.f*"), reverse=True)):
        again = cli("build", "--fasta", *given, *flags)
        assert again.status == 0 and "up to date" in again.out
    assert cli("validate", out, "--deep").status == 0


def test_whole_genomes_are_held_out_by_name(folder, out):
    build(fasta=folder, out=out, test="s10", valid="a/p1", exclude_contigs="E coli", **OPTIONS)
    found = {(r["genome"], r["chrom"], r["split"]) for r in records_of(out)}
    assert found == {
        ("a", "chr1", "train"),
        ("a", "p1", "valid"),
        ("s10", "chr1", "test"),
        ("s10", "p1", "test"),
    }


@pytest.mark.parametrize(
    "lines",
    [
        [("a/chr1", 0, 10), ("E_coli/chr1", 70, 80)],
        [("genome", "chrom", "start", "end"), ("a", "chr1", 0, 10), ("E coli", "chr1", 70, 80)],
    ],
)
def test_rows_name_their_genome(folder, tmp_path, out, lines):
    rows = write_rows(tmp_path / "rows.tsv", lines)
    build(fasta=folder, intervals=rows, out=out, valid=0, test=0, **OPTIONS)
    assert {(r["genome"], int(r["start"])) for r in records_of(out)} == {("a", -20), ("E coli", 50)}


@pytest.mark.parametrize("option", ["intervals", "gaps", "targets", "variants", "splits_from"])
def test_files_that_name_no_genome_are_refused(folder, tmp_path, out, option):
    rows = write_rows(tmp_path / "rows.bed", [("chr1", 0, 100, "train")])
    with pytest.raises(InputError, match=r"genobeam\.combine"):
        build(fasta=folder, out=out, length=128, **{option: rows})


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("genome,path\na,{}/a.fa", "needs a header row with the columns genome and file"),
        ("genome,file\na,{}/b.fa", r"line 2: there is no file .*b\.fa"),
        ("genome,file\na,{0}/a.fa\na,{0}/s10.fasta", "Two genomes are called 'a'"),
        ("genome,file,split\na,{}/a.fa,test", "name them in --valid and --test"),
        ("genome,file\n,{}/a.fa", "line 2: the row has no genome"),
    ],
)
def test_a_faulty_table_is_refused(folder, tmp_path, out, rows, message):
    (table := tmp_path / "genomes.csv").write_text(rows.format(folder))
    with pytest.raises(InputError, match=message):
        build(fasta=table, out=out, **OPTIONS)


def test_many_small_genomes_meet_the_shares_with_few_files_open(tmp_path, out):
    genomes = {f"v{n}": {"c": random_bases(LENGTH * (3 + n % 2 * 11), n)} for n in range(40)}
    for name, contigs in genomes.items():
        write_fasta(tmp_path / f"{name}.fa", contigs)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    fasta = identify_fasta(str(tmp_path / "*.fa"), Notes())
    genome = prepare(fasta)
    firsts = genome.contigs.offsets[::-1]
    genome.letters(firsts, firsts + 1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 3, limits[1]))
    try:
        letters = genome.letters(firsts, firsts + 9).decode()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert letters == "".join(contigs["c"][:9] for contigs in reversed(genomes.values()))
    build(fasta=tmp_path / "*.fa", out=out, **OPTIONS)
    splits = Counter(record["split"] for record in records_of(out, genomes))
    assert abs(splits["valid"] - 34) <= 1 and abs(splits["test"] - 34) <= 1


def test_convert_widens_each_window_from_its_own_genome(cli, built, table, out):
    flags = ["--fasta", table, "--length", 60, "--homology", "off"]
    assert cli("convert", built, "--out", out, *flags).status == 0
    records = records_of(out)
    assert len(records) < 350 and {len(record["sequence"]) for record in records} == {60}
    assert cli("validate", out, "--deep").status == 0


def test_a_series_keeps_its_splits_when_a_genome_joins(tmp_path):
    folder, series = write_genomes(tmp_path / "genomes"), tmp_path / "series"
    shutil.move(folder / "a.fa", tmp_path)
    found = []
    for _ in range(2):
        build(fasta=folder, out=series / "{fingerprint}", **OPTIONS)
        latest = Path(genobeam.open_dataset(series).path)
        found.append(
            {(r["genome"], r["chrom"], r["start"], r["split"]) for r in records_of(latest)}
        )
        shutil.copy(tmp_path / "a.fa", folder)
    assert found[0] < found[1]
    assert Counter(place[0] for place in found[1] - found[0]).keys() == {"a"}
    assert {place[3] for place in found[1] - found[0]} == {"train", "valid", "test"}
    assert manifest(latest)["changes"]["inputs"]["added"] == [str(folder / "a.fa")]


def test_the_transforms_give_the_shards_of_build(built, table, out):
    with beam.Pipeline(FnApiRunner()) as pipeline:
        windows = pipeline | PlanWindows(table, length=LENGTH, homology="off") | ReadWindows(table)
        _ = windows | OneHotEncode("letters") | WriteDataset(out)
    assert shard_bytes(out) == shard_bytes(built)
    assert manifest(out)["genomes"] == manifest(built)["genomes"]


def test_the_transforms_take_windows_of_ones_own(table, out):
    places = [
        {"genome": name, "chrom": "chr1", "start": 0, "end": LENGTH, "split": split}
        for name, split in zip(GENOMES, ("train", "train", "test"), strict=True)
    ]
    with beam.Pipeline(FnApiRunner()) as pipeline:
        windows = pipeline | beam.Create(places) | ReadWindows(table)
        _ = windows | OneHotEncode("letters") | WriteDataset(out)
    assert len(records_of(out)) == 3
