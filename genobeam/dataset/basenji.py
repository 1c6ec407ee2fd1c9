"""Describes a dataset that Basenji or baskerville wrote, which has no manifest.

It also reads sequences.bed, which is their file, and which genobeam writes too.
"""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from genobeam import storage
from genobeam.arrays import TEXT, Array, Columns, numbered
from genobeam.dataset import layout
from genobeam.dataset.containers import tfrecord, zarr_groups
from genobeam.dataset.containers.tfrecord import TFRecords
from genobeam.dataset.containers.zarr_groups import ZarrGroups
from genobeam.dataset.manifest import Manifest, ShardInfo, read_manifest
from genobeam.errors import InputError, Notes, ValidationError, some
from genobeam.inputs.text import TextFile
from genobeam.records import batches, example
from genobeam.records.compression import Compression
from genobeam.records.schema import Schema, StoredFeature
from genobeam.tracks.spec import TrackSpec
from genobeam.tracks.table_reader import read_targets
from genobeam.windows.splits import split_order

COMMAND = "basenji"
_EMPTY_BYTES = 32  # no compressed stream this short holds a record
_ZARR_SHARD_BYTES = 128 << 20
_SHARD_NAME = re.compile(r"(\w+)-(?:[0-9]+-)?([0-9]+)\.tfr", re.ASCII)
"""Split and number. Basenji's datasets of several species put the species' number between."""
_ROW = np.dtype([("chrom", object), ("start", "i8"), ("end", "i8"), ("split", object)])
_GROUP_NAME = re.compile(r"(\w+)\.zarr", re.ASCII)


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
    """Returns the files that differ once the dataset has been made anew."""
    paths = [storage.join(folder, n) for n in (layout.STATISTICS, layout.SEQUENCES, layout.TARGETS)]
    if origin := _linked_origin(folder):
        paths.append(storage.join(origin, layout.MANIFEST))
    return paths


def describe(folder: str) -> Manifest:
    """Returns a manifest with the true counts, which warns of what the dataset states wrongly."""
    stated, notes = _statistics(folder), Notes()
    if groups := _zarr_splits(folder):
        if {"chrom", "strand"} & _zarr_arrays(folder, groups[0]):
            raise lost_manifest(folder)
        container, compression = ZarrGroups.name, ZarrGroups.compressions[0]
        schema = _schema(stated, "index", has_mask=False)
        shards = list(_zarr_shards(folder, schema, notes))
    else:
        if not (stated.num_targets and stated.target_length and stated.pool_width):
            raise _not_basenjis(folder)
        files = _shard_files(folder, notes)
        if origin := _linked_origin(folder):
            return _describe_linked(folder, origin, files, stated.counts)
        first = storage.join(folder, next(iter(files.values()))[0].file)
        container, compression = TFRecords.name, (found := tfrecord.sniff(first))
        schema = _schema_of_records(folder, first, stated, notes)
        shards = list(_counted(folder, files, stated.counts, found))
    splits = Counter[str]()
    for shard in shards:
        splits[shard.split] += shard.records
    for split, claimed in stated.counts.items():
        if claimed != (count := splits.get(split, 0)):
            notes.warn(
                "basenji-mismatch",
                f"{layout.STATISTICS} gives {split}_seqs as {claimed}, but there are {count:,}.",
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
        lists_every_file=not groups,
        tracks=_tracks(folder, stated.num_targets, notes),
        warnings=list(notes.warnings),
        warning_codes=list(notes.warnings.values()),
    )


def lost_manifest(folder: str) -> ValidationError:
    """Returns the error for a dataset of genobeam's that only looks like one of Basenji's."""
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


def _missing(folder: str, name: str) -> ValidationError:
    return ValidationError(f"{storage.join(folder, name)} is missing.")


def _not_basenjis(folder: str) -> InputError:
    return InputError(
        f"{folder} is not a finished dataset: it has no {layout.MANIFEST}, and "
        f"{layout.STATISTICS} does not describe a Basenji dataset with targets."
    )


