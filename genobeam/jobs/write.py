"""`WriteDataset`: keeps a pipeline's records in parts, then plans a dataset of them.

A part's records are in the order that they will have, so a shard reads one range of each part.
"""

import os
import re
import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, cast

import numpy as np
import xxhash
from isal import isal_zlib

from genobeam import storage
from genobeam.arrays import TEXT, Columns, Ints, run_starts
from genobeam.dataset import coordinates, layout
from genobeam.errors import InputError, Notes, counted, quote
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.inputs.genome import Genome
from genobeam.intervals import Spans
from genobeam.jobs.elements import Features, Recorder, WindowMetadata, WriteConfig, check_alike
from genobeam.jobs.job import Planner
from genobeam.jobs.leakage import LeakPlanner
from genobeam.jobs.plan import Plan
from genobeam.jobs.source import Shard
from genobeam.jobs.staging import Stored, rows_of
from genobeam.jobs.stored_sources import PartsSource, digest
from genobeam.jobs.targets import float32_warning
from genobeam.records import example
from genobeam.records.encodings import reverse_complement
from genobeam.records.feature import place_of
from genobeam.records.schema import Record, Schema, StoredFeature
from genobeam.storage import cache
from genobeam.windows.split_map import SplitMap
from genobeam.windows.splits import split_order
from genobeam.windows.windows import Drops, Origin, Windows, in_record_order

FOLDER = "parts"
_PART_BYTES = 64 << 20
_COLUMNS = {"chrom": TEXT, "start": np.int64, "end": np.int64, "strand": TEXT, "split": TEXT}


@dataclass(frozen=True)
class Part:
    index: Stored
    """Columns that say what each record is, and where it lies in the same file."""
    features: Features


class PartWriter:
    def __init__(self, folder: str, recorder: Recorder) -> None:
        self._folder, self._recorder = folder, recorder
        self._features: Features = {}
        self._rows: list[Record] = []
        self._bytes = 0

    def add(self, element: Mapping[str, Any]) -> None:
        record, features = self._recorder.record(element)
        self._features = self._features or features
        check_alike(self._features, features)
        split = element.get("split", "train")
        if not (isinstance(split, str) and re.fullmatch(r"\w+", split, re.ASCII)):
            raise InputError(
                f"The split of {place_of(record)} is {quote(split)}. Use letters, digits and _."
            )
        is_widened = "target" in record and _is_widened(record["target"], features["target"])
        if is_widened:
            features = features | {"target": features["target"].widened()}
        packed = isal_zlib.compress(b"".join(example.serialize(record, features)), 1)
        row = record | {"split": split}
        self._rows.append(
            {name: row[name] for name in _COLUMNS}
            | {"digest": digest(record, features), "is_widened": is_widened, "packed": packed}
        )
        self._bytes += len(packed) + 500

    @property
    def is_full(self) -> bool:
        return self._bytes >= _PART_BYTES

    def flush(self) -> list[Part]:
        """Writes the records that have been added, if there are any."""
        rows, self._rows, self._bytes = self._rows, [], 0
        if not rows:
            return []
        kinds: dict[str, Any] = _COLUMNS | {"digest": np.uint64, "is_widened": bool}
        index = {name: np.array([row[name] for row in rows], kind) for name, kind in kinds.items()}
        order = ordered(index, {}, self._recorder.config.seed).origin
        index = {name: column[order] for name, column in index.items()}
        pieces = [rows[at]["packed"] for at in order.tolist()]
        index["size"] = np.array([len(piece) for piece in pieces])
        index["offset"] = np.cumsum(index["size"]) - index["size"]
        path = storage.join(self._folder, uuid.uuid4().hex)
        with storage.publish(path) as file:
            file.writelines(pieces)
            stored = Stored.append(index, file, path)
        return [Part(stored, self._features)]


def _is_widened(target: Any, declared: StoredFeature) -> bool:
    """Whether `AddTargets` gave this window float32, where others may have float16."""
    return declared.dtype == "float16" and target.dtype == np.float32


def ordered(index: Columns, lengths: dict[str, int], seed: int) -> Windows:
    """The windows of an index, in the order that `build` gives them.

    A contig that is not in `lengths` is taken to end with its last window.
    """
    names, contig = np.unique(index["chrom"], return_inverse=True)
    sizes = np.zeros(len(names), np.int64)
    np.maximum.at(sizes, contig, index["end"])
    known = [lengths.get(name, size) for name, size in zip(names, sizes.tolist(), strict=True)]
    contigs = Contigs(tuple(names.tolist()), np.array(known))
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


