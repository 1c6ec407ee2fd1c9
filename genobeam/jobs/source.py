"""What a command must supply to have a dataset written: a source of records."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from genobeam.core.arrays import Columns
from genobeam.dataset.output import Output
from genobeam.inputs.files import InputFile
from genobeam.records.schema import Record
from genobeam.tracks.store import TrackStore
from genobeam.validation.checks import Check, Observer


@dataclass(frozen=True)
class Shard:
    split: str
    number: int
    first: int
    """The place of its first record in the whole dataset."""
    count: int
    files: tuple[str, ...] = ()
    """Their names, where the shard is to be written."""

    @property
    def file(self) -> str:
        """The file that stands for the shard."""
        return self.files[0]


def each_row(shard: Shard, rows: Columns) -> Iterator[Record]:
    """Each record's planned features. There may be none."""
    columns = (column.tolist() for column in rows.values())
    for _, *values in zip(range(shard.count), *columns, strict=True):
        yield dict(zip(rows, values, strict=True))


class Source(ABC):
    """Makes records, and checks them by a second route. It is pickled, and sent to workers."""

    store: TrackStore | None = None
    """Tracks to be binned before any shard is written."""
    needs_tensorflow = False

    @property
    def later_files(self) -> tuple[str, ...]:
        """The names that `conclude` gives."""
        return ()

    @abstractmethod
    def files(self) -> list[InputFile]:
        """What `records` reads, and which therefore must not change meanwhile."""

    @abstractmethod
    def records(self, shard: Shard, rows: Columns) -> Iterator[Record]:
        """Each record whole, with the features of its planned row."""

    @abstractmethod
    def checker(self, shard: Shard, rows: Columns, deep: bool) -> AbstractContextManager[Check]:
        """Re-derives records, given in order. Unless `deep`, it may sample their tracks."""

    def observer(self, shard: Shard, output: Output) -> Observer | None:
        """Sees every record of the shard as validation reads it back."""
        return None

    def conclude(self, observed: list[Any]) -> dict[str, Iterator[bytes]]:
        """Further files of the dataset, from each shard's `Observer.result()`."""
        return {}