def _shard_files(folder: str, notes: Notes) -> dict[str, list[ShardInfo]]:
    found: dict[str, dict[int, ShardInfo]] = defaultdict(dict)
    for name, size in storage.listing(storage.join(folder, layout.SHARDS)).items():
        if match := _SHARD_NAME.fullmatch(name):
            file, split = f"{layout.SHARDS}/{name}", match[1]
            shard = ShardInfo(file=file, size=size, sha256=None, split=split, records=0)
            if (earlier := found[split].setdefault(int(match[2]), shard)) is not shard:
                raise InputError(
                    f"{folder}: {earlier.file} and {file} have the same number. Give each "
                    "species a dataset folder of its own."
                )
    files: dict[str, list[ShardInfo]] = defaultdict(list)
    for split in sorted(found, key=split_order):
        for number in range(len(found[split])):
            if number not in found[split]:
                raise _missing(folder, tfrecord.shard_file(split, number))
            shard = found[split][number]
            # setup_folds.py puts each fold's last one, which may be empty, in the middle of train.
            if 0 < shard.size < _EMPTY_BYTES and not _count(storage.join(folder, shard.file), None):
                notes.warn("empty-shard", f"{shard.file} is an empty shard.")
            else:
                files[split].append(shard)
    if not files:
        raise InputError(f"{folder} has no records in {layout.SHARDS}/.")
    return files


def _counted(
    folder: str,
    files: dict[str, list[ShardInfo]],
    claimed: dict[str, object],
    compression: Compression,
) -> Iterator[ShardInfo]:
    """Yields the shards with their counts, which must agree with any sequences.bed."""
    spans = read_spans(folder)
    if absent := sorted((spans or {}).keys() - files.keys()):
        raise _missing(folder, tfrecord.shard_file(absent[0], 0))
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
    """Counts the records of each shard of a split, if possible without reading them all.

    Basenji fills every shard of a fold but the last alike. So where the largest file and each
    fold's last account for the expected total, the others are not read now: none has more records
    than a full shard, and so none can have fewer.
    """
    largest = paths[sizes.index(max(sizes))]
    lasts = {_fold_of(path): path for path in paths}.values()
    known = {path: _count(path, compression) for path in dict.fromkeys([paths[0], largest, *lasts])}
    counts = [known.get(path, max(known.values())) for path in paths]
    if sum(counts) == expected:
        return counts
    return [known[path] if path in known else _count(path, compression) for path in paths]


def _count(path: str, compression: Compression | None) -> int:
    return sum(1 for _ in tfrecord.read(path, compression))


def _feature_sizes(path: str) -> dict[str, int]:
    """Returns the bytes of each feature of a shard's first record."""
    with closing(tfrecord.read(path)) as records:
        if (data := next(records, None)) is None:
            raise ValidationError(f"{path} has no records.")
    try:
        spans = example.value_spans(data).items()
        return {name: sum(span.stop - span.start for span in each) for name, each in spans}
    except ValueError as error:
        raise ValidationError(f"{path}, record 0: {error}.") from None


def _schema_of_records(folder: str, path: str, stated: _Statistics, notes: Notes) -> Schema:
    """Returns the schema of a shard's first record, which must be what is stated."""
    sizes = _feature_sizes(path)
    if {"chrom", "strand"} & sizes.keys():  # only genobeam stores coordinates
        raise lost_manifest(folder)
    encoding = "index" if sizes.get("sequence") == stated.seq_length else "uint8"
    if stated.seq_1hot != (encoding == "index"):
        notes.warn(
            "basenji-mismatch",
            f"{layout.STATISTICS} has the wrong seq_1hot for its {encoding} records.",
        )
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
    """Returns the tracks of targets.txt, or failing that numbered tracks with no `sum_stat`."""
    path = storage.join(folder, layout.TARGETS)
    try:
        tracks = read_targets(path, Notes()).tracks if storage.exists(path) else ()
        if len(tracks) == count:
            return list(tracks)
        notes.warn(
            "basenji-mismatch",
            f"{layout.TARGETS} lists {len(tracks):,} tracks, but records have {count:,}.",
        )
    except InputError as error:
        notes.warn("unread-targets-table", " ".join(str(error).split("\n")[:2]))
    return [TrackSpec(identifier=str(n), file="", sum_stat="", strand_pair=n) for n in range(count)]


def _zarr_splits(folder: str) -> list[str]:
    names = map(_GROUP_NAME.fullmatch, storage.listing(storage.join(folder, ZarrGroups.folder)))
    return sorted((match[1] for match in names if match), key=split_order)


def _zarr_arrays(folder: str, split: str) -> set[str]:
    names = storage.listing(storage.join(folder, zarr_groups.group_folder(split)))
    if ".zgroup" in names:
        raise InputError(
            f"{storage.join(folder, zarr_groups.group_folder(split))} is in Zarr format 2. "
            "genobeam reads format 3, which baskerville writes today."
        )
    return {name for name in names if name != "zarr.json" and not name.startswith(".")}


