"""The batch schedulers, and the options of their jobs: --cluster-option over `jobqueue.yaml`.

dask-jobqueue reads its files only for arguments that are left out, and checks nothing. So they are
read here, and it is given every value.
"""

import inspect
import os
import re
import shlex
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import dask
import distributed
import yaml
from dask.utils import parse_bytes

from genobeam.errors import InputError, quote, suggest
from genobeam.options.groups import CLUSTER_LISTS, key_of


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
    """How to talk to one kind of batch scheduler. The patterns are regular expressions."""

    title: str
    job: Any
    """dask-jobqueue's class."""
    job_id: str
    """Finds the id in the answer to a submission, and not a number in a site's banner. A second
    group finds the cluster that took the job, at a site with several."""
    listing: str
    """Prints a line for each of the user's jobs that has not ended, starting with its id."""
    walltime: str
    unfit_flags: str
    """Those that make a submission wait, hide its id, or start other than one job."""
    unfit_variables: str = ""
    """Those that do the same, or that make the other commands pass over a job."""
    directives: tuple[str, ...] = ("-o /dev/null",)
    """The script keeps its own log, since a directive cannot take every path."""
    names_shell: bool = False
    """The script may be given to the queue's or the user's shell, unless -S names another."""
    most_cores: int = 8
    """The cores of a job, by default. Small jobs start sooner."""


SCHEDULERS = {
    "slurm": Scheduler(
        "Slurm",
        slurm.SLURMJob,
        job_id=r"Submitted batch job (\d+)(?: on cluster (\S+))?",
        listing="squeue -a -h -o %i -u {user}",
        walltime=r"(\d+-)?\d+(:\d+){0,2}|(?i:infinite|unlimited)",
        unfit_flags=r"--(parsable|quiet|wait|test-only|array|wrap)|-[QW]|-a\S*",
        unfit_variables=r"SQUEUE_\w+|SCANCEL_\w+|SBATCH_(WAIT|ARRAY_INX)",
    ),
    "lsf": Scheduler(
        "LSF",
        lsf.LSFJob,
        job_id=r"Job <(\d+)>",
        listing="bjobs -w",  # a site may set the columns of the usual listing
        walltime=r"\d+(:\d+)?(/\S+)?",
        unfit_flags=r"-K|-I\w*",
        unfit_variables=r"LSB_BJOBS_FORMAT|BSUB_(QUIET|BLOCK)",
    ),
    "sge": Scheduler(
        "SGE",
        sge.SGEJob,
        job_id=r"Your job (\d+)",
        listing="qstat -s prs -u {user}",  # a .sge_qstat file may choose other states
        walltime=r"[\d:]+|(?i:infinity)",
        unfit_flags=r"-(terse|verify|t|sync y\w*|b y\w*)",
        names_shell=True,
        most_cores=1,  # more need a parallel environment, which each site names
    ),
    "pbs": Scheduler(
        "PBS",
        pbs.PBSJob,
        job_id=r"(?m)^(\d+(?:\.\S+)?)$",
        listing="qstat -u {user}",
        walltime=r"\d+(:\d+){0,3}(\.\d+)?",
        unfit_flags=r"-[zIJt]|-W block=(?i:true)",
        directives=("-o /dev/null", "-j oe"),
        names_shell=True,
    ),
}
DEFAULTS = "genobeam-defaults"
"""The section of Dask's settings that has dask-jobqueue's own defaults, for each scheduler."""
_DEFAULTS = yaml.safe_load(Path(core.__file__).with_name("jobqueue.yaml").read_text())["jobqueue"]
dask.config.update_defaults({"jobqueue": {DEFAULTS: _DEFAULTS}})

FOLDERS = ("shared_temp_directory", "log_directory")
NOT_FOR_JOBS = ("dashboard_address", "scheduler_options", "config_name", *FOLDERS)
_WITHHELD = (  # genobeam sets them
    *("self", "scheduler", "name", "security", "protocol", "worker_command", "use_stdin", "nanny"),
    "base_class_kwargs",
)
_RENAMED = {
    "name": "job_name",
    "extra": "worker_extra_args",
    "job_extra": "job_extra_directives",
    "env_extra": "job_script_prologue",
    "header_skip": "job_directives_skip",
}
_WORDS = ("queue", "account", "project", "job_name", "job_mem")
"""dask-jobqueue writes them into a directive as they are."""
_WORD = re.compile(r"[\w.,:=@%+/*\[\]-]+")
_COUNTS = ("cores", "processes", "job_cpu", "ncpus", "mem", "death_timeout")
_STATE_MEMORY = ("resource_spec", "job_mem", "mem")
_LEAST_MEMORY = 500e6
"""Importing TensorFlow takes more."""
_SHEBANG = re.compile(r"#! *(?:/\S*/env +|(/(?:\S*/)?))((?:ba|da|k|z)?sh)(?: .*)?")
_OWN_WORKER_FLAGS = r"--(name|nworkers|(no-)?nanny|protocol|scheduler-file|tls-[\w-]+)"


