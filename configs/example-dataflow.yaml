# An example job on Dataflow. Fill in the capitals, copy it into a bucket beside your data, and run
#   genobeam plan gs://BUCKET/example-dataflow.yaml
# and then the same with `build`. Paths are relative to this file. Flags override what it says.
preset: enformer
fasta: genome.fa.gz
targets: targets.txt
out: datasets/{fingerprint}
scratch: scratch  # keeps the binned tracks, so that the next version bins only what is new

workers: 32  # cores in all, so at most 8 of these machines
runner: DataflowRunner
runner_option:
  project: PROJECT
  region: us-central1  # the bucket's region
  temp_location: gs://BUCKET/temp
  machine_type: n2-standard-4
  disk_size_gb: 100
  # Without an image from deploy/build_image.py, each machine installs its packages as it starts.
  # sdk_container_image: IMAGE
