# An example job on Flink. Fill in the capitals, copy it into a bucket beside your data, and run
#   genobeam plan s3://BUCKET/example-flink.yaml
# and then the same with `build`. Paths are relative to this file. Flags override what it says.
preset: enformer
fasta: genome.fa.gz
targets: targets.txt
out: datasets/{fingerprint}
scratch: scratch  # keeps the binned tracks, so that the next version bins only what is new

workers: 32  # the cluster needs this many free slots
runner: FlinkRunner
runner_option:
  flink_master: JOBMANAGER:8081
  # Beside each TaskManager, run an image from deploy/build_image.py with the argument
  # --worker_pool, and with the store's credentials. Its processes share one copy of the genome.
  environment_type: EXTERNAL
  environment_config: localhost:50000
