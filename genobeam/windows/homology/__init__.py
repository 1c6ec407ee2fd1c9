"""Finds near-copies between windows, without an aligner.

`seeds` samples k-mers, `hits` pairs the places that share one, `chains` lines those up, `compare`
counts the differences along each chain, and `pairs` finds the windows at both ends. `search` runs
the first four, and `audit` applies --homology.
"""
