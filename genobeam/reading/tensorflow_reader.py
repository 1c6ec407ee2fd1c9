"""The reader as a `tf.data.Dataset`."""

import atexit
import threading
import time
from collections.abc import Iterator
from typing import Any

from genobeam.core.arrays import Columns
from genobeam.reading.reader import Reader
from genobeam.records.tensorflow_setup import tensorflow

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
            yield from _EXIT.guard(self._batches(epoch) if is_grouped else self._elements(epoch))

        dataset = tf.data.Dataset.from_generator(generate, output_signature=signature)
        if is_grouped and not options.batch_size:
            dataset = dataset.prefetch(2).unbatch()
        endless = tf.data.INFINITE_CARDINALITY if self._per_epoch else 0
        count = endless if options.epochs is None else len(self)
        # Unless a prefetch comes last, tf.data adds one of its own, which may grow much larger.
        return dataset.apply(tf.data.experimental.assert_cardinality(count)).prefetch(2)
