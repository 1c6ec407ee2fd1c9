"""Validates a finished dataset again, against the plan that it keeps."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from typing import Any

from genobeam.dataset import plan_file
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.output import damage, strays
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, Notes, ValidationError, counted, some
from genobeam.jobs.commands import PLANNERS
from genobeam.jobs.job import Planner
from genobeam.jobs.source import Shard, Source
from genobeam.jobs.staging import rows_of
from genobeam.options.kinds import flag
from genobeam.tracks.bin_cache import BinCache
from genobeam.tracks.table import in_order_of
from genobeam.validation.plain_targets import TargetHashes, are_worthwhile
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
        planner = _planner(dataset, moved) if deep else None
        self.file_problems = [
            f"{dataset.path(info.file)} {problem}."
            for info in manifest.files
            if (problem := damage(dataset.path(info.file), info))
        ]
        self._rows = {} if self.file_problems else plan_file.rows_of(dataset)
        self._source: Source | None = None
        if planner is not None and not self.file_problems:
            self._source = planner.source_of(manifest, self._rows)
            if self._source.store is not None:
                _use_recorded_rules(self._source.store, manifest)
        if not dataset.is_basenji:
            self.file_problems += strays(dataset.folder, manifest)
        for split, count in manifest.splits.items():
            if count != (held := sum(s.records for s in manifest.shards if s.split == split)):
                self.file_problems.append(
                    f"The manifest's shards hold {held:,} of {split}'s {count:,} records."
                )
        self._firsts = [0, *accumulate(shard.records for shard in manifest.shards)]

    @property
    def track_work(self) -> int:
        """The tracks times records that `work_ahead` derives."""
        store = self._source.store if self._source else None
        return (
            0
            if store is None or not are_worthwhile(store)
            else len(store.tracks) * len(store.start)
        )

    def work_ahead(self, threads: int, advance: Callable[[int], None]) -> None:
        """Reads each track once for all shards. It saves time if this process checks them all."""
        if self._source and (store := self._source.store) and self.track_work:
            store.hashes = TargetHashes(store, range(len(store.start)))
            store.hashes.derive(threads, advance)

    def shard_problems(self, number: int, advance: Callable[[int], None]) -> list[str]:
        manifest = self._dataset.manifest
        info = manifest.shards[number]
        shard = Shard(info.split, number, self._firsts[number], info.records)
        locate, rows = self._dataset.path, rows_of(self._rows, shard)
        try:
            with self._dataset.files.unchanged(), ExitStack() as stack:
                check = None
                if self._source is not None:
                    check = stack.enter_context(self._source.checker(shard, rows, deep=True))
                validate_shard(
                    locate, info, manifest, rows, check=check, deep=True, advance=advance
                )
        except ValidationError as error:
            return [str(error)]
        return []


def failure(folder: str, problems: list[str]) -> ValidationError:
    title = f"{folder} is not valid: {counted(len(problems), 'problem')}."
    return ValidationError("\n  ".join([title, *problems]))


def _planner(dataset: StoredDataset, moved: Mapping[str, str]) -> Planner[Any]:
    """The planner of the dataset's command, once its inputs are shown to be as they were."""
    manifest = dataset.manifest
    if manifest.command not in PLANNERS:
        raise InputError(f"--deep needs the inputs, which {dataset.folder} does not record.")
    model, planner_type = PLANNERS[manifest.command]
    names = [name for name in model.named("input") if name in manifest.inputs]
    paths: dict[str, object] = {name: manifest.inputs[name].path for name in names}
    if tracks := [info.path for role, info in manifest.inputs.items() if role.startswith("track ")]:
        paths.setdefault("targets", tracks)  # they were given without a table
    if unused := sorted(moved.keys() - paths.keys()):
        raise InputError(f"{dataset.folder} was made without {flag(unused[0])}.")
    planner = planner_type(model(**manifest.options | paths | dict(moved)), Notes())
    planner.is_stored = True
    try:
        files = planner.inputs
    except InputError as error:
        raise InputError(
            f"--deep needs the inputs. {error} If one has moved, give its flag."
        ) from None
    changed = [
        f"the content of {role} ({file.path}) changed"
        for role, file in files.items()
        if role not in manifest.inputs or not file.has_hash(manifest.inputs[role].hash)
    ]
    if changed:
        raise InputError(f"--deep needs the inputs as they were: {some(changed, 8)}.")
    return planner


def _use_recorded_rules(store: BinCache, manifest: Manifest) -> None:
    """The table says where the tracks are now. How they were read is the manifest's to say."""
    recorded = manifest.tracks[-len(store.tracks) :]
    if any(manifest.saturated[-len(store.tracks) :]):
        store.rules = replace(store.rules, saturates=True)
    elif manifest.record_schema.target_dtype == "float32" and not store.rules.saturates:
        store.rules = store.rules.widened()
    places = in_order_of(recorded, [track.spec for track in store.tracks])
    unmatched = iter(sorted(set(range(len(recorded))).difference(places.values())))
    tracks = []
    for at, spec in enumerate(recorded):
        track = store.tracks[places[at] if at in places else next(unmatched)]
        now = {"file": track.spec.file, "reads": track.spec.reads}  # which has its barcodes' path
        pair = spec.strand_pair - (len(manifest.tracks) - len(recorded))
        tracks.append(track._replace(spec=spec.model_copy(update=now | {"strand_pair": pair})))
    store.tracks = tracks
