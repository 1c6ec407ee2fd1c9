"""plan.npz.gz: what a run decided, kept so that nothing later has to parse or guess again.

It is a gzipped NumPy archive of the tables of `PlanTables`, with a member for each column. Text is
a JSON list. Where few texts recur, it lists each once, and a member under `codes/` numbers them.

A last table, `files`, names the dataset's files, which can thus be told from a user's if the
manifest is lost. For an older dataset that lacks a table, its text files stand in.
"""

import io
import json
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple
from zipfile import BadZipFile

import numpy as np
from isal import igzip, isal_zlib
from pydantic import TypeAdapter

from genobeam import storage
from genobeam.arrays import TEXT, Array, Coded, Columns, coded
from genobeam.dataset import layout
from genobeam.dataset.manifest import FileName
from genobeam.windows.homology import audit
from genobeam.windows.windows import dropped_columns

if TYPE_CHECKING:
    from genobeam.dataset.stored import StoredDataset

PLACES = ("genome", "chrom", "start", "end")
"""The columns of `rows` that say where a record lies."""
_TEXT_SUFFIX = ".json"
_CODES = "codes/"


class PlanTables(NamedTuple):
    """The tables of a plan. One that does not apply has no columns."""

    rows: Columns
    """Each feature that was known before any base was read, in record order."""
    dropped: Columns
    """The tiles and rows that were left out."""
    regions: Columns
    """The splits, as regions that cover the genome."""
    near_copies: Columns
    """The pairs of near-copies in two splits."""

    def dump(self, files: set[str]) -> Iterator[bytes]:
        """Gives the content of plan.npz.gz, for a dataset that has these files."""
        tables = self._asdict() | {"files": {"name": np.array(sorted(files), TEXT)}}
        arrays: dict[str, Array] = {}
        for table, columns in tables.items():
            for name, column in columns.items():
                if isinstance(column, Coded) and 2 * len(column.texts) < len(column):
                    narrowest = np.min_scalar_type(len(column.texts))
                    arrays[f"{_CODES}{table}/{name}"] = column.codes.astype(narrowest, copy=False)
                    column = column.texts
                if column.dtype.kind == "T":  # which NumPy could save only as a pickle
                    name += _TEXT_SUFFIX
                    column = np.frombuffer(json.dumps(column.tolist()).encode(), np.uint8)
                arrays[f"{table}/{name}"] = column
        np.savez(archive := io.BytesIO(), **arrays)  # type: ignore[arg-type]
        yield igzip.compress(archive.getbuffer(), 1, mtime=0)


def tables_in(content: bytes, *tables: str) -> list[Columns]:
    """Reads some tables from the content of a plan.npz.gz."""
    archive = _archive(content)
    return [_table(archive, table) for table in tables]


def read_plan(dataset: "StoredDataset", names: Collection[str] = ()) -> PlanTables:
    """Reads a dataset's plan. Other columns of its `rows` than those named may be left out."""
    archive = _archive(dataset.listed_file(layout.PLAN))
    others = (_read(dataset, archive, table) for table in PlanTables._fields[1:])
    return PlanTables(_read(dataset, archive, "rows", names), *others)


def table_of(dataset: "StoredDataset", table: str, names: Collection[str] = ()) -> Columns:
    """Reads one table of a dataset's plan. Other columns than those named may be left out."""
    return _read(dataset, _archive(dataset.listed_file(layout.PLAN)), table, names)


def orphans(folder: str) -> set[str]:
    """Names the files of a dataset whose manifest was deleted, as Snakemake does before a rerun."""
    plan = storage.join(folder, layout.PLAN)
    if storage.exists(storage.join(folder, layout.MANIFEST)) or not storage.exists(plan):
        return set()
    try:
        names = tables_in(storage.read(plan), "files")[0]["name"].tolist()
        return TypeAdapter(set[FileName]).validate_python(names)
    except (OSError, EOFError, ValueError, KeyError, TypeError, BadZipFile, isal_zlib.error):
        return set()  # it is not genobeam's, or it lists no files


def _read(
    dataset: "StoredDataset", archive: Mapping[str, Array], table: str, names: Collection[str] = ()
) -> Columns:
    """Reads one table from the archive, or else from the text file that stands in for it."""
    if columns := _table(archive, table, names):
        return columns
    if table == "rows" and not archive:
        return dataset.coordinates
    if table == "dropped":
        return _dropped_in(dataset.side_file(layout.DROPPED) or b"")
    if table == "near_copies" and dataset.manifest.homology:
        return audit.read_table(dataset.listed_file(audit.TABLE), dataset.manifest.contigs)
    return {}


def contig_lengths(regions: Columns) -> dict[str, int]:
    """Returns the contigs' lengths, given a plan's regions, which cover each to its end."""
    if not regions:
        return {}
    order = np.argsort(regions["end"], kind="stable")
    return dict(zip(regions["chrom"][order].tolist(), regions["end"][order].tolist(), strict=True))


def _table(archive: Mapping[str, Array], table: str, names: Collection[str] = ()) -> Columns:
    columns = {}
    for key in (key for key in archive if key.startswith(f"{table}/")):
        name = key.partition("/")[2].removesuffix(_TEXT_SUFFIX)
        if names and name not in names:
            continue
        column = archive[key]
        if key.endswith(_TEXT_SUFFIX):
            column = np.array(json.loads(column.tobytes()), TEXT)
        codes = f"{_CODES}{table}/{name}"
        columns[name] = coded(column, archive[codes]) if codes in archive else column
    return columns


def _archive(content: bytes) -> Mapping[str, Array]:
    return np.load(io.BytesIO(igzip.decompress(content))) if content else {}


def _dropped_in(table: bytes) -> Columns:
    """Parses the rows of a dropped.tsv, for a dataset that keeps no plan."""
    lines = [text.rstrip("\r").split("\t") for text in table.decode(errors="replace").split("\n")]
    rows = [cells for cells in lines[1:] if len(cells) == 5]
    return dropped_columns([(chrom.removeprefix("'"), *rest) for chrom, *rest in rows])
