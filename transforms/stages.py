"""The stages of a job. Only numbers and receipts pass between them, never records."""

from collections.abc import Callable, Iterable
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.pvalue import AsList

from genobeam.jobs import dispatch, events, tasks
from genobeam.jobs.staging import StagedJob, load

LANES = 1024
"""The most elements that a stage starts from, so that the graph does not grow with the job."""


def run_job(start: Any, ticket: StagedJob) -> Any:
    """Adds a staged job to a pipeline. The result holds the finished dataset's folder."""
    binned = None
    if ticket.bin_tasks:
        numbers = start | "NumberTracks" >> Deal(ticket.bin_tasks)
        done = numbers | "BinTracks" >> Step(_bin, ticket)
        binned = AsList(done | "Wait" >> beam.combiners.Count.Globally())
    numbers = start | "NumberShards" >> Deal(ticket.shards, after=binned)
    return finish_shards(numbers, ticket)


def finish_shards(numbers: Any, ticket: Any) -> Any:
    """Writes and validates the numbered shards, then commits. `ticket` may be a side input."""
    return (
        numbers
        | "WriteShards" >> Step(_write, ticket)  # a Written for each shard
        | "Spread" >> beam.Reshuffle()
        | "ValidateShards" >> Step(_validate, ticket)  # a Validated for each
        | "Gather" >> beam.combiners.ToList()
        | "Commit" >> Step(_commit, ticket)
    )


class Deal(beam.PTransform):
    """The numbers below `count`, spread over the workers once the side input `after` is whole.

    Each stage starts afresh from `Create`: after a step with one element, Dask would keep all
    later work on one worker.
    """

    def __init__(self, count: int, after: Any = None) -> None:
        super().__init__()
        self._count, self._after = count, after

    def expand(self, start: Any) -> Any:
        lanes = start | "Lanes" >> beam.Create(range(min(self._count, LANES)), reshuffle=False)
        return (
            lanes | "Number" >> beam.FlatMap(in_lane, self._count, self._after) | beam.Reshuffle()
        )


def in_lane(lane: int, count: int, _after: object = None) -> Iterable[int]:
    return range(lane, count, LANES)


class Step(beam.ParDo):
    """Runs a task on each element, and reports a failure in a form that survives any runner."""

    def __init__(self, task: Callable[[StagedJob, Any], Any], ticket: Any) -> None:
        super().__init__(_RunTask(task), ticket)


class _RunTask(beam.DoFn):
    def __init__(self, task: Callable[[StagedJob, Any], Any]) -> None:
        super().__init__()
        self._task = task

    def process(self, element: Any, ticket: StagedJob) -> list[Any]:
        try:
            return [self._task(ticket, element)]
        except dispatch.Stopped:
            return []  # the run has ended, so Beam would log this to a caller who has moved on
        except Exception as error:
            failure = events.pack_failure(error)
            events.emit(ticket.output.folder, {"failure": failure})
            raise RuntimeError(failure) from None


def count(name: str, amount: int = 1) -> None:
    Metrics.counter("genobeam", name).inc(amount)


def _bin(ticket: StagedJob, index: int) -> int:
    dispatch.run(tasks.bin_tracks, ticket, index)
    return index


def _write(ticket: StagedJob, index: int) -> tasks.Written:
    written = dispatch.run(tasks.write_shard, ticket, index, ticket.needs_tensorflow)
    count("windows_kept" if written.kept else "windows_written", written.info.records)
    count("bytes", sum(file.size for file in written.info.all_files))
    if index == 0:
        count("dropped", sum(load(ticket).manifest.dropped.values()))
    return written


def _validate(ticket: StagedJob, written: tasks.Written) -> tasks.Validated:
    validated = dispatch.run(tasks.validate_shard, ticket, written, needs_tensorflow=True)
    count("windows_validated", written.info.records)
    return validated


def _commit(ticket: StagedJob, validated: list[tasks.Validated]) -> str:
    dispatch.run(tasks.commit, ticket, validated)
    return ticket.output.folder
