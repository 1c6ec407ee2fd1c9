"""Runs a job on a Dask cluster of its own, whose workers are jobs of a batch scheduler.

dask-jobqueue's own cluster never notices a job that ends before its worker connects, only logs a
refused submission, and hides LSF's reason for one.
"""

import logging
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import distributed

from genobeam import storage
from genobeam.errors import GenobeamError, InputError
from genobeam.jobs.plan import Plan
from genobeam.jobs.staging import StagedJob
from genobeam.options.groups import JobOptions
from genobeam.pipeline.runners.batch_options import ClusterOptions
from genobeam.pipeline.runners.batch_script import JobScript
from genobeam.pipeline.runners.dask import DaskRunner
from genobeam.storage.object_store import without_secrets

_POLL_SECONDS = (1.0, 30.0)
_COMMAND_SECONDS = 120
_SPARE_FAILURES = 2
_DEATHS_A_TASK = 5
_PREFIX = "genobeam-cluster-"


class BatchRunner(DaskRunner):
    """Starts a Dask scheduler in this process, and submits jobs that bring it workers."""

    def __init__(self, config: JobOptions, kind: str) -> None:
        super().__init__(config)
        self._options = ClusterOptions(kind, config.cluster_option)

    def warm_up(self) -> None:
        scheduler = self._options.scheduler
        commands = scheduler.job.submit_command, scheduler.listing, scheduler.job.cancel_command
        programs = [command.split()[0] for command in commands]
        if missing := [program for program in programs if not shutil.which(program)]:
            raise InputError(
                f"--cluster {self._options.kind} needs {missing[0]}, which is not on the PATH. "
                f"Run this on a machine that can submit to {scheduler.title}."
            )

    def state(self) -> str:
        return self._jobs.state()

    @contextmanager
    def _client(self, staged: StagedJob, plan: Plan) -> Iterator[Any]:
        workers = min(self.workers, staged.most_tasks)
        script = JobScript(self._options, plan, workers)
        with ExitStack() as stack:
            folder = Path(stack.enter_context(self._private_folder(staged)))
            security = distributed.Security.temporary()
            keys = (
                _keep_secret(folder / "certificate.pem", security.tls_worker_cert),
                _keep_secret(folder / "key.pem", security.tls_worker_key),
            )
            cluster = stack.enter_context(self._scheduler(security))
            address = cluster.scheduler.contact_address or cluster.scheduler_address
            self._jobs = Jobs(
                script,
                lambda name, log: script.text(address, name, keys, log),
                self._log_folder() or folder,
                self.tell,
            )
            cluster.scheduler.add_plugin(_Arrivals(self._jobs.connected))
            client = distributed.Client(cluster, security=security, set_as_default=False)
            stack.callback(client.close)
            stack.enter_context(closing(self._jobs))
            self.tell(script.request())
            self._jobs.start()
            yield client

    def _private_folder(self, staged: StagedJob) -> tempfile.TemporaryDirectory[str]:
        """Makes a folder for the keys and logs, which every node sees and only its owner enters."""
        shared = "~" if storage.is_remote(staged.output.folder) else staged.output.work()
        parent = self._folder("shared_temp_directory") or Path(shared).expanduser().absolute()
        for stale in Path(staged.output.work()).glob(f"{_PREFIX}*"):  # of a run that was killed
            shutil.rmtree(stale, ignore_errors=True)
        return tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True)

    def _log_folder(self) -> Path | None:
        parent = self._folder("log_directory")
        return parent and Path(tempfile.mkdtemp(prefix="genobeam-", dir=parent))

    def _folder(self, option: str) -> Path | None:
        """Makes the folder that an option names, if it names one."""
        folder: Path | None = self._options.values.get(option)
        if folder is not None:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                problem = f"The {option} {folder} cannot be made: {error.strerror}."
                raise InputError(f"{problem} Name another with --cluster-option.") from None
        return folder

    def _scheduler(self, security: Any) -> Any:
        values = self._options.values
        options: dict[str, Any] = {"allowed_failures": _DEATHS_A_TASK - 1}
        options |= values.get("scheduler_options", {})
        if "host" not in options:
            options.setdefault("interface", values.get("interface"))
        if "dashboard_address" in values:
            options["dashboard_address"] = values["dashboard_address"]
        kind = distributed.Scheduler if "dashboard_address" in options else _SchedulerWithoutPages
        spec = {"cls": kind, "options": options | {"security": security, "protocol": "tls"}}
        try:
            return distributed.SpecCluster(
                scheduler=spec, security=security, silence_logs=logging.ERROR
            )
        except RuntimeError as error:
            raise InputError(
                f"Check --cluster-option and jobqueue.yaml. Dask says: {error}"
            ) from None


class _SchedulerWithoutPages(distributed.Scheduler):
    """Serves no web page. Even with no dashboard, Dask's shows its logs and tasks to anyone."""

    def start_http_server(self, *_: Any, **__: Any) -> None:
        super().start_http_server([], "127.0.0.1:0")
        self.http_server.stop()


class _Arrivals(distributed.SchedulerPlugin):
    def __init__(self, listener: Callable[[str], None]) -> None:
        self._listener = listener

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._listener(str(scheduler.workers[worker].name))


def _keep_secret(path: Path, content: str) -> str:
    path.touch(0o600)
    path.write_text(content)
    return str(path)


class _Submitted(NamedTuple):
    """A job as the scheduler knows it. Each cluster of a site numbers its own jobs."""

    id: str
    cluster: str | None = None


