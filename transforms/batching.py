"""A step that works on many elements at once, since a call costs more than a short window does."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam

_MOST_ELEMENTS = 10_000


class InBatches(beam.DoFn):
    """Maps elements one to one. Unlike `BatchElements`, it keeps each one's timestamp.

    Args:
        make: Gives an output for each of a list of elements.
        size: Measures an element.
        most: The size at which a batch is full.
    """

    def __init__(
        self, make: Callable[[list[Any]], Iterable[Any]], size: Callable[[Any], int], most: float
    ) -> None:
        super().__init__()
        self._make, self._size, self._most = make, size, most

    def start_bundle(self) -> None:
        self._held: list[Any] = []
        self._total = 0

    def process(self, element: Any, timed: Any = beam.DoFn.WindowedValueParam) -> Iterator[Any]:
        self._held.append(timed)
        self._total += self._size(element)
        if self._total >= self._most or len(self._held) >= _MOST_ELEMENTS:
            yield from self.finish_bundle()

    def finish_bundle(self) -> Iterator[Any]:
        held = self._held
        self.start_bundle()
        made = self._make([timed.value for timed in held]) if held else ()
        for timed, output in zip(held, made, strict=True):
            yield timed.with_value(output)
