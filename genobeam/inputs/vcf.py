"""Reads the variants of a VCF, a BCF or a table, one for each ALT allele, and checks each REF.

A VCF has one parser, of text. pysam only turns a BCF's records into lines for it: htslib's own
parser would read R's POS of 1e+05 as 1, and refuses a table that has no header.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from genobeam import imports, limits, storage
from genobeam.arrays import TEXT, Array, Bools, Columns, Ints
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs import variant_table
from genobeam.inputs.bad_rows import PAST_END, UNKNOWN, BadRow, BadRows
from genobeam.inputs.columns import NONE
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.delimited import split_alone
from genobeam.inputs.genome import Genome, GenomeReader
from genobeam.inputs.label_table import are_present
from genobeam.inputs.numbers import BLANKS, whole_or_none
from genobeam.inputs.rows import EMPTY_LABEL, OR_MASK, LabelledRows, RowOptions
from genobeam.inputs.text import TextFile
from genobeam.inputs.vcf_info import InfoLabels
from genobeam.records.batches import concatenate, take

_TYPES: dict[str, Any] = {
    "line": np.int64,
    "chrom": TEXT,
    "name": TEXT,
    "position": np.int64,
    "ref": TEXT,
    "alt": TEXT,
}
_PLAIN_ROW = re.compile(r"([\w.]+)\t(\d{1,18})\t([!#-~]+)\t([ACGT]+)\t([ACGT]+)(?:\t|$)", re.ASCII)
_COLUMNS = ("#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO")
_LABEL = "label "
"""Before an INFO key, it names a column of the alleles."""
_BCF_BATCH = 10_000
_JOINED_BATCHES = 64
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
    contig: int
    position: int
    ref: str
    alt: str


@dataclass(frozen=True)
class Variants(LabelledRows):
    """The usable alleles of a file, in its order."""

    contig: Ints
    features: Columns
    """`name`, `position`, `ref` and `alt`."""
    left_out: list[BadRow]
    splits: Array | None = None


def read_variants(
    text: TextFile, genome: GenomeReader, contigs: Contigs, notes: Notes, options: RowOptions
) -> Variants:
    """Reads a VCF, a BCF or a table. `contigs` are the genome's, with any aliases."""
    path = text.path
    if _is_table(text, contigs, options):
        table = variant_table.read_table(text, contigs, options, notes)
        columns, left_out = _usable(path, [table.alleles()], genome, contigs, notes, options, True)
        rows, left_out = columns.pop("row").tolist(), left_out + table.bad.rows
        cells = ((name, "\n".join(table.labels[name]).split("\n")) for name in table.labels)
        labels = {name: ["\n".join(map(each.__getitem__, rows))] for name, each in cells}
        may_group = table.may_group_with_points
    else:
        if options.one_based is False:
            raise InputError(f"--no-one-based does not apply to {path}: a VCF counts from 1.")
        alleles = _alleles(text, InfoLabels(path, options.label_column))
        columns, left_out = _usable(path, alleles, genome, contigs, notes, options, False)
        labels = {
            key: ["\n".join(columns.pop(_LABEL + key).tolist())] for key in options.label_column
        }
        may_group = False
    line, contig, splits = columns["line"], columns["contig"], columns.get("split")
    features = {name: columns[name] for name in ("name", "position", "ref", "alt")}
    variants = Variants(path, line, contig, features, sorted(left_out), splits)
    return replace(variants, labels=labels, may_group_with_points=may_group)


def _is_table(file: TextFile, contigs: Contigs, options: RowOptions) -> bool:
    """Whether --columns or a header gives the columns, in place of a VCF's own order."""
    lines = [] if _is_bcf(file) else next(file.lines(cells_needed=len(_COLUMNS)), (0, []))[1]
    if not lines or lines[0].lstrip('"').startswith("##fileformat"):
        if others := options.given.keys() - {"split"}:
            raise InputError(f"--columns {min(others)}= does not apply to a VCF. Leave it out.")
        return False
    is_header = variant_table.VariantFormat(contigs, options.given).is_header
    for line in islice((line for line in lines if not line.lstrip('"').startswith("##")), 20):
        if is_header(cells := split_alone(line[:10_000])):
            names = tuple(cell.upper() for cell in cells[: len(_COLUMNS)] if cell != ".")
            if len(names) < 5 or names != _COLUMNS[: len(names)]:
                return True
    return any(column != NONE for column in options.given.values())


