"""Scores a variant from the predictions for its alleles, as the published scripts do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import numpy as np

from genobeam.arrays import TEXT, Array, Ints
from genobeam.errors import InputError, Notes, some
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.text import TextFile
from genobeam.intervals import IntervalIndex, Spans
from genobeam.kernels import kernel
from genobeam.records.schema import Record, StoredFeature
from genobeam.tracks.spec import TRANSFORMS, TrackSpec

SCORES = ("SUM", "logSUM", "D2", "logD2", "logSED")
DISTANCES = ("D2", "logD2")
"""baskerville merges the strands of these as the sides of a right triangle, and adds the others."""

_BLOCK_VALUES = 1 << 16


def apply_formulas(
    ref: Array, alt: Array, names: Sequence[str], merge: Callable[[Array], Array]
) -> Array:
    """Returns (scores, tracks), for the tracks that `merge` makes of some bins' tracks.

    A logarithm of a value of -1 or less gives NaN or an infinity.
    """
    sums = np.zeros((5, merge(ref[:0]).shape[1]))
    with_logs = "logSUM" in names or "logD2" in names
    step = max(_BLOCK_VALUES // ref.shape[1], 1)  # so that the work stays in the CPU's cache
    with np.errstate(invalid="ignore", divide="ignore"):
        for at in range(0, len(ref), step):
            before = np.ascontiguousarray(ref[at : at + step])
            _add_bins(merge(before), merge(alt[at : at + step] - before), with_logs, sums)
        coverage, change, squares, logs, log_squares = sums
        found = {
            "SUM": change,
            "logSUM": logs / np.log(2),
            "D2": np.sqrt(squares),
            "logD2": np.sqrt(log_squares) / np.log(2),
            "logSED": np.log1p(change / np.maximum(1 + coverage, 0)) / np.log(2),
        }
    return np.stack([found[name] for name in names])


@kernel
def _add_bins(before: Array, change: Array, with_logs: bool, sums: Array) -> None:
    """Adds to each track's sums: REF, the change and its square, and the same in logarithms."""
    ratios, logs = np.empty(sums.shape[1]), np.empty(sums.shape[1])
    for row in range(len(before)):
        for at in range(len(logs)):
            ref, moved = np.float64(before[row, at]), np.float64(change[row, at])
            sums[0, at] += ref
            sums[1, at] += moved
            sums[2, at] += moved * moved
        if not with_logs:
            continue
        # The logarithm of the ratio keeps a small change, which a difference would lose. Most
        # are so small that a series gives it to nine digits, and for several tracks at a time.
        for at in range(len(logs)):
            ratios[at] = change[row, at] / max(1.0 + before[row, at], 0.0)
            z = ratios[at] / (2 + ratios[at])
            logs[at] = z * (2 + z * z * (2 / 3 + z * z * (2 / 5 + z * z * (2 / 7))))
        for at in range(len(logs)):
            if abs(ratios[at]) > 0.15:
                logs[at] = np.log1p(ratios[at])
        for at in range(len(logs)):
            sums[3, at] += logs[at]
            sums[4, at] += logs[at] * logs[at]


@kernel
def _unclip(values: Array, scale: Array, soft: Array, offset: np.float32, out: Array) -> None:
    """Divides each track by its scale, and undoes its soft clip."""
    for row in range(len(values)):
        for at in range(len(scale)):
            value, floor = values[row, at] / scale[at], soft[at] - offset
            out[row, at] = floor + (value - floor) * (value - floor) if value > soft[at] else value


