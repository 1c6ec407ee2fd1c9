import gzip
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import xxhash
from helpers import NO_SPLITS, build, fasta_text, random_bases, write_bigwig, write_targets

from genobeam import limits
from genobeam.errors import GenobeamError, InputError
from genobeam.inputs import files
from genobeam.storage import cache as entries

MD5 = "0123456789abcdef" * 2
MARK = "genobeam-entries/CACHEDIR.TAG"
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
    for name in set(files_in(cache)) - {MARK}:
        written[name.split("/")[1]] += (cache / name).stat().st_size
    assert all(written.values())
    for name in USERS:
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text("the user's")
    sizes = cli("cache", "--clear", "--json").json["bytes"]
    assert {part: size for part, size in sizes.items() if size} == written
    assert files_in(cache) == sorted([*USERS, MARK])


def test_clearing_follows_no_link_to_a_users_folder(cache, cli, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/saved_model.pb").write_text("the user's")
    os.makedirs(entries.path("models"))
    os.symlink(tmp_path / "model", entries.path("models", MD5))
    os.symlink(tmp_path / "model", entries.path("genomes"))
    assert cli("cache", "--clear").status == 0
    assert (tmp_path / "model/saved_model.pb").exists()


def test_a_folder_with_our_name_but_not_our_mark_is_left_alone(job, cache, cli):
    (mine := cache / "genobeam-entries/tracks/liver.bw").parent.mkdir(parents=True)
    mine.write_text("the user's")
    for command in (["cache", "--clear"], ["plan", "--fasta", job["fasta"], "--length", 8]):
        result = cli(*command)
        assert result.status == 1 and "has no CACHEDIR.TAG" in result.err
    assert files_in(cache) == ["genobeam-entries/tracks/liver.bw"]


def make(kind, name, size=1000):
    return Path(entries.entry(kind, name, lambda to: Path(to, "file").write_bytes(bytes(size))))


def used_long_ago(*folders):
    for second, folder in enumerate(folders):
        os.utime(folder, (second, second))


def test_threads_that_ask_at_once_make_an_entry_once(cache):
    made = []

    def slowly(folder):
        made.append(time.sleep(0.1))

    with ThreadPoolExecutor(4) as pool:
        found = set(pool.map(lambda _: entries.entry("prepared", "a", slowly), range(4)))
    assert (len(found), len(made)) == (1, 1)


@pytest.mark.parametrize("size", [1000, 5 << 20])
@pytest.mark.parametrize("name", ["file", ".checksums"])
def test_a_damaged_entry_is_made_again(cache, size, name):
    folder = make("prepared", "a", size)
    time.sleep(0.02)
    with (folder / name).open("r+b") as file:
        file.write(b"x")
    assert make("prepared", "a", size + 1) == folder
    assert (folder / "file").read_bytes() == bytes(size + 1)


def test_a_large_value_that_changes_unseen_by_its_size_and_time_is_made_again(cache):
    value = bytes(5 << 20)
    entries.content("indexes", "a", lambda: value)
    [file] = cache.glob("*/indexes/*")
    before = file.stat()
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert entries.content("indexes", "a", lambda: value) == value
    assert entries.content("indexes", "a", lambda: b"not asked") == value


def test_a_value_in_one_file_is_evicted_like_a_folder(cache, monkeypatch):
    for kind in ("headers", "indexes"):
        entries.content(kind, "a", lambda: bytes(1000))
    used_long_ago(*(values := sorted(cache.glob("*/*/*"))))
    entries.content("headers", "a", pytest.fail)
    monkeypatch.setenv("GENOBEAM_CACHE_GB", "1.5e-6")
    entries.trim()
    assert list(cache.glob("*/*/*")) == values[:1]


def test_a_value_is_still_given_if_the_cache_cannot_be_written(cache):
    cache.write_text("a file, where a folder should be")
    assert entries.content("hashes", "a", lambda: b"value") == b"value"
    with pytest.raises(GenobeamError, match="The cache cannot be written"):
        make("genomes", "a")


def test_one_limit_evicts_the_least_recently_used_of_any_kind(cache, monkeypatch):
    folders = [make(kind, "a") for kind in ("genomes", "prepared", "models", "indexes")]
    small = make("indexes", "small", 10)
    used_long_ago(small, *folders)
    make("genomes", "a")
    monkeypatch.setenv("GENOBEAM_CACHE_GB", "3.5e-6")
    entries.trim()
    assert [folder.exists() for folder in folders] == [True, False, True, True]
    entries.trim(reserve=1000)
    assert [folder.exists() for folder in folders] == [True, False, False, True]
    assert small.exists()


def test_nothing_that_was_used_during_a_running_job_is_evicted(cache, monkeypatch):
    monkeypatch.setenv("GENOBEAM_CACHE_GB", "0")
    idle, used, bins = make("genomes", "a"), make("genomes", "b"), Path(entries.path("tracks", MD5))
    bins.mkdir(parents=True)
    (bins / "0.f16").write_bytes(b"bins")
    used_long_ago(idle, used, bins)
    with entries.in_use():
        make("genomes", "b")
        entries.keep(str(bins))
        new = make("prepared", "c")
        entries.trim()
        assert [each.exists() for each in (idle, used, bins, new)] == [False, True, True, True]
    entries.trim()
    assert files_in(cache) == [MARK]


def test_a_killed_job_protects_nothing_and_its_drafts_go_but_a_live_ones_stay(cache, monkeypatch):
    monkeypatch.setenv("GENOBEAM_CACHE_GB", "0")
    killed = (
        "import os; from genobeam.storage import cache\n"
        "with cache.in_use(): cache.entry('prepared', 'dead', lambda folder: os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", killed]).returncode == 9
    assert len(list(cache.rglob("*.draft"))) == 2
    later = make("genomes", "a")

    def trimmed_meanwhile(folder):
        entries.trim()
        assert list(cache.rglob("*.draft")) == [Path(folder)]

    entries.entry("prepared", "live", trimmed_meanwhile)
    assert not later.exists()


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
    assert files_in(cache) == [MARK] and list(cache.glob("*/*/*")) == []


def test_trimming_spares_a_users_files_in_a_folder_that_a_kind_links_to(tmp_path, monkeypatch):
    monkeypatch.setenv("GENOBEAM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GENOBEAM_CACHE_GB", "0")
    (tmp_path / "disk").mkdir()
    (tmp_path / "disk" / "thesis").write_text("mine")
    os.symlink(tmp_path / "disk", entries.path("prepared"))
    entries.content("prepared", 1, lambda: b"ours")
    entries.trim()
    assert os.listdir(tmp_path / "disk") == ["thesis"]


def test_a_job_deletes_the_mark_of_a_killed_job_and_not_that_of_a_running_one(cache):
    with entries.in_use():
        (running,) = cache.rglob("*.draft")
        killed = running.with_stem("0" * 32)
        killed.mkdir()
        with entries.in_use():
            assert running.exists() and not killed.exists()
