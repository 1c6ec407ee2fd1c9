"""The base of a row that its window is centred on."""

from typing import Literal, TypeAlias

import numpy as np

from genobeam.core.arrays import Bools, Ints

Anchor: TypeAlias = Literal["centre", "summit", "start", "end", "tss", "tes"]
ENDS = ("start", "end", "tss", "tes")
"""The anchors that depend on a row's strand."""
OF_GENES = ("tss", "tes")
"""Those of them that mean nothing where the strand is unknown."""


def twice_end(anchor: str, start: Ints, end: Ints, minus: Bools) -> Ints:
    """The middle of each row's first or last base along its strand, in half bases."""
    is_left = minus != (anchor in ("start", "tss"))
    return np.asarray(2 * np.where(is_left, start, np.maximum(end - 1, start)) + 1)
