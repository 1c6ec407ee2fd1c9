"""Proposes a track's `sum_stat`, `scale` and clips: the published ones, fitted to its values."""

from typing import NamedTuple

import numpy as np

from genobeam.core.arrays import Array
from genobeam.tracks import sampling
from genobeam.tracks.formats import FORMATS
from genobeam.tracks.track import Track
from genobeam.tracks.transforms import TRANSFORMS


class Rule(NamedTuple):
    sum_stat: str
    scale: float
    clip_soft: float | None
    clip: float | None


_BORZOI = {
    "CAGE": Rule("sum", 1, 384, 768),
    "DNASE": Rule("mean", 2, 32, 128),
    "CHIP": Rule("mean", 2, 32, 128),
    "ATAC": Rule("sum", 1, 64, 256),
    "RNA": Rule("sum_sqrt", 0.3, 384, 768),
}
"""The commonest row of each assay in Borzoi's human table; for ATAC, that of its bulk tracks."""
_BASENJI2 = {name: rule._replace(clip=None) for name, rule in _BORZOI.items() if name != "RNA"}
"""Its table, which Enformer shares, has the same numbers but no hard clip."""
_FOR_COUNTS = "CAGE"
_HIGH = 99.9
_FITS = (1 / 1000, 2)
"""How the highest bins may compare with the soft clip before the numbers are changed."""


def propose(strands: list[Track], assay: str, transform: str, width: int) -> tuple[Rule, str]:
    """The rule for a track or a pair, whose scale is positive, and the reasons for it."""
    track = strands[0]
    if FORMATS[track.spec.format].read_columns:
        return Rule("sum", 1, None, None), "It holds reads. Fill in count or shift."
    if track.spec.format in ("peaks", "bigbed"):
        return Rule("max", 1, None, None), "It holds peaks, so a bin is 1 if a peak touches it."
    rule, reason = _published(assay, transform)
    samples = [_pooled(each, width, is_mean=rule.sum_stat == "mean") for each in strands]
    if not any(map(len, samples)):
        return rule, f"{reason} Its sample is all zero, so check the file."
    high = max(float(np.percentile(pooled, _HIGH)) for pooled in samples if len(pooled))
    pool = "mean" if rule.sum_stat == "mean" else "sum"
    where = "a sample" if len(strands) == 1 else "a sample of the strand with more signal"
    reason += f" In {where}, {_HIGH}% of the bins that are not zero have a {pool} up to {high:.3g}"
    ratio = high / _pooled_at_clip(rule, transform)
    if _FITS[0] <= ratio <= _FITS[1]:
        return rule, f"{reason}, so the rule is kept."
    how = "would be clipped" if ratio > 1 else "would be tiny"
    return _fitted(rule, ratio, transform), f"{reason}. These {how}, so they are rescaled."


def _published(assay: str, transform: str) -> tuple[Rule, str]:
    model, table = ("Basenji2", _BASENJI2) if transform == "basenji2" else ("Borzoi", _BORZOI)
    if assay in table:
        return table[assay], f"It starts from {model}'s rule for {assay}."
    lacking = f"{model} has no rule for {assay}" if assay else "The assay is unknown"
    return table[_FOR_COUNTS], f"{lacking}, so it starts from {model}'s rule for counts."


def _pooled(track: Track, width: int, is_mean: bool) -> Array:
    """The sizes of the sampled bins that are not zero."""
    sums = [np.add.reduceat(b, np.arange(0, len(b), width)) for b in sampling.sample(track)]
    pooled = np.abs(np.concatenate([np.zeros(0), *sums])) / (width if is_mean else 1)
    return np.asarray(pooled[pooled > 0])


def _pooled_at_clip(rule: Rule, transform: str) -> float:
    arithmetic = TRANSFORMS[transform]
    pooled = float(arithmetic.statistics[rule.sum_stat].unsquash(np.array(rule.clip_soft)))
    return pooled / rule.scale if arithmetic.scales_first else pooled


def _fitted(rule: Rule, ratio: float, transform: str) -> Rule:
    """Moves the soft clip to the highest bins, and keeps the targets in the published range."""
    arithmetic = TRANSFORMS[transform]
    if arithmetic.scales_first:
        return rule._replace(scale=_round(rule.scale / ratio))
    assert rule.clip_soft is not None
    high = np.array(ratio * _pooled_at_clip(rule, transform))
    factor = float(arithmetic.statistics[rule.sum_stat].squash(high)) / rule.clip_soft
    clip = rule.clip and _round(rule.clip * factor)
    return Rule(rule.sum_stat, _round(rule.scale / factor), _round(rule.clip_soft * factor), clip)


def _round(value: float) -> float:
    return float(f"{value:.2g}")
