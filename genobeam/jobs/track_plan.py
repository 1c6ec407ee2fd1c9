"""Plans the binning of tracks, for any command that adds them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from genobeam import storage
from genobeam.arrays import Ints
from genobeam.errors import Notes, some
from genobeam.inputs import bed
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile, identify
from genobeam.intervals import Spans
from genobeam.options.groups import TrackOptions
from genobeam.storage import cache
from genobeam.tracks import discovery
from genobeam.tracks.bin_cache import BinCache, stored_share
from genobeam.tracks.binning import Binner, Rules
from genobeam.tracks.counting import settled_cells, with_countings
from genobeam.tracks.discovery import identify_tracks, recognise_tracks, survey
from genobeam.tracks.formats import open_track
from genobeam.tracks.grid import BLACKLIST_MARGIN, Grid
from genobeam.tracks.spec import TRANSFORMS, Track, TrackSpec
from genobeam.tracks.strands import check_reversible
from genobeam.tracks.table import TargetsTable, check_columns, in_order_of, read_targets

_SAMPLED_TRACKS = 8
_SAMPLED_BASES = 1 << 18


class TrackPlanner:
    def __init__(
        self,
        config: TrackOptions,
        transform: str,
        notes: Notes,
        clip: str | None = None,
    ) -> None:
        """Reads the table, and completes each row's spec. `clip` stands in for a missing --clip."""
        self._config, self._notes, self._transform = config, notes, TRANSFORMS[transform]
        given, encoding = config.target_paths, config.text_encoding
        self._path = given[0] if discovery.is_table(given) else None
        if self._path:
            self._written = read_targets(self._path, notes, transform, encoding)
        else:
            listed = discovery.listed_tracks(given, encoding, notes)
            self._written = discovery.table_of(discovery.upright(listed), notes)
        self._written.warn_of_formulas(notes)
        settled = with_clip_rule(self._written, transform, config.clip or clip, notes)
        specs = [self._transform.with_sign_first(spec) for spec in settled.tracks]
        tracks = recognise_tracks(identify_tracks(specs, config.text_encoding))
        flags = {"count": config.count, "shift": config.cut_shift, "min_mapq": config.min_mapq}
        self.tracks = with_countings(tracks, settled.cells, flags, storage.parent(given[0]), notes)
        self.table = replace(settled, tracks=tuple(track.spec for track in self.tracks))
        if any(flag is not None for flag in flags.values()):
            rows = zip(settled.cells, self.table.tracks, strict=True)
            cells = tuple(row | settled_cells(spec) for row, spec in rows)
            self.table = replace(self.table, cells=cells, original=None)
        self.rules = Rules(
            transform,
            config.bit_compatible,
            config.interpolate,
            config.decimals,
            config.unmappable_clip,
            config.target_dtype or "float16",
            saturates=config.target_dtype == "float16" or config.bit_compatible,
        )

    def inputs(self) -> dict[str, InputFile]:
        files = {}
        if self._path:
            files["targets"] = replace(identify(self._path), encoding=self._config.text_encoding)
        files |= {f"track {number}": track.file for number, track in enumerate(self.tracks)}
        for number, (spec, _) in enumerate(self.tracks):
            if spec.reads and spec.reads.barcodes:
                files[f"barcodes {number}"] = identify(spec.reads.barcodes)
        return files

    def decisions(self) -> dict[str, str]:
        """The settled rows of the table, less their paths, for the fingerprint."""
        paths: Any = {"file": True, "reads": {"barcodes"}}
        rows = [spec.model_dump(mode="json", exclude=paths) for spec in self.table.tracks]
        return {"the hash of the tracks' names and rules": cache.key(rows)[:16]}

    def check(self, has_minus_rows: bool) -> None:
        """Refuses a table that would not do what it says. A stored dataset is not held to this."""
        specs = self.table.tracks
        if self._path:
            check_columns(self._path, self._written.cells, any(spec.reads for spec in specs))
        if has_minus_rows:
            check_reversible(specs, "A window on the minus strand")
        discovery.warn_of_lone_strands(specs, self._notes)

    def follow(self, previous: Sequence[TrackSpec]) -> None:
        """Puts the tracks in the order of an earlier version's, with any new ones after them."""
        kept = list(in_order_of(previous, self.table.tracks).values())
        order = [*kept, *sorted(set(range(len(self.tracks))).difference(kept))]
        if order != sorted(order):
            self.table = self.table.take(order)
            files = [self.tracks[at].file for at in order]
            self.tracks = list(map(Track, self.table.tracks, files))
            self._notes.tell(
                "The tracks keep the order of the previous version, and any new ones follow: "
                f"{some([spec.identifier for spec in self.table.tracks], 12)}."
            )

    def store(self, grid: Grid, contig: Ints, start: Ints) -> BinCache:
        """Checks every track, for windows given in record order by their labelled spans."""
        survey(self.tracks, grid.contigs, contig, self._notes)
        root = self._config.scratch or cache.path("tracks")
        return BinCache(grid, self.rules, self.tracks, contig, start, root)


