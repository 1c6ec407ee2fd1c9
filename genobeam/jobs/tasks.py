"""What each of a job's `stages` does with one element. Any task may run twice."""

import hashlib
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from genobeam import storage
from genobeam.accumulator import Accumulator
from genobeam.arrays import Array, Columns
from genobeam.dataset import layout
from genobeam.dataset.containers import Container, container_of
from genobeam.dataset.layout import damage, hash_of_ends
from genobeam.dataset.manifest import FileInfo, Manifest, ShardInfo, read_manifest
from genobeam.dataset.output import Output
from genobeam.errors import GenobeamError, Notes, OutputBusyError, ValidationError
from genobeam.inputs.files import InputFile
from genobeam.jobs.source import Advance, Shard
from genobeam.jobs.staging import StagedJob, StagedPlan, Stored, load
from genobeam.records.batches import Batch, count
from genobeam.report import findings
from genobeam.report.page import StagedReport
from genobeam.storage import cache, disk_space
from genobeam.storage.threads import in_threads
from genobeam.validation import shards


@dataclass(frozen=True)
class Written:
    """The receipt of a shard that is in place."""

    index: int
    info: ShardInfo
    kept: bool
    """An earlier run wrote it."""


class Validated(NamedTuple):
    """A shard's number, and the size and checksum of its stored `Result`."""

    number: int
    size: int
    sha256: str


def bin_tracks(staged: StagedJob, index: int, advance: Advance) -> None:
    """Does one part of the work that must be finished before any shard is written."""
    with _working_on(staged, is_binned=False) as job:
        job.source.tasks()[index].run(advance)


def write_shard(staged: StagedJob, index: int, advance: Advance) -> Written:
    """Streams one shard to its place and leaves a receipt, unless a sound one is there."""
    with _working_on(staged) as job:
        shard = job.shards[index]
        receipt = job.output.receipt(shard.file)
        if receipt and not any(damage(job.locate(info.file), info) for info in receipt.all_files):
            advance(shard.count)
            return Written(index, receipt, kept=True)
        records = _batches(staged, index, advance)
        pieces = container_of(job.manifest).write(records, job.compression_level)
        written = job.output.put_all([job.locate(name) for name in shard.files], pieces)
        main, *parts = (
            FileInfo(file=name, size=size, sha256=sha256, ends=hash_of_ends(job.locate(name), size))
            for name, (size, sha256) in zip(shard.files, written, strict=True)
        )
        info = ShardInfo(**dict(main), split=shard.split, records=shard.count, parts=parts)
        job.output.write_receipt(info)
        return Written(index, info, kept=False)


def validate_shard(staged: StagedJob, written: Written, advance: Advance) -> Validated:
    """Reads a shard back and checks it, while gathering what the commit needs of its records."""
    with _working_on(staged) as job:
        shard = job.shards[written.index]
        rows = job.shard_rows(written.index)
        observers = [each.observer(written.index) for each in _accumulators(job)]
        try:
            shards.validate_shard(
                job.locate,
                written.info,
                job.manifest,
                rows,
                checker=job.source.checker(shard, rows, deep=False),
                observers=observers,
                advance=advance,
            )
        except ValidationError as error:
            reason = _discard(job, shard, str(error))
            raise ValidationError(
                f"Validation failed, so the dataset is not finished.\n{reason}"
            ) from None
        result = Result(written.info, [observer.result() for observer in observers])
        return _keep(job.output, written.index, result)


def commit(staged: StagedJob, validated: list[Validated], advance: Advance) -> str:
    """Makes the dataset finished, moves `latest`, releases the lease, and returns the folder."""
    if not _was_committed(staged):
        with _working_on(staged) as job:
            advance(0)
            if not job.output.finish_swap():
                _commit(staged, job, sorted(validated))
    with suppress(OutputBusyError):  # an earlier try did this too, and `latest` may have moved on
        staged.check_lease()
        if staged.latest is not None:
            staged.latest.move_to(staged.output.folder)
        if staged.lease is not None:
            staged.lease.release()
    return staged.output.folder


def count_written(staged: StagedJob, index: int, written: Written) -> dict[str, int]:
    """Returns what a written shard adds to the job's counters."""
    counters = {
        "windows_kept" if written.kept else "windows_written": written.info.records,
        "bytes": sum(file.size for file in written.info.all_files),
    }
    if index == 0:
        counters["dropped"] = sum(load(staged).manifest.dropped.values())
    return counters


def count_validated(staged: StagedJob, written: Written, result: Validated) -> dict[str, int]:
    """Returns what a validated shard adds to the job's counters."""
    return {"windows_validated": written.info.records}


