"""What a source hands to validation: a check of single records, and observers of all."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from genobeam.arrays import Columns
from genobeam.records.schema import Record

Check = Callable[[int, Record], None]
"""Takes a record's place in its shard and the record as read back. Raises `Mismatch`."""


class Mismatch(Exception):
    """A record is not what its inputs say that it should be."""


class Observer(ABC):
    @abstractmethod
    def add(self, batch: Columns) -> None: ...

    @abstractmethod
    def result(self) -> Any:
        """Something small, since it crosses a shuffle."""
