"""Plans the binning of tracks, for any command that adds them."""

import numpy as np

from genobeam.core.arrays import Ints
from genobeam.core.notes import Notes
from genobeam.core.spans import Spans
from genobeam.inputs import bed
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.options.tracks import TrackOptions
from genobeam.storage import cache
from genobeam.tracks.binning import Binner, Rules
from genobeam.tracks.formats import open_track
from genobeam.tracks.grid import BLACKLIST_MARGIN, Grid
from genobeam.tracks.store import TrackStore
from genobeam.tracks.survey import identify_tracks, survey
from genobeam.tracks.table import read_targets

_SAMPLED_TRACKS = 8
_SAMPLED_BASES = 1 << 18


class TrackPlanner:
    def __init__(self, config: TrackOptions, table: str, transform: str, notes: Notes) -> None:
        self.table = read_targets(table, notes, transform)
        self._tracks = identify_tracks(self.table.tracks)
        self._config, self._notes = config, notes
        self._rules = Rules(
            transform,
            config.bit_compatible,
            config.interpolate,
            config.decimals,
            config.unmappable_clip,
        )

    def inputs(self) -> dict[str, InputFile]:
        return {f"track {number}": track.file for number, track in enumerate(self._tracks)}

    def store(self, grid: Grid, contig: Ints, start: Ints) -> TrackStore:
        """Checks every track, for windows given in record order by their labelled spans."""
        survey(self._tracks, grid.contigs, contig, self._notes)
        root = self._config.scratch or cache.path("tracks")
        return TrackStore(grid, self._rules, self._tracks, contig, start, root)


def make_grid(config: TrackOptions, contigs: Contigs, bins: int, width: int, notes: Notes) -> Grid:
    def regions(path: str | None, widen: int = 0) -> Spans:
        if path is None:
            return Spans.union()
        return bed.read_spans(path, contigs, notes, config.skip_bad_rows, widen)

    blacklist = regions(config.blacklist, BLACKLIST_MARGIN)
    return Grid(contigs, bins, width, blacklist, regions(config.unmappable))


def sample_targets(store: TrackStore) -> tuple[float, list[bytes]]:
    """A few tracks of a few windows, weighted by the bytes of one record's targets."""
    windows = spread(len(store.start), max(2, min(50, _SAMPLED_BASES // store.grid.span)))
    binner = Binner(store.grid, store.rules, store.contig[windows], store.start[windows])
    columns = []
    for number in spread(len(store.tracks), _SAMPLED_TRACKS).tolist():
        track = store.tracks[number]
        with open_track(track.file, store.grid.contigs) as file:
            columns.append(binner.bin(file, track.spec)[0])
    return 2 * store.grid.bins * len(store.tracks), [np.stack(columns, axis=-1).tobytes()]


def spread(count: int, most: int) -> Ints:
    """Up to `most` evenly spaced numbers below `count`."""
    return np.unique(np.arange(most) * count // most)
