"""The kinds of value that options take, and the base of every command's options."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from genobeam import limits, storage
from genobeam.errors import InputError, quote, some, suggest
from genobeam.inputs import frames, numbers, text

START, WINDOWS, ROWS, SPLITS = "Common options", "Windows", "Intervals and variants", "Splits"
TRACKS, STORAGE, RUNNING = "Tracks", "Storage", "Running"
MODEL, SCORING, LABELS = "Model", "Variant scores", "Labels"
GROUPS = (START, MODEL, SCORING, WINDOWS, ROWS, LABELS, SPLITS, TRACKS, STORAGE, RUNNING)
PYTHON_ONLY = "Python only"
"""An option that has no flag."""

Role = Literal["content", "input", "output", "run"]
"""An option shapes the dataset, names a file whose content does, names a folder to write, or only
says how to run."""
_WINDOW_UNIT = 4096
"""Long windows and their crops, such as 196,608 and 40,960, are multiples of it."""


@dataclass(frozen=True)
class OptionInfo:
    """What defines an option, besides its type, default, description and bounds."""

    group: str
    """The heading that it is listed under."""
    metavar: str
    """The name of its value. A switch has none."""
    role: Role
    repeats: Literal["refused", "joined", "listed"] = "refused"
    """What a repeated flag means. Values are joined by commas, or listed if they may hold one."""
    separator: str = ","
    """What stands between its items in one flag."""
    needs: str = ""
    """Options, separated by spaces, without one of which it has no effect."""
    excludes: str = ""
    """Options, separated by spaces, that it does not go with."""


def option(
    default: Any, about: tuple[str, str], help: str, role: Role = "content", **more: Any
) -> Any:
    """Defines an option once, for flags, YAML keys and the reference page.

    `about` is its group and metavar. `more` holds the bounds `ge`, `gt` and `le`, and any other
    fields of `OptionInfo`.
    """
    bounds = {name: more.pop(name) for name in ("ge", "gt", "le") if name in more}
    field = Field(default, description=help, **bounds)
    field.metadata.append(OptionInfo(*about, role, **more))
    return field


def _path(value: object) -> object:
    if not isinstance(value, str | os.PathLike):
        return value
    path = storage.absolute(value)
    if any("\ud800" <= letter <= "\udfff" for letter in path):
        raise ValueError(f"the path {quote(path)} is not valid UTF-8; rename it")
    return path


def _paths(value: object) -> object:
    """Reads one path as a text, and several as a tuple."""
    if not isinstance(value, Iterable) or isinstance(value, str):
        return _path(value)
    if not (paths := tuple(map(_path, value))):
        raise ValueError("the list of files is empty")
    return paths if len(paths) > 1 else paths[0]


def _whole(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"{value} is not a number")
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not re.search(r"\d[,\s]+\d|\.\d{3}$", text):
        return numbers.whole_number(text)
    if not re.fullmatch(r"-?[1-9]\d{0,2}(([,\s])\d{3}(\2\d{3})*|(\.\d{3}){2,})", text):
        raise ValueError(f"{quote(text)} is not one whole number; give one, with no separator")
    number = numbers.whole_number(text)
    # No item of a list starts with 0, and two sizes do not join to make a model's window.
    if re.fullmatch(r"-?\d+([,\s][1-9]\d\d)+", text) and number % _WINDOW_UNIT:
        raise ValueError(
            f"{quote(text)} may be a list, and this takes one number; if you mean {number}, write "
            "it with no separator"
        )
    return number


def _real(value: object) -> object:
    if not isinstance(value, str):
        return value
    if "," in value and not re.fullmatch(r"0,(?!1$)\d+%?", value.strip()):
        raise ValueError(
            f"{quote(value)} may be a list; give one number, with a point for decimals"
        )
    return float(numbers.number(value.strip().removesuffix("%"))) / (100 if "%" in value else 1)


def names_of(value: object) -> tuple[str, ...]:
    """Reads names from a list or from text with commas, without repeats."""
    if isinstance(value, str):
        value = value.split(",")
    if not isinstance(value, list | tuple | range):
        value = [value]
    if any(not isinstance(item, str | int) for item in value):
        raise ValueError("expected names, separated by commas")
    return tuple(dict.fromkeys(str(item).strip() for item in value if str(item).strip()))


def _held_out(value: object) -> object:
    """Reads 0 or a decimal below 1 as a fraction, and anything else, 1 too, as contig names."""
    if isinstance(value, float):
        if not 0 <= value < 1:
            raise ValueError(f"{value} is not a fraction from 0 to below 1")
        return value
    try:
        share = _real(str(value))
    except ValueError:
        names = names_of(value)
        if len(names) > 1 and any(re.fullmatch(r"0?\.\d+|[\d.]+%", name) for name in names):
            raise ValueError(f"give one fraction, or names, and not {some(names)}") from None
        return names
    # "0,2" is a list, for all that it reads as a decimal in some languages.
    is_share = isinstance(share, float) and 0 <= share < 1 and "," not in str(value)
    return share if is_share else names_of(value)


def _word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Path = Annotated[str, BeforeValidator(_path)]
Paths = Annotated[str | tuple[str, ...], BeforeValidator(_paths)]
Whole = Annotated[int, BeforeValidator(_whole)]
Real = Annotated[float, BeforeValidator(_real)]
Names = Annotated[tuple[str, ...], BeforeValidator(names_of)]
HeldOut = Annotated[float | tuple[str, ...], BeforeValidator(_held_out)]
TextEncoding = Annotated[str, AfterValidator(text.normal_name)]
AnyCase = BeforeValidator(_word)
WINDOW_SIZE: dict[str, Any] = {"ge": 1, "le": limits.WINDOW_LENGTH}
"""The bounds of a number of bases within one window."""


def flag(name: str) -> str:
    """Returns the flag of an option."""
    return "--" + name.replace("_", "-")


class Options(BaseModel):
    """A group of options. A command's options inherit from each of its groups.

    They are frozen, and checked on construction, which raises InputError.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")
    command: ClassVar[str]
    _given: frozenset[str] = frozenset()
    """The options that the caller named, as against those that a preset filled in."""

    def __init__(self, /, **values: Any) -> None:
        for name in filter(values.__contains__, self.named("input")):
            if frames.is_frame(values[name]):
                scratch = storage.absolute(values["scratch"]) if values.get("scratch") else None
                values[name] = frames.save(values[name], name, scratch)
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            problems = dict.fromkeys(self._explain(problem) for problem in error.errors())
            raise InputError("\n".join(problems)) from None
        self._given = frozenset(values)

    @classmethod
    def about(cls, name: str) -> OptionInfo:
        """Returns the definition of an option."""
        metadata = cls.model_fields[name].metadata
        return next(item for item in metadata if isinstance(item, OptionInfo))

    @classmethod
    def named(cls, role: Role) -> list[str]:
        """Names the options that have a role."""
        return [name for name in cls.model_fields if cls.about(name).role == role]

    @classmethod
    def fault_in(cls, name: str, value: object) -> str | None:
        """Says what is wrong with one option's value, whatever the other options are."""
        try:
            pydantic.TypeAdapter(cls.model_fields[name].rebuild_annotation()).validate_python(value)
        except pydantic.ValidationError as error:
            return cls._explain({**error.errors()[0], "loc": (name,)}).replace(flag(name), name, 1)
        return None

    def is_set(self, name: str) -> bool:
        """Says whether an option has another value than its default."""
        return bool(getattr(self, name) != type(self).model_fields[name].default)

    def changed(self, /, **values: Any) -> Self:
        """Returns the options with some other values, checked again."""
        return type(self)(**self.model_dump(include=set(self._given)) | values)

    def resolved(self) -> dict[str, Any]:
        """Returns the options that shape the dataset, as the fingerprint takes them."""
        return self.model_dump(mode="json", include=set(self.named("content")))

    @model_validator(mode="after")
    def _check_related(self) -> Self:
        given = list(filter(self.is_set, type(self).model_fields))
        for name in given:
            needs, excludes = self.about(name).needs.split(), self.about(name).excludes.split()
            if needs and not set(needs).intersection(given):
                wanted = " or ".join(map(flag, needs))
                raise InputError(f"{flag(name)} has no effect without {wanted}.")
            if others := [other for other in excludes if other in given]:
                raise InputError(f"{flag(name)} does not go with {flag(others[0])}. Leave one out.")
        return self

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        name = str(problem["loc"][0]) if problem["loc"] else ""
        if problem["type"] == "extra_forbidden":
            return f"There is no option {quote(name)}.{suggest(name, cls.model_fields)}"
        if problem["type"] == "missing":
            return f"{flag(name)} is required. {cls.model_fields[name].description}"
        if problem["type"] == "value_error":
            reason = str(problem["ctx"]["error"])
            return f"{flag(name)}: {reason.removesuffix('.')}." if name else reason
        if problem["type"] == "string_type" and name in cls.named("input"):
            kind = type(problem["input"]).__name__
            return f"{flag(name)} takes a path or, for a table, a data frame, and not a {kind}."
        reason = problem["msg"].replace("Input should", "it should")
        return f"{flag(name)} cannot be {quote(problem['input'])}: {reason}."
