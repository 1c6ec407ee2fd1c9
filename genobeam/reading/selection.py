"""The records that a reader was asked for."""

from collections.abc import Sequence

import numpy as np
import xxhash

from genobeam.core.arrays import Ints

NO_RECORDS: Ints = np.zeros(0, np.int64)


class Selection:
    """Some stored splits laid end to end, less the records that are left out.

    A record has a *number* in the whole dataset, and a *place* among those selected.

    Args:
        splits: The numbers of each split's records.
        left_out: Numbers among those, in increasing order.

    Attributes:
        places: The places of each split's records.
    """

    def __init__(self, splits: Sequence[range], left_out: Ints = NO_RECORDS) -> None:
        self.splits, self.left_out = list(splits), left_out
        self._ends = np.cumsum([len(split) for split in splits])
        self._offsets = np.array([split.stop for split in splits]) - self._ends
        gaps = [
            left_out[slice(*left_out.searchsorted([split.start, split.stop]))] - offset
            for split, offset in zip(splits, self._offsets, strict=True)
        ]
        self._kept_before_gap = np.concatenate(gaps) - np.arange(len(left_out))
        ends = (self._ends - np.cumsum([len(each) for each in gaps])).tolist()
        self.places = list(map(range, [0, *ends], ends))

    def __len__(self) -> int:
        return self.places[-1].stop

    @property
    def omission(self) -> str:
        """Text that differs with the records left out, and is empty if there are none."""
        if not len(self.left_out):
            return ""
        return f" less {len(self.left_out)} ({xxhash.xxh32_hexdigest(self.left_out.tobytes())})"

    def numbers(self, places: Ints) -> Ints:
        """Returns the numbers of the records at these places."""
        if len(self.left_out):
            places = places + self._kept_before_gap.searchsorted(places, side="right")
        return np.asarray(places + self._offsets[self._ends.searchsorted(places, side="right")])

    def covering(self, places: range) -> list[range]:
        """Returns the stretches of numbers that hold these places, with any left out between."""
        parts = (split[max(places.start - split.start, 0) :] for split in self.places)
        parts = (part[: max(places.stop - part.start, 0)] for part in parts)
        edges = (self.numbers(np.array([part[0], part[-1]])).tolist() for part in parts if part)
        return [range(first, last + 1) for first, last in edges]
