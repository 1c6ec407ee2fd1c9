"""The options of every command that can bin tracks."""

from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from genobeam.errors import InputError
from genobeam.options.groups import ROWS, START, TRACKS
from genobeam.options.job import JobOptions
from genobeam.options.kinds import AnyCase, Path, Paths, Real, TextEncoding, Whole, option
from genobeam.tracks.counting import Count, read_shift
from genobeam.tracks.transforms import ClipRule, TargetType


class TrackOptions(JobOptions):
    """What every command that can bin tracks takes."""

    targets: Paths | None = option(
        None,
        (START, "TRACKS"),
        "The tracks to predict: a table like Basenji's targets.txt, a folder, a pattern such as "
        "'*.bw', or track files.",
        "input",
    )
    clip: Annotated[ClipRule, AnyCase] | None = option(
        None,
        (TRACKS, "RULE"),
        "Whether the targets table's clip column is a hard limit, or a soft one above which "
        "values grow as a square root. It is hard by default, except under the basenji2 transform "
        "in a table with no clip_soft column.",
    )
    count: Annotated[Count, AnyCase] | None = option(
        None,
        (TRACKS, "WHAT"),
        "What to count in files of reads or fragments: shifted cut sites, unshifted 5' ends, or "
        "every aligned base. The targets table can override this.",
    )
    cut_shift: Annotated[tuple[int, int], BeforeValidator(read_shift)] | None = option(
        None,
        (TRACKS, "F/R"),
        "Count cut sites, moving the 5' ends of forward and reverse reads by this much. Give +4/-4 "
        "for ATAC-seq reads, or 0/+1 for 10x fragments, to equal ChromBPNet.",
    )
    min_mapq: Whole | None = option(
        None, (TRACKS, "N"), "Count only reads with at least this mapping quality.", ge=0, le=255
    )
    blacklist: Path | None = option(
        None,
        (TRACKS, "BED"),
        "Regions of artefacts. Coverage in them is limited to the window's baseline, which is its "
        "median under the default transform.",
        "input",
    )
    unmappable: Path | None = option(
        None,
        (TRACKS, "BED"),
        "Regions where reads cannot be mapped. The bins that they overlap are marked as "
        "unmappable.",
        "input",
    )
    unmappable_clip: Real = option(
        1.0,
        (TRACKS, "F"),
        "Limit the value of each unmappable bin to this quantile of all the bins in its window.",
        ge=0,
        le=1,
    )
    target_dtype: Annotated[TargetType, AnyCase] | None = option(
        None,
        (TRACKS, "NAME"),
        "How targets are stored. By default they are float16, or float32 if float16 cannot hold "
        "them. Asking for float16 limits them to 65,504.",
    )
    decimals: Whole | None = option(
        None,
        (TRACKS, "N"),
        "Round targets to this many decimal places, so that they compress better.",
        ge=0,
        le=10,
    )
    interpolate: bool = option(
        False,
        (TRACKS, ""),
        "Fill bases that a track does not cover by linear interpolation, instead of with 0.",
    )
    bit_compatible: bool = option(
        False, (TRACKS, ""), "Round as baskerville does, to match its values exactly."
    )
    aliases: Path | None = option(
        None,
        (ROWS, "FILE"),
        "A file of other names for the contigs: UCSC's chromAlias, an NCBI assembly report, or "
        "two columns of names.",
        "input",
    )
    text_encoding: TextEncoding | None = option(
        None,
        (ROWS, "NAME"),
        "The encoding of text inputs that are not UTF-8, such as cp1250 or shift-jis.",
    )
    skip_bad_rows: bool = option(
        False,
        (ROWS, ""),
        "Leave out input rows that cannot be used, and list them in dropped.tsv, instead of "
        "stopping.",
    )

    @property
    def target_paths(self) -> tuple[str, ...]:
        return (self.targets,) if isinstance(self.targets, str) else self.targets or ()

    @property
    def uses_blacklist(self) -> bool:
        return bool(self.targets)

    @model_validator(mode="after")
    def _check_tracks(self) -> Self:
        if not self.uses_blacklist:
            self._need("targets", "blacklist")
        self._need("targets", "unmappable_clip", "target_dtype", "decimals", "interpolate")
        self._need("targets", "bit_compatible", "clip", "count", "cut_shift", "min_mapq")
        self._need("unmappable", "unmappable_clip")
        if self.bit_compatible and self.target_dtype == "float32":
            raise InputError("--bit-compatible stores float16. Leave --target-dtype out.")
        return self
