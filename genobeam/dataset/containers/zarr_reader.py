"""Reads the rows of a split's arrays with the zarr package."""

import asyncio
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from genobeam import storage
from genobeam.core.arrays import TEXT, Array, Columns
from genobeam.dataset import layout
from genobeam.dataset.containers.zarr_writer import is_transposed
from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.errors import GenobeamError, ValidationError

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
