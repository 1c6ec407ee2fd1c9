"""A million labelled rows of 200 bp: the build, and then the report, a reader and convert.

    python benchmarks/rows.py --fasta genome.fa --work DIR [--earlier CHECKOUT]

The build is set beside the serial recipe. The other three are set beside an earlier genobeam, on
the same dataset, if --earlier names a checkout of one.
"""

import argparse
import shutil
import sys
from pathlib import Path

import numpy as np
from measure import (
    GENOBEAM,
    build,
    environment,
    folder_bytes,
    measure,
    median,
    print_header,
    print_row,
    stages,
    unpacked,
)
from simulated import contigs_of

LENGTH = 200
READER = """
import sys, genobeam
dataset = genobeam.open_dataset(sys.argv[1])
batches = (batch for split in dataset.splits for batch in dataset.numpy(split, batch_size=256))
assert sum(len(batch["label"]) for batch in batches) == dataset.count()
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--rows", type=int, default=1_000_000)
parser.add_argument("--runs", type=int, default=3, help="Of genobeam's build.")
parser.add_argument("--earlier", type=Path)
parser.add_argument("--no-recipe", action="store_true")
arguments = parser.parse_args()
work = arguments.work.resolve()
fasta, bed, dataset = unpacked(arguments.fasta, work), work / "rows.bed", work / "dataset"

name, bases = next(iter(contigs_of(fasta).items()))
chance = np.random.default_rng(0)
starts = chance.choice(len(bases) - LENGTH, arguments.rows, replace=False).tolist()
with bed.open("w") as file:
    for number, (start, label) in enumerate(
        zip(starts, chance.normal(size=len(starts)), strict=True)
    ):
        file.write(f"{name}\t{start}\t{start + LENGTH}\trow{number}\t{label:.4f}\n")

flags = ["--fasta", fasta, "--intervals", bed, "--label-column", 5, "--length", LENGTH]
runs = [build(work, *flags) for _ in range(arguments.runs)]
found = {"genobeam": (ours := median(runs), dataset)}
print(f"Runs: {', '.join(f'{run.seconds:.1f}' for run in runs)} s. Stages: {stages(ours)}.")
if not arguments.no_recipe:
    (work / "serial").mkdir(exist_ok=True)
    recipe = [sys.executable, Path(__file__).with_name("serial_recipe.py"), fasta, bed]
    found["Serial recipe"] = measure([*recipe, work / "serial"]), work / "serial"
print_header(f"{arguments.rows:,} rows", "Seconds", "CPU s", "Peak GB", "Shards, MB", "Ratio")
for title, (run, folder) in found.items():
    figures = f"{run.seconds:.1f}", f"{run.cpu_seconds:.1f}", f"{run.peak_gb:.2f}"
    size = folder_bytes(folder / "tfrecords") / 1e6
    print_row(title, *figures, f"{size:.0f}", f"{run.seconds / ours.seconds:.1f}")

jobs = {
    "report": [*GENOBEAM, "report", dataset, "--out", work / "report.html"],
    "NumPy reader": [sys.executable, "-P", "-c", READER, dataset],
    "convert": [*GENOBEAM, "convert", dataset, "--encoding", "index", "--out", work / "converted"],
}
print_header("Job", "CPU seconds", "Earlier", "Ratio")
for title, job in jobs.items():
    seconds = []
    for checkout in [None, arguments.earlier] if arguments.earlier else [None]:
        shutil.rmtree(work / "converted", ignore_errors=True)
        seconds.append(measure(job, environment(work, checkout)).cpu_seconds)
    print_row(title, *(f"{each:.1f}" for each in seconds), f"{seconds[-1] / seconds[0]:.1f}")
