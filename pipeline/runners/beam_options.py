"""Beam's own flags: which runner they name, which are refused, and what genobeam adds to them."""

import difflib
import math
import os
import re
import uuid
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn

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
_NO_EFFECT = {
    "--dask_partition_size": "each of genobeam's tasks is one task for Dask",
    "--dask_npartitions": "each of genobeam's tasks is one task for Dask",
    "--direct_num_workers": "--workers says how many cores to use",
    "--direct_running_mode": "--workers says how many cores to use",
}
_OTHER_WORDS = {
    "--tracks": "--targets",
    "--track": "--targets",
    "--bigwig": "--targets",
    "--bigwigs": "--targets",
    "--genome": "--fasta",
    "--reference": "--fasta",
    "--bed": "--intervals",
    "--peaks": "--intervals",
    "--threads": "--workers",
    "--jobs": "--workers",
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
        return "direct", Namespace()
    given = _values_by_flag(flags)
    options, left_over = _read(flags)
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
    for flag, words in given.items():
        if options.runner is None and (runner := _runner_of(flag, words)):
            raise InputError(
                f"{flag} is for a cluster, but no runner is named. Add --runner {runner} "
                "or another runner, or leave the flag out to run on this machine."
            )
        if name != "dask" and flag in _DASK_FLAGS:
            raise InputError(f"{flag} has no effect without --runner DaskRunner.")
        if name == "dask" and flag not in ("--runner", *_DASK_FLAGS):
            raise InputError(f"{flag} has no effect with --runner DaskRunner.")
    return "direct" if name in _LOCAL_RUNNERS else name, options


def takes_value(flag: str, own_flags: Iterable[str] = ()) -> bool:
    """Returns whether one of Beam's flags takes a value. Refuses an unknown or useless flag."""
    if flag in _NO_EFFECT:
        raise InputError(f"{flag} has no effect: {_NO_EFFECT[flag]}.")
    try:
        _, left_over = _read([flag, "0"])
    except Exception:  # it takes a value, though not this one
        left_over = []
    if flag in left_over:
        near = _near(flag, list(own_flags))
        raise InputError(f"Neither genobeam nor Beam has a flag {quote(flag)}.{near}")
    if flag.startswith(_STORE_FLAGS):  # Beam would also copy it into logs and the job request
        variable = _S3_VARIABLES.get(flag.replace("--aws_", "--s3_"))
        way_out = f" Set {variable} here and on the workers." if variable else ""
        raise InputError(
            f"{flag} has no effect: genobeam does not use Beam's file systems.{way_out}"
        )
    return not left_over


def _values_by_flag(words: Sequence[str]) -> dict[str, list[str]]:
    """Returns the words of each flag that is given. Refuses a value that another would replace.

    A template's launcher may repeat a value, and some flags gather theirs into a list.
    """
    given: dict[str, list[str]] = {}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if not word.startswith("--"):
            continue
        flag, equals, _ = word.partition("=")
        new = [word, following] if takes_value(flag) and not equals else [word]
        earlier, given[flag] = given.get(flag), new
        if earlier and _read(earlier) != _read(new) == _read(earlier + new):
            raise InputError(f"{flag} is given twice, and takes one value.")
    return given


def _read(words: Sequence[str]) -> tuple[Namespace, list[str]]:
    """Returns the options that these words set, and the words that nothing took."""
    options, rest = _parser_of_unlisted_flags().parse_known_args(words)
    return _beam_parser().parse_known_args(rest, options)


@cache
def _beam_parser() -> ArgumentParser:
    """Returns the parser that `PipelineOptions` makes for all of its flags."""
    with root_logger_kept():
        from apache_beam.options.pipeline_options import PipelineOptions

        parsers: list[ArgumentParser] = []

        def keep(parser: Any) -> None:
            parser.error = _refuse
            parsers.append(parser)

        PipelineOptions([]).get_all_options(add_extra_args_fn=keep)
    return parsers[0]


@cache
def _parser_of_unlisted_flags() -> ArgumentParser:
    """Returns a parser for the flags of Dask and Flink that `PipelineOptions` does not have."""
    parser: Any = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.error = _refuse
    for flag, kind in _DASK_FLAGS.items():
        parser.add_argument(flag, type=kind)
    for name in _FLINK_JOB_SERVER_FLAGS:
        parser.add_argument(f"--{name}")
    for name in _FLINK_JOB_SERVER_SWITCHES:
        parser.add_argument(f"--{name}", action="store_true")
    made: ArgumentParser = parser
    return made


def _refuse(message: str) -> NoReturn:
    raise InputError(f"{message[0].upper()}{message[1:]}.")


def _near(flag: str, own_flags: list[str]) -> str:
    """Suggests a flag. Beam has hundreds, so one of those must be a near miss."""
    if (meant := _OTHER_WORDS.get(flag, "")) in own_flags:
        return f" Did you mean {meant}?"
    names = vars(_read([])[0])
    beam_flags = difflib.get_close_matches(flag[:100], [f"--{name}" for name in names], 1, 0.85)
    return suggest(flag, [*own_flags, *(near for near in beam_flags if near != flag)])


def _runner_of(flag: str, words: list[str]) -> str | None:
    """Returns the runner that a flag is meant for, unless it also serves on this machine."""
    from apache_beam.options import pipeline_options

    if flag in _ALSO_LOCAL:
        return None
    if flag[2:] in (*_FLINK_JOB_SERVER_FLAGS, *_FLINK_JOB_SERVER_SWITCHES):
        return "FlinkRunner"
    defaults, values = vars(_read([])[0]), vars(_read(words)[0])
    names = {flag[2:], *(name for name, value in values.items() if value != defaults[name])}
    with root_logger_kept():
        for group, runner in _RUNNER_OF_OPTIONS.items():
            if names.intersection(dir(getattr(pipeline_options, group)([]))):
                return runner
    return None


@dataclass(frozen=True)
class Cluster:
    """What the flags say about one of Beam's runners, and the flags that genobeam adds."""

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
        """Whether the workers end with this process, and see its disks."""
        kind = self._environment
        return kind == "LOOPBACK" or (kind == "PROCESS" and self._is_embedded)

    @property
    def has_stock_image(self) -> bool:
        """Whether the workers start from Beam's image, which lacks genobeam."""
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
        """Whether Beam only checks the job."""
        return bool(self.flags.dry_run)

    @property
    def submits(self) -> bool:
        """Whether the job is run, and not only checked or saved for later."""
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
        return self.asked_workers or (usable_cores() if self.workers_are_here else CLUSTER_WORKERS)

    def job_name(self, fingerprint: str) -> str:
        """Returns the user's name for the job, or else one that no other job has."""
        return str(self.flags.job_name or f"genobeam-{fingerprint[:12]}-{uuid.uuid4().hex[:6]}")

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
        """Returns a notice if S3 is set up by variables that the workers' containers will lack."""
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
        """The cores of one Dataflow machine, as its type's name tells."""
        found = re.search(r"-(\d+)", self.flags.machine_type or _MACHINE)
        return max(int(found[1]), 1) if found else 1

    def _check_artifacts(self) -> None:
        """Refuses a job whose staged files the TaskManagers could not open at the same paths."""
        flags = self.flags
        has_a_way = flags.artifacts_dir or flags.flink_submit_uber_jar or flags.job_endpoint
        if not (has_a_way or _THIS_MACHINE.fullmatch(flags.flink_master)):
            raise InputError(
                "Flink's workers could not fetch genobeam from this machine. Name an image that "
                "has it with --sdk_container_image, or a folder that this machine and every "
                "TaskManager can reach with --artifacts_dir."
            )

    def _check_dataflow(self) -> None:
        imports.require("gcp", "DataflowRunner", "google.cloud.dataflow")
        needed = ("project", "region", "temp_location")
        if missing := [f"--{name}" for name in needed if not getattr(self.flags, name)]:
            raise InputError(f"DataflowRunner needs {' and '.join(missing)}.")
        if not self.flags.temp_location.startswith("gs://"):
            raise InputError("Dataflow's --temp_location must be a gs:// folder.")
