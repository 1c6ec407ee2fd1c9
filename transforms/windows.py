"""Per-window transforms. Their elements are dicts keyed by feature name."""

import os
from collections.abc import Mapping
from typing import Any

import apache_beam as beam
import numpy as np

from genobeam import storage
from genobeam.commands.build.steps import read_letters
from genobeam.core.arrays import TEXT
from genobeam.core.notes import Notes
from genobeam.errors import InputError, quote, some
from genobeam.inputs import genome
from genobeam.inputs.files import InputFile, identify
from genobeam.records import example
from genobeam.records.encodings import ENCODINGS
from genobeam.records.schema import Record, StoredFeature


class ReadWindows(beam.PTransform):
    """Adds `sequence`, as bytes of letters, to dicts with `chrom`, `start` and `end`.

    Coordinates are 0-based with the end excluded. Bases outside the contig are N. A window whose
    `strand` is `-` is reverse-complemented; one with no `strand` gets `+`.
    """

    def __init__(self, fasta: str | os.PathLike[str]) -> None:
        super().__init__()
        self._fasta = identify(storage.absolute(fasta))
        genome.open_genome(self._fasta, Notes())

    def expand(self, windows: Any) -> Any:
        return windows | beam.Map(_read, self._fasta)


class OneHotEncode(beam.PTransform):
    """Replaces the letters of `sequence` with an array in one of the stored encodings."""

    def __init__(self, encoding: str = "uint8") -> None:
        super().__init__()
        if encoding not in ENCODINGS:
            raise InputError(f"The encoding {quote(encoding)} is not one of {some([*ENCODINGS])}.")
        self._encoding = encoding

    def expand(self, windows: Any) -> Any:
        return windows | beam.Map(_encode, self._encoding)


class ToExample(beam.PTransform):
    """Serializes each dict as a `tf.train.Example`, ready for `beam.io.WriteToTFRecord`.

    Text becomes bytes; numbers and lists of them become int64 or float lists; a NumPy array,
    unless it is the `label`, becomes its raw bytes.
    """

    def expand(self, records: Any) -> Any:
        return records | beam.Map(_serialize)


def _read(window: Mapping[str, Any], fasta: InputFile) -> Record:
    reader = genome.reader(fasta)
    contigs, start, end = reader.genome.contigs, int(window["start"]), int(window["end"])
    contig, strand = contigs.find(str(window["chrom"])), window.get("strand", "+")
    if contig is None:
        raise InputError(f"{fasta.path} has no contig {quote(window['chrom'])}.")
    chrom = contigs.names[contig]
    if not max(start, 0) < min(end, contigs.lengths[contig]) or strand not in ("+", "-", "."):
        raise InputError(f"{chrom}:{start}-{end} on strand {quote(strand)} is not in {fasta.path}.")
    where = {"chrom": chrom, "start": start, "end": end, "strand": "-" if strand == "-" else "+"}
    return {**window, **where, **read_letters(reader, where)}


def _encode(window: Mapping[str, Any], encoding: str) -> Record:
    bases = window["sequence"]
    bases = bases.encode("ascii", "replace") if isinstance(bases, str) else bases
    return {**window, "sequence": ENCODINGS[encoding].encode(bases)}


def _serialize(record: Mapping[str, Any]) -> bytes:
    values, features = dict(record), {}
    for name, value in record.items():
        if isinstance(value, bytes) or (isinstance(value, np.ndarray) and name != "label"):
            raw = value if isinstance(value, bytes) else value.tobytes()
            values[name], features[name] = (
                np.frombuffer(raw, np.uint8),
                StoredFeature.array("uint8"),
            )
            continue
        column = np.array([value], TEXT if isinstance(value, str) else None)
        if column.dtype.kind not in "Tbiuf":
            raise InputError(f"The feature {quote(name)} is not text, bytes, numbers or an array.")
        features[name] = StoredFeature.of_column(column)
    return b"".join(example.serialize(values, features))
