"""The time that scoring takes outside the model, for an output of Enformer's size.

    python benchmarks/scores.py

It needs torch and enformer-pytorch. The model is the full Enformer with random weights, on the CPU.
"""

import time

import numpy as np
import torch
from enformer_pytorch import Enformer

from genobeam.predict.scores import SCORES, ScoredTrack, Scorer, Untransform
from genobeam.tracks.spec import TrackSpec

LENGTH, BINS, TRACKS = 196_608, 896, 5313

model = Enformer.from_hparams(output_heads={"human": TRACKS}).eval()
sequence = torch.eye(4)[torch.randint(4, (1, LENGTH))]
started = time.perf_counter()
with torch.inference_mode():
    ref = model(sequence)["human"][0].numpy()
forward = time.perf_counter() - started
alt = ref * np.random.default_rng(0).uniform(0.99, 1.01, ref.shape).astype(np.float32)
print(f"The model takes {forward:.1f} s for one allele.")

rule = {"identifier": "", "file": "", "clip_soft": 32, "scale": 2}
tracks = [
    TrackSpec(**rule, sum_stat="mean" if at % 5 else "sum_sqrt", strand_pair=at)
    for at in range(TRACKS)
]
columns = [ScoredTrack("", "", at, at) for at in range(TRACKS)]
for names in (("logSUM",), SCORES):
    undo = Untransform("borzoi", tracks)
    scorer = Scorer(names, "", columns, undo, LENGTH, BINS, "borzoi", "centre")
    seconds = []
    for _ in range(7):
        started = time.perf_counter()
        scorer.score({}, {"sequence": [ref], "alt_sequence": [alt]})
        seconds.append(time.perf_counter() - started)
    taken = float(np.median(seconds))
    share = taken / (taken + 2 * forward)
    print(f"{', '.join(names)}: {1000 * taken:.0f} ms for a variant, or {share:.2%} of the time.")
