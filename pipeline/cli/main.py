"""The `genobeam` command: its flags, its exit statuses, and how it reports errors."""

import argparse
import functools
import gc
import json
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from types import FrameType
from typing import Any, Literal, NoReturn, get_args, get_origin

from genobeam import imports
from genobeam.errors import GenobeamError, InputError, ValidationError, from_os_error, suggest
from genobeam.jobs.commands import INPUTS
from genobeam.options.build import BuildConfig
from genobeam.options.convert import ConvertConfig
from genobeam.options.kinds import GROUPS, PYTHON_ONLY, Options, flag
from genobeam.pipeline.cli import commands
from genobeam.pipeline.cli.terminal import Terminal
from genobeam.predict.options import PredictConfig
from genobeam.tracks.discovery import is_named_as_track
from genobeam.version import __version__

_FIRST = ("source", "fasta", "model", "out", "preset", "targets", "intervals", "length")


class FlagParser(argparse.ArgumentParser):
    """A parser that raises InputError, and refuses a flag that is given twice."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False, formatter_class=_Formatter)
        self.register("action", None, _Once)

    def error(self, message: str) -> NoReturn:
        near = ""
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            message, near = f"There is no flag {unknown[1]}", suggest(unknown[1], self.flags)
        raise InputError(f"{message[0].upper()}{message[1:]}.{near} See '{self.prog} --help'.")

    @property
    def flags(self) -> dict[str, argparse.Action]:
        """Each flag's action."""
        return self._option_string_actions


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=30)


class _Joined(argparse.Action):
    """`--test chr1 --test chr2` means `--test chr1,chr2`."""

    def __call__(self, parser: Any, found: Any, value: Any, option_string: Any = None) -> None:
        earlier = getattr(found, self.dest, None)
        setattr(found, self.dest, value if earlier is None else f"{earlier},{value}")


class _Once(argparse.Action):
    """Stores a flag's value, and refuses a second, which would take the place of the first."""

    def __call__(self, parser: Any, found: Any, value: Any, option_string: Any = None) -> None:
        seen = vars(found).setdefault("flags_seen", set())
        if self.dest in seen:
            parser.error(f"{option_string} is given twice, and takes one value")
        seen.add(self.dest)
        setattr(found, self.dest, value)


class _Switch(argparse.Action):
    """Stores true or false, and refuses a flag together with its opposite."""

    def __call__(self, parser: Any, found: Any, value: Any, option_string: Any = None) -> None:
        if vars(found).setdefault(self.dest, self.const) != self.const:
            parser.error(f"both {flag(self.dest)} and {flag('no_' + self.dest)} are given")


_ACTIONS: dict[str, Any] = {"refused": _Once, "joined": _Joined, "listed": "append"}


def described(model: type[Options]) -> Iterator[tuple[str, str, str, str]]:
    """Gives each option's group, name, metavar and description, in the order of --help."""

    def place(name: str) -> tuple[int, int]:
        return GROUPS.index(model.about(name).group), (*_FIRST, name).index(name)

    flagged = [name for name in model.model_fields if model.about(name).group != PYTHON_ONLY]
    for name in sorted(flagged, key=place):
        field, about = model.model_fields[name], model.about(name)
        text = field.description or ""
        if choices := _choices(field.annotation):
            meaning, marker, default = text.partition(" The default ")
            text = f"{meaning} The choices are {', '.join(choices)}.{marker}{default}"
        if not field.is_required() and about.metavar and field.default not in (None, ()):
            text += f" The default is {field.default}."
        yield about.group, name, about.metavar, text


def add_options(parser: FlagParser, model: type[Options]) -> None:
    """Adds a flag for each option. Flags that are not given are absent from the result."""
    groups = {}
    for group, name, metavar, text in described(model):
        if group not in groups:
            groups[group] = parser.add_argument_group(group)
        add = groups[group].add_argument
        common: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
        if name == "source":
            add(name, nargs="?", metavar=metavar, help=text, default=argparse.SUPPRESS)
        elif metavar:
            action = _ACTIONS[model.about(name).repeats]
            add(flag(name), action=action, metavar=metavar, help=text, **common)
        else:  # the form that restates the default is there to override a job file
            shown = {not model.model_fields[name].default: text}
            for value, spelling in ((True, flag(name)), (False, flag("no_" + name))):
                help_text = shown.get(value, argparse.SUPPRESS)
                add(spelling, action=_Switch, nargs=0, const=value, help=help_text, **common)


