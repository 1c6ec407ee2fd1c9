"""Reads every record of a shard back through tf.data, and checks it."""

import os
import struct
import threading
import zlib
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import chain, islice
from typing import Any, cast

import numpy as np

from genobeam import storage
from genobeam.arrays import TEXT, Array, Columns, numbered
from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.dataset.output import damage
from genobeam.errors import ValidationError, quote
from genobeam.imports import tensorflow
from genobeam.records.compression import Compression
from genobeam.records.schema import Schema, StoredFeature
from genobeam.validation.checks import Check, Mismatch, Observer
from genobeam.windows.windows import salted_hash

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


Locate = Callable[[str], str]
"""The path of a dataset's file, by its name."""

_BLOCKS_TRIED = 4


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
        yield from batches(local, compression, manifest.record_schema)
        for part in info.parts:
            index = locate(part.file)
            if problem := damage(index, part):
                faults.append(f"{index} {problem}.")
            elif not faults and not _index_fits(index, local, info, compression != "none"):
                faults.append(f"{index} does not give the blocks of {path}.")


def _index_fits(index: str, shard: str, info: ShardInfo, is_compressed: bool) -> bool:
    """Whether it accounts for every record, and some of its blocks hold what it says alone."""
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


def _zarr(
    locate: Locate, info: ShardInfo, manifest: Manifest, faults: list[str]
) -> Generator[Columns, None, None]:
    from genobeam.dataset.containers.zarr_arrays import SplitReader

    for part in info.all_files:
        if problem := damage(locate(part.file), part):
            faults.append(f"{locate(part.file)} {problem}.")
    yield from SplitReader(locate, manifest, info.split).batches(info, 0, info.records)


READERS = {"tfrecord": _tfrecord, "zarr": _zarr}
"""Each gives a shard's records in batches, and adds what is wrong with its files to `faults`.

A file with a wrong checksum is read all the same, to find the record.
"""


def validate_shard(
    locate: Locate,
    info: ShardInfo,
    manifest: Manifest,
    rows: Columns,
    *,
    check: Check | None = None,
    deep: bool = False,
    observers: Sequence[Observer] = (),
    advance: Callable[[int], None] = lambda done: None,
) -> None:
    """Raises a ValidationError that names the shard and the record, if anything is wrong.

    Args:
        locate: Gives the path of each of the dataset's files.
        info: The shard's size, checksum and count.
        manifest: Its dataset.
        rows: What its records' features are known to be.
        check: Re-derives a seeded sample of the records.
        deep: Gives `check` every record.
        observers: See every batch that passes.
        advance: Hears how many more records have passed.
    """
    sample = range(info.records) if deep else _sample(info, rows, manifest)
    path, faults = locate(info.file), list[str]()
    try:
        with closing(READERS[manifest.container](locate, info, manifest, faults)) as batches:
            for count, batch in _checked(batches, path, info, manifest, rows, check, sample):
                for observer in observers:
                    observer.add(batch)
                advance(count)
    except FileNotFoundError:
        faults = [f"{path} is missing."]
    except ValidationError as error:
        faults.append(str(error))
    if faults:
        raise ValidationError(" ".join(dict.fromkeys(faults)))


def _checked(
    batches: Iterator[Columns],
    path: str,
    info: ShardInfo,
    manifest: Manifest,
    rows: Columns,
    check: Check | None,
    sample: Container[int],
) -> Iterator[tuple[int, Columns]]:
    """Each batch that passes, with its number of records."""
    at = 0
    try:
        for batch in batches:
            count = len(next(iter(batch.values())))
            if at + count > info.records:
                raise ValidationError(f"{path} has more than its {info.records:,} records.")
            expected = {name: column[at : at + count] for name, column in rows.items()}
            problems = _problems(batch, expected, manifest.record_schema)
            if check is not None:
                problems = chain(problems, _mismatches(check, batch, range(at, at + count), sample))
            if found := next(problems, None):
                place = at + found[0]
                raise ValidationError(f"{path}, record {place}: {found[1]}.{_window(rows, place)}")
            yield count, batch
            at += count
    except Unreadable as error:
        raise ValidationError(
            f"{path} cannot be read at record {at} of its {info.records:,} records: {error}."
            f"{_window(rows, at)}"
        ) from None
    if at != info.records:
        raise ValidationError(f"{path} has {at:,} records, not {info.records:,}.")


def _window(rows: Columns, place: int) -> str:
    """A sentence that says where a record is in the genome, if that is known."""
    if "start" not in rows or place >= len(rows["start"]):
        return ""
    return f" Its window is {rows['chrom'][place]}:{rows['start'][place]}-{rows['end'][place]}."


def _sample(info: ShardInfo, rows: Columns, manifest: Manifest) -> set[int]:
    """Two records, and one of each special kind, whose faults chance would rarely show."""
    order = np.argsort(salted_hash(manifest.fingerprint + info.file, np.arange(info.records)))
    kinds = [rows["strand"] == "-"] if "strand" in rows else []
    if "start" in rows:
        names, places = numbered(rows["chrom"])
        lengths = np.array([manifest.contigs.get(name, 0) for name in names])
        kinds += [rows["start"] < 0, rows["end"] > lengths[places]]
    if "alt" in rows:
        change = np.strings.str_len(rows["alt"]) - np.strings.str_len(rows["ref"])
        kinds += [change < 0, change > 0]
    return {*order[:2].tolist(), *(int(order[kind[order].argmax()]) for kind in kinds)}


def _mismatches(
    check: Check, batch: Columns, places: range, sample: Container[int]
) -> Iterator[tuple[int, str]]:
    """(place in the batch, how the record differs from what its inputs give)."""
    for index in filter(sample.__contains__, places):
        place = index - places.start
        try:
            check(index, {name: column[place] for name, column in batch.items()})
        except Mismatch as error:
            yield place, str(error)


def _problems(batch: Columns, expected: Columns, schema: Schema) -> Iterator[tuple[int, str]]:
    """(place in the batch, what is wrong)."""
    for name, planned in expected.items():
        if name in batch and (differs := batch[name] != planned).any():
            at = int(differs.reshape(len(planned), -1).any(axis=1).argmax())
            yield at, f"its {name} is {quote(batch[name][at])}, not {quote(planned[at])} as planned"
    length = schema.length or int(batch["length"][0])
    for name, values in batch.items():
        if name in schema.sequences:
            if values.shape[1:] != schema.codec.shape(length):
                yield 0, f"its {name} does not have {length:,} bases"
            elif not schema.codec.is_legal(values, length):
                at = [schema.codec.is_legal(record, length) for record in values].index(False)
                yield at, f"its {name} is not a legal {schema.encoding} encoding"
        elif not _is_sound(values):
            at = [_is_sound(record) for record in values].index(False)
            yield at, f"its {name} has a value that is not {_RULES[values.dtype.kind]}"


_RULES = {"f": "finite", "b": "0 or 1"}


def _is_sound(values: Array) -> bool:
    if values.dtype == np.float16:  # by its bits: NumPy's float16 arithmetic is slow
        return bool((values.view(np.uint16) & 0x7C00).max(initial=0) != 0x7C00)
    if values.dtype.kind == "f":
        return bool(np.isfinite(values).all())
    return values.dtype.kind != "b" or bool(values.view(np.uint8).max(initial=0) <= 1)
