"""Reads the genes or the transcripts of a GTF or GFF3 file, and filters them by attribute."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Literal, TypeAlias

from genobeam.core.notes import Notes
from genobeam.core.spans import Spans
from genobeam.errors import InputError, counted, quote, some, suggest
from genobeam.inputs import gff
from genobeam.inputs.bad_rows import BadRow, BadRows
from genobeam.inputs.bed_chunk import PAST_END, UNKNOWN
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.gene_models import Model, assemble, without_loose_parts
from genobeam.inputs.other_formats import is_annotation
from genobeam.inputs.text import TextFile

Level: TypeAlias = Literal["gene", "transcript"]

_NAME_KEYS = {
    "gene": ("gene_name", "gene", "gene_symbol", "Name"),
    "transcript": ("transcript_name", "transcript_symbol", "Name"),
}
_SYNONYMS = (("gene_type", "gene_biotype"), ("transcript_type", "transcript_biotype"))
"""GENCODE's word, and that of Ensembl and NCBI. Ensembl's GFF3 says `biotype` for both."""
_SAMPLED = 2000


class NoSharedContig(InputError):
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
    model: Model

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
        """Those of all its transcripts, merged, as positions on its contig."""
        return self.model.exons()


@dataclass(frozen=True)
class Annotation:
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
    skip_bad: bool = False,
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
    if not is_annotation(file):
        raise InputError(f"{path} is not a GTF or GFF3 file, with nine columns and tabs between.")
    file.check_size()
    lines = list(gff.read_lines(file, bad))
    circular = {each.chrom for each in lines if "Is_circular=true" in each.attributes}
    lines, loose = without_loose_parts(lines)
    if loose:
        notes.warn(
            f"{path}, line {loose[0].line}: left out a CDS or UTR that has no Parent, and so "
            f"belongs to none of the file's genes ({len(loose):,} in all)."
        )
    models = assemble(lines, bad)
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


def attribute_values(models: Sequence[Model], key: str, path: str, notes: Notes) -> list[list[str]]:
    """Each model's values of an attribute, which the file must have under this or another name."""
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
    models: list[Model], condition: str, level: Level, path: str, notes: Notes
) -> list[bool]:
    """Whether each model meets a condition. A value that none has is taken for a slip."""
    key, _, listed = condition.partition("=")
    key, is_negated = key.removesuffix("!").strip(), key.endswith("!")
    wanted = {value.strip().strip('"') for value in listed.split(",")}
    found = [  # some GTFs list values within one pair of quotes, as in "basic,CCDS"
        [item for value in values for item in re.split(r",(?! )", value)]
        for values in attribute_values(models, key, path, notes)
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


def _level_hint(models: Sequence[Model], key: str) -> str:
    transcripts = (one for model in models[:_SAMPLED] for one in model.transcripts)
    if any(set(one.values(key)) - set(one.gene.values(key)) for one in transcripts if one.gene):
        return f" Transcripts have their own {key}; for these, use --level transcript."
    return ""


def _on_genome(
    models: list[Model], contigs: Contigs, bad: BadRows, notes: Notes, ignore_unknown: bool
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
            f"{path} uses {counted(len(repeated), 'id')} on several contigs or strands "
            f"({some(repeated, 3)}). Each place counts as a {level} of its own."
        )
    if scattered := [gene.id for gene in genes if gene.has_copies or gene.model.is_scattered]:
        notes.warn(
            f"{path} has {counted(len(scattered), level)} in pieces that lie apart "
            f"({some(scattered, 3)}). Each is taken to reach from its first piece to its last."
        )
