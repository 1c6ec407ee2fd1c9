"""Says what a file is when it cannot be a track, and what to make of it instead."""

import re
from contextlib import suppress
from itertools import pairwise

from isal import isal_zlib

from genobeam.errors import InputError
from genobeam.inputs import numbers
from genobeam.inputs.text import TextFile

_COVERAGE = "Make a bigWig of its coverage, for example with"
ADVICE = {
    "bam": f"{_COVERAGE} bamCoverage.",
    "cram": f"{_COVERAGE} bamCoverage.",
    "sam": f"{_COVERAGE} samtools and bamCoverage.",
    "bedgraph": "Convert it to bigWig with bedGraphToBigWig.",
    "wig": "Convert it to bigWig with wigToBigWig.",
    "bigbed": "Convert it to BED with bigBedToBed.",
    "fragments": f"{_COVERAGE} bedtools genomecov and bedGraphToBigWig.",
    "tagalign": f"{_COVERAGE} bedtools genomecov and bedGraphToBigWig.",
}
"""By the name that a `format` cell would have."""

_CALLED = {
    "bam": "a BAM file of reads",
    "cram": "a CRAM file of reads",
    "sam": "a SAM file of reads",
    "bedgraph": "a bedGraph",
    "wig": "a wiggle file",
    "bigbed": "a bigBed file",
    "fragments": "a fragments file",
    "tagalign": "a tagAlign file of reads",
}
_FIRST_BYTES = {
    "bam": rb"BAM\x01",
    "cram": rb"CRAM[\x01-\x04]",
    "sam": rb"@(HD\tVN|SQ\tSN):",
    "bigbed": rb"\xeb\xf2\x89\x87|\x87\x89\xf2\xeb",
    "wig": rb"(?s:(.*\n)?)(fixed|variable)Step\s",
}
_PACKED_TRACK = rb"\x26\xfc\x8f\x88|\x89HDF"
_BAD_DOWNLOAD = rb"(?i)\s*($|<(!doctype|html|\?xml))|version https://git-lfs"
_BARCODE = re.compile(r"(.*[^A-Za-z])?[ACGTN]{8,}([^A-Za-z].*)?")
_TAG = re.compile(r"N \d+|[ACGTN]{20,} 1000")
_FEWEST_NUMBERED = 10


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
        return InputError(f"{path} is a gzipped bigWig or HDF5 file. Unpack it with gunzip.")
    kind = next((kind for kind, first in _FIRST_BYTES.items() if re.match(first, head)), "")
    with suppress(InputError):  # it is not text
        kind = kind or _kind_of_rows(path)
    if kind:
        return InputError(f"{path} is {_CALLED[kind]}, which cannot be a track. {ADVICE[kind]}")
    return InputError(
        f"{path} is not a bigWig or an HDF5 (w5) file, nor is it named .bed, .narrowPeak or "
        ".broadPeak. If it holds peaks, write peaks in a format column of the targets table."
    )


def check_not_coverage(path: str) -> None:
    """Refuses a file that is named as peaks are, but whose values or depth would be lost."""
    if kind := _kind_of_rows(path):
        raise InputError(
            f"{path} looks like {_CALLED[kind]}, and as peaks it would give only 0 and 1. "
            f"{ADVICE[kind]} If it does hold peaks, write peaks in a format column of the "
            "targets table."
        )


def _kind_of_rows(path: str) -> str:
    """Judges by the ASCII of the first lines. Gives nothing for peaks."""
    _, lines = next(TextFile(path, "latin_1").lines(), (1, []))
    if any(re.match(r"""(?i)track\s.*type=["']?bedgraph|#bedgraph""", line) for line in lines):
        return "bedgraph"
    rows = [cells for cells in map(_cells, lines) if _is_interval(cells)]
    if not rows or min(map(len, rows)) < 4:
        return ""
    widest, fourth = max(map(len, rows)), [row[3] for row in rows]
    if widest == 6 and all(_TAG.fullmatch(" ".join(row[3:5])) for row in rows):
        return "tagalign"
    if widest <= 6 and all(map(_BARCODE.fullmatch, fourth)) and not _are_motif_sites(rows):
        return "fragments"
    values = [cell for cell in fourth if cell.lower() not in numbers.BLANKS]
    if widest > 4 or not values or not all(map(_is_value, values)):
        return ""
    return "" if set(values) == {"1"} or _are_row_numbers(fourth) else "bedgraph"


def _cells(line: str) -> list[str]:
    delimiter = next((mark for mark in "\t;," if mark in line), None)
    return [cell.strip(' "') for cell in line.rstrip("\t;, ").split(delimiter)]


def _is_interval(cells: list[str]) -> bool:
    is_comment = bool(cells) and cells[0].startswith("#")
    return len(cells) > 2 and not is_comment and all(map(numbers.looks_numeric, cells[1:3]))


def _is_value(cell: str) -> bool:
    return numbers.looks_numeric(cell) or cell.lower().lstrip("+-") == "inf"


def _are_motif_sites(rows: list[list[str]]) -> bool:
    """A motif's sites are often named by their bases, which a cell's barcode resembles."""
    if not all(row[1].isdecimal() and row[2].isdecimal() for row in rows):
        return False
    return all(int(row[2]) - int(row[1]) == len(row[3]) for row in rows)


def _are_row_numbers(cells: list[str]) -> bool:
    """Peaks are often named 1, 2, 3 and so on."""
    if len(cells) < _FEWEST_NUMBERED or not all(cell.isdecimal() for cell in cells):
        return False
    return all(int(after) == int(before) + 1 for before, after in pairwise(cells))
