from types import SimpleNamespace

import numpy as np
import pytest
from helpers import (
    NO_SPLITS,
    build,
    one_hot,
    random_bases,
    window,
    write_bigwig,
    write_fasta,
    write_rows,
    write_targets,
)

LENGTH, CROP, BIN, ROWS = 64, 8, 8, 23


@pytest.fixture(params=["numpy", "tensorflow", "torch"])
def reader(request):
    """The name of each reader in turn."""
    if request.param == "torch":
        pytest.importorskip("torch")
    return request.param


def _plain(value):
    """Nested lists of numbers and text, and the type of the numbers."""
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        return np.vectorize(lambda t: t.decode() if isinstance(t, bytes) else t, "O")(
            array
        ).tolist()
    return str(array.dtype), array.tolist()


@pytest.fixture(scope="session")
def plain():
    """Turns the elements of any reader into values that compare with `==`."""
    return lambda elements: [{name: _plain(v) for name, v in e.items()} for e in elements]


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """23 labelled rows in three shards, with three tracks of which the last two are a pair."""
    folder = tmp_path_factory.mktemp("toy")
    bases = random_bases(2400, letters="ACGTACGTACGTN")
    coverage = np.random.default_rng(0).integers(0, 50, (3, len(bases) // BIN))
    for name, values in zip("abc", coverage, strict=True):
        runs = [("chr1", at * BIN, (at + 1) * BIN, value) for at, value in enumerate(values)]
        write_bigwig(folder / f"{name}.bw", {"chr1": len(bases)}, runs)
    tracks = [
        {"identifier": name, "file": f"{name}.bw", "sum_stat": "mean", "strand_pair": pair}
        for name, pair in zip("abc", (0, 2, 1), strict=True)
    ]
    starts = [96 * (n + 1) for n in range(ROWS)]
    options = {
        "fasta": write_fasta(folder / "genome.fa", {"chr1": bases}),
        "targets": write_targets(folder / "targets.txt", tracks),
        "label_column": 5,
        "length": LENGTH,
        "crop": CROP,
        "bin": BIN,
        "records_per_shard": 9,
        **NO_SPLITS,
    }

    def make(name, strands="+", **changes):
        rows = [
            ("chr1", start, start + LENGTH, "train", n, strands[n % len(strands)])
            for n, start in enumerate(starts)
        ]
        bed = write_rows(folder / f"{name}.bed", rows)
        return build(**options | {"intervals": bed, "out": folder / name} | changes)

    records = [
        {
            "sequence": one_hot(window(bases, start, start + LENGTH)),
            "target": coverage.T[(start + CROP) // BIN : (start + LENGTH - CROP) // BIN].astype(
                "f"
            ),
            "chrom": "chr1",
            "start": start,
            "end": start + LENGTH,
            "strand": "+",
            "label": n,
        }
        for n, start in enumerate(starts)
    ]
    return SimpleNamespace(dataset=make("plain"), make=make, records=records, bases=bases)


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    """75 labelled records of 5 to 41 bases, which is more than one pool of sorted pairs."""
    folder = tmp_path_factory.mktemp("uneven")
    rows = [("c", 50 * n, 50 * n + 5 + n * 11 % 37, "train", n, "+-"[n % 2]) for n in range(75)]
    return build(
        fasta=write_fasta(folder / "genome.fa", {"c": random_bases(4000, letters="ACGTACGTN")}),
        intervals=write_rows(folder / "rows.bed", rows),
        variable_length=True,
        stranded=True,
        label_column=5,
        encoding="bits",
        records_per_shard=12,
        out=folder / "out",
    )
