"""Beam's FnApiRunner, with genobeam's worker processes and with its servers on loopback only.

This is the one module that leans on Beam's internals, which is why setup.py pins Beam's minor
version.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import apache_beam as beam
import grpc
from apache_beam.metrics.metric import MetricsFilter
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_fn_api_pb2
from apache_beam.runners.portability.fn_api_runner import fn_runner, worker_handlers

from genobeam.errors import GenobeamError
from genobeam.jobs.events import unpack_failure
from genobeam.jobs.job import Ticket
from genobeam.jobs.plan import Plan
from genobeam.pipeline.graph import add_job
from genobeam.pipeline.runners.pool import Pool
from genobeam.transforms.shards import NEEDS_TENSORFLOW

_POOL_URN = "genobeam:env:pool:v1"
_this_thread = threading.local()


def run(
    ticket: Ticket, plan: Plan, workers: int, pool: Pool | None, flags: list[str]
) -> dict[str, int]:
    """Runs the job to its end: in `pool`, or in threads of this process if there is none."""
    _this_thread.pool = pool
    options = PipelineOptions(
        flags, direct_num_workers=workers, direct_running_mode="multi_threading"
    )
    pipeline = beam.Pipeline(_Runner(), options)
    add_job(pipeline, ticket, plan)
    return counters(pipeline.runner.run_pipeline(pipeline, options))


def counters(result: Any) -> dict[str, int]:
    totals: dict[str, int] = {}
    for counter in result.metrics().query(MetricsFilter().with_namespace("genobeam"))["counters"]:
        name = counter.key.metric.name
        totals[name] = totals.get(name, 0) + counter.result
    return totals


class _Runner(fn_runner.FnApiRunner):
    def run_via_runner_api(self, pipeline_proto: Any, options: Any) -> Any:
        components = pipeline_proto.components
        for transform in components.transforms.values():
            if transform.environment_id:
                with_tensorflow = NEEDS_TENSORFLOW in transform.annotations and _this_thread.pool
                transform.environment_id = "tensorflow" if with_tensorflow else "plain"
        for strategy in components.windowing_strategies.values():
            strategy.environment_id = "plain"
        (original,) = components.environments
        for kind in ("plain", "tensorflow"):
            environment = components.environments[kind]
            environment.CopyFrom(components.environments[original])
            if _this_thread.pool:
                environment.urn, environment.payload = _POOL_URN, kind.encode()
            else:
                environment.urn, environment.payload = python_urns.EMBEDDED_PYTHON, b""
        del components.environments[original]
        return super().run_via_runner_api(pipeline_proto, options)


class _ThreadHandler(worker_handlers.EmbeddedWorkerHandler):
    """A worker in this process. Where a job fails, Beam would leave its other bundles running."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._busy, self._stopped = threading.Lock(), False

    def push(self, request: Any) -> Any:
        if not request.HasField("process_bundle"):
            return super().push(request)
        with self._busy:
            if self._stopped:
                raise GenobeamError("The job was stopped.")
            return super().push(request)

    def stop_worker(self) -> None:
        with self._busy:
            self._stopped = True
        super().stop_worker()


def _embedded_handler(*args: Any) -> Any:
    is_ours = hasattr(_this_thread, "pool")  # other pipelines in this process are left alone
    return (_ThreadHandler if is_ours else worker_handlers.EmbeddedWorkerHandler)(*args)


class _PoolHandler(worker_handlers.GrpcWorkerHandler):
    def __init__(self, kind: bytes, state: Any, provision_info: Any, server: Any) -> None:
        super().__init__(state, provision_info, server)
        self._kind, self._pool = kind.decode(), _this_thread.pool
        self.control_conn.set_input = _until_broken(self.control_conn.set_input)
        self.data_conn.set_inputs = _until_broken(self.data_conn.set_inputs)

    def host_from_worker(self) -> str:
        return "127.0.0.1"

    def start_worker(self) -> None:
        self._pool.connect(self._kind, self.control_address, self.worker_id, self._abort)

    def _abort(self, error: Exception) -> None:
        """Fails every request, later ones too: Beam would wait for ever for their answers."""
        connection, push = self.control_conn, self.control_conn.push
        failure = beam_fn_api_pb2.InstructionResponse(error=str(error))

        def refuse(request: Any) -> Any:
            if (future := push(request)) is not None:
                future.set(failure)
            return future

        connection.push = refuse
        for future in list(connection._futures_by_id.values()):
            future.set(failure)

    def stop_worker(self) -> None:
        """The pool stops its processes."""


def _until_broken(read: Callable[[Iterable[Any]], None]) -> Callable[[Iterable[Any]], None]:
    """Ends a dead worker's stream without Beam's tracebacks. The pool reports the death."""

    def messages(stream: Iterable[Any]) -> Iterator[Any]:
        with suppress(grpc.RpcError):
            yield from stream

    return lambda stream: read(messages(stream))


def _is_news(record: logging.LogRecord) -> bool:
    """A task's failure is raised to the caller, so Beam need not log it too."""
    return unpack_failure(str(record.msg)) is None


class _LoopbackGrpc:
    """The grpc module as Beam's worker handlers see it. They ask to listen on every interface."""

    def __getattr__(self, name: str) -> Any:
        return getattr(grpc, name)

    def server(self, *args: Any, **kwargs: Any) -> Any:
        server = grpc.server(*args, **kwargs)
        if getattr(_this_thread, "pool", None):  # other pipelines in this process are left alone
            listen = server.add_insecure_port
            server.add_insecure_port = lambda address: listen("127.0.0.1:0")
        return server


worker_handlers.WorkerHandler.register_environment(_POOL_URN, bytes)(_PoolHandler)
worker_handlers.WorkerHandler.register_environment(python_urns.EMBEDDED_PYTHON, None)(
    _embedded_handler
)
worker_handlers.grpc = _LoopbackGrpc()
logging.getLogger("apache_beam.runners.common").addFilter(_is_news)
