"""Parses a VCF's first five columns, or has pysam read them from a BCF."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from genobeam import storage
from genobeam.core import limits
from genobeam.core.arrays import TEXT, Array
from genobeam.errors import InputError, quote, some
from genobeam.inputs.numbers import whole_or_none
from genobeam.inputs.text import TextFile
from genobeam.inputs.unpacking import Unpacked

_POS = re.compile(r"[0-9]{1,18}")
_TYPES: tuple[Any, ...] = (np.int64, TEXT, np.int64, TEXT, TEXT, TEXT)
_BCF_BATCH = 10_000


class Allele(NamedTuple):
    line: int
    """In a BCF, the record's number."""
    chrom: str
    position: int
    name: str
    ref: str
    alt: str


_Site = tuple[int, str, int, str, str, str]
"""As `Allele`, with all its ALTs and the commas between them."""


def read_alleles(text: TextFile) -> Iterator[list[Allele]]:
    """Batches of alleles. All are counted before the first is given, since checking is dear."""
    is_bcf = next(Unpacked(text.path).blocks(), b"").startswith(b"BCF\2")
    batches: list[list[Array]] = []
    count = 0
    for sites in filter(None, _bcf_sites(text.path) if is_bcf else _text_sites(text)):
        columns = list(zip(*sites, strict=True))
        count += len(sites) + "".join(columns[-1]).count(",")
        if count > limits.WINDOWS:
            raise InputError(
                f"{text.path} has more alleles than the limit of {limits.WINDOWS:,} windows in "
                "one dataset. Divide it, and build a dataset from each part."
            )
        batches.append([np.array(*pair) for pair in zip(columns, _TYPES, strict=True)])
    while batches:
        rows = zip(*(column.tolist() for column in batches.pop(0)), strict=True)
        yield [
            Allele(line, chrom, position, name, ref.upper(), alt)
            for line, chrom, position, name, ref, alts in rows
            for alt in alts.upper().split(",")
        ]


def _text_sites(text: TextFile) -> Iterator[list[_Site]]:
    text.check_size(limits.WINDOWS)
    for first, batch in text.lines(cells_needed=5):
        sites = []
        for number, line in enumerate(batch, first):
            if line.lstrip('"').startswith("#"):
                _check_header(line, text.path, number)
            elif line.strip():
                sites.append(_site(line, text.path, number))
        yield sites


def _check_header(line: str, path: str, number: int) -> None:
    """Refuses a table, such as one of summary statistics, whose alleles are in other columns."""
    names = [name.strip('#"').upper() for name in line.split(None, 12)[:12]]
    is_header = names[0].startswith("CHR") and {"REF", "ALT"} <= set(names)
    if is_header and names[3:5] != ["REF", "ALT"]:
        raise InputError(
            f"{path}, line {number}: the header has {some(names[:5])}, but a VCF's first columns "
            "are CHROM, POS, ID, REF and ALT. Put the columns in that order."
        )


def _site(line: str, path: str, number: int) -> _Site:
    """htslib is not used for text, since it would read a POS of 1e5 as 1."""
    cells = [cell.strip(' "') for cell in line.split("\t" if "\t" in line else None, 5)[:5]]
    if len(cells) == 5 and not _POS.fullmatch(cells[1]):  # R writes 100000 as 1e+05
        cells[1] = str(whole_or_none(cells[1]))
    if len(cells) < 5 or not all(cells) or not _POS.fullmatch(cells[1]):
        raise InputError(
            f"{path}, line {number}: {quote(line)} is not a VCF row. "
            "Its first columns must be CHROM, a whole POS, ID, REF and ALT."
        )
    chrom, position, name, ref, alts = cells
    return number, chrom, int(position) - 1, name, ref, alts


def _bcf_sites(path: str) -> Iterator[list[_Site]]:
    try:
        import pysam
    except ImportError:
        raise InputError(
            "A BCF needs the 'vcf' extra. In genobeam's checkout, run: pip install '.[vcf]'"
        ) from None
    number, verbosity = 0, pysam.set_verbosity(0)
    try:
        with storage.local_copy(path) as local, pysam.VariantFile(local, drop_samples=True) as file:
            while True:
                sites = []
                for record in islice(file, _BCF_BATCH):
                    name, ref, alts = record.id or ".", record.ref or "", record.alts or ()
                    sites.append(
                        (number + 1, record.chrom, record.start, name, ref, ",".join(alts))
                    )
                    number += 1
                if not sites:
                    return
                yield sites
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path}, record {number + 1}: this cannot be read as BCF ({error})."
        ) from None
    finally:
        pysam.set_verbosity(verbosity)
