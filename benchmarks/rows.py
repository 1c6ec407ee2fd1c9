"""A million labelled rows of 200 bp: the build, and then the report, a reader and convert.

    python benchmarks/rows.py --fasta genome.fa --work DIR [--earlier CHECKOUT]

The build is set beside the serial recipe. If --earlier names a checkout of an earlier genobeam, all
four are set beside that too. Its other three jobs read the dataset that it built.
"""

import argparse
import shutil
import sys
from pathlib import Path

import numpy as np
from measure import (
    GENOBEAM,
    beside_recipe,
    build,
    environment,
    in_turns,
    measure,
    print_header,
    print_row,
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
parser.add_argument("--runs", type=int, default=3, help="Of each build.")
parser.add_argument("--earlier", type=Path)
parser.add_argument("--no-recipe", action="store_true")
arguments = parser.parse_args()
work = arguments.work.resolve()
fasta, bed, dataset = unpacked(arguments.fasta, work), work / "rows.bed", work / "dataset"

name, bases = next(iter(contigs_of(fasta).items()))
chance = np.random.default_rng(0)
unknown = np.cumsum(np.frombuffer(bases.upper(), np.uint8) == ord("N"), dtype=np.int32)
known = np.flatnonzero(unknown[LENGTH:] == unknown[:-LENGTH]) + 1  # which no default drops
starts = chance.choice(known, arguments.rows, replace=False).tolist()
with bed.open("w") as file:
    for number, (start, label) in enumerate(
        zip(starts, chance.normal(size=len(starts)), strict=True)
    ):
        file.write(f"{name}\t{start}\t{start + LENGTH}\trow{number}\t{label:.4f}\n")

flags = ["--fasta", fasta, "--intervals", bed, "--label-column", 5, "--length", LENGTH]
cases = {"Earlier": (flags, arguments.earlier)} if arguments.earlier else {}
ours = in_turns(work, cases | {"genobeam": (flags, None)}, arguments.runs)["genobeam"]
if not arguments.no_recipe:
    beside_recipe(work, fasta, bed, ours)

datasets = {None: dataset}
if arguments.earlier:  # which cannot read a later format
    datasets[arguments.earlier] = work / "earlier/dataset"
    build(work / "earlier", *flags, checkout=arguments.earlier)


def jobs(dataset):
    converted = work / "converted"
    return {
        "report": [*GENOBEAM, "report", dataset, "--out", work / "report.html"],
        "NumPy reader": [sys.executable, "-P", "-c", READER, dataset],
        "convert": [*GENOBEAM, "convert", dataset, "--encoding", "index", "--out", converted],
    }


print_header("Job", "CPU seconds", *["Earlier"] * bool(arguments.earlier), "Ratio")
for title in jobs(dataset):
    seconds = []
    for checkout, folder in datasets.items():
        shutil.rmtree(work / "converted", ignore_errors=True)
        seconds.append(measure(jobs(folder)[title], environment(work, checkout)).cpu_seconds)
    print_row(title, *(f"{each:.1f}" for each in seconds), f"{seconds[-1] / seconds[0]:.1f}")
