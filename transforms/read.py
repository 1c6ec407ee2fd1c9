"""The source that gives a finished dataset's records."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import compress
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.typehints import with_input_types, with_output_types

from genobeam import storage
from genobeam.dataset import layout
from genobeam.dataset.stored import StoredDataset
from genobeam.reading.splits import Leakage, SplitNames, Splits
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
            out. By default, every stored split, or with a choice of folds those three.
        test: As for `open_dataset`.
        valid: As for `open_dataset`.
        fold: As for `open_dataset`.
        leakage: As for `open_dataset`.

    Example:
        >>> pipeline | ReadDataset("dataset", "test") | beam.Map(lambda record: record["start"])
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        split: str | Sequence[str] | None = None,
        *,
        test: SplitNames | None = None,
        valid: SplitNames | None = None,
        fold: int | None = None,
        leakage: Leakage = None,
    ) -> None:
        super().__init__()
        self._dataset = dataset = StoredDataset.open(storage.absolute(path))
        dataset.log_warnings()
        manifest, schema = dataset.manifest, dataset.schema
        splits = Splits(dataset, test, valid, fold, leakage)
        if split or (test, valid, fold) != (None, None, None):
            names = list(
                dict.fromkeys([split] if isinstance(split, str) else split or splits.folds)
            )
            self._left_out = splits.select(names).left_out.tolist()
            parts = [(name, part) for name in names for part in splits.select(name).splits]
        else:
            self._left_out = []
            parts = [(name, dataset.numbers(name)) for name in manifest.splits]
        self._shards = [
            (name, segment.numbers) for name, part in parts for segment in dataset.segments(part)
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
            "folds": splits.folds,
        }

    def expand(self, start: Any) -> Any:
        numbers = start | Deal(len(self._shards))
        return numbers | "Read" >> beam.FlatMap(
            _records, self._dataset, self._shards, self._left_out
        )


def _records(
    number: int, dataset: StoredDataset, shards: list[tuple[str, range]], left_out: list[int]
) -> Iterator[Window]:
    split, numbers = shards[number]
    with closing(dataset.records(numbers)) as records:
        for record in compress(records, np.isin(numbers, left_out, invert=True)):
            count("records_read")
            plain = {n: v.item() for n, v in record.items() if isinstance(v, np.integer)}
            yield record | plain | {"split": split}
