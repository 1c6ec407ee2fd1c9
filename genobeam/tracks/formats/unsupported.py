"""Says what a file is when it cannot be a track, and what to make of it instead."""

import re
from contextlib import suppress

from isal import isal_zlib

from genobeam.errors import InputError

ADVICE = {
    "sam": "Convert it to BAM with samtools sort.",
    "wig": "Convert it to bigWig with wigToBigWig.",
}
"""By the name that a `format` cell would have."""

_CALLED = {"sam": "a SAM file of reads", "wig": "a wiggle file"}
_FIRST_BYTES = {"sam": rb"@(HD\tVN|SQ\tSN):", "wig": rb"(?s:(.*\n)?)(fixed|variable)Step\s"}
_PACKED_TRACK = rb"\x26\xfc\x8f\x88|\x89HDF|\xeb\xf2\x89\x87"
_BAD_DOWNLOAD = rb"(?i)\s*($|<(!doctype|html|\?xml))|version https://git-lfs"


def refusal(path: str, head: bytes) -> InputError:
    """For a file that no format accepts."""
    if re.match(_BAD_DOWNLOAD, head):
        return InputError(
            f"{path} is not a bigWig or any other track: it is empty, a web page or a Git LFS "
            "pointer. Download it again."
        )
    with suppress(isal_zlib.error):
        head = isal_zlib.decompressobj(wbits=31).decompress(head, 512)
    if re.match(_PACKED_TRACK, head):
        return InputError(
            f"{path} is a gzipped bigWig, bigBed or HDF5 file. Unpack it with gunzip."
        )
    for kind, first in _FIRST_BYTES.items():
        if re.match(first, head):
            return InputError(f"{path} is {_CALLED[kind]}, which cannot be a track. {ADVICE[kind]}")
    return InputError(
        f"{path} is not a bigWig, bigBed, HDF5 (w5), BAM or CRAM file, and neither its name nor "
        "its rows say what it is. If it is text, write bedgraph, fragments, tagalign or peaks in "
        "a format column of the targets table."
    )
