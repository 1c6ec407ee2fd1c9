"""Recognises files given for a BED by mistake. Some would parse, with the wrong coordinates."""

import re
from itertools import islice

from genobeam.core.notes import Notes
from genobeam.errors import InputError
from genobeam.inputs.text import TextFile

_MOST_COMMENTS = 100_000
_CELL = r"[^\t]*\t"
_WORD = r"(?=[^\t]*[^\t\d.eE+ -])[^\t]*\t"
_NUMBER = r'[ "]*\d[\d.eE+]*[ "]*\t'
_ANNOTATION = (
    rf'##gff-version|(?!#){_CELL}{_CELL}{_WORD}{_NUMBER}{_NUMBER}{_CELL}"?[-+.?*]"?\t"?[012.]"?\t'
)
_FORMATS = {
    rf"##fileformat=VCF|#CHROM\tPOS\tID\tREF|{_CELL}\d+\t(\.|rs\d+)\t[ACGTN]+\t": (
        "a VCF. Give it to --variants"
    ),
    _ANNOTATION: (
        "GFF or GTF, which counts from 1. Only --intervals takes one, so make a BED of it"
    ),
    r"@(HD\tVN|SQ\tSN):": ("SAM or a Picard interval list, which count from 1. Convert it to BED"),
    r"(fixed|variable)Step\s": "a wiggle track. Convert it to bigWig, and list it in --targets",
    r">[^\t,;]*$": "a FASTA. A genome goes after --fasta",
    r"(?i:\s*<(!doctype|html|\?xml))": "a web page (HTML). Download the file itself",
}


def is_annotation(file: TextFile) -> bool:
    """Whether a file is GTF or GFF3, by its first lines that are not comments."""
    lines = (line[:10_000] for _, batch in file.lines() for line in batch)
    rows = (line for line in islice(lines, _MOST_COMMENTS) if not re.match(r"#(?!#gff-v)|$", line))
    return any(re.match(_ANNOTATION, line) for line in islice(rows, 20))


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
                "values, give it to --targets, or give --label-column 4."
            )
