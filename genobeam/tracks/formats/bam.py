"""BAM and CRAM files as tracks."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import numpy as np
from isal import isal_zlib

from genobeam import storage
from genobeam.arrays import text_hashes
from genobeam.errors import InputError, Notes
from genobeam.inputs.contigs import Contigs
from genobeam.tracks.formats.base import Match, TrackFile, cached_header, match_lengths
from genobeam.tracks.formats.htslib import CRAM_MAGIC, open_indexed, open_reads
from genobeam.tracks.formats.plain import PlainReads
from genobeam.tracks.formats.reads import Reads, ReadsFile
from genobeam.tracks.formats.remote_reads import RemoteReads
from genobeam.tracks.spec import FIRST, READ_COLUMNS, SECOND, Track, TrackSpec

_BATCH = 1 << 12
_SAMPLED_READS = 100_000
_BARCODE_TAG = "CB"


class Alignments(ReadsFile):
    """A file of aligned reads, which htslib reads."""

    read_columns = READ_COLUMNS

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        super().__init__(track, contigs, stack)
        self._stack = stack
        is_remote = storage.is_remote(track.file.path)
        self._remote = RemoteReads(track.file, contigs, stack) if is_remote else None
        what = "alignments", self._remote and self._remote.index_beside
        self.match = cached_header(track.file, contigs, what, self._read_header)

    def for_tracks(self, tracks: Sequence[TrackSpec]) -> list[TrackFile]:
        if self._remote:  # even if no read is wanted, since that may be a stale index's doing
            self._remote.check_index_beside()
        return super().for_tracks(tracks)

    def check(self, notes: Notes) -> None:
        counting, path = self._counting, self._file.path
        if counting.count == "coverage":
            if counting.strand and not counting.library and self._has_both_mates():
                raise InputError(
                    f"{path} has paired reads, and a pair's two lie on opposite strands. For "
                    "coverage by strand, write forward or reverse in a library column of the "
                    "targets table. Libraries made with dUTP, such as TruSeq's, are reverse."
                )
        elif counting.library and self._has_both_mates():
            raise InputError(
                f"{path} has paired reads, which begin at opposite ends of the RNA. Say which to "
                "count in a require_flags column of the targets table: 64 for the first read, or "
                "128 for the second. The RNA's 5' end is where the first read of a forward "
                "library begins, or the second of a reverse one."
            )
        if counting.barcodes:
            listed = self._listed
            held = cached_header(self._file, self._contigs, "first barcodes", self._first_barcodes)
            if not held:
                raise InputError(
                    f"The first reads of {path} have no {_BARCODE_TAG} tag, so a list of barcodes "
                    "would match nothing. Leave the barcodes cell blank."
                )
            # The whole file is searched only for barcodes that are written as its own are.
            if listed.isdisjoint(held) and (
                _forms(listed).isdisjoint(_forms(held)) or not self._has_listed_read()
            ):
                raise self._no_barcode_matches(min(held))

    def _has_both_mates(self) -> bool:
        """Returns whether reads are paired, and the row's flags do not choose one of each pair."""
        if (self._counting.require_flags | self._counting.exclude_flags) & (FIRST | SECOND):
            return False
        reads = islice(self._library.fetch(), _SAMPLED_READS)
        return cached_header(
            self._file, self._contigs, "paired", lambda: any(read.is_paired for read in reads)
        )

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
                codes = text_hashes(list(map(_barcode, batch)))
                reads = reads._replace(cells=self._cells.numbers(codes))
            if any(counting.count == "coverage" for counting in self._countings):
                blocks = [read.get_blocks() for read in batch]
                owners = np.repeat(np.arange(len(batch)), list(map(len, blocks)))
                edges = np.fromiter(chain.from_iterable(chain.from_iterable(blocks)), np.int64)
                reads = reads._replace(blocks=(owners, edges[0::2], edges[1::2]))
            # A read with no CIGAR has no end, whatever its flags say.
            yield reads._replace(flags=reads.flags | 4 * (reads.ends == 0))

    def _plain_reads(self, contig: int, start: int, end: int) -> Iterator[PlainReads]:
        found = self._library.fetch(self.match.name(contig), start, end)
        while fetched := list(islice(found, _BATCH)):
            batch = [read for read in fetched if read.reference_end is not None]
            fields = ("reference_start", "reference_end", "flag", "mapping_quality")
            starts, ends, flags, mapq = (
                np.fromiter(map(attrgetter(field), batch), np.int64) for field in fields
            )
            cells = blocks = None
            if self._lists:
                cells = list(map(_barcode, batch))
            if any(counting.count == "coverage" for counting in self._countings):
                listed = [
                    (at, *block) for at, read in enumerate(batch) for block in read.get_blocks()
                ]
                pieces = np.array(listed, "i8,i8,i8")
                blocks = pieces["f0"], pieces["f1"], pieces["f2"]
            yield PlainReads(starts, ends, flags, mapq, cells, blocks)

    @cached_property
    def _library(self) -> Any:
        with_tags = bool(self._lists)
        if self._remote:
            return replace(self._remote, with_tags=with_tags)
        return self._stack.enter_context(open_indexed(self._file, with_tags))

    def _first_barcodes(self) -> frozenset[str]:
        return frozenset(map(_barcode, islice(self._library.fetch(), _SAMPLED_READS))) - {""}

    def _read_header(self) -> Match:
        """Matches the contigs that have reads."""
        path, remote = self._file.path, self._remote
        with remote.open_head() if remote else open_reads(path) as reads:
            lengths = dict(zip(reads.references, reads.lengths, strict=True))
        if not lengths:
            raise InputError(f"The reads of {path} are not aligned. Align them to the genome.")
        match = match_lengths(path, lengths, self._contigs)
        if remote:
            with_reads = remote.contigs_with_reads()
            empty = [name.encode() for at, name in enumerate(lengths) if at not in with_reads]
        else:
            empty = self._empty_contigs(match)
        return replace(match, held=match.held & ~np.isin(match.names, empty))

    def _empty_contigs(self, match: Match) -> list[bytes]:
        with open_indexed(self._file) as reads:
            if reads.is_bam:
                return [s.contig.encode() for s in reads.get_index_statistics() if not s.total]
            # A CRAM file's index has no counts.
            held = map(match.name, np.flatnonzero(match.held).tolist())
            return [name.encode() for name in held if next(reads.fetch(name), None) is None]


