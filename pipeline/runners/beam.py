"""Submits a job to Dataflow, Flink or another of Beam's runners, and follows it."""

import base64
import hashlib
import http.client
import json
import logging
import os
import sys
import tempfile
import threading
import time
import urllib.request
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import Any
from uuid import uuid4

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.job_server import StopOnExitJobServer, SubprocessJobServer
from packaging.requirements import Requirement
from packaging.version import Version

import genobeam
from genobeam import storage
from genobeam.dataset.lock import Lease
from genobeam.dataset.output import Output
from genobeam.errors import GenobeamError, InputError, StoreError
from genobeam.jobs.plan import Plan
from genobeam.jobs.stages import StageName
from genobeam.jobs.staging import StagedJob
from genobeam.options.groups import JobOptions
from genobeam.pipeline.runners import Advance, Runner, refuse_local_paths
from genobeam.pipeline.runners.beam_options import Cluster
from genobeam.storage import object_store
from genobeam.storage.object_store import without_secrets
from genobeam.transforms.stages import add_job, counters, unpack_failure
from genobeam.version import __version__

_POLL_SECONDS = (0.2, 10.0)
_CANCEL_SECONDS = 20
_FLINK_SECONDS = 10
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
        self._flink: _FlinkJob | None = None
        if not config.wait and not self.on_cluster:
            raise InputError("--no-wait needs a cluster: these workers end with the command.")

    def check_paths(self, inputs: list[str]) -> None:
        self._paths += inputs
        if self.on_cluster and not self._config.shared_paths:
            refuse_local_paths(self._paths)
        self.notice = self._cluster.unshared_settings(self._paths)

    def run(self, staged: StagedJob, plan: Plan, advance: Advance) -> dict[str, int] | None:
        progress = _Progress(staged.output, plan, advance)
        result = self._submit(staged)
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

    def _submit(self, staged: StagedJob) -> Any:
        cluster = self._cluster
        name = cluster.flags.job_name or f"genobeam-{staged.fingerprint[:12]}-{uuid4().hex[:6]}"
        slots = 0
        if cluster.flink_master:
            self._flink = _FlinkJob(cluster.flink_master, name)
            with suppress(OSError):
                slots = self._flink.slots()
        with tempfile.TemporaryDirectory(prefix="genobeam-") as folder:
            flags = [f"--job_name={name}", *cluster.defaults(staged.most_tasks, slots)]
            if cluster.has_stock_image:
                flags += package(folder, self._paths)
            try:
                # The user's flags come last, so that they win.
                pipeline = beam.Pipeline(options=PipelineOptions([*flags, *self._flags]))
                _tether(pipeline.runner, self._stops)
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
            raise _failure("The job failed", error)
        if end.result() != "DONE":
            raise GenobeamError(f"The job ended as {end.result()}.")
        progress.finish()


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
            if not name.endswith((".json", ".draft"))
        }

    def _tell(self, stage: StageName, total: int) -> None:
        if stage not in self._told or total > self._told[stage]:
            self._advance(stage, total - self._told[stage])
            self._told[stage] = total


class _FlinkJob:
    """Finds and cancels a job through Flink's REST API, which Beam's job server cannot do.

    It is made before the job is submitted. Each method raises OSError if Flink does not answer.
    """

    def __init__(self, master: str, name: str) -> None:
        master = master.strip().rstrip("/")
        self._url = master if master.startswith(("http://", "https://")) else f"http://{master}"
        if ":" not in self._url.partition("://")[2]:
            self._url += ":8081"
        self._name = name
        self._earlier: set[str] | None = None
        with suppress(OSError):
            self._earlier = self._namesakes()

    def slots(self) -> int:
        """Returns the free slots, or all if none is free. A growing cluster may have none yet."""
        overview = self._ask("GET", "overview")
        return int(overview["slots-available"] or overview["slots-total"])

    def find(self) -> str | None:
        """Returns the job's id once Flink has it, and never that of an older namesake."""
        if self._earlier is None:
            raise OSError(f"{self._url} did not answer")
        new = self._namesakes() - self._earlier
        if len(new) > 1:
            raise OSError(f"Flink has several new jobs named {self._name}")
        return new.pop() if new else None

    def cancel(self) -> None:
        if found := self.find():
            self._ask("PATCH", f"jobs/{found}?mode=cancel")

    def _namesakes(self) -> set[str]:
        jobs = self._ask("GET", "jobs/overview")["jobs"]
        return {job["jid"] for job in jobs if job["name"] == self._name}

    def _ask(self, method: str, path: str) -> Any:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # as Flink's client
        request = urllib.request.Request(f"{self._url}/v1/{path}", method=method)
        try:
            with direct.open(request, timeout=_FLINK_SECONDS) as reply:
                return json.load(reply)
        except (ValueError, http.client.HTTPException) as error:
            raise OSError(f"{self._url} does not answer as Flink does") from error


def package(folder: str, paths: Iterable[str]) -> list[str]:
    """Writes a wheel and its requirements into `folder`, and returns Beam's flags for them.

    The paths that the job will use decide which of genobeam's extras are required.
    """
    schemes = {path.partition("://")[0] for path in paths if storage.is_remote(path)}
    needs = _requirements({object_store.EXTRAS[scheme] for scheme in schemes})
    listed = Path(folder, "requirements.txt")
    listed.write_text("".join(f"{need}\n" for need in needs))
    return [
        f"--extra_package={_wheel(folder, needs)}",
        f"--requirements_file={listed}",
        "--requirements_cache=skip",  # else TensorFlow is downloaded and uploaded for every job
    ]


def _requirements(extras: set[str]) -> list[str]:
    """Pins genobeam's dependencies to the versions here, so that workers give the same bytes."""
    try:
        declared = [Requirement(line) for line in metadata.requires("genobeam") or ()]
    except metadata.PackageNotFoundError:
        raise InputError(
            "genobeam is not installed, so its dependencies cannot be named to the workers. "
            "In its checkout, run: pip install -e ."
        ) from None
    pins = {}
    for need in declared:
        if need.marker is None or any(need.marker.evaluate({"extra": e}) for e in {"", *extras}):
            pins[need.name] = f"{need.name}{need.specifier}"
            with suppress(metadata.PackageNotFoundError):  # a variant such as tensorflow-cpu
                pins[need.name] = f"{need.name}=={Version(metadata.version(need.name)).public}"
    return sorted(pins.values())


def _wheel(folder: str, needs: list[str]) -> Path:
    info = f"genobeam-{__version__}.dist-info"
    about = ["Metadata-Version: 2.1", "Name: genobeam", f"Version: {__version__}"]
    about += [f"Requires-Dist: {need}" for need in needs]
    files = dict(_sources())
    files[f"{info}/METADATA"] = "".join(f"{line}\n" for line in about).encode()
    files[f"{info}/WHEEL"] = (
        b"Wheel-Version: 1.0\nGenerator: genobeam\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    path = Path(folder, f"genobeam-{__version__}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return path


def _sources() -> Iterator[tuple[str, bytes]]:
    root = Path(genobeam.__file__).parent
    for folder, below, names in os.walk(root, followlinks=True):  # a checkout links its parts in
        below[:] = sorted(name for name in below if name != "__pycache__" and name[0] != ".")
        for path in (Path(folder, name) for name in sorted(names) if name[0] != "."):
            yield path.relative_to(root.parent).as_posix(), path.read_bytes()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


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
