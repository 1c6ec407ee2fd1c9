"""A job's stages as a Beam graph. Only numbers and receipts pass between them, never records."""

import base64
import functools
import json
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.pvalue import AsIter, AsSingleton

from genobeam import errors
from genobeam.errors import GenobeamError
from genobeam.jobs.stages import STAGES, WRITE, Done, Stage, run_task
from genobeam.jobs.staging import StagedJob

LANES = 1024
"""The most elements that a stage starts from, so that the graph does not grow with the job."""

Execute = Callable[[Stage, StagedJob, Any], Done | None]
"""Has a task run somewhere, or gives None once the job has stopped. Beam pickles it."""

_FAILURE = re.compile(r"genobeam-failure:([A-Za-z0-9+/=]+):")
_notebook_hook = threading.Lock()


def run_job(start: Any, staged: StagedJob, execute: Execute | None = None) -> Any:
    """Adds a staged job to a pipeline, and returns a collection of the finished dataset's folder.

    Without `execute`, each task runs in the Beam worker that has its element.
    """
    results = None
    for stage in STAGES:
        if stage.numbers is None:
            results = _handed_to(stage, results) | Step(stage, staged, execute)
        elif total := stage.numbers(staged):
            after = None if results is None else AsIter(results)
            numbers = start | f"Number{stage.label}" >> Deal(total, after)
            results = numbers | Step(stage, staged, execute)
    return results


def run_planned_job(planned: Any) -> Any:
    """Does as `run_job`, for a collection of one staged job that has nothing to prepare."""
    staged = AsSingleton(planned)
    results = (
        planned.pipeline
        | "Lanes" >> beam.Create(range(LANES), reshuffle=False)
        | "NumberShards" >> beam.FlatMap(lambda lane, job: _in_lane(lane, job.shards), staged)
        | beam.Reshuffle()
        | Step(WRITE, staged)
    )
    for stage in STAGES[STAGES.index(WRITE) + 1 :]:
        results = _handed_to(stage, results) | Step(stage, staged)
    return results


def _handed_to(stage: Stage, results: Any) -> Any:
    regroup = beam.combiners.ToList() if stage.gathers else beam.Reshuffle()
    return results | f"Before{stage.label}" >> regroup


def add_job(pipeline: Any, staged: StagedJob, execute: Execute | None = None) -> None:
    """Makes a staged job the whole of a pipeline that one of genobeam's runners will run."""
    # In a notebook this hook would start Interactive Beam, which loads scripts from other sites.
    no_hook = mock.patch("apache_beam.pipeline.alter_label_if_ipython", create=True)
    with _notebook_hook, no_hook:
        pipeline | "BuildDataset" >> beam.ptransform_fn(run_job)(staged, execute)


class Deal(beam.PTransform):
    """Spreads the numbers below `count` over the workers, once the side input `after` is whole.

    Each stage starts afresh from `Create`: after a step with one element, Beam's DaskRunner would
    keep all later work on one worker.
    """

    def __init__(self, count: int, after: Any = None) -> None:
        super().__init__()
        self._count, self._after = count, after

    def expand(self, start: Any) -> Any:
        lanes = start | "Lanes" >> beam.Create(range(min(self._count, LANES)), reshuffle=False)
        return (
            lanes | "Number" >> beam.FlatMap(_in_lane, self._count, self._after) | beam.Reshuffle()
        )


def _in_lane(lane: int, count: int, _after: object = None) -> Iterable[int]:
    """Returns the numbers below `count` that belong to one of the `LANES`."""
    return range(lane, count, LANES)


class Step(beam.ParDo):
    """Runs a stage's task on each element, and gives its result."""

    def __init__(self, stage: Stage, staged: Any, execute: Execute | None = None) -> None:
        super().__init__(_RunTask(stage, execute or _run_here), staged)
        self.label = stage.label


class _RunTask(beam.DoFn):
    def __init__(self, stage: Stage, execute: Execute) -> None:
        super().__init__()
        self._stage, self._execute = stage, execute

    def process(self, element: Any, staged: StagedJob) -> list[Any]:
        if (done := self._execute(self._stage, staged, element)) is None:
            return []
        for name, amount in done.counters.items():
            count(name, amount)
        return [done.result]


def _run_here(stage: Stage, staged: StagedJob, element: Any) -> Done:
    try:
        return run_task(stage, staged, element)
    except Exception as error:
        raise RuntimeError(pack_failure(error)) from None


def count(name: str, amount: int = 1) -> None:
    """Adds to one of genobeam's counters."""
    _counter(name).inc(amount)


_counter = functools.cache(functools.partial(Metrics.counter, "genobeam"))


def counters(result: Any) -> dict[str, int]:
    """Returns genobeam's counters from the result of a pipeline."""
    totals: Counter[str] = Counter()
    for counter in result.metrics().query()["counters"]:
        if (metric := counter.key.metric).namespace == "genobeam":
            # Beam gives None for a count of zero where a runner reports no attempts.
            totals[metric.name] += int(counter.result or 0)
    return dict(totals)


def pack_failure(error: Exception) -> str:
    """Returns text from which a task's error can be recovered, however a runner wraps it."""
    code = error.code if isinstance(error, GenobeamError) else None
    fields = [type(error).__name__, str(error), code, getattr(error, "__notes__", [])]
    return f"{error}\ngenobeam-failure:{base64.b64encode(json.dumps(fields).encode()).decode()}:"


def unpack_failure(text: str) -> Exception | None:
    """Returns the last error that `pack_failure` left in a runner's text, if there is one."""
    if not (found := _FAILURE.findall(text)):
        return None
    name, message, code, notes = json.loads(base64.b64decode(found[-1]))
    kind = getattr(errors, name, None)
    is_own = isinstance(kind, type) and issubclass(kind, GenobeamError)
    failure: Exception = getattr(errors, name)(message, code) if is_own else RuntimeError(message)
    for note in notes:
        failure.add_note(note)
    return failure
