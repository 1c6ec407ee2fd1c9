"""`genobeam.build`, and the driver that takes any job from its options to a finished dataset."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal

from genobeam import imports
from genobeam.dataset import lock
from genobeam.dataset.layout import damage
from genobeam.dataset.manifest import Manifest, ShardInfo, read_manifest
from genobeam.errors import GenobeamError, InputError, Notes, from_os_error
from genobeam.jobs import commands
from genobeam.jobs.launch import Finished, Launch
from genobeam.jobs.plan import Plan
from genobeam.jobs.stages import StageName
from genobeam.options.build import BuildConfig
from genobeam.options.groups import JobOptions
from genobeam.options.job_file import configured
from genobeam.pipeline.runners import Runner, choose, root_logger_kept
from genobeam.reading.dataset import Dataset
from genobeam.report import findings
from genobeam.storage import cache
from genobeam.storage.threads import in_threads

Status = Literal["built", "resumed", "unchanged", "submitted", "prepared"]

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
    """The runner's own, for a job that was left running."""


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
        with (
            root_logger_kept(),
            cache.in_use(),
            closing(choose(config, flags)) as runner,
        ):
            outcome = _Run(config, runner, watcher, started).outcome()
        if outcome.status != "unchanged":
            cache.trim()
    except OSError as error:
        raise from_os_error(error) from error
    watcher.notes.warnings |= outcome.manifest.coded_warnings
    outcome.seconds["total"] = time.monotonic() - started
    return outcome


class _Run:
    def __init__(
        self, config: JobOptions, runner: Runner, watcher: Watcher, started: float
    ) -> None:
        self._runner, self._watcher = runner, watcher
        runner.tell = watcher.tell
        self._stage_starts = {"plan": started}
        self._job = commands.resolve(config, watcher.notes)
        runner.check_paths([file.path for file in self._job.inputs.values()])
        self._launch = Launch(self._job, watcher.notes)
        self._output = self._launch.output

    def outcome(self) -> Outcome:
        with self._launch.begin(self._runner.on_cluster) as begun:
            if isinstance(begun, Finished):
                status: Status = "resumed" if begun.just_now else "unchanged"
                return Outcome(status, self._output.folder, begun.manifest)
            return self._execute(begun)

    def _execute(self, hold: lock.Hold) -> Outcome:
        output, runner = self._output, self._runner
        if runner.notice:
            self._watcher.notes.tell(runner.notice)
        runner.warm_up()
        plan = commands.plan(self._job, self._watcher.notes)
        staged = self._launch.stage(plan, hold.lease, runner.workers, runner.on_cluster)
        resumes = bool(output.receipts())
        self._watcher.planned(plan)
        try:
            counters = runner.run(staged, plan, self._advance)
        finally:
            hold.handed_over = runner.job_is_live
        if counters is None:
            seconds = self._seconds()
            return Outcome(runner.left_as, output.folder, plan.manifest, seconds, {}, runner.job_id)
        found = read_manifest(output.folder)
        if (
            found is None
            or found.fingerprint != staged.fingerprint
            or not self._finished_whole(found)
        ):
            raise GenobeamError(
                f"The runner reported success, but {output.folder} does not hold the dataset. "
                "Its workers must see that path as this machine does."
            )
        status: Status = "resumed" if resumes else "built"
        return Outcome(status, output.folder, found, self._seconds(), counters)

    def _finished_whole(self, manifest: Manifest) -> bool:
        def problem(shard: ShardInfo) -> str | None:
            return damage(self._output.path(shard.file), shard, thorough=False)

        return not any(in_threads(problem, manifest.shards))

    def _advance(self, stage: StageName, done: int) -> None:
        self._stage_starts.setdefault(stage, time.monotonic())
        self._watcher.advance(stage, done)

    def _seconds(self) -> dict[str, float]:
        ends = [*list(self._stage_starts.values())[1:], time.monotonic()]
        return {
            name: end - at for (name, at), end in zip(self._stage_starts.items(), ends, strict=True)
        }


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
        options: Named as the flags are, with underscores. They override `config`.

    Raises:
        InputError: If an input or an option is wrong.
        OutputBusyError: If another run holds the output.
        GenobeamError: If the run or its validation fails.

    Example:
        >>> tiles = genobeam.build(fasta="genobeam-demo/inputs/genome.fa", out="tiles", workers=1)
    """
    imports.require_pipeline()
    config = configured(BuildConfig, config, options)
    watcher = Watcher()
    try:
        outcome = run(config.changed(wait=True), beam_flags, watcher)
        findings.tell(outcome.manifest, watcher.notes)
    finally:
        watcher.notes.log()
    return Dataset(outcome.folder)
