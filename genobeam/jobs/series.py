"""Compares a version with the one before it, and holds back one that has lost data."""

import datetime
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Self

import numpy as np

from genobeam import storage
from genobeam.arrays import Array, Bools, Columns, Ints, run_starts
from genobeam.dataset import plan_file, versions
from genobeam.dataset.changes import Changes, InputChanges, OptionChange, SplitChange, TrackChanges
from genobeam.dataset.manifest import Identity, InputInfo, Manifest, read_manifest
from genobeam.dataset.stored import StoredDataset
from genobeam.dataset.versions import Latest
from genobeam.errors import InputError, Notes, some
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.genome import open_genome
from genobeam.intervals import Spans
from genobeam.jobs.plan import Job, Plan
from genobeam.options.groups import JobOptions
from genobeam.records.batches import Batch
from genobeam.tracks.table import in_order_of

_FIRST_BINS = 1024


class HeldBackError(InputError):
    """A version may not become `latest` unless its changes are accepted."""

    code = "held-back"
    changes: Changes | None = None


def as_version(job: Job[JobOptions], plan: Plan, latest: Latest) -> Manifest:
    """Returns a plan's manifest with its time and changes, and refuses one that loses data."""
    built = datetime.datetime.fromtimestamp(latest.started, datetime.UTC)
    manifest = plan.manifest.model_copy(update={"built": built})
    if (folder := versions.previous(latest.template)) is None:
        return manifest
    before = StoredDataset.open(folder)
    if before.manifest.fingerprint == manifest.fingerprint:  # it is being built again
        kept = {"predecessor": before.manifest.predecessor, "changes": before.manifest.changes}
        return manifest.model_copy(update=kept)
    contigs = None
    if {"fasta", "aliases"} <= job.inputs.keys():
        contigs = open_genome(job.inputs["fasta"], Notes(), job.inputs["aliases"]).contigs
    changes = _compare(before, manifest, plan.rows, latest, contigs)
    if changes.losses() and not latest.accept_changes:
        raise _held_back("The new version was not built", changes, "build and publish it")
    return manifest.model_copy(update={"changes": changes})


def refusal(latest: Latest, folder: str) -> HeldBackError | None:
    """Returns the error that keeps a finished version from becoming `latest`, if there is one.

    It is compared with whichever version is the latest by now.
    """
    if latest.accept_changes or not latest.would_move_to(folder):
        return None
    if (current := versions.previous(latest.template)) == folder:
        return None
    dataset = StoredDataset.open(folder)
    changes = dataset.manifest.changes
    if current and not (changes and changes.since == versions.name_in(latest.root, current)):
        before, rows = StoredDataset.open(current), plan_file.table_of(dataset, "rows")
        changes = _compare(before, dataset.manifest, rows, latest)
        empty = _empty_among(dataset, range(len(dataset.manifest.tracks)))
        changes.tracks.emptied = _emptied(before, dataset.manifest, empty)
    if changes and changes.losses():
        return _held_back(f"{folder} is built, but is not `latest`", changes, "publish it")
    return None


def _held_back(outcome: str, changes: Changes, action: str) -> HeldBackError:
    shown = some(changes.losses(), 8)
    error = HeldBackError(
        f"{outcome}. Compared with {changes.since}, it {shown}. Check the inputs. If that is "
        f"meant, add --accept-changes (in Python, accept_changes=True) to {action}."
    )
    error.changes = changes
    return error


