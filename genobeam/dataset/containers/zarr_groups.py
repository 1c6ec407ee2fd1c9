"""The Zarr container: a group for each split and an array for each feature, as in baskerville.

An array has one file for each shard, in Zarr's sharding format: chunks of rows, then their index.
So a shard is written by one task, in few files, and one row is read by byte ranges.

The zarr package writes a shard only from an array of all its rows, which can take gigabytes, and it
spends over a millisecond on each array of a record. So chunks are written and fetched here. The
package reads baskerville's arrays, explains damage, and is validation's second route. It is an
extra, and so is imported only where it is used.
"""

import json
import math
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, product
from operator import getitem
from typing import Any, NoReturn

import google_crc32c
import numpy as np

from genobeam import imports, storage
from genobeam.arrays import TEXT, Array, Columns, run_starts
from genobeam.dataset.containers.base import Container
from genobeam.dataset.layout import Files, Locate
from genobeam.dataset.manifest import FileInfo, Manifest, ShardInfo
from genobeam.errors import GenobeamError, InputError, ValidationError, quote
from genobeam.records.batches import Batch, Features
from genobeam.records.batches import rows as records_of
from genobeam.records.batches import split as cut_bytes
from genobeam.records.schema import StoredFeature, widen

_NAME = re.compile(r"(?!__|zarr\.json$)\w[\w.-]*")
_BATCH_BYTES = 4 << 20
_CHUNK_BYTES = 1 << 15
_TEXT_BYTES = 16
_ABSENT = (1 << 64) - 1
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_GROUP = {"node_type": "group", "attributes": {}}
_CRC = {"name": "crc32c"}
_ZSTD = {"level": 3, "checksum": False}
_BLOSC = {"cname": "zstd", "clevel": 5, "shuffle": "bitshuffle", "typesize": 2, "blocksize": 0}


