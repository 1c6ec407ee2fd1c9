"""What the driver needs of a runner."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from genobeam import storage
from genobeam.errors import InputError, some
from genobeam.jobs.events import Stage
from genobeam.jobs.plan import Plan
from genobeam.jobs.staging import StagedJob

Advance = Callable[[Stage, int], None]


class Runner(ABC):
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

    def check_paths(self, inputs: list[str]) -> None:  # noqa: B027
        """Refuses inputs or an output that the workers could not reach."""

    def warm_up(self) -> None:  # noqa: B027
        """Starts whatever can start while the job is being planned."""

    @abstractmethod
    def run(self, ticket: StagedJob, plan: Plan, advance: Advance) -> dict[str, int] | None:
        """Runs the job, and returns Beam's counters; None if it was only submitted."""

    def close(self) -> None:  # noqa: B027
        """Stops all that this runner started on this machine."""


def refuse_local_paths(paths: Iterable[str | None]) -> None:
    local = [path for path in dict.fromkeys(paths) if path and not storage.is_remote(path)]
    if local:
        raise InputError(
            f"A cluster's workers do not see this machine's files: {some(local, 3)}. "
            "Use gs:// or s3:// paths, or add --shared-paths if every worker has these "
            "files at the same paths."
        )


def counters(result: Any) -> dict[str, int]:
    """genobeam's counters in the result of a Beam pipeline."""
    totals: dict[str, int] = {}
    for counter in result.metrics().query()["counters"]:
        if (metric := counter.key.metric).namespace == "genobeam":
            # Beam gives None for a count of zero where a runner reports no attempts.
            totals[metric.name] = totals.get(metric.name, 0) + int(counter.result or 0)
    return totals


def usable_cores() -> int:
    """The cores that a scheduler's affinity mask and a container's quota leave this process."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores
