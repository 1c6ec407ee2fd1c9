"""Runs a job on this machine, and watches it so that no failure can leave it hanging."""

import queue
import shutil
import threading
from contextlib import suppress

from genobeam.core import imports
from genobeam.jobs import dispatch, events
from genobeam.jobs.job import Ticket
from genobeam.jobs.plan import Plan
from genobeam.pipeline.runners import host
from genobeam.pipeline.runners.pool import Pool, Threads
from genobeam.pipeline.runners.runner import Advance, Runner, counters

_STOP_SECONDS = 3
_POLL_SECONDS = 0.2
_BUNDLES_A_WORKER = 2
"""Beam deals out work once. With more bundles than workers, one that ends early finds more."""


class LocalRunner(Runner):
    """Beam's FnApiRunner runs the graph in memory, and each task is sent to a worker.

    Beam's own worker processes would each import Beam, listen on every interface, and hang the
    job if one of them died.
    """

    def __init__(self, workers: int, in_process: bool, flags: list[str]) -> None:
        self.workers, self._flags = workers, flags
        self._events: queue.SimpleQueue[events.Event] = queue.SimpleQueue()
        self._pool = Threads() if in_process else Pool(workers, self._events.put)
        self._bundles = workers if in_process else _BUNDLES_A_WORKER * workers
        self._stopping = False

    def warm_up(self) -> None:
        self._pool.warm_up()

    def run(self, ticket: Ticket, plan: Plan, advance: Advance) -> dict[str, int]:
        thread = threading.Thread(
            target=self._work, args=(ticket,), name="genobeam-engine", daemon=True
        )
        try:
            thread.start()
            return self._watch(advance)
        finally:
            self.close()
            if thread.is_alive():
                thread.join(_STOP_SECONDS)

    def close(self) -> None:
        """Returns once no task runs, since the output's lock must outlast them all."""
        self._stopping = True
        self._pool.close()

    def _work(self, ticket: Ticket) -> None:
        """Imports Beam too, which in the main thread Ctrl-C could leave half imported."""
        try:
            with imports.without(imports.BEAM_EXTRAS):
                import genobeam.transforms.build  # noqa: F401
            with (
                events.listening(ticket.output.folder, self._hear),
                dispatch.sent_to(self._pool.execute, ticket) as sent,
                host.beam_kept,
            ):
                totals = {} if self._stopping else self._run_graph(sent)
            self._events.put({"counters": totals})
        except BaseException as error:
            self._events.put({"error": error})

    def _run_graph(self, ticket: Ticket) -> dict[str, int]:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner

        from genobeam.transforms.build import BuildDataset

        bundles = min(self._bundles, max(ticket.shards, ticket.bin_tasks))
        options = PipelineOptions(
            self._flags, direct_num_workers=bundles, direct_running_mode="in_memory"
        )
        runner = FnApiRunner()
        pipeline = beam.Pipeline(runner, options)
        shutil.rmtree(pipeline.local_tempdir)  # only `Pipeline.run` would, and it pickles twice
        pipeline | BuildDataset(ticket)
        return counters(runner.run_pipeline(pipeline, options))

    def _hear(self, event: events.Event) -> None:
        if self._stopping and "failure" not in event:
            raise dispatch.Stopped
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
                case {"error": error}:
                    raise events.unpack_failure(str(error)) or error

    def _next_event(self) -> events.Event:
        while True:  # a signal that another thread receives does not end an endless wait
            with suppress(queue.Empty):
                return self._events.get(timeout=_POLL_SECONDS)
