"""Moved to split_map."""

from genobeam.windows.split_map import (
    AlignedAs,
    by_orthologue,
    by_position,
    other_length,
    with_their_copies,
)
from genobeam.windows.split_map import of_regions as split_map

__all__ = [
    "AlignedAs",
    "by_orthologue",
    "by_position",
    "other_length",
    "split_map",
    "with_their_copies",
]
