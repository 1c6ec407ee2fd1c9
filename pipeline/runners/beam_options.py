"""Beam's own flags: which runner they name, and which are refused."""

from argparse import Action, ArgumentParser, Namespace
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from typing import Any, NoReturn

from genobeam.errors import InputError, quote, suggest
from genobeam.pipeline.runners import root_logger_kept

_LOCAL_RUNNERS = ("direct", "fnapi", "switchingdirect", "bundlebaseddirect")
_DASK_FLAGS = {  # as Beam's DaskRunner names them
    "--dask_client_address": str,
    "--dask_scheduler_file": str,
    "--dask_client_name": str,
    "--dask_connection_timeout": int,
    "--dask_connection_limit": int,
}
_FLINK_JOB_SERVER_FLAGS = (  # Python's Beam learns these only as it submits a job
    "execution_mode_for_batch",
    "execution_retry_delay",
    "flink_conf_dir",
    "latency_tracking_interval",
    "max_bundle_size",
    "max_bundle_time_mills",
    "number_of_execution_retries",
    "state_backend",
    "state_backend_storage_path",
)
_FLINK_JOB_SERVER_SWITCHES = ("disable_metrics", "faster_copy", "object_reuse")
RUNNERS = ("dataflow", "flink", "portable", "prism", "spark")
_PORTABLE_RUNNERS = ("portable", "flink", "prism", "spark")
_RUNNERS_OF_OPTIONS = {  # errors suggest the first
    "GoogleCloudOptions": ("dataflow",),
    "WorkerOptions": ("dataflow",),
    "FlinkRunnerOptions": ("flink", "portable"),
    "JobServerOptions": ("flink", "prism", "spark"),
    "SparkRunnerOptions": ("spark", "portable"),
    "PrismRunnerOptions": ("prism",),
    "PortableOptions": _PORTABLE_RUNNERS,
}
_ON_ANY_CLUSTER = (
    "--sdk_container_image",
    "--sdk_harness_container_image_overrides",
    "--temp_location",
)
_ALSO_LOCAL = (
    "--job_name",
    "--default_sdk_harness_log_level",
    "--sdk_harness_log_level_overrides",
    "--max_cache_memory_usage_mb",
    "--element_processing_timeout_minutes",
)
_UNSET = dict.fromkeys(["direct_num_workers", "direct_running_mode", "flink_version"])
"""These count only where they are given. Beam's defaults mean one core, and the newest Flink."""
_USELESS = {
    "has no effect: each of genobeam's tasks is one task for Dask": (
        "--dask_npartitions",
        "--dask_partition_size",
    ),
    "cannot work: with checkpoints, Flink never ends the job. A restarted job keeps its finished "
    "work without them": (
        "--checkpoint_timeout_millis",
        "--checkpointing_interval",
        "--checkpointing_mode",
        "--min_pause_between_checkpoints",
        "--shutdown_sources_after_idle_ms",
    ),
    "is for streaming jobs, whose machines run until they are stopped. This is a batch job": (
        "--create_from_snapshot",
        "--enable_streaming_engine",
        "--streaming",
        "--transform_name_mapping",
        "--update",
    ),
    "has no effect. Write --no-wait": ("--no_wait_until_finish",),
}
_SWITCHED = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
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


def over_job_file(
    flags: Sequence[str], runner: str, values: Mapping[str, Sequence[str]]
) -> list[str]:
    """Returns the flags, after a job file's runner and those of its options that they leave alone.

    Flags that name another runner drop all the file's options, which were meant for its own.
    """
    given, named = _given_once(flags), _values(flags).runner
    if named and _short_name(named) != _short_name(runner):
        return list(flags)
    overridden = {_parser().actions[flag].dest for flag in given}
    words = [] if named else [f"--runner={runner}"]
    for name, texts in values.items():
        flag = f"--{name}"
        try:
            added = [f"{flag}={text}" for text in texts] if takes_value(flag) else None
        except InputError as error:
            raise InputError(f"runner_option: {error}") from None
        if _parser().actions[flag].dest not in overridden:
            words += _switch(name, texts) if added is None else added
    return [*words, *flags]


def _switch(name: str, texts: Sequence[str]) -> list[str]:
    """Returns the flag for a switch that a job file sets to true or false, if it takes one."""
    if (is_on := _SWITCHED.get(",".join(texts).lower())) is None:
        raise InputError(f"runner_option: {name} takes true or false.")
    opposite = name.removeprefix("no_") if name.startswith("no_") else f"no_{name}"
    flag = f"--{name if is_on else opposite}"
    return [flag] if flag in _parser().actions else []


