"""Track files: each format, each writer's habits, and damage."""

import gzip
import os
import struct
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pybigtools
import pyBigWig
import pytest
from helpers import write_bigwig, write_rows
from tracks.binned import binned_targets, opened
from tracks.per_base import (
    assert_rounds_to,
    coverage,
    expected,
    flags,
    inputs,
    write_bases,
)

from genobeam.errors import Notes
from genobeam.inputs import bed
from genobeam.inputs.contigs import Contigs
from genobeam.intervals import Spans
from genobeam.tracks.discovery import identify_tracks, survey
from genobeam.tracks.spec import TrackSpec

LENGTHS = {"chr1": 512, "chr2": 256}
SHAPE = {"length": 256, "bin": 16}
STATS = ["sum", "mean_sqrt", "max", "median", "peak"]


def _assert_reads_as(folder, file, values):
    """Bins with every way of pooling, and returns the warnings."""
    tracks = [{"file": file, "sum_stat": stat} for stat in STATS]
    options = inputs(folder, LENGTHS, tracks) | SHAPE
    notes = Notes()
    found = binned_targets(notes, **options, contigs=list(LENGTHS))
    assert sorted(found) == [("chr1", 0), ("chr1", 256), ("chr2", 0)]
    for (name, start), stored in found.items():
        columns = [expected(values[name], start, 16, 16, track) for track in tracks]
        assert_rounds_to(stored, np.stack(columns, 1))
    return " ".join(notes.warnings)


def _values():
    return {name: coverage(size, size) for name, size in LENGTHS.items()}


def _write_hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **options)
    return path


@pytest.mark.parametrize("dtype", ["float16", "float32", ">f8", "uint8", "bool"])
def test_an_hdf5_track_equals_per_base_arithmetic(tmp_path, dtype):
    values = {n: (v if "f" in dtype else np.nan_to_num(v)) for n, v in _values().items()}
    values = {name: each.astype(dtype) for name, each in values.items()}
    file = _write_hdf5(tmp_path / "t.w5", values, compression="gzip")
    exact = {name: each.astype("f8") for name, each in values.items()}
    assert _assert_reads_as(tmp_path, file, exact) == ""


def test_bit_compatible_does_not_round_the_bases_of_a_float32_hdf5_track(tmp_path):
    file = _write_hdf5(tmp_path / "t.h5", {"a": np.float32([2049, -2048] * 4)})
    options = inputs(tmp_path, {"a": 8}, [{"file": file, "sum_stat": "sum"}])
    found = binned_targets(**options, length=8, bin=4, bit_compatible=True)
    assert found["a", 0].ravel().tolist() == [2, 2]


def test_an_absent_hdf5_array_reads_as_zeros_with_a_warning(tmp_path):
    values = _values()
    file = _write_hdf5(tmp_path / "t.hdf5", {"chr1": values["chr1"]})
    values["chr2"][:] = 0
    assert "lacks chr2, so it is 0 in 1 window" in _assert_reads_as(tmp_path, file, values)


@pytest.mark.parametrize("name", ["t.bed", "t.narrowPeak", "t.NARROWPEAK.gz", "t.bed.gz"])
def test_peaks_are_one_inside_any_interval(tmp_path, name):
    peaks = [("chr2", 250, 256), ("chr1", 3, 40), ("chr1", 30, 70), ("chr1", 250, 270)]
    more = ("p", 0, ".", 7.5, -1, -1, 2) if "narrow" in name.lower() else ()
    file = write_rows(tmp_path / name, [(*peak, *more) for peak in [*peaks, ("chrUn", 0, 9)]])
    if name.endswith(".gz"):
        file.write_bytes(gzip.compress(file.read_bytes()))
    values = {contig: np.zeros(size) for contig, size in LENGTHS.items()}
    for contig, start, end in peaks:
        values[contig][start:end] = 1
    _assert_reads_as(tmp_path, file, values)


@pytest.mark.parametrize(
    "text",
    [
        "chrom,start,end\nchr1,3,40\nchr1,30,1e+02\n",
        '"","seqnames","start","end","width"\n"1","chr1",4,40,37\n"2","chr1",31,100,70\n',
        "track name=t\n# made by hand\n1 3 40\n\n1 30 100.0\nUn 0 9\n",
    ],
    ids=["csv", "GRanges", "spaces"],
)
def test_both_routes_read_peaks_from_any_kind_of_table(tmp_path, text):
    (file := tmp_path / "t.bed").write_text(text)
    values = {contig: np.zeros(size) for contig, size in LENGTHS.items()}
    values["chr1"][3:100] = 1
    _assert_reads_as(tmp_path, file, values)


MISREADINGS = {
    "a base late": lambda spans: Spans(spans.starts + 1, spans.ends),
    "a peak lost": lambda spans: Spans(spans.starts[1:], spans.ends[1:]),
    "two peaks joined": lambda spans: Spans(spans.starts[:1], spans.ends[-1:]),
}


