"""`genobeam.build`, and the driver that takes any job from its options to a finished dataset."""

import logging
import os
import random
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from genobeam import imports
from genobeam.dataset.layout import damage
from genobeam.dataset.manifest import Manifest, ShardInfo, read_manifest
from genobeam.dataset.output import Output
from genobeam.errors import GenobeamError, InputError, Notes, from_os_error
from genobeam.jobs import commands
from genobeam.jobs.plan import Plan
from genobeam.jobs.source import Reuse
from genobeam.jobs.stages import StageName
from genobeam.jobs.staging import Finished, Launch, StagedJob
from genobeam.options.build import BuildConfig
from genobeam.options.groups import JobOptions
from genobeam.options.job_file import configured
from genobeam.pipeline.runners import Runner, choose, root_logger_kept
from genobeam.reading.dataset import Dataset
from genobeam.report import findings
from genobeam.storage import cache
from genobeam.storage.threads import in_threads

Status = Literal["built", "resumed", "unchanged", "published", "submitted", "prepared"]

_log = logging.getLogger("genobeam")


@dataclass
class Outcome:
    """How a run ended."""

    status: Status
    folder: str
    manifest: Manifest
    seconds: dict[str, float] = field(default_factory=dict)
    """From the start of each stage to the start of the next."""
    counters: dict[str, int] = field(default_factory=dict)
    job_id: str | None = None
    """The runner's own name for the job, if it has one."""
    reuse: Reuse | None = None
    """Where the run had tracks to bin, how much of that earlier runs had done."""


class Watcher:
    """Follows a run. This one logs its notes and the news of a cluster, for a Python caller."""

    def __init__(self) -> None:
        self.notes = Notes()

    def planned(self, plan: Plan) -> None:
        """Hears that the work is about to start, and from now on can be resumed."""
        self.notes.log()

    def advance(self, stage: StageName, done: int) -> None:
        """Hears that more of a stage is done."""

    def tell(self, news: str) -> None:
        """Hears a sentence about the cluster, such as how many jobs are waiting."""
        _log.warning("%s", news)


def run(config: JobOptions, flags: Sequence[str], watcher: Watcher) -> Outcome:
    """Takes any command's options to a finished dataset, on the runner that they choose."""
    started = time.monotonic()
    if config.out is None:
        raise InputError("--out is required. It names the folder for the dataset.")
    try:
        with root_logger_kept(), cache.in_use(), closing(choose(config, flags)) as runner:
            runner.start_early(config.out)
            outcome = _run(config, runner, watcher, started)
        if outcome.status != "unchanged":
            cache.trim()
    except OSError as error:
        raise from_os_error(error) from error
    watcher.notes.warnings |= outcome.manifest.coded_warnings
    outcome.seconds["total"] = time.monotonic() - started
    return outcome


def _run(config: JobOptions, runner: Runner, watcher: Watcher, started: float) -> Outcome:
    notes, starts = watcher.notes, {"plan": started}

    def advance(stage: StageName, done: int) -> None:
        starts.setdefault(stage, time.monotonic())
        watcher.advance(stage, done)

    runner.tell = watcher.tell
    job = commands.resolve(config, notes)
    runner.check_paths([file.path for file in job.inputs.values()])
    launch = Launch(job, notes)
    folder = launch.output.folder
    with launch.begin(runner.on_cluster) as begun:
        if isinstance(begun, Finished):
            status: Status = "resumed" if begun.just_now else "unchanged"
            return Outcome("published" if begun.accepted else status, folder, begun.manifest)
        if runner.notice:
            notes.tell(runner.notice)
        runner.warm_up()
        plan = commands.plan(job, notes)
        plan, staged = launch.claim(plan, begun.lease, runner.workers, runner.on_cluster)
        status = "resumed" if launch.output.receipts() else "built"
        watcher.planned(plan)
        try:
            counters = runner.run(staged, plan, advance)
        except Exception:
            if _is_committed(staged):  # a runner's retries may have buried the reason
                launch.check_publishable()
            raise
        finally:
            begun.handed_over = runner.job_is_live
        if counters is None:
            status, manifest = runner.left_as, plan.manifest
        else:
            manifest = _finished_manifest(launch.output, job.fingerprint)
        seconds, reuse = _seconds(starts), plan.source.reuse(manifest)
        return Outcome(status, folder, manifest, seconds, counters or {}, runner.job_id, reuse)


def _is_committed(staged: StagedJob) -> bool:
    output = staged.output
    with suppress(GenobeamError, OSError):
        return not output.is_claimed() and read_manifest(output.folder) is not None
    return False


def _finished_manifest(output: Output, fingerprint: str) -> Manifest:
    """Reads the manifest that a runner has committed, and checks that every shard is there."""

    def problem(shard: ShardInfo) -> str | None:
        return damage(output.path(shard.file), shard, thorough=False)

    found = read_manifest(output.folder)
    if not found or found.fingerprint != fingerprint or any(in_threads(problem, found.shards)):
        raise GenobeamError(
            f"The runner reported success, but {output.folder} does not hold the dataset. "
            "Its workers must see that path as this machine does."
        )
    return found


def _seconds(starts: dict[str, float]) -> dict[str, float]:
    ends = [*list(starts.values())[1:], time.monotonic()]
    return {name: end - at for (name, at), end in zip(starts.items(), ends, strict=True)}


def build(
    config: BuildConfig | str | os.PathLike[str] | None = None,
    *,
    beam_flags: Sequence[str] = (),
    **options: Any,
) -> Dataset:
    """Builds a dataset as `genobeam build` does, and opens it.

    Notices and warnings go to the `genobeam` logger, which shows them on standard error unless
    you have set up logging otherwise. So does what was dropped, even if the dataset is up to date.

    Args:
        config: The options, or the path of a YAML job file.
        beam_flags: Beam's own flags, such as `["--runner=FlinkRunner"]`.
        options: Named as the flags are, with underscores. They override `config`. One that names
            a table also takes a pandas or Polars frame, or an Arrow table.

    Raises:
        InputError: If an input or an option is wrong, or a new version is held back.
        OutputBusyError: If another run holds the output.
        GenobeamError: If the run or its validation fails.

    Example:
        >>> tiles = genobeam.build(fasta="genobeam-demo/inputs/genome.fa", out="tiles", workers=1)
    """
    imports.require_pipeline()
    config = configured(BuildConfig, config, options)
    watcher, random_state = Watcher(), random.getstate()
    try:
        outcome = run(config.changed(wait=True), beam_flags, watcher)
        findings.tell(outcome.manifest, watcher.notes)
    finally:
        watcher.notes.log()
        # Beam draws from `random`. A program that goes on beside the build must not be rewound.
        if threading.current_thread() is threading.main_thread():
            random.setstate(random_state)
    return Dataset(outcome.folder)
