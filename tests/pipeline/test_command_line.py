import json
import re
import subprocess
import sys
from importlib import resources

import numpy as np
import pytest
from helpers import build, manifest, random_bases, raw_records, shard_bytes, write_fasta, write_rows

from genobeam import BuildConfig, InputError
from genobeam.options import job_file


def test_a_flag_beats_the_file_and_the_file_beats_the_preset(cli, fasta, tmp_path):
    job = tmp_path / "jobs" / "job.yaml"
    job.parent.mkdir()
    (tmp_path / "g.fa").symlink_to(fasta)
    job.write_text("preset: borzoi\nfasta: ../g.fa\nlength: 80\ncrop: 10\nout: made\n")
    assert cli("build", job, "--crop", "20").status == 0
    options = manifest(job.parent / "made")["options"]
    chosen = {name: options[name] for name in ("length", "crop", "bin", "encoding", "stride")}
    assert chosen == {"length": 80, "crop": 20, "bin": 32, "encoding": "index", "stride": 40}


def test_python_takes_a_config_a_file_or_keywords(fasta, tmp_path):
    (tmp_path / "job.yaml").write_text(f"fasta: {fasta}\nlength: 50\n")
    import genobeam

    made = [
        genobeam.build(BuildConfig(fasta=fasta, length=50), out=tmp_path / "a", workers=1),
        genobeam.build(tmp_path / "job.yaml", out=tmp_path / "b", workers=1),
        build(fasta=fasta, length=50, out=tmp_path / "c", beam_flags=["--runner=DirectRunner"]),
    ]
    assert made[0].metadata == made[1].metadata == made[2].metadata


@pytest.mark.parametrize("name", ["example-tracks.yaml", "example-peaks.yaml"])
def test_the_example_jobs_are_valid(name):
    path = str(resources.files("genobeam.configs") / name)
    assert BuildConfig(**job_file.read(path, BuildConfig)).fasta.endswith("configs/genome.fa.gz")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--lenght", "10"], "Did you mean --length?"),
        (["--flink_mastr=x"], "Did you mean --flink_master?"),
        (["--len", "10"], "Neither genobeam nor Beam has a flag '--len'"),
        (["--length", "ten"], "--length: 'ten' is not a number"),
        (["--length", "0"], "--length cannot be '0'"),
        (["--encoding", "int8"], "'uint8'"),
        (["--length", "100", "--crop", "50"], "leaves none of --length 100"),
        (["--stranded"], "--stranded has no effect without --intervals"),
        (["--folds", "4", "--test", "chr1"], "--folds does not go with"),
        (["--valid", "0.5", "--test", "0.5"], "leave nothing for train"),
        (["--compression", "none", "--compression-level", "3"], "has no effect"),
        (["--no-wait"], "--no-wait needs a cluster"),
        (["--length"], "expected one argument"),
    ],
)
def test_a_bad_flag_is_explained_in_a_line(cli, fasta, out, flags, words):
    result = cli("build", "--workers", "1", "--fasta", fasta, "--out", out, *flags)
    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert words in result.err and not out.exists()


def test_an_unknown_keyword_suggests_the_near_name():
    with pytest.raises(InputError, match="Did you mean length"):
        BuildConfig(fasta="g.fa", lenght=10)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("0", 0),
        (0, 0),
        ("0.25", 0.25),
        (0.25, 0.25),
        ("1", ("1",)),
        (1, ("1",)),
        ("8,X", ("8", "X")),
    ],
)
def test_a_split_is_a_fraction_below_one_and_else_contigs(given, meant):
    assert BuildConfig(fasta="g.fa", valid=given).valid == meant


def test_plan_predicts_the_build_and_writes_nothing(cli, fasta, out):
    flags = ["--fasta", fasta, "--out", out, "--length", "100", "--crop", "10", "--json"]
    planned = cli("plan", *flags).json
    assert not out.exists()
    built = cli("build", *flags).json
    assert (planned.pop("status"), built["status"]) == ("planned", "built")
    shared = ("fingerprint", "splits", "dropped", "shards", "labelled_span")
    assert [planned[name] for name in shared] == [built[name] for name in shared]
    assert built["splits"] == {split: len(raw_records(out, split)) for split in built["splits"]}


def test_plan_warns_of_many_dropped_windows_as_build_does(cli, tmp_path, out):
    fasta = write_fasta(tmp_path / "genome.fa", {"chr1": random_bases(600) + "N" * 400})
    for command in ("plan", "build"):
        result = cli(command, "--fasta", fasta, "--length", 100, "--out", out)
        assert "Warning: Dropped 4 of 10 windows" in result.out + result.err


