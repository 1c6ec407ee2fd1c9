"""Turns stored records into a batch for a model: decoded, cropped and flipped.

A fresh array of several megabytes costs more in page faults than decoding into it does. And
TensorFlow copies any array that does not start on a 64-byte boundary.

Each array is treated as its feature declares, whatever its name.
"""

import math
import weakref
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from genobeam.arrays import Array, Bools, Columns, Ints
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, quote, some, suggest
from genobeam.reading.options import CODE_TYPES, RecordOptions
from genobeam.records.batches import Batch
from genobeam.records.encodings import ENCODINGS
from genobeam.records.schema import StoredFeature, widen
from genobeam.tracks.strands import check_reversible
from genobeam.tracks.table import track_positions
from genobeam.windows.windows import salted_hash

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


_TEXT = StoredFeature(type="bytes", dtype="string")
_NUMBER = StoredFeature(type="int64", dtype="int64")
COORDINATES = {"chrom": _TEXT, "start": _NUMBER, "end": _NUMBER, "strand": _TEXT}


class Spec(NamedTuple):
    """A feature as a reader gives it. None stands for a size that differs between batches."""

    dtype: str
    shape: tuple[int | None, ...]


class View:
    """Raises an InputError if the options do not suit the dataset.

    Attributes:
        stored: Every feature of a parsed record.
        specs: The features to give.
        length: The bases to give; None where each record has its own number.
        cut_bins: How many bins go from each side.
        step: The base pairs of one step of jitter.
        steps: The most steps of jitter, either way.
    """

    def __init__(self, dataset: StoredDataset, options: RecordOptions) -> None:
        self._schema, self._options = dataset.schema, options
        self._tracks = dataset.manifest.tracks
        self._chosen = None
        if options.tracks is not None:
            self._chosen = track_positions(self._tracks, options.tracks)
        self.stored = dict(self._schema.features)
        if dataset.is_basenji and dataset.coordinates:
            self.stored |= COORDINATES
        self._has_bases = any(feature.per == "base" for feature in self.stored.values())
        bins = [feature.shape[0] for feature in self.stored.values() if feature.per == "bin"]
        self._stored_bins = min(filter(None, bins), default=0)
        self.length = options.length or self._schema.length
        self._check(bool(bins))
        self.cut_bins = self._cut_bins()
        self.step = (self._schema.bin or 1) if bins else 1
        self.steps = options.jitter // self.step
        if options.jitter:
            self._check_jitter()
        self.specs = {name: self._spec(self.stored[name]) for name in self._names()}
        if options.reverse_complement and self._schema.target in self.specs:
            check_reversible(self._tracks, "reverse_complement", self._chosen)

    def channels(self, feature: StoredFeature, flip: bool) -> list[int] | None:
        """The stored channels to give, in order. None stands for all, as they are stored."""
        if feature.channels == "tracks" and flip:
            chosen = self._chosen or range(len(self._tracks))
            return [self._tracks[at].strand_pair for at in chosen]
        if feature.channels == "tracks":
            return self._chosen
        if feature.channels == "bases" and flip:
            return [3, 2, 1, 0]
        if feature.channels == "strands" and flip:
            return [at ^ 1 for at in range(feature.shape[-1] or 0)]
        return None

    def is_transposed(self, feature: StoredFeature) -> bool:
        """Whether the axis of bases or bins comes last."""
        return self._options.channels_first and feature.per != "record"

    def _names(self) -> list[str]:
        names = list(self.stored if self._options.features is None else self._options.features)
        if not names:
            raise InputError("The choice of features is empty.")
        if unknown := [str(name) for name in names if name not in self.stored]:
            raise InputError(
                f"There is no feature {quote(unknown[0])}.{suggest(unknown[0], self.stored)} "
                f"The dataset has {some(list(self.stored), 12)}."
            )
        return names

    def _spec(self, feature: StoredFeature) -> Spec:
        dtype, shape = feature.dtype.replace("float16", "float32"), list(feature.shape)
        if feature.role == "sequence":
            dtype = self._options.dtype
            shape = [None] if dtype in CODE_TYPES else [None, 4]
        if feature.per == "base":
            shape[0] = self.length
        if feature.per == "bin" and shape[0] is not None:
            shape[0] -= 2 * self.cut_bins
        if feature.channels == "tracks" and self._chosen:
            shape[-1] = len(self._chosen)
        if self.is_transposed(feature):
            shape.append(shape.pop(0))
        return Spec(dtype, tuple(shape))

    def _cut_bins(self) -> int:
        """Keeps the bins asked for, or else all that the cropped sequence still covers."""
        stored, width, asked = self._stored_bins, self._schema.bin, self._options.bins
        if not stored or width is None or self.length is None:
            if asked:
                raise InputError("bins needs a dataset with targets.")
            return 0
        most = min(stored, self.length // width)
        most = max(most - (stored - most) % 2, 0)
        bins = asked or most
        if not 0 < bins <= most or (stored - bins) % 2:
            raise InputError(
                f"{bins} bins cannot be centred. The dataset has {stored:,} of {width} bp, "
                f"{most:,} fit the sequence, and as many must go from each side."
            )
        return (stored - bins) // 2

    def _check(self, has_bins: bool) -> None:
        schema, options = self._schema, self._options
        moves_bases = options.length or options.shift or options.jitter
        if (moves_bases or options.reverse_complement) and not (self._has_bases or has_bins):
            raise InputError(
                "These records, like stored predictions, have nothing for each base or bin. "
                "They cannot be cropped, shifted or reverse-complemented."
            )
        if options.shift and not self._has_bases:
            raise InputError("shift needs a dataset with a sequence or another per-base feature.")
        if schema.length is None and (options.length or options.jitter):
            name = "length" if options.length else "jitter"
            raise InputError(f"{name} does not apply to variable-length records.")
        if options.length and schema.length and options.length > schema.length:
            raise InputError(
                f"length {options.length:,} is more than the {schema.length:,} bases stored. "
                "genobeam convert --length widens a dataset."
            )
        if options.reverse_complement and any(not track.sum_stat for track in self._tracks):
            raise InputError("reverse_complement needs a valid targets.txt, for the strand pairs.")

    def _check_jitter(self) -> None:
        jitter, length, reach = self._options.jitter, self.length or 0, self.steps * self.step
        if not self.steps:
            raise InputError(
                f"jitter={jitter} is less than one bin. Give it in base pairs, from {self.step}."
            )
        margin = ((self._schema.length or 0) - length) // 2
        build, read = f"--length {length + 2 * reach}", f"length={length}"
        if self._stored_bins:
            margin = min(margin, self.cut_bins * self.step)
            bins = self._stored_bins - 2 * self.cut_bins
            build += f" --crop {(length - bins * self.step) // 2}"
            read += f", bins={bins}"
        if margin < reach:
            raise InputError(
                f"jitter={jitter} needs {reach:,} bp to spare on each side, but length and bins "
                f"leave {margin:,}. Ask for fewer, or build with {build} and read with {read}."
            )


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
