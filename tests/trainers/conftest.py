"""Tests with the real training libraries. `make test-trainers` installs those and runs them."""

import os

import pytest
from helpers import build, random_bases, write_fasta, write_rows

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
os.environ |= {"HF_DATASETS_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A dataset of four folds of 12 records, each labelled with its number."""
    folder = tmp_path_factory.mktemp("folds")
    rows = [("c", 40 * n + 8, 40 * n + 24, f"fold{n // 12}", n) for n in range(48)]
    return build(
        fasta=write_fasta(folder / "genome.fa", {"c": random_bases(2000)}),
        intervals=write_rows(folder / "rows.bed", rows),
        label_column=5,
        length=16,
        records_per_shard=5,
        out=folder / "out",
    ).path
