"""Resolves and plans `WriteDataset`, once all of a pipeline's records are in parts."""

import copy
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise

import numpy as np
import xxhash

from genobeam.arrays import TEXT, Array, Columns, Ints, run_starts
from genobeam.dataset import layout
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.genome import Genome
from genobeam.inputs.genome_set import fasta_inputs
from genobeam.intervals import Spans
from genobeam.jobs.choose_splits import warn_of_moves
from genobeam.jobs.elements import (
    PLAN_ROW,
    WindowMetadata,
    WriteConfig,
    check_alike,
)
from genobeam.jobs.parts import Part, Parts, shuffled_windows, track_features
from genobeam.jobs.plan import Job, Plan, SideFiles, make_plan, new_manifest, previous_version
from genobeam.jobs.selection import Selection, separate
from genobeam.jobs.source import Shard, Source
from genobeam.jobs.targets import float32_warning
from genobeam.records.batches import concatenate
from genobeam.records.encodings import reverse_complement
from genobeam.records.schema import Schema, StoredFeature
from genobeam.storage import cache
from genobeam.windows.homology.audit import SHIFT
from genobeam.windows.split_map import SplitMap
from genobeam.windows.windows import Windows

_DISPUTED = ord("n")
"""Stands for a base on which two records disagree. No record has it, since it is lower case."""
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
    indexes = [part.index.load() for part in parts]
    for number, index in enumerate(indexes):
        index["part"] = np.full(len(index["size"]), number)
    index = concatenate(indexes)
    order = np.lexsort([index[PLAN_ROW], index["split"], index["digest"]])
    hashes = [xxhash.xxh3_128_hexdigest(index[n][order].tobytes()) for n in ("digest", PLAN_ROW)]
    declared = {
        name: feature.model_dump(exclude=None if feature.between_bases else {"between_bases"})
        for name, feature in parts[0].features.items()
    }
    decisions = {"records": cache.key(hashes, index["split"][order].tolist(), declared)[:16]}
    inputs = fasta_inputs(metadata.fasta) if metadata.fasta else {}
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
    if (previous := previous_version(job.config)) and previous.coordinates:
        warn_of_moves(windows, previous, notes)
    records = rows.pop(_RECORD)
    rows = {name: rows[name] for name in rows if name not in windows.contigs.traits}
    rows |= {name: index[name][records] for name in job.parts[0].planned}
    if "label" in rows:
        _check_classes(rows["label"], selection)
    schema = _schema(job, windows.end - windows.start).changed(mirrored=selection.mirrored)
    if schema.length is None:
        rows["length"] = windows.end - windows.start
    is_widened = index["is_widened"][records]
    for name, count in zip(track_features(schema.features), is_widened.sum(axis=0), strict=True):
        if count:
            schema, unfit = schema.widened(name), f"the bins of {counted(count, 'window')}"
            notes.warn("float32-targets", float32_warning([unfit], name))
    side_files: SideFiles = {layout.DROPPED: windows.drops.table}
    if schema.targets and metadata.targets_text:
        side_files[layout.TARGETS] = partial(iter, [metadata.targets_text])
    fields = selection.manifest_fields()
    if not schema.label:
        fields |= {"classes": {}, "label_names": []}
    if not (metadata.contigs or job.planned):
        fields["contigs"] = {}
    if schema.targets:
        outputs = [name for name, feature in metadata.features.items() if feature.tracks]
        if absent := [name for name in outputs if name not in schema.targets]:
            raise InputError(
                f"A step removed {some(absent)}, whose tracks the dataset would still list. Keep "
                "every output, or leave its rows out of the targets table."
            )
        fields |= {"tracks": metadata.tracks, "transform": metadata.transform}
    manifest = new_manifest(job, schema, previous, notes, **fields)
    samples = [(1.0, [bytes(1 << 16)])]  # the parts are no smaller, and have fitted on the disk
    source = _source(job, schema, records)
    return make_plan(job, manifest, selection.tables(rows), source, side_files, samples)


def _check_classes(labels: Array, selection: Selection) -> None:
    """Refuses a label that a step has changed to a number that none of its classes has."""
    for name, column in zip(selection.label_names, labels.reshape(len(labels), -1).T, strict=False):
        classes = selection.classes.get(name)
        if classes and not np.isin(column, np.arange(len(classes))).all():
            raise InputError(
                f"The label {quote(name)} numbers {len(classes)} classes from 0, but a step gave "
                "it another value. Store yours under another name."
            )


