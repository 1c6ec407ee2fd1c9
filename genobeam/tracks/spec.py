"""What a track is: its file, how its reads are counted, and the arithmetic of its targets."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import BaseModel, ConfigDict

from genobeam.arrays import Array
from genobeam.errors import quote
from genobeam.inputs.files import InputFile
from genobeam.storage import cache

Count: TypeAlias = Literal["cuts", "5prime", "coverage"]

UNMAPPED, REVERSE, FIRST, SECOND = 0x4, 0x10, 0x40, 0x80
"""SAM flags."""
USUALLY_EXCLUDED = 0xF04
"""Unmapped, secondary, failed, duplicate and supplementary alignments."""
READ_COLUMNS = (
    *("count", "shift", "strand", "library"),
    *("min_mapq", "exclude_flags", "require_flags", "barcodes", "barcodes_cluster"),
)
"""The columns of a targets table that say how reads are counted."""

_LARGEST_SHIFT = 1000
_SHIFT = re.compile(r"([-+]?[0-9]{1,9})\s*/\s*([-+]?[0-9]{1,9})")

TransformName: TypeAlias = Literal["baskerville", "borzoi", "basenji2", "alphagenome"]
DEFAULT_TRANSFORM: TransformName = "baskerville"
ClipRule: TypeAlias = Literal["soft", "hard"]
TargetType: TypeAlias = Literal["float16", "float32"]
Pool: TypeAlias = Literal["sum", "mean", "max", "median"]
_ROOTED: dict[str, Pool] = {"sum_sqrt": "sum", "mean_sqrt": "mean", "avg_sqrt": "mean"}
OUTPUT_COLUMNS = ("output", "bin", "between_bases")
"""The columns of a targets table that say which feature holds a track, and in what bins."""
TOTAL_COLUMNS = ("depth", "depth_factor", "nonzero_mean")
"""Those that concern a track's sums over the whole genome."""
PATHS: dict[str, Any] = {"file": True, "reads": {"barcodes"}}
"""The fields of a spec that say only where its files are."""
PATHS["merged"] = {"__all__": dict(PATHS)}
_LABELS = PATHS | dict.fromkeys(
    ["identifier", "description", "strand_pair", "lone_strand", *OUTPUT_COLUMNS], True
)
_LABELS |= {"depth": True, "nonzero_mean": True}
"""The fields of a spec that have no effect on its track's values in a given grid of bins."""


class Counting(BaseModel):
    """The columns of a targets table that concern a file of reads, with every blank filled in."""

    model_config = ConfigDict(frozen=True)

    count: Count
    shift: tuple[int, int] = (0, 0)
    """What is added to the position of the 5' base of a forward read, and of a reverse one."""
    strand: Literal["", "+", "-"] = ""
    library: Literal["", "forward", "reverse"] = ""
    """How the first read of a pair lies to its transcript. If blank, `strand` is a read's own."""
    min_mapq: int = 0
    exclude_flags: int = UNMAPPED
    require_flags: int = 0
    barcodes: str = ""
    """The path of the list of cells that count."""
    barcodes_hash: str = ""
    barcodes_cluster: str = ""
    """If set, `barcodes` is a table of cells, and those of this cluster count."""

    @property
    def of_all_clusters(self) -> "Counting":
        """What the rows for the clusters of one table share, and can be counted together by."""
        return self.model_copy(update={"barcodes_cluster": "*"}) if self.barcodes_cluster else self

    def in_words(self) -> str:
        """Describes the counting, less the strand and the barcodes, which differ by row."""
        words = {
            "cuts": f"cut sites, shifted by {shift_text(self.shift)}",
            "5prime": "5' ends, unshifted",
            "coverage": "coverage",
        }[self.count]
        if self.library:
            words += f", from a {self.library} library"
        if self.min_mapq:
            words += f", with a MAPQ of {self.min_mapq} or more"
        if self.require_flags:
            words += f", with all the flags in {self.require_flags}"
        if self.exclude_flags == USUALLY_EXCLUDED:
            words += ", without duplicate, failed, secondary or supplementary alignments"
        elif self.exclude_flags != UNMAPPED:
            words += f", with none of the flags in {self.exclude_flags}"
        return words


def read_shift(value: object) -> tuple[int, int]:
    """Reads `+4/-4`, or a pair of numbers. Raises ValueError for anything else."""
    text = "/".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    found = _SHIFT.fullmatch(text.strip().replace("\N{MINUS SIGN}", "-"))
    if found is None:
        raise ValueError(f"{quote(text)} is not a shift for each strand, such as 4/-4")
    forward, reverse = int(found[1]), int(found[2])
    if max(abs(forward), abs(reverse)) > _LARGEST_SHIFT:
        raise ValueError(f"{text} is over the limit of {_LARGEST_SHIFT:,} bp")
    return forward, reverse


