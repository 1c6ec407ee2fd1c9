"""Takes a job's output, and stages its plan there, where every worker can reach it."""

import hashlib
import heapq
import os
import pickle
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import BinaryIO, Generic, NamedTuple, Self, TypeVar, cast

from genobeam import storage
from genobeam.arrays import Columns
from genobeam.cores import on_all_cores
from genobeam.dataset import lock, plan_file, versions
from genobeam.dataset.containers import container_of
from genobeam.dataset.layout import damage, to_check
from genobeam.dataset.lock import Lease
from genobeam.dataset.manifest import Manifest, read_manifest
from genobeam.dataset.output import Output, strays
from genobeam.dataset.versions import Latest
from genobeam.errors import GenobeamError, InputError, Notes, ValidationError
from genobeam.inputs.files import InputFile, changes_blamed
from genobeam.jobs import series
from genobeam.jobs.plan import Job, Plan
from genobeam.jobs.source import Shard, Source
from genobeam.options.groups import JobOptions
from genobeam.report import findings
from genobeam.storage import cache, disk_space
from genobeam.storage.threads import in_threads
from genobeam.version import __version__

T = TypeVar("T")
J = TypeVar("J", bound=Job[JobOptions])
_WORKERS = 8
"""How many workers a caller's own pipeline is taken to have, unless `workers` says."""


@dataclass(frozen=True)
class Pickled(Generic[T]):
    """A value in a file. Only the bytes that were written are ever unpickled."""

    path: str
    offset: int
    size: int
    sha256: str

    @classmethod
    def append(cls, value: T, file: BinaryIO, path: str) -> Self:
        """Writes a value at the end of a file that will be published at `path`."""
        data, offset = pickle.dumps(value, pickle.HIGHEST_PROTOCOL), file.tell()
        file.write(data)
        return cls(path, offset, len(data), hashlib.sha256(data).hexdigest())

    def load(self) -> T:
        """Reads the value, and checks that it is what was written."""
        try:
            data = storage.read(self.path, self.offset, self.size)
        except FileNotFoundError:
            raise GenobeamError(
                f"A worker cannot find {self.path}. All workers must reach the output at the "
                "same path, and nothing else may touch it during the run."
            ) from None
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise GenobeamError(
                f"{self.path} has changed during the run. Run the command again.", "run-again"
            )
        return cast(T, pickle.loads(data))


@dataclass(frozen=True)
class StagedPlan:
    """A plan as the workers have it. Each shard's planned rows are loaded when they are needed."""

    output: Output
    manifest: Manifest
    source: Source
    inputs: list[InputFile]
    shards: list[Shard]
    rows: list[Pickled[Columns]]
    compression_level: int | None
    replacing: bool
    restated: dict[str, str] = field(default_factory=dict)
    """Where validation finds the container's own files, if they differ from the planned ones."""

    @cached_property
    def settled(self) -> Self:
        """The plan with what its preparation has found, such as the dtype that the targets need."""
        manifest, prepared = self.manifest, []
        for each in self.source.prepared:
            manifest, settled = each.settled(manifest)
            prepared.append(settled)
        restated = {}
        if manifest.record_schema != self.manifest.record_schema:
            for name, content in container_of(manifest).side_files().items():
                restated[name] = self.output.work("jobs", "restated", name)
                self.output.put(restated[name], [content])
        source = self.source.with_prepared(prepared)
        return replace(self, manifest=manifest, source=source, restated=restated)

    def locate(self, name: str) -> str:
        """Returns where a file of the new dataset is until the commit."""
        if name in self.restated:
            return self.restated[name]
        if self.replacing or any(info.file == name for info in self.manifest.files):
            return self.output.waiting(name)
        return self.output.path(name)

    def shard_rows(self, index: int) -> Columns:
        """Reads the planned features of one shard."""
        return self.rows[index].load()


@dataclass(frozen=True)
class StagedJob:
    """All that a runner holds of a job, and sends with each task, whatever the job's size."""

    plan: Pickled[StagedPlan]
    output: Output
    fingerprint: str
    lease: Lease | None = None
    latest: Latest | None = None
    """A pointer to move to this dataset once it is finished."""
    version: str = __version__
    preparations: int = 0
    """How many tasks must be done before any shard is written."""
    shards: int = 0
    needs_tensorflow: bool = False
    """Whether the source does, to make or to check its records."""
    reads_back_in_tensorflow: bool = True
    told: tuple[str, ...] | None = None
    """Where no command watches the job, what was logged at its start. Its commit logs the rest."""

    @property
    def most_tasks(self) -> int:
        """How many tasks the largest stage has."""
        return max(self.preparations, self.shards)

    def load(self) -> StagedPlan:
        """Reads the plan, once in each process."""
        if self.version != __version__:
            raise GenobeamError(
                f"The job was planned by genobeam {self.version}, but a worker has {__version__}. "
                "Install the same version on both."
            )
        return _load_once(self.plan)

    def check_lease(self) -> None:
        """Raises an OutputBusyError if another run has taken over the output."""
        if self.lease is not None:
            self.lease.check()


@lru_cache(maxsize=1)
def _load_once(plan: Pickled[StagedPlan]) -> StagedPlan:
    return plan.load()


class Finished(NamedTuple):
    """A dataset that was in the output already."""

    manifest: Manifest
    just_now: bool
    """An earlier run's commit had to be completed."""
    accepted: bool = False
    """It had been held back, and is now `latest`."""


