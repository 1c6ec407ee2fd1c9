"""The readers' options, and the checks of their values."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationInfo, model_validator

from genobeam.errors import InputError, quote, suggest

_ONE_HOT_TYPES = ("float32", "float16", "float64", "bool")
CODE_TYPES = ("int64", "int32", "int16", "int8", "uint8")
"""A sequence of one of these types is a number for each base, and not one-hot."""
LETTERS = "letters"
"""The `dtype` that gives each sequence as one text."""


def whole_number(name: str, value: object, least: int) -> int:
    """Returns an argument as an int, or refuses it."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number from {least}, not {value!r}.")
    return int(value)


def _whole(least: int) -> PlainValidator:
    return PlainValidator(lambda value, info: whole_number(info.field_name, value, least))


def _switch(value: object, info: ValidationInfo) -> bool:
    if value not in (True, False):
        raise InputError(f"{info.field_name} must be True or False, not {value!r}.")
    return bool(value)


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
    if name not in (*_ONE_HOT_TYPES, *CODE_TYPES, LETTERS):
        raise InputError(
            f"dtype cannot be {quote(name)}. For one-hot, choose from {', '.join(_ONE_HOT_TYPES)}. "
            f"For integer codes, choose from {', '.join(CODE_TYPES)}. For text, give {LETTERS}."
        )
    return name


Count = Annotated[int, _whole(0)]
Size = Annotated[int, _whole(1)]
Switch = Annotated[bool, PlainValidator(_switch)]


class RecordOptions(BaseModel):
    """The options that decide the values of one record. Every reader takes them.

    Attributes:
        seed: With the epoch, it decides the order and the augmentation.
        epoch: The epoch to start with.
        tracks: The tracks to keep, in order, by identifier, by output or by position from 0.
        length: Keep this many central bases, and the bins that they still cover.
        bins: Keep this many central bins. The number removed must be even.
        shift: Move the sequence by up to this many bases, either way.
        jitter: Move the sequence and its targets by whole bins, up to this many bases either way.
        reverse_complement: `True` reverse-complements a random half of the records, and
            `"always"` all of them.
        channels_first: Give `sequence` as (4, length), and `target` as (tracks, bins).
        dtype: The sequence's type. A float type or `bool` gives one-hot. An integer type gives 0 to
            3 for A, C, G and T, and 4 for an unknown base or padding. `"letters"` gives unpadded
            text, with lower case if the encoding keeps it.
        features: The keys to give. From Zarr or Parquet, no other large array is then read.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    seed: Count = 0
    epoch: Count = 0
    tracks: Annotated[tuple[int | str, ...] | None, PlainValidator(_several)] = None
    length: Size | None = None
    bins: Size | None = None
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
    """The further options of the streaming readers: `numpy`, `tensorflow` and `torch`.

    Attributes:
        batch_size: The records in each batch. Without it, they come singly.
        drop_remainder: Leave out an epoch's last batch if it is short.
        bucket: Batch variable-length records with others of similar length.
        shuffle: Use a new random order in each epoch.
        shuffle_buffer: How many records to shuffle among. The default is 256 MiB of them.
        repeat: How many epochs one loop gives, or `True` for no end. No batch spans two epochs.
        rank: The process whose share to read.
        world_size: The number of processes.
        even_ranks: `True` gives every rank the same number of records, and `False` never repeats
            one. By default, shuffled ranks get the same number of batches.
    """

    batch_size: Size | None = None
    drop_remainder: Switch = False
    bucket: Switch = False
    shuffle: Switch = False
    shuffle_buffer: Size | None = None
    repeat: Annotated[bool | int, PlainValidator(_repeat)] = False
    rank: Count = 0
    world_size: Size = 1
    even_ranks: Switch | None = None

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
