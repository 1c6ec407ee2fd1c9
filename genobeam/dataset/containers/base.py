"""What a container of records must be able to do."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import ClassVar

from genobeam.dataset.files import Files
from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.records.schema import Record


class Container(ABC):
    """How one dataset's records lie in files. Whatever that is, it gives serialized Examples.

    Reading raises a ValidationError that names the file and the record, where one is damaged.
    """

    name: ClassVar[str]

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    @abstractmethod
    def shard_files(self, split: str, number: int) -> tuple[str, ...]:
        """The names of a shard's files. The first stands for the shard."""

    @abstractmethod
    def write(self, records: Iterable[Record], level: int | None) -> Iterator[tuple[int, bytes]]:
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
