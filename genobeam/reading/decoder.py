"""Turns stored records into a batch for a model: decoded, cropped and augmented.

Each array is treated as its feature declares, whatever its name.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from genobeam.core.arrays import Array, Bools, Columns, Ints
from genobeam.dataset.stored import StoredDataset
from genobeam.reading.buffers import Buffers
from genobeam.reading.options import CODE_TYPES, RecordOptions
from genobeam.reading.view import View
from genobeam.records.encodings import ENCODINGS
from genobeam.records.parser import Batch
from genobeam.records.schema import widen
from genobeam.windows.order import salted_hash

UNKNOWN_CODE = 4
COMPLEMENT_CODES = np.array([3, 2, 1, 0, UNKNOWN_CODE], np.uint8)
_FLOAT16_ONE = np.float16(1).view(np.uint16)


class Draws(NamedTuple):
    """The augmentation of each record."""

    shifts: Ints
    """In base pairs."""
    steps: Ints
    """In steps of jitter."""
    flips: Bools


class Decoder:
    def __init__(self, dataset: StoredDataset, options: RecordOptions) -> None:
        self._schema, self._options = dataset.schema, options
        self._view = view = View(dataset, options)
        self.specs = view.specs
        self._channels = {
            name: (view.channels(feature, flip=False), view.channels(feature, flip=True))
            for name, feature in view.stored.items()
        }

    def batch(
        self, records: Batch, numbers: Ints, epoch: int, buffers: Mapping[str, Buffers]
    ) -> Columns:
        """The records as one array for each feature. Shorter ones are padded at their end."""
        draws, minus = self._draws(numbers, epoch), np.zeros(len(numbers), bool)
        if "strand" in records:
            minus = np.array(records["strand"], object) == "-"
        firsts = {
            "base": self._crop_starts(minus) + draws.shifts + draws.steps * self._view.step,
            "bin": self._view.cut_bins + draws.steps,
            "record": np.zeros(len(numbers), np.int64),
        }
        moved = self._coordinates(records, minus, firsts["base"], draws.flips)
        batch: Columns = {}
        for name, (dtype, _) in self.specs.items():
            feature = self._view.stored[name]
            if name in moved:
                batch[name] = moved[name]
            elif feature.per != "record" or feature.channels or None in feature.shape:
                starts = firsts[feature.per]
                batch[name] = self._arrays(name, records, starts, draws.flips, buffers[name])
            else:
                batch[name] = np.array(records[name], object if dtype == "string" else dtype)
        return batch

    def _draws(self, numbers: Ints, epoch: int) -> Draws:
        """They depend on the record, and not on who reads it."""
        options, most = self._options, self._view.steps
        shifts = steps = np.zeros(len(numbers), np.int64)
        flips = np.full(len(numbers), options.reverse_complement == "always")
        if options.shift or options.reverse_complement is True:
            draws = _random(f"{options.seed}:{epoch}", numbers)
            shifts = (draws >> 1) % (2 * options.shift + 1) - options.shift
            if options.reverse_complement is True:
                flips = (draws & 1).astype(bool)
        if most:
            steps = _random(f"jitter:{options.seed}:{epoch}", numbers) % (2 * most + 1) - most
        return Draws(shifts, steps, flips)

    def _crop_starts(self, minus: Bools) -> Ints:
        """Where the centre crop starts: at the bases that a build of that length would store."""
        size, length = self._schema.length, self._options.length
        if not (size and length):
            return np.zeros(len(minus), np.int64)
        left = size // 2 - length // 2
        return np.where(minus, size - length - left, left)

    def _coordinates(self, records: Batch, minus: Bools, firsts: Ints, flips: Bools) -> Columns:
        """The coordinates of the bases given, where those are not the ones stored."""
        if not (self._options.length or firsts.any() or flips.any()):
            return {}
        moved: Columns = {"strand": np.where(minus ^ flips, "-", "+").astype(object)}
        if {"start", "end"} <= self._view.stored.keys():
            start, end = np.array(records["start"], np.int64), np.array(records["end"], np.int64)
            length = self._view.length or end - start
            moved["start"] = np.where(minus, end - firsts - length, start + firsts)
            moved["end"] = moved["start"] + length
        return moved

    def _arrays(
        self, name: str, records: Batch, firsts: Ints, flips: Bools, buffers: Buffers
    ) -> Array:
        feature, (dtype, shape) = self._view.stored[name], self.specs[name]
        column, is_sequence = records[name], feature.role == "sequence"
        if not is_sequence:
            sizes = [len(values) for values in column]
        elif self._schema.length:
            sizes = [self._schema.length] * len(column)
        else:  # an encoding may hold two bases in a byte
            sizes = [int(size) for size in records["length"]]
        longest = max(sizes)
        batch = buffers.empty((len(column), *(longest if n is None else n for n in shape)), dtype)
        rows = np.moveaxis(batch, -1, 1) if self._view.is_transposed(feature) else batch
        is_padded = None in shape
        if is_sequence and self._is_plain_stack(column, rows, firsts):
            self._place_stack(column, rows, flips)
            return batch
        for out, values, size, first, flip in zip(
            rows, column, sizes, firsts.tolist(), flips.tolist(), strict=True
        ):
            if is_padded:
                out[size:] = UNKNOWN_CODE if is_sequence and dtype in CODE_TYPES else 0
                out = out[:size]
            if is_sequence:
                self._place_sequence(values, size, out, first, flip)
                continue
            channels = self._channels[name][flip]
            if feature.per != "record":
                values = _window(values, first, len(out), flip)
            _copy(values if channels is None else values.take(channels, axis=-1), out)
        return batch

    def _is_plain_stack(self, column: Array | list[Array], out: Array, firsts: Ints) -> bool:
        """Whether the sequences are in one array, with nothing to crop or to shift."""
        size = self._schema.length
        is_whole = out.shape[1] == size and not firsts.any()
        return is_whole and isinstance(column, np.ndarray) and self._schema.codec.abuts(size or 0)

    def _place_stack(self, stored: Array, out: Array, flips: Bools) -> None:
        """Decodes many sequences as if they were one."""
        whole = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        bases = whole.reshape(-1, *out.shape[2:])
        self._place_sequence(stored.reshape(-1, *stored.shape[2:]), len(bases), bases, 0, False)
        if flips.any():
            turned = whole[flips, ::-1]
            whole[flips] = COMPLEMENT_CODES.take(turned) if out.ndim == 2 else turned[..., ::-1]
        if whole is not out:
            out[:] = whole

    def _place_sequence(self, stored: Array, size: int, out: Array, first: int, flip: bool) -> None:
        """Fills `out` from base `first` of the `size` that are stored."""
        codec = self._schema.codec
        if out.ndim == 1:
            codes = ENCODINGS["index"].encode(codec.letters(stored, size))
            codes = _window(codes, first, len(out), flip, UNKNOWN_CODE)
            out[:] = COMPLEMENT_CODES.take(codes) if flip else codes
            return
        is_whole = len(out) == size and not first and not flip
        if is_whole and out.dtype == np.float32 and out.flags.c_contiguous:
            codec.decode_into(stored, out)
            return
        one_hot = _window(codec.decode(stored, size), first, len(out), flip)
        if flip:
            one_hot = one_hot[:, ::-1]
        if out.dtype == np.float16:  # NumPy converts to float16 slowly
            np.multiply(one_hot != 0, _FLOAT16_ONE, out=out.view(np.uint16))
        else:
            out[:] = one_hot


def _random(salt: str, numbers: Ints) -> Ints:
    return (salted_hash(salt, numbers) >> np.uint64(1)).astype(np.int64)


def _window(values: Array, first: int, count: int, flip: bool, missing: int = 0) -> Array:
    """`count` rows from row `first`, with `missing` where there is none, reversed on a flip."""
    if 0 <= first <= len(values) - count:
        window = values[first : first + count]
    else:
        low, high = (min(max(edge, 0), count) for edge in (-first, len(values) - first))
        window = np.empty((count, *values.shape[1:]), values.dtype)
        window[:low] = window[high:] = missing
        window[low:high] = values[first + low : first + high]
    return window[::-1] if flip else window


def _copy(values: Array, out: Array) -> None:
    if values.dtype != np.float16:
        out[:] = values
    elif out.flags.c_contiguous:
        widen(values, out)
    else:  # transposing costs less before the values are widened
        widen(np.moveaxis(values, 0, -1), np.moveaxis(out, 0, -1))
