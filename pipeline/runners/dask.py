"""Runs a job on a Dask cluster, one stage at a time, with one Dask task for each element.

Every result comes straight back, since it is only a number or a receipt. Dask would otherwise keep
it on the worker that made it, and a lost worker would cost all that it had done.
"""

import asyncio
import os
import pickle
import time
import uuid
from abc import abstractmethod
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any

from distributed import Client, KilledWorker, as_completed

from genobeam import storage
from genobeam.errors import GenobeamError, InputError, some
from genobeam.jobs.plan import Plan
from genobeam.jobs.stages import STAGES, Done, run_task
from genobeam.jobs.staging import StagedJob
from genobeam.options.groups import JobOptions
from genobeam.pipeline.runners import CLUSTER_WORKERS, Advance, Runner, refuse_local_paths
from genobeam.storage.object_store import without_secrets

_POLL_SECONDS = 0.1
_GATHER_SECONDS = 60
_NEWS_SECONDS = 2
_REMINDER_SECONDS = 30


class DaskRunner(Runner):
    """Maps a job's stages over a Dask cluster. A subclass says where the cluster comes from."""

    on_cluster = True

    def __init__(self, config: JobOptions) -> None:
        if not config.wait:
            raise InputError("--no-wait does not go with Dask: this command leads the job.")
        self._config, self.workers = config, config.workers or CLUSTER_WORKERS
        self._said, self._said_at, self._looked_at = "", 0.0, 0.0

    def run(self, staged: StagedJob, plan: Plan, advance: Advance) -> dict[str, int]:
        self._tasks, self._done = staged.preparations + 2 * staged.shards + 1, 0
        counters: Counter[str] = Counter()
        with self._client(staged, plan) as client:
            with _marked(staged, plan) as paths:
                check = client.submit(_check_worker, staged, paths, pure=False)
                list(_results([check], self._tell_news))
            for done in map_stages(client, staged, advance, self._tell_news):
                self._done += 1
                counters.update(done.counters)
        return dict(counters)

    def _tell_news(self) -> None:
        """Tells the user what the cluster is doing when that changes, and now and then anyway."""
        now = time.monotonic()
        if now - self._looked_at < _NEWS_SECONDS:
            return
        self._looked_at, state = now, self.state()
        if state != self._said or now - self._said_at > _REMINDER_SECONDS:
            self._said, self._said_at = state, now
            self.tell(f"{state} Tasks: {self._done:,} of {self._tasks:,} done.")

    @abstractmethod
    def state(self) -> str:
        """Returns a sentence on what the cluster is doing, or raises if it can do no more."""

    @abstractmethod
    def _client(self, staged: StagedJob, plan: Plan) -> AbstractContextManager[Any]:
        """Gives Dask's client, for as long as the job runs."""


class ExistingCluster(DaskRunner):
    """Runs a job on a Dask cluster that someone else has started."""

    def __init__(self, config: JobOptions, flags: Namespace) -> None:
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
    def _client(self, staged: StagedJob, plan: Plan) -> Iterator[Any]:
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


def map_stages(
    client: Any, staged: StagedJob, advance: Advance, waiting: Callable[[], None]
) -> Iterator[Done]:
    """Runs the stages in turn, and yields what each task gives as it ends.

    `waiting` is called often while tasks are out, and may stop the job by raising.
    """
    results: list[Any] = []
    for stage in STAGES:
        if stage.numbers is not None:
            elements: list[Any] = list(range(stage.numbers(staged)))
        else:
            elements = [results] if stage.gathers else results
        if not elements:
            continue
        advance(stage.name, 0)
        task = partial(_run_pickled, pickle.dumps((stage, staged)))
        futures, results = client.map(task, elements, key=stage.label, pure=False), []
        for done in _results(futures, waiting):
            advance(stage.name, done.progress)
            results.append(done.result)
            yield done


def _run_pickled(stage_and_job: bytes, element: Any) -> Done:
    """Runs a task on a worker. Dask would pickle the job anew for each task."""
    stage, staged = pickle.loads(stage_and_job)
    return run_task(stage, staged, element)


def _results(futures: list[Any], waiting: Callable[[], None]) -> Iterator[Any]:
    """Yields each future's result as it ends. The cluster then forgets it."""
    client = futures[0].client
    ending = as_completed(futures, client.loop)
    try:
        while not ending.is_empty():
            time.sleep(_POLL_SECONDS)
            waiting()
            ended = ending.next_batch(block=False)
            try:
                values = client.sync(_gather, client, ended)
            except TimeoutError:
                ending.update(ended)
                continue
            except Exception as error:
                raise _failure(error) from None
            for future, value in zip(ended, values, strict=True):
                future.release()
                yield value
    finally:
        for future in futures:
            future.release()


async def _gather(client: Any, ended: list[Any]) -> Any:
    """Fetches results in one request, which would wait for ever if their worker had just died."""
    return await asyncio.wait_for(client.gather(ended, asynchronous=True), _GATHER_SECONDS)


def _failure(error: Exception) -> Exception:
    if isinstance(error, KilledWorker):
        return GenobeamError(
            f"{error.allowed_failures + 1} workers died on the same task. They probably ran out "
            "of memory or time. Give each job more of both."
        )
    if isinstance(error, ImportError) or "during deserialization" in str(error):
        return GenobeamError(
            "Dask's scheduler and workers need the same versions of Python, Dask and "
            f"genobeam as this machine. Dask says: {error}"
        )
    if isinstance(error, CancelledError):
        return GenobeamError("Dask cancelled the job, or its scheduler was lost.")
    return error


@contextmanager
def _marked(staged: StagedJob, plan: Plan) -> Iterator[dict[str, str]]:
    """Gives a file to look for in each path that workers need. Every node has its own /tmp."""
    paths = {file.path: file.path for file in plan.inputs} | {
        staged.output.folder: staged.plan.path
    }
    folders = [path for path in plan.source.scratch_folders if not storage.is_remote(path)]
    marks = {folder: storage.join(folder, f"shared-{uuid.uuid4().hex}") for folder in folders}
    try:
        for mark in marks.values():
            storage.write(mark, b"")
        yield {path: file for path, file in paths.items() if not storage.is_remote(path)} | marks
    finally:
        for mark in marks.values():
            storage.remove(mark)


def _check_worker(staged: StagedJob, paths: dict[str, str]) -> None:
    """Refuses a worker that lacks one of the paths, or has another version of genobeam."""
    if missing := [path for path, file in paths.items() if not os.path.exists(file)]:
        raise InputError(
            f"A worker cannot find {some(missing, 3)}. The inputs, --out and --scratch "
            "must be on a file system that all workers share, at the same paths."
        )
    staged.load()
