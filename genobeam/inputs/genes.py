"""Reads the genes or the transcripts of a GTF or GFF3 file, and their exons."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Literal, TypeAlias
from urllib.parse import unquote

from genobeam.errors import InputError, Notes, counted, quote, some, suggest
from genobeam.inputs import gff
from genobeam.inputs.bad_rows import NO_STRAND, PAST_END, UNKNOWN, BadRow, BadRows
from genobeam.inputs.bed_layout import ENDS, OF_GENES, Anchor
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.gff import Kind, Lines
from genobeam.inputs.text import TextFile
from genobeam.intervals import Spans

Level: TypeAlias = Literal["gene", "transcript"]

_NAME_KEYS = {
    "gene": ("gene_name", "gene", "gene_symbol", "Name"),
    "transcript": ("transcript_name", "transcript_symbol", "Name"),
}
_SYNONYMS = (("gene_type", "gene_biotype"), ("transcript_type", "transcript_biotype"))
"""GENCODE's word, and that of Ensembl and NCBI. Ensembl's GFF3 says `biotype` for both."""
_SAMPLED = 2000
_PARTS = (Kind.EXON, Kind.EXON_PART)
_ENSEMBL_PREFIX = re.compile(r"^(gene|transcript):", re.IGNORECASE)
_NCBI_PREFIX = re.compile(r"^(gene|rna)-")
_MOST_GENERATIONS = 8

_Placed = tuple[Lines, str, str]
"""Lines, and the ids of their gene and their transcript. The transcript's may be empty."""


@dataclass(slots=True, eq=False)
class Gene:
    """A gene or a transcript. Where it has no line of its own, it spans what belongs to it."""

    id: str
    chrom: str
    strand: str
    """`+`, `-`, or `.` where the file does not know it."""
    line: int
    attributes: str
    start: int
    end: int
    gene: "Gene | None" = None
    """Of a transcript."""
    contig: int = -1
    has_line: bool = False
    is_scattered: bool = False
    """It has several lines of its own, at different places."""
    transcripts: list["Gene"] = field(default_factory=list)
    parts: list[Lines] = field(default_factory=list)

    @property
    def name(self) -> str:
        """Its symbol, such as TP53, or else its id."""
        keys = _NAME_KEYS["transcript" if self.gene else "gene"]
        return next((value for key in keys for value in self.values(key)), self.id)

    @property
    def has_copies(self) -> bool:
        """Whether its transcripts lie apart with no gene line, as UCSC's copies of a gene do."""
        if self.has_line or len(copies := self.transcripts) < 2:
            return False
        return len(Spans.union([copy.start for copy in copies], [copy.end for copy in copies])) > 1

    def values(self, key: str) -> list[str]:
        """Returns an attribute's values.

        A transcript inherits from its gene, and a gene with no line of its own has the attributes
        of its transcripts.
        """
        if self.transcripts and not self.has_line:
            texts = [transcript.attributes for transcript in self.transcripts]
            return [value for text in texts for value in gff.values(text, key)]
        found = gff.values(self.attributes, key)
        if not found and self.gene and self.gene.has_line:
            return self.gene.values(key)
        return found

    def exons(self) -> Spans:
        """Returns the merged exons. Without any, coding parts and UTRs serve, or else all of it."""
        pieces = list(self._pieces())
        starts = [start for starts, _ in pieces for start in starts]
        return Spans.union(starts, [end for _, ends in pieces for end in ends])

    def _pieces(self) -> Iterator[tuple[list[int], list[int]]]:
        exons = [lines for lines in self.parts if lines.kind == Kind.EXON]
        for lines in exons or self.parts:
            yield lines.starts, lines.ends
        for transcript in self.transcripts:
            yield from transcript._pieces()
        if not (self.parts or self.transcripts):
            yield [self.start], [self.end]

    def add(self, lines: Lines, is_own: bool) -> None:
        """Takes in lines of its own, which come first, or lines of what belongs to it."""
        if is_own:
            self.has_line = True
            self.is_scattered |= {*lines.starts, *lines.ends} != {self.start, self.end}
        if is_own or not self.has_line:
            self.start, self.end = min(self.start, *lines.starts), max(self.end, *lines.ends)
            self.line = min(self.line, lines.line)


