"""Checks Beam's own flags, and picks the runner that they ask for."""

import argparse
import difflib
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NoReturn

from genobeam.errors import InputError, quote, suggest
from genobeam.options.groups import JobOptions
from genobeam.pipeline.runners import dask_cluster
from genobeam.pipeline.runners.cluster_flags import add_job_server_flags, refuse_cluster_flags
from genobeam.pipeline.runners.local import LocalRunner
from genobeam.pipeline.runners.runner import Runner, usable_cores

_LOCAL = ("direct", "fnapi", "switchingdirect", "bundlebaseddirect")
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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}.")


@cache
def _beam_parser() -> argparse.ArgumentParser:
    from apache_beam.options.pipeline_options import PipelineOptions, _BeamArgumentParser

    class Parser(_Parser, _BeamArgumentParser):
        pass

    parser = Parser(add_help=False, allow_abbrev=False, conflict_handler="resolve")
    for options in PipelineOptions.__subclasses__():
        if options.__name__ != "DaskOptions":  # known only where something has imported Dask
            options._add_argparse_args(parser)
    for flag, kind in dask_cluster.FLAGS.items():
        parser.add_argument(flag, type=kind)
    add_job_server_flags(parser)
    return parser


def takes_value(flag: str, own_flags: Iterable[str] = ()) -> bool:
    """Whether Beam's flag is followed by a value. Refuses a flag that Beam does not know."""
    actions = _beam_parser()._option_string_actions
    if flag in ("--dask_partition_size", "--dask_npartitions"):
        raise InputError(f"{flag} has no effect: each of genobeam's tasks is one task for Dask.")
    if flag not in actions:
        near = _near(flag, list(own_flags), actions)
        raise InputError(f"Neither genobeam nor Beam has a flag {quote(flag)}.{near}")
    if flag.startswith(_STORE_FLAGS):  # Beam would also copy it into logs and the job request
        variable = _S3_VARIABLES.get(flag.replace("--aws_", "--s3_"))
        way_out = f" Set {variable} here and on the workers." if variable else ""
        raise InputError(
            f"{flag} has no effect: genobeam does not use Beam's file systems.{way_out}"
        )
    return actions[flag].nargs != 0


def _check_flags(words: list[str]) -> None:
    """Refuses unknown flags, and two values for one. A template's launcher may repeat a value."""
    values: dict[str, str] = {}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, equals, value = word.partition("=")
        if word.startswith("--") and takes_value(flag):
            value = value if equals else following
            is_single = isinstance(
                _beam_parser()._option_string_actions[flag], argparse._StoreAction
            )
            if is_single and values.setdefault(flag, value) != value:
                raise InputError(f"{flag} is given twice, and takes one value.")


def _near(flag: str, own_flags: list[str], beam_flags: Iterable[str]) -> str:
    """Beam has hundreds of flags, so one of them resembles any word. It must be a near miss."""
    if (meant := _OTHER_WORDS.get(flag, "")) in own_flags:
        return f" Did you mean {meant}?"
    return suggest(flag, [*own_flags, *difflib.get_close_matches(flag[:100], beam_flags, 1, 0.85)])


def choose(config: JobOptions, flags: Sequence[str]) -> Runner:
    flags, workers, mode = list(flags), config.workers, None
    if config.cluster:
        return _batch_cluster(config, config.cluster, flags)
    if flags:
        _check_flags(flags)
        known, unknown = _beam_parser().parse_known_args(flags)
        if unknown:  # its text is not shown, since it may be a secret that lost its flag
            raise InputError("Among Beam's flags there is a value that follows no flag.")
        name = (known.runner or "direct").rpartition(".")[2].lower().removesuffix("runner")
        if known.dry_run == "":  # Beam would take it for false, and submit
            raise InputError("--dry_run takes a value. Write --dry_run=true.")
        if name != "dataflow" and (known.dry_run or known.template_location):
            raise InputError(
                "--dry_run and --template_location are for DataflowRunner. "
                "'genobeam plan' checks a build without running it."
            )
        if known.runner is None:
            refuse_cluster_flags(flags)
        dask_cluster.check_flags(flags, is_chosen=name == "dask")
        if name == "dask":
            return dask_cluster.ExistingCluster(config, known)
        if name not in _LOCAL:
            from genobeam.pipeline.runners.cluster import ClusterRunner

            return ClusterRunner(config, name, flags, known)
        if any(flag.startswith("--direct_num_workers") for flag in flags):
            workers = workers or max(known.direct_num_workers, 0)
        if any(flag.startswith("--direct_running_mode") for flag in flags):
            mode = known.direct_running_mode
    if not config.wait:
        raise InputError("--no-wait needs a cluster: a local job ends with its command.")
    workers = workers or usable_cores()
    return LocalRunner(workers, mode != "multi_processing" if mode else workers == 1, flags)


def _batch_cluster(config: JobOptions, kind: str, flags: list[str]) -> Runner:
    if flags:
        raise InputError(f"--cluster does not go with {flags[0].partition('=')[0]}. Leave one out.")
    dask_cluster.require_dask("--cluster")
    from genobeam.pipeline.runners.batch import BatchCluster

    return BatchCluster(config, kind)
