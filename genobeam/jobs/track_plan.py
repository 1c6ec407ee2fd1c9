"""Resolves --targets and plans the binning of its tracks, for any command that adds them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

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
from genobeam.tracks.bin_cache import BinCache
from genobeam.tracks.binning import BLACKLIST_MARGIN, Grid, Rules
from genobeam.tracks.counting import settled_cells, with_countings
from genobeam.tracks.discovery import identify_tracks, recognise_tracks, survey
from genobeam.tracks.spec import TRANSFORMS, Track, TrackSpec
from genobeam.tracks.strands import check_reversible
from genobeam.tracks.table import TargetsTable, check_columns, in_order_of, read_targets


@dataclass(frozen=True)
class Targets:
    """What --targets names: recognised tracks, their table, and the rules for their values."""

    tracks: list[Track]
    table: TargetsTable
    """With every row's settings complete."""
    rules: Rules
    inputs: dict[str, InputFile]
    written: TargetsTable
    """The table as the user gave it."""

    @property
    def digest(self) -> str:
        """A hash of the table's rows, less their paths."""
        paths: Any = {"file": True, "reads": {"barcodes"}}
        rows = [spec.model_dump(mode="json", exclude=paths) for spec in self.table.tracks]
        return cache.key(rows)[:16]

    def check(self, has_minus_rows: bool, notes: Notes) -> None:
        """Refuses a table that would not do what it says. A stored dataset is not held to this."""
        specs = self.table.tracks
        if table := self.inputs.get("targets"):
            check_columns(table.path, self.written.cells, any(spec.reads for spec in specs))
        if has_minus_rows:
            check_reversible(specs, "A window on the minus strand")
        discovery.warn_of_lone_strands(specs, notes)

    def following(self, previous: Sequence[TrackSpec], notes: Notes) -> Self:
        """Returns the tracks in the order of an earlier version's, with any new ones after them."""
        kept = list(in_order_of(previous, self.table.tracks).values())
        order = [*kept, *sorted(set(range(len(self.tracks))).difference(kept))]
        if order == sorted(order):
            return self
        table = self.table.take(order)
        notes.tell(
            "The tracks keep the order of the previous version, and any new ones follow: "
            f"{some([spec.identifier for spec in table.tracks], 12)}."
        )
        files = [self.tracks[at].file for at in order]
        return replace(self, table=table, tracks=list(map(Track, table.tracks, files)))

    def bin_cache(
        self, grid: Grid, contig: Ints, start: Ints, scratch: str | None, notes: Notes
    ) -> BinCache:
        """Checks every track, and returns the cache for windows with these labelled spans."""
        survey(self.tracks, grid.contigs, contig, notes)
        root = scratch or cache.path("tracks")
        return BinCache(grid, self.rules, self.tracks, contig, start, root)


def resolve_targets(
    config: TrackOptions, transform: str, notes: Notes, clip: str | None = None
) -> Targets:
    """Finds, identifies and recognises each track. `clip` stands in for a missing --clip."""
    given, encoding, inputs = config.target_paths, config.text_encoding, {}
    listed: list[Track] = []
    if discovery.is_table(given):
        written = read_targets(given[0], notes, transform, encoding)
        inputs["targets"] = replace(identify(given[0]), encoding=encoding)
    else:
        listed = discovery.listed_tracks(given, encoding, notes)
        written = discovery.table_of(discovery.upright(listed), notes)
    written.warn_of_formulas(notes)
    table = with_clip_rule(written, transform, config.clip or clip, notes)
    specs = [TRANSFORMS[transform].with_sign_first(spec) for spec in table.tracks]
    if listed:
        tracks = [Track(spec, track.file) for spec, track in zip(specs, listed, strict=True)]
    else:
        tracks = recognise_tracks(identify_tracks(specs, encoding))
    flags = {"count": config.count, "shift": config.cut_shift, "min_mapq": config.min_mapq}
    tracks = with_countings(tracks, table.cells, flags, storage.parent(given[0]), notes)
    table = replace(table, tracks=tuple(track.spec for track in tracks))
    if any(flag is not None for flag in flags.values()):
        rows = zip(table.cells, table.tracks, strict=True)
        cells = tuple(row | settled_cells(spec) for row, spec in rows)
        table = replace(table, cells=cells, original=None)
    inputs |= {f"track {number}": track.file for number, track in enumerate(tracks)}
    for number, (spec, _) in enumerate(tracks):
        if spec.reads and spec.reads.barcodes:
            inputs[f"barcodes {number}"] = identify(spec.reads.barcodes)
    rules = Rules(
        transform,
        config.bit_compatible,
        config.interpolate,
        config.decimals,
        config.unmappable_clip,
        config.target_dtype or "float16",
        saturates=config.target_dtype == "float16" or config.bit_compatible,
    )
    return Targets(tracks, table, rules, inputs, written)


def warn_of_moved_tracks(
    previous: Sequence[TrackSpec], tracks: Sequence[TrackSpec], notes: Notes
) -> None:
    """Warns of the previous version's tracks that are gone, or are now in other channels."""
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
    """Returns the table, with each `clip` moved to `clip_soft` if it is a soft one."""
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
    """Reads --blacklist and --unmappable, and returns the grid of bins that they mask."""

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


def sample_targets(bins: BinCache) -> tuple[float, list[bytes]]:
    """Returns the bytes of one record's targets, and a few tracks of a few windows."""
    size = bins.itemsize * bins.grid.bins * len(bins.tracks)
    return size, [bins.sample.swapaxes(1, 2).tobytes()]


def spread(count: int, most: int) -> Ints:
    """Returns up to `most` evenly spaced numbers below `count`."""
    return np.unique(np.arange(most) * count // most)
