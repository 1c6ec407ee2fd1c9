"""genobeam beside baskerville's hound_data.py, on the same windows and 32 simulated tracks.

hound_data.py chooses the windows, and genobeam is given its sequences.bed.
"""

import argparse
import gzip
import os
import shutil
from pathlib import Path

import numpy as np
from measure import build, folder_bytes, measure, median, print_header, print_row, stages
from simulated import contigs_of, write_table, write_track

import genobeam

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--python", type=Path, required=True, help="One that has baskerville.")
parser.add_argument("--scripts", type=Path, required=True, help="The folder of hound_data.py.")
parser.add_argument("--stride", default="24576", help="The default gives 2,700 windows on 70 Mb.")
arguments = parser.parse_args()
work = arguments.work.resolve()
work.mkdir(parents=True, exist_ok=True)

fasta = work / "genome.fa"  # hound_data.py cannot read a compressed one
with (gzip.open if arguments.fasta.suffix == ".gz" else open)(arguments.fasta, "rb") as file:
    fasta.write_bytes(file.read())
lengths = {name: len(bases) for name, bases in contigs_of(fasta).items()}
files = [work / f"track{n}.bw" for n in range(32)]
for seed, path in enumerate(files):
    if not path.exists():
        write_track(path, lengths, seed, background=(0.05, 0.3, 1, 3)[seed % 4])
write_table(work / "targets.txt", files)

shutil.rmtree(work / "hound", ignore_errors=True)
folders = [arguments.python.parent, arguments.scripts, os.environ["PATH"]]
hound = measure(
    [
        *(arguments.python, arguments.scripts / "hound_data.py", "--local", "-p", "2", "-w", "128"),
        *("--stride", arguments.stride, "--stride_test", arguments.stride),
        *("-o", work / "hound", fasta, work / "targets.txt"),
    ],
    os.environ | {"PATH": os.pathsep.join(map(str, folders))},
)
flags = ["--fasta", fasta, "--targets", work / "targets.txt", "--encoding", "index"]
runs = [build(work, *flags, "--intervals", work / "hound/sequences.bed") for _ in range(3)]
ours = median(runs)

# Its exit status says nothing of its workers, so make sure that it did the same work.
theirs, mine = (genobeam.open_dataset(work / name) for name in ("hound", "dataset"))
for one, other in zip(theirs.numpy("test"), mine.numpy("test"), strict=True):
    np.testing.assert_array_equal(one["sequence"], other["sequence"])
    np.testing.assert_allclose(one["target"], other["target"], rtol=3e-3, atol=1e-4)

print_header(f"{mine.count():,} windows, 32 tracks", "Seconds", "CPU s", "Peak GB", "Shards, MB")
for name, folder, run in (("hound_data.py", "hound", hound), ("genobeam", "dataset", ours)):
    size = folder_bytes(work / folder / "tfrecords") / 1e6
    print_row(
        name, f"{run.seconds:.1f}", f"{run.cpu_seconds:.1f}", f"{run.peak_gb:.2f}", f"{size:.0f}"
    )
print(f"\n{hound.seconds / ours.seconds:.1f}x as fast.")
print(f"Runs: {', '.join(f'{run.seconds:.1f}' for run in runs)} s. Stages: {stages(ours)}.")
