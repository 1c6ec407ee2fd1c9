"""The features of a dataset's records, as the manifest states them."""

import math
from functools import cache
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, field_validator

from genobeam.arrays import Array
from genobeam.records.encodings import ENCODINGS, Encoding

Record: TypeAlias = dict[str, Any]
"""Feature values by name: `str` for text, numbers, and arrays in their stored form."""

Per = Literal["base", "bin", "record"]
Channels = Literal["bases", "strands", "tracks"]
DType = Literal[
    "string", "bool", "int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"
]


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
    """What the first axis runs along. Bases and bins are cropped and reversed with the window."""
    channels: Channels | None = None
    """What the last axis holds, where the other strand has it in another order.

    `bases` are A, C, G and T. `strands` are pairs, each a plus and a minus channel. `tracks` are
    the dataset's tracks, which change places with their `strand_pair`.
    """
    role: Literal["sequence", "label", "label_mask", "is_peak"] | None = None
    """A sequence is stored in the dataset's encoding. A label has the manifest's `classes`, and
    its mask is 0 where it is missing. `is_peak` is 1 for a row and 0 for a matched negative."""

    @classmethod
    def array(cls, dtype: str, *shape: int | None, **behaviour: Any) -> Self:
        return cls.model_validate({"type": "bytes", "dtype": dtype, "shape": shape} | behaviour)

    @classmethod
    def of_column(cls, column: Array, **behaviour: Any) -> Self:
        """The feature that holds one row of a column of text or numbers."""
        if column.dtype.kind == "T":
            return cls(type="bytes", dtype="string")
        if column.dtype.kind == "f":
            return cls(type="float", dtype="float32", shape=column.shape[1:], **behaviour)
        return cls(type="int64", dtype="int64", shape=column.shape[1:], **behaviour)

    @classmethod
    def of_sequence(cls, encoding: str, length: int | None) -> Self:
        codec = ENCODINGS[encoding]
        shape: list[int | None] = list(codec.shape(length or 0))
        if length is None:
            shape[0] = None
        return cls.array(codec.dtype, *shape, per="base", channels="bases", role="sequence")

    @classmethod
    def of_tracks(cls, bins: int, tracks: int, dtype: str = "float16") -> Self:
        return cls.array(dtype, bins, tracks, per="bin", channels="tracks")

    @classmethod
    def of_mask(cls, bins: int) -> Self:
        return cls.array("bool", bins, per="bin")

    @property
    def is_array(self) -> bool:
        return self.type == "bytes" and self.dtype != "string"

    @property
    def size(self) -> int:
        """Bytes of an array of fixed shape; 0 for any other feature."""
        if not self.is_array:
            return 0
        return math.prod(n or 0 for n in self.shape) * np.dtype(self.dtype).itemsize

    def widened(self) -> Self:
        return self.model_copy(update={"dtype": "float32"})

    def view(self, raw: bytes | memoryview) -> Array:
        """The array in `raw`, not copied. Raises ValueError if it has the wrong size."""
        return np.frombuffer(raw, self.dtype).reshape([-1 if n is None else n for n in self.shape])


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True)

    record: Literal["Example", "SequenceExample"]
    length: PositiveInt | None
    """The window length in base pairs, or None if each record has its own `length`."""
    crop: NonNegativeInt = 0
    bin: PositiveInt | None = None
    encoding: str
    features: dict[str, StoredFeature]

    @field_validator("encoding")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in ENCODINGS:
            raise ValueError(f"unknown encoding {name!r}")
        return name

    @property
    def codec(self) -> Encoding:
        return ENCODINGS[self.encoding]

    @property
    def sequences(self) -> list[str]:
        """The features that hold encoded bases. The first is the genome's own."""
        return [name for name, feature in self.features.items() if feature.role == "sequence"]

    @property
    def label(self) -> str | None:
        return self.with_role("label")

    def with_role(self, role: str) -> str | None:
        return next((name for name, f in self.features.items() if f.role == role), None)

    @property
    def target(self) -> str | None:
        """The feature that holds the dataset's tracks."""
        return next((name for name, f in self.features.items() if f.channels == "tracks"), None)

    @property
    def target_dtype(self) -> str:
        return self.features[self.target].dtype if self.target else "float16"

    @property
    def bins(self) -> int | None:
        """The bins of the labelled span."""
        return (self.length - 2 * self.crop) // self.bin if self.length and self.bin else None

    @property
    def fixed_bytes(self) -> int:
        """About how large a serialized record is, without its bases if their number varies."""
        lists = (f.shape for f in self.features.values() if f.type != "bytes" and f.shape)
        numbers = sum(math.prod(n or 0 for n in shape) for shape in lists)
        return sum(feature.size + 24 for feature in self.features.values()) + 4 * numbers

    def widened(self, name: str) -> Self:
        """With this feature as float32."""
        features = self.features | {name: self.features[name].widened()}
        return self.model_copy(update={"features": features})

    def record_bytes(self, lengths: Array) -> Array:
        """About how large the serialized records of these lengths are."""
        if self.length is not None:
            return np.full(len(lengths), self.fixed_bytes)
        return np.asarray(self.fixed_bytes + lengths * self.codec.size(2) // 2)


def widen(half: Array, out: Array | None = None) -> Array:
    """float16 to float32 by table lookup, which is several times faster than NumPy's cast."""
    if half.dtype != np.float16:
        return np.asarray(np.positive(half, out=out, dtype=np.float32))
    return np.asarray(_widened().take(half.view(np.uint16), out=out, mode="clip"))


@cache
def _widened() -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
