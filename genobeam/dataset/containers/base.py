"""What a container of records must be able to do, and the files that it reads."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

import numpy as np

from genobeam import storage
from genobeam.arrays import Array, Columns
from genobeam.dataset.manifest import FileInfo, Manifest, ShardInfo
from genobeam.errors import GenobeamError, ValidationError
from genobeam.records.batches import Batch

_END_BYTES = 1 << 14


class Files:
    """Gives only bytes of the dataset that was opened.

    A commit removes the manifest before it touches any other file. So bytes are the opened
    dataset's if the manifest is still the same *after* they were read.

    Args:
        folder: The dataset.
        marks: The files that tell it from any other: its manifest, where it has one.
    """

    def __init__(self, folder: str, marks: Iterable[str]) -> None:
        self.folder = folder
        self._stamps = {path: storage.stat(path) for path in marks}
        self._digests = {path: _digest(path) for path in self._stamps}

    def path(self, name: str) -> str:
        return storage.join(self.folder, name)

    def check_unchanged(self) -> None:
        """Raises a ValidationError if the folder no longer holds the dataset that was opened."""
        for path, digest in self._digests.items():
            stamp = storage.stat(path)
            if stamp != self._stamps[path]:
                if _digest(path) != digest:
                    raise ValidationError(
                        f"{self.folder} was replaced or removed after it was opened. Open it again."
                    ) from None
                self._stamps[path] = stamp  # only touched, or seen from another machine

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Goes around any reading. A replacement is blamed before the fault that it causes."""
        try:
            yield
        except (GenobeamError, OSError, ValueError):
            self.check_unchanged()
            raise
        self.check_unchanged()

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        with self.unchanged():
            return storage.read(self.path(name), start, size)

    def chunks(self, name: str, start: int = 0) -> Iterator[bytes]:
        """A file from `start` on."""
        for size in _chunk_sizes(self.folder):
            chunk = self.read(name, start, size)
            yield chunk
            if len(chunk) < size:
                return
            start += size


def hash_of_ends(path: str, size: int) -> str | None:
    """Returns the SHA-256 of a file's first and last bytes, or None if those are all it has."""
    if size <= 2 * _END_BYTES:
        return None
    ends = (storage.read(path, start, _END_BYTES) for start in (0, size - _END_BYTES))
    return hashlib.sha256(b"".join(ends)).hexdigest()


def has_other_ends(path: str, info: FileInfo) -> bool:
    """Returns whether a file of the right size starts or ends unlike the one that was written."""
    if info.ends:
        return hash_of_ends(path, info.size) != info.ends
    is_known = info.sha256 is not None and info.size <= 2 * _END_BYTES
    return is_known and hashlib.sha256(storage.read(path)).hexdigest() != info.sha256


def _chunk_sizes(path: str) -> Iterator[int]:
    """How much to ask for each time. Requests to an object store grow, since each one is slow."""
    size = 1 << 18
    while True:
        yield size
        if storage.is_remote(path):
            size = min(4 * size, 16 << 20)


def _digest(path: str) -> bytes | None:
    try:
        return hashlib.sha256(storage.read(path)).digest()
    except (FileNotFoundError, NotADirectoryError):
        return None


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