def shift_text(shift: tuple[int, int]) -> str:
    """Returns a shift as it is written, such as `+4/-4`."""
    return "/".join(f"{bases:+d}" if bases else "0" for bases in shift)


class Replicate(BaseModel):
    """One of the rows that a merged track is made from. Its fields are those of a `TrackSpec`."""

    model_config = ConfigDict(frozen=True)

    file: str
    format: str
    w5_scale: float
    reads: Counting | None
    weight: float
    """The track's bases are the sum of its replicates' bases, each times this."""


class TrackSpec(BaseModel):
    """A row of a targets table. With the transform, it is the whole rule for a track's values."""

    model_config = ConfigDict(frozen=True)

    identifier: str
    description: str = ""
    file: str
    sum_stat: str
    scale: float = 1.0
    clip: float | None = None
    clip_soft: float | None = None
    strand_pair: int
    """The position of the track for the opposite strand; its own if it has none."""

    # A manifest may lack the fields below. The defaults then say how its tracks were read.
    format: str = ""
    """A key of `formats.FORMATS`."""
    sign_first: bool = False
    """The bases are turned over before anything else, and only the size of `scale` is left."""
    w5_scale: float = 1.0
    """The file's values are divided by this."""
    reads: Counting | None = None
    """For a file of reads, how they are counted."""
    lone_strand: bool = False
    """The track may be one strand and has no pair, so it cannot be reverse-complemented."""
    output: str = ""
    """The name of its output, if the table names any."""
    bin: int | None = None
    """The width of its bins, unless that is the dataset's."""
    between_bases: bool = False
    """Each value belongs to the gap before its base, as a cut site does."""
    merged: tuple[Replicate, ...] = ()
    """If it is the mean of several rows, all of them. Its `file` is then the first's."""
    depth: float | None = None
    """The total over the genome that it is scaled to, together with its opposite strand."""
    depth_factor: float = 1.0
    """What its bases are multiplied by for that, before anything else."""
    nonzero_mean: float | None = None
    """The mean of its scaled bases that are not 0, averaged with its opposite strand's."""

    @property
    def full_name(self) -> str:
        """Its identifier, after its output's name if it has one."""
        return f"{self.output}/{self.identifier}" if self.output else self.identifier

    @property
    def feature(self) -> str:
        """The name of the feature that holds it."""
        return f"target/{self.output}" if self.output else "target"

    @property
    def factor(self) -> float:
        """The part of `scale` that is left once `sign_first` has been applied."""
        return -self.scale if self.sign_first else self.scale

    def replicate(self, number: int) -> "TrackSpec":
        """Returns the spec by which one of the files of a merged track is read."""
        fields = {name: value for name, value in self.merged[number] if name != "weight"}
        return self.model_copy(update=fields | {"merged": ()})

    def softened(self) -> "TrackSpec":
        """Returns the spec with its `clip` as a soft threshold."""
        if self.clip is None:
            return self
        return self.model_copy(update={"clip": None, "clip_soft": self.clip})


class Statistic(NamedTuple):
    """A `sum_stat`: how bases are pooled, the function applied next, and its inverse."""

    pool: Pool
    squash: Callable[[Array], Array] = np.asarray
    unsquash: Callable[[Array], Array] = np.asarray


class Head(NamedTuple):
    """How a model has one of its outputs."""

    bin: int
    between_bases: bool = False


