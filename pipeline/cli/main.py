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
from genobeam.inputs.genome_set import is_named_as_fasta
from genobeam.jobs.commands import INPUTS
from genobeam.jobs.series import HeldBackError
from genobeam.options.build import BuildConfig, Preset
from genobeam.options.convert import ConvertConfig
from genobeam.options.kinds import GROUPS, MODEL, PYTHON_ONLY, SCORING, START, Options, flag
from genobeam.pipeline.cli import commands
from genobeam.pipeline.cli.terminal import Terminal
from genobeam.predict.options import PredictConfig
from genobeam.tracks.discovery import is_named_as_track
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

To check a job without building it, write 'plan' in place of 'build'."""
_BEAM = "Beam's own flags, such as --runner and --flink_master, are passed on to Beam."
_FIRST = ("source", "fasta", "model", "out", "preset", "targets", "intervals", "length")
"""The options that lead --help, in order."""
_COMMON = (
    *("bin", "crop", "encoding", "format", "label_column", "label_table", "overwrite"),
    *("sequences", "stride", "subsample", "test", "valid", "variants", "workers"),
)
"""The options that --help shows from the later groups. --help-all shows the rest too."""
_DEMO = "genobeam-demo"
_RESUME = "Run the same command again to resume."
_SAY_TO_RERUN = ("run-again", "store-failed")
"""The codes of the errors whose own text says to run the command again."""


def run() -> NoReturn:
    """Runs the command that the process was given, and exits."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    gc.set_threshold(100_000)  # imports and parsing make many objects, and few cycles
    status = main(sys.argv[1:])
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)  # TensorFlow and gRPC take long to shut down, and after a failure may hang


def main(words: Sequence[str]) -> int:
    """Runs one command, reports any failure, and returns the exit status."""
    terminal, verbose = Terminal(as_json="--json" in words), "--verbose" in words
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
        lost = error.changes if isinstance(error, HeldBackError) else None
        more = {"changes": lost.model_dump(mode="json")} if lost else {}
        return _fail(terminal, f"Error: {error}{hint}", error.exit_status, error.code, **more)


class _Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise _Signalled(number)


def _fail(terminal: Terminal, message: str, status: int, code: str, **more: object) -> int:
    terminal.stop_progress()
    terminal.say_notes()
    terminal.say(message)
    if terminal.as_json:
        failure = {"status": "failed", "exit_status": status, "code": code}
        print(json.dumps(failure | {"error": message.removeprefix("Error: ")} | more, indent=1))
    return status


def _parse(words: list[str]) -> argparse.Namespace:
    top, by_command = parsers(shows_all="--help-all" in words)
    if not words or words[0] not in by_command:
        top.parse_args(words or ["--help"])
        top.error("the command comes first")
    parser = by_command[words[0]]
    own, beam_flags = _divide(parser, words[1:]) if parser.epilog else (words[1:], [])
    return parser.parse_args(own, argparse.Namespace(command=words[0], beam_flags=beam_flags))


@functools.cache
def parsers(shows_all: bool = False) -> tuple["FlagParser", dict[str, "FlagParser"]]:
    """Returns the top parser, and each command's, which has the command's function as `handler`."""
    top = FlagParser(prog="genobeam", description=_ABOUT)
    top.add_argument("--version", action="version", version=f"genobeam {__version__}")
    chooser = top.add_subparsers(metavar="COMMAND", title="commands")

    def command(usage: str, handler: Callable[..., None], summary: str) -> FlagParser:
        name = usage.split()[0]
        parser = chooser.add_parser(name, help=summary, description=summary)
        parser.usage = f"genobeam {usage}"
        parser.set_defaults(handler=handler)
        return parser

    summary = "Simulate a small genome with tracks, and build it."
    demo = command("demo [--out DIR]", commands.demo, summary)
    demo.add("--out DIR", "The folder to write. The default is %(default)s.", default=_DEMO)
    demo.add("--workers N", "How many cores to use. The default is all.")

    summary = "Check a build's inputs, and say what it would make."
    plan = command("plan [JOB.yaml] --fasta FASTA [flags]", commands.plan, summary)
    summary = "Build a dataset and validate it."
    build = command("build [JOB.yaml] --fasta FASTA --out DIR [flags]", commands.write, summary)
    build.description = summary + _BUILD_EXAMPLES
    for parser in (plan, build):
        parser.add("job JOB.yaml", "A file of options. Flags override it.", nargs="?")
        parser.add_options(BuildConfig, shows_all)

    summary = "Write a targets table for some track files, with proposed numbers."
    targets = command("targets FILES... --out TABLE [flags]", commands.targets, summary)
    targets.add("files FILES", "Track files, folders of them, or patterns.", nargs="+")
    targets.add("--out TABLE", "The table to write.", required=True)
    targets.add(
        "--preset NAME",
        "The preset that you will build with, which decides the bins and the arithmetic. "
        f"The choices are {', '.join(get_args(Preset))}.",
    )
    targets.add(
        "--metadata TSV", "ENCODE's metadata.tsv, which gives each file's assay, sample and strand."
    )
    targets.add("--overwrite", "Replace an existing table.")

    summary = "Read every record of a dataset, and check it."
    validate = command("validate DIR [flags]", commands.validate, summary)
    validate.add("--deep", "Also compute every record again from the inputs.")
    moved = validate.add_argument_group("With --deep, for inputs that have moved")
    for name in INPUTS:
        was = "the original dataset" if name == "source" else f"the file given as {flag(name)}"
        moved.add_argument(flag(name), metavar="PATH", help=f"Where {was} is now.")

    summary = "Show what a dataset holds and how it was made."
    inspect = command("inspect DIR [flags]", commands.inspect, summary)
    inspect.add("--record SPLIT:N", "Show one record, such as train:17.")

    report = command("report DIR [flags]", commands.report, "Write a dataset's report.html.")
    report.add("--against OTHER", "Compare it with another dataset.")
    report.add(
        "--homology-length BP", "With --against, the length of the shortest near-copy to look for."
    )
    report.add(
        "--homology-identity F", "With --against, the lowest identity that counts as a near-copy."
    )
    report.add("--out FILE", "The page to write. The default is report.html in the dataset.")
    for parser in (validate, inspect, report):
        parser.add("dataset DIR", "The dataset's folder.")

    summary = "Make a new dataset from an existing one."
    convert = command("convert DATASET --out DIR [flags]", commands.write, summary)
    convert.add_options(ConvertConfig, shows_all)
    convert.epilog = f"Whatever no flag changes is kept as it is.\n{_BEAM}"

    summary = "Run a model over a dataset, or score its variants."
    predict = command("predict DATASET --model MODEL --out DIR [flags]", commands.predict, summary)
    predict.add(
        "--describe PATTERN",
        "Only list the model's signatures, and the variables whose names match PATTERN.",
        nargs="?",
        const="",
    )
    predict.add_options(PredictConfig, shows_all)

    summary = "List the versions of a scheduled build, or delete older ones."
    versions = command("versions DIR [--keep N]", commands.versions, summary)
    versions.add("folder DIR", "The folder that holds the versions and their `latest`.")
    versions.add(
        "--keep N",
        "Delete what is older than the newest N published versions. The latest version, one that "
        "is being built, and your own files are never deleted.",
    )

    cache = command(
        "cache [--clear]", commands.show_cache, "Show where the cache is, and its size."
    )
    cache.add("--clear", "Empty the cache. Finished datasets do not need it.")

    for parser in chooser.choices.values():
        add = parser.add_argument_group("Output").add_argument
        add("--json", action="store_true", help="Print the result as one JSON object.")
        add("--verbose", action="store_true", help="Show logs and tracebacks.")
    return top, dict(chooser.choices)


