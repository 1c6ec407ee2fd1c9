"""Takes a job's output, and stages its plan there for the workers."""

import heapq
import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

from genobeam import storage
from genobeam.dataset import lock, plan_file, versions
from genobeam.dataset.layout import damage
from genobeam.dataset.lock import Lease
from genobeam.dataset.manifest import Manifest, read_manifest
from genobeam.dataset.output import Output, strays
from genobeam.errors import GenobeamError, InputError, Notes, ValidationError
from genobeam.inputs.files import InputFile, changes_blamed
from genobeam.jobs.job import Job
from genobeam.jobs.leakage import tell_of_other_search
from genobeam.jobs.plan import Plan
from genobeam.jobs.staging import StagedJob, StagedPlan, Stored, rows_of
from genobeam.options.build import BuildConfig
from genobeam.options.groups import JobOptions
from genobeam.report import findings
from genobeam.storage import cache, disk_space
from genobeam.storage.threads import in_threads


class Finished(NamedTuple):
    """A dataset that was in the output already."""

    manifest: Manifest
    just_now: bool
    """An earlier run's commit had to be completed."""


class Launch:
    """Finds a job's output folder, holds it, and lays the plan down there."""

    def __init__(self, job: Job[JobOptions], notes: Notes) -> None:
        self._job, self._config, self._notes = job, job.config, notes
        if self._config.out is None:
            raise InputError("--out is required. It names the folder for the dataset.")
        folder, self._latest = versions.resolve(self._config.out, job.fingerprint)
        if not storage.is_remote(folder) and os.path.isfile(folder):
            raise InputError(f"--out {folder} is a file. Name a folder.")
        self.output = Output(folder)
        self._afresh = self._config.overwrite and self._config.runs_users_code
        """No shard of an earlier run is kept."""

    @contextmanager
    def begin(self, on_cluster: bool) -> Iterator[Finished | lock.Hold]:
        """Gives the dataset if it is there already, and otherwise holds the output."""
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
                with changes_blamed(self._job.inputs.values()):
                    yield hold

    def stage(self, plan: Plan, lease: Lease | None, workers: int, on_cluster: bool) -> StagedJob:
        """Claims the output, and writes the plan and its side files to the work folder."""
        output = self.output
        list(in_threads(InputFile.check_unchanged, plan.inputs))
        replacing = self._claim(plan)
        # Only now is it known what is left to do, and what space is free.
        plan.source.schedule(workers, output, on_cluster and self._config.scratch is None)
        try:
            disk_space.check(_needs(plan, output, 0 if on_cluster else workers))
        except GenobeamError:
            output.tidy()
            raise
        files = [output.stage(name, content()) for name, content in plan.side_files.items()]
        manifest = plan.manifest.model_copy(update={"files": files})
        storage.remove_tree(output.work("jobs"))
        path = output.work("jobs", uuid.uuid4().hex)
        with storage.publish(path, output.drafts) as file:
            rows = [Stored.append(rows_of(plan.rows, shard), file, path) for shard in plan.shards]
            level, source = self._config.compression_level, plan.source
            whole = StagedPlan(
                output, manifest, source, plan.inputs, plan.shards, rows, level, replacing
            )
            stored = Stored.append(whole, file, path)
        return StagedJob(
            stored,
            output,
            manifest.fingerprint,
            lease,
            self._latest,
            bin_tasks=len(source.tasks()),
            shards=len(plan.shards),
            needs_tensorflow=source.needs_tensorflow,
        )

    def finished(self) -> Manifest | None:
        """Returns the output's dataset if it is the job's, and refuses to replace another."""
        output, identity, overwrite = self.output, self._job.identity, self._config.overwrite
        try:
            found = read_manifest(output.folder)
        except ValidationError as error:
            raise InputError(str(error)) from None
        if found is None:
            return None
        if found.fingerprint != identity.fingerprint:
            if overwrite and self._latest is None:
                return None
            way_out = (
                "Put {fingerprint} in --out" if self._latest else "Add --overwrite to replace it"
            )
            raise InputError(
                f"{output.folder} holds a dataset that differs: {identity.changes_since(found)}. "
                f"{way_out}, or choose another --out."
            )
        if isinstance(self._config, BuildConfig):
            tell_of_other_search(self._config, found, self._notes)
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

    def _claim(self, plan: Plan) -> bool:
        """Takes the output for this plan, and returns whether it replaces a finished dataset."""
        manifest, output = plan.manifest, self.output
        shards = {name for shard in plan.shards for name in shard.files}
        cuts = [(shard.file, shard.count) for shard in plan.shards]
        same_records = manifest.fingerprint, manifest.predecessor, manifest.versions, cuts
        key = uuid.uuid4().hex if self._afresh else cache.key(*same_records)
        others, orphans = plan.file_names - shards, plan_file.orphans(output.folder)
        return output.claim(manifest, key, shards, others, orphans, self._config.overwrite)

    def _announce(self, manifest: Manifest, just_now: bool) -> Finished:
        if self._config.runs_users_code and not just_now:
            self._notes.tell(
                f"{self.output.folder} is up to date, so your function made no record. If anything "
                "that it reads has changed, add --overwrite (in Python, overwrite=True)."
            )
        if self._latest is not None:
            self._latest.move_to(self.output.folder)
        return Finished(manifest, just_now)


def _needs(
    plan: Plan, output: Output, workers_here: int
) -> Iterator[tuple[disk_space.Folder, int]]:
    """Gives the bytes that this machine's folders must hold, with files that await upload."""
    done, uploads = output.receipts(), []
    shards = [shard for shard in plan.shards if shard.file not in done]
    if storage.is_remote(output.folder):
        uploads += [plan.estimated_bytes([shard]) for shard in shards]
    else:
        yield disk_space.output(output.folder), plan.estimated_bytes(shards)
    scratch: Counter[str] = Counter()
    for task in plan.source.tasks():
        if storage.is_remote(task.scratch):
            uploads.append(task.bytes)
        else:
            scratch[task.scratch] += task.bytes
    for folder, size in scratch.items():
        is_cache = folder == cache.path("tracks")
        yield disk_space.cache(cache.root()) if is_cache else disk_space.scratch(folder), size
    if uploads:
        yield disk_space.temporary(), sum(heapq.nlargest(workers_here, uploads))


J = TypeVar("J", bound=Job[JobOptions])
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


def prepare_for_pipeline(job: J, plan_job: Callable[[J, Notes], Plan], notes: Notes) -> StagedJob:
    """Plans and stages a job for a Beam pipeline that the caller runs.

    The staged job has no shards if the dataset is up to date. Its commit then does nothing.
    """
    try:
        launch = Launch(job, notes)
        with cache.in_use(), launch.begin(on_cluster=True) as begun:
            if isinstance(begun, Finished):
                findings.tell(begun.manifest, notes)
                no_plan = Stored(launch.output.work("jobs", "none"), 0, 0, "")
                return StagedJob(no_plan, launch.output, job.fingerprint)
            lease, plan = _TasksLease(**vars(begun.lease)), plan_job(job, notes)
            staged = launch.stage(plan, lease, job.config.workers or _WORKERS, on_cluster=True)
            begun.handed_over = True
        lease.suspend()  # the pipeline may never be run
        findings.tell(plan.manifest, notes)
        return replace(staged, told=(*notes.notices, *notes.warnings))
    finally:
        notes.log()
