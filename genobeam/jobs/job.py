"""What the commands that write a dataset have in common before the work starts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from genobeam.arrays import Columns
from genobeam.dataset import layout, versions
from genobeam.dataset.containers import CONTAINERS
from genobeam.dataset.manifest import Identity, InputInfo, Manifest, library_versions
from genobeam.dataset.plan_file import KeptPlan
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import Notes
from genobeam.inputs.files import InputFile, identify
from genobeam.jobs.plan import Plan, Sharding, check_record_size, sequences_bed, stored_share
from genobeam.jobs.source import Source
from genobeam.options.groups import FormatOptions, JobOptions, TrackOptions
from genobeam.records.schema import Schema
from genobeam.windows import split_map
from genobeam.windows.windows import dropped_columns

C = TypeVar("C", bound=JobOptions)
SideFiles = dict[str, Callable[[], Iterable[bytes]]]


class Planner(ABC, Generic[C]):
    def __init__(self, config: C, notes: Notes) -> None:
        self.config, self.notes = config, notes
        self.is_stored = False
        """The job's dataset exists and is being validated, so no rule for new ones refuses it."""

    @cached_property
    def predecessor(self) -> StoredDataset | None:
        """In a series of versions, the latest. It shapes the plan, and not the fingerprint."""
        folder = versions.previous(self.config.out) if self.config.out else None
        return StoredDataset.open(folder) if folder else None

    @cached_property
    def inputs(self) -> dict[str, InputFile]:
        """Every file whose content bears on the dataset, by role."""
        return self._identify_inputs()

    @cached_property
    def identity(self) -> Identity:
        """The job's fingerprint and all that went into it, found without planning the job."""
        inputs = {
            role: InputInfo(path=file.path, size=file.size, hash=file.digest)
            for role, file in self.inputs.items()
        }
        return Identity.of(self.config.command, self.config.resolved(), inputs, self._decide())

    def recognizes(self, found: Manifest) -> bool:
        """Whether a finished dataset is the one that this job would make."""
        return found.fingerprint == self.identity.fingerprint

    def _decide(self) -> dict[str, str]:
        """What shapes the records besides the options and the inputs' content, by subject."""
        return {}

    @abstractmethod
    def plan(self) -> Plan:
        """Checks all inputs against each other, and decides every record and shard."""

    def source_of(self, manifest: Manifest, rows: Columns) -> Source:
        """What can derive the records of this job's finished dataset again.

        A command that reads a user's table takes `rows` as they are, and does not read it again.
        """
        return self.plan().source

    def _identify_inputs(self) -> dict[str, InputFile]:
        """A command's `TrackPlanner` adds what --targets names."""
        names = [name for name in self.config.named("input") if not self._is_tracks(name)]
        paths = {name: getattr(self.config, name) for name in names}
        found = [self._identify(name, path) for name, path in paths.items() if path is not None]
        return {role: file for files in found for role, file in files.items()}

    def _is_tracks(self, name: str) -> bool:
        return name == "targets" and isinstance(self.config, TrackOptions)

    def _identify(self, name: str, path: str) -> dict[str, InputFile]:
        """The files that an option names. The first has the option's name as its role."""
        encoding = self.config.text_encoding if isinstance(self.config, TrackOptions) else None
        return {name: replace(identify(path), encoding=encoding)}

    def _sharding(self, schema: Schema, source: Source) -> Sharding:
        return Sharding(self.config.records_per_shard)

    def _finish(
        self,
        schema: Schema,
        rows: Columns,
        source: Source,
        side_files: SideFiles,
        samples: list[tuple[float, list[bytes]]],
        dropped_places: Columns | None = None,
        regions: Columns | None = None,
        **facts: Any,
    ) -> Plan:
        """Assembles a plan.

        Args:
            schema: Of its records.
            rows: The features known in advance.
            source: Of the other features.
            side_files: Besides sequences.bed.
            samples: Of each part of a record, weighted by its size, to estimate compression.
            dropped_places: What was left out, as `Drops.columns` gives it.
            regions: The splits, as `SplitMap.columns` gives them.
            facts: For the manifest.
        """
        config = self.config
        check_record_size(sum(feature.size for feature in schema.features.values()))
        container = CONTAINERS[config.format if isinstance(config, FormatOptions) else "tfrecord"]
        compression = facts.pop("compression", config.compression)
        if compression not in container.compressions:
            compression = container.compressions[0]
        manifest = Manifest(
            **dict(self.identity),
            record_schema=schema,
            arguments=config.arguments(),
            readings=self.notes.readings,
            warnings=list(self.notes.warnings),
            warning_codes=list(self.notes.warnings.values()),
            predecessor=self.predecessor.manifest.fingerprint if self.predecessor else None,
            versions=library_versions(),
            container=container.name,
            compression=compression,
            **facts,
        )
        dropped = dropped_columns([]) if dropped_places is None else dropped_places
        kept = KeptPlan(rows, dropped, regions or {})
        side_files[layout.PLAN] = lambda: kept.dump(plan.file_names)
        if regions:
            side_files[layout.SPLITS] = partial(split_map.bed, regions)
        if "chrom" in rows:
            side_files[layout.SEQUENCES] = lambda: sequences_bed(rows, manifest.splits, schema.crop)
        plan = Plan(
            manifest,
            rows,
            source,
            list(self.inputs.values()),
            side_files,
            config.compression_level,
            self._sharding(schema, source),
            stored_share(samples, manifest, config.compression_level),
        )
        return plan
