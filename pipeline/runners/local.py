"""Runs a job on this machine, and watches it so that no failure can leave it hanging."""

import queue
import threading

from genobeam.errors import GenobeamError
from genobeam.jobs import events
from genobeam.jobs.job import Ticket
from genobeam.jobs.plan import Plan
from genobeam.pipeline.runners.pool import Pool
from genobeam.pipeline.runners.runner import Advance, Runner

_STOP_SECONDS = 3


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
        from genobeam.pipeline.runners import engine

        tasks = max(len(plan.shards), len(plan.source.store.tasks) if plan.source.store else 0)

        def work() -> None:
            try:
                counters = engine.run(
                    ticket, plan, min(self.workers, tasks), self._pool, self._flags
                )
                self._events.put({"counters": counters})
            except BaseException as error:
                self._events.put({"error": error})

        thread = threading.Thread(target=work, name="genobeam-engine", daemon=True)
        with events.listening(ticket.output.folder, self._hear):
            thread.start()
            try:
                return self._watch(advance)
            finally:
                self.close()
                thread.join(_STOP_SECONDS)

    def close(self) -> None:
        self._stopping = True
        if self._pool is not None:
            self._pool.close()

    def _hear(self, event: events.Event) -> None:
        if self._stopping and "failure" not in event:
            raise GenobeamError("The job was stopped.")
        self._events.put(event)

    def _watch(self, advance: Advance) -> dict[str, int]:
        while True:
            match self._events.get():
                case {"stage": stage, "done": done}:
                    advance(stage, done)
                case {"counters": counters}:
                    return dict(counters)
                case {"failure": text}:
                    raise events.unpack_failure(text) or RuntimeError(text)
                case {"error": error}:
                    raise events.unpack_failure(str(error)) or error
