"""The reader as a `tf.data.Dataset`: around the NumPy one, or of TensorFlow's own operations.

The native one has the options and the values of the other readers, but draws its order and
augmentation from TensorFlow's generators.
"""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain, groupby, islice, pairwise
from typing import Any

import numpy as np

from genobeam.arrays import Columns, Ints
from genobeam.dataset.stored import Segment, StoredDataset
from genobeam.errors import InputError
from genobeam.imports import tensorflow
from genobeam.intervals import Spans
from genobeam.reading.decoder import Cut, Draws, View
from genobeam.reading.options import CODE_TYPES, LETTERS, RecordOptions
from genobeam.reading.order import BUFFER_BYTES, ITEM_BYTES, SHARDS_MIXED
from genobeam.reading.stream import (
    BATCHES_SORTED,
    ORIGIN,
    AnySource,
    Mixture,
    Reader,
    SplitStream,
    Turn,
)
from genobeam.records.encodings import COMPLEMENT, COMPLEMENT_CODES, ENCODINGS, UNKNOWN_CODE
from genobeam.records.example import parse_in_tensorflow
from genobeam.records.schema import Record

_QUIET_SECONDS = 0.25


class _Exit:
    """Lets prefetching come to rest before Python exits.

    A TensorFlow thread that enters Python after that never returns, and the process would wait
    for it for ever.
    """

    def __init__(self) -> None:
        self._is_exiting = False
        self._busy: set[int] = set()
        self._last_call = -_QUIET_SECONDS

    def guard(self, elements: Iterator[Columns]) -> Iterator[Columns]:
        while True:
            self._busy.add(thread := threading.get_ident())
            try:
                element = None if self._is_exiting else next(elements, None)
            finally:
                self._last_call = time.monotonic()
                self._busy.discard(thread)
            if element is None:
                return
            yield element

    def wait(self) -> None:
        self._is_exiting = True
        while self._busy or time.monotonic() - self._last_call < _QUIET_SECONDS:
            time.sleep(0.02)


_EXIT = _Exit()
atexit.register(_EXIT.wait)


class TensorFlowReader(Reader):
    """Feeds the NumPy reader's elements to tf.data."""

    def _convert(self, element: Record) -> Record:
        if isinstance(self._source, Mixture) and self._options.batch_size:
            records = len(next(iter(element.values())))
            return element | {ORIGIN: np.full(records, element[ORIGIN], object)}
        return element

    def dataset(self) -> Any:
        """Returns the `tf.data.Dataset`."""
        tf, source, is_batched = tensorflow(), self._source, bool(self._options.batch_size)
        # Single records cross into TensorFlow in groups, which is faster.
        unbatches = isinstance(source, SplitStream) and not is_batched and source.group_size > 1

        def generate() -> Iterator[Columns]:
            position = self._begin()
            if unbatches and isinstance(source, SplitStream):
                epochs = (source.groups(turn, 0, {}) for turn in self._turns(position.epoch))
                yield from _EXIT.guard(chain.from_iterable(epochs))
            else:
                yield from _EXIT.guard(self._elements(position))

        spec = _signature(source, is_batched or unbatches)
        dataset = tf.data.Dataset.from_generator(generate, output_signature=spec)
        return _finished(dataset.prefetch(2).unbatch() if unbatches else dataset, source)


def _signature(source: AnySource, is_batched: bool) -> dict[str, Any]:
    """Returns each feature's `tf.TensorSpec`. A size that differs between datasets is left open."""
    tf, options = tensorflow(), source.options
    leading = [options.batch_size if options.drop_remainder else None] if is_batched else []
    if isinstance(source, SplitStream):
        return {
            name: tf.TensorSpec([*leading, *shape], dtype)
            for name, (dtype, shape) in source.specs.items()
        }
    parts = [_signature(part, is_batched) for part in source.sources.values()]
    common = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        first, *others = (part[name] for part in parts if name in part)
        common[name] = first.most_specific_common_supertype(others)
        if len(others) < len(parts) - 1 or common[name] is None:
            raise InputError(
                f"TensorFlow needs the same features from each dataset, but {name} is missing from "
                "one or has another type. Leave it out with features=."
            )
    # tf.distribute cuts every feature of a batch along its first axis, so each record has a name.
    return common | {ORIGIN: tf.TensorSpec(leading, tf.string)}


