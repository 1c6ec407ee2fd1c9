"""The genes whose exons lie in a model's bins."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from genobeam.core.arrays import TEXT, Array, Ints
from genobeam.core.notes import Notes
from genobeam.core.spans import Spans
from genobeam.errors import InputError, some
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
        from genobeam.inputs.genes import NoSharedContig, read_genes

        contigs, own = Contigs(tuple(lengths), np.array(list(lengths.values()))), Notes()
        try:
            genes = read_genes(TextFile(path, notes=notes), contigs, own, ignore_unknown=True).genes
        except NoSharedContig as error:
            raise InputError(
                f"{path} has no gene on a contig that has variants. It has {error.contigs}, and "
                f"the variants are on {some(contigs.names)}."
            ) from None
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

    def in_bins(self, chrom: str, edges: Ints, rounds: bool) -> list[tuple[int, float, Array]]:
        """Returns each gene that has any of these bins: its number, the share of its exons' bases
        that lies in the bins, and which bins it has.

        An exon has the bins that it touches or, if `rounds`, those between the edges nearest to
        its own. A tie goes to the even edge, as in borzoi_sed.py.
        """
        contig = np.array(self.contigs.find(chrom))
        starts, ends = self.contigs.on_axis(contig, edges[:1], edges[-1:])
        origin, width = self.contigs.offsets[contig] + edges[0], edges[1] - edges[0]
        down, up = (np.rint, np.rint) if rounds else (np.floor, np.ceil)
        places, found = np.arange(len(edges) - 1), []
        for gene in range(self.reach.searchsorted(starts[0]), self.starts.searchsorted(ends[0])):
            exons = self.exons(gene)
            if self.ends[gene] <= starts[0] or not (covered := exons.covered(starts, ends)[0]):
                continue
            own = Spans.union(
                down((exons.starts - origin) / width), up((exons.ends - origin) / width)
            )
            if (bins := own.overlaps(places, places + 1)).any():
                found.append((gene, float(covered / (exons.ends - exons.starts).sum()), bins))
        return found

    def most_within(self, chroms: Array, starts: Ints, ends: Ints) -> int:
        """No one of these stretches touches more genes."""
        names, places = np.unique(chroms, return_inverse=True)
        contig = np.array([self.contigs.find(name) for name in names.tolist()])[places]
        starts, ends = self.contigs.on_axis(contig, starts, ends)
        counts = self.starts.searchsorted(ends) - np.sort(self.ends).searchsorted(starts, "right")
        return int(counts.max())
