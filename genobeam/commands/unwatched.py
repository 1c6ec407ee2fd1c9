"""Stages a job for a pipeline of the user's own, which genobeam neither starts nor watches."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from genobeam.commands.launch import Finished, Launch
from genobeam.commands.planner import Planner
from genobeam.dataset.lock import Lease
from genobeam.errors import GenobeamError
from genobeam.jobs.job import Stored, Ticket
from genobeam.report import findings
from genobeam.version import __version__

_WORKERS = 8
"""How many workers the tracks are divided among, unless `workers` says."""


class _TasksLease(Lease):
    """A failed task frees the output, since no driver will. The runner's retry takes it again."""

    @contextmanager
    def kept_alive(self) -> Iterator[None]:
        try:
            with super().kept_alive():
                yield
        except BaseException:
            with suppress(GenobeamError, OSError):
                self.suspend()
            raise


def stage_unwatched(planner: Planner[Any]) -> Ticket:
    """The ticket has no shards if the dataset is up to date. Its commit then does nothing."""
    try:
        return _stage(planner)
    finally:
        planner.notes.log()


def _stage(planner: Planner[Any]) -> Ticket:
    launch = Launch(planner)
    with launch.begin(on_cluster=True) as begun:
        if isinstance(begun, Finished):
            findings.tell(begun.manifest, planner.notes)
            no_job = Stored(launch.output.work("jobs", "none"), 0, 0, "")
            fingerprint = begun.manifest.fingerprint
            return Ticket(no_job, launch.output, fingerprint, None, None, __version__, 0, 0, False)
        lease, workers = _TasksLease(**vars(begun.lease)), planner.config.workers or _WORKERS
        plan = planner.plan()
        ticket = launch.stage(plan, lease, workers, on_cluster=True)
        begun.handed_over = True
    lease.suspend()  # the pipeline may never be run
    findings.tell(plan.manifest, planner.notes)
    return replace(ticket, told=(*planner.notes.notices, *planner.notes.warnings))