def parse(flags: Sequence[str]) -> tuple[str, Namespace]:
    """Checks Beam's flags, and returns the runner's name with the value of every option.

    The name is in lower case and lacks "runner". Any runner for this machine is "direct".
    """
    if not flags:
        return "direct", Namespace(**_UNSET)
    given = _given_once(flags)
    options = _values(flags)
    name = _short_name(options.runner or "direct")
    # To Beam, no text is false, and any text is true.
    if options.dry_run == "" or _SWITCHED.get(str(options.dry_run or "").lower()) is False:
        raise InputError("--dry_run can only be true. Write --dry_run=true, or leave it out.")
    if name != "dataflow" and (options.dry_run or options.template_location):
        raise InputError(
            "--dry_run and --template_location are for DataflowRunner. "
            "'genobeam plan' checks a build without running it."
        )
    for flag in given:
        if (runners := _runners_of(flag)) and name not in runners:
            meant = f"{runners[0].title()}Runner"
            if options.runner is None and flag in ("--label", "--labels"):
                raise InputError(
                    f"{flag} labels a Dataflow job, and needs --runner {meant}. For the records' "
                    "labels, give --label-column or --label-table."
                )
            if options.runner is None:
                raise InputError(
                    f"{flag} is for a cluster, but no runner is named. Add --runner {meant} "
                    "or another runner, or leave the flag out to run on this machine."
                )
            if name in RUNNERS:
                raise InputError(f"{flag} is for {meant}, and has no effect on {options.runner}.")
        if name != "dask" and flag in _DASK_FLAGS:
            raise InputError(f"{flag} has no effect without --runner DaskRunner.")
        if name == "dask" and flag not in ("--runner", *_DASK_FLAGS):
            raise InputError(f"{flag} has no effect with --runner DaskRunner.")
    return name, options


def _values(flags: Sequence[str]) -> Namespace:
    options, left_over = _parser().parse_known_args(flags, Namespace(**_UNSET))
    if left_over:  # its text is not shown, since it may be a secret that lost its flag
        raise InputError("Among Beam's flags there is a value that follows no flag.")
    return options


def _short_name(runner: str) -> str:
    name = runner.rpartition(".")[2].lower().removesuffix("runner")
    return "direct" if name in _LOCAL_RUNNERS else name


def is_known(flag: str) -> bool:
    """Returns whether this version of Beam has a flag."""
    return flag in _parser().actions


def takes_value(flag: str, own_flags: Collection[str] = ()) -> bool:
    """Returns whether one of Beam's flags takes a value. Refuses an unknown or useless flag."""
    for reason, useless in _USELESS.items():
        if flag in useless:
            raise InputError(f"{flag} {reason}.")
    if flag not in _parser().actions:
        # Beam has hundreds of flags, so one of those is suggested only for a near miss.
        near = suggest(
            flag, [*own_flags, *get_close_matches(flag[:100], _parser().actions, 1, 0.85)]
        )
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
    return _parser().actions[flag].nargs != 0


def _given_once(words: Sequence[str]) -> list[str]:
    """Returns the flags among the words. Refuses a value that a later one would replace.

    A template's launcher may repeat a value, and some flags gather theirs into a list.
    """
    read = _parser().parse_known_args
    given: dict[str, list[str]] = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            flag, equals, _ = word.partition("=")
            new = [word, following] if takes_value(flag) and not equals else [word]
            earlier, given[flag] = given.get(flag), new
            if earlier and read(earlier) != read(new) == read(earlier + new):
                raise InputError(f"{flag} is given twice, and takes one value.")
    return list(given)


class _Parser(ArgumentParser):
    """A parser that keeps each flag's action, and raises InputError."""

    def __init__(self) -> None:
        self.actions: dict[str, Action] = {}
        super().__init__(add_help=False, conflict_handler="resolve")

    def add_argument(self, *names: Any, **settings: Any) -> Action:
        action = super().add_argument(*names, **settings)
        self.actions |= dict.fromkeys(action.option_strings, action)
        return action

    add_value_provider_argument = add_argument  # which Beam's own parser has

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}.")


@cache
def _parser() -> _Parser:
    """Returns a parser of all Beam's flags, with those of Dask and Flink added."""
    parser = _Parser()
    with root_logger_kept():
        from apache_beam.options.pipeline_options import PipelineOptions

        for group in PipelineOptions.__subclasses__():
            group._add_argparse_args(parser)  # Beam's documented way for a group to declare flags
    # Once its DaskRunner has been imported, Beam has Dask's flags too, but stores them otherwise.
    for flag, kind in _DASK_FLAGS.items():
        parser.add_argument(flag, type=kind)
    for name in _FLINK_JOB_SERVER_FLAGS:
        parser.add_argument(f"--{name}")
    for name in _FLINK_JOB_SERVER_SWITCHES:
        parser.add_argument(f"--{name}", action="store_true")
    return parser


def _runners_of(flag: str) -> Sequence[str]:
    """Returns the runners that a flag is meant for, or none if it also serves on this machine."""
    from apache_beam.options import pipeline_options

    if flag in _ON_ANY_CLUSTER:
        return RUNNERS
    if flag[2:] in (*_FLINK_JOB_SERVER_FLAGS, *_FLINK_JOB_SERVER_SWITCHES):
        return ("flink", "portable", "spark")
    with root_logger_kept():
        for group, runners in _RUNNERS_OF_OPTIONS.items():
            names = dir(getattr(pipeline_options, group)([]))
            if _parser().actions[flag].dest in names and flag not in _ALSO_LOCAL:
                return runners
    return ()
