"""The targets table for tracks that were given without one."""

from collections.abc import Container, Sequence

from genobeam.core.notes import Notes
from genobeam.errors import counted, some
from genobeam.tracks import listing, sampling, strands
from genobeam.tracks.survey import identify_tracks, recognise_tracks
from genobeam.tracks.table import TargetsTable
from genobeam.tracks.track import Track
from genobeam.tracks.transforms import TrackSpec

_SHOWN = 12


def listed_tracks(given: Sequence[str], encoding: str | None, notes: Notes) -> list[Track]:
    """Named by file, paired by name and summed."""
    paths = listing.find_tracks(given, notes)
    names = listing.names_of(paths)
    pairs, look_stranded = strands.pair_by_name(names), strands.look_stranded(names)
    specs = [
        TrackSpec(
            identifier=names[at],
            description=names[at],
            file=path,
            sum_stat="sum",
            strand_pair=pairs[at],
            lone_strand=pairs[at] == at and look_stranded[at],
        )
        for at, path in enumerate(paths)
    ]
    return recognise_tracks(identify_tracks(specs, encoding))


def upright(tracks: Sequence[Track], known_minus: Container[int] = ()) -> list[TrackSpec]:
    """Their specs, with a scale of -1 for each minus strand that is stored as negatives.

    Args:
        tracks: As `listed_tracks` gives them.
        known_minus: The positions of minus strands whose names may not say so.
    """
    specs, sides = [], strands.strands_of([track.spec for track in tracks])
    for at, track in enumerate(tracks):
        spec, pair = track.spec, track.spec.strand_pair
        is_minus = sides[at] == "-" or at in known_minus or strands.is_named_minus(spec.identifier)
        is_turned = is_minus and sampling.is_negative(track)
        if is_turned and pair != at:  # a plus strand with negative values makes them a ratio
            is_turned = all(bases.min() >= 0 for bases in sampling.sample(tracks[pair]))
        specs.append(spec.model_copy(update={"scale": -1.0}) if is_turned else spec)
    return specs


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


def tell_of_strands(specs: Sequence[TrackSpec], notes: Notes) -> None:
    sides = zip(specs, strands.strands_of(specs), strict=True)
    pairs = [
        f"{spec.identifier} with {specs[spec.strand_pair].identifier}"
        for spec, side in sides
        if side == "+"
    ]
    if pairs:
        notes.tell(f"Paired as plus and minus strands: {some(pairs, _SHOWN)}.")
    if turned := [spec.identifier for spec in specs if spec.scale < 0]:
        notes.tell(f"Turned over, since stored as negatives: {some(turned, _SHOWN)}.")


def warn_of_lone_strands(specs: Sequence[TrackSpec], notes: Notes) -> None:
    if alone := [spec.identifier for spec in specs if spec.lone_strand]:
        notes.warn(
            f"No opposite strand is known for {some(alone)}, so the targets cannot be "
            f"reverse-complemented. {strands.HOW_TO_PAIR}"
        )
