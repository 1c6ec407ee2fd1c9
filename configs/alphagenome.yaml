# AlphaGenome: 1,048,576 bp with 1,024 bp more on each side, in tiles that share no base.
# Read it with length=1048576 and, to train, jitter=1024.
# Its transform stores unscaled sums, and gives each output its bins by name.
length: 1050624
encoding: index
transform: alphagenome
