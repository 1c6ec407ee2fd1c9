"""Versioned outputs, the `latest` pointer and `--json`, as a nightly job uses them."""

import dataclasses
import datetime
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from helpers import manifest, random_bases, write_fasta

import genobeam
from genobeam.dataset.versions import Latest
from genobeam.errors import ValidationError
from genobeam.jobs import stages
from genobeam.jobs.staging import Launch
from genobeam.validation import shards

DEPLOY = Path(__file__).parents[1] / "deploy"


@pytest.fixture
def nightly(cli, tmp_path):
    """Runs the same command on the genome that `seed` gives: eight windows, and one of N."""

    def run(seed, template="{date}-{fingerprint}", *more):
        bases = random_bases(800, seed) + "N" * 100
        fasta = write_fasta(tmp_path / "genome.fa", {"chr1": bases})
        options = ["--length", 100, "--valid", 0, "--test", 0, "--records-per-shard", 4, "--json"]
        return cli(
            "build", "--fasta", fasta, "--out", tmp_path / "sets" / template, *options, *more
        )

    return run


def today():
    return datetime.datetime.now(datetime.UTC).date().isoformat()


def snapshot(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns, path.read_bytes()) for path in files
    }


def latest(tmp_path):
    return str(tmp_path / "sets" / (tmp_path / "sets/latest").read_text().removesuffix("\n"))


def test_a_version_is_named_by_date_and_fingerprint_and_described_in_json(nightly, tmp_path):
    days = {today()}
    said = nightly(1).json
    out = Path(said["out"])
    assert out.name in {f"{day}-{manifest(out)['fingerprint']}" for day in days | {today()}}
    assert latest(tmp_path) == str(out)
    size = sum(path.stat().st_size for path in [*out.glob("*/*.tfr"), *out.glob("*/*.idx")])
    facts = [said[key] for key in ("status", "splits", "shards", "bytes")]
    assert facts == ["built", {"train": 8}, 2, size]
    counters = {"windows_written": 8, "windows_validated": 8, "bytes": size, "dropped": 1}
    assert said["counters"] == counters
    seconds = said["seconds"]
    assert list(seconds) == ["plan", "write", "validate", "commit", "total"]
    assert 0 < sum(seconds.values()) - seconds["total"] <= seconds["total"] + 0.05


def test_on_a_later_night_with_the_same_inputs_nothing_is_written(nightly, tmp_path):
    first = Path(nightly(1).json["out"])
    older = first.rename(first.with_name("2001-01-01" + first.name[10:]))
    (tmp_path / "sets/latest").write_text(older.name + "\n")
    before = snapshot(tmp_path / "sets")
    said = nightly(1).json
    assert (said["status"], said["out"]) == ("unchanged", str(older))
    assert snapshot(tmp_path / "sets") == before


def test_new_inputs_make_a_new_version_and_a_reader_keeps_the_old_one(nightly, tmp_path):
    def sequences(dataset):
        return [record["sequence"].tobytes() for record in dataset.numpy("train")]

    old = nightly(1).json["out"]
    in_use, before = genobeam.open_dataset(tmp_path / "sets"), snapshot(old)
    new = nightly(2).json["out"]
    assert latest(tmp_path) == new != old and snapshot(old) == before
    assert sequences(in_use) == sequences(genobeam.open_dataset(old))
    current = sequences(genobeam.open_dataset(tmp_path / "sets"))
    assert current == sequences(genobeam.open_dataset(new)) != sequences(in_use)


def test_inputs_that_go_back_move_latest_back(nightly, tmp_path):
    old = nightly(1, "{fingerprint}").json["out"]
    nightly(2, "{fingerprint}")
    assert nightly(1, "{fingerprint}").json["status"] == "unchanged"
    assert latest(tmp_path) == old