def test_the_summary_ends_with_python_that_reads_the_result(cli, fasta, tmp_path, capfd):
    result = cli("build", "--fasta", fasta, "--out", tmp_path / "it's here", "--length", "100")
    exec("\n".join(line[4:] for line in result.out.partition("Python:")[2].splitlines()))
    assert capfd.readouterr().out == "(4, 100, 4)\n"


def test_inspect_shows_provenance_and_one_record(cli, fasta, bases, out, tmp_path):
    bed = write_rows(
        tmp_path / "b", [("chr1", 10, 20, "train", "x"), ("chr1", 50, 60, "train", "\x1b[2J")]
    )
    build(fasta=fasta, out=out, intervals=bed, length=10, label_column=5)
    shown = cli("inspect", out).out
    assert str(fasta) in shown and "uint8 (10, 4)" in shown and "train 2" in shown
    assert "\x1b" not in shown and r"\x1b[2J" in shown
    assert cli("inspect", out, "--record", "train:1", "--json").json == {
        "sequence": bases["chr1"][50:60],
        "chrom": "chr1",
        "start": 50,
        "end": 60,
        "strand": "+",
        "label": 0,
    }
    for wrong in ("train:2", "trian:0", "train"):
        assert cli("inspect", out, "--record", wrong).status == 2


def test_inspect_numbers_the_records_of_train_through_its_folds(cli, tmp_path):
    fasta = write_fasta(tmp_path / "genome.fa", {"chr1": random_bases(400)})
    rows = [("chr1", 100 * n, 100 * n + 50, f"fold{n}") for n in range(4)]
    flags = ["--intervals", write_rows(tmp_path / "rows.bed", rows), "--length", 50]
    flags += ["--valid", "fold1", "--test", "fold3", "--out", tmp_path / "out"]
    assert cli("build", "--fasta", fasta, *flags).status == 0
    for record, start in (("train:0", 0), ("train:1", 200), ("test:0", 300), ("fold1:0", 100)):
        assert cli("inspect", tmp_path / "out", "--record", record, "--json").json["start"] == start


def test_the_demo_is_valid_and_keeps_a_users_file(cli, demo, tmp_path):
    assert json.loads((demo / "statistics.json").read_text())["num_targets"] == 3
    assert cli("validate", demo).status == 0
    (tmp_path / "inputs").mkdir()
    (tmp_path / "inputs/genome.fa").write_text("mine")
    assert cli("demo", "--out", tmp_path).status == 2
    assert [path.name for path in (tmp_path / "inputs").iterdir()] == ["genome.fa"]


def test_help_shows_the_common_flags_and_help_all_shows_the_rest(cli):
    short, whole = (cli("build", flag).out for flag in ("--help", "--help-all"))
    short, whole = (set(re.findall(r"(?m)^  (--[\w-]+)", text)) for text in (short, whole))
    assert {"--fasta", "--targets", "--test", "--help-all"} <= short < whole
    assert len(short) < 30 and {"--leakage", "--no-wait", "--blacklist"} <= whole - short


