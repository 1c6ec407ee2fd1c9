"""Runs a job on a Dask cluster of its own, whose workers are jobs of a batch scheduler.

dask-jobqueue's own cluster never notices a job that ends before its worker connects, only logs a
refused submission, and hides LSF's reason for one.
"""

import getpass
import inspect
import logging
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import dask
import distributed
import yaml
from dask.utils import parse_bytes

from genobeam import storage
from genobeam.errors import GenobeamError, InputError, counted, quote, suggest
from genobeam.jobs.plan import Plan
from genobeam.jobs.staging import StagedJob
from genobeam.options.groups import CLUSTER_LISTS, JobOptions, key_of
from genobeam.pipeline.runners.dask import DaskRunner
from genobeam.pipeline.runners.pool import ENVIRONMENT
from genobeam.storage.object_store import without_secrets


def _set_other_handlers(number: int, handler: Any, set_handler: Any = signal.signal) -> Any:
    """Stands in for `signal.signal`, and passes on every call but dask-jobqueue's."""
    if getattr(handler, "__module__", None) == "dask_jobqueue.runner":
        return signal.getsignal(number)
    return set_handler(number, handler)


# As it is imported, dask-jobqueue would make Ctrl-C exit with status 0. Putting the handler back
# afterwards does not serve, since outside the main thread the import itself would fail.
with mock.patch("signal.signal", _set_other_handlers):
    from dask_jobqueue import core, lsf, pbs, sge, slurm


@dataclass(frozen=True)
class Scheduler:
    """How to talk to one kind of batch scheduler."""

    title: str
    job: Any
    """dask-jobqueue's class."""
    job_id: str
    """Finds the id in the answer to a submission, and not a number in a site's banner."""
    listing: str
    """Prints a line for each of the user's jobs that has not ended, starting with its id."""
    directives: list[str] = field(default_factory=lambda: ["-o /dev/null"])
    """The script keeps its own log, since a directive cannot take every path."""
    most_cores: int = 8
    """The cores of a job, by default. Small jobs start sooner."""


SCHEDULERS = {
    "slurm": Scheduler(
        "Slurm", slurm.SLURMJob, r"Submitted batch job (\d+)", "squeue -a -h -o %i -u {user}"
    ),
    "lsf": Scheduler("LSF", lsf.LSFJob, r"Job <(\d+)>", "bjobs"),
    # SGE gives several cores only through a parallel environment, which each site names.
    "sge": Scheduler("SGE", sge.SGEJob, r"Your job (\d+)", "qstat -u {user}", most_cores=1),
    "pbs": Scheduler(
        "PBS", pbs.PBSJob, r"(?m)^(\d+(?:\.\S+)?)$", "qstat -u {user}", ["-o /dev/null", "-j oe"]
    ),
}
_WORDS = (  # dask-jobqueue writes them into the script as they are
    *("queue", "account", "project", "walltime", "job_name", "job_mem", "death_timeout"),
    *("worker_command", "log_directory"),
)
_LINES = (
    *("resource_spec", "shebang", "job_extra_directives", "worker_extra_args"),
    *("python", "interface", "local_directory"),
)
_WORD = re.compile(r"[\w.,:=@%+/*\[\]-]+")
_VARIABLE = re.compile(r"(\$\w+|\$\{\w+\})", re.ASCII)
_COUNTS = ("cores", "processes", "job_cpu", "ncpus", "mem", "death_timeout")
_NOT_FOR_JOBS = ("dashboard_address", "scheduler_options", "shared_temp_directory", "log_directory")
_WITHHELD = (  # genobeam sets them, or dask-jobqueue has renamed them
    *("self", "scheduler", "name", "security", "protocol", "worker_command", "use_stdin", "nanny"),
    *("base_class_kwargs", "extra", "job_extra", "env_extra", "header_skip"),
)
_PASSED_ON = ("GENOBEAM_CACHE", "LD_LIBRARY_PATH")
_DASK_SETTINGS = {
    "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",  # a worker always listens, but serves nothing
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}
_WORKER_FLAGS = [
    "--no-dashboard --dashboard-address 127.0.0.1:0",
    "--memory-limit 0",  # Dask would count the mapped genome, and pause the worker for ever
    "--preload genobeam.pipeline.runners.pool",
]
_START_SECONDS = 300
_POLL_SECONDS = (1.0, 30.0)
_COMMAND_SECONDS = 120
_SPARE_FAILURES = 2
_DEATHS_A_TASK = 5
_PREFIX = "genobeam-cluster-"


