"""BAM and CRAM files as tracks."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
from isal import isal_zlib

from genobeam import storage
from genobeam.core.notes import Notes
from genobeam.errors import InputError
from genobeam.inputs.contigs import Contigs
from genobeam.tracks.formats import barcodes, htslib
from genobeam.tracks.formats.matching import Match, match_lengths
from genobeam.tracks.formats.memo import remembered
from genobeam.tracks.formats.plain_reads import PlainRead
from genobeam.tracks.formats.reads import Reads, ReadsFile
from genobeam.tracks.track import Track

_BATCH = 1 << 12
_SAMPLED_READS = 100_000
_BARCODE_TAG = "CB"


class Alignments(ReadsFile):
    read_columns = (
        *("count", "shift", "strand", "library"),
        *("min_mapq", "exclude_flags", "require_flags", "barcodes"),
    )

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        super().__init__(track, contigs, stack)
        self._stack, self._path = stack, htslib.local_path(track.file)
        self._index, self.match = remembered(contigs, ("alignments", track.file), self._read_header)

    def check(self, notes: Notes) -> None:
        counting, path = self._counting, self._file.path
        by_own_strand = counting.strand and counting.count == "coverage" and not counting.library
        if by_own_strand and any(read.is_paired for read in islice(self._library.fetch(), 1000)):
            raise InputError(
                f"{path} has paired reads, and a pair's two lie on opposite strands. For "
                "coverage by strand, write forward or reverse in a library column of the "
                "targets table. Libraries made with dUTP, such as TruSeq's, are reverse."
            )
        if counting.barcodes:
            listed = self._listed(counting)
            held = remembered(self._contigs, ("first barcodes", self._file), self._first_barcodes)
            if not held:
                raise InputError(
                    f"The first reads of {path} have no {_BARCODE_TAG} tag, so a list of barcodes "
                    "would match nothing. Leave the barcodes cell blank."
                )
            if listed.isdisjoint(held):
                sampled = f"the first reads of {path}"
                notes.warn(barcodes.mismatch(counting, min(listed), sampled, min(held)))

    def _reads(self, contig: int, start: int, end: int) -> Iterator[Reads]:
        found = self._library.fetch(self.match.name(contig), start, end)
        while batch := list(islice(found, _BATCH)):
            reads = Reads(
                np.array([read.reference_start for read in batch]),
                np.array([read.reference_end or 0 for read in batch]),
                np.array([read.flag for read in batch]),
                np.array([read.mapping_quality for read in batch]),
            )
            if self._cells:
                codes = barcodes.codes(map(_barcode, batch))
                reads = reads._replace(cells=self._cells.numbers(codes))
            if any(counting.count == "coverage" for counting in self._countings):
                blocks = [read.get_blocks() for read in batch]
                owners = np.repeat(np.arange(len(batch)), list(map(len, blocks)))
                edges = np.fromiter(chain.from_iterable(chain.from_iterable(blocks)), np.int64)
                reads = reads._replace(blocks=(owners, edges[0::2], edges[1::2]))
            # A read with no CIGAR has no end, whatever its flags say.
            yield reads._replace(flags=reads.flags | 4 * (reads.ends == 0))

    def _plain_reads(self, contig: int, start: int, end: int) -> Iterator[PlainRead]:
        for read in self._library.fetch(self.match.name(contig), start, end):
            if read.reference_end is not None:
                yield PlainRead(
                    read.reference_start,
                    read.reference_end,
                    read.is_reverse,
                    read.get_blocks(),
                    _barcode(read) if self._counting.barcodes else "",
                    read.is_read2,
                    read.flag,
                    read.mapping_quality,
                )

    @cached_property
    def _library(self) -> Any:
        with_tags = any(counting.barcodes for counting in self._countings)
        return self._stack.enter_context(htslib.open_reads(self._path, self._index, with_tags))

    def _first_barcodes(self) -> frozenset[str]:
        return frozenset(map(_barcode, islice(self._library.fetch(), _SAMPLED_READS))) - {""}

    def _read_header(self) -> tuple[str, Match]:
        """The path of the index, and the contigs that have reads."""
        path = self._file.path
        with htslib.open_reads(self._path) as reads:
            lengths = dict(zip(reads.references, reads.lengths, strict=True))
        if not lengths:
            raise InputError(f"The reads of {path} are not aligned. Align them to the genome.")
        match = match_lengths(path, lengths, self._contigs)
        index = htslib.find_index(self._file, self._path)
        with htslib.open_reads(self._path, index) as reads:
            if reads.is_bam:
                empty = [s.contig.encode() for s in reads.get_index_statistics() if not s.total]
            else:  # a CRAM file's index has no counts
                held = map(match.name, np.flatnonzero(match.held).tolist())
                empty = [name.encode() for name in held if next(reads.fetch(name), None) is None]
        return index, replace(match, held=match.held & ~np.isin(match.names, empty))


class Bam(Alignments):
    @staticmethod
    def accepts(path: str, head: bytes) -> bool:
        with suppress(isal_zlib.error):
            return bool(isal_zlib.decompressobj(wbits=31).decompress(head, 4) == b"BAM\x01")
        return False


class Cram(Alignments):
    @staticmethod
    def accepts(path: str, head: bytes) -> bool:
        return re.match(rb"CRAM[\x01-\x04]", head) is not None

    def _read_header(self) -> tuple[str, Match]:
        # htslib only warns of a file that was cut between two containers.
        if b"\xe0EOF" not in storage.read(self._path, max(self._file.size - 38, 0)):
            raise InputError(f"The track {self._file.path} is cut short. Download it again.")
        return super()._read_header()


def _barcode(read: Any) -> str:
    return str(read.get_tag(_BARCODE_TAG)) if read.has_tag(_BARCODE_TAG) else ""
