import bz2
import gzip
import io
import json
import lzma

import pytest
import xxhash
import zstandard
from helpers import NO_SPLITS, build, manifest, random_bases, write_fasta
from planting import plan

from genobeam import limits
from genobeam.errors import InputError, Notes
from genobeam.inputs.text import TextFile, normal_name

WESTERN = ["café", "Müller", "µg", "5\u2019UTR", "€5", "±2°", "ÅÄÖ", "é", "½"]
OTHERS = ["染色体", "Δ", "β-actin", "ген", "😀", "Łódź", "→"]
PACKERS = [gzip.compress, bz2.compress, lzma.compress, zstandard.compress]
ASCII_ROWS = "chr1\t10\t20\tplain\n" * 10_000


@pytest.fixture
def read(tmp_path):
    def text_of(content, encoding=None, notes=None, name="rows.bed"):
        (tmp_path / name).write_bytes(content)
        text = TextFile(str(tmp_path / name), encoding and normal_name(encoding), notes)
        return "".join(line + "\n" for _, batch in text.lines() for line in batch)

    return text_of


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_the_usual_encodings_need_no_flag(read, encoding):
    for name in WESTERN + ([] if encoding == "cp1252" else OTHERS):
        for text in (f"chr1\t1\t5\t{name}\n", f"chr1\t1\t50\t{name}\n" * 3):
            assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_the_first_accent_may_come_late_and_on_a_block_edge(read, encoding):
    text = ASCII_ROWS + ("x" + "é€" * 40 + "\n") * 3000
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "encoding, name", [("windows-1250", "Łódź"), ("Shift-JIS", "表示ソ"), ("koi8-r", "ген")]
)
def test_a_named_encoding_is_used_but_spares_unicode_files(read, encoding, name):
    text = f"chr1\t1\t5\t{name}\n"
    for saved_as in (encoding, "utf-8", "utf-8-sig", "utf-16"):
        assert read(text.encode(saved_as), encoding) == text


@pytest.mark.parametrize("name", ["klingon", "base64", "rot13", "utf-7", "unicode-escape"])
def test_a_name_that_is_not_a_usable_encoding_is_refused(name):
    with pytest.raises(ValueError, match=r"(?i)utf-8"):
        normal_name(name)


def test_a_guess_is_a_warning_that_shows_its_effect_and_names_the_flag(read):
    notes = Notes()
    read("chr1\t1\t5\tčep\n".encode("cp1250"), notes=notes)
    (warning,) = notes.warnings
    assert "cp1252" in warning and "'èep'" in warning and "--text-encoding" in warning


@pytest.mark.parametrize(
    "content, encoding",
    [
        (b"caf\xe9\n", "utf-8"),
        (b"\x81\n", "shift-jis"),
        ("é\n".encode() + ASCII_ROWS.encode() + b"caf\xe9\n", None),
        ("chr1\n".encode("utf-16")[:-1], None),
    ],
    ids=["not UTF-8", "not Shift-JIS", "two encodings", "cut UTF-16"],
)
def test_bytes_that_do_not_fit_are_refused_naming_the_flag(read, content, encoding):
    with pytest.raises(InputError, match="--text-encoding"):
        read(content, encoding)


@pytest.mark.parametrize("pack", [bytes, *PACKERS, lambda text: gzip.compress(gzip.compress(text))])
@pytest.mark.parametrize("name", ["rows.bed", "rows.bed.gz", "rows.xz"])
def test_compression_goes_by_content_whatever_the_suffix(read, pack, name):
    assert read(pack(b"chr1\t1\t5\n"), name=name) == "chr1\t1\t5\n"


@pytest.mark.parametrize("pack", PACKERS)
def test_cut_compressed_data_is_refused(read, pack):
    with pytest.raises(InputError, match="cut short"):
        read(pack(ASCII_ROWS.encode())[:-9])


@pytest.mark.parametrize("filler", [b"\n", b"#\n", b",,\n"])
def test_blank_lines_and_comments_count_towards_the_limit_of_lines(tmp_path, monkeypatch, filler):
    monkeypatch.setattr(limits, "LINES", 100)
    path = tmp_path / "rows.bed"
    path.write_bytes(filler * 100)
    TextFile(str(path)).check_size()
    path.write_bytes(filler * 101)
    with pytest.raises(InputError, match="limit of 100 lines"):
        TextFile(str(path)).check_size()


def gzipped(content, name, time, level):
    with gzip.GzipFile(name, "wb", level, saved := io.BytesIO(), time) as file:
        file.write(content)
    return saved.getvalue()


@pytest.mark.parametrize("padding, level", [(0, 9), (4_500_000, 0)], ids=["small", "large"])
def test_a_file_that_is_gzipped_again_is_the_same_input(tmp_path, padding, level):
    fasta = write_fasta(tmp_path / "g.fa", {"chr1": random_bases(200)})
    rows = tmp_path / "rows.bed.gz"

    def fingerprint(row, *how):
        rows.write_bytes(gzipped(row + (b"#" * 999 + b"\n") * (padding // 1000), *how))
        return plan(fasta=fasta, intervals=rows, length=8, **NO_SPLITS).manifest.fingerprint

    first = fingerprint(b"chr1\t10\t20\n", "", 1, 0)
    assert fingerprint(b"chr1\t10\t20\n", "tonight.bed", 86_400, level) == first
    assert fingerprint(b"chr1\t10\t21\n", "", 1, 0) != first


def test_a_dataset_that_knows_a_gzip_file_by_its_bytes_validates(tmp_path, cli):
    fasta, out = tmp_path / "g.fa.gz", tmp_path / "out"
    fasta.write_bytes(gzip.compress(b">chr1\n" + random_bases(200).encode()))
    build(fasta=fasta, out=out, length=50, **NO_SPLITS)
    stored = manifest(out)
    stored["inputs"]["fasta"]["hash"] = f"xxh128:{xxhash.xxh3_128_hexdigest(fasta.read_bytes())}"
    (out / "manifest.json").write_text(json.dumps(stored))
    assert cli("validate", out, "--deep").status == 0
