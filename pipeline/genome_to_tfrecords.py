"""A genome to validated TFRecords, as a plain Beam pipeline of genobeam's public transforms.

    python -m genobeam.pipeline.genome_to_tfrecords genome.fa dataset --length 4096

It gives the records of `genobeam build`, in the same order. Copy it to add steps of your own.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from genobeam.transforms import OneHotEncode, PlanWindows, ReadWindows, WriteDataset


def genome_to_tfrecords(pipeline: Any, fasta: str, out: str, **options: Any) -> Any:
    """Adds the four steps to a pipeline. The result holds the finished dataset's folder.

    Args:
        pipeline: A Beam pipeline, on any runner.
        fasta: The genome.
        out: The dataset's folder.
        options: Those of `genobeam build` for windows, labels and splits.
    """
    return (
        pipeline
        | PlanWindows(fasta, **options)  # {"chrom": "chr1", "start": 0, "end": 4096, "split": ...}
        | ReadWindows(fasta)  # with "sequence": b"ACgtN..."
        | OneHotEncode()  # with "sequence": an array of shape (4096, 4), by table lookup
        | WriteDataset(out)  # byte-packed Examples in shards, each read back with tf.data
    )


def main(words: Sequence[str] | None = None) -> None:
    """Runs the pipeline. Any flag that is not its own goes to Beam."""
    parser = argparse.ArgumentParser(description="Tiles a genome into a validated dataset.")
    parser.add_argument("fasta", help="The genome.")
    parser.add_argument("out", help="The folder to write.")
    parser.add_argument("--length", type=int, default=131072, help="The bases in each window.")
    parser.add_argument("--stride", type=int, help="The bases from one window to the next.")
    arguments, beam_flags = parser.parse_known_args(words)

    options = PipelineOptions(beam_flags)
    runner = options.view_as(StandardOptions).runner
    if runner is None:  # Beam's default, DirectRunner, would first download Prism
        runner = FnApiRunner()  # with two threads, since more would wait for the interpreter lock
        options = PipelineOptions(beam_flags, direct_num_workers=2, direct_running_mode=None)
    with beam.Pipeline(runner, options) as pipeline:
        genome_to_tfrecords(pipeline, **vars(arguments))


if __name__ == "__main__":
    main()
