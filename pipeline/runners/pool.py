"""The worker processes of a local job, which run its tasks without importing Beam.

Writing is mostly Python, so each of its workers has a process. Validation is mostly TensorFlow,
which releases the interpreter lock and costs seconds and 600 MB to import, so its workers are
threads that share one. That process imports TensorFlow while the others write. They end when it
gets its first task, so that their memory does not add to its own, and it does all that is left.

The command forks its first workers before it opens any input, and they sleep until they are woken.
All others start as new interpreters, since a caller's own process may not be safe to copy.

loky does not serve: it leaves two helper processes in the caller, leaks semaphores when a job is
killed, misses a worker's death while a child of that worker lives, and cannot say which one died.
"""

import json
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import IO, Any, TypeVar, cast

from genobeam import imports, kernels
from genobeam.errors import GenobeamError
from genobeam.pipeline.runners import forking

ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "GRPC_VERBOSITY": "NONE",
    # glibc would hand each record's buffers back to the kernel, and fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
Result = TypeVar("Result")
Call = Callable[[Callable[[int], None]], Result]
"""A task that can be pickled. It takes a function to which it reports its progress."""

_Process = subprocess.Popen[bytes] | forking.Forked

_THREADS_A_TENSORFLOW = 8
_LAST_WORDS_SECONDS = 1
_BOOT = (
    "import json, signal, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "signal.signal(signal.SIGINT, signal.SIG_IGN); "  # the driver decides what Ctrl-C means
    "from genobeam.pipeline.runners.pool import serve; serve(*sys.argv[2:])"
)


class Stopped(GenobeamError):
    """The job has ended, so a task was cut short or never started."""

    def __init__(self) -> None:
        super().__init__("The job was stopped.")


