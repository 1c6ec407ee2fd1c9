"""genobeam beside baskerville's hound_data.py, on the same windows and 64 simulated read pile-ups.

hound_data.py chooses the windows, which do not overlap, and genobeam is given its sequences.bed.
Without --python and --scripts, only the tracks are made, for a later run to use.
"""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np
from measure import (
    Run,
    build,
    folder_bytes,
    measure,
    median,
    print_header,
    print_row,
    stages,
    unpacked,
)
from simulated import contigs_of, write_pileup, write_table

import genobeam

BIN = 32
DENSITIES = {9_000: (32, 8), 57_000: (24, 4), 400_000: (8, 1)}
"""By intervals in a million bases: how many tracks, and how many of them are simulated.

Writing a bigWig is slow, so the others are copies. Each has its own file and its own scale, so
neither program can share any work between them.
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--python", type=Path, help="One that has baskerville.")
parser.add_argument("--scripts", type=Path, help="The folder of hound_data.py.")
parser.add_argument("--runs", type=int, default=3, help="Of genobeam.")
arguments = parser.parse_args()
work = arguments.work.resolve()
fasta = unpacked(arguments.fasta, work)  # hound_data.py cannot read a compressed one
lengths = {name: len(bases) for name, bases in contigs_of(fasta).items()}
files = []
for intervals, (tracks, simulated) in DENSITIES.items():
    for number in range(tracks):
        files.append(work / f"{intervals}-{number}.bw")
        if files[-1].exists():
            continue
        if number < simulated:
            write_pileup(work / "draft.bw", lengths, len(files), intervals)
        else:
            shutil.copy(work / f"{intervals}-{number % simulated}.bw", work / "draft.bw")
        (work / "draft.bw").rename(files[-1])
write_table(work / "targets.txt", files, scale_step=1 / 16)
if not (arguments.python and arguments.scripts):
    raise SystemExit


def hound() -> Run:
    shutil.rmtree(work / "hound", ignore_errors=True)
    folders = [arguments.python.parent, arguments.scripts, os.environ["PATH"]]
    command = [arguments.python, arguments.scripts / "hound_data.py", "--local", "-p", 2, "-w", BIN]
    command += ["-o", work / "hound", fasta, work / "targets.txt"]
    return measure(command, os.environ | {"PATH": os.pathsep.join(map(str, folders))})


def report(name: str, run: Run, folder: str) -> None:
    size = folder_bytes(work / folder / "tfrecords") / 1e6
    print_row(
        name, f"{run.seconds:.1f}", f"{run.cpu_seconds:.1f}", f"{run.peak_gb:.2f}", f"{size:.0f}"
    )


peer = hound()
windows = shutil.copy(work / "hound/sequences.bed", work)
flags = ["--fasta", fasta, "--targets", work / "targets.txt", "--encoding", "index", "--bin", BIN]
runs = [build(work, *flags, "--intervals", windows) for _ in range(arguments.runs)]
ours, mine = median(runs), genobeam.open_dataset(work / "dataset")
scratch = sum(path.stat().st_size for path in (work / "cache").rglob("*.f16"))
raw = 2 * mine.count() * 131072 // BIN * len(files)
print(f"Runs: {', '.join(f'{run.seconds:.1f}' for run in runs)} s. Stages: {stages(ours)}.")
print(f"Scratch: {scratch / 1e6:.0f} MB, {raw / scratch:.2f} times smaller than its float16 bins.")

title = f"{mine.count():,} windows, {len(files)} tracks"
print_header(title, "Seconds", "CPU s", "Peak GB", "Shards, MB")
report("genobeam", ours, "dataset")
report("hound_data.py", peer, "hound")
print(f"\n{peer.seconds / ours.seconds:.1f}x as fast.", flush=True)

theirs = genobeam.open_dataset(work / "hound")
# Its exit status says nothing of its workers, so make sure that it did the same work.
for one, other in zip(theirs.numpy("test"), mine.numpy("test"), strict=True):
    np.testing.assert_array_equal(one["sequence"], other["sequence"])
    np.testing.assert_allclose(one["target"], other["target"], rtol=3e-3, atol=1e-4)
print("The test splits agree.")
