"""Runs jobs. Start with `genome_to_tfrecords`, which is the whole product as a short pipeline."""
