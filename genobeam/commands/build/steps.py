"""What is done to windows. Shard tasks call these in a loop, and each transform wraps one."""

from collections.abc import Callable, Mapping
from operator import add

import numpy as np

from genobeam.core.arrays import Ints
from genobeam.errors import InputError, quote
from genobeam.inputs.genome import GenomeReader
from genobeam.records import batches
from genobeam.records.batches import Batch
from genobeam.records.encodings import Encoding, reverse_complement
from genobeam.records.feature import conform, place_of
from genobeam.records.schema import Record, StoredFeature

SEQUENCES = ("sequence", "alt_sequence")
Makers = Mapping[str, Callable[[Record], object]]


def read_sequences(reader: GenomeReader, windows: Batch) -> list[bytes]:
    """Reads each window's bases on its strand."""
    return _on_strands(reader.fetch_all(*_places(windows)), windows)


def read_letters(reader: GenomeReader, windows: Batch) -> dict[str, list[bytes]]:
    """Reads each window's `sequence` and, for variants, its `alt_sequence`, on its strand."""
    if not windows.keys() >= {"position", "ref", "alt"}:
        return {"sequence": read_sequences(reader, windows)}
    chroms, starts, ends = _places(windows)
    bases = reader.fetch_all(chroms, starts, ends)
    positions, sizes = np.asarray(windows["position"], np.int64), ends - starts
    lefts = [
        (letters[:before] + alt.encode())[: len(letters)]
        for letters, before, alt in zip(bases, positions - starts, windows["alt"], strict=True)
    ]
    after_refs = positions + np.array([len(ref) for ref in windows["ref"]], np.int64)
    missing = sizes - np.array([len(left) for left in lefts], np.int64)
    changed = list(map(add, lefts, reader.fetch_all(chroms, after_refs, after_refs + missing)))
    return {"sequence": _on_strands(bases, windows), "alt_sequence": _on_strands(changed, windows)}


def _places(windows: Batch) -> tuple[list[str], Ints, Ints]:
    starts, ends = (np.asarray(windows[name], np.int64) for name in ("start", "end"))
    return np.asarray(windows["chrom"], object).tolist(), starts, ends


def _on_strands(sequences: list[bytes], windows: Batch) -> list[bytes]:
    for at in np.flatnonzero(np.asarray(windows["strand"]) == "-").tolist():
        sequences[at] = reverse_complement(sequences[at])
    return sequences


def make_features(window: Record, makers: Makers, declared: Mapping[str, StoredFeature]) -> Record:
    """The user's features of a window that still has its letters."""
    made = {}
    for name, make in makers.items():
        try:
            value = make(dict(window))
        except (MemoryError, OSError):
            raise
        except Exception as error:
            raise InputError(
                f"The feature {quote(name)} failed on {place_of(window)} with "
                f"{type(error).__name__}: {error}"
            ) from error
        made[name] = conform(name, declared[name], value, window)
    return made


def encode_letters(windows: Batch, codec: Encoding) -> Batch:
    """The stored form of the windows' sequences."""
    encoded = {}
    for name in windows.keys() & SEQUENCES:
        encoded[name] = codec.encode_all(
            [b.encode("ascii", "replace") if isinstance(b, str) else b for b in windows[name]]
        )
    return encoded


def read_one(reader: GenomeReader, window: Record) -> bytes:
    return read_sequences(reader, batches.of([window]))[0]


def encode_one(window: Record, codec: Encoding) -> Record:
    return batches.first(encode_letters(batches.of([window]), codec))
