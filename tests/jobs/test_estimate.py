"""What `plan` says that a job needs on a cluster. benchmarks/estimates.py checks the CPU time."""

import gzip

import numpy as np
import pyBigWig
import pytest
from helpers import random_bases, write_fasta, write_rows, write_targets

LENGTH, TRACKS = 1_000_000, 200
CLUSTER = ["--runner=PortableRunner", "--job_endpoint=localhost:1", "--shared-paths"]
"""`plan` contacts no cluster."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A genome, and bigWigs that have a value at each base or at every 500th, of its first half."""
    folder = tmp_path_factory.mktemp("inputs")
    write_fasta(folder / "genome.fa", {"chr1": random_bases(LENGTH)})
    for name, step in (("dense", 1), ("sparse", 500)):
        values = np.random.default_rng(0).integers(9, size=LENGTH // 2 // step).astype(float)
        with pyBigWig.open(str(folder / f"{name}.bw"), "w") as file:
            file.addHeader([("chr1", LENGTH)], maxZooms=0)
            file.addEntries("chr1", 0, values=values.tolist(), span=step, step=step)
    return folder


def job(folder, *more):
    flags = ["--length", 10_000, "--valid", 0, "--test", 0, "--homology", "off"]
    return ["--fasta", folder / "genome.fa", *flags, *more]


def needs(cli, *words):
    result = cli("plan", *words, *CLUSTER, "--json")
    assert result.status == 0, result.err
    return result.json["cluster"]


def test_only_a_plan_for_a_cluster_says_what_is_needed_there(cli, folder):
    assert "cluster" not in cli("plan", *job(folder), "--json").json
    said = cli("plan", *job(folder, "--records-per-shard", 10), *CLUSTER).out
    assert "the job would need" in said and "10, of one core each" in said
    assert "roughly 1 CPU minute" in said


@pytest.mark.parametrize(("asked", "workers"), [(3, 3), (64, 10)])
def test_no_more_workers_are_needed_than_there_are_tasks(cli, folder, asked, workers):
    found = needs(cli, *job(folder, "--records-per-shard", 10, "--workers", asked))
    assert (found["workers"], found["most_tasks"]) == (workers, 10)
    assert (found["worker_disk_bytes"], found["machine_disk_bytes"], found["scratch"]) == (
        0,
        0,
        None,
    )


def test_a_packed_genome_takes_its_unpacked_size_on_each_machine(cli, folder, tmp_path):
    (tmp_path / "genome.fa").write_bytes(gzip.compress((folder / "genome.fa").read_bytes(), 1))
    assert needs(cli, *job(tmp_path))["machine_disk_bytes"] == pytest.approx(LENGTH, rel=0.02)


def test_an_output_in_a_store_needs_room_for_the_largest_shard(cli, folder, out, monkeypatch):
    words = job(folder, "--records-per-shard", 60)
    assert cli("build", *words, "--out", out).status == 0
    monkeypatch.setattr("genobeam.storage.is_remote", lambda path: str(path).startswith("OUT"))
    largest = max(path.stat().st_size for path in out.rglob("*.tfr"))
    assert needs(cli, *words)["worker_disk_bytes"] == pytest.approx(largest, rel=0.25)


def test_scratch_is_counted_unless_the_cluster_can_reach_the_binned_tracks(
    cli, folder, cache, tmp_path
):
    words = job(folder, "--targets", folder / "dense.bw", "--bin", 10)
    assert cli("build", *words, "--out", tmp_path / "first").status == 0
    written = sum(path.stat().st_size for path in cache.rglob("*.f16"))
    assert needs(cli, *words)["scratch_bytes"] == pytest.approx(written, rel=0.3)

    words += ["--scratch", tmp_path / "scratch"]
    assert needs(cli, *words)["scratch_bytes"] > 0 and not (tmp_path / "scratch").exists()
    assert cli("build", *words, "--out", tmp_path / "second").status == 0
    assert needs(cli, *words)["scratch_bytes"] == 0


def test_the_time_follows_the_intervals_that_lie_in_the_windows(cli, folder, tmp_path):
    def hours(file, first_window):
        links = [tmp_path / f"{file}-{first_window}-{number}.bw" for number in range(TRACKS)]
        for link in links:
            link.symlink_to(folder / f"{file}.bw")
        rows = [{"file": link, "sum_stat": "sum", "scale": 1 + n} for n, link in enumerate(links)]
        starts = range(first_window, first_window + LENGTH // 2, 10_000)
        windows = write_rows(tmp_path / "rows.bed", [("chr1", at, at + 10_000) for at in starts])
        flags = ["--targets", write_targets(tmp_path / "targets.txt", rows), "--bin", 100]
        return needs(cli, *job(folder, *flags, "--intervals", windows, "--workers", 1))["cpu_hours"]

    assert hours("dense", 0) > 2 * hours("sparse", 0)
    assert hours("dense", LENGTH // 2) == pytest.approx(hours("sparse", LENGTH // 2), rel=0.1)
