"""genobeam beside baskerville's hound_data.py, on the same windows and 64 simulated read pile-ups.

hound_data.py chooses the windows, which do not overlap, and genobeam is given its sequences.bed.
Without --python and --scripts, the windows tile the genome. --earlier adds an earlier genobeam.
"""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np
from measure import (
    Run,
    folder_bytes,
    measure,
    median,
    print_header,
    print_row,
    rerun,
    stages,
    unpacked,
)
from simulated import contigs_of, write_pileup, write_table

import genobeam

BIN, LENGTH = 32, 131072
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
parser.add_argument("--earlier", type=Path, help="A checkout of an earlier genobeam.")
parser.add_argument("--runs", type=int, default=3, help="Of each genobeam. 0 only makes tracks.")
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
if not arguments.runs:
    raise SystemExit


def hound() -> Run:
    shutil.rmtree(work / "hound", ignore_errors=True)
    folders = [arguments.python.parent, arguments.scripts, os.environ["PATH"]]
    command = [arguments.python, arguments.scripts / "hound_data.py", "--local", "-p", 2, "-w", BIN]
    command += ["-o", work / "hound", fasta, work / "targets.txt"]
    return measure(command, os.environ | {"PATH": os.pathsep.join(map(str, folders))})


def build(name: str, checkout: Path | None) -> Run:
    shutil.rmtree(work / name, ignore_errors=True)
    flags = ["--fasta", fasta, "--targets", work / "targets.txt", "--encoding", "index"]
    flags += ["--bin", BIN, "--intervals", windows, "--max-n", 1]  # the peer keeps windows of N
    return rerun(work / name, *flags, checkout=checkout)


found, windows = {}, work / "sequences.bed"
if arguments.python and arguments.scripts:
    found["hound_data.py"] = hound(), work / "hound"
    shutil.copy(work / "hound/sequences.bed", windows)
else:
    tiles = [(name, at) for name in lengths for at in range(0, lengths[name] - LENGTH, LENGTH)]
    windows.write_text("".join(f"{name}\t{at}\t{at + LENGTH}\ttrain\n" for name, at in tiles))
checkouts = {"genobeam": None} | ({"earlier": arguments.earlier} if arguments.earlier else {})
rounds = [[build(*each) for each in checkouts.items()] for _ in range(arguments.runs)]
for name, runs in zip(checkouts, zip(*rounds, strict=True), strict=True):
    found[name] = median(runs), work / name / "dataset"
    seconds = ", ".join(f"{run.seconds:.1f}" for run in runs)
    print(f"Runs of {name}: {seconds} s. Stages: {stages(median(runs))}.")
ours, mine = found["genobeam"][0], genobeam.open_dataset(work / "genobeam/dataset")
scratch = sum(path.stat().st_size for path in (work / "genobeam/cache").rglob("*.f16"))
raw = 2 * mine.count() * LENGTH // BIN * len(files)
print(f"Scratch: {scratch / 1e6:.0f} MB, {raw / scratch:.2f} times smaller than its float16 bins.")

title = f"{mine.count():,} windows, {len(files)} tracks"
print_header(title, "Seconds", "CPU s", "Peak GB", "Shards, MB", "Ratio")
for name, (run, folder) in found.items():
    figures = f"{run.seconds:.1f}", f"{run.cpu_seconds:.1f}", f"{run.peak_gb:.2f}"
    size = folder_bytes(folder / "tfrecords") / 1e6
    print_row(name, *figures, f"{size:.0f}", f"{run.seconds / ours.seconds:.1f}")
if "hound_data.py" not in found:
    raise SystemExit

theirs = genobeam.open_dataset(work / "hound")
# Its exit status says nothing of its workers, so make sure that it did the same work.
for one, other in zip(theirs.numpy("test"), mine.numpy("test"), strict=True):
    np.testing.assert_array_equal(one["sequence"], other["sequence"])
    np.testing.assert_allclose(one["target"], other["target"], rtol=3e-3, atol=1e-4)
print("The test splits agree.")
