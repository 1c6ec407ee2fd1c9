"""Reads a BAM or CRAM file in an object store by ranges, with no copy of it on the disk.

htslib's own clients know nothing of fsspec's credentials and settings, so it is given a small
temporary file instead: the header, and then the bytes that hold a region.

Those bytes are found by genobeam's own index, for which the file is streamed once. An index beside
the file only tells planning which contigs have reads, and binning checks that.
"""

import gzip
import shutil
import struct
import subprocess
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from genobeam import storage
from genobeam.arrays import Ints, distinct
from genobeam.errors import InputError
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.tracks.formats.base import cached_header
from genobeam.tracks.formats.htslib import make_index, open_reads

_BLOCK = 1 << 16
"""The most that a block of a BAM file takes. A virtual offset is a block's offset times this, plus
a place in what the block holds."""
_EOF_BYTES = 28
_FIRST_READS_BYTES = 16 << 20
_PIECE_BYTES = 8 << 20
_GAP_BYTES = 1 << 20
"""A gap this small is read too, so that the store's reader goes on reading ahead."""
_BEYOND = 1 << 62
_INDEX_INPUT = "import pysam, sys; pysam.index('-c', '-@', '2', '-o', sys.argv[1], '-')"


@dataclass
class RemoteReads:
    """A file of reads in a store. Its contigs are numbered as in its header."""

    file: InputFile
    contigs: Contigs
    stack: ExitStack
    with_tags: bool = False

    def fetch(self, contig: str | None = None, start: int = 0, end: int = 0) -> Iterator[Any]:
        """Yields a region's reads as pysam does or, with no region, the file's first reads."""
        if contig is None:
            yield from self._first_reads()
            return
        number = self._numbers[contig]
        own = self._index[:, slice(*self._index[0].searchsorted([number, number + 1]))]
        _, _, _, lows, highs = own[:, (own[1] < end) & (own[2] > start)]
        if len(lows) and lows.min() < highs.max():
            for read in self._reads_between(int(lows.min()), int(highs.max())):
                is_near = read.reference_start < end and (read.reference_end or 0) > start
                if is_near and read.reference_id == number:
                    yield read

    @contextmanager
    def open_head(self, index: str | None = None) -> Iterator[Any]:
        """Opens the header alone."""
        with self._opened(self._head, index=index) as reads:
            yield reads

    @property
    def index_beside(self) -> tuple[str, str] | None:
        """The path and the stamp of the file's usual index, if it has one."""

        def find() -> tuple[str, str] | None:
            path = self.file.path
            stem, suffixes = path.rpartition(".")[0], ("crai",) if self._is_cram else ("bai", "csi")
            for name in (f"{base}.{suffix}" for base in (path, stem) for suffix in suffixes):
                if found := storage.stat(name):
                    return name, found.stamp
            return None

        return cached_header(self.file, self.contigs, "index beside", find)

    def contigs_with_reads(self) -> frozenset[int]:
        """Returns what the index beside the file says, or failing that what its own index does."""

        def read() -> frozenset[int]:
            if self.index_beside:
                with (
                    suppress(OSError, ValueError, EOFError, zlib.error),
                    storage.local_copy(self.index_beside[0]) as index,
                ):
                    if self._is_cram:
                        return _contigs_in(_cram_ranges(index, self.file.size))
                    with self.open_head(index) as reads:
                        counts = reads.get_index_statistics()
                    return frozenset(at for at, each in enumerate(counts) if each.total)
            return _contigs_in(self._index)

        what = "contigs with reads", self.index_beside
        return cached_header(self.file, self.contigs, what, read)

    def check_index_beside(self) -> None:
        """Refuses an index that has misled planning about which contigs have reads."""
        if self.index_beside and self.contigs_with_reads() != _contigs_in(self._index):
            raise InputError(
                f"{self.index_beside[0]} is not the index of {self.file.path}: they differ in "
                "which contigs have reads. Delete it, or make it again with samtools index."
            )

    @cached_property
    def _index(self) -> Ints:
        """Five rows: a contig, a start and an end on it, and the offsets around their reads."""
        folder = self.file.cached("prepared", "ranges", self._make_index)
        return np.asarray(np.load(f"{folder}/ranges.npy", mmap_mode="r"))

    def _make_index(self, folder: str) -> None:
        index = f"{folder}/index"
        if not _index_stream(self.file.path, index):
            with storage.local_copy(self.file.path) as copy:  # to tell what is wrong with it
                make_index(self.file, copy, index)
        ranges = _cram_ranges(index, self.file.size) if self._is_cram else _bam_ranges(index)
        np.save(f"{folder}/ranges.npy", np.ascontiguousarray(ranges))
        storage.remove(index)

    @cached_property
    def _head(self) -> bytes:
        """The first bytes, with the whole header among them."""

        def read() -> bytes:
            size = _BLOCK
            while len(head := storage.read(self.file.path, 0, size)) < self.file.size:
                with suppress(OSError, ValueError), self._opened(head):
                    break
                size *= 8
            return head

        return cached_header(self.file, self.contigs, "head", read)

    @cached_property
    def _ends(self) -> tuple[bytes, bytes]:
        """The first four bytes, and the last few, by which a BAM file is known to be whole."""

        def read() -> tuple[bytes, bytes]:
            path, size = self.file.path, self.file.size
            return storage.read(path, 0, 4), storage.read(path, max(size - _EOF_BYTES, 0))

        return cached_header(self.file, self.contigs, "ends", read)

    @property
    def _is_cram(self) -> bool:
        return self._ends[0] == b"CRAM"

    @cached_property
    def _numbers(self) -> dict[str, int]:
        with self.open_head() as reads:
            return {name: at for at, name in enumerate(reads.references)}

    @cached_property
    def _cram_header(self) -> bytes:
        """All that comes before the first container of reads."""
        return storage.read(self.file.path, 0, int(self._index[3].min()))

    @cached_property
    def _reader(self) -> BinaryIO:
        return self.stack.enter_context(storage.open_read(self.file.path))

    def _first_reads(self) -> Iterator[Any]:
        start = storage.read(self.file.path, 0, len(self._head) + _FIRST_READS_BYTES)
        with ExitStack() as stack:
            reads = stack.enter_context(self._opened(start))
            with suppress(OSError), stack:  # the last read is cut short
                yield from takewhile(lambda read: read.reference_id >= 0, reads)

    def _reads_between(self, low: int, high: int) -> Iterator[Any]:
        if self._is_cram:
            with self._opened(self._cram_header, low, high) as reads:
                yield from reads
            return
        first = low // _BLOCK
        with self._opened(self._head, first, high // _BLOCK + _BLOCK) as reads:
            moved = (len(self._head) - first) * _BLOCK
            reads.seek(low + moved)
            while reads.tell() < high + moved:
                if (read := next(reads, None)) is None:
                    raise EOFError("its reads end too soon")
                yield read

    @contextmanager
    def _opened(
        self, head: bytes, start: int = 0, end: int = 0, index: str | None = None
    ) -> Iterator[Any]:
        """Opens a file that is made of these bytes and a range of the object."""
        with ExitStack() as stack:
            with open(path := stack.enter_context(storage.temporary_file("reads")), "wb") as file:
                file.write(head)
                if start < end:
                    if 0 < (gap := start - self._reader.tell()) < _GAP_BYTES:
                        self._reader.read(gap)
                    self._reader.seek(start)
                    for at in range(start, end, _PIECE_BYTES):
                        file.write(self._reader.read(min(_PIECE_BYTES, end - at)))
                file.write(b"" if self._is_cram else self._ends[1])
            yield stack.enter_context(open_reads(path, index, self.with_tags))


def _index_stream(path: str, index: str) -> bool:
    """Pipes an object through samtools index, and returns whether that succeeded.

    It runs in another process, since pysam's commands hold the interpreter lock.
    """
    command, unheard = [sys.executable, "-P", "-c", _INDEX_INPUT, index], subprocess.DEVNULL
    with (
        storage.open_read(path) as source,
        suppress(BrokenPipeError),
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=unheard, stderr=unheard) as child,
    ):
        assert child.stdin is not None
        try:
            shutil.copyfileobj(source, child.stdin, _PIECE_BYTES)
        except BaseException:
            child.kill()
            raise
        child.stdin.close()
        return child.wait() == 0
    return False