class NoSharedContig(InputError):
    """An annotation names none of the genome's contigs."""

    contigs = ""
    """Some of those that the annotation has."""


@dataclass(frozen=True)
class Annotation:
    """The genes or transcripts that were read from a file."""

    genes: list[Gene]
    """In the order of the file."""
    bad: list[BadRow]
    circular: list[int]
    """The contigs that the file calls circular. A gene across the origin ends past the contig."""


def read_genes(
    file: TextFile,
    contigs: Contigs,
    notes: Notes,
    level: Level = "gene",
    where: Sequence[str] = (),
    skip_bad: bool | None = False,
    anchor: Anchor | None = None,
    ignore_unknown: bool = False,
) -> Annotation:
    """Reads the genes or the transcripts of a GTF or GFF3 file.

    `where` has conditions such as `gene_type=protein_coding,lncRNA`, which must all hold. With an
    `anchor`, a gene on which the file gives no such place is a bad row. So is one on a contig that
    the genome lacks, unless `ignore_unknown`.
    """
    path, bad = file.path, BadRows(file.path, skip_bad)
    if file.kind.format != "genes":
        raise InputError(f"{path} is not a GTF or GFF3 file, with nine columns and tabs between.")
    file.check_size()
    lines = list(gff.read_lines(file, bad))
    circular = {each.chrom for each in lines if "Is_circular=true" in each.attributes}
    lines, loose = _without_loose_parts(lines)
    if loose:
        notes.warn(
            "orphan-gene-parts",
            f"{path}, line {loose[0].line}: left out a CDS or UTR that has no Parent, and so "
            f"belongs to none of the file's genes ({len(loose):,} in all).",
        )
    genes = _assemble(lines, bad)
    if level == "transcript":
        genes = [transcript for gene in genes for transcript in gene.transcripts]
        genes.sort(key=lambda transcript: transcript.line)
    if not genes:
        bad.settle(bad.count, notes)
        raise InputError(
            f"{path} has no {level}s. A GTF names them with {level}_id, and a GFF3 with ID and "
            "Parent. To make a row of every line, give --intervals the flags "
            "--columns chrom=1,start=4,end=5,strand=7."
        )
    notes.record(path, format="GTF or GFF3, with starts from 1", rows=counted(len(genes), level))
    if where:
        passes = zip(*(_passing(genes, each, level, path, notes) for each in where), strict=True)
        if not (genes := list(compress(genes, map(all, passes)))):
            raise InputError(f"{path}: no {level} passes --where {' and '.join(where)}.")
    total = len(genes) + bad.count
    genes = _usable(genes, contigs, bad, notes, anchor, ignore_unknown)
    bad.settle(total, notes, bad.assembly_hint(contigs))
    _warn_of_shared_ids(genes, level, path, notes)
    found = (contigs.find(name) for name in sorted(circular))
    return Annotation(genes, sorted(bad.rows + loose), [at for at in found if at is not None])


