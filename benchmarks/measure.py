"""Times a whole process, and finds the peak memory of it and all its children together."""

import contextlib
import gzip
import json
import os
import platform
import resource
import shutil
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, starmap
from pathlib import Path

import deflate
import psutil

GENOBEAM = [sys.executable, "-P", "-m", "genobeam"]


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    peak_gb: float
    stdout: str

    @property
    def result(self) -> dict:
        return json.loads(self.stdout)


def measure(command: list, env: dict | None = None, open_files: int | None = None) -> Run:
    def limit() -> None:
        if open_files:
            resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))

    os.sync()
    before, started, peak = os.times(), time.monotonic(), 0
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = psutil.Popen(
            list(map(str, command)), stdout=out, stderr=err, env=env, preexec_fn=limit
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(0.2)
        seconds, after = time.monotonic() - started, os.times()
        out.seek(0)
        err.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed:\n{err.read()[-3000:]}")
        return Run(seconds, sum(after[2:4]) - sum(before[2:4]), peak / 1e9, out.read())


def build(work: Path, *flags: object, **settings) -> Run:
    """`genobeam build` into `work/dataset`, with an empty cache."""
    for name in ("dataset", "cache"):
        shutil.rmtree(work / name, ignore_errors=True)
    return rerun(work, *flags, **settings)


def rerun(
    work: Path, *flags: object, open_files: int | None = None, checkout: Path | None = None
) -> Run:
    """The same, with whatever `work` already holds."""
    command = [*GENOBEAM, "build", "--json", "--out", work / "dataset"]
    return measure([*command, *flags], environment(work, checkout), open_files)


def environment(work: Path, checkout: Path | None = None) -> dict:
    """With the cache in `work`, and with the genobeam of `checkout` in place of this one."""
    other = {"PYTHONPATH": str(checkout.resolve())} if checkout else {}
    return os.environ | {"GENOBEAM_CACHE": str(work / "cache")} | other


def median(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def in_turns(work: Path, cases: dict[str, tuple[list, Path | None]], runs: int) -> dict[str, Run]:
    """Builds each case, which is some flags and a checkout, and prints the median runs.

    The ratios are to the last case, whose dataset is the one that is left.
    """
    found, sizes = {title: [] for title in cases}, {}
    for _ in range(runs):
        for title, (flags, checkout) in cases.items():
            found[title].append(build(work, *flags, checkout=checkout))
            sizes[title] = folder_bytes(work / "dataset/tfrecords") / 1e6
    medians = {title: median(own) for title, own in found.items()}
    titles = "Records", "Seconds", "Ratio", "CPU s", "Peak GB", "Shards, MB", "Stages, s", "Runs, s"
    print_header("Build", *titles)
    for title, run in medians.items():
        ratio = run.seconds / [*medians.values()][-1].seconds
        figures = f"{run.seconds:.1f}", f"{ratio:.2f}", f"{run.cpu_seconds:.1f}"
        each = ", ".join(f"{run.seconds:.1f}" for run in found[title])
        sized = f"{run.peak_gb:.2f}", f"{sizes[title]:.0f}"
        print_row(title, f"{run.result['records']:,}", *figures, *sized, stages(run), each)
    return medians


def beside_recipe(work: Path, fasta: Path, bed: Path, ours: Run) -> None:
    """Runs the serial recipe on some windows, and prints how it compares with a build."""
    (folder := work / "serial").mkdir(exist_ok=True)
    run = measure(
        [sys.executable, Path(__file__).with_name("serial_recipe.py"), fasta, bed, folder]
    )
    print_header("Peer", "Seconds", "Ratio", "CPU s", "Peak GB", "Shards, MB")
    figures = f"{run.seconds:.1f}", f"{run.seconds / ours.seconds:.1f}", f"{run.cpu_seconds:.1f}"
    size = folder_bytes(folder / "tfrecords") / 1e6
    print_row("Serial recipe", *figures, f"{run.peak_gb:.2f}", f"{size:.0f}")
    shutil.rmtree(folder)


def stages(run: Run) -> str:
    seconds = run.result["seconds"]
    return ", ".join(f"{stage} {taken:.1f}" for stage, taken in seconds.items() if stage != "total")


def unpacked(fasta: Path, work: Path) -> Path:
    """A plain copy of a FASTA, in `work`."""
    work.mkdir(parents=True, exist_ok=True)
    with (gzip.open if fasta.suffix == ".gz" else open)(fasta, "rb") as file:
        (work / "genome.fa").write_bytes(file.read())
    return work / "genome.fa"


def inflater(dataset: Path) -> Callable[[], int]:
    """What any reader must do: a call that inflates every block, and returns their records."""
    blocks, records = [], 0
    for path in dataset.glob("tfrecords/*.tfr"):
        content, index = path.read_bytes(), (dataset / f"index/{path.stem}.idx").read_bytes()
        firsts, starts = zip(*struct.iter_unpack("<qq", index), strict=True)
        own = [content[start:end] + b"\x03\0" for start, end in pairwise(starts)]
        blocks += [(block, len(zlib.decompress(block, -15))) for block in own]
        records += firsts[-1]
    return lambda: all(starmap(deflate.deflate_decompress, blocks)) and records


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def print_header(*titles: str) -> None:
    cores, memory = len(psutil.Process().cpu_affinity()), psutil.virtual_memory().total
    print(f"\n{platform.machine()}, {cores} cores, {memory / 1e9:.0f} GB\n")
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
