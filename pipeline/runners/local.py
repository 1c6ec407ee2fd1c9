"""Runs a job on this machine, and watches it so that no failure leaves it hanging.

Writing is mostly Python, so each of its workers has a process. Validation is mostly TensorFlow,
which releases the interpreter lock and costs seconds and 600 MB to import, so its workers are
threads that share one. That process imports TensorFlow while the others write.
"""

import json
import multiprocessing
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO, Any

from genobeam import imports
from genobeam.errors import GenobeamError
from genobeam.jobs import dispatch, events
from genobeam.jobs.dispatch import Call, Stopped
from genobeam.jobs.events import Event, PackedFailure
from genobeam.jobs.plan import Plan
from genobeam.jobs.staging import StagedJob
from genobeam.pipeline.runners import host
from genobeam.pipeline.runners.runner import Advance, Runner, counters
from genobeam.pipeline.runners.worker import ENVIRONMENT

_THREADS_A_TENSORFLOW = 8
_LAST_WORDS_SECONDS = 1
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from genobeam.pipeline.runners.worker import main; main(*sys.argv[2:])"
)


class Pool:
    """Runs up to `workers` tasks at once. Each has a connection to a thread of some process."""

    def __init__(self, workers: int, listener: Callable[[Event], None]) -> None:
        self._workers, self._listener = workers, listener
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle = {kind: queue.SimpleQueue[Connection]() for kind in ("plain", "tensorflow")}
        self._started: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def warm_up(self) -> None:
        with self._lock:
            self._start("tensorflow")
            for _ in range(min(self._workers, 2)):
                self._start("plain")

    def execute(self, call: Call) -> Any:
        kind = "tensorflow" if call.needs_tensorflow else "plain"
        with self._lock:
            if self._closed.is_set():
                raise Stopped
            if self._idle[kind].empty() and self._started[kind] < self._workers:
                self._start(kind)
        connection = self._idle[kind].get()
        try:
            connection.send(call)
            while "stage" in (reply := connection.recv()):
                self._listener(reply)
        except (EOFError, OSError):
            self._closed.wait()  # the process's watcher says how it died
            raise Stopped from None
        finally:
            self._idle[kind].put(connection)
        if "failure" in reply:
            raise PackedFailure(reply["failure"])
        return reply["result"]

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for process in self._processes:
                process.kill()
            for process in self._processes:
                process.wait()

    def _start(self, kind: str) -> None:
        threads = _THREADS_A_TENSORFLOW if kind == "tensorflow" else 1
        threads = min(threads, self._workers - self._started[kind])
        ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(threads)), strict=True)
        descriptors = [connection.fileno() for connection in theirs]
        path = json.dumps(list(map(str, sys.path)))
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, path, kind, *map(str, descriptors)],
            stdin=subprocess.PIPE,  # a worker exits when this closes, so none is orphaned
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=descriptors,
            env=os.environ | ENVIRONMENT,
        )
        self._processes.append(process)
        self._started[kind] += threads
        for our_end, their_end in zip(ours, theirs, strict=True):
            their_end.close()
            self._idle[kind].put(our_end)
        threading.Thread(target=self._watch, args=(process,), daemon=True).start()

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        """Waits for the process itself, since a task's child may hold its output open."""
        assert process.stdout is not None and process.stdin is not None
        lines: deque[bytes] = deque(maxlen=40)
        reader = threading.Thread(target=_keep_lines, args=(process.stdout, lines), daemon=True)
        reader.start()
        with process.stdin:
            status = process.wait()
        reader.join(_LAST_WORDS_SECONDS)
        if not self._closed.is_set():
            last_words = [line.decode(errors="replace").rstrip() for line in lines.copy()]
            self._listener({"death": _death(process.pid, status, last_words)})


class Threads:
    """Runs tasks in Beam's own threads, in this process."""

    def __init__(self) -> None:
        self._running, self._is_closed = 0, False
        self._changed = threading.Condition()

    def warm_up(self) -> None:
        pass

    def execute(self, call: Call) -> Any:
        with self._changed:
            if self._is_closed:
                raise Stopped
            self._running += 1
        try:
            return call.run()
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Waits for the tasks in hand, which Beam leaves running when another fails."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._running)


def _keep_lines(output: IO[bytes], lines: deque[bytes]) -> None:
    with output:
        for line in filter(bytes.strip, output):
            lines.append(line)


def _death(pid: int, status: int, last_words: list[str]) -> GenobeamError:
    if status == -signal.SIGKILL:
        how = "was killed, probably for using too much memory. Fewer --workers need less."
    elif status < 0:
        how = f"died of signal {-status} ({signal.strsignal(-status)})."
    else:
        how = f"exited with status {status}: {last_words[-1] if last_words else 'no message'}"
    error = GenobeamError(f"A worker (process {pid}) {how}")
    error.add_note("\n".join(last_words))
    return error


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

    def run(self, ticket: StagedJob, plan: Plan, advance: Advance) -> dict[str, int]:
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

    def _work(self, ticket: StagedJob) -> None:
        """Imports Beam too, which in the main thread Ctrl-C could leave half imported."""
        try:
            with imports.without(imports.BEAM_EXTRAS):
                import genobeam.transforms.dataset  # noqa: F401
            with (
                events.listening(ticket.output.folder, self._hear),
                dispatch.sent_to(self._pool.execute, ticket) as sent,
                host.beam_kept,
            ):
                totals = {} if self._stopping else self._run_graph(sent)
            self._events.put({"counters": totals})
        except BaseException as error:
            self._events.put({"error": error})

    def _run_graph(self, ticket: StagedJob) -> dict[str, int]:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner

        from genobeam.transforms.dataset import BuildDataset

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
