import pytest
from helpers import random_bases, write_fasta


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
