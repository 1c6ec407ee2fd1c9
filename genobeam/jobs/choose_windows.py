"""Chooses a build's windows, their labels, their splits and their order."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from genobeam import limits
from genobeam.arrays import TEXT, Array, Bools, Columns
from genobeam.dataset.plan_file import PlanTables
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs import bed
from genobeam.inputs.bad_rows import PAST_END
from genobeam.inputs.bed_layout import ColumnOptions
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.inputs.genome import Genome, reader
from genobeam.inputs.label_table import Joined, join_labels
from genobeam.inputs.labels import Labels, read_labels, read_labels_with_gaps
from genobeam.inputs.rows import read_rows
from genobeam.inputs.text import TextFile
from genobeam.inputs.vcf import read_variants
from genobeam.intervals import Spans
from genobeam.jobs.choose_negatives import with_negatives
from genobeam.jobs.choose_splits import assign_splits
from genobeam.jobs.leakage import Separator
from genobeam.options.build import BuildConfig
from genobeam.tracks.binning import Grid
from genobeam.tracks.discovery import measured_contigs
from genobeam.windows import placing
from genobeam.windows.homology import audit
from genobeam.windows.leakage import Leak
from genobeam.windows.placing import from_variants
from genobeam.windows.windows import Windows, in_record_order

if TYPE_CHECKING:
    from genobeam.jobs.build import BuildJob


_NO_SPLITS = "split=none"


@dataclass(frozen=True)
class Selection:
    """A build's windows in their splits and in record order, and what was learned of them."""

    windows: Windows
    shuffled: bool
    regions: Columns
    """The splits, as regions that cover the genome."""
    classes: dict[str, list[str]]
    label_names: list[str]
    leaks: list[Leak]
    near_copies: audit.NearCopies | None
    pairs: Columns
    """The near-copies in two splits, if there was a search."""
    mirrored: bool
    """Whether a window's centre has the same index on both strands."""

    def manifest_fields(self) -> dict[str, Any]:
        """Returns what the manifest says of the windows."""
        return {
            "splits": self.windows.counts(),
            "folds": self.windows.folds,
            "shuffled": self.shuffled,
            "classes": self.classes,
            "label_names": self.label_names,
            "contigs": self.windows.contig_lengths(),
            "dropped": self.windows.drops.counts(),
            "bad_rows": len(self.windows.drops.bad_rows),
            "leakage": self.leaks,
            "homology": self.near_copies,
        }

    def tables(self, rows: Columns) -> PlanTables:
        """Returns the plan's tables, given the windows' planned features."""
        return PlanTables(rows, self.windows.drops.columns(), self.regions, self.pairs)


def select_windows(
    job: "BuildJob",
    genome: Genome,
    grid: Grid | None,
    previous: StoredDataset | None,
    notes: Notes,
) -> Selection:
    """Places, filters, splits and orders a build's windows, and keeps the splits apart.

    Args:
        job: The build.
        genome: Its FASTA.
        grid: Its bins, if it has any.
        previous: The version whose splits are to be kept, if any.
        notes: Hears what was dropped, and why.
    """
    config, contigs = job.config, genome.contigs
    measured = measured_contigs(job.targets.tracks, contigs) if job.targets else None
    chosen, unmeasured = _chosen_contigs(config, contigs, measured, notes)
    gaps, labels, mirrored = Spans.union(), None, True
    if config.gaps:
        gaps = bed.read_spans(
            config.gaps, contigs, notes, config.skip_bad_rows, encoding=config.text_encoding
        )
    if config.tiles:
        stride = config.stride or config.span
        windows = placing.tile(
            contigs, chosen & ~unmeasured, gaps, config.length, config.crop, stride, notes
        )
    else:
        windows, labels, mirrored = _given(config, job.inputs["fasta"], contigs, chosen, notes)
        windows = windows.drop(unmeasured[windows.contig], "contig in no track")
        windows = windows.drop(gaps.overlaps(*windows.on_axis(config.crop)), "in a gap")
    windows = _filtered(windows, config, genome, grid)

    if config.variants and (config.valid, config.test, config.folds) == (None, None, None):
        windows = replace(windows, split_names=("test",))
    shuffled = bool(config.negatives) or not windows.split_names
    separator = Separator(config, genome, notes)
    windows, rule = assign_splits(windows, job, previous, separator.links, notes)
    if config.intervals:
        placing.warn_of_repeats(windows, config.intervals, notes)
    if config.negatives:
        windows = with_negatives(windows, labels, chosen, gaps, rule, config, genome, grid, notes)
        separator = Separator(config, genome, notes)  # any search so far has seen only the rows
    windows = in_record_order(windows, config.seed, shuffled)

    # A new window gives way to one of the previous version, and a negative to a row.
    seniority = 2 * rule.were_stored(windows) + windows.features.get("is_peak", 0)
    windows, leaks, near_copies, pairs = separator.separate(
        windows, config.crop, rule.is_dealt, seniority
    )
    classes, names = (labels.classes, labels.names) if labels else ({}, [])
    regions = rule.regions(windows, config.seed)
    return Selection(
        windows, shuffled, regions, classes, names, leaks, near_copies, pairs, mirrored
    )