def _compare(
    before: StoredDataset,
    new: Manifest,
    rows: Columns,
    latest: Latest,
    contigs: Contigs | None = None,
) -> Changes:
    """Returns all changes but the tracks that became empty. `contigs` know any aliases."""
    old = before.manifest
    kept = in_order_of(old.tracks, new.tracks)
    places = set(kept.values())
    tracks = TrackChanges(
        added=[spec.full_name for at, spec in enumerate(new.tracks) if at not in places],
        gone=[spec.full_name for at, spec in enumerate(old.tracks) if at not in kept],
    )
    inputs = _input_changes(old, new)
    options = {
        name: OptionChange(was=old.options[name], now=value)
        for name, value in new.options.items()
        if old.options.get(name, value) != value
    }
    is_explained = options or inputs != InputChanges() or tracks != TrackChanges()
    return Changes(
        since=versions.name_in(latest.root, before.folder),
        inputs=inputs,
        options=options,
        tracks=tracks,
        splits=dict(_split_changes(before, new, rows, contigs)),
        other=None if is_explained and old.rules == new.rules else new.changes_since(old),
    )


def _input_changes(old: Identity, new: Identity) -> InputChanges:
    """Pairs files by role. One of a list, whose number may shift, goes by its path or content."""

    def keyed(identity: Identity) -> dict[str, InputInfo]:
        return {
            info.path if re.search(r" \d+$", role) else role: info
            for role, info in identity.inputs.items()
        }

    def differ(a: InputInfo, b: InputInfo) -> bool:
        if old.rules != new.rules and a.hash.partition(":")[0] != b.hash.partition(":")[0]:
            return a.size != b.size  # another release hashed it in another way
        return a.hash != b.hash

    was, now = keyed(old), keyed(new)
    came, went = ([v for k, v in a.items() if k not in b] for a, b in ((now, was), (was, now)))
    moved = {info.hash for info in came} & {info.hash for info in went}
    return InputChanges(
        added=[info.path for info in came if info.hash not in moved],
        removed=[info.path for info in went if info.hash not in moved],
        changed=[info.path for k, info in now.items() if k in was and differ(was[k], info)],
    )


def _split_changes(
    before: StoredDataset, new: Manifest, rows: Columns, contigs: Contigs | None
) -> Iterator[tuple[str, SplitChange]]:
    """Gives each split's changes. Where there are no coordinates, it goes by the counts."""
    old, old_rows = before.manifest, plan_file.table_of(before, "rows")
    has_places = "chrom" in rows and "chrom" in old_rows
    if has_places:
        rows = rows | {"chrom": new.contig_names(rows)}
        old_rows = old_rows | {"chrom": old.contig_names(old_rows)}
        if contigs is None:
            names = tuple(new.contigs or dict.fromkeys(rows["chrom"].tolist()))
            contigs = Contigs(names, np.zeros(len(names), np.int64))
        was, now = (
            np.stack([contigs.numbers(each["chrom"]), each["start"], each["end"]])
            for each in (old_rows, rows)
        )
        is_peak = old_rows.get(old.record_schema.with_role("is_peak") or "", np.ones(len(was[0])))
    for name in old.splits | new.splits:
        own, theirs = _records_of(new, name), _records_of(old, name)
        count, earlier = new.splits.get(name, 0), old.splits.get(name, 0)
        gained, replaced = max(count - earlier, 0), 0
        if has_places:
            is_gained, is_lost = _unmatched(now[:, own], was[:, theirs])
            gained = int(is_gained.sum())
            # Negatives are drawn anew, so any new record can stand in for one.
            has_stand_in = _covers(now[:, own][:, is_gained], was[:, theirs]) | (
                is_peak[theirs] == 0
            )
            replaced = min(int((is_lost & has_stand_in).sum()), gained)
        lost = earlier + gained - count
        yield name, SplitChange(before=earlier, gained=gained, lost=lost, replaced=replaced)


def _records_of(manifest: Manifest, split: str) -> slice:
    first = 0
    for name, count in manifest.splits.items():
        if name == split:
            return slice(first, first + count)
        first += count
    return slice(0, 0)


