"""Opens a BAM or CRAM file with pysam, and with an index that is made from it."""

import os
import shutil
import threading
from typing import Any, BinaryIO

from genobeam import storage
from genobeam.errors import InputError
from genobeam.inputs.files import InputFile
from genobeam.tracks.formats.prepared import prepared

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


def open_indexed(file: InputFile, with_tags: bool = False) -> Any:
    """Opens a file with an index from the cache.

    An index beside the file is never used: only reading all of the file could show that it is
    sound and up to date, and that is all it takes to make one.
    """
    path = local_path(file)
    index = prepared(file, "index", lambda draft: _make_index(file, path, draft.name))
    try:
        return open_reads(path, index, with_tags)
    except (OSError, ValueError):
        _check_present(path, index)
        raise


def _check_present(*paths: str) -> None:
    """Raises an error that names a missing file, which htslib's own do not."""
    for path in paths:
        os.stat(path)


def _is_cram(path: str) -> bool:
    return storage.read(path, 0, 4) == b"CRAM"


def _make_index(file: InputFile, path: str, index: str) -> None:
    pysam = library()
    try:
        with _one_command:
            pysam.index("-c", "-@", "2", "-o", index, path)
    except pysam.SamtoolsError:
        _check_present(path, index)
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