@pytest.mark.parametrize("fault", MISREADINGS)
def test_validation_catches_peaks_that_were_misread(tmp_path, cache, cli, monkeypatch, fault):
    file = write_rows(tmp_path / "t.bed", [("chr1", 3, 40), ("chr1", 100, 170)])
    options = inputs(tmp_path, {"chr1": 256}, [{"file": file, "sum_stat": "sum"}]) | SHAPE
    read = bed.read_spans
    monkeypatch.setattr(bed, "read_spans", lambda *a, **k: MISREADINGS[fault](read(*a, **k)))
    result = cli("build", *flags(options))
    assert result.status == 1 and "where its file gives" in result.err
    assert not (options["out"] / "manifest.json").exists()


@pytest.mark.parametrize("name", ["t.BW", "t.dat", "no suffix", "t[1].bigWig"])
def test_a_bigwig_is_known_by_its_content_and_may_spell_contigs_otherwise(tmp_path, name):
    values = _values()
    file = write_bases(tmp_path / name, {"2": values["chr2"], "1": values["chr1"]})
    assert _assert_reads_as(tmp_path, file, values) == ""


def test_a_contig_that_a_bigwig_lacks_is_zeros_with_a_warning_and_a_count(tmp_path):
    values = _values()
    file = write_bases(tmp_path / "t.bw", {"chr2": values["chr2"]})
    values["chr1"][:] = 0
    assert "t.bw lacks chr1, so it is 0 in 2 windows" in _assert_reads_as(tmp_path, file, values)


def test_a_bigwig_with_no_values_is_zeros_with_a_warning(tmp_path):
    file = write_bigwig(tmp_path / "t.bw", LENGTHS, [])
    zeros = {name: np.zeros(size) for name, size in LENGTHS.items()}
    assert "so it is 0 in 3 windows" in _assert_reads_as(tmp_path, file, zeros)


def test_a_bigwig_needs_no_end_mark(tmp_path):
    values = _values()
    file = write_bases(tmp_path / "t.bw", values, zooms=3)
    file.write_bytes(file.read_bytes()[:-4])
    assert _assert_reads_as(tmp_path, file, values) == ""


@pytest.mark.parametrize("name", ["t.bed", "t.bigBed"])
@pytest.mark.parametrize(("peaks", "tiled"), [(2, "abc"), (40, "ac")])
def test_a_contig_with_no_peak_has_tiles_only_if_chance_could_explain_it(
    tmp_path, name, peaks, tiled
):
    lengths = {"a": 1024, "b": 1024, "c": 128}
    rows = [("a", 20 * at, 20 * at + 9, "p") for at in range(peaks)]
    if name == "t.bed":
        write_rows(tmp_path / name, rows)
    else:
        pybigtools.open(str(tmp_path / name), "w").write(lengths, rows)
    options = inputs(tmp_path, lengths, [{"file": name, "sum_stat": "max"}])
    assert {contig for contig, _ in binned_targets(**options, length=128)} == set(tiled)


def _cut(path, share):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])


def _spoil_data(path):
    data = bytearray(write_bases(path, _values()).read_bytes())
    data[struct.unpack_from("<Q", data, 24)[0] - 20] ^= 4
    path.write_bytes(data)


