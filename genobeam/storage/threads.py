"""Many small requests at once, where waiting for a store or a network disk is the cost."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 32
_BATCH = 512


def in_threads(action: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yields the action's results in order, and holds only one batch of them at a time."""
    with ThreadPoolExecutor(_THREADS) as pool:
        for first in range(0, len(items), _BATCH):
            yield from pool.map(action, items[first : first + _BATCH])
