"""What is done to windows. Shard tasks call these in a loop, and each transform wraps one."""

from collections.abc import Callable, Mapping
from operator import add

import numpy as np

from genobeam.errors import InputError, quote
from genobeam.inputs.genome import GenomeReader
from genobeam.records import batches
from genobeam.records.batches import Batch
from genobeam.records.encodings import Encoding, reverse_complement
from genobeam.records.feature import conform, place_of
from genobeam.records.schema import Record, StoredFeature

SEQUENCES = ("sequence", "alt_sequence")
Makers = Mapping[str, Callable[[Record], object]]


def read_letters(reader: GenomeReader, windows: Batch) -> dict[str, list[bytes]]:
    """Each window's `sequence` on its strand and, for variants, its `alt_sequence`."""
    chroms = np.asarray(windows["chrom"], object).tolist()
    starts, ends = (np.asarray(windows[name], np.int64) for name in ("start", "end"))
    bases = reader.fetch_all(chroms, starts, ends)
    if "alt" not in windows or "position" not in windows:
        for at in np.flatnonzero(np.asarray(windows["strand"]) == "-").tolist():
            bases[at] = reverse_complement(bases[at])
        return {"sequence": bases}
    positions, sizes = np.asarray(windows["position"], np.int64), ends - starts
    lefts = [
        (letters[:before] + alt.encode())[: len(letters)]
        for letters, before, alt in zip(bases, positions - starts, windows["alt"], strict=True)
    ]
    after_refs = positions + np.array([len(ref) for ref in windows["ref"]], np.int64)
    missing = sizes - np.array([len(left) for left in lefts], np.int64)
    rights = reader.fetch_all(chroms, after_refs, after_refs + missing)
    return {"sequence": bases, "alt_sequence": list(map(add, lefts, rights))}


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


def read_one(reader: GenomeReader, window: Record) -> Record:
    return batches.first(read_letters(reader, batches.of([window])))


def encode_one(window: Record, codec: Encoding) -> Record:
    return batches.first(encode_letters(batches.of([window]), codec))
