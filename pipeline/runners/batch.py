"""Runs a job on a Dask cluster of its own, whose workers are jobs of a batch scheduler."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import distributed

from genobeam import storage
from genobeam.errors import InputError, counted
from genobeam.jobs.job import Ticket
from genobeam.jobs.plan import Plan
from genobeam.options.job import JobOptions
from genobeam.pipeline.runners import batch_script
from genobeam.pipeline.runners.batch_jobs import Jobs
from genobeam.pipeline.runners.dask_cluster import DaskCluster

_DEATHS_A_TASK = 5
_PREFIX = "genobeam-cluster-"


class BatchCluster(DaskCluster):
    def __init__(self, config: JobOptions, kind: str) -> None:
        super().__init__(config)
        self._kind, self._options = kind, batch_script.parse(kind, config.cluster_option)

    def warm_up(self) -> None:
        scheduler = batch_script.SCHEDULERS[self._kind]
        commands = scheduler.job.submit_command, scheduler.listing, scheduler.job.cancel_command
        programs = [command.split()[0] for command in commands]
        if missing := [program for program in programs if not shutil.which(program)]:
            raise InputError(
                f"--cluster {self._kind} needs {missing[0]}, which is not on the PATH. "
                f"Run this on a machine that can submit to {scheduler.title}."
            )

    def state(self) -> str:
        return self._jobs.state()

    @contextmanager
    def _client(self, ticket: Ticket, plan: Plan) -> Iterator[Any]:
        workers = min(self.workers, max(ticket.shards, ticket.bin_tasks))
        script = batch_script.Script(self._kind, self._options, plan, workers)
        with ExitStack() as stack:
            folder = Path(stack.enter_context(self._private_folder(ticket)))
            security = distributed.Security.temporary()
            keys = (
                _keep_secret(folder / "certificate.pem", security.tls_worker_cert),
                _keep_secret(folder / "key.pem", security.tls_worker_key),
            )
            cluster = stack.enter_context(self._scheduler(security, script.setting("interface")))
            address = cluster.scheduler.contact_address or cluster.scheduler_address
            self._jobs = Jobs(
                script,
                lambda name, log: script.text(address, name, keys, log),
                self._log_folder() or folder,
                self.tell,
            )
            cluster.scheduler.add_plugin(_Arrivals(self._jobs.connected))
            client = distributed.Client(cluster, security=security, set_as_default=False)
            stack.callback(client.close)
            stack.enter_context(closing(self._jobs))
            self.tell(
                f"Asking {script.scheduler.title} for {counted(script.jobs, 'job')}, each with "
                f"{counted(script.cores, 'core')} and {script.memory} of memory."
            )
            self._jobs.start()
            yield client

    def _private_folder(self, ticket: Ticket) -> tempfile.TemporaryDirectory[str]:
        """For the keys and the logs. Only its owner can enter it, and every node must see it."""
        shared = "~" if storage.is_remote(ticket.output.folder) else ticket.output.work()
        parent = Path(self._options.get("shared_temp_directory", shared)).expanduser().absolute()
        for stale in Path(ticket.output.work()).glob(f"{_PREFIX}*"):  # of a run that was killed
            shutil.rmtree(stale, ignore_errors=True)
        return tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True)

    def _log_folder(self) -> Path | None:
        if "log_directory" not in self._options:
            return None
        parent = Path(self._options["log_directory"]).expanduser().absolute()
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="genobeam-", dir=parent))

    def _scheduler(self, security: Any, interface: str | None) -> Any:
        options: dict[str, Any] = {"allowed_failures": _DEATHS_A_TASK - 1}
        options |= self._options.get("scheduler_options", {})
        if "host" not in options:
            options.setdefault("interface", interface)
        if "dashboard_address" in self._options:
            options["dashboard_address"] = self._options["dashboard_address"]
        kind = distributed.Scheduler if "dashboard_address" in options else _SchedulerWithoutPages
        spec = {"cls": kind, "options": options | {"security": security, "protocol": "tls"}}
        try:
            return distributed.SpecCluster(
                scheduler=spec, security=security, silence_logs=logging.ERROR
            )
        except RuntimeError as error:
            raise InputError(f"Check --cluster-option. Dask says: {error}") from None


class _SchedulerWithoutPages(distributed.Scheduler):
    """Even with no dashboard, Dask serves its logs and tasks to anyone."""

    def start_http_server(self, *_: Any, **__: Any) -> None:
        super().start_http_server([], "127.0.0.1:0")
        self.http_server.stop()


class _Arrivals(distributed.SchedulerPlugin):
    def __init__(self, listener: Callable[[str], None]) -> None:
        self._listener = listener

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._listener(str(scheduler.workers[worker].name))


def _keep_secret(path: Path, content: str) -> str:
    path.touch(0o600)
    path.write_text(content)
    return str(path)
