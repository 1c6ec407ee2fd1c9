"""How the reads of a file become a track."""

import re
from typing import Literal, TypeAlias

from pydantic import BaseModel, ConfigDict

from genobeam.errors import quote

Count: TypeAlias = Literal["cuts", "5prime", "coverage"]

UNMAPPED, REVERSE, FIRST, SECOND = 0x4, 0x10, 0x40, 0x80
"""SAM flags."""
USUALLY_EXCLUDED = 0xF04
"""Unmapped, secondary, failed, duplicate and supplementary alignments."""
LARGEST_SHIFT = 1000

_SHIFT = re.compile(r"([-+]?[0-9]{1,9})\s*/\s*([-+]?[0-9]{1,9})")


class Counting(BaseModel):
    """The columns of a targets table that concern a file of reads, with every blank filled in."""

    model_config = ConfigDict(frozen=True)

    count: Count
    shift: tuple[int, int] = (0, 0)
    """What is added to the position of the 5' base of a forward read, and of a reverse one."""
    strand: Literal["", "+", "-"] = ""
    library: Literal["", "forward", "reverse"] = ""
    """How the first read of a pair lies to its transcript. If blank, `strand` is a read's own."""
    min_mapq: int = 0
    exclude_flags: int = UNMAPPED
    require_flags: int = 0
    barcodes: str = ""
    """The path of the list of cells that count."""
    barcodes_hash: str = ""

    def in_words(self) -> str:
        """All but the strand and the barcodes, which differ from row to row."""
        words = {
            "cuts": f"cut sites, shifted by {shift_text(self.shift)}",
            "5prime": "5' ends, unshifted",
            "coverage": "coverage",
        }[self.count]
        if self.library:
            words += f", from a {self.library} library"
        if self.min_mapq:
            words += f", with a MAPQ of {self.min_mapq} or more"
        if self.require_flags:
            words += f", with all the flags in {self.require_flags}"
        if self.exclude_flags == USUALLY_EXCLUDED:
            words += ", without duplicate, failed, secondary or supplementary alignments"
        elif self.exclude_flags != UNMAPPED:
            words += f", with none of the flags in {self.exclude_flags}"
        return words


def read_shift(value: object) -> tuple[int, int]:
    """Takes `+4/-4`, or a pair of numbers. Raises ValueError for anything else."""
    text = "/".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    found = _SHIFT.fullmatch(text.strip().replace("\N{MINUS SIGN}", "-"))
    if found is None:
        raise ValueError(f"{quote(text)} is not a shift for each strand, such as 4/-4")
    forward, reverse = int(found[1]), int(found[2])
    if max(abs(forward), abs(reverse)) > LARGEST_SHIFT:
        raise ValueError(f"{text} is over the limit of {LARGEST_SHIFT:,} bp")
    return forward, reverse


def shift_text(shift: tuple[int, int]) -> str:
    return "/".join(f"{bases:+d}" if bases else "0" for bases in shift)
