# Basenji2: 896 bins of 128 bp, in the middle of 131,072 bp.
length: 131072
crop: 8192
bin: 128
encoding: uint8
transform: basenji2