class WritePlanner(Planner[WriteConfig]):
    def __init__(self, config: WriteConfig, facts: WindowMetadata, waiting: list[Part]) -> None:
        super().__init__(config, Notes())
        if not waiting:
            raise InputError(f"WriteDataset was given no records for {config.out}.")
        for part in waiting:
            check_alike(waiting[0].features, part.features)
        self._facts, self._parts = facts, waiting

    @cached_property
    def _index(self) -> Columns:
        indexes = [cast(Columns, part.index.load()) for part in self._parts]
        for number, index in enumerate(indexes):
            index["part"] = np.full(len(index["size"]), number)
        return coordinates.concatenate(indexes)

    def _identify_inputs(self) -> dict[str, InputFile]:
        fasta = self._facts.fasta
        return ({"fasta": fasta} if fasta else {}) | self._facts.inputs

    def _decide(self) -> dict[str, str]:
        """The user's steps cannot be fingerprinted, so what they gave is."""
        index = self._index
        order = np.lexsort([index["split"], index["digest"]])
        records = xxhash.xxh3_128_hexdigest(index["digest"][order].tobytes())
        declared = {name: f.model_dump() for name, f in self._parts[0].features.items()}
        content = cache.key(records, index["split"][order].tolist(), declared)
        return {"the hash of the records": content[:16]}

    def plan(self) -> Plan:
        config, facts, index = self.config, self._facts, self._index
        windows = ordered(index, facts.contigs, config.seed)
        if set(windows.split_names) == set(chain(*facts.folds.values())):
            windows = replace(windows, folds=facts.folds)
        with tempfile.TemporaryDirectory(prefix="genobeam-") as folder:
            searches = config.homology != "off" and len(windows.split_names) > 1
            genome = self._as_genome(windows, folder) if searches else None
            separated = LeakPlanner(config, genome, self.notes).separate(windows, config.crop)
        windows, leaks, near_copies, side_files = separated
        rows, lengths = windows.columns(), windows.end - windows.start
        length = int(lengths[0]) if (lengths == lengths[0]).all() else None
        if length is None:
            rows["length"] = lengths
        schema = self._schema(length)
        if count := int(index["is_widened"][windows.origin].sum()):
            schema = schema.widened("target")
            self.notes.warn(
                "float32-targets", float32_warning([f"the bins of {counted(count, 'window')}"])
            )
        source = self._source(schema, windows.origin)
        side_files[layout.DROPPED] = windows.drops.table
        regions = None
        if facts.contigs.keys() >= set(windows.contigs.names):
            used = SplitMap.empty(windows.contigs).with_windows(windows)
            regions = used.covering(int(lengths.mean())).columns()
        if schema.target and (text := facts.targets_text):
            side_files[layout.TARGETS] = lambda: [text]
        return self._finish(
            schema,
            rows,
            source,
            side_files,
            [(1, [bytes(1 << 16)])],  # the parts are no smaller, and have found room
            windows.drops.columns(),
            regions,
            splits=windows.counts(),
            folds=windows.folds,
            classes=facts.classes if schema.label else {},
            tracks=facts.tracks if schema.target else [],
            transform=facts.transform if schema.target else None,
            contigs=windows.contig_lengths() if facts.contigs else {},
            dropped=windows.drops.counts(),
            leakage=leaks,
            homology=near_copies,
        )

    def _source(self, schema: Schema, records: Ints) -> PartsSource:
        """The source of these records of the index, in this order."""
        places = ("part", "offset", "size", "digest", "is_widened")
        return PartsSource(
            [part.index.path for part in self._parts],
            schema.model_copy(update={"record": "Example", "features": self._parts[0].features}),
            {name: self._index[name][records] for name in places},
        )

    def _as_genome(self, windows: Windows, folder: str) -> Genome:
        """Writes the records' own letters at their places in a sparse file, to be searched.

        A user's step may have changed the letters, and no step need have read a FASTA.
        """
        index, contigs, path = self._index, windows.contigs, os.path.join(folder, "letters")
        lengths = index["end"] - index["start"]
        schema = self._schema(int(lengths[0]) if (lengths == lengths[0]).all() else None)
        source = self._source(schema, np.arange(len(lengths)))
        rows = {"place": np.argsort(windows.origin), "length": lengths}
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
        whole = Spans.union(contigs.offsets, contigs.offsets + contigs.lengths)
        unknown = whole.without(Spans.union(starts, ends))
        return Genome(contigs, unknown, 0, path, path, contigs.offsets, contigs.lengths + 1)

    def _schema(self, length: int | None) -> Schema:
        config, encoding, given = self.config, self._facts.encoding, self._parts[0].features
        if length is None and (config.crop or config.bin or "alt_sequence" in given):
            raise InputError("Windows of different lengths cannot have a crop, bins or variants.")
        features = {}
        for name in sorted(given, key=lambda name: (name != "sequence", name)):
            features[name] = feature = given[name]
            if feature.role == "sequence":
                features[name] = StoredFeature.of_sequence(encoding, length)
            elif feature.per == "base":
                features[name] = feature.model_copy(update={"shape": (length, *feature.shape[1:])})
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
