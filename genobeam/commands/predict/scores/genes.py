"""The genes whose exons lie in a model's bins."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from genobeam.core.arrays import TEXT, Array, Bools, Ints
from genobeam.core.notes import Notes
from genobeam.core.spans import Spans
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.text import TextFile


@dataclass(frozen=True)
class Genes:
    """In order of their starts on the contigs' common axis."""

    contigs: Contigs
    ids: Array
    names: Array
    strands: Array
    starts: Ints
    ends: Ints
    reach: Ints
    """The furthest end so far."""
    first_exons: Ints
    exon_starts: Ints
    exon_ends: Ints

    @classmethod
    def read(cls, path: str, lengths: dict[str, int], notes: Notes) -> Self:
        """Only those on the contigs that have variants."""
        from genobeam.inputs.genes import read_genes

        contigs, own = Contigs(tuple(lengths), np.array(list(lengths.values()))), Notes()
        genes = read_genes(TextFile(path, notes=notes), contigs, own, ignore_unknown=True).genes
        notes.extend(Notes(warnings=own.warnings, readings=own.readings))
        exons = []
        for gene in genes:
            spans = gene.exons()
            exons.append(contigs.on_axis(np.array(gene.contig), spans.starts, spans.ends))
        order = np.argsort([starts[0] for starts, _ in exons], kind="stable").tolist()
        genes, exons = [genes[at] for at in order], [exons[at] for at in order]
        ends = np.array([ends[-1] for _, ends in exons])
        return cls(
            contigs,
            np.array([gene.id for gene in genes], TEXT),
            np.array([gene.name for gene in genes], TEXT),
            np.array([gene.strand for gene in genes], TEXT),
            np.array([starts[0] for starts, _ in exons]),
            ends,
            np.maximum.accumulate(ends),
            np.cumsum([0, *(len(starts) for starts, _ in exons)]),
            *map(np.concatenate, zip(*exons, strict=True)),
        )

    def exons(self, gene: int) -> Spans:
        own = slice(self.first_exons[gene], self.first_exons[gene + 1])
        return Spans(self.exon_starts[own], self.exon_ends[own])

    def in_bins(self, chrom: str, edges: Ints) -> list[tuple[int, Bools, float]]:
        """Each gene that has an exon between these edges of bins: its number, the bins that touch
        one, and the share of its exons' bases that lie there."""
        contig = np.array(self.contigs.find(chrom))
        starts, ends = self.contigs.on_axis(contig, edges[:-1], edges[1:])
        found = []
        for gene in range(self.reach.searchsorted(starts[0]), self.starts.searchsorted(ends[-1])):
            if self.ends[gene] > starts[0]:
                exons = self.exons(gene)
                if (covered := exons.covered(starts, ends)).any():
                    share = covered.sum() / (exons.ends - exons.starts).sum()
                    found.append((gene, covered > 0, float(share)))
        return found

    def most_within(self, chroms: Array, starts: Ints, ends: Ints) -> int:
        """No one of these stretches touches more genes."""
        names, places = np.unique(chroms, return_inverse=True)
        contig = np.array([self.contigs.find(name) for name in names.tolist()])[places]
        starts, ends = self.contigs.on_axis(contig, starts, ends)
        counts = self.starts.searchsorted(ends) - np.sort(self.ends).searchsorted(starts, "right")
        return int(counts.max())
