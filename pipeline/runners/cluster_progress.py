"""The progress of a job on a cluster, as the files that it leaves show it."""

from collections import Counter
from contextlib import suppress

from genobeam import storage
from genobeam.dataset.output import Output
from genobeam.errors import StoreError
from genobeam.jobs.events import Stage
from genobeam.jobs.plan import Plan
from genobeam.pipeline.runners.runner import Advance


class Progress:
    def __init__(self, output: Output, plan: Plan, advance: Advance) -> None:
        self._output, self._plan, self._advance = output, plan, advance
        self._store = store = plan.source.store
        self._tasks = len(store.tasks) if store else 0
        self._to_bin = sum(map(store.task_size, range(self._tasks))) if store else 0
        self._records = sum(shard.count for shard in plan.shards)
        self._cached = self._binned_files()
        self._told: Counter[Stage] = Counter()

    def poll(self) -> None:
        with suppress(OSError, StoreError):  # the job does not depend on being watched
            if self._told["bin"] < self._to_bin:
                made = min(len(self._binned_files() - self._cached), self._tasks)
                self._tell("bin", self._to_bin * made // self._tasks)
            receipts = self._output.receipts()
            written = sum(shard.count for shard in self._plan.shards if shard.file in receipts)
            if written or self._told["bin"] == self._to_bin:
                self._tell("write", written)
            if written == self._records:
                self._tell("validate", 0)  # it leaves no trace until the commit

    def finish(self) -> None:
        if self._to_bin:
            self._tell("bin", self._to_bin)
        self._tell("write", self._records)
        self._tell("validate", self._records)

    def _binned_files(self) -> set[tuple[str, int]]:
        files = storage.listing(self._store.folder) if self._store and self._tasks else {}
        return {file for file in files.items() if not file[0].endswith((".json", ".draft"))}

    def _tell(self, stage: Stage, total: int) -> None:
        if stage not in self._told or total > self._told[stage]:
            self._advance(stage, total - self._told[stage])
            self._told[stage] = total
