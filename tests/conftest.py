import gc
import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import quick_beam
from helpers import random_bases, write_fasta
from hypothesis import HealthCheck, settings

from genobeam.pipeline.cli.main import main

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["NUMBA_BOUNDSCHECK"] = "1"  # Numba's cache does not record this, so it is kept apart
os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache/kernels")
gc.set_threshold(100_000)  # as the genobeam command does

collect_ignore = ["trainers"]  # make test-trainers

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("GENOBEAM_TEST_EXAMPLES", "60")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # TensorFlow, PyTorch and Beam are loaded, and each full collection would walk them


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GENOBEAM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _quick_beam():
    with pytest.MonkeyPatch.context() as patch:
        for apply in quick_beam.PATCHES:
            apply(patch)
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_waiting_for_the_disk():
    """No test cuts the power. What is synced, and in which order, faults/test_disks.py checks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture
def tmp_path(tmp_path_factory):
    """pytest's own is named for the test, so a message with a path would hold the test's words."""
    return tmp_path_factory.mktemp("t")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache for this test alone."""
    monkeypatch.setenv("GENOBEAM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def cli(capfd):
    """Runs a command in this process. Jobs get one worker, so that they stay in it too."""

    def run(*words):
        words = [str(word) for word in words]
        if words[0] in ("demo", "build", "convert", "predict") and "--workers" not in words:
            words += ["--workers", "1"]
        capfd.readouterr()
        status = main(words)
        return Result(status, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def demo(tmp_path_factory, _private_cache):
    """The demo dataset, with its inputs in `inputs/`. Tests must not change it."""
    folder = tmp_path_factory.mktemp("demo") / "demo"
    assert main(["demo", "--out", str(folder), "--workers", "1"]) == 0
    return folder


@pytest.fixture(scope="session")
def reference():
    """Files that other tools wrote; see CONTRIBUTING.md."""
    if not (folder := os.environ.get("GENOBEAM_REFERENCE_DATA")):
        pytest.skip("GENOBEAM_REFERENCE_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def bases():
    return {
        "chr1": random_bases(1000, 1),
        "chr2": random_bases(300, 2).lower() + "N" * 100 + random_bases(250, 3),
        "chr3": random_bases(200, 4),
        "tiny": "ACGT",
    }


@pytest.fixture(scope="session")
def fasta(bases, tmp_path_factory):
    return write_fasta(tmp_path_factory.mktemp("genome") / "genome.fa", bases)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
