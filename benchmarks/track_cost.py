"""What one more track costs for each window, by preset and by how finely the track is stored.

Two builds differ only in their number of tracks, so start-up and the sequence cancel out. Each row
of the table has its own link and scale, so each is read and binned. The labelled spans do not
overlap.
"""

import argparse
import shutil
from pathlib import Path

from measure import build, print_header, print_row
from simulated import assemble, write_table, write_track, write_w5

PRESETS = ("enformer", "borzoi")
WINDOWS, SPACING, FEW = 40, 200_000, 4
BACKGROUND = 3  # so that 95% of the steps are covered

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
arguments = parser.parse_args()
work = arguments.work.resolve()
work.mkdir(parents=True, exist_ok=True)

lengths = assemble(arguments.fasta, work / "genome.fa", (WINDOWS + 6) * SPACING)
centres = range(2 * SPACING, (WINDOWS + 2) * SPACING, SPACING)
(work / "rows.bed").write_text("".join(f"chr1\t{at}\t{at + 1}\ttrain\n" for at in centres))
for step in (50, 10, 1):
    write_track(work / f"{step}.bw", lengths, 0, BACKGROUND, step)
write_w5(work / "1.w5", work / "1.bw")


def cpu_seconds(file: str, tracks: int, preset: str) -> float:
    links = [work / f"link{n}-{file}" for n in range(tracks)]
    for link in links:
        link.unlink(missing_ok=True)
        link.symlink_to(file)
    write_table(work / "targets.txt", links, scale_step=1e-4)
    inputs = ["--fasta", work / "genome.fa", "--intervals", work / "rows.bed"]
    options = ["--targets", work / "targets.txt", "--preset", preset, "--transform", "baskerville"]
    return build(work, *inputs, *options).cpu_seconds


print_header("CPU µs a track and window", *PRESETS)
for title, file, tracks in (
    ("bigWig, a value every 50 bp", "50.bw", 2048),
    ("bigWig, every 10 bp", "10.bw", 1024),
    ("bigWig, every base", "1.bw", 128),
    ("w5, every base", "1.w5", 512),
):
    added = [cpu_seconds(file, FEW + tracks, p) - cpu_seconds(file, FEW, p) for p in PRESETS]
    print_row(title, *(f"{1e6 * seconds / tracks / WINDOWS:,.0f}" for seconds in added))
for name in ("dataset", "cache"):
    shutil.rmtree(work / name)
