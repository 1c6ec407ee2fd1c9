"""What Beam's flags say about a cluster, and the flags that genobeam adds to them."""

import importlib.util
import math
import os
import re
import uuid
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from dataclasses import dataclass

from genobeam.errors import InputError, quote, suggest
from genobeam.pipeline.runners.runner import usable_cores
from genobeam.storage import object_store

_RUNNERS = ("dataflow", "flink", "portable", "prism", "spark")
_DEFAULT_WORKERS = 32
_MACHINE = "n2-standard-4"
_DISK_GB = 100
_FLINK_RETRIES = 3
_THIS_MACHINE = re.compile(r"(https?://)?(localhost|127\.0\.0\.1|\[::1\])(:\d+)?/?")
_FLINK_JOB_SERVER_FLAGS = (
    "checkpoint_timeout_millis",
    "checkpointing_interval",
    "checkpointing_mode",
    "execution_mode_for_batch",
    "execution_retry_delay",
    "flink_conf_dir",
    "latency_tracking_interval",
    "max_bundle_size",
    "max_bundle_time_mills",
    "min_pause_between_checkpoints",
    "number_of_execution_retries",
    "state_backend",
    "state_backend_storage_path",
)
_FLINK_JOB_SERVER_SWITCHES = ("disable_metrics", "faster_copy", "object_reuse")
_RUNNER_OF_OPTIONS = {
    "GoogleCloudOptions": "DataflowRunner",
    "WorkerOptions": "DataflowRunner",
    "FlinkRunnerOptions": "FlinkRunner",
    "JobServerOptions": "FlinkRunner",
    "SparkRunnerOptions": "SparkRunner",
    "PrismRunnerOptions": "PrismRunner",
    "PortableOptions": "PortableRunner",
}
_ALSO_LOCAL = (
    "--job_name",
    "--default_sdk_harness_log_level",
    "--sdk_harness_log_level_overrides",
    "--max_cache_memory_usage_mb",
    "--element_processing_timeout_minutes",
)


def add_job_server_flags(parser: ArgumentParser) -> None:
    """Python's Beam learns these from Flink's job server, and only as it submits a job."""
    for name in _FLINK_JOB_SERVER_FLAGS:
        parser.add_argument(f"--{name}")
    for name in _FLINK_JOB_SERVER_SWITCHES:
        parser.add_argument(f"--{name}", action="store_true")


def refuse_cluster_flags(flags: Iterable[str]) -> None:
    """For a command with no --runner, which would otherwise run here when meant for a cluster."""
    from apache_beam.options.pipeline_options import PipelineOptions, _BeamArgumentParser

    names = (*_FLINK_JOB_SERVER_FLAGS, *_FLINK_JOB_SERVER_SWITCHES)
    runners = {f"--{name}": "FlinkRunner" for name in names}
    for options in PipelineOptions.__subclasses__():
        if runner := _RUNNER_OF_OPTIONS.get(options.__name__):
            parser = _BeamArgumentParser(add_help=False)
            options._add_argparse_args(parser)
            runners |= dict.fromkeys(parser._option_string_actions, runner)
    for flag in flags:
        name = flag.partition("=")[0]
        if name in runners and name not in _ALSO_LOCAL:
            raise InputError(
                f"{name} is for a cluster, but no runner is named. Add --runner {runners[name]} "
                "or another runner, or leave the flag out to run on this machine."
            )


