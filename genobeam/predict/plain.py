"""A second, plain route from letters to predictions and scores, for validation.

It works on letters, one sequence and one track at a time, in float64.
"""

from collections.abc import Callable
from math import ceil, floor

import numpy as np

from genobeam.arrays import Array
from genobeam.errors import quote
from genobeam.predict.calling import Caller, Outputs
from genobeam.predict.scores import GENE, GENE_SCORE, SCORE, Scorer
from genobeam.records.schema import Record
from genobeam.tracks.spec import TRANSFORMS
from genobeam.validation import plain_sequence
from genobeam.validation.checks import Mismatch

_TOLERANCE = 0.02
"""Of an output's largest value. Batches of another size, and GPUs, sum in another order."""
ANY_BASE = "?"
"""An unknown base that the model is given as a quarter of each, where N is none of them."""
_OPPOSITE = str.maketrans("ACGT", "TGCA")


class Alone:
    """Runs the model on one sequence at a time, unless they were prepared, and on none twice."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._known: dict[tuple[str, int], Outputs] = {}

    def prepare(self, sequences: list[tuple[str, int]], shifts: tuple[int, ...]) -> None:
        """Predicts sequences in batches, each moved by its own amount and by each shift."""
        keys = [(letters, shift + moved) for shift in shifts for letters, moved in sequences]
        inputs = [self._seen(*key) for key in keys]
        if len(set(map(len, inputs))) == 1:
            self._known |= zip(keys, self._both_strands(inputs), strict=True)

    def check(self, letters: str, shifts: tuple[int, ...], stored: Outputs) -> None:
        """Raises Mismatch unless the stored outputs are the mean of those at each shift."""
        for output, values in stored.items():
            each = [self.predict(letters, shift)[output].astype(np.float64) for shift in shifts]
            expected = sum(each[1:], each[0]) / len(each)
            slack = _TOLERANCE * np.abs(expected).max() + 1e-6
            if not np.abs(values.astype(np.float32) - expected).max() <= slack:
                raise Mismatch(
                    f"the model's output {quote(output)} differs when the record is run alone. "
                    "Export the model for inference, with no dropout or batch statistics"
                )

    def predict(self, letters: str, shift: int) -> Outputs:
        """Returns the outputs for some letters, moved to the right by `shift`."""
        if (letters, shift) not in self._known:
            (self._known[letters, shift],) = self._both_strands([self._seen(letters, shift)])
        return self._known[letters, shift]

    def _seen(self, letters: str, shift: int) -> str:
        length = self._caller.length or len(letters)
        margin = "N" * (length + abs(shift))
        first = len(margin) + len(letters) // 2 - length // 2 - shift
        return (margin + letters + margin)[first : first + length]

    def _both_strands(self, inputs: list[str]) -> list[Outputs]:
        found, partners = self._caller.call(list(map(_one_hot, inputs))), self._caller.partners
        if partners is None:
            return found
        opposites = [_one_hot(letters.translate(_OPPOSITE)[::-1]) for letters in inputs]
        for forward, reverse in zip(found, self._caller.call(opposites), strict=True):
            for name, values in reverse.items():
                values = np.flip(values, axis=0) if values.ndim > 1 else values
                values = values[..., partners[name]] if name in partners else values
                if name in self._caller.between_bases:
                    values = np.roll(values, 1, axis=0)
                    values[0] = forward[name][0]
                forward[name] = (forward[name].astype(np.float64) + values) / 2
        return found


def _one_hot(letters: str) -> Array:
    encoded = plain_sequence.encode(letters.replace(ANY_BASE, "N"), "float32")
    one_hot = np.frombuffer(encoded, np.float32).reshape(-1, 4).copy()
    one_hot[np.frombuffer(letters.encode(), np.uint8) == ord(ANY_BASE)] = 0.25
    return one_hot


_NOISE = 2e-5
"""Of the predictions themselves. Batches of another size sum in another order."""

Predict = Callable[[str, int], Array]
"""The model's output for some letters, at a shift."""
Pairs = list[tuple[Array, Array]]


