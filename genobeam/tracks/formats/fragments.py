"""Fragments and tagAlign files as tracks: text with a row for each fragment or read.

A fragment counts as a forward read and a reverse one. Its number of duplicates is not read.
"""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from genobeam.errors import InputError, Notes, quote
from genobeam.inputs.contigs import Contigs
from genobeam.tracks.formats import reads, text_rows
from genobeam.tracks.formats.plain import PlainReads
from genobeam.tracks.formats.reads import Reads, ReadsFile
from genobeam.tracks.formats.row_store import RowStore
from genobeam.tracks.formats.text_rows import TextLayout, kind_of_text
from genobeam.tracks.spec import REVERSE, Track, shift_text

_LAYOUT = TextLayout("a fragments file", 3, "<u8", reads.barcode_hash)


class Fragments(ReadsFile):
    """A file with a row for each fragment, and its cell's barcode in column 4."""

    suffix = r"((?<=fragments)|(?<=frags))(\.sorted)?\.tsv"
    other_names = ("fragment",)
    is_known_by_content = False
    read_columns = ("count", "shift", "strand", "barcodes")
    _comes_shifted = True

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        super().__init__(track, contigs, stack)
        self._store = RowStore(track.file, _LAYOUT, contigs, stack)
        self.match = self._store.match

    @staticmethod
    def accepts(path: str, head: bytes) -> bool:
        return kind_of_text(path) == "fragments"

    @staticmethod
    def check_has_reads(path: str) -> None:
        text_rows.check_one_kind_of_read(path, "fragments")

    def check(self, notes: Notes) -> None:
        counting, path, held = self._counting, self._file.path, self._store.distinct
        if counting.count == "coverage" and counting.strand:
            raise InputError(f"A fragment covers both strands, so leave strand blank for {path}.")
        forward, reverse = counting.shift
        is_tn5 = forward in (4, 5) and reverse in (-4, -5)
        if is_tn5 and self._comes_shifted and self._first_barcode() not in ("", ".", "N"):
            raise InputError(
                f"{path} would be shifted twice, by {shift_text(counting.shift)} after the +4/-5 "
                "that the fragments of single cells come with. Give 0/+1, in --cut-shift or a "
                "shift column. If they are not shifted yet, write unshifted-fragments in a format "
                "column of the targets table."
            )
        if counting.barcodes:
            listed = sorted(self._listed(counting))
            places = reads.find_hashes(reads.barcode_hashes(listed), held) if len(held) else None
            if not (self._has_listed_read() if places is None else (places >= 0).any()):
                raise reads.barcode_mismatch(counting, listed[0], path, self._first_barcode())
            if places is not None:
                absent = [listed[at] for at in np.flatnonzero(places < 0).tolist()]
                reads.warn_of_absent(counting, absent, len(listed), path, notes)

    def _reads(self, contig: int, start: int, end: int) -> Iterator[Reads]:
        for starts, ends, codes in self._store.rows(contig, start, end):
            count = len(starts)
            yield Reads(
                np.tile(starts, 2),
                np.tile(ends, 2),
                np.repeat(np.array([0, REVERSE], np.uint8), count),
                cells=np.tile(self._cells.numbers(codes), 2) if self._cells else None,
                blocks=(np.arange(count), starts, ends),
            )

    def _plain_reads(self, contig: int, start: int, end: int) -> Iterator[PlainReads]:
        for starts, ends, cells in self._store.plain_rows(contig, start, end):
            listed = cells.tolist() if any(each.barcodes for each in self._countings) else None
            forward, nothing = np.zeros(len(starts), np.uint16), starts[:0]
            yield PlainReads(starts, ends, forward, None, listed)
            yield PlainReads(starts, ends, forward + 16, None, listed, (nothing, nothing, nothing))

    def _first_barcode(self) -> str:
        first = next(text_rows.chunks(self._file)).text.partition(b"\n")[0]
        return text_rows.read_row(first.decode(), _LAYOUT)[3]


class UnshiftedFragments(Fragments):
    """Fragments that the targets table says have had no shift."""

    _comes_shifted = False

    @staticmethod
    def accepts(path: str, head: bytes) -> bool:
        return False


def _flags(strand: str) -> int:
    if strand not in ("+", "-"):
        raise ValueError(f"the strand in column 6 is {quote(strand)}, and not + or -")
    return REVERSE if strand == "-" else 0


class TagAlign(ReadsFile):
    """A file with a row for each read, and its strand in column 6."""

    suffix = r"\.tagalign"
    is_known_by_content = False
    read_columns = ("count", "shift", "strand")

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        super().__init__(track, contigs, stack)
        layout = TextLayout("a tagAlign file", 5, "u1", _flags)
        self._store = RowStore(track.file, layout, contigs, stack)
        self.match = self._store.match

    @staticmethod
    def accepts(path: str, head: bytes) -> bool:
        return kind_of_text(path) == "tagalign"

    @staticmethod
    def check_has_reads(path: str) -> None:
        text_rows.check_one_kind_of_read(path, "tagalign")

    def _reads(self, contig: int, start: int, end: int) -> Iterator[Reads]:
        return (Reads(*rows) for rows in self._store.rows(contig, start, end))

    def _plain_reads(self, contig: int, start: int, end: int) -> Iterator[PlainReads]:
        for starts, ends, strands in self._store.plain_rows(contig, start, end):
            yield PlainReads(starts, ends, 16 * (strands == "-"))
