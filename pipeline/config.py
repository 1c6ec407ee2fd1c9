"""Every option, defined once. Flags, YAML keys and docs/options.md all come from here."""

from importlib import resources
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import model_validator

from genobeam import limits
from genobeam.errors import InputError
from genobeam.pipeline import job_file
from genobeam.pipeline.options import (
    AnyCase,
    HeldOut,
    Names,
    Options,
    Path,
    Real,
    Whole,
    flag,
    option,
)
from genobeam.records.compression import Compression
from genobeam.records.encodings import EncodingName
from genobeam.tracks.transforms import DEFAULT_TRANSFORM, TransformName
from genobeam.windows.leakage import Policy
from genobeam.windows.rows import Edge

START, WINDOWS, ROWS, SPLITS = "Start here", "Windows", "Given rows", "Splits"
TRACKS, STORAGE, RUNNING = "Tracks", "Storage", "Running"
MODEL = "Model"
GROUPS = (START, MODEL, WINDOWS, ROWS, SPLITS, TRACKS, STORAGE, RUNNING)
DEFAULT_SHARE = 0.1
"""Of the windows, for each of valid and test."""
Preset = Literal["basenji2", "enformer", "borzoi"]

_BASES: dict[str, Any] = {"ge": 1, "le": limits.WINDOW_LENGTH}


class JobOptions(Options):
    """What every command that writes a dataset takes."""

    out: Path | None = option(
        None, (START, "DIR"), "The dataset's folder. It may hold {date} and {fingerprint}.", "run"
    )
    compression: Annotated[Compression, AnyCase] = option(
        "zlib", (STORAGE, "KIND"), "How shards are compressed."
    )
    compression_level: Whole | None = option(
        None, (STORAGE, "N"), "zlib's level, 1 to 9, in place of the fast default.", ge=1, le=9
    )
    records_per_shard: Whole | None = option(
        None, (STORAGE, "N"), "By default, shards are sized by bytes.", ge=1, le=limits.WINDOWS
    )
    overwrite: bool = option(
        False, (RUNNING, ""), "Replace a dataset made from other inputs or options.", "run"
    )
    workers: Whole | None = option(
        None,
        (RUNNING, "N"),
        "By default, the cores that this process may use.",
        "run",
        ge=1,
        le=4096,
    )
    scratch: Path | None = option(
        None, (RUNNING, "DIR"), "Where binned tracks are kept; by default, in the cache.", "run"
    )
    shared_paths: bool = option(
        False, (RUNNING, ""), "Declare that a cluster's workers see the same local paths.", "run"
    )
    wait: bool = option(
        True, (RUNNING, ""), "Exit as soon as a cluster has accepted the job.", "run"
    )
    lease_seconds: Whole = option(
        900,
        (RUNNING, "N"),
        "How long a silent run keeps the output, on a cluster or an object store.",
        "run",
        ge=1,
        le=10**7,
    )

    def resolved(self) -> dict[str, Any]:
        """The options that shape the dataset."""
        return self.model_dump(mode="json", include=set(self.named("content")))

    def _need(self, needed: str, *names: str) -> None:
        for name in names:
            if self.is_set(name) and not self.is_set(needed):
                raise InputError(f"{flag(name)} has no effect without {flag(needed)}.")

    def _exclude(self, given: str, *names: str) -> None:
        for name in names:
            if self.is_set(name) and self.is_set(given):
                raise InputError(f"{flag(name)} does not go with {flag(given)}. Leave one out.")

    @model_validator(mode="after")
    def _check_compression(self) -> Self:
        if self.compression == "none" and self.compression_level is not None:
            raise InputError("--compression-level has no effect with --compression none.")
        return self


