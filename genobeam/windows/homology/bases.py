"""Reads many stretches of a genome at once. A million calls to pyfaidx would outlast a build."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from genobeam.core.arrays import Array, Ints
from genobeam.core.spans import Spans
from genobeam.errors import GenobeamError
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.genome import Genome
from genobeam.windows.groups import run_starts

UNKNOWN = 4
"""The code of any letter but A, C, G and T, which are 0 to 3."""
_CODES = bytes("ACGTacgt".find(chr(n)) % 4 if n in b"ACGTacgt" else UNKNOWN for n in range(256))
_PAGE = 1 << 16


@dataclass(frozen=True)
class Bases:
    """A local file of letters. Positions are on the common axis of its contigs."""

    path: str
    contigs: Contigs
    byte_offsets: Ints
    line_widths: Ints

    @classmethod
    def of(cls, genome: Genome) -> Self:
        return cls(genome.clean_path, genome.contigs, genome.byte_offsets, genome.line_widths)

    @property
    def whole(self) -> Spans:
        return Spans.union(self.contigs.offsets, self.contigs.offsets + self.contigs.lengths)

    @property
    def position_bits(self) -> int:
        return int(self.contigs.offsets[-1] + self.contigs.lengths[-1]).bit_length()

    def contig_at(self, positions: Array) -> Ints:
        return np.searchsorted(self.contigs.offsets, positions, "right") - 1

    def letters(self, starts: Ints, ends: Ints) -> bytes:
        """Stretches joined end to end. They are in order, and each lies in one contig."""
        contig = self.contig_at(starts)
        firsts, lasts = self._byte(contig, starts), self._byte(contig, ends - 1) + 1
        pages, pieces = [*run_starts(firsts // _PAGE).tolist(), len(starts)], []
        spans = list(zip(firsts.tolist(), lasts.tolist(), strict=True))
        with open(self.path, "rb") as file:
            for low, high in pairwise(pages):
                origin = file.seek(spans[low][0])
                page = file.read(spans[high - 1][1] - origin)
                pieces += [page[first - origin : last - origin] for first, last in spans[low:high]]
        letters = b"".join(pieces).replace(b"\n", b"")
        if len(letters) != (ends - starts).sum():
            raise GenobeamError(
                f"{self.path} does not match its index. "
                "Run 'genobeam cache --clear', then the command again."
            )
        return letters

    def _byte(self, contig: Ints, positions: Ints) -> Ints:
        within = positions - self.contigs.offsets[contig]
        return self.byte_offsets[contig] + within + within // self.line_widths[contig]


class Excerpt:
    """The codes of some stretches, read once. A stretch may reach past the ends of its contig."""

    def __init__(self, bases: Bases, contig: Ints, starts: Ints, ends: Ints, width: int) -> None:
        self._low, self._width = bases.contigs.offsets[contig], width
        self._high = self._low + bases.contigs.lengths[contig]
        firsts, lasts = starts.clip(self._low, self._high), ends.clip(self._low, self._high)
        needed, margin = Spans.union(firsts, lasts), bytes(width)
        read = bases.letters(needed.starts, needed.ends)
        codes = np.frombuffer((margin + read + margin).translate(_CODES), np.uint8)
        self._rows = sliding_window_view(codes, width)
        self._shifts = needed.covered(np.zeros_like(firsts), firsts) + width - firsts

    def rows(self, stretch: Ints, starts: Ints) -> Array:
        """A row of `width` codes from each start in its stretch, unknown outside the contig."""
        low, high, width = self._low[stretch], self._high[stretch], self._width
        rows = self._rows[(starts + self._shifts[stretch]).clip(0, len(self._rows) - 1)]
        cut = np.flatnonzero((starts < low) | (starts + width > high))
        positions = starts[cut, None] + np.arange(width)
        is_inside = (positions >= low[cut, None]) & (positions < high[cut, None])
        rows[cut] = np.where(is_inside, rows[cut], UNKNOWN)
        return np.asarray(rows)
