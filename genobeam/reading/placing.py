"""Copies the rows of stored arrays into a batch: cropped, turned round and converted.

Arrays here are stacks. The first axis runs over records, and the second along bases or bins.
"""

import math
from typing import NamedTuple

import numpy as np

from genobeam.arrays import Array, Bools, Ints
from genobeam.records.batches import bytes_at
from genobeam.records.schema import widen

_PIECE_VALUES = 1 << 18
"""Few enough to stay in the processor's cache between the steps."""
_OTHER_BASES = [3, 2, 1, 0]
_FLOAT16_ONE = np.float16(1).view(np.uint16)


class Placer(NamedTuple):
    """Places the values of one feature."""

    has_axis: bool
    channels: list[int] | None = None
    """The stored channels to give. None stands for all, as they are stored."""
    flipped_channels: list[int] | None = None
    is_one_hot: bool = False
    opposites: Array | None = None
    """Where the values are codes of bases, the code of each one's complement."""
    missing: int = 0
    """Fills the rows that lie outside the stored ones."""

    def place(self, values: Array, out: Array, first: Ints | int, flip: Bools | bool) -> None:
        """Fills `out` from row `first` on. That and `flip` may differ between the records."""
        if not self.has_axis:
            self._copy(self._oriented(values, flip), out)
            return
        count = out.shape[1]
        if flip is False and self.channels is None and out.flags.c_contiguous:
            self._copy(self._window(values, first, count), out)
            return
        step = max(_PIECE_VALUES // max(math.prod(values.shape[2:]), 1), 1)
        for at in range(0, count, step):
            piece = out[:, at : at + step]
            start = first + at + flip * (count - 2 * at - piece.shape[1])
            self._copy(self._oriented(self._window(values, start, piece.shape[1]), flip), piece)

    def _window(self, values: Array, first: Ints | int, count: int) -> Array:
        """Returns `count` rows of each record."""
        low, high = (first, first) if isinstance(first, int) else (first.min(), first.max())
        records, stored, *row = values.shape
        if low < 0 or high + count > stored:
            padded = np.full((records, high + count - low, *row), self.missing, values.dtype)
            start, stop = (min(max(edge, 0), stored) for edge in (low, high + count))
            padded[:, start - low : stop - low] = values[:, start:stop]
            return self._window(padded, first - int(low), count)
        if low == high or not values.size:
            return values[:, low : low + count]
        row_bytes = values.itemsize * math.prod(row)
        starts = (np.arange(records) * stored + first) * row_bytes
        found = bytes_at(np.ravel(values).view(np.uint8).data, starts, count * row_bytes)
        return found.view(values.dtype).reshape(records, count, *row)

    def _oriented(self, values: Array, flip: Bools | bool) -> Array:
        """Returns the chosen channels, and for a flipped record those of the other strand."""
        if flip is True:
            return self._flipped(values)
        chosen = values if self.channels is None else values.take(self.channels, axis=-1)
        if flip is not False and flip.any():
            chosen = chosen.copy() if chosen is values else chosen
            chosen[flip] = self._flipped(values[flip])
        return chosen

    def _flipped(self, values: Array) -> Array:
        channels, shape = self.flipped_channels, values.shape
        if self.opposites is not None:
            return self.opposites.take(values[:, ::-1])
        if self.has_axis and values.size:
            # NumPy is slow along a short axis, so a row is moved as one item.
            rows = np.ascontiguousarray(values).reshape(*shape[:2], -1)
            if rows.itemsize == 1 and shape[2:] == (4,) and channels == _OTHER_BASES:
                return rows.view("<u4")[:, ::-1].astype(">u4").view(values.dtype)
            items = rows.view(f"V{rows.itemsize * rows.shape[2]}")
            values = items[:, ::-1].copy().view(values.dtype).reshape(shape)
        return values if channels is None else values.take(channels, axis=-1)

    def _copy(self, values: Array, out: Array) -> None:
        if self.is_one_hot and out.dtype == np.float16:  # NumPy converts to float16 slowly
            np.multiply(values != 0, _FLOAT16_ONE, out=out.view(np.uint16))
        elif values.dtype != np.float16:
            out[...] = values
        elif out.ndim > 2 and out.strides[1] < out.strides[2]:  # it costs less to transpose first
            widen(np.ascontiguousarray(np.moveaxis(values, 1, -1)), np.moveaxis(out, 1, -1))
        else:
            widen(values, out)
