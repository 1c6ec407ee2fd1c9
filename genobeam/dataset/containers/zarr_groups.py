"""A Zarr group for each split and an array for each feature, as baskerville trains on.

An array has one file for each shard, in Zarr's sharding format: chunks of rows, then their index.
So a shard is written by one task, in few files, and one row is read by byte ranges.
"""

import importlib.util
import json
import math
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from genobeam.arrays import Array, Columns
from genobeam.dataset import layout
from genobeam.dataset.containers.base import Container, Files
from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.errors import InputError, quote
from genobeam.records import example
from genobeam.records.batches import Batch, rows
from genobeam.records.schema import StoredFeature, widen
from genobeam.storage.object_store import missing_extra

if TYPE_CHECKING:
    from genobeam.dataset.containers.zarr_arrays import SplitReader

_NAME = re.compile(r"(?!__|zarr\.json$)\w[\w.-]*")


def require_zarr() -> None:
    if importlib.util.find_spec("zarr") is None:
        raise missing_extra("Zarr datasets need", "zarr")


class ZarrGroups(Container):
    name = "zarr"
    encoding = "index"
    compressions = ("zstd",)

    def __init__(self, manifest: Manifest) -> None:
        require_zarr()
        super().__init__(manifest)
        features = manifest.record_schema.features
        self._features = {name: features[name] for name in sorted(features, key="sequence".__ne__)}
        self._readers: dict[str, SplitReader] = {}

    def check(self) -> None:
        if "sequence" not in self._features or self.manifest.record_schema.length is None:
            raise InputError(
                "--format zarr needs records with a sequence of one length. Use --format tfrecord."
            )
        if "target" in self._features and self.manifest.record_schema.target != "target":
            raise InputError(
                "In --format zarr, baskerville takes 'target' for the tracks of a targets table, "
                "and would pass yours over. Rename your feature, or use --format tfrecord."
            )
        for name, feature in self._features.items():
            if not all(feature.shape):
                raise InputError(
                    f"--format zarr cannot store {quote(name)}, whose shape is empty or differs "
                    "between records. Pad it to one shape, or use --format tfrecord."
                )
            if not _NAME.fullmatch(name):
                raise InputError(
                    f"--format zarr cannot name an array {quote(name)}. Use letters, digits, "
                    "dots, hyphens and underscores, or use --format tfrecord."
                )

    def shard_records(self, asked: int | None, fitting: int) -> int:
        """Unless one is asked for, a round number, which can be divided into chunks."""
        largest = max(self.manifest.splits.values())
        if asked is not None and asked < largest:
            return asked
        count = largest if asked else min(fitting, largest)
        unit = 1 << max(count.bit_length() - 3, 0)
        return math.ceil(count / unit) * unit

    def shard_files(self, split: str, number: int) -> tuple[str, ...]:
        return tuple(
            f"{layout.array_folder(split, name)}/c.{number}" + ".0" * len(feature.shape)
            for name, feature in self._features.items()
        )

    def side_files(self, totals: Array | None = None) -> dict[str, bytes]:
        documents: dict[str, Any] = {}
        for split, count in self.manifest.splits.items():
            documents[layout.group_folder(split)] = {"node_type": "group", "attributes": {}}
            for name, feature in self._features.items():
                attributes = {}
                if feature.channels == "tracks" and totals is not None:
                    bins = sum(self.manifest.splits.values()) * (feature.shape[0] or 0)
                    attributes["mean"] = (totals / bins).tolist()
                about = self._writer(feature).metadata(count) | {"attributes": attributes}
                documents[layout.array_folder(split, name)] = about
        return {
            f"{folder}/zarr.json": json.dumps({"zarr_format": 3} | about, indent=1).encode()
            for folder, about in documents.items()
        }

    def totals(self, batch: Columns) -> Array:
        """The sum of each track, for the `mean` that baskerville's specificity metric uses."""
        if (target := self.manifest.record_schema.target) is None:
            return super().totals(batch)
        return np.asarray(widen(batch[target]).sum(axis=(0, 1), dtype=np.float64))

    def write(self, batches: Iterable[Batch], level: int | None) -> Iterator[tuple[int, bytes]]:
        writers = {name: self._writer(feature) for name, feature in self._features.items()}
        for record in chain.from_iterable(map(rows, batches)):
            for position, (name, writer) in enumerate(writers.items()):
                if chunk := writer.add(record[name]):
                    yield position, chunk
        for position, writer in enumerate(writers.values()):
            yield position, writer.finish()

    def stream(
        self, files: Files, shard: ShardInfo, start: int, stop: int
    ) -> Generator[bytes, None, None]:
        batches = self._reader(files, shard).batches(shard, start, stop)
        while True:
            with files.unchanged():
                batch = next(batches, None)
            if batch is None:
                return
            yield from self._serialized(batch)

    def fetch(self, files: Files, shard: ShardInfo, places: Sequence[int]) -> list[bytes]:
        return self._serialized(self._reader(files, shard).take(shard, places))

    def _serialized(self, batch: Columns) -> list[bytes]:
        return list(map(b"".join, example.serialize_all(batch, self._features)))

    def _writer(self, feature: StoredFeature) -> Any:
        from genobeam.dataset.containers.zarr_arrays import ArrayWriter

        return ArrayWriter(feature, self.manifest.shard_records or 1)

    def _reader(self, files: Files, shard: ShardInfo) -> "SplitReader":
        from genobeam.dataset.containers.zarr_arrays import SplitReader

        if shard.split not in self._readers:
            with files.unchanged():
                self._readers[shard.split] = SplitReader(files.path, self.manifest, shard.split)
        return self._readers[shard.split]