def _finished(dataset: Any, source: AnySource) -> Any:
    """Tells tf.data how long the dataset is, and tf.distribute how to divide it."""
    tf, options, count = tensorflow(), source.options, source.count(Turn(0))
    if count:
        count = tf.data.INFINITE_CARDINALITY if options.epochs is None else count * options.epochs
    settings, policies = tf.data.Options(), tf.data.experimental.AutoShardPolicy
    is_divided = options.world_size > 1
    settings.experimental_distribute.auto_shard_policy = (
        policies.OFF if is_divided else policies.DATA
    )
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(count)).with_options(settings)
    # Unless a prefetch comes last, tf.data adds one of its own, which may grow much larger.
    return dataset.prefetch(2)


Tensors = dict[str, Any]

_CODE_OF_BITS = np.array([{8: 0, 4: 1, 2: 2, 1: 3}.get(bits, 4) for bits in range(16)], np.int32)
_CODE_OF_LETTER = ENCODINGS["index"].encode(bytes(range(256))).astype(np.int32)
_CODES_OF_BYTE = np.stack([_CODE_OF_BITS.repeat(16), np.tile(_CODE_OF_BITS, 16)], axis=1)


class NativeDecoder:
    """Does what `Decoder` does, for one record at a time, in TensorFlow's own operations."""

    def __init__(self, dataset: StoredDataset, options: RecordOptions) -> None:
        self._tf, self._schema, self._options = tensorflow(), dataset.schema, options
        self._view = View(dataset, options)
        is_listed = self._view.stored.keys() > self._schema.features.keys()
        self._coordinates = dataset.coordinates if is_listed else {}

    def record(self, data: Any, number: Any, key: Any) -> Tensors:
        """Parses, crops and augments record `number`, in the epoch that has this key."""
        tf, view, record = self._tf, self._view, self._parse(data, number)
        random = tf.random.stateless_uniform([3], [key, number], 0, 1 << 62, tf.int64)
        is_minus = tf.equal(record.get("strand", "+"), "-")
        cut = view.cut(Draws(random[0], random[1], random[2]), is_minus, tf.where)
        if view.moves:
            record |= view.coordinates(record, cut, is_minus, tf.where)
        decoded = {}
        for name, (dtype, shape) in view.specs.items():
            feature, values = view.stored[name], record[name]
            if view.is_text(feature):
                values = self._text(name, values, self._schema.length or record["length"], cut)
            elif feature.role == "sequence":
                codes = self._codes(values, self._schema.length or record["length"])
                values = self._sequence(self._window(name, codes, cut, UNKNOWN_CODE), cut.flip)
            else:
                values = self._window(name, values, cut) if feature.axis else values
                values = self._channels(name, values, cut.flip) if feature.channels else values
            if view.is_transposed(feature):
                values = tf.transpose(values, [*range(1, len(shape)), 0])
            decoded[name] = tf.ensure_shape(tf.cast(values, dtype), shape)
        return decoded

    def padding(self) -> Tensors:
        """Returns what fills each feature of a batch after a shorter record's end."""
        padding = {name: self._tf.zeros([], spec.dtype) for name, spec in self._view.specs.items()}
        if self._options.dtype in CODE_TYPES:
            for name in padding.keys() & self._schema.sequences:
                padding[name] += UNKNOWN_CODE
        return padding

    def _parse(self, data: Any, number: Any) -> Tensors:
        tf, record = self._tf, parse_in_tensorflow(data, self._schema)
        for name, feature in self._schema.features.items():
            if feature.is_array:
                shape = [-1 if size is None else size for size in feature.shape]
                record[name] = tf.reshape(tf.io.decode_raw(record[name], feature.dtype), shape)
        for name, column in self._coordinates.items():
            record[name] = tf.constant(column.tolist(), self._view.stored[name].dtype)[number]
            record["strand"] = tf.constant("+")
        return record

    def _codes(self, stored: Any, size: Any) -> Any:
        """Returns A, C, G and T as 0 to 3, and an unknown base as 4."""
        tf, stored = self._tf, self._tf.cast(stored, "int32")
        if stored.shape.rank == 2:
            return UNKNOWN_CODE - tf.linalg.matvec(stored, [4, 3, 2, 1])
        if self._schema.encoding == "bits":
            return tf.reshape(tf.gather(_CODES_OF_BYTE, stored), [-1])[:size]
        return tf.gather(_CODE_OF_LETTER, stored) if self._schema.encoding == LETTERS else stored

    def _text(self, name: str, stored: Any, size: Any, cut: Cut) -> Any:
        """Returns the letters within the cut as one string."""
        tf, letters = self._tf, self._tf.cast(stored, "int32")
        if self._schema.encoding != LETTERS:
            letters = tf.gather(list(b"ACGTN"), self._codes(stored, size))
        letters = self._window(name, letters, cut, ord("N"))
        turned = self._either(
            cut.flip, lambda: tf.gather(list(COMPLEMENT), letters), lambda: letters
        )
        return tf.strings.unicode_encode(turned, "UTF-8")

    def _sequence(self, codes: Any, flip: Any) -> Any:
        """Returns codes in the dtype that was asked for, and complemented on a flip."""
        tf, dtype = self._tf, self._options.dtype
        rows = (np.arange(5) if dtype in CODE_TYPES else np.eye(5, 4)).astype(dtype)
        return tf.gather(tf.where(flip, rows[COMPLEMENT_CODES], rows), codes)

    def _window(self, name: str, values: Any, cut: Cut, missing: int = 0) -> Any:
        """Returns a feature's rows within the cut, with `missing` where a shift leaves none."""
        tf, view = self._tf, self._view
        first = tf.cast(view.first_row(name, cut), tf.int64)
        count = view.rows(name) or tf.shape(values, tf.int64)[0]
        if view.stored[name].per == "base" and (reach := self._options.shift):
            widths = [[reach, reach]] + [[0, 0]] * (values.shape.rank - 1)
            values = tf.pad(values, widths, constant_values=tf.cast(missing, values.dtype))
            first += reach
        if view.stored[name].between_bases:  # a flip reaches one row further
            values = tf.pad(values, [[0, 1], [0, 0]])
        window = values[first : first + count]
        return self._either(cut.flip, lambda: tf.reverse(window, [0]), lambda: window)

    def _channels(self, name: str, values: Any, flip: Any) -> Any:
        def chosen(is_flipped: bool) -> Any:
            channels = self._view.channels[name][is_flipped]
            return values if channels is None else self._tf.gather(values, channels, axis=-1)

        return self._either(flip, lambda: chosen(True), lambda: chosen(False))

    def _either(self, flip: Any, flipped: Callable[[], Any], forward: Callable[[], Any]) -> Any:
        if isinstance(flip, bool):
            return flipped() if flip else forward()
        return self._tf.cond(flip, flipped, forward)