def warn_of_moved_tracks(
    previous: Sequence[TrackSpec], tracks: Sequence[TrackSpec], notes: Notes
) -> None:
    """A version keeps its predecessor's order, but not its channels where a track has gone."""
    places = in_order_of(previous, tracks)
    if lost := [spec.identifier for at, spec in enumerate(previous) if places.get(at) != at]:
        notes.warn(
            "moved-tracks",
            f"These tracks of the previous version are gone, or in other channels: {some(lost)}. "
            "A model that was trained on that version needs its outputs matched by name.",
        )


def with_clip_rule(
    table: TargetsTable, transform: str, rule: str | None, notes: Notes
) -> TargetsTable:
    """The table, with each `clip` moved to `clip_soft` if it is a soft one."""
    if rule is not None:
        return table.softened() if rule == "soft" else table
    if not TRANSFORMS[transform].clip_was_soft or table.has_column("clip_soft"):
        return table
    if any(spec.clip is not None for spec in table.tracks):
        notes.tell(
            "The targets table has no clip_soft column, so clip is a soft threshold, as it was "
            "for the published Basenji2 and Enformer targets. For a hard limit, give --clip hard."
        )
    return table.softened()


def make_grid(
    config: TrackOptions,
    contigs: Contigs,
    bins: int,
    width: int,
    notes: Notes,
    is_stored: bool = False,
) -> Grid:
    def regions(path: str | None, widen: int = 0) -> Spans:
        if path is None:
            return Spans.union()
        return bed.read_spans(
            path,
            contigs,
            notes,
            config.skip_bad_rows,
            widen,
            config.text_encoding,
            must_apply=not is_stored,
        )

    blacklist = regions(config.blacklist, BLACKLIST_MARGIN)
    return Grid(contigs, bins, width, blacklist, regions(config.unmappable))


def sample_targets(store: BinCache) -> tuple[float, list[bytes]]:
    """A few tracks of a few windows, weighted by the bytes of one record's targets.

    The store also learns from them how well its files will compress.
    """
    windows = spread(len(store.start), max(2, min(50, _SAMPLED_BASES // store.grid.span)))
    binner = Binner(store.grid, store.rules, store.contig[windows], store.start[windows])
    columns = []
    for number in spread(len(store.tracks), _SAMPLED_TRACKS).tolist():
        track = store.tracks[number]
        with open_track(track, store.grid.contigs) as file:
            columns.append(binner.bin(file, track.spec)[0])
    store.stored_share = stored_share(np.stack(columns, axis=1), len(store.tracks))
    size = store.itemsize * store.grid.bins * len(store.tracks)
    return size, [np.stack(columns, axis=-1).tobytes()]


def spread(count: int, most: int) -> Ints:
    """Up to `most` evenly spaced numbers below `count`."""
    return np.unique(np.arange(most) * count // most)
