# ChromBPNet: 1,000 bins of 1 bp in the middle of 2,114 bp, with 500 bp more on each side of both.
# Read it with length=2114, bins=1000 and, to train, jitter=500.
length: 3114
crop: 557
bin: 1
