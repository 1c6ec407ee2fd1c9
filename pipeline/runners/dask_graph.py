"""Runs a job's Beam graph on Dask, one transform at a time.

Beam's DaskRunner translates each transform, but would submit them all at once. Dask keeps a result
on the worker that made it, so a lost worker would cost all that it had done, and a side input
would be computed again by each task that reads it. Here every result comes straight back, since it
is only a number or a receipt. Each element of a `Step` is a task for the cluster, and the
bookkeeping between steps is done in this process.
"""

import asyncio
import pickle
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, Protocol

import apache_beam as beam
import dask.bag
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.pipeline import PipelineVisitor
from apache_beam.runners.dask import dask_runner, overrides, transform_evaluator
from apache_beam.transforms.sideinputs import SideInputMap
from distributed import KilledWorker, as_completed

from genobeam.errors import GenobeamError
from genobeam.jobs.events import unpack_failure
from genobeam.transforms.stages import Step

_POLL_SECONDS = 0.1
_GATHER_SECONDS = 60


class Follower(Protocol):
    def step_starts(self, label: str) -> None: ...

    def task_ends(self, element: Any, result: Any) -> None: ...

    def waiting(self) -> None:
        """Called often while tasks are out. It stops the job by raising."""


def run(client: Any, add_graph: Callable[[Any], None], follower: Follower) -> None:
    pipeline = beam.Pipeline(_Runner(client, follower), PipelineOptions([]))
    add_graph(pipeline)
    pipeline.run(test_runner_api=False)


def results(futures: list[Any], follower: Follower) -> Iterator[tuple[Any, Any]]:
    """Each future with its result, as it ends. The cluster then forgets it."""
    client = futures[0].client
    ending = as_completed(futures, client.loop)
    try:
        while not ending.is_empty():
            time.sleep(_POLL_SECONDS)
            follower.waiting()
            ended = ending.next_batch(block=False)
            try:
                values = client.sync(_gather, client, ended)
            except TimeoutError:
                ending.update(ended)
                continue
            except Exception as error:
                raise _failure(error) from None
            for future, value in zip(ended, values, strict=True):
                future.release()
                yield future, value
    finally:
        for future in futures:
            future.release()


async def _gather(client: Any, ended: list[Any]) -> Any:
    """One request for them all. Where a worker has just died, it would wait for another."""
    return await asyncio.wait_for(client.gather(ended, asynchronous=True), _GATHER_SECONDS)


class _Runner(dask_runner.DaskRunner):
    def __init__(self, client: Any, follower: Follower) -> None:
        super().__init__()
        self._visitor = _Evaluator(client, follower)

    def run_pipeline(self, pipeline: Any, options: Any) -> None:
        pipeline.replace_all(overrides.dask_overrides())
        pipeline.visit(self._visitor)


class _Evaluator(PipelineVisitor):
    def __init__(self, client: Any, follower: Follower) -> None:
        self._client, self._follower = client, follower
        self._made: dict[Any, list[Any]] = {}

    def visit_transform(self, node: Any) -> None:
        elements = self._made.get(node.inputs[0].producer) if node.inputs else None
        kind = type(node.transform)
        if kind in (overrides._Reshuffle, overrides._GroupAlsoByWindow):
            assert elements is not None
            self._made[node] = elements
        elif kind is Step:
            assert elements is not None
            self._made[node] = self._on_cluster(node, elements)
        else:
            whole = None if elements is None else dask.bag.from_sequence(elements, npartitions=1)
            self._made[node] = self._applied(node, whole).compute(scheduler="synchronous")

    def _on_cluster(self, node: Any, elements: list[Any]) -> list[Any]:
        """Beam's translation would do too, but costs twice as much for each task."""
        label = node.full_label.rpartition("/")[2]
        self._follower.step_starts(label)
        step = pickle.dumps((node.transform.fn, node.transform.args))
        futures = self._client.map(partial(_process, step), elements, key=label, pure=False)
        given = {future.key: element for future, element in zip(futures, elements, strict=True)}
        made = []
        for future, (result,) in results(futures, self._follower):
            self._follower.task_ends(given[future.key], result)
            made.append(result)
        return made

    def _applied(self, node: Any, bag: Any) -> Any:
        """Fails on a transform with no translation, which Beam would pass over in silence."""
        transform = node.transform
        if isinstance(transform, beam.ParDo):
            transform.raw_side_inputs = transform.args, transform.kwargs  # with their placeholders
        translation = transform_evaluator.TRANSLATIONS[type(transform)]
        side_inputs = [self._side_input(view) for view in node.side_inputs]
        with self._client.as_current():  # or a GroupByKey would go through temporary files
            return translation(node, {"npartitions": 1}).apply(bag, side_inputs)

    def _side_input(self, view: Any) -> Any:
        values = [
            transform_evaluator.get_windowed_value(value, view._window_mapping_fn)
            for value in self._made[view.pvalue.producer]
        ]
        return SideInputMap(type(view), view._view_options(), values)


def _process(step: bytes, element: Any) -> list[Any]:
    """Runs on a worker."""
    function, arguments = pickle.loads(step)
    return list(function.process(element, *arguments))


def _failure(error: Exception) -> Exception:
    if isinstance(error, KilledWorker):
        return GenobeamError(
            f"{error.allowed_failures + 1} workers died on the same task. They probably ran out "
            "of memory or time. Give each job more of both."
        )
    if isinstance(error, ImportError) or "during deserialization" in str(error):
        return GenobeamError(
            "Dask's scheduler and workers need the same versions of Python, Dask, Beam and "
            f"genobeam as this machine. Dask says: {error}"
        )
    if isinstance(error, CancelledError):
        return GenobeamError("Dask cancelled the job, or its scheduler was lost.")
    return unpack_failure(str(error)) or error
