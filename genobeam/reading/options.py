"""What all three readers take."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal, Self, TypedDict

from genobeam.errors import InputError, quote, suggest

_LEAST = {"batch_size": 1, "shuffle_buffer": 1, "length": 1, "bins": 1, "world_size": 1}
_LEAST |= {"seed": 0, "epoch": 0, "rank": 0, "shift": 0}


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number from {least}, not {value!r}.")
    return int(value)


class ReadKeywords(TypedDict, total=False):
    batch_size: int | None
    drop_remainder: bool
    bucket: bool
    shuffle: bool
    shuffle_buffer: int | None
    seed: int
    epoch: int
    repeat: bool | int
    tracks: Sequence[int | str] | None
    length: int | None
    bins: int | None
    rank: int
    world_size: int
    even_ranks: bool
    shift: int
    reverse_complement: bool | Literal["always"]


@dataclass(frozen=True)
class ReadOptions:
    """docs/reading.md describes each."""

    batch_size: int | None = None
    drop_remainder: bool = False
    bucket: bool = False
    shuffle: bool = False
    shuffle_buffer: int | None = None
    seed: int = 0
    epoch: int = 0
    repeat: bool | int = False
    tracks: Sequence[int | str] | None = None
    length: int | None = None
    bins: int | None = None
    rank: int = 0
    world_size: int = 1
    even_ranks: bool = False
    shift: int = 0
    reverse_complement: bool | Literal["always"] = False

    @classmethod
    def of(cls, keywords: Any) -> Self:
        known = [field.name for field in fields(cls)]
        for name in keywords.keys() - known:
            raise InputError(f"The readers have no option {quote(name)}.{suggest(name, known)}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None or getattr(ReadOptions, name) is not None:
                object.__setattr__(self, name, whole_number(name, value, least))
        for name in ("drop_remainder", "bucket", "shuffle", "even_ranks"):
            if getattr(self, name) not in (True, False):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if self.shuffle_buffer and not self.shuffle:
            raise InputError("shuffle_buffer has no effect without shuffle=True.")
        if self.rank >= self.world_size:
            raise InputError(f"rank {self.rank} is not below world_size {self.world_size}.")
        if self.repeat is not False and not (isinstance(self.repeat, Integral) and self.repeat > 0):
            raise InputError("repeat must be a number of epochs, or True for no end.")
        if not isinstance(self.reverse_complement, bool) and self.reverse_complement != "always":
            raise InputError(
                "reverse_complement must be False, True (half of the time) or 'always'."
            )
        for name in ("bucket", "drop_remainder"):
            if getattr(self, name) and self.batch_size is None:
                raise InputError(f"{name} needs a batch_size.")

    @property
    def epochs(self) -> int | None:
        """How many epochs one pass has; None for no end."""
        return None if self.repeat is True else int(self.repeat) or 1
