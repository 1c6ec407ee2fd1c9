"""The stages of a job, as data. Every runner runs these, in this order."""

import time
import traceback
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeAlias

from genobeam import errors
from genobeam.errors import GenobeamError
from genobeam.jobs import tasks
from genobeam.jobs.staging import StagedJob

StageName: TypeAlias = Literal["bin", "write", "validate", "commit"]
_PROGRESS_SECONDS = 0.1


class Stage(NamedTuple):
    """A step of a job, which is one task for each of its elements."""

    name: StageName
    label: str
    """Its name in a Beam graph and on Dask's dashboard."""
    task: str
    """The function of `tasks` that takes the staged job, one element, and `advance`."""
    numbers: Callable[[StagedJob], int] | None = None
    """Gives the count of its elements, if they are numbers and not the last stage's results."""
    gathers: bool = False
    """Its only element is the list of the last stage's results."""
    counters: Callable[[StagedJob, Any, Any], dict[str, int]] | None = None
    """Gives what a task adds to the job's counters, from its element and its result."""

    def needs_tensorflow(self, staged: StagedJob) -> bool:
        """Returns whether this stage's tasks use TensorFlow, which is slow to import."""
        return self.name == "validate" or (self.name == "write" and staged.needs_tensorflow)


BIN = Stage("bin", "BinTracks", "bin_tracks", attrgetter("bin_tasks"))
WRITE = Stage(
    "write", "WriteShards", "write_shard", attrgetter("shards"), counters=tasks.count_written
)
VALIDATE = Stage("validate", "ValidateShards", "validate_shard", counters=tasks.count_validated)
COMMIT = Stage("commit", "Commit", "commit", gathers=True)
STAGES = (BIN, WRITE, VALIDATE, COMMIT)


class Done(NamedTuple):
    """What a finished task gives its runner."""

    result: Any
    progress: int
    """All the work that it reported, for a runner that hears nothing until the task ends."""
    counters: dict[str, int]


def run_task(
    stage: Stage, staged: StagedJob, element: Any, report: Callable[[int], None] = lambda done: None
) -> Done:
    """Runs one task of a stage in this process.

    Args:
        stage: One of `STAGES`.
        staged: The job.
        element: A number, or what the last stage gave.
        report: Takes the work done since its last call, a few times a second. It may stop the task
            by raising.

    Raises:
        GenobeamError: Or a RuntimeError, for an unexpected failure. Either can be pickled.
    """
    total, reported, reported_at = 0, 0, 0.0

    def advance(done: int) -> None:
        nonlocal total, reported, reported_at
        total += done
        if time.monotonic() - reported_at > _PROGRESS_SECONDS:
            report(total - reported)
            reported, reported_at = total, time.monotonic()

    try:
        result = getattr(tasks, stage.task)(staged, element, advance)
        report(total - reported)
        counters = stage.counters(staged, element, result) if stage.counters else {}
        return Done(result, total, counters)
    except Exception as error:
        failure = _portable(error)
    raise failure  # outside the handler, so that it holds no reference to the original


def _portable(error: Exception) -> Exception:
    """Returns an equivalent error that any process with genobeam can unpickle."""
    if isinstance(error, OSError):
        return errors.from_os_error(error)
    if isinstance(error, MemoryError):
        return GenobeamError("A worker ran out of memory. Try fewer --workers.", "out-of-memory")
    if isinstance(error, GenobeamError):
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        own: GenobeamError = kind(str(error), error.code)
        return own
    text = "".join(traceback.format_exception(error))
    failure = RuntimeError(f"A task failed with {text.strip().splitlines()[-1]}")
    failure.add_note(text)
    return failure
