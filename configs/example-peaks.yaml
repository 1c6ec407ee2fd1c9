# An example job: a classifier's dataset, with a window on each row and a class in column 4.
fasta: genome.fa.gz
intervals: peaks.bed
label_column: 4
length: 2048
out: dataset
