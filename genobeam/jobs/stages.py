"""The stages of a job, and what each does with one element. Any task may run twice.

Every runner calls `run_task` for each element of each of the `STAGES`, in their order.
"""

import hashlib
import pickle
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from genobeam import errors, storage
from genobeam.arrays import Array, Columns
from genobeam.dataset import layout
from genobeam.dataset.containers import Container, container_of
from genobeam.dataset.layout import damage, hash_of_ends
from genobeam.dataset.manifest import FileInfo, Manifest, ShardInfo, read_manifest
from genobeam.dataset.output import Output
from genobeam.errors import GenobeamError, Notes, OutputBusyError, ValidationError
from genobeam.inputs.files import InputFile
from genobeam.jobs import series
from genobeam.jobs.source import Advance, Shard
from genobeam.jobs.staging import Pickled, StagedJob, StagedPlan
from genobeam.records.batches import Batch, count
from genobeam.report import findings
from genobeam.report.page import StagedReport
from genobeam.storage import cache, disk_space
from genobeam.storage.threads import in_threads
from genobeam.validation import shards
from genobeam.validation.checks import Accumulator

StageName: TypeAlias = Literal["bin", "write", "validate", "commit"]
_PROGRESS_SECONDS = 0.1


@dataclass
class Stage:
    """A step of a job, which is one task for each of its elements."""

    name: StageName
    label: str
    """Its name in a Beam graph and on Dask's dashboard."""
    task: Callable[[StagedJob, Any, Advance], Any]
    """Takes one element, and gives its result."""
    numbers: Callable[[StagedJob], int] | None = None
    """Gives the count of its elements, if they are numbers and not the last stage's results."""
    gathers: bool = False
    """Its only element is the list of the last stage's results."""
    counters: Callable[[StagedJob, Any, Any], dict[str, int]] | None = None
    """Gives what a task adds to the job's counters, from its element and its result."""

    def needs_tensorflow(self, staged: StagedJob) -> bool:
        """Returns whether this stage's tasks use TensorFlow, which is slow to import."""
        if self.name == "validate" and staged.reads_back_in_tensorflow:
            return True
        return self.name in ("write", "validate") and staged.needs_tensorflow

    def __reduce__(self) -> str:
        """Pickles a stage as the name of its constant."""
        return self.name.upper()


class Done(NamedTuple):
    """What a finished task gives its runner."""

    result: Any
    progress: int
    """All the work that it reported, for a runner that hears nothing until the task ends."""
    counters: dict[str, int]


def run_task(
    stage: Stage, staged: StagedJob, element: Any, report: Callable[[int], None] = lambda done: None
) -> Done:
    """Runs one task of a stage in this process. Any error that it raises can be pickled.

    `report` hears the work done since its last call, a few times a second. It may stop the task by
    raising.
    """
    total, reported, reported_at = 0, 0, 0.0

    def advance(done: int) -> None:
        nonlocal total, reported, reported_at
        total += done
        if time.monotonic() - reported_at > _PROGRESS_SECONDS:
            report(total - reported)
            reported, reported_at = total, time.monotonic()

    try:
        result = stage.task(staged, element, advance)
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


@dataclass(frozen=True)
class Written:
    """The receipt of a shard that is in place."""

    index: int
    info: ShardInfo
    kept: bool
    """An earlier run wrote it."""


class Validated(NamedTuple):
    """A shard's number, and the size and checksum of the file with what validation gathered."""

    number: int
    size: int
    sha256: str

    def path(self, output: Output) -> str:
        """Names that file by its content, so that two tries cannot replace each other's."""
        return output.work("jobs", "results", self.sha256)

    def load(self, output: Output) -> tuple[ShardInfo, list[Any]]:
        """Reads the shard's receipt, and what the observer of each accumulator saw."""
        file = Pickled[tuple[ShardInfo, list[Any]]](self.path(output), 0, self.size, self.sha256)
        return file.load()


def prepare(staged: StagedJob, index: int, advance: Advance) -> None:
    """Does one of the source's tasks, which must all be finished before any shard is written."""
    with _working_on(staged, is_prepared=False) as plan:
        advance(0)  # a stage is timed from its first report
        plan.source.tasks()[index].run(advance)


