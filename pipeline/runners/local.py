"""Runs a job on this machine, and watches it so that no failure can leave it hanging."""

import queue
import shutil
import threading
from contextlib import suppress
from importlib import metadata

from genobeam.errors import GenobeamError
from genobeam.jobs import events
from genobeam.jobs.job import Ticket
from genobeam.jobs.plan import Plan
from genobeam.pipeline.runners import host
from genobeam.pipeline.runners.pool import Pool
from genobeam.pipeline.runners.runner import Advance, Runner, counters

_STOP_SECONDS = 3
_POLL_SECONDS = 0.2


class LocalRunner(Runner):
    """Beam's FnApiRunner, which is DirectRunner's engine when it does not download Prism."""

    def __init__(self, workers: int, in_process: bool, flags: list[str]) -> None:
        self._adapted = host.beam_is_known()
        if not self._adapted:
            # Beam's own worker processes listen on every interface, and hang the job if one dies.
            # Its threads go on writing after another has failed.
            workers, in_process = 1, True
            self.notice = (
                f"Beam {metadata.version('apache-beam')} has not been tested with this genobeam, "
                "so the job runs on Beam's stock runner, with one worker. To use every core, "
                f"upgrade genobeam, or run: pip install 'apache-beam{host.KNOWN_BEAMS}'"
            )
        self.workers, self._flags = workers, flags
        self._events: queue.SimpleQueue[events.Event] = queue.SimpleQueue()
        self._pool = None if in_process else Pool(self._events.put)
        self._stopping = False

    def warm_up(self) -> None:
        if self._pool is not None:
            self._pool.warm_up(self.workers)

    def run(self, ticket: Ticket, plan: Plan, advance: Advance) -> dict[str, int]:
        thread = threading.Thread(
            target=self._work, args=(ticket,), name="genobeam-engine", daemon=True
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

    def _work(self, ticket: Ticket) -> None:
        """Imports Beam too, which in the main thread Ctrl-C could leave half imported."""
        try:
            with events.listening(ticket.output.folder, self._hear), host.beam_kept:
                totals = {} if self._stopping else self._run_graph(ticket)
            self._events.put({"counters": totals})
        except BaseException as error:
            self._events.put({"error": error})

    def _run_graph(self, ticket: Ticket) -> dict[str, int]:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner

        from genobeam.transforms.build import BuildDataset

        if self._adapted:
            from genobeam.pipeline.runners.engine import AdaptedRunner

            runner, mode = AdaptedRunner(self._pool), "multi_threading"
        else:
            runner, mode = FnApiRunner(), "in_memory"
        workers = min(self.workers, max(ticket.shards, ticket.bin_tasks))
        options = PipelineOptions(self._flags, direct_num_workers=workers, direct_running_mode=mode)
        pipeline = beam.Pipeline(runner, options)
        shutil.rmtree(pipeline.local_tempdir)  # only `Pipeline.run` would, and it pickles twice
        pipeline | BuildDataset(ticket)
        return counters(runner.run_pipeline(pipeline, options))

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
