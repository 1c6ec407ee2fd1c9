"""Records wait in parts, in the output's work folder, until all are known and can be ordered.

A part's records are in the order that they will have, so a shard reads one range of each part.
"""

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash
from isal import isal_zlib

from genobeam import storage
from genobeam.commands.write.elements import Features, Recorder, check_alike
from genobeam.core.arrays import TEXT, Columns
from genobeam.errors import InputError, quote
from genobeam.inputs.contigs import Contigs
from genobeam.jobs.job import Stored
from genobeam.records import example
from genobeam.records.feature import place_of
from genobeam.records.schema import Record, StoredFeature
from genobeam.windows.order import in_record_order
from genobeam.windows.splits import split_order
from genobeam.windows.windows import Drops, Origin, Windows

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


def digest(record: Record, features: Features) -> int:
    """Of a record's values. It shares no code with the Example format."""
    state = xxhash.xxh3_64()
    for name in sorted(features):
        dtype, value = features[name].dtype, record[name]
        content = str(value).encode() if dtype == "string" else np.asarray(value, dtype).tobytes()
        state.update(xxhash.xxh3_64_digest(content))
    return state.intdigest()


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
