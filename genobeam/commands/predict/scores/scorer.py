"""Scores one variant, from the predictions for its alleles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from genobeam.commands.predict.scores import formulas
from genobeam.commands.predict.scores.genes import Genes
from genobeam.core.arrays import Array, Ints
from genobeam.errors import InputError
from genobeam.records.schema import Record, StoredFeature

SCORE, GENE_SCORE, GENE, EXON_SHARE = "score/", "gene_score/", "gene", "exon_share"
_LEAST_SHARE = 0.25
"""Bins of unknown width are taken to cover at least this much of the model's input."""


class Column(NamedTuple):
    """A scored track: one of the model's, or a pair of strands."""

    name: str
    description: str
    plus: int
    minus: int
    """The same as `plus` for a track with no strand."""


class Alleles(NamedTuple):
    """The predictions at one shift."""

    shift: int
    ref: Array
    alt: Array
    alt_by_right: Array | None
    """For an indel, ALT with its right flank where REF has it."""


@dataclass
class Scorer:
    names: tuple[str, ...]
    output: str
    columns: list[Column]
    untransform: formulas.Untransform | None
    length: int
    """Of the model's input."""
    offset: int
    """Where a record's first base lies in that input."""
    bins: int
    width: float
    """Of a bin. Where that is unknown, the most that it could be."""
    stitches: bool
    is_width_known: bool = False
    genes: Genes | None = None
    gene_slots: int = 0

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

    def first_bin(self, start: Ints) -> Ints:
        """Where the bins begin on the contig, for windows that start here."""
        cropped = (self.length - round(self.bins * self.width)) // 2
        return np.asarray(start - self.offset + cropped)

    def edges(self, variant: Record, shift: int = 0) -> Ints:
        """Of the bins, on the contig."""
        steps = np.rint(np.arange(self.bins + 1) * self.width).astype(np.int64)
        return np.asarray(self.first_bin(np.array(variant["start"])) - shift + steps)

    def check_can_stitch(self, variants: Record) -> None:
        """Of one variant or many. Without the bins' width, only their middle can be found."""
        from_middle = variants["position"] - (variants["start"] + variants["end"]) // 2
        ref, alt = (np.strings.str_len(variants[name]) for name in ("ref", "alt"))
        may_leave_bin = (abs(from_middle) > 1) | (np.maximum(ref, alt) > self.width * _LEAST_SHARE)
        if self.stitches and not self.is_width_known and ((ref != alt) & may_leave_bin).any():
            raise self.unknown_width()

    def unknown_width(self) -> InputError:
        return InputError(
            f"The model's {self.bins:,} bins do not divide the labelled span, so their width is "
            "unknown. Give it with --bin."
        )

    def prepared(self, predicted: Array) -> Array:
        """As (bins, tracks), untransformed."""
        values = predicted.reshape(self.bins, -1)
        return self.untransform(values) if self.untransform else values.astype(np.float32)

    def score(self, variant: Record, shifts: list[Alleles]) -> Record:
        """Takes prepared predictions."""
        pairs = [each._replace(alt=alt) for each in shifts for alt in self._alts(variant, each)]
        found = self._merged(self._mean(pairs, [slice(None)] * len(pairs)), ".")
        record: Record = {SCORE + name: row for name, row in zip(self.names, found, strict=True)}
        if self.genes is None:
            return record
        by_gene = np.zeros((len(self.names), self.gene_slots, len(self.columns)), np.float32)
        numbers, shares = np.full(self.gene_slots, -1, np.int32), np.zeros(self.gene_slots, "f4")
        chrom, edges = variant["chrom"], self.edges(variant)
        for slot, (gene, share) in enumerate(self.genes.in_bins(chrom, edges)):
            bins = [self.genes.covered(gene, chrom, edges - each.shift) > 0 for each in pairs]
            by_gene[:, slot] = self._merged(self._mean(pairs, bins), self.genes.strands[gene])
            numbers[slot], shares[slot] = gene, share
        record |= {GENE_SCORE + name: rows for name, rows in zip(self.names, by_gene, strict=True)}
        return record | {GENE: numbers, EXON_SHARE: shares}

    def _alts(self, variant: Record, alleles: Alleles) -> list[Array]:
        """Stitched, the bins up to the end of the longer allele have the left flank in place."""
        if alleles.alt_by_right is None:
            return [alleles.alt]
        if not self.stitches:
            return [alleles.alt, alleles.alt_by_right]
        self.check_can_stitch(variant)
        end = variant["position"] + max(len(variant["ref"]), len(variant["alt"]))
        cut = int(self.edges(variant, alleles.shift).searchsorted(end))
        return [np.concatenate([alleles.alt[:cut], alleles.alt_by_right[cut:]])]

    def _mean(self, pairs: list[Alleles], bins: Sequence[slice | Array]) -> Array:
        each = [
            formulas.scores(pair.ref[own], pair.alt[own], self.names)
            for pair, own in zip(pairs, bins, strict=True)
        ]
        return np.asarray(np.mean(each, axis=0))

    def _merged(self, scores: Array, strand: str) -> Array:
        """For each column, the strand's own score, or else that of both."""
        plus, minus = np.array([column[2:] for column in self.columns]).T
        if strand != ".":
            return scores[:, plus if strand == "+" else minus].astype(np.float32)
        one, other = scores[:, plus], np.where(plus == minus, 0, scores[:, minus])
        is_distance = np.isin(self.names, formulas.DISTANCES)[:, None]
        return np.where(is_distance, np.hypot(one, other), one + other).astype(np.float32)