def alleles(scorer: Scorer, record: Record, stored: dict[str, str], last: str) -> dict[str, str]:
    """Returns the model's input for each allele, from the stored letters and the base after."""
    ref, alt, length = record["ref"], record["alt"], scorer.length
    at, lost = int(record["position"] - record["start"]), max(len(ref) - len(alt), 0)
    restored = stored["sequence"][:at] + ref + stored["alt_sequence"][at + len(alt) :]
    beyond = restored[len(stored["sequence"]) :][:lost]  # which only a deletion's ALT shows
    known = stored["sequence"] + beyond + last
    left = known[:at].rjust(length, "N")[-length:][length - scorer.index :]
    size = length - len(left)
    if scorer.indels == "centre":
        size = max(size, min(size + lost, scorer.contigs[record["chrom"]] - record["position"]))
    right = known[at:].ljust(size, "N")[:size]
    found = {"sequence": left + right, "alt_sequence": left + alt + right[len(ref) :]}
    for name, letters in found.items():
        if scorer.indels == "centre" and len(letters) > length:
            letters = letters[(len(letters) - length) // 2 :]
        elif scorer.indels == "centre":
            letters = "N" * ((length - len(letters)) // 2) + letters
        letters = letters.ljust(length, "N")[:length]
        unknown = ANY_BASE if scorer.script == "borzoi" else "N"
        found[name] = "".join(base if base in "ACGT" else unknown for base in letters.upper())
    return found


def moves(scorer: Scorer, record: Record) -> list[tuple[str, int]]:
    """Lists the alleles that `check` will predict with an indel's right flank lined up."""
    growth = len(record["alt"]) - len(record["ref"])
    if not growth or scorer.indels == "centre":
        return []
    moves_alt = growth > 0 or bool(scorer.local or scorer.genes)
    return [("sequence", growth)] * (growth < 0) + [("alt_sequence", -growth)] * moves_alt


def check(
    scorer: Scorer,
    record: Record,
    letters: dict[str, str],
    shifts: tuple[int, ...],
    predict: Predict,
) -> None:
    """Raises Mismatch unless the record's scores are those of these two alleles."""
    growth, middle = len(record["alt"]) - len(record["ref"]), scorer.bins // 2

    def coverage(name: str, moved: int) -> list[Array]:
        each = [predict(letters[name], shift + moved).astype(np.float64) for shift in shifts]
        each = [np.mean(each, axis=0)] if scorer.script == "borzoi" else each
        return [_untransformed(scorer, values) for values in each]

    def paired(moves_ref: bool) -> Pairs:
        still = [coverage("sequence", 0), coverage("alt_sequence", 0)]
        if not growth or scorer.indels == "centre":
            return list(zip(*still, strict=True))
        if moves_ref:
            moved = [coverage("sequence", growth), still[1]]
        else:
            moved = [still[0], coverage("alt_sequence", -growth)]
        if scorer.indels == "average":
            return [*zip(*still, strict=True), *zip(*moved, strict=True)]
        is_left = np.arange(scorer.bins)[:, None] < middle
        return list(zip(*np.where(is_left, still, moved), strict=True))

    pairs = paired(moves_ref=growth < 0)
    whole = [at for at in range(len(scorer.columns)) if at not in scorer.local]
    for name in scorer.names:
        _compare(scorer, name, record[SCORE + name], pairs, ".", whole)
    if growth < 0 and (scorer.local or scorer.genes):
        pairs = paired(moves_ref=False)
    for name in scorer.names if scorer.local else ():
        reach = max(1024 // scorer.width, 1)
        near = [at for at in range(scorer.bins) if -reach <= at - middle < reach]
        within = [(a[near], b[near]) for a, b in pairs]
        within = [tuple(np.mean(within, axis=0))] if name == "logSED" else within
        _compare(scorer, name, record[SCORE + name], within, ".", scorer.local)
    for slot, gene in enumerate(record[GENE].tolist() if scorer.genes else ()):
        if scorer.genes and gene >= 0:
            own, strand = _exon_bins(scorer, gene, record), scorer.genes.strands[gene]
            within = [(a[own], b[own]) for a, b in pairs]
            for name in scorer.names:
                stored = record[GENE_SCORE + name][slot]
                _compare(scorer, name, stored, within, strand, whole + scorer.local)


def _untransformed(scorer: Scorer, predicted: Array) -> Array:
    values = np.array(predicted.reshape(scorer.bins, -1), np.float64, order="F")
    if scorer.untransform is None:
        return values
    for at, track in enumerate(scorer.untransform.tracks):
        statistic = track.sum_stat.replace("peak", "mean")
        spec = track.model_copy(update={"scale": abs(track.scale), "sum_stat": statistic})
        pooled = TRANSFORMS[scorer.untransform.transform].inverse(values[:, at], spec)
        values[:, at] = pooled * spec.scale * spec.depth_factor
    return values


def _exon_bins(scorer: Scorer, gene: int, record: Record) -> list[int]:
    assert scorer.genes is not None
    contigs, exons = scorer.genes.contigs, scorer.genes.exons(gene)
    first = int(contigs.offsets[contigs.names.index(record["chrom"])] + record["position"])
    first += (scorer.length - scorer.bins * scorer.width) // 2 - scorer.index
    if scorer.indels == "centre":
        first += max(len(record["ref"]) - len(record["alt"]), 0)
    bins = set[int]()
    for start, end in zip(exons.starts.tolist(), exons.ends.tolist(), strict=True):
        low, high = (start - first) / scorer.width, (end - first) / scorer.width
        is_rounded = scorer.script == "borzoi"
        bins.update(range(round(low), round(high)) if is_rounded else range(floor(low), ceil(high)))
    return [at for at in range(scorer.bins) if at in bins]


def _compare(
    scorer: Scorer, name: str, stored: Array, pairs: Pairs, strand: str, columns: list[int]
) -> None:
    by_track = np.mean([_score(name, before, after) for before, after in pairs], axis=0)
    size = np.abs(pairs[0]).sum(axis=0)
    noise = _NOISE * _score(name, 0 * size, size) + 1e-9
    for at in columns:
        column = scorer.columns[at]
        tracks = {"+": [column.plus], "-": [column.minus]}.get(strand) or [
            *{column.plus, column.minus}
        ]
        parts = by_track[tracks]
        if scorer.script == "borzoi" and len(tracks) > 1:
            added = [[each[:, tracks].sum(axis=1) for each in pair] for pair in pairs]
            parts = np.mean([_score(name, *pair) for pair in added], keepdims=True)
        expected = np.sqrt((parts**2).sum()) if name.endswith("D2") else parts.sum()
        if not abs(stored[at] - expected) <= _TOLERANCE * np.abs(parts).sum() + noise[tracks].sum():
            raise Mismatch(
                f"its {name} for {column.name} is {stored[at]:.6g}, where the model gives "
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
