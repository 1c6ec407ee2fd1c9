"""Turns columns into Arrow arrays and back, by their buffers.

That makes no object for each row, and does not import pandas, as `pyarrow.array` would. The light
install lacks pyarrow, so it is imported only where it is used.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from genobeam.arrays import TEXT, Array, Coded, coded
from genobeam.records.schema import StoredFeature

_TEXTS_A_ROW = 64
_texts: dict[int, Any] = {}
"""The texts of coded columns as Arrow has them, since all the batches of a shard share theirs."""


def from_column(column: Array) -> Any:
    """Returns a column of text or numbers as an Arrow array. Rows of numbers become lists."""
    import pyarrow as pa

    if isinstance(column, Coded) and len(column.texts) < _TEXTS_A_ROW * len(column):
        if (texts := _texts.get(key := id(column.texts))) is None:
            texts = _texts[key] = from_column(column.texts)
            weakref.finalize(column.texts, _texts.pop, key, None)
        return texts.take(from_column(column.codes))
    if column.dtype.kind in "OTU":
        encoded = list(map(str.encode, column.tolist()))
        return _strings(b"".join(encoded), list(map(len, encoded)))
    flat = np.ascontiguousarray(column).reshape(-1)
    data = np.packbits(flat, bitorder="little") if flat.dtype == bool else flat
    kind = pa.from_numpy_dtype(flat.dtype)
    array = pa.Array.from_buffers(kind, len(flat), [None, pa.py_buffer(data)])
    for axis in range(column.ndim - 1, 0, -1):
        if size := column.shape[axis]:
            array = pa.FixedSizeListArray.from_arrays(array, size)
        else:  # Parquet has no lists of the fixed size 0
            array = _lists(array, [0] * math.prod(column.shape[:axis]))
    return array


def from_feature(column: Array | list[Any], feature: StoredFeature) -> Any:
    """Returns a batch's column as an Arrow array. A sequence, which is letters, becomes text."""
    if feature.dtype == "string":
        return from_column(np.array(column, object) if isinstance(column, list) else column)
    if None in feature.shape:
        sizes, joined = list(map(len, column)), np.concatenate(column, dtype=feature.dtype)
        if feature.role == "sequence":
            return _strings(joined, sizes)
        return _lists(from_column(joined), sizes)
    shape = [size or 0 for size in feature.shape]
    stack = np.ascontiguousarray(column, feature.dtype).reshape(len(column), *shape)
    if feature.role == "sequence":
        return _strings(stack, np.full(len(stack), shape[0]))
    return from_column(stack)


def to_feature(array: Any, feature: StoredFeature) -> Array:
    """Undoes `from_feature`, for rows of one shape. Text is given as a `Coded` column.

    Raises:
        ValueError: If the array does not hold that feature.
    """
    import pyarrow as pa

    count = len(array)
    if feature.dtype == "string":
        _check(array, pa.string())
        found = array.dictionary_encode()
        return coded(np.array(found.dictionary.to_pylist(), TEXT), _numbers(found.indices, "int32"))
    if feature.role == "sequence":
        _check(array, pa.string())
        edges = np.frombuffer(array.buffers()[1], np.int32, count + 1, 4 * array.offset)
        if np.ptp(np.diff(edges)):
            raise ValueError("the rows differ in length")
        numbers = np.frombuffer(array.buffers()[2], np.uint8)[edges[0] : edges[-1]]
    else:
        for _ in feature.shape:
            if array.null_count or not pa.types.is_nested(array.type):
                raise ValueError("a list is missing")
            array = array.flatten()
        numbers = _numbers(array, feature.dtype)
    return numbers.reshape(count, *(-1 if size is None else size for size in feature.shape))


def _strings(content: bytes | Array, sizes: Sequence[int] | Array) -> Any:
    import pyarrow as pa

    edges = _edges(sizes)
    kind = pa.string() if edges.dtype == np.int32 else pa.large_string()
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(content)]
    return pa.Array.from_buffers(kind, len(sizes), buffers)


def _lists(values: Any, sizes: Sequence[int]) -> Any:
    import pyarrow as pa

    return pa.ListArray.from_arrays(from_column(_edges(sizes)), values)


def _edges(sizes: Sequence[int] | Array) -> Array:
    edges = np.append(0, np.cumsum(sizes, dtype=np.int64))
    return edges.astype(np.int32) if edges[-1] < 1 << 31 else edges


def _numbers(array: Any, dtype: str) -> Array:
    import pyarrow as pa

    _check(array, pa.from_numpy_dtype(np.dtype(dtype)))
    data, rows = array.buffers()[1] or b"", slice(array.offset, array.offset + len(array))
    if dtype == "bool":
        return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little").view(bool)[rows]
    return np.frombuffer(data, dtype, rows.stop)[rows]


def _check(array: Any, kind: Any) -> None:
    if array.null_count or array.type != kind:
        raise ValueError("a value is missing, or has another type")
