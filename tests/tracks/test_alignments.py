"""BAM and CRAM files as tracks."""

import os
import shutil
from unittest.mock import patch

import numpy as np
import pysam
import pytest
from helpers import manifest, write_fasta, write_rows
from numpy.testing import assert_equal
from tracks.binned import binned_targets, planned_store
from tracks.made_reads import (
    BARCODES,
    LENGTHS,
    Read,
    counts,
    random_reads,
    stored,
    write_reads,
)
from tracks.per_base import inputs

import genobeam
from genobeam.errors import InputError, Notes
from genobeam.tracks.formats.bam import Alignments

READS = random_reads()
MAPPED = [read for read in READS if not read.flag & 4]
USUAL = [read for read in READS if read.flag < 256 and read.flag != 4]

ROWS = [
    ({"shift": "+4/-4"}, USUAL, (4, -4)),
    ({"count": "cuts", "shift": "0/1", "exclude_flags": 0}, MAPPED, (0, 1)),
    ({"shift": "-30/30"}, USUAL, (-30, 30)),
    ({"count": "5prime", "strand": "+"}, [r for r in USUAL if r.flag in (0, 99, 163)], (0, 0)),
    ({"count": "5prime", "strand": "-"}, [r for r in USUAL if r.flag in (16, 147, 83)], (0, 0)),
    (
        {"count": "5prime", "require_flags": "0x42"},
        [r for r in USUAL if r.flag in (99, 83)],
        (0, 0),
    ),
    ({"count": "coverage"}, USUAL, None),
    ({"count": "coverage", "min_mapq": 30}, [r for r in USUAL if r.mapq >= 30], None),
    (
        {"count": "coverage", "strand": "+", "library": "forward"},
        [r for r in USUAL if r.flag in (0, 99, 147)],
        None,
    ),
    (
        {"count": "coverage", "strand": "+", "library": "reverse"},
        [r for r in USUAL if r.flag in (16, 83, 163)],
        None,
    ),
    (
        {"count": "5prime", "strand": "-", "library": "reverse", "require_flags": 128},
        [r for r in USUAL if r.flag == 147],
        (0, 0),
    ),
    (
        {"count": "coverage", "barcodes": "cells.txt"},
        [r for r in USUAL if r.barcode in BARCODES[:2]],
        None,
    ),
]


@pytest.fixture
def bam(tmp_path):
    return write_reads(tmp_path / "r.bam", READS)


def _write_cram(folder, reads, **options):
    """Its reference is gone by the time that it is read."""
    fasta = write_fasta(folder / "gone.fa", {name: "C" * size for name, size in LENGTHS.items()})
    file = write_reads(
        folder / "r.cram", reads, mode="wc", reference_filename=str(fasta), **options
    )
    fasta.unlink()
    return file


