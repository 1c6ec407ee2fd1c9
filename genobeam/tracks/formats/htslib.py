"""Opens and indexes local BAM and CRAM files, with pysam."""

import os
import re
import threading
from typing import Any

from genobeam import imports, storage
from genobeam.errors import InputError
from genobeam.inputs.files import InputFile

CRAM_MAGIC = rb"CRAM[\x01-\x04]"
_PLACES, _TAGS = 0x3E, 0x800
"""The fields that htslib decodes from a CRAM file: flags, contig, position, MAPQ and CIGAR; and
tags. Without the bases it never looks for a reference, on the disk or on the network."""

_one_command = threading.Lock()
"""pysam's commands share the process's standard streams."""


def _pysam() -> Any:
    """Returns pysam, silenced."""
    imports.require("reads", "A BAM or CRAM track")
    import pysam

    pysam.set_verbosity(0)
    return pysam


def open_reads(path: str, index: str | None = None, with_tags: bool = False) -> Any:
    """Opens a BAM or CRAM file, in a way that never looks for its reference."""
    options = []
    if re.match(CRAM_MAGIC, storage.read(path, 0, 5)):
        options = [b"required_fields=%d" % (_PLACES | _TAGS * with_tags), b"decode_md=0"]
    return _pysam().AlignmentFile(
        path, index_filename=index, check_sq=False, format_options=options
    )


def open_indexed(file: InputFile, with_tags: bool = False) -> Any:
    """Opens a local file with an index from the cache.

    An index beside the file is never used: only reading all of the file could show that it is
    sound and up to date, and that is all it takes to make one.
    """
    path = file.path
    folder = file.cached("prepared", "index", lambda to: make_index(file, path, f"{to}/index"))
    index = f"{folder}/index"
    try:
        return open_reads(path, index, with_tags)
    except (OSError, ValueError):
        _check_present(path, index)
        raise


def _check_present(*paths: str) -> None:
    """Raises an error that names a missing file, which htslib's own do not."""
    for path in paths:
        os.stat(path)


def make_index(file: InputFile, path: str, index: str) -> None:
    """Indexes the file, whose content is at this local path, or says why that cannot be done."""
    pysam = _pysam()
    try:
        with _one_command:
            pysam.index("-c", "-@", "2", "-o", index, path)
    except pysam.SamtoolsError:
        _check_present(path, storage.parent(index))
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
