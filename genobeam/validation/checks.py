"""What validation calls as it reads records back: checks of each, and accumulators over all.

Each shard's task shows its records to an `Observer`, whose result is that shard's part. The parts
are then merged in one place, in the order of the shards. Each task makes its own accumulator, so
one that only a job's tasks use can be its own observer.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from genobeam.arrays import Columns
from genobeam.records.schema import Record

if TYPE_CHECKING:
    from genobeam.dataset.manifest import Manifest


Check = Callable[[int, Record], None]
"""Takes a record's place in its shard and the record as read back. Raises `Mismatch`."""


class Mismatch(Exception):
    """A record is not what its inputs say that it should be."""


Result_co = TypeVar("Result_co", covariant=True)


class Observer(Protocol):
    """Sees each record of one shard, in order."""

    def add(self, batch: Columns) -> None:
        """Takes the shard's next records."""

    def result(self) -> Any:
        """Returns the shard's part, which can be pickled."""


class Accumulator(Protocol[Result_co]):
    """Gathers something over all shards. It is cheap to make."""

    def observer(self, shard: int) -> Observer:
        """Returns an observer for the shard with this number."""

    def merge(self, part: Any) -> None:
        """Takes the next shard's part."""

    def finish(self, manifest: "Manifest") -> Result_co:
        """Returns what was gathered, given the manifest that lists the shards."""