def write_shard(staged: StagedJob, index: int, advance: Advance) -> Written:
    """Streams one shard to its place and leaves a receipt, unless a sound one is there."""

    def batches(plan: StagedPlan) -> Iterator[Batch]:
        for batch in plan.source.batches(plan.shards[index], plan.shard_rows(index)):
            yield batch
            advance(count(batch))
        for file in plan.source.inputs:
            file.check_unchanged()
        staged.check_lease()

    with _working_on(staged) as plan:
        advance(0)
        shard = plan.shards[index]
        receipt = plan.output.receipt(shard.file)
        if receipt and not any(damage(plan.locate(info.file), info) for info in receipt.all_files):
            advance(shard.count)
            return Written(index, receipt, kept=True)
        pieces = container_of(plan.manifest).write(batches(plan), plan.compression_level)
        paths = [plan.locate(name) for name in shard.files]
        written = zip(shard.files, paths, plan.output.put_all(paths, pieces), strict=True)
        main, *parts = (
            FileInfo(file=name, size=size, sha256=sha256, ends=hash_of_ends(path, size))
            for name, path, (size, sha256) in written
        )
        info = ShardInfo(**dict(main), split=shard.split, records=shard.count, parts=parts)
        plan.output.write_receipt(info)
        return Written(index, info, kept=False)


def validate_shard(staged: StagedJob, written: Written, advance: Advance) -> Validated:
    """Reads a shard back and checks it, while gathering what the commit needs of its records."""
    with _working_on(staged) as plan:
        shard, rows = plan.shards[written.index], plan.shard_rows(written.index)
        observers = [each.observer(written.index) for each in _accumulators(plan)]
        try:
            shards.validate_shard(
                plan.locate,
                written.info,
                plan.manifest,
                rows,
                checker=plan.source.checker(shard, deep=False),
                observers=observers,
                advance=advance,
            )
        except ValidationError as error:
            reason = _discard(plan, shard, str(error))
            raise ValidationError(
                f"Validation failed, so the dataset is not finished.\n{reason}"
            ) from None
        parts = [observer.result() for observer in observers]
        data = pickle.dumps((written.info, parts), pickle.HIGHEST_PROTOCOL)
        validated = Validated(written.index, len(data), hashlib.sha256(data).hexdigest())
        storage.write(validated.path(plan.output), data, plan.output.drafts)
        return validated


def commit(staged: StagedJob, validated: list[Validated], advance: Advance) -> str:
    """Makes the dataset finished, moves `latest`, releases the lease, and returns the folder.

    A version that is held back is finished too. Every try then raises, and `latest` stays.
    """
    if not _was_committed(staged):
        with _working_on(staged) as plan:
            advance(0)
            if not plan.output.finish_swap():
                _commit(staged, plan, sorted(validated))
    refusal = staged.latest and series.refusal(staged.latest, staged.output.folder)
    with suppress(OutputBusyError):  # an earlier try did this too, and `latest` may have moved on
        staged.check_lease()
        if staged.latest and not refusal:
            staged.latest.move_to(staged.output.folder)
        if staged.lease is not None:
            staged.lease.release()
    if refusal:
        raise refusal
    return staged.output.folder


@contextmanager
def _working_on(staged: StagedJob, is_prepared: bool = True) -> Iterator[StagedPlan]:
    """Gives the plan, keeps the lease alive, and names the folder if a disk fills."""
    with ExitStack() as stack:
        plan = staged.load()
        for folder in plan.source.scratch_folders:
            stack.enter_context(disk_space.scratch(folder).named_if_full())
        stack.enter_context(disk_space.cache(cache.root()).named_if_full())
        if staged.lease is not None:
            stack.enter_context(staged.lease.kept_alive())
        yield plan.settled if is_prepared else plan


def _was_committed(staged: StagedJob) -> bool:
    """Returns whether an earlier try got as far as clearing the work folder."""
    if storage.exists(staged.plan.path):
        return False
    staged.output.finish_swap()
    found = read_manifest(staged.output.folder)
    return found is not None and found.fingerprint == staged.fingerprint


