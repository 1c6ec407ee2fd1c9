"""The options of `build`."""

from importlib import resources
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, model_validator

from genobeam.errors import InputError, quote
from genobeam.inputs.bed_layout import Anchor
from genobeam.inputs.columns import ROLES_OF, parse_columns
from genobeam.inputs.labels import LabelType
from genobeam.options import job_file
from genobeam.options.groups import (
    ENCODING_HELP,
    BinOptions,
    FormatOptions,
    LeakageOptions,
    Pairs,
    with_encoding,
)
from genobeam.options.kinds import (
    LABELS,
    PYTHON_ONLY,
    ROWS,
    SPLITS,
    START,
    STORAGE,
    TRACKS,
    WINDOW_SIZE,
    WINDOWS,
    AnyCase,
    HeldOut,
    Names,
    Options,
    Path,
    Paths,
    Real,
    Whole,
    flag,
    option,
)
from genobeam.records.encodings import EncodingName
from genobeam.records.feature import check_names
from genobeam.windows.placing import Edge
from genobeam.windows.split_map import AlignedAs

DEFAULT_SHARE = 0.1
"""Of the windows, for each of valid and test."""
Preset = Literal["basenji2", "enformer", "borzoi", "chrombpnet", "alphagenome"]


def _spelled(value: object) -> object:
    return "centre" if value == "center" else value


class GivenRowOptions(Options):
    """Windows that are centred on the rows of a file, and their labels."""

    intervals: Path | None = option(
        None,
        (START, "FILE"),
        "Centre a window on each row of a BED file, or on each gene of a GTF or GFF3 file. Without "
        "it, the genome is tiled.",
        "input",
    )
    sequences: Path | None = option(
        None,
        (START, "TABLE"),
        "Make a record of each row of a table of sequences, such as a reporter library, instead "
        "of using --fasta.",
        "input",
        excludes="fasta intervals variants unmappable gaps aliases alignment stride "
        "contigs exclude_contigs",
    )
    anchor: Annotated[Anchor, BeforeValidator(_spelled), AnyCase] | None = option(
        None,
        (ROWS, "PLACE"),
        "The point of each row that its window is centred on, following the row's strand. The "
        "default is the summit if there is one, or else the centre.",
        needs="intervals",
        excludes="variable_length",
    )
    level: Annotated[Literal["gene", "transcript"], AnyCase] = option(
        "gene",
        (ROWS, "KIND"),
        "Whether a GTF or GFF3 file gives a window for each gene or for each transcript.",
        needs="intervals",
    )
    where: Pairs = option(
        (),
        (ROWS, "KEY=VALUE"),
        "Keep only the genes with this attribute, as in gene_type=protein_coding. Commas separate "
        "values, and != excludes them. It may be repeated.",
        repeats="listed",
        needs="intervals",
    )
    negatives: Real | None = option(
        None,
        (ROWS, "R"),
        "Add this many GC-matched background windows for each row of --intervals. It may be a "
        "fraction.",
        gt=0,
        le=1000,
        needs="intervals",
        excludes="variable_length",
    )
    label_table: Path | None = option(
        None,
        (LABELS, "TABLE"),
        "Take labels, and any splits, from this table, joined by name to the rows or the FASTA's "
        "records. By default, each column of measurements is a label.",
        "input",
    )
    keep_missing: bool = option(
        False,
        (LABELS, ""),
        "Keep rows with missing labels, which are stored as 0 and marked in label_mask.",
        needs="label_table label_column",
    )
    label_column: Names = option(
        (),
        (LABELS, "N|NAME"),
        "The columns that hold labels: headings, numbers from 1, ranges such as 4-1003, or a "
        "VCF's INFO keys. If the headings are numbers too, write heading=4 or number=4.",
        repeats="joined",
        needs="intervals sequences variants label_table",
    )
    label_type: Annotated[LabelType, AnyCase] = option(
        "auto",
        (LABELS, "KIND"),
        "Read labels as numbers, as float32 even if that rounds them, or as classes.",
        needs="label_column label_table",
    )
    columns: Annotated[tuple[str, ...], BeforeValidator(parse_columns)] = option(
        (),
        (ROWS, "ROLE=N|NAME"),
        "Say which column is which, as in chrom=2,start=3,end=4,strand=5,summit=none. The other "
        "roles are name, split, abs_summit and width; sequence for --sequences; and pos, ref and "
        "alt for --variants.",
        repeats="joined",
        needs="intervals sequences variants label_table",
    )
    one_based: bool | None = option(
        None,
        (ROWS, ""),
        "The rows count from 1 and include their ends. --no-one-based says that they count from "
        "0. The default is 0, except for variants and tables that show otherwise.",
    )
    stranded: bool = option(
        False,
        (ROWS, ""),
        "Reverse-complement the windows of rows on the minus strand, with their targets.",
        needs="intervals",
    )
    mirror_strands: bool = option(
        True,
        (ROWS, ""),
        "With --stranded, give a window the same coordinates on either strand, though a row's "
        "centre may then lie one index earlier on the minus strand.",
    )
    edge: Annotated[Edge, AnyCase] = option(
        "pad",
        (ROWS, "ACTION"),
        "What to do with a row whose window runs past the end of its contig.",
    )
    variable_length: bool = option(
        False,
        (ROWS, ""),
        "Store each row, or else each FASTA record, at its own length.",
    )
    variants: Path | None = option(
        None,
        (ROWS, "VCF|TABLE"),
        "Make a record for each ALT allele, with the reference and the changed sequence.",
        "input",
        excludes="intervals variable_length",
    )
    variant_index: Whole | None = option(
        None,
        (ROWS, "N"),
        "The index of REF's first base in its window, from 0. The default is length // 2, and "
        "baskerville's is one less.",
        ge=0,
        needs="variants",
    )

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        if self.one_based and not (self.intervals or self.variants):
            raise InputError("--one-based has no effect without --intervals.")
        table = next((name for name in ROLES_OF if getattr(self, name)), "intervals")
        for role in (item.partition("=")[0] for item in self.columns):
            if role not in ROLES_OF[table]:
                raise InputError(
                    f"--columns {role}= does not go with {flag(table)}, whose roles are "
                    f"{', '.join(ROLES_OF[table])}."
                )
        return self


