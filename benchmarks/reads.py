"""A build from a BAM's cut sites, beside making a bigWig of them first.

    python benchmarks/reads.py --fasta genome.fa --work DIR

The peer is ChromBPNet's recipe: bedtools bamtobed, awk for the shift, bedtools genomecov, and a
bigWig. Its bigWig is then built too, and the two datasets must be equal. It needs bedtools and
samtools on the PATH.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from measure import build, measure, print_header, print_row, unpacked
from simulated import contigs_of

import genobeam

READ = 50
RECIPE = """
set -o pipefail
bedtools bamtobed -i "$1" | awk -v OFS='\\t' '{ if ($6 == "+") $2 += 4; else $3 -= 4; print }' |
    bedtools genomecov -bg -5 -i - -g "$2" >"$3"
"""
TO_BIGWIG = """
import sys, pybigtools
sizes = {name: int(size) for name, size in map(str.split, open(sys.argv[1]))}
rows = ((c, int(a), int(b), float(v)) for c, a, b, v in map(str.split, open(sys.argv[2])))
pybigtools.open(sys.argv[3], "w").write(sizes, rows)
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--reads", type=int, default=10_000_000)
arguments = parser.parse_args()
work = arguments.work.resolve()
fasta, bam, sizes = unpacked(arguments.fasta, work), work / "reads.bam", work / "sizes.txt"
name, bases = next(iter(contigs_of(fasta).items()))
sizes.write_text(f"{name}\t{len(bases)}\n")

chance = np.random.default_rng(0)
summits = chance.integers(2000, len(bases) - 2000, len(bases) // 20_000)
in_peaks = chance.normal(chance.choice(summits, arguments.reads // 3), 100).astype(int)
anywhere = chance.integers(len(bases) - READ, size=arguments.reads - len(in_peaks))
starts = np.sort(np.append(in_peaks, anywhere)).tolist()
flags = (16 * chance.integers(2, size=len(starts))).tolist()
with (work / "reads.sam").open("wb") as file:
    file.write(f"@SQ\tSN:{name}\tLN:{len(bases)}\n".encode())
    line = b"r%d\t%d\t" + name.encode() + b"\t%d\t60\t50M\t*\t0\t0\t%s\t" + b"F" * READ + b"\n"
    for number, (start, flag) in enumerate(zip(starts, flags, strict=True)):
        file.write(line % (number, flag, start + 1, bases[start : start + READ]))
output = f"{bam}##idx##{bam}.bai"
measure(["samtools", "view", "-1", "-@2", "--write-index", "-o", output, work / "reads.sam"])
(work / "reads.sam").unlink()
(work / "peaks.bed").write_text("".join(f"{name}\t{at - 150}\t{at + 150}\n" for at in summits))


def targets():
    batches = genobeam.open_dataset(work / "dataset").numpy("train", batch_size=256)
    return np.concatenate([batch["target"] for batch in batches])


job = ["--fasta", fasta, "--preset", "chrombpnet", "--intervals", work / "peaks.bed"]
job += ["--negatives", 1]
ours, our_targets = build(work, *job, "--targets", bam, "--cut-shift", "+4/-4"), targets()
steps = {
    "bedtools": measure(["bash", "-c", RECIPE, "-", bam, sizes, work / "cuts.bg"]),
    "The bigWig": measure(
        [sys.executable, "-c", TO_BIGWIG, sizes, work / "cuts.bg", work / "cuts.bw"]
    ),
    "Its build": build(work, *job, "--targets", work / "cuts.bw"),
}
np.testing.assert_array_equal(our_targets, targets())
print_header(f"{arguments.reads:,} reads, {ours.result['records']:,} windows", "Seconds", "Peak GB")
for title, run in (steps | {"genobeam, from the BAM": ours}).items():
    print_row(title, f"{run.seconds:.1f}", f"{run.peak_gb:.2f}")
ratio = sum(run.seconds for run in steps.values()) / ours.seconds
print(f"\n{ratio:.1f}x as fast. The targets are equal, and sum to {our_targets.sum():,.0f}.")
