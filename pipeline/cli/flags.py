"""Command-line flags, made from the config models."""

import argparse
import re
from collections.abc import Iterator
from typing import Any, Literal, NoReturn, get_args, get_origin

from genobeam.errors import InputError, suggest
from genobeam.options.groups import GROUPS, PYTHON_ONLY
from genobeam.options.kinds import REPEATED, Options, flag
from genobeam.tracks.listing import is_named_as_track

_FIRST = ("source", "fasta", "model", "out", "preset", "targets", "intervals", "length")


class Parser(argparse.ArgumentParser):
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


def described(model: type[Options]) -> Iterator[tuple[str, str, str, str]]:
    """(group, name, metavar, description) of each option, in the order that people meet them."""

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


def add_options(parser: Parser, model: type[Options]) -> None:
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
            action: Any = _Joined if metavar.endswith(("NAMES", "|NAME", ",...")) else _Once
            if metavar in REPEATED:
                action = "append"
            add(flag(name), action=action, metavar=metavar, help=text, **common)
        else:  # the form that restates the default is there to override a job file
            shown = {not model.model_fields[name].default: text}
            for value, spelling in ((True, flag(name)), (False, flag("no_" + name))):
                help_text = shown.get(value, argparse.SUPPRESS)
                add(spelling, action=_Switch, nargs=0, const=value, help=help_text, **common)


def divide(parser: Parser, words: list[str]) -> tuple[list[str], list[str]]:
    """The words that are genobeam's, and those that are Beam's."""
    from genobeam.pipeline.runners.choice import takes_value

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