@dataclass
class Untransform:
    """Undoes the soft clip and the root of all tracks at once. `scale` is left in, as published."""

    transform: str
    tracks: Sequence[TrackSpec]

    def __post_init__(self) -> None:
        self._soft = np.array([track.clip_soft or np.inf for track in self.tracks], np.float32)
        self._scale = np.ones(len(self.tracks), np.float32)
        if not TRANSFORMS[self.transform].scales_first:
            self._scale[:] = [abs(track.scale) for track in self.tracks]
        statistics = np.array([track.sum_stat for track in self.tracks])
        self._rooted = {
            name: np.flatnonzero(statistics == name)
            for name in np.unique(statistics).tolist()
            if name.endswith(("_sqrt", "_exp75"))
        }

    def __call__(self, predicted: Array) -> Array:
        arithmetic = TRANSFORMS[self.transform]
        offset, values = np.float32(arithmetic.soft_offset), np.empty(predicted.shape, np.float32)
        step = max(_BLOCK_VALUES // predicted.shape[1], 1)
        for at in range(0, len(values), step):
            given, block = predicted[at : at + step], values[at : at + step]
            _unclip(np.ascontiguousarray(given, np.float32), self._scale, self._soft, offset, block)
            for name, columns in self._rooted.items():
                block[:, columns] = arithmetic.statistics[name].unsquash(
                    block.take(columns, axis=1)
                )
            block *= self._scale
        return values


@dataclass(frozen=True)
class Genes:
    """The genes of --genes, in order of their starts on the contigs' common axis."""

    contigs: Contigs
    ids: Array
    names: Array
    strands: Array
    index: IntervalIndex
    """Of each gene, from its first exon to its last."""
    first_exons: Ints
    exon_starts: Ints
    exon_ends: Ints

    @classmethod
    def read(cls, path: str, lengths: dict[str, int], notes: Notes) -> Self:
        """Reads the genes that lie on the contigs in `lengths`, which are those with variants."""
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
        extents = np.array([(starts[0], ends[-1]) for starts, ends in exons])
        return cls(
            contigs,
            np.array([gene.id for gene in genes], TEXT),
            np.array([gene.name for gene in genes], TEXT),
            np.array([gene.strand for gene in genes], TEXT),
            IntervalIndex((extents[:, 0], extents[:, 1]), np.arange(len(genes))),
            np.cumsum([0, *(len(starts) for starts, _ in exons)]),
            *map(np.concatenate, zip(*exons, strict=True)),
        )

    def exons(self, gene: int) -> Spans:
        """Returns the union of a gene's exons."""
        own = slice(self.first_exons[gene], self.first_exons[gene + 1])
        return Spans(self.exon_starts[own], self.exon_ends[own])

    def in_bins(self, chrom: str, edges: Ints, rounds: bool) -> list[tuple[int, float, Array]]:
        """Returns each gene in these bins, the share of its exons in them, and which bins it has.

        An exon has the bins that it touches or, if `rounds`, those between the edges nearest to
        its own. A tie goes to the even edge, as in borzoi_sed.py.
        """
        contig = np.array(self.contigs.find(chrom))
        starts, ends = self.contigs.on_axis(contig, edges[:1], edges[-1:])
        origin, width = self.contigs.offsets[contig] + edges[0], edges[1] - edges[0]
        down, up = (np.rint, np.rint) if rounds else (np.floor, np.ceil)
        places, found = np.arange(len(edges) - 1), []
        for gene in self.index.candidates(starts, ends)[1].tolist():
            exons = self.exons(gene)
            if not (covered := exons.covered(starts, ends)[0]):
                continue
            own = Spans.union(
                down((exons.starts - origin) / width), up((exons.ends - origin) / width)
            )
            if (bins := own.overlaps(places, places + 1)).any():
                found.append((gene, float(covered / (exons.ends - exons.starts).sum()), bins))
        return found

    def most_within(self, chroms: Array, starts: Ints, ends: Ints) -> int:
        """Returns the largest number of genes that any one of these intervals touches."""
        names, places = np.unique(chroms, return_inverse=True)
        contig = np.array([self.contigs.find(name) for name in names.tolist()])[places]
        starts, ends = self.contigs.on_axis(contig, starts, ends)
        gene_starts, gene_ends = map(np.sort, self.index.intervals)
        return int((gene_starts.searchsorted(ends) - gene_ends.searchsorted(starts, "right")).max())


SCORE, GENE_SCORE, GENE, EXON_SHARE = "score/", "gene_score/", "gene", "exon_share"
MOVED_REF, MOVED_ALT = "moved_sequence", "moved_alt_sequence"
"""An indel's allele, shifted so that its right flank is where the other allele has it."""
LOCAL_WINDOW = 2048

Script = Literal["baskerville", "borzoi"]
Alleles = tuple[Array, Array]
"""Untransformed (bins, tracks), for REF and for ALT."""


class ScoredTrack(NamedTuple):
    """A scored track: one of the model's, or a pair of strands."""

    name: str
    description: str
    plus: int
    minus: int
    """The same as `plus` for a track with no strand."""


@dataclass
class Scorer:
    """Turns the predictions for a variant's alleles into its scores."""

    names: tuple[str, ...]
    output: str
    columns: list[ScoredTrack]
    untransform: Untransform | None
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
        """Returns the features that hold the scores."""
        count, slots = len(self.columns), self.gene_slots
        features = {SCORE + name: StoredFeature.array("float32", count) for name in self.names}
        if self.genes:
            for name in self.names:
                features[GENE_SCORE + name] = StoredFeature.array("float32", slots, count)
            features[GENE] = StoredFeature.array("int32", slots)
            features[EXON_SHARE] = StoredFeature.array("float32", slots)
        return features

    def first_bin(self, position: Ints, deleted: Ints | int) -> Ints:
        """Returns where the bins begin. borzoi_sed.py moves them by a deletion's length."""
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

    def _pairs(self, views: dict[str, list[Array]], moved: str) -> list[Alleles]:
        """Returns the pairs whose scores are averaged, with this moved view if there is one."""
        unmoved = list(zip(views["sequence"], views["alt_sequence"], strict=True))
        if moved not in views:
            return unmoved
        others, cut = views[moved], self.bins // 2
        if self.indels == "stitch":
            lefts = views["sequence" if moved == MOVED_REF else "alt_sequence"]
            others = [np.vstack([a[:cut], b[cut:]]) for a, b in zip(lefts, others, strict=True)]
        pairs = [
            (other, alt) if moved == MOVED_REF else (ref, other)
            for (ref, alt), other in zip(unmoved, others, strict=True)
        ]
        return pairs if self.indels == "stitch" else unmoved + pairs

    def _local_scores(self, pairs: list[Alleles]) -> Array:
        """Scores the bins near the variant. As in baskerville, logSED is of the pairs' mean."""
        half = max(LOCAL_WINDOW // self.width // 2, 1)
        near = slice(max(self.bins // 2 - half, 0), self.bins // 2 + half)
        found = self._scores(pairs, near, ".")
        if "logSED" in self.names and len(pairs) > 1:
            ref, alt = np.mean([(ref[near], alt[near]) for ref, alt in pairs], axis=0)
            row = self.names.index("logSED")
            found[row] = self._scores([(ref, alt)], slice(None), ".")[row]
        return found

    def _gene_scores(self, genes: Genes, variant: Record, pairs: list[Alleles]) -> Record:
        by_gene = np.zeros((len(self.names), self.gene_slots, len(self.columns)), np.float32)
        numbers, shares = np.full(self.gene_slots, -1, np.int32), np.zeros(self.gene_slots, "f4")
        deleted = max(len(variant["ref"]) - len(variant["alt"]), 0)
        edges = self.first_bin(variant["position"], deleted) + np.arange(self.bins + 1) * self.width
        found = genes.in_bins(variant["chrom"], edges, rounds=self.script == "borzoi")
        for slot, (gene, share, bins) in enumerate(found):
            by_gene[:, slot] = self._scores(pairs, bins, genes.strands[gene])
            numbers[slot], shares[slot] = gene, share
        record = {GENE_SCORE + name: rows for name, rows in zip(self.names, by_gene, strict=True)}
        return record | {GENE: numbers, EXON_SHARE: shares}

    def _scores(self, pairs: list[Alleles], bins: slice | Array, strand: str) -> Array:
        """Returns (scores, columns) over some bins, on this strand or else on both."""
        plus, minus = np.array([(column.plus, column.minus) for column in self.columns]).T
        is_paired = plus != minus

        def added(values: Array) -> Array:
            both = values.take(minus, axis=1)
            both *= is_paired
            both += values.take(plus, axis=1)
            return np.asarray(both)

        adds_first = self.script == "borzoi" and strand == "." and is_paired.any()
        merge = added if adds_first else np.asarray
        each = [apply_formulas(ref[bins], alt[bins], self.names, merge) for ref, alt in pairs]
        scores = np.mean(each, axis=0)
        if strand != ".":
            scores = scores[:, minus if strand == "-" else plus]
        elif not adds_first:
            is_distance = np.isin(self.names, DISTANCES)[:, None]
            scores = np.where(is_distance, np.sqrt(added(scores**2)), added(scores))
        return np.asarray(scores, np.float32)
