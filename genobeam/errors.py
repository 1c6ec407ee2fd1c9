"""The errors genobeam raises on purpose, and helpers that word them."""

import difflib
from collections.abc import Iterable, Sequence


class GenobeamError(Exception):
    """An expected failure. Its text says what went wrong and how to get past it.

    It is the base of genobeam's other errors, so catching it catches them all.

    Example:
        >>> try:
        ...     genobeam.build(fasta="missing.fa", out="dataset")
        ... except genobeam.GenobeamError as error:
        ...     print(type(error).__name__, error.exit_status)
        InputError 2
    """

    exit_status = 1


class InputError(GenobeamError, ValueError):
    """An input file or an option is wrong. It is also a `ValueError`.

    Example:
        >>> try:
        ...     dataset.numpy("train", batch_size=0)
        ... except genobeam.InputError as error:
        ...     print(error)
        batch_size must be a whole number from 1, not 0.
    """

    exit_status = 2


class ValidationError(GenobeamError):
    """A dataset is damaged, or is not what was planned.

    Example:
        >>> try:
        ...     records = list(dataset.numpy("test"))
        ... except genobeam.ValidationError as error:
        ...     print("Copy the dataset again.", error)
    """


class OutputBusyError(GenobeamError):
    """Another run holds the output. The same call will work once that run has ended.

    Example:
        >>> try:
        ...     tiles = genobeam.build(fasta="genobeam-demo/inputs/genome.fa", out="tiles")
        ... except genobeam.OutputBusyError:
        ...     print("Another run is building it. Try again later.")
    """

    exit_status = 75


class StoreError(GenobeamError):
    """An object store failed, and may work later. Unlike an OSError, no input is blamed for it."""


def quote(value: object, width: int = 60) -> str:
    """A user's value, shortened and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= width else text[:width] + "...")


def some(items: Sequence[object], most: int = 5) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def sized(size: float) -> str:
    """A number of bytes, for people."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def suggest(word: str, known: Iterable[str]) -> str:
    """' Did you mean X?', or nothing where no known word is close."""
    close = difflib.get_close_matches(word[:100], list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def from_os_error(error: OSError) -> GenobeamError:
    """Words a failure of the disk or the object store."""
    where = f"{error.filename}: " if error.filename else ""
    return GenobeamError(f"{where}{error.strerror or error}. Check free space and permissions.")
