"""What `decoder.py` does to a record, in TensorFlow's operations."""

from typing import Any

import numpy as np

from genobeam.dataset.stored import StoredDataset
from genobeam.reading.decoder import COMPLEMENT_CODES, UNKNOWN_CODE
from genobeam.reading.options import CODE_TYPES, RecordOptions
from genobeam.reading.view import View
from genobeam.records.schema import StoredFeature
from genobeam.records.tensorflow_setup import tensorflow

Tensors = dict[str, Any]

_CODE_OF_BITS = np.array([{8: 0, 4: 1, 2: 2, 1: 3}.get(bits, 4) for bits in range(16)], np.int32)
_CODES_OF_BYTE = np.stack([_CODE_OF_BITS.repeat(16), np.tile(_CODE_OF_BITS, 16)], axis=1)


class NativeDecoder:
    def __init__(self, dataset: StoredDataset, options: RecordOptions) -> None:
        self._tf, self._schema, self._options = tensorflow(), dataset.schema, options
        self._view = View(dataset, options)
        is_listed = self._view.stored.keys() > self._schema.features.keys()
        self._coordinates = dataset.coordinates if is_listed else {}

    def record(self, data: Any, number: Any, key: Any) -> Tensors:
        """Parses, crops and augments record `number`, in the epoch that has this key."""
        tf, view, record = self._tf, self._view, self._parse(data, number)
        shift, step, flip = self._draws(number, key)
        minus = tf.equal(record.get("strand", "+"), "-")
        firsts = {
            "base": self._crop_start(minus) + shift + step * view.step,
            "bin": view.cut_bins + step,
        }
        record |= self._moved(record, minus, firsts["base"], flip)
        decoded = {}
        for name, (dtype, shape) in view.specs.items():
            feature, values = view.stored[name], record[name]
            if feature.role == "sequence":
                values = self._codes(values, self._schema.length or record["length"])
                values = self._sequence(values, firsts["base"], flip)
            else:
                if feature.per != "record":
                    values = self._window(values, feature, firsts[feature.per], flip)
                values = self._channels(values, feature, flip)
            if view.is_transposed(feature):
                values = tf.transpose(values, [*range(1, len(shape)), 0])
            decoded[name] = tf.ensure_shape(tf.cast(values, dtype), shape)
        return decoded

    def padding(self) -> Tensors:
        """What fills each feature of a batch after a shorter record's end."""
        padding = {name: self._tf.zeros([], spec.dtype) for name, spec in self._view.specs.items()}
        if self._options.dtype in CODE_TYPES:
            for name in padding.keys() & self._schema.sequences:
                padding[name] += UNKNOWN_CODE
        return padding

    def _parse(self, data: Any, number: Any) -> Tensors:
        tf, features = self._tf, self._schema.features
        kinds = {"bytes": tf.string, "int64": tf.int64, "float": tf.float32}
        spec = {
            name: tf.io.FixedLenFeature([] if f.type == "bytes" else f.shape, kinds[f.type])
            for name, f in features.items()
        }
        if self._schema.record == "SequenceExample" and spec.pop("sequence", None):
            chunks = {"sequence": tf.io.FixedLenSequenceFeature([], tf.string)}
            record, lists = tf.io.parse_single_sequence_example(data, spec, chunks)
            record["sequence"] = tf.strings.reduce_join(lists["sequence"])
        else:
            record = tf.io.parse_single_example(data, spec)
        for name, feature in features.items():
            if feature.is_array:
                shape = [-1 if size is None else size for size in feature.shape]
                record[name] = tf.reshape(tf.io.decode_raw(record[name], feature.dtype), shape)
        for name, column in self._coordinates.items():
            record[name] = tf.constant(column.tolist(), self._view.stored[name].dtype)[number]
            record["strand"] = tf.constant("+")
        return dict(record)

    def _draws(self, number: Any, key: Any) -> tuple[Any, Any, Any]:
        """The shift, the steps of jitter and the flip. Each is a plain value unless it is drawn."""
        tf, options, most = self._tf, self._options, self._view.steps
        draws = tf.random.stateless_uniform([3], [key, number], 0, 1 << 62, tf.int64)
        shift = draws[0] % (2 * options.shift + 1) - options.shift if options.shift else 0
        step = draws[1] % (2 * most + 1) - most if most else 0
        if options.reverse_complement is True:
            return shift, step, draws[2] % 2 == 1
        return shift, step, options.reverse_complement == "always"

    def _crop_start(self, minus: Any) -> Any:
        size, length = self._schema.length, self._options.length
        if not (size and length):
            return 0
        left = size // 2 - length // 2
        return self._tf.where(minus, np.int64(size - length - left), np.int64(left))

    def _moved(self, record: Tensors, minus: Any, first: Any, flip: Any) -> Tensors:
        """The coordinates of the bases given."""
        tf, options = self._tf, self._options
        if not (options.length or options.shift or options.jitter or options.reverse_complement):
            return {}
        moved = {"strand": tf.where(tf.not_equal(minus, flip), "-", "+")}
        if {"start", "end"} <= record.keys():
            start, end = record["start"], record["end"]
            length = self._view.length or end - start
            moved["start"] = tf.where(minus, end - first - length, start + first)
            moved["end"] = moved["start"] + length
        return moved

    def _codes(self, stored: Any, size: Any) -> Any:
        """A, C, G and T as 0 to 3, and an unknown base as 4."""
        tf, stored = self._tf, self._tf.cast(stored, "int32")
        if stored.shape.rank == 2:
            return UNKNOWN_CODE - tf.linalg.matvec(stored, [4, 3, 2, 1])
        if self._schema.encoding == "bits":
            return tf.reshape(tf.gather(_CODES_OF_BYTE, stored), [-1])[:size]
        return stored

    def _sequence(self, codes: Any, first: Any, flip: Any) -> Any:
        tf, dtype = self._tf, self._options.dtype
        feature = self._schema.features[self._schema.sequences[0]]
        codes = self._window(codes, feature, first, flip, UNKNOWN_CODE)
        rows = np.arange(5) if dtype in CODE_TYPES else np.eye(5, 4)
        rows = rows.astype(dtype)
        return tf.gather(tf.where(flip, rows[COMPLEMENT_CODES], rows), codes)

    def _window(
        self, values: Any, feature: StoredFeature, first: Any, flip: Any, missing: int = 0
    ) -> Any:
        tf, view = self._tf, self._view
        size = tf.shape(values, tf.int64)[0]
        count = size - 2 * view.cut_bins if feature.per == "bin" else view.length or size
        if feature.per == "base" and (reach := self._options.shift):
            widths = [[reach, reach]] + [[0, 0]] * (values.shape.rank - 1)
            values = tf.pad(values, widths, constant_values=tf.cast(missing, values.dtype))
            first += reach
        first = tf.cast(first, tf.int64)
        window = values[first : first + count]
        return self._either(flip, lambda: tf.reverse(window, [0]), lambda: window)

    def _channels(self, values: Any, feature: StoredFeature, flip: Any) -> Any:
        def chosen(flipped: bool) -> Any:
            channels = self._view.channels(feature, flipped)
            return values if channels is None else self._tf.gather(values, channels, axis=-1)

        if feature.channels is None:
            return values
        return self._either(flip, lambda: chosen(True), lambda: chosen(False))

    def _either(self, flip: Any, flipped: Any, plain: Any) -> Any:
        if isinstance(flip, bool):
            return flipped() if flip else plain()
        return self._tf.cond(flip, flipped, plain)
