"""The time that scoring takes outside the model, for an output of Enformer's size.

    python benchmarks/scores.py

The peer is the same arithmetic in plain NumPy. A fifth of the tracks are stored as roots.
"""

import timeit

import numpy as np

from genobeam.predict.scores import SCORES, ScoredTrack, Scorer, Untransform
from genobeam.tracks.spec import TrackSpec

LENGTH, BINS, TRACKS = 196_608, 896, 5313

random = np.random.default_rng(0)
ref = random.exponential(3, (BINS, TRACKS)).astype(np.float32)
alt = ref * random.uniform(0.99, 1.01, ref.shape).astype(np.float32)
rule = {"identifier": "", "file": "", "clip_soft": 32, "scale": 2}
tracks = [
    TrackSpec(**rule, sum_stat="mean" if at % 5 else "sum_sqrt", strand_pair=at)
    for at in range(TRACKS)
]
columns = [ScoredTrack("", "", at, at) for at in range(TRACKS)]
undo = Untransform("borzoi", tracks)
scorer = Scorer(SCORES, "", columns, undo, LENGTH, BINS, "borzoi", "centre")


def ours():
    return list(scorer.score({}, {"sequence": [ref], "alt_sequence": [alt]}).values())


def coverage(values):
    values = values / 2
    values = np.where(values > 32, 32 + (values - 32) ** 2, values)
    values[:, ::5] **= 4 / 3
    return 2 * values


def plain():
    before, after = coverage(ref), coverage(alt)
    change, logs = after - before, np.log2(1 + after) - np.log2(1 + before)
    total = np.log2(1 + after.sum(axis=0)) - np.log2(1 + before.sum(axis=0))
    return [change.sum(0), logs.sum(0), *np.linalg.norm([change, logs], axis=1), total]


np.testing.assert_allclose(ours(), plain(), rtol=1e-3, atol=1e-3)
own, peer = (1000 * np.median(timeit.repeat(way, number=1, repeat=9)) for way in (ours, plain))
print(f"All five scores take {own:.0f} ms for a variant, and {peer:.0f} ms in plain NumPy.")