_COMPRESSIONS = {"none": "", "zlib": "ZLIB", "gzip": "GZIP"}
_RECORDS_SAMPLED = 64
_SORTED_LANES = (16, 64)
"""The fewest and the most places at which records that may be sorted are read side by side."""
_SIFTED_BYTES = 1 << 20


def native_dataset(source: AnySource) -> Any:
    """Returns a `tf.data.Dataset` that calls no Python, and so can be checkpointed."""
    tf, options = tensorflow(), source.options
    epochs = _Epochs(source) if isinstance(source, SplitStream) else _MixedEpochs(source)
    count = (options.epochs or -1) if source.count(Turn(0)) else 0
    # Each epoch has a key that seeds all else. It is the first number of a new iterator, so the
    # keys go on from one pass over the dataset to the next.
    numbers = tf.data.Dataset.random(options.seed + 1, rerandomize_each_iteration=True)
    keys = numbers.take(1).repeat()
    if options.epoch:
        deque(keys.take(options.epoch).batch(options.epoch), maxlen=0)
    return _finished(keys.take(count).flat_map(_untraced(epochs.dataset)), source)


def _untraced(function: Any) -> Any:
    """Keeps AutoGraph from rewriting a function, which is slow and which nothing here needs."""
    return tensorflow().autograph.experimental.do_not_convert(function)


