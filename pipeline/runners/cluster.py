"""Submits a job to Dataflow, Flink or another of Beam's runners, and follows it."""

import logging
import tempfile
import threading
import time
from argparse import Namespace
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from typing import Any

from genobeam.dataset.lock import Lease
from genobeam.errors import GenobeamError, InputError
from genobeam.jobs import events, job
from genobeam.jobs.plan import Plan
from genobeam.options.job import JobOptions
from genobeam.pipeline.runners import host, staging
from genobeam.pipeline.runners.cluster_flags import Cluster
from genobeam.pipeline.runners.cluster_progress import Progress
from genobeam.pipeline.runners.flink import FlinkJob
from genobeam.pipeline.runners.runner import Advance, Runner, counters, refuse_local_paths
from genobeam.storage.object_store import without_secrets

_POLL_SECONDS = (0.2, 10.0)
_CANCEL_SECONDS = 20
_log = logging.getLogger("genobeam")


class ClusterRunner(Runner):
    def __init__(self, config: JobOptions, name: str, flags: list[str], known: Namespace) -> None:
        self._config, self._flags = config, flags
        self._cluster = cluster = Cluster(name, known, config.workers)
        self.on_cluster, self.workers = not cluster.workers_are_here, cluster.workers
        self.left_as = "submitted" if cluster.submits else "prepared"
        self._paths = [path for path in (config.out, config.scratch) if path]
        self._template_lease: Lease | None = None
        self._stops = ExitStack()
        self._flink: FlinkJob | None = None
        if not config.wait and not self.on_cluster:
            raise InputError("--no-wait needs a cluster: these workers end with the command.")

    def check_paths(self, inputs: list[str]) -> None:
        self._paths += inputs
        if self.on_cluster and not self._config.shared_paths:
            refuse_local_paths(self._paths)
        self.notice = self._cluster.unshared_settings(self._paths)

    def run(self, ticket: job.Ticket, plan: Plan, advance: Advance) -> dict[str, int] | None:
        progress = Progress(ticket.output, plan, advance)
        self._stops.enter_context(host.beam_kept)
        result = self._submit(ticket, plan)
        if self._cluster.is_dry_run:
            return None
        self.job_is_live = True
        if not self._cluster.submits:
            self._template_lease = ticket.lease
            return None
        try:
            self.job_id = self._accepted_as(result)
            if self.job_id and not self._config.wait:
                return None
            self._follow(result, progress)
        except KeyboardInterrupt:
            self.job_is_live = False  # should the cancel fail, the job stops for want of its lease
            for holder in filter(None, (self._flink, result)):
                wait([_in_background(holder.cancel)], _CANCEL_SECONDS)
            raise
        return _counters(result)

    def close(self) -> None:
        self._stops.close()
        if self._template_lease is not None:
            self._template_lease.suspend()

    def _submit(self, ticket: job.Ticket, plan: Plan) -> Any:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions

        from genobeam.pipeline.runners.job_server import tether
        from genobeam.transforms.build import BuildDataset

        store, cluster = plan.source.store, self._cluster
        tasks = max(len(plan.shards), len(store.tasks) if store else 0)
        name, slots = cluster.job_name(ticket.fingerprint), 0
        if cluster.flink_master:
            self._flink = FlinkJob(cluster.flink_master, name)
            with suppress(OSError):
                slots = self._flink.slots()
        with tempfile.TemporaryDirectory(prefix="genobeam-") as folder:
            flags = [f"--job_name={name}", *cluster.defaults(tasks, slots)]
            if cluster.has_stock_image:
                flags += staging.stage(folder, self._paths)
            try:
                # The user's flags come last, so that they win.
                pipeline = beam.Pipeline(options=PipelineOptions([*flags, *self._flags]))
                tether(pipeline.runner, self._stops)
                pipeline | BuildDataset(ticket)
                return pipeline.run()
            except Exception as error:
                raise _failure("The job could not be submitted", error) from None

    def _accepted_as(self, result: Any) -> str | None:
        """The job's id, once the job can go on without this process. None if it never could.

        Flink's job server answers before it has submitted anything, and may end when we do.
        """
        if self._flink is None:
            if hasattr(result, "job_id"):  # Dataflow
                return str(result.job_id())
            return str(getattr(result, "_job_id", "unknown"))
        with suppress(OSError):
            while not (found := self._flink.find()) and _is_running(result):
                time.sleep(_POLL_SECONDS[0])
            return found
        return None

    def _follow(self, result: Any, progress: Progress) -> None:
        end, pause = _in_background(result.wait_until_finish), _POLL_SECONDS[0]
        while not end.done():
            progress.poll()
            wait([end], pause)
            pause = min(pause * 1.1, _POLL_SECONDS[1])
        error = end.exception()
        if error is not None and _is_running(result) is not False:
            raise _failure("Contact with the job was lost. It may still finish", error)
        self.job_is_live = False
        if error is not None:
            raise _failure("The job failed", error)
        if end.result() != "DONE":
            raise GenobeamError(f"The job ended as {end.result()}.")
        progress.finish()


def _in_background(action: Any) -> Future[Any]:
    """In a thread that cannot keep the process from ending."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def _is_running(result: Any) -> bool | None:
    """None where the runner does not answer."""
    with suppress(Exception):
        return result.state not in ("DONE", "FAILED", "CANCELLED", "UPDATED", "DRAINED")
    return None


def _counters(result: Any) -> dict[str, int]:
    try:
        return counters(result)
    except Exception as error:  # the dataset is finished, with or without them
        _log.warning("The runner gave no counters: %s", without_secrets(str(error)))
        return {}


def _failure(what: str, error: BaseException) -> Exception:
    """A task's own error if the runner's text holds one, else the runner's last words."""
    text = without_secrets(str(error))
    if unpacked := events.unpack_failure(text):
        return unpacked
    if callable(details := getattr(error, "details", None)):  # gRPC
        summary = without_secrets(str(details()))
    elif type(error).__name__ == "FutureTimeoutError":
        summary = "the job service does not answer. Check --job_endpoint"
    else:
        lines = [line for line in text.splitlines() if line.strip() and not line[0].isspace()]
        summary = " ".join(lines[-2:]) or type(error).__name__
    failure = GenobeamError(f"{what}: {summary[-600:].rstrip('.')}.")
    failure.add_note(text)
    return failure
