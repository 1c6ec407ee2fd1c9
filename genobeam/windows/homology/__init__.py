"""Finds near-copies between windows, without an aligner.

`seeds` samples k-mers, `chains` lines up those that two places share, `compare` counts the
differences along each chain, and `pairs` finds the windows at both ends. `search` runs the first
three, and `audit` applies --homology.
"""
