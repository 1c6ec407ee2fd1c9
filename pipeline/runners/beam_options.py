"""Beam's own flags: which runner they name, which are refused, and what genobeam adds to them."""

import math
import os
import re
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from functools import cache
from typing import Any, NoReturn, cast

from genobeam import imports
from genobeam.errors import InputError, quote, suggest
from genobeam.pipeline.runners import CLUSTER_WORKERS, root_logger_kept, usable_cores

_LOCAL_RUNNERS = ("direct", "fnapi", "switchingdirect", "bundlebaseddirect")
_RUNNERS = ("dataflow", "flink", "portable", "prism", "spark")
_MACHINE = "n2-standard-4"
_DISK_GB = 100
_FLINK_RETRIES = 3
_THIS_MACHINE = re.compile(r"(https?://)?(localhost|127\.0\.0\.1|\[::1\])(:\d+)?/?")
_DASK_FLAGS = {  # as Beam's DaskRunner names them
    "--dask_client_address": str,
    "--dask_scheduler_file": str,
    "--dask_client_name": str,
    "--dask_connection_timeout": int,
    "--dask_connection_limit": int,
}
_FLINK_JOB_SERVER_FLAGS = (  # Python's Beam learns these only as it submits a job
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
_UNSET = {"direct_num_workers": None, "direct_running_mode": None}
"""Beam's defaults for these would mean one core, so they count only where they are given."""
_OTHER_WORDS = {
    "--targets": ("--tracks", "--track", "--bigwig", "--bigwigs"),
    "--fasta": ("--genome", "--reference"),
    "--intervals": ("--bed", "--peaks"),
    "--workers": ("--threads", "--jobs"),
}
_STORE_FLAGS = ("--s3_", "--aws_", "--azure_", "--blob_service_", "--hdfs_")
_S3_VARIABLES = {
    "--s3_access_key_id": "AWS_ACCESS_KEY_ID",
    "--s3_secret_access_key": "AWS_SECRET_ACCESS_KEY",
    "--s3_session_token": "AWS_SESSION_TOKEN",
    "--s3_endpoint_url": "AWS_ENDPOINT_URL",
    "--s3_disable_ssl": "AWS_ENDPOINT_URL",
    "--s3_region_name": "AWS_DEFAULT_REGION",
    "--s3_verify": "AWS_CA_BUNDLE",
}


def parse(flags: Sequence[str]) -> tuple[str, Namespace]:
    """Checks Beam's flags, and returns the runner's name with the value of every option.

    The name is in lower case and lacks "runner". Any runner for this machine is "direct".
    """
    if not flags:
        return "direct", Namespace(**_UNSET)
    given = _given_once(flags)
    options, left_over = _parser().parse_known_args(flags, Namespace(**_UNSET))
    if left_over:  # its text is not shown, since it may be a secret that lost its flag
        raise InputError("Among Beam's flags there is a value that follows no flag.")
    name = (options.runner or "direct").rpartition(".")[2].lower().removesuffix("runner")
    if options.dry_run == "":  # Beam would take it for false, and submit
        raise InputError("--dry_run takes a value. Write --dry_run=true.")
    if name != "dataflow" and (options.dry_run or options.template_location):
        raise InputError(
            "--dry_run and --template_location are for DataflowRunner. "
            "'genobeam plan' checks a build without running it."
        )
    for flag in given:
        if options.runner is None and (runner := _runner_of(flag)):
            raise InputError(
                f"{flag} is for a cluster, but no runner is named. Add --runner {runner} "
                "or another runner, or leave the flag out to run on this machine."
            )
        if name != "dask" and flag in _DASK_FLAGS:
            raise InputError(f"{flag} has no effect without --runner DaskRunner.")
        if name == "dask" and flag not in ("--runner", *_DASK_FLAGS):
            raise InputError(f"{flag} has no effect with --runner DaskRunner.")
    return "direct" if name in _LOCAL_RUNNERS else name, options


def takes_value(flag: str, own_flags: Collection[str] = ()) -> bool:
    """Returns whether one of Beam's flags takes a value. Refuses an unknown or useless flag."""
    if flag in ("--dask_partition_size", "--dask_npartitions"):
        raise InputError(f"{flag} has no effect: each of genobeam's tasks is one task for Dask.")
    if flag not in _actions():
        # Beam has hundreds of flags, so one of those is suggested only for a near miss.
        near = suggest(flag, [*own_flags, *get_close_matches(flag[:100], _actions(), 1, 0.85)])
        for meant, other_words in _OTHER_WORDS.items():
            if flag in other_words and meant in own_flags:
                near = f" Did you mean {meant}?"
        raise InputError(f"Neither genobeam nor Beam has a flag {quote(flag)}.{near}")
    if flag.startswith(_STORE_FLAGS):  # Beam would also copy it into logs and the job request
        variable = _S3_VARIABLES.get(flag.replace("--aws_", "--s3_"))
        way_out = f" Set {variable} here and on the workers." if variable else ""
        raise InputError(
            f"{flag} has no effect: genobeam does not use Beam's file systems.{way_out}"
        )
    return _actions()[flag].nargs != 0


def _given_once(words: Sequence[str]) -> list[str]:
    """Returns the flags among the words. Refuses a value that a later one would replace.

    A template's launcher may repeat a value, and some flags gather theirs into a list.
    """
    read = _parser().parse_known_args
    given: dict[str, list[str]] = {}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word.startswith("--"):
            flag, equals, _ = word.partition("=")
            new = [word, following] if takes_value(flag) and not equals else [word]
            earlier, given[flag] = given.get(flag), new
            if earlier and read(earlier) != read(new) == read(earlier + new):
                raise InputError(f"{flag} is given twice, and takes one value.")
    return list(given)


@cache
def _parser() -> ArgumentParser:
    """Returns the parser that `PipelineOptions` makes, with the flags of Dask and Flink added."""
    parsers: list[Any] = []
    with root_logger_kept():
        from apache_beam.options.pipeline_options import PipelineOptions

        PipelineOptions([]).get_all_options(add_extra_args_fn=parsers.append)
    parsers[0].error = _refuse
    # Once its DaskRunner has been imported, Beam has Dask's flags too, but stores them otherwise.
    add = parsers[0].add_argument_group(conflict_handler="resolve").add_argument
    for flag, kind in _DASK_FLAGS.items():
        add(flag, type=kind)
    for name in _FLINK_JOB_SERVER_FLAGS:
        add(f"--{name}")
    for name in _FLINK_JOB_SERVER_SWITCHES:
        add(f"--{name}", action="store_true")
    return cast(ArgumentParser, parsers[0])


def _actions() -> dict[str, Action]:
    return _parser()._option_string_actions


def _refuse(message: str) -> NoReturn:
    raise InputError(f"{message[0].upper()}{message[1:]}.")


def _runner_of(flag: str) -> str | None:
    """Returns the runner that a flag is meant for, unless it also serves on this machine."""
    from apache_beam.options import pipeline_options

    if flag[2:] in (*_FLINK_JOB_SERVER_FLAGS, *_FLINK_JOB_SERVER_SWITCHES):
        return "FlinkRunner"
    with root_logger_kept():
        for group, runner in _RUNNER_OF_OPTIONS.items():
            names = dir(getattr(pipeline_options, group)([]))
            if _actions()[flag].dest in names and flag not in _ALSO_LOCAL:
                return runner
    return None


class Cluster:
    """What the flags say about one of Beam's runners, and the flags that genobeam adds.

    Attributes:
        submits: Whether the job is run, and not only checked or saved for later.
        workers_are_here: Whether the workers end with this process, and see its disks.
        has_stock_image: Whether the workers start from Beam's image, which lacks genobeam.
        flink_master: The address of the Flink cluster that the job goes to, if it goes to one.
        workers: About how many tasks run at once.
    """

    def __init__(self, name: str, flags: Namespace, asked_workers: int | None) -> None:
        """Takes what `parse` gives, and --workers. Refuses flags with which no job could run."""
        self.name, self.flags, self._asked_workers = name, flags, asked_workers
        master = flags.flink_master.strip()
        is_own_flink = master in ("[auto]", "[local]")
        is_embedded = not (flags.job_endpoint or flags.output_executable_path) and (
            name == "prism"
            or (name == "flink" and is_own_flink)
            or (name == "spark" and flags.spark_master_url.startswith("local"))
        )
        environment = flags.environment_type or ("LOOPBACK" if is_embedded else "DOCKER")
        if name == "dataflow":
            environment = "DOCKER"
        self._in_docker = environment == "DOCKER"
        own_image = flags.sdk_container_image or flags.environment_config
        own_image = own_image or "docker_container_image" in str(flags.environment_options)
        cores = re.search(r"-(\d+)", flags.machine_type or _MACHINE)
        self._machine_cores = max(int(cores[1]), 1) if cores else 1

        self.submits = not (
            flags.dry_run or flags.template_location or flags.output_executable_path
        )
        self.workers_are_here = environment == "LOOPBACK" or (
            environment == "PROCESS" and is_embedded
        )
        self.has_stock_image = self._in_docker and not own_image
        self.flink_master = (
            master if name == "flink" and self.submits and not is_own_flink else None
        )
        self.workers = asked_workers or (
            usable_cores() if self.workers_are_here else CLUSTER_WORKERS
        )
        if name == "dataflow" and (machines := flags.num_workers or flags.max_num_workers):
            self.workers = machines * self._machine_cores
        elif flags.parallelism > 0:
            self.workers = flags.parallelism
        self._check()

    def defaults(self, tasks: int, slots: int = 0) -> list[str]:
        """Returns flags to go before the user's, since a runner cannot size a task from its number.

        Args:
            tasks: How many the largest stage has.
            slots: How many Flink can run at once, if that is known.
        """
        flags = self.flags
        added = ["--no_save_main_session"]  # it would ship a calling script's variables
        added += ["--experiments=disable_logging_submission_environment"]  # a slow `pip freeze`
        if self.name == "dataflow":
            machines = math.ceil(min(self.workers, tasks) / self._machine_cores)
            added += [f"--num_workers={machines}", f"--disk_size_gb={_DISK_GB}"]
            if "enable_prime" not in str([flags.dataflow_service_options, flags.experiments]):
                added += [f"--machine_type={_MACHINE}"]
                if not flags.max_num_workers:
                    added += ["--autoscaling_algorithm=NONE"]
            return added
        if self._in_docker and flags.sdk_container_image:
            added += [f"--environment_config={flags.sdk_container_image}"]  # only this one is read
        if self.name in ("flink", "spark"):
            added += ["--sdk_worker_parallelism=0"]  # a process for each core, not one a machine
        if self.name == "flink":
            # Flink 2 runs every portable job in streaming mode, and cannot be told otherwise. It
            # then needs all its slots at once, and by default does not restart a job that fails.
            parallelism = min(self._asked_workers or slots or self.workers, tasks)
            added += [f"--parallelism={parallelism}"]
            added += [f"--number_of_execution_retries={_FLINK_RETRIES}"]
        elif self.name == "portable" and self._asked_workers:
            added += [f"--parallelism={self._asked_workers}"]
        return added

    def unshared_settings(self, paths: Iterable[str]) -> str | None:
        """Returns a notice if S3 is set up by variables that the workers' containers will lack."""
        names = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ACCESS_KEY_ID", "AWS_PROFILE")
        found = [name for name in names if os.environ.get(name)]
        uses_s3 = any(path.startswith("s3://") for path in paths)
        if not (found and uses_s3 and self._in_docker):
            return None
        advice = "Give their machines a role, or build the settings into your image"
        if self.name != "dataflow":
            advice += ", or use --environment_type EXTERNAL or PROCESS"
        return f"Workers in Docker do not get {' or '.join(found)} from here. {advice}."

    def _check(self) -> None:
        flags = self.flags
        if self.name not in _RUNNERS and "." not in flags.runner:
            names = [f"{name.title()}Runner" for name in ("direct", *_RUNNERS)]
            near = suggest(flags.runner, names) or f" Use one of {', '.join(names)}."
            raise InputError(f"There is no runner {quote(flags.runner)}.{near}")
        if self.name == "portable" and not flags.job_endpoint:
            raise InputError("PortableRunner needs --job_endpoint, the job service's host:port.")
        if self.name == "dataflow":
            imports.require("gcp", "DataflowRunner", "google.cloud.dataflow")
            needed = ("project", "region", "temp_location")
            if missing := [f"--{name}" for name in needed if not getattr(flags, name)]:
                raise InputError(f"DataflowRunner needs {' and '.join(missing)}.")
            if not flags.temp_location.startswith("gs://"):
                raise InputError("Dataflow's --temp_location must be a gs:// folder.")
        is_elsewhere = self.flink_master and not _THIS_MACHINE.fullmatch(self.flink_master)
        can_fetch = flags.artifacts_dir or flags.flink_submit_uber_jar or flags.job_endpoint
        if is_elsewhere and self.has_stock_image and not can_fetch:
            raise InputError(
                "Flink's workers could not fetch genobeam from this machine. Name an image that "
                "has it with --sdk_container_image, or a folder that this machine and every "
                "TaskManager can reach with --artifacts_dir."
            )
