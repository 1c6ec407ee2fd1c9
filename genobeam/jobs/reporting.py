"""A job's report: gathered as its shards are validated, and written at its commit."""

from genobeam.dataset import layout
from genobeam.dataset.manifest import Manifest
from genobeam.jobs.job import Job
from genobeam.report import findings
from genobeam.report.gather import Design, Gatherer, ShardTally
from genobeam.report.places import Places
from genobeam.report.summary import Summary
from genobeam.validation.checks import Observer


class ReportObserver(Gatherer, Observer):
    def __init__(self, job: Job, index: int) -> None:
        shard = job.shards[index]
        super().__init__(Design(job.manifest, len(job.shards)), index, shard.split, shard.first)


def stage(job: Job, manifest: Manifest, tallies: list[ShardTally]) -> Manifest:
    """Writes report.html for the commit, and returns the manifest with the report's warnings.

    A report.html of the user's own is left as it is.
    """
    from genobeam.report import page

    output = job.output
    places = Places.of(manifest, map(job.shard_rows, range(len(job.shards))))
    has_dropped = any(info.file == layout.DROPPED for info in manifest.files)
    dropped = output.waiting(layout.DROPPED) if has_dropped else None
    summary = Summary.of(manifest, tallies, places, dropped)
    warnings, files = findings.warnings(summary), list(manifest.files)
    if not layout.is_foreign_report(output.path(layout.REPORT)):
        files.append(output.stage(layout.REPORT, [page.render(summary, warnings)]))
    return manifest.model_copy(update={"warnings": warnings, "files": files})
