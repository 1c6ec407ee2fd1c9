"""Chooses a build's windows, their labels and their order."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from genobeam import limits
from genobeam.arrays import TEXT, Array, Bools
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs import bed
from genobeam.inputs.bed import NO_STRAND, PAST_END, BedRows, is_annotation
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.inputs.genome import Genome, reader
from genobeam.inputs.label_table import Joined, join_labels
from genobeam.inputs.labels import Labels, read_labels, read_labels_with_gaps
from genobeam.inputs.text import TextFile
from genobeam.inputs.vcf import read_variants
from genobeam.intervals import Spans
from genobeam.jobs.choose_negatives import NegativePlanner
from genobeam.jobs.choose_splits import Links, SplitPlanner
from genobeam.options.build import BuildConfig
from genobeam.options.kinds import flag
from genobeam.tracks.grid import Grid
from genobeam.windows import placing
from genobeam.windows.placing import from_variants
from genobeam.windows.windows import Windows, in_record_order

if TYPE_CHECKING:
    from genobeam.inputs.genes import Gene


_NO_SPLITS = "split=none"


def has_genes(config: BuildConfig) -> bool:
    """With --columns for its start, an annotation is read as any table: a row for each line."""
    if config.intervals is None or any(item.startswith("start=") for item in config.columns):
        return False
    return is_annotation(TextFile(config.intervals, config.text_encoding))


def bed_columns(config: BuildConfig) -> tuple[str, ...]:
    """--columns, without summits where --anchor chooses something else."""
    if config.anchor in (None, "summit"):
        return config.columns
    return (*(item for item in config.columns if "summit=" not in item), "summit=none")


def read_windows(
    config: BuildConfig, contigs: Contigs, notes: Notes
) -> tuple[Windows, Labels | None]:
    path, is_genes = str(config.intervals), has_genes(config)
    found = (_gene_rows if is_genes else _bed_rows)(path, config, contigs, notes)
    if config.anchor == "summit" and not found.has_summits:
        raise InputError(
            f"--anchor summit: {path} has no summits. Give their column with --columns "
            "summit=NUMBER, or choose another anchor."
        )
    if config.anchor in placing.ENDS:
        middles = placing.twice_end(config.anchor, found.start, found.end, found.minus)
        found = replace(found, twice_centre=middles)
        notes.record(path, centre=f"the {config.anchor} of each row, by its strand")
    if not config.stranded and (count := int(found.minus.sum())):
        notes.tell(
            f"{path} has {counted(count, 'row')} on the minus strand, but every window is stored "
            "on the plus strand. To turn them with their rows, add --stranded."
        )
        found = replace(found, minus=np.zeros_like(found.minus))

    length = None if config.variable_length else config.length
    mirror = config.mirror_strands or is_genes or config.anchor is not None
    sizes = contigs.lengths[found.contig]
    if found.circular:
        is_round = np.isin(found.contig, found.circular) & (found.centre >= sizes)
        found = replace(found, twice_centre=found.twice_centre - 2 * sizes * is_round)
    windows = placing.from_rows(found, contigs, length, mirror)
    if is_genes:
        windows = windows.drop(found.centre >= sizes if length else found.end > sizes, PAST_END)
    if config.label_table:
        windows, labels = _joined(windows, config.label_table, config, notes)
    else:
        labels = read_labels(found, notes, config.label_type)
    if labels:
        masks = {} if labels.mask is None else {"label_mask": labels.mask}
        windows = replace(windows, features=windows.features | {"label": labels.values} | masks)
    return windows, labels


def _bed_rows(path: str, config: BuildConfig, contigs: Contigs, notes: Notes) -> BedRows:
    for name in ("level", "where"):
        if config.is_set(name):
            raise InputError(f"{flag(name)} has no effect, since {path} is not read as genes.")
    anchor_use = f"--anchor {config.anchor}" if config.anchor in placing.OF_GENES else ""
    strand_use = "--stranded" if config.stranded else anchor_use
    return bed.read_rows(
        path,
        contigs,
        notes,
        labels=() if config.label_table else config.label_column,
        stranded=bool(strand_use) or config.anchor in placing.ENDS,
        skip_bad=config.skip_bad_rows,
        columns=bed_columns(config),
        one_based=config.one_based,
        encoding=config.text_encoding,
        strand_needed_by=strand_use,
        every_strand_needed_by=anchor_use,
    )


def _gene_rows(path: str, config: BuildConfig, contigs: Contigs, notes: Notes) -> BedRows:
    from genobeam.inputs.genes import read_genes

    has_columns = set(config.columns) - {_NO_SPLITS}
    if has_columns or config.one_based or (config.label_column and not config.label_table):
        raise InputError(
            f"{path} is read as genes, so --columns, --one-based and --label-column do not apply "
            "to it. For labels, give --label-table."
        )
    file = TextFile(path, config.text_encoding, notes)
    fault = partial(_unplaceable, config.anchor)
    found = read_genes(
        file, contigs, notes, config.level, config.where, config.skip_bad_rows, fault=fault
    )
    line, contig, start, end = np.array(
        [(gene.line, gene.contig, gene.start, gene.end) for gene in found.genes], np.int64
    ).T
    minus = np.array([gene.strand == "-" for gene in found.genes])
    names = {"name": np.array([gene.id for gene in found.genes], TEXT)}
    notes.record(path, centre="the midpoint")
    return BedRows(
        path,
        line,
        contig,
        start,
        end,
        start + end,
        minus,
        names,
        {},
        found.bad,
        circular=found.circular,
    )


def _unplaceable(anchor: str | None, gene: "Gene") -> tuple[str, str] | None:
    """Why the file does not tell where a gene's window lies, if it does not."""
    if anchor in placing.OF_GENES and gene.strand == ".":
        return NO_STRAND, f"{gene.id} has no strand, which --anchor {anchor} needs"
    if gene.model.is_scattered:
        return "in pieces", f"{gene.id} has several lines of its own, at different places"
    if anchor not in placing.ENDS and gene.has_copies:
        return "in pieces", f"{gene.id} has transcripts that lie apart; see --level transcript"
    return None


