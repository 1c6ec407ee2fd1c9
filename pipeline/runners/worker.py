"""A worker process. A local one runs a Beam SDK harness for each line on its standard input."""

import gc
import json
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_UNUSED = ("keras.src.optimizers", "pandas", "pyarrow", "bson", "apache_beam.io.gcp.bigquery")
"""Beam and TensorFlow load these if they can, which takes a second. No task needs them."""


def main(kind: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver decides what Ctrl-C means
    requests: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
    threading.Thread(target=_follow_driver, args=(requests,), daemon=True).start()
    threading.excepthook = _die
    with _quick_imports():
        if kind == "tensorflow":
            from genobeam.records.tensorflow_setup import tensorflow

            tensorflow()
        from apache_beam.runners.worker.sdk_worker import SdkHarness

        import genobeam.transforms.shards  # noqa: F401
        from genobeam.jobs import events
    lock = threading.Lock()

    def tell_driver(event: events.Event) -> None:
        with lock:
            sys.stdout.buffer.write(b"\x1e" + json.dumps(event).encode() + b"\n")
            sys.stdout.buffer.flush()

    def serve(address: str, name: str) -> None:
        SdkHarness(address, worker_id=name).run()

    with events.listening("", tell_driver):
        while True:
            threading.Thread(target=serve, args=requests.get(), daemon=True).start()


def dask_setup(worker: Any) -> None:
    """Dask calls this before a batch job's worker connects, so no task waits for an import."""
    with _quick_imports():
        from genobeam.records.tensorflow_setup import tensorflow

        tensorflow()
        import apache_beam.runners.dask.transform_evaluator  # noqa: F401

        import genobeam.transforms.shards  # noqa: F401


@contextmanager
def _quick_imports() -> Iterator[None]:
    gc.disable()  # imports make a million lasting objects, and collecting among them is wasted
    hidden: dict[str, Any] = dict.fromkeys(name for name in _UNUSED if name not in sys.modules)
    sys.modules.update(hidden)
    yield
    for name in hidden:
        del sys.modules[name]
    gc.freeze()
    gc.enable()


def _follow_driver(requests: queue.SimpleQueue[list[str]]) -> None:
    for line in sys.stdin:
        requests.put(json.loads(line))
    os._exit(0)


def _die(failure: Any) -> None:
    traceback.print_exception(failure.exc_value)
    os._exit(1)
