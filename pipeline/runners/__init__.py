"""Where a job's stages run: on this machine, on Dask, or on one of Beam's runners."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from genobeam import imports, storage
from genobeam.errors import InputError, some
from genobeam.inputs import frames
from genobeam.storage import cache

if TYPE_CHECKING:  # a worker imports these later, with the garbage collector paused
    from genobeam.jobs.plan import Plan
    from genobeam.jobs.stages import StageName
    from genobeam.jobs.staging import StagedJob
    from genobeam.options.groups import JobOptions

Advance = Callable[["StageName", int], None]
"""Takes a stage's name, and how much more of its work is done."""

_JOB_BYTES, _WORKER_BYTES = 1 << 30, 220 << 20
"""What the command and TensorFlow hold, and what a worker holds before it has a record."""
_RECORDS_HELD = 6
"""The copies of a record that validating it takes."""
CLUSTER_WORKERS = 32
"""How many tasks run at once on a cluster, unless --workers says."""


def choose(config: "JobOptions", flags: Sequence[str]) -> "Runner":
    """Returns the runner that the options and Beam's flags ask for. It has started nothing yet."""
    if config.cluster:
        if flags:
            raise InputError(f"--cluster does not go with {flags[0].split('=')[0]}. Leave one out.")
        imports.require("dask", "--cluster")
        from genobeam.pipeline.runners.batch import BatchRunner

        return BatchRunner(config, config.cluster)

    from genobeam.pipeline.runners import beam_options

    if config.runner:
        flags = beam_options.over_job_file(flags, config.runner, config.runner_option or {})
    name, options = beam_options.parse(flags)
    if name == "direct":
        from genobeam.pipeline.runners.local import LocalRunner

        return LocalRunner(config, flags, options)
    if name == "dask":
        imports.require("dask", "DaskRunner")
        from genobeam.pipeline.runners.dask import ExistingCluster

        return ExistingCluster(config, options)

    from genobeam.pipeline.runners.beam import BeamRunner
    from genobeam.pipeline.runners.beam_cluster import Cluster

    return BeamRunner(config, flags, Cluster(name, options, config.workers))


class Runner(ABC):
    """What the driver needs of a place where a job can run."""

    on_cluster = False
    """The job can outlive this process, and its workers may have other disks."""
    workers: int
    """About how many tasks run at once."""
    job_is_live = False
    """A submitted job may still be running."""
    left_as: Literal["submitted", "prepared"] = "submitted"
    """What became of a job that `run` did not see to its end."""
    job_id: str | None = None
    """The runner's own name for a job that was submitted."""
    notice: str | None = None
    """What the user should hear before the job starts."""
    tell: Callable[[str], None]
    """Passes on news of the cluster. The driver sets it."""

    def start_early(self, out: str) -> None:  # noqa: B027
        """Starts whatever must start before any input is opened."""

    def check_paths(self, inputs: list[str]) -> None:  # noqa: B027
        """Refuses inputs or an output that the workers could not reach."""

    def warm_up(self) -> None:  # noqa: B027
        """Starts whatever can start while the job is being planned."""

    @abstractmethod
    def run(self, staged: "StagedJob", plan: "Plan", advance: Advance) -> dict[str, int] | None:
        """Runs the job and returns its counters, or returns None if it was only submitted."""

    def close(self) -> None:  # noqa: B027
        """Stops all that this runner started on this machine."""


def refuse_local_paths(paths: Iterable[str | None]) -> None:
    """Raises an InputError if any of these paths is not in an object store."""
    local = [path for path in dict.fromkeys(paths) if path and not storage.is_remote(path)]
    if local:
        has_frame = any(path.startswith(cache.path(frames.FOLDER)) for path in local)
        raise InputError(
            f"A cluster's workers do not see this machine's files: {some(local, 3)}. "
            "Use gs:// or s3:// paths, or add --shared-paths if every worker has these "
            "files at the same paths."
            + " For a data frame, give scratch= a folder that they can reach."
            * has_frame
        )


def usable_memory() -> int:
    """Returns the bytes of this machine's memory, or of a container's limit if that is less."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path("/sys/fs/cgroup", name).read_text()))
    return memory


def workers_that_fit(record_bytes: int) -> int:
    """Returns how many workers three quarters of the memory holds, with records of this size."""
    spare = usable_memory() * 3 // 4 - _JOB_BYTES
    return max(1, spare // (_WORKER_BYTES + _RECORDS_HELD * record_bytes))


@contextmanager
def root_logger_kept() -> Iterator[None]:
    """Keeps Beam from configuring the caller's logging, by lending the root logger a handler.

    Beam calls `logging.basicConfig` at every turn, which does nothing while there is a handler.
    Ours shows warnings only while it is the first, as Python's handler of last resort would.
    """

    def should_show(record: logging.LogRecord) -> bool:
        # As it is imported, Beam warns of cloud libraries that are missing and unused.
        is_import_noise = record.funcName == "<module>" and "apache_beam" in record.pathname
        return logging.root.handlers[:1] == [stand_in] and not is_import_noise

    stand_in = logging.StreamHandler()
    stand_in.setLevel(logging.WARNING)
    stand_in.addFilter(should_show)
    logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)