def _chosen_contigs(
    config: BuildConfig, contigs: Contigs, measured: Bools | None, notes: Notes
) -> tuple[Bools, Bools]:
    """Returns the contigs to use, and those of them to leave out because no track has them."""
    choice = placing.choose(contigs, config.contigs, config.exclude_contigs, notes)
    chosen, held_out = choice.chosen, np.zeros(len(contigs.names), bool)
    names = [n for c in (config.valid, config.test) if isinstance(c, tuple) for n in c]
    held_out[[number for number in map(contigs.find, names) if number is not None]] = True
    if config.tiles:
        meant = choice._replace(named=choice.named | held_out)
        chosen = placing.without_alternates(contigs, meant, config.contigs, notes)
    if measured is None:
        return chosen, np.zeros_like(chosen)
    unmeasured = chosen & ~measured & ~choice.named
    way_out = "To keep them with targets of 0, name every contig to use in --contigs."
    for which, is_fatal in ((unmeasured & held_out, True), (unmeasured, False)):
        listed = [contigs.names[number] for number in np.flatnonzero(which).tolist()]
        if listed and (is_fatal or len(listed) == chosen.sum()):
            raise InputError(
                f"No track has {some(listed)}, so windows there would have false targets. "
                f"Check the tracks, or choose other contigs. {way_out}"
            )
        if listed and config.tiles:
            notes.tell(
                f"Left out {counted(len(listed), 'contig')} that no track has "
                f"({some(listed, 3)}). {way_out}"
            )
    return chosen, unmeasured


def _given(
    config: BuildConfig, fasta: InputFile, contigs: Contigs, chosen: Bools, notes: Notes
) -> tuple[Windows, Labels | None, bool]:
    """Returns a window for each row, variant or FASTA record on the chosen contigs."""
    labels, mirrored = None, True
    path = config.intervals or config.variants or config.fasta
    if config.intervals:
        windows, labels, mirrored = _from_intervals(config, contigs, notes)
    elif config.variants:
        vcf = TextFile(path, config.text_encoding, notes)
        variants = read_variants(vcf, reader(fasta), contigs, notes, config.skip_bad_rows)
        windows = from_variants(variants, contigs, config.length, config.variant_index)
    else:
        windows = placing.whole_contigs(contigs)
    if len(windows) > limits.WINDOWS:
        raise InputError(f"{path} gives more than the limit of {limits.WINDOWS:,} windows.")
    windows = windows.drop(~chosen[windows.contig], "contig not chosen")
    if config.variable_length:
        windows = placing.check_lengths(windows, path)
    return placing.fit_to_contigs(windows, config.edge, path, notes), labels, mirrored


