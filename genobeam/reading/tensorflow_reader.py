"""The reader as a `tf.data.Dataset`."""

import atexit
import threading
import time
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from genobeam.core.arrays import Columns
from genobeam.errors import InputError
from genobeam.reading.reader import Reader
from genobeam.reading.sources import ORIGIN, AnySource, Mixture, Source, Turn
from genobeam.records.schema import Record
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
    def _convert(self, element: Record) -> Record:
        if isinstance(self._source, Mixture) and self._options.batch_size:
            records = len(next(iter(element.values())))
            return element | {ORIGIN: np.full(records, element[ORIGIN], object)}
        return element

    def dataset(self) -> Any:
        tf, source, options = tensorflow(), self._source, self._options
        # Single records cross into TensorFlow in groups, which is faster.
        unbatches = isinstance(source, Source) and not options.batch_size and source.group_size > 1

        def generate() -> Iterator[Columns]:
            position = self._begin()
            if unbatches and isinstance(source, Source):
                epochs = (source.groups(turn, 0, {}) for turn in self._turns(position.epoch))
                yield from _EXIT.guard(chain.from_iterable(epochs))
            else:
                yield from _EXIT.guard(self._elements(position))

        spec = signature(source, is_batched=unbatches or bool(options.batch_size))
        dataset = tf.data.Dataset.from_generator(generate, output_signature=spec)
        return finish(dataset.prefetch(2).unbatch() if unbatches else dataset, source)


def signature(source: AnySource, is_batched: bool) -> dict[str, Any]:
    """The `tf.TensorSpec` of each feature. A size that differs between datasets is left open."""
    tf, options = tensorflow(), source.options
    leading = [options.batch_size if options.drop_remainder else None] if is_batched else []
    if isinstance(source, Source):
        return {
            name: tf.TensorSpec([*leading, *shape], dtype)
            for name, (dtype, shape) in source.specs.items()
        }
    parts = [signature(part, is_batched) for part in source.sources.values()]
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


def finish(dataset: Any, source: AnySource) -> Any:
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
