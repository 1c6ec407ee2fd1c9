"""genobeam beside the serial recipe, on the same windows of a FASTA.

    python benchmarks/sequence.py --fasta chrX.fa.gz --work DIR --stride 13107 [--earlier CHECKOUT]

If --earlier names a checkout of an earlier genobeam, the two take turns. Other flags go to `build`.
"""

import argparse
import shutil
from pathlib import Path

from measure import beside_recipe, in_turns, rerun

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--runs", type=int, default=3, help="Of each build.")
parser.add_argument("--earlier", type=Path)
parser.add_argument("--no-recipe", action="store_true")
arguments, others = parser.parse_known_args()
work, flags = arguments.work, ["--fasta", arguments.fasta, *others]

cases = {"Earlier": (flags, arguments.earlier)} if arguments.earlier else {}
ours = in_turns(work, cases | {"genobeam": (flags, None)}, arguments.runs)["genobeam"]
again = rerun(work, *flags)
print(f"\nThe same command again: {again.result['status']}, in {again.seconds:.1f} s.")
if not arguments.no_recipe:
    beside_recipe(work, arguments.fasta, work / "dataset/sequences.bed", ours)
shutil.rmtree(work / "cache")
