"""Checks Beam's own flags, and picks the runner that they ask for."""

import argparse
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NoReturn

from genobeam.errors import InputError, quote, suggest
from genobeam.pipeline.config import JobOptions
from genobeam.pipeline.runners.local import LocalRunner
from genobeam.pipeline.runners.runner import Runner, usable_cores

_LOCAL = ("direct", "fnapi", "switchingdirect", "bundlebaseddirect")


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
        options._add_argparse_args(parser)
    return parser


def takes_value(flag: str, own_flags: Iterable[str] = ()) -> bool:
    """Whether Beam's flag is followed by a value. Refuses a flag that Beam does not know."""
    actions = _beam_parser()._option_string_actions
    if flag not in actions:
        near = suggest(flag, own_flags) or suggest(flag, actions)
        raise InputError(f"Neither genobeam nor Beam has a flag {quote(flag)}.{near}")
    return actions[flag].nargs != 0


def choose(config: JobOptions, flags: Sequence[str]) -> Runner:
    flags, workers, mode = list(flags), config.workers, None
    if flags:
        for flag in flags:
            if flag.startswith("--"):
                takes_value(flag.partition("=")[0])
        known, unknown = _beam_parser().parse_known_args(flags)
        if unknown:  # its text is not shown, since it may be a secret that lost its flag
            raise InputError("Among Beam's flags there is a value that follows no flag.")
        name = (known.runner or "direct").rpartition(".")[2].lower().removesuffix("runner")
        if name not in _LOCAL:
            from genobeam.pipeline.runners.cluster import ClusterRunner

            return ClusterRunner(config, name, flags)
        if any(flag.startswith("--direct_num_workers") for flag in flags):
            workers = workers or max(known.direct_num_workers, 0)
        if any(flag.startswith("--direct_running_mode") for flag in flags):
            mode = known.direct_running_mode
    if not config.wait:
        raise InputError("--no-wait needs a cluster: a local job ends with its command.")
    workers = workers or usable_cores()
    return LocalRunner(workers, mode != "multi_processing" if mode else workers == 1, flags)
