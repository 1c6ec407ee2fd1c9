"""Finds near-copies between windows, without an aligner.

`seeds` samples k-mers and pairs the places that share one. `search` lines those hits up into chains
and counts the differences along them. `pairs` finds the windows at both ends of each match.
`audit` applies --homology, and is where the other packages come in.
"""
