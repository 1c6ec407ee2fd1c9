"""One shard of a Zarr array, written row by row.

The zarr package writes a shard only from an array of all its rows, which can take gigabytes.
Validation reads every row back with that package.
"""

import math
from typing import Any

import google_crc32c
import numcodecs
import numpy as np
import zarr  # noqa: F401  # it turns off Blosc's threads, whose output differs between runs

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
