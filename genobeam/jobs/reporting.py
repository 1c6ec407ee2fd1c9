"""A job's report: gathered as its shards are validated, and written at its commit.

A failure here becomes a warning. It never costs the dataset.
"""

import logging

from genobeam import storage
from genobeam.core.arrays import Columns
from genobeam.core.threads import in_threads
from genobeam.dataset import layout, plan_file
from genobeam.dataset.manifest import Manifest
from genobeam.jobs.job import Job
from genobeam.report import findings
from genobeam.report.gather import Design, Gatherer, ShardTally
from genobeam.report.places import Places
from genobeam.report.summary import Summary
from genobeam.validation.checks import Observer
from genobeam.windows.homology import audit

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
            manifest = manifest.model_copy(update={"warnings": findings.warnings(summary)})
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
    return manifest.model_copy(update={"warnings": [*manifest.warnings, warning]})
