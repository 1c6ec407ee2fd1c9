"""The files in which `WriteDataset` keeps the records of a pipeline, until all are known.

A part's records are in the order that they will have, so a shard reads one range of each part.
A sequence that no step has changed is left empty there, and is read from the FASTA again.
"""

import functools
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, compress, groupby, islice
from operator import itemgetter
from typing import Any

import numpy as np
import xxhash
from isal import isal_zlib

from genobeam import storage
from genobeam.arrays import TEXT, Array, Columns
from genobeam.errors import InputError, quote
from genobeam.inputs.contigs import Contigs, full_names
from genobeam.inputs.files import InputFile
from genobeam.inputs.genome import prepare
from genobeam.inputs.genome_set import GenomeSet
from genobeam.jobs.elements import (
    PLAN_ROW,
    Features,
    Recorder,
    WindowMetadata,
    check_alike,
    place_names,
)
from genobeam.jobs.source import FeatureSource, Shard, read_letters
from genobeam.jobs.staging import Pickled
from genobeam.records import batches, example, serializing
from genobeam.records.batches import Batch
from genobeam.records.feature import place_of
from genobeam.records.schema import Record, Schema
from genobeam.validation.checks import Check, Mismatch
from genobeam.windows.splits import split_order
from genobeam.windows.windows import Drops, Origin, Windows, in_record_order

_PART_BYTES = 64 << 20
_SPLIT = re.compile(r"\w+", re.ASCII)
_INDEX: dict[str, Any] = {
    "genome": TEXT,  # empty unless there are several
    "chrom": TEXT,
    "start": np.int64,
    "end": np.int64,
    "strand": TEXT,
    "split": TEXT,
    "digest": np.uint64,
    "is_widened": bool,  # for each feature of `track_features`
    "is_in_fasta": bool,
    PLAN_ROW: np.int64,  # -1 unless it comes from `PlanWindows`
}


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
        self._tracks: list[str] = []
        self._waiting: list[tuple[Record, Record]] = []
        """Records that are still to be packed, each with its row of the index."""
        self._rows: list[Record] = []
        self._bytes = self._waiting_bytes = self._row_bytes = 0

    def add(self, element: Mapping[str, Any]) -> None:
        """Keeps an element for the next part."""
        record, features = self._recorder.record(element)
        if not self._features:
            self._features = features
            self._planned = [n for n, f in self._recorder.planned.items() if features.get(n) == f]
            self._tracks = track_features(features)
            self._row_bytes = 500 + sum(getattr(record[n], "nbytes", 0) for n in self._planned)
        check_alike(self._features, features)
        split = element.get("split", "train")
        if not (isinstance(split, str) and _SPLIT.fullmatch(split)):
            raise InputError(
                f"The split of {place_of(record)} is {quote(split)}. Use letters, digits and _."
            )
        is_widened = [record[name].dtype != features[name].dtype for name in self._tracks]
        place = place_names(self._recorder.metadata.fasta)
        row = {"genome": ""} | {name: record[name] for name in (*place, *self._planned)}
        self._bytes += self._row_bytes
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
            order = shuffled_windows(index, recorder.metadata, recorder.config.seed).origin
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


def track_features(features: Features) -> list[str]:
    """Names the features of tracks, which some windows may have as float32 and others not."""
    return sorted(name for name, feature in features.items() if feature.channels == "tracks")


def _widened(features: Features, is_widened: Any) -> Features:
    """Makes some features of tracks float32, given a flag for each of them."""
    names = compress(track_features(features), is_widened)
    return features | {name: features[name].widened() for name in names}


def _digest(record: Record, features: Features) -> int:
    """Hashes a record's values. It shares no code with the Example format."""
    state = xxhash.xxh3_64()
    for name in sorted(features):
        dtype, value = features[name].dtype, record[name]
        content = str(value).encode() if dtype == "string" else np.asarray(value, dtype).tobytes()
        state.update(xxhash.xxh3_64_digest(content))
    return state.intdigest()


def shuffled_windows(index: Columns, metadata: WindowMetadata, seed: int) -> Windows:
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
