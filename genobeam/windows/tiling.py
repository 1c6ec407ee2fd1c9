"""Windows at a regular step along the genome."""

import numpy as np

from genobeam.core import limits
from genobeam.core.arrays import Bools
from genobeam.core.notes import Notes
from genobeam.core.spans import Spans
from genobeam.errors import InputError, counted
from genobeam.inputs.contigs import Contigs
from genobeam.windows.windows import Drops, Origin, Windows


def tile(
    contigs: Contigs, chosen: Bools, gaps: Spans, length: int, crop: int, stride: int, notes: Notes
) -> Windows:
    """Tiles the chosen contigs between their gaps, in genome order.

    A labelled span starts at each region's start, and one that ends flush is kept.
    """
    span = length - 2 * crop
    offsets, lengths = contigs.offsets[chosen], contigs.lengths[chosen]
    regions = Spans.union(offsets, offsets + lengths).without(gaps)
    sizes = regions.ends - regions.starts
    counts = np.maximum((sizes - span) // stride + 1, 0)
    if not counts.any():
        raise _nothing_fits(contigs, chosen, int(sizes.max(initial=0)), span, crop)
    if counts.sum() > limits.WINDOWS:
        raise InputError(
            f"That is {counts.sum():,} windows, over the limit of {limits.WINDOWS:,} in one "
            "dataset. Use a larger --stride, or fewer --contigs."
        )
    if (short := counts == 0).any():
        notes.tell(
            f"Too short for a window of {span:,} bp: {short.sum():,} of "
            f"{counted(len(sizes), 'region' if len(gaps) else 'contig')}, with "
            f"{sizes[short].sum() / sizes.sum():.1%} of the bases."
        )
    contig = np.searchsorted(contigs.offsets, regions.starts, "right") - 1
    steps = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    starts = np.repeat(regions.starts - contigs.offsets[contig], counts) + steps * stride
    origin = Origin(np.repeat(contig, counts), starts, starts + span)
    return Windows.of(Drops(contigs, origin), starts - crop, starts + span + crop)


def _nothing_fits(
    contigs: Contigs, chosen: Bools, longest_region: int, span: int, crop: int
) -> InputError:
    if not chosen.any():
        return InputError("--contigs and --exclude-contigs leave no contig.")
    longest = int(np.argmax(np.where(chosen, contigs.lengths, -1)))
    if contigs.lengths[longest] >= span:
        found = f"The longest stretch between --gaps has {longest_region:,} bp"
    else:
        found = f"The longest contig, {contigs.names[longest]}, has {contigs.lengths[longest]:,} bp"
    fits = f"--length {1 << longest_region.bit_length() - 1}" if longest_region else "fewer gaps"
    if crop and longest_region:
        fits += " --crop 0"
    return InputError(
        f"No window fits. {found}, and a window's labelled span needs {span:,}. Try {fits}."
    )
