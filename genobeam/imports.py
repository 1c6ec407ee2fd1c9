"""Imports the heavy dependencies when they are needed, or says how to install them."""

import gc
import importlib
import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any

from genobeam.errors import InputError

_NAMES = {"apache_beam": "Apache Beam", "tensorflow": "TensorFlow"}


def require(*modules: str) -> None:
    """Raises an InputError that says what to install, if one of these is missing."""
    if missing := [_NAMES[module] for module in modules if find_spec(module) is None]:
        raise InputError(
            f"This needs {' and '.join(missing)}, which an install of the readers alone leaves "
            "out. In genobeam's checkout, run: pip install ."
        )


def require_pipeline() -> None:
    require(*_NAMES)


BEAM_EXTRAS = ("pandas", "pyarrow", "bson", "apache_beam.io.gcp.bigquery")
TENSORFLOW_EXTRAS = ("keras.src.optimizers", "pandas")
"""Each library loads its extras if it can, which takes most of a second. No task needs them."""

_lock = threading.RLock()
_is_own_process = False


def own_process() -> None:
    """Says that this process is genobeam's command or one of its workers."""
    global _is_own_process
    _is_own_process = True


@contextmanager
def without(extras: tuple[str, ...]) -> Iterator[None]:
    """Hides these modules from the imports within. A caller's own process gets whole libraries."""
    if not _is_own_process:
        yield
        return
    with _lock:
        hidden: dict[str, Any] = dict.fromkeys(name for name in extras if name not in sys.modules)
        sys.modules.update(hidden)
        gc.disable()  # imports make a million lasting objects, and collecting among them is wasted
        try:
            yield
        finally:
            for name in hidden:
                del sys.modules[name]
            gc.freeze()
            gc.enable()


_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"


@cache
def tensorflow() -> Any:
    """Quietly, unless the caller has chosen a level. TensorFlow reads it once, as it loads."""
    require("tensorflow")
    state = random.getstate()
    importlib.import_module("rich.style")  # Keras imports it, and it draws a random number
    random.setstate(state)
    chosen = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, "2")
    try:
        with without(TENSORFLOW_EXTRAS):
            import tensorflow as tf
    finally:
        if not chosen:
            os.environ.pop(_LOG_LEVEL, None)

    return tf
