"""Memory for batches, used again once nothing refers to it.

A fresh array of several megabytes costs more in page faults than decoding into it does. And
TensorFlow copies any array that does not start on a 64-byte boundary.
"""

import math
import weakref
from collections import deque

import numpy as np

from genobeam.core.arrays import Array

_ALIGNMENT = 64
_SPARES = 4


class Buffers:
    """Gives arrays for one feature, during one pass."""

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=_SPARES)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        block = self._spare.pop() if self._spare else None
        if block is None or not size + _ALIGNMENT <= len(block) <= 2 * size + _ALIGNMENT:
            block = np.empty(size + _ALIGNMENT, np.uint8)
        start = -block.ctypes.data % _ALIGNMENT
        # Made from a memoryview, `owner` is the base of every view, and so outlives them all.
        owner = np.frombuffer(block.data[start : start + size], dtype)
        weakref.finalize(owner, self._spare.append, block)
        return owner.reshape(shape)