@dataclass(frozen=True)
class Transform:
    """One published recipe for turning pooled bases into targets."""

    statistics: dict[str, Statistic]
    scales_first: bool
    soft_offset: int
    clips_at_zero: bool = False
    clip_was_soft: bool = False
    """The recipe's tables had no `clip_soft` column, and their `clip` was the soft threshold."""
    baseline_percentile: int = 50
    blacklist_replaces: bool = False
    """Blacklisted bases become the baseline, instead of being held within it."""
    pools_float16: bool = False
    """The recipe's script pools bases as float16, and --bit-compatible does the same."""
    heads: dict[str, Head] = field(default_factory=dict)
    """By name, the outputs of a model that scales and clips its targets itself."""

    def with_sign_first(self, track: TrackSpec) -> TrackSpec:
        """Returns the spec with a negative scale's sign applied first, even if its size is last."""
        if track.scale > 0 or self.scales_first:
            return track
        return track.model_copy(update={"sign_first": True})

    def forward(self, pooled: Array, track: TrackSpec) -> Array:
        """Returns the targets of pooled values, in their precision, or NaN where undefined.

        The bases must have their depth, and have been scaled if `scales_first`, and turned over if
        `sign_first`.
        """
        with np.errstate(invalid="ignore", over="ignore"):
            values = self.statistics[track.sum_stat].squash(pooled)
            if (soft := track.clip_soft) is not None and (over := values > soft).any():
                offset, values = self.soft_offset, values.copy()
                values[over] = soft - offset + np.sqrt(values[over] - soft + offset)
            if track.clip is not None:
                values = values.clip(0 if self.clips_at_zero else -track.clip, track.clip)
            return values if self.scales_first else track.factor * values

    def inverse(self, targets: Array, track: TrackSpec) -> Array:
        """Returns the pooled coverage of targets. What `clip` cut off cannot be recovered."""
        values = targets if self.scales_first else targets / track.factor
        if (soft := track.clip_soft) is not None:
            offset = self.soft_offset
            values = np.where(values > soft, soft - offset + (values - soft + offset) ** 2, values)
        values = self.statistics[track.sum_stat].unsquash(values) / track.depth_factor
        if self.scales_first:
            return values / track.scale
        return -values if track.sign_first else values

    def ceiling(self, track: TrackSpec) -> float | None:
        """Returns the target value of a bin that was clipped."""
        if track.clip is None:
            return None
        return track.clip if self.scales_first else abs(track.clip * track.scale)


def _shifted_root(pool: Pool) -> Statistic:
    return Statistic(pool, lambda x: np.sqrt(1 + x) - 1, lambda y: (y + 1) ** 2 - 1)


def _three_quarters(x: Array) -> Array:
    """Returns x ** 0.75, the same on every CPU. NumPy's power differs under AVX-512."""
    root = np.sqrt(x, dtype=np.float64)
    return np.asarray(root * np.sqrt(root), x.dtype)


def _power(pool: Pool) -> Statistic:
    return Statistic(pool, _three_quarters, lambda y: np.maximum(y, 0) ** (4 / 3))


_COMMON = {
    "sum": Statistic("sum"),
    "mean": Statistic("mean"),
    "avg": Statistic("mean"),
    "max": Statistic("max"),
    "median": Statistic("median"),
    "peak": Statistic("mean", lambda x: np.sqrt(4 * x).clip(0, 1), lambda y: y**2 / 4),
}
_EXP75 = Statistic(
    "sum", lambda x: _three_quarters(1 + x) - 1, lambda y: np.maximum(y + 1, 0) ** (4 / 3) - 1
)

TRANSFORMS: dict[str, Transform] = {
    "baskerville": Transform(
        _COMMON
        | {name: _shifted_root(pool) for name, pool in _ROOTED.items()}
        | {"sum_exp75": _EXP75},
        scales_first=True,
        soft_offset=1,
    ),
    "borzoi": Transform(
        _COMMON | {name: _power(pool) for name, pool in _ROOTED.items()},
        scales_first=False,
        soft_offset=0,
    ),
    "basenji2": Transform(
        _COMMON,
        scales_first=False,
        soft_offset=0,
        clips_at_zero=True,
        clip_was_soft=True,
        baseline_percentile=10,
        blacklist_replaces=True,
        pools_float16=True,
    ),
    "alphagenome": Transform(
        {"sum": _COMMON["sum"]},
        scales_first=False,
        soft_offset=0,
        heads={
            "atac": Head(1),
            "dnase": Head(1, between_bases=True),
            "cage": Head(1),
            "procap": Head(1),
            "rna_seq": Head(1),
            "chip_tf": Head(128),
            "chip_histone": Head(128),
        },
    ),
}


class Track(NamedTuple):
    """A row of a targets table, with its identified file."""

    spec: TrackSpec
    file: InputFile
    merged: tuple[InputFile, ...] = ()
    """The file of each of the spec's `merged`."""

    @property
    def files(self) -> tuple[InputFile, ...]:
        """All that it is read from."""
        return self.merged or (self.file,)

    @property
    def replicates(self) -> list["Track"]:
        """A track for each of its files."""
        specs = map(self.spec.replicate, range(len(self.merged)))
        return list(map(Track, specs, self.merged)) or [self]

    @property
    def key(self) -> str:
        """A name that tracks share if their bins are the same."""
        return cache.key(
            [file.digest for file in self.files], self.spec.model_dump(exclude=_LABELS)
        )

    @property
    def bases_key(self) -> str:
        """A name that tracks share if their files give the same bases."""
        fields = self.spec.model_dump(include={*Replicate.model_fields, "merged"}, exclude=PATHS)
        return cache.key([file.digest for file in self.files], fields)

    @property
    def reading(self) -> tuple[object, ...]:
        """A value that tracks share if one open file can serve them."""
        return self.files, *(
            (each.format, each.w5_scale) for each in self.spec.merged or [self.spec]
        )
