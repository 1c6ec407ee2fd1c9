"""Scores one variant from the predictions for its alleles, as the published scripts do."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from genobeam.commands.predict.scores import formulas
from genobeam.commands.predict.scores.genes import Genes
from genobeam.core.arrays import Array, Ints
from genobeam.records.schema import Record, StoredFeature

SCORE, GENE_SCORE, GENE, EXON_SHARE = "score/", "gene_score/", "gene", "exon_share"
MOVED_REF, MOVED_ALT = "moved_sequence", "moved_alt_sequence"
"""An indel's allele, shifted so that its right flank is where the other allele has it."""
LOCAL_WINDOW = 2048

Script = Literal["baskerville", "borzoi"]
Pair = tuple[Array, Array]
"""Untransformed (bins, tracks), for REF and for ALT."""


class Column(NamedTuple):
    """A scored track: one of the model's, or a pair of strands."""

    name: str
    description: str
    plus: int
    minus: int
    """The same as `plus` for a track with no strand."""


@dataclass
class Scorer:
    names: tuple[str, ...]
    output: str
    columns: list[Column]
    untransform: formulas.Untransform | None
    length: int
    """Of the model's input."""
    bins: int
    script: Script
    indels: Literal["average", "stitch", "centre"]
    contigs: dict[str, int] = field(default_factory=dict)
    local: list[int] = field(default_factory=list)
    """The columns that are scored only near the variant."""
    width: int = 0
    """Of a bin. Only genes and local columns need it."""
    genes: Genes | None = None
    gene_slots: int = 0

    @property
    def index(self) -> int:
        """Where REF's first base lies in the model's input."""
        return max(self.length // 2 - 1, 0)

    def features(self) -> dict[str, StoredFeature]:
        count, slots = len(self.columns), self.gene_slots
        features = {SCORE + name: StoredFeature.array("float32", count) for name in self.names}
        if self.genes:
            features |= {
                GENE_SCORE + name: StoredFeature.array("float32", slots, count)
                for name in self.names
            }
            features[GENE] = StoredFeature.array("int32", slots)
            features[EXON_SHARE] = StoredFeature.array("float32", slots)
        return features

    def first_bin(self, position: Ints, deleted: Ints | int) -> Ints:
        """Where the bins begin on the contig. borzoi_sed.py moves them by a deletion's length."""
        first = position - self.index + (self.length - self.bins * self.width) // 2
        return first + deleted if self.indels == "centre" else first

    def score(self, variant: Record, predicted: dict[str, list[Array]]) -> Record:
        """Returns a variant's features, given the model's output for each view at each shift."""
        views = {name: self._coverage(by_shift) for name, by_shift in predicted.items()}
        pairs = self._pairs(views, MOVED_REF if MOVED_REF in views else MOVED_ALT)
        found = self._scores(pairs, slice(None), ".")
        if MOVED_REF in views and MOVED_ALT in views:  # these keep REF in its place on the genome
            pairs = self._pairs(views, MOVED_ALT)
        if self.local:
            found[:, self.local] = self._local_scores(pairs)[:, self.local]
        record: Record = {SCORE + name: row for name, row in zip(self.names, found, strict=True)}
        return record | (self._gene_scores(self.genes, variant, pairs) if self.genes else {})

    def _coverage(self, by_shift: list[Array]) -> list[Array]:
        """Untransforms predictions. Borzoi's scripts first average them over the shifts."""
        if self.script == "borzoi" and len(by_shift) > 1:
            by_shift = [np.asarray(np.mean(by_shift, axis=0, dtype=np.float32))]
        shaped = (each.reshape(self.bins, -1) for each in by_shift)
        return [self.untransform(v) if self.untransform else v.astype(np.float32) for v in shaped]

    def _pairs(self, views: dict[str, list[Array]], moved: str) -> list[Pair]:
        """The pairs whose scores are averaged, with this moved view if the variant has it."""
        plain = list(zip(views["sequence"], views["alt_sequence"], strict=True))
        if moved not in views:
            return plain
        others, cut = views[moved], self.bins // 2
        if self.indels == "stitch":
            lefts = views["sequence" if moved == MOVED_REF else "alt_sequence"]
            others = [np.vstack([a[:cut], b[cut:]]) for a, b in zip(lefts, others, strict=True)]
        pairs = [
            (other, alt) if moved == MOVED_REF else (ref, other)
            for (ref, alt), other in zip(plain, others, strict=True)
        ]
        return pairs if self.indels == "stitch" else plain + pairs

    def _local_scores(self, pairs: list[Pair]) -> Array:
        """The PyTorch baskerville's, whose logSED is that of the mean of the pairs."""
        half = max(LOCAL_WINDOW // self.width // 2, 1)
        near = slice(max(self.bins // 2 - half, 0), self.bins // 2 + half)
        found = self._scores(pairs, near, ".")
        if "logSED" in self.names and len(pairs) > 1:
            ref, alt = np.mean([(ref[near], alt[near]) for ref, alt in pairs], axis=0)
            row = self.names.index("logSED")
            found[row] = self._scores([(ref, alt)], slice(None), ".")[row]
        return found

    def _gene_scores(self, genes: Genes, variant: Record, pairs: list[Pair]) -> Record:
        by_gene = np.zeros((len(self.names), self.gene_slots, len(self.columns)), np.float32)
        numbers, shares = np.full(self.gene_slots, -1, np.int32), np.zeros(self.gene_slots, "f4")
        first = self.first_bin(
            variant["position"], max(len(variant["ref"]) - len(variant["alt"]), 0)
        )
        edges = first + np.arange(self.bins + 1) * self.width
        found = genes.in_bins(variant["chrom"], edges, rounds=self.script == "borzoi")
        for slot, (gene, share, bins) in enumerate(found):
            by_gene[:, slot] = self._scores(pairs, bins, genes.strands[gene])
            numbers[slot], shares[slot] = gene, share
        record = {GENE_SCORE + name: rows for name, rows in zip(self.names, by_gene, strict=True)}
        return record | {GENE: numbers, EXON_SHARE: shares}

    def _scores(self, pairs: list[Pair], bins: slice | Array, strand: str) -> Array:
        """(scores, columns) over some bins: for each column, on this strand or else on both."""
        plus, minus = np.array([column[2:] for column in self.columns]).T
        is_paired = plus != minus

        def added(values: Array) -> Array:
            both = values.take(minus, axis=1)
            both *= is_paired
            both += values.take(plus, axis=1)
            return np.asarray(both)

        adds_first = self.script == "borzoi" and strand == "." and is_paired.any()
        merge = added if adds_first else np.asarray
        each = [formulas.scores(ref[bins], alt[bins], self.names, merge) for ref, alt in pairs]
        scores = np.mean(each, axis=0)
        if strand != ".":
            scores = scores[:, minus if strand == "-" else plus]
        elif not adds_first:
            is_distance = np.isin(self.names, formulas.DISTANCES)[:, None]
            scores = np.where(is_distance, np.sqrt(added(scores**2)), added(scores))
        return np.asarray(scores, np.float32)
