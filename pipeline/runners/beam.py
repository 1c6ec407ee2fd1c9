"""Submits a job to Dataflow, Flink or another of Beam's runners, and follows it."""

import logging
import os
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from typing import Any
from uuid import uuid4

import apache_beam as beam
from apache_beam.options.pipeline_options import FlinkRunnerOptions, PipelineOptions
from apache_beam.runners.portability.job_server import StopOnExitJobServer, SubprocessJobServer

from genobeam import storage
from genobeam.dataset.lock import Lease
from genobeam.dataset.output import Output
from genobeam.errors import GenobeamError, InputError, StoreError
from genobeam.jobs.plan import Plan
from genobeam.jobs.stages import StageName
from genobeam.jobs.staging import StagedJob
from genobeam.options.groups import JobOptions
from genobeam.pipeline.runners import Advance, Runner, refuse_local_paths
from genobeam.pipeline.runners.beam_cluster import Cluster
from genobeam.pipeline.runners.beam_flink import FlinkJob
from genobeam.pipeline.runners.beam_packages import needed, package
from genobeam.storage.object_store import without_secrets
from genobeam.transforms.stages import add_job, counters, unpack_failure

_POLL_SECONDS = (0.2, 10.0)
_CANCEL_SECONDS = 20
_log = logging.getLogger("genobeam")


class BeamRunner(Runner):
    """Hands the job's graph to one of Beam's runners, whose workers run the tasks."""

    def __init__(self, config: JobOptions, flags: Sequence[str], cluster: Cluster) -> None:
        self._config, self._cluster, self._flags = config, cluster, flags
        self.on_cluster, self.workers = not cluster.workers_are_here, cluster.workers
        self.left_as = "submitted" if cluster.submits else "prepared"
        self._paths = [path for path in (config.out, config.scratch) if path]
        self._template_lease: Lease | None = None
        self._stops = ExitStack()
        self._flink: FlinkJob | None = None
        self._flink_flags: list[str] = []
        if not config.wait:
            cluster.check_can_be_left()

    def check_paths(self, inputs: list[str]) -> None:
        self._paths += inputs
        if self.on_cluster and not self._config.shared_paths:
            refuse_local_paths(self._paths)
        self.notice = " ".join(self._cluster.notices(self._paths)) or None

    def warm_up(self) -> None:
        """Finds what Beam's job server needs, since planning may take long."""
        cluster, flags = self._cluster, self._cluster.flags
        if cluster.starts_java and not shutil.which(flags.job_server_java_launcher):
            raise InputError(
                f"{flags.runner} starts Beam's job server on this machine, and that needs Java. "
                "Install it, or name a running job server with --job_endpoint."
            )
        if cluster.flink_master and not (flags.job_endpoint or flags.flink_job_server_jar):
            version = _flink_version(cluster.flink_master, flags.flink_version)
            self._flink_flags = [f"--flink_version={version}"]

    def run(self, staged: StagedJob, plan: Plan, advance: Advance) -> dict[str, int] | None:
        progress = _Progress(staged.output, plan, advance)
        result = self._submit(staged, plan)
        if self._cluster.flags.dry_run:
            return None
        self.job_is_live = True
        if not self._cluster.submits:
            self._template_lease = staged.lease
            return None
        try:
            self.job_id = self._accepted_as(result)
            if self.job_id and not self._config.wait:
                return None
            self._follow(result, progress)
        except KeyboardInterrupt:
            self.job_is_live = False  # should the cancel fail, the job stops for want of its lease
            for holder in filter(None, (self._flink, result)):
                wait([_in_background(holder.cancel)], _CANCEL_SECONDS)
            raise
        try:
            return counters(result)
        except Exception as error:  # the dataset is finished, with or without them
            _log.warning("The runner gave no counters: %s", without_secrets(str(error)))
            return {}

    def close(self) -> None:
        self._stops.close()
        if self._template_lease is not None:
            self._template_lease.suspend()

    def _submit(self, staged: StagedJob, plan: Plan) -> Any:
        cluster = self._cluster
        name = cluster.flags.job_name or f"genobeam-{staged.fingerprint[:12]}-{uuid4().hex[:6]}"
        slots = 0
        if cluster.flink_master:
            self._flink = FlinkJob(cluster.flink_master, name)
            with suppress(OSError):
                slots = self._flink.slots()
        with tempfile.TemporaryDirectory(prefix="genobeam-") as folder:
            flags = [f"--job_name={name}", *cluster.defaults(staged.most_tasks, slots)]
            flags += self._flink_flags
            if cluster.has_stock_image:
                needs = needed(self._paths, plan.source, self._config.runs_users_code)
                flags += package(folder, needs)
            try:
                # The user's flags come last, so that they win.
                pipeline = beam.Pipeline(options=PipelineOptions([*flags, *self._flags]))
                _tether(pipeline.runner, self._stops)
                _without_deadline(pipeline.runner)
                add_job(pipeline, staged)
                return pipeline.run()
            except Exception as error:
                raise _failure("The job could not be submitted", error) from None

    def _accepted_as(self, result: Any) -> str | None:
        """Returns the job's id once it can go on without this process, or None if it never could.

        Flink's job server answers before it has submitted anything, and may end when we do.
        """
        if self._flink is None:
            if hasattr(result, "job_id"):  # Dataflow
                return str(result.job_id())
            return str(getattr(result, "_job_id", "unknown"))
        with suppress(OSError):
            while not (found := self._flink.find()) and _is_running(result):
                time.sleep(_POLL_SECONDS[0])
            return found
        return None

    def _follow(self, result: Any, progress: "_Progress") -> None:
        end, pause = _in_background(result.wait_until_finish), _POLL_SECONDS[0]
        while not end.done():
            progress.poll()
            wait([end], pause)
            pause = min(pause * 1.1, _POLL_SECONDS[1])
        error = end.exception()
        if error is not None and _is_running(result) is not False:
            raise _failure("Contact with the job was lost. It may still finish", error)
        self.job_is_live = False
        if error is not None:
            if self._flink and self._cluster.flags.flink_submit_uber_jar:
                with suppress(OSError):  # Beam asks for the reason in a way that Flink 2 dropped
                    error = RuntimeError(self._flink.last_failure() or error)
            raise _failure("The job failed", error)
        if end.result() != "DONE":
            raise GenobeamError(f"The job ended as {end.result()}.")
        progress.finish()


