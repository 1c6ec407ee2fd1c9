"""Runs a job on this machine, and watches it so that no failure can leave it hanging."""

import logging
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from genobeam.errors import GenobeamError
from genobeam.jobs import events
from genobeam.jobs.job import Ticket
from genobeam.jobs.plan import Plan
from genobeam.pipeline.runners.pool import Pool
from genobeam.pipeline.runners.runner import Advance, Runner

_STOP_SECONDS = 3
_POLL_SECONDS = 0.2


class LocalRunner(Runner):
    """Beam's FnApiRunner, which is DirectRunner's engine when it does not download Prism."""

    def __init__(self, workers: int, in_process: bool, flags: list[str]) -> None:
        self.workers, self._flags = workers, flags
        self._events: queue.SimpleQueue[events.Event] = queue.SimpleQueue()
        self._pool = None if in_process else Pool(self._events.put)
        self._stopping = False

    def warm_up(self) -> None:
        if self._pool is not None:
            self._pool.warm_up(self.workers)

    def run(self, ticket: Ticket, plan: Plan, advance: Advance) -> dict[str, int]:
        thread = threading.Thread(
            target=self._work, args=(ticket, plan), name="genobeam-engine", daemon=True
        )
        try:
            thread.start()
            return self._watch(advance)
        finally:
            self.close()
            # The output's lock must outlast every task. A pool's tasks have died with it.
            if thread.is_alive():
                thread.join(_STOP_SECONDS if self._pool else None)

    def close(self) -> None:
        self._stopping = True
        if self._pool is not None:
            self._pool.close()

    def _work(self, ticket: Ticket, plan: Plan) -> None:
        """Imports Beam too, which in the main thread Ctrl-C could leave half imported."""
        tasks = max(len(plan.shards), len(plan.source.store.tasks) if plan.source.store else 0)
        try:
            with events.listening(ticket.output.folder, self._hear):
                with _root_logger_spared():
                    from genobeam.pipeline.runners import engine

                workers = min(self.workers, tasks)
                if not self._stopping:
                    counters = engine.run(ticket, plan, workers, self._pool, self._flags)
                    self._events.put({"counters": counters})
        except BaseException as error:
            self._events.put({"error": error})

    def _hear(self, event: events.Event) -> None:
        if self._stopping and "failure" not in event:
            raise GenobeamError("The job was stopped.")
        self._events.put(event)

    def _watch(self, advance: Advance) -> dict[str, int]:
        while True:
            match self._next_event():
                case {"stage": stage, "done": done}:
                    advance(stage, done)
                case {"counters": counters}:
                    return dict(counters)
                case {"failure": text}:
                    raise events.unpack_failure(text) or RuntimeError(text)
                case {"death": error}:
                    raise error
                case {"error": error}:  # a broken connection can be heard of before its cause
                    cause = events.unpack_failure(str(error))
                    raise cause or (self._pool and self._pool.death()) or error

    def _next_event(self) -> events.Event:
        while True:  # a signal that another thread receives does not end an endless wait
            with suppress(queue.Empty):
                return self._events.get(timeout=_POLL_SECONDS)


@contextmanager
def _root_logger_spared() -> Iterator[None]:
    """Beam's import warns of unused cloud libraries, which would set up the caller's logging."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
