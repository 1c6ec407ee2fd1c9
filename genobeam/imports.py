"""Imports the heavy dependencies when they are needed, or says how to install them."""

import gc
import importlib
import os
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

from genobeam.errors import InputError

_MODULES_OF_EXTRAS = {
    "aws": ("s3fs",),
    "dask": ("distributed", "dask_jobqueue"),
    "gcp": ("gcsfs",),
    "parquet": ("pyarrow",),
    "reads": ("pysam",),
    "torch": ("torch",),
    "vcf": ("pysam",),
    "zarr": ("zarr",),
}
_PIPELINE_LIBRARIES = {"apache_beam": "Apache Beam", "tensorflow": "TensorFlow"}


def require(extra: str, subject: str = "This", *also: str) -> None:
    """Raises an InputError that says how to install one of genobeam's extras, if it is missing.

    Args:
        extra: Its name in setup.py.
        subject: What needs it, in the singular, such as "A BCF".
        also: Further modules of the extra that this use needs.
    """
    if all(map(find_spec, (*_MODULES_OF_EXTRAS[extra], *also))):
        return
    message = (
        f"{subject} needs the '{extra}' extra. In genobeam's checkout, run: "
        f"pip install '.[{extra}]'"
    )
    if extra == "torch":
        message += ". With the readers alone, run: pip install torch torchdata"
    if extra == "parquet":  # the whole of genobeam has it
        message = f"{subject} needs pyarrow. Run: pip install pyarrow"
    raise InputError(message, code="missing-extra")


def require_pipeline(modules: Iterable[str] = tuple(_PIPELINE_LIBRARIES)) -> None:
    """Raises an InputError if Beam or TensorFlow is missing, as in the light install."""
    if missing := [_PIPELINE_LIBRARIES[name] for name in modules if find_spec(name) is None]:
        raise InputError(
            f"This needs {' and '.join(missing)}, which an install of the readers alone leaves "
            "out. In genobeam's checkout, run: pip install .",
            code="missing-extra",
        )


BEAM_EXTRAS = ("pandas", "pyarrow", "bson", "apache_beam.io.gcp.bigquery")
TENSORFLOW_EXTRAS = ("keras.src.optimizers", "pandas")
"""Each library loads its extras if it can, which takes most of a second. No task needs them."""

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_lock = threading.RLock()
_is_own_process = False


def own_process() -> None:
    """Declares that this process is genobeam's command or one of its workers."""
    global _is_own_process
    _is_own_process = True


def is_own_process() -> bool:
    """Returns whether that was declared."""
    return _is_own_process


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


@cache
def tensorflow() -> Any:
    """Imports and returns TensorFlow.

    Unless the caller has set it up otherwise, it is quiet, and takes a GPU's memory only as it
    needs it. It would otherwise take nearly all, even to validate on the CPU.
    """
    require_pipeline(["tensorflow"])
    is_first = "tensorflow" not in sys.modules
    state = random.getstate()
    importlib.import_module("rich.style")  # Keras imports it, and it draws a random number
    random.setstate(state)
    chosen = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, "2")
    try:
        with without(TENSORFLOW_EXTRAS):
            import tensorflow as tf
        for gpu in tf.config.list_physical_devices("GPU") if is_first else ():
            with suppress(RuntimeError):  # another thread has started it
                tf.config.experimental.set_memory_growth(gpu, True)
    finally:
        if not chosen:
            os.environ.pop(_LOG_LEVEL, None)

    return tf
