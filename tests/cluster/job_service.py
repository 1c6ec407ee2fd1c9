"""Beam's portable job service with two worker processes, all confined to loopback.

As a script: `service PORT POOL_PORT WORKER_PORT...`, or `worker PORT`. The workers outlive a job,
so that they import TensorFlow once.
"""

import contextlib
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor


class JobService:
    def __init__(self, folder):
        from cluster import servers

        self._servers, self._folder, self._stack = servers, folder, contextlib.ExitStack()
        self._port, self._pool, *self._worker_ports = (servers.free_port() for _ in range(4))
        self.caches = [folder / "cache-0", folder / "cache-1"]
        self.workers = [None, None]
        self.endpoint, self.pool = f"{servers.HOST}:{self._port}", f"{servers.HOST}:{self._pool}"
        self.flags = [
            "--runner=PortableRunner",
            f"--job_endpoint={self.endpoint}",
            "--environment_type=EXTERNAL",
            f"--environment_config={self.pool}",
        ]

    def start(self):
        with ThreadPoolExecutor() as threads:
            workers = threads.map(self.start_worker, range(2))
            self._start({}, "service", self._port, self._pool, *self._worker_ports)
            list(workers)

    def start_worker(self, number):
        cache = {"GENOBEAM_CACHE": str(self.caches[number])}
        self.workers[number] = self._start(cache, "worker", self._worker_ports[number])

    def close(self):
        self._stack.close()

    def _start(self, env, role, *ports):
        command = [sys.executable, __file__, role, *map(str, ports)]
        env = env | {"TMPDIR": str(self._folder)}
        return self._stack.enter_context(self._servers.process(command, ports[0], env))


def confine_to_loopback():
    """Beam's servers ask for every interface."""
    import grpc

    make = grpc.server

    def server(*args, **kwargs):
        made = make(*args, **kwargs)
        listen = made.add_insecure_port
        made.add_insecure_port = lambda address: listen(f"127.0.0.1:{address.rpartition(':')[2]}")
        return made

    grpc.server = server


def _service(port, pool_port, *worker_ports):
    import grpc
    from apache_beam.portability.api import beam_fn_api_pb2_grpc as api
    from apache_beam.runners.portability.fn_api_runner import fn_runner
    from apache_beam.runners.portability.local_job_service import LocalJobServicer

    class Runner(fn_runner.FnApiRunner):
        """The service uses one worker, whatever the flags say."""

        def __init__(self, **settings):
            super().__init__(**settings)
            self._num_workers = len(worker_ports)

    fn_runner.FnApiRunner = Runner

    turns, owners = itertools.cycle(worker_ports), {}

    def forward(method, request):
        with grpc.insecure_channel(f"127.0.0.1:{owners[request.worker_id]}") as channel:
            return getattr(api.BeamFnExternalWorkerPoolStub(channel), method)(request)

    class TakeTurns(api.BeamFnExternalWorkerPoolServicer):
        def StartWorker(self, request, context):
            owners[request.worker_id] = next(turns)
            return forward("StartWorker", request)

        def StopWorker(self, request, context):
            return forward("StopWorker", request)

    pool = grpc.server(ThreadPoolExecutor(4))
    api.add_BeamFnExternalWorkerPoolServicer_to_server(TakeTurns(), pool)
    pool.add_insecure_port(f"127.0.0.1:{pool_port}")
    pool.start()
    service = LocalJobServicer()
    service.start_grpc_server(port)
    return pool, service


def _worker(port):
    from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer

    return BeamFnExternalWorkerPoolServicer.start(port=port, data_buffer_time_limit_ms=0)


if __name__ == "__main__":
    confine_to_loopback()
    _kept = {"service": _service, "worker": _worker}[sys.argv[1]](*map(int, sys.argv[2:]))
    threading.Event().wait()
