"""The options of `convert`."""

from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from genobeam.commands.derived.config import FromDatasetOptions
from genobeam.options.format import FormatOptions
from genobeam.options.groups import START, STORAGE, TRACKS
from genobeam.options.kinds import WINDOW_SIZE, AnyCase, Names, Path, Whole, option
from genobeam.options.tracks import TrackOptions
from genobeam.records.compression import Compression
from genobeam.records.encodings import EncodingName
from genobeam.tracks.transforms import TransformName


class ConvertConfig(FromDatasetOptions, TrackOptions, FormatOptions):
    """What is not given stays as it is in the source, except the format."""

    command: ClassVar[str] = "convert"

    fasta: Path | None = option(
        None, (START, "FASTA"), "The genome, which the stored bases must match.", "input"
    )
    length: Whole | None = option(
        None, (START, "BP"), "Widen each record to this, with --fasta. Targets stay.", **WINDOW_SIZE
    )
    tracks: Names = option((), (TRACKS, "NAMES"), "Keep these: identifiers, or positions from 0.")
    bin: Whole | None = option(
        None, (TRACKS, "BP"), "Bases a bin, for a dataset that has none yet.", **WINDOW_SIZE
    )
    transform: Annotated[TransformName, AnyCase] | None = option(
        None, (TRACKS, "NAME"), "The tracks' arithmetic, for a dataset that does not record it."
    )
    encoding: Annotated[EncodingName, AnyCase] | None = option(
        None, (STORAGE, "NAME"), "How sequence is stored."
    )
    compression: Annotated[Compression, AnyCase] | None = option(  # type: ignore[assignment]
        None, (STORAGE, "KIND"), "How shards are compressed."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._need("targets", "bin")
        self._need("unmappable_clip", "unmappable")
        return self
