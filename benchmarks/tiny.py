"""A build of next to nothing, beside TensorFlow's import, and what the first run adds to it.

python benchmarks/tiny.py --work DIR [--earlier CHECKOUT]
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import build, measure, median, print_header, print_row

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--runs", type=int, default=5)
parser.add_argument("--earlier", type=Path)
arguments = parser.parse_args()
work, fasta = arguments.work.resolve(), arguments.work / "genome.fa"
work.mkdir(parents=True, exist_ok=True)
fasta.write_text(f">chr1\n{''.join(np.random.default_rng(0).choice(list('ACGT'), 100_000))}\n")
flags = "--fasta", fasta, "--length", 1024

cases = {
    "Importing TensorFlow": lambda: measure([sys.executable, "-c", "import tensorflow"]),
    "genobeam": lambda: build(work, *flags),
}
if arguments.earlier:
    cases["Earlier"] = lambda: build(work, *flags, checkout=arguments.earlier)
rounds = [[case() for case in cases.values()] for _ in range(arguments.runs)]
found = dict(zip(cases, map(median, zip(*rounds, strict=True)), strict=True))
with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:
    found["genobeam, compiling its kernels"] = build(work, *flags)
print_header("Job", "Seconds", "CPU s")
for title, run in found.items():
    print_row(title, f"{run.seconds:.1f}", f"{run.cpu_seconds:.1f}")
