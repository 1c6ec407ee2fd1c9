"""Where a task runs: in the Beam worker that has its element, or where a local runner sends it."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from genobeam.errors import GenobeamError
from genobeam.jobs.staging import StagedJob

Result = TypeVar("Result")


class Stopped(GenobeamError):
    def __init__(self) -> None:
        super().__init__("The job was stopped.")


class Call(NamedTuple):
    task: Callable[[StagedJob, Any], Any]
    ticket: StagedJob
    element: Any
    needs_tensorflow: bool

    def run(self) -> Any:
        return self.task(self.ticket, self.element)


_executors: dict[str, Callable[[Call], Any]] = {}


@contextmanager
def sent_to(executor: Callable[[Call], Any], ticket: StagedJob) -> Iterator[StagedJob]:
    """A copy of the ticket whose tasks go to `executor`, and are refused once the context ends."""
    name = uuid.uuid4().hex
    _executors[name] = executor
    try:
        yield replace(ticket, executor=name)
    finally:
        del _executors[name]


def run(
    task: Callable[[StagedJob, Any], Result],
    ticket: StagedJob,
    element: Any,
    needs_tensorflow: bool = False,
) -> Result:
    executor = Call.run if ticket.executor is None else _executors.get(ticket.executor)
    if executor is None:
        raise Stopped
    result: Result = executor(Call(task, ticket, element, needs_tensorflow))
    return result
