"""Reads the variants of a VCF or BCF, one for each ALT allele, and checks each REF."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from genobeam import limits, storage
from genobeam.arrays import TEXT, Array, Columns, Ints
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.genome import GenomeReader
from genobeam.inputs.numbers import BLANKS, whole_or_none
from genobeam.inputs.table import BadRow, BadRows
from genobeam.inputs.text import TextFile, Unpacked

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


_BASES = re.compile(r"[ACGTN]+")
_MISMATCH, _SWAPPED, _UNKNOWN = "REF differs", "REF and ALT swapped", "unknown contig"
_NOT_BASES = "ALT is not bases"
_IUPAC = {"R": "AGN", "Y": "CTN", "S": "CGN", "W": "ATN", "K": "GTN", "M": "ACN"}
_IUPAC |= {"B": "CGTN", "D": "AGTN", "H": "ACTN", "V": "ACGN"}
_MANY = 0.2


@dataclass(frozen=True)
class Variants:
    line: Ints
    contig: Ints
    features: Columns
    """`name`, `position`, `ref` and `alt`."""
    left_out: list[BadRow]


def read_variants(
    text: TextFile, genome: GenomeReader, contigs: Contigs, notes: Notes, skip_bad: bool
) -> Variants:
    """Reads a VCF or BCF. `contigs` are the genome's, with any aliases."""
    path, bad = text.path, BadRows(text.path, skip_bad)
    found: dict[str, int] = {}
    parts: list[Columns] = []
    unusable: list[BadRow] = []
    for batch in read_alleles(text):
        kept = []
        for allele in batch:
            line, chrom, position, _, ref, alt = allele
            where = (line, chrom, str(position), str(position + len(ref)))
            if kind := _without_sequence(ref, alt):  # it gives no record, whatever its contig
                unusable.append(BadRow(*where, kind, ""))
            elif not _BASES.fullmatch(alt):
                detail = f"its ALT, {quote(alt, 20)} in column 5, is not bases"
                bad.add(BadRow(*where, _NOT_BASES, detail))
            elif (contig := contigs.find(chrom)) is None:
                bad.add(BadRow(*where, _UNKNOWN, f"the FASTA has no contig {quote(chrom)}"))
            elif fault := _ref_fault(allele, genome, contig):
                bad.add(BadRow(*where, *fault))
            else:
                found[chrom] = contig
                kept.append(allele)
        if kept:
            parts.append(_columns(kept, found))
    total = sum(len(part["line"]) for part in parts) + bad.count
    bad.settle(total, notes, _hint(bad, total, contigs))
    if not parts:
        raise InputError(f"{path} has no variant whose ALT is plain bases.")
    contigs.tell_of_spellings(path, found, notes)
    if unusable:
        notes.tell(f"{path}: left out {counted(len(unusable), 'ALT allele')} with no sequence.")
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    lines, numbers = columns.pop("line"), columns.pop("contig")
    return Variants(lines, numbers, columns, sorted(bad.rows + unusable))


def _columns(alleles: list[Allele], numbers: dict[str, int]) -> Columns:
    lines, chroms, positions, names, refs, alts = zip(*alleles, strict=True)
    return {
        "line": np.array(lines),
        "contig": np.array([numbers[chrom] for chrom in chroms]),
        "name": np.array(names, TEXT),
        "position": np.array(positions),
        "ref": np.array(refs, TEXT),
        "alt": np.array(alts, TEXT),
    }


def _without_sequence(ref: str, alt: str) -> str:
    """The kind of a proper ALT that gives no sequence, or nothing."""
    if alt in ("A", "C", "G", "T"):
        return ""
    # R and pandas write a missing ALT as NA or NaN. As bases, they go only with a REF of N.
    if alt.lower() in BLANKS and not (ref[:1] == "N" and _BASES.fullmatch(alt)):
        return "no ALT allele"
    if alt == "*":
        return "spanning deletion (*)"
    if alt.startswith("<"):
        return "symbolic allele"
    if re.search(r"[][]|^\.[ACGTN]+$|^[ACGTN]+\.$", alt):
        return "breakend"
    is_ambiguous = not _BASES.fullmatch(alt) and set(alt) <= {*"ACGTN", *_IUPAC}
    return "IUPAC code in ALT" if is_ambiguous else ""


def _ref_fault(allele: Allele, genome: GenomeReader, contig: int) -> tuple[str, str] | None:
    contigs, (_, chrom, position, _, ref, alt) = genome.genome.contigs, allele
    site, length = f"{chrom}:{position + 1}", int(contigs.lengths[contig])
    if position < 0 or position + len(ref) > length:
        return "past the contig's end", f"{site} is outside the contig, which has {length:,} bp"
    end = position + max(len(ref), len(alt))
    bases = genome.fetch(contigs.names[contig], position, end).decode().upper()
    # For an IUPAC code in the FASTA, a VCF names one of its bases, or N.
    if bases.startswith(ref) or all(
        a == b or a in _IUPAC.get(b, "") for a, b in zip(ref, bases, strict=False)
    ):
        return None
    detail = f"{site} has REF {quote(ref, 20)}, but the FASTA has {quote(bases[: len(ref)], 20)}"
    is_swapped = len(alt) >= len(ref) and bases.startswith(alt)  # a deletion's ALT always matches
    return (_SWAPPED, f"{detail}, as ALT does") if is_swapped else (_MISMATCH, detail)


def _hint(bad: BadRows, total: int, contigs: Contigs) -> str:
    reasons = [row.reason for row in bad.rows]
    if reasons and 2 * reasons.count(_UNKNOWN) > len(reasons):
        return contigs.hint()
    if reasons and reasons.count(_SWAPPED) > 0.8 * len(reasons):
        return "ALT matches the FASTA instead, so the two may be swapped: see bcftools norm -c s."
    if reasons and 2 * reasons.count(_NOT_BASES) > len(reasons):
        return "A VCF's first columns are CHROM, POS, ID, REF and ALT, in that order."
    many = bad.count > max(1, _MANY * total)
    return "With so many mismatches, the VCF may be for another assembly." if many else ""
