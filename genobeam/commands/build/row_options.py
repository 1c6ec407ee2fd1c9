"""The options of `build` that concern the user's own rows: intervals, genes and variants."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from genobeam.inputs.columns import parse_columns
from genobeam.inputs.labels import LabelType
from genobeam.options.groups import LABELS, ROWS, START
from genobeam.options.job import Pairs
from genobeam.options.kinds import AnyCase, Names, Path, Real, Whole, option
from genobeam.options.tracks import TrackOptions
from genobeam.windows.anchors import Anchor
from genobeam.windows.rows import Edge


def _spelled(value: object) -> object:
    return "centre" if value == "center" else value


class RowOptions(TrackOptions):
    intervals: Path | None = option(
        None,
        (START, "FILE"),
        "Centre a window on each row of a BED file, or on each gene of a GTF or GFF3 file. Without "
        "it, the genome is tiled.",
        "input",
    )
    anchor: Annotated[Anchor, BeforeValidator(_spelled), AnyCase] | None = option(
        None,
        (ROWS, "PLACE"),
        "The point of each row that its window is centred on. On the minus strand, start and tss "
        "are the rightmost base. The default is the summit where there is one, or else the "
        "centre.",
    )
    level: Annotated[Literal["gene", "transcript"], AnyCase] = option(
        "gene",
        (ROWS, "KIND"),
        "Whether a GTF or GFF3 file gives a window for each gene or for each transcript.",
    )
    where: Pairs = option(
        (),
        (ROWS, "KEY=VALUE"),
        "Keep only the genes with this attribute, as in gene_type=protein_coding. Separate "
        "several values with commas, or exclude them with !=. Repeat the flag for more conditions.",
    )
    negatives: Real | None = option(
        None,
        (ROWS, "R"),
        "Add this many background windows for each row of --intervals, matched in GC content "
        "within each split. It may be a fraction.",
        gt=0,
        le=1000,
    )
    label_table: Path | None = option(
        None,
        (LABELS, "TABLE"),
        "Take the labels, and any splits, from this table, joined to the rows by name. Every "
        "column of numbers but ids and coordinates is a label, unless --label-column chooses.",
        "input",
    )
    keep_missing: bool = option(
        False,
        (LABELS, ""),
        "Keep rows whose labels are missing from --label-table. Those labels are stored as 0, and "
        "the feature label_mask marks them.",
    )
    label_column: Names = option(
        (),
        (LABELS, "N|NAME"),
        "The columns that hold labels: numbers from 1, ranges such as 4-1003, or header names. "
        "Where the headings are numbers too, write heading=4 or number=4.",
    )
    label_type: Annotated[LabelType, AnyCase] = option(
        "auto",
        (LABELS, "KIND"),
        "How to read the labels. number reads them as numbers, float as float32 even if that "
        "rounds them, and class as classes even if they look like numbers.",
    )
    columns: Annotated[tuple[str, ...], BeforeValidator(parse_columns)] = option(
        (),
        (ROWS, "ROLE=N|NAME"),
        "Say which column is which, as in chrom=2,start=3,end=4,strand=5,summit=none. The other "
        "roles are name, split, abs_summit and width.",
    )
    one_based: bool | None = option(
        None,
        (ROWS, ""),
        "The rows' coordinates count from 1 and include their ends, unlike BED's. By default they "
        "do so only if the table shows it, and --no-one-based says that they count from 0.",
    )
    stranded: bool = option(
        False,
        (ROWS, ""),
        "Reverse-complement the windows of rows on the minus strand, with their targets.",
    )
    mirror_strands: bool = option(
        True,
        (ROWS, ""),
        "With --stranded, place windows on both strands alike along the contig, so that a row's "
        "centre may lie one index earlier on the minus strand. It is for reproducing such a set.",
    )
    edge: Annotated[Edge, AnyCase] = option(
        "pad",
        (ROWS, "ACTION"),
        "What to do with a row whose window runs past the end of its contig.",
    )
    variable_length: bool = option(
        False,
        (ROWS, ""),
        "Store each row of --intervals at its own length, instead of in a fixed window. Without "
        "--intervals, store each whole FASTA record.",
    )
    variants: Path | None = option(
        None,
        (ROWS, "VCF"),
        "Make a record for each ALT allele, with the reference and the changed sequence.",
        "input",
    )
    variant_index: Whole | None = option(
        None,
        (ROWS, "N"),
        "The index of REF's first base in its window, from 0. The default is length // 2, and "
        "baskerville's is one less.",
        ge=0,
    )

    @property
    def uses_blacklist(self) -> bool:
        return bool(self.targets or self.negatives)

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        self._need("intervals", "label_column", "stranded", "columns")
        if self.one_based:
            self._need("intervals", "one_based")
        self._need("intervals", "anchor", "level", "where", "negatives", "label_table")
        if not self.label_table:
            self._need("label_column", "label_type")
        self._need("label_table", "keep_missing")
        self._need("variants", "variant_index")
        self._exclude("variable_length", "anchor", "negatives")
        return self