def _filtered(windows: Windows, config: BuildConfig, genome: Genome, grid: Grid | None) -> Windows:
    """Drops the windows with too many unknown bases or unmappable bins."""
    # A tile's flanks past its contig are N by design, and are not held against it.
    starts, ends = windows.on_axis()
    unknown, sizes = genome.unknown.covered(starts, ends), ends - starts
    if (most := config.resolved()["max_n"]) is None:
        windows = windows.drop(unknown == sizes, "no known base")
    else:
        windows = windows.drop(unknown / np.maximum(sizes, 1) > most, "unknown bases")
    if config.unmappable and grid is not None:
        shares = grid.unmappable_shares(windows.contig, windows.start + config.crop)
        windows = windows.drop(shares >= config.unmappable_max, "unmappable")
    if not len(windows):
        counts = windows.drops.counts()
        reasons = ", ".join(f"{count:,} for {quote(why)}" for why, count in counts.items())
        raise InputError(
            f"No window is left, having dropped {reasons}. Loosen the option that drops them: "
            "--max-n, --edge, --contigs, --gaps or --unmappable-max."
        )
    return windows


def _from_intervals(
    config: BuildConfig, contigs: Contigs, notes: Notes
) -> tuple[Windows, Labels | None, bool]:
    """Returns a labelled window for each row of --intervals, and whether strands are mirrored."""
    options = ColumnOptions(
        columns=config.columns,
        label_column=() if config.label_table else config.label_column,
        one_based=config.one_based,
        stranded=config.stranded,
        anchor=config.anchor,
        level=config.level if config.is_set("level") else None,
        where=config.where,
        skip_bad_rows=config.skip_bad_rows,
    )
    found = read_rows(
        TextFile(str(config.intervals), config.text_encoding, notes), contigs, notes, options
    )
    length = None if config.variable_length else config.length
    mirrored = config.mirror_strands or found.are_genes or config.anchor is not None
    windows = placing.from_rows(found, contigs, length, mirrored)
    if found.are_genes:
        sizes = contigs.lengths[found.contig]
        windows = windows.drop(found.anchor >= sizes if length else found.end > sizes, PAST_END)
    if config.label_table:
        windows, labels = _joined(windows, config.label_table, config, notes)
    else:
        labels = read_labels(found, notes, config.label_type)
    if labels:
        masks = {} if labels.mask is None else {"label_mask": labels.mask}
        windows = replace(windows, features=windows.features | {"label": labels.values} | masks)
    return windows, labels, mirrored


def _joined(
    windows: Windows, path: str, config: BuildConfig, notes: Notes
) -> tuple[Windows, Labels | None]:
    """Joins the labels, and any splits, of --label-table to the windows by name."""
    if "name" not in windows.features:
        raise InputError(
            f"--label-table joins by name, and {config.intervals} has no names. Give their column "
            "with --columns name=NUMBER."
        )
    names = windows.features["name"].tolist()
    with_splits = _NO_SPLITS not in config.columns
    joined = join_labels(path, names, config.label_column, config.text_encoding, notes, with_splits)
    has_own_splits = bool(windows.split_names)
    if has_own_splits and joined.splits is not None:
        _check_splits_agree(windows.take(joined.is_matched), joined, joined.splits, config)
    elif joined.splits is not None:  # a row that the table lacks has no split, so cannot be kept
        windows = placing.with_splits(windows.drop(~joined.is_matched, "no label"), joined.splits)
        joined = replace(joined, is_matched=np.ones(len(windows), bool))
    if config.keep_missing:
        return windows, read_labels_with_gaps(joined, notes, config.label_type)
    if not joined.is_matched.all():
        notes.tell("Rows with no labels are dropped. To keep them with a mask, add --keep-missing.")
    joined.check_has_no_gaps()
    return windows.drop(~joined.is_matched, "no label"), read_labels(
        joined, notes, config.label_type
    )


def _check_splits_agree(
    matched: Windows, joined: Joined, splits: Array, config: BuildConfig
) -> None:
    own = np.array(matched.split_names, TEXT)[matched.split]
    if len(differing := np.flatnonzero(own != splits)):
        at = differing[0]
        raise InputError(
            f"{joined.path}, line {joined.line[at]}: {quote(matched.features['name'][at])} is in "
            f"{splits[at]}, but {config.intervals} puts it in {own[at]} "
            f"({counted(len(differing), 'such row')}). Remove one of the two columns of splits."
        )
