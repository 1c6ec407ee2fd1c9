"""The errors that genobeam raises on purpose, its warnings, and helpers that word them."""

import difflib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


class GenobeamError(Exception):
    """An expected failure. Its text says what went wrong and how to get past it.

    It is the base of genobeam's other errors. Its `code` names the kind of failure for programs,
    and its `exit_status` is the one with which a command ends.

    Example:
        >>> try:
        ...     genobeam.build(fasta="missing.fa", out="dataset")
        ... except genobeam.GenobeamError as error:
        ...     print(type(error).__name__, error.exit_status)
        InputError 2
    """

    exit_status = 1
    code = "failed"

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code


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
    code = "bad-input"


class ValidationError(GenobeamError):
    """A dataset is damaged, or is not what was planned.

    Example:
        >>> try:
        ...     records = list(dataset.numpy("test"))
        ... except genobeam.ValidationError as error:
        ...     print("Copy the dataset again.", error)
    """

    code = "invalid-dataset"


class OutputBusyError(GenobeamError):
    """Another run holds the output. The same call will work once that run has ended.

    Example:
        >>> try:
        ...     tiles = genobeam.build(fasta="genobeam-demo/inputs/genome.fa", out="tiles")
        ... except genobeam.OutputBusyError:
        ...     print("Another run is building it. Try again later.")
    """

    exit_status = 75
    code = "output-busy"


class StoreError(GenobeamError):
    """An object store failed, and may work later. Unlike an OSError, no input is blamed for it."""

    code = "store-failed"


def quote(value: object, width: int = 60) -> str:
    """Returns a user's value in quotes, shortened and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= width else text[:width] + "...")


def some(items: Sequence[object], most: int = 5) -> str:
    """Lists the first few items, and says how many more there are."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(number: int, noun: str) -> str:
    """Returns a number with its noun, as in "1 record" and "1,200 records"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def sized(size: float) -> str:
    """Returns a number of bytes in a fitting unit, as in "1.5 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns " Did you mean X?", or nothing where no known word is close."""
    close = difflib.get_close_matches(word[:100], list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def from_os_error(error: OSError) -> GenobeamError:
    """Returns the error to report for a failure of the disk or the object store."""
    where = f"{error.filename}: " if error.filename else ""
    return GenobeamError(f"{where}{error.strerror or error}. Check free space and permissions.")


Warnings = dict[str, str]
"""The text of each warning, with its code. Programs go by the code, and people by the text."""


@dataclass
class Notes:
    """Gathers what a user should hear about, though it does not stop the run."""

    notices: list[str] = field(default_factory=list)
    """How an input was understood."""
    warnings: Warnings = field(default_factory=dict)
    """What may be a mistake."""
    readings: dict[str, dict[str, str]] = field(default_factory=dict)
    """For the manifest and the plan: by a file's path, what was decided about each subject."""
    shown: set[str] = field(default_factory=set, compare=False, repr=False)

    def tell(self, message: str) -> None:
        """Adds a notice, unless it is there already."""
        if message not in self.notices:
            self.notices.append(message)

    def warn(self, code: str, message: str) -> None:
        """Adds a warning with its code."""
        self.warnings[message] = code

    def record(self, path: str, **decided: str) -> None:
        """Keeps how a file was read, as in `record(path, encoding="cp1250")`."""
        self.readings.setdefault(path, {}).update(decided)

    def extend(self, other: "Notes") -> None:
        """Adds all that other notes hold."""
        for path, decided in other.readings.items():
            self.record(path, **decided)
        for message in other.notices:
            self.tell(message)
        self.warnings |= other.warnings

    def take_new(self) -> list[str]:
        """Returns a line for each notice and warning that has not been shown yet."""
        lines = [f"Note: {text}" for text in self.notices if text not in self.shown]
        lines += [f"Warning: {text}" for text in self.warnings if text not in self.shown]
        self.shown.update(self.notices, self.warnings)
        return lines

    def log(self) -> None:
        """Shows what is new to a Python caller, at the lowest level that is seen by default."""
        for line in self.take_new():
            logging.getLogger("genobeam").warning("%s", line)
