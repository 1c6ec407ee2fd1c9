"""Describes a dataset that Basenji or baskerville wrote, which has no manifest."""

import json
from collections.abc import Iterator
from contextlib import closing

import pydantic
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from genobeam import storage
from genobeam.dataset import coordinates, layout
from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.errors import InputError, ValidationError
from genobeam.notes import Notes
from genobeam.records import example, tfrecord
from genobeam.records.compression import Compression
from genobeam.records.schema import Feature, Schema
from genobeam.tracks.table import read_targets
from genobeam.tracks.transforms import TrackSpec
from genobeam.windows.splits import split_order

COMMAND = "basenji"
_EMPTY_BYTES = 32  # no compressed stream this short holds a record


class _Statistics(BaseModel, extra="allow"):
    seq_length: PositiveInt
    target_length: PositiveInt
    num_targets: PositiveInt
    pool_width: PositiveInt
    seq_1hot: bool = False
    crop_bp: NonNegativeInt = 0


def describe(folder: str) -> Manifest:
    """A manifest with the true counts. Its warnings say what the dataset states wrongly."""
    path, notes = storage.join(folder, layout.STATISTICS), Notes()
    try:
        stated = _Statistics.model_validate(json.loads(storage.read(path)))
    except (ValueError, pydantic.ValidationError):
        raise InputError(
            f"{folder} is not a finished dataset: it has no {layout.MANIFEST}, and "
            f"{layout.STATISTICS} does not describe a Basenji dataset with targets."
        ) from None
    files, spans = _shard_files(folder, notes), coordinates.read_spans(folder)
    first = storage.join(folder, next(iter(files.values()))[0].file)
    compression = tfrecord.sniff(first)
    listed = {split: len(rows["start"]) for split, rows in spans.items()} if spans else None
    shards = list(_counted(folder, files, listed, compression))
    splits = {split: sum(s.records for s in shards if s.split == split) for split in files}
    for key, claimed in (stated.model_extra or {}).items():
        if key.endswith("_seqs") and claimed != (count := splits.get(key[:-5], 0)):
            notes.warn(f"{layout.STATISTICS} gives {key} as {claimed}, but there are {count:,}.")
    schema = _schema(first, compression, stated, notes)
    return Manifest(
        format=0,
        command=COMMAND,
        fingerprint="",
        options={},
        inputs={},
        record_schema=schema,
        compression=compression,
        splits=splits,
        shards=shards,
        tracks=_tracks(folder, stated.num_targets, notes),
        warnings=notes.warnings,
    )


def _shard_files(folder: str, notes: Notes) -> dict[str, list[ShardInfo]]:
    numbered: dict[str, list[tuple[int, ShardInfo]]] = {}
    for name, size in storage.listing(storage.join(folder, layout.SHARDS)).items():
        if match := layout.SHARD_NAME.fullmatch(name):
            file = f"{layout.SHARDS}/{name}"
            info = ShardInfo(file=file, size=size, sha256=None, split=match[1], records=0)
            numbered.setdefault(match[1], []).append((int(match[2]), info))
    files = {}
    for split in sorted(numbered, key=split_order):
        numbers, shards = zip(*sorted(numbered[split], key=lambda pair: pair[0]), strict=True)
        if missing := sorted(set(range(len(numbers))).difference(numbers)):
            path = storage.join(folder, layout.shard_file(split, missing[0]))
            raise ValidationError(f"{path} is missing.")
        files[split] = list(shards)
        last = storage.join(folder, shards[-1].file)
        if 0 < shards[-1].size < _EMPTY_BYTES and not _count(last, None):
            notes.warn(f"{files[split].pop().file} is an empty shard.")
    if not (files := {split: shards for split, shards in files.items() if shards}):
        raise InputError(f"{folder} has no records in {layout.SHARDS}/.")
    return files


def _counted(
    folder: str,
    files: dict[str, list[ShardInfo]],
    listed: dict[str, int] | None,
    compression: Compression,
) -> Iterator[ShardInfo]:
    """Shards with their counts. Reading them all would take long, and is seldom needed.

    Basenji fills every shard of a split but the last alike. So one shard's count and the rows of
    sequences.bed give all the others, and a reader finds out if one is untrue.
    """
    for split in (listed or {}).keys() - files.keys():
        raise ValidationError(f"{storage.join(folder, layout.shard_file(split, 0))} is missing.")
    for split, shards in files.items():
        paths = [storage.join(folder, shard.file) for shard in shards]
        counts = [_count(paths[0], compression)] * len(shards)
        if listed is None:
            counts[-1] = _count(paths[-1], compression)
        elif len(shards) > 1:
            counts[-1] = listed.get(split, 0) - sum(counts[:-1])
        if not 0 < counts[-1] <= counts[0]:
            counts = [_count(path, compression) for path in paths]
        if listed is not None and sum(counts) != listed.get(split, 0):
            suspect = next(
                (p for p, n in zip(paths, counts, strict=True) if n < max(counts)), paths[-1]
            )
            raise ValidationError(
                f"{split} has {sum(counts):,} records, but {listed.get(split, 0):,} rows in "
                f"{layout.SEQUENCES}. {suspect} may be short, or the shard after it missing."
            )
        for shard, count in zip(shards, counts, strict=True):
            yield shard.model_copy(update={"records": count})


def _count(path: str, compression: Compression | None) -> int:
    return sum(1 for _ in tfrecord.read(path, compression))


def _schema(path: str, compression: Compression, stated: _Statistics, notes: Notes) -> Schema:
    try:
        with closing(tfrecord.read(path, compression)) as records:
            sizes = {n: sum(map(len, v)) for n, v in example.values(next(records, b"")).items()}
    except ValueError as error:
        raise ValidationError(f"{path}, record 0: {error}.") from None
    length, bins = stated.seq_length, stated.target_length
    encoding = "index" if sizes.get("sequence") == length else "uint8"
    if stated.seq_1hot != (encoding == "index"):
        notes.warn(f"{layout.STATISTICS} has the wrong seq_1hot for its {encoding} records.")
    features = {
        "sequence": Feature.of_sequence(encoding, length),
        "target": Feature.array("float16", bins, stated.num_targets),
    }
    if "umap" in sizes:
        features["umap"] = Feature.array("bool", bins)
    for name, feature in features.items():
        if sizes.get(name) != feature.size:
            raise ValidationError(
                f"{path}: {name} has {sizes.get(name, 0):,} bytes, but {layout.STATISTICS} calls "
                f"for {feature.dtype} {feature.shape}. A track may have failed when it was built."
            )
    crop = max(length - bins * stated.pool_width, 0) // 2
    return Schema(
        record="Example",
        length=length,
        crop=crop,
        bin=stated.pool_width,
        encoding=encoding,
        features=features,
    )


def _tracks(folder: str, count: int, notes: Notes) -> list[TrackSpec]:
    """From targets.txt. Where that cannot be used, numbered tracks with no `sum_stat`."""
    path = storage.join(folder, layout.TARGETS)
    try:
        tracks = read_targets(path, Notes()).tracks if storage.exists(path) else ()
        if len(tracks) == count:
            return list(tracks)
        notes.warn(f"{layout.TARGETS} lists {len(tracks):,} tracks, but records have {count:,}.")
    except InputError as error:
        notes.warn(" ".join(str(error).split("\n")[:2]))
    return [TrackSpec(identifier=str(n), file="", sum_stat="", strand_pair=n) for n in range(count)]
