"""genobeam beside the serial recipe, on the same windows of a FASTA.

python benchmarks/sequence.py --fasta chrX.fa.gz --work DIR --stride 13107
"""

import argparse
import shutil
import sys
from pathlib import Path

from measure import build, folder_bytes, measure, median, print_header, print_row, rerun, stages

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
arguments, flags = parser.parse_known_args()
work = arguments.work
(work / "serial").mkdir(parents=True, exist_ok=True)

runs = [build(work, "--fasta", arguments.fasta, *flags) for _ in range(3)]
ours, bed = median(runs), work / "dataset/sequences.bed"
again = rerun(work, "--fasta", arguments.fasta, *flags)
recipe = Path(__file__).with_name("serial_recipe.py")
serial = measure([sys.executable, recipe, arguments.fasta, bed, work / "serial"])
sizes = [folder_bytes(work / name / "tfrecords") for name in ("serial", "dataset")]

print_header(f"{ours.result['records']:,} windows", "Seconds", "CPU s", "Peak GB", "Shards, MB")
for name, run, size in zip(("Serial recipe", "genobeam"), (serial, ours), sizes, strict=True):
    print_row(
        name,
        f"{run.seconds:.1f}",
        f"{run.cpu_seconds:.1f}",
        f"{run.peak_gb:.2f}",
        f"{size / 1e6:.0f}",
    )
print(f"\n{serial.seconds / ours.seconds:.1f}x as fast, at {sizes[1] / sizes[0]:.2f}x the size.")
print(f"Runs: {', '.join(f'{run.seconds:.1f}' for run in runs)} s. Stages: {stages(ours)}.")
print(f"The same command again: {again.result['status']}, in {again.seconds:.1f} s.")
for name in ("serial", "cache"):
    shutil.rmtree(work / name)
