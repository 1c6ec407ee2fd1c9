"""The commands that write a dataset, and the functions that take each from options to a plan."""

from collections.abc import Callable
from typing import Any, NamedTuple

from genobeam.arrays import Columns
from genobeam.dataset.manifest import Manifest
from genobeam.errors import Notes
from genobeam.jobs import build, convert
from genobeam.jobs.plan import Job, Plan
from genobeam.jobs.source import Source
from genobeam.options.build import BuildConfig
from genobeam.options.convert import ConvertConfig
from genobeam.options.groups import JobOptions
from genobeam.predict import planner as predict
from genobeam.predict.options import PredictConfig


class Command(NamedTuple):
    """A command's options, and its three functions."""

    options: type[JobOptions]
    resolve: Callable[[Any, Notes], Job[JobOptions]]
    plan: Callable[[Any, Notes], Plan]
    source_of: Callable[[Any, Manifest, Columns], Source]
    """Gives `validate --deep` the source of a finished dataset, from its job and planned rows."""


COMMANDS = {
    "build": Command(BuildConfig, build.resolve, build.plan, build.source_of),
    "convert": Command(ConvertConfig, convert.resolve, convert.plan, convert.source_of),
    "predict": Command(PredictConfig, predict.resolve, predict.plan, predict.source_of),
}
INPUTS = tuple(dict.fromkeys(n for each in COMMANDS.values() for n in each.options.named("input")))
"""The options, of any of them, that name an input."""


def resolve(config: JobOptions, notes: Notes) -> Job[JobOptions]:
    """Identifies and recognises every input that the options name."""
    return COMMANDS[config.command].resolve(config, notes)


def plan(job: Job[JobOptions], notes: Notes) -> Plan:
    """Checks a job's inputs against each other, and decides every record and shard."""
    return COMMANDS[job.config.command].plan(job, notes)
