"""Opens a BAM or CRAM file with pysam, together with an index that is known to be its own."""

import os
import shutil
import threading
from contextlib import suppress
from typing import Any, BinaryIO

from genobeam import storage
from genobeam.errors import InputError
from genobeam.inputs.files import InputFile
from genobeam.tracks.formats.prepared import prepared

_END_BYTES = 28
"""The size of the empty block that ends a BAM file."""
_PLACES, _TAGS = 0x3E, 0x800
"""The fields that htslib decodes from a CRAM file: flags, contig, position, MAPQ and CIGAR; and
tags. Without the bases it never looks for a reference, on the disk or on the network."""

_one_command = threading.Lock()
"""pysam's commands share the process's standard streams."""


def library() -> Any:
    try:
        import pysam
    except ImportError:
        raise InputError(
            "BAM and CRAM tracks need the 'reads' extra. In genobeam's checkout, run: "
            "pip install '.[reads]'"
        ) from None
    pysam.set_verbosity(0)
    return pysam


def local_path(file: InputFile) -> str:
    """htslib cannot read through fsspec, so a file in a bucket is copied into the cache."""

    def download(copy: BinaryIO) -> None:
        with storage.open_read(file.path) as source:
            shutil.copyfileobj(source, copy, 8 << 20)

    return prepared(file, "copy", download) if storage.is_remote(file.path) else file.path


def open_reads(path: str, index: str | None = None, with_tags: bool = False) -> Any:
    options = []
    if _is_cram(path):
        options = [b"required_fields=%d" % (_PLACES | _TAGS * with_tags), b"decode_md=0"]
    return library().AlignmentFile(
        path, index_filename=index, check_sq=False, format_options=options
    )


def find_index(file: InputFile, path: str) -> str:
    """The index beside a BAM file if it fits, and otherwise one that is made in the cache."""
    beside = [f"{path}.bai", f"{os.path.splitext(path)[0]}.bai", f"{path}.csi"]
    for index in [] if _is_cram(path) else beside:
        if storage.exists(index) and _fits(path, index):
            return index
    return prepared(file, "index", lambda draft: _make_index(file, path, draft.name))


def _is_cram(path: str) -> bool:
    return storage.read(path, 0, 4) == b"CRAM"


def _fits(path: str, index: str) -> bool:
    """An index knows the very byte at which the placed reads end, and another file's does not."""
    with suppress(OSError, ValueError), open_reads(path, index) as reads:
        after = next(reads.fetch("*"), None)
        if after is not None:
            return bool(after.reference_id == -1)
        size = os.path.getsize(path)
        return bool(size - _END_BYTES <= reads.tell() >> 16 <= size)
    return False


def _make_index(file: InputFile, path: str, index: str) -> None:
    pysam = library()
    try:
        with _one_command:
            pysam.index("-c", "-@", "2", "-o", index, path)
    except pysam.SamtoolsError:
        _check_sorted(file, path)
        raise InputError(f"{file.path} cannot be indexed. Try samtools index on it.") from None


def _check_sorted(file: InputFile, path: str) -> None:
    with open_reads(path) as reads:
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