class Jobs:
    """Keeps a run's jobs in the queue, replacing those that end, and cancels them at the close.

    A job is named by its number in this run. Its workers' names start with that name.
    """

    def __init__(
        self,
        script: JobScript,
        text: Callable[[str, str], str],
        logs: Path,
        tell: Callable[[str], None],
    ) -> None:
        """Takes `text`, which makes a job's script from its name and the path of its log."""
        self._script, self._text, self._logs, self._tell = script, text, logs, tell
        self._scheduler = script.scheduler
        self._ids: dict[str, _Submitted] = {}
        """The scheduler's id of each job that has not been seen to end."""
        self._connected: set[str] = set()
        self._submitted = self._failures_in_a_row = 0
        self._last_failed = self._refusal = ""
        self._error: Exception | None = None
        self._closing = threading.Event()
        # Ctrl-C cannot strike a thread between a submission and the noting of its id.
        self._thread = threading.Thread(target=self._keep, name="genobeam-jobs")

    def start(self) -> None:
        """Starts submitting jobs, in a thread."""
        self._thread.start()

    def connected(self, worker_name: str) -> None:
        """Notes that a job has started well, since one of its workers has connected."""
        self._connected.add(worker_name.partition("-")[0])
        self._failures_in_a_row = 0

    def state(self) -> str:
        """Returns how many jobs are queued and running, or raises if none can start."""
        if self._error is not None:
            raise self._error
        names = list(self._ids)
        running = sum(name in self._connected or self._log(name).exists() for name in names)
        return f"{self._scheduler.title} jobs: {len(names) - running} queued, {running} running."

    def close(self) -> None:
        """Cancels the jobs that are left."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()

    def _keep(self) -> None:
        started, (shortest, longest) = time.monotonic(), _POLL_SECONDS
        try:
            self._top_up()
            while not self._closing.wait(
                min(shortest + (time.monotonic() - started) / 20, longest)
            ):
                self._forget_ended()
                self._top_up()
        except Exception as error:
            self._error = error
        finally:
            self._cancel(list(self._ids.values()))

    def _top_up(self) -> None:
        if self._failures_in_a_row >= self._script.jobs + _SPARE_FAILURES:
            if not self._ids:
                raise self._why_jobs_fail()
            return
        while len(self._ids) < self._script.jobs and not self._closing.is_set():
            name = f"job{self._submitted}"
            text = self._text(name, str(self._log(name)))
            succeeded, answer = self._call(shlex.split(self._scheduler.job.submit_command), text)
            if not (succeeded and (found := re.search(self._scheduler.job_id, answer))):
                self._refused(answer)
                return
            self._ids[name] = _Submitted(*found.groups())
            self._submitted += 1

    def _refused(self, answer: str) -> None:
        """Goes on with fewer jobs where some were accepted, as under a limit for each user."""
        message = f"{self._scheduler.title} refused a job: {without_secrets(answer)}"
        if not self._ids:
            is_bad_option = self._submitted == 0 and self._listed() is not None
            raise InputError(message) if is_bad_option else GenobeamError(message)
        if answer != self._refusal:
            self._refusal = answer
            self._tell(f"{message}\nThe work goes on with {len(self._ids)} of {self._script.jobs}.")

    def _forget_ended(self) -> None:
        listings = {at: self._listed(at) for at in {job.cluster for job in self._ids.values()}}
        ended = [
            name
            for name, job in self._ids.items()
            if (ids := listings[job.cluster]) is not None and job.id.partition(".")[0] not in ids
        ]
        self._cancel([self._ids.pop(name) for name in ended])  # in case the listing lagged
        for name in ended:
            if name not in self._connected:
                self._failures_in_a_row += 1
                self._last_failed = name

    def _listed(self, cluster: str | None = None) -> set[str] | None:
        """Returns the ids of the user's jobs, or None if the scheduler does not answer."""
        succeeded, answer = self._call(self._script.listing(cluster))
        if succeeded or "No unfinished job found" in answer:  # which LSF counts as a failure
            return set(re.findall(r"(?m)^\s*(\d+)", answer))
        return None

    def _cancel(self, jobs: list[_Submitted]) -> None:
        for cluster in dict.fromkeys(job.cluster for job in jobs):
            ids = [job.id for job in jobs if job.cluster == cluster]
            succeeded, _ = self._call(command := self._script.cancelling(cluster, ids))
            if not succeeded and self._listed(cluster) is None:  # it also fails for an ended job
                self._tell(f"Jobs may be left in the queue. Run: {shlex.join(command)}")

    def _why_jobs_fail(self) -> GenobeamError:
        what = f"{self._failures_in_a_row} jobs in a row ended before their workers connected."
        log = self._log(self._last_failed)
        if not log.exists():
            return GenobeamError(
                f"{what} The last left no log in {self._logs}, so it was cancelled in the queue, "
                "or its node cannot write there. All nodes must share that file system."
            )
        last_words = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
        return GenobeamError(f"{what} The last one's log ends:\n{without_secrets(last_words)}")

    def _log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def _call(self, command: list[str], text: str = "") -> tuple[bool, str]:
        """Runs a command beyond Ctrl-C's reach. Returns whether it succeeded, and its output."""
        try:
            done = subprocess.run(
                command,
                input=text,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=_COMMAND_SECONDS,
                env=self._script.environment(),
                start_new_session=True,
            )
        except subprocess.TimeoutExpired:
            return False, f"{command[0]} gave no answer in {_COMMAND_SECONDS} seconds."
        return done.returncode == 0, done.stdout.strip()
