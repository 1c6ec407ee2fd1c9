"""The options of `WriteDataset`, and what it learns from the steps before it."""

from dataclasses import dataclass, field
from typing import ClassVar

from genobeam.inputs.files import InputFile
from genobeam.options.groups import SPLITS, TRACKS, WINDOWS
from genobeam.options.kinds import WINDOW_SIZE, Whole, option
from genobeam.options.leakage import LeakageOptions
from genobeam.records.schema import StoredFeature
from genobeam.tracks.transforms import TrackSpec


class WriteConfig(LeakageOptions):
    command: ClassVar[str] = "WriteDataset"

    crop: Whole = option(0, (WINDOWS, "BP"), "Unlabelled bases at each end of a window.", ge=0)
    bin: Whole | None = option(None, (TRACKS, "BP"), "Bin width in base pairs.", **WINDOW_SIZE)
    seed: Whole = option(0, (SPLITS, "N"), "Decides the order of the records.")

    def arguments(self) -> list[str]:
        return []


@dataclass(frozen=True)
class Facts:
    """What is true of every window in a collection, and is not written in the windows."""

    fasta: InputFile | None = None
    aliases: InputFile | None = None
    contigs: dict[str, int] = field(default_factory=dict)
    encoding: str = "uint8"
    crop: int | None = None
    bin: int | None = None
    tracks: list[TrackSpec] = field(default_factory=list)
    transform: str | None = None
    targets_text: bytes | None = None
    inputs: dict[str, InputFile] = field(default_factory=dict)
    """The files that the targets come from."""
    features: dict[str, StoredFeature] = field(default_factory=dict)
    classes: dict[str, list[str]] = field(default_factory=dict)
    folds: dict[str, list[str]] = field(default_factory=dict)
