"""What `convert` and `predict` share: each of their records comes from one of a dataset."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from genobeam import storage
from genobeam.arrays import TEXT, Columns, Ints
from genobeam.dataset import layout
from genobeam.dataset.stored import StoredDataset
from genobeam.dataset.versions import root_of
from genobeam.errors import InputError, Notes
from genobeam.inputs.files import InputFile, identify
from genobeam.jobs.job import Job
from genobeam.jobs.plan import Sharding
from genobeam.options.groups import FromDatasetOptions
from genobeam.records.schema import Schema, StoredFeature
from genobeam.storage import cache
from genobeam.storage.threads import in_threads
from genobeam.windows.windows import DROPPED_HEADER

C = TypeVar("C", bound=FromDatasetOptions, covariant=True)

_SWOLLEN = 4
"""Records that grow by more than this factor get more shards than their originals have."""


@dataclass(frozen=True, eq=False)
class DerivedJob(Job[C]):
    """A job whose records come from those of a dataset."""

    dataset: StoredDataset


def resolve_source(
    config: FromDatasetOptions,
) -> tuple[StoredDataset, dict[str, InputFile], dict[str, str]]:
    """Opens the source dataset, and returns it with its part of a job's inputs and decisions.

    A manifest stands for its whole dataset, since it holds every file's checksum.
    """
    path = config.source
    if path.rpartition("/")[2] in (layout.MANIFEST, layout.STATISTICS):
        path = storage.parent(path)
    dataset = StoredDataset.open(path)
    if config.out and root_of(config.out) in (path, dataset.folder):
        raise InputError("--out is the dataset to be read. Choose another folder.")
    if not dataset.is_basenji:
        return dataset, {"source": identify(dataset.path(layout.MANIFEST))}, {}

    def identified(name: str) -> InputFile | None:
        file = dataset.path(name)
        return identify(file, ends_suffice=True) if storage.exists(file) else None

    names = [layout.SEQUENCES, layout.TARGETS, *(shard.file for shard in dataset.manifest.shards)]
    inputs = {"source": identify(dataset.path(layout.STATISTICS))}
    inputs |= {f"source {name}": file for name in names if (file := identified(name))}
    decisions = {}
    if unlisted := dataset.container.unlisted_files(dataset.files):  # too many to list as inputs
        files = in_threads(identified, unlisted)
        decisions["source.arrays"] = cache.key([file and file.digest for file in files])[:16]
    return dataset, inputs, decisions


def check_source(dataset: StoredDataset, notes: Notes) -> None:
    """Refuses a dataset that has a missing or damaged file."""
    manifest = dataset.manifest
    with dataset.files.unchanged():
        for info in (*manifest.files, *manifest.shards):
            layout.check_file(dataset.path(info.file), info, thorough=info in manifest.files)
    for warning in manifest.warnings if dataset.is_basenji else ():
        notes.tell(f"{dataset.folder}: {warning}")


def dropped_table(dataset: StoredDataset) -> bytes:
    """Returns a dataset's dropped.tsv, or an empty one."""
    return dataset.side_file(layout.DROPPED) or DROPPED_HEADER


def original_rows(dataset: StoredDataset, planned: Columns, numbers: Ints) -> Columns:
    """Returns what is known of some records without reading them, given the dataset's plan."""
    rows = {name: column[numbers] for name, column in (planned | dataset.coordinates).items()}
    if dataset.schema.length is None:
        rows["length"] = rows["end"] - rows["start"]
    if rows and dataset.is_basenji and "strand" not in dataset.schema.features:
        rows["strand"] = np.full(len(numbers), "+", TEXT)
    return rows


def carried_features(dataset: StoredDataset, rows: Columns) -> dict[str, StoredFeature]:
    """Returns the features that do not run along the window, which new records keep."""
    features = dataset.schema.features
    carried = {name: feature for name, feature in features.items() if feature.per == "record"}
    return carried | {n: StoredFeature.of_column(rows[n]) for n in rows if n not in carried}


def kept_splits(dataset: StoredDataset, numbers: Ints) -> dict[str, int]:
    """Counts these records in each split that has any of them."""
    spans = {split: dataset.numbers(split) for split in dataset.manifest.splits}
    edges = {split: np.searchsorted(numbers, [s.start, s.stop]) for split, s in spans.items()}
    return {split: int(last - first) for split, (first, last) in edges.items() if last > first}


def kept_folds(dataset: StoredDataset, splits: dict[str, int]) -> dict[str, list[str]]:
    """Returns the dataset's choice of folds, among the splits that are kept."""
    folds = dataset.manifest.folds
    left = {name: [part for part in parts if part in splits] for name, parts in folds.items()}
    return {name: parts for name, parts in left.items() if parts}


def original_sharding(dataset: StoredDataset, numbers: Ints, schema: Schema) -> Sharding:
    """Cuts shards where the originals' are cut, since one can only be read from its start."""
    firsts = np.cumsum([shard.records for shard in dataset.manifest.shards])
    new, old = (s.record_bytes(np.array([1 << 20]))[0] for s in (schema, dataset.schema))
    return Sharding(np.searchsorted(numbers, firsts).tolist(), by_bytes=new > _SWOLLEN * old)