def _contigs_in(ranges: Ints) -> frozenset[int]:
    return frozenset(np.unique(ranges[0]).tolist()) - {-1}


def _cram_ranges(index: str, size: int) -> Ints:
    """Returns each slice of a .crai file, with the offsets of its container and of the next."""
    cells = gzip.decompress(Path(index).read_bytes()).split()
    contigs, firsts, spans, offsets, _, _ = np.array(cells, "S").astype(np.int64).reshape(-1, 6).T
    edges = np.append(distinct(offsets), size)
    ranges = np.array(
        [contigs, firsts - 1, firsts + spans, offsets, edges[edges.searchsorted(offsets) + 1]]
    )
    return ranges[:, np.argsort(contigs, kind="stable")]


def _bam_ranges(index: str) -> Ints:
    """Cuts each contig where a bin of a .csi file starts, and returns the pieces' virtual offsets.

    No read that touches a piece comes before the first that touches an earlier bin, nor after the
    first of a later bin.
    """
    data = gzip.decompress(Path(index).read_bytes())
    shift, depth, skipped = struct.unpack_from("<3i", data, 4)
    levels = (8 ** np.arange(depth + 2) - 1) // 7  # the number of each one's first bin
    at, pieces = 20 + skipped, [np.zeros((5, 0), np.int64)]
    for contig in range(*struct.unpack_from("<i", data, at - 4)):
        bins, at = [], at + 4
        for _ in range(*struct.unpack_from("<i", data, at - 4)):
            number, touching, chunks = struct.unpack_from("<IQi", data, at)
            offsets = struct.unpack_from(f"<{2 * chunks}Q", data, at + 16)
            at += 16 + 16 * chunks
            if number < levels[-1]:  # one more holds counts
                bins.append((number, touching, min(offsets), max(offsets)))
        if bins:
            numbers, touchings, firsts, lasts = np.array(bins).T
            level = levels.searchsorted(numbers, "right") - 1
            starts = (numbers - levels[level]) << (shift + 3 * (depth - level))
            order = np.argsort(starts)
            lows = np.maximum.accumulate(touchings[order]).clip(min=firsts.min())
            later = np.minimum.accumulate(firsts[order][::-1])[::-1]
            edges, new = np.unique(starts[order], return_index=True)
            lows, highs = (
                lows[np.append(new[1:], len(bins)) - 1],
                np.append(later[new[1:]], lasts.max()),
            )
            ends = np.append(edges[1:], _BEYOND)
            pieces.append(np.array([np.full(len(edges), contig), edges, ends, lows, highs]))
    return np.concatenate(pieces, axis=1)
