"""Describes a dataset that Basenji or baskerville wrote, which has no manifest."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from genobeam import storage
from genobeam.core.notes import Notes
from genobeam.dataset import baskerville, coordinates, layout, linked
from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.errors import InputError, ValidationError
from genobeam.records import example, tfrecord
from genobeam.records.compression import Compression
from genobeam.records.schema import Schema, StoredFeature
from genobeam.tracks.table import read_targets
from genobeam.tracks.transforms import TrackSpec
from genobeam.windows.splits import split_order

COMMAND = "basenji"
_EMPTY_BYTES = 32  # no compressed stream this short holds a record


class _Statistics(BaseModel, extra="allow"):
    seq_length: PositiveInt
    target_length: NonNegativeInt = 0
    num_targets: NonNegativeInt = 0
    pool_width: PositiveInt | None = None
    crop_bp: NonNegativeInt = 0
    seq_1hot: bool = False

    @property
    def counts(self) -> dict[str, object]:
        extra = (self.model_extra or {}).items()
        return {key.removesuffix("_seqs"): n for key, n in extra if key.endswith("_seqs")}


def marks(folder: str) -> list[str]:
    """The files that differ once the dataset has been made anew."""
    paths = [storage.join(folder, n) for n in (layout.STATISTICS, layout.SEQUENCES, layout.TARGETS)]
    if origin := linked.origin(folder):
        paths.append(storage.join(origin, layout.MANIFEST))
    return paths


def describe(folder: str) -> Manifest:
    """A manifest with the true counts. Its warnings say what the dataset states wrongly."""
    stated, notes = _statistics(folder), Notes()
    container: Literal["tfrecord", "zarr"]
    compression: Compression | Literal["zstd"]
    if groups := baskerville.splits(folder):
        if {"chrom", "strand"} & baskerville.array_names(folder, groups[0]):
            raise lost_manifest(folder)
        container, compression, schema = "zarr", "zstd", _schema(stated, "index", has_mask=False)
        shards = list(baskerville.shards(folder, schema, notes))
    else:
        if not (stated.num_targets and stated.target_length and stated.pool_width):
            raise _not_basenjis(folder)
        files = _shard_files(folder, notes)
        if origin := linked.origin(folder):
            manifest = linked.describe(folder, origin, files, stated.counts)
            return manifest.model_copy(update={"command": COMMAND, "format": 0})
        first = storage.join(folder, next(iter(files.values()))[0].file)
        container, compression = "tfrecord", tfrecord.sniff(first)
        schema = _schema_of_records(folder, first, stated, notes)
        shards = list(_counted(folder, files, stated.counts, compression))
    splits = Counter[str]()
    for shard in shards:
        splits[shard.split] += shard.records
    for split, claimed in stated.counts.items():
        if claimed != (count := splits.get(split, 0)):
            notes.warn(
                f"{layout.STATISTICS} gives {split}_seqs as {claimed}, but there are {count:,}."
            )
    return Manifest(
        format=0,
        command=COMMAND,
        fingerprint="",
        options={},
        inputs={},
        record_schema=schema,
        container=container,
        compression=compression,
        splits=dict(splits),
        shuffled=True,
        random_n=schema.encoding != "index",
        shards=shards,
        tracks=_tracks(folder, stated.num_targets, notes),
        warnings=notes.warnings,
    )


def lost_manifest(folder: str) -> ValidationError:
    return ValidationError(
        f"{storage.join(folder, layout.MANIFEST)} is missing. genobeam wrote this dataset, and "
        "without that file cannot tell whether it is whole. Restore it, or build in another folder."
    )


def _statistics(folder: str) -> _Statistics:
    content = storage.read(storage.join(folder, layout.STATISTICS))
    try:
        return _Statistics.model_validate(json.loads(content))
    except ValueError:
        raise _not_basenjis(folder) from None


def _not_basenjis(folder: str) -> InputError:
    return InputError(
        f"{folder} is not a finished dataset: it has no {layout.MANIFEST}, and "
        f"{layout.STATISTICS} does not describe a Basenji dataset with targets."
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
        for before, after in pairwise(range(len(shards))):
            if numbers[before] == numbers[after]:
                raise InputError(
                    f"{folder}: {shards[before].file} and {shards[after].file} have the same "
                    "number. Give each species a dataset folder of its own."
                )
        if missing := sorted(set(range(len(numbers))).difference(numbers)):
            path = storage.join(folder, layout.shard_file(split, missing[0]))
            raise ValidationError(f"{path} is missing.")
        files[split] = list(shards)
        for shard in shards:  # setup_folds.py puts each fold's last one in the middle of train
            if 0 < shard.size < _EMPTY_BYTES and not _count(storage.join(folder, shard.file), None):
                files[split].remove(shard)
                notes.warn(f"{shard.file} is an empty shard.")
    if not (files := {split: shards for split, shards in files.items() if shards}):
        raise InputError(f"{folder} has no records in {layout.SHARDS}/.")
    return files


def _counted(
    folder: str,
    files: dict[str, list[ShardInfo]],
    claimed: dict[str, object],
    compression: Compression,
) -> Iterator[ShardInfo]:
    """Shards with their counts, which must agree with sequences.bed where there is one."""
    spans = coordinates.read_spans(folder)
    if absent := sorted((spans or {}).keys() - files.keys()):
        path = storage.join(folder, layout.shard_file(absent[0], 0))
        raise ValidationError(f"{path} is missing.")
    for split, shards in files.items():
        paths = [storage.join(folder, shard.file) for shard in shards]
        rows = len(spans[split]["start"]) if spans and split in spans else 0
        expected = claimed.get(split) if spans is None else rows
        counts = _counts(paths, [shard.size for shard in shards], compression, expected)
        if spans is not None and sum(counts) != rows:
            suspect = next(
                (p for p, n in zip(paths, counts, strict=True) if n < max(counts)), paths[-1]
            )
            hint = ""
            if sum(counts) < rows:
                hint = f" {suspect} may be short, or the shard after it missing."
            raise ValidationError(
                f"{folder}: {split} has {sum(counts):,} records, but {rows:,} rows in "
                f"{layout.SEQUENCES}.{hint}"
            )
        for shard, count in zip(shards, counts, strict=True):
            yield shard.model_copy(update={"records": count})


def _counts(
    paths: list[str], sizes: list[int], compression: Compression, expected: object
) -> list[int]:
    """The records of each shard of a split. Reading them all would take long.

    Basenji fills every shard of a fold but the last alike. So where the largest file and each
    fold's last account for the expected total, the others are not read now: none has more records
    than a full shard, and so none can have fewer.
    """
    largest = paths[sizes.index(max(sizes))]
    lasts = {linked.fold_of(path): path for path in paths}.values()
    known = {path: _count(path, compression) for path in dict.fromkeys([paths[0], largest, *lasts])}
    counts = [known.get(path, max(known.values())) for path in paths]
    if sum(counts) == expected:
        return counts
    return [known[path] if path in known else _count(path, compression) for path in paths]


def _count(path: str, compression: Compression | None) -> int:
    return sum(1 for _ in tfrecord.read(path, compression))


def _feature_sizes(path: str) -> dict[str, int]:
    """The bytes of each feature of a shard's first record."""
    with closing(tfrecord.read(path)) as records:
        if (data := next(records, None)) is None:
            raise ValidationError(f"{path} has no records.")
    try:
        spans = example.spans(data).items()
        return {name: sum(span.stop - span.start for span in each) for name, each in spans}
    except ValueError as error:
        raise ValidationError(f"{path}, record 0: {error}.") from None


