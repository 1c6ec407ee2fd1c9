"""What is done to each window. Shard tasks call these in a loop, and each transform wraps one."""

from collections.abc import Callable, Mapping

from genobeam.errors import InputError, quote
from genobeam.inputs.genome import GenomeReader
from genobeam.records.encodings import Encoding, reverse_complement
from genobeam.records.feature import conform, place_of
from genobeam.records.schema import Record, StoredFeature

SEQUENCES = ("sequence", "alt_sequence")
Makers = Mapping[str, Callable[[Record], object]]


def read_letters(reader: GenomeReader, window: Record) -> dict[str, bytes]:
    """A window's `sequence` on its strand and, for a variant, its `alt_sequence`."""
    chrom, start, end = window["chrom"], int(window["start"]), int(window["end"])
    bases = reader.fetch(chrom, start, end)
    if "alt" not in window or "position" not in window:
        return {"sequence": reverse_complement(bases) if window["strand"] == "-" else bases}
    position = int(window["position"])
    left = (bases[: position - start] + window["alt"].encode())[: end - start]
    after_ref = position + len(window["ref"])
    right = reader.fetch(chrom, after_ref, after_ref + end - start - len(left))
    return {"sequence": bases, "alt_sequence": left + right}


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


def encode_letters(window: Mapping[str, bytes | str], codec: Encoding) -> Record:
    """The stored form of a window's sequences."""
    encoded = {}
    for name in window.keys() & SEQUENCES:
        bases = window[name]
        encoded[name] = codec.encode(
            bases.encode("ascii", "replace") if isinstance(bases, str) else bases
        )
    return encoded
