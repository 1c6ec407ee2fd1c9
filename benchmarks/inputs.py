"""Measures the check of a FASTA, the planning of large BED files, and the leakage audit.

    python benchmarks/inputs.py --fasta genome.fa --work scratch

The FASTA must be uncompressed, with regular lines, so that pyfaidx can index it too.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyfaidx

from genobeam.inputs import genome
from genobeam.inputs.fasta import NeedsCopy, scan_fasta
from genobeam.inputs.files import identify
from genobeam.inputs.text import TextFile
from genobeam.windows import leakage

_ROW = 200


def fastest(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return min(times)


def measure_fasta(fasta: Path, work: Path, repeats: int) -> None:
    def read() -> None:
        with open(fasta, "rb") as file:
            while file.read(1 << 20):
                pass

    def prepare() -> None:
        os.environ["GENOBEAM_CACHE"] = tempfile.mkdtemp(dir=work)
        genome.prepare(identify(str(fasta)))

    def index() -> None:
        pyfaidx.Faidx(str(fasta), os.path.join(tempfile.mkdtemp(dir=work), "fai")).close()

    read()  # so that every step finds the file in memory
    megabytes = fasta.stat().st_size / 1e6
    print(f"| {fasta.name}, {megabytes:,.0f} MB | Seconds | MB/s |\n|---|--:|--:|")
    for step, action in {
        "Plain read, from memory": read,
        "genobeam's check": lambda: scan_fasta(TextFile(str(fasta))),
        "genobeam's hash, check and cache entry": prepare,
        "pyfaidx's indexing": index,
    }.items():
        seconds = fastest(action, repeats)
        print(f"| {step} | {seconds:.3f} | {megabytes / seconds:,.0f} |", flush=True)


def write_rows(path: Path, fasta: Path, count: int) -> None:
    """Unsorted rows, each with its own name and a decimal label."""
    contigs, chance = genome.prepare(identify(str(fasta))).contigs, random.Random(0)
    usable = list(zip(contigs.names, contigs.lengths.tolist(), strict=True))
    chosen = chance.choices(usable, [max(length - _ROW, 0) for _, length in usable], k=count)
    with open(path, "w") as file:
        for number, (name, length) in enumerate(chosen):
            start = chance.randrange(length - _ROW)
            file.write(f"{name}\t{start}\t{start + _ROW}\tpeak{number}\t{chance.random():.6f}\n")


def measure_plan(fasta: Path, rows: Path, count: int) -> None:
    command = [sys.executable, "-m", "genobeam", "plan", "--json", "--fasta", str(fasta)]
    command += ["--intervals", str(rows), "--label-column", "5", "--length", str(_ROW)]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        assert run.stdout is not None
        result = json.loads(run.stdout.read())
        usage = os.wait4(run.pid, 0)[2]
    seconds = time.perf_counter() - began
    if "error" in result:
        sys.exit(result["error"])
    if sum(result["splits"].values()) + sum(result["dropped"].values()) != count:
        sys.exit(f"The plan does not account for all {count:,} rows.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    cpu = usage.ru_utime + usage.ru_stime
    print(f"| {count:,} | {seconds:.1f} | {cpu:.1f} | {peak:,.0f} |", flush=True)


def measure_leakage(folds: int, repeats: int) -> None:
    """A million Borzoi windows on 3.1 Gb, each in a random fold, so that all folds leak."""
    chance, names = np.random.default_rng(0), [f"fold{n}" for n in range(folds)]
    starts, split = chance.integers(3_100_000_000, size=10**6), chance.integers(folds, size=10**6)
    inputs, targets = (starts, starts + 524288), (starts + 163840, starts + 360448)
    seconds = fastest(lambda: leakage.count(names, split, inputs, targets), repeats)
    print(f"| {folds} | {seconds:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fasta", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="A folder for temporary files.")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000, 2_000_000])
    parser.add_argument("--repeats", type=int, default=3, help="Of each step but planning.")
    arguments = parser.parse_args()
    fasta = arguments.fasta.absolute()
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work.absolute()) as folder:
        try:
            measure_fasta(fasta, Path(folder), arguments.repeats)
        except (NeedsCopy, pyfaidx.UnsupportedCompressionFormat):
            sys.exit(f"{fasta} is compressed or irregular. Give a plain FASTA.")
        print("\n| BED rows planned | Seconds | CPU seconds | Peak MB |\n|--:|--:|--:|--:|")
        for count in arguments.rows:
            write_rows(Path(folder, "rows.bed"), fasta, count)
            measure_plan(fasta, Path(folder, "rows.bed"), count)
    print("\n| Splits in the audit of a million windows | Seconds |\n|--:|--:|")
    for folds in (3, 8):
        measure_leakage(folds, arguments.repeats)


if __name__ == "__main__":
    main()
