"""Thousands of tracks, with 256 open files at the most: time and memory against size.

The tracks are links to four files, but each row has its own scale, so each is read and binned.
The labelled spans do not touch.
"""

import argparse
import shutil
from pathlib import Path

from measure import build, print_header, print_row, stages
from simulated import assemble, write_table, write_track

SPANS = {"enformer": 114688, "borzoi": 196608}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--cases", nargs="+", default=["531x300", "531x3000", "5313x300"])
parser.add_argument("--preset", choices=SPANS, default="enformer")
arguments = parser.parse_args()
cases, span = [tuple(map(int, c.split("x"))) for c in arguments.cases], SPANS[arguments.preset]
work = arguments.work.resolve()
(work / "links").mkdir(parents=True, exist_ok=True)

lengths = assemble(arguments.fasta, work / "genome.fa", 390_000_000)
files = [work / f"track{n}.bw" for n in range(4)]
for seed, path in enumerate(files):
    if not path.exists():
        write_track(path, lengths, seed, background=(0.01, 0.03, 0.1, 0.3)[seed])
links = [work / "links" / f"{n}.bw" for n in range(max(cases)[0])]
for n, link in enumerate(links):
    link.unlink(missing_ok=True)
    link.symlink_to(files[n % len(files)])
rows = [
    f"{name}\t{start}\t{start + span}\ttrain\n"
    for name, length in lengths.items()
    for start in range(span, length - 2 * span, span + 1000)
]

print_header(
    "Tracks",
    "Windows",
    "Seconds",
    "CPU µs a track and window",
    "Peak GB",
    "Shards, GB",
    "Stages, s",
)
for tracks, windows in cases:
    write_table(work / "targets.txt", links[:tracks], scale_step=1e-4)
    (work / "rows.bed").write_text("".join(rows[:windows]))
    inputs = ["--fasta", work / "genome.fa", "--targets", work / "targets.txt"]
    options = [
        "--intervals",
        work / "rows.bed",
        "--preset",
        arguments.preset,
        "--transform",
        "baskerville",
    ]
    run = build(work, *inputs, *options, open_files=256)
    each = f"{1e6 * run.cpu_seconds / tracks / run.result['records']:.0f}"
    figures = f"{run.seconds:.1f}", each, f"{run.peak_gb:.2f}", f"{run.result['bytes'] / 1e9:.2f}"
    print_row(f"{tracks:,}", f"{run.result['records']:,}", *figures, stages(run))
for name in ("dataset", "cache"):
    shutil.rmtree(work / name)
