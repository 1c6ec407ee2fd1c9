"""Recognises what a file of rows holds, from its first lines."""

import re
from itertools import islice
from typing import Literal, NamedTuple, TypeAlias

from genobeam.inputs.text import TextFile

Format: TypeAlias = Literal["bed", "bedgraph", "genes", "vcf", "sam", "wiggle", "fasta", "html"]

_JUDGED_LINES = 20
_MOST_COMMENTS = 100_000
_COMMENT = re.compile(r"#(?!#gff-v)|$")
_CELL = r"[^\t]*\t"
_WORD = r"(?=[^\t]*[^\t\d.eE+ -])[^\t]*\t"
_NUMBER = r'[ "]*\d[\d.eE+]*[ "]*\t'
_GENES = (
    rf'##gff-version|(?!#){_CELL}{_CELL}{_WORD}{_NUMBER}{_NUMBER}{_CELL}"?[-+.?*]"?\t"?[012.]"?\t'
)
_OTHERS: dict[Format, str] = {
    "vcf": rf"##fileformat=VCF|#CHROM\tPOS\tID\tREF|{_CELL}\d+\t(\.|rs\d+)\t[ACGTN]+\t",
    "sam": r"@(HD\tVN|SQ\tSN):",
    "wiggle": r"(fixed|variable)Step\s",
    "fasta": r">[^\t,;]*$",
    "html": r"(?i)\s*<(!doctype|html|\?xml)",
    "bedgraph": r"track.*(?i:type=bedgraph)",
}


class TableKind(NamedTuple):
    """A file's format, and the line that shows it. Any table of no other format is `bed`."""

    format: Format
    line: int


def table_kind(file: TextFile) -> TableKind:
    """Recognises a file. `genes` is GTF or GFF3, which may begin with many comments."""
    lines = islice((line[:10_000] for _, batch in file.lines() for line in batch), _MOST_COMMENTS)
    head, rows = [], 0
    for number, line in enumerate(lines, 1):
        if re.match(_GENES, line):
            return TableKind("genes", number)
        if number <= _JUDGED_LINES:
            head.append(line)
        rows += not _COMMENT.match(line)
        if rows == _JUDGED_LINES:
            break
    for name, pattern in _OTHERS.items():
        for number, line in enumerate(head, 1):
            if re.match(pattern, line):
                return TableKind(name, number)
    return TableKind("bed", 1)