def _schema_of_records(folder: str, path: str, stated: _Statistics, notes: Notes) -> Schema:
    """What a shard's first record holds, which must be what is stated."""
    sizes = _feature_sizes(path)
    if {"chrom", "strand"} & sizes.keys():  # only genobeam stores coordinates
        raise lost_manifest(folder)
    encoding = "index" if sizes.get("sequence") == stated.seq_length else "uint8"
    if stated.seq_1hot != (encoding == "index"):
        notes.warn(f"{layout.STATISTICS} has the wrong seq_1hot for its {encoding} records.")
    schema = _schema(stated, encoding, has_mask="umap" in sizes)
    for name, feature in schema.features.items():
        if sizes.get(name) != feature.size:
            hint = " A track may have failed when it was built." if name == "target" else ""
            raise ValidationError(
                f"{path}: {name} has {sizes.get(name, 0):,} bytes, but {layout.STATISTICS} calls "
                f"for {feature.dtype} {feature.shape}.{hint}"
            )
    return schema


def _schema(stated: _Statistics, encoding: str, has_mask: bool) -> Schema:
    length, bins, crop = stated.seq_length, stated.target_length, stated.crop_bp
    features = {"sequence": StoredFeature.of_sequence(encoding, length)}
    if stated.num_targets:
        features["target"] = StoredFeature.of_tracks(bins, stated.num_targets)
        crop = max(length - bins * (stated.pool_width or 1), 0) // 2
    if has_mask:
        features["umap"] = StoredFeature.of_mask(bins)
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
