"""The FASTA's own letters: stored, read as text, and turned to the other strand."""

import numpy as np
import pytest
from helpers import (
    NO_SPLITS,
    build,
    one_hot,
    random_bases,
    raw_records,
    window,
    write_fasta,
    write_rows,
)

import genobeam
from genobeam.records import encodings

BASES = random_bases(900, letters="ACGTacgt" * 4 + "NnRYKMSWBDHVrykmswbdhv")
LENGTH = 40
SETS = {"A": "A", "C": "C", "G": "G", "T": "T", "R": "AG", "Y": "CT", "K": "GT", "M": "AC"}
SETS |= {"S": "CG", "W": "AT", "B": "CGT", "D": "AGT", "H": "ACT", "V": "ACG", "N": "ACGT"}


def opposite(text):
    """By what each code stands for."""

    def partner(letter):
        bases = {"TGCA"["ACGT".index(base)] for base in SETS[letter.upper()]}
        (code,) = (code for code, meant in SETS.items() if set(meant) == bases)
        return code.lower() if letter.islower() else code

    return "".join(map(partner, reversed(text)))


def letters_at(start, end, strand, known=(0, 900)):
    text = "".join(
        window(BASES, at, at + 1) if known[0] <= at < known[1] else "N" for at in range(start, end)
    )
    return opposite(text) if strand == "-" else text


def plain(text):
    return "".join(letter if letter in "ACGT" else "N" for letter in text.upper())


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("letters")
    rows = [("c", 60 * n, 60 * n + 10, "train", n, "+-"[n % 2]) for n in range(15)]
    return {
        "fasta": write_fasta(folder / "genome.fa", {"c": BASES}),
        "intervals": write_rows(folder / "rows.bed", rows),
        "label_column": 5,
        "stranded": True,
        "length": LENGTH,
        "max_n": 1,
    } | NO_SPLITS


@pytest.fixture(scope="module")
def stored(job):
    folder = job["fasta"].parent
    return {e: build(out=folder / e, encoding=e, **job) for e in ("letters", "bits")}


def test_the_records_hold_the_fastas_letters(stored, job):
    records = raw_records(job["fasta"].parent / "letters")
    assert len(records) == 15
    for record in records:
        expected = letters_at(record["start"], record["end"], record["strand"].decode())
        assert record["sequence"].decode() == expected


@pytest.mark.parametrize("reader", ["numpy", "records", "torch", "tensorflow", "native"])
@pytest.mark.parametrize("encoding", ["letters", "bits"])
def test_every_reader_gives_text_that_follows_crops_shifts_and_flips(stored, reader, encoding):
    if reader == "torch":
        pytest.importorskip("torchdata")
    options = {"length": 34, "shift": 9, "reverse_complement": True, "channels_first": True}
    if reader in ("tensorflow", "native"):
        read = stored[encoding].tensorflow(
            "train", dtype="letters", native=reader == "native", **options
        )
        records = [
            {name: v.decode() if isinstance(v, bytes) else v for name, v in record.items()}
            for record in read.as_numpy_iterator()
        ]
    else:
        records = list(getattr(stored[encoding], reader)("train", dtype="letters", **options))
    assert len(records) == 15
    for record in records:
        first = 60 * int(record["label"]) + 5 - LENGTH // 2
        place = int(record["start"]), int(record["end"]), record["strand"]
        expected = letters_at(*place, known=(first, first + LENGTH))
        assert record["sequence"] == (expected if encoding == "letters" else plain(expected))
    assert len({(int(r["label"]) % 2, r["strand"]) for r in records}) > 2


@pytest.mark.parametrize("native", [False, True])
def test_letters_are_read_as_one_hot_and_as_codes(stored, native):
    def read(**options):
        batches = stored["letters"].tensorflow("train", batch_size=15, native=native, **options)
        return next(batches.as_numpy_iterator())

    texts = [text.decode() for text in read(dtype="letters")["sequence"]]
    assert np.array_equal(read()["sequence"], [one_hot(text) for text in texts])
    codes = [["ACGTN".index(letter) for letter in plain(opposite(text))] for text in texts]
    assert read(dtype="int8", reverse_complement="always")["sequence"].tolist() == codes


@pytest.mark.parametrize("native", [False, True])
def test_text_of_varying_length_is_not_padded(tmp_path, native):
    contigs = {"a": BASES[:31], "b": BASES[31:48]}
    fasta = write_fasta(tmp_path / "genome.fa", contigs)
    dataset = build(
        fasta=fasta,
        variable_length=True,
        encoding="letters",
        max_n=1,
        out=tmp_path / "out",
        **NO_SPLITS,
    )
    options = {"dtype": "letters", "reverse_complement": "always", "native": native}
    (batch,) = dataset.tensorflow("train", batch_size=2, **options).as_numpy_iterator()
    found = dict(zip(batch["chrom"], batch["sequence"], strict=True))
    assert found == {name.encode(): opposite(text).encode() for name, text in contigs.items()}


def test_validation_catches_lost_case(job, tmp_path, monkeypatch):
    codec = type(encodings.ENCODINGS["letters"])
    monkeypatch.setattr(codec, "encode", lambda _, bases: np.frombuffer(bytes(bases).upper(), "u1"))
    with pytest.raises(genobeam.ValidationError, match="differs from the FASTA"):
        build(out=tmp_path / "out", encoding="letters", **job)


def test_convert_takes_the_case_from_the_fasta_or_says_that_it_is_lost(stored, job, cli, tmp_path):
    def texts(dataset):
        return [record["sequence"] for record in dataset.records("train", dtype="letters")]

    convert = ["convert", stored["bits"].path, "--encoding", "letters", "--out"]
    assert "no lower case" in cli(*convert, tmp_path / "upper").err
    assert texts(genobeam.open_dataset(tmp_path / "upper")) == texts(stored["bits"])
    assert cli(*convert, tmp_path / "own", "--fasta", job["fasta"]).status == 0
    assert texts(genobeam.open_dataset(tmp_path / "own")) == texts(stored["letters"])
    assert cli("validate", tmp_path / "own", "--deep").status == 0
