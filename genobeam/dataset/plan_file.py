"""plan.npz.gz: what a run decided, kept so that nothing later has to parse or guess again.

It is a gzipped NumPy archive of two tables. `rows/` has each feature that was known before any
base was read, in record order. `dropped/` has the tiles and rows that were left out.
"""

import io
import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from isal import igzip

from genobeam.core.arrays import TEXT, Array, Columns
from genobeam.dataset import layout
from genobeam.dataset.output import damage
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import ValidationError
from genobeam.windows.windows import dropped_columns

_TEXT_SUFFIX = ".json"


class KeptPlan(NamedTuple):
    rows: Columns
    dropped: Columns

    def dump(self) -> Iterator[bytes]:
        arrays: dict[str, Array] = {}
        for table, columns in self._asdict().items():
            for name, column in columns.items():
                if column.dtype.kind == "T":  # which NumPy could save only as a pickle
                    name += _TEXT_SUFFIX
                    column = np.frombuffer(json.dumps(column.tolist()).encode(), np.uint8)
                arrays[f"{table}/{name}"] = column
        np.savez(archive := io.BytesIO(), **arrays)  # type: ignore[arg-type]
        yield igzip.compress(archive.getbuffer(), 1, mtime=0)

    @classmethod
    def load(cls, content: bytes) -> "KeptPlan":
        tables: dict[str, Columns] = {"rows": {}, "dropped": {}}
        for key, column in np.load(io.BytesIO(igzip.decompress(content))).items():
            table, _, name = key.partition("/")
            if name.endswith(_TEXT_SUFFIX):
                column = np.array(json.loads(column.tobytes()), TEXT)
            tables[table][name.removesuffix(_TEXT_SUFFIX)] = column
        return cls(**tables)


def of(dataset: StoredDataset) -> KeptPlan:
    """A dataset's plan. Of one that keeps none, as much as its other files tell."""
    for info in dataset.manifest.files:
        if info.file == layout.PLAN:
            if problem := damage(dataset.path(layout.PLAN), info):
                dataset.check_unchanged()
                raise ValidationError(f"{dataset.path(layout.PLAN)} {problem}.")
            return KeptPlan.load(dataset.files.read(layout.PLAN))
    return KeptPlan(dataset.coordinates, _dropped_in(dataset.side_file(layout.DROPPED) or b""))


def _dropped_in(table: bytes) -> Columns:
    """The rows of a dropped.tsv. The first release kept them nowhere else."""
    lines = [text.rstrip("\r").split("\t") for text in table.decode(errors="replace").split("\n")]
    rows = [cells for cells in lines[1:] if len(cells) == 5]
    return dropped_columns([(chrom.removeprefix("'"), *rest) for chrom, *rest in rows])
