"""Time and memory on a genome of 3.1 Gb, assembled from shuffled pieces of a real one.

The builds take turns, beside an earlier genobeam's if --earlier names a checkout of one.
"""

import argparse
import shutil
from pathlib import Path

from measure import build, folder_bytes, median, print_header, print_row, stages
from simulated import assemble

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--size", type=int, default=3_100_000_000)
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--earlier", type=Path)
arguments = parser.parse_args()
work, genome = arguments.work, arguments.work / "genome.fa"
work.mkdir(parents=True, exist_ok=True)
assemble(arguments.fasta, genome, arguments.size)

cases = {}  # the genome is many copies of its pieces, so no split of it is free of near-copies
for flags in ("--homology off", "--homology off --encoding bits --compression none"):
    cases[flags] = flags, None
if arguments.earlier:
    cases["Earlier"] = "", arguments.earlier
runs, sizes = {title: [] for title in cases}, {}
for _ in range(arguments.runs):
    for title, (flags, checkout) in cases.items():
        runs[title].append(build(work, "--fasta", genome, *flags.split(), checkout=checkout))
        sizes[title] = folder_bytes(work / "dataset/tfrecords") / 1e9

print_header(
    "Build", "Windows", "Seconds", "CPU s", "Peak GB", "Shards, GB", "Stages, s", "Runs, s"
)
for title, own in runs.items():
    run, each = median(own), ", ".join(f"{run.seconds:.1f}" for run in own)
    figures = f"{run.seconds:.1f}", f"{run.cpu_seconds:.1f}", f"{run.peak_gb:.2f}"
    print_row(
        title, f"{run.result['records']:,}", *figures, f"{sizes[title]:.2f}", stages(run), each
    )
genome.unlink()
for name in ("dataset", "cache"):
    shutil.rmtree(work / name)
