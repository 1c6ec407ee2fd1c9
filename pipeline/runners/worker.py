"""A worker process. A local one runs the tasks that come over its connections, without Beam."""

import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from genobeam import imports

ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "GRPC_VERBOSITY": "NONE",
    # glibc would hand each record's buffers back to the kernel, and fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
_task = threading.local()


def main(kind: str, *descriptors: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver decides what Ctrl-C means
    threading.excepthook = _die
    threading.Thread(target=_follow_driver, daemon=True).start()
    _import(with_tensorflow=kind == "tensorflow")
    from genobeam.jobs import events

    with events.listening("", lambda event: _task.connection.send(event)):
        for descriptor in descriptors:
            os.set_inheritable(int(descriptor), False)  # or a task's child would hide our death
            threading.Thread(target=_serve, args=[Connection(int(descriptor))], daemon=True).start()
        threading.Event().wait()


def dask_setup(worker: Any) -> None:
    """Dask calls this before a batch job's worker connects, so no task waits for an import."""
    _import(with_tensorflow=True)
    with imports.without(imports.BEAM_EXTRAS):
        import apache_beam.runners.dask.transform_evaluator  # noqa: F401

        import genobeam.transforms.stages  # noqa: F401


def _import(with_tensorflow: bool) -> None:
    imports.own_process()
    with imports.without(()):  # hides nothing, but pauses the garbage collector
        import genobeam.jobs.genome_source
        import genobeam.jobs.tasks  # noqa: F401
        from genobeam.imports import tensorflow
    if with_tensorflow:
        tensorflow()


def _serve(connection: Connection) -> None:
    from genobeam.jobs import events

    _task.connection = connection
    with suppress(EOFError, ConnectionError):
        while True:
            call = connection.recv()
            try:
                reply = {"result": call.run()}
            except Exception as error:
                reply = {"failure": events.pack_failure(error)}
            connection.send(reply)


def _follow_driver() -> None:
    sys.stdin.read()
    os._exit(0)


def _die(failure: Any) -> None:
    traceback.print_exception(failure.exc_value)
    os._exit(1)