def test_latest_moves_only_once_validation_has_passed(nightly, tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise ValidationError("planted")

    old = nightly(1, "{fingerprint}").json["out"]
    with monkeypatch.context() as patch:
        patch.setattr(shards, "validate_shard", refuse)
        said = nightly(2, "{fingerprint}").json
    assert (said["status"], said["exit_status"], latest(tmp_path)) == ("failed", 1, old)
    said = nightly(2, "{fingerprint}").json
    assert (said["status"], latest(tmp_path)) == ("resumed", said["out"])


def test_not_even_overwrite_replaces_a_version(nightly, tmp_path):
    old = nightly(1, "{date}").json["out"]
    before = snapshot(old)
    said = nightly(2, "{date}", "--overwrite").json
    if said.get("out", old) == old:  # else midnight came between
        assert said["exit_status"] == 2 and "Put {fingerprint} in --out" in said["error"]
    assert snapshot(old) == before


def test_a_file_called_latest_that_is_not_a_pointer_is_kept(nightly, tmp_path):
    (tmp_path / "sets").mkdir()
    (tmp_path / "sets/latest").write_text("my notes\nsecond line\n")
    assert nightly(1).status == 2
    assert (tmp_path / "sets/latest").read_text() == "my notes\nsecond line\n"


def test_the_cron_line_builds_once_and_then_finds_nothing_to_do(tmp_path):
    (line,) = (x for x in (DEPLOY / "crontab").read_text().splitlines() if x[0] != "#")
    command, home = line.split(maxsplit=5)[5], tmp_path / "genobeam"
    assert "%" not in command  # cron would end the command there
    home.mkdir()
    (home / ".venv").symlink_to(sys.prefix)
    write_fasta(home / "genome.fa", {"chr1": random_bases(1000)})
    (home / "job.yaml").write_text("fasta: genome.fa\nlength: 100\nworkers: 1\nformat: parquet\n")
    bare = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin", "PYTHONPATH": str(DEPLOY.parent)}
    bare |= {name: os.environ[name] for name in ("NUMBA_BOUNDSCHECK", "NUMBA_CACHE_DIR")}
    for status in ("built", "unchanged"):
        run = subprocess.run(["/bin/sh", "-c", command], env=bare, capture_output=True)
        assert (run.returncode, run.stdout, run.stderr) == (0, b"", b"")
        assert json.loads((home / "last-run.json").read_text())["status"] == status
    assert "(latest)" in (home / "versions.txt").read_text()
    write_fasta(home / "genome.fa", {"chr1": random_bases(1000)[:500] + "N" * 500})
    run = subprocess.run(["/bin/sh", "-c", command], env=bare, capture_output=True)
    assert run.returncode and b"--accept-changes" in run.stdout  # which cron mails
    assert genobeam.open_dataset(home / "datasets").count() == 10


def test_the_commands_of_the_kubernetes_job_build_and_prune(cli, tmp_path):
    job = yaml.safe_load((DEPLOY / "cronjob.yaml").read_text())["spec"]["jobTemplate"]["spec"]
    pod = job["template"]["spec"]
    (tmp_path / "inputs").mkdir()
    write_fasta(tmp_path / "inputs/genome.fa", {"chr1": random_bases(1000)})
    (tmp_path / "inputs/job.yaml").write_text("fasta: genome.fa\nlength: 100\n")
    for container in (*pod["initContainers"], *pod["containers"]):
        result = cli(*(word.replace("s3://BUCKET", str(tmp_path)) for word in container["args"]))
        assert result.status == 0, result.err
    assert [version["status"] for version in result.json["versions"]] == ["latest"]
    assert genobeam.open_dataset(tmp_path / "datasets").count() == 10


def test_a_commit_that_is_tried_again_still_moves_latest(nightly, tmp_path, monkeypatch):
    commit = stages.commit

    def die_before_the_pointer_and_retry(*arguments):
        with monkeypatch.context() as patch, pytest.raises(OSError):
            patch.setattr(Latest, "move_to", Mock(side_effect=OSError))
            commit(*arguments)
        commit(*arguments)

    monkeypatch.setattr(stages.COMMIT, "task", die_before_the_pointer_and_retry)
    assert nightly(1).json["out"] == latest(tmp_path)


def test_a_worker_with_another_version_refuses_the_job(nightly, monkeypatch):
    stage = Launch._stage
    monkeypatch.setattr(
        Launch, "_stage", lambda *a: dataclasses.replace(stage(*a), version="0.0.1")
    )
    result = nightly(1)
    assert result.status == 1 and "planned by genobeam 0.0.1" in result.err


def test_a_run_that_was_overtaken_leaves_latest_alone(nightly, tmp_path):
    slow = Latest(str(tmp_path / "sets/{date}-{fingerprint}"), started=time.time())
    older, newer = nightly(1).json["out"], nightly(2).json["out"]
    slow.move_to(older)
    assert latest(tmp_path) == newer


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("mouse-{fingerprint}", "a folder of their own"),
        ("{fingerprnt}", "Did you mean {fingerprint}?"),
        (".", "holds versions"),
    ],
)
def test_an_out_that_would_confuse_the_versions_is_refused(nightly, template, words):
    assert nightly(1).status == 0
    result = nightly(2, template)
    assert result.status == 2 and words in result.err
