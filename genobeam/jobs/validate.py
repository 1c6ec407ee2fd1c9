"""Validates a finished dataset again, against the plan that it keeps."""

from collections.abc import Callable, Mapping
from itertools import accumulate

from genobeam.dataset import layout, plan_file
from genobeam.dataset.layout import damage
from genobeam.dataset.output import strays
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, Notes, ValidationError, counted, some
from genobeam.inputs.genome_set import ROLE
from genobeam.inputs.paths import is_folder
from genobeam.jobs.commands import COMMANDS
from genobeam.jobs.plan import Job
from genobeam.jobs.source import Shard, Source
from genobeam.jobs.targets import Tracks
from genobeam.options.groups import JobOptions
from genobeam.options.kinds import flag
from genobeam.validation.shards import validate_shard


class Validation:
    """Finds all that is wrong with a dataset. Its shards can be checked in any order, or at once.

    Args:
        dataset: Whoever wrote it.
        deep: Also derive every record again from the inputs that the manifest names.
        moved: The new paths of inputs, by option name.
    """

    def __init__(self, dataset: StoredDataset, deep: bool, moved: Mapping[str, str] = {}) -> None:
        self._dataset, manifest = dataset, dataset.manifest
        job = _recorded_job(dataset, moved) if deep else None
        self.file_problems = [
            f"{dataset.path(info.file)} {problem}."
            for info in layout.to_check(manifest.files)
            if (problem := damage(dataset.path(info.file), info))
        ]
        self._rows = {} if self.file_problems else plan_file.table_of(dataset, "rows")
        self._source: Source | None = None
        self._tracks: list[Tracks] = []
        if job is not None and not self.file_problems:
            source = COMMANDS[manifest.command].source_of(job, manifest, self._rows)
            own = [s.as_recorded(manifest) if isinstance(s, Tracks) else s for s in source.prepared]
            self._source = source.with_prepared(own)
            self._tracks = [each for each in own if isinstance(each, Tracks)]
        if not dataset.is_basenji:
            self.file_problems += strays(dataset.folder, manifest)
        for split, count in manifest.splits.items():
            if count != (held := sum(s.records for s in manifest.shards if s.split == split)):
                self.file_problems.append(
                    f"The manifest's shards hold {held:,} of {split}'s {count:,} records."
                )
        self._firsts = [0, *accumulate(shard.records for shard in manifest.shards)]

    @property
    def has_users_features(self) -> bool:
        """Whether a user's function made some features of a build, which cannot be made again."""
        manifest, schema = self._dataset.manifest, self._dataset.schema
        own = {*self._rows, *schema.sequences, *schema.targets}
        if manifest.options.get("store_unmappable"):
            own.add("umap")
        has_plan = any(info.file == layout.PLAN for info in manifest.files)
        return manifest.command == "build" and has_plan and not own >= schema.features.keys()

    @property
    def track_work(self) -> int:
        """The tracks times records that `work_ahead` derives."""
        return sum(tracks.check_ahead_size for tracks in self._tracks)

    def work_ahead(self, threads: int, advance: Callable[[int], None]) -> None:
        """Reads each track once for all shards. It saves time if this process checks them all."""
        for tracks in self._tracks:
            tracks.check_ahead(threads, advance)

    def shard_problems(self, number: int, advance: Callable[[int], None]) -> list[str]:
        """Reads and checks every record of one shard, and returns what is wrong with it."""
        manifest = self._dataset.manifest
        info = manifest.shards[number]
        shard = Shard(info.split, number, self._firsts[number], info.records)
        locate, rows = self._dataset.path, shard.part_of(self._rows)
        try:
            with self._dataset.files.unchanged():
                checker = self._source.checker(shard, deep=True) if self._source else None
                validate_shard(
                    locate, info, manifest, rows, checker=checker, deep=True, advance=advance
                )
        except ValidationError as error:
            return [str(error)]
        return []


def failure(folder: str, problems: list[str]) -> ValidationError:
    """Returns the error that lists all of a dataset's problems."""
    title = f"{folder} is not valid: {counted(len(problems), 'problem')}."
    return ValidationError("\n  ".join([title, *problems]))


def _recorded_job(dataset: StoredDataset, moved: Mapping[str, str]) -> Job[JobOptions]:
    """Resolves the job that made a dataset, and checks that its inputs are as they were."""
    manifest = dataset.manifest
    if manifest.command not in COMMANDS:
        raise InputError(f"--deep needs the inputs, which {dataset.folder} does not record.")
    command = COMMANDS[manifest.command]
    names = [name for name in command.options.named("input") if name in manifest.inputs]
    paths: dict[str, object] = {name: manifest.inputs[name].path for name in names}
    if tracks := [info.path for role, info in manifest.inputs.items() if role.startswith("track ")]:
        paths.setdefault("targets", tracks)  # they were given without a table
    genomes = [info.path for role, info in manifest.inputs.items() if role.startswith(ROLE)]
    if genomes and is_folder(str(paths["fasta"])):  # which may have gained others since
        paths["fasta"] = [*genomes, genomes[0]]  # one path alone would be a single FASTA
    if unused := sorted(moved.keys() - paths.keys()):
        raise InputError(f"{dataset.folder} was made without {flag(unused[0])}.")
    config = command.options(**manifest.options | paths | dict(moved))
    try:
        job = command.resolve(config, Notes())
    except InputError as error:
        raise InputError(
            f"--deep needs the inputs. {error} If one has moved, give its flag."
        ) from None
    changed = [
        f"the content of {role} ({file.path}) changed"
        for role, file in job.inputs.items()
        if role not in manifest.inputs or not file.has_hash(manifest.inputs[role].hash)
    ]
    if changed:
        raise InputError(f"--deep needs the inputs as they were: {some(changed, 8)}.")
    return job
