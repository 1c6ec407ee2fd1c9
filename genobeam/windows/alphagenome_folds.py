"""AlphaGenome's folds and splits, as it made them from the rows of Borzoi's BED."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from genobeam.arrays import TEXT, numbered
from genobeam.errors import InputError, Notes, some
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.regions import WHOLE_CONTIG, Regions
from genobeam.intervals import Spans
from genobeam.windows.splits import hold_out, split_order

_BORZOI_ROW, _WINDOW = 196_608, 1_048_576


def are_borzois(regions: Regions) -> bool:
    """Returns whether any region has the length of Borzoi's rows."""
    return bool((regions.end - regions.start == _BORZOI_ROW).any())


def widened(regions: Regions, contigs: Contigs | None, notes: Notes) -> Regions:
    """Widens Borzoi's rows to the windows that AlphaGenome was trained and tested on.

    Each grows about its middle, and moves inwards at a contig's end, as far as that is known.
    """
    is_borzois = regions.end - regions.start == _BORZOI_ROW
    start = (regions.start + regions.end - _WINDOW) // 2
    if contigs is not None:
        sizes = contigs.lengths[contigs.numbers(regions.chrom)]
        start = np.minimum(start, sizes - _WINDOW)
        is_borzois &= regions.start <= sizes  # any other is left to show the wrong assembly
    start = np.where(is_borzois, np.maximum(start, 0), regions.start)
    notes.tell(
        f"{regions.path}: Borzoi's rows of {_BORZOI_ROW:,} bp are widened to AlphaGenome's windows "
        f"of {_WINDOW:,} bp, so nothing is held out that the model saw in another fold."
    )
    return replace(regions, start=start, end=np.where(is_borzois, start + _WINDOW, regions.end))


def as_splits(regions: Regions, valid: Sequence[str], test: Sequence[str]) -> Regions:
    """Turns folds into train, valid and test. A held-out row that touches a training one goes.

    Unlike the folds, these splits can have a window that lies across two training folds.
    """
    names, fold = numbered(regions.split)
    roles = hold_out(sorted(names, key=split_order), valid, test)
    role_of = {name: role for role, own in roles.items() for name in own}
    split = np.array([role_of[name] for name in names], TEXT)[fold]
    offsets = numbered(regions.chrom)[1].astype(np.int64) * 2 * WHOLE_CONTIG
    starts, ends, is_training = offsets + regions.start, offsets + regions.end, split == "train"
    kept = is_training | ~Spans.union(starts[is_training], ends[is_training]).overlaps(starts, ends)
    if lost := [role for role in roles if role not in split[kept]]:
        raise InputError(
            f"Each row of {some(roles[lost[0]])} in {regions.path} touches one of a training fold, "
            f"once widened to {_WINDOW:,} bp, so {lost[0]} would be empty. Hold out other folds."
        )
    places = regions.chrom[kept], regions.start[kept], regions.end[kept]
    return Regions(regions.path, *places, split[kept])
