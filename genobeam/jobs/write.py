"""What `WriteDataset` does: keeps a pipeline's records in parts, and plans once all are known.

A part's records are in the order that they will have, so a shard reads one range of each part.
A sequence that no step has changed is left empty there, and is read from the FASTA again.
"""

import copy
import functools
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, groupby, islice, pairwise
from operator import itemgetter
from typing import Any

import numpy as np
import xxhash
from isal import isal_zlib

from genobeam import storage
from genobeam.arrays import TEXT, Array, Columns, Ints, run_starts
from genobeam.dataset import layout
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs.contigs import Contigs, full_names
from genobeam.inputs.files import InputFile
from genobeam.inputs.genome import Genome, prepare
from genobeam.inputs.genome_set import GenomeSet, fasta_inputs
from genobeam.intervals import Spans
from genobeam.jobs.choose_splits import warn_of_moves
from genobeam.jobs.elements import (
    PLAN_ROW,
    Features,
    Recorder,
    WindowMetadata,
    WriteConfig,
    check_alike,
    place_names,
)
from genobeam.jobs.plan import Job, Plan, SideFiles, make_plan, new_manifest, previous_version
from genobeam.jobs.selection import Selection, separate
from genobeam.jobs.source import FeatureSource, Shard, Source, read_letters
from genobeam.jobs.staging import Pickled
from genobeam.jobs.targets import float32_warning
from genobeam.records import batches, example, serializing
from genobeam.records.batches import Batch, concatenate
from genobeam.records.encodings import reverse_complement
from genobeam.records.feature import place_of
from genobeam.records.schema import Record, Schema, StoredFeature
from genobeam.storage import cache
from genobeam.validation.checks import Check, Mismatch
from genobeam.windows.homology.audit import SHIFT
from genobeam.windows.split_map import SplitMap
from genobeam.windows.splits import split_order
from genobeam.windows.windows import Drops, Origin, Windows, in_record_order

_PART_BYTES = 64 << 20
_INDEX: dict[str, Any] = {
    "genome": TEXT,  # empty unless there are several
    "chrom": TEXT,
    "start": np.int64,
    "end": np.int64,
    "strand": TEXT,
    "split": TEXT,
    "digest": np.uint64,
    "is_widened": bool,  # for each feature of `_of_tracks`
    "is_in_fasta": bool,
    PLAN_ROW: np.int64,  # -1 unless it comes from `PlanWindows`
}
_DISPUTED = ord("n")
"""Stands for a base on which two records disagree. No record has it, since it is lower case."""
_RECORD = "record"
"""The feature by which a window knows its row of the index."""


@dataclass(frozen=True)
class Part:
    """A file of records."""

    index: Pickled[Columns]
    """Columns that say what each record is, and where it lies in the same file."""
    features: Features
    planned: list[str]
    """The features from `PlanWindows`, such as `label`, which the index has too."""


