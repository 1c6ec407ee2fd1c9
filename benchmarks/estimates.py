"""The CPU time that `plan` estimates for a cluster, beside that of real builds on this machine.

The estimate is for the workers, so the time of the planning is taken off the build's. Both start
with an empty cache. The script fails if any estimate is out by more than a factor of two.
It needs the dask and reads extras, and no cluster.
"""

import argparse
import shutil
import sys
from pathlib import Path

import numpy as np
import pysam
from measure import GENOBEAM, build, environment, measure, print_header, print_row, unpacked
from simulated import contigs_of, write_pileup, write_table, write_track, write_w5

SMALL, READS, WORKERS = 6_000_000, 1_000_000, 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--only", help="Run only the jobs whose titles have this text.", default="")
arguments = parser.parse_args()
work = arguments.work.resolve()
fasta = unpacked(arguments.fasta, work)
name, bases = next(iter(contigs_of(fasta).items()))
(work / "small.fa").write_bytes(b">chr1\n" + bases[-SMALL:] + b"\n")
lengths, chance = {"chr1": SMALL}, np.random.default_rng(0)


def rows(contig: str, length: int, count: int) -> Path:
    starts = chance.integers(10_000, length - 10_000, count).tolist()
    path = work / f"{contig}-{count}.bed"
    path.write_text("".join(f"{contig}\t{at}\t{at + 200}\tr{at}\t{at % 7}\n" for at in starts))
    return path


def write_reads() -> None:
    starts = np.sort(chance.integers(SMALL - 300, size=READS)).tolist()
    sam = [b"@SQ\tSN:chr1\tLN:%d\n" % SMALL]
    for n, at in enumerate(starts):
        read = n, 16 * (n % 2), at + 1, bases[at - SMALL : at - SMALL + 50]
        sam.append(b"r%d\t%d\tchr1\t%d\t60\t50M\t*\t0\t0\t%s\t*\n" % read)
    (work / "reads.sam").write_bytes(b"".join(sam))
    pysam.view("-1", "-o", str(work / "reads.bam"), str(work / "reads.sam"), catch_stdout=False)
    fragments = (f"chr1\t{at}\t{at + 60 + at % 200}\tAAAC-1\t1\n" for at in starts)
    (work / "fragments.tsv").write_text("".join(fragments))


def tracks(**counts: int) -> list:
    """Each track is a link with its own scale, so that no work is shared."""
    links = []
    for file, count in counts.items():
        for number in range(count):
            links.append(work / f"{number}-{FILES[file]}")
            links[-1].unlink(missing_ok=True)
            links[-1].symlink_to(FILES[file])
    table = work / ("".join(f"{file}{count}" for file, count in counts.items()) + ".txt")
    write_table(table, links, scale_step=1e-4)
    return ["--fasta", work / "small.fa", "--targets", table]


FILES = {"sparse": "sparse.bw", "dense": "dense.bw", "steps": "steps.bw", "w5": "dense.w5"}
FILES |= {"bam": "reads.bam", "fragments": "fragments.tsv"}
if not (work / "fragments.tsv").exists():
    write_pileup(work / "sparse.bw", lengths, 0, 9_000)
    write_pileup(work / "dense.bw", lengths, 1, 400_000)
    write_track(work / "steps.bw", lengths, 2, background=3, step=10)
    write_w5(work / "dense.w5", work / "dense.bw")
    write_reads()

genome, peaks = ["--fasta", fasta], ["--intervals", rows("chr1", SMALL, 1000)]
labelled = ["--intervals", rows(name, len(bases), 300_000), "--label-column", 5]
cuts = ["--preset", "chrombpnet", *peaks, "--count", "cuts", "--cut-shift", "0/+1"]
JOBS = {
    # The model's costs come from jobs of these kinds.
    "Long windows": [*genome, "--stride", 26214],
    "Short rows": [*genome, *labelled, "--length", 200],
    "Sparse bigWigs": [*tracks(sparse=800), "--bin", 32],
    "Dense bigWigs": [*tracks(dense=80), "--bin", 128],
    "BAMs at peaks": [*tracks(bam=6), *cuts],
    "Fragments' coverage": [*tracks(fragments=40), "--count", "coverage", "--bin", 16],
    "zlib's level 4": [*genome, "--length", 16384, "--compression-level", 4],
    # No cost was taken from these.
    "Other: Zarr, tiles of 2 kb": [*genome, "--length", 2048, "--stride", 512, "--format", "zarr"],
    "Other: Borzoi's windows, w5 and bigWig": [*tracks(w5=8, steps=16), "--preset", "borzoi"],
    "Other: interpolated, at peaks": [
        *tracks(steps=100, sparse=50),
        *[*peaks, "--length", 1024, "--bin", 8, "--interpolate"],
    ],
    "Other: level 6, index": [*genome, "--encoding", "index", "--compression-level", 6],
    "Other: cuts of fragments at peaks": [*tracks(fragments=30), *cuts],
}

print_header("Job", "Build, CPU s", "Less planning", "Estimate", "Ratio")
ratios = []
for title, flags in JOBS.items():
    if arguments.only not in title:
        continue
    flags = [*flags, "--homology", "off", "--valid", 0, "--test", 0, "--workers", WORKERS]
    shutil.rmtree(work / "cache", ignore_errors=True)
    planning = measure([*GENOBEAM, "plan", *flags], environment(work)).cpu_seconds
    on_slurm = [*GENOBEAM, "plan", "--json", "--cluster", "slurm", *flags]
    needs = measure(on_slurm, environment(work)).result["cluster"]
    whole = build(work, *flags).cpu_seconds
    real, estimate = whole - planning, 3600 * needs["cpu_hours"]
    ratios.append(estimate / real)
    print_row(title, *(f"{figure:.1f}" for figure in (whole, real, estimate, ratios[-1])))
for folder in ("dataset", "cache"):
    shutil.rmtree(work / folder)
if not 0.5 <= min(ratios) <= max(ratios) <= 2:
    sys.exit("An estimate is out by more than a factor of two.")
