"""Turns stored records into a batch for a model: decoded, cropped and flipped.

`View` works out what the options mean for each feature, by its own axis and channels and whatever
its name. `Decoder` applies that with NumPy, and `NativeDecoder` with TensorFlow.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from genobeam.arrays import Array, Columns, Ints, salted_hash
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, quote, some, suggest
from genobeam.reading.options import CODE_TYPES, LETTERS, RecordOptions
from genobeam.reading.placing import Placer
from genobeam.records.batches import LARGE_BYTES, Batch
from genobeam.records.encodings import COMPLEMENT_CODES, ENCODINGS, UNKNOWN_CODE, reverse_complement
from genobeam.records.schema import Axis, StoredFeature
from genobeam.tracks.spec import TrackSpec
from genobeam.tracks.strands import check_reversible
from genobeam.tracks.table import track_positions

_TEXT = StoredFeature(type="bytes", dtype="string")
_NUMBER = StoredFeature(type="int64", dtype="int64")
_COORDINATES = {"chrom": _TEXT, "start": _NUMBER, "end": _NUMBER, "strand": _TEXT}

Where = Callable[[Any, Any, Any], Any]
"""`np.where` or `tf.where`."""


class Spec(NamedTuple):
    """A feature as a reader gives it. None stands for a size that differs between batches."""

    dtype: str
    shape: tuple[int | None, ...]


class Draws(NamedTuple):
    """Random whole numbers for each record. One that the options do not call for is not used."""

    shift: Any
    jitter: Any
    flip: Any


class Cut(NamedTuple):
    """What is given of each record. A field is an array or a tensor, or one value for all."""

    first_base: Any
    """Where the bases that are given start, among the stored ones."""
    jitter: Any
    """How far the bins have moved with them, in base pairs."""
    flip: Any
    turn: Any
    """`flip`, as 0 or 1."""


_UNMOVED = Cut(0, 0, False, 0)


class View:
    """What a reader's options give of a dataset. Raises an InputError if they do not suit it.

    Attributes:
        stored: Every feature of a parsed record.
        specs: The features to give.
        channels: For each of those, the stored channels to give: without a flip, and with one.
            None stands for all, as they are stored.
        length: The bases to give; None where each record has its own number.
        moves: Whether a record's coordinates may differ from the stored ones.
    """

    def __init__(self, dataset: StoredDataset, options: RecordOptions) -> None:
        self._schema, self._options, manifest = dataset.schema, options, dataset.manifest
        self._chosen = None
        if options.tracks is not None:
            self._chosen = track_positions(manifest.tracks, options.tracks)
        self.stored = dict(self._schema.features)
        if dataset.is_basenji and dataset.coordinates:
            self.stored |= _COORDINATES
        self.length = options.length or self._schema.length
        self.moves = any(
            [options.length, options.shift, options.jitter, options.reverse_complement]
        )
        self._bins = {n: f.axis for n, f in self.stored.items() if f.axis and f.per == "bin"}
        self._bin_width = self._schema.bin or 1  # what the option `bins` counts in
        self._check_options(manifest.tracks)
        self._trims = {name: self._trim(axis) for name, axis in self._bins.items()}
        self._step = math.lcm(*(axis.step for axis in self._bins.values()))
        if options.jitter:
            self._check_jitter()
        self.specs = {name: self._spec(name) for name in self._names()}
        self.channels = {name: self._channels(name, manifest) for name in self.specs}

    def cut(self, draws: Draws, is_minus: Any, where: Where) -> Cut:
        """Returns the crop and the augmentation of some records."""
        options, steps = self._options, self._options.jitter // self._step
        shift = draws.shift % (2 * options.shift + 1) - options.shift if options.shift else 0
        jitter = (draws.jitter % (2 * steps + 1) - steps) * self._step if steps else 0
        turn = int(options.reverse_complement == "always")
        if options.reverse_complement is True:
            turn = draws.flip % 2
        return Cut(self._crop_start(is_minus, where) + shift + jitter, jitter, turn == 1, turn)

    def first_row(self, name: str, cut: Cut) -> Any:
        """Returns where the rows that are given of a feature start, among the stored ones.

        Rows that lie between bases start one later on a flip, so they may end past the stored ones.
        """
        if name not in self._bins:
            return cut.first_base
        first = self._trims[name] + cut.jitter // self._bins[name].step
        return first + cut.turn if self.stored[name].between_bases else first

    def rows(self, name: str) -> int | None:
        """Returns how many rows are given of a feature with an axis; None if records differ."""
        if name in self._bins:
            return (self._bins[name].count or 0) - 2 * self._trims[name]
        return self.length

    def coordinates(self, stored: Batch, cut: Cut, is_minus: Any, where: Where) -> Batch:
        """Returns the strand of the bases that are given, and their place if it is stored."""
        moved = {"strand": where(is_minus != cut.flip, "-", "+")}
        if stored.keys() >= {"start", "end"}:
            start, end = stored["start"], stored["end"]
            length = self.length or end - start
            moved["start"] = where(is_minus, end - cut.first_base - length, start + cut.first_base)
            moved["end"] = moved["start"] + length
        return moved

    def is_transposed(self, feature: StoredFeature) -> bool:
        """Tells whether the axis of bases or bins comes last."""
        has_axis = feature.axis is not None and not self.is_text(feature)
        return self._options.channels_first and has_axis

    def is_text(self, feature: StoredFeature) -> bool:
        """Tells whether a feature is a sequence that is given as letters."""
        return feature.role == "sequence" and self._options.dtype == LETTERS

    def _crop_start(self, is_minus: Any, where: Where) -> Any:
        """Returns where the centre crop starts: at the bases that a build of its length stores."""
        size, length = self._schema.length, self._options.length
        if not (size and length):
            return 0
        left = size // 2 - length // 2
        if self._schema.mirrored:
            return left
        return where(is_minus, np.int64(size - length - left), np.int64(left))

    def _trim(self, axis: Axis) -> int:
        """Returns how many bins go from each end. By default, those outside the cropped bases."""
        stored, asked = axis.count or 0, self._options.bins
        most = min(stored, (self.length or 0) // axis.step)
        bins = most = max(most - (stored - most) % 2, 0)
        if asked:
            bins, rest = divmod(asked * self._bin_width, axis.step)
            if rest:
                raise InputError(
                    f"bins={asked} is {asked * self._bin_width:,} bp, which is not a whole number "
                    f"of the dataset's other bins, of {axis.step} bp."
                )
        if not 0 < bins <= most or (stored - bins) % 2:
            raise InputError(
                f"{bins} bins cannot be centred. The dataset has {stored:,} of {axis.step} bp, "
                f"{most:,} fit the sequence, and as many must go from each side."
            )
        return (stored - bins) // 2

    def _names(self) -> list[str]:
        if self._options.features is None:
            return [name for name, f in self.stored.items() if self._chosen_tracks(f) != []]
        if not (names := list(self._options.features)):
            raise InputError("The choice of features is empty.")
        if unknown := [str(name) for name in names if name not in self.stored]:
            raise InputError(
                f"There is no feature {quote(unknown[0])}.{suggest(unknown[0], self.stored)} "
                f"The dataset has {some(list(self.stored), 12)}."
            )
        if empty := [name for name in names if self._chosen_tracks(self.stored[name]) == []]:
            raise InputError(f"The feature {quote(empty[0])} has none of the chosen tracks.")
        return names

    def _chosen_tracks(self, feature: StoredFeature) -> list[int] | None:
        """Returns the channels that the option `tracks` chooses, or None if it does not apply."""
        if self._chosen is None or not (own := feature.tracks):
            return None
        return [at - own.start for at in self._chosen if at in own]

    def _spec(self, name: str) -> Spec:
        feature = self.stored[name]
        if self.is_text(feature):
            return Spec("string", ())
        dtype, shape = feature.dtype.replace("float16", "float32"), list(feature.shape)
        if feature.role == "sequence":
            dtype = self._options.dtype
            shape = [None] if dtype in CODE_TYPES else [None, 4]
        if feature.axis:
            shape[0] = self.rows(name)
        if chosen := self._chosen_tracks(feature):
            shape[-1] = len(chosen)
        if self.is_transposed(feature):
            shape.append(shape.pop(0))
        return Spec(dtype, tuple(shape))

    def _channels(self, name: str, manifest: Manifest) -> tuple[list[int] | None, ...]:
        feature = self.stored[name]
        if feature.channels == "bases":
            return None, COMPLEMENT_CODES[:4].tolist()
        if feature.channels == "strands":
            return None, [at ^ 1 for at in range(feature.shape[-1] or 0)]
        if feature.channels == "tracks":
            tracks, chosen = manifest.tracks_of(name), self._chosen_tracks(feature)
            if self._options.reverse_complement:
                check_reversible(tracks, "reverse_complement", chosen)
            return chosen, [tracks[at].strand_pair for at in chosen or range(len(tracks))]
        return None, None

    def _check_options(self, tracks: list[TrackSpec]) -> None:
        schema, options = self._schema, self._options
        has_bases = any(feature.per == "base" for feature in self.stored.values())
        if self.moves and not (has_bases or self._bins):
            raise InputError(
                "These records, like stored predictions, have nothing for each base or bin. "
                "They cannot be cropped, shifted or reverse-complemented."
            )
        if options.shift and not has_bases:
            raise InputError("shift needs a dataset with a sequence or another per-base feature.")
        for name, axis in self._bins.items():
            if name.startswith("target/") and options.shift >= axis.step:
                raise InputError(
                    f"shift={options.shift} would move the sequence off the {axis.step} bp bins of "
                    f"{name}. To move it together with every output, use jitter."
                )
        if schema.length is None and (options.length or options.jitter):
            name = "length" if options.length else "jitter"
            raise InputError(f"{name} does not apply to variable-length records.")
        if options.length and schema.length and options.length > schema.length:
            raise InputError(
                f"length {options.length:,} is more than the {schema.length:,} bases stored. "
                "genobeam convert --length widens a dataset."
            )
        if options.reverse_complement and any(not track.sum_stat for track in tracks):
            raise InputError("reverse_complement needs a valid targets.txt, for the strand pairs.")
        if options.bins and not self._bins:
            raise InputError("bins needs a dataset with targets.")

    def _check_jitter(self) -> None:
        jitter, length = self._options.jitter, self.length or 0
        if not (reach := jitter - jitter % self._step):
            raise InputError(
                f"jitter={jitter} is less than one bin. Give it in base pairs, from {self._step}."
            )
        margins = [self._trims[name] * axis.step for name, axis in self._bins.items()]
        margin = min([((self._schema.length or 0) - length) // 2, *margins])
        build, read = f"--length {length + 2 * reach}", f"length={length}"
        if spans := [(self.rows(name) or 0) * axis.step for name, axis in self._bins.items()]:
            build += f" --crop {(length - min(spans)) // 2}"
            read += f", bins={min(spans) // self._bin_width}"
        if margin < reach:
            raise InputError(
                f"jitter={jitter} needs {reach:,} bp to spare on each side, but length and bins "
                f"leave {margin:,}. Ask for fewer, or build with {build} and read with {read}."
            )


_ALIGNMENT = 64
_SPARES = 4
_REUSED_FROM = 1 << 16


class Buffers:
    """Gives arrays for one feature, to any thread, and reuses those that have been let go.

    A fresh array of several megabytes costs more in page faults than decoding into it does. And
    TensorFlow copies any array that does not start on a 64-byte boundary.
    """

    def __init__(self) -> None:
        self._spare: deque[memoryview] = deque(maxlen=_SPARES)

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffers, ()

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        """Returns an array with any content, which is aligned unless it is small."""
        if (size := math.prod(shape) * np.dtype(dtype).itemsize) < _REUSED_FROM:
            return np.empty(shape, dtype)
        try:
            block = self._spare.pop()
        except IndexError:
            block = memoryview(b"")
        if not size <= len(block) <= 2 * size:
            fresh = np.empty(size + _ALIGNMENT, np.uint8)
            block = fresh.data[-fresh.ctypes.data % _ALIGNMENT :][:size]
        # Made from a memoryview, `owner` is the base of every view, and so outlives them all.
        owner = np.frombuffer(block[:size], dtype)
        weakref.finalize(owner, self._spare.append, block)
        return owner.reshape(shape)


class Decoder:
    """Makes batches of NumPy arrays from stored records.

    Attributes:
        specs: The features that it gives.
        needs: The stored features that it must be given for those.
    """

    def __init__(self, dataset: StoredDataset, options: RecordOptions) -> None:
        self._schema, self._options = dataset.schema, options
        self._view, self._codec = View(dataset, options), dataset.schema.codec
        self.specs = self._view.specs
        self._sequences_abut = self._codec.abuts(self._schema.length or 0)
        needs = set(self.specs)
        if needs & {"start", "end"}:
            needs |= {"start", "end", "strand"}
        if options.length:
            needs.add("strand")
        if self._schema.length is None:
            needs.add("length")
        self.needs = [name for name in self._view.stored if name in needs]
        self._placers = {
            name: self._placer(name, feature)
            for name, feature in self._view.stored.items()
            if name in self.specs and (feature.axis or feature.channels or None in feature.shape)
        }

    def batch(
        self, records: Batch, numbers: Ints, epoch: int, buffers: Mapping[str, Buffers]
    ) -> Columns:
        """Returns one array for each feature. Shorter records are padded at their end."""
        view, count = self._view, len(numbers)
        cut, moved = _UNMOVED, {}
        if view.moves:
            is_minus = np.zeros(count, bool)
            if "strand" in records:
                is_minus = np.asarray(records["strand"], object) == "-"
            cut = view.cut(self._draws(numbers, epoch), is_minus, np.where)
            places = {n: np.array(records[n], np.int64) for n in records.keys() & {"start", "end"}}
            moved = view.coordinates(places, cut, is_minus, np.where)
        batch: Columns = {}
        for name, (dtype, _) in self.specs.items():
            if name not in self._placers:
                values = moved[name] if name in moved else records[name]
                batch[name] = np.array(values, object if dtype == "string" else dtype)
            elif dtype == "string":
                batch[name] = self._texts(name, records, cut)
            else:
                batch[name] = self._arrays(name, records, cut, buffers[name])
        return batch

    def _placer(self, name: str, feature: StoredFeature) -> Placer:
        if feature.role != "sequence":
            every = list(range(feature.shape[-1] or 0)) if feature.channels else None
            own, flipped = (None if each == every else each for each in self._view.channels[name])
            return Placer(feature.axis is not None, own, flipped)
        if self.specs[name].dtype in CODE_TYPES:
            return Placer(True, opposites=COMPLEMENT_CODES, missing=UNKNOWN_CODE)
        return Placer(True, None, self._view.channels[name][1], is_one_hot=True)

    def _draws(self, numbers: Ints, epoch: int) -> Draws:
        """Draws by each record's number, so that it makes no difference who reads it."""
        options = self._options
        both: Any = 0
        if options.shift or options.reverse_complement is True:
            both = _random(f"{options.seed}:{epoch}", numbers)
        jitter = _random(f"jitter:{options.seed}:{epoch}", numbers) if options.jitter else 0
        return Draws(shift=both >> 1, jitter=jitter, flip=both)

    def _texts(self, name: str, records: Batch, cut: Cut) -> Array:
        """Returns sequences as `str` objects, with N where a shift passes the stored bases."""
        texts = []
        for stored, size, first, flip in self._each(name, records, cut):
            text, count = self._codec.text(stored, size), self._view.length or size
            text = (b"N" * -first + text[max(first, 0) :])[:count].ljust(count, b"N")
            texts.append((reverse_complement(text) if flip else text).decode())
        return np.array(texts, object)

    def _arrays(self, name: str, records: Batch, cut: Cut, buffers: Buffers) -> Array:
        feature, (dtype, shape) = self._view.stored[name], self.specs[name]
        column, placer, is_sequence = records[name], self._placers[name], feature.role == "sequence"
        length, each = self._schema.length or 0, None
        is_stack = isinstance(column, np.ndarray) and None not in shape
        if is_stack and self._view.moves:  # cutting records together takes more copies
            is_stack = len(column) > 1 and column.nbytes < LARGE_BYTES * len(column)
        if not is_stack or (is_sequence and not self._sequences_abut):
            each = self._each(name, records, cut)
            length = max([size for _, size, _, _ in each])
        batch = buffers.empty((len(column), *[length if n is None else n for n in shape]), dtype)
        rows = np.moveaxis(batch, -1, 1) if self._view.is_transposed(feature) else batch
        if each is None:
            if is_sequence:  # decoded as if they were one
                bases = self._bases(column.reshape(-1, *column.shape[2:]), len(column) * length)
                column = bases.reshape(len(column), length, *bases.shape[1:])
            placer.place(column, rows, self._view.first_row(name, cut), cut.flip)
            return batch
        for at, (values, size, first, flip) in enumerate(each):
            out = rows[at : at + 1]
            if None in shape:
                out[:, size:], out = placer.missing, out[:, :size]
            placer.place(
                (self._bases(values, size) if is_sequence else values)[None], out, first, flip
            )
        return batch

    def _each(self, name: str, records: Batch, cut: Cut) -> list[tuple[Array, int, int, bool]]:
        """Returns each record's stored array, its length, its first row to give, and its flip."""
        column = records[name]
        if self._view.stored[name].role != "sequence":
            sizes = [len(values) for values in column]
        elif self._schema.length:
            sizes = [self._schema.length] * len(column)
        else:  # an encoding may hold two bases in a byte
            sizes = [int(size) for size in records["length"]]
        firsts, flips = (
            value.tolist() if isinstance(value, np.ndarray) else [value] * len(column)
            for value in (self._view.first_row(name, cut), cut.flip)
        )
        return list(zip(column, sizes, firsts, flips, strict=True))

    def _bases(self, stored: Array, size: int) -> Array:
        """Returns a stored sequence as codes or as one-hot rows, whichever the options ask for."""
        if self._options.dtype not in CODE_TYPES:
            return self._codec.one_hot(stored, size)
        index = ENCODINGS["index"]
        return stored if self._codec is index else index.encode(self._codec.letters(stored, size))


def _random(salt: str, numbers: Ints) -> Ints:
    return (salted_hash(salt, numbers) >> np.uint64(1)).astype(np.int64)
