"""The units of work that a runner deals out. Any of them may run twice.

Only a small reference passes through the graph, since the commit gathers all in one element.

A failure here becomes a warning. It never costs the dataset.
"""

import hashlib
import logging
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from genobeam import storage
from genobeam.arrays import Array, Columns
from genobeam.dataset import layout, plan_file
from genobeam.dataset.containers import Container, container_of
from genobeam.dataset.containers.base import hash_of_ends
from genobeam.dataset.manifest import FileInfo, Manifest, ShardInfo, read_manifest
from genobeam.dataset.output import Output, damage
from genobeam.errors import GenobeamError, Notes, OutputBusyError, ValidationError
from genobeam.inputs.files import InputFile
from genobeam.jobs import events
from genobeam.jobs.source import Shard
from genobeam.jobs.staging import Job, StagedJob, Stored, load
from genobeam.records.batches import Batch, count
from genobeam.report import findings
from genobeam.report.gather import Design, Gatherer, ShardTally
from genobeam.report.places import Places
from genobeam.report.summary import Summary
from genobeam.storage import cache, disk_space
from genobeam.storage.threads import in_threads
from genobeam.validation import shards
from genobeam.validation.checks import Observer
from genobeam.windows.homology import audit


@dataclass(frozen=True)
class Result:
    info: ShardInfo
    observed: Any
    """What the source's observer saw."""
    tally: ShardTally | str
    """What the report needs, or why that could not be gathered."""
    totals: Array
    """What the container needs."""


class Totals(Observer):
    def __init__(self, container: Container) -> None:
        self._container, self._sum = container, np.zeros(())

    def add(self, batch: Columns) -> None:
        self._sum = self._sum + self._container.totals(batch)

    def result(self) -> Array:
        return self._sum


class Validated(NamedTuple):
    """A shard's number, and the size and checksum of its stored `Result`."""

    number: int
    size: int
    sha256: str


def keep(output: Output, number: int, result: Result) -> Validated:
    data = pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
    validated = Validated(number, len(data), hashlib.sha256(data).hexdigest())
    storage.write(_path(output, validated), data, output.drafts)
    return validated


def read(output: Output, validated: list[Validated]) -> Iterator[Result]:
    def load(shard: Validated) -> Result:
        result = Stored(_path(output, shard), 0, shard.size, shard.sha256).load()
        assert isinstance(result, Result)
        return result

    return in_threads(load, validated)


def _path(output: Output, validated: Validated) -> str:
    """Named by content, so that two tries of one task cannot replace each other's file."""
    return output.work("jobs", "results", validated.sha256)


_log = logging.getLogger("genobeam")


class ReportObserver(Observer):
    """Its result is the shard's tally, or the reason why there is none."""

    def __init__(self, job: Job, index: int) -> None:
        shard, self._failure = job.shards[index], ""
        try:
            design = Design(job.manifest, len(job.shards))
            self._gatherer = Gatherer(design, index, shard.split, shard.first)
        except Exception as error:
            self._failure = _reason(error)

    def add(self, batch: Columns) -> None:
        if not self._failure:
            try:
                self._gatherer.add(batch)
            except Exception as error:
                self._failure = _reason(error)

    def result(self) -> ShardTally | str:
        try:
            return self._failure or self._gatherer.result()
        except Exception as error:
            return _reason(error)