class ZarrGroups(Container):
    """Stores a shard as one file in each array of its split's group."""

    name = "zarr"
    folder, suffix = "examples", ".zarr"
    encoding = "index"
    compressions = ("zstd",)

    def __init__(self, manifest: Manifest) -> None:
        imports.require("zarr", "A Zarr dataset")
        super().__init__(manifest)
        features = manifest.record_schema.features
        self._features = {name: features[name] for name in sorted(features, key="sequence".__ne__)}
        self._readers: dict[str, GroupReader] = {}
        self._arrays: dict[tuple[str, str], ArrayReader] = {}
        self.reads_by_ranges = manifest.shard_records is not None  # which baskerville's lack

    def check(self) -> None:
        if "sequence" not in self._features or self.manifest.record_schema.length is None:
            raise InputError(
                "--format zarr needs records with a sequence of one length. Use --format tfrecord."
            )
        targets = self.manifest.record_schema.targets
        if "target" in targets and len(targets) > 1:
            raise InputError(
                "--format zarr cannot hold 'target' beside named outputs, which make a group of "
                "that name. Give every track an output, or use --format tfrecord."
            )
        if "target" in self._features and "target" not in targets:
            raise InputError(
                "In --format zarr, baskerville takes 'target' for the tracks of a targets table, "
                "and would pass yours over. Rename your feature, or use --format tfrecord."
            )
        for name, feature in self._features.items():
            if not all(feature.shape):
                raise InputError(
                    f"--format zarr cannot store {quote(name)}, whose shape is empty or differs "
                    "between records. Pad it to one shape, or use --format tfrecord."
                )
            if name not in targets and not _NAME.fullmatch(name):
                raise InputError(
                    f"--format zarr cannot name an array {quote(name)}. Use letters, digits, "
                    "dots, hyphens and underscores, or use --format tfrecord."
                )

    def shard_records(self, asked: int | None, fitting: int) -> int:
        """Returns the number asked for, or else a round one, which can be divided into chunks."""
        largest = max(self.manifest.splits.values())
        if asked is not None and asked < largest:
            return asked
        count = largest if asked else min(fitting, largest)
        unit = 1 << max(count.bit_length() - 3, 0)
        return math.ceil(count / unit) * unit

    def shard_files(self, split: str, number: int) -> tuple[str, ...]:
        return tuple(
            f"{array_folder(split, name)}/c.{number}" + ".0" * len(feature.shape)
            for name, feature in self._features.items()
        )

    def side_files(self, totals: Array | None = None) -> dict[str, bytes]:
        means = {} if totals is None else self._means(totals)
        documents: dict[str, Any] = {}
        for split, count in self.manifest.splits.items():
            documents[group_folder(split)] = _GROUP
            for name, writer in self._writers().items():
                if "/" in name:
                    documents[array_folder(split, name.partition("/")[0])] = _GROUP
                attributes = {"mean": means[name]} if name in means else {}
                about = writer.metadata(count) | {"attributes": attributes}
                documents[array_folder(split, name)] = about
        return {
            f"{folder}/zarr.json": json.dumps({"zarr_format": 3} | about, indent=1).encode()
            for folder, about in documents.items()
        }

    def totals(self, batch: Columns) -> Array:
        """Returns each track's sum, for the `mean` that baskerville's specificity metric uses."""
        targets = (widen(batch[name]) for name in self.manifest.record_schema.targets)
        return np.concatenate([[], *(each.sum(axis=(0, 1), dtype=np.float64) for each in targets)])

    def write(self, batches: Iterable[Batch], level: int | None) -> Iterator[tuple[int, bytes]]:
        writers = self._writers()
        for record in chain.from_iterable(map(records_of, batches)):
            for position, (name, writer) in enumerate(writers.items()):
                if chunk := writer.add(record[name]):
                    yield position, chunk
        for position, writer in enumerate(writers.values()):
            yield position, writer.finish()

    def stream(
        self, files: Files, shard: ShardInfo, rows: range, features: Features
    ) -> Generator[Batch, None, None]:
        for some in batch_rows(rows, self.manifest):
            with files.unchanged():
                batch = self.take(files, shard, some, features)
            yield batch

    def take(
        self, files: Files, shard: ShardInfo, rows: Sequence[int], features: Features
    ) -> Batch:
        if shard.split not in self._readers:
            self._readers[shard.split] = GroupReader(files.path, self.manifest, shard.split)
        if self.reads_by_ranges:
            with suppress(ValueError, RuntimeError, FileNotFoundError):
                return {name: self._array(files, shard, name).take(rows) for name in features}
        with files.unchanged():
            columns = self._readers[shard.split].take(shard, rows, features)
        return {name: c.astype(object) if c.dtype == TEXT else c for name, c in columns.items()}

    def unlisted_files(self, files: Files) -> list[str]:
        """Returns the files of baskerville's arrays. Those of only zeros may not exist."""
        if self.manifest.shard_records is not None:
            return []
        names = []
        for split, name in product(self.manifest.splits, self.manifest.record_schema.features):
            array = open_array(files.path, split, name)
            sizes = zip(array.shape, array.shards or array.chunks, strict=True)
            grid = product(*(range(-(-size // chunk)) for size, chunk in sizes))
            keys = ["zarr.json", *map(array.metadata.encode_chunk_key, grid)]
            names += [f"{array_folder(split, name)}/{key}" for key in keys]
        return names

    def _array(self, files: Files, shard: ShardInfo, name: str) -> "ArrayReader":
        if (shard.file, name) not in self._arrays:
            with files.unchanged():
                array = self._readers[shard.split].array(name)
            folder = array_folder(shard.split, name)
            (info,) = (info for info in shard.all_files if storage.parent(info.file) == folder)
            self._arrays[shard.file, name] = ArrayReader(files, info, self._features[name], array)
        return self._arrays[shard.file, name]

    def _means(self, totals: Array) -> dict[str, list[float]]:
        means, records = {}, sum(self.manifest.splits.values())
        for name in self.manifest.record_schema.targets:
            bins, tracks = (size or 0 for size in self._features[name].shape)
            means[name], totals = (totals[:tracks] / (records * bins)).tolist(), totals[tracks:]
        return means

    def _writers(self) -> dict[str, "ArrayWriter"]:
        rows = self.manifest.shard_records or 1
        return {name: ArrayWriter(feature, rows) for name, feature in self._features.items()}


def group_folder(split: str) -> str:
    """Returns the name of a split's group."""
    return f"{ZarrGroups.folder}/{split}{ZarrGroups.suffix}"


def array_folder(split: str, feature: str) -> str:
    """Returns the name of a feature's array in a split's group."""
    return f"{group_folder(split)}/{feature}"


def _is_transposed(feature: StoredFeature) -> bool:
    return feature.channels == "tracks"  # baskerville has tracks before bins


class ArrayWriter:
    """Writes one shard of one array a chunk at a time, so that memory stays flat."""

    def __init__(self, feature: StoredFeature, shard_rows: int) -> None:
        self._feature, self._shard_rows = feature, shard_rows
        self._is_text = feature.dtype == "string"
        self._shape = shape = [size or 0 for size in feature.shape]
        self._row_shape = shape[::-1] if _is_transposed(feature) else shape
        item = _TEXT_BYTES if self._is_text else np.dtype(feature.dtype).itemsize
        most = max(_CHUNK_BYTES // (item * math.prod(shape)), 1)
        self._chunk_rows = next(n for n in range(most, 0, -1) if shard_rows % n == 0)
        self._rows: list[Any] = []
        self._sizes: list[int] = []

    def metadata(self, rows: int) -> dict[str, Any]:
        """Returns the content of the zarr.json of an array with this many rows."""
        compressor = {"name": "zstd", "configuration": _ZSTD}
        if _is_transposed(self._feature):
            typesize = np.dtype(self._feature.dtype).itemsize
            compressor = {"name": "blosc", "configuration": _BLOSC | {"typesize": typesize}}
        serializer = {"name": "vlen-utf8", "configuration": {}} if self._is_text else _BYTES
        sharding = {
            "chunk_shape": [self._chunk_rows, *self._row_shape],
            "codecs": [serializer, compressor, _CRC],
            "index_codecs": [_BYTES, _CRC],
            "index_location": "end",
        }
        grid = {"chunk_shape": [self._shard_rows, *self._row_shape]}
        return {
            "node_type": "array",
            "shape": [rows, *self._row_shape],
            "data_type": self._feature.dtype,
            "fill_value": "" if self._is_text else np.zeros((), self._feature.dtype).item(),
            "chunk_grid": {"name": "regular", "configuration": grid},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }

    def add(self, value: Any) -> bytes:
        """Takes a row, and returns the chunk that it completes, if any."""
        if self._is_text:
            self._rows.append(str(value))
        else:
            row = np.asarray(value, self._feature.dtype).reshape(self._shape)
            self._rows.append((row.T if _is_transposed(self._feature) else row).tobytes())
        return self._chunk() if len(self._rows) == self._chunk_rows else b""

    def finish(self) -> bytes:
        """Returns the rest of the file: its last chunk, and the offset and size of each."""
        last = self._chunk() if self._rows else b""
        index = np.full((self._shard_rows // self._chunk_rows, 2), _ABSENT, "<u8")
        index[: len(self._sizes), 0] = np.cumsum([0, *self._sizes[:-1]])
        index[: len(self._sizes), 1] = self._sizes
        return last + _with_crc(index.tobytes())

    def _chunk(self) -> bytes:
        import numcodecs
        import zarr  # noqa: F401  # it turns off Blosc's threads, whose output differs between runs

        rows, self._rows = self._rows, []
        blank = "" if self._is_text else bytes(len(rows[0]))
        rows += [blank] * (self._chunk_rows - len(rows))
        data = (
            numcodecs.VLenUTF8().encode(np.array(rows, object)) if self._is_text else b"".join(rows)
        )
        if _is_transposed(self._feature):
            blosc = numcodecs.Blosc(_BLOSC["cname"], _BLOSC["clevel"], numcodecs.Blosc.BITSHUFFLE)
            chunk = _with_crc(blosc.encode(np.frombuffer(data, self._feature.dtype)))
        else:
            chunk = _with_crc(numcodecs.Zstd(**_ZSTD).encode(data))
        self._sizes.append(len(chunk))
        return chunk


def _with_crc(data: bytes) -> bytes:
    return data + int(google_crc32c.value(data)).to_bytes(4, "little")


def _checked(data: bytes) -> bytes:
    """Undoes `_with_crc`."""
    if google_crc32c.value(data[:-4]) != int.from_bytes(data[-4:], "little") or len(data) <= 4:
        raise ValueError
    return data[:-4]


class ArrayReader:
    """Reads rows of a file that `ArrayWriter` wrote. Damage raises an error that says little."""

    def __init__(self, files: Files, info: FileInfo, feature: StoredFeature, array: Any) -> None:
        import numcodecs

        self._files, self._name, self._feature = files, info.file, feature
        self._shape, self._texts = array.chunks, numcodecs.VLenUTF8()
        self._codec = numcodecs.Blosc() if _is_transposed(feature) else numcodecs.Zstd()
        size = 16 * (rows_in_a_file(array) // self._shape[0]) + 4
        (index,) = files.ranges(info.file, [(max(info.size - size, 0), size)])
        self._index = np.frombuffer(_checked(index), "<u8").reshape(-1, 2)

    def take(self, rows: Sequence[int]) -> Array:
        """Returns these rows of the file, which increase."""
        size, first, last = self._shape[0], rows[0], rows[-1]
        if last - first == len(rows) - 1:
            parts = self._chunks([range(first // size, last // size + 1)])
            values = parts[0] if len(parts) == 1 else np.concatenate(parts)
            values = values[first % size :][: len(rows)]
        else:
            numbers, within = np.divmod(rows, size)
            cuts = run_starts(numbers)
            parts = self._chunks([range(each, each + 1) for each in numbers[cuts].tolist()])
            values = np.concatenate(list(map(getitem, parts, np.split(within, cuts[1:]))))
        return (
            np.ascontiguousarray(values.swapaxes(1, 2)) if _is_transposed(self._feature) else values
        )

    def _chunks(self, runs: list[range]) -> list[Array]:
        """Returns runs of chunks, each of which is read in one piece."""
        sizes = [self._index[run.start : run.stop, 1].tolist() for run in runs]
        ranges = [
            (self._index.item(run.start, 0), sum(each))
            for run, each in zip(runs, sizes, strict=True)
        ]
        contents = self._files.ranges(self._name, ranges)
        return [
            self._decoded(chunk) for chunk in chain.from_iterable(map(cut_bytes, contents, sizes))
        ]

    def _decoded(self, chunk: bytes) -> Array:
        data, dtype = self._codec.decode(_checked(chunk)), self._feature.dtype
        values = self._texts.decode(data) if dtype == "string" else np.frombuffer(data, dtype)
        return np.asarray(values).reshape(self._shape)


class GroupReader:
    """Reads rows of a split's arrays with the zarr package. It opens only those asked for."""

    def __init__(self, locate: Locate, manifest: Manifest, split: str) -> None:
        self._locate, self._manifest, self._split = locate, manifest, split
        self._features = manifest.record_schema.features
        self._arrays: dict[str, Any] = {}

    def take(self, shard: ShardInfo, rows: Sequence[int], names: Iterable[str]) -> Columns:
        """Returns these rows of a shard, which increase, from the named arrays.

        Raises:
            ValidationError: Naming the array and the record, if one is damaged.
        """
        # A shard is named after the file of `sequence` that it starts with.
        number = re.split(r"[./]", shard.file.rpartition("/sequence/")[2])[1]
        in_split = int(number) * rows_in_a_file(self.array("sequence")) + np.asarray(rows)
        return {name: self._column(name, in_split) for name in names}

    def _column(self, name: str, rows: Array) -> Array:
        array, first, last = self.array(name), int(rows[0]), int(rows[-1])
        try:
            is_run = last - first == len(rows) - 1
            values = array[first : last + 1] if is_run else array.oindex[rows]
        except (GenobeamError, OSError):
            raise
        except Exception as error:  # each codec has its own
            if len(rows) > 1:  # to find the record
                self._column(name, rows[: len(rows) // 2])
                self._column(name, rows[len(rows) // 2 :])
            raise ValidationError(
                f"{storage.parent(self._metadata_path(name))} cannot be read at record {first}: "
                f"{str(error).rstrip('.')}."
            ) from None
        if _is_transposed(self._features[name]):
            return np.ascontiguousarray(values.swapaxes(1, 2))
        return np.asarray(values)

    def array(self, name: str) -> Any:
        """Returns a feature's array, whose shape and dtype have been checked."""
        if name not in self._arrays:
            feature = self._features[name]
            # baskerville writes no chunk that is all zeros. A sequence would then be all A.
            omits_zeros = self._manifest.shard_records is None and feature.role != "sequence"
            array = open_array(self._locate, self._split, name, omits_zeros)
            row = feature.shape[::-1] if _is_transposed(feature) else feature.shape
            shape = (self._manifest.splits[self._split], *row)
            dtype = TEXT if feature.dtype == "string" else np.dtype(feature.dtype)
            if array.shape != shape or array.dtype != dtype:
                raise ValidationError(
                    f"{self._metadata_path(name)} describes {array.dtype} {array.shape}, not "
                    f"{feature.dtype} {shape}."
                )
            self._arrays[name] = array
        return self._arrays[name]

    def _metadata_path(self, name: str) -> str:
        return self._locate(f"{array_folder(self._split, name)}/zarr.json")


def batch_rows(rows: range, manifest: Manifest) -> Iterator[range]:
    """Divides rows into runs that are large enough to spread the cost of a call to zarr."""
    size = max(1, _BATCH_BYTES // manifest.record_schema.fixed_bytes)
    return (rows[at : at + size] for at in range(0, len(rows), size))


def open_array(locate: Locate, split: str, name: str, omits_zeros: bool = False) -> Any:
    """Opens an array to read. A missing chunk is an error, unless its writer `omits_zeros`."""
    imports.require("zarr", "A Zarr dataset")
    import zarr

    folder = array_folder(split, name)
    try:
        return zarr.open_array(_store_type()(locate, folder, omits_zeros), mode="r", zarr_format=3)
    except (ValueError, KeyError, TypeError) as error:
        raise ValidationError(f"{locate(folder + '/zarr.json')} is damaged: {error}.") from None


def rows_in_a_file(array: Any) -> int:
    """Returns how many rows each of an array's files holds."""
    return int((array.shards or array.chunks)[0])


@cache
def _store_type() -> Any:
    import asyncio

    from zarr.abc.store import Store

    class ArrayStore(Store):
        """Reads through `storage`. To Zarr's own stores, a lost file is a row of zeros."""

        supports_writes = supports_deletes = supports_listing = supports_partial_writes = False

        def __init__(self, locate: Locate, folder: str, omits_zeros: bool) -> None:
            super().__init__(read_only=True)
            self._locate, self._folder, self._omits_zeros = locate, folder, omits_zeros

        def __eq__(self, other: object) -> bool:
            return self is other

        async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
            path = self._locate(f"{self._folder}/{key}")
            try:
                content = await asyncio.to_thread(_read, path, byte_range)
                return prototype.buffer.from_bytes(content)
            except FileNotFoundError:
                if self._omits_zeros and key != "zarr.json":
                    return None
                raise ValidationError(f"{path} is missing.") from None

        def _unused(self, *arguments: Any, **keywords: Any) -> NoReturn:
            raise NotImplementedError("Reading an array's rows does not need this.")

        get_partial_values = exists = set = delete = list = list_prefix = list_dir = _unused

    return ArrayStore


def _read(path: str, wanted: Any) -> bytes:
    from zarr.abc.store import OffsetByteRequest, RangeByteRequest

    if wanted is None:
        return storage.read(path)
    if isinstance(wanted, RangeByteRequest):
        return storage.read(path, wanted.start, wanted.end - wanted.start)
    if isinstance(wanted, OffsetByteRequest):
        return storage.read(path, wanted.offset)
    if (found := storage.stat(path)) is None:
        raise FileNotFoundError(path)
    return storage.read(path, max(found.size - wanted.suffix, 0))
