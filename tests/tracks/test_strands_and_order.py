"""Which tracks may be reverse-complemented, which columns a table may have, and channel order."""

from contextlib import contextmanager

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from helpers import NO_SPLITS, build, random_bases, write_bigwig, write_fasta, write_rows
from helpers import write_targets as write_table
from planting import plan

import genobeam
from genobeam import InputError
from genobeam.tracks import binning
from genobeam.tracks.formats import open_track
from genobeam.transforms import AddTargets

SIZE = 4096
LONE = "needs the opposite strand of"


def flat(path, value=1):
    path.parent.mkdir(exist_ok=True)
    return write_bigwig(path, {"c": SIZE}, [("c", 0, SIZE, value)])


def first_bin(dataset, **options):
    return dataset.records("train", **options)[0]["target"][0].tolist()


@pytest.fixture
def job(tmp_path):
    fasta = write_fasta(tmp_path / "g.fa", {"c": random_bases(SIZE)})
    return {"fasta": fasta, "length": 1024, "bin": 1, "out": tmp_path / "out"} | NO_SPLITS


@pytest.mark.parametrize(
    ("names", "flipped"),
    [
        (["CD8+", "CD8-"], [1, 2]),
        (["neg_control", "surplus"], [1, 2]),
        (["pro.minus.rep1", "pro.plus.rep1"], [2, 1]),
        (["rna_plus_strand_polyA_R1", "rna_minus_strand_polyA_R1"], [2, 1]),
        (["REV-ERBa", "liver_M"], [1, 2]),
        (["rna_F_R1", "rna_R_R1"], None),
        (["rna.strand1", "rna.strand2"], None),
        (["GFP+", "GFP-"], None),
        (["k562_plus_dox", "k562_minus_dox"], None),
        (["rna_pl", "rna_mn"], None),
        (["rna_rev", "dnase"], None),
    ],
)
def test_names_pair_tracks_only_where_they_are_plain(job, tmp_path, names, flipped):
    files = [flat(tmp_path / f"{name}.bw", value) for value, name in enumerate(names, 1)]
    saved = job["out"] / "targets.txt"
    for out, targets in [(job["out"], files), (tmp_path / "again", saved)]:
        dataset = build(**job | {"out": out}, targets=targets)
        assert first_bin(dataset) == [1, 2]
        if flipped:
            assert first_bin(dataset, reverse_complement="always") == flipped
        else:
            with pytest.raises(InputError, match=f"{LONE}.*strand_pair"):
                first_bin(dataset, reverse_complement=True)


def test_a_lone_strand_that_is_not_read_does_no_harm(job, tmp_path):
    dataset = build(**job, targets=[flat(tmp_path / "a_fwd.bw"), flat(tmp_path / "b.bw", 2)])
    assert first_bin(dataset, reverse_complement="always", tracks=["b"]) == [2]
    assert len(dataset.records("train", reverse_complement=True, features=["sequence"])) == 4


@pytest.mark.parametrize(
    ("cells", "is_lone"),
    [
        ({"identifier": "cage+"}, True),
        ({"identifier": "cage+", "strand_pair": 0}, False),
        ({"identifier": "cage+", "strand": "."}, False),
        ({"strand": "-"}, True),
    ],
)
def test_the_table_settles_whether_minus_rows_can_have_targets(job, tmp_path, cells, is_lone):
    row = {"file": flat(tmp_path / "t.bw"), "sum_stat": "sum"} | cells
    job |= {"targets": write_table(tmp_path / "t.txt", [row]), "stranded": True}
    job["intervals"] = write_rows(tmp_path / "r.bed", [("c", 2000, 2001, "x", 0, "+")])
    assert plan(**job).manifest.splits == {"train": 1}
    write_rows(job["intervals"], [("c", 2000, 2001, "x", 0, "-")])
    if is_lone:
        with pytest.raises(InputError, match=LONE):
            plan(**job)
    else:
        assert plan(**job).manifest.warnings == []


def test_a_lone_strand_is_not_added_to_minus_windows(cli, job, tmp_path):
    rows = write_rows(tmp_path / "r.bed", [("c", 2000, 2001, "x", 0, "-")])
    del job["bin"]
    build(**job, intervals=rows, stranded=True)
    track = flat(tmp_path / "a_plus.bw")
    result = cli("convert", job["out"], "--targets", track, "--out", tmp_path / "more")
    assert (result.status, LONE in result.err) == (2, True)
    pipeline = beam.Pipeline(FnApiRunner())
    windows = pipeline | beam.Create([{"chrom": "c", "start": 0, "end": 128, "strand": "-"}])
    windows | AddTargets(track, fasta=job["fasta"])
    with pytest.raises(Exception, match=LONE):
        pipeline.run()


