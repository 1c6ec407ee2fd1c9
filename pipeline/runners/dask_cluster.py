"""Runs a job on a Dask cluster, and follows it."""

import importlib.util
import os
import time
import uuid
from abc import abstractmethod
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

from genobeam import storage
from genobeam.errors import GenobeamError, InputError, some
from genobeam.jobs import staging
from genobeam.jobs.events import Stage
from genobeam.jobs.plan import Plan
from genobeam.options.groups import JobOptions
from genobeam.pipeline.runners import host
from genobeam.pipeline.runners.runner import Advance, Runner, refuse_local_paths
from genobeam.storage.object_store import missing_extra, without_secrets

FLAGS = {
    "--dask_client_address": str,
    "--dask_scheduler_file": str,
    "--dask_client_name": str,
    "--dask_connection_timeout": int,
    "--dask_connection_limit": int,
}
"""As Beam's DaskRunner names them."""
_DEFAULT_WORKERS = 32
_STAGES: dict[str, Stage] = {
    "BinTracks": "bin",
    "WriteShards": "write",
    "ValidateShards": "validate",
    "Commit": "commit",
}
_NEWS_SECONDS = 2
_REMINDER_SECONDS = 30


def require_dask(subject: str) -> None:
    if not all(map(importlib.util.find_spec, ("distributed", "dask_jobqueue"))):
        raise missing_extra(f"{subject} needs", "dask")


def check_flags(flags: list[str], is_chosen: bool) -> None:
    """Refuses Dask's flags without its runner, and the flags of other runners with it."""
    for flag in (word.partition("=")[0] for word in flags if word.startswith("--")):
        if flag in FLAGS and not is_chosen:
            raise InputError(f"{flag} has no effect without --runner DaskRunner.")
        if is_chosen and flag not in ("--runner", *FLAGS):
            raise InputError(f"{flag} has no effect with --runner DaskRunner.")


class DaskCluster(Runner):
    on_cluster = True

    def __init__(self, config: JobOptions) -> None:
        if not config.wait:
            raise InputError("--no-wait does not go with Dask: this command leads the job.")
        self._config, self.workers = config, config.workers or _DEFAULT_WORKERS

    def run(self, ticket: staging.StagedJob, plan: Plan, advance: Advance) -> dict[str, int]:
        with host.beam_kept, self._client(ticket, plan) as client:
            from genobeam.pipeline.runners import dask_graph
            from genobeam.transforms.dataset import BuildDataset

            progress = _Progress(self, ticket, plan, advance)
            with _marked(ticket, plan) as paths:
                check = client.submit(_unseen, ticket, paths, pure=False)
                ((_, missing),) = dask_graph.results([check], progress)
            if missing:
                raise InputError(
                    f"A worker cannot find {some(missing, 3)}. The inputs, --out and --scratch "
                    "must be on a file system that all workers share, at the same paths."
                )
            dask_graph.run(client, lambda start: start | BuildDataset(ticket), progress)
            return dict(progress.counters)

    @abstractmethod
    def state(self) -> str:
        """What the cluster is doing, as a sentence. Raises if it can do no more."""

    @abstractmethod
    def _client(self, ticket: staging.StagedJob, plan: Plan) -> AbstractContextManager[Any]:
        """Dask's client, for as long as the job runs."""


class ExistingCluster(DaskCluster):
    def __init__(self, config: JobOptions, flags: Namespace) -> None:
        require_dask("DaskRunner")
        if not (flags.dask_client_address or flags.dask_scheduler_file):
            raise InputError(
                "DaskRunner needs --dask_client_address, the address of a Dask scheduler. "
                "To start workers through a batch scheduler, use --cluster instead."
            )
        super().__init__(config)
        self._flags = flags

    def check_paths(self, inputs: list[str]) -> None:
        if not self._config.shared_paths:
            refuse_local_paths([self._config.out, self._config.scratch, *inputs])

    def state(self) -> str:
        if self._connected.status != "running":
            raise GenobeamError("Contact with the Dask scheduler was lost.")
        return f"Dask workers: {len(self._connected.nthreads()):,}."

    @contextmanager
    def _client(self, ticket: staging.StagedJob, plan: Plan) -> Iterator[Any]:
        from distributed import Client

        flags = self._flags
        options = {
            "address": flags.dask_client_address,
            "scheduler_file": flags.dask_scheduler_file,
            "name": flags.dask_client_name,
            "timeout": flags.dask_connection_timeout,
            "connection_limit": flags.dask_connection_limit,
        }
        given = {name: value for name, value in options.items() if value}
        try:
            self._connected = Client(**given, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            reason = without_secrets(str(error)).rstrip(".")
            raise GenobeamError(f"The Dask scheduler cannot be reached: {reason}.") from None
        with closing(self._connected):
            yield self._connected


class _Progress:
    """Dask keeps none of Beam's counters, so they are taken from the tasks' results."""

    def __init__(
        self, runner: DaskCluster, ticket: staging.StagedJob, plan: Plan, advance: Advance
    ) -> None:
        self._runner, self._plan, self._advance = runner, plan, advance
        self._stage: Stage = "bin"
        self._done, self._tasks = 0, ticket.bin_tasks + 2 * ticket.shards + 1
        self._said, self._said_at, self._looked_at = "", 0.0, 0.0
        self.counters = Counter(dropped=sum(plan.manifest.dropped.values()))

    def step_starts(self, label: str) -> None:
        self._stage = _STAGES[label]
        self._advance(self._stage, 0)

    def task_ends(self, element: Any, result: Any) -> None:
        self._done += 1
        if self._stage == "bin":
            assert self._plan.source.store is not None
            self._advance("bin", self._plan.source.store.task_size(element))
        elif self._stage == "write":
            self._advance("write", result.info.records)
            self.counters["windows_kept" if result.kept else "windows_written"] += (
                result.info.records
            )
            self.counters["bytes"] += sum(file.size for file in result.info.all_files)
        elif self._stage == "validate":
            self._advance("validate", element.info.records)
            self.counters["windows_validated"] += element.info.records

    def waiting(self) -> None:
        now = time.monotonic()
        if now - self._looked_at < _NEWS_SECONDS:
            return
        self._looked_at, state = now, self._runner.state()
        if state != self._said or now - self._said_at > _REMINDER_SECONDS:
            self._said, self._said_at = state, now
            self._runner.tell(f"{state} Tasks: {self._done:,} of {self._tasks:,} done.")


@contextmanager
def _marked(ticket: staging.StagedJob, plan: Plan) -> Iterator[dict[str, str]]:
    """For each path that workers need, a file to look for. Every node has a /tmp of its own."""
    paths = {file.path: file.path for file in plan.inputs} | {ticket.output.folder: ticket.job.path}
    store, mark = plan.source.store, None
    if store is not None and not storage.is_remote(store.root):
        paths[store.root] = mark = storage.join(store.root, f"shared-{uuid.uuid4().hex}")
        storage.write(mark, b"")
    try:
        yield {path: file for path, file in paths.items() if not storage.is_remote(path)}
    finally:
        if mark:
            storage.remove(mark)


def _unseen(ticket: staging.StagedJob, paths: dict[str, str]) -> list[str]:
    """Runs on a worker. Loading the job shows that it has the same version of genobeam."""
    missing = [path for path, file in paths.items() if not os.path.exists(file)]
    if not missing:
        staging.load(ticket)
    return missing
