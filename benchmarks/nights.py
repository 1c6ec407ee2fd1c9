"""Three nights of a series with 64 tracks: the first, one with 2% more rows, and one more track.

The new rows are spread over the genome, and the new track comes first in the table. Each later
night's binning should take under a tenth of the first night's.
"""

import argparse
import shutil
from pathlib import Path

from measure import GENOBEAM, environment, measure, print_header, print_row, stages, unpacked
from simulated import contigs_of, write_pileup, write_table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--pileup", type=Path, help="A bigWig for the tracks. By default one is made.")
parser.add_argument("--tracks", type=int, default=64)
parser.add_argument("--length", type=int, default=131072)
parser.add_argument("--rows", type=int, help="The most. By default they tile the genome.")
arguments = parser.parse_args()
work, length = arguments.work.resolve(), arguments.length
fasta = unpacked(arguments.fasta, work)
lengths = {name: len(bases) for name, bases in contigs_of(fasta).items()}
pileup = arguments.pileup or work / "pileup.bw"
if not pileup.exists():
    write_pileup(work / "draft.bw", lengths, 0, 57_000)
    (work / "draft.bw").rename(pileup)
# Each link has its own scale, so no track shares any work with another.
links = [work / f"{number}.bw" for number in range(arguments.tracks + 1)]
for link in links:
    link.unlink(missing_ok=True)
    link.symlink_to(pileup.resolve())
write_table(work / "targets.txt", links, scale_step=1 / 16)
heading, added, *tracks = (work / "targets.txt").read_text().splitlines(keepends=True)
rows = [
    f"{name}\t{start}\t{start + length}\ttrain\n"
    for name, size in lengths.items()
    for start in range(0, size - length, length)
][: arguments.rows]
fewer = [row for number, row in enumerate(rows) if number % 51 != 25]
nights = {
    "First": (fewer, tracks),
    "2% more rows": (rows, tracks),
    "One more track": (rows, [added, *tracks]),
}

for name in ("series", "cache"):
    shutil.rmtree(work / name, ignore_errors=True)
titles = "Night", "Windows", "Tracks", "Reused", "Binning, s", "Of the first's"
print_header(*titles, "Seconds", "CPU s", "Stages, s")
first = None
for name, (windows, table) in nights.items():
    (work / "rows.bed").write_text("".join(windows))
    (work / "targets.txt").write_text("".join([heading, *table]))
    command = [*GENOBEAM, "build", "--json", "--out", work / "series/{fingerprint}"]
    command += ["--fasta", fasta, "--intervals", work / "rows.bed", "--length", length]
    command += ["--targets", work / "targets.txt", "--encoding", "index", "--bin", 32]
    run = measure(command, environment(work))
    binning, reuse = run.result["seconds"]["bin"], run.result["reuse"]
    first = first or binning
    sizes = f"{run.result['records']:,}", len(table), f"{reuse['reused'] / sum(reuse.values()):.1%}"
    times = f"{binning:.2f}", f"{binning / first:.1%}", f"{run.seconds:.1f}"
    print_row(name, *sizes, *times, f"{run.cpu_seconds:.1f}", stages(run))
