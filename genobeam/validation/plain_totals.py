"""A second, plain route to each track's `depth_factor` and `nonzero_mean`, for validation."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from genobeam.arrays import Array, connected
from genobeam.errors import quote
from genobeam.inputs.contigs import Contigs
from genobeam.tracks.binning import sharing_a_file
from genobeam.tracks.formats import open_track
from genobeam.tracks.formats.base import TrackFile
from genobeam.tracks.spec import Track
from genobeam.tracks.totals import chromosomes
from genobeam.validation.checks import Mismatch

_STRETCH = 1_000_000
_TOLERANCE = 1e-9


def groups(tracks: Sequence[Track], deep: bool = True) -> list[list[int]]:
    """Returns the tracks that have such numbers, in groups that share no file and no pair.

    Without `deep`, the only group is the track with the smallest files, and its opposite strand.
    """
    if all(track.spec.nonzero_mean is None for track in tracks):
        return []
    if not deep:
        at = int(np.argmin([sum(file.size for file in track.files) for track in tracks]))
        return [sorted({at, tracks[at].spec.strand_pair})]
    links = [(at, group[0]) for group in sharing_a_file(tracks) for at in group]
    links += [(at, track.spec.strand_pair) for at, track in enumerate(tracks)]
    found = defaultdict(list)
    for at, root in enumerate(connected(len(tracks), *np.array(links).T).tolist()):
        found[root].append(at)
    return list(found.values())


def check(tracks: Sequence[Track], group: list[int], contigs: Contigs) -> None:
    """Reads one of the `groups` whole, and raises `Mismatch` if a number of its specs is wrong."""
    totals, sums, counts = (dict.fromkeys(group, 0.0) for _ in range(3))
    is_chromosome = chromosomes(contigs)
    for shared in sharing_a_file([tracks[at] for at in group]):
        own = [group[at] for at in shared]
        with open_track(tracks[own[0]], contigs) as file:
            views = file.for_tracks([tracks[at].spec for at in own])
            for contig, start, end in _stretches(file, contigs):
                for at, view in zip(own, views, strict=True):
                    levels, sizes = _levels(view, contig, start, end)
                    levels = levels * tracks[at].spec.depth_factor
                    totals[at] += np.abs(levels * sizes).sum()
                    if is_chromosome[contig]:
                        sums[at] += (levels * sizes).sum() * tracks[at].spec.scale
                        counts[at] += sizes.sum()
    for at in group:
        spec = tracks[at].spec
        strands = {at, spec.strand_pair}
        total = sum(totals[n] for n in strands)
        mean = np.mean([sums[n] / counts[n] if counts[n] else 1 for n in strands])
        size = sum(totals[n] * abs(tracks[n].spec.scale) / max(counts[n], 1) for n in strands)
        name = f"track {quote(spec.identifier)}"
        if spec.depth and not math.isclose(total, spec.depth, rel_tol=_TOLERANCE):
            raise Mismatch(f"{name} has a total of {total} over the genome, and not {spec.depth}")
        if not math.isclose(mean, spec.nonzero_mean or 0, abs_tol=_TOLERANCE * size):
            raise Mismatch(f"{name} has a nonzero_mean of {mean}, and not {spec.nonzero_mean}")


def _stretches(file: TrackFile, contigs: Contigs) -> Iterator[tuple[int, int, int]]:
    for contig, length in enumerate(contigs.lengths.tolist()):
        for start in range(0, length if file.match.held[contig] else 0, _STRETCH):
            yield contig, start, min(start + _STRETCH, length)


def _levels(file: TrackFile, contig: int, start: int, end: int) -> tuple[Array, Array]:
    """Returns the values in a stretch that are not 0 or NaN, and how many bases have each."""
    if steps := file.plain_steps(contig, np.array([start]), np.array([end])):
        levels, sizes = steps.levels, np.diff(steps.positions.clip(start, end), append=end)
    else:
        levels, sizes = file.plain_bases(contig, start, end), np.ones(end - start)
    kept = (np.abs(levels) > 0) & (sizes > 0)
    return levels[kept], sizes[kept]
