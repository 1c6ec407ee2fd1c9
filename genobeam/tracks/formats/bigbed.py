"""The peaks of a bigBed file as a track: 1 inside any interval, else 0."""

import struct
from contextlib import ExitStack

import numpy as np

from genobeam import storage
from genobeam.core.arrays import Array, Bools, Ints
from genobeam.core.spans import Spans
from genobeam.inputs.contigs import Contigs
from genobeam.tracks.formats.base import RunsFile
from genobeam.tracks.formats.matching import match_lengths
from genobeam.tracks.formats.memo import remembered
from genobeam.tracks.formats.peaks import searched_contigs
from genobeam.tracks.formats.plain import Pile, Steps
from genobeam.tracks.runs import Runs
from genobeam.tracks.track import Track


class BigBed(RunsFile):
    other_names = ("bb",)

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        import pybigtools

        path = self._path = track.file.path
        self._lengths = contigs.lengths
        self._library = pybigtools.open(stack.enter_context(storage.open_read(path)))
        stack.callback(self._library.close)
        self.match = remembered(
            contigs,
            ("bigbed", track.file),
            lambda: match_lengths(path, self._library.chroms(), contigs),
        )

    @staticmethod
    def accepts(path: str, head: bytes) -> bool:
        return head[:4] in (b"\xeb\xf2\x89\x87", b"\x87\x89\xf2\xeb")

    def measured(self) -> Bools:
        # The header lists only contigs with peaks. The data begins with the number of peaks.
        head = storage.read(self._path, 0, 24)
        word = struct.Struct("<Q" if head[0] == 0xEB else ">Q")
        [peaks] = word.unpack(storage.read(self._path, word.unpack_from(head, 16)[0], 8))
        return searched_contigs(self.match.held, peaks, self._lengths)

    def runs(self, contig: int, starts: Ints, ends: Ints) -> Runs:
        rows = self._library.records(self.match.name(contig), int(starts.min()), int(ends.max()))
        edges = np.array([row[:2] for row in rows], np.int64).reshape(-1, 2)
        peaks = Spans.union(edges[:, 0], edges[:, 1])
        return Runs(peaks.starts, peaks.ends, np.ones(len(peaks)))

    def bases(self, contig: int, start: int, end: int) -> Array:
        return np.nan_to_num(super().bases(contig, start, end), copy=False)

    def plain_steps(self, contig: int, starts: Ints, ends: Ints) -> Steps:
        rows = list(
            self._library.records(self.match.name(contig), int(starts.min()), int(ends.max()))
        )
        pile = Pile()
        pile.add(*(np.array([row[at] for row in rows], np.int64) for at in (0, 1)))
        positions, depths = pile.steps()
        return Steps(positions, depths.clip(max=1))
