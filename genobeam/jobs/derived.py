"""What `convert` and `predict` share: each of their records comes from one of a dataset."""

from functools import cached_property
from typing import TypeVar

import numpy as np

from genobeam import storage
from genobeam.arrays import TEXT, Columns, Ints
from genobeam.dataset import basenji, layout, plan_file
from genobeam.dataset.output import damage
from genobeam.dataset.stored import StoredDataset
from genobeam.dataset.versions import root_of
from genobeam.errors import InputError, ValidationError
from genobeam.inputs.files import InputFile, identify
from genobeam.jobs.job import Planner
from genobeam.jobs.plan import Sharding
from genobeam.jobs.source import Source
from genobeam.jobs.stored_sources import DatasetSource as DatasetSource
from genobeam.jobs.stored_sources import check_carried as check_carried
from genobeam.options.groups import FromDatasetOptions
from genobeam.records.schema import Schema, StoredFeature
from genobeam.storage import cache
from genobeam.storage.threads import in_threads
from genobeam.windows.windows import DROPPED_HEADER

C = TypeVar("C", bound=FromDatasetOptions)

_SWOLLEN = 4


class DatasetPlanner(Planner[C]):
    @cached_property
    def dataset(self) -> StoredDataset:
        path = self.config.source
        if path.rpartition("/")[2] in (layout.MANIFEST, layout.STATISTICS):
            path = storage.parent(path)
        dataset = StoredDataset.open(path)
        if self.config.out and root_of(self.config.out) in (path, dataset.folder):
            raise InputError("--out is the dataset to be read. Choose another folder.")
        return dataset

    def _identify(self, name: str, path: str) -> dict[str, InputFile]:
        """A manifest stands for its whole dataset, since it holds every file's checksum."""
        if name != "source":
            return super()._identify(name, path)
        dataset = self.dataset
        if not dataset.is_basenji:
            return {name: identify(dataset.path(layout.MANIFEST))}
        files = {name: identify(dataset.path(layout.STATISTICS))}
        others = [layout.SEQUENCES, layout.TARGETS, *(s.file for s in dataset.manifest.shards)]
        for file in others:
            if storage.exists(dataset.path(file)):
                files[f"{name} {file}"] = identify(dataset.path(file), ends_suffice=True)
        return files

    def _decide(self) -> dict[str, str]:
        """baskerville's Zarr groups have a file for each row, too many to list as inputs."""
        dataset = self.dataset
        if not (dataset.is_basenji and dataset.manifest.container == "zarr"):
            return {}

        def digest(name: str) -> str | None:
            path = dataset.path(name)
            return identify(path, ends_suffice=True).digest if storage.exists(path) else None

        digests = in_threads(digest, basenji.zarr_files(dataset.folder, dataset.manifest))
        return {"the hash of the source's arrays": cache.key(list(digests))[:16]}

    def _check_source(self) -> None:
        dataset, manifest = self.dataset, self.dataset.manifest
        with dataset.files.unchanged():
            for info in (*manifest.files, *manifest.shards):
                path = dataset.path(info.file)
                if problem := damage(path, info, thorough=info in manifest.files):
                    raise ValidationError(f"{path} {problem}.")
        for warning in manifest.warnings if dataset.is_basenji else ():
            self.notes.tell(f"{dataset.folder}: {warning}")

    def _watched(self) -> list[InputFile]:
        """The inputs that every task checks for changes; the commit checks all."""
        return [file for role, file in self.inputs.items() if " " not in role]

    def _dropped(self) -> bytes:
        """What the originals' dataset left out."""
        return self.dataset.side_file(layout.DROPPED) or DROPPED_HEADER

    def _rows(self, numbers: Ints) -> Columns:
        """What is known of these originals without reading them."""
        known = plan_file.rows_of(self.dataset) | self.dataset.coordinates
        rows = {name: column[numbers] for name, column in known.items()}
        if self.dataset.schema.length is None:
            rows["length"] = rows["end"] - rows["start"]
        if rows and self.dataset.is_basenji and "strand" not in self.dataset.schema.features:
            rows["strand"] = np.full(len(numbers), "+", TEXT)
        return rows

    def _carried(self, rows: Columns) -> dict[str, StoredFeature]:
        """The features that do not run along the window."""
        features = self.dataset.schema.features
        carried = {name: feature for name, feature in features.items() if feature.per == "record"}
        return carried | {n: StoredFeature.of_column(rows[n]) for n in rows if n not in carried}

    def _splits(self, numbers: Ints) -> dict[str, int]:
        spans = {split: self.dataset.numbers(split) for split in self.dataset.manifest.splits}
        edges = {split: np.searchsorted(numbers, [s.start, s.stop]) for split, s in spans.items()}
        return {split: int(last - first) for split, (first, last) in edges.items() if last > first}

    def _folds(self, numbers: Ints) -> dict[str, list[str]]:
        """The source's choice of folds, among those that are kept."""
        kept, folds = self._splits(numbers), self.dataset.manifest.folds
        left = {name: [part for part in parts if part in kept] for name, parts in folds.items()}
        return {name: parts for name, parts in left.items() if parts}

    def _sharding(self, schema: Schema, source: Source) -> Sharding:
        """The originals' shards, since one can only be read from its start, unless they swell."""
        assert isinstance(source, DatasetSource)
        firsts = np.cumsum([shard.records for shard in self.dataset.manifest.shards])
        new, old = (s.record_bytes(np.array([1 << 20]))[0] for s in (schema, self.dataset.schema))
        cuts = np.searchsorted(source.numbers, firsts).tolist()
        return Sharding(self.config.records_per_shard, cuts, by_bytes=new > _SWOLLEN * old)
