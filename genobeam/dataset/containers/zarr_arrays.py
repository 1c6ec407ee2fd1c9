"""Writes and reads the rows of Zarr arrays.

The zarr package writes a shard only from an array of all its rows, which can take gigabytes.
Validation reads every row back with that package.
"""

import asyncio
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import google_crc32c
import numcodecs
import numpy as np
import zarr  # it turns off Blosc's threads, whose output differs between runs
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from genobeam import storage
from genobeam.arrays import TEXT, Array, Columns
from genobeam.dataset import layout
from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.errors import GenobeamError, ValidationError
from genobeam.records.schema import StoredFeature

_CHUNK_BYTES = 1 << 15
_TEXT_BYTES = 16
_ABSENT = (1 << 64) - 1
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}
_ZSTD = {"level": 3, "checksum": False}
_BLOSC = {"cname": "zstd", "clevel": 5, "shuffle": "bitshuffle", "typesize": 2, "blocksize": 0}


def is_transposed(feature: StoredFeature) -> bool:
    """baskerville has tracks before bins."""
    return feature.channels == "tracks"


class ArrayWriter:
    def __init__(self, feature: StoredFeature, shard_rows: int) -> None:
        self._feature, self._shard_rows = feature, shard_rows
        self._is_text = feature.dtype == "string"
        self._shape = shape = [size or 0 for size in feature.shape]
        self._row_shape = shape[::-1] if is_transposed(feature) else shape
        item = _TEXT_BYTES if self._is_text else np.dtype(feature.dtype).itemsize
        most = max(_CHUNK_BYTES // (item * math.prod(shape)), 1)
        self._chunk_rows = next(n for n in range(most, 0, -1) if shard_rows % n == 0)
        self._rows: list[Any] = []
        self._sizes: list[int] = []

    def metadata(self, rows: int) -> dict[str, Any]:
        """What the array's zarr.json says of all this."""
        compressor = {"name": "zstd", "configuration": _ZSTD}
        if is_transposed(self._feature):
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
        """The chunk that this row completes, if any."""
        if self._is_text:
            self._rows.append(str(value))
        else:
            row = np.asarray(value, self._feature.dtype).reshape(self._shape)
            self._rows.append((row.T if is_transposed(self._feature) else row).tobytes())
        return self._chunk() if len(self._rows) == self._chunk_rows else b""

    def finish(self) -> bytes:
        """The rest of the file: its last chunk, and the offset and size of each."""
        last = self._chunk() if self._rows else b""
        index = np.full((self._shard_rows // self._chunk_rows, 2), _ABSENT, "<u8")
        index[: len(self._sizes), 0] = np.cumsum([0, *self._sizes[:-1]])
        index[: len(self._sizes), 1] = self._sizes
        return last + _with_crc(index.tobytes())

    def _chunk(self) -> bytes:
        rows, self._rows = self._rows, []
        blank = "" if self._is_text else bytes(len(rows[0]))
        rows += [blank] * (self._chunk_rows - len(rows))
        data = (
            numcodecs.VLenUTF8().encode(np.array(rows, object)) if self._is_text else b"".join(rows)
        )
        if is_transposed(self._feature):
            blosc = numcodecs.Blosc(_BLOSC["cname"], _BLOSC["clevel"], numcodecs.Blosc.BITSHUFFLE)
            chunk = _with_crc(blosc.encode(np.frombuffer(data, self._feature.dtype)))
        else:
            chunk = _with_crc(numcodecs.Zstd(**_ZSTD).encode(data))
        self._sizes.append(len(chunk))
        return chunk


def _with_crc(data: bytes) -> bytes:
    return data + int(google_crc32c.value(data)).to_bytes(4, "little")


Locate = Callable[[str], str]
"""The path of a dataset's file, by its name."""

_BATCH_BYTES = 4 << 20


class _Store(Store):
    """An array's files through `storage`. To Zarr's own stores, a lost file is a row of zeros."""

    supports_writes = supports_deletes = supports_listing = supports_partial_writes = False

    def __init__(self, locate: Locate, folder: str, omits_zeros: bool) -> None:
        super().__init__(read_only=True)
        self._locate, self._folder, self._omits_zeros = locate, folder, omits_zeros

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        path = self._locate(f"{self._folder}/{key}")
        try:
            return prototype.buffer.from_bytes(await asyncio.to_thread(_read, path, byte_range))
        except FileNotFoundError:
            if self._omits_zeros and key != "zarr.json":
                return None
            raise ValidationError(f"{path} is missing.") from None

    def _unused(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError("Reading an array's rows does not need this.")

    get_partial_values = exists = set = delete = list = list_prefix = list_dir = _unused


def _read(path: str, wanted: Any) -> bytes:
    if wanted is None:
        return storage.read(path)
    if isinstance(wanted, RangeByteRequest):
        return storage.read(path, wanted.start, wanted.end - wanted.start)
    if isinstance(wanted, OffsetByteRequest):
        return storage.read(path, wanted.offset)
    if (found := storage.stat(path)) is None:
        raise FileNotFoundError(path)
    return storage.read(path, max(found.size - wanted.suffix, 0))


def open_array(locate: Locate, split: str, name: str, omits_zeros: bool = False) -> Any:
    folder = layout.array_folder(split, name)
    try:
        return zarr.open_array(_Store(locate, folder, omits_zeros), mode="r", zarr_format=3)
    except (ValueError, KeyError, TypeError) as error:
        raise ValidationError(f"{locate(folder + '/zarr.json')} is damaged: {error}.") from None


def rows_in_a_file(array: Any) -> int:
    return int((array.shards or array.chunks)[0])


class SplitReader:
    """Gives stored features by name. Raises a ValidationError that names a damaged record."""

    def __init__(self, locate: Locate, manifest: Manifest, split: str) -> None:
        self._locate, self._schema = locate, manifest.record_schema
        self._arrays = {}
        for name, feature in self._schema.features.items():
            # baskerville writes no chunk that is all zeros. A sequence would then be all A.
            omits_zeros = manifest.shard_records is None and feature.role != "sequence"
            self._arrays[name] = array = open_array(locate, split, name, omits_zeros)
            row = feature.shape[::-1] if is_transposed(feature) else feature.shape
            shape = (manifest.splits[split], *row)
            dtype = TEXT if feature.dtype == "string" else np.dtype(feature.dtype)
            if array.shape != shape or array.dtype != dtype:
                path = locate(f"{layout.array_folder(split, name)}/zarr.json")
                raise ValidationError(
                    f"{path} describes {array.dtype} {array.shape}, not {feature.dtype} {shape}."
                )

    def batches(self, shard: ShardInfo, start: int, stop: int) -> Iterator[Columns]:
        size = max(1, _BATCH_BYTES // self._schema.fixed_bytes)
        for at in range(start, stop, size):
            yield self.take(shard, range(at, min(at + size, stop)))

    def take(self, shard: ShardInfo, places: Sequence[int]) -> Columns:
        """The records at these places of a shard, which increase."""
        return {name: self._column(shard, name, places) for name in self._arrays}

    def _column(self, shard: ShardInfo, name: str, places: Sequence[int]) -> Array:
        first, array = self._first_row(shard), self._arrays[name]
        try:
            if places[-1] - places[0] == len(places) - 1:
                values = array[first + places[0] : first + places[-1] + 1]
            else:
                values = array.oindex[first + np.array(places)]
        except (GenobeamError, OSError):
            raise
        except Exception as error:  # each codec has its own
            if len(places) > 1:  # to find the record
                self._column(shard, name, places[: len(places) // 2])
                self._column(shard, name, places[len(places) // 2 :])
            group = self._locate(f"{layout.array_folder(shard.split, name)}/zarr.json")
            raise ValidationError(
                f"{storage.parent(group)} cannot be read at record {first + places[0]}: "
                f"{str(error).rstrip('.')}."
            ) from None
        if is_transposed(self._schema.features[name]):
            return np.ascontiguousarray(values.swapaxes(1, 2))
        return np.asarray(values)

    def _first_row(self, shard: ShardInfo) -> int:
        """A shard is named after the file of `sequence` that it starts with."""
        number = re.split(r"[./]", shard.file.rpartition("/sequence/")[2])[1]
        return int(number) * rows_in_a_file(self._arrays["sequence"])
