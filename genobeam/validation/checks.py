"""What a source hands to validation: a check of single records."""

from collections.abc import Callable

from genobeam.records.schema import Record

Check = Callable[[int, Record], None]
"""Takes a record's place in its shard and the record as read back. Raises `Mismatch`."""


class Mismatch(Exception):
    """A record is not what its inputs say that it should be."""