def test_help_plan_and_the_numpy_reader_import_nothing_heavy(demo):
    script = f"""
import sys, genobeam
from genobeam.pipeline.cli.main import main
assert main(["build", "--help"]) == main(["plan", {str(demo / "inputs/job.yaml")!r}]) == 0
next(iter(genobeam.open_dataset({str(demo)!r}).numpy("test")))
sys.exit(", ".join({{"tensorflow", "apache_beam", "torch"}} & sys.modules.keys()) or 0)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("bin", text) for text in ("1,128", "32,128", "64,512", "1 128", "1.128", "128,0")),
        *(("length", text) for text in ("256,512", "1000,000", "1000.000", "100, 200", "1,00")),
        *(("seed", "1,0"), ("max_n", "0,1"), ("negatives", "1,2"), ("test", "0.1,0.2")),
    ],
)
def test_a_list_is_not_taken_for_one_number(name, text):
    with pytest.raises(InputError, match=f"^--{name.replace('_', '-')}: "):
        BuildConfig(fasta="g.fa", **{name: text})


@pytest.mark.parametrize("length", [1_000, 1_024, 16_384, 131_072, 196_608, 524_288, 1_048_576])
def test_a_length_that_cannot_be_a_list_may_have_commas(length):
    assert BuildConfig(fasta="g.fa", length=f"{length:,}").length == length


@pytest.mark.parametrize(
    "line",
    [
        "build --length 100 --length=200",
        "plan --max-n 0.1 --max_n 0.2",
        "plan --fasta g --runner DirectRunner --runner=FlinkRunner",
        "plan --fasta g --cluster sge --cluster-option queue=a --cluster-option queue=b",
        "convert d --encoding index --encoding bits",
        "predict d --top-k 1 --top-k 2",
        "validate d --deep --fasta a --fasta b",
        "inspect d --record train:0 --record train:1",
        "report d --against a --against b",
        "targets a.bw --out a --out b",
        "demo --out a --out b",
    ],
)
def test_a_flag_of_one_value_is_refused_twice(cli, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(*line.split())
    assert result.status == 2 and "is given twice, and takes one value" in result.err


def test_a_flag_is_refused_with_its_opposite(cli):
    assert "Both --overwrite and --no-overwrite" in cli("plan", "--overwrite", "--no-overwrite").err


def test_a_flag_of_a_list_gathers_its_values(cli, fasta, out):
    flags = ["--fasta", fasta, "--out", out, "--length", 100, "--valid", 0, "--test", 0]
    assert cli("build", *flags, "--contigs", "chr1", "--contigs", "chr3").status == 0
    assert {record["chrom"] for record in raw_records(out)} == {b"chr1", b"chr3"}
    refusal = cli("predict", out, "--model", "m", "--shifts", "x", "--shifts", "1").err
    assert "--shifts: 'x' is not a number" in refusal


def test_plan_checks_the_runner_and_the_output_as_a_build_would(cli, fasta, out):
    flags = ["plan", "--fasta", fasta, "--length", 100, "--out"]
    remote = cli(*flags, out, "--runner=FlinkRunner", "--flink_master=127.0.0.1:1")
    assert remote.status == 2 and "--shared-paths" in remote.err
    assert cli(*flags, fasta).status == cli(*flags, out / "{fingerprnt}").status == 2
    build(fasta=fasta, out=out, length=50)
    taken = cli(*flags, out)
    assert taken.status == 0 and "--length was 50, is 100" in taken.err


@pytest.mark.parametrize("kind", ["floats", "classes", "names"])
def test_every_planned_column_counts_in_the_estimated_size(cli, fasta, out, tmp_path, kind):
    random = np.random.default_rng(0)
    columns = {
        "floats": lambda: ["a", *random.random(600).round(3)],
        "classes": lambda: ["a", *random.integers(0, 2, 600)],
        "names": lambda: [random.bytes(800).hex(), *[0] * 600],
    }[kind]
    header = ("chrom", "start", "end", "name", *(f"y{n}" for n in range(600)))
    rows = [("chr1", at, at + 10, *columns()) for at in range(0, 1000, 10)]
    flags = ["--fasta", fasta, "--intervals", write_rows(tmp_path / "rows.tsv", [header, *rows])]
    flags += ["--length", 10, "--label-column", "5-604", "--valid", 0, "--test", 0, "--json"]
    planned = cli("plan", *flags).json["estimated_bytes"]
    assert cli("build", *flags, "--out", out).status == 0
    assert 0.5 < sum(map(len, shard_bytes(out).values())) / planned < 2


def test_labels_count_in_the_size_of_shards(cli, fasta, tmp_path):
    """40 MB of labels, against 32 MiB for a shard."""
    rows = write_rows(tmp_path / "rows.bed", [("chr1", 0, 10, "a")] * 2000)
    table = [("id", *(f"y{n}" for n in range(5000))), ("a", *[0.5] * 5000)]
    flags = ["--intervals", rows, "--label-table", write_rows(tmp_path / "labels.tsv", table)]
    flags += ["--fasta", fasta, "--length", 10, "--valid", 0, "--test", 0, "--json"]
    assert cli("plan", *flags).json["shards"] == 2


def test_a_contigs_name_cannot_spoil_sequences_bed(cli, out, tmp_path):
    names = ["chr1", "=2*3", '"one', "#two"]
    contigs = {name: random_bases(100, seed) for seed, name in enumerate(names)}
    flags = ["--fasta", write_fasta(tmp_path / "g.fa", contigs), "--length", 100]
    splits = ["--valid", 0, "--test", 0, "--out", out]
    refused = cli("build", *flags, *splits)
    assert refused.status == 2 and """'"one', '#two'. Rename""" in refused.err
    built = cli("build", *flags, *splits, "--exclude-contigs", '"one,#two')
    assert "a spreadsheet would run as formulas: '=2*3'" in built.err
    again = cli("plan", *flags, "--intervals", out / "sequences.bed", "--json")
    assert again.json["records"] == 2