def _zarr_shards(folder: str, schema: Schema, notes: Notes) -> Iterator[ShardInfo]:
    """Yields runs of rows, for readers to shuffle and tasks to share, named by their first file."""
    locate, found = partial(storage.join, folder), _zarr_splits(folder)
    if others := sorted(_zarr_arrays(folder, found[0]) - schema.features.keys()):
        notes.warn(
            "unread-arrays",
            f"These arrays are not read, and convert leaves them out: {some(others)}.",
        )
    for split in found:
        array = zarr_groups.open_array(locate, split, "sequence")
        rows = zarr_groups.rows_in_a_file(array)
        step = max(_ZARR_SHARD_BYTES // schema.fixed_bytes // rows, 1) * rows
        for first in range(0, array.shape[0], step):
            key = array.metadata.encode_chunk_key((first // rows, 0))
            name = f"{zarr_groups.array_folder(split, 'sequence')}/{key}"
            if (about := storage.stat(locate(name))) is None:
                raise _missing(folder, name)
            records = min(step, array.shape[0] - first)
            yield ShardInfo(file=name, size=about.size, sha256=None, split=split, records=records)


def _fold_of(path: str) -> str:
    """Returns the split that a shard was written for, which a link's own name does not tell."""
    return os.path.basename(os.path.realpath(path)).partition("-")[0]


def _linked_origin(folder: str) -> str | None:
    """Returns the dataset that the shards lead to, if genobeam wrote it."""
    if storage.is_remote(folder):
        return None
    shards = storage.join(folder, layout.SHARDS)
    first = min(filter(_SHARD_NAME.fullmatch, storage.listing(shards)), default=None)
    if first is None:
        return None
    found = storage.parent(storage.parent(os.path.realpath(storage.join(shards, first))))
    return found if storage.exists(storage.join(found, layout.MANIFEST)) else None


def _describe_linked(
    folder: str, origin: str, links: dict[str, list[ShardInfo]], claimed: dict[str, object]
) -> Manifest:
    """Returns the manifest of `origin`, with its shards named and split as in `links`."""
    manifest = read_manifest(origin)
    if manifest is None:
        raise _missing(origin, layout.MANIFEST)
    originals = {storage.join(origin, shard.file): shard for shard in manifest.shards}
    shards, splits = [], dict.fromkeys(links, 0)
    for link in (link for split in links.values() for link in split):
        path = storage.join(folder, link.file)
        if (original := originals.get(os.path.realpath(path))) is None:
            raise ValidationError(
                f"{path} does not lead to a shard of {origin}. Run setup_folds.py again."
            )
        renamed = {"file": link.file, "split": link.split, "parts": []}  # its index is not here
        shards.append(original.model_copy(update=renamed))
        splits[link.split] += original.records
    for split, count in claimed.items():
        if count != splits.get(split, 0):
            raise ValidationError(
                f"{folder} should have {count} records in {split}, but its links to {origin} "
                f"give {splits.get(split, 0):,}. Run setup_folds.py again."
            )
    changes = {"shards": shards, "splits": splits, "files": [], "warnings": [], "leakage": []}
    return manifest.model_copy(update=changes | {"folds": {}, "command": COMMAND, "format": 0})


def read_spans(folder: str) -> dict[str, Columns] | None:
    """Reads each split's `chrom`, `start` and `end` from sequences.bed, if that has any rows."""
    path = storage.join(folder, layout.SEQUENCES)
    if not storage.exists(path):
        return None
    parts = [_parse_rows(path, first, lines) for first, lines in TextFile(path).lines()]
    rows = np.concatenate([np.zeros(0, _ROW), *parts])
    columns = {"chrom": rows["chrom"].astype(TEXT), "start": rows["start"], "end": rows["end"]}
    splits, numbers = numbered(rows["split"])
    places = {split: np.flatnonzero(numbers == at) for at, split in enumerate(splits)}
    return {split: batches.take(columns, own) for split, own in places.items()} or None


def _parse_rows(path: str, first: int, lines: list[str]) -> Array:
    """Parses lines of sequences.bed, which are numbered from `first`."""
    if not any(map(str.strip, lines)):
        return np.zeros(0, _ROW)
    with suppress(ValueError):
        rows = np.loadtxt(lines, _ROW, comments=None, usecols=range(4), ndmin=1)
        if np.abs([rows["start"], rows["end"]], dtype=float).max() < 1 << 62:
            return rows
    for number, line in enumerate(lines, first) if len(lines) > 1 else ():
        _parse_rows(path, number, [line])
    raise ValidationError(f"{path}, line {first}: expected a contig, a start, an end and a split.")