@contextmanager
def _working_on(staged: StagedJob, is_binned: bool = True) -> Iterator[StagedPlan]:
    """Gives the job, keeps its lease alive, and names the folder if a disk fills."""
    with ExitStack() as stack:
        job = load(staged)
        for folder in job.source.scratch_folders:
            stack.enter_context(disk_space.scratch(folder).named_if_full())
        stack.enter_context(disk_space.cache(cache.root()).named_if_full())
        if staged.lease is not None:
            stack.enter_context(staged.lease.kept_alive())
        yield job.binned if is_binned else job


def _was_committed(staged: StagedJob) -> bool:
    """Returns whether an earlier try got as far as clearing the work folder."""
    if storage.exists(staged.job.path):
        return False
    staged.output.finish_swap()
    found = read_manifest(staged.output.folder)
    return found is not None and found.fingerprint == staged.fingerprint


def _commit(staged: StagedJob, job: StagedPlan, validated: list[Validated]) -> None:
    if [shard.number for shard in validated] != list(range(len(job.shards))):
        raise GenobeamError(
            f"The runner validated {len(validated):,} of {len(job.shards):,} shards. "
            "Run the command again.",
            code="run-again",
        )
    list(in_threads(InputFile.check_unchanged, job.inputs))
    infos, accumulators = [], _accumulators(job)
    for result in _read(job.output, validated):
        infos.append(result.info)
        for accumulator, part in zip(accumulators, result.parts, strict=True):
            accumulator.merge(part)
    _check_present(job, infos)
    output, manifest = job.output, job.manifest.model_copy(update={"shards": infos})
    *of_source, of_container, report = accumulators
    later = {name: file for each in of_source for name, file in each.finish(manifest).items()}
    later[layout.STATISTICS] = iter([manifest.statistics()])
    later |= of_container.finish(manifest)
    files = [info for info in manifest.files if info.file not in later]
    files += [output.stage(name, pieces) for name, pieces in later.items()]
    manifest = manifest.model_copy(update={"files": files})
    manifest = report.finish(manifest)
    staged.check_lease()
    waiting = manifest.all_files if job.replacing else manifest.files
    output.commit(manifest, [info.file for info in waiting])
    if staged.told is not None:
        findings.tell(manifest, notes := Notes(shown=set(staged.told)))
        notes.log()


def _check_present(job: StagedPlan, infos: list[ShardInfo]) -> None:
    def check(info: FileInfo) -> None:
        path = job.locate(info.file)
        if problem := damage(path, info, thorough=False):
            raise ValidationError(f"{path} {problem}. Run the command again.")

    list(in_threads(check, [info for shard in infos for info in shard.all_files]))


def _batches(staged: StagedJob, index: int, advance: Advance) -> Iterator[Batch]:
    job = load(staged).binned
    for batch in job.source.batches(job.shards[index], job.shard_rows(index)):
        yield batch
        advance(count(batch))
    for file in job.source.files():
        file.check_unchanged()
    staged.check_lease()


def _discard(job: StagedPlan, shard: Shard, reason: str) -> str:
    """Removes a shard that failed, so that the next run writes it again.

    Returns:
        Why it failed. A runner's retry finds only that it is missing, so the reason is kept.
    """
    list(in_threads(InputFile.check_unchanged, job.inputs))
    path, note = job.shard_path(shard), job.output.work("jobs", "failures", shard.file)
    if not storage.exists(path) and storage.exists(note):
        return storage.read(note).decode()
    with suppress(OSError):
        storage.write(note, reason.encode(errors="backslashreplace"), job.output.drafts)
    job.output.revoke_receipt(shard.file)
    for name in shard.files:
        storage.remove(job.locate(name))
    return reason


@dataclass(frozen=True)
class Result:
    """What validation learned of a shard. It waits in a file, since the commit gathers all."""

    info: ShardInfo
    parts: list[Any]
    """What the observer of each of `_accumulators` saw."""


def _accumulators(job: StagedPlan) -> list[Accumulator[Any]]:
    """Returns all that is gathered over the shards: the source's, the container's, the report."""
    return [
        *job.source.accumulators(job.shards, job.output),
        _Totals(container_of(job.manifest)),
        StagedReport(job.manifest, job.shards, job.shard_rows, job.output),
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


def _keep(output: Output, number: int, result: Result) -> Validated:
    data = pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
    validated = Validated(number, len(data), hashlib.sha256(data).hexdigest())
    storage.write(_path(output, validated), data, output.drafts)
    return validated


def _read(output: Output, validated: list[Validated]) -> Iterator[Result]:
    def load(shard: Validated) -> Result:
        result = Stored(_path(output, shard), 0, shard.size, shard.sha256).load()
        assert isinstance(result, Result)
        return result

    return in_threads(load, validated)


def _path(output: Output, validated: Validated) -> str:
    """Names a result by its content, so that two tries of a task cannot replace each other's."""
    return output.work("jobs", "results", validated.sha256)