def _shuffled(dataset: Any, buffer: int, seed: Any) -> Any:
    """Shuffles as `Dataset.shuffle` does, but without a resource that a checkpoint would lack."""
    tf = tensorflow()
    specs = tf.nest.flatten(dataset.element_spec)
    shuffled = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=buffer,
        seed=seed,
        seed2=1,
        reshuffle_each_iteration=False,
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
    )
    return tf.data.experimental.from_variant(shuffled, dataset.element_spec)


class _Epochs:
    """Makes the epochs of one dataset."""

    def __init__(self, source: SplitStream) -> None:
        self._source, self._options, dataset = source, source.options, source.dataset
        if not dataset.container.is_native_to_tensorflow:
            raise InputError(
                f"native=True reads TFRecord files, and {dataset.folder} has none. Leave it out, "
                "or convert the dataset to that format."
            )
        dataset.check_unchanged()
        share = source.order.share()
        own, repeated = (source.order.segments(places) for places in share)
        self._edges = _edges(own + repeated, source.selection.left_out)
        self._lanes = SHARDS_MIXED
        if source.order.may_be_sorted:
            own = _by_shard(own)
            if share.records > source.order.held:
                own = _divided(own, _SORTED_LANES[0])
                self._lanes = min(len(own), _SORTED_LANES[1])
        self._segments = own + repeated
        self._is_sifted = sum(len(each.numbers) for each in self._segments) > share.records
        for segment in self._segments:
            dataset.check_shard(segment.shard)
        self._decoder = NativeDecoder(dataset, source.options)
        self._batch_size = source.options.batch_size or 1

    def dataset(self, key: Any) -> Any:
        """Returns the elements of the epoch with this key."""
        options = self._options
        records = self._serialized(key + options.rank)
        if options.bucket:
            pools = records.batch(self._batch_size * BATCHES_SORTED)
            return pools.flat_map(_untraced(lambda numbers, pool: self._sorted(numbers, pool, key)))
        return self._decoded(records, key)

    def _decoded(self, records: Any, key: Any) -> Any:
        tf, options = tensorflow(), self._options
        decode = _untraced(lambda number, data: self._decoder.record(data, number, key))
        records = records.map(decode, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
        if not options.batch_size:
            return records
        if not any(None in spec.shape for spec in self._source.specs.values()):
            return records.batch(options.batch_size, options.drop_remainder)
        padding = self._decoder.padding()
        return records.padded_batch(options.batch_size, None, padding, options.drop_remainder)

    def _sorted(self, numbers: Any, pool: Any, key: Any) -> Any:
        """Returns the batches of a pool of records, each of records of similar length."""
        tf, options, size = tensorflow(), self._options, self._batch_size
        if options.drop_remainder:
            pool = pool[: tf.size(pool) // size * size]
        lengths = tf.io.parse_example(pool, {"length": tf.io.FixedLenFeature([], tf.int64)})
        places = tf.argsort(lengths["length"], stable=True)
        records = (tf.gather(numbers, places), tf.gather(pool, places))
        batches = self._decoded(tf.data.Dataset.from_tensor_slices(records), key)
        if not options.shuffle:
            return batches
        return _shuffled(batches, BATCHES_SORTED, key + numbers[0])

    def _serialized(self, seed: Any) -> Any:
        tf, options, dataset = tensorflow(), self._options, self._source.dataset
        paths = [dataset.path(segment.shard.file) for segment in self._segments]
        places = [
            (first, start, stop, shard.records) for shard, first, start, stop in self._segments
        ]
        segments = tf.data.Dataset.from_tensor_slices(
            (tf.constant(paths, tf.string), np.array(places, np.int64).reshape(-1, 4))
        )
        compression = _COMPRESSIONS[dataset.manifest.compression]

        def read(path: Any, place: Any) -> Any:
            # With tf.unstack here, tf.data's optimizer crashes the process.
            first, start, stop, count = place[0], place[1], place[2], place[3]
            records = tf.data.TFRecordDataset(path, compression)
            # TensorFlow takes some shards that are cut short for whole ones.
            records = records.apply(tf.data.experimental.assert_cardinality(count))
            records = records.take(tf.where(stop < count, stop, -1)).enumerate(first).skip(start)
            return self._sifted(records) if self._is_sifted else records

        if not options.shuffle:
            return segments.flat_map(_untraced(read))
        segments = _shuffled(segments, max(len(paths), 1), seed)
        records = segments.interleave(_untraced(read), cycle_length=self._lanes)
        buffer = options.shuffle_buffer or self._records_in_buffer()
        return _shuffled(records, buffer, seed + 1)

    def _sifted(self, records: Any) -> Any:
        """Keeps this rank's records. TensorFlow cannot seek, so it reads those between too."""
        tf = tensorflow()

        def own(numbers: Any, data: Any) -> tuple[Any, Any]:
            is_own = tf.searchsorted(self._edges, numbers, side="right") % 2 == 1
            return numbers[is_own], data[is_own]

        size = max(_SIFTED_BYTES // self._source.order.record_bytes, 1)
        return records.batch(size).map(_untraced(own)).unbatch()

    def _records_in_buffer(self) -> int:
        """Returns how many records fill the buffer. Where sizes vary, the first few decide."""
        dataset = self._source.dataset
        size = float(dataset.schema.fixed_bytes)
        if dataset.schema.length is None and self._segments:
            with closing(dataset.stream_packed(self._segments[0])) as runs:
                records = chain.from_iterable(runs)
                size = float(np.mean([len(data) for data in islice(records, _RECORDS_SAMPLED)]))
        return max(int(BUFFER_BYTES // (size + ITEM_BYTES)), 1)


def _edges(segments: list[Segment], left_out: Ints) -> Ints:
    """Returns where each stretch of wanted records starts and stops, in one increasing array."""
    numbers = [segment.numbers for segment in segments]
    spans = Spans.union([each.start for each in numbers], [each.stop for each in numbers])
    spans = spans.without(Spans.union(left_out, left_out + 1))
    return np.stack([spans.starts, spans.ends], axis=1).ravel()


def _by_shard(segments: list[Segment]) -> list[Segment]:
    """Returns one segment for each shard, which spans those in it."""
    groups = (list(group) for _, group in groupby(segments, lambda segment: segment.first))
    return [group[0]._replace(stop=group[-1].stop) for group in groups]


def _divided(segments: list[Segment], fewest: int) -> list[Segment]:
    """Cuts the segments until none is much more than one part in `fewest` of them all."""
    total, pieces = sum(len(segment.numbers) for segment in segments), []
    for segment in segments:
        size = len(segment.numbers)
        count = max(min(round(size * fewest / total), size), 1)
        cuts = pairwise(segment.start + size * n // count for n in range(count + 1))
        pieces += [segment._replace(start=start, stop=stop) for start, stop in cuts]
    return pieces


class _MixedEpochs:
    """Makes the epochs of several datasets that are read as one."""

    def __init__(self, mixture: Mixture) -> None:
        self._shuffle, self._is_batched = mixture.options.shuffle, bool(mixture.options.batch_size)
        _signature(mixture, is_batched=False)  # refuses datasets whose features differ
        self._parts = {name: _Epochs(source) for name, source in mixture.sources.items()}
        self._counts = [source.count(Turn(0)) for source in mixture.sources.values()]

    def dataset(self, key: Any) -> Any:
        tf = tensorflow()
        choices = tf.repeat(tf.range(len(self._parts), dtype=tf.int64), self._counts)
        if self._shuffle:
            choices = tf.random.experimental.stateless_shuffle(choices, [key, 0])
        parts = [self._named(part.dataset(key), name) for name, part in self._parts.items()]
        chosen = tf.data.Dataset.from_tensor_slices(choices)
        return tf.data.Dataset.choose_from_datasets(parts, chosen)

    def _named(self, elements: Any, name: str) -> Any:
        tf = tensorflow()

        def named(element: dict[str, Any]) -> dict[str, Any]:
            shape = tf.shape(next(iter(element.values())))[:1] if self._is_batched else []
            return element | {ORIGIN: tf.fill(shape, name)}

        return elements.map(_untraced(named))
