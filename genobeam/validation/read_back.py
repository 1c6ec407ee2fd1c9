"""Reads a shard back with other code than wrote it: tf.data, zarr or pyarrow's reader."""

import os
import struct
import threading
import zlib
from collections.abc import Callable, Generator, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, TypeAlias, cast

import numpy as np

from genobeam import storage
from genobeam.arrays import TEXT, Array, Columns, coded
from genobeam.dataset.containers.parquet import ShardReader
from genobeam.dataset.containers.zarr_groups import GroupReader, batch_rows
from genobeam.dataset.layout import Locate, damage
from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.imports import tensorflow
from genobeam.records.compression import Compression
from genobeam.records.example import parse_in_tensorflow
from genobeam.records.schema import Schema, StoredFeature

ReadBack: TypeAlias = Callable[
    [Locate, ShardInfo, Manifest, list[str]], Generator[Columns, None, None]
]
"""Yields all of a shard's records, and adds a sentence to the list for each damaged file.

Each feature is one array for the batch, with text as `arrays.TEXT`. Records of varying length come
one to a batch. A file with a wrong checksum is read all the same, to find the record at fault.
It raises `Unreadable` at a record that it cannot read.
"""

_BATCH_BYTES = 4 << 20
_BUFFER_BYTES = 1 << 18
_BLOCKS_TRIED = 4
_IN_THIS_THREAD = "SINGLE_THREADED_EXECUTOR"
_tracing = threading.Lock()


class Unreadable(Exception):
    """The record after those that were given cannot be read."""


def _tfrecord(
    locate: Locate, info: ShardInfo, manifest: Manifest, faults: list[str]
) -> Generator[Columns, None, None]:
    path = locate(info.file)
    with storage.local_copy(path) as local:
        if problem := damage(local, info):
            faults.append(f"{path} {problem}.")
        if not storage.exists(local):
            raise FileNotFoundError(path)
        compression = cast(Compression, manifest.compression)
        yield from tf_batches(local, compression, manifest.record_schema)
        for part in info.parts:
            index = locate(part.file)
            if problem := damage(index, part):
                faults.append(f"{index} {problem}.")
            elif not faults and not _index_fits(index, local, info, compression != "none"):
                faults.append(f"{index} does not give the blocks of {path}.")


def _zarr(
    locate: Locate, info: ShardInfo, manifest: Manifest, faults: list[str]
) -> Generator[Columns, None, None]:
    for part in info.all_files:
        if problem := damage(locate(part.file), part):
            faults.append(f"{locate(part.file)} {problem}.")
    group = GroupReader(locate, manifest, info.split)
    for rows in batch_rows(range(info.records), manifest):
        yield group.take(info, rows, manifest.record_schema.features)


def _parquet(
    locate: Locate, info: ShardInfo, manifest: Manifest, faults: list[str]
) -> Generator[Columns, None, None]:
    path, schema = locate(info.file), manifest.record_schema
    if problem := damage(path, info):
        faults.append(f"{path} {problem}.")
    yield from ShardReader(schema, path, info.records).stream(range(info.records), schema.features)


READ_BACKS: dict[str, ReadBack] = {"tfrecord": _tfrecord, "zarr": _zarr, "parquet": _parquet}
"""The read-back of each container, by its name."""


def tf_batches(path: str, compression: Compression, schema: Schema) -> Iterator[Columns]:
    """Reads a local TFRecord file with tf.data. Variable-length records come one at a time."""
    size = 1 if schema.length is None else max(1, _BATCH_BYTES // schema.fixed_bytes)
    done = 0
    try:
        for batch in _batches(path, compression, schema, 0, size):
            done += size
            yield batch
    except Unreadable:
        # A batch fails whole. Its records are read again one by one, to find which is at fault.
        yield from islice(_batches(path, compression, schema, done, 1), size)
        raise


def _batches(
    path: str, compression: Compression, schema: Schema, skip: int, size: int
) -> Iterator[Columns]:
    tf = tensorflow()
    with _tracing:
        parse = _parser(schema.model_dump_json())
    try:
        with tf.device("/CPU:0"):
            records = _records(path, compression)
            iterator = iter((records.skip(skip) if skip else records).batch(size).prefetch(1))
        # A plain loop ends with an exception, and TensorFlow can deadlock when two threads raise.
        while (optional := iterator.get_next_as_optional()).has_value():
            with tf.device("/CPU:0"), tf.experimental.function_executor_type(_IN_THIS_THREAD):
                batch = parse(optional.get_value())
            yield {name: _column(batch[name], kind) for name, kind in schema.features.items()}
    except tf.errors.OpError as error:
        raise Unreadable(_reason(error.message)) from None
    except ValueError:
        raise Unreadable("a feature has the wrong size or is not text") from None


def _records(path: str, compression: Compression) -> Any:
    """Returns a dataset that holds no function, which tf.data would trace for each shard."""
    tf = tensorflow()
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    file = tf.raw_ops.TFRecordDataset(
        filenames=os.fsencode(path),
        compression_type="" if compression == "none" else compression.upper(),
        buffer_size=_BUFFER_BYTES,
    )
    records = tf.data.experimental.from_variant(file, tf.TensorSpec((), tf.string))
    return records.with_options(options)


@lru_cache(maxsize=8)
def _parser(schema_json: str) -> Any:
    tf, schema = tensorflow(), Schema.model_validate_json(schema_json)
    # For a function with a name, TensorFlow would bury an error's reason in a traceback.
    traced = tf.function(lambda serialized: _parse(serialized, schema), autograph=False)
    return traced.get_concrete_function(tf.TensorSpec((None,), tf.string))


def _parse(serialized: Any, schema: Schema) -> dict[str, Any]:
    tf = tensorflow()
    parsed = parse_in_tensorflow(serialized, schema)
    for name, feature in schema.features.items():
        if feature.is_array:
            parsed[name] = tf.io.decode_raw(parsed[name], tf.uint8)
        elif feature.dtype == "string":  # so that Python sees each contig's name only once
            parsed[name] = tf.unique(parsed[name])
    return parsed


def _column(tensor: Any, feature: StoredFeature) -> Array:
    if feature.dtype == "string":
        texts = np.array(list(map(bytes.decode, tensor.y.numpy().tolist())), TEXT)
        return texts if len(texts) == len(tensor.idx) else coded(texts, tensor.idx.numpy())
    values = np.asarray(memoryview(tensor))  # .numpy() would copy
    if not feature.is_array:
        return values
    shape = [-1 if size is None else size for size in feature.shape]
    return values.view(feature.dtype).reshape(len(values), *shape)


def _reason(message: str) -> str:
    """Returns TensorFlow's first line, without its graph bookkeeping."""
    return message.rpartition("}} ")[2].splitlines()[0].partition(" [Op:")[0].strip(" .")


def _index_fits(index: str, shard: str, info: ShardInfo, is_compressed: bool) -> bool:
    """Returns whether an index counts every record, and a few blocks hold what it says."""
    entries = list(struct.iter_unpack("<qq", storage.read(index)))
    blocks = len(entries) - 1
    for number in {*range(0, blocks, blocks // _BLOCKS_TRIED + 1), blocks - 1}:
        (first, start), (after, stop) = entries[number : number + 2]
        content, at, count = storage.read(shard, start, stop - start), 0, 0
        try:
            content = zlib.decompressobj(-15).decompress(content) if is_compressed else content
        except zlib.error:
            return False
        while at < len(content):
            at += 16 + int.from_bytes(content[at : at + 8], "little")
            count += 1
        if (at, count) != (len(content), after - first):
            return False
    return (entries[0][0], entries[-1][0]) == (0, info.records)
