"""What a container must do: store a shard's columns, stream them, and give chosen rows."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import ClassVar

import numpy as np

from genobeam.arrays import Array, Columns
from genobeam.dataset.layout import Files
from genobeam.dataset.manifest import FileInfo, Manifest, ShardInfo
from genobeam.records import batches, example
from genobeam.records.batches import Batch, Features, Packed


class Container(ABC):
    """The way in which one dataset's records lie in files.

    A container sets the first four attributes and has the four abstract methods. The rest are
    for special needs.

    The batches that it gives have the features asked for, in their stored dtypes and shapes, with
    text as arrays of `str` objects. Damage raises a ValidationError that names the file and, if
    possible, the record.
    """

    name: ClassVar[str]
    """The value of --format."""
    folder: ClassVar[str]
    """The dataset's subfolder that holds the shards."""
    suffix: ClassVar[str]
    """The ending of its shards' names, such as `.tfr`. No stray file in `folder` may have it."""
    compressions: ClassVar[tuple[str, ...]]
    """The compressions that it writes. The first is used unless --compression names another."""
    encoding: ClassVar[str | None] = None
    """The only encoding of sequence that it takes, if it does not take all."""
    is_native_to_tensorflow: ClassVar[bool] = False
    """Whether TensorFlow's own operations can read its shards, as `native=True` needs."""
    names_genome: ClassVar[bool] = False
    """Whether its records have the feature `genome` even if they are all of one."""
    how_to_load: ClassVar[str] = ""
    """A sentence on opening the dataset without genobeam, with `{!r}` for its folder."""
    reads_by_ranges: bool = False
    """Whether `take` reads only through `Files.ranges`, which itself notices a replacement."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    @abstractmethod
    def shard_files(self, split: str, number: int) -> tuple[str, ...]:
        """Returns the names of a shard's files, under `folder`. The first stands for the shard."""

    @abstractmethod
    def write(self, batches: Iterable[Batch], level: int | None) -> Iterator[tuple[int, bytes]]:
        """Yields a shard's content in pieces, each with its file's position in `shard_files`.

        The compression is `manifest.compression`, and `level` is --compression-level.
        """

    @abstractmethod
    def stream(
        self, files: Files, shard: ShardInfo, rows: range, features: Features
    ) -> Generator[Batch, None, None]:
        """Yields consecutive rows of a shard, in batches of a few megabytes.

        Records of varying length come one to a batch. It reads within `files.unchanged()`, so
        that no batch comes from a dataset that has replaced the one opened.
        """

    @abstractmethod
    def take(
        self, files: Files, shard: ShardInfo, rows: Sequence[int], features: Features
    ) -> Batch:
        """Returns these rows of a shard, which increase. The caller checks for a replacement."""

    # For a container with limits, or with files that belong to no shard.

    def check(self) -> None:  # noqa: B027
        """Raises an InputError if it cannot hold the manifest's records."""

    def shard_records(self, asked: int | None, fitting: int) -> int | None:
        """Returns how many records every shard must have, or None if shards may differ.

        Args:
            asked: The number that the user asked for.
            fitting: The number that fit in a shard of the usual size.
        """
        return None

    def totals(self, batch: Columns) -> Array:
        """Returns what `side_files` needs to know of a batch, to be summed over all of them."""
        return np.zeros(0)

    def side_files(self, totals: Array | None = None) -> dict[str, bytes]:
        """Returns the files that belong to no shard. The commit asks again, with `totals`."""
        return {}

    def record_files(self, shard: ShardInfo) -> list[FileInfo]:
        """Returns the files of a shard that readers check before they read any of it."""
        return shard.all_files

    def read_through(self, files: Files, shard: ShardInfo) -> None:
        """Reads all of a shard that is not as it was written, to raise an error that says how."""
        deque(
            self.stream(files, shard, range(shard.records), self.manifest.record_schema.features), 0
        )

    def unlisted_files(self, files: Files) -> list[str]:
        """Returns the files with records that another program wrote, and that no shard lists."""
        return []

    # A shuffle holds records one by one, each packed into bytes. A container whose files already
    # hold them so overrides these four together.

    def stream_packed(
        self, files: Files, shard: ShardInfo, rows: range, features: Features
    ) -> Generator[Sequence[Packed], None, None]:
        """Yields the records of `stream`, packed, in runs of a megabyte or two."""
        with closing(self.stream(files, shard, rows, features)) as stream:
            for batch in stream:
                records = self._packed(batch, features)
                sizes = np.fromiter(map(len, records), np.int64, len(records))
                yield from map(records.__getitem__, batches.cut(sizes))

    def take_packed(
        self, files: Files, shard: ShardInfo, rows: Sequence[int], features: Features
    ) -> list[Packed]:
        """Returns the records of `take`, packed."""
        return self._packed(self.take(files, shard, rows, features), features)

    def unpack(self, records: Sequence[Packed], features: Features) -> Batch:
        """Returns the batch of packed records, which may be from several shards."""
        return batches.unpack(records, features)

    def weight(self, record: Packed) -> int:
        """Returns the bytes that a packed record counts for in a shuffle buffer."""
        return batches.weight(record)

    def _packed(self, batch: Batch, features: Features) -> list[Packed]:
        """Packs each record with the size of its Example, so that all containers shuffle alike."""
        weights = example.sizes(batch, self.manifest.record_schema.features)
        return list(batches.pack(batch, features, weights))
