"""A tf.data pipeline of TensorFlow's own operations, with no Python in it.

It has the options and the values of the other readers, but draws its order and augmentation from
TensorFlow's generators.
"""

from collections import deque
from contextlib import closing
from itertools import groupby, islice, pairwise
from typing import Any

import numpy as np

from genobeam.core.arrays import Ints
from genobeam.core.spans import Spans
from genobeam.dataset.stored import Segment
from genobeam.errors import InputError
from genobeam.reading import order
from genobeam.reading.native_decoder import NativeDecoder
from genobeam.reading.shuffle import BUFFER_BYTES, ITEM_BYTES
from genobeam.reading.sources import BATCHES_SORTED, ORIGIN, AnySource, Mixture, Source, Turn
from genobeam.reading.tensorflow_reader import finish, signature
from genobeam.records.tensorflow_setup import tensorflow

_COMPRESSIONS = {"none": "", "zlib": "ZLIB", "gzip": "GZIP"}
_RECORDS_SAMPLED = 64
_SORTED_LANES = (16, 64)
"""The fewest and the most places at which records that may be sorted are read side by side."""
_SIFTED_BYTES = 1 << 20


def native_dataset(source: AnySource) -> Any:
    tf, options = tensorflow(), source.options
    epochs = _Epochs(source) if isinstance(source, Source) else _MixedEpochs(source)
    count = (options.epochs or -1) if source.count(Turn(0)) else 0
    # Each epoch has a key that seeds all else. It is the first number of a new iterator, so the
    # keys go on from one pass over the dataset to the next.
    numbers = tf.data.Dataset.random(options.seed + 1, rerandomize_each_iteration=True)
    keys = numbers.take(1).repeat()
    if options.epoch:
        deque(keys.take(options.epoch).batch(options.epoch), maxlen=0)
    return finish(keys.take(count).flat_map(untraced(epochs.dataset)), source)


def untraced(function: Any) -> Any:
    """Keeps AutoGraph from rewriting a function, which is slow and which nothing here needs."""
    return tensorflow().autograph.experimental.do_not_convert(function)


def _shuffled(dataset: Any, buffer: int, seed: Any) -> Any:
    """`Dataset.shuffle` makes a resource, which cannot be checkpointed from within a function."""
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
    def __init__(self, source: Source) -> None:
        self._source, self._options, dataset = source, source.options, source.dataset
        if dataset.manifest.container != "tfrecord":
            raise InputError(
                f"native=True reads TFRecord files, and {dataset.folder} has none. Leave it out, "
                "or convert the dataset to that format."
            )
        dataset.check_unchanged()
        share = source.order.share()
        own, repeated = (source.order.segments(places) for places in share)
        self._edges = _edges(own + repeated, source.selection.left_out)
        self._lanes = order.SHARDS_MIXED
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
        """The elements of the epoch with this key."""
        options = self._options
        records = self._serialized(key + options.rank)
        if options.bucket:
            pools = records.batch(self._batch_size * BATCHES_SORTED)
            return pools.flat_map(untraced(lambda numbers, pool: self._sorted(numbers, pool, key)))
        return self._decoded(records, key)

    def _decoded(self, records: Any, key: Any) -> Any:
        tf, options = tensorflow(), self._options
        decode = untraced(lambda number, data: self._decoder.record(data, number, key))
        records = records.map(decode, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
        if not options.batch_size:
            return records
        if not any(None in spec.shape for spec in self._source.specs.values()):
            return records.batch(options.batch_size, options.drop_remainder)
        padding = self._decoder.padding()
        return records.padded_batch(options.batch_size, None, padding, options.drop_remainder)

    def _sorted(self, numbers: Any, pool: Any, key: Any) -> Any:
        """The batches of a pool of records, each of records of similar length."""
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
            return segments.flat_map(untraced(read))
        segments = _shuffled(segments, max(len(paths), 1), seed)
        records = segments.interleave(untraced(read), cycle_length=self._lanes)
        buffer = options.shuffle_buffer or self._records_in_buffer()
        return _shuffled(records, buffer, seed + 1)

    def _sifted(self, records: Any) -> Any:
        """Keeps this rank's records. TensorFlow cannot seek, so it reads those between too."""
        tf = tensorflow()

        def own(numbers: Any, data: Any) -> tuple[Any, Any]:
            is_own = tf.searchsorted(self._edges, numbers, side="right") % 2 == 1
            return numbers[is_own], data[is_own]

        size = max(_SIFTED_BYTES // self._source.order.record_bytes, 1)
        return records.batch(size).map(untraced(own)).unbatch()

    def _records_in_buffer(self) -> int:
        """tf.data counts a buffer in records. Where sizes vary, the first few stand for all."""
        dataset = self._source.dataset
        size = float(dataset.schema.fixed_bytes)
        if dataset.schema.length is None and self._segments:
            with closing(dataset.serialized(self._segments[0])) as records:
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
    def __init__(self, mixture: Mixture) -> None:
        self._shuffle, self._is_batched = mixture.options.shuffle, bool(mixture.options.batch_size)
        signature(mixture, is_batched=False)  # refuses datasets whose features differ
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

        return elements.map(untraced(named))
