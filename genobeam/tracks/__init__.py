"""Targets: coverage tracks, pooled into bins."""