class BatchRunner(DaskRunner):
    """Starts a Dask scheduler in this process, and submits jobs that bring it workers."""

    def __init__(self, config: JobOptions, kind: str) -> None:
        super().__init__(config)
        self._kind, self._options = kind, parse(kind, config.cluster_option)

    def warm_up(self) -> None:
        scheduler = SCHEDULERS[self._kind]
        commands = scheduler.job.submit_command, scheduler.listing, scheduler.job.cancel_command
        programs = [command.split()[0] for command in commands]
        if missing := [program for program in programs if not shutil.which(program)]:
            raise InputError(
                f"--cluster {self._kind} needs {missing[0]}, which is not on the PATH. "
                f"Run this on a machine that can submit to {scheduler.title}."
            )

    def state(self) -> str:
        return self._jobs.state()

    @contextmanager
    def _client(self, staged: StagedJob, plan: Plan) -> Iterator[Any]:
        workers = min(self.workers, staged.most_tasks)
        script = JobScript(self._kind, self._options, plan, workers)
        with ExitStack() as stack:
            folder = Path(stack.enter_context(self._private_folder(staged)))
            security = distributed.Security.temporary()
            keys = (
                _keep_secret(folder / "certificate.pem", security.tls_worker_cert),
                _keep_secret(folder / "key.pem", security.tls_worker_key),
            )
            cluster = stack.enter_context(self._scheduler(security, script.setting("interface")))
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
            self.tell(
                f"Asking {script.scheduler.title} for {counted(script.jobs, 'job')}, each with "
                f"{counted(script.cores, 'core')} and {script.memory} of memory."
            )
            self._jobs.start()
            yield client

    def _private_folder(self, staged: StagedJob) -> tempfile.TemporaryDirectory[str]:
        """Makes a folder for the keys and logs, which every node sees and only its owner enters."""
        shared = "~" if storage.is_remote(staged.output.folder) else staged.output.work()
        parent = Path(self._options.get("shared_temp_directory", shared)).expanduser().absolute()
        for stale in Path(staged.output.work()).glob(f"{_PREFIX}*"):  # of a run that was killed
            shutil.rmtree(stale, ignore_errors=True)
        return tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True)

    def _log_folder(self) -> Path | None:
        if "log_directory" not in self._options:
            return None
        parent = Path(self._options["log_directory"]).expanduser().absolute()
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="genobeam-", dir=parent))

    def _scheduler(self, security: Any, interface: str | None) -> Any:
        options: dict[str, Any] = {"allowed_failures": _DEATHS_A_TASK - 1}
        options |= self._options.get("scheduler_options", {})
        if "host" not in options:
            options.setdefault("interface", interface)
        if "dashboard_address" in self._options:
            options["dashboard_address"] = self._options["dashboard_address"]
        kind = distributed.Scheduler if "dashboard_address" in options else _SchedulerWithoutPages
        spec = {"cls": kind, "options": options | {"security": security, "protocol": "tls"}}
        try:
            return distributed.SpecCluster(
                scheduler=spec, security=security, silence_logs=logging.ERROR
            )
        except RuntimeError as error:
            raise InputError(f"Check --cluster-option. Dask says: {error}") from None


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


def parse(kind: str, pairs: Sequence[str]) -> dict[str, Any]:
    """Reads `--cluster-option`, and checks that a script can hold it and the site's settings."""
    names = {*_NOT_FOR_JOBS}
    for job in (core.Job, SCHEDULERS[kind].job):
        names.update(inspect.signature(job.__init__).parameters.keys() - _WITHHELD)
    options: dict[str, Any] = {}
    for pair in pairs:
        name, text = key_of(pair), pair.partition("=")[2]
        if name not in names:
            near = suggest({"partition": "queue", "time": "walltime"}.get(name, name), names)
            near = near or f" Use one of {', '.join(sorted(names))}."
            raise InputError(f"--cluster {kind} has no option {quote(name)}.{near}")
        if name in CLUSTER_LISTS:
            options.setdefault(name, []).append(_value(name, text))
        else:
            options[name] = _value(name, text.strip())
    _check_settings(kind, options)
    return options


