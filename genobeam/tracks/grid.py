"""TRANSITION."""

from genobeam.tracks.binning import BLACKLIST_MARGIN, Grid

__all__ = ["BLACKLIST_MARGIN", "Grid"]