def _unmatched(some_windows: Ints, others: Ints) -> tuple[Bools, Bools]:
    """Pairs equal windows of two sets, and says which of each are left over.

    A set is three rows: the contigs, the starts and the ends.
    """
    both, count = np.hstack([some_windows, others]), some_windows.shape[1]
    order = np.lexsort(both)  # which is stable, so in a run of equals the first set comes first
    firsts = run_starts(*both[:, order])
    sizes = np.diff(firsts, append=len(order))
    of_first = np.add.reduceat((order < count).astype(np.int64), firsts)
    pairs, size = np.minimum(of_first, sizes - of_first).repeat(sizes), sizes.repeat(sizes)
    rank = np.arange(len(order)) - firsts.repeat(sizes)
    is_left = np.empty(len(order), bool)
    is_left[order] = (pairs <= rank) & (rank < size - pairs)
    return is_left[:count], is_left[count:]


def _covers(windows: Ints, others: Ints) -> Bools:
    """Says whether the centre of each of `others` lies in one of the windows."""
    origin, centre = windows[0] << 40, (others[0] << 40) + (others[1] + others[2]) // 2
    return Spans.union(origin + windows[1], origin + windows[2]).overlaps(centre, centre + 1)


class EmptyTracks:
    """Finds the tracks that are zero in every record. It is an `Accumulator`, and its observer."""

    def __init__(self, manifest: Manifest, among: Iterable[int] | None = None) -> None:
        """Follows the tracks at these positions, or all."""
        self._manifest = manifest
        self._empty = set(range(len(manifest.tracks)) if among is None else among)

    def observer(self, shard: int) -> Self:
        return self

    def add(self, batch: Batch | Columns) -> None:
        schema = self._manifest.record_schema
        for name in schema.targets:
            tracks = schema.features[name].tracks
            if self._empty.isdisjoint(tracks):
                continue
            values: Array = np.asarray(batch[name]).reshape(-1, len(tracks))
            for bins in (values[:_FIRST_BINS], values[_FIRST_BINS:]):  # the first settle most
                left = np.fromiter(self._empty.intersection(tracks), np.int64)
                self._empty -= set(left[bins[:, left - tracks.start].any(axis=0)].tolist())

    def result(self) -> set[int]:
        return self._empty

    def merge(self, part: set[int]) -> None:
        self._empty &= part

    def finish(self, manifest: Manifest) -> list[int]:
        return sorted(self._empty)


def with_empty_tracks(manifest: Manifest, empty: list[int], latest: Latest) -> Manifest:
    """Returns a version's manifest with its empty tracks, and with those that became so."""
    changes = manifest.changes and manifest.changes.model_copy(deep=True)
    if empty and changes:
        folder = storage.join(latest.root, changes.since)
        if read_manifest(folder):
            changes.tracks.emptied = _emptied(StoredDataset.open(folder), manifest, empty)
        else:  # it was deleted meanwhile, so they may all have had values
            changes.tracks.emptied = [manifest.tracks[at].full_name for at in empty]
    return manifest.model_copy(update={"empty_tracks": empty, "changes": changes})


def _emptied(before: StoredDataset, new: Manifest, empty: list[int]) -> list[str]:
    """Names those of a version's empty tracks that had values in an earlier one."""
    kept = in_order_of(before.manifest.tracks, new.tracks)
    places = {old: at for old, at in kept.items() if at in empty}
    were_empty = _empty_among(before, places)
    return [new.tracks[at].full_name for old, at in places.items() if old not in were_empty]


def _empty_among(dataset: StoredDataset, tracks: Iterable[int]) -> list[int]:
    """Returns which tracks are empty. A version that does not say is read until that is known."""
    manifest = dataset.manifest
    found = EmptyTracks(manifest, tracks)
    if manifest.empty_tracks is not None:
        found.merge(set(manifest.empty_tracks))
    elif found.result():
        numbers = range(sum(manifest.splits.values()))
        with closing(dataset.batches(numbers, dataset.schema.targets)) as batches:
            while found.result() and (batch := next(batches, None)):
                found.add(batch)
    return found.finish(manifest)