class TrackOptions(JobOptions):
    """What every command that can bin tracks takes."""

    targets: Path | None = option(
        None, (START, "TABLE"), "A Basenji targets.txt, listing the tracks to predict.", "input"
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
        self._need("targets", "bit_compatible")
        self._need("unmappable", "unmappable_clip")
        return self


class BuildConfig(TrackOptions):
    """The options of `build`, named as its flags are, with underscores."""

    command: ClassVar[str] = "build"

    fasta: Path = option(..., (START, "FASTA"), "The genome, plain or gzipped.", "input")
    preset: Annotated[Preset, AnyCase] | None = option(
        None, (START, "NAME"), "A model's length, crop, bin, encoding and transform.", "run"
    )
    intervals: Path | None = option(
        None, (START, "BED"), "Centre a window on each row, instead of tiling.", "input"
    )
    length: Whole = option(131072, (WINDOWS, "BP"), "Stored bases a record.", **_BASES)
    crop: Whole = option(0, (WINDOWS, "BP"), "Unlabelled bases on each side.", ge=0)
    stride: Whole | None = option(
        None,
        (WINDOWS, "BP"),
        "The step between tiles; by default, length - 2 x crop.",
        ge=1,
        le=2**40,
    )
    contigs: Names = option((), (WINDOWS, "NAMES"), "Use only these contigs.")
    exclude_contigs: Names = option((), (WINDOWS, "NAMES"), "Leave these contigs out.")
    gaps: Path | None = option(
        None, (WINDOWS, "BED"), "Regions that no labelled span enters.", "input"
    )
    max_n: Real | None = option(
        None,
        (WINDOWS, "F"),
        "Drop windows with a larger share of unknown bases; 0.1 for tiles, off for given rows.",
        ge=0,
        le=1,
    )
    label_column: Names = option(
        (), (ROWS, "N|NAME"), "The label's columns: numbers from 1, or header names."
    )
    stranded: bool = option(False, (ROWS, ""), "Reverse-complement rows on -, with their targets.")
    edge: Annotated[Edge, AnyCase] = option(
        "pad", (ROWS, "ACTION"), "For a row whose window leaves its contig."
    )
    variable_length: bool = option(
        False, (ROWS, ""), "Store each row, or else each FASTA record, at its own length."
    )
    variants: Path | None = option(
        None, (ROWS, "VCF"), "Make a record, with both sequences, of each ALT allele.", "input"
    )
    valid: HeldOut | None = option(
        None, (SPLITS, "F|NAMES"), "A fraction of the windows, or contig names; by default, 0.1."
    )
    test: HeldOut | None = option(None, (SPLITS, "F|NAMES"), "As --valid, for the test split.")
    folds: Whole | None = option(
        None, (SPLITS, "N"), "Make N equal folds, instead of train, valid and test.", ge=2, le=1000
    )
    seed: Whole = option(0, (SPLITS, "N"), "Decides the splits and the order of records.")
    bin: Whole = option(128, (TRACKS, "BP"), "Bases a bin.", **_BASES)
    transform: Annotated[TransformName, AnyCase] = option(
        DEFAULT_TRANSFORM, (TRACKS, "NAME"), "Whose arithmetic turns coverage into targets."
    )
    unmappable_max: Real = option(
        0.5, (TRACKS, "F"), "Drop windows with at least this share of unmappable bins.", gt=0, le=1
    )
    store_unmappable: bool = option(False, (TRACKS, ""), "Store each window's unmappable bins.")
    encoding: Annotated[EncodingName, AnyCase] = option(
        "uint8", (STORAGE, "NAME"), "How sequence is stored."
    )

    @property
    def span(self) -> int:
        """The labelled bases of a window."""
        return self.length - 2 * self.crop

    @property
    def tiles(self) -> bool:
        return not (self.intervals or self.variants or self.variable_length)

    @property
    def has_bins(self) -> bool:
        return bool(self.targets or self.unmappable)

    def resolved(self) -> dict[str, Any]:
        options = super().resolved()
        if self.tiles:
            options["stride"] = self.stride or self.span
            options["max_n"] = 0.1 if self.max_n is None else self.max_n
        if self.tiles and not self.folds:
            options |= {name: DEFAULT_SHARE for name in ("valid", "test") if options[name] is None}
        return options

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        if (name := str(values.get("preset")).strip().lower()) not in get_args(Preset):
            return values
        text = resources.files("genobeam.configs").joinpath(f"{name}.yaml").read_text()
        return job_file.parse(text, name, cls) | values

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._need("intervals", "label_column", "stranded")
        self._need("unmappable", "unmappable_max", "store_unmappable")
        self._exclude("intervals", "stride", "variants")
        self._exclude("variants", "stride", "targets")
        self._exclude(
            "variable_length", "length", "crop", "stride", "variants", "targets", "unmappable"
        )
        if self.tiles and self.is_set("edge"):
            raise InputError("--edge has no effect without --intervals or --variants.")
        if self.span < 1:
            raise InputError(
                f"--crop {self.crop} on each side leaves none of --length {self.length}."
            )
        if self.has_bins and self.span % self.bin:
            raise InputError(
                f"The labelled span, --length {self.length} less twice --crop {self.crop}, is "
                f"{self.span} bp. That is not a whole number of bins of --bin {self.bin}."
            )
        if self.folds and (self.valid or self.test):
            raise InputError("--folds does not go with --valid or --test. Leave one out.")
        shares = [DEFAULT_SHARE if part is None else part for part in (self.valid, self.test)]
        if sum(share for share in shares if isinstance(share, float)) >= 1:
            raise InputError("--valid and --test (0.1 each by default) leave nothing for train.")
        return self


class FromDatasetOptions(JobOptions):
    source: Path = option(..., (START, "DATASET"), "A dataset of genobeam's or Basenji's.", "input")


class ConvertConfig(FromDatasetOptions, TrackOptions):
    """What is not given stays as it is in the source."""

    command: ClassVar[str] = "convert"

    fasta: Path | None = option(
        None, (START, "FASTA"), "The genome, which the stored bases must match.", "input"
    )
    length: Whole | None = option(
        None, (START, "BP"), "Widen each record to this, with --fasta. Targets stay.", **_BASES
    )
    tracks: Names = option((), (TRACKS, "NAMES"), "Keep these: identifiers, or positions from 0.")
    bin: Whole | None = option(
        None, (TRACKS, "BP"), "Bases a bin, for a dataset that has none yet.", **_BASES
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


class PredictConfig(FromDatasetOptions):
    command: ClassVar[str] = "predict"

    model: Path = option(
        ..., (START, "DIR"), "A SavedModel. It is code: use only one that you trust.", "input"
    )
    signature: str | None = option(
        None, (MODEL, "NAME"), "By default, serving_default or else predict_on_batch."
    )
    outputs: Names = option((), (MODEL, "NAMES"), "The outputs to store; by default, all.")
    splits: Names = option((), (MODEL, "NAMES"), "The splits to predict; by default, all.")
    fit: bool = option(False, (MODEL, ""), "Centre-crop, or pad with N, to the model's length.")
    top_k: Whole | None = option(
        None, (MODEL, "K"), "Write a table of each record's K best classes.", ge=1
    )
    batch_size: Whole | None = option(
        None,
        (MODEL, "N"),
        "By default, as many records as hold 65,536 bases.",
        "run",
        ge=1,
        le=65536,
    )
