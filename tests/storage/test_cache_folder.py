import gzip
import os

import pytest
import xxhash
from helpers import NO_SPLITS, build, fasta_text, random_bases, write_bigwig, write_targets

from genobeam import limits
from genobeam.errors import InputError
from genobeam.inputs import files

MD5 = "0123456789abcdef" * 2
USERS = [
    "mine.txt",
    "genomes/hg38/genome.fa",
    f"genomes/{MD5}/genome.fa",
    "tracks/liver.bw",
    "tracks/drafts/notes.txt",
    f"tracks/{MD5}/liver.json",
    "models/enformer/saved_model.pb",
    f"models/{MD5}/artifacts/saved_model.pb",
    f"hashes/{MD5}",
]


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def job(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(files, "_SETTLED_SECONDS", -1)
    fasta = tmp_path / "g.fa.gz"
    fasta.write_bytes(gzip.compress(fasta_text({"1": random_bases(64)}).encode()))
    write_bigwig(tmp_path / "a.bw", {"1": 64}, [("1", 0, 64, 1)])
    table = write_targets(tmp_path / "t.txt", [{"file": "a.bw", "sum_stat": "sum"}])
    return {"fasta": fasta, "targets": table, "length": 64, "bin": 64, **NO_SPLITS}


def test_clearing_removes_all_that_a_build_wrote_and_nothing_else(job, cache, cli, tmp_path):
    build(**job, out=tmp_path / "out")
    written = dict.fromkeys(("hashes", "genomes", "tracks"), 0)
    for name in files_in(cache):
        written[name.partition("/")[0]] += (cache / name).stat().st_size
    assert all(written.values())
    for name in USERS:
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text("the user's")
    sizes = cli("cache", "--clear", "--json").json["bytes"]
    assert {part: size for part, size in sizes.items() if size} == written
    assert files_in(cache) == sorted(USERS)


def test_clearing_follows_no_link_to_a_users_folder(cache, cli, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/saved_model.pb").write_text("the user's")
    (cache / "models").mkdir(parents=True)
    (cache / "models" / MD5).symlink_to(tmp_path / "model")
    assert cli("cache", "--clear").status == 0
    assert (cache / "models" / MD5 / "saved_model.pb").exists()


def test_large_tracks_with_equal_size_ends_and_age_are_told_apart(job, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SMALL", 16)
    monkeypatch.setattr(files, "_END", 4)  # a bigWig begins and ends with its magic number
    ends = set()
    for name, value in (("a.bw", 2), ("b.bw", 3)):
        path = write_bigwig(tmp_path / name, {"1": 64}, [("1", 0, 64, value)])
        os.truncate(path, os.path.getsize(path) - 4)
        with path.open("ab") as file:
            file.write(bytes(4000 - file.tell()) + path.read_bytes()[:4])
        os.utime(path, (1e9, 1e9))
        ends.add((path.stat().st_size, path.read_bytes()[:4], path.read_bytes()[-4:]))
    assert len(ends) == 1

    def target(**options):
        (record,) = build(**job, **options).numpy("train")
        return record["target"].tolist()

    assert target(out=tmp_path / "out") == [[128]]
    os.replace(tmp_path / "b.bw", tmp_path / "a.bw")
    with pytest.raises(InputError, match="the content of track 0"):
        target(out=tmp_path / "out")
    assert target(out=tmp_path / "other") == [[192]]


def test_a_large_track_is_known_by_the_hash_of_its_ends_that_the_oldest_manifests_have(
    tmp_path, cache
):
    path = tmp_path / "a.bw"
    path.write_bytes(b"x")
    os.truncate(path, 33 << 20)
    ends = b"34603008:x" + bytes((2 << 20) - 1)
    found = files.identify(str(path), ends_suffice=True)
    assert found.has_hash(f"ends-xxh128:{xxhash.xxh3_128_hexdigest(ends)}")
    assert not found.has_hash(f"ends-xxh128:{xxhash.xxh3_128_hexdigest(ends[1:])}")
    assert found.digest == f"xxh128:{xxhash.xxh3_128_hexdigest(path.read_bytes())}"


@pytest.mark.parametrize(
    "limit, content, said",
    [
        ("UNKNOWN_RUN", ">a\nA" + "N" * 60 + "\n>b\n" + "N" * 41, "100 unknown bases in a row"),
        ("ONLY_UNKNOWN", ">a\n" + "N" * 101, "has no A, C, G or T"),
        ("UNKNOWN_STRETCHES", ">a\n" + "AN" * 101, "100 stretches"),
        ("BASES", ">a\n" + "A" * 101, "100 bases"),
        ("COMMENTS", ">a\nA\n" + ";\n" * 101, "100 comment lines"),
        ("WINDOWS", "".join(f">{n}\nA\n" for n in range(101)), "100 records"),
        ("BLANK_BYTES", "\n" * 101, "blank lines"),
    ],
    ids=lambda value: value if value.isupper() and value[0] != ">" else "",
)
def test_a_refused_fasta_leaves_nothing(limit, content, said, job, cache, cli, monkeypatch):
    monkeypatch.setattr(limits, limit, 100)
    monkeypatch.setattr(files, "_SMALL", 16)
    job["fasta"].write_bytes(gzip.compress(content.encode()))
    result = cli("plan", "--fasta", job["fasta"], "--length", 8)
    assert result.status == 2 and said in result.err
    assert files_in(cache) == [] and list(cache.glob("*/*")) == []
