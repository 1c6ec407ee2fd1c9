"""Starts a worker as a copy of the command, which spares it half a second of imports."""

import ctypes
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import IO, Any

from genobeam import imports

_MALLOPT_NUMBERS = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}


def is_safe() -> bool:
    """Returns whether this process is genobeam's own, on Linux, and has no other thread."""
    with suppress(OSError):
        return imports.is_own_process() and len(os.listdir("/proc/self/task")) == 1
    return False


class Forked:
    """A copy of this process, with the part of `subprocess.Popen` that the pool uses.

    Args:
        main: What the copy does. Its output and its errors both go to `stdout`.
        environment: Variables to set in it.
        unwanted: The files that it must not keep open.
    """

    def __init__(
        self, main: Callable[[], None], environment: dict[str, str], unwanted: Iterable[Any]
    ) -> None:
        (its_input, stdin), (stdout, its_output) = os.pipe(), os.pipe()
        self.stdin: IO[bytes] = os.fdopen(stdin, "wb")
        self.stdout: IO[bytes] = os.fdopen(stdout, "rb")
        self._status: int | None = None
        self._waiting, parent = threading.Lock(), os.getpid()
        try:
            self.pid = os.fork()
            if not self.pid:
                for standard, descriptor in enumerate([its_input, its_output, its_output]):
                    os.dup2(descriptor, standard)
                for file in (self.stdin, self.stdout, *unwanted):
                    file.close()
                _start_afresh(environment)
                main()
        except BaseException:
            if os.getpid() == parent:
                raise
            traceback.print_exc()
        finally:
            if os.getpid() != parent:  # the copy must never go on as the command
                os._exit(1)
            os.close(its_input)
            os.close(its_output)

    def kill(self) -> None:
        """Sends SIGKILL, unless the process is known to have ended."""
        if self._status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        """Waits for the exit status, which is negative for a signal. Any thread may ask."""
        with self._waiting:
            if self._status is None:
                try:
                    self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
                except ChildProcessError:  # SIGCHLD is ignored, so the status is lost
                    self._status = 0
            return self._status


def _start_afresh(environment: dict[str, str]) -> None:
    """Drops the command's signal handlers, and applies what a new process reads as it starts."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver decides what Ctrl-C means
    for number in (signal.SIGTERM, signal.SIGHUP):
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    os.environ.update(environment)
    with suppress(AttributeError):  # only glibc has this
        for name, setting in _MALLOPT_NUMBERS.items():
            ctypes.CDLL(None).mallopt(setting, int(environment[name]))
