"""Resolves and plans `WriteDataset`, once a pipeline's records are all in parts."""

import copy
import os
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import cast

import numpy as np
import xxhash

from genobeam.arrays import TEXT, Columns, Ints, run_starts
from genobeam.dataset import layout
from genobeam.errors import InputError, Notes, counted
from genobeam.inputs.genome import Genome
from genobeam.intervals import Spans
from genobeam.jobs.choose_windows import Selection
from genobeam.jobs.elements import PLAN_ROW, WindowMetadata, WriteConfig, check_alike
from genobeam.jobs.job import Job, previous_version
from genobeam.jobs.leakage import Separated, Separator
from genobeam.jobs.parts import Part, Parts, shuffled_windows
from genobeam.jobs.plan import Plan, SideFiles, make_plan, new_manifest
from genobeam.jobs.source import Shard, Source
from genobeam.jobs.staging import rows_of
from genobeam.jobs.targets import float32_warning
from genobeam.records.batches import concatenate
from genobeam.records.encodings import reverse_complement
from genobeam.records.schema import Schema, StoredFeature
from genobeam.storage import cache
from genobeam.windows.split_map import SplitMap
from genobeam.windows.windows import Windows

_RECORD = "record"
"""The feature by which a window knows its row of the index."""


@dataclass(frozen=True, eq=False)
class WriteJob(Job[WriteConfig]):
    """A job of `WriteDataset`."""

    metadata: WindowMetadata
    parts: list[Part]
    index: Columns
    """The parts' indexes, one after another, with each record's `part`."""
    planned: Selection | None
    """What `PlanWindows` selected, if the windows come from it."""


def resolve(
    config: WriteConfig, metadata: WindowMetadata, parts: list[Part], planned: Selection | None
) -> WriteJob:
    """Reads the parts' indexes. A user's steps cannot be hashed, so their records are."""
    if not parts:
        raise InputError(f"WriteDataset was given no records for {config.out}.")
    for part in parts:
        check_alike(parts[0].features, part.features)
    indexes = [cast(Columns, part.index.load()) for part in parts]
    for number, index in enumerate(indexes):
        index["part"] = np.full(len(index["size"]), number)
    index = concatenate(indexes)
    order = np.lexsort([index[PLAN_ROW], index["split"], index["digest"]])
    hashes = [xxhash.xxh3_128_hexdigest(index[n][order].tobytes()) for n in ("digest", PLAN_ROW)]
    declared = {name: feature.model_dump() for name, feature in parts[0].features.items()}
    decisions = {"records": cache.key(hashes, index["split"][order].tolist(), declared)[:16]}
    inputs = {"fasta": metadata.fasta} if metadata.fasta else {}
    if metadata.plan:
        inputs = metadata.plan.named_inputs | inputs
        decisions["windows"] = metadata.plan.fingerprint
    inputs |= metadata.inputs
    return WriteJob(config, inputs, metadata, parts, index, planned, decisions=decisions)


def plan(job: WriteJob, notes: Notes) -> Plan:
    """Orders the records, keeps their splits apart, and decides every shard."""
    metadata, index = job.metadata, job.index
    selection = _select(job, notes)
    windows, rows = selection.windows, selection.windows.columns()
    records = rows.pop(_RECORD)
    rows |= {name: index[name][records] for name in job.parts[0].planned}
    schema = _schema(job, windows.end - windows.start).changed(mirrored=selection.mirrored)
    if schema.length is None:
        rows["length"] = windows.end - windows.start
    if count := int(index["is_widened"][records].sum()):
        schema = schema.widened("target")
        notes.warn("float32-targets", float32_warning([f"the bins of {counted(count, 'window')}"]))
    side_files: SideFiles = {layout.DROPPED: windows.drops.table}
    if schema.target and metadata.targets_text:
        side_files[layout.TARGETS] = partial(iter, [metadata.targets_text])
    fields = selection.manifest_fields()
    if not schema.label:
        fields |= {"classes": {}, "label_names": []}
    if not (metadata.contigs or job.planned):
        fields["contigs"] = {}
    if schema.target:
        fields |= {"tracks": metadata.tracks, "transform": metadata.transform}
    manifest = new_manifest(job, schema, previous_version(job.config), notes, **fields)
    samples = [(1.0, [bytes(1 << 16)])]  # the parts are no smaller, and have fitted on the disk
    source = _source(job, schema, records)
    return make_plan(job, manifest, selection.tables(rows), source, side_files, samples)


def _select(job: WriteJob, notes: Notes) -> Selection:
    """Returns the selection of `PlanWindows` as far as it still holds, and otherwise makes one."""
    metadata, planned = job.metadata, job.planned
    if planned and (windows := _in_planned_order(job.index, planned.windows)):
        is_whole = np.array_equal(windows.origin, planned.windows.origin)
        if is_whole and _has_planned_letters(job):
            return replace(planned, windows=windows)
        windows, leaks, near_copies, pairs = _separated(job, windows, notes)
        return replace(planned, windows=windows, leaks=leaks, near_copies=near_copies, pairs=pairs)

    folds = planned.windows.folds if planned else metadata.folds
    windows = shuffled_windows(job.index, metadata.contigs, job.config.seed)
    windows = replace(windows, features={_RECORD: windows.origin})
    if set(windows.split_names) == set(chain(*folds.values())):
        windows = replace(windows, folds=folds)
    windows, leaks, near_copies, pairs = _separated(job, windows, notes)
    regions = {}
    if metadata.contigs.keys() >= set(windows.contigs.names):
        used = SplitMap.empty(windows.contigs).with_windows(windows)
        regions = used.covering(int(np.mean(windows.end - windows.start))).columns()
    classes, names = (planned.classes, planned.label_names) if planned else (metadata.classes, [])
    mirrored = planned.mirrored if planned else metadata.mirrored
    return Selection(windows, False, regions, classes, names, leaks, near_copies, pairs, mirrored)


