"""Takes a job from its options to a finished dataset."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal

from genobeam import storage
from genobeam.commands.planner import Planner
from genobeam.dataset import layout, lock, versions
from genobeam.dataset.manifest import Manifest, read_manifest
from genobeam.dataset.output import Output, damage, strays
from genobeam.errors import GenobeamError, InputError, ValidationError, from_os_error, sized
from genobeam.inputs.files import changes_blamed
from genobeam.jobs import job
from genobeam.jobs.events import Stage
from genobeam.jobs.plan import Plan
from genobeam.pipeline.runners.choice import choose
from genobeam.pipeline.runners.runner import Runner
from genobeam.storage import cache

Status = Literal["built", "resumed", "unchanged", "submitted", "prepared"]


@dataclass
class Outcome:
    status: Status
    folder: str
    manifest: Manifest
    seconds: dict[str, float] = field(default_factory=dict)
    """From the start of each stage to the start of the next."""
    counters: dict[str, int] = field(default_factory=dict)


class Watcher:
    """Follows a run. This one ignores it."""

    def planned(self, plan: Plan) -> None:
        """The work is about to start, and from now on can be resumed."""

    def advance(self, stage: Stage, done: int) -> None:
        pass


def run(
    planner: Planner[Any], flags: Sequence[str] = (), watcher: Watcher | None = None
) -> Outcome:
    started = time.monotonic()
    if planner.config.out is None:
        raise InputError("--out is required. It names the folder for the dataset.")
    try:
        with closing(choose(planner.config, flags)) as runner:
            outcome = _Run(planner, runner, watcher or Watcher(), started).outcome()
    except OSError as error:
        raise from_os_error(error) from error
    outcome.seconds["total"] = time.monotonic() - started
    return outcome


class _Run:
    def __init__(
        self, planner: Planner[Any], runner: Runner, watcher: Watcher, started: float
    ) -> None:
        self._planner, self._config = planner, planner.config
        self._runner, self._watcher = runner, watcher
        self._stage_starts = {"plan": started}
        runner.check_paths([file.path for file in planner.inputs.values()])
        folder, self._latest = versions.resolve(
            self._config.out,
            planner.identity.fingerprint,
            planner.first_fingerprint,
            planner.recognizes,
        )
        self._output = Output(folder)

    def outcome(self) -> Outcome:
        output = self._output
        if not storage.is_remote(output.folder) and os.path.isfile(output.folder):
            raise InputError(f"--out {output.folder} is a file. Name a folder.")
        if not output.has_work() and (found := self._finished()):  # no lock: it may be read-only
            return self._done("unchanged", found)
        with lock.hold(output, self._config.lease_seconds, self._runner.on_cluster) as hold:
            swapped = output.finish_swap()
            if found := self._finished():
                output.tidy()
                return self._done("resumed" if swapped else "unchanged", found)
            with changes_blamed(self._planner.inputs.values()):
                return self._execute(hold)

    def _finished(self) -> Manifest | None:
        """The dataset in the output, if it is the one asked for. Refuses to replace another."""
        output, identity, overwrite = self._output, self._planner.identity, self._config.overwrite
        try:
            found = read_manifest(output.folder)
        except ValidationError as error:
            raise InputError(str(error)) from None
        if found is None:
            return None
        if not self._planner.recognizes(found):
            if overwrite and self._latest is None:
                return None
            way_out = (
                "Put {fingerprint} in --out" if self._latest else "Add --overwrite to replace it"
            )
            raise InputError(
                f"{output.folder} holds a dataset that differs: {identity.changes_since(found)}. "
                f"{way_out}, or choose another --out."
            )
        for info in (*found.shards, *found.files):
            if problem := damage(output.path(info.file), info, thorough=overwrite):
                if overwrite:
                    return None
                raise ValidationError(
                    f"{output.path(info.file)} {problem}. Add --overwrite to build it again."
                )
        for problem in strays(output.folder, found):
            raise ValidationError(f"{problem} Move it.")
        return found

    def _execute(self, hold: lock.Hold) -> Outcome:
        output, runner = self._output, self._runner
        runner.warm_up()
        plan = self._planner.plan()
        replacing = self._claim(plan)
        resumes = bool(output.receipts())
        ticket = job.stage(plan, output, replacing, hold.lease, self._latest)
        self._watcher.planned(plan)
        try:
            counters = runner.run(ticket, plan, self._advance)
        finally:
            hold.handed_over = runner.job_is_live
        if counters is None:
            return Outcome(runner.left_as, output.folder, plan.manifest, self._seconds())
        found = read_manifest(output.folder)
        if (
            found is None
            or found.fingerprint != ticket.fingerprint
            or not self._finished_whole(found)
        ):
            raise GenobeamError(
                f"The runner reported success, but {output.folder} does not hold the dataset. "
                "Its workers must see that path as this machine does."
            )
        status: Status = "resumed" if resumes else "built"
        return Outcome(status, output.folder, found, self._seconds(), counters)

    def _claim(self, plan: Plan) -> bool:
        """Takes the output. Only then is it known what is left to do, and how much room is free."""
        output, runner = self._output, self._runner
        for file in plan.inputs:
            file.check_unchanged()
        replacing = job.claim(plan, output, self._config.overwrite)
        if (store := plan.source.store) is not None:
            if runner.on_cluster and self._config.scratch is None:
                store.root = output.work("tracks")
            store.drafts = storage.join(store.root, "drafts", cache.key(output.folder))
            storage.remove_tree(store.drafts)
            store.schedule(runner.workers)
        try:
            _check_space(plan, output)
        except GenobeamError:
            output.tidy()
            raise
        return replacing

    def _finished_whole(self, manifest: Manifest) -> bool:
        sizes = storage.listing(self._output.path(layout.SHARDS))
        return all(sizes.get(s.file.rpartition("/")[2]) == s.size for s in manifest.shards)

    def _done(self, status: Status, manifest: Manifest) -> Outcome:
        if self._latest is not None:
            self._latest.move_to(self._output.folder)
        return Outcome(status, self._output.folder, manifest)

    def _advance(self, stage: Stage, done: int) -> None:
        self._stage_starts.setdefault(stage, time.monotonic())
        self._watcher.advance(stage, done)

    def _seconds(self) -> dict[str, float]:
        ends = [*list(self._stage_starts.values())[1:], time.monotonic()]
        return {
            name: end - at for (name, at), end in zip(self._stage_starts.items(), ends, strict=True)
        }


def _check_space(plan: Plan, output: Output) -> None:
    done, store = output.receipts(), plan.source.store
    needs = {output.folder: plan.estimated_bytes(s for s in plan.shards if s.file not in done)}
    if store is not None:
        needs[store.root] = store.bytes_to_write()
    by_disk: Counter[int] = Counter()
    for folder, size in needs.items():
        if not storage.is_remote(folder):
            existing = folder
            while not os.path.exists(existing):
                existing = os.path.dirname(existing)
            disk, free = os.stat(existing).st_dev, shutil.disk_usage(existing).free
            by_disk[disk] += size
            if by_disk[disk] > free:
                other = "--out" if folder == output.folder else "--scratch"
                raise GenobeamError(
                    f"Too little disk space: the job needs about {sized(by_disk[disk])} on the "
                    f"disk of {folder}, which has {sized(free)} free. "
                    f"Make room, or choose another {other}."
                )
