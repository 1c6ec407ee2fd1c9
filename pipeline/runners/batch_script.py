"""The script of a batch scheduler's job, and the commands that submit, list and cancel it."""

import getpass
import math
import os
import re
import shlex
import sys
from typing import Any

from dask.utils import parse_bytes

from genobeam.errors import InputError, counted, quote
from genobeam.jobs.estimate import gibibytes_a_worker
from genobeam.jobs.plan import Plan
from genobeam.pipeline.runners.batch_options import DEFAULTS, NOT_FOR_JOBS, ClusterOptions
from genobeam.pipeline.runners.pool import ENVIRONMENT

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
_VARIABLE = re.compile(r"(\$\w+|\$\{\w+\})", re.ASCII)
_OVERRIDING = {
    "queue": "SBATCH_PARTITION",
    "account": "SBATCH_ACCOUNT",
    "walltime": "SBATCH_TIMELIMIT",
    "job_name": "SBATCH_JOB_NAME",
    "memory": "SBATCH_MEM_PER_NODE",
    "job_mem": "SBATCH_MEM_PER_NODE",
}
"""The variable that Slurm would put before each option's directive."""


class JobScript:
    """What each of a run's jobs asks for and does."""

    def __init__(self, options: ClusterOptions, plan: Plan, workers: int) -> None:
        self._options, self.scheduler = options, options.scheduler
        even_share = math.ceil(workers / math.ceil(workers / self.scheduler.most_cores))
        self.cores = options.cores or even_share
        self.memory: str = options.values.get(
            "memory", f"{self.cores * gibibytes_a_worker(plan)}GiB"
        )
        self.jobs = math.ceil(workers / self.cores)

    def request(self) -> str:
        """Returns a sentence on what the scheduler is asked for."""
        memory = "" if self._options.states_memory else f" and {self.memory} of memory"
        return (
            f"Asking {self.scheduler.title} for {counted(self.jobs, 'job')}, each with "
            f"{counted(self.cores, 'core')}{memory}."
        )

    def text(self, address: str, name: str, keys: tuple[str, str], log: str) -> str:
        """Returns one job's script. `keys` are the files of the certificate and the private key."""
        given, kind = self._options.given, self._options.kind
        options: dict[str, Any] = {
            "cores": self.cores,
            "processes": self.cores,  # writing holds the interpreter lock
            "memory": self.memory,
            "job_name": "genobeam",
            "death_timeout": _START_SECONDS,
        } | {key: value for key, value in self._options.values.items() if key not in NOT_FOR_JOBS}
        options |= {"nanny": options["processes"] > 1, "config_name": f"{DEFAULTS}.{kind}"}
        for word in options.keys() & {"interface", "local_directory", "python"}:
            if word in given:  # they reach the shell unquoted
                options[word] = _quoted(options[word])
            elif word != "python":  # a site's python may be a container's command
                options[word] = _quoted_but_variables(options[word])
        options.setdefault("python", _quoted(sys.executable))
        if kind == "sge":  # it multiplies the request by the slots
            a_slot = math.ceil(parse_bytes(self.memory) / self._options.slots / 2**20)
            options.setdefault("resource_spec", f"mem_free={a_slot}M")
        certificate, key = map(_quoted, keys)
        tls = f"--tls-ca-file {certificate} --tls-cert {certificate} --tls-key {key}"
        ours = {
            "job_extra_directives": self._directives(),
            "job_script_prologue": [f"exec >>{_quoted(log)} 2>&1 || exit", *self._exports()],
            "worker_extra_args": [*_WORKER_FLAGS, tls],
        }
        for word, first in ours.items():
            options[word] = [*first, *options.get(word, [])]
        return str(self.scheduler.job(_quoted(address), name, **options).job_script()) + "\n"

    def listing(self, cluster: str | None) -> list[str]:
        """Returns the command that lists the user's jobs, on one cluster of a site with several."""
        command = shlex.split(self.scheduler.listing.format(user=shlex.quote(getpass.getuser())))
        if self._options.kind == "pbs":  # a queue may be on another server, as in cpu@other
            chosen = f"-q {self._options.values.get('queue')}\n{self._options.directives}"
            return command + re.findall(r"(?<!\S)-q +[^\s@]*(@\S+)", chosen)[-1:]
        return command + _on(cluster)

    def cancelling(self, cluster: str | None, ids: list[str]) -> list[str]:
        """Returns the command that cancels some jobs of one cluster."""
        return [*shlex.split(self.scheduler.job.cancel_command), *_on(cluster), *ids]

    def environment(self) -> dict[str, str]:
        """Returns the variables for the scheduler's commands, less those that mislead them."""
        overriding = {_OVERRIDING.get(name) for name in self._options.given}
        return {
            name: value
            for name, value in os.environ.items()
            if name not in overriding and not re.fullmatch(self.scheduler.unfit_variables, name)
        }

    def _directives(self) -> list[str]:
        has_shell = "-S" in self._options.directives.split()
        needs_shell = self.scheduler.names_shell and not has_shell
        return [*self.scheduler.directives, *[f"-S {self._options.shell}"] * needs_shell]

    def _exports(self) -> list[str]:
        """Returns the variables that workers need, which SGE and PBS do not pass on. No secrets."""
        variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        variables |= ENVIRONMENT | _DASK_SETTINGS
        if "python" not in self._options.values:
            variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        return [f"export {name}={_quoted(value)}" for name, value in variables.items()]


def _on(cluster: str | None) -> list[str]:
    """Returns Slurm's flag for a cluster. No other scheduler names one as it takes a job."""
    return [f"--clusters={cluster}"] if cluster else []


def _quoted(text: str) -> str:
    """Quotes one word for the shell. A scheduler would look for directives even inside quotes."""
    if "\n" in text or "\r" in text:
        raise InputError(f"A job script cannot hold {quote(text, 200)}, which has a line break.")
    return shlex.quote(text)


def _quoted_but_variables(text: str) -> str:
    """Quotes one word in which the node fills in variables, as in a site's `$TMPDIR/dask`."""
    parts = _VARIABLE.split(re.sub(r"^~(?=/|$)", "$HOME", text))
    return "".join(f'"{p}"' if _VARIABLE.fullmatch(p) else _quoted(p) for p in parts if p)
