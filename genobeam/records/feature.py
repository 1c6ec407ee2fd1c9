"""`genobeam.Feature`: a feature of the user's own."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import numpy as np
import numpy.typing as npt

from genobeam import storage
from genobeam.arrays import Array
from genobeam.errors import InputError, quote, some
from genobeam.records.schema import DType, Per, Record, StoredFeature

RESERVED = ("sequence", "alt_sequence", "chrom", "start", "end", "strand", "length", "split")
_CHANNELS = (None, "bases", "strands")


class Feature:
    """Declares a value that every record holds, and how it follows the record's sequence.

    The readers crop, shift and reverse-complement it by this declaration.

    Args:
        dtype: `bool`, `uint8`, `int8` to `int64`, `float16` to `float64`, or `string`.
        shape: The sizes that follow the axis of bases or bins.
        per: `"base"` for a value at each stored base, `"bin"` for one in each bin of the labelled
            span, or `"record"` for one value in all.
        make: Takes a window as `ReadWindows` gives it, and returns the value. The first base or
            bin of the value belongs to the first of the window's `sequence`, on either strand.
            It runs in a worker process, so what it prints or logs may not be shown.
        channels: What the last axis holds, if the other strand has it in another order:
            `"bases"` for A, C, G and T, or `"strands"` for pairs of a plus and a minus channel.
        files: The files that `make` reads, so that a change to one is noticed.

    Example:
        >>> def soft_masked(window):
        ...     return np.frombuffer(window["sequence"], np.uint8) >= ord("a")
        >>> repeats = genobeam.Feature("bool", per="base", make=soft_masked)
    """

    def __init__(
        self,
        dtype: npt.DTypeLike,
        shape: int | Sequence[int] = (),
        per: str = "record",
        make: Callable[[Record], Any] | None = None,
        *,
        channels: str | None = None,
        files: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        self.dtype, self.shape = _dtype_name(dtype), _sizes(shape)
        self.per, self.make, self.channels = per, make, channels
        paths = [files] if isinstance(files, str | os.PathLike) else files
        self.files = [storage.absolute(path) for path in paths]
        last = self.shape[-1] if self.shape else 1
        if per not in get_args(Per):
            raise InputError(f"per must be 'base', 'bin' or 'record', not {quote(per)}.")
        if make is not None and not callable(make):
            raise InputError(f"make must be a function of a window, not {quote(make)}.")
        if self.dtype == "string" and (self.shape or per != "record"):
            raise InputError("A string feature is one text for each record, with no shape.")
        if channels not in _CHANNELS:
            raise InputError(f"channels must be 'bases' or 'strands', not {quote(channels)}.")
        if (channels == "bases" and last != 4) or (channels == "strands" and last % 2):
            wanted = "4" if channels == "bases" else "an even number"
            raise InputError(f"With channels={channels!r}, shape must end in {wanted}.")

    def __repr__(self) -> str:
        return f"Feature({self.dtype!r}, shape={self.shape}, per={self.per!r})"


def declare(
    features: Mapping[str, Feature], length: int | None, bins: int | None
) -> dict[str, StoredFeature]:
    """Returns how users' features are stored, in records of this many bases and bins."""
    stored = {}
    for name, feature in features.items():
        if feature.per == "bin" and bins is None:
            raise InputError(f"The feature {quote(name)} is per bin, and the windows have no bins.")
        leading = {"base": [length], "bin": [bins], "record": []}[feature.per]
        lists = {"int64": "int64", "float32": "float"} if feature.per == "record" else {}
        stored[name] = StoredFeature.model_validate(
            {
                "type": lists.get(feature.dtype, "bytes"),
                "dtype": feature.dtype,
                "shape": (*leading, *feature.shape),
                "per": feature.per,
                "channels": feature.channels,
                "role": "label" if name == "label" and feature.dtype in lists else None,
            }
        )
    return stored


def check_names(features: Any) -> dict[str, Feature]:
    """Returns the option `features` as a dict, or refuses it."""
    if not isinstance(features, Mapping):
        raise InputError("features must be a dict of genobeam.Feature, given from Python.")
    for name, feature in features.items():
        if not isinstance(feature, Feature):
            raise InputError(f"The feature {quote(name)} must be a genobeam.Feature.")
        if not (isinstance(name, str) and name and name.isprintable()) or name in RESERVED:
            raise InputError(
                f"A feature cannot be called {quote(name)}. Give it a name other than "
                f"{some(RESERVED, len(RESERVED))}."
            )
    return dict(features)


def place_of(window: Mapping[str, Any]) -> str:
    """Names a window in a message."""
    if not {"chrom", "start", "end"} <= window.keys():
        return "a record"
    return f"the window {window['chrom']}:{window['start']}-{window['end']}"


def conform(name: str, feature: StoredFeature, value: object, window: Mapping[str, Any]) -> Any:
    """Returns a user's value in its stored form, or refuses it if it is not what was declared."""
    try:
        if feature.dtype == "string":
            return _text(value)
        if not feature.shape and _is_plain_number(value, feature.dtype):
            return np.array(value, feature.dtype)
        shape = tuple(window["end"] - window["start"] if n is None else n for n in feature.shape)
        return _array(value, np.dtype(feature.dtype), shape)
    except ValueError as problem:
        raise InputError(f"The feature {quote(name)} of {place_of(window)} {problem}.") from None


def _is_plain_number(value: Any, dtype: str) -> bool:
    """Tells quickly of the commonest values that they need no check."""
    return (type(value), dtype) in ((int, "int64"), (float, "float32")) and abs(value) < 1 << 62


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"is {type(value).__name__}, and is declared as string")
    return str(value)


def _array(value: object, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """Converts a value to this type and shape, or raises a ValueError with the reason.

    An array must fit by its type, so that the first window shows a mistake. Python's numbers have
    no stated precision, and need only fit by kind and range.
    """
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise ValueError("has masked values. Fill them in")
    try:
        given = np.asarray(value)
    except ValueError:
        raise ValueError(f"is not an array of the declared shape {shape}") from None
    if given.ndim and hasattr(value, "dtype"):
        fits = np.can_cast(given.dtype, dtype)
    else:
        fits = given.dtype.kind in {"b": "b", "f": "biuf"}.get(dtype.kind, "biu")
    if not fits:
        found = given.dtype if given.dtype.kind in "biuf" else type(value).__name__
        raise ValueError(f"is {found}, and is declared as {dtype}. Convert it, or declare that")
    if given.shape != shape:
        raise ValueError(f"has the shape {given.shape}, and is declared with {shape}")
    if given.dtype == dtype and dtype.kind != "f":
        return given.copy()  # a user's function may fill the same array for the next window
    with np.errstate(over="ignore"):
        stored = given.astype(dtype)
    if not np.isfinite(stored).all():
        raise ValueError(f"has a value that is NaN or infinite as {dtype}. Fill in missing values")
    if given.dtype.kind != "f" and not np.array_equal(stored, given):
        raise ValueError(f"has a whole number that {dtype} cannot hold")
    return stored


def _dtype_name(dtype: Any) -> str:
    try:
        name = "string" if dtype in ("string", "str", str) else np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    if name not in get_args(DType):
        raise InputError(f"The dtype {quote(name)} is not one of {some(get_args(DType), 12)}.")
    return name


def _sizes(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(operator.index(size) for size in (shape if np.ndim(shape) else [shape]))
    except TypeError:
        sizes = (0,)
    if any(size < 1 for size in sizes):
        raise InputError(f"shape must be whole numbers from 1, not {quote(shape)}.")
    return sizes
