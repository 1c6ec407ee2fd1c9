"""Reads a VCF or BCF through pysam, one row an ALT allele, and checks REF against the FASTA."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from genobeam import storage
from genobeam.core import limits
from genobeam.core.arrays import TEXT, Columns, Ints
from genobeam.core.notes import Notes
from genobeam.errors import InputError, counted, quote, some
from genobeam.inputs.bad_rows import BadRow, BadRows
from genobeam.inputs.genome import GenomeReader
from genobeam.inputs.text import TextFile
from genobeam.inputs.unpacking import Unpacked

_BASES = re.compile(r"[ACGTN]+")
_HEADER = "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"
_MISMATCH, _SWAPPED, _UNKNOWN = "REF differs", "REF and ALT swapped", "unknown contig"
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
    line: Ints
    contig: Ints
    features: Columns
    """`name`, `position`, `ref` and `alt`."""
    left_out: list[BadRow]


def read_variants(path: str, genome: GenomeReader, notes: Notes, skip_bad: bool) -> Variants:
    contigs, bad = genome.genome.contigs, BadRows(path, skip_bad)
    found: dict[str, int] = {}
    kept: list[tuple[int, int, str, int, str, str]] = []
    unusable: list[BadRow] = []
    for allele in _alleles(path):
        line, chrom, position, name, ref, alt = allele
        where = (line, chrom, str(position), str(position + len(ref)))
        if (contig := contigs.find(chrom)) is None:
            bad.add(BadRow(*where, _UNKNOWN, f"the FASTA has no contig {quote(chrom)}"))
        elif not _BASES.fullmatch(alt):
            unusable.append(BadRow(*where, _kind_of(alt), ""))
        elif fault := _ref_fault(allele, genome, contig):
            bad.add(BadRow(*where, *fault))
        else:
            found[chrom] = contig
            kept.append((line, contig, name, position, ref, alt))
        if len(kept) > limits.WINDOWS:
            raise InputError(f"{path} has more alleles than the limit of {limits.WINDOWS:,}.")
    total = len(kept) + bad.count
    bad.settle(total, notes, _hint(bad, total, contigs.names))
    if not kept:
        raise InputError(f"{path} has no variant whose ALT is plain bases.")
    contigs.tell_of_spellings(path, found, notes)
    if unusable:
        notes.tell(f"{path}: left out {counted(len(unusable), 'ALT allele')} with no sequence.")
    lines, numbers, names, positions, refs, alts = zip(*kept, strict=True)
    features = {"name": np.array(names, TEXT), "position": np.array(positions)}
    features |= {"ref": np.array(refs, TEXT), "alt": np.array(alts, TEXT)}
    return Variants(np.array(lines), np.array(numbers), features, sorted(bad.rows + unusable))


def _kind_of(alt: str) -> str:
    if alt in ("", ".", "*"):
        return "spanning deletion (*)" if alt == "*" else "no ALT allele"
    if alt.startswith("<"):
        return "symbolic allele"
    return "breakend" if re.search(r"[][.]", alt) else "ALT is not bases"


def _ref_fault(allele: _Allele, genome: GenomeReader, contig: int) -> tuple[str, str] | None:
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


def _hint(bad: BadRows, total: int, names: tuple[str, ...]) -> str:
    reasons = [row.reason for row in bad.rows]
    if reasons and 2 * reasons.count(_UNKNOWN) > len(reasons):
        return f"The FASTA has {some(names)}."
    if reasons and reasons.count(_SWAPPED) > 0.8 * len(reasons):
        return "ALT matches the FASTA instead, so the two may be swapped: see bcftools norm -c s."
    many = bad.count > max(1, _MANY * total)
    return "With so many mismatches, the VCF may be for another assembly." if many else ""


def _alleles(path: str) -> Iterator[_Allele]:
    try:
        import pysam
    except ImportError:
        raise InputError(
            "--variants needs the 'vcf' extra. In genobeam's checkout, run: pip install '.[vcf]'"
        ) from None
    with _readable(path) as (local, lines):
        done, verbosity = 0, pysam.set_verbosity(0)
        try:
            with pysam.VariantFile(local, drop_samples=True) as records:
                for record in records:
                    yield from _of_record(record, lines[done] if lines else done + 1)
                    done += 1
        except (OSError, ValueError) as error:
            where = f"line {lines[done]}" if done < len(lines) else f"record {done + 1}"
            raise InputError(f"{path}, {where}: this cannot be read as VCF ({error}).") from None
        finally:
            pysam.set_verbosity(verbosity)


def _of_record(record: Any, line: int) -> Iterator[_Allele]:
    for alt in record.alts or ("",):
        yield _Allele(
            line, record.chrom, record.start, record.id or ".", record.ref.upper(), alt.upper()
        )


@contextmanager
def _readable(path: str) -> Iterator[tuple[str, list[int]]]:
    """A file that pysam reads, and the line of each of its records in the user's file.

    Text goes through genobeam's opener, so that it may be saved in any of the usual ways.
    """
    if next(Unpacked(path).blocks(), b"").startswith(b"BCF\2"):
        with storage.local_copy(path) as local:
            yield local, []
        return
    numbers = []
    with tempfile.NamedTemporaryFile("w", suffix=".vcf", encoding="utf-8") as sites:
        sites.write(_HEADER)
        for first, batch in TextFile(path).lines():
            for number, line in enumerate(batch, first):
                if line.strip() and not line.lstrip('"').startswith("#"):
                    sites.write(_site(line, path, number))
                    numbers.append(number)
        sites.flush()
        yield sites.name, numbers


def _site(line: str, path: str, number: int) -> str:
    """The five columns that matter. htslib would read a POS of 1e5 as 1."""
    cells = [cell.strip(' "') for cell in line.split("\t" if "\t" in line else None, 5)[:5]]
    if len(cells) < 5 or not all(cells) or not re.fullmatch(r"[0-9]{1,18}", cells[1]):
        raise InputError(
            f"{path}, line {number}: {quote(line)} is not a VCF row. "
            "It needs CHROM, a whole POS, ID, REF and ALT."
        )
    return "\t".join(cells) + "\t.\t.\t.\n"
