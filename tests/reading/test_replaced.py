"""A dataset that is replaced while it is open."""

import gc
import multiprocessing
import os
import pickle
import shutil
from pathlib import Path

import psutil
import pytest
from helpers import build, random_bases, write_fasta, write_rows

import genobeam
from genobeam import ValidationError
from genobeam.dataset import layout
from genobeam.dataset.stored import StoredDataset

REPLACED = "was replaced or removed after it was opened"


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two datasets whose shards have the same names and sizes, with train and test exchanged."""
    folder = tmp_path_factory.mktemp("versions")
    fasta = write_fasta(folder / "genome.fa", {"chr1": random_bases(820_000)})
    options = {"length": 20_000, "compression": "none", "encoding": "float32"}
    for name, splits in (("old", ["train", "test"]), ("new", ["test", "train"])):
        rows = [("chr1", 20_000 * n, 20_000 * (n + 1), splits[n // 20]) for n in range(1, 40)]
        bed = write_rows(folder / f"{name}.bed", [*rows, ("chr1", 800_000, 820_000, splits[0])])
        build(fasta=fasta, intervals=bed, out=folder / name, records_per_shard=10, **options)
    return folder


@pytest.fixture
def folder(versions, tmp_path):
    return Path(shutil.copytree(versions / "old", tmp_path / "dataset"))


def replace(folder, versions):
    (folder / "manifest.json").unlink()
    shutil.copytree(versions / "new", folder, dirs_exist_ok=True)


def test_every_reader_says_that_the_dataset_was_replaced(folder, versions, reader):
    records = getattr(genobeam.open_dataset(folder), reader)("train")
    replace(folder, versions)
    expected = ValidationError
    if reader == "tensorflow":
        expected = pytest.importorskip("tensorflow").errors.OpError
    with pytest.raises(expected, match=REPLACED):
        next(iter(records))


def test_a_shard_that_changes_in_mid_pass_gives_no_new_record(folder, versions):
    dataset = StoredDataset.open(str(folder))
    records = dataset.stream_packed(dataset.segments(dataset.numbers("train"))[0])
    next(records)
    replace(folder, versions)
    with pytest.raises(ValidationError, match=REPLACED):
        next(records)


def test_side_files_are_not_taken_from_the_new_dataset(folder, versions):
    dataset = StoredDataset.open(str(folder))
    replace(folder, versions)
    with pytest.raises(ValidationError, match=REPLACED):
        dataset.side_file("dropped.tsv")
    with pytest.raises(ValidationError, match=REPLACED):
        dataset.coordinates  # noqa: B018


def test_a_removed_dataset_is_not_called_damaged(folder):
    dataset = genobeam.open_dataset(folder)
    shutil.rmtree(folder)
    with pytest.raises(ValidationError, match=REPLACED):
        next(iter(dataset.numpy("train")))


def test_a_dataset_that_was_only_touched_or_restored_is_still_read(folder, versions):
    records = pickle.loads(pickle.dumps(genobeam.open_dataset(folder).numpy("train")))
    shutil.rmtree(folder)
    shutil.copytree(versions / "old", folder)
    os.utime(folder / "manifest.json")
    assert sum(1 for _ in records) == 20


def open_below(folder):
    return [each for each in psutil.Process().open_files() if each.path.startswith(str(folder))]


@pytest.fixture
def records(folder, monkeypatch):
    """Has read from each of its two shards, and will not look at the manifest unprompted."""
    monkeypatch.setattr(layout, "_SECONDS_BETWEEN_LOOKS", 1000)
    records = genobeam.open_dataset(folder).records("train")
    records[0], records[10]
    return records


def test_a_record_costs_no_call_that_names_a_file(records, monkeypatch):
    expected = [record["start"] for record in records]
    with monkeypatch.context() as patch:
        for name in ("os.stat", "os.open", "builtins.open"):
            patch.setattr(name, None)
        found = [records[at]["start"] for at in range(20)]
    assert found == expected


def test_a_stream_does_not_look_at_the_manifest_for_each_record(tmp_path, monkeypatch):
    fasta = write_fasta(tmp_path / "genome.fa", {"chr1": random_bases(20_000)})
    build(fasta=fasta, out=tmp_path / "out", length=20, valid=0, test=0)
    looks = []
    monkeypatch.setattr(layout, "_SECONDS_BETWEEN_LOOKS", 1000)
    monkeypatch.setattr(os, "stat", lambda path, stat=os.stat: looks.append(path) or stat(path))
    batches = genobeam.open_dataset(tmp_path / "out").numpy("train", batch_size=1)
    assert sum(1 for _ in batches) == 1000
    assert 0 < sum(str(path).endswith("manifest.json") for path in looks) < 20


@pytest.mark.parametrize("how", ["written over", "removed first"])
def test_open_files_do_not_hide_a_replacement(records, folder, versions, how):
    copy = pickle.loads(pickle.dumps(records))
    if how == "removed first":
        shutil.rmtree(folder / "tfrecords")
    replace(folder, versions)
    for each in (records, copy, records):
        with pytest.raises(ValidationError, match=REPLACED):
            each[1]


def test_a_restored_dataset_is_read_from_its_new_files(records, folder, versions):
    expected = records[1]["start"]
    shutil.rmtree(folder)
    shutil.copytree(versions / "old", folder)
    assert records[1]["start"] == expected


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_reads_and_notices_a_replacement(records, folder, versions):
    def work():
        assert records[11]["start"] == expected
        replace(folder, versions)
        with pytest.raises(ValidationError, match=REPLACED):
            records[11]

    expected = records[11]["start"]
    (worker := multiprocessing.get_context("fork").Process(target=work)).start()
    worker.join()
    assert worker.exitcode == 0


def test_only_so_many_files_stay_open_and_only_while_they_are_needed(folder, monkeypatch):
    gc.collect()
    monkeypatch.setattr(layout, "_MOST_OPEN_FILES", len(layout._KEPT_OPEN) + 3)
    readers = [genobeam.open_dataset(folder).records(["train", "test"]) for _ in range(2)]
    assert [len({record["start"] for record in each}) for each in readers] == [40, 40]
    assert len(open_below(folder)) == 3
    del readers
    gc.collect()
    assert not open_below(folder)