class SplitOptions(Options):
    """How windows are divided into splits."""

    valid: HeldOut | None = option(
        None,
        (SPLITS, "F|NAMES"),
        "The validation split: a fraction of the windows, names of contigs or genomes, or a fold "
        "if your splits are folds. The default is 0.1.",
        repeats="joined",
    )
    test: HeldOut | None = option(
        None,
        (SPLITS, "F|NAMES"),
        "The test split, given in the same way as --valid. The default is 0.1.",
        repeats="joined",
    )
    folds: Whole | None = option(
        None,
        (SPLITS, "N"),
        "Make N folds of equal size, instead of train, valid and test.",
        ge=2,
        le=1000,
        excludes="splits_from",
    )
    splits_from: Path | None = option(
        None,
        (SPLITS, "BED|DIR|JSON"),
        "Take the splits from a BED, a dataset, or ChromBPNet's lists of chromosomes. Use it to "
        "fine-tune a published model on its own folds.",
        "input",
    )
    alignment: Path | None = option(
        None,
        (SPLITS, "FILE"),
        "A chain, net or PAF file that aligns this genome with that of --splits-from.",
        "input",
        needs="splits_from",
    )
    aligned_as: Annotated[AlignedAs, AnyCase] | None = option(
        None,
        (SPLITS, "SIDE"),
        "Which side of --alignment this genome is, if its contigs fit both.",
        needs="alignment",
    )
    seed: Whole = option(
        0, (SPLITS, "N"), "The random seed, which decides the splits and the order of records."
    )
    subsample: Whole | None = option(
        None,
        (SPLITS, "N"),
        "Build only N records of each split, chosen by the seed, to try a job quickly.",
        ge=1,
    )

    @model_validator(mode="after")
    def _check_splits(self) -> Self:
        for name in ("valid", "test"):
            if self.splits_from and isinstance(getattr(self, name), float):
                raise InputError(
                    f"{flag(name)} does not go with --splits-from, unless it names a fold."
                )
        if self.folds and (self.valid or self.test):
            raise InputError("--folds does not go with --valid or --test. Leave one out.")
        shares = [DEFAULT_SHARE if part is None else part for part in (self.valid, self.test)]
        if sum(share for share in shares if isinstance(share, float)) >= 1:
            raise InputError("--valid and --test (0.1 each by default) leave nothing for train.")
        return self


