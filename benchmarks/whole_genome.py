"""Time and memory on genomes of 300 Mb and 3.1 Gb, assembled from shuffled pieces of a real one."""

import argparse
import shutil
import sys
from pathlib import Path

from measure import build, measure, print_header, print_row, stages
from simulated import assemble

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
arguments = parser.parse_args()
work, genome = arguments.work, arguments.work / "genome.fa"
work.mkdir(parents=True, exist_ok=True)

report_cost = [sys.executable, Path(__file__).with_name("report_cost.py"), work / "dataset"]

titles = "Genome", "Flags", "Windows", "Seconds", "Peak GB", "Shards, GB", "Stages, s"
print_header(*titles, "Report, CPU s")
for size in (300_000_000, 3_100_000_000):
    assemble(arguments.fasta, genome, size)
    for flags in ([], ["--encoding", "bits", "--compression", "none"]):
        run = build(work, "--fasta", genome, *flags)
        figures = f"{run.result['records']:,}", f"{run.seconds:.1f}", f"{run.peak_gb:.2f}"
        print_row(
            f"{size / 1e9} Gb",
            " ".join(flags),
            *figures,
            f"{run.result['bytes'] / 1e9:.2f}",
            stages(run),
            f"{float(measure(report_cost).stdout):.2f}",
        )
genome.unlink()
for name in ("dataset", "cache"):
    shutil.rmtree(work / name)
