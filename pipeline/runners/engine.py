"""Beam's FnApiRunner, with genobeam's worker processes and with its servers on loopback only.

It leans on the runner's internals, so it is loaded only for the versions
in `host.KNOWN_BEAMS`. Importing it changes nothing in Beam.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import grpc
from apache_beam.portability.api import beam_fn_api_pb2
from apache_beam.runners.portability.fn_api_runner import fn_runner, worker_handlers
from apache_beam.utils.thread_pool_executor import UnboundedThreadPoolExecutor

from genobeam.errors import GenobeamError
from genobeam.pipeline.runners.pool import Pool
from genobeam.transforms.shards import NEEDS_TENSORFLOW


class AdaptedRunner(fn_runner.FnApiRunner):
    """Runs tasks in `pool`, or in threads of this process if there is none."""

    def __init__(self, pool: Pool | None) -> None:
        super().__init__()
        self._pool = pool

    def run_via_runner_api(self, pipeline_proto: Any, options: Any) -> Any:
        components = pipeline_proto.components
        (plain,) = components.environments
        components.environments["tensorflow"].CopyFrom(components.environments[plain])
        components.environments["tensorflow"].payload = b"tensorflow"  # or Beam merges the two
        for transform in components.transforms.values():
            if self._pool and NEEDS_TENSORFLOW in transform.annotations:
                transform.environment_id = "tensorflow"
        return super().run_via_runner_api(pipeline_proto, options)

    def run_stages(self, *stages: Any) -> Any:
        run = _seeing(super().run_stages, WorkerHandlerManager=partial(_Workers, self._pool))
        return run(self, *stages)


class _Workers(worker_handlers.WorkerHandlerManager):
    def __init__(self, pool: Pool | None, environments: Any, provision: Any) -> None:
        super().__init__(environments, provision)
        self._pool = pool
        self._grpc_server = pool and _LoopbackServer(self.state_servicer, provision, self)

    def get_worker_handlers(self, environment_id: str | None, num_workers: int) -> Any:
        kind = "tensorflow" if environment_id == "tensorflow" else "plain"
        handlers = self._cached_handlers[kind]
        given = self.state_servicer, self._job_provision_info
        while len(handlers) < num_workers:
            if self._pool is None:
                handlers.append(_ThreadHandler(None, *given, self))
            else:
                handlers.append(handler := _PoolHandler(*given, self._grpc_server))
                self._pool.connect(kind, handler.control_address, handler.worker_id, handler.abort)
        return handlers[:num_workers]


class _LoopbackServer(worker_handlers.GrpcServer):
    """Beam's own listens on every interface, and leaves its threads behind."""

    def __init__(self, *args: Any) -> None:
        self._threads = UnboundedThreadPoolExecutor()
        start = _seeing(super().__init__, grpc=SimpleNamespace(server=self._server))
        start(self, *args)

    def _server(self, _shared_threads: Any, **settings: Any) -> Any:
        server = grpc.server(self._threads, **settings)
        listen = server.add_insecure_port
        server.add_insecure_port = lambda address: listen("127.0.0.1:0")
        return server

    def close(self) -> None:
        super().close()
        self._threads.shutdown(wait=False)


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


class _PoolHandler(worker_handlers.GrpcWorkerHandler):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.control_conn.set_input = _until_broken(self.control_conn.set_input)
        self.data_conn.set_inputs = _until_broken(self.data_conn.set_inputs)

    def host_from_worker(self) -> str:
        return "127.0.0.1"

    def abort(self, error: Exception) -> None:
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


def _seeing(method: Any, **names: Any) -> FunctionType:
    """A copy of Beam's method for which some global names mean something else."""
    return FunctionType(method.__code__, method.__globals__ | names, closure=method.__closure__)


def _until_broken(read: Callable[[Iterable[Any]], None]) -> Callable[[Iterable[Any]], None]:
    """Ends a dead worker's stream without Beam's tracebacks. The pool reports the death."""

    def messages(stream: Iterable[Any]) -> Iterator[Any]:
        with suppress(grpc.RpcError):
            yield from stream

    return lambda stream: read(messages(stream))
