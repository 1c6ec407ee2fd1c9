"""Bins tracks for windows that come in batches, with no plan and no cache."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from genobeam.core.arrays import Array, Ints
from genobeam.core.notes import Notes
from genobeam.errors import InputError
from genobeam.jobs.targets import float32_warning
from genobeam.records.feature import place_of
from genobeam.records.schema import Record
from genobeam.tracks.binning import Binner, Rules
from genobeam.tracks.formats import open_track
from genobeam.tracks.grid import Grid
from genobeam.tracks.strands import check_reversible
from genobeam.tracks.survey import measured_contigs, survey
from genobeam.tracks.track import Track

_log = logging.getLogger("genobeam")


@dataclass
class WindowBinner:
    grid: Grid
    """With any number of bins: that follows from each window's length."""
    rules: Rules
    tracks: Sequence[Track]
    crop: int
    _surveyed: set[int] = field(default_factory=set)
    _warned: set[str] = field(default_factory=set)

    def targets(self, windows: Sequence[Record]) -> list[Array]:
        """The (bins, tracks) of each window on its strand, in the dtype that it alone needs."""
        if any(window.get("strand") == "-" for window in windows):
            check_reversible([track.spec for track in self.tracks], "A window on the minus strand")
        by_bins = defaultdict(list)
        for at, window in enumerate(windows):
            by_bins[self._bins(window)].append(at)
        found: dict[int, Array] = {}
        for bins, places in by_bins.items():
            found.update(
                zip(places, self._binned([windows[at] for at in places], bins), strict=True)
            )
        pairs = [track.spec.strand_pair for track in self.tracks]
        return [
            found[at][::-1].take(pairs, axis=1) if window.get("strand") == "-" else found[at]
            for at, window in enumerate(windows)
        ]

    def _bins(self, window: Record) -> int:
        span = int(window["end"]) - int(window["start"]) - 2 * self.crop
        if span < 1 or span % self.grid.width:
            raise InputError(
                f"With crop={self.crop}, {place_of(window)} has no labelled span of whole bins of "
                f"{self.grid.width} bp."
            )
        return span // self.grid.width

    def _binned(self, windows: list[Record], bins: int) -> list[Array]:
        contig = np.array([self._contig(window) for window in windows])
        start = np.array([int(window["start"]) + self.crop for window in windows])
        if not self._surveyed.issuperset(contig.tolist()):
            survey(self.tracks, self.grid.contigs, contig, notes := Notes())
            if not (is_measured := measured_contigs(self.tracks, self.grid.contigs)[contig]).all():
                raise InputError(
                    f"No track has the contig of {place_of(windows[int(is_measured.argmin())])}, "
                    "so its targets would be false. Filter such windows out before AddTargets."
                )
            self._surveyed.update(contig.tolist())
            for warning in notes.warnings:
                _log.warning("%s", warning)
        binned, unfit = self._bin(self.rules, bins, contig, start)
        targets = list(binned)
        if len(unfit):
            self._warn_once(float32_warning(["the bins of some windows"]))
            wide, _ = self._bin(self.rules.widened(), bins, contig[unfit], start[unfit])
            for at, target in zip(unfit.tolist(), wide, strict=True):
                targets[at] = target
        return targets

    def _bin(self, rules: Rules, bins: int, contig: Ints, start: Ints) -> tuple[Array, Ints]:
        """The (windows, bins, tracks), and the windows that need float32."""
        order, grid = np.lexsort([start, contig]), replace(self.grid, bins=bins)
        binner = Binner(grid, rules, contig[order], start[order], peak_of_each=True)
        values = np.empty((len(order), bins, len(self.tracks)), rules.dtype)
        is_unfit = np.zeros(len(order), bool)
        for column, track in enumerate(self.tracks):
            with track.file.held_still(), open_track(track, grid.contigs) as file:
                values[order, :, column], extremes = binner.bin(file, track.spec)
            is_unfit[order] |= rules.needs_float32(np.asarray(extremes.peak))
            if extremes.saturated:
                self._warn_once(f"{track.spec.identifier} has bins that are limited to 65,504.")
        return values, np.flatnonzero(is_unfit)

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            _log.warning("%s", warning)

    def _contig(self, window: Record) -> int:
        if (contig := self.grid.contigs.find(str(window["chrom"]))) is None:
            raise InputError(f"The FASTA has no contig for {place_of(window)}.")
        return contig