def _joined(
    windows: Windows, path: str, config: BuildConfig, notes: Notes
) -> tuple[Windows, Labels | None]:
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


class WindowPlanner:
    """Chooses the windows. `measured` are the contigs that some track has, if there are tracks."""

    def __init__(
        self,
        config: BuildConfig,
        fasta: InputFile,
        genome: Genome,
        grid: Grid | None,
        measured: Bools | None,
        notes: Notes,
    ) -> None:
        self._config, self._genome, self._grid, self._notes = config, genome, grid, notes
        self._fasta, self._measured = fasta, measured
        self.labels: Labels | None = None
        self.shuffled = False

    def windows(self, splitter: SplitPlanner, links: Links) -> Windows:
        """Returns the windows in their splits, in record order."""
        config, contigs = self._config, self._genome.contigs
        (chosen, unmeasured), gaps = self._chosen_contigs(contigs), Spans.union()
        if config.gaps:
            gaps = bed.read_spans(
                config.gaps,
                contigs,
                self._notes,
                config.skip_bad_rows,
                encoding=config.text_encoding,
            )
        if config.tiles:
            stride = config.stride or config.span
            windows = placing.tile(
                contigs, chosen & ~unmeasured, gaps, config.length, config.crop, stride, self._notes
            )
        else:
            windows = self._given(chosen)
            windows = windows.drop(unmeasured[windows.contig], "contig in no track")
            windows = windows.drop(gaps.overlaps(*windows.on_axis(config.crop)), "in a gap")
        windows = self._filtered(windows)
        if config.variants and (config.valid, config.test, config.folds) == (None, None, None):
            windows = replace(windows, split_names=("test",))
        self.shuffled = bool(config.negatives) or not windows.split_names
        windows = splitter.assign(windows, links)
        if config.intervals:
            placing.warn_of_repeats(windows, config.intervals, self._notes)
        if config.negatives:
            planner = NegativePlanner(config, self._genome, self._grid, self._notes)
            return planner.added_to(windows, splitter, chosen, gaps, self.labels)
        return in_record_order(windows, config.seed, shuffle=self.shuffled)

    def _chosen_contigs(self, contigs: Contigs) -> tuple[Bools, Bools]:
        """The contigs to use, and those of them to leave out because no track has them."""
        config, notes = self._config, self._notes
        choice = placing.choose(contigs, config.contigs, config.exclude_contigs, notes)
        chosen, held_out = choice.chosen, np.zeros(len(contigs.names), bool)
        names = [n for c in (config.valid, config.test) if isinstance(c, tuple) for n in c]
        held_out[[number for number in map(contigs.find, names) if number is not None]] = True
        if config.tiles:
            meant = choice._replace(named=choice.named | held_out)
            chosen = placing.without_alternates(contigs, meant, config.contigs, notes)
        if self._measured is None:
            return chosen, np.zeros_like(chosen)
        unmeasured = chosen & ~self._measured & ~choice.named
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

    def _given(self, chosen: Bools) -> Windows:
        config, contigs, notes = self._config, self._genome.contigs, self._notes
        path = config.intervals or config.variants or config.fasta
        if config.intervals:
            windows, self.labels = read_windows(config, contigs, notes)
        elif config.variants:
            vcf = TextFile(path, config.text_encoding, notes)
            variants = read_variants(vcf, reader(self._fasta), contigs, notes, config.skip_bad_rows)
            windows = from_variants(variants, contigs, config.length, config.variant_index)
        else:
            windows = placing.whole_contigs(contigs)
        if len(windows) > limits.WINDOWS:
            raise InputError(f"{path} gives more than the limit of {limits.WINDOWS:,} windows.")
        windows = windows.drop(~chosen[windows.contig], "contig not chosen")
        if config.variable_length:
            windows = placing.check_lengths(windows, path)
        return placing.fit_to_contigs(windows, config.edge, path, notes)

    def _filtered(self, windows: Windows) -> Windows:
        config = self._config
        # A tile's flanks past its contig are N by design, and are not held against it.
        starts, ends = windows.on_axis()
        unknown, sizes = self._genome.unknown.covered(starts, ends), ends - starts
        if (most := config.resolved()["max_n"]) is None:
            windows = windows.drop(unknown == sizes, "no known base")
        else:
            windows = windows.drop(unknown / np.maximum(sizes, 1) > most, "unknown bases")
        if config.unmappable and self._grid is not None:
            shares = self._grid.unmappable_shares(windows.contig, windows.start + config.crop)
            windows = windows.drop(shares >= config.unmappable_max, "unmappable")
        if not len(windows):
            counts = windows.drops.counts()
            reasons = ", ".join(f"{count:,} for {quote(why)}" for why, count in counts.items())
            raise InputError(
                f"No window is left, having dropped {reasons}. Loosen the option that drops them: "
                "--max-n, --edge, --contigs, --gaps or --unmappable-max."
            )
        return windows