class Bam(Alignments):
    """A BAM file."""

    suffix = r"\.bam"
    magic = b"BAM\x01"

    @classmethod
    def accepts(cls, path: str, head: bytes) -> bool:
        return gunzipped(head).startswith(cls.magic)


class Cram(Alignments):
    """A CRAM file, which is read without its reference."""

    suffix = r"\.cram"
    magic = CRAM_MAGIC

    def _read_header(self) -> Match:
        # htslib only warns of a file that was cut between two containers.
        if b"\xe0EOF" not in storage.read(self._file.path, max(self._file.size - 38, 0)):
            raise InputError(f"The track {self._file.path} is cut short. Download it again.")
        return super()._read_header()


def gunzipped(head: bytes) -> bytes:
    """Returns the first bytes of what a gzip file holds, or nothing for any other file."""
    with suppress(isal_zlib.error):
        return bytes(isal_zlib.decompressobj(wbits=31).decompress(head, 512))
    return b""


def _barcode(read: Any) -> str:
    return str(read.get_tag(_BARCODE_TAG)) if read.has_tag(_BARCODE_TAG) else ""


def _forms(barcodes: frozenset[str]) -> set[str]:
    """Returns the barcodes' prefixes, suffixes and punctuation, without their bases and digits."""
    return set(re.sub(r"[ACGTN0-9]+", "N", "\n".join(barcodes)).split("\n"))
