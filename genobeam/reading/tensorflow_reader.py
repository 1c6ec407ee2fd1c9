"""The reader as a `tf.data.Dataset`."""

from collections.abc import Iterator
from typing import Any

from genobeam.arrays import Columns
from genobeam.reading.reader import Reader
from genobeam.tensorflow_setup import tensorflow


class TensorFlowReader(Reader):
    def dataset(self) -> Any:
        tf, options = tensorflow(), self._options
        is_grouped = bool(options.batch_size) or self._group_size > 1
        leading = [options.batch_size if options.drop_remainder else None] * is_grouped
        signature = {
            name: tf.TensorSpec([*leading, *shape], dtype)
            for name, (dtype, shape) in self._decoder.specs.items()
        }

        def generate() -> Iterator[Columns]:
            epoch = self._take_epoch()
            yield from self._batches(epoch) if is_grouped else self._elements(epoch)

        dataset = tf.data.Dataset.from_generator(generate, output_signature=signature).prefetch(2)
        if is_grouped and not options.batch_size:
            dataset = dataset.unbatch()
        endless = tf.data.INFINITE_CARDINALITY if self._per_epoch else 0
        count = endless if options.epochs is None else len(self)
        return dataset.apply(tf.data.experimental.assert_cardinality(count))
