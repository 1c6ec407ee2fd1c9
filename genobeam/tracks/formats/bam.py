"""BAM and CRAM files as tracks."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import numpy as np
from isal import isal_zlib

from genobeam import imports, storage
from genobeam.arrays import text_hashes
from genobeam.errors import InputError, Notes
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.tracks.formats.base import Match, cached_header, match_lengths
from genobeam.tracks.formats.plain import PlainReads
from genobeam.tracks.formats.reads import Reads, ReadsFile
from genobeam.tracks.spec import FIRST, READ_COLUMNS, SECOND, Track

_PLACES, _TAGS = 0x3E, 0x800
"""The fields that htslib decodes from a CRAM file: flags, contig, position, MAPQ and CIGAR; and
tags. Without the bases it never looks for a reference, on the disk or on the network."""

_one_command = threading.Lock()
"""pysam's commands share the process's standard streams."""

_BATCH = 1 << 12
_SAMPLED_READS = 100_000
_BARCODE_TAG = "CB"


class Alignments(ReadsFile):
    """A file of aligned reads, which htslib reads."""

    read_columns = READ_COLUMNS

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        super().__init__(track, contigs, stack)
        self._stack = stack
        self.match = cached_header(track.file, contigs, "alignments", self._read_header)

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
            listed = self._lists[counting]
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
        return self._stack.enter_context(_open_indexed(self._file, with_tags=bool(self._lists)))

    def _first_barcodes(self) -> frozenset[str]:
        return frozenset(map(_barcode, islice(self._library.fetch(), _SAMPLED_READS))) - {""}

    def _read_header(self) -> Match:
        """Matches the contigs that have reads."""
        path = self._file.path
        with _open_reads(_local_path(self._file)) as reads:
            lengths = dict(zip(reads.references, reads.lengths, strict=True))
        if not lengths:
            raise InputError(f"The reads of {path} are not aligned. Align them to the genome.")
        match = match_lengths(path, lengths, self._contigs)
        with _open_indexed(self._file) as reads:
            if reads.is_bam:
                empty = [s.contig.encode() for s in reads.get_index_statistics() if not s.total]
            else:  # a CRAM file's index has no counts
                held = map(match.name, np.flatnonzero(match.held).tolist())
                empty = [name.encode() for name in held if next(reads.fetch(name), None) is None]
        return replace(match, held=match.held & ~np.isin(match.names, empty))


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
    magic = rb"CRAM[\x01-\x04]"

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


def _pysam() -> Any:
    """Returns pysam, silenced."""
    imports.require("reads", "A BAM or CRAM track")
    import pysam

    pysam.set_verbosity(0)
    return pysam


def _local_path(file: InputFile) -> str:
    """Returns a path that htslib can read. A file in a bucket is copied into the cache."""
    if not storage.is_remote(file.path):
        return file.path
    folder = file.cached("prepared", "copy", lambda to: storage.download(file.path, f"{to}/copy"))
    return f"{folder}/copy"


def _open_reads(path: str, index: str | None = None, with_tags: bool = False) -> Any:
    """Opens a BAM or CRAM file, in a way that never looks for its reference."""
    options = []
    if re.match(Cram.magic, storage.read(path, 0, 5)):
        options = [b"required_fields=%d" % (_PLACES | _TAGS * with_tags), b"decode_md=0"]
    return _pysam().AlignmentFile(
        path, index_filename=index, check_sq=False, format_options=options
    )


def _open_indexed(file: InputFile, with_tags: bool = False) -> Any:
    """Opens a file with an index from the cache.

    An index beside the file is never used: only reading all of the file could show that it is
    sound and up to date, and that is all it takes to make one.
    """
    path = _local_path(file)
    folder = file.cached("prepared", "index", lambda to: _make_index(file, path, f"{to}/index"))
    index = f"{folder}/index"
    try:
        return _open_reads(path, index, with_tags)
    except (OSError, ValueError):
        _check_present(path, index)
        raise


def _check_present(*paths: str) -> None:
    """Raises an error that names a missing file, which htslib's own do not."""
    for path in paths:
        os.stat(path)


def _make_index(file: InputFile, path: str, index: str) -> None:
    pysam = _pysam()
    try:
        with _one_command:
            pysam.index("-c", "-@", "2", "-o", index, path)
    except pysam.SamtoolsError:
        _check_present(path, storage.parent(index))
        _check_sorted(file, path)
        raise InputError(f"{file.path} cannot be indexed. Try samtools index on it.") from None


def _check_sorted(file: InputFile, path: str) -> None:
    with _open_reads(path) as reads:
        contig, start, seen = -2, 0, set()  # no contig has that number
        for read in reads.fetch(until_eof=True):
            if read.reference_id == contig:
                is_in_order = contig < 0 or read.reference_start >= start
            else:
                is_in_order = read.reference_id not in seen and -1 not in seen
            if not is_in_order:
                raise InputError(
                    f"{file.path} is not sorted by position. Sort it with samtools sort."
                )
            contig, start = read.reference_id, read.reference_start
            seen.add(contig)


def _barcode(read: Any) -> str:
    return str(read.get_tag(_BARCODE_TAG)) if read.has_tag(_BARCODE_TAG) else ""


def _forms(barcodes: frozenset[str]) -> set[str]:
    """Returns the barcodes' prefixes, suffixes and punctuation, without their bases and digits."""
    return set(re.sub(r"[ACGTN0-9]+", "N", "\n".join(barcodes)).split("\n"))
