"""The `genobeam` command: its parser, its exit statuses, and how it stops."""

import argparse
import functools
import gc
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from types import FrameType
from typing import NoReturn

from genobeam.commands.build.config import BuildConfig
from genobeam.commands.convert.config import ConvertConfig
from genobeam.commands.planners import INPUTS
from genobeam.commands.predict.config import PredictConfig
from genobeam.core import imports, installed
from genobeam.errors import GenobeamError, InputError, ValidationError, from_os_error
from genobeam.options.kinds import flag
from genobeam.pipeline.cli import commands, flags, report, targets
from genobeam.pipeline.cli.terminal import Terminal
from genobeam.version import __version__

_ABOUT = """\
genobeam turns a genome into checked training data for sequence models.

  genobeam demo
  genobeam build --fasta genome.fa.gz --out dataset

'genobeam COMMAND --help' describes each command."""
_BUILD_EXAMPLES = """

Tile a genome into train, valid and test windows:
  genobeam build --fasta hg38.fa.gz --out tiles

Add a folder of bigWigs as targets, in the shapes that Borzoi takes:
  genobeam build --fasta hg38.fa.gz --targets bigwigs/ \\
      --preset borzoi --out coverage

Centre a window on each peak, labelled by column 5, and test on chr8:
  genobeam build --fasta hg38.fa.gz --intervals peaks.bed --label-column 5 \\
      --length 1000 --test chr8 --out peaks

Most jobs need only the common options. To check a job without building it,
write 'plan' in place of 'build'."""
_BEAM = "Beam's own flags, such as --runner and --flink_master, are passed on to Beam."
_DATASET = "The dataset's folder."
_RESUME = "Run the same command again to resume."


