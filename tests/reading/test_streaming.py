import gc
import json
import re
import shutil
import subprocess
import sys
import threading
import time
import tracemalloc
import zlib
from pathlib import Path

import psutil
import pytest
from helpers import NO_SPLITS, build, manifest, random_bases, write_fasta

import genobeam


def two_shards(folder, records):
    """Each of `records` records, which take 256 KiB each once inflated."""
    fasta = write_fasta(folder / "g.fa", {"c": random_bases(16384 + 2 * records - 1)})
    options = {"length": 16384, "stride": 1, "encoding": "float32", "records_per_shard": records}
    return build(fasta=fasta, out=folder / "out", **options, **NO_SPLITS)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return two_shards(tmp_path_factory.mktemp("large"), 256)


@pytest.fixture(scope="module")
def largest(tmp_path_factory):
    """Its shards inflate to 160 MiB each."""
    return two_shards(tmp_path_factory.mktemp("largest"), 640)


def records_of(shard):
    """The framed records of a ZLIB shard."""
    data, frames = zlib.decompress(shard), []
    while data:
        size = 16 + int.from_bytes(data[:8], "little")
        frames.append(data[:size])
        data = data[size:]
    return frames


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "missing": (lambda shard: None, "is missing"),
    "empty": (lambda shard: b"", "cut short"),
    "cut": (lambda shard: shard[: len(shard) // 2], "cut short"),
    "no trailer": (lambda shard: shard[:-4], "cut short"),
    "trailer": (lambda shard: flipped(shard, len(shard) - 1), "compressed data is damaged"),
    "a base": (lambda s: zlib.compress(flipped(zlib.decompress(s), 200)), "fails its checksum"),
    "a length": (lambda s: zlib.compress(flipped(zlib.decompress(s), 0)), "length is damaged"),
    "short": (lambda s: zlib.compress(b"".join(records_of(s)[1:])), "records, not"),
    "long": (lambda s: zlib.compress(b"".join(records_of(s) * 2)), "has more than its"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_shard_is_named_even_if_its_size_is_as_listed(toy, tmp_path, reader, kind):
    folder = Path(shutil.copytree(toy.dataset.path, tmp_path / "copy"))
    shard, (spoil, message) = folder / "tfrecords/train-1.tfr", DAMAGE[kind]
    content, listed = spoil(shard.read_bytes()), manifest(folder)
    shard.unlink()
    if content is not None:
        listed["shards"][1]["size"] = shard.write_bytes(content)
        (folder / "manifest.json").write_text(json.dumps(listed))
    expected = genobeam.ValidationError
    if reader == "tensorflow":
        expected = pytest.importorskip("tensorflow").errors.OpError
    with pytest.raises(expected, match=f"{re.escape(str(shard))} .*{message}"):
        list(getattr(genobeam.open_dataset(folder), reader)("train", batch_size=4))


def test_a_shard_of_the_wrong_size_gives_no_record(toy, tmp_path):
    folder = Path(shutil.copytree(toy.dataset.path, tmp_path / "copy"))
    shutil.copy(folder / "tfrecords/train-2.tfr", folder / "tfrecords/train-0.tfr")
    with pytest.raises(genobeam.ValidationError, match=r"train-0\.tfr has .* bytes, not"):
        next(iter(genobeam.open_dataset(folder).numpy("train")))


WAYS = {
    "stream": lambda dataset: next(iter(dataset.numpy("train"))),
    "shuffle": lambda dataset: list(dataset.numpy("train", shuffle=True, shuffle_buffer=2)),
    "position": lambda dataset: dataset.records("train")[0],
    "native": lambda dataset: dataset.tensorflow("train", native=True),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("length", [10, 5000])
def test_a_shard_of_the_right_size_from_another_build_gives_no_record(tmp_path, length, way):
    for seed in (0, 1):
        fasta = write_fasta(tmp_path / f"{seed}.fa", {"c": random_bases(4 * length, seed)})
        build(fasta=fasta, length=length, compression="none", out=tmp_path / str(seed), **NO_SPLITS)
    ours, theirs = (tmp_path / f"{seed}/tfrecords/train-0.tfr" for seed in (0, 1))
    assert ours.stat().st_size == theirs.stat().st_size
    shutil.copy(theirs, ours)
    with pytest.raises(genobeam.ValidationError, match=r"train-0\.tfr .* not the file that"):
        WAYS[way](genobeam.open_dataset(tmp_path / "0"))


@pytest.mark.parametrize("way", ["stream", "shuffle", "position"])
@pytest.mark.parametrize("name", ["sequence/c.{}.0", "target/c.{}.0.0", "label/c.{}"])
def test_a_zarr_file_in_the_place_of_another_gives_no_record(toy, tmp_path, name, way):
    pytest.importorskip("zarr")
    folder = Path(shutil.copytree(toy.make("zarr", format="zarr").path, tmp_path / "copy"))
    ours, theirs = (folder / "examples/train.zarr" / name.format(number) for number in (0, 1))
    shutil.copy(theirs, ours)
    with pytest.raises(genobeam.ValidationError, match=re.escape(str(ours))):
        WAYS[way](genobeam.open_dataset(folder))


@pytest.mark.parametrize("reader", ["numpy", "torch"], indirect=True)
def test_reading_loads_neither_tensorflow_nor_beam(toy, reader):
    script = (
        "import sys, genobeam\n"
        "records = getattr(genobeam.open_dataset(sys.argv[1]), sys.argv[2])('train')\n"
        "print(len(list(records)), {'tensorflow', 'apache_beam'} & set(sys.modules))\n"
        "unfinished = iter(records)\n"
        "next(unfinished)\n"
    )
    command = [sys.executable, "-c", script, toy.dataset.path, reader]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "23 set()\n"), done.stderr


def test_python_exits_while_tensorflow_is_still_prefetching(large):
    script = (
        "import sys, genobeam\n"
        "dataset = genobeam.open_dataset(sys.argv[1])\n"
        "batches = dataset.tensorflow('train', batch_size=64, repeat=True)\n"
        "unfinished = iter(batches.prefetch(4))\n"
        "print(next(unfinished)['sequence'].shape)\n"
    )
    command = [sys.executable, "-c", script, large.path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert (done.returncode, done.stdout) == (0, "(64, 16384, 4)\n"), done.stderr


def test_a_missing_torch_is_explained(toy, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "genobeam.reading.torch_reader", raising=False)
    with pytest.raises(genobeam.InputError, match="needs the 'torch' extra"):
        toy.dataset.torch("train")


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "shuffle_buffer": 8}])
def test_memory_stays_well_below_one_shard(largest, options):
    tracemalloc.start()
    try:
        batches = largest.numpy("train", batch_size=2, **options)
        count = sum(len(batch["start"]) for batch in batches)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 1280
    assert peak < 80 << 20


def test_an_abandoned_pass_leaves_no_thread_and_no_open_shard(large, reader):
    before = set(threading.enumerate())

    def held():
        threads = [t for t in set(threading.enumerate()) - before if "genobeam" in t.name]
        return threads + [f for f in psutil.Process().open_files() if large.path in f.path]

    unfinished = iter(getattr(large, reader)("train", batch_size=2, repeat=True))
    next(unfinished)
    assert held()
    del unfinished
    gc.collect()
    deadline = time.monotonic() + 60
    while held() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert held() == []
