"""Times every feature through the command line, Python and the Beam transforms, at two sizes.

    python benchmarks/features.py --fasta genome.fa --work DIR [--earlier CHECKOUT] [--only WORD]

The genome needs 20 Mb, and `predict` needs torch. The command is timed as a whole process. Python
and Beam are timed in this process, with their imports done. Every build has an empty cache.
"""

import argparse
import logging
import os
import shutil
import time
from pathlib import Path

import apache_beam as beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from feature_inputs import Inputs
from measure import GENOBEAM, environment, measure, print_header, print_row

import genobeam
from genobeam import transforms


def tiles(given: Inputs, **options) -> dict:
    return {"fasta": given.genome, "length": 1024} | options


def rows(given: Inputs, **options) -> dict:
    return tiles(given, intervals=given.labelled_rows, label_column="5", length=100) | options


BUILDS = {
    "Tiles": tiles,
    "Eight bigWigs": lambda given: tiles(given, targets=given.bigwigs, bin=32),
    "A bedGraph": lambda given: tiles(given, targets=given.bedgraph, bin=32),
    "A BAM": lambda given: tiles(given, targets=given.bam, bin=32, count="coverage"),
    "Fragments": lambda given: tiles(given, targets=given.fragments, bin=32, count="coverage"),
    "Zarr": lambda given: tiles(given, targets=given.bigwigs, bin=32, format="zarr"),
    "Many shards": lambda given: tiles(given, records_per_shard=20),
    "Peaks and negatives": lambda given: tiles(given, intervals=given.peaks, negatives=1),
    "Labelled rows": rows,
    "Variants": lambda given: tiles(given, variants=given.variants, length=256),
    "A table of sequences": lambda given: {"sequences": given.reporter, "label_column": "activity"},
    "Genes": lambda given: tiles(given, intervals=given.genes, anchor="tss"),
    "Many contigs": lambda given: {"fasta": given.small_contigs, "length": 200},
}
_OF_SHARDS = ("records_per_shard",)
_NOT_IN_BEAM = {"format", "sequences"}
_OF_TRACKS = ("targets", "bin", "count")


def flags(options: dict) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def with_beam(out: Path, options: dict) -> None:
    fasta, stored = options["fasta"], {n: options[n] for n in _OF_SHARDS if n in options}
    planned = {n: v for n, v in options.items() if n not in ("fasta", *_OF_SHARDS, *_OF_TRACKS)}
    with beam.Pipeline(FnApiRunner()) as pipeline:
        windows = pipeline | transforms.PlanWindows(fasta, **planned)
        windows |= transforms.ReadWindows(fasta)
        if tracks := {name: options[name] for name in _OF_TRACKS if name in options}:
            windows |= transforms.AddTargets(**tracks)
        windows | transforms.OneHotEncode() | transforms.WriteDataset(out, **stored)


def read_with_beam(dataset: Path) -> None:
    with beam.Pipeline(FnApiRunner()) as pipeline:
        pipeline | transforms.ReadDataset(dataset) | beam.Map(len)


def validate_with_beam(dataset: Path) -> None:
    with beam.Pipeline(FnApiRunner()) as pipeline:
        pipeline | transforms.ValidateDataset(dataset)


def read(dataset: Path, reader: str) -> None:
    opened = genobeam.open_dataset(dataset)
    for _ in getattr(opened, reader)("train", batch_size=64, shuffle=True, reverse_complement=True):
        pass


def ways(given: Inputs):
    """Yields each feature's name, its command, and its calls from Python and from Beam."""
    out, kept = work / "out", given.folder / "dataset"
    for name, options_of in BUILDS.items():
        if is_wanted(name):
            options = options_of(given)
            has_beam = _NOT_IN_BEAM.isdisjoint(options)
            yield (
                name,
                ["build", "--out", out, *flags(options)],
                lambda options=options: genobeam.build(out=out, **options),
                (lambda options=options: with_beam(out, options)) if has_beam else None,
            )
    later = {
        "plan": (["plan", *flags(BUILDS["Eight bigWigs"](given))], None, None),
        "validate": (["validate", kept], None, lambda: validate_with_beam(kept)),
        "report": (["report", kept, "--out", work / "report.html"], None, None),
        "inspect": (["inspect", kept, "--record", "train:0"], None, None),
        "convert": (["convert", kept, "--encoding", "index", "--out", out], None, None),
        "predict": (["predict", kept, "--model", given.model, "--out", out], None, None),
        "Reading with NumPy": (None, lambda: read(kept, "numpy"), lambda: read_with_beam(kept)),
        "Reading with PyTorch": (None, lambda: read(kept, "torch"), None),
        "Reading with TensorFlow": (None, lambda: read(kept, "tensorflow"), None),
    }
    for name in filter(is_wanted, later):
        genobeam.build(out=kept, overwrite=True, **BUILDS["Eight bigWigs"](given))
        yield name, *later[name]
    if is_wanted("Scoring variants"):
        genobeam.build(out=kept, overwrite=True, **tiles(given, variants=given.few_variants))
        command = ["predict", kept, "--model", given.model, "--scores", "SUM,D2", "--out", out]
        yield "Scoring variants", command, None, None


def is_wanted(name: str) -> bool:
    return not arguments.only or any(word.lower() in name.lower() for word in arguments.only)


def start_afresh() -> None:
    for name in ("out", "cache"):
        shutil.rmtree(work / name, ignore_errors=True)


def command_seconds(command: list | None, checkout: Path | None = None) -> float | None:
    start_afresh()
    return command and measure([*GENOBEAM, *command], environment(work, checkout)).seconds


def call_seconds(call) -> float | None:
    start_afresh()
    started = time.monotonic()
    return call and (call(), time.monotonic() - started)[1]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--earlier", type=Path, help="A checkout whose command is timed too.")
parser.add_argument("--only", nargs="*", help="Words in the names of the features to time.")
parser.add_argument("--sizes", type=int, nargs="*", default=[1, 10])
arguments = parser.parse_args()
work = arguments.work.resolve()
os.environ["GENOBEAM_CACHE"] = str(work / "cache")
logging.disable(logging.WARNING)

inputs = [Inputs(arguments.fasta, work / f"size-{size}", size) for size in arguments.sizes]
with_beam(work / "out", tiles(inputs[0], length=65536))  # for the imports
earlier = ["The earlier command"] if arguments.earlier else []
print_header(f"Seconds at sizes {arguments.sizes}", "Command", "Python", "Beam", *earlier)
for sized in zip(*map(ways, inputs), strict=True):
    times = []
    for _, command, python, transform in sized:
        times.append([command_seconds(command), call_seconds(python), call_seconds(transform)])
        times[-1] += [command_seconds(command, arguments.earlier) for _ in earlier]
    columns = zip(*times, strict=True)
    print_row(sized[0][0], *(", ".join(f"{t:.1f}" for t in each if t) for each in columns))
