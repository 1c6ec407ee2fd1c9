"""Adds a per-base feature to a dataset in two ways: with `build`, and in a Beam pipeline.

The feature marks the C of each CpG, on the strand that is stored.

    genobeam demo
    python examples/custom_feature.py genobeam-demo/inputs/genome.fa cpg
"""

import sys

import apache_beam as beam
import numpy as np
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import genobeam
from genobeam.transforms import OneHotEncode, ReadWindows, WriteDataset

LENGTH = 1024


def cpg(window):
    letters = np.frombuffer(window["sequence"].upper(), "S1")
    return np.append((letters[:-1] == b"C") & (letters[1:] == b"G"), False)


def with_build(fasta, out):
    feature = genobeam.Feature("bool", per="base", make=cpg)
    return genobeam.build(fasta=fasta, out=out, length=LENGTH, features={"cpg": feature})


def with_beam(fasta, windows, out):
    with beam.Pipeline(FnApiRunner()) as pipeline:  # DirectRunner would first download Prism
        (
            pipeline
            | beam.Create(windows)
            | ReadWindows(fasta)
            | beam.Map(lambda window: window | {"cpg": cpg(window)})
            | OneHotEncode()
            | WriteDataset(out, features={"cpg": genobeam.Feature("bool", per="base")})
        )
    return genobeam.open_dataset(out)


def main(fasta, folder):
    built = with_build(fasta, f"{folder}/built")
    windows = [
        {"chrom": record["chrom"], "start": record["start"], "end": record["end"], "split": split}
        for split in built.splits
        for record in built.numpy(split)
    ]
    for dataset in (built, with_beam(fasta, windows, f"{folder}/piped")):
        batch = next(iter(dataset.numpy("train", batch_size=4, length=512, shift=3)))
        print(f"{dataset.path}: cpg {batch['cpg'].shape}, with {batch['cpg'].sum()} sites")


if __name__ == "__main__":
    main(*sys.argv[1:])