def _setting(kind: str, options: dict[str, Any], name: str) -> Any:
    """Returns an option, from the user or else from dask-jobqueue's configuration files."""
    section = options.get("config_name", SCHEDULERS[kind].job.config_name)
    found = options.get(name) or dask.config.get(f"jobqueue.{section}.{name}", None)
    return found or os.environ.get("PBS_ACCOUNT") if (kind, name) == ("pbs", "account") else found


def _check_settings(kind: str, options: dict[str, Any]) -> None:
    """Refuses a value that would start a new line of the script, or a new word of a directive."""
    options = {name: value for name, value in options.items() if name not in _NOT_FOR_JOBS}
    for name in (*_WORDS, *_LINES):
        value = _setting(kind, options, name) or []
        for text in map(str, value if isinstance(value, list) else [value]):
            origin = "--cluster-option" if name in options else "dask-jobqueue's setting"
            refusal = f"{origin} {name} cannot be {quote(text)}"
            word = text.replace(" ", "") if (kind, name) == ("lsf", "project") else text
            if name == "log_directory":  # a site's has variables, and no shell reads a directive
                word = _VARIABLE.sub("_", text).replace("~", "_")
            if not text.isprintable():
                raise InputError(f"{refusal}: it takes one line, with no control character.")
            if name in _WORDS and not _WORD.fullmatch(word):
                raise InputError(
                    f"{refusal}: it takes one word, with no space, quote or sign of the shell. "
                    "Further directives go in job_extra_directives."
                )


def _quoted(text: str) -> str:
    """Quotes one word for the shell. A scheduler would look for directives even inside quotes."""
    if "\n" in text or "\r" in text:
        raise InputError(f"A job script cannot hold {quote(text, 200)}, which has a line break.")
    return shlex.quote(text)


def _quoted_but_variables(text: str) -> str:
    """Quotes one word in which the node fills in variables, as in a site's `$TMPDIR/dask`."""
    parts = _VARIABLE.split(re.sub(r"^~(?=/|$)", "$HOME", text))
    return "".join(f'"{p}"' if _VARIABLE.fullmatch(p) else _quoted(p) for p in parts if p)


def _value(name: str, text: str) -> Any:
    refusal = f"--cluster-option {name} cannot be {quote(text)}"
    if name in _COUNTS:
        if not (text.isdecimal() and int(text) > 0):
            raise InputError(f"{refusal}: it takes a whole number above 0.")
        return int(text)
    if name == "memory" and not re.fullmatch(r"[1-9]\d*(\.\d+)? ?[MGT](i?B)?", text, re.IGNORECASE):
        raise InputError(f"{refusal}: it takes a size with its unit, such as 16GB.")
    if name == "worker_extra_args" and text.isprintable():
        try:
            return shlex.join(shlex.split(text))
        except ValueError:
            raise InputError(f"{refusal}: a quote is not closed.") from None
    if name == "shebang" and not text.startswith("#!"):
        raise InputError(f"{refusal}: it starts with #!, as in #!/bin/bash.")
    if name == "scheduler_options":
        try:
            return dict(yaml.safe_load(text))
        except (yaml.YAMLError, TypeError, ValueError):
            raise InputError(f"{refusal}: it takes a mapping, such as {{port: 8786}}.") from None
    return text


