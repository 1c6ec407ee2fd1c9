import gzip
import io

import pandas as pd
import pytest
from helpers import NO_SPLITS, build, random_bases, write_bigwig, write_fasta

from genobeam.errors import InputError, Notes
from genobeam.tracks.table_reader import read_targets

FRAME = pd.DataFrame(
    {
        "identifier": ["A+", "D", "A-"],
        "file": ["my tracks/a.bw", "d.bw", "b.bw"],
        "clip": [384, None, 384],
        "scale": [0.5, 1.0, 0.5],
        "sum_stat": ["sum", "mean", "sum"],
        "strand_pair": [2, 1, 0],
        "description": ["CAGE:liver, adult", "DNASE:café", "CAGE:liver, adult"],
    }
)


def tabs(frame=FRAME, **options):
    return frame.to_csv(sep="\t", **options)


STANDARD = tabs()
FORMS = {
    "standard": STANDARD,
    "named index": tabs(index_label="index"),
    "no index": tabs(index=False),
    "index from 7611": tabs(
        FRAME.assign(strand_pair=[7613, 7612, 7611]).rename(lambda n: n + 7611)
    ),
    "index from 1, pairs from 0": tabs(FRAME.rename(lambda n: n + 1)),
    "R's row names": tabs(FRAME.rename(lambda n: n + 1), index_label=False, na_rep="NA"),
    "pairs by identifier": tabs(FRAME.assign(strand_pair=["A-", "D", "A+"])),
    "blank pair": tabs(FRAME.assign(strand_pair=[2, None, 0])),
    "blank scale": tabs(FRAME.assign(scale=[0.5, None, 0.5])),
    "clip of a dot": tabs(na_rep="."),
    "clip of none": tabs(na_rep="none"),
    "extra columns": tabs(FRAME.assign(tissue="liver", note=["", 'a "b"', ""])),
    "index last": "\n".join("\t".join(line.split("\t")[::-1]) for line in STANDARD.splitlines()),
    "capitals": tabs(FRAME.assign(sum_stat=["SUM", "Mean", "Sum"]).rename(columns=str.upper)),
    "commas": FRAME.to_csv(),
    "semicolons and decimal commas": FRAME.to_csv(sep=";", decimal=","),
    "title and comments": "My tracks\n\n" + STANDARD + "# more to come\n",
    "padded cells": STANDARD.replace("mean", " mean "),
    "trailing tabs": STANDARD.replace("\n", "\t\n").replace("description\t", "description"),
    "CRLF": STANDARD.replace("\n", "\r\n"),
    "UTF-16": STANDARD.encode("utf-16"),
    "Windows-1252": STANDARD.encode("cp1252"),
    "gzip": gzip.compress(STANDARD.encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(content, transform=None):
        path = tmp_path / "targets.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_targets(str(path), Notes(), transform)

    return read


def as_baskerville_reads(content):
    return pd.read_csv(io.BytesIO(content), sep="\t", index_col=0)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tracks_and_a_table_that_baskerville_reads(form, read):
    table = read(FORMS[form])
    tracks = pd.DataFrame([track.model_dump() for track in table.tracks])
    for found in (tracks, as_baskerville_reads(table.text())):
        pd.testing.assert_frame_equal(found[FRAME.columns], FRAME, check_names=False)


def test_a_standard_table_is_copied_byte_for_byte(read):
    content = STANDARD.replace("384.0", "384").replace("1.0", "1.").encode()
    assert read(content).text() == content


def test_extra_columns_are_carried_along(read):
    found = as_baskerville_reads(read(FORMS["extra columns"]).text())
    assert (found.tissue.tolist(), found.note[1]) == (["liver"] * 3, 'a "b"')


def test_chosen_and_joined_tracks_keep_their_pairs(read):
    table = read(STANDARD)
    joined = table.take([2, 1]).joined(read("file\tsum_stat\nx.bw\tmax\n")).joined(table)
    found = as_baskerville_reads(joined.text())
    assert found.identifier.tolist() == ["A-", "D", "x.bw", "A+", "D", "A-"]
    assert found.strand_pair.to_dict() == {0: 0, 1: 1, 2: 2, 3: 5, 4: 4, 5: 3}
    assert found.scale.tolist() == [0.5, 1, 1, 0.5, 1, 0.5]


def test_a_path_is_sought_beside_the_table_and_then_in_the_working_folder(
    read, tmp_path, monkeypatch
):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for name in ("both.bw", "here/both.bw", "here/only here.bw"):
        (tmp_path / name).touch()
    table = read("file\tsum_stat\nboth.bw\tsum\nonly here.bw\tsum\n", "baskerville")
    expected = [tmp_path / "both.bw", tmp_path / "here" / "only here.bw"]
    assert [track.file for track in table.tracks] == list(map(str, expected))


def test_all_faults_are_reported_in_one_message(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fasta = write_fasta(tmp_path / "g.fa", {"chr1": random_bases(512)})
    (tmp_path / "a.bw").touch()
    (tmp_path / "t.txt").write_text(
        "file\tsum_stat\tstrand_pair\tscale\ngone.bw\tsum\t0\na.bw\taverage\t1\na.bw\tsum\t1\n"
        "a.bw\tsum\t9\na.bw\tsum\t4\thalf\na.bw\tsum\t5\t1\tstray\n"
    )
    result = cli("build", "--fasta", fasta, "--targets", "t.txt", "--length", 128, "--out", "out")
    assert result.status == 2
    title, *faults = result.err.splitlines()
    assert title.endswith("t.txt has 6 faults to correct.")
    assert [fault.partition(" is not one of")[0] for fault in faults] == [
        f"  line 2: there is no file {tmp_path / 'gone.bw'}",
        "  line 3: sum_stat 'average'",
        "  line 4: strand_pair is not mutual: line 3 does not point back",
        "  line 5: strand_pair '9' names no row",
        "  line 6: scale 'half' is not a number",
        "  line 7: more cells than the header has; quote its text",
    ]


@pytest.mark.parametrize(
    "content, phrase",
    [
        ("a.bw\tsum\n", "needs a header row"),
        ("file\tsum_stat\n", "lists no tracks"),
        ("file\tsum_stat\tclip\tClip\na.bw\tsum\t1\t2\n", "two columns named 'clip'"),
        ("file\tsum_stat\tscale\na.bw\tsum\t0\n", "line 2: scale cannot be 0"),
        ("file\tsum_stat\tclip\na.bw\tsum\t1,500\n", "line 2: clip '1,500' may have"),
    ],
)
def test_an_unusable_table_is_refused(content, phrase, read):
    with pytest.raises(InputError, match=phrase):
        read(content)


def test_a_dataset_from_a_spreadsheet_has_a_table_that_baskerville_reads(tmp_path):
    fasta = write_fasta(tmp_path / "g.fa", {"chr1": random_bases(512)})
    (tmp_path / "my tracks").mkdir()
    for name in FRAME.file:
        write_bigwig(tmp_path / name, {"chr1": 512}, [("chr1", 0, 512, 1)])
    table, out = tmp_path / "t.csv", tmp_path / "out"
    FRAME.to_csv(table, sep=";", decimal=",", index=False, encoding="utf-16")
    build(fasta=fasta, targets=table, length=256, out=out, **NO_SPLITS)
    pd.testing.assert_frame_equal(as_baskerville_reads((out / "targets.txt").read_bytes()), FRAME)
