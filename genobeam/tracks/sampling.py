"""Looks at a track's values without a genome."""

from collections.abc import Iterator

import numpy as np

from genobeam.core.arrays import Array
from genobeam.inputs.contigs import Contigs
from genobeam.tracks.formats import open_track, own_lengths
from genobeam.tracks.track import Track

STRETCH = 1 << 16
_STRETCHES = 128


def sample(track: Track) -> Iterator[Array]:
    """The bases of evenly spaced stretches, with 0 where uncovered. None for peaks or reads."""
    lengths = own_lengths(track)
    if not lengths:
        return
    contigs = Contigs(tuple(lengths), np.array(list(lengths.values())))
    firsts = np.append(0, np.cumsum(-(-contigs.lengths // STRETCH)))
    with open_track(track, contigs) as file:
        for number in np.unique(np.arange(_STRETCHES) * firsts[-1] // _STRETCHES).tolist():
            contig = int(firsts.searchsorted(number, "right")) - 1
            if contig < len(lengths) and file.match.held[contig]:
                start = (number - int(firsts[contig])) * STRETCH
                end = min(start + STRETCH, int(contigs.lengths[contig]))
                yield np.nan_to_num(file.bases(contig, start, end), posinf=0, neginf=0)


def is_negative(track: Track) -> bool:
    """Whether its sample has negative values and no positive one, as a minus strand may."""
    has_negatives = False
    for bases in sample(track):
        if bases.max() > 0:
            return False
        has_negatives |= bool(bases.min() < 0)
    return has_negatives
