"""How a version differs from the one before it, and which differences hold it back."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from genobeam.errors import counted, some

_SHOWN = 8


class InputChanges(BaseModel):
    """The paths of the input files that differ."""

    added: list[str] = []
    removed: list[str] = []
    changed: list[str] = []


class OptionChange(BaseModel):
    """An option's value in each version."""

    was: Any
    now: Any


class TrackChanges(BaseModel):
    """The identifiers of the tracks that differ."""

    added: list[str] = []
    gone: list[str] = []
    emptied: list[str] = []
    """Those that had values, and are now zero in every bin. A plan cannot know them."""


class SplitChange(BaseModel):
    """The records of a split that came and went. A record is known by its window."""

    before: int
    gained: int
    lost: int
    replaced: int = 0
    """Of those lost, the ones that a gained record stands in for, as when a summit shifts."""

    @property
    def is_loss(self) -> bool:
        """Whether over a fifth of the records are gone, with none in their place."""
        return 5 * (self.lost - self.replaced) > self.before


class Changes(BaseModel):
    """What changed since an earlier version."""

    since: str
    """That version's name in the folder of versions."""
    inputs: InputChanges
    options: dict[str, OptionChange]
    tracks: TrackChanges
    splits: dict[str, SplitChange]
    other: str | None = None
    """Where no input, option or track differs, or genobeam's rules do, what else differs."""

    def losses(self) -> list[str]:
        """Words each change that keeps a version from becoming `latest`."""
        tracks = {"lost {}": self.tracks.gone, "has {} that became empty": self.tracks.emptied}
        return [
            f"{what.format(counted(len(names), 'track'))} ({some(names, _SHOWN)})"
            for what, names in tracks.items()
            if names
        ] + [
            f"lost {split.lost - split.replaced:,} of the {split.before:,} records of {name}"
            for name, split in self.splits.items()
            if split.is_loss
        ]

    def lines(self, short: Callable[[str], str]) -> list[str]:
        """Words every change. `short` gives a path as it is to be shown."""
        lines = [
            f"{counted(len(paths), 'input')} {what}: {some([*map(short, paths)], _SHOWN)}"
            for what, paths in self.inputs
            if paths
        ]
        lines += [option_change(name, each.was, each.now) for name, each in self.options.items()]
        lines += [
            f"{counted(len(names), 'track')} {what}: {some(names, _SHOWN)}"
            for what, names in self.tracks
            if names
        ]
        lines += [self.other] if self.other else []
        records = [
            f"{name} gained {counted(split.gained, 'record')} and lost {split.lost:,}"
            + (f" ({split.replaced:,} of them replaced)" if split.replaced else "")
            for name, split in self.splits.items()
            if split.gained or split.lost
        ]
        return lines + (records or ["no record was gained or lost"])


def option_change(name: str, was: object, now: object) -> str:
    """Words the change of an option's value."""
    return f"--{name.replace('_', '-')} was {_shown(was)}, is {_shown(now)}"


def _shown(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value)) or "unset"
    return "unset" if value is None else str(value)
