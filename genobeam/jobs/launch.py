"""Takes a job's output, and stages its plan there for the workers."""

import heapq
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from genobeam import storage
from genobeam.dataset import lock, versions
from genobeam.dataset.lock import Lease
from genobeam.dataset.manifest import Manifest, read_manifest
from genobeam.dataset.output import Output, damage, strays
from genobeam.errors import GenobeamError, InputError, ValidationError
from genobeam.inputs.files import InputFile, changes_blamed
from genobeam.jobs import staging
from genobeam.jobs.job import Planner
from genobeam.jobs.plan import Plan
from genobeam.jobs.staging import StagedJob, Stored
from genobeam.report import findings
from genobeam.storage import cache, disk_space
from genobeam.storage.threads import in_threads
from genobeam.tracks import cached
from genobeam.version import __version__


class Finished(NamedTuple):
    manifest: Manifest
    just_now: bool
    """An earlier run's commit had to be completed."""


class Launch:
    def __init__(self, planner: Planner[Any]) -> None:
        self._planner, self._config = planner, planner.config
        if self._config.out is None:
            raise InputError("--out is required. It names the folder for the dataset.")
        folder, self._latest = versions.resolve(
            self._config.out, planner.identity.fingerprint, planner.recognizes
        )
        if not storage.is_remote(folder) and os.path.isfile(folder):
            raise InputError(f"--out {folder} is a file. Name a folder.")
        self.output = Output(folder)
        self._afresh = self._config.overwrite and self._config.runs_users_code
        self._held = ExitStack()
        """What `stage` takes, until the block of `begin` ends."""

    @contextmanager
    def begin(self, on_cluster: bool) -> Iterator[Finished | lock.Hold]:
        """The dataset, if it is there already. Otherwise the output is held for the block."""
        output = self.output
        if not output.has_work() and (found := self.finished()):  # no lock: it may be read-only
            yield self._announce(found, just_now=False)
            return
        with lock.hold(output, self._config.lease_seconds, on_cluster) as hold:
            swapped = output.finish_swap()
            if found := self.finished():
                output.tidy()
                yield self._announce(found, just_now=swapped)
            else:
                with changes_blamed(self._planner.inputs.values()), self._held:
                    yield hold

    def stage(
        self, plan: Plan, lease: lock.Lease | None, workers: int, on_cluster: bool
    ) -> staging.StagedJob:
        """Claims the output. Only then is it known what is left to do, and what room is free."""
        output = self.output
        list(in_threads(InputFile.check_unchanged, plan.inputs))
        replacing = staging.claim(plan, output, self._config.overwrite, self._afresh)
        if (store := plan.source.store) is not None:
            if on_cluster and self._config.scratch is None:
                store.root = output.work("tracks")
            store.drafts = storage.join(store.root, "drafts", cache.key(output.folder))
            storage.remove_tree(store.drafts)
            is_in_cache = store.root == cache.path("tracks") and not storage.is_remote(store.root)
            if is_in_cache:
                self._held.enter_context(cached.in_use(store.folder))
            store.schedule(workers)
            if is_in_cache:
                cached.trim(room_for=store.bytes_to_write())
        try:
            disk_space.check(_needs(plan, output, 0 if on_cluster else workers))
        except GenobeamError:
            output.tidy()
            raise
        return staging.stage(plan, output, replacing, lease, self._latest)

    def finished(self) -> Manifest | None:
        """The dataset in the output, if it is the one asked for. Refuses to replace another."""
        output, identity, overwrite = self.output, self._planner.identity, self._config.overwrite
        try:
            found = read_manifest(output.folder)
        except ValidationError as error:
            raise InputError(str(error)) from None
        if found is None:
            return None
        if not self._planner.recognizes(found):
            if overwrite and self._latest is None:
                return None
            way_out = (
                "Put {fingerprint} in --out" if self._latest else "Add --overwrite to replace it"
            )
            raise InputError(
                f"{output.folder} holds a dataset that differs: {identity.changes_since(found)}. "
                f"{way_out}, or choose another --out."
            )
        if self._afresh:
            return None
        for info in found.all_files:
            if problem := damage(output.path(info.file), info, thorough=overwrite):
                if overwrite:
                    return None
                raise ValidationError(
                    f"{output.path(info.file)} {problem}. Add --overwrite to build it again."
                )
        if problems := strays(output.folder, found):
            raise ValidationError(f"{problems[0]} Move it.")
        return found

    def _announce(self, manifest: Manifest, just_now: bool) -> Finished:
        if self._config.runs_users_code and not just_now:
            self._planner.notes.tell(
                f"{self.output.folder} is up to date, so your function made no record. If anything "
                "that it reads has changed, add --overwrite (in Python, overwrite=True)."
            )
        if self._latest is not None:
            self._latest.move_to(self.output.folder)
        return Finished(manifest, just_now)


def _needs(plan: Plan, output: Output, workers_here: int) -> Iterator[tuple[disk_space.Room, int]]:
    """The bytes that this machine's folders must hold. A file for a store is first made here."""
    done, store, uploads = output.receipts(), plan.source.store, []
    shards = [shard for shard in plan.shards if shard.file not in done]
    if storage.is_remote(output.folder):
        uploads += [plan.estimated_bytes([shard]) for shard in shards]
    else:
        yield disk_space.output(output.folder), plan.estimated_bytes(shards)
    if store is not None and store.tasks:
        size, tasks = store.bytes_to_write(), len(store.tasks)
        if storage.is_remote(store.root):
            uploads += [size // tasks] * tasks
        elif store.root == cache.path("tracks"):
            yield disk_space.cache(cache.root()), size
        else:
            yield disk_space.scratch(store.root), size
    if uploads:
        yield disk_space.temporary(), sum(heapq.nlargest(workers_here, uploads))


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


def prepare_for_pipeline(planner: Planner[Any]) -> StagedJob:
    """The ticket has no shards if the dataset is up to date. Its commit then does nothing."""
    try:
        return _stage(planner)
    finally:
        planner.notes.log()


def _stage(planner: Planner[Any]) -> StagedJob:
    launch = Launch(planner)
    with launch.begin(on_cluster=True) as begun:
        if isinstance(begun, Finished):
            findings.tell(begun.manifest, planner.notes)
            no_job = Stored(launch.output.work("jobs", "none"), 0, 0, "")
            fingerprint = begun.manifest.fingerprint
            return StagedJob(
                no_job, launch.output, fingerprint, None, None, __version__, 0, 0, False
            )
        lease, workers = _TasksLease(**vars(begun.lease)), planner.config.workers or _WORKERS
        plan = planner.plan()
        ticket = launch.stage(plan, lease, workers, on_cluster=True)
        begun.handed_over = True
    lease.suspend()  # the pipeline may never be run
    findings.tell(plan.manifest, planner.notes)
    return replace(ticket, told=(*planner.notes.notices, *planner.notes.warnings))
