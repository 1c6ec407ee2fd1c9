"""A second, plain route to a variant's scores, for validation to compare with.

It works on letters, one sequence and one track at a time, in float64.
"""

from collections.abc import Callable

import numpy as np

from genobeam.commands.predict.scores.scorer import GENE, GENE_SCORE, SCORE, Scorer
from genobeam.core.arrays import Array
from genobeam.records.schema import Record
from genobeam.tracks.transforms import TRANSFORMS
from genobeam.validation.checks import Mismatch

_TOLERANCE = 0.02
_NOISE = 2e-5
"""Of the predictions themselves. Batches of another size sum in another order."""

Predict = Callable[[str, int], Array]
"""The model's output for some letters, at a shift."""


def check(
    scorer: Scorer, record: Record, ref: str, alt: str, shifts: tuple[int, ...], predict: Predict
) -> None:
    """Raises Mismatch unless the record's scores are those of these two sequences."""
    pairs, edges_of_pairs = [], list[list[int]]()
    for shift in shifts:
        edges = [edge - shift for edge in scorer.edges(record).tolist()]
        is_twice = len(record["ref"]) != len(record["alt"]) and not scorer.stitches
        edges_of_pairs += [edges, edges] if is_twice else [edges]
        before, after = (_coverage(scorer, predict(letters, shift)) for letters in (ref, alt))
        if len(record["ref"]) == len(record["alt"]):
            pairs.append((before, after))
            continue
        at = int(record["position"] - record["start"])
        changed = ref[:at] + record["alt"] + ref[at + len(record["ref"]) :]
        moved = after
        if at + len(record["ref"]) < len(ref):
            moved = _coverage(scorer, predict(changed[-len(ref) :].rjust(len(ref), "N"), shift))
        if scorer.stitches:
            end = record["position"] + max(len(record["ref"]), len(record["alt"]))
            is_left = np.array([start < end for start in edges[:-1]])
            pairs.append((before, np.where(is_left[:, None], after, moved)))
        else:
            pairs += [(before, after), (before, moved)]
    for name in scorer.names:
        _compare(scorer, name, record[SCORE + name], pairs, ".")
    for slot, gene in enumerate(record[GENE].tolist() if scorer.genes else ()):
        if scorer.genes and gene >= 0:
            bins = [_exon_bins(scorer, gene, record["chrom"], each) for each in edges_of_pairs]
            within = [(a[own], b[own]) for (a, b), own in zip(pairs, bins, strict=True)]
            for name in scorer.names:
                strand = scorer.genes.strands[gene]
                _compare(scorer, name, record[GENE_SCORE + name][slot], within, strand)


def _coverage(scorer: Scorer, predicted: Array) -> Array:
    values = np.array(predicted.reshape(scorer.bins, -1), np.float64, order="F")
    for at, track in enumerate(scorer.untransform.tracks if scorer.untransform else ()):
        assert scorer.untransform is not None
        statistic = track.sum_stat.replace("peak", "mean")
        spec = track.model_copy(update={"scale": abs(track.scale), "sum_stat": statistic})
        pooled = TRANSFORMS[scorer.untransform.transform].inverse(values[:, at], spec)
        values[:, at] = pooled * spec.scale
    return values


def _exon_bins(scorer: Scorer, gene: int, chrom: str, edges: list[int]) -> list[int]:
    assert scorer.genes is not None
    contigs, exons = scorer.genes.contigs, scorer.genes.exons(gene)
    origin = int(contigs.offsets[contigs.names.index(chrom)])
    spans = list(zip((exons.starts - origin).tolist(), (exons.ends - origin).tolist(), strict=True))
    return [
        at
        for at in range(scorer.bins)
        if any(start < edges[at + 1] and end > edges[at] for start, end in spans)
    ]


def _compare(
    scorer: Scorer, name: str, stored: Array, pairs: list[tuple[Array, Array]], strand: str
) -> None:
    by_track = np.mean([_score(name, before, after) for before, after in pairs], axis=0)
    size = np.abs(max(pairs, key=lambda pair: len(pair[0]))).sum(axis=0)
    noise = _NOISE * _score(name, 0 * size, size) + 1e-9
    for column, found in zip(scorer.columns, stored.tolist(), strict=True):
        tracks = {"+": [column.plus], "-": [column.minus]}.get(strand) or [*{*column[2:]}]
        parts = by_track[tracks]
        expected = np.sqrt((parts**2).sum()) if name.endswith("D2") else parts.sum()
        if not abs(found - expected) <= _TOLERANCE * np.abs(parts).sum() + noise[tracks].sum():
            raise Mismatch(
                f"its {name} for {column.name} is {found:.6g}, where the model gives "
                f"{expected:.6g} when the record is run alone"
            )


def _score(name: str, ref: Array, alt: Array) -> Array:
    if name == "logSED":
        return np.asarray(np.log2(alt.sum(axis=0) + 1) - np.log2(ref.sum(axis=0) + 1))
    if name.startswith("log"):
        ref, alt = np.log2(ref + 1), np.log2(alt + 1)
    if name.endswith("SUM"):
        return np.asarray(alt.sum(axis=0) - ref.sum(axis=0))
    return np.asarray(np.sqrt(((alt - ref) ** 2).sum(axis=0)))
