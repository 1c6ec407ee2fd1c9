"""Finds near-copies between windows, without an aligner.

`seeds` samples k-mers and pairs the places that share one. `chains` lines those hits up, `align`
counts the differences along them, and `search` drives the three. `pairs` finds the windows at both
ends of each match. `audit` applies --homology, and is where the other packages come in.
"""
