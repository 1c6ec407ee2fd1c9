"""The command on a report makes its dataset again."""

import html
import json
import re
import subprocess
from pathlib import Path

import helpers
import pytest

import genobeam

ODD = "it's $(a) <b> & `c`"
JOBS = {
    "tracks one by one": {"targets": ["tracks/b.bedGraph", "-a.bedGraph"], "bin": 50, "seed": -3},
    "a folder, with a preset": {"targets": "tracks", "preset": "enformer", "crop": 0, "bin": 25},
    "genes": {
        "intervals": "genes.gtf",
        "where": ["kind=x,y", f"note!={ODD}"],
        "anchor": "tss",
        "stranded": True,
    },
    "fragments": {"targets": "cuts.tsv", "cut_shift": "-4/5", "bin": 10, "test": ["c2"]},
    "borrowed splits": {"splits_from": "first", "format": "zarr"},
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (ODD, "tracks"):
        (tmp_path / name).mkdir()
    contigs = {"c1": helpers.random_bases(3000), "c2": helpers.random_bases(1000, 1)}
    helpers.write_fasta(tmp_path / ODD / "g.fa", contigs)
    for value, name in enumerate(["tracks/b", "-a"], 1):
        helpers.write_rows(tmp_path / f"{name}.bedGraph", [(c, 0, 900, value) for c in contigs])
    fragments = [(c, 100, 300, "AAACCCGGGTTTAAAC-1", 1) for c in contigs]
    helpers.write_rows(tmp_path / "cuts.tsv", fragments)
    attributes = 'gene_id "g{}"; kind "{}"; note "{}";'.format
    genes = [
        ("c1", "s", "gene", at, at + 50, ".", "+-"[n % 2], ".", attributes(n, "xyz"[n % 3], note))
        for n, at in enumerate(range(100, 2900, 120))
        for note in ["n" if n else ODD]
    ]
    helpers.write_rows(tmp_path / "genes.gtf", genes)
    helpers.build(fasta=f"{ODD}/g.fa", length=200, out="first")
    return tmp_path


def check_remade(dataset, cli):
    """A shell cuts the command into words."""
    page = (dataset / "report.html").read_text()
    command = html.unescape(re.search(r'<pre class="command">([^<]*)</pre>', page)[1])
    script = f"genobeam() {{ printf '%s\\0' \"$@\"; }}; {command} --out again"
    words = subprocess.check_output(["sh", "-c", script], text=True).split("\0")[:-1]
    assert cli(*words).status == 0 and str(dataset.parent) not in page
    made, again = (helpers.manifest(path) for path in (dataset, dataset.with_name("again")))
    assert (again["fingerprint"], again["shards"]) == (made["fingerprint"], made["shards"])


@pytest.mark.parametrize("job", JOBS)
def test_the_command_of_a_build(folder, cli, job):
    helpers.build(fasta=f"{ODD}/g.fa", length=100, out="made", **JOBS[job])
    check_remade(folder / "made", cli)


def test_the_command_of_a_conversion(folder, cli):
    flags = ["--fasta", f"{ODD}/g.fa", "--length", 220, "--targets", "tracks", "--bin", 20]
    assert cli("convert", "first", *flags, "--out", "made").status == 0
    check_remade(folder / "made", cli)


def test_no_command_is_given_for_features_that_were_made_in_python(folder):
    features = {"one": genobeam.Feature("int64", make=lambda window: 1)}
    helpers.build(fasta=f"{ODD}/g.fa", length=100, out="made", features=features)
    page = (folder / "made/report.html").read_text()
    assert "genobeam build" not in page and "in Python" in page


def test_an_older_datasets_list_of_near_copies_is_held_to_its_checksum(folder, cli):
    older = helpers.manifest(Path("first"))
    older["files"] = [info for info in older["files"] if info["file"] != "plan.npz.gz"]
    Path("first/manifest.json").write_text(json.dumps(older))
    assert cli("report", "first").status == 0
    listed = Path("first/homology.tsv")
    listed.write_bytes(listed.read_bytes().upper())
    for command in ("report", "validate"):
        refused = cli(command, "first")
        assert refused.status and "homology.tsv fails its checksum" in refused.out + refused.err
