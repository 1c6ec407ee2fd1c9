import itertools
import shutil
import subprocess

import helpers
import pytest
from faults.processes import Run, tree

LENGTHS = {"chr1": 70_000, "chr2": 50_000}


class Job:
    """A build of 12 shards with a track, as options and as words."""

    def __init__(self, folder):
        self.folder, self.fasta, self.track = folder, folder / "genome.fa", folder / "signal.bw"
        self.options = {
            "fasta": self.fasta,
            "targets": folder / "targets.txt",
            "length": 256,
            "bin": 32,
            "records_per_shard": 40,
            **helpers.NO_SPLITS,
        }

    def words(self, out, **changes):
        options = self.options | {"out": out} | changes
        return ["build", *(f"--{name.replace('_', '-')}={v}" for name, v in options.items())]

    def command(self, out, workers=1, **changes):
        return [*helpers.COMMAND, *self.words(out, workers=workers, **changes)]

    def build(self, out, **changes):
        helpers.build(**self.options | {"out": out} | changes)
        return tree(out)


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """Tests must not change its inputs."""
    job = Job(tmp_path_factory.mktemp("inputs"))
    helpers.write_fasta(job.fasta, {n: helpers.random_bases(k, k) for n, k in LENGTHS.items()})
    runs = [(n, at, at + 90, at % 17) for n, k in LENGTHS.items() for at in range(0, k, 100)]
    helpers.write_bigwig(job.track, LENGTHS, runs)
    track = {"identifier": "signal", "file": job.track.name, "sum_stat": "sum"}
    helpers.write_targets(job.options["targets"], [track])
    return job


@pytest.fixture
def own_job(job, tmp_path):
    """The same job, on a copy of the inputs."""
    return Job(shutil.copytree(job.folder, tmp_path / "inputs"))


@pytest.fixture(scope="session")
def unbroken(job, tmp_path_factory):
    """The files that the job makes when nothing goes wrong."""
    return job.build(tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def start(tmp_path):
    """Starts a `Run`, and leaves none of its processes behind."""
    runs, numbers = [], itertools.count()

    def start(command, **more):
        runs.append(Run(tmp_path / f"run-{next(numbers)}", command, **more))
        return runs[-1]

    yield start
    for run in runs:
        run.kill()


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 2 MB."""
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