class Launch:
    """Finds a job's output folder, holds it, and lays the plan down there."""

    def __init__(self, job: Job[JobOptions], notes: Notes) -> None:
        self._job, self._config, self._notes = job, job.config, notes
        if self._config.out is None:
            raise InputError("--out is required. It names the folder for the dataset.")
        folder, self._latest = versions.resolve(
            self._config.out, job.fingerprint, self._config.accept_changes
        )
        if not storage.is_remote(folder) and os.path.isfile(folder):
            raise InputError(f"--out {folder} is a file. Name a folder.")
        self.output = Output(folder)
        self._afresh = self._config.overwrite and self._config.runs_users_code
        """No shard of an earlier run is kept."""

    @contextmanager
    def begin(self, on_cluster: bool) -> Iterator[Finished | lock.Hold]:
        """Gives the dataset if it is there already, and otherwise holds the output."""
        output = self.output
        # It may be read-only, so it is locked only for a write: its own, or the pointer's.
        writes = output.has_work() or (self._latest and self._latest.would_move_to(output.folder))
        if not writes and (found := self.finished()):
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

    def claim(
        self, plan: Plan, lease: Lease | None, workers: int, on_cluster: bool
    ) -> tuple[Plan, StagedJob]:
        """Claims the output for a plan, and stages the plan and its side files in the work folder.

        The plan that it returns has its tasks. Only now is it known what is left to do.
        """
        list(in_threads(InputFile.check_unchanged, plan.inputs))
        plan = self.as_version(plan)
        output, manifest = self.output, plan.manifest
        shards = {name for shard in plan.shards for name in shard.files}
        cuts = [(shard.file, shard.count) for shard in plan.shards]
        follows = manifest.predecessor, manifest.changes and manifest.changes.since
        same_records = manifest.fingerprint, follows, manifest.versions, cuts
        key = uuid.uuid4().hex if self._afresh else cache.key(*same_records)
        others, orphans = plan.file_names - shards, plan_file.orphans(output.folder)
        replacing = output.claim(manifest, key, shards, others, orphans, self._config.overwrite)
        plan = plan.scheduled(workers, output, on_cluster and self._config.scratch is None)
        try:
            disk_space.check(_needs(plan, output, 0 if on_cluster else workers))
        except GenobeamError:
            output.tidy()
            raise
        return plan, self._stage(plan, lease, replacing)

    def as_version(self, plan: Plan) -> Plan:
        """In a series, gives a plan its time and changes, and refuses one that loses data."""
        if self._latest is None:
            return plan
        return replace(plan, manifest=series.as_version(self._job, plan, self._latest))

    def check_publishable(self) -> None:
        """Raises an error if the finished dataset is a version that is held back."""
        if self._latest and (error := series.refusal(self._latest, self.output.folder)):
            raise error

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
        self._job.tell_of_finished(found, self._notes)
        if self._afresh:
            return None
        for info in to_check(found.all_files):
            if problem := damage(output.path(info.file), info, thorough=overwrite):
                if overwrite:
                    return None
                raise ValidationError(
                    f"{output.path(info.file)} {problem}. Add --overwrite to build it again."
                )
        if problems := strays(output.folder, found):
            raise ValidationError(f"{problems[0]} Move it.")
        return found

    def _stage(self, plan: Plan, lease: Lease | None, replacing: bool) -> StagedJob:
        output, source, level = self.output, plan.source, self._config.compression_level
        files = list(on_all_cores(lambda f: output.stage(f[0], f[1]()), plan.side_files.items()))
        manifest = plan.manifest.model_copy(update={"files": files})
        storage.remove_tree(output.work("jobs"))
        path = output.work("jobs", uuid.uuid4().hex)
        with storage.publish(path, output.drafts) as file:
            rows = [Pickled.append(shard.part_of(plan.rows), file, path) for shard in plan.shards]
            whole = StagedPlan(
                output, manifest, source, plan.inputs, plan.shards, rows, level, replacing
            )
            pickled = Pickled.append(whole, file, path)
        return StagedJob(
            pickled,
            output,
            manifest.fingerprint,
            lease,
            self._latest,
            preparations=len(source.tasks()),
            shards=len(plan.shards),
            needs_tensorflow=source.needs_tensorflow,
            reads_back_in_tensorflow=container_of(manifest).is_native_to_tensorflow,
        )

    def _announce(self, manifest: Manifest, just_now: bool) -> Finished:
        if self._config.runs_users_code and not just_now:
            self._notes.tell(
                f"{self.output.folder} is up to date, so your function made no record. If anything "
                "that it reads has changed, add --overwrite (in Python, overwrite=True)."
            )
        if (latest := self._latest) is None:
            return Finished(manifest, just_now)
        error = series.refusal(replace(latest, accept_changes=False), self.output.folder)
        if error and not latest.accept_changes:
            raise error
        latest.move_to(self.output.folder)
        return Finished(manifest, just_now, accepted=error is not None)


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
                no_plan = Pickled[StagedPlan](launch.output.work("jobs", "none"), 0, 0, "")
                return StagedJob(no_plan, launch.output, job.fingerprint)
            lease, plan = _TasksLease(**vars(begun.lease)), plan_job(job, notes)
            _, staged = launch.claim(plan, lease, job.config.workers or _WORKERS, on_cluster=True)
            begun.handed_over = True
        lease.suspend()  # the pipeline may never be run
        findings.tell(plan.manifest, notes)
        return replace(staged, told=(*notes.notices, *notes.warnings))
    finally:
        notes.log()