class Report:
    """Takes the shards' tallies in order, and then writes the page."""

    def __init__(self, job: Job) -> None:
        self._job, self._failure = job, ""
        self._tallies: list[ShardTally] = []

    def add(self, tally: ShardTally | str) -> None:
        if isinstance(tally, str):
            self._failure = tally
            return
        try:
            if self._tallies:  # the tracks' figures are large, so only their running total is kept
                earlier, self._tallies[-1].tracks = self._tallies[-1].tracks, {}
                tally.tracks = {name: earlier[name] + new for name, new in tally.tracks.items()}
            self._tallies.append(tally)
        except Exception as error:
            self._failure = _reason(error)

    def stage(self, manifest: Manifest) -> Manifest:
        """Writes report.html for the commit, and returns the manifest with the report's warnings.

        A report.html of the user's own is left as it is.
        """
        if self._failure:
            return _without_report(manifest, self._failure)
        output = self._job.output
        try:
            from genobeam.report import page

            summary = self._summary(manifest)
            manifest = manifest.with_warnings(findings.warnings(summary))
            if layout.is_foreign_report(output.path(layout.REPORT)):
                return manifest
            file = output.stage(layout.REPORT, [page.render(summary, manifest.warnings)])
        except Exception as error:
            return _without_report(manifest, _reason(error))
        return manifest.model_copy(update={"files": [*manifest.files, file]})

    def _summary(self, manifest: Manifest) -> Summary:
        job = self._job
        places = Places.of(manifest, in_threads(job.shard_rows, range(len(job.shards))))
        dropped = plan_file.table_in(storage.read(job.output.waiting(layout.PLAN)), "dropped")
        copies = job.output.waiting(audit.TABLE) if manifest.homology else None
        return Summary.of(manifest, self._tallies, places, dropped, copies)


def _reason(error: Exception) -> str:
    _log.warning("The report could not be made.", exc_info=error)
    return f"{type(error).__name__}: {error}"[:300].rstrip(". :")


def _without_report(manifest: Manifest, reason: str) -> Manifest:
    warning = (
        f"The dataset is validated, but its report could not be made ({reason}), so the report's "
        "warnings may be missing. 'genobeam report' tries again."
    )
    return manifest.with_warnings(manifest.coded_warnings | {warning: "no-report"})


_REPORT_SECONDS = 0.1


@dataclass(frozen=True)
class Written:
    index: int
    info: ShardInfo
    kept: bool
    """An earlier run wrote it."""


def bin_tracks(ticket: StagedJob, index: int) -> None:
    with _task(ticket, "bin") as (job, advance):
        assert job.source.store is not None
        job.source.store.run(index, advance)


def write_shard(ticket: StagedJob, index: int) -> Written:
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


def validate_shard(ticket: StagedJob, written: Written) -> Validated:
    with _task(ticket, "validate") as (job, advance):
        shard = job.shards[written.index]
        rows, observer = job.shard_rows(written.index), job.source.observer(shard, job.output)
        gatherer = ReportObserver(job, written.index)
        totals = Totals(container_of(job.manifest))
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
        return keep(job.output, written.index, result)


def commit(ticket: StagedJob, validated: list[Validated]) -> None:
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


def _was_committed(ticket: StagedJob) -> bool:
    """Whether an earlier try got as far as clearing the work folder."""
    if storage.exists(ticket.job.path):
        return False
    ticket.output.finish_swap()
    found = read_manifest(ticket.output.folder)
    return found is not None and found.fingerprint == ticket.fingerprint


def _commit(ticket: StagedJob, job: Job, validated: list[Validated]) -> None:
    if [shard.number for shard in validated] != list(range(len(job.shards))):
        raise GenobeamError(
            f"The runner validated {len(validated):,} of {len(job.shards):,} shards. "
            "Run the command again."
        )
    list(in_threads(InputFile.check_unchanged, job.inputs))
    infos, observed, totals, report = [], [], np.zeros(()), Report(job)
    for result in read(job.output, validated):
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


def _batches(ticket: StagedJob, index: int, advance: Callable[[int], None]) -> Iterator[Batch]:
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
def _task(ticket: StagedJob, stage: events.Stage) -> Iterator[tuple[Job, Callable[[int], None]]]:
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
            stack.enter_context(disk_space.scratch(job.source.store.root).named_if_full())
        stack.enter_context(disk_space.cache(cache.root()).named_if_full())
        if ticket.lease is not None:
            stack.enter_context(ticket.lease.kept_alive())
        yield job if stage == "bin" else job.binned, advance
        advance(0, at_once=True)
