"""A dataset's windows, splits and labels as an Arrow table. pyarrow is imported only for that."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from genobeam import imports
from genobeam.arrays import TEXT, Columns, coded
from genobeam.dataset import plan_file
from genobeam.reading.splits import SplitNames, Splits
from genobeam.records import arrow, batches
from genobeam.records.schema import Schema
from genobeam.report.gather import LabelColumn, columns

_FIRST = ("name", "genome", "chrom", "start", "end", "strand", "split", "fold")


def windows_table(splits: Splits, names: SplitNames) -> Any:
    """Returns a row for each record of these splits, in the order in which they are read."""
    imports.require("parquet", "table()")
    dataset, chosen = splits.dataset, splits.select(names)
    schema, stored = dataset.schema, dataset.manifest.splits
    numbers = chosen.numbers(np.arange(len(chosen)))
    rows = plan_file.table_of(dataset, "rows")
    labels = filter(None, map(schema.with_role, ("label", "label_mask")))
    if unplanned := [name for name in labels if name not in rows]:  # such as a user's own
        every = dataset.batches(range(sum(stored.values())), unplanned)
        rows = rows | batches.concatenate([{n: np.asarray(b[n]) for n in unplanned} for b in every])
    rows = {name: column[numbers] for name, column in rows.items()}
    part = np.cumsum(list(stored.values())).searchsorted(numbers, side="right")
    roles = {fold: role for role, folds in splits.folds.items() for fold in folds}
    rows["split"] = coded([roles.get(name, name) for name in stored], part)
    if roles:
        rows.setdefault("fold", coded(list(stored), part))
    return arrow_table(rows, schema, columns(dataset.manifest))


def arrow_table(rows: Columns, schema: Schema, labels: Sequence[LabelColumn]) -> Any:
    """Returns rows as a table, with a column for each label and null where one is missing.

    A label's classes are a dictionary: the words, indexed by their class numbers.
    """
    import pyarrow as pa

    label, mask = schema.label, schema.with_role("label_mask")
    names = [*(n for n in _FIRST if n in rows), *(n for n in rows if n not in _FIRST)]
    arrays = {name: arrow.from_column(rows[name]) for name in names if name not in (label, mask)}
    if label:
        values = rows[label].reshape(len(rows[label]), -1)
        is_known = rows[mask].reshape(values.shape) > 0 if mask else np.ones(values.shape, bool)
        if values.shape[1] != len(labels):  # a user's own, with several axes
            arrays[label], labels = arrow.from_column(rows[label]), []
        for at, (name, classes) in enumerate(labels):
            array = arrow.from_column(values[:, at].astype(np.int32) if classes else values[:, at])
            valid = arrow.from_column(is_known[:, at]).buffers()[1]
            array = pa.Array.from_buffers(array.type, len(array), [valid, array.buffers()[1]])
            if classes:
                words = arrow.from_column(np.array(classes, TEXT))
                array = pa.DictionaryArray.from_arrays(array, words)
            arrays[label if len(labels) == 1 else f"{label}/{name}"] = array
    return pa.Table.from_arrays(list(arrays.values()), list(arrays))