class FlagParser(argparse.ArgumentParser):
    """A parser that raises InputError, and refuses a flag that is given twice."""

    def __init__(self, **settings: Any) -> None:
        formatter = functools.partial(argparse.RawDescriptionHelpFormatter, max_help_position=30)
        super().__init__(**settings, allow_abbrev=False, formatter_class=formatter)
        self.register("action", None, _Once)
        self.flags = self._option_string_actions

    def add(self, usage: str, text: str, **settings: Any) -> None:
        """Adds an argument, as in `--out DIR`. One that names no value is a switch."""
        name, _, metavar = usage.partition(" ")
        settings |= {"metavar": metavar} if metavar else {"action": "store_true"}
        self.add_argument(name, help=text, **settings)

    def add_options(self, model: type[Options], shows_all: bool) -> None:
        """Adds a flag for each of a job's options. One that is not given is absent when parsed."""
        self.epilog = _BEAM
        self.add_argument("--help-all", action="help", help="show every flag, and exit")
        group_of = functools.cache(self.add_argument_group)
        for group, name, metavar, text in described(model):
            if not (shows_all or group in (START, MODEL, SCORING) or name in _COMMON):
                text = argparse.SUPPRESS
            add = functools.partial(group_of(group).add_argument, default=argparse.SUPPRESS)
            if name == "source":
                add(name, nargs="?", metavar=metavar, help=text)
            elif metavar:
                action = _ACTIONS[model.about(name).repeats]
                add(flag(name), action=action, metavar=metavar, help=text)
            else:  # the form that restates the default is hidden, and only overrides a job file
                for value, spelling in ((True, flag(name)), (False, flag("no_" + name))):
                    is_hidden = value == bool(model.model_fields[name].default)
                    shown = argparse.SUPPRESS if is_hidden else text
                    add(spelling, dest=name, action=_Switch, nargs=0, const=value, help=shown)

    def error(self, message: str) -> NoReturn:
        near = ""
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            message, near = f"There is no flag {unknown[1]}", suggest(unknown[1], self.flags)
        helper = f"{self.prog} --help{'-all' if '--help-all' in self.flags else ''}"
        raise InputError(f"{message[0].upper()}{message[1:]}.{near} See '{helper}'.")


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
    """Yields each option's group, name, metavar and description, in the order of --help."""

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


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _divide(parser: FlagParser, words: list[str]) -> tuple[list[str], list[str]]:
    """Returns the words that are genobeam's, and those that are Beam's."""
    from genobeam.pipeline.runners.beam_options import takes_value

    own: list[str] = []
    beam: list[str] = []
    rest = iter(_one_file_a_flag(words))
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


def _one_file_a_flag(words: list[str]) -> Iterator[str]:
    """Repeats the flag before each file that a shell made of `--targets *.bw` or `--fasta *.fa`."""
    fits, listing = {"--targets": is_named_as_track, "--fasta": is_named_as_fasta}, ""
    for before, word in zip(["", *words], words, strict=False):
        flag = listing or before
        is_file = flag in fits and fits[flag](word) and not word.startswith("--")
        if listing and is_file:
            yield listing
        listing = flag if is_file else ""
        yield word
