"""Recognises files given for a BED by mistake. Some would parse, with the wrong coordinates."""

import re

from genobeam.core.notes import Notes
from genobeam.errors import InputError
from genobeam.inputs.text import TextFile

_CELL = r"[^\t]*\t"
_FORMATS = {
    rf"##fileformat=VCF|#CHROM\tPOS\tID\tREF|{_CELL}\d+\t(\.|rs\d+)\t[ACGTN]+\t": (
        "a VCF. Give it to --variants"
    ),
    rf"##gff-version|{_CELL}[^\t\d]{_CELL}[^\t\d]{_CELL}\d+\t\d+\t{_CELL}[-+.?]\t[012.]\t": (
        "GFF or GTF, which counts from 1. Make a BED of it or, for --intervals, say "
        "--columns chrom=1,start=4,end=5,strand=7 --one-based"
    ),
    r"@(HD\tVN|SQ\tSN):": ("SAM or a Picard interval list, which count from 1. Convert it to BED"),
    r"(fixed|variable)Step\s": "a wiggle track. Convert it to bigWig, and list it in --targets",
    r">[^\t,;]*$": "a FASTA. A genome goes after --fasta",
    r"(?i:\s*<(!doctype|html|\?xml))": "a web page (HTML). Download the file itself",
}


def check_is_bed(file: TextFile, notes: Notes, values_unused: bool) -> None:
    """Judges by the first lines.

    Args:
        file: The table.
        notes: Hears of a bedGraph, which is a BED but is seldom meant as one.
        values_unused: The rows are to become records, with no label.
    """
    path = file.path
    _, lines = next(file.lines(), (1, []))
    for number, line in enumerate(lines[:20], 1):
        for pattern, kind in _FORMATS.items():
            if re.match(pattern, line[:10_000]):
                raise InputError(f"{path}, line {number}: this is not BED; it looks like {kind}.")
        if values_unused and line.startswith("track") and "type=bedgraph" in line.lower():
            notes.warn(
                f"{path} is a bedGraph, and each of its runs becomes a record. To predict its "
                "values, list it as a bigWig in --targets, or give --label-column 4."
            )