REFUSED = {
    "long.bw": (lambda p: write_bases(p, {"chr1": np.ones(513)}), "is for another assembly"),
    "short.bw": (lambda p: write_bases(p, {"1": np.ones(511)}), "is for another assembly"),
    "other.bw": (lambda p: write_bases(p, {"I": np.ones(512)}), "shares no contig"),
    "half.bw": (lambda p: _cut(write_bases(p, _values()), 0.5), "is cut short or damaged"),
    "most.bw": (lambda p: _cut(write_bases(p, _values(), 3), 0.99), "is cut short or damaged"),
    "block.bw": (_spoil_data, "damaged"),
    "page.bw": (lambda p: p.write_text("<html>Not found</html>"), "is not a bigWig"),
    "empty.bw": (lambda p: p.write_text(""), "is not a bigWig"),
    "t.wig": (lambda p: p.write_text("fixedStep chrom=chr1 start=1\n2\n"), "is a wiggle file"),
    "long.w5": (lambda p: _write_hdf5(p, {"chr1": np.ones(513)}), "is for another assembly"),
    "short.w5": (lambda p: _write_hdf5(p, {"chr1": np.ones(200)}), "is for another assembly"),
    "table.h5": (lambda p: _write_hdf5(p, {"chr1": np.ones((512, 2))}), "one 1-D array"),
    "half.w5": (lambda p: _cut(_write_hdf5(p, _values()), 0.5), "cannot be read"),
    "other.bed": (lambda p: write_rows(p, [("I", 0, 9)]), "contig"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_unusable_track_is_refused_by_name(tmp_path, cli, name):
    write, words = REFUSED[name]
    write(tmp_path / name)
    options = inputs(tmp_path, LENGTHS, [{"file": name, "sum_stat": "sum"}]) | SHAPE
    result = cli("build", *flags(options))
    assert result.status == 2
    # Nothing else is printed, such as a library's warning or panic.
    [refusal] = [line for line in result.err.splitlines() if not line.startswith("Note: ")]
    assert refusal.startswith("Error: ") and name in refusal and words in refusal
    assert not list(tmp_path.rglob("*.tfr"))


def test_all_unusable_tracks_are_reported_at_once(tmp_path, cli):
    names = ["long.bw", "other.bw", "half.bw"]
    for name in names:
        REFUSED[name][0](tmp_path / name)
    options = inputs(tmp_path, LENGTHS, [{"file": name, "sum_stat": "sum"} for name in names])
    lines = cli("plan", *flags(options | SHAPE)).err.splitlines()
    assert [name in line for name, line in zip(names, lines, strict=True)] == [True] * 3


def _mixed_sections(path, contigs=("b", "a", "c"), rounds=60, zooms=10):
    """Many small blocks of all three kinds, by libBigWig. Returns each contig's bases."""
    values = {name: np.full(100 * rounds + 50, np.nan) for name in contigs}
    with pyBigWig.open(str(path), "w") as file:
        file.addHeader([(name, len(each)) for name, each in values.items()], maxZooms=zooms)
        for name, each in values.items():
            for at in range(0, 100 * rounds, 100):
                file.addEntries(name, at, values=[1.0, 2.0], span=5, step=20)
                file.addEntries(name, [at + 42, at + 50], values=[3.0, 4.0], span=2)
                file.addEntries([name], [at + 60], ends=[at + 90], values=[at + 5.0])
                for start, end, value in [(0, 5, 1), (20, 25, 2), (42, 44, 3), (50, 52, 4)]:
                    each[at + start : at + end] = value
                each[at + 60 : at + 90] = at + 5
    return values


def _one_base_steps(path):
    values = {"a": coverage(40_000, gaps=0)}
    with pyBigWig.open(str(path), "w") as file:
        file.addHeader([("a", 40_000)], maxZooms=0)
        file.addEntries("a", 0, values=values["a"].tolist(), span=1, step=1)
    return values


def _many_contigs(path):
    values = {f"scaffold{n}": np.full(9, n % 7 or np.nan, "f8") for n in range(33_000, 0, -1)}
    with pyBigWig.open(str(path), "w") as file:
        file.addHeader([(name, 9) for name in values], maxZooms=0)
        names = [name for name in values if not np.isnan(values[name][0])][::-500][::-1]
        found = [values[name][0] for name in names]
        file.addEntries(names, [0] * len(names), ends=[9] * len(names), values=found)
    return {name: values[name] for name in names}


def _by_bigtools(path, length=9000):
    values = {name: coverage(length, ord(name), run=2) for name in "abc"}
    runs = [
        (name, at, at + 1, value)
        for name, each in values.items()
        for at, value in enumerate(each.tolist())
        if value == value
    ]
    pybigtools.open(str(path), "w").write(dict.fromkeys(values, length), iter(runs))
    return values


WRITERS = {
    "mixed sections": _mixed_sections,
    "no zooms": lambda path: _mixed_sections(path, rounds=3, zooms=0),
    "three levels": lambda path: _mixed_sections(path, ["a"], rounds=1500, zooms=0),
    "fixedStep": _one_base_steps,
    "many contigs": _many_contigs,
    "bigtools": _by_bigtools,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_no_writers_sound_file_is_refused(tmp_path, writer):
    values = WRITERS[writer](tmp_path / "t.bw")
    contigs = Contigs(tuple(values), np.array([len(each) for each in values.values()]))
    with opened(tmp_path / "t.bw", contigs) as file:
        for contig, each in enumerate(values.values()):
            np.testing.assert_array_equal(file.bases(contig, 0, len(each)), each)
            np.testing.assert_array_equal(file.plain_bases(contig, 0, len(each)), each)
            edges = np.arange(len(each))
            single = file.bins(contig, edges, edges + 1, 1, "sum")
            np.testing.assert_array_equal(single, np.nan_to_num(each))
            plain = file.plain_steps(contig, edges[:1], edges[-1:] + 1)
            np.testing.assert_array_equal(plain.bases(0, len(each)), each)


def test_planning_reads_little_of_a_large_bigwig(tmp_path, monkeypatch):
    values = WRITERS["three levels"](tmp_path / "t.bw")
    spec = TrackSpec(identifier="t", file=str(tmp_path / "t.bw"), sum_stat="sum", strand_pair=0)
    tracks, sizes, read = identify_tracks([spec] * 5), [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, size, at: sizes.append(size) or read(fd, size, at))
    survey(tracks, Contigs(("a",), np.array([len(values["a"])])), np.array([0]), Notes())
    assert 0 < len(sizes) <= 3
    assert sum(sizes) < 40_000 < tracks[0].file.size / 5


@pytest.mark.parametrize("writer", ["mixed sections", "bigtools"])
def test_a_damaged_bigwig_gives_an_error_or_the_right_values(tmp_path, writer):
    WRITERS[writer](tmp_path / "t.bw")
    command = [sys.executable, Path(__file__).with_name("damage.py"), tmp_path / "t.bw", "150"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    lines = result.stdout.splitlines()
    assert (result.returncode, len(lines)) == (0, 150), (lines[-1:], result.stderr[-500:])
    assert [line for line in lines if line.endswith("WRONG")] == []
    assert all(line.endswith("refused") for line in lines if line.startswith("cut"))
