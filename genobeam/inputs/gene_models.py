"""Puts the lines of a GTF or GFF3 file together as genes, transcripts and exons."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from urllib.parse import unquote

from genobeam.core.spans import Spans
from genobeam.inputs import gff
from genobeam.inputs.bad_rows import BadRow, BadRows
from genobeam.inputs.gff import Kind, Lines

_PARTS = (Kind.EXON, Kind.EXON_PART)
_ENSEMBL_PREFIX = re.compile(r"^(gene|transcript):", re.IGNORECASE)
_NCBI_PREFIX = re.compile(r"^(gene|rna)-")
_MOST_GENERATIONS = 8

_Placed = tuple[Lines, str, str]
"""Lines, and the ids of their gene and their transcript. The transcript's may be empty."""


@dataclass(slots=True, eq=False)
class Model:
    """A gene or a transcript. Where it has no line of its own, it spans what belongs to it."""

    id: str
    chrom: str
    strand: str
    line: int
    attributes: str
    start: int
    end: int
    gene: "Model | None" = None
    """Of a transcript."""
    has_line: bool = False
    is_scattered: bool = False
    """It has several lines of its own, at different places."""
    transcripts: list["Model"] = field(default_factory=list)
    parts: list[Lines] = field(default_factory=list)

    def values(self, key: str) -> list[str]:
        """Of an attribute. A transcript inherits from its gene, and a gene with no line of its own
        has the attributes of its transcripts."""
        if self.transcripts and not self.has_line:
            texts = [transcript.attributes for transcript in self.transcripts]
            return [value for text in texts for value in gff.values(text, key)]
        found = gff.values(self.attributes, key)
        if not found and self.gene and self.gene.has_line:
            return self.gene.values(key)
        return found

    def exons(self) -> Spans:
        """Merged. Coding parts and UTRs stand in for exons, or else the whole model does."""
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
        start, end = min(lines.starts), max(lines.ends)
        if is_own:
            self.has_line = True
            self.is_scattered |= {*lines.starts, *lines.ends} != {self.start, self.end}
        if is_own or not self.has_line:
            self.start, self.end = min(self.start, start), max(self.end, end)
            self.line = min(self.line, lines.line)


def without_loose_parts(all_lines: list[Lines]) -> tuple[list[Lines], list[BadRow]]:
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
        BadRow(
            lines.line, lines.chrom, str(min(lines.starts)), str(max(lines.ends)), "no Parent", ""
        )
        for lines in parts
    ]
    left_out = {row.line for row in loose}
    return [lines for lines in all_lines if lines.line not in left_out], loose


def assemble(all_lines: Iterable[Lines], bad: BadRows) -> list[Model]:
    """The genes, in the order of the file. An id that is on two contigs gives two genes."""
    gtf: list[Lines] = []
    gff3: list[Lines] = []
    for lines in all_lines:
        (gff3 if lines.is_gff3 else gtf).append(lines)
    placed = [*_place_gtf(gtf, bad), *_place_gff3(gff3, bad)]
    placed.sort(key=lambda item: min(item[0].kind, Kind.EXON))
    genes: dict[tuple[str, str, str], Model] = {}
    with_line: dict[tuple[str, str], Model] = {}
    transcripts: dict[tuple[Model, str], Model] = {}
    for lines, gene_id, transcript_id in placed:
        gene = genes.get(key := (lines.chrom, lines.strand, gene_id))
        if gene is None and lines.kind != Kind.GENE:  # a trans-spliced gene is on both strands
            gene = with_line.get((lines.chrom, gene_id))
        if gene is None:
            gene = genes[key] = _model(gene_id, lines)
        gene.add(lines, is_own=lines.kind == Kind.GENE)
        if lines.kind == Kind.GENE:
            with_line[lines.chrom, gene_id] = gene
            continue
        owner = transcripts.get((gene, transcript_id)) if transcript_id else gene
        if owner is None:
            owner = transcripts[gene, transcript_id] = _model(transcript_id, lines, gene)
            gene.transcripts.append(owner)
        if owner is not gene:
            owner.add(lines, is_own=lines.kind == Kind.TRANSCRIPT)
        if lines.kind in _PARTS:
            owner.parts.append(lines)
    return sorted(genes.values(), key=lambda gene: gene.line)


def _model(name: str, lines: Lines, gene: Model | None = None) -> Model:
    if lines.is_gff3:  # Ensembl and NCBI put a prefix before the id that their GTF gives
        prefix = _NCBI_PREFIX if "gbkey=" in lines.attributes else _ENSEMBL_PREFIX
        name = prefix.sub("", unquote(name))
    place = lines.starts[0], lines.ends[0]
    return Model(name, lines.chrom, lines.strand, lines.line, lines.attributes, *place, gene)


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
        if (lines.id and (is_child or (lines.chrom, lines.id) in with_parts)) or (
            lines.id and lines.kind == Kind.TRANSCRIPT and not lines.parent
        ):
            transcripts[lines.chrom, lines.id] = lines

    def gene_of(lines: Lines, name: str) -> str:
        """Of a transcript. NCBI puts a miRNA under its primary transcript, under the gene."""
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
    """Ensembl has given genes the types of transcripts, and transcripts the type pseudogene."""
    if lines.id.startswith(("gene:", "transcript:")):
        return lines.id.startswith("gene:")
    return lines.kind == Kind.GENE and not (lines.parent and "transcript_id=" in lines.attributes)


def _stated_gene(lines: Lines) -> str:
    """The gene that an attribute names, where no line of the file is that gene."""
    keys = ("gene_id", "geneID", "locus_tag")
    return next((value for key in keys for value in gff.values(lines.attributes, key)), "")


def _set_aside(lines: Lines, key: str, bad: BadRows) -> None:
    more = f" (nor have {len(lines.starts) - 1:,} like it)" if len(lines.starts) > 1 else ""
    place = lines.chrom, str(lines.starts[0]), str(lines.ends[0])
    bad.add(BadRow(lines.line, *place, f"no {key}", f"it has no {key} attribute{more}"))
