# Borzoi: 6,144 bins of 32 bp, in the middle of 524,288 bp.
length: 524288
crop: 163840
bin: 32
encoding: index
transform: borzoi
