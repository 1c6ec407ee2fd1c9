"""tagAlign files as tracks: a BED with a row for each read, and its strand in the sixth column."""

from collections.abc import Iterator
from contextlib import ExitStack

from genobeam.errors import quote
from genobeam.inputs.contigs import Contigs
from genobeam.tracks.counting import REVERSE
from genobeam.tracks.formats.plain import PlainReads
from genobeam.tracks.formats.reads import Reads, ReadsFile
from genobeam.tracks.formats.row_store import RowStore
from genobeam.tracks.formats.text_kinds import kind_of_text
from genobeam.tracks.formats.text_rows import Layout
from genobeam.tracks.track import Track


def _flags(strand: str) -> int:
    if strand not in ("+", "-"):
        raise ValueError(f"the strand in column 6 is {quote(strand)}, and not + or -")
    return REVERSE if strand == "-" else 0


class TagAlign(ReadsFile):
    is_known_by_content = False
    read_columns = ("count", "shift", "strand")

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        super().__init__(track, contigs, stack)
        layout = Layout("a tagAlign file", 5, "u1", _flags)
        self._store = RowStore(track.file, layout, contigs, stack)
        self.match = self._store.match

    @staticmethod
    def accepts(path: str, head: bytes) -> bool:
        return kind_of_text(path) == "tagalign"

    def _reads(self, contig: int, start: int, end: int) -> Iterator[Reads]:
        return (Reads(*rows) for rows in self._store.rows(contig, start, end))

    def _plain_reads(self, contig: int, start: int, end: int) -> Iterator[PlainReads]:
        for starts, ends, strands in self._store.plain_rows(contig, start, end):
            yield PlainReads(starts, ends, 16 * (strands == "-"))