def test_one_track_of_a_pair_is_a_lone_strand(cli, job, tmp_path):
    rows = [
        {"file": flat(tmp_path / f"{n}.bw"), "sum_stat": "sum", "strand_pair": 1 - n}
        for n in (0, 1)
    ]
    build(**job, targets=write_table(tmp_path / "t.txt", rows))
    cli("convert", job["out"], "--tracks", 1, "--out", tmp_path / "one", "--workers", 1)
    with pytest.raises(InputError, match=LONE):
        first_bin(genobeam.open_dataset(tmp_path / "one"), reverse_complement=True)


@pytest.mark.parametrize(
    ("heading", "cell", "way_out"),
    [
        ("ClipSoft", 4, "Did you mean clip_soft"),
        ("soft_clip", 4, "Did you mean clip_soft"),
        ("scael", 2, "Did you mean scale"),
        ("scale factor", 2, "Did you mean scale"),
        ("clips", 9, "Did you mean clip"),
        ("strand_pairs", 0, "Did you mean strand_pair"),
        ("identifer", "a", "Did you mean identifier"),
        ("fromat", "peaks", "Did you mean format"),
        ("norm_factor", 0.5, "note_norm_factor"),
        ("clip_pct", 0.99, "note_clip_pct"),
        ("blacklist", "b.bed", "--blacklist sets that"),
    ],
)
def test_a_column_that_would_be_passed_over_is_refused(job, tmp_path, heading, cell, way_out):
    row = {"file": flat(tmp_path / "t.bw"), "sum_stat": "sum", heading: cell}
    with pytest.raises(InputError, match=f"the column '{heading}' would have no effect.*{way_out}"):
        plan(**job, targets=write_table(tmp_path / "t.txt", [row]))


def test_descriptive_columns_are_kept_without_a_word(job, tmp_path):
    notes = {"genome": 0, "group": "RNA", "window": "local", "chip": 1, "sample": 2, "score": 3}
    notes |= {"scale_note": "by depth", "cell": "K562", "barcode": "ACGT", "file_size": 9}
    row = {"file": flat(tmp_path / "t.bw"), "sum_stat": "sum", "clipsoft": ""} | notes
    assert plan(**job, targets=write_table(tmp_path / "t.txt", [row])).manifest.warnings == []


@pytest.mark.parametrize("command", ["build", "convert"])
def test_a_new_version_keeps_the_channels_of_the_last(cli, job, tmp_path, command):
    folder, series = tmp_path / "tracks", tmp_path / "versions"
    words = ["build", "--fasta", job["fasta"], "--length", 1024, "--valid", 0, "--test", 0]
    if command == "convert":
        cli(*words, "--out", job["out"], "--workers", 1)
        words = ["convert", job["out"]]
    words += ["--targets", folder, "--bin", 1, "--workers", 1, "--out", series / "{fingerprint}"]
    for added in [{"m": 1, "r_plus": 2}, {"r_minus": 3, "a": 4}, {"b": 5}]:
        for name, value in added.items():
            flat(folder / f"{name}.bw", value)
        assert (result := cli(*words)).status == 0, result.err
    assert "keep the order of the previous version" in result.err
    assert "is up to date" in cli(*words).out
    latest = genobeam.open_dataset(series)
    assert first_bin(latest) == [1, 2, 4, 3, 5]
    assert first_bin(latest, reverse_complement="always") == [1, 3, 4, 2, 5]
    assert cli("validate", latest.path, "--deep").status == 0
    again = build(**job | {"out": tmp_path / "again"}, targets=f"{latest.path}/targets.txt")
    assert first_bin(again, reverse_complement="always") == [1, 3, 4, 2, 5]
    (folder / "a.bw").unlink()
    assert cli(*words).status == 2
    said = cli(*words, "--accept-changes").err
    assert "in other channels: a, r_minus, b" in " ".join(said.split())
    assert first_bin(genobeam.open_dataset(series)) == [1, 2, 3, 5]


def test_bins_are_not_kept_if_their_file_was_swapped_while_it_was_read(
    job, tmp_path, cache, monkeypatch
):
    track, other = flat(tmp_path / "t.bw", 1), flat(tmp_path / "other.bw", 9)

    def swap():
        for old, new in [(track, "aside"), (other, track), (tmp_path / "aside", other)]:
            old.rename(tmp_path / new)

    @contextmanager
    def swapped(*arguments):
        swap()
        with open_track(*arguments) as file:
            yield file
        swap()

    with monkeypatch.context() as patch:
        patch.setattr(binning, "open_track", swapped)
        with pytest.raises(genobeam.GenobeamError, match="moved or altered while it was read"):
            build(**job, targets=track)
    assert first_bin(build(**job, targets=track)) == [1]
