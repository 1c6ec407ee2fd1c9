"""Reads the genes or the transcripts of a GTF or GFF3 file, and their exons."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Literal, TypeAlias
from urllib.parse import unquote

from genobeam.errors import InputError, Notes, counted, quote, some, suggest
from genobeam.inputs import gff
from genobeam.inputs.bad_rows import PAST_END, UNKNOWN, BadRow, BadRows
from genobeam.inputs.bed import table_kind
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
class GeneModel:
    """A gene or a transcript. Where it has no line of its own, it spans what belongs to it."""

    id: str
    chrom: str
    strand: str
    line: int
    attributes: str
    start: int
    end: int
    gene: "GeneModel | None" = None
    """Of a transcript."""
    has_line: bool = False
    is_scattered: bool = False
    """It has several lines of its own, at different places."""
    transcripts: list["GeneModel"] = field(default_factory=list)
    parts: list[Lines] = field(default_factory=list)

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
        start, end = min(lines.starts), max(lines.ends)
        if is_own:
            self.has_line = True
            self.is_scattered |= {*lines.starts, *lines.ends} != {self.start, self.end}
        if is_own or not self.has_line:
            self.start, self.end = min(self.start, start), max(self.end, end)
            self.line = min(self.line, lines.line)


class NoSharedContig(InputError):
    """An annotation names none of the genome's contigs."""

    contigs = ""
    """Some of those that the annotation has."""


@dataclass(frozen=True, slots=True)
class Gene:
    """A gene or a transcript. Its coordinates count from 0, and its end is excluded."""

    id: str
    contig: int
    start: int
    end: int
    strand: str
    """`+`, `-`, or `.` where the file does not know it."""
    line: int
    model: GeneModel

    @property
    def name(self) -> str:
        """Its symbol, such as TP53, or else its id."""
        keys = _NAME_KEYS["transcript" if self.model.gene else "gene"]
        return next((value for key in keys for value in self.model.values(key)), self.id)

    @property
    def has_copies(self) -> bool:
        """Whether its transcripts lie apart, and no line says that they are one gene.

        UCSC's files have no gene lines, and give all copies of a gene the same id.
        """
        transcripts = self.model.transcripts
        if self.model.has_line or len(transcripts) < 2:
            return False
        return len(Spans.union([t.start for t in transcripts], [t.end for t in transcripts])) > 1

    def exons(self) -> Spans:
        """Returns the exons of all its transcripts, merged, as positions on its contig."""
        return self.model.exons()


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
    ignore_unknown: bool = False,
    fault: Callable[[Gene], tuple[str, str] | None] = lambda gene: None,
) -> Annotation:
    """Reads an annotation.

    Args:
        file: A GTF or GFF3 file.
        contigs: Those of the genome.
        notes: Hears how the file was read.
        level: Whether to give its genes or its transcripts.
        where: Conditions such as `gene_type=protein_coding,lncRNA` or `tag!=basic`. All must hold.
        skip_bad: Set unusable lines aside, instead of refusing the file.
        ignore_unknown: A gene on a contig that the genome lacks is passed over, and is not bad.
        fault: Gives a short reason and a full one if the caller cannot use a gene, which is bad.
    """
    path, bad = file.path, BadRows(file.path, skip_bad)
    if table_kind(file).format != "genes":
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
    models = _assemble(lines, bad)
    if level == "transcript":
        models = [transcript for gene in models for transcript in gene.transcripts]
        models.sort(key=lambda transcript: transcript.line)
    if not models:
        bad.settle(bad.count, notes)
        raise InputError(
            f"{path} has no {level}s. A GTF names them with {level}_id, and a GFF3 with ID and "
            "Parent. To make a row of every line, give --intervals the flags "
            "--columns chrom=1,start=4,end=5,strand=7."
        )
    notes.record(path, format="GTF or GFF3, with starts from 1", rows=counted(len(models), level))
    if where:
        passes = zip(*(_passing(models, each, level, path, notes) for each in where), strict=True)
        if not (models := list(compress(models, map(all, passes)))):
            raise InputError(f"{path}: no {level} passes --where {' and '.join(where)}.")
    total = len(models) + bad.count
    genes = []
    for gene in _on_genome(models, contigs, bad, notes, ignore_unknown):
        if problem := fault(gene):
            bad.add(BadRow(gene.line, gene.model.chrom, str(gene.start), str(gene.end), *problem))
        else:
            genes.append(gene)
    is_elsewhere = any(row.reason == PAST_END for row in bad.rows)
    hint = contigs.hint() if any(row.reason == UNKNOWN for row in bad.rows) else ""
    bad.settle(total, notes, "It may be for another assembly." if is_elsewhere else hint)
    _warn_of_shared_ids(genes, level, path, notes)
    found = (contigs.find(name) for name in sorted(circular))
    return Annotation(genes, sorted(bad.rows + loose), [at for at in found if at is not None])