class PartWriter:
    """Checks elements, and writes them to parts in a folder."""

    def __init__(self, folder: str, recorder: Recorder) -> None:
        self._folder, self._recorder = folder, recorder
        self._features: Features = {}
        self._planned: list[str] = []
        self._waiting: list[tuple[Record, Record]] = []
        """Records that are still to be packed, each with its row of the index."""
        self._rows: list[Record] = []
        self._bytes = self._waiting_bytes = 0

    def add(self, element: Mapping[str, Any]) -> None:
        """Keeps an element for the next part."""
        record, features = self._recorder.record(element)
        if not self._features:
            self._features = features
            self._planned = [n for n, f in self._recorder.planned.items() if features.get(n) == f]
        check_alike(self._features, features)
        split = element.get("split", "train")
        if not (isinstance(split, str) and re.fullmatch(r"\w+", split, re.ASCII)):
            raise InputError(
                f"The split of {place_of(record)} is {quote(split)}. Use letters, digits and _."
            )
        is_widened = [record[name].dtype != features[name].dtype for name in _of_tracks(features)]
        place = place_names(self._recorder.metadata.fasta)
        row = {"genome": ""} | {name: record[name] for name in (*place, *self._planned)}
        self._bytes += 500 + sum(getattr(value, "nbytes", 0) for value in row.values())
        row |= {"split": split, "is_widened": is_widened}
        row[PLAN_ROW] = element.get(PLAN_ROW, -1) if self._planned else -1
        self._waiting.append((record, row))
        self._waiting_bytes += 500 + sum(getattr(value, "nbytes", 0) for value in record.values())
        if self._waiting_bytes >= batches.BATCH_BYTES:
            self._pack()

    def _pack(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        for is_widened, run in groupby(waiting, lambda pair: pair[1]["is_widened"]):
            records, rows = map(list, zip(*run, strict=True))
            features = _widened(self._features, is_widened)
            found = self._recorder.fasta_letters(records)
            for record, row, letters in zip(records, rows, found, strict=True):
                row |= {"digest": _digest(record, features), "is_in_fasta": letters is not None}
                if letters is not None:
                    record["sequence"] = record["sequence"][:0]
            examples = serializing.serialize_all(batches.of(records), features)
            for row, serialized in zip(rows, examples, strict=True):
                row["packed"] = isal_zlib.compress(serialized, 1)
                self._bytes += len(row["packed"])
            self._rows += rows

    @property
    def is_full(self) -> bool:
        """Whether it is time to `flush`."""
        return self._bytes >= _PART_BYTES

    def flush(self) -> list[Part]:
        """Writes the records that have been added, if there are any."""
        self._pack()
        rows, self._rows, self._bytes = self._rows, [], 0
        if not rows:
            return []
        dtypes = {name: self._features[name].dtype for name in self._planned}
        kinds = {name: TEXT if kind == "string" else kind for name, kind in dtypes.items()} | _INDEX
        index = {name: np.array([row[name] for row in rows], kind) for name, kind in kinds.items()}
        if (index[PLAN_ROW] >= 0).all():
            order = np.argsort(index[PLAN_ROW])
        else:
            recorder = self._recorder
            order = _shuffled_windows(index, recorder.metadata, recorder.config.seed).origin
        index = {name: column[order] for name, column in index.items()}
        pieces = [rows[at]["packed"] for at in order.tolist()]
        index["size"] = np.array([len(piece) for piece in pieces])
        index["offset"] = np.cumsum(index["size"]) - index["size"]
        path = storage.join(self._folder, uuid.uuid4().hex)
        with storage.publish(path) as file:
            file.writelines(pieces)
            stored = Pickled.append(index, file, path)
        return [Part(stored, self._features, self._planned)]


@dataclass
class Parts(FeatureSource):
    """The records that a pipeline gave to `WriteDataset`, from the files that it keeps them in."""

    paths: list[str]
    schema: Schema
    """Of the records in the parts."""
    places: Columns
    """Each record's `part`, `offset`, `size`, `digest` and `is_widened`, in record order."""
    fasta: InputFile | None

    def make(self, shard: Shard, made: Iterator[Batch]) -> Iterator[Batch]:
        records = self._read(shard.part_of(self.places))
        for planned in made:
            runs = groupby(islice(records, batches.count(planned)), itemgetter(0))
            parsed = [parser.parse([data for _, data in run]) for parser, run in runs]
            batch = parsed[0]
            if len(parsed) > 1:
                batch = batches.of(chain.from_iterable(map(batches.rows, parsed)))
            yield planned | batch | {"sequence": self._sequences(batch)}

    def _read(self, places: Columns) -> Iterator[tuple[example.Parser, bytes]]:
        """Yields each serialized record with the parser for its dtypes."""

        @functools.cache
        def parser(*is_widened: bool) -> example.Parser:
            features = _widened(self.schema.features, is_widened)
            return example.Parser(self.schema.model_copy(update={"features": features}))

        parts, starts, ends = places["part"], places["offset"], places["offset"] + places["size"]
        ranges = {}
        for part in np.unique(parts).tolist():
            first, last = int(starts[parts == part].min()), int(ends[parts == part].max())
            ranges[part] = first, storage.read(self.paths[part], first, last - first)
        for part, start, end, is_widened in zip(
            parts, starts, ends, places["is_widened"].tolist(), strict=True
        ):
            first, content = ranges[part]
            yield parser(*is_widened), isal_zlib.decompress(content[start - first : end - first])

    def _sequences(self, batch: Batch) -> Array | list[Array]:
        """Returns a batch's sequences, with the empty ones filled in from the FASTA."""
        stored: Array | list[Array] = batch["sequence"]
        empty = np.flatnonzero([not len(sequence) for sequence in stored])
        if self.fasta is None or not len(empty):
            return stored
        letters = read_letters(self.fasta, batches.take(batch, empty))["sequence"]
        encoded = self.schema.codec.encode_all(letters)
        if len(empty) == len(stored):
            return encoded
        filling = iter(encoded)
        return [sequence if len(sequence) else next(filling) for sequence in stored]

    def checker(self, shard: Shard, deep: bool) -> AbstractContextManager[Check]:
        def check(index: int, record: Record) -> None:
            features = _widened(self.schema.features, places["is_widened"][index])
            if _digest(record, features) != int(places["digest"][index]):
                raise Mismatch("it differs from the element that WriteDataset was given")

        places = shard.part_of(self.places)
        return nullcontext(check)


def _of_tracks(features: Features) -> list[str]:
    """Names the features of tracks, which some windows may have as float32 and others not."""
    return sorted(name for name, feature in features.items() if feature.channels == "tracks")


def _widened(features: Features, is_widened: Any) -> Features:
    """Makes some features of tracks float32, given a flag for each of them."""
    names = compress(_of_tracks(features), is_widened)
    return features | {name: features[name].widened() for name in names}


def _digest(record: Record, features: Features) -> int:
    """Hashes a record's values. It shares no code with the Example format."""
    state = xxhash.xxh3_64()
    for name in sorted(features):
        dtype, value = features[name].dtype, record[name]
        content = str(value).encode() if dtype == "string" else np.asarray(value, dtype).tobytes()
        state.update(xxhash.xxh3_64_digest(content))
    return state.intdigest()


def _shuffled_windows(index: Columns, metadata: WindowMetadata, seed: int) -> Windows:
    """Returns the windows of an index, shuffled within each split as `build` shuffles them.

    A contig that the FASTA lacks is taken to end with its last window.
    """
    if isinstance(metadata.fasta, GenomeSet):
        contigs = prepare(metadata.fasta).contigs
        contig = contigs.numbers(full_names(index))
    else:
        names, contig = np.unique(index["chrom"], return_inverse=True)
        sizes = np.zeros(len(names), np.int64)
        np.maximum.at(sizes, contig, index["end"])
        known = map(metadata.contigs.get, names, sizes.tolist())
        contigs = Contigs(tuple(names.tolist()), np.array(list(known)))
    drops = Drops(contigs, Origin(contig, index["start"], index["end"]))
    given = index["split"].tolist()
    numbers = {name: at for at, name in enumerate(sorted(set(given), key=split_order))}
    windows = replace(
        Windows.of(drops, index["start"], index["end"]),
        minus=index["strand"] == "-",
        split=np.array([numbers[name] for name in given], np.int16),
        split_names=tuple(numbers),
    )
    return in_record_order(windows.take(np.argsort(index["digest"])), seed, shuffle=True)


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
    for name, count in zip(_of_tracks(schema.features), is_widened.sum(axis=0), strict=True):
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
    windows = _shuffled_windows(job.index, metadata, job.config.seed)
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
