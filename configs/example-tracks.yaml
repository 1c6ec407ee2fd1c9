# An example job: copy it beside your data, and run `genobeam build example-tracks.yaml`.
# Paths are relative to this file. Flags override what it says.
preset: enformer
fasta: genome.fa.gz
targets: targets.txt
blacklist: blacklist.bed
exclude_contigs: [chrY, chrM]
valid: chr8
test: [chr9, chr10]
out: dataset
