"""Ends the job server that Beam starts for Prism, Flink or Spark when genobeam ends.

Beam leaves that to an exit hook, which a killed process never runs and a notebook runs too late.
"""

import os
import sys
from contextlib import ExitStack
from typing import Any

from apache_beam.runners.portability.job_server import StopOnExitJobServer, SubprocessJobServer

# It runs the server for as long as its own parent lives. In a session of its own, the server does
# not get the terminal's Ctrl-C, and so is still there to cancel the job.
_TETHER = """
import os, signal, subprocess, sys, time
os.setsid()
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, signal.default_int_handler)
server = subprocess.Popen(sys.argv[2:])
try:
    while server.poll() is None and os.getppid() == int(sys.argv[1]):
        time.sleep(0.2)
except KeyboardInterrupt:
    pass
server.kill()
sys.exit(server.wait())
"""


def tether(runner: Any, stops: ExitStack) -> None:
    """Any server that Beam's `runner` starts will end when `stops` closes, or this process dies."""
    if not hasattr(runner, "default_job_server"):
        return
    choose = runner.default_job_server

    def tethered(options: Any) -> Any:
        chosen = choose(options)
        if not (isinstance(chosen, StopOnExitJobServer) and hasattr(chosen, "_job_server")):
            return chosen
        # Without the wrapper, which also takes over SIGINT and so works only in the main thread.
        server = _Tethered(chosen._job_server)
        stops.callback(server.stop)
        return server

    runner.default_job_server = tethered


class _Tethered(SubprocessJobServer):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self._original, self._log_filter = original, getattr(original, "_log_filter", None)

    def subprocess_cmd_and_endpoint(self) -> tuple[list[Any], str]:
        self._original._local_temp_root = self._local_temp_root
        command, endpoint = self._original.subprocess_cmd_and_endpoint()
        return [sys.executable, "-I", "-S", "-c", _TETHER, os.getpid(), *command], endpoint

    def stop(self) -> None:
        if self._server is not None:
            super().stop()
