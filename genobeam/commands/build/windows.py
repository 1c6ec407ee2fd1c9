"""Chooses a build's windows, their splits and their order."""

from dataclasses import replace

import numpy as np

from genobeam.commands.build import intervals
from genobeam.commands.build.config import BuildConfig
from genobeam.commands.build.negatives import NegativePlanner
from genobeam.commands.build.splits import Links, SplitPlanner
from genobeam.core import limits
from genobeam.core.arrays import Bools
from genobeam.core.notes import Notes
from genobeam.core.spans import Spans
from genobeam.errors import InputError, counted, quote, some
from genobeam.inputs import bed
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.inputs.genome import Genome, reader
from genobeam.inputs.labels import Labels
from genobeam.inputs.text import TextFile
from genobeam.inputs.vcf import read_variants
from genobeam.tracks.grid import Grid
from genobeam.windows import contig_choice, rows, tiling
from genobeam.windows.order import in_record_order
from genobeam.windows.variants import from_variants
from genobeam.windows.windows import Windows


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
            windows = tiling.tile(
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
            rows.warn_of_repeats(windows, config.intervals, self._notes)
        if config.negatives:
            planner = NegativePlanner(config, self._genome, self._grid, self._notes)
            return planner.added_to(windows, splitter, chosen, gaps, self.labels)
        return in_record_order(windows, config.seed, shuffle=self.shuffled)

    def _chosen_contigs(self, contigs: Contigs) -> tuple[Bools, Bools]:
        """The contigs to use, and those of them to leave out because no track has them."""
        config, notes = self._config, self._notes
        choice = contig_choice.choose(contigs, config.contigs, config.exclude_contigs, notes)
        chosen, held_out = choice.chosen, np.zeros(len(contigs.names), bool)
        names = [n for c in (config.valid, config.test) if isinstance(c, tuple) for n in c]
        held_out[[number for number in map(contigs.find, names) if number is not None]] = True
        if config.tiles:
            meant = choice._replace(named=choice.named | held_out)
            chosen = contig_choice.without_alternates(contigs, meant, config.contigs, notes)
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
            windows, self.labels = intervals.read_windows(config, contigs, notes)
        elif config.variants:
            vcf = TextFile(path, config.text_encoding, notes)
            variants = read_variants(vcf, reader(self._fasta), contigs, notes, config.skip_bad_rows)
            windows = from_variants(variants, contigs, config.length, config.variant_index)
        else:
            windows = rows.whole_contigs(contigs)
        if len(windows) > limits.WINDOWS:
            raise InputError(f"{path} gives more than the limit of {limits.WINDOWS:,} windows.")
        windows = windows.drop(~chosen[windows.contig], "contig not chosen")
        if config.variable_length:
            windows = rows.check_lengths(windows, path)
        return rows.fit_to_contigs(windows, config.edge, path, notes)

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
