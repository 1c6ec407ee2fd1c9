"""Lists of cell barcodes."""

import re
from collections.abc import Iterable

import numpy as np
import xxhash

from genobeam.core.arrays import Array, Ints
from genobeam.core.notes import Notes
from genobeam.errors import InputError, counted, quote
from genobeam.inputs.files import identify
from genobeam.inputs.text import TextFile
from genobeam.tracks.counting import Counting

_MOST = 10_000_000
_HEADINGS = {"x", "0", "barcode", "barcodes", "cell", "cells"}
"""R calls a lone column x, and pandas calls it 0."""


def read_barcodes(counting: Counting, encoding: str | None) -> frozenset[str]:
    path, found = counting.barcodes, []
    text = TextFile(path, encoding)
    if text.check_size() > _MOST:
        raise text.over_limit(f"{_MOST:,} barcodes")
    for first, lines in text.lines():
        for number, line in enumerate(lines, first):
            barcode = line.strip().rstrip(",;").strip('"')
            if barcode.startswith("#"):
                continue
            if "\t" in barcode or '"' in barcode:  # a split-pool barcode may have commas
                raise InputError(
                    f"{path}, line {number}: a list of barcodes has one column, but this line is "
                    f"{quote(line)}. Give each track a file of its own cells' barcodes."
                )
            if barcode:
                found.append(barcode)
    if found and found[0].lower() in _HEADINGS:
        del found[0]
    if not found:
        raise InputError(f"{path} lists no barcodes.")
    if identify(path).digest != counting.barcodes_hash:
        raise InputError(f"{path} changed while the job was running. Run the command again.")
    return frozenset(found)


def code(barcode: str) -> int:
    """A hash that stands for a barcode in arrays."""
    return xxhash.xxh3_64_intdigest(barcode.encode())


def codes(barcodes: Iterable[str]) -> Array:
    return np.fromiter(map(code, barcodes), np.uint64)


def places(wanted: Array, among: Array) -> Ints:
    """Where each code is in a sorted array, which is not empty; -1 where it is not there."""
    found = among.searchsorted(wanted).clip(max=len(among) - 1)
    return np.where(among[found] == wanted, found, -1)


class Cells:
    """Numbers the barcodes of several lists, so that a read's is looked up once for them all."""

    def __init__(self, lists: dict[Counting, frozenset[str]]) -> None:
        coded = {counting: codes(listed) for counting, listed in lists.items()}
        self._codes = np.unique(np.concatenate(list(coded.values())))
        self.members = {counting: np.zeros(len(self._codes) + 1, bool) for counting in lists}
        """For each list, whether each number is in it. The last item stands for -1."""
        for counting, own in coded.items():
            self.members[counting][self.numbers(own)] = True

    def numbers(self, wanted: Array) -> Ints:
        return places(wanted, self._codes)


def forms(barcodes: Iterable[str]) -> set[str]:
    """Returns the barcodes' prefixes, suffixes and punctuation, without their bases and digits."""
    return set(re.sub(r"[ACGTN0-9]+", "N", "\n".join(barcodes)).split("\n"))


def mismatch(counting: Counting, listed: str, reads: str, held: str) -> InputError:
    """Returns the refusal of a list that matches nothing, with one barcode from each side."""
    return InputError(
        f"No barcode of {counting.barcodes} is in {reads}: the list has {quote(listed)}, "
        f"where the reads have {quote(held)}. A list has one column. Check for a prefix, or a "
        "suffix such as -1."
    )


def warn_of_absent(
    counting: Counting, absent: list[str], total: int, reads: str, notes: Notes
) -> None:
    if absent:
        notes.warn(
            f"{reads} lacks {len(absent):,} of the {counted(total, 'barcode')} in "
            f"{counting.barcodes}, such as {quote(absent[0])}."
        )