def _attribute_values(
    models: Sequence[GeneModel], key: str, path: str, notes: Notes
) -> list[list[str]]:
    """Returns each model's values of an attribute, which the file may have by another name."""
    for name in [key, *(n for names in _SYNONYMS if key in names for n in names if n != key)]:
        if any(found := [model.values(name) for model in models]):
            if name != key:
                notes.tell(f"{path}: read {name} for {key}.")
            return found
    is_transcript = models[0].gene is not None
    if key in _SYNONYMS[0] or (key in _SYNONYMS[1] and is_transcript):
        owners = [(model.gene or model) if key in _SYNONYMS[0] else model for model in models]
        if any(found := [owner.values("biotype") for owner in owners]):
            notes.tell(f"{path}: read biotype for {key}.")
            return found
    sample = models[:: 1 + len(models) // _SAMPLED]
    known = sorted({name for model in sample for name in gff.keys(model.attributes)})
    raise InputError(
        f"{path}: no {'transcript' if is_transcript else 'gene'} has the attribute {quote(key)}."
        f"{suggest(key, known)} They have {some(known, 15)}.{_level_hint(models, key)}"
    )


def _passing(
    models: list[GeneModel], condition: str, level: Level, path: str, notes: Notes
) -> list[bool]:
    """Whether each model meets a condition. A value that none has is taken for a slip."""
    key, _, listed = condition.partition("=")
    key, is_negated = key.removesuffix("!").strip(), key.endswith("!")
    wanted = {value.strip().strip('"') for value in listed.split(",")}
    found = [  # some GTFs list values within one pair of quotes, as in "basic,CCDS"
        [item for value in values for item in re.split(r",(?! )", value)]
        for values in _attribute_values(models, key, path, notes)
    ]
    present = Counter(value for values in found for value in values)
    if lacking := sorted(wanted - present.keys()):
        commonest = [value for value, _ in present.most_common()]
        raise InputError(
            f"{path}: no {level} has {key} {quote(lacking[0])}, so correct it in --where or leave "
            f"it out.{suggest(lacking[0], commonest[:_SAMPLED])}{_level_hint(models, key)} "
            f"The values are {some(commonest, 8)}."
        )
    passes = [wanted.isdisjoint(values) == is_negated for values in found]
    notes.record(path, **{f"with {condition}": counted(sum(passes), level)})
    return passes


def _level_hint(models: Sequence[GeneModel], key: str) -> str:
    transcripts = (one for model in models[:_SAMPLED] for one in model.transcripts)
    if any(set(one.values(key)) - set(one.gene.values(key)) for one in transcripts if one.gene):
        return f" Transcripts have their own {key}; for these, use --level transcript."
    return ""


def _on_genome(
    models: list[GeneModel], contigs: Contigs, bad: BadRows, notes: Notes, ignore_unknown: bool
) -> list[Gene]:
    numbers = {name: contigs.find(name) for name in dict.fromkeys(m.chrom for m in models)}
    known = {name: number for name, number in numbers.items() if number is not None}
    if not known:
        error = NoSharedContig(
            f"{bad.path} shares no contig with the FASTA: it has {some(list(numbers))}. "
            f"{contigs.hint()}"
        )
        error.contigs = some(list(numbers))
        raise error
    contigs.tell_of_spellings(bad.path, known, notes)
    genes, ignored, lengths = [], 0, contigs.lengths.tolist()
    for model in models:
        contig, place = numbers[model.chrom], (model.chrom, str(model.start), str(model.end))
        if contig is None and ignore_unknown:
            ignored += 1
        elif contig is None:
            detail = f"the FASTA has no contig {quote(model.chrom)}"
            bad.add(BadRow(model.line, *place, UNKNOWN, detail))
        elif model.start >= lengths[contig]:
            detail = f"{model.id} is past the end of {model.chrom}, {lengths[contig]}"
            bad.add(BadRow(model.line, *place, PAST_END, detail))
        else:
            strand = model.strand if model.strand in ("+", "-") else "."
            genes.append(Gene(model.id, contig, model.start, model.end, strand, model.line, model))
    if ignored:
        notes.tell(f"{bad.path}: ignored {counted(ignored, 'gene')} on contigs the FASTA lacks.")
    return genes


def _warn_of_shared_ids(genes: list[Gene], level: Level, path: str, notes: Notes) -> None:
    if repeated := [name for name, n in Counter(gene.id for gene in genes).items() if n > 1]:
        notes.warn(
            "repeated-gene-ids",
            f"{path} uses {counted(len(repeated), 'id')} on several contigs or strands "
            f"({some(repeated, 3)}). Each place counts as a {level} of its own.",
        )
    if scattered := [gene.id for gene in genes if gene.has_copies or gene.model.is_scattered]:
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
        BadRow(
            lines.line, lines.chrom, str(min(lines.starts)), str(max(lines.ends)), "no Parent", ""
        )
        for lines in parts
    ]
    left_out = {row.line for row in loose}
    return [lines for lines in all_lines if lines.line not in left_out], loose


def _assemble(all_lines: Iterable[Lines], bad: BadRows) -> list[GeneModel]:
    """Returns the genes, in the order of the file. An id on two contigs gives two genes."""
    gtf: list[Lines] = []
    gff3: list[Lines] = []
    for lines in all_lines:
        (gff3 if lines.is_gff3 else gtf).append(lines)
    placed = [*_place_gtf(gtf, bad), *_place_gff3(gff3, bad)]
    placed.sort(key=lambda item: min(item[0].kind, Kind.EXON))
    genes: dict[tuple[str, str, str], GeneModel] = {}
    with_line: dict[tuple[str, str], GeneModel] = {}
    transcripts: dict[tuple[GeneModel, str], GeneModel] = {}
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


def _model(name: str, lines: Lines, gene: GeneModel | None = None) -> GeneModel:
    if lines.is_gff3:  # Ensembl and NCBI put a prefix before the id that their GTF gives
        prefix = _NCBI_PREFIX if "gbkey=" in lines.attributes else _ENSEMBL_PREFIX
        name = prefix.sub("", unquote(name))
    place = lines.starts[0], lines.ends[0]
    return GeneModel(name, lines.chrom, lines.strand, lines.line, lines.attributes, *place, gene)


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
