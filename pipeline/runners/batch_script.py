"""The job scripts for Slurm, LSF, SGE and PBS, made by dask-jobqueue from `--cluster-option`."""

import getpass
import inspect
import math
import os
import re
import shlex
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import dask
import yaml
from dask.utils import parse_bytes

from genobeam.errors import InputError, quote, suggest
from genobeam.jobs.plan import Plan
from genobeam.options.groups import CLUSTER_LISTS, key_of
from genobeam.pipeline.runners.pool import ENVIRONMENT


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
