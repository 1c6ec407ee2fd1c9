"""The features of a dataset's records, as the manifest states them."""

import math
from functools import cache
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from genobeam.arrays import Array
from genobeam.errors import InputError, some
from genobeam.records.encodings import ENCODINGS, Encoding, EncodingName

Record: TypeAlias = dict[str, Any]
"""Feature values by name: `str` for text, numbers, and arrays in their stored form."""

Per = Literal["base", "bin", "record"]
Channels = Literal["bases", "strands", "tracks"]
DType = Literal[
    "string", "bool", "int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"
]


class Axis(BaseModel):
    """Where a feature's rows lie in the stored window, in base pairs.

    Row `k` covers `step` bases from base `offset + k * step`. A sequence has a step of 1.
    """

    model_config = ConfigDict(frozen=True)

    offset: NonNegativeInt
    step: PositiveInt
    count: NonNegativeInt | None
    """None where records differ in length."""

    @classmethod
    def centred(cls, length: int | None, step: int, count: int | None) -> Self:
        """Returns the axis of `count` rows in the middle of a window of this length."""
        spare = 0 if length is None or count is None else max(length - step * count, 0)
        return cls(offset=spare // 2, step=step, count=count)


class StoredFeature(BaseModel):
    """How a feature is stored, and how it behaves. Code acts on this, and never on its name."""

    model_config = ConfigDict(frozen=True)

    type: Literal["bytes", "int64", "float"]
    """The list of `tf.train.Feature` that holds it."""
    dtype: DType
    """Any but `string` in a `bytes` feature is a raw little-endian array."""
    shape: tuple[NonNegativeInt | None, ...] = ()
    """The whole shape, as stored. None stands for a size that differs between records."""
    per: Per = "record"
    """What the first axis runs along: the whole sequence, the labelled span, or neither.

    The readers' `shift` moves the sequence against the labelled span.
    """
    axis: Axis | None = None
    """Where the rows lie, unless it is per record. A `Schema` fills it in if it is left out."""
    channels: Channels | None = None
    """What the last axis holds, where the other strand has it in another order.

    `bases` are A, C, G and T. `strands` are pairs, each a plus and a minus channel. `tracks` are
    consecutive tracks of the manifest, which change places with their `strand_pair`.
    """
    first_track: NonNegativeInt = 0
    """Where its channels are tracks, the position of the first among the manifest's."""
    between_bases: bool = False
    """Each row belongs to the gap before its base, as a cut site does. On the other strand, that
    gap lies before the neighbouring base, so of L rows the flipped row `i` is row `L - i`."""
    role: Literal["sequence", "label", "label_mask", "is_peak"] | None = None
    """A sequence is stored in the dataset's encoding. A label has the manifest's `classes`, and
    its mask is 0 where it is missing. `is_peak` is 1 for a row and 0 for a matched negative."""

    @classmethod
    def array(cls, dtype: str, *shape: int | None, **behaviour: Any) -> Self:
        """Returns a feature that holds a raw array."""
        return cls.model_validate({"type": "bytes", "dtype": dtype, "shape": shape} | behaviour)

    @classmethod
    def of_column(cls, column: Array, **behaviour: Any) -> Self:
        """Returns the feature that holds one row of a column of text or numbers."""
        if column.dtype.kind == "T":
            return cls(type="bytes", dtype="string")
        if column.dtype.kind == "f":
            return cls(type="float", dtype="float32", shape=column.shape[1:], **behaviour)
        return cls(type="int64", dtype="int64", shape=column.shape[1:], **behaviour)

    @classmethod
    def of_sequence(cls, encoding: str, length: int | None) -> Self:
        """Returns the feature that holds encoded bases."""
        codec = ENCODINGS[encoding]
        shape: list[int | None] = list(codec.shape(length or 0))
        if length is None:
            shape[0] = None
        return cls.array(codec.dtype, *shape, per="base", channels="bases", role="sequence")

    @classmethod
    def of_tracks(cls, bins: int, tracks: int, dtype: str = "float16", **place: Any) -> Self:
        """Returns a feature of binned tracks. `place` may give `axis` and `first_track`."""
        return cls.array(dtype, bins, tracks, per="bin", channels="tracks", **place)

    @classmethod
    def of_mask(cls, bins: int) -> Self:
        """Returns the feature that marks some bins."""
        return cls.array("bool", bins, per="bin")

    @property
    def is_array(self) -> bool:
        """Whether it is stored as a raw array, rather than as text or a list of numbers."""
        return self.type == "bytes" and self.dtype != "string"

    @property
    def size(self) -> int:
        """Bytes of an array of fixed shape; 0 for any other feature."""
        if not self.is_array:
            return 0
        return math.prod(n or 0 for n in self.shape) * np.dtype(self.dtype).itemsize

    @property
    def tracks(self) -> range:
        """The positions of its channels among the manifest's tracks; empty if it holds none."""
        count = self.shape[-1] or 0 if self.channels == "tracks" else 0
        return range(self.first_track, self.first_track + count)

    def widened(self) -> Self:
        """Returns the same feature as float32."""
        return self.model_copy(update={"dtype": "float32"})

    def fitted(self, length: int | None, crop: int, bin: int | None) -> Self:
        """Returns the same feature for windows of another size. Bins keep their own width."""
        if self.per == "record":
            return self
        step, span = 1, length
        if self.per == "bin":
            step, span = self.axis.step if self.axis else bin or 1, length and length - 2 * crop
        count = span and span // step
        axis = Axis.centred(length, step, count)
        return self.model_copy(update={"shape": (count, *self.shape[1:]), "axis": axis})


class Schema(BaseModel):
    """The features of a dataset's records, and the window that they describe."""

    model_config = ConfigDict(frozen=True, revalidate_instances="always")

    record: Literal["Example", "SequenceExample"]
    length: PositiveInt | None
    """The window length in base pairs, or None if each record has its own `length`."""
    crop: NonNegativeInt = 0
    """The bases at each end of the window that are outside its labelled span."""
    bin: PositiveInt | None = None
    """The width of the bins of every feature that states no axis of its own."""
    mirrored: bool = True
    """Whether a window's centre has the same index in its sequence on both strands."""
    encoding: EncodingName
    features: dict[str, StoredFeature]

    @field_validator("features")
    @classmethod
    def _with_axes(
        cls, features: dict[str, StoredFeature], info: ValidationInfo
    ) -> dict[str, StoredFeature]:
        length, width = info.data.get("length"), info.data.get("bin") or 1
        return {name: _with_axis(feature, length, width) for name, feature in features.items()}

    def changed(self, **fields: Any) -> Self:
        """Returns the schema with other values in some fields, checked as a new one is."""
        return self.model_validate(dict(self) | fields)

    def lengthened(self, length: int | None) -> Self:
        """Returns the schema with as many more bases at each end, outside the labelled span."""
        if length is None or self.length is None or length == self.length:
            return self
        crop, features = self.crop + (length - self.length) // 2, dict(self.features)
        for name, feature in self.features.items():
            if feature.role == "sequence":
                features[name] = StoredFeature.of_sequence(self.encoding, length)
            elif feature.axis:
                axis = Axis.centred(length, feature.axis.step, feature.axis.count)
                features[name] = feature.model_copy(update={"axis": axis})
        return self.changed(length=length, crop=crop, features=features)

    def with_tracks(self, kept: list[int], added: dict[str, StoredFeature]) -> Self:
        """Returns the schema with some of its tracks, and with those of the added features.

        These follow the tracks of a feature of the same name. A feature with no track left goes.
        """
        features, names = dict(self.features), self.targets
        first = taken = 0
        for name in dict.fromkeys([*names, *added]):
            feature = features.get(name) or added[name]
            own = [at for at in kept if at in feature.tracks] if name in names else []
            if kept[taken : taken + len(own)] != own:
                raise InputError(f"Choose the tracks of {some(names)} in that order.")
            taken += len(own)
            count = len(own) + (len(added[name].tracks) if name in added else 0)
            changes = {"shape": (*feature.shape[:-1], count), "first_track": first}
            features[name], first = feature.model_copy(update=changes), first + count
            if not count:
                del features[name]
        return self.changed(features=features)

    def widened(self, name: str) -> Self:
        """Returns the schema with this feature as float32."""
        return self.changed(features=self.features | {name: self.features[name].widened()})

    @property
    def codec(self) -> Encoding:
        """The encoding of the sequences."""
        return ENCODINGS[self.encoding]

    @property
    def sequences(self) -> list[str]:
        """The features that hold encoded bases. The first is the genome's own."""
        return [name for name, feature in self.features.items() if feature.role == "sequence"]

    @property
    def label(self) -> str | None:
        """The feature that holds the labels."""
        return self.with_role("label")

    def with_role(self, role: str) -> str | None:
        """Returns the name of the first feature with this role."""
        return next((name for name, f in self.features.items() if f.role == role), None)

    @property
    def targets(self) -> list[str]:
        """The features that hold tracks, in the order of the manifest's tracks."""
        names = [name for name, feature in self.features.items() if feature.channels == "tracks"]
        return sorted(names, key=lambda name: self.features[name].first_track)

    @property
    def bins(self) -> int | None:
        """How many bins of the width `bin` the labelled span has."""
        return (self.length - 2 * self.crop) // self.bin if self.length and self.bin else None

    @property
    def fixed_bytes(self) -> int:
        """About how large a serialized record is, without its bases if their number varies."""
        lists = (f.shape for f in self.features.values() if f.type != "bytes" and f.shape)
        numbers = sum(math.prod(n or 0 for n in shape) for shape in lists)
        return sum(feature.size + 24 for feature in self.features.values()) + 4 * numbers

    def record_bytes(self, lengths: Array) -> Array:
        """Returns about how large the serialized records of these lengths are."""
        if self.length is not None:
            return np.full(len(lengths), self.fixed_bytes)
        return np.asarray(self.fixed_bytes + lengths * self.codec.size(2) // 2)


def _with_axis(feature: StoredFeature, length: int | None, width: int) -> StoredFeature:
    """Gives a feature the axis that its `per` implies, or checks the one that it states.

    An axis must be centred, since a flip would otherwise move it.
    """
    if feature.per == "record":
        return feature
    if feature.per == "base":
        axis = Axis.centred(length, 1, length)
    elif feature.shape:
        axis = Axis.centred(length, feature.axis.step if feature.axis else width, feature.shape[0])
    else:
        raise ValueError("a feature that is per bin needs a shape")
    if feature.axis not in (None, axis):
        raise ValueError(f"the axis ({feature.axis}) does not fit its feature, as ({axis}) would")
    return feature.model_copy(update={"axis": axis})


_WIDENED_AT_ONCE = 1 << 17
_FEW_VALUES = 1 << 14
_HALF_INFINITY = 0x7C00
_REBIAS = np.float32(2.0**112)
_SMALLEST = np.uint32(1 << 13).view(np.float32)


def widen(half: Array, out: Array | None = None) -> Array:
    """Converts to float32, and does so for float16 several times as fast as a cast.

    A finite float16's bits, moved to their places in a float32, are its value over 2**112.
    """
    if half.dtype != np.float16:
        return np.asarray(np.positive(half, out=out, dtype=np.float32))
    bits = half.view(np.uint16)
    # TensorFlow's threads take subnormal numbers for zero.
    if half.size < _FEW_VALUES or not _SMALLEST * _REBIAS:
        return np.asarray(_widened().take(bits, out=out, mode="clip"))
    out = np.empty(half.shape, np.float32) if out is None else out
    if len(half) == 1 and half.ndim > 1:
        widen(half[0], out[0])
        return out
    step = max(_WIDENED_AT_ONCE * len(half) // half.size, 1)
    for at in range(0, len(half), step):
        given, part = bits[at : at + step], out[at : at + step]
        is_signed = given.max() >= _HALF_INFINITY
        if is_signed and (given & 0x7FFF).max() >= _HALF_INFINITY:
            _widened().take(given, out=part, mode="clip")
            continue
        moved = part.view(np.int32)
        moved[...] = given.view(np.int16)
        moved <<= 13
        if is_signed:
            moved &= ~0x70000000
        part *= _REBIAS
    return out


@cache
def _widened() -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
