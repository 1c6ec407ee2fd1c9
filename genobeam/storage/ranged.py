"""TRANSITION."""

from genobeam.storage import open_ranges

__all__ = ["open_ranges"]