def _attribute_values(genes: Sequence[Gene], key: str, path: str, notes: Notes) -> list[list[str]]:
    """Returns each gene's values of an attribute, which the file may have by another name."""
    for name in [key, *(n for names in _SYNONYMS if key in names for n in names if n != key)]:
        if any(found := [gene.values(name) for gene in genes]):
            if name != key:
                notes.tell(f"{path}: read {name} for {key}.")
            return found
    is_transcript = genes[0].gene is not None
    if key in _SYNONYMS[0] or (key in _SYNONYMS[1] and is_transcript):
        owners = [(gene.gene or gene) if key in _SYNONYMS[0] else gene for gene in genes]
        if any(found := [owner.values("biotype") for owner in owners]):
            notes.tell(f"{path}: read biotype for {key}.")
            return found
    sample = genes[:: 1 + len(genes) // _SAMPLED]
    known = sorted({name for gene in sample for name in gff.keys(gene.attributes)})
    raise InputError(
        f"{path}: no {'transcript' if is_transcript else 'gene'} has the attribute {quote(key)}."
        f"{suggest(key, known)} They have {some(known, 15)}.{_level_hint(genes, key)}"
    )


def _passing(
    genes: list[Gene], condition: str, level: Level, path: str, notes: Notes
) -> list[bool]:
    """Whether each gene meets a condition. A value that none has is taken for a slip."""
    key, _, listed = condition.partition("=")
    key, is_negated = key.removesuffix("!").strip(), key.endswith("!")
    wanted = {value.strip().strip('"') for value in listed.split(",")}
    found = [  # some GTFs list values within one pair of quotes, as in "basic,CCDS"
        [item for value in values for item in re.split(r",(?! )", value)]
        for values in _attribute_values(genes, key, path, notes)
    ]
    present = Counter(value for values in found for value in values)
    if lacking := sorted(wanted - present.keys()):
        commonest = [value for value, _ in present.most_common()]
        raise InputError(
            f"{path}: no {level} has {key} {quote(lacking[0])}, so correct it in --where or leave "
            f"it out.{suggest(lacking[0], commonest[:_SAMPLED])}{_level_hint(genes, key)} "
            f"The values are {some(commonest, 8)}."
        )
    passes = [wanted.isdisjoint(values) == is_negated for values in found]
    notes.record(path, **{f"with {condition}": counted(sum(passes), level)})
    return passes


def _level_hint(genes: Sequence[Gene], key: str) -> str:
    transcripts = (one for gene in genes[:_SAMPLED] for one in gene.transcripts)
    if any(set(one.values(key)) - set(one.gene.values(key)) for one in transcripts if one.gene):
        return f" Transcripts have their own {key}; for these, use --level transcript."
    return ""


def _usable(
    genes: list[Gene],
    contigs: Contigs,
    bad: BadRows,
    notes: Notes,
    anchor: Anchor | None,
    ignore_unknown: bool,
) -> list[Gene]:
    """Finds each gene's contig, and returns those that have a place on it."""
    names = list(dict.fromkeys(gene.chrom for gene in genes))
    known = {name: at for name in names if (at := contigs.find(name)) is not None}
    if not known:
        problem = f"{bad.path} shares no contig with the FASTA: it has {some(names)}."
        error = NoSharedContig(f"{problem} {contigs.hint()}")
        error.contigs = some(names)
        raise error
    contigs.tell_of_spellings(bad.path, known, notes)
    if ignore_unknown and (ignored := sum(gene.chrom not in known for gene in genes)):
        notes.tell(f"{bad.path}: ignored {counted(ignored, 'gene')} on contigs the FASTA lacks.")
        genes = [gene for gene in genes if gene.chrom in known]
    usable, lengths = [], contigs.lengths.tolist()
    for gene in genes:
        gene.contig = known.get(gene.chrom, -1)
        if fault := _fault(gene, lengths[gene.contig], anchor):
            bad.add(BadRow(gene.line, gene.chrom, str(gene.start), str(gene.end), *fault))
        else:
            usable.append(gene)
    return usable


def _fault(gene: Gene, length: int, anchor: Anchor | None) -> tuple[str, str] | None:
    if gene.contig < 0:
        return UNKNOWN, f"the FASTA has no contig {quote(gene.chrom)}"
    if gene.start >= length:
        return PAST_END, f"{gene.id} is past the end of {gene.chrom}, {length}"
    if anchor in OF_GENES and gene.strand == ".":
        return NO_STRAND, f"{gene.id} has no strand, which --anchor {anchor} needs"
    if anchor and gene.is_scattered:
        return "in pieces", f"{gene.id} has several lines of its own, at different places"
    if anchor and anchor not in ENDS and gene.has_copies:
        return "in pieces", f"{gene.id} has transcripts that lie apart; see --level transcript"
    return None


def _warn_of_shared_ids(genes: list[Gene], level: Level, path: str, notes: Notes) -> None:
    if repeated := [name for name, n in Counter(gene.id for gene in genes).items() if n > 1]:
        notes.warn(
            "repeated-gene-ids",
            f"{path} uses {counted(len(repeated), 'id')} on several contigs or strands "
            f"({some(repeated, 3)}). Each place counts as a {level} of its own.",
        )
    if scattered := [gene.id for gene in genes if gene.has_copies or gene.is_scattered]:
        notes.warn(
            "scattered-genes",
            f"{path} has {counted(len(scattered), level)} in pieces that lie apart "
            f"({some(scattered, 3)}). Each is taken to reach from its first piece to its last.",
        )


def _without_loose_parts(all_lines: list[Lines]) -> tuple[list[Lines], list[BadRow]]:
    """Separates the CDS and UTR lines of a GFF3 that have no Parent, unless they are its genes.

    They are, as in Prokka's files, where they outnumber its gene lines and lie within none.
    """
    parts = [e for e in all_lines if e.kind == Kind.EXON_PART and e.is_gff3 and not e.parent]
    genes = [lines for lines in all_lines if _is_gene(lines)] if parts else []
    if len(parts) > len(genes):
        places = defaultdict(list)
        for gene in genes:
            places[gene.chrom, gene.strand].append((min(gene.starts), max(gene.ends)))
        spans = {key: Spans.union(*zip(*found, strict=True)) for key, found in places.items()}
        parts = [
            lines
            for lines in parts
            if (held := spans.get((lines.chrom, lines.strand)))
            and held.within(middle := (lines.starts[0] + lines.ends[0]) // 2, middle + 1)
        ]
    loose = [
        BadRow(part.line, part.chrom, str(min(part.starts)), str(max(part.ends)), "no Parent", "")
        for part in parts
    ]
    left_out = {row.line for row in loose}
    return [lines for lines in all_lines if lines.line not in left_out], loose


def _assemble(all_lines: list[Lines], bad: BadRows) -> list[Gene]:
    """Returns the genes, in the order of the file. An id on two contigs gives two genes."""
    placed = list(_place_gtf([lines for lines in all_lines if not lines.is_gff3], bad))
    placed += _place_gff3([lines for lines in all_lines if lines.is_gff3], bad)
    placed.sort(key=lambda item: min(item[0].kind, Kind.EXON))
    genes: dict[tuple[str, str, str], Gene] = {}
    with_line: dict[tuple[str, str], Gene] = {}
    transcripts: dict[tuple[Gene, str], Gene] = {}
    for lines, gene_id, transcript_id in placed:
        gene = genes.get(key := (lines.chrom, lines.strand, gene_id))
        if gene is None and lines.kind != Kind.GENE:  # a trans-spliced gene is on both strands
            gene = with_line.get((lines.chrom, gene_id))
        if gene is None:
            gene = genes[key] = _new_gene(gene_id, lines)
        gene.add(lines, is_own=lines.kind == Kind.GENE)
        if lines.kind == Kind.GENE:
            with_line[lines.chrom, gene_id] = gene
            continue
        owner = transcripts.get((gene, transcript_id)) if transcript_id else gene
        if owner is None:
            owner = transcripts[gene, transcript_id] = _new_gene(transcript_id, lines, gene)
            gene.transcripts.append(owner)
        if owner is not gene:
            owner.add(lines, is_own=lines.kind == Kind.TRANSCRIPT)
        if lines.kind in _PARTS:
            owner.parts.append(lines)
    return sorted(genes.values(), key=lambda gene: gene.line)


def _new_gene(name: str, lines: Lines, gene: Gene | None = None) -> Gene:
    if lines.is_gff3:  # Ensembl and NCBI put a prefix before the id that their GTF gives
        prefix = _NCBI_PREFIX if "gbkey=" in lines.attributes else _ENSEMBL_PREFIX
        name = prefix.sub("", unquote(name))
    strand = lines.strand if lines.strand in ("+", "-") else "."
    place = lines.starts[0], lines.ends[0]
    return Gene(name, lines.chrom, strand, lines.line, lines.attributes, *place, gene)


def _place_gtf(all_lines: list[Lines], bad: BadRows) -> Iterator[_Placed]:
    for lines in all_lines:
        if lines.kind == Kind.OTHER:
            continue
        if lines.parent:
            yield lines, lines.parent, lines.id
        elif lines.kind in _PARTS or " " in lines.attributes:
            # AUGUSTUS gives a gene or transcript a bare word. Its exons have both ids.
            _set_aside(lines, "gene_id", bad)


def _place_gff3(all_lines: list[Lines], bad: BadRows) -> Iterator[_Placed]:
    with_parts = {
        (lines.chrom, parent)
        for lines in all_lines
        if lines.kind in _PARTS
        for parent in lines.parent.split(",")
    }
    genes = {(lines.chrom, lines.id) for lines in all_lines if _is_gene(lines)}
    transcripts = {}
    for lines in all_lines:
        is_child = (lines.chrom, lines.parent) in genes and lines.kind <= Kind.TRANSCRIPT
        is_orphan = lines.kind == Kind.TRANSCRIPT and not lines.parent
        if lines.id and (is_child or is_orphan or (lines.chrom, lines.id) in with_parts):
            transcripts[lines.chrom, lines.id] = lines

    def gene_of(lines: Lines, name: str) -> str:
        """Finds a transcript's gene. NCBI puts a miRNA's primary transcript between them."""
        for _ in range(_MOST_GENERATIONS):
            if (lines.chrom, name) in genes or (lines.chrom, name) not in transcripts:
                break
            lines = transcripts[lines.chrom, name]
            if not lines.parent:
                return _stated_gene(lines) or name
            name = lines.parent.partition(",")[0]
        return name

    for lines in all_lines:
        if _is_gene(lines):
            if name := lines.id or _stated_gene(lines):
                yield lines._replace(kind=Kind.GENE), name, ""
            else:
                _set_aside(lines, "ID", bad)
        elif lines.kind not in _PARTS:
            if (lines.chrom, lines.id) in transcripts:
                yield lines._replace(kind=Kind.TRANSCRIPT), gene_of(lines, lines.id), lines.id
        elif lines.id and not lines.parent and lines.kind == Kind.EXON_PART:  # as in Prokka's
            yield lines, lines.id, ""
        elif not lines.parent and lines.kind == Kind.EXON:
            _set_aside(lines, "Parent", bad)
        else:
            for parent in filter(None, lines.parent.split(",")):
                if (lines.chrom, parent) in genes:
                    yield lines, parent, ""
                elif (lines.chrom, parent) in transcripts:
                    yield lines, gene_of(lines, parent), parent
                else:
                    yield lines, _stated_gene(lines) or parent, parent


def _is_gene(lines: Lines) -> bool:
    """Whether lines are a gene's. Ensembl's ids overrule its types, which are mixed up."""
    if lines.id.startswith(("gene:", "transcript:")):
        return lines.id.startswith("gene:")
    return lines.kind == Kind.GENE and not (lines.parent and "transcript_id=" in lines.attributes)


def _stated_gene(lines: Lines) -> str:
    """Returns the gene that an attribute names, where no line of the file is that gene."""
    keys = ("gene_id", "geneID", "locus_tag")
    return next((value for key in keys for value in gff.values(lines.attributes, key)), "")


def _set_aside(lines: Lines, key: str, bad: BadRows) -> None:
    more = f" (nor have {len(lines.starts) - 1:,} like it)" if len(lines.starts) > 1 else ""
    place = lines.chrom, str(lines.starts[0]), str(lines.ends[0])
    bad.add(BadRow(lines.line, *place, f"no {key}", f"it has no {key} attribute{more}"))
