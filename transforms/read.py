"""The source that gives a finished dataset's records."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.typehints import with_input_types, with_output_types

from genobeam import storage
from genobeam.dataset import layout
from genobeam.dataset.stored import StoredDataset
from genobeam.transforms.facts import Informative, Window
from genobeam.transforms.shards import Deal, count


@with_input_types(beam.pvalue.PBegin)
@with_output_types(Window)
class ReadDataset(Informative):
    """Gives the records of a dataset that genobeam, Basenji or baskerville wrote.

    Each is a dict of its features as they are stored, with its `split`. `WriteDataset` takes them
    as they are, and keeps the dataset's tracks and declarations.

    Args:
        path: The dataset's folder.
        split: One split or several; `train`, `valid` or `test` too, where the dataset holds folds
            out. By default, every stored split.

    Example:
        >>> pipeline | ReadDataset("dataset", "test") | beam.Map(lambda record: record["start"])
    """

    def __init__(
        self, path: str | os.PathLike[str], split: str | Sequence[str] | None = None
    ) -> None:
        super().__init__()
        self._dataset = dataset = StoredDataset.open(storage.absolute(path))
        manifest, schema = dataset.manifest, dataset.schema
        splits = [split] if isinstance(split, str) else list(split or manifest.splits)
        self._shards = [
            (name, range(segment.first + segment.start, segment.first + segment.stop))
            for name in dict.fromkeys(splits)
            for part in manifest.folds.get(name, [name])
            for segment in dataset.segments(dataset.numbers(part))
        ]
        self.facts = {
            "contigs": manifest.contigs,
            "encoding": schema.encoding,
            "crop": schema.crop if schema.bin or schema.crop else None,
            "bin": schema.bin,
            "tracks": manifest.tracks,
            "transform": manifest.transform,
            "targets_text": dataset.side_file(layout.TARGETS),
            "features": schema.features,
            "classes": manifest.classes,
            "folds": manifest.folds,
        }

    def expand(self, start: Any) -> Any:
        numbers = start | Deal(len(self._shards))
        return numbers | "Read" >> beam.FlatMap(_records, self._dataset, self._shards)


def _records(
    number: int, dataset: StoredDataset, shards: list[tuple[str, range]]
) -> Iterator[Window]:
    split, numbers = shards[number]
    with closing(dataset.records(numbers)) as records:
        for record in records:
            count("records_read")
            plain = {n: v.item() for n, v in record.items() if isinstance(v, np.integer)}
            yield record | plain | {"split": split}
