"""What a command must supply to have a dataset written: a source of records."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from genobeam.arrays import Columns
from genobeam.dataset.output import Output
from genobeam.inputs.files import InputFile
from genobeam.records import batches
from genobeam.records.batches import Batch
from genobeam.records.schema import Schema
from genobeam.tracks.bin_cache import BinCache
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


def each_batch(shard: Shard, rows: Columns, schema: Schema) -> Iterator[tuple[slice, Batch]]:
    """The places of each batch in the shard, and its planned features. There may be none."""
    for part in batches.cut(schema.record_bytes(rows.get("length", np.zeros(shard.count, int)))):
        yield part, {name: column[part] for name, column in rows.items()}


class Source(ABC):
    """Makes records, and checks them by a second route. It is pickled, and sent to workers."""

    store: BinCache | None = None
    """Tracks to be binned before any shard is written."""
    needs_tensorflow = False

    @property
    def later_files(self) -> tuple[str, ...]:
        """The names that `conclude` gives."""
        return ()

    @abstractmethod
    def files(self) -> list[InputFile]:
        """What `batches` reads, and which therefore must not change meanwhile."""

    @abstractmethod
    def batches(self, shard: Shard, rows: Columns) -> Iterator[Batch]:
        """The records, whole and in order, with the features of their planned rows."""

    @abstractmethod
    def checker(self, shard: Shard, rows: Columns, deep: bool) -> AbstractContextManager[Check]:
        """Re-derives records, given in order. Unless `deep`, it may sample their tracks."""

    def observer(self, shard: Shard, output: Output) -> Observer | None:
        """Sees every record of the shard as validation reads it back."""
        return None

    def conclude(self, observed: list[Any]) -> dict[str, Iterator[bytes]]:
        """Further files of the dataset, from each shard's `Observer.result()`."""
        return {}
