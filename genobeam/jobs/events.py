"""How tasks tell the process that started them of progress and failure."""

import base64
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

from genobeam import errors
from genobeam.errors import GenobeamError

Stage: TypeAlias = Literal["bin", "write", "validate", "commit"]
Event: TypeAlias = dict[str, Any]
"""`stage` with `done`, a count of further units; or `failure`, text for `unpack_failure`."""

_listeners: dict[str, Callable[[Event], None]] = {}
_UNEXPECTED = "Unexpected"
_FAILURE = re.compile(r"genobeam-failure:(\w+):([A-Za-z0-9+/=]*):")


class PackedFailure(RuntimeError):
    """Its text came from `pack_failure` in another process."""


@contextmanager
def listening(folder: str, listener: Callable[[Event], None]) -> Iterator[None]:
    """Hears this process's tasks for one output, or for all if `folder` is empty.

    The listener stops a task by raising.
    """
    _listeners[folder] = listener
    try:
        yield
    finally:
        if _listeners.get(folder) is listener:
            del _listeners[folder]


def emit(folder: str, event: Event) -> None:
    if listener := _listeners.get(folder) or _listeners.get(""):
        listener(event)


def pack_failure(error: Exception) -> str:
    """Text from which the error can be recovered, whatever a runner wraps around it."""
    if isinstance(error, PackedFailure):
        return str(error)
    if isinstance(error, OSError):
        error = errors.from_os_error(error)
    elif isinstance(error, MemoryError):
        error = GenobeamError("A worker ran out of memory. Try fewer --workers.")
    own = (kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    name = next(own, _UNEXPECTED)
    text = "".join(traceback.format_exception(error)) if name == _UNEXPECTED else str(error)
    encoded = base64.b64encode(text.encode(errors="backslashreplace")).decode()
    return f"{error}\ngenobeam-failure:{name}:{encoded}:"


def unpack_failure(text: str) -> Exception | None:
    if not (found := _FAILURE.findall(text)):
        return None
    name, message = found[-1][0], base64.b64decode(found[-1][1]).decode()
    kind = getattr(errors, name, None)
    if isinstance(kind, type) and issubclass(kind, GenobeamError):
        return kind(message)
    failure = RuntimeError(f"A task failed with {message.strip().splitlines()[-1]}")
    failure.add_note(message)
    return failure
