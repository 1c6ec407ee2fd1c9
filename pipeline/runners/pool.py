"""The worker processes of a local job.

Writing is mostly Python, so each of its workers has a process. Validation is mostly TensorFlow,
which releases the interpreter lock and costs seconds and 600 MB to import, so its workers are
threads that share one. That process imports TensorFlow while the others write.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress

from genobeam.errors import GenobeamError
from genobeam.jobs.events import Event

_THREADS_A_TENSORFLOW = 8
_DEATH_SECONDS = 1
ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "GRPC_VERBOSITY": "NONE",
    "no_grpc_proxy": "127.0.0.1",
    # glibc would hand each record's buffers back to the kernel, and fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from genobeam.pipeline.runners.worker import main; main(sys.argv[1])"
)


class Pool:
    def __init__(self, listener: Callable[[Event], None]) -> None:
        self._listener = listener
        self._processes: dict[tuple[str, int], subprocess.Popen[bytes]] = {}
        self._connected: Counter[str] = Counter()
        self._aborts: list[Callable[[Exception], None]] = []
        self._deaths: queue.SimpleQueue[GenobeamError] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False

    def warm_up(self, workers: int) -> None:
        with self._lock:
            self._process("tensorflow", 0)
            for number in range(min(workers, 2)):
                self._process("plain", number)

    def connect(
        self, kind: str, address: str, name: str, abort: Callable[[Exception], None]
    ) -> None:
        """Has one more worker of a kind report to Beam. `abort` is called if the pool closes."""
        with self._lock:
            if self._closed:
                raise GenobeamError("The job was stopped.")
            share = _THREADS_A_TENSORFLOW if kind == "tensorflow" else 1
            process = self._process(kind, self._connected[kind] // share)
            self._connected[kind] += 1
            self._aborts.append(abort)
            assert process.stdin is not None
            with suppress(BrokenPipeError, ValueError):  # its watcher reports the death
                process.stdin.write(json.dumps([address, name]).encode() + b"\n")

    def death(self) -> GenobeamError | None:
        """How a worker died, if one has or does so within a moment."""
        with suppress(queue.Empty):
            return self._deaths.get(timeout=_DEATH_SECONDS)
        return None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes.values():
                process.kill()
            for process in self._processes.values():
                process.wait()
            while self._aborts:
                self._aborts.pop()(GenobeamError("The job was stopped."))

    def _process(self, kind: str, number: int) -> subprocess.Popen[bytes]:
        if (kind, number) not in self._processes:
            self._processes[kind, number] = process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, kind, json.dumps(list(map(str, sys.path)))],
                bufsize=0,
                stdin=subprocess.PIPE,  # a worker exits when this closes, so none is orphaned
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | ENVIRONMENT,
            )
            threading.Thread(target=self._watch, args=(process,), daemon=True).start()
        return self._processes[kind, number]

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout is not None and process.stdin is not None
        last_words: deque[str] = deque(maxlen=40)
        with process.stdin, open(process.stdout.fileno(), "rb", closefd=False) as lines:
            for line in lines:
                noise, mark, event = line.partition(b"\x1e")
                if mark:
                    with suppress(ValueError):
                        self._listener(json.loads(event))
                if noise.strip():
                    last_words.append(noise.decode(errors="replace").rstrip())
        process.stdout.close()
        status = process.wait()
        if not self._closed:
            error = _death(process.pid, status, list(last_words))
            self._deaths.put(error)
            self._listener({"death": error})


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
