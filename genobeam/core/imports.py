"""Imports Beam and TensorFlow with less work, in processes that no other program shares."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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