def _commit(staged: StagedJob, plan: StagedPlan, validated: list[Validated]) -> None:
    def check_present(info: FileInfo) -> None:
        if problem := damage(path := plan.locate(info.file), info, thorough=False):
            raise ValidationError(f"{path} {problem}. Run the command again.")

    if [shard.number for shard in validated] != list(range(len(plan.shards))):
        raise GenobeamError(
            f"The runner validated {len(validated):,} of {len(plan.shards):,} shards. "
            "Run the command again.",
            code="run-again",
        )
    list(in_threads(InputFile.check_unchanged, plan.inputs))
    output, infos, accumulators = plan.output, [], _accumulators(plan)
    for info, parts in in_threads(lambda shard: shard.load(output), validated):
        infos.append(info)
        for accumulator, part in zip(accumulators, parts, strict=True):
            accumulator.merge(part)
    list(in_threads(check_present, [file for info in infos for file in info.all_files]))
    manifest = plan.manifest.model_copy(update={"shards": infos})
    *of_source, of_container, empty_tracks, report = accumulators
    if staged.latest:
        manifest = series.with_empty_tracks(manifest, empty_tracks.finish(manifest), staged.latest)
    later = {name: file for each in of_source for name, file in each.finish(manifest).items()}
    later[layout.STATISTICS] = iter([manifest.statistics()])
    later |= of_container.finish(manifest)
    files = [info for info in manifest.files if info.file not in later]
    files += [output.stage(name, pieces) for name, pieces in later.items()]
    manifest = report.finish(manifest.model_copy(update={"files": files}))
    staged.check_lease()
    waiting = manifest.all_files if plan.replacing else manifest.files
    output.commit(manifest, [info.file for info in waiting])
    if staged.told is not None:
        findings.tell(manifest, notes := Notes(shown=set(staged.told)))
        notes.log()


def _discard(plan: StagedPlan, shard: Shard, reason: str) -> str:
    """Removes a shard that failed, so that the next run writes it again.

    Returns:
        Why it failed. A runner's retry finds only that it is missing, so the reason is kept.
    """
    list(in_threads(InputFile.check_unchanged, plan.inputs))
    path, note = plan.locate(shard.file), plan.output.work("jobs", "failures", shard.file)
    if not storage.exists(path) and storage.exists(note):
        return storage.read(note).decode()
    with suppress(OSError):
        storage.write(note, reason.encode(errors="backslashreplace"), plan.output.drafts)
    plan.output.revoke_receipt(shard.file)
    for name in shard.files:
        storage.remove(plan.locate(name))
    return reason


def _accumulators(plan: StagedPlan) -> list[Accumulator[Any]]:
    """Returns all that is gathered over the shards: the source's first, and the report last."""
    own = plan.source.accumulator
    return [
        *([own(plan.shards, plan.output)] if own else []),
        _Totals(container_of(plan.manifest)),
        series.EmptyTracks(plan.manifest, None if plan.manifest.built else ()),
        StagedReport(plan.manifest, plan.shards, plan.shard_rows, plan.output),
    ]


class _Totals:
    """Sums what a container's own files say of all records. It is also a shard's observer."""

    def __init__(self, container: Container) -> None:
        self._container, self._sum = container, np.zeros(())

    def observer(self, shard: int) -> "_Totals":
        return _Totals(self._container)

    def add(self, batch: Columns) -> None:
        self.merge(self._container.totals(batch))

    def result(self) -> Array:
        return self._sum

    def merge(self, part: Array) -> None:
        self._sum = self._sum + part

    def finish(self, manifest: Manifest) -> dict[str, Iterator[bytes]]:
        files = container_of(manifest).side_files(self._sum)
        return {name: iter([content]) for name, content in files.items()}


def _count_written(staged: StagedJob, index: int, written: Written) -> dict[str, int]:
    counters = {
        "windows_kept" if written.kept else "windows_written": written.info.records,
        "bytes": sum(file.size for file in written.info.all_files),
    }
    if index == 0:
        counters["dropped"] = sum(staged.load().manifest.dropped.values())
    return counters


def _count_validated(staged: StagedJob, written: Written, result: Validated) -> dict[str, int]:
    return {"windows_validated": written.info.records}


BIN = Stage("bin", "BinTracks", prepare, attrgetter("preparations"))
WRITE = Stage("write", "WriteShards", write_shard, attrgetter("shards"), counters=_count_written)
VALIDATE = Stage("validate", "ValidateShards", validate_shard, counters=_count_validated)
COMMIT = Stage("commit", "Commit", commit, gathers=True)
STAGES = (BIN, WRITE, VALIDATE, COMMIT)