def _usable(
    path: str,
    batches: Iterable[Columns],
    genome: GenomeReader,
    contigs: Contigs,
    notes: Notes,
    options: RowOptions,
    is_table: bool,
) -> tuple[Columns, list[BadRow]]:
    """Checks alleles against the genome. Returns those that give a record, and the others."""
    bad = BadRows(path, options.skip_bad_rows)
    found: dict[str, int] = {}
    parts: list[Columns] = []
    unusable: list[BadRow] = []
    for alleles in batches:
        alleles["contig"] = contigs.numbers(alleles["chrom"])
        is_kept = _are_sound(alleles, genome.genome)
        lacking: dict[int, str] = {}
        for name in alleles if not options.keep_missing else ():
            if name.startswith(_LABEL):
                rows_without = np.flatnonzero(~are_present(alleles[name].tolist())).tolist()
                lacking |= dict.fromkeys(rows_without, name.removeprefix(_LABEL))
        is_kept[list(lacking)] = False
        doubtful = np.flatnonzero(~is_kept)
        rows = zip(*(alleles[name][doubtful].tolist() for name in _Allele._fields), strict=True)
        for at, allele in zip(doubtful.tolist(), map(_Allele._make, rows), strict=True):
            line, chrom, _, position, ref, alt = allele
            where = (line, chrom, str(position), str(position + len(ref)))
            if kind := _without_sequence(ref, alt):  # it gives no record, whatever its contig
                unusable.append(BadRow(*where, kind, ""))
            elif fault := _fault(allele, genome):
                bad.add(BadRow(*where, *fault))
            elif at in lacking:
                bad.add(BadRow(*where, EMPTY_LABEL, f"its INFO has no value for {lacking[at]}"))
            else:
                is_kept[at] = True
        if is_kept.any():
            parts.append(kept := take(alleles, np.flatnonzero(is_kept)))
            found.update(zip(kept.pop("chrom").tolist(), kept["contig"].tolist(), strict=True))
    total = sum(len(part["line"]) for part in parts) + bad.count
    bad.settle(total, notes, _hint(bad, total, contigs, is_table, options))
    if not parts:
        raise InputError(f"{path} has no variant whose ALT is plain bases.")
    contigs.tell_of_spellings(path, found, notes)
    if unusable:
        notes.tell(f"{path}: left out {counted(len(unusable), 'ALT allele')} with no sequence.")
    return concatenate(parts), bad.rows + unusable


def _are_sound(alleles: Columns, genome: Genome) -> Bools:
    """Returns which alleles are plain bases, with the FASTA's REF. `_fault` judges the others."""
    contig, position, ref = alleles["contig"], alleles["position"], alleles["ref"]
    sizes = np.strings.str_len(ref)
    is_sound = (
        (contig >= 0) & (position >= 0) & (position <= genome.contigs.lengths[contig] - sizes)
    )
    for bases in (ref, alleles["alt"]):
        is_sound &= (bases != "") & (np.strings.strip(bases, "ACGT") == "")
    if is_sound.any():
        starts, sizes = (genome.contigs.offsets[contig] + position)[is_sound], sizes[is_sound]
        stated = np.frombuffer("".join(ref[is_sound].tolist()).encode(), np.uint8)
        differs = np.frombuffer(genome.letters(starts, starts + sizes).upper(), np.uint8) != stated
        is_sound[is_sound] = ~np.logical_or.reduceat(differs, sizes.cumsum() - sizes)
    return np.asarray(is_sound)


def _alleles(file: TextFile, info: InfoLabels) -> Iterator[Columns]:
    """Yields batches of alleles. All are counted before the first, since checking them is dear."""
    batches, count, types = [], 0, _TYPES | {_LABEL + key: TEXT for key in info.keys}
    for first, lines in _lines(file, bool(info.keys)):
        alleles: list[tuple[Any, ...]] = []
        for number, line in enumerate(lines, first):
            if not info.keys and (plain := _PLAIN_ROW.match(line)):
                chrom, position, name, ref, alt = plain.groups()
                alleles.append((number, chrom, name, int(position) - 1, ref, alt))
            elif line.lstrip('"').startswith("#"):
                _check_header(line, file.path, number)
                info.take_header(line)
            elif line.strip():
                *site, ref, joined = _site(line, file.path, number)
                alts = joined.upper().split(",")
                labels = info.of(line, number, len(alts)) if info.keys else []
                alleles += [(*site, ref.upper(), *own) for own in zip(alts, *labels, strict=True)]
        if (count := count + len(alleles)) > limits.WINDOWS:
            raise InputError(
                f"{file.path} has more alleles than the limit of {limits.WINDOWS:,} windows in "
                "one dataset. Divide it, and build a dataset from each part."
            )
        if alleles:
            columns = zip(types.items(), zip(*alleles, strict=True), strict=True)
            batches.append({name: np.array(cells, dtype) for (name, dtype), cells in columns})
    info.check_all_were_seen()
    batches.reverse()
    while batches:
        yield concatenate([batches.pop() for _ in range(min(len(batches), _JOINED_BATCHES))])


