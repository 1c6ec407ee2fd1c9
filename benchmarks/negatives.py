"""What --negatives adds to the planning of a million peaks on a genome of 3.1 Gb."""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
from measure import measure, print_header, print_row
from simulated import assemble

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
arguments = parser.parse_args()
work, genome = arguments.work.resolve(), arguments.work / "genome.fa"
work.mkdir(parents=True, exist_ok=True)
lengths, chance = assemble(arguments.fasta, genome, 3_100_000_000), np.random.default_rng(0)
with (work / "peaks.bed").open("w") as file:
    for name, length in lengths.items():
        starts = chance.integers(length - 300, size=round(1e6 * length / sum(lengths.values())))
        file.writelines(f"{name}\t{start}\t{start + 300}\n" for start in starts.tolist())

command = [sys.executable, "-m", "genobeam", "plan", "--json", "--fasta", genome, "--length", 2114]
command += ["--intervals", work / "peaks.bed", "--homology", "off"]
print_header("Flags", "Windows", "Seconds", "Peak GB")
for flags in (["--negatives", 1], []):
    run = measure([*command, *flags], os.environ | {"GENOBEAM_CACHE": str(work / "cache")})
    figures = f"{run.result['records']:,}", f"{run.seconds:.1f}", f"{run.peak_gb:.2f}"
    print_row(" ".join(map(str, flags)), *figures)
    print(*(found.get("negatives", "") for found in run.result["readings"].values()))
genome.unlink()