class PresetOptions(Options):
    """The choice of a published model, whose settings stand in for options that are not given."""

    preset: Annotated[Preset, AnyCase] | None = option(
        None,
        (START, "NAME"),
        "Use a published model's window length, crop, bin width, encoding and transform.",
        "run",
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        if (name := str(values.get("preset")).strip().lower()) not in get_args(Preset):
            return values
        text = resources.files("genobeam.configs").joinpath(f"{name}.yaml").read_text()
        preset = job_file.parse(text, name, BuildConfig)
        return {n: preset[n] for n in preset if n in cls.model_fields} | with_encoding(values)


class BuildConfig(
    SplitOptions, PresetOptions, GivenRowOptions, BinOptions, FormatOptions, LeakageOptions
):
    """The options of `build`, which are checked at once and cannot be changed afterwards.

    Args:
        values: Named as the flags are, with underscores.

    Example:
        >>> genobeam.BuildConfig(fasta="genome.fa", out="dataset", preset="enformer").length
        196608
    """

    command: ClassVar[str] = "build"

    fasta: Paths | None = option(
        None,
        (START, "FASTA"),
        "The genome, as a FASTA or 2bit file. For many genomes, give a folder, a pattern, several "
        "files, or a table with the columns genome and file.",
        "input",
        repeats="listed",
    )
    length: Whole = option(
        131072,
        (START, "BP"),
        "Length of each window in base pairs. For whole sequences, the default is their own.",
        **WINDOW_SIZE,
        excludes="variable_length",
    )
    stride: Whole | None = option(
        None,
        (WINDOWS, "BP"),
        "Distance between tiles in base pairs. The default is length - 2 x crop.",
        ge=1,
        le=2**40,
        excludes="intervals variants variable_length label_table",
    )
    contigs: Names = option(
        (),
        (WINDOWS, "NAMES"),
        "Use only these contigs, or patterns such as 'chr?'. Tiles leave out alternate and decoy "
        "contigs, and those that no track has, unless you name them.",
        repeats="joined",
    )
    exclude_contigs: Names = option(
        (),
        (WINDOWS, "NAMES"),
        "Leave out these contigs, or patterns such as '*_alt'.",
        repeats="joined",
    )
    gaps: Path | None = option(
        None,
        (WINDOWS, "BED"),
        "Regions to leave out, such as assembly gaps. Only the cropped ends of a window may "
        "overlap them.",
        "input",
    )
    max_n: Real | None = option(
        None,
        (WINDOWS, "F"),
        "Drop a window if more than this fraction of it is unknown (N). The default is 0.1 for "
        "tiles. Other windows are dropped only if they are all N, and 1 keeps those too.",
        ge=0,
        le=1,
    )
    unmappable_max: Real = option(
        0.5,
        (TRACKS, "F"),
        "Drop a window if at least this fraction of its bins is unmappable.",
        gt=0,
        le=1,
        needs="unmappable",
    )
    store_unmappable: bool = option(
        False, (TRACKS, ""), "Store which of each window's bins are unmappable.", needs="unmappable"
    )
    encoding: Annotated[EncodingName, AnyCase] = option("uint8", (STORAGE, "NAME"), ENCODING_HELP)

    features: Annotated[dict[str, Any], BeforeValidator(check_names)] | None = option(
        None, (PYTHON_ONLY, ""), "Further features, each a `genobeam.Feature` by its name.", "run"
    )

    @property
    def span(self) -> int:
        """The labelled bases of a window."""
        return self.length - 2 * self.crop

    @property
    def tiles(self) -> bool:
        """Whether the windows are tiles of the genome."""
        return not (self.intervals or self.variants or self.variable_length or self.is_library)

    @property
    def is_library(self) -> bool:
        """Whether each row of a table, or each named record of a FASTA, is a whole sequence."""
        return bool(self.sequences or self.label_table) and not (self.intervals or self.variants)

    @property
    def rows_path(self) -> str:
        """The file that gives the windows."""
        fasta = self.fasta[0] if isinstance(self.fasta, tuple) else self.fasta
        return str(self.intervals or self.variants or self.sequences or fasta)

    @property
    def has_bins(self) -> bool:
        """Whether anything divides the labelled span into bins."""
        per_bin = any(feature.per == "bin" for feature in (self.features or {}).values())
        return bool(self.targets or self.unmappable or per_bin)

    @property
    def runs_users_code(self) -> bool:
        return bool(self.features)

    def arguments(self) -> list[str]:
        return [] if self.features else super().arguments()

    def resolved(self) -> dict[str, Any]:
        options = super().resolved()
        if self.tiles:
            options["stride"] = self.stride or self.span
            options["max_n"] = 0.1 if self.max_n is None else self.max_n
        if self.tiles and not (self.folds or self.splits_from):
            options |= {name: DEFAULT_SHARE for name in ("valid", "test") if options[name] is None}
        if self.variants and not self.has_bins:  # they only describe the model, for `predict`
            for name in {"transform", "bin"} - self.model_fields_set:
                del options[name]
        return options

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.sequences and self.targets:
            raise InputError(
                "--targets takes tracks along a genome, which --sequences has none of. For "
                "measurements in its columns, give --label-column."
            )
        if not (self.fasta or self.sequences):
            raise InputError(
                "--fasta is required. It names the genome. If a table holds the sequences "
                "themselves, give it to --sequences."
            )
        if not self.variable_length and (self.homology_length or 0) > self.length:
            raise InputError(
                f"--homology-length {self.homology_length} is more than --length {self.length}, "
                "so no window could hold a near-copy."
            )
        for name, feature in (self.features or {}).items():
            if feature.make is None:
                raise InputError(f"The feature {quote(name)} needs make=, a function of a window.")
        if self.variable_length and self.has_bins:
            raise InputError("A feature per bin does not go with --variable-length.")
        if self.tiles and self.is_set("edge"):
            raise InputError("--edge has no effect without --intervals or --variants.")
        if (self.variant_index or 0) >= self.length:
            raise InputError(f"--variant-index must be less than --length {self.length}.")
        if self.span < 1:
            raise InputError(
                f"--crop {self.crop} on each side leaves none of --length {self.length}. "
                "Give a smaller crop, such as --crop 0, which also overrides a preset's."
            )
        if self.has_bins and not self.targets:  # a table may give other bins
            self.check_bin()
        return self

    def check_bin(self) -> None:
        """Refuses a --bin that does not divide the labelled span."""
        if self.span % self.bin:
            raise InputError(
                f"The labelled span, --length {self.length} less twice --crop {self.crop}, is "
                f"{self.span} bp. That is not a whole number of bins of --bin {self.bin}."
            )