def _has_planned_letters(job: WriteJob) -> bool:
    """Says whether every record still has the letters that `PlanWindows` searched."""
    fasta, plan = job.metadata.fasta, job.metadata.plan
    is_same_fasta = fasta and plan and fasta.digest == plan.inputs["fasta"].digest
    return bool(is_same_fasta and job.index["is_in_fasta"].all())


def _in_planned_order(index: Columns, planned: Windows) -> Windows | None:
    """Returns the planned window of each record, with those that have no record as dropped.

    It returns None if a record has left its planned place or split, or if a split has no record.
    """
    records = np.lexsort([index["digest"], index[PLAN_ROW]])
    rows = index[PLAN_ROW][records]
    if rows[0] < 0 or rows[-1] >= len(planned):
        return None
    drops = copy.deepcopy(planned.drops)  # a runner may hand the same side input to a retry
    drops.add("filtered by the pipeline", np.delete(planned.origin, rows))
    windows = replace(planned.take(rows), features={}, drops=drops)
    expected = windows.columns() | {"split": np.array(windows.split_names, TEXT)[windows.split]}
    has_moved = any((index[name][records] != column).any() for name, column in expected.items())
    if has_moved or not all(windows.counts().values()):
        return None
    return replace(windows, features={_RECORD: records})


def _separated(job: WriteJob, windows: Windows, notes: Notes) -> Separated:
    with tempfile.TemporaryDirectory(prefix="genobeam-") as folder:
        searches = job.config.homology != "off" and len(windows.split_names) > 1
        genome = _as_genome(job, windows, folder) if searches else None
        return Separator(job.config, genome, notes).separate(windows, job.config.crop)


def _as_genome(job: WriteJob, windows: Windows, folder: str) -> Genome:
    """Writes the records' own letters at their places in a sparse file, to be searched.

    A user's step may have changed the letters, and no step need have read a FASTA.
    """
    index, contigs, path = job.index, windows.contigs, os.path.join(folder, "letters")
    lengths = index["end"] - index["start"]
    schema = _schema(job, lengths)
    source = _source(job, schema, np.arange(len(lengths)))
    rows = {"place": np.argsort(windows.features[_RECORD]), "length": lengths}
    starts, ends = windows.on_axis()
    skipped = np.maximum(-windows.start, 0)
    with open(path, "wb") as file:
        file.truncate(int(contigs.offsets[-1] + contigs.lengths[-1]) + 1)
        for first, last in pairwise([*run_starts(index["part"]).tolist(), len(lengths)]):
            shard = Shard("", 0, first, last - first)
            for batch in source.batches(shard, rows_of(rows, shard)):
                sequences = schema.codec.letters_of_all(batch["sequence"], batch["length"])
                for at, letters in zip(batch["place"], sequences, strict=True):
                    forward = reverse_complement(letters) if windows.minus[at] else letters
                    file.seek(starts[at])
                    file.write(forward[skipped[at] :][: ends[at] - starts[at]])
    unknown = contigs.spans().without(Spans.union(starts, ends))
    return Genome.of_letters(path, contigs, unknown)


def _source(job: WriteJob, schema: Schema, records: Ints) -> Source:
    """Returns the source of these rows of the index, in this order."""
    paths = [part.index.path for part in job.parts]
    given = schema.model_copy(update={"record": "Example", "features": job.parts[0].features})
    places = {n: job.index[n][records] for n in ("part", "offset", "size", "digest", "is_widened")}
    return Source(schema, [Parts(paths, given, places, job.metadata.fasta)])


def _schema(job: WriteJob, lengths: Ints) -> Schema:
    config, encoding, given = job.config, job.metadata.encoding, job.parts[0].features
    is_variable = job.metadata.plan is not None and job.metadata.plan.config.variable_length
    length = None if is_variable or (lengths != lengths[0]).any() else int(lengths[0])
    if length is None and (config.crop or config.bin or "alt_sequence" in given):
        raise InputError("Windows of different lengths cannot have a crop, bins or variants.")
    features = {}
    for name in sorted(given, key=lambda name: (name != "sequence", name)):
        if given[name].role == "sequence":
            features[name] = StoredFeature.of_sequence(encoding, length)
        else:
            features[name] = given[name].fitted(length, config.crop, config.bin)
    if length is None:
        features["length"] = StoredFeature(type="int64", dtype="int64")
    return Schema(
        record="Example" if length else "SequenceExample",
        length=length,
        crop=config.crop,
        bin=config.bin,
        encoding=encoding,
        features=features,
    )
