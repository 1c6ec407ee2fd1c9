"""Bins tracks for windows that come in batches, with no plan and no cache."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from genobeam.core.arrays import Array
from genobeam.core.notes import Notes
from genobeam.errors import InputError
from genobeam.records.feature import place_of
from genobeam.records.schema import Record
from genobeam.tracks.binning import Binner, Rules
from genobeam.tracks.formats import open_track
from genobeam.tracks.grid import Grid
from genobeam.tracks.survey import survey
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

    def targets(self, windows: Sequence[Record]) -> list[Array]:
        """The (bins, tracks) of each window, turned to its strand."""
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

    def _binned(self, windows: list[Record], bins: int) -> Array:
        contig = np.array([self._contig(window) for window in windows])
        start = np.array([int(window["start"]) + self.crop for window in windows])
        if not self._surveyed.issuperset(contig.tolist()):
            survey(self.tracks, self.grid.contigs, contig, notes := Notes())
            self._surveyed.update(contig.tolist())
            for warning in notes.warnings:
                _log.warning("%s", warning)
        order = np.lexsort([start, contig])
        binner = Binner(replace(self.grid, bins=bins), self.rules, contig[order], start[order])
        values = np.empty((len(windows), bins, len(self.tracks)), np.float16)
        for column, track in enumerate(self.tracks):
            with open_track(track, self.grid.contigs) as file:
                values[order, :, column], saturated = binner.bin(file, track.spec)
            if saturated:
                _log.warning("%s has bins beyond float16's range.", track.spec.identifier)
        return values

    def _contig(self, window: Record) -> int:
        if (contig := self.grid.contigs.find(str(window["chrom"]))) is None:
            raise InputError(f"The FASTA has no contig for {place_of(window)}.")
        return contig
