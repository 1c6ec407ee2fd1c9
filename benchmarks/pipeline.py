"""The pipeline of public transforms beside `genobeam build`, on the same windows of a FASTA.

python benchmarks/pipeline.py --fasta chrX.fa.gz --work DIR --stride 13107
"""

import argparse
import hashlib
import shutil
import sys
import zlib
from pathlib import Path

from measure import Run, build, environment, measure, median, print_header, print_row

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--runs", type=int, default=3)
arguments, flags = parser.parse_known_args()
fasta, work = arguments.fasta, arguments.work


def pipeline() -> Run:
    """The pipeline into `work/piped`, with an empty cache."""
    for name in ("piped", "cache"):
        shutil.rmtree(work / name, ignore_errors=True)
    module = [sys.executable, "-P", "-m", "genobeam.pipeline.genome_to_tfrecords"]
    return measure([*module, fasta, work / "piped", *flags], environment(work))


def shards(name: str) -> dict:
    """The hash of each decompressed shard."""
    paths = (work / name / "tfrecords").iterdir()
    return {p.name: hashlib.sha256(zlib.decompress(p.read_bytes())).digest() for p in paths}


pairs = [(build(work, "--fasta", fasta, *flags), pipeline()) for _ in range(arguments.runs)]
built, piped = map(median, zip(*pairs, strict=True))
if shards("dataset") != shards("piped"):
    sys.exit("The pipeline's shards differ from those of genobeam build.")

print_header(f"{built.result['records']:,} windows", "Seconds", "CPU s", "Peak GB")
for name, run in (("genobeam build", built), ("The four transforms", piped)):
    print_row(name, f"{run.seconds:.1f}", f"{run.cpu_seconds:.1f}", f"{run.peak_gb:.2f}")
print(f"\nThe same shards, in {piped.seconds / built.seconds:.1f}x the time.")
shutil.rmtree(work / "cache")
