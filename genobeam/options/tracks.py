"""The options of every command that can bin tracks."""

from typing import Annotated, Self

from pydantic import model_validator

from genobeam.options.groups import ROWS, SPLITS, START, TRACKS
from genobeam.options.job import JobOptions
from genobeam.options.kinds import AnyCase, Path, Real, TextEncoding, Whole, option
from genobeam.tracks.transforms import ClipRule
from genobeam.windows.leakage import Policy


class TrackOptions(JobOptions):
    """What every command that can bin tracks takes."""

    targets: Path | None = option(
        None, (START, "TABLE"), "A Basenji targets.txt, listing the tracks to predict.", "input"
    )
    clip: Annotated[ClipRule, AnyCase] | None = option(
        None,
        (TRACKS, "RULE"),
        "What the table's clip column is. By default it is hard, except under the basenji2 "
        "transform in a table with no clip_soft column.",
    )
    blacklist: Path | None = option(
        None, (TRACKS, "BED"), "Regions where coverage is held to the window's baseline.", "input"
    )
    unmappable: Path | None = option(None, (TRACKS, "BED"), "Unmappable regions.", "input")
    unmappable_clip: Real = option(
        1.0, (TRACKS, "F"), "Hold unmappable bins to this quantile of their window.", ge=0, le=1
    )
    decimals: Whole | None = option(
        None, (TRACKS, "N"), "Round targets, which then compress better.", ge=0, le=10
    )
    interpolate: bool = option(False, (TRACKS, ""), "Fill uncovered bases linearly, not with 0.")
    bit_compatible: bool = option(
        False, (TRACKS, ""), "Round as baskerville does, to match its values exactly."
    )
    aliases: Path | None = option(
        None,
        (ROWS, "FILE"),
        "Other names of the contigs: UCSC's chromAlias, an NCBI assembly report, or two columns.",
        "input",
    )
    text_encoding: TextEncoding | None = option(
        None,
        (ROWS, "NAME"),
        "The encoding of text inputs that are not UTF-8, such as cp1250 or shift-jis.",
    )
    skip_bad_rows: bool = option(
        False, (ROWS, ""), "List unusable rows in dropped.tsv, and go on without them."
    )
    leakage: Annotated[Policy, AnyCase] = option(
        "warn",
        (SPLITS, "ACTION"),
        "Where splits share bases: keep, drop the training side, or stop.",
    )

    @model_validator(mode="after")
    def _check_tracks(self) -> Self:
        self._need("targets", "blacklist", "unmappable_clip", "decimals", "interpolate")
        self._need("targets", "bit_compatible", "clip")
        self._need("unmappable", "unmappable_clip")
        return self
