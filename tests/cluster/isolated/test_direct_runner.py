"""The public transforms on Beam's stock DirectRunner."""

from unittest.mock import Mock

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.prism_runner import PrismRunner
from helpers import NO_SPLITS, build, random_bases, shard_bytes, write_fasta

from genobeam.transforms import OneHotEncode, ReadWindows, WriteDataset


def test_the_public_pipeline_gives_the_shards_of_build(isolated, tmp_path, monkeypatch):
    contigs = {"chr1": random_bases(3000, 1), "chr2": random_bases(1000, 2)}
    fasta = write_fasta(tmp_path / "genome.fa", contigs)
    build(fasta=fasta, out=tmp_path / "built", length=100, records_per_shard=8, **NO_SPLITS)
    windows = [
        {"chrom": chrom, "start": start, "end": start + 100}
        for chrom, bases in contigs.items()
        for start in range(0, len(bases), 100)
    ]

    prism = Mock(side_effect=AssertionError)  # DirectRunner would fall back after a failed download
    monkeypatch.setattr(PrismRunner, "run_pipeline", prism)
    flags = ["--runner=DirectRunner", f"--update_compatibility_version={beam.__version__}"]
    with beam.Pipeline(options=PipelineOptions(flags)) as pipeline:
        (
            pipeline
            | beam.Create(windows)
            | ReadWindows(fasta)
            | OneHotEncode()
            | WriteDataset(tmp_path / "piped", records_per_shard=8)
        )

    assert type(pipeline.runner) is beam.runners.DirectRunner
    prism.assert_not_called()
    assert shard_bytes(tmp_path / "piped") == shard_bytes(tmp_path / "built")