@dataclass(frozen=True)
class Cluster:
    name: str
    """The runner's, in lower case and without `runner`."""
    flags: Namespace
    asked_workers: int | None

    def __post_init__(self) -> None:
        flags = self.flags
        if self.name not in _RUNNERS and "." not in flags.runner:
            names = [f"{name.title()}Runner" for name in ("direct", *_RUNNERS)]
            near = suggest(flags.runner, names) or f" Use one of {', '.join(names)}."
            raise InputError(f"There is no runner {quote(flags.runner)}.{near}")
        if self.name == "portable" and not flags.job_endpoint:
            raise InputError("PortableRunner needs --job_endpoint, the job service's host:port.")
        if self.name == "dataflow":
            self._check_dataflow()
        if self.flink_master and self.has_stock_image:
            self._check_artifacts()

    @property
    def workers_are_here(self) -> bool:
        """They end with this process, and see its disks."""
        kind = self._environment
        return kind == "LOOPBACK" or (kind == "PROCESS" and self._is_embedded)

    @property
    def has_stock_image(self) -> bool:
        """The workers start from Beam's image, which lacks genobeam."""
        flags = self.flags
        own_image = flags.sdk_container_image or flags.environment_config
        own_image = own_image or "docker_container_image" in str(flags.environment_options)
        return self._environment == "DOCKER" and not own_image

    @property
    def flink_master(self) -> str | None:
        """The address of a Flink cluster that the job goes to."""
        master = self.flags.flink_master.strip()
        is_remote = self.name == "flink" and master not in ("[auto]", "[local]")
        return master if is_remote and self.submits else None

    @property
    def is_dry_run(self) -> bool:
        return bool(self.flags.dry_run)

    @property
    def submits(self) -> bool:
        flags = self.flags
        return not (self.is_dry_run or flags.template_location or flags.output_executable_path)

    @property
    def workers(self) -> int:
        """About how many tasks run at once."""
        flags = self.flags
        if self.name == "dataflow" and (machines := flags.num_workers or flags.max_num_workers):
            return int(machines) * self._cores
        if flags.parallelism > 0:
            return int(flags.parallelism)
        return self.asked_workers or (usable_cores() if self.workers_are_here else _DEFAULT_WORKERS)

    def job_name(self, fingerprint: str) -> str:
        return str(self.flags.job_name or f"genobeam-{fingerprint[:12]}-{uuid.uuid4().hex[:6]}")

    def defaults(self, tasks: int, slots: int = 0) -> list[str]:
        """Flags to go before the user's. A runner cannot tell how much work a task number is.

        Args:
            tasks: How many the largest stage has.
            slots: How many Flink can run at once, if that is known.
        """
        flags = self.flags
        added = ["--no_save_main_session"]  # it would ship a calling script's variables
        added += ["--experiments=disable_logging_submission_environment"]  # a slow `pip freeze`
        if self.name == "dataflow":
            machines = math.ceil(min(self.workers, tasks) / self._cores)
            added += [f"--num_workers={machines}", f"--disk_size_gb={_DISK_GB}"]
            if "enable_prime" not in str([flags.dataflow_service_options, flags.experiments]):
                added += [f"--machine_type={_MACHINE}"]
                if not flags.max_num_workers:
                    added += ["--autoscaling_algorithm=NONE"]
            return added
        if self._environment == "DOCKER" and flags.sdk_container_image:
            added += [f"--environment_config={flags.sdk_container_image}"]  # only this one is read
        if self.name in ("flink", "spark"):
            added += ["--sdk_worker_parallelism=0"]  # a process for each core, not one a machine
        if self.name == "flink":
            # Flink 2 runs every portable job in streaming mode, and cannot be told otherwise. It
            # then needs all its slots at once, and by default does not restart a job that fails.
            parallelism = min(self.asked_workers or slots or self.workers, tasks)
            added += [f"--parallelism={parallelism}"]
            added += [f"--number_of_execution_retries={_FLINK_RETRIES}"]
        elif self.name == "portable" and self.asked_workers:
            added += [f"--parallelism={self.asked_workers}"]
        return added

    def unshared_settings(self, paths: Iterable[str]) -> str | None:
        """A notice, where S3 is set up by variables that the workers' containers will lack."""
        names = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ACCESS_KEY_ID", "AWS_PROFILE")
        found = [name for name in names if os.environ.get(name)]
        uses_s3 = any(path.startswith("s3://") for path in paths)
        if not (found and uses_s3 and self._environment == "DOCKER"):
            return None
        advice = "Give their machines a role, or build the settings into your image"
        if self.name != "dataflow":
            advice += ", or use --environment_type EXTERNAL or PROCESS"
        return f"Workers in Docker do not get {' or '.join(found)} from here. {advice}."

    @property
    def _is_embedded(self) -> bool:
        flags = self.flags
        if flags.job_endpoint or flags.output_executable_path:
            return False
        return (
            self.name == "prism"
            or (self.name == "flink" and flags.flink_master in ("[auto]", "[local]"))
            or (self.name == "spark" and flags.spark_master_url.startswith("local"))
        )

    @property
    def _environment(self) -> str:
        if self.name == "dataflow":
            return "DOCKER"
        return str(self.flags.environment_type or ("LOOPBACK" if self._is_embedded else "DOCKER"))

    @property
    def _cores(self) -> int:
        """Of one Dataflow machine, as its type's name tells."""
        found = re.search(r"-(\d+)", self.flags.machine_type or _MACHINE)
        return max(int(found[1]), 1) if found else 1

    def _check_artifacts(self) -> None:
        """TaskManagers open staged files at the job server's own paths."""
        flags = self.flags
        has_a_way = flags.artifacts_dir or flags.flink_submit_uber_jar or flags.job_endpoint
        if not (has_a_way or _THIS_MACHINE.fullmatch(flags.flink_master)):
            raise InputError(
                "Flink's workers could not fetch genobeam from this machine. Name an image that "
                "has it with --sdk_container_image, or a folder that this machine and every "
                "TaskManager can reach with --artifacts_dir."
            )

    def _check_dataflow(self) -> None:
        object_store.require("gs", "DataflowRunner needs")
        if importlib.util.find_spec("google.cloud.dataflow") is None:
            raise object_store.missing_extra("DataflowRunner needs", "gcp")
        needed = ("project", "region", "temp_location")
        if missing := [f"--{name}" for name in needed if not getattr(self.flags, name)]:
            raise InputError(f"DataflowRunner needs {' and '.join(missing)}.")
        if not self.flags.temp_location.startswith("gs://"):
            raise InputError("Dataflow's --temp_location must be a gs:// folder.")