def _flink_version(master: str, given: str | None) -> str:
    """Returns the cluster's minor version, which the job server's must equal."""
    try:
        found = FlinkJob(master, "").version()
    except OSError:
        if given:
            return given
        raise GenobeamError(
            f"Flink does not answer at {without_secrets(master)}. Check --flink_master. If only "
            "Flink's own client is let in, give the cluster's version with --flink_version."
        ) from None
    if given not in (None, found):
        raise InputError(f"--flink_version is {given}, but Flink is {found}. Leave the flag out.")
    if found not in (known := FlinkRunnerOptions.PUBLISHED_FLINK_VERSIONS):
        raise InputError(
            f"The cluster runs Flink {found}, and Beam {beam.__version__} has job servers only for "
            f"{', '.join(known)}. Install another Beam, or give --flink_job_server_jar."
        )
    return found


def _without_deadline(runner: Any) -> None:
    """Keeps Beam 2.78 from applying --job_server_timeout to the whole time that a job runs."""
    if not hasattr(runner, "create_job_service_handle"):
        return
    create = runner.create_job_service_handle

    def patient(service: Any, options: Any) -> Any:
        handle, follower = create(service, options), create(service, options)
        follower.timeout = None
        handle.run = follower.run
        return handle

    runner.create_job_service_handle = patient


def _in_background(action: Any) -> Future[Any]:
    """Runs `action` in a thread that cannot keep the process from ending."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def _is_running(result: Any) -> bool | None:
    """Returns whether the job is still running, or None if the runner does not answer."""
    with suppress(Exception):
        return result.state not in ("DONE", "FAILED", "CANCELLED", "UPDATED", "DRAINED")
    return None


def _failure(what: str, error: BaseException) -> Exception:
    """Returns a task's own error if the runner's text holds one, else the runner's last words."""
    text = without_secrets(str(error))
    if unpacked := unpack_failure(text):
        return unpacked
    if callable(details := getattr(error, "details", None)):  # gRPC
        summary = without_secrets(str(details()))
    elif type(error).__name__ == "FutureTimeoutError":
        summary = "the job service does not answer. Check --job_endpoint"
    else:
        lines = [line for line in text.splitlines() if line.strip() and not line[0].isspace()]
        summary = " ".join(lines[-2:]) or type(error).__name__
    failure = GenobeamError(f"{what}: {summary[-600:].rstrip('.')}.")
    failure.add_note(text)
    return failure


class _Progress:
    """Tells how far a job has come from the files that it leaves, since its tasks cannot report."""

    def __init__(self, output: Output, plan: Plan, advance: Advance) -> None:
        self._output, self._plan, self._advance = output, plan, advance
        tasks = plan.source.tasks()
        self._tasks, self._to_bin = len(tasks), sum(task.size for task in tasks)
        self._folders = {task.folder for task in tasks}
        self._records = sum(shard.count for shard in plan.shards)
        self._cached = self._binned_files()
        self._told: Counter[StageName] = Counter()

    def poll(self) -> None:
        with suppress(OSError, StoreError):  # the job does not depend on being watched
            if self._told["bin"] < self._to_bin:
                made = min(len(self._binned_files() - self._cached), self._tasks)
                self._tell("bin", self._to_bin * made // self._tasks)
            receipts = self._output.receipts()
            written = sum(shard.count for shard in self._plan.shards if shard.file in receipts)
            if written or self._told["bin"] == self._to_bin:
                self._tell("write", written)
            if written == self._records:
                self._tell("validate", 0)  # it leaves no trace until the commit

    def finish(self) -> None:
        if self._to_bin:
            self._tell("bin", self._to_bin)
        self._tell("write", self._records)
        self._tell("validate", self._records)

    def _binned_files(self) -> set[tuple[str, str, int]]:
        return {
            (folder, name, size)
            for folder in self._folders
            for name, size in storage.listing(folder).items()
            if name.endswith((".f16", ".f32"))
        }

    def _tell(self, stage: StageName, total: int) -> None:
        if stage not in self._told or total > self._told[stage]:
            self._advance(stage, total - self._told[stage])
            self._told[stage] = total


# This runs a server for as long as its own parent lives. In a session of its own, the server does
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


def _tether(runner: Any, stops: ExitStack) -> None:
    """Makes any job server that `runner` starts end when `stops` closes, or this process dies.

    Beam leaves that to an exit hook, which a killed process never runs and a notebook runs late.
    """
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
