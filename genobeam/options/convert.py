"""The options of `convert`."""

from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from genobeam.errors import InputError
from genobeam.options.groups import (
    ENCODING_HELP,
    FormatOptions,
    FromDatasetOptions,
    LeakageOptions,
    TrackOptions,
)
from genobeam.options.kinds import (
    START,
    STORAGE,
    TRACKS,
    WINDOW_SIZE,
    AnyCase,
    Names,
    Paths,
    Whole,
    option,
)
from genobeam.records.compression import Compression
from genobeam.records.encodings import EncodingName
from genobeam.tracks.spec import TransformName


class ConvertConfig(TrackOptions, FromDatasetOptions, FormatOptions, LeakageOptions):
    """The options of `convert`. What is not given stays as in the source, but for the format."""

    command: ClassVar[str] = "convert"

    fasta: Paths | None = option(
        None,
        (START, "FASTA"),
        "The genome, or the genomes. The dataset's stored bases must match.",
        "input",
        repeats="listed",
    )
    length: Whole | None = option(
        None,
        (START, "BP"),
        "Widen each window to this many base pairs, taken from --fasta. Targets do not change.",
        **WINDOW_SIZE,
    )
    tracks: Names = option(
        (),
        (TRACKS, "NAMES"),
        "Keep only these tracks, given as identifiers or as positions from 0.",
        repeats="joined",
    )
    bin: Whole | None = option(
        None,
        (TRACKS, "BP"),
        "Bin width in base pairs, for a dataset that has no bins yet.",
        **WINDOW_SIZE,
        needs="targets",
    )
    transform: Annotated[TransformName, AnyCase] | None = option(
        None,
        (TRACKS, "NAME"),
        "The formulas that made the targets, for a dataset that does not record them.",
    )
    encoding: Annotated[EncodingName, AnyCase] | None = option(
        None, (STORAGE, "NAME"), ENCODING_HELP
    )
    compression: Annotated[Compression, AnyCase] | None = option(  # type: ignore[assignment]
        None, (STORAGE, "KIND"), "How shards are compressed."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.unmappable and not self.is_set("unmappable_clip"):
            raise InputError("--unmappable has no effect without --unmappable-clip.")
        return self
