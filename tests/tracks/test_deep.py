"""`validate --deep` sees any wrong bin, and reads each track once however the records lie."""

from itertools import count
from unittest.mock import Mock

import h5py
import numpy as np
import pybigtools
import pytest
from helpers import build, write_rows
from tracks.made_reads import BARCODES, LENGTHS, random_reads, write_reads
from tracks.per_base import coverage, inputs, write_bases

from genobeam.jobs.targets import Tracks
from genobeam.tracks.formats import plain, text_rows
from genobeam.validation import plain_targets


@pytest.fixture
def job(tmp_path):
    """Every format, over windows on both strands that overlap, out of step, or overhang."""
    values = {name: coverage(size, size, signed=True) for name, size in LENGTHS.items()}
    bigwig = write_bases(tmp_path / "t.bw", values)
    with h5py.File(tmp_path / "t.w5", "w") as file:
        file["chr1"] = values["chr1"].astype("f2")
    spans = [(read.contig, read.start, read.start + 20) for read in random_reads()]
    pybigtools.open(str(tmp_path / "t.bigBed"), "w").write(LENGTHS, [(*s, "p") for s in spans[::9]])
    write_reads(tmp_path / "t.bam", random_reads())
    write_rows(tmp_path / "t.bed", spans[::9])
    write_rows(tmp_path / "t.bg", [("chr2", at, at + 5, at / 8 - 9) for at in range(0, 240, 8)])
    write_rows(tmp_path / "t.tagAlign", [(*s, "N", 1000, "+-"[s[1] % 2]) for s in spans])
    write_rows(tmp_path / "fragments.tsv", [(*s, BARCODES[s[1] % 3], 1) for s in spans])
    write_rows(tmp_path / "cells.txt", [BARCODES[:1]])
    tracks = [
        *({"file": bigwig, "sum_stat": stat} for stat in ("sum", "mean", "max", "median")),
        {"file": bigwig, "sum_stat": "max", "scale": -2},
        *({"file": f"t.{suffix}"} for suffix in ("w5", "bigBed", "bed", "bg")),
        {"file": "t.bg", "sum_stat": "max"},
        {"file": "t.bam", "count": "coverage", "sum_stat": "sum_sqrt", "clip_soft": 9},
        {"file": "t.bam", "shift": "4/-4", "barcodes": "cells.txt", "min_mapq": 30},
        {"file": "t.tagAlign", "count": "5prime", "strand": "+", "strand_pair": 13},
        {"file": "t.tagAlign", "count": "5prime", "strand": "-", "strand_pair": 12},
        {"file": "fragments.tsv", "shift": "0/1", "barcodes": "cells.txt"},
        {"file": "fragments.tsv", "count": "coverage", "sum_stat": "max"},
    ]
    tracks = [{"identifier": f"t{at}", "sum_stat": "sum"} | row for at, row in enumerate(tracks)]
    middles = [("chr1", at) for at in (9, 40, 48, 51, 112, 300, 500)] + [("chr2", 90)]
    rows = [(name, at, at + 1, ".", 0, "+-"[at % 3 == 0]) for name, at in middles]
    shape = {"length": 64, "bin": 8, "stranded": True, "records_per_shard": 2}
    return inputs(tmp_path, LENGTHS, tracks, rows) | shape


@pytest.mark.parametrize("case", ["plain", "masks", "interpolated", "float32", "upstream"])
def test_right_records_need_no_check_of_their_own(job, cli, tmp_path, monkeypatch, case):
    mask = write_rows(tmp_path / "mask.bed", [("chr1", 100, 110)])
    options = {
        "masks": {"blacklist": mask, "unmappable": mask, "unmappable_clip": 0.5},
        "interpolated": {"interpolate": True, "decimals": 1},
        "upstream": {"bit_compatible": True},
        "float32": {"target_dtype": "float32", "transform": "borzoi"},
    }
    build(**job | options.get(case, {}))
    monkeypatch.setattr(plain, "_MOST_WAITING", 1)
    monkeypatch.setattr(plain_targets, "bounds", bounds := Mock(wraps=plain_targets.bounds))
    monkeypatch.setattr(text_rows, "parse_plainly", parse := Mock(wraps=text_rows.parse_plainly))
    assert cli("validate", job["out"], "--deep").status == 0
    assert bounds.call_count == 0
    assert parse.call_count == 5  # once for each contig of each text file


@pytest.mark.parametrize("hashes", [1, 24, 1000])
@pytest.mark.parametrize(("record", "track"), [(0, 0), (3, 13), (7, 15)])
def test_one_wrong_bin_is_found(job, cli, monkeypatch, record, track, hashes):
    make, taken = Tracks.make, count()

    def spoiled(*given):
        for batch in make(*given):
            targets = np.array(batch["target"])
            targets[:, 5, track] += [next(taken) == record for _ in targets]
            yield batch | {"target": targets}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tracks, "make", spoiled)
        patch.setattr(plain_targets, "bounds", lambda *_: np.repeat([[-np.inf], [np.inf]], 8, 1))
        build(**job)
    monkeypatch.setattr(plain_targets, "_MOST_HASHES", hashes)
    result = cli("validate", job["out"], "--deep")
    assert result.status == 1
    assert "1 problem" in result.err
    assert "where its file gives" in " ".join(result.err.split())
