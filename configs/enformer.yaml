# Enformer: 896 bins of 128 bp, in the middle of 196,608 bp.
length: 196608
crop: 40960
bin: 128
encoding: uint8
transform: basenji2