class Pool:
    """Runs up to `workers` tasks at once. Each has a connection to a thread of some process."""

    def __init__(
        self, workers: int, on_death: Callable[[Exception], None], expects_tensorflow: bool
    ) -> None:
        self._workers, self._on_death = workers, on_death
        self._first_kinds = ["tensorflow"] * expects_tensorflow + ["numpy"] * min(workers, 2)
        self._processes: dict[_Process, str] = {}
        self._our_ends: list[Any] = []
        self._idle = {kind: queue.SimpleQueue[Connection]() for kind in ("numpy", "tensorflow")}
        self._started: Counter[str] = Counter()
        self._retired: set[str] = set()
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def fork(self, expects_work: bool) -> None:
        """Starts the first processes as copies of this one, if that is safe.

        With `expects_work`, TensorFlow starts to load, and the writers inherit Numba from here.
        """
        if not forking.is_safe():
            return
        for kind in self._first_kinds:
            if expects_work and kind == "numpy":
                self._wake("tensorflow")
                _load_library(kind)
            self._new_process(kind, by_fork=forking.is_safe())
        self._watch_all(self._processes)  # only now, since no thread may run during a fork

    def warm_up(self, kind: str) -> None:
        """Has the first processes of a kind load TensorFlow or Numba. Others start when needed."""
        with self._lock:
            if not self._processes:
                self._watch_all(map(self._new_process, self._first_kinds))
            self._wake(kind)

    def run(
        self, call: Call[Result], report: Callable[[int], None], needs_tensorflow: bool
    ) -> Result:
        """Waits for a free worker, and returns what `call` returns there or raises its error."""
        with self._lock:
            if self._closed.is_set():
                raise Stopped
            if needs_tensorflow and self._idle["numpy"].qsize() == self._started["numpy"]:
                self._retire("numpy")
            kind = "tensorflow" if needs_tensorflow or self._retired else "numpy"
            if self._idle[kind].empty() and self._started[kind] < self._workers:
                self._watch_all([self._new_process(kind)])
                self._wake(kind)
        connection = self._idle[kind].get()
        try:
            connection.send(call)
            while "progress" in (reply := connection.recv()):
                report(reply["progress"])
        except (EOFError, OSError):
            self._closed.wait()  # the process's watcher says how it died
            raise Stopped from None
        finally:
            self._idle[kind].put(connection)
        if "error" in reply:
            raise reply["error"]
        return cast(Result, reply["result"])

    def close(self) -> None:
        """Kills the workers, and waits until they are gone."""
        with self._lock:
            self._closed.set()
            for process in self._processes:
                process.kill()
            for process in self._processes:
                process.wait()

    def _watch_all(self, processes: Iterable[_Process]) -> None:
        for process in processes:
            threading.Thread(target=self._watch, args=(process,), daemon=True).start()

    def _new_process(self, kind: str, by_fork: bool = False) -> _Process:
        threads = _THREADS_A_TENSORFLOW if kind == "tensorflow" else 1
        threads = min(threads, self._workers - self._started[kind])
        ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(threads)), strict=True)
        descriptors = [connection.fileno() for connection in theirs]
        words, path = [kind, *map(str, descriptors)], json.dumps(list(map(str, sys.path)))
        process: _Process
        if by_fork:
            process = forking.Forked(partial(serve, *words), ENVIRONMENT, [*self._our_ends, *ours])
            self._our_ends += [*ours, process.stdin, process.stdout]
        else:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, path, *words],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                env=os.environ | ENVIRONMENT,
            )
        self._processes[process] = kind
        self._started[kind] += threads
        for our_end, their_end in zip(ours, theirs, strict=True):
            their_end.close()
            self._idle[kind].put(our_end)
        return process

    def _wake(self, kind: str) -> None:
        for process, its_kind in self._processes.items():
            if its_kind == kind and process.stdin and not process.stdin.closed:
                with suppress(BrokenPipeError):  # its watcher says how it died
                    os.write(process.stdin.fileno(), b"\n")

    def _retire(self, kind: str) -> None:
        self._retired.add(kind)
        for process, its_kind in self._processes.items():
            if its_kind == kind:
                process.kill()

    def _watch(self, process: _Process) -> None:
        """Waits for the process itself, since a task's child may hold its output open."""
        assert process.stdout is not None and process.stdin is not None
        lines: deque[bytes] = deque(maxlen=40)
        reader = threading.Thread(target=_keep_lines, args=(process.stdout, lines), daemon=True)
        reader.start()
        status = process.wait()
        with self._lock:
            process.stdin.close()
        reader.join(_LAST_WORDS_SECONDS)
        if not (self._closed.is_set() or self._processes[process] in self._retired):
            last_words = [line.decode(errors="replace").rstrip() for line in lines.copy()]
            self._on_death(_death(process.pid, status, last_words))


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
    error = GenobeamError(f"A worker (process {pid}) {how}", "worker-died")
    error.add_note("\n".join(last_words))
    return error


def serve(kind: str, *descriptors: str) -> None:
    """Runs the tasks that come over these connections. It is a worker process's entry point."""
    threading.excepthook = _die
    woken = threading.Event()
    threading.Thread(target=_follow_driver, args=[woken], daemon=True).start()
    _import_tasks()
    woken.wait()
    _load_library(kind)
    for descriptor in map(int, descriptors):
        os.set_inheritable(descriptor, False)  # or a task's child would hide our death
        threading.Thread(target=_answer, args=[Connection(descriptor)], daemon=True).start()
    threading.Event().wait()


def dask_setup(worker: Any) -> None:
    """Imports what tasks need. Dask calls this before a batch job's worker connects."""
    _import_tasks()
    imports.tensorflow()


def _import_tasks() -> None:
    imports.own_process()
    with imports.without(()):  # hides nothing, but pauses the garbage collector
        import genobeam.jobs.stages
        import genobeam.jobs.targets  # noqa: F401


def _load_library(kind: str) -> None:
    if kind == "tensorflow":
        imports.tensorflow()
    else:
        with imports.without(()):
            kernels.preload()


def _answer(connection: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        while True:
            call = connection.recv()
            try:
                reply = {"result": call(lambda done: connection.send({"progress": done}))}
            except Exception as error:
                reply = {"error": error}
            connection.send(reply)


def _follow_driver(woken: threading.Event) -> None:
    """Wakes the worker at any input, and ends it when that closes, so that none is orphaned."""
    while os.read(0, 1):
        woken.set()
    os._exit(0)


def _die(failure: Any) -> None:
    traceback.print_exception(failure.exc_value)
    os._exit(1)
