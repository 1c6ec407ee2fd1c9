"""Chooses a build's windows, their splits and their order."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np

from genobeam.commands.build import intervals, splits_from
from genobeam.commands.build.config import DEFAULT_SHARE, BuildConfig
from genobeam.commands.build.negatives import NegativePlanner
from genobeam.core import limits
from genobeam.core.arrays import Bools, Ints
from genobeam.core.notes import Notes
from genobeam.core.spans import Spans
from genobeam.errors import InputError, counted, quote
from genobeam.inputs import bed
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.inputs.genome import Genome, reader
from genobeam.inputs.labels import Labels
from genobeam.inputs.text import TextFile
from genobeam.inputs.vcf import read_variants
from genobeam.tracks.grid import Grid
from genobeam.windows import contig_choice, rows, splits, tiling
from genobeam.windows.folds import hold_out
from genobeam.windows.order import in_record_order
from genobeam.windows.variants import from_variants
from genobeam.windows.windows import Windows

Links = Callable[[Windows], tuple[Ints, Ints] | None]


class WindowPlanner:
    def __init__(
        self, config: BuildConfig, fasta: InputFile, genome: Genome, grid: Grid | None, notes: Notes
    ) -> None:
        self._config, self._genome, self._grid, self._notes = config, genome, grid, notes
        self._fasta = fasta
        self.labels: Labels | None = None
        self.dealt_by_shares = False

    def windows(self, links: Links) -> Windows:
        """In record order. `links` gives the pairs of windows to keep in one split, if any."""
        config, contigs = self._config, self._genome.contigs
        chosen, gaps = self._chosen_contigs(contigs), Spans.union()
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
                contigs, chosen, gaps, config.length, config.crop, stride, self._notes
            )
        else:
            windows = self._given(chosen)
            windows = windows.drop(gaps.overlaps(*windows.on_axis(config.crop)), "in a gap")
        windows = self._filtered(windows)
        if config.variants and (config.valid, config.test, config.folds) == (None, None, None):
            windows = replace(windows, split_names=("test",))
        keeps_order = bool(windows.split_names)
        windows = self._split(windows, links)
        if config.intervals:
            rows.warn_of_repeats(windows, config.intervals, self._notes)
        if config.negatives:
            planner = NegativePlanner(config, self._genome, self._grid, self._notes)
            return planner.added_to(windows, chosen, gaps, self.labels)
        return in_record_order(windows, config.seed, shuffle=not keeps_order)

    def _chosen_contigs(self, contigs: Contigs) -> Bools:
        config = self._config
        names = config.contigs, config.exclude_contigs
        chosen = contig_choice.choose(contigs, *names, self._notes)
        if config.tiles:
            contig_choice.warn_of_alternates(contigs, chosen, *names, self._notes)
        return chosen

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
        if (most := config.resolved()["max_n"]) is not None:
            # A tile's flanks past its contig are N by design, and are not held against it.
            starts, ends = windows.on_axis()
            unknown, sizes = self._genome.unknown.covered(starts, ends), ends - starts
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

    def _split(self, windows: Windows, links: Links) -> Windows:
        config = self._config
        if config.splits_from:
            if config.intervals and windows.split_names:
                self._notes.tell(f"--splits-from replaces the splits of {config.intervals}.")
            windows = splits_from.assign(windows, config.splits_from, config, self._notes)
            return self._held_out(windows, config.splits_from) if any(self._named) else windows
        if windows.split_names:
            if config.homology == "group" and len(windows.split_names) > 1:
                raise InputError(
                    f"{config.intervals} gives the splits, so --homology group cannot make them. "
                    "Use --homology drop to keep them, or --columns split=none to have them made."
                )
            if not set(windows.split_names).isdisjoint(chain(*self._named)):
                windows = self._held_out(windows, str(config.intervals))
            elif config.valid or config.test or config.folds:
                self._notes.warn(
                    f"{config.intervals} gives the splits, so --valid, --test and --folds have no "
                    "effect, unless they name its folds. To have splits made, use "
                    "--columns split=none."
                )
            for name, count in windows.counts().items():
                if not count:
                    raise InputError(
                        f"The split {name} would be empty: each of its rows is dropped "
                        f"({', '.join(windows.drops.counts())}). Loosen that option."
                    )
            return windows
        wanted, self.dealt_by_shares = self._wanted(), config.splits_by_shares
        linked = links(windows) if len(wanted) > 1 else None
        return splits.assign(windows, wanted, config.seed, not config.tiles, self._notes, linked)

    @property
    def _named(self) -> list[tuple[str, ...]]:
        """The names in --valid, and those in --test."""
        return [c if isinstance(c, tuple) else () for c in (self._config.valid, self._config.test)]

    def _held_out(self, windows: Windows, path: str) -> Windows:
        folds, choices = hold_out(windows.split_names, *self._named), self._config
        if any(isinstance(share, float) and share for share in (choices.valid, choices.test)):
            raise InputError(
                f"{path} gives the splits, so --valid and --test take the names of its folds, "
                "and not a fraction."
            )
        return replace(windows, folds=folds)

    def _wanted(self) -> dict[str, float | list[int]]:
        config, contigs = self._config, self._genome.contigs
        if config.folds:
            return {f"fold{number}": 1 / config.folds for number in range(config.folds)}
        wanted: dict[str, float | list[int]] = {"train": 1.0}
        for name, choice in (("valid", config.valid), ("test", config.test)):
            if isinstance(choice, tuple):
                held: float | list[int] = contigs.select(choice, f"--{name}", self._notes)
            else:
                held = DEFAULT_SHARE if choice is None else choice
            if held:
                wanted[name] = held
        named = [set(choice) for choice in wanted.values() if isinstance(choice, list)]
        if len(named) == 2 and (both := named[0] & named[1]):
            raise InputError(
                f"--valid and --test both name {contigs.names[min(both)]} "
                f"({counted(len(both), 'contig')} in all). Give each contig to one."
            )
        return wanted