def divide(parser: FlagParser, words: list[str]) -> tuple[list[str], list[str]]:
    """Returns the words that are genobeam's, and those that are Beam's."""
    from genobeam.pipeline.runners.beam_options import takes_value

    own: list[str] = []
    beam: list[str] = []
    rest = iter(_one_track_a_flag(words))
    for word in rest:
        name, equals, _ = word.partition("=")
        if word == "--shifts" and word in parser.flags:  # argparse would take -1,0,1 for a flag
            own.append(f"{word}={next(rest, '')}")
        elif not word.startswith("--") or name in parser.flags or word == "--":
            own.append(word)
        elif (meant := name.replace("_", "-")) in parser.flags:
            own.append(meant + word[len(name) :])
        elif takes_value(name, parser.flags) and not equals:
            beam += [word, next(rest, "")]
        else:
            beam.append(word)
    return own, beam


def _one_track_a_flag(words: list[str]) -> Iterator[str]:
    """A shell turns `--targets *.bw` into many words. A job file or a dataset may follow them."""
    is_listing = False
    for before, word in zip(["", *words], words, strict=False):
        is_track = is_named_as_track(word) and not word.startswith("--")
        if is_listing and is_track:
            yield "--targets"
        is_listing = is_track and (is_listing or before == "--targets")
        yield word


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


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
_SAY_TO_RERUN = ("run-again", "store-failed")
"""The codes of the errors whose own text says to run the command again."""


class _Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def run() -> NoReturn:
    """Runs the command that the process was given, and exits."""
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
    """Runs one command, reports any failure, and returns the exit status."""
    terminal, verbose = Terminal(), "--verbose" in words
    terminal.as_json = "--json" in words
    try:
        with nullcontext() if verbose else terminal.libraries_silenced():
            arguments = _parse(list(words))
            if arguments.command in ("build", "convert", "demo", "predict"):
                imports.require_pipeline()
            arguments.handler(arguments, terminal)
        return 0
    except SystemExit as stop:  # --help and --version
        return int(stop.code or 0)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt as stop:
        status = 128 + getattr(stop, "number", signal.SIGINT)
        message = f"Stopped. {_RESUME}" if terminal.resumable else "Stopped."
        return _fail(terminal, message, status, "stopped")
    except Exception as caught:
        terminal.stop_progress()
        if verbose:
            traceback.print_exception(caught)
        error = from_os_error(caught) if isinstance(caught, OSError) else caught
        if isinstance(error, MemoryError):
            error = GenobeamError("Out of memory.", "out-of-memory")
        elif not isinstance(error, GenobeamError):
            summary = f"{type(error).__name__}: {str(error)[-2000:]}"
            error = GenobeamError(
                f"Unexpected {summary}\n--verbose shows where it arose.", "unexpected"
            )
        has_advice = isinstance(error, InputError | ValidationError) or error.code in _SAY_TO_RERUN
        hint = f"\n{_RESUME}" if terminal.resumable and not has_advice else ""
        return _fail(terminal, f"Error: {error}{hint}", error.exit_status, error.code)


@functools.cache
def parsers() -> tuple[FlagParser, dict[str, FlagParser]]:
    """Returns the top parser, and each command's."""
    top = FlagParser(prog="genobeam", description=_ABOUT)
    top.add_argument("--version", action="version", version=f"genobeam {__version__}")
    chooser = top.add_subparsers(dest="command", metavar="COMMAND", title="commands")

    def add(name: str, handler: Callable[..., None], summary: str, usage: str) -> FlagParser:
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
        add_options(parser, BuildConfig)
        parser.epilog = _BEAM
        if name == "build":
            parser.description = summary + _BUILD_EXAMPLES

    summary = "Write a targets table for some track files, with proposed numbers."
    commands.add_targets_arguments(
        add("targets", commands.run_targets, summary, "FILES... --out TABLE [flags]")
    )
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
    commands.add_report_arguments(
        add("report", commands.run_report, "Write a dataset's report.html.", "DIR [flags]")
    )
    convert = add(
        "convert",
        commands.write,
        "Make a new dataset from an existing one.",
        "DATASET --out DIR [flags]",
    )
    add_options(convert, ConvertConfig)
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
    add_options(predict, PredictConfig)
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
    own, beam_flags = divide(parser, words[1:]) if parser.epilog else (words[1:], [])
    return parser.parse_args(own, argparse.Namespace(beam_flags=beam_flags))


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise _Signalled(number)


def _fail(terminal: Terminal, message: str, status: int, code: str) -> int:
    terminal.stop_progress()
    terminal.say_notes()
    terminal.say(message)
    if terminal.as_json:
        failure = {"status": "failed", "exit_status": status, "code": code}
        print(json.dumps(failure | {"error": message.removeprefix("Error: ")}, indent=1))
    return status
