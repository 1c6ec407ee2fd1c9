"""What a container of records must be able to do."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from genobeam.core.arrays import Array, Columns
from genobeam.dataset.files import Files
from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.records.batches import Batch


class Container(ABC):
    """How one dataset's records lie in files. Whatever that is, it gives serialized Examples.

    Reading raises a ValidationError that names the file and the record, where one is damaged.
    """

    name: ClassVar[str]
    compressions: ClassVar[tuple[str, ...]]
    """The first is the default."""
    encoding: ClassVar[str | None] = None
    """The only encoding of sequence that it takes, if it does not take all."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    def check(self) -> None:  # noqa: B027
        """Raises an InputError if it cannot hold the manifest's records."""

    def shard_records(self, asked: int | None, fitting: int) -> int | None:
        """How many records every shard must have; None if shards may differ.

        Args:
            asked: By the user.
            fitting: In a shard of the usual size.
        """
        return None

    def totals(self, batch: Columns) -> Array:
        """What `side_files` needs to know of the records, to be summed over all of them."""
        return np.zeros(0)

    def side_files(self, totals: Array | None = None) -> dict[str, bytes]:
        """Files that belong to no shard: before writing, and again with `totals` at the commit."""
        return {}

    @abstractmethod
    def shard_files(self, split: str, number: int) -> tuple[str, ...]:
        """The names of a shard's files. The first stands for the shard."""

    @abstractmethod
    def write(self, batches: Iterable[Batch], level: int | None) -> Iterator[tuple[int, bytes]]:
        """A shard's content in pieces, each with the position of its file in `shard_files`."""

    @abstractmethod
    def stream(
        self, files: Files, shard: ShardInfo, start: int, stop: int
    ) -> Generator[bytes, None, None]:
        """Records `start..stop` of a shard."""

    @abstractmethod
    def fetch(self, files: Files, shard: ShardInfo, places: Sequence[int]) -> list[bytes]:
        """The records at these places of a shard, which increase.

        The caller checks afterwards that the dataset was not replaced meanwhile.
        """
