"""Reads the variants of a VCF or BCF, one for each ALT allele, and checks each REF.

There is one parser, of text. pysam only turns a BCF's records into lines for it: htslib's own
parser would read R's POS of 1e+05 as 1, and refuses a table that has no header.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from genobeam import imports, limits, storage
from genobeam.arrays import TEXT, Array, Columns, Ints
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs.bad_rows import PAST_END, UNKNOWN, BadRow, BadRows
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.genome import GenomeReader
from genobeam.inputs.numbers import BLANKS, whole_or_none
from genobeam.inputs.table import split_alone
from genobeam.inputs.text import TextFile

_TYPES: tuple[Any, ...] = (np.int64, TEXT, np.int64, TEXT, TEXT, TEXT)
_BCF_BATCH = 10_000
_BASES = re.compile(r"[ACGTN]+")
_MISMATCH, _SWAPPED = "REF differs", "REF and ALT swapped"
_NOT_BASES = "ALT is not bases"
_IUPAC = {"R": "AGN", "Y": "CTN", "S": "CGN", "W": "ATN", "K": "GTN", "M": "ACN"}
_IUPAC |= {"B": "CGTN", "D": "AGTN", "H": "ACTN", "V": "ACGN"}
_MANY = 0.2


class _Allele(NamedTuple):
    line: int
    """In a BCF, the record's number."""
    chrom: str
    position: int
    name: str
    ref: str
    alt: str


@dataclass(frozen=True)
class Variants:
    """The usable alleles of a file, in its order."""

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
    for batch in _alleles(text):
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
                bad.add(BadRow(*where, UNKNOWN, f"the FASTA has no contig {quote(chrom)}"))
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


def _alleles(file: TextFile) -> Iterator[list[_Allele]]:
    """Yields batches of alleles. All are counted before the first, since checking them is dear."""
    batches: list[list[Array]] = []
    count = 0
    for first, lines in _lines(file):
        sites = []
        for number, line in enumerate(lines, first):
            if line.lstrip('"').startswith("#"):
                _check_header(line, file.path, number)
            elif line.strip():
                sites.append(_site(line, file.path, number))
        if columns := list(zip(*sites, strict=True)):
            count += len(sites) + "".join(columns[-1]).count(",")
            batches.append([np.array(*pair) for pair in zip(columns, _TYPES, strict=True)])
        if count > limits.WINDOWS:
            raise InputError(
                f"{file.path} has more alleles than the limit of {limits.WINDOWS:,} windows in "
                "one dataset. Divide it, and build a dataset from each part."
            )
    while batches:
        rows = zip(*(column.tolist() for column in batches.pop(0)), strict=True)
        yield [
            _Allele(line, chrom, position, name, ref.upper(), alt)
            for line, chrom, position, name, ref, alts in rows
            for alt in alts.upper().split(",")
        ]


def _lines(file: TextFile) -> Iterator[tuple[int, list[str]]]:
    if next(file.unpacked(), b"").startswith(b"BCF\2"):
        return _bcf_lines(file.path)
    file.check_size(limits.WINDOWS)
    return file.lines(cells_needed=5)


def _bcf_lines(path: str) -> Iterator[tuple[int, list[str]]]:
    """Yields batches of a BCF's records, as the first five columns of VCF lines."""
    imports.require("vcf", "A BCF")
    import pysam

    first, lines, verbosity = 1, [], pysam.set_verbosity(0)
    try:
        with storage.local_copy(path) as local, pysam.VariantFile(local, drop_samples=True) as file:
            for record in file:
                name, alts = record.id or ".", ",".join(record.alts or ".")
                lines.append(f"{record.chrom}\t{record.pos}\t{name}\t{record.ref}\t{alts}")
                if len(lines) == _BCF_BATCH:
                    yield first, lines
                    first, lines = first + _BCF_BATCH, []
        yield first, lines
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path}, record {first + len(lines)}: this cannot be read as BCF ({error})."
        ) from None
    finally:
        pysam.set_verbosity(verbosity)


def _check_header(line: str, path: str, number: int) -> None:
    """Refuses a table, such as one of summary statistics, whose alleles are in other columns."""
    names = [name.strip('#"').upper() for name in line.split(None, 12)[:12]]
    is_header = names[0].startswith("CHR") and {"REF", "ALT"} <= set(names)
    if is_header and names[3:5] != ["REF", "ALT"]:
        raise InputError(
            f"{path}, line {number}: the header has {some(names[:5])}, but a VCF's first columns "
            "are CHROM, POS, ID, REF and ALT. Put the columns in that order."
        )


def _site(line: str, path: str, number: int) -> tuple[int, str, int, str, str, str]:
    """Returns the fields of an `_Allele`, but with all the line's ALTs and their commas."""
    cells = split_alone(line, "\t ", cells_needed=5)[:5]
    if len(cells) == 5 and all(cells):
        chrom, written, name, ref, alts = cells
        if (position := whole_or_none(written)) is not None and position >= 0:
            return number, chrom, position - 1, name, ref, alts
    raise InputError(
        f"{path}, line {number}: {quote(line)} is not a VCF row. "
        "Its first columns must be CHROM, a whole POS, ID, REF and ALT."
    )


def _columns(alleles: list[_Allele], numbers: dict[str, int]) -> Columns:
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
    """Returns the kind of a proper ALT that gives no sequence, or nothing."""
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


def _ref_fault(allele: _Allele, genome: GenomeReader, contig: int) -> tuple[str, str] | None:
    contigs, (_, chrom, position, _, ref, alt) = genome.genome.contigs, allele
    site, length = f"{chrom}:{position + 1}", int(contigs.lengths[contig])
    if position < 0 or position + len(ref) > length:
        return PAST_END, f"{site} is outside the contig, which has {length:,} bp"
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
    if reasons and 2 * reasons.count(UNKNOWN) > len(reasons):
        return contigs.hint()
    if reasons and reasons.count(_SWAPPED) > 0.8 * len(reasons):
        return "ALT matches the FASTA instead, so the two may be swapped: see bcftools norm -c s."
    if reasons and 2 * reasons.count(_NOT_BASES) > len(reasons):
        return "A VCF's first columns are CHROM, POS, ID, REF and ALT, in that order."
    many = bad.count > max(1, _MANY * total)
    return "With so many mismatches, the VCF may be for another assembly." if many else ""
