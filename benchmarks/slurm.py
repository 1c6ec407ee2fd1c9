"""The cost of distribution: a 1 Gb build on two one-core Slurm jobs, beside two local workers.

    python benchmarks/slurm.py --fasta genome.fa --work /shared/scratch [--cluster-option ...]

The stages are timed from the first task to the end, which leaves out planning and the queue.
"""

import argparse
import shutil
from pathlib import Path

from measure import build, print_header, print_row, stages
from simulated import assemble

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--repeats", type=int, default=3)
arguments, cluster_flags = parser.parse_known_args()
work, genome = arguments.work, arguments.work / "genome.fa"
work.mkdir(parents=True, exist_ok=True)
assemble(arguments.fasta, genome, 10**9)

places = {
    "Local": [],
    "Slurm": ["--cluster", "slurm", "--cluster-option", "cores=1", *cluster_flags],
}
print_header("Workers", "Whole command, s", "Stages, s", "From the first task, s", "Ratio")
for _ in range(arguments.repeats):
    working = {}
    for place, flags in places.items():
        run = build(work, "--fasta", genome, "--homology", "off", "--workers", 2, *flags)
        seconds = run.result["seconds"]
        working[place] = seconds["write"] + seconds["validate"] + seconds["commit"]
        ratio = working[place] / working["Local"]
        print_row(place, f"{run.seconds:.1f}", stages(run), f"{working[place]:.1f}", f"{ratio:.2f}")
genome.unlink()
for name in ("dataset", "cache"):
    shutil.rmtree(work / name)
