"""The targets table for tracks that were given without one."""

from collections.abc import Sequence

from genobeam.core.notes import Notes
from genobeam.errors import counted, some
from genobeam.tracks import listing, sampling, strands
from genobeam.tracks.survey import identify_tracks, recognise_tracks
from genobeam.tracks.table import TargetsTable
from genobeam.tracks.track import Track
from genobeam.tracks.transforms import TrackSpec

_SHOWN = 12


def listed_tracks(given: Sequence[str], encoding: str | None, notes: Notes) -> list[Track]:
    """Named by file, paired by name and summed. A track of negatives has a scale of -1."""
    paths = listing.find_tracks(given, notes)
    names = listing.names_of(paths)
    specs = [
        TrackSpec(identifier=name, description=name, file=path, sum_stat="sum", strand_pair=pair)
        for name, path, pair in zip(names, paths, strands.pair_by_name(names), strict=True)
    ]
    return [
        track._replace(spec=track.spec.model_copy(update={"scale": -1.0}))
        if sampling.is_negative(track)
        else track
        for track in recognise_tracks(identify_tracks(specs, encoding), notes)
    ]


def table_of(specs: Sequence[TrackSpec], notes: Notes) -> TargetsTable:
    """Also says all that was decided."""
    names = [spec.identifier for spec in specs]
    notes.tell(
        f"There is no targets table, so each bin is the sum of its bases, with no clip. "
        f"Found {counted(len(names), 'track')}: {some(names, _SHOWN)}. The table is saved as the "
        "dataset's targets.txt, and 'genobeam targets' writes one to edit."
    )
    tell_of_strands(specs, notes)
    columns = dict.fromkeys(["identifier", "file", "clip", "scale", "sum_stat", "strand_pair"], "")
    return TargetsTable(tuple(specs), tuple(columns | {"file": spec.file} for spec in specs))


def tell_of_strands(
    specs: Sequence[TrackSpec], notes: Notes, stranded: Sequence[bool] = ()
) -> None:
    """`stranded` says which tracks are known to be one strand."""
    sides = list(zip(specs, strands.strands_of(specs), strict=True))
    pairs = [
        f"{spec.identifier} with {specs[spec.strand_pair].identifier}"
        for spec, side in sides
        if side == "+"
    ]
    if pairs:
        notes.tell(f"Paired as plus and minus strands: {some(pairs, _SHOWN)}.")
    if turned := [spec.identifier for spec in specs if spec.scale < 0]:
        notes.tell(f"Turned over, since stored as negatives: {some(turned, _SHOWN)}.")
    alone = [
        spec.identifier
        for (spec, side), is_one in zip(sides, stranded or [False] * len(specs), strict=True)
        if side == "." and (is_one or spec.scale < 0 or strands.names_a_strand(spec.identifier))
    ]
    if alone:
        notes.warn(
            f"Found no opposite strand for {some(alone)}, so reverse-complement augmentation "
            "would give wrong targets. Give it a strand_pair in a targets table."
        )
