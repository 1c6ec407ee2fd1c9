"""The units of work that a runner deals out. Any of them may run twice."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from genobeam import storage
from genobeam.core import room
from genobeam.core.notes import Notes
from genobeam.core.threads import in_threads
from genobeam.dataset import layout
from genobeam.dataset.containers import container_of
from genobeam.dataset.files import hash_of_ends
from genobeam.dataset.manifest import FileInfo, ShardInfo, read_manifest
from genobeam.dataset.output import damage
from genobeam.errors import GenobeamError, OutputBusyError, ValidationError
from genobeam.inputs.files import InputFile
from genobeam.jobs import events, reporting, results
from genobeam.jobs.job import Job, Ticket, load
from genobeam.jobs.results import Result
from genobeam.jobs.results import Validated as Validated
from genobeam.jobs.source import Shard
from genobeam.records.batches import Batch, count
from genobeam.report import findings
from genobeam.storage import cache
from genobeam.validation import shards

_REPORT_SECONDS = 0.1


@dataclass(frozen=True)
class Written:
    index: int
    info: ShardInfo
    kept: bool
    """An earlier run wrote it."""


def bin_tracks(ticket: Ticket, index: int) -> None:
    with _task(ticket, "bin") as (job, advance):
        assert job.source.store is not None
        job.source.store.run(index, advance)


def write_shard(ticket: Ticket, index: int) -> Written:
    """Streams one shard to its place and leaves a receipt, unless a sound one is there."""
    with _task(ticket, "write") as (job, advance):
        shard = job.shards[index]
        receipt = job.output.receipt(shard.file)
        if receipt and not any(damage(job.locate(info.file), info) for info in receipt.all_files):
            advance(shard.count)
            return Written(index, receipt, kept=True)
        records = _batches(ticket, index, advance)
        pieces = container_of(job.manifest).write(records, job.compression_level)
        written = job.output.put_all([job.locate(name) for name in shard.files], pieces)
        main, *parts = (
            FileInfo(file=name, size=size, sha256=sha256, ends=hash_of_ends(job.locate(name), size))
            for name, (size, sha256) in zip(shard.files, written, strict=True)
        )
        info = ShardInfo(**dict(main), split=shard.split, records=shard.count, parts=parts)
        job.output.write_receipt(info)
        return Written(index, info, kept=False)


def validate_shard(ticket: Ticket, written: Written) -> Validated:
    with _task(ticket, "validate") as (job, advance):
        shard = job.shards[written.index]
        rows, observer = job.shard_rows(written.index), job.source.observer(shard, job.output)
        gatherer = reporting.ReportObserver(job, written.index)
        totals = results.Totals(container_of(job.manifest))
        try:
            with job.source.checker(shard, rows, deep=False) as check:
                shards.validate_shard(
                    job.locate,
                    written.info,
                    job.manifest,
                    rows,
                    check=check,
                    observers=[gatherer, totals, observer] if observer else [gatherer, totals],
                    advance=advance,
                )
        except ValidationError as error:
            reason = _discard(job, shard, str(error))
            raise ValidationError(
                f"Validation failed, so the dataset is not finished.\n{reason}"
            ) from None
        observed = observer and observer.result()
        result = Result(written.info, observed, gatherer.result(), totals.result())
        return results.keep(job.output, written.index, result)


def commit(ticket: Ticket, validated: list[Validated]) -> None:
    """Makes the dataset finished, moves `latest`, and releases the lease."""
    if not _was_committed(ticket):
        with _task(ticket, "commit") as (job, advance):
            advance(0)
            if not job.output.finish_swap():
                _commit(ticket, job, sorted(validated))
    with suppress(OutputBusyError):  # an earlier try did this too, and `latest` may have moved on
        ticket.check_lease()
        if ticket.latest is not None:
            ticket.latest.move_to(ticket.output.folder)
        if ticket.lease is not None:
            ticket.lease.release()


def _was_committed(ticket: Ticket) -> bool:
    """Whether an earlier try got as far as clearing the work folder."""
    if storage.exists(ticket.job.path):
        return False
    ticket.output.finish_swap()
    found = read_manifest(ticket.output.folder)
    return found is not None and found.fingerprint == ticket.fingerprint


def _commit(ticket: Ticket, job: Job, validated: list[Validated]) -> None:
    if [shard.number for shard in validated] != list(range(len(job.shards))):
        raise GenobeamError(
            f"The runner validated {len(validated):,} of {len(job.shards):,} shards. "
            "Run the command again."
        )
    list(in_threads(InputFile.check_unchanged, job.inputs))
    infos, observed, totals, report = [], [], np.zeros(()), reporting.Report(job)
    for result in results.read(job.output, validated):
        infos.append(result.info)
        observed.append(result.observed)
        totals = totals + result.totals
        report.add(result.tally)
    _check_present(job, infos)
    output, manifest = job.output, job.manifest.model_copy(update={"shards": infos})
    later = job.source.conclude(observed)
    later[layout.STATISTICS] = iter([manifest.statistics()])
    for name, content in container_of(manifest).side_files(totals).items():
        later[name] = iter([content])
    files = [info for info in manifest.files if info.file not in later]
    files += [output.stage(name, pieces) for name, pieces in later.items()]
    manifest = manifest.model_copy(update={"files": files})
    manifest = report.stage(manifest)
    ticket.check_lease()
    waiting = manifest.all_files if job.replacing else manifest.files
    output.commit(manifest, [info.file for info in waiting])
    if ticket.told is not None:
        findings.tell(manifest, notes := Notes(shown=set(ticket.told)))
        notes.log()


def _check_present(job: Job, infos: list[ShardInfo]) -> None:
    def check(info: FileInfo) -> None:
        path = job.locate(info.file)
        if problem := damage(path, info, thorough=False):
            raise ValidationError(f"{path} {problem}. Run the command again.")

    list(in_threads(check, [info for shard in infos for info in shard.all_files]))


def _batches(ticket: Ticket, index: int, advance: Callable[[int], None]) -> Iterator[Batch]:
    job = load(ticket).binned
    for batch in job.source.batches(job.shards[index], job.shard_rows(index)):
        yield batch
        advance(count(batch))
    for file in job.source.files():
        file.check_unchanged()
    ticket.check_lease()


def _discard(job: Job, shard: Shard, reason: str) -> str:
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


@contextmanager
def _task(ticket: Ticket, stage: events.Stage) -> Iterator[tuple[Job, Callable[[int], None]]]:
    """The job, with its lease kept alive, and a function that reports progress."""
    unreported, reported_at = 0, 0.0

    def advance(done: int, at_once: bool = False) -> None:
        nonlocal unreported, reported_at
        unreported += done
        if at_once or time.monotonic() - reported_at > _REPORT_SECONDS:
            events.emit(ticket.output.folder, {"stage": stage, "done": unreported})
            unreported, reported_at = 0, time.monotonic()

    with ExitStack() as stack:
        job = load(ticket)
        if job.source.store is not None:
            stack.enter_context(room.scratch(job.source.store.root).named_if_full())
        stack.enter_context(room.cache(cache.root()).named_if_full())
        if ticket.lease is not None:
            stack.enter_context(ticket.lease.kept_alive())
        yield job if stage == "bin" else job.binned, advance
        advance(0, at_once=True)
