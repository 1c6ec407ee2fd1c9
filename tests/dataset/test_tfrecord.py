"""Records are fetched from the middle of shards, with an index written beside them or found."""

import gzip
import hashlib
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import pytest

from genobeam import ValidationError
from genobeam.dataset.containers import container_of, seek_points
from genobeam.dataset.layout import Files
from genobeam.dataset.manifest import FileInfo, Manifest, ShardInfo
from genobeam.dataset.stored import Segment, StoredDataset
from genobeam.records import batches
from genobeam.records.deflating import compress
from genobeam.records.schema import Schema, StoredFeature

INFLATE = {"zlib": zlib.decompress, "gzip": gzip.decompress, "none": bytes}


def windows(length, count, stride):
    bases = np.random.default_rng(0).integers(4, size=length + count * stride)
    hot = np.eye(4, dtype=np.uint8)[bases]
    return [{"sequence": hot[n * stride :][:length], "start": n * stride} for n in range(count)]


def stored(folder, records, kind="zlib", level=None, recompress=None):
    """A dataset of one shard. With `recompress`, another program wrote it, and no index."""
    length = len(records[0]["sequence"])
    features = {
        "sequence": StoredFeature.of_sequence("uint8", length),
        "start": StoredFeature(type="int64", dtype="int64"),
    }
    manifest = Manifest(
        command="build",
        fingerprint="",
        options={},
        inputs={},
        schema=Schema(record="Example", length=length, encoding="uint8", features=features),
        compression=kind,
        splits={"train": len(records)},
    )
    pieces = list(container_of(manifest).write([batches.of(records)], level))
    contents = [b"".join(data for part, data in pieces if part == n) for n in (0, 1)]
    if recompress:
        contents = [recompress(INFLATE[kind](contents[0]))]
    infos = []
    for name, content in zip(("shard", "index"), contents, strict=False):
        size, sha256 = (folder / name).write_bytes(content), hashlib.sha256(content).hexdigest()
        infos.append(FileInfo(file=name, size=size, sha256=sha256))
    manifest.shards = [
        ShardInfo(**dict(infos[0]), parts=infos[1:], split="train", records=len(records))
    ]
    return StoredDataset(Files(str(folder), []), manifest)


def check_any_order(dataset, records):
    numbers = np.random.default_rng(1).permutation(len(records)).tolist()
    for asked in (numbers, numbers[:3] * 2, [len(records) - 1]):
        batch = dataset.take(asked)
        assert batch["start"].tolist() == [records[n]["start"] for n in asked]
        assert np.array_equal(batch["sequence"], [records[n]["sequence"] for n in asked])
    for start in numbers[:12]:
        starts = [each["start"] for each in dataset.records(range(start, len(records)))]
        assert starts == [record["start"] for record in records[start:]]


SHAPES = [(200, 700, 200), (2114, 70, 2114), (20_000, 9, 20_000), (200, 700, 1)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("kind", "level"), [("zlib", None), ("gzip", None), ("none", None), ("zlib", 1), ("gzip", 3)]
)
def test_blocks_cost_at_most_three_percent_and_give_every_record(tmp_path, shape, kind, level):
    records = windows(*shape)
    check_any_order(stored(tmp_path, records, kind, level), records)
    content = (tmp_path / "shard").read_bytes()
    unbroken = b"".join(compress([INFLATE[kind](content)], kind, level))
    assert len(content) + (tmp_path / "index").stat().st_size <= 1.03 * len(unbroken)


def flushed_often(plain):
    """With deflate blocks that start at every bit of a byte, and some that are stored."""
    stream, parts = zlib.compressobj(1), []
    for at in range(0, len(plain), 9001):
        mode = zlib.Z_SYNC_FLUSH if at % 5 == 0 else zlib.Z_BLOCK
        parts += [stream.compress(plain[at : at + 9001]), stream.flush(mode)]
    return b"".join([*parts, stream.flush()])


@pytest.mark.parametrize("shape", [(200, 3000, 200), (20_000, 30, 20_000), (8, 1, 8)])
@pytest.mark.parametrize(
    ("kind", "recompress"),
    [
        ("zlib", flushed_often),
        ("zlib", lambda plain: b"".join(compress([plain], "zlib"))),
        ("gzip", lambda plain: gzip.compress(plain, 1)),
        ("none", bytes),
    ],
)
def test_a_shard_without_an_index_gets_one_in_the_cache(tmp_path, cache, shape, kind, recompress):
    (folder := tmp_path / "data").mkdir()
    records = windows(*shape)
    check_any_order(stored(folder, records, kind, recompress=recompress), records)
    assert [path.name for path in folder.iterdir()] == ["shard"]
    assert len(list(cache.glob("*/indexes/*/index"))) == 1


def test_an_index_is_made_once_and_again_if_the_cache_is_cleared(tmp_path, cache, cli, monkeypatch):
    records, made, write = windows(200, 700, 200), [], seek_points.write_index
    monkeypatch.setattr(seek_points, "write_index", lambda *given: made.append(write(*given)))
    dataset = stored(tmp_path, records, recompress=flushed_often)
    copies = [StoredDataset(dataset.files, dataset.manifest) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(lambda copy: copy.take_packed([650])[0], copies))) == len(made) == 1
    assert cli("cache", "--clear").status == 0
    assert not list(cache.rglob("index"))
    check_any_order(copies[0], records)


@pytest.mark.parametrize("kind", INFLATE)
def test_damage_is_found_in_its_record_and_spares_what_comes_later(tmp_path, kind):
    records = windows(20_000, 9, 20_000)
    dataset = stored(tmp_path, records, kind)
    content = bytearray((tmp_path / "shard").read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "shard").write_bytes(content)
    with pytest.raises(ValidationError, match="shard cannot be read at record 4"):
        dataset.take([3, 4])
    later = Segment(dataset.manifest.shards[0], 0, 5, 9)
    assert list(chain(*dataset.stream_packed(later))) == dataset.take_packed([5, 6, 7, 8])


def test_a_damaged_index_is_named(tmp_path):
    dataset = stored(tmp_path, windows(200, 50, 200))
    (tmp_path / "index").write_bytes((tmp_path / "index").read_bytes()[16:])
    with pytest.raises(ValidationError, match="index fails its checksum"):
        dataset.take([30])
