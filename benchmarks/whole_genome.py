"""Time and memory on a genome of 3.1 Gb, which is modelled on a real one.

The builds take turns, beside an earlier genobeam's if --earlier names a checkout of one.
"""

import argparse
import shutil
from pathlib import Path

from measure import in_turns
from simulated import assemble

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--size", type=int, default=3_100_000_000)
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--earlier", type=Path)
arguments = parser.parse_args()
work, genome = arguments.work, arguments.work / "genome.fa"
work.mkdir(parents=True, exist_ok=True)
assemble(arguments.fasta, genome, arguments.size)

flags = ["--fasta", genome]
cases = {"Earlier": (flags, arguments.earlier)} if arguments.earlier else {}
for others in ("--homology off --encoding bits --compression none", "--homology off", ""):
    cases[others or "genobeam"] = [*flags, *others.split()], None
in_turns(work, cases, arguments.runs)
genome.unlink()
for name in ("dataset", "cache"):
    shutil.rmtree(work / name)
