"""The files in which `WriteDataset` keeps a pipeline's records until all of them are known.

A part's records are in the order that they will have, so a shard reads one range of each part.
A sequence that no step has changed is left empty there, and is read from the FASTA again.
"""

import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash
from isal import isal_zlib

from genobeam import storage
from genobeam.arrays import TEXT, Array, Columns
from genobeam.errors import InputError, quote
from genobeam.inputs import genome
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.jobs.elements import PLAN_ROW, Features, Recorder, check_alike
from genobeam.jobs.genome_source import read_sequences
from genobeam.jobs.source import FeatureSource, Shard
from genobeam.jobs.staging import Stored
from genobeam.records import batches, example
from genobeam.records.batches import Batch
from genobeam.records.feature import place_of
from genobeam.records.schema import Record, Schema, StoredFeature
from genobeam.validation.checks import Check, Mismatch
from genobeam.windows.splits import split_order
from genobeam.windows.windows import Drops, Origin, Windows, in_record_order

FOLDER = "parts"
_PART_BYTES = 64 << 20
_INDEX: dict[str, Any] = {
    "chrom": TEXT,
    "start": np.int64,
    "end": np.int64,
    "strand": TEXT,
    "split": TEXT,
    "digest": np.uint64,
    "is_widened": bool,
    "is_in_fasta": bool,
    PLAN_ROW: np.int64,  # -1 unless it comes from `PlanWindows`
}


@dataclass(frozen=True)
class Part:
    """A file of records."""

    index: Stored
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
        self._rows: list[Record] = []
        self._bytes = 0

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
        is_widened = "target" in record and _is_widened(record["target"], features["target"])
        if is_widened:
            features = features | {"target": features["target"].widened()}
        is_in_fasta = self._recorder.fasta_letters(record) is not None
        kept = record | {"sequence": record["sequence"][:0]} if is_in_fasta else record
        packed = isal_zlib.compress(b"".join(example.serialize(kept, features)), 1)
        row = {name: record[name] for name in ("chrom", "start", "end", "strand", *self._planned)}
        self._bytes += len(packed) + 500 + sum(getattr(v, "nbytes", 0) for v in row.values())
        self._rows.append(
            row
            | {"split": split, "digest": digest(record, features), "is_widened": is_widened}
            | {PLAN_ROW: element.get(PLAN_ROW, -1) if self._planned else -1}
            | {"is_in_fasta": is_in_fasta, "packed": packed}
        )

    @property
    def is_full(self) -> bool:
        """Whether it is time to `flush`."""
        return self._bytes >= _PART_BYTES

    def flush(self) -> list[Part]:
        """Writes the records that have been added, if there are any."""
        rows, self._rows, self._bytes = self._rows, [], 0
        if not rows:
            return []
        dtypes = {name: self._features[name].dtype for name in self._planned}
        kinds = {name: TEXT if kind == "string" else kind for name, kind in dtypes.items()} | _INDEX
        index = {name: np.array([row[name] for row in rows], kind) for name, kind in kinds.items()}
        if (index[PLAN_ROW] >= 0).all():
            order = np.argsort(index[PLAN_ROW])
        else:
            order = shuffled_windows(index, {}, self._recorder.config.seed).origin
        index = {name: column[order] for name, column in index.items()}
        pieces = [rows[at]["packed"] for at in order.tolist()]
        index["size"] = np.array([len(piece) for piece in pieces])
        index["offset"] = np.cumsum(index["size"]) - index["size"]
        path = storage.join(self._folder, uuid.uuid4().hex)
        with storage.publish(path) as file:
            file.writelines(pieces)
            stored = Stored.append(index, file, path)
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

    def files(self) -> list[InputFile]:
        return [self.fasta] if self.fasta else []

    def _schema_of(self, is_widened: bool) -> Schema:
        return self.schema.widened("target") if is_widened else self.schema

    def make(self, shard: Shard, made: Iterator[Batch]) -> Iterator[Batch]:
        own = slice(shard.first, shard.first + shard.count)
        part, offset, size = (self.places[name][own] for name in ("part", "offset", "size"))
        ranges = {}
        for number in np.unique(part).tolist():
            first, last = offset[part == number].min(), (offset + size)[part == number].max()
            ranges[number] = first, storage.read(self.paths[number], int(first), int(last - first))
        widths = self.places["is_widened"][own].tolist()
        parse = {width: example.Parser(self._schema_of(width)).parse for width in set(widths)}
        places = slice(0, 0)
        for planned in made:
            places = slice(places.stop, places.stop + batches.count(planned))
            records = []
            for at in range(places.start, places.stop):
                first, content = ranges[part[at]]
                packed = content[offset[at] - first : offset[at] - first + size[at]]
                records.append(isal_zlib.decompress(packed))
            if len(parse) == 1:
                batch = parse[widths[0]](records)
            else:
                each = zip(widths[places], records, strict=True)
                batch = batches.of(batches.first(parse[w]([data])) for w, data in each)
            yield planned | batch | {"sequence": self._sequences(batch)}

    def _sequences(self, batch: Batch) -> Array | list[Array]:
        """Returns a batch's sequences, with the empty ones filled in from the FASTA."""
        stored: Array | list[Array] = batch["sequence"]
        empty = np.flatnonzero([not len(sequence) for sequence in stored])
        if self.fasta is None or not len(empty):
            return stored
        letters = read_sequences(genome.reader(self.fasta), batches.take(batch, empty))
        encoded = self.schema.codec.encode_all(letters)
        if len(empty) == len(stored):
            return encoded
        filling = iter(encoded)
        return [sequence if len(sequence) else next(filling) for sequence in stored]

    @contextmanager
    def checker(self, shard: Shard, rows: Columns, deep: bool) -> Iterator[Check]:
        def check(index: int, record: Record) -> None:
            given = int(self.places["digest"][shard.first + index])
            schema = self._schema_of(self.places["is_widened"][shard.first + index])
            if digest(record, schema.features) != given:
                raise Mismatch("it differs from the element that WriteDataset was given")

        yield check


def _is_widened(target: Any, declared: StoredFeature) -> bool:
    """Says whether `AddTargets` gave this window float32, where others may have float16."""
    return declared.dtype == "float16" and target.dtype == np.float32


def digest(record: Record, features: Features) -> int:
    """Hashes a record's values. It shares no code with the Example format."""
    state = xxhash.xxh3_64()
    for name in sorted(features):
        dtype, value = features[name].dtype, record[name]
        content = str(value).encode() if dtype == "string" else np.asarray(value, dtype).tobytes()
        state.update(xxhash.xxh3_64_digest(content))
    return state.intdigest()


def shuffled_windows(index: Columns, lengths: dict[str, int], seed: int) -> Windows:
    """Returns the windows of an index, shuffled within each split as `build` shuffles them.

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
