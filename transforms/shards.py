"""The stages of a job. Only numbers and receipts pass between them, never records."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from genobeam.jobs import events, tasks
from genobeam.jobs.job import Ticket, load

NEEDS_TENSORFLOW = "genobeam_needs_tensorflow"
"""Annotates a step that imports TensorFlow, so that a runner can keep it out of other workers."""


class BinTracks(beam.PTransform):
    """Any one element to one element, once all the job's tracks are in the cache."""

    def __init__(self, ticket: Ticket, tasks: int) -> None:
        super().__init__()
        self._ticket, self._tasks = ticket, tasks

    def expand(self, start: Any) -> Any:
        return (
            _deal(start, self._tasks)  # task numbers
            | "Bin" >> _Step(_bin, self._ticket)
            | "Wait" >> beam.combiners.Count.Globally()
        )


class WriteShards(beam.PTransform):
    """Any one element to a `Written` for each shard."""

    def __init__(self, ticket: Ticket, shards: int, needs_tensorflow: bool) -> None:
        super().__init__()
        self._step, self._shards = _Step(_write, ticket, needs_tensorflow), shards

    def expand(self, start: Any) -> Any:
        return _deal(start, self._shards) | "Write" >> self._step


class ValidateShards(beam.PTransform):
    """Each `Written` to a `Validated`, by way of tf.data."""

    def __init__(self, ticket: Ticket) -> None:
        super().__init__()
        self._step = _Step(_validate, ticket, needs_tensorflow=True)

    def expand(self, written: Any) -> Any:
        return written | beam.Reshuffle() | "Validate" >> self._step


class Commit(beam.PTransform):
    """Finishes the dataset once every shard is `Validated`."""

    def __init__(self, ticket: Ticket) -> None:
        super().__init__()
        self._step = _Step(_commit, ticket)

    def expand(self, validated: Any) -> Any:
        return validated | "Gather" >> beam.combiners.ToList() | "Finish" >> self._step


class _Step(beam.ParDo):
    def __init__(
        self, task: Callable[[Ticket, Any], Any], ticket: Ticket, needs_tensorflow: bool = False
    ) -> None:
        super().__init__(_RunTask(task, ticket))
        self._needs_tensorflow = needs_tensorflow

    def annotations(self) -> dict[str, Any]:
        return {NEEDS_TENSORFLOW: b""} if self._needs_tensorflow else {}


class _RunTask(beam.DoFn):
    def __init__(self, task: Callable[[Ticket, Any], Any], ticket: Ticket) -> None:
        super().__init__()
        self._task, self._ticket = task, ticket

    def process(self, element: Any) -> Iterator[Any]:
        try:
            result = self._task(self._ticket, element)
        except Exception as error:
            failure = events.pack_failure(error)
            events.emit(self._ticket.output.folder, {"failure": failure})
            raise RuntimeError(failure) from None
        yield result


def _deal(start: Any, count: int) -> Any:
    return start | "Number" >> beam.FlatMap(_numbers, count) | "Deal" >> beam.Reshuffle()


def _numbers(_: object, count: int) -> Iterable[int]:
    return range(count)


def _count(name: str, amount: int) -> None:
    Metrics.counter("genobeam", name).inc(amount)


def _bin(ticket: Ticket, index: int) -> int:
    tasks.bin_tracks(ticket, index)
    return index


def _write(ticket: Ticket, index: int) -> tasks.Written:
    written = tasks.write_shard(ticket, index)
    _count("windows_kept" if written.kept else "windows_written", written.info.records)
    _count("bytes", written.info.size)
    if index == 0:
        _count("dropped", sum(load(ticket).manifest.dropped.values()))
    return written


def _validate(ticket: Ticket, written: tasks.Written) -> tasks.Validated:
    validated = tasks.validate_shard(ticket, written)
    _count("windows_validated", written.info.records)
    return validated


def _commit(ticket: Ticket, validated: list[tasks.Validated]) -> None:
    tasks.commit(ticket, validated)
