"""BAM and CRAM files in an object store, which here is a folder behind fsspec's interface."""

import random
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pysam
import pytest
from helpers import write_fasta, write_rows
from numpy.testing import assert_equal
from tracks.binned import binned_targets, planned_store
from tracks.made_reads import BARCODES, LENGTHS, Read, counts, random_reads, stored, write_reads
from tracks.per_base import inputs

from genobeam import imports, storage
from genobeam.errors import InputError
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import identify
from genobeam.storage import object_store
from genobeam.tracks.formats import remote_reads

LONG = {"a": 3_000_000, "empty": 1000, "b": 200_000}


@pytest.fixture
def sent(tmp_path, cache, monkeypatch):
    """Serves `tmp_path` as s3://bucket, and counts the bytes sent of each object."""
    sizes, require = Counter(), imports.require

    class Store:
        def info(self, path):
            found = (tmp_path / path.removeprefix("s3://bucket/")).stat()
            return {"size": found.st_size, "ETag": f"{tmp_path}{found.st_mtime_ns}", "type": "file"}

        def cat_file(self, path, start=0, end=None):
            data = (tmp_path / path.removeprefix("s3://bucket/")).read_bytes()[start:end]
            sizes[Path(path).name] += len(data)
            return data

    monkeypatch.setattr(object_store, "_file_system", lambda *_: Store())
    monkeypatch.setattr(
        imports, "require", lambda extra, why: extra == "aws" or require(extra, why)
    )
    for name in ("REF_PATH", "REF_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "none" / "%s"))
    return sizes


def upload(folder, name, reads, lengths=LENGTHS, indexed=True, **options):
    if name.endswith(".cram"):
        fasta = write_fasta(folder / "gone.fa", {n: "C" * size for n, size in lengths.items()})
        options |= {"mode": "wc", "reference_filename": str(fasta)}
    write_reads(folder / name, reads, lengths, **options)
    (folder / "gone.fa").unlink(missing_ok=True)
    if indexed:
        pysam.index(str(folder / name))
    return f"s3://bucket/{name}"


def spread_reads(count):
    """Some span many of an index's bins, and long stretches have none."""
    draw, cigars = random.Random(0), ["20M"] * 400 + ["5M20000N15M", "5M150000N15M"]
    places = [draw.choice([70_000, 2_000_000]) + draw.randrange(500_000) for _ in range(count)]
    reads = [Read("a", at, draw.choice(cigars)) for at in places]
    return sorted(reads + [Read("b", draw.randrange(190_000)) for _ in range(count // 10)])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("r.bam", {"mode": "wb0"}),
        ("r.cram", {"format_options": [b"seqs_per_slice=300", b"slices_per_container=2"]}),
        ("r.cram", {"format_options": [b"seqs_per_slice=300", b"multi_seq_per_slice=1"]}),
    ],
)
def test_a_region_has_its_reads_and_no_copy_is_made(tmp_path, sent, monkeypatch, name, options):
    reads, draw = spread_reads(20_000), random.Random(1)
    file = identify(upload(tmp_path, name, reads, LONG, indexed=False, **options))
    contig, first = (np.array([read[at] for read in reads]) for at in (0, 1))
    last = first + [len(read.steps()) for read in reads]
    regions = [("a", 0, 3_000_000), ("empty", 0, 1000), ("b", 0, 1), ("a", 2_999_000, 3_000_000)]
    for read in draw.sample(reads, 60):
        edge = read.start + draw.choice([0, len(read.steps()) - 1, len(read.steps()), 30_000])
        regions.append((read.contig, edge, edge + draw.choice([1, 1000, 40_000])))
    written, open_reads = [], remote_reads.open_reads
    monkeypatch.delattr(storage, "download")
    monkeypatch.setattr(
        remote_reads,
        "open_reads",
        lambda path, *rest: written.append(Path(path).stat().st_size) or open_reads(path, *rest),
    )
    with ExitStack() as stack:
        contigs = Contigs(tuple(LONG), np.array([*LONG.values()]))
        remote = remote_reads.RemoteReads(file, contigs, stack)
        assert remote.contigs_with_reads() == {0, 2}
        for own, start, end in regions:
            found = [read.reference_start for read in remote.fetch(own, start, end)]
            assert found == first[(contig == own) & (first < end) & (last > start)].tolist()
    assert np.median(written) < file.size / 3


@pytest.mark.parametrize("name", ["r.bam", "r.cram"])
def test_a_build_counts_the_reads_of_listed_cells(tmp_path, sent, name):
    reads = random_reads()
    write_rows(tmp_path / "cells.txt", [BARCODES[:1]])
    row = {"file": upload(tmp_path, name, reads), "count": "coverage"}
    usual = [read for read in reads if read.flag < 256 and read.flag != 4]
    listed = [read for read in usual if read.barcode == BARCODES[0]]
    found = stored(tmp_path, [row, row | {"barcodes": "cells.txt"}])
    assert_equal(found, [counts(usual), counts(listed)])
    with pytest.raises(InputError, match="has paired reads"):
        stored(tmp_path, [row | {"strand": "+"}])


def test_planning_streams_one_file_and_no_disk_keeps_any(tmp_path, sent, cache, monkeypatch):
    monkeypatch.setattr("genobeam.inputs.files._SMALL", 1 << 16)
    monkeypatch.setattr("genobeam.inputs.files._END", 1 << 10)
    files = [
        upload(tmp_path, f"{n}.bam", spread_reads(6000 + n), LONG, mode="wb0") for n in (0, 99)
    ]
    rows = [{"file": file, "sum_stat": "sum", "count": "5prime"} for file in files]
    store = planned_store(**inputs(tmp_path, LONG, rows, [("a", 80_000, 80_001)]), length=1024)
    size = (tmp_path / "0.bam").stat().st_size
    assert sent["99.bam"] < size / 4 < size <= sent["0.bam"]
    store.run(0, lambda done: None)
    assert sum(path.stat().st_size for path in cache.glob("*/prepared/*/*")) < size / 20


def test_an_index_beside_the_file_loses_no_read(tmp_path, sent):
    reads = [Read("chr1", 5), Read("chr1", 300), Read("chr2", 9)]
    row = {"file": "s3://bucket/r.bam", "sum_stat": "sum", "count": "coverage"}
    upload(tmp_path, "r.bam", reads[1:])
    upload(tmp_path, "r.bam", reads, indexed=False)
    assert_equal(stored(tmp_path, [row]), [counts(reads)])
    (tmp_path / "r.bam.bai").write_bytes(b"no index")
    assert_equal(stored(tmp_path, [row]), [counts(reads)])
    pysam.index("-o", str(tmp_path / "r.bam.bai"), str(write_reads(tmp_path / "o.bam", reads[:2])))
    with pytest.raises(InputError, match=r"r\.bam\.bai is not the index of .* Delete it"):
        binned_targets(**inputs(tmp_path, LENGTHS, [row]), length=128)


@pytest.mark.parametrize(("step", "cut", "words"), [(-1, 0, "not sorted"), (1, 28, "truncated")])
def test_an_unusable_file_is_refused(tmp_path, sent, step, cut, words):
    file = upload(tmp_path, "r.bam", random_reads()[::step], indexed=False)
    data = (tmp_path / "r.bam").read_bytes()
    (tmp_path / "r.bam").write_bytes(data[: len(data) - cut])
    with pytest.raises(InputError, match=f"s3://bucket/r.bam .*{words}"):
        stored(tmp_path, [{"file": file, "count": "coverage"}])
