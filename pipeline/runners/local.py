"""Runs a job on this machine, and watches it so that no failure leaves it hanging.

Beam's FnApiRunner runs the graph in memory, and each task goes to a worker of genobeam's own.
Beam's worker processes would each import Beam, listen on every interface, and hang the job if one
of them died.
"""

import ctypes
import os
import queue
import shutil
import threading
import uuid
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from genobeam import imports
from genobeam.cores import usable_cores
from genobeam.dataset.containers import CONTAINERS
from genobeam.errors import InputError
from genobeam.jobs.plan import Plan
from genobeam.jobs.stages import Done, Stage, StageName, run_task
from genobeam.jobs.staging import StagedJob
from genobeam.options.groups import FormatOptions, JobOptions
from genobeam.pipeline.runners import Advance, Runner, workers_that_fit
from genobeam.pipeline.runners.pool import Pool, Stopped

_STOP_SECONDS = 3
_POLL_SECONDS = 0.2
_BUNDLES_A_WORKER = 2
"""Beam deals out work once. With more bundles than workers, one that ends early finds more."""

_Event = tuple[StageName, int] | dict[str, int] | BaseException
"""Progress, the counters of the finished job, or why it failed."""


class LocalRunner(Runner):
    """Runs the tasks in a pool of processes, or in this process if there is one worker."""

    def __init__(self, config: JobOptions, flags: Sequence[str], values: Namespace) -> None:
        """Takes Beam's flags, and the values of those among them that size a local run."""
        if not config.wait:
            raise InputError("--no-wait needs a cluster: a local job ends with its command.")
        self._asked = config.workers or max(values.direct_num_workers or 0, 0)
        self.workers = self._asked or usable_cores()
        self._turns = threading.Semaphore(self.workers)
        mode = values.direct_running_mode
        has_processes = mode == "multi_processing" if mode else self.workers > 1
        uses_tensorflow = (
            not isinstance(config, FormatOptions)
            or CONTAINERS[config.format].is_native_to_tensorflow
        )
        self._flags = list(flags)
        self._events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        self._pool = (
            Pool(self.workers, self._events.put, uses_tensorflow) if has_processes else None
        )
        self._threads = ThreadPoolExecutor(self.workers, "genobeam-task")
        self._stopping = False

    def start_early(self, out: str) -> None:
        if self._pool:  # where an output stands already, the job may prove to be up to date
            self._pool.fork(expects_work=not os.path.exists(out))

    def warm_up(self) -> None:
        if self._pool:
            self._pool.warm_up("tensorflow")

    def run(self, staged: StagedJob, plan: Plan, advance: Advance) -> dict[str, int]:
        with suppress(AttributeError):  # only glibc has this, and keeps what planning has freed
            ctypes.CDLL(None).malloc_trim(0)
        if self._pool:  # only now, so that their memory does not add to the search's
            self._pool.warm_up("numpy")
        largest = int(plan.record_bytes.max())
        if not self._asked and (fitting := workers_that_fit(largest)) < self.workers:
            self._turns = threading.Semaphore(fitting)
            self.tell(
                f"Using {fitting} of {self.workers} cores, since more workers may not fit in "
                "memory. --workers sets their number."
            )
        engine = threading.Thread(
            target=self._run_engine, args=(staged,), name="genobeam-engine", daemon=True
        )
        try:
            engine.start()
            while isinstance(event := self._next_event(), tuple):
                advance(*event)
            if isinstance(event, BaseException):
                raise event
            return event
        finally:
            self.close()
            if engine.is_alive():
                engine.join(_STOP_SECONDS)

    def close(self) -> None:
        """Returns once no task runs, since the output's lock must outlast them all."""
        self._stopping = True
        if self._pool:
            self._pool.close()
        self._threads.shutdown(cancel_futures=True)

    def execute(self, stage: Stage, staged: StagedJob, element: Any) -> Done | None:
        """Runs one task for the graph. Its error goes to `run`, and not to Beam's log."""

        def report(done: int) -> None:
            self._check_running()
            self._events.put((stage.name, done))

        call = partial(run_task, stage, staged, element)
        try:
            with self._turns:
                self._check_running()
                if self._pool:
                    return self._pool.run(call, report, stage.needs_tensorflow(staged))
                return self._threads.submit(call, report).result()
        except Exception as error:
            if not self._stopping:
                self._events.put(error)
            self._stopping = True
            return None

    def _check_running(self) -> None:
        if self._stopping:
            raise Stopped

    def _next_event(self) -> _Event:
        while True:  # a signal that another thread receives does not end an endless wait
            with suppress(queue.Empty):
                return self._events.get(timeout=_POLL_SECONDS)

    def _run_engine(self, staged: StagedJob) -> None:
        try:
            self._events.put(self._run_graph(staged))
        except BaseException as error:
            self._events.put(error)

    def _run_graph(self, staged: StagedJob) -> dict[str, int]:
        """Imports Beam too, which in the main thread Ctrl-C could leave half imported."""
        with imports.without(imports.BEAM_EXTRAS):
            import apache_beam as beam
            from apache_beam.options.pipeline_options import PipelineOptions
            from apache_beam.runners.portability.fn_api_runner import FnApiRunner
        from genobeam.transforms.stages import add_job, counters

        self._check_running()
        bundles = _BUNDLES_A_WORKER * self.workers if self.workers > 1 else 1
        options = PipelineOptions(
            self._flags,
            direct_num_workers=min(bundles, staged.most_tasks),
            direct_running_mode=None,  # as "in_memory", without advice to use Beam's own workers
        )
        engine, name = FnApiRunner(), uuid.uuid4().hex
        _runners[name] = self
        pipeline = beam.Pipeline(engine, options)
        shutil.rmtree(pipeline.local_tempdir)  # only `Pipeline.run` would, and it pickles twice
        add_job(pipeline, staged, partial(_execute, name))
        return counters(engine.run_pipeline(pipeline, options))


_runners: WeakValueDictionary[str, LocalRunner] = WeakValueDictionary()
"""Beam pickles its graph even to run it in memory, so the graph holds only a runner's name."""


def _execute(runner: str, stage: Stage, staged: StagedJob, element: Any) -> Done | None:
    return _runners[runner].execute(stage, staged, element)
