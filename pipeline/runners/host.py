"""Keeps Beam from leaving marks on the program that called genobeam."""

import logging
import queue
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib import metadata

from packaging.specifiers import SpecifierSet

from genobeam.jobs.events import unpack_failure

KNOWN_BEAMS = ">=2.69,<2.80"
"""The versions of Beam whose internals this module was tested with."""
_LOGS = ("apache_beam.runners.common", "apache_beam.runners.portability.fn_api_runner.fn_runner")


def beam_is_known() -> bool:
    return metadata.version("apache-beam") in SpecifierSet(KNOWN_BEAMS)


class Shared:
    """A context for the whole process: the first thread to come enters it, and the last leaves."""

    def __init__(self, context: Callable[[], AbstractContextManager[object]]) -> None:
        self._context, self._entered = context, ExitStack()
        self._users, self._lock = 0, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._entered.enter_context(self._context())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._entered.close()


@Shared
@contextmanager
def root_logger_kept() -> Iterator[None]:
    """Beam calls `logging.basicConfig` at every turn. It does nothing while there is a handler."""
    root, stand_in = logging.getLogger(), logging.StreamHandler()
    stand_in.setLevel(logging.WARNING)
    stand_in.addFilter(_is_not_import_noise)
    if not root.handlers:
        root.addHandler(stand_in)
    try:
        yield
    finally:
        root.removeHandler(stand_in)


@Shared
@contextmanager
def beam_kept() -> Iterator[None]:
    """Puts back the settings that every pipeline overwrites, and spares the caller's `random`.

    Restoring the generator's state instead would make other threads draw the same numbers twice.
    """
    from apache_beam import pipeline

    with ExitStack() as undo:
        # In IPython this hook starts Interactive Beam, which loads scripts from other sites.
        if hook := getattr(pipeline, "alter_label_if_ipython", None):
            undo.callback(setattr, pipeline, "alter_label_if_ipython", hook)
            pipeline.alter_label_if_ipython = lambda transform, pvalueish: None
        if beam_is_known():
            from apache_beam.internal import pickler
            from apache_beam.io.filesystems import FileSystems
            from apache_beam.options.value_provider import RuntimeValueProvider
            from apache_beam.runners.worker import opcounters
            from apache_beam.transforms import util

            for owner, name in (
                (FileSystems, "_pipeline_options"),
                (RuntimeValueProvider, "runtime_options"),
                (pickler, "desired_pickle_lib"),
                (opcounters, "random"),
                (util, "random"),
            ):
                undo.callback(setattr, owner, name, getattr(owner, name))
            undo.callback(_end_idle_threads)
            opcounters.random = util.random = random.Random()
        for log in map(logging.getLogger, _LOGS):
            log.addFilter(_is_news)
            undo.callback(log.removeFilter, _is_news)
        yield


def _end_idle_threads() -> None:
    """Beam's shared pool keeps them for ever. It starts others when it needs them."""
    from apache_beam.utils.thread_pool_executor import shared_unbounded_instance

    with suppress(queue.Empty):
        while True:
            shared_unbounded_instance()._idle_worker_queue.get_nowait().shutdown()


def _is_news(record: logging.LogRecord) -> bool:
    """Neither a failure that the caller is given, nor advice to use Beam's own workers."""
    text = str(record.msg)
    return unpack_failure(text) is None and not text.startswith("If direct_num_workers")


def _is_not_import_noise(record: logging.LogRecord) -> bool:
    """As it is imported, Beam warns of cloud libraries that are missing and unused."""
    return not (record.funcName == "<module>" and "apache_beam" in record.pathname)
