"""plan.npz.gz: what a run decided, kept so that nothing later has to parse or guess again.

It is a gzipped NumPy archive of four tables. `rows/` has each feature that was known before any
base was read, in record order. `dropped/` has the tiles and rows that were left out. `regions/` has
the splits as regions that cover the genome. `files/` names the dataset's files, which can thus be
told from a user's if the manifest is lost.
"""

import io
import json
from collections.abc import Iterator
from typing import Literal, NamedTuple
from zipfile import BadZipFile

import numpy as np
from isal import igzip, isal_zlib
from pydantic import TypeAdapter

from genobeam import storage
from genobeam.arrays import TEXT, Array, Columns
from genobeam.dataset import layout
from genobeam.dataset.manifest import FileName
from genobeam.dataset.output import damage
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import ValidationError
from genobeam.windows.windows import dropped_columns

_TEXT_SUFFIX = ".json"


class KeptPlan(NamedTuple):
    rows: Columns
    dropped: Columns
    regions: Columns

    def dump(self, files: set[str]) -> Iterator[bytes]:
        tables = self._asdict() | {"files": {"name": np.array(sorted(files), TEXT)}}
        arrays: dict[str, Array] = {}
        for table, columns in tables.items():
            for name, column in columns.items():
                if column.dtype.kind == "T":  # which NumPy could save only as a pickle
                    name += _TEXT_SUFFIX
                    column = np.frombuffer(json.dumps(column.tolist()).encode(), np.uint8)
                arrays[f"{table}/{name}"] = column
        np.savez(archive := io.BytesIO(), **arrays)  # type: ignore[arg-type]
        yield igzip.compress(archive.getbuffer(), 1, mtime=0)


def table_in(content: bytes, table: Literal["rows", "dropped", "regions", "files"]) -> Columns:
    """One table of a plan.npz.gz."""
    archive, columns = np.load(io.BytesIO(igzip.decompress(content))), {}
    for key in (key for key in archive if key.startswith(f"{table}/")):
        name, column = key.partition("/")[2], archive[key]
        if name.endswith(_TEXT_SUFFIX):
            column = np.array(json.loads(column.tobytes()), TEXT)
        columns[name.removesuffix(_TEXT_SUFFIX)] = column
    return columns


def orphans(folder: str) -> set[str]:
    """Names the files of a dataset whose manifest was deleted, as Snakemake does before a rerun."""
    plan = storage.join(folder, layout.PLAN)
    if storage.exists(storage.join(folder, layout.MANIFEST)) or not storage.exists(plan):
        return set()
    try:
        names = table_in(storage.read(plan), "files")["name"].tolist()
        return TypeAdapter(set[FileName]).validate_python(names)
    except (OSError, EOFError, ValueError, KeyError, TypeError, BadZipFile, isal_zlib.error):
        return set()  # it is not genobeam's, or it lists no files


def rows_of(dataset: StoredDataset) -> Columns:
    """Of a dataset that keeps no plan, as much as sequences.bed tells."""
    content = _content(dataset)
    return table_in(content, "rows") if content else dataset.coordinates


def dropped_of(dataset: StoredDataset) -> Columns:
    if content := _content(dataset):
        return table_in(content, "dropped")
    return _dropped_in(dataset.side_file(layout.DROPPED) or b"")


def regions_of(dataset: StoredDataset) -> Columns:
    """The regions of a dataset's splits; empty if it records none."""
    content = _content(dataset)
    return table_in(content, "regions") if content else {}


def _content(dataset: StoredDataset) -> bytes | None:
    for info in dataset.manifest.files:
        if info.file == layout.PLAN:
            if problem := damage(dataset.path(layout.PLAN), info):
                dataset.check_unchanged()
                raise ValidationError(f"{dataset.path(layout.PLAN)} {problem}.")
            return dataset.files.read(layout.PLAN)
    return None


def _dropped_in(table: bytes) -> Columns:
    """The rows of a dropped.tsv, for a dataset that keeps no plan."""
    lines = [text.rstrip("\r").split("\t") for text in table.decode(errors="replace").split("\n")]
    rows = [cells for cells in lines[1:] if len(cells) == 5]
    return dropped_columns([(chrom.removeprefix("'"), *rest) for chrom, *rest in rows])