def _select(job: WriteJob, notes: Notes) -> Selection:
    """Returns the selection of `PlanWindows` as far as it still holds, and otherwise makes one."""
    metadata, planned = job.metadata, job.planned
    if planned and (windows := _in_planned_order(job.index, planned.windows)):
        is_whole = np.array_equal(windows.origin, planned.windows.origin)
        kept = replace(planned, windows=windows)
        return kept if is_whole and _has_planned_letters(job) else _separated(job, kept, notes)

    folds = planned.windows.folds if planned else metadata.folds
    windows = shuffled_windows(job.index, metadata, job.config.seed)
    windows = replace(windows, features={_RECORD: windows.origin})
    present, named = set(windows.split_names), set(chain(*folds.values()))
    if present == named or (planned and present < named):
        left = {role: [name for name in names if name in present] for role, names in folds.items()}
        windows = replace(windows, folds={role: names for role, names in left.items() if names})
    known = planned or Selection(windows, mirrored=metadata.mirrored, classes=metadata.classes)
    selection = _separated(job, replace(known, windows=windows, shuffled=True, regions={}), notes)
    windows = selection.windows
    if not metadata.contigs.keys() >= set(windows.contigs.names):
        return selection
    used = SplitMap.empty(windows.contigs).with_windows(windows)
    regions = used.covering(int(np.mean(windows.end - windows.start)))
    return replace(selection, regions=regions.columns())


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
    places = expected.keys() - planned.contigs.traits.keys()
    has_moved = any((index[name][records] != expected[name]).any() for name in places)
    if has_moved or not all(windows.counts().values()):
        return None
    return replace(windows, features={_RECORD: records})


def _separated(job: WriteJob, selection: Selection, notes: Notes) -> Selection:
    """Separates the records' splits. What it finds replaces the warnings of `PlanWindows`."""
    stale = ("leakage", "near-copies")
    notes.warnings = {text: code for text, code in notes.warnings.items() if code not in stale}
    config, windows = job.config, selection.windows
    if config.homology == "off" or len(windows.split_names) == 1:
        return separate(selection, config.crop, None, config, notes)
    with tempfile.TemporaryDirectory(prefix="genobeam-") as folder:
        genome, shifts = _as_genome(job, windows, os.path.join(folder, "letters"))
        shifted = replace(windows, features=windows.features | {SHIFT: shifts})
        selection = separate(
            replace(selection, windows=shifted), config.crop, genome, config, notes
        )
    del selection.windows.features[SHIFT]
    return selection


def _as_genome(job: WriteJob, windows: Windows, path: str) -> tuple[Genome, Ints]:
    """Writes the records' own letters at their places in a sparse file, to be searched.

    A user's step may have changed the letters, and no step need have read a FASTA. Windows that
    overlap and disagree each get a contig of their own. It also returns how far each has moved.
    """
    contigs, (starts, ends) = windows.contigs, windows.on_axis()
    shifts = np.zeros(len(windows), np.int64)
    with open(path, "w+b") as file:

        def read(at: int) -> Array:
            file.seek(starts[at])
            return np.frombuffer(file.read(ends[at] - starts[at]), np.uint8)

        def write(at: int, letters: bytes) -> None:
            file.seek(starts[at] + shifts[at])
            file.write(letters)

        file.truncate(int(contigs.offsets[-1] + contigs.lengths[-1]) + 1)
        for at, letters in _forward_letters(job, windows):
            new, old = np.frombuffer(letters, np.uint8), read(at)
            write(at, np.where((old == 0) | (old == new), new, _DISPUTED).tobytes())
        if (moves := np.array([_DISPUTED in read(at) for at in range(len(windows))])).any():
            names = tuple(f"window {at}" for at in np.flatnonzero(moves))
            lengths = np.append(contigs.lengths, (ends - starts)[moves])
            contigs = Contigs(contigs.names + names, lengths)
            shifts[moves] = contigs.offsets[-len(names) :] - starts[moves]
            for at, letters in _forward_letters(job, windows):
                if moves[at]:
                    write(at, letters + b"\0")
    unknown = contigs.spans().without(Spans.union(starts + shifts, ends + shifts))
    return Genome.of_letters(path, contigs, unknown), shifts


def _forward_letters(job: WriteJob, windows: Windows) -> Iterator[tuple[int, bytes]]:
    """Yields each window's number, and its record's letters on the plus strand without padding."""
    index = job.index
    lengths = index["end"] - index["start"]
    schema = _schema(job, lengths)
    source = _source(job, schema, np.arange(len(lengths)))
    rows = {"place": np.argsort(windows.features[_RECORD]), "length": lengths}
    (starts, ends), skipped = windows.on_axis(), np.maximum(-windows.start, 0)
    for first, last in pairwise([*run_starts(index["part"]).tolist(), len(lengths)]):
        shard = Shard("", 0, first, last - first)
        for batch in source.batches(shard, shard.part_of(rows)):
            sequences = schema.codec.letters_of_all(batch["sequence"], batch["length"])
            for at, letters in zip(batch["place"], sequences, strict=True):
                forward = reverse_complement(letters) if windows.minus[at] else letters
                yield at, forward[skipped[at] :][: ends[at] - starts[at]]


def _source(job: WriteJob, schema: Schema, records: Ints) -> Source:
    """Returns the source of these rows of the index, in this order."""
    paths = [part.index.path for part in job.parts]
    given = schema.model_copy(update={"record": "Example", "features": job.parts[0].features})
    places = {n: job.index[n][records] for n in ("part", "offset", "size", "digest", "is_widened")}
    fasta = job.metadata.fasta
    return Source(schema, [Parts(paths, given, places, fasta)], [fasta] if fasta else [])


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