class ClusterOptions:
    """The checked options of a run's jobs.

    Attributes:
        given: Those from --cluster-option.
        values: The same, with the settings of `jobqueue.yaml` that they leave standing.
    """

    def __init__(self, kind: str, pairs: Sequence[str]) -> None:
        self.kind, self.scheduler = kind, SCHEDULERS[kind]
        self._names = {*NOT_FOR_JOBS}
        for job in (core.Job, self.scheduler.job):
            self._names.update(inspect.signature(job.__init__).parameters)
        self._names.difference_update(_WITHHELD, _RENAMED)
        self._renamed = _RENAMED | ({"project": "account"} if "account" in self._names else {})
        self.given: dict[str, Any] = {}
        for pair in pairs:
            self._add(key_of(pair), pair.partition("=")[2])
        self.values = self._settings() | self.given
        if kind == "pbs" and "account" not in self.values and os.environ.get("PBS_ACCOUNT"):
            self.values["account"] = self._value(
                "PBS_ACCOUNT's", "account", os.getenv("PBS_ACCOUNT")
            )
        self.cores: int | None = self.values.get("cores", self.values.get("processes"))
        """None leaves it to the size of the job."""
        self._check_together()

    @property
    def shell(self) -> str:
        """The path of the shell that the script's first line names."""
        found = _SHEBANG.fullmatch(self.values.get("shebang", "#!/bin/bash"))
        assert found is not None
        return (found[1] or "/bin/") + found[2]

    @property
    def slots(self) -> int:
        """On SGE, the slots of a job's parallel environment. Of a range, only the least is sure."""
        found = re.search(r"(?:^|\s)-pe +\S+ +(\d+)", self.directives)
        return max(int(found[1]), 1) if found else 1

    @property
    def directives(self) -> str:
        """The directives that the user or the site wrote, with a line for each."""
        lines = self.values.get("job_extra_directives", [])
        return "\n".join([*lines, self.values.get("resource_spec", "")])

    @property
    def states_memory(self) -> str | None:
        """The option, if any, that asks for memory in the scheduler's own words."""
        return next((name for name in _STATE_MEMORY if name in self.values), None)

    def _add(self, key: str, text: str) -> None:
        name = self._renamed[key] if key == "project" and key in self._renamed else key
        if name not in self._names:
            meant = ({"partition": "queue", "time": "walltime"} | _RENAMED).get(name, name)
            near = suggest(meant, self._names) or f" Use one of {', '.join(sorted(self._names))}."
            raise InputError(f"--cluster {self.kind} has no option {quote(name)}.{near}")
        value = self._value("--cluster-option", name, text)
        if name in CLUSTER_LISTS:
            value = [*self.given.get(name, []), value]
        elif name in self.given:
            raise InputError(f"--cluster-option {name} is given twice, once as project.")
        self.given[name] = value

    def _settings(self) -> dict[str, Any]:
        """Returns what `jobqueue.yaml` changes of the defaults, under the options' names."""
        section = self.given.get("config_name", self.kind)
        found = dask.config.get(f"jobqueue.{section}", None)
        if not isinstance(found, dict):
            raise InputError(f"dask-jobqueue's jobqueue.yaml has no section {quote(section)}.")
        origin, settings = "jobqueue.yaml's setting", dict[str, Any]()
        for key, value in found.items():
            name = self._renamed.get(key_of(key), key_of(key))
            is_default = value == _DEFAULTS[self.kind].get(str(key).replace("_", "-"))
            if is_default or value in (None, "", [], {}) or name in self.given:
                continue
            if name not in self._names - {"config_name"}:
                raise InputError(
                    f"genobeam cannot use {origin} {quote(key)}.{suggest(name, self._names)} "
                    "Remove it, or set it to null in ~/.config/dask/jobqueue.yaml."
                )
            if name == "walltime" and not isinstance(value, str) and self.kind in ("slurm", "lsf"):
                raise InputError(
                    f"Put {origin} walltime in quotes. YAML reads 12:00:00 as the number 43200, "
                    f"which {self.scheduler.title} takes for minutes."
                )
            if name in CLUSTER_LISTS:
                items = value if isinstance(value, list) else [value]
                value = [
                    self._value(origin, name, item) for item in items if item not in ("", None)
                ]
            else:
                value = self._value(origin, name, value)
            if settings.setdefault(name, value) != value:
                raise InputError(f"{origin} {name} is also set under its older name. Remove that.")
        return settings

    def _value(self, origin: str, name: str, value: object) -> Any:
        """Returns an option's value or one item of its list, and refuses one that cannot work."""

        def refuse(reason: str) -> NoReturn:
            raise InputError(f"{origin} {name} cannot be {quote(text)}: {reason}.")

        text, is_flag = str(value).strip(), origin == "--cluster-option"
        if name == "scheduler_options":
            try:
                return _scheduler_options(yaml.safe_load(text) if is_flag else value)
            except (yaml.YAMLError, TypeError):
                refuse("it takes a mapping, such as {port: 8786}")
            except ValueError as error:
                refuse(str(error))
        if name != "job_script_prologue" and not text.isprintable():
            refuse("it takes one line, with no control character")
        if name in FOLDERS:
            folder = os.path.expanduser(text if is_flag else os.path.expandvars(text))
            if "$" in folder and not is_flag:
                refuse("it has a variable that is not set on this machine")
            return Path(folder).absolute()
        if name in _COUNTS:
            if not (text.isdecimal() and int(text) > 0):
                refuse("it takes a whole number above 0")
            return int(text)
        if name == "worker_extra_args" and is_flag:
            try:
                text = shlex.join(shlex.split(text))
            except ValueError:
                refuse("a quote is not closed")
        if reason := self._fault(name, text):
            refuse(reason)
        return text

    def _fault(self, name: str, text: str) -> str | None:
        """Returns why a line of text cannot be an option's value, if it cannot."""
        scheduler = self.scheduler
        word = text.replace(" ", "") if (self.kind, name) == ("lsf", "project") else text
        if name in _WORDS and not _WORD.fullmatch(word):
            return (
                "it takes one word, with no space, quote or sign of the shell. "
                "Further directives go in job_extra_directives"
            )
        if name == "walltime" and not re.fullmatch(scheduler.walltime, text):
            example = "04:00" if self.kind == "lsf" else "04:00:00"
            return f"{scheduler.title} writes four hours as {example}"
        if name == "memory" and _bytes(text) < 1e6:
            return "it takes a size with its unit, such as 16GB"
        if name == "lsf_units" and not re.fullmatch(r"(?i)[kmgtpez]b?", text):
            return "it takes a unit, such as kb or mb"
        if name == "shebang" and not _SHEBANG.fullmatch(text):
            return "the script needs bash or a shell like it, as in #!/bin/bash"
        if name == "worker_extra_args" and _has_flag(text, _OWN_WORKER_FLAGS):
            return "genobeam sets the workers' names, number and keys itself"
        if name == "job_extra_directives":
            if not text.startswith("-"):
                return f"a directive is a flag of {scheduler.job.submit_command}, with its dashes"
            if _has_flag(text, scheduler.unfit_flags):
                return "genobeam submits single jobs, and needs each one's id at once"
            if scheduler.names_shell and _has_flag(text, r"-S +\S*(csh|fish)"):
                return "the script needs bash or a shell like it"
        return None

    def _check_together(self) -> None:
        values = self.values
        if self.kind == "sge":
            self.cores = self.cores or self.slots
            if self.cores > self.slots:
                raise InputError(
                    f"SGE gives a job {self.cores} cores only in a parallel environment. Name your "
                    f"site's, as in --cluster-option job_extra_directives='-pe smp {self.cores}', "
                    "or give --cluster-option cores=1."
                )
        processes = values.get("processes", self.cores or 1)
        if self.cores and processes > self.cores:
            raise InputError(f"{self._named('processes')} cannot be more than the cores.")
        if "memory" in self.given and self.states_memory:
            raise InputError(
                f"--cluster-option memory has no effect beside {self._named(self.states_memory)}. "
                "Ask for the memory there."
            )
        name = self.states_memory or "memory"
        size = _bytes(str(values.get(name))) if name in ("memory", "mem") else 0
        if 0 < size < processes * _LEAST_MEMORY:
            raise InputError(
                f"{self._named(name)} is for a whole job, and {size:,} bytes are too few. "
                "Allow 2 GB for each core."
            )

    def _named(self, name: str) -> str:
        return f"--cluster-option {name}" if name in self.given else f"jobqueue.yaml's {name}"


def _has_flag(text: str, pattern: str) -> bool:
    return re.search(rf"(?<!\S)({pattern})(?![^\s=])", text) is not None


def _bytes(size: str) -> int:
    """Returns a size such as 16GB in bytes, or 0 if it is not one."""
    with suppress(ValueError, OverflowError):
        return int(parse_bytes(size)) if size[:1].isdigit() else 0
    return 0


def _scheduler_options(mapping: object) -> dict[str, Any]:
    """Checks the options of Dask's scheduler, and leaves out those that are null."""
    if not isinstance(mapping, dict):
        raise TypeError
    options = {key: value for key, value in mapping.items() if value is not None}
    if "security" in options or options.get("protocol", "tls") not in ("tls", "tls://"):
        raise ValueError("genobeam always uses TLS, with keys of its own")
    known = {*inspect.signature(distributed.Scheduler).parameters}
    known |= {*inspect.signature(distributed.core.Server).parameters}
    for key in options.keys() - known:
        raise ValueError(f"Dask's scheduler has no option {quote(key)}")
    return options
