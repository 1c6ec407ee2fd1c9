"""The steps that read and encode a window's bases."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.typehints import with_input_types, with_output_types

from genobeam import storage
from genobeam.commands.build import steps
from genobeam.core.notes import Notes
from genobeam.errors import InputError, quote, some
from genobeam.inputs import genome
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile, identify
from genobeam.records.encodings import ENCODINGS
from genobeam.records.feature import place_of
from genobeam.transforms.facts import Informative, Window, facts_of
from genobeam.transforms.shards import count


@with_input_types(Mapping[str, Any])
@with_output_types(Window)
class ReadWindows(Informative):
    """Adds `sequence`, as bytes of letters, to dicts with `chrom`, `start` and `end`.

    Coordinates are 0-based with the end excluded. Bases outside the contig are N. A window whose
    `strand` is `-` is reverse-complemented; one with no `strand` gets `+`.

    Args:
        fasta: The genome.
        aliases: A file of other names for its contigs, as `--aliases` takes.

    Example:
        >>> beam.Create([{"chrom": "chr1", "start": 0, "end": 1024}]) | ReadWindows("genome.fa")
    """

    def __init__(
        self, fasta: str | os.PathLike[str], *, aliases: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__()
        self._fasta = identify(storage.absolute(fasta))
        names = identify(storage.absolute(aliases)) if aliases else None
        notes = Notes()
        self._contigs = contigs = genome.open_genome(self._fasta, notes, names).contigs
        notes.log()
        lengths = dict(zip(contigs.names, contigs.lengths.tolist(), strict=True))
        self.facts = {"fasta": self._fasta, "aliases": names, "contigs": lengths}

    def expand(self, windows: Any) -> Any:
        return windows | beam.Map(_read, self._fasta, self._contigs)


@with_input_types(Mapping[str, Any])
@with_output_types(Window)
class OneHotEncode(Informative):
    """Replaces the letters of `sequence` with an array in one of the stored encodings.

    Args:
        encoding: As `--encoding` takes it.

    Example:
        >>> windows | ReadWindows("genome.fa") | OneHotEncode("index")
    """

    def __init__(self, encoding: str = "uint8") -> None:
        super().__init__()
        if encoding not in ENCODINGS:
            raise InputError(f"The encoding {quote(encoding)} is not one of {some([*ENCODINGS])}.")
        self.facts = {"encoding": encoding}

    def expand(self, windows: Any) -> Any:
        return windows | beam.Map(_encode, self.facts["encoding"], facts_of(windows).encoding)


def _read(window: Any, fasta: InputFile, contigs: Contigs) -> Window:
    if absent := [name for name in ("chrom", "start", "end") if window.get(name) is None]:
        raise InputError(f"ReadWindows was given no value for {absent[0]} in {quote(window, 200)}.")
    start, end = _position(window, "start"), _position(window, "end")
    contig, strand = contigs.find(str(window["chrom"])), window.get("strand", "+")
    if contig is None:
        raise InputError(f"{fasta.path} has no contig {quote(window['chrom'])}.")
    chrom = contigs.names[contig]
    if not max(start, 0) < min(end, contigs.lengths[contig]) or strand not in ("+", "-", "."):
        raise InputError(f"{chrom}:{start}-{end} on strand {quote(strand)} is not in {fasta.path}.")
    where = {"chrom": chrom, "start": start, "end": end, "strand": "-" if strand == "-" else "+"}
    count("windows_read")
    return {**window, **where, "sequence": steps.read_one(genome.reader(fasta), where)}


def _position(window: Any, name: str) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        if (position := int(window[name])) == float(window[name]):
            return position
    raise InputError(f"The {name} of {place_of(window)} is not a whole number.")


def _encode(window: Any, encoding: str, earlier: str) -> Window:
    """A sequence that is an array, and not letters, is in the earlier encoding."""
    count("windows_encoded")
    letters = {name: window[name] for name in steps.SEQUENCES if name in window}
    for name, stored in letters.items():
        if not isinstance(stored, bytes | str):
            length, codec = int(window["end"] - window["start"]), ENCODINGS[earlier]
            typed = np.asarray(stored).astype(codec.dtype, order="C")
            is_same = typed.shape == codec.shape(length) and np.array_equal(typed, stored)
            if not (is_same and codec.is_legal(typed, length)):
                raise InputError(
                    f"The {name} of {place_of(window)} is neither letters nor {earlier}."
                )
            letters[name] = codec.letters(typed, length)
    return {**window, **steps.encode_one(letters, ENCODINGS[encoding])}
