"""`PlanWindows | ReadWindows | OneHotEncode | WriteDataset` on Beam's stock DirectRunner."""

from unittest.mock import Mock

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.prism_runner import PrismRunner
from helpers import build, manifest, random_bases, shard_bytes, write_fasta

from genobeam.pipeline.genome_to_tfrecords import genome_to_tfrecords


def test_the_public_pipeline_gives_the_shards_of_build(isolated, tmp_path, monkeypatch):
    contigs = {
        "chr1": random_bases(2000, 1) + "N" * 200 + random_bases(1000, 2).lower(),
        "chr2": random_bases(1000, 3),
        "chr3": random_bases(500, 4),
    }
    fasta = str(write_fasta(tmp_path / "genome.fa", contigs))
    options = {"length": 100, "valid": "chr2", "test": "chr3"}
    build(fasta=fasta, out=tmp_path / "built", **options)

    prism = Mock(side_effect=AssertionError)  # DirectRunner would fall back after a failed download
    monkeypatch.setattr(PrismRunner, "run_pipeline", prism)
    flags = ["--runner=DirectRunner", f"--update_compatibility_version={beam.__version__}"]
    with beam.Pipeline(options=PipelineOptions(flags)) as pipeline:
        genome_to_tfrecords(pipeline, fasta, str(tmp_path / "piped"), **options)

    assert type(pipeline.runner) is beam.runners.DirectRunner
    prism.assert_not_called()
    assert manifest(tmp_path / "piped")["splits"] == {"train": 30, "valid": 10, "test": 5}
    assert shard_bytes(tmp_path / "piped") == shard_bytes(tmp_path / "built")
