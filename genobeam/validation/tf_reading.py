"""Reads a shard with TensorFlow's own reader and parser, as a training job would."""

import os
import threading
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from genobeam.core.arrays import TEXT, Array, Columns
from genobeam.records.compression import Compression
from genobeam.records.schema import Schema, StoredFeature
from genobeam.records.tensorflow_setup import tensorflow

_BATCH_BYTES = 4 << 20
_BUFFER_BYTES = 1 << 18
_tracing = threading.Lock()


class Unreadable(Exception):
    """The record after those that were given cannot be read."""


def batches(path: str, compression: Compression, schema: Schema) -> Iterator[Columns]:
    """Stacked features of a local shard. Variable-length records come one at a time."""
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
            iterator = iter(_records(path, compression).skip(skip).batch(size))
        # A plain loop ends with an exception, and TensorFlow can deadlock when two threads raise.
        while (optional := iterator.get_next_as_optional()).has_value():
            with tf.device("/CPU:0"):
                batch = parse(optional.get_value())
            yield {name: _column(batch[name], kind) for name, kind in schema.features.items()}
    except tf.errors.OpError as error:
        raise Unreadable(_reason(error.message)) from None
    except ValueError:
        raise Unreadable("a feature has the wrong size or is not text") from None


def _records(path: str, compression: Compression) -> Any:
    """Holds no function, since tf.data would trace and optimize one again for each shard."""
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
    traced = tf.function(lambda serialized: _parse(serialized, schema), autograph=False)
    return traced.get_concrete_function(tf.TensorSpec((None,), tf.string))


def _parse(serialized: Any, schema: Schema) -> dict[str, Any]:
    tf = tensorflow()
    types = {"bytes": tf.string, "int64": tf.int64, "float": tf.float32}
    specs = {
        name: tf.io.FixedLenFeature(() if feature.is_array else feature.shape, types[feature.type])
        for name, feature in schema.features.items()
    }
    if schema.record == "Example":
        parsed = tf.io.parse_example(serialized, specs)
    else:
        del specs["sequence"]
        chunks = {"sequence": tf.io.FixedLenSequenceFeature((), tf.string)}
        parsed, lists, _ = tf.io.parse_sequence_example(serialized, specs, chunks)
        parsed["sequence"] = tf.strings.reduce_join(lists["sequence"], axis=1)
    return {
        name: tf.io.decode_raw(value, tf.uint8) if schema.features[name].is_array else value
        for name, value in parsed.items()
    }


def _column(tensor: Any, feature: StoredFeature) -> Array:
    if feature.dtype == "string":
        return np.array(list(map(bytes.decode, tensor.numpy().tolist())), TEXT)
    values = np.asarray(memoryview(tensor))  # .numpy() would copy
    if not feature.is_array:
        return values
    shape = [-1 if size is None else size for size in feature.shape]
    return values.view(feature.dtype).reshape(len(values), *shape)


def _reason(message: str) -> str:
    """TensorFlow's first line, without its graph bookkeeping."""
    return message.rpartition("}} ")[2].splitlines()[0].partition(" [Op:")[0].strip(" .")