class _Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def run() -> NoReturn:
    """The entry point."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # imports and parsing make many objects, and few cycles
    imports.own_process()
    status = main(sys.argv[1:])
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)  # TensorFlow and gRPC take long to shut down, and after a failure may hang


def main(words: Sequence[str]) -> int:
    terminal, verbose = Terminal(), "--verbose" in words
    terminal.as_json = "--json" in words
    try:
        with nullcontext() if verbose else terminal.libraries_silenced():
            arguments = _parse(list(words))
            if arguments.command in ("build", "convert", "demo", "predict"):
                installed.require_pipeline()
            arguments.handler(arguments, terminal)
        return 0
    except SystemExit as stop:  # --help and --version
        return int(stop.code or 0)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt as stop:
        status = 128 + getattr(stop, "number", signal.SIGINT)
        return _fail(terminal, f"Stopped. {_RESUME}" if terminal.resumable else "Stopped.", status)
    except Exception as caught:
        terminal.stop_progress()
        if verbose:
            traceback.print_exception(caught)
        error = from_os_error(caught) if isinstance(caught, OSError) else caught
        if isinstance(error, MemoryError):
            error = GenobeamError("Out of memory.")
        elif not isinstance(error, GenobeamError):
            summary = f"{type(error).__name__}: {str(error)[-2000:]}"
            error = GenobeamError(f"Unexpected {summary}\n--verbose shows where it arose.")
        resumes = terminal.resumable and not isinstance(error, InputError | ValidationError)
        hint = f"\n{_RESUME}" if resumes and "again" not in str(error) else ""
        return _fail(terminal, f"Error: {error}{hint}", error.exit_status)


@functools.cache
def parsers() -> tuple[flags.Parser, dict[str, flags.Parser]]:
    """The top parser, and each command's."""
    top = flags.Parser(prog="genobeam", description=_ABOUT)
    top.add_argument("--version", action="version", version=f"genobeam {__version__}")
    chooser = top.add_subparsers(dest="command", metavar="COMMAND", title="commands")

    def add(name: str, handler: Callable[..., None], summary: str, usage: str) -> flags.Parser:
        parser = chooser.add_parser(
            name, help=summary, description=summary, prog=f"genobeam {name}"
        )
        parser.usage = f"genobeam {name} {usage}"
        parser.set_defaults(handler=handler, command=name)
        return parser

    demo = add(
        "demo", commands.demo, "Simulate a small genome with tracks, and build it.", "[--out DIR]"
    )
    demo.add_argument(
        "--out",
        metavar="DIR",
        default="genobeam-demo",
        help="The folder to write. The default is %(default)s.",
    )
    demo.add_argument("--workers", metavar="N", help="How many cores to use. The default is all.")
    for name, handler, summary, usage in (
        ("plan", commands.plan, "Check a build's inputs, and say what it would make.", ""),
        ("build", commands.write, "Build a dataset and validate it.", " --out DIR"),
    ):
        parser = add(name, handler, summary, f"[JOB.yaml] --fasta FASTA{usage} [flags]")
        parser.add_argument(
            "job", nargs="?", metavar="JOB.yaml", help="A file of options. Flags override it."
        )
        flags.add_options(parser, BuildConfig)
        parser.epilog = _BEAM
        if name == "build":
            parser.description = summary + _BUILD_EXAMPLES

    summary = "Write a targets table for some track files, with proposed numbers."
    targets.add_arguments(add("targets", targets.run, summary, "FILES... --out TABLE [flags]"))
    validate = add(
        "validate",
        commands.validate,
        "Read every record of a dataset, and check it.",
        "DIR [flags]",
    )
    validate.add_argument("dataset", metavar="DIR", help=_DATASET)
    validate.add_argument(
        "--deep", action="store_true", help="Also compute every record again from the inputs."
    )
    moved = validate.add_argument_group("With --deep, for inputs that have moved")
    for name in INPUTS:
        was = "the original dataset" if name == "source" else f"the file given as {flag(name)}"
        moved.add_argument(flag(name), metavar="PATH", help=f"Where {was} is now.")
    inspect = add(
        "inspect", commands.inspect, "Show what a dataset holds and how it was made.", "DIR [flags]"
    )
    inspect.add_argument("dataset", metavar="DIR", help=_DATASET)
    inspect.add_argument("--record", metavar="SPLIT:N", help="Show one record, such as train:17.")
    report.add_arguments(add("report", report.run, "Write a dataset's report.html.", "DIR [flags]"))
    convert = add(
        "convert",
        commands.write,
        "Make a new dataset from an existing one.",
        "DATASET --out DIR [flags]",
    )
    flags.add_options(convert, ConvertConfig)
    convert.epilog = f"Whatever no flag changes is kept as it is.\n{_BEAM}"
    predict = add(
        "predict",
        commands.predict,
        "Run a model over a dataset, or score its variants.",
        "DATASET --model MODEL --out DIR [flags]",
    )
    predict.add_argument(
        "--describe",
        nargs="?",
        const="",
        metavar="PATTERN",
        help="Only list the model's signatures, and the variables whose names match PATTERN.",
    )
    flags.add_options(predict, PredictConfig)
    predict.epilog = _BEAM
    cache = add("cache", commands.show_cache, "Show where the cache is, and its size.", "[--clear]")
    cache.add_argument(
        "--clear", action="store_true", help="Empty the cache. Finished datasets do not need it."
    )

    for parser in chooser.choices.values():
        output = parser.add_argument_group("Output")
        output.add_argument(
            "--json", action="store_true", help="Print the result as one JSON object."
        )
        output.add_argument("--verbose", action="store_true", help="Show logs and tracebacks.")
    return top, dict(chooser.choices)


def _parse(words: list[str]) -> argparse.Namespace:
    top, by_command = parsers()
    if not words or words[0] not in by_command:
        top.parse_args(words or ["--help"])
        top.error("the command comes first")
    parser = by_command[words[0]]
    own, beam_flags = flags.divide(parser, words[1:]) if parser.epilog else (words[1:], [])
    return parser.parse_args(own, argparse.Namespace(beam_flags=beam_flags))


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise _Signalled(number)


def _fail(terminal: Terminal, message: str, status: int) -> int:
    terminal.stop_progress()
    terminal.say_notes()
    terminal.say(message)
    if terminal.as_json:
        error = message.removeprefix("Error: ")
        print(json.dumps({"status": "failed", "exit_status": status, "error": error}, indent=1))
    return status