def _is_bcf(file: TextFile) -> bool:
    return next(file.unpacked(), b"").startswith(b"BCF\2")


def _lines(file: TextFile, with_info: bool) -> Iterator[tuple[int, list[str]]]:
    if _is_bcf(file):
        return _bcf_lines(file.path, with_info)
    file.check_size(limits.WINDOWS)
    return file.lines(cells_needed=len(_COLUMNS) if with_info else 5)


def _bcf_lines(path: str, with_info: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields batches of a BCF's records, as the first five columns of VCF lines, or with INFO."""
    imports.require("vcf", "A BCF")
    import pysam

    first, lines, verbosity = 1, [], pysam.set_verbosity(0)
    try:
        with storage.local_copy(path) as local, pysam.VariantFile(local, drop_samples=True) as file:
            yield 0, str(file.header).splitlines() if with_info else []
            for record in file:
                if with_info:
                    lines.append(str(record).rstrip("\n"))
                else:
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
    """Refuses a file that claims to be a VCF, but has its alleles in other columns."""
    names = [name.strip('#"').upper() for name in line.split(None, 12)[:12]]
    is_header = names[0].startswith("CHR") and {"REF", "ALT"} <= set(names)
    if is_header and names[3:5] != ["REF", "ALT"]:
        raise InputError(
            f"{path}, line {number}: the header has {some(names[:5])}, but a VCF's first columns "
            "are CHROM, POS, ID, REF and ALT. Put the columns in that order."
        )


def _site(line: str, path: str, number: int) -> tuple[int, str, str, int, str, str]:
    """Returns a cell for each of `_TYPES`, but with all the line's ALTs and their commas."""
    if plain := _PLAIN_ROW.match(line):
        return number, plain[1], plain[3], int(plain[2]) - 1, plain[4], plain[5]
    cells = split_alone(line, "\t ", cells_needed=5)[:5]
    if len(cells) == 5 and all(cells):
        chrom, written, name, ref, alts = cells
        if (position := whole_or_none(written)) is not None and position >= 0:
            return number, chrom, name, position - 1, ref, alts
    raise InputError(
        f"{path}, line {number}: {quote(line)} is not a VCF row. "
        "Its first columns must be CHROM, a whole POS, ID, REF and ALT. For any other table, name "
        "the columns in a header, or as in --columns chrom=1,pos=2,ref=3,alt=4."
    )


def _without_sequence(ref: str, alt: str) -> str:
    """Returns the kind of a proper ALT that gives no sequence, or nothing."""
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


def _fault(allele: _Allele, genome: GenomeReader) -> tuple[str, str] | None:
    """Returns the reason and the detail, if an allele cannot be used."""
    contigs, (_, chrom, contig, position, ref, alt) = genome.genome.contigs, allele
    if not _BASES.fullmatch(alt):
        return _NOT_BASES, f"its ALT, {quote(alt, 20)}, is not bases"
    if contig < 0:
        return UNKNOWN, f"the FASTA has no contig {quote(chrom)}"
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


def _hint(bad: BadRows, total: int, contigs: Contigs, is_table: bool, options: RowOptions) -> str:
    reasons = [row.reason for row in bad.rows]
    if reasons and 2 * reasons.count(UNKNOWN) > len(reasons):
        return contigs.hint()
    if reasons and reasons.count(_SWAPPED) > 0.8 * len(reasons):
        return "ALT matches the FASTA instead, so the two may be swapped: see bcftools norm -c s."
    if reasons and 2 * reasons.count(_NOT_BASES) > len(reasons):
        if is_table:
            return "Write alleles as a VCF does, with the base before an insertion or a deletion."
        return "A VCF's first columns are CHROM, POS, ID, REF and ALT, in that order."
    if 2 * reasons.count(EMPTY_LABEL) > len(reasons):
        return OR_MASK
    if bad.count <= max(1, _MANY * total):
        return ""
    if not is_table:
        return "With so many mismatches, the VCF may be for another assembly."
    other = "1, leave out" if options.one_based is False else "0, add"
    return (
        "With so many mismatches, the table may be for another assembly. If its positions count "
        f"from {other} --no-one-based."
    )