class JobScript:
    """What each of a run's jobs asks for and does."""

    def __init__(self, kind: str, options: dict[str, Any], plan: Plan, workers: int) -> None:
        self._kind = kind
        self.scheduler = scheduler = SCHEDULERS[kind]
        self._given = {name: value for name, value in options.items() if name not in _NOT_FOR_JOBS}
        even_share = math.ceil(workers / math.ceil(workers / scheduler.most_cores))
        self.cores: int = options.get("cores", options.get("processes", even_share))
        self.memory: str = options.get("memory", f"{self.cores * _gibibytes_a_core(plan)}GiB")
        self.jobs = math.ceil(workers / self.cores)
        self.listing = shlex.split(scheduler.listing.format(user=shlex.quote(getpass.getuser())))
        if options.get("processes", 1) > self.cores:
            raise InputError("--cluster-option processes cannot be more than cores.")

    def text(self, address: str, name: str, keys: tuple[str, str], log: str) -> str:
        """Returns one job's script. `keys` are the files of the certificate and the private key."""
        options: dict[str, Any] = {
            "cores": self.cores,
            "processes": self.cores,  # writing holds the interpreter lock
            "memory": self.memory,
            "job_name": "genobeam",
            "death_timeout": _START_SECONDS,
        } | self._given
        options["nanny"] = options["processes"] > 1
        for word in ("interface", "local_directory", "python"):  # they reach the shell unquoted
            if value := self._given.get(word):
                options[word] = _quoted(value)
            elif value := self.setting(word):  # a site's python may be a container's command
                options[word] = value if word == "python" else _quoted_but_variables(str(value))
        options.setdefault("python", _quoted(sys.executable))
        if self.scheduler.job is sge.SGEJob and not self.setting("resource_spec"):
            options["resource_spec"] = f"mem_free={parse_bytes(self.memory) >> 20}M"
        certificate, key = map(_quoted, keys)
        tls = f"--tls-ca-file {certificate} --tls-cert {certificate} --tls-key {key}"
        ours = {
            "job_extra_directives": self.scheduler.directives,
            "job_script_prologue": [f"exec >>{_quoted(log)} 2>&1 || exit", *self._exports()],
            "worker_extra_args": [*_WORKER_FLAGS, tls],
        }
        for word, first in ours.items():
            options[word] = [*first, *self.setting(word)]
        return str(self.scheduler.job(_quoted(address), name, **options).job_script()) + "\n"

    def setting(self, name: str) -> Any:
        """Returns an option, from the user or else from dask-jobqueue's files."""
        return _setting(self._kind, self._given, name)

    def _exports(self) -> list[str]:
        """Returns the variables that workers need, which SGE and PBS do not pass on. No secrets."""
        variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        variables |= ENVIRONMENT | _DASK_SETTINGS
        if not self.setting("python"):
            variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        return [f"export {name}={_quoted(value)}" for name, value in variables.items()]


def _gibibytes_a_core(plan: Plan) -> int:
    """Returns enough for TensorFlow, and for the records that validation holds at once."""
    libraries = 3 if plan.source.needs_tensorflow else 1.5
    return math.ceil(libraries + 12 * int(plan.record_bytes.max()) / 2**30)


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
        self._ids: dict[str, str] = {}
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
            succeeded, answer = _call(shlex.split(self._scheduler.job.submit_command), text)
            if not (succeeded and (found := re.search(self._scheduler.job_id, answer))):
                self._refused(answer)
                return
            self._ids[name] = found[1]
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
        if (listed := self._listed()) is None:
            return
        ended = [name for name, id in self._ids.items() if id.partition(".")[0] not in listed]
        self._cancel([self._ids.pop(name) for name in ended])  # in case the listing lagged
        for name in ended:
            if name not in self._connected:
                self._failures_in_a_row += 1
                self._last_failed = name

    def _listed(self) -> set[str] | None:
        """Returns the ids of the user's jobs, or None if the scheduler does not answer."""
        succeeded, answer = _call(self._script.listing)
        if succeeded or "No unfinished job found" in answer:  # which LSF counts as a failure
            return set(re.findall(r"(?m)^\s*(\d+)", answer))
        return None

    def _cancel(self, ids: list[str]) -> None:
        if ids:
            command = [*shlex.split(self._scheduler.job.cancel_command), *ids]
            succeeded, _ = _call(command)
            if not succeeded and self._listed() is None:  # it also fails for a job that has ended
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


def _call(command: list[str], text: str = "") -> tuple[bool, str]:
    """Runs a command beyond Ctrl-C's reach. Returns whether it succeeded, and all that it said."""
    try:
        done = subprocess.run(
            command,
            input=text,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_COMMAND_SECONDS,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        return False, f"{command[0]} gave no answer in {_COMMAND_SECONDS} seconds."
    return done.returncode == 0, done.stdout.strip()
