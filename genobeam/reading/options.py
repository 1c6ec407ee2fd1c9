"""What the readers take, and the records that they were asked for."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
import xxhash
from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationInfo, model_validator

from genobeam.arrays import Ints
from genobeam.errors import InputError, quote, suggest

_ONE_HOT_TYPES = ("float32", "float16", "float64", "bool")
CODE_TYPES = ("int64", "int32", "int16", "int8", "uint8")
"""A sequence of one of these types is a number for each base, and not one-hot."""


def whole_number(name: str, value: object, least: int) -> int:
    """Returns an argument as an int, or refuses it."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number from {least}, not {value!r}.")
    return int(value)


def _count(value: object, info: ValidationInfo) -> int:
    return whole_number(str(info.field_name), value, 0)


def _positive(value: object, info: ValidationInfo) -> int:
    return whole_number(str(info.field_name), value, 1)


def _size(value: object, info: ValidationInfo) -> int | None:
    return None if value is None else _positive(value, info)


def _switch(value: object, info: ValidationInfo) -> bool:
    if value not in (True, False):
        raise InputError(f"{info.field_name} must be True or False, not {value!r}.")
    return bool(value)


def _switch_or_none(value: object, info: ValidationInfo) -> bool | None:
    return None if value is None else _switch(value, info)


def _several(value: object) -> tuple[Any, ...] | None:
    if value is None:
        return None
    if isinstance(value, set | frozenset):  # its order differs from one process to the next
        return tuple(sorted(value, key=str))
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _repeat(value: object) -> bool | int:
    if isinstance(value, bool):
        return value
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError("repeat must be a number of epochs, or True for no end.")
    return int(value)


def _flips(value: object) -> object:
    if not isinstance(value, bool) and value != "always":
        raise InputError("reverse_complement must be False, True (half of the time) or 'always'.")
    return value


def _dtype(value: Any) -> str:
    """Returns the name of a type of NumPy, PyTorch or TensorFlow."""
    if isinstance(value, type):
        value = np.dtype(value)
    name = str(getattr(value, "name", value)).removeprefix("torch.")
    if name not in _ONE_HOT_TYPES + CODE_TYPES:
        raise InputError(
            f"dtype cannot be {quote(name)}. For one-hot, choose from {', '.join(_ONE_HOT_TYPES)}. "
            f"For integer codes, choose from {', '.join(CODE_TYPES)}."
        )
    return name


Count = Annotated[int, PlainValidator(_count)]
Size = Annotated[int | None, PlainValidator(_size)]
Switch = Annotated[bool, PlainValidator(_switch)]


class RecordOptions(BaseModel):
    """The options that decide the values of one record."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    seed: Count = 0
    epoch: Count = 0
    tracks: Annotated[tuple[int | str, ...] | None, PlainValidator(_several)] = None
    length: Size = None
    bins: Size = None
    shift: Count = 0
    jitter: Count = 0
    reverse_complement: Annotated[bool | Literal["always"], PlainValidator(_flips)] = False
    channels_first: Switch = False
    dtype: Annotated[str, PlainValidator(_dtype)] = "float32"
    features: Annotated[tuple[str, ...] | None, PlainValidator(_several)] = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Returns the options, or refuses the first keyword that is unknown or has a bad value."""
        if unknown := [name for name in keywords if name not in cls.model_fields]:
            hint = suggest(unknown[0], cls.model_fields)
            raise InputError(f"This reader has no option {quote(unknown[0])}.{hint}")
        try:
            return cls(**keywords)
        except pydantic.ValidationError as error:
            raise InputError(str(error.errors()[0]["ctx"]["error"])) from None


class ReadOptions(RecordOptions):
    """The options of a stream: those of a record, and which records it gives in what order."""

    batch_size: Size = None
    drop_remainder: Switch = False
    bucket: Switch = False
    shuffle: Switch = False
    shuffle_buffer: Size = None
    repeat: Annotated[bool | int, PlainValidator(_repeat)] = False
    rank: Count = 0
    world_size: Annotated[int, PlainValidator(_positive)] = 1
    even_ranks: Annotated[bool | None, PlainValidator(_switch_or_none)] = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.shuffle_buffer and not self.shuffle:
            raise InputError("shuffle_buffer has no effect without shuffle=True.")
        if self.rank >= self.world_size:
            raise InputError(f"rank {self.rank} is not below world_size {self.world_size}.")
        if self.batch_size is None and (self.bucket or self.drop_remainder):
            raise InputError(f"{'bucket' if self.bucket else 'drop_remainder'} needs a batch_size.")
        return self

    def elements(self, records: int) -> int:
        """Returns how many batches these records make, or without a batch size their number."""
        whole, rest = divmod(records, self.batch_size or 1)
        return whole + 1 if rest and not self.drop_remainder else whole

    @property
    def epochs(self) -> int | None:
        """How many epochs one pass has; None for no end."""
        return None if self.repeat is True else int(self.repeat) or 1


NO_RECORDS: Ints = np.zeros(0, np.int64)


class Selection:
    """Some stored splits laid end to end, less the records that are left out.

    A record has a *number* in the whole dataset, and a *place* among those selected.

    Args:
        splits: The numbers of each split's records.
        left_out: Numbers among those, in increasing order.

    Attributes:
        places: The places of each split's records.
    """

    def __init__(self, splits: Sequence[range], left_out: Ints = NO_RECORDS) -> None:
        self.splits, self.left_out = list(splits), left_out
        self._ends = np.cumsum([len(split) for split in splits])
        self._offsets = np.array([split.stop for split in splits]) - self._ends
        gaps = [
            left_out[slice(*left_out.searchsorted([split.start, split.stop]))] - offset
            for split, offset in zip(splits, self._offsets, strict=True)
        ]
        self._kept_before_gap = np.concatenate(gaps) - np.arange(len(left_out))
        ends = (self._ends - np.cumsum([len(each) for each in gaps])).tolist()
        self.places = list(map(range, [0, *ends], ends))

    def __len__(self) -> int:
        return self.places[-1].stop

    @property
    def omission(self) -> str:
        """Text that differs with the records left out, and is empty if there are none."""
        if not len(self.left_out):
            return ""
        return f" less {len(self.left_out)} ({xxhash.xxh32_hexdigest(self.left_out.tobytes())})"

    def numbers(self, places: Ints) -> Ints:
        """Returns the numbers of the records at these places."""
        if len(self.left_out):
            places = places + self._kept_before_gap.searchsorted(places, side="right")
        return np.asarray(places + self._offsets[self._ends.searchsorted(places, side="right")])

    def covering(self, places: range) -> list[range]:
        """Returns the stretches of numbers that hold these places, with any left out between."""
        parts = (split[max(places.start - split.start, 0) :] for split in self.places)
        parts = (part[: max(places.stop - part.start, 0)] for part in parts)
        edges = (self.numbers(np.array([part[0], part[-1]])).tolist() for part in parts if part)
        return [range(first, last + 1) for first, last in edges]
