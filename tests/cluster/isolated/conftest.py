import os
import shutil

import psutil
import pytest
from cluster.conftest import expected, inputs, local  # noqa: F401
from cluster.isolated import slurm_cluster
from cluster.servers import WORK
from faults.processes import Run
from helpers import COMMAND


def lacking(what):
    """Skips, unless GENOBEAM_NO_SKIPS is set, as it is in CI."""
    (pytest.fail if os.environ.get("GENOBEAM_NO_SKIPS") else pytest.skip)(what)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GENOBEAM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def isolated():
    if [name for name, state in psutil.net_if_stats().items() if state.isup] != ["lo"]:
        lacking("This needs a network of its own: tests/cluster/isolated/run makes one, as root.")


@pytest.fixture(scope="session")
def slurm(isolated):
    if missing := [name for name in slurm_cluster.PROGRAMS if not shutil.which(name)]:
        lacking(
            f"Slurm is not installed: there is no {missing[0]}. "
            "On Debian: apt-get install slurmctld slurmd slurm-client munge"
        )
    with slurm_cluster.running() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def prism(isolated):
    if not (WORK / "prism").exists():
        lacking("Prism is not built. `make test-prism` builds it with Go.")
    return WORK / "prism"


@pytest.fixture
def start(tmp_path):
    """Starts a command, held at the given gates; see faults/site/sitecustomize.py."""
    runs = []

    def start(*words, **gates):
        runs.append(Run(tmp_path / f"run{len(runs)}", [*COMMAND, *words], **gates))
        return runs[-1]

    yield start
    for run in runs:
        run.kill()
