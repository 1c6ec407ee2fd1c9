"""Searches the stored bases of some records for near-copies of other datasets' records."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from genobeam.core.arrays import Bools
from genobeam.core.spans import Spans
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.genome import Genome
from genobeam.windows.homology.audit import Audit
from genobeam.windows.homology.search import DEFAULT_IDENTITY, Thresholds
from genobeam.windows.windows import Drops, Origin, Windows

Chosen = tuple[StoredDataset, Bools]
"""A dataset, and which of its records."""

_MOST_BASES = 50_000_000
_MOST_BYTES = 1_000_000_000
"""More than either would hold up the start of training, on every rank."""


def with_near_copies(train: Chosen, held_out: Sequence[Chosen]) -> Bools | None:
    """Returns which records of `train` copy a held-out one, or None if they cannot be searched."""
    parts = [train, *held_out]
    sizes = [(d.coordinates["end"] - d.coordinates["start"])[which] for d, which in parts]
    if (
        not all(dataset.schema.sequences for dataset, _ in parts)
        or sum(each.sum() for each in sizes) > _MOST_BASES
        or sum(dataset.manifest.shard_bytes or 0 for dataset, _ in parts) > _MOST_BYTES
    ):
        return None
    pieces = [letters for part in parts for letters in _letters(*part)]
    text, lengths = b"N".join(pieces), np.array([len(letters) for letters in pieces])
    contigs, ends = Contigs(("records",), np.array([len(text)])), np.cumsum(lengths + 1) - 1
    origin = Origin(np.zeros(len(ends), np.int64), ends - lengths, ends)
    windows = replace(
        Windows.of(Drops(contigs, origin), origin.start, origin.end),
        split=(np.arange(len(ends)) >= len(sizes[0])).astype(np.int16),
        split_names=("train", "test"),
    )
    edges = np.flatnonzero(np.diff(np.frombuffer(text, "S1") == b"N", prepend=False, append=False))
    options = train[0].manifest.options
    identity = options.get("homology_identity", DEFAULT_IDENTITY)
    thresholds = Thresholds(options.get("homology_length"), identity)
    with tempfile.TemporaryDirectory(prefix="genobeam-") as folder:
        with open(path := os.path.join(folder, "letters"), "wb") as file:
            file.write(text + b"\n")
        unknown = Spans(edges[::2], edges[1::2])
        genome = Genome(contigs, unknown, 0, path, path, contigs.offsets, contigs.lengths + 1)
        try:
            pairs = Audit(genome, windows, thresholds, "drop").crossing(windows)
        except InputError:  # too much sequence for so short a threshold
            return None
    found = np.zeros(len(train[1]), bool)
    found[np.flatnonzero(train[1])[pairs.other]] = True
    return found


def _letters(dataset: StoredDataset, which: Bools) -> Iterator[bytes]:
    schema = dataset.schema
    for numbers in map(dataset.numbers, dataset.manifest.splits):
        if (wanted := which[numbers.start : numbers.stop]).any():
            for record in compress(dataset.records(numbers), wanted):
                length = schema.length or record["length"]
                yield schema.codec.letters(record[schema.sequences[0]], length)