@pytest.fixture(autouse=True)
def _no_reference_anywhere(tmp_path, monkeypatch):
    for name in ("REF_PATH", "REF_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "none" / "%s"))


@pytest.mark.parametrize("kind", ["bam", "cram", "cram of mixed slices"])
def test_each_way_of_counting_gives_the_counts_of_its_reads(tmp_path, bam, kind, cache):
    file = bam
    if kind != "bam":
        mixed = b"multi_seq_per_slice=%d" % (kind != "cram")
        file = _write_cram(tmp_path, READS, format_options=[mixed, b"seqs_per_slice=50"])
    (tmp_path / "cells.txt").write_text(f'"x"\r\n"{BARCODES[0]}"\r\n\r\n{BARCODES[1]}')
    found = stored(tmp_path, [{"file": file} | row for row, _, _ in ROWS])
    assert_equal(found, [counts(reads, shift) for _, reads, shift in ROWS])
    assert not list(tmp_path.glob("r.*.c*i"))


def test_the_shift_of_atac_seq_puts_both_reads_of_an_insertion_on_one_base(tmp_path):
    # Tn5 duplicates 9 bases, here 100 to 108, and a read begins at each end of them.
    file = write_reads(tmp_path / "r.bam", [Read("chr1", 89, flag=16), Read("chr1", 100)])
    notes = Notes()
    [found] = stored(tmp_path, [{"file": file}], notes, cut_shift="+4/-4")
    assert (found["chr1"].nonzero()[0].tolist(), found["chr1"].sum()) == ([104], 2)
    assert "r.bam: counting cut sites, shifted by +4/-4" in " ".join(notes.notices)
    assert "lacks chr2, so it is 0 in 2 windows" in " ".join(notes.warnings)


@pytest.mark.parametrize("kind", ["bam", "cram"])
def test_a_contig_with_no_read_gets_no_tiles_though_the_header_lists_it(tmp_path, kind):
    reads = [Read("chr2", 9)]
    file = write_reads(tmp_path / "r.bam", reads) if kind == "bam" else _write_cram(tmp_path, reads)
    options = inputs(tmp_path, LENGTHS, [{"file": file, "sum_stat": "sum", "count": "5prime"}])
    assert sorted(binned_targets(**options, length=128)) == [("chr2", 0), ("chr2", 128)]


def test_coverage_equals_samtools_depth(tmp_path, bam):
    lines = pysam.depth("-aa", "-Q", "30", "-G", "2048", str(bam)).splitlines()
    [found] = stored(tmp_path, [{"file": bam}], count="coverage", min_mapq=30)
    assert [*found["chr1"], *found["chr2"]] == [int(line.split()[2]) for line in lines]


@pytest.mark.parametrize("pool", ["sum", "max", "median"])
def test_scattered_windows_count_a_read_that_touches_several_once_in_each(tmp_path, pool):
    lengths, starts = {"a": 200_000}, [0, 10, 64, 50_000, 50_007, 199_968]
    reads = [Read("a", 5, "30M49970N40M"), Read("a", 20, flag=16), Read("a", 199_980)] * 3
    file = write_reads(tmp_path / "r.bam", sorted(reads), lengths)
    rows = [{"count": "coverage"}, {"shift": "4/-4"}]
    options = inputs(tmp_path, lengths, [{"file": file, "sum_stat": pool} | row for row in rows])
    bed = write_rows(tmp_path / "w.bed", [("a", start, start + 32) for start in starts])
    found = binned_targets(**options, intervals=bed, length=32, bin=4)
    bases = np.stack([counts(reads, shift, lengths)["a"] for shift in (None, (4, -4))], axis=1)
    pooled = {("a", s): getattr(np, pool)(bases[s : s + 32].reshape(8, 4, 2), 1) for s in starts}
    assert_equal(found, pooled)


@pytest.mark.parametrize("other", [READS[:100], READS[300:], sorted(READS * 3), []])
def test_an_index_of_another_file_is_not_believed(tmp_path, bam, other):
    pysam.index(str(write_reads(tmp_path / "old.bam", other)))
    os.rename(tmp_path / "old.bam.bai", tmp_path / "r.bam.bai")
    assert_equal(stored(tmp_path, [{"file": bam, "count": "coverage"}]), [counts(USUAL)])


def test_a_damaged_index_beside_the_file_changes_no_count(tmp_path, bam):
    pysam.index(str(bam))
    index = bytearray((tmp_path / "r.bam.bai").read_bytes())
    index[12] ^= 16  # the number of the first bin
    (tmp_path / "r.bam.bai").write_bytes(index)
    assert_equal(stored(tmp_path, [{"file": bam, "count": "coverage"}]), [counts(USUAL)])


@pytest.mark.parametrize("kind", ["bam", "cram"])
@pytest.mark.parametrize("harm", ["cut", "cleared"])
def test_an_index_in_the_cache_is_made_again_even_during_a_build(tmp_path, bam, cache, kind, harm):
    file = bam if kind == "bam" else _write_cram(tmp_path, READS)
    row = {"file": file, "sum_stat": "sum", "count": "coverage"}
    store = planned_store(**inputs(tmp_path, LENGTHS, [row]), length=128, bin=1)
    [index] = cache.glob("*/prepared/*/index")
    _cut(index, 40) if harm == "cut" else shutil.rmtree(index.parent.parent)
    for task in range(len(store.tasks)):
        store.run(task, lambda done: None)
    assert store.read(0, 6).sum(dtype=float) == sum(map(sum, counts(USUAL).values()))


def _cut(path, size):
    path.write_bytes(path.read_bytes()[:-size])
    return path


def _spoiled(path):
    data = bytearray(path.read_bytes())
    data[-200] ^= 4
    path.write_bytes(data)
    return path


def _unaligned(folder):
    with pysam.AlignmentFile(folder / "r.bam", "wb", header={"HD": {"VN": "1.6"}}):
        return folder / "r.bam"


BAD_FILES = {
    "is not sorted by position": lambda f: write_reads(f / "r.bam", READS[::-1]),
    "is for another assembly": lambda f: write_reads(f / "r.bam", READS, LENGTHS | {"chr1": 600}),
    "shares no contig": lambda f: write_reads(f / "r.bam", [], {"I": 9}),
    "are not aligned": _unaligned,
    "r.bam cannot be read.*truncated": lambda f: _cut(f / "r.bam", 28),
    "r.bam cannot be read": lambda f: _spoiled(f / "r.bam"),
    "r.cram is cut short": lambda f: _cut(_write_cram(f, READS), 38),
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_an_unusable_file_is_refused(tmp_path, bam, words):
    with pytest.raises(InputError, match=words):
        stored(tmp_path, [{"file": BAD_FILES[words](tmp_path), "count": "coverage"}])


@pytest.mark.parametrize(
    ("row", "flags", "words"),
    [
        ({}, {}, "holds reads, so say what to count: --cut-shift"),
        ({}, {"count": "cuts"}, "need a shift, which is never guessed"),
        ({}, {"cut_shift": "4"}, "--cut-shift: '4' is not a shift for each strand"),
        ({"shift": "-1"}, {}, "shift '-1' is not a shift"),
        ({"shift": "4/-4000"}, {}, "over the limit"),
        ({"count": "reads"}, {}, "count 'reads' is not cuts or"),
        ({"count": "coverage", "shift": "4/-4"}, {}, "only cuts are shifted"),
        ({"count": "coverage"}, {"cut_shift": "4/-4"}, "--cut-shift has no effect"),
        ({"count": "coverage", "strand": "+"}, {}, "has paired reads.*library column"),
        ({"count": "5prime", "strand": "+", "library": "forward"}, {}, "opposite ends.*require_fl"),
        ({"count": "coverage", "library": "reverse"}, {}, "no effect without a strand"),
        ({"count": "coverage", "min_mapq": "-1"}, {}, "min_mapq '-1' is not from 0 to 255"),
        ({"count": "coverage", "require_flags": 1024}, {}, "1024 is in both"),
        ({"count": "coverage", "barcodes": "none.txt"}, {}, "none.txt does not exist"),
        ({"count": "coverage", "barcodes": "targets.txt"}, {}, "line 1: .* has one column"),
    ],
)
def test_an_unclear_row_is_refused(tmp_path, bam, row, flags, words):
    with pytest.raises(InputError, match=words):
        stored(tmp_path, [{"file": bam} | row], **flags)


@pytest.mark.parametrize("barcode", [BARCODES[0].removesuffix("-1"), BARCODES[0][:-1] + "2"])
def test_a_list_of_barcodes_that_matches_nothing_is_refused(tmp_path, bam, barcode):
    write_rows(tmp_path / "cells.txt", [[barcode]])
    with pytest.raises(InputError, match="a suffix such as -1"):
        stored(tmp_path, [{"file": bam, "count": "5prime", "barcodes": "cells.txt"}])


@pytest.mark.parametrize("shift", [None, (4, -4)])
def test_a_table_of_cells_gives_a_track_for_each_cluster(tmp_path, bam, shift):
    write_rows(tmp_path / "cells.tsv", list(zip(BARCODES, "aba", strict=True)))
    counting = {"cut_shift": shift} if shift else {"count": "coverage"}
    options = inputs(tmp_path, LENGTHS, [{"file": bam, "sum_stat": "sum"}]) | counting
    windows = binned_targets(**options, cells=tmp_path / "cells.tsv", length=128, bin=1)
    for channel, cells in enumerate([BARCODES[::2], BARCODES[1:2]]):
        right = counts([read for read in USUAL if read.barcode in cells], shift)
        for (contig, start), target in windows.items():
            assert_equal(target[:, channel], right[contig][start : start + 128])


def test_a_rare_cell_is_found_beyond_the_first_reads(tmp_path, monkeypatch):
    monkeypatch.setattr("genobeam.tracks.formats.bam._SAMPLED_READS", 1)
    reads = [Read("chr1", 5, barcode=BARCODES[0]), Read("chr2", 9, barcode=BARCODES[1])]
    write_rows(tmp_path / "cells.txt", [BARCODES[1:2]])
    row = {"file": write_reads(tmp_path / "r.bam", reads), "barcodes": "cells.txt"}
    assert_equal(stored(tmp_path, [row], count="coverage"), [counts(reads[1:])])


def test_a_dataset_records_how_its_reads_were_counted(tmp_path, cli):
    first, moved, out = tmp_path / "first", tmp_path / "moved", tmp_path / "out"
    first.mkdir()
    write_reads(first / "r.bam", READS)
    write_rows(first / "cells.txt", [BARCODES[:1]])
    given = inputs(first, LENGTHS, [{"file": "r.bam", "sum_stat": "sum", "barcodes": "cells.txt"}])
    command = ["build", "--fasta", given["fasta"], "--targets", given["targets"], "--out", out]
    command += ["--length", 128, "--bin", 1, "--valid", 0, "--test", 0, "--cut-shift"]
    assert cli(*command, "+4/-4").status == 0
    assert manifest(out)["tracks"][0]["reads"]["shift"] == [4, -4]
    expected = counts([read for read in USUAL if read.barcode == BARCODES[0]], (4, -4))
    for record in genobeam.open_dataset(out).numpy("train", features=["target", "chrom", "start"]):
        assert_equal(record["target"][:, 0], expected[record["chrom"]][record["start"] :][:128])

    shutil.copytree(first, moved)
    assert "--cut-shift was 4,-4, is 4,-5" in cli(*command, "4/-5").err
    write_rows(first / "cells.txt", [BARCODES[1:2]])
    assert "the content of barcodes 0" in cli(*command, "4/-4").err
    assert cli("validate", out, "--deep", "--targets", moved / "targets.txt").status == 0


def test_rows_that_need_each_base_share_one_reading_of_a_long_pass(tmp_path, cache):
    lengths = {"chr1": 2_100_000}
    rows = [("chr1", at, at + 1) for at in range(9000, 2_000_000, 20_000)]
    bam = write_reads(tmp_path / "long.bam", [Read("chr1", 9000)], lengths)
    row = {"file": bam.name, "count": "coverage", "sum_stat": "median"}
    options = inputs(tmp_path, lengths, [row, row | {"min_mapq": 30}], rows)
    store = planned_store(**options, length=16_384)
    with patch.object(Alignments, "_reads", autospec=True, side_effect=Alignments._reads) as read:
        for task in range(len(store.tasks)):
            store.run(task, lambda done: None)
    regions = [call.args[1:] for call in read.call_args_list]
    assert len(regions) == len(set(regions)) > 0
