"""Prepares a FASTA once, in the cache, and reads windows from it or from a set of them.

pyfaidx reads the long windows of one FASTA. All others are read in bulk by `Genome`, since a call
of pyfaidx costs more than their bases do, and each of its readers keeps a file open.
"""

import os
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import repeat
from pathlib import Path
from typing import Any, Self

import numpy as np

from genobeam import storage
from genobeam.arrays import Array, Ints
from genobeam.cores import usable_cores
from genobeam.errors import GenobeamError, InputError, Notes, counted, quote
from genobeam.inputs.contigs import Contigs, full_names, with_aliases
from genobeam.inputs.fasta import NeedsCopy, TwoBitFile, is_two_bit, scan_fasta
from genobeam.inputs.files import InputFile, changes_blamed
from genobeam.inputs.gather import as_c_strings, gather
from genobeam.inputs.genome_set import GenomeSet
from genobeam.inputs.sequences import SequenceTable
from genobeam.inputs.text import TextFile
from genobeam.intervals import Spans
from genobeam.records import batches
from genobeam.storage import cache

_CACHE_VERSION = 3
_IF_CUT = "Download or copy it again; or, if you shortened it on purpose, delete the index."
_PYFAIDX_UNPACKS = (".gz", ".bgz", ".bz2", ".zip")
_LONG_WINDOW = 1 << 15
_MOST_THREADS = 16
_BLOCK_BYTES = 1 << 18
"""With less, the threads that scan many genomes mostly wait for the interpreter lock."""


@dataclass(frozen=True, eq=False)
class Genome:
    """Local files of letters, one for each genome, with their index. Threads may share it."""

    contigs: Contigs
    unknown: Spans
    """The bases that are not A, C, G or T, on the common axis of `contigs`."""
    ambiguous: int
    """How many of those are written with another letter than N."""
    clean_paths: tuple[str, ...]
    """For each genome, the user's file where its lines are regular, and else a copy."""
    index_path: str
    """The first file's index for pyfaidx, which lists the contigs that can hold a long window."""
    byte_offsets: Ints
    line_widths: Ints
    key: str | None = None
    """Identifies its letters in the cache; None for a temporary file."""

    @classmethod
    def of_letters(cls, path: str, contigs: Contigs, unknown: Spans) -> Self:
        """Returns the genome of a file that has each letter at its place on the common axis."""
        return cls(contigs, unknown, 0, (path,), path, contigs.offsets, contigs.lengths + 1)

    @classmethod
    def joined(cls, genomes: GenomeSet, parts: Sequence["Genome"]) -> Self:
        """Returns the genomes of a set, laid on one axis."""
        named = {name: part.contigs for name, part in zip(genomes.names, parts, strict=True)}
        contigs = Contigs.joined(named, genomes.traits)
        shifts = contigs.offsets[list(contigs.firsts)].repeat([len(p.unknown) for p in parts])
        starts = np.concatenate([part.unknown.starts for part in parts]) + shifts
        ends = np.concatenate([part.unknown.ends for part in parts]) + shifts
        return cls(
            contigs,
            Spans(starts, ends),
            sum(part.ambiguous for part in parts),
            tuple(part.clean_paths[0] for part in parts),
            parts[0].index_path,
            np.concatenate([part.byte_offsets for part in parts]),
            np.concatenate([part.line_widths for part in parts]),
            cache.key([part.key for part in parts]),
        )

    @property
    def position_bits(self) -> int:
        """How many bits a position on the common axis takes."""
        return int(self.contigs.offsets[-1] + self.contigs.lengths[-1]).bit_length()

    def letters(self, starts: Ints, ends: Ints) -> bytes:
        """Returns stretches of the common axis, joined end to end. Each lies in one contig."""
        contig = self.contigs.contig_at(starts)
        origins = self.contigs.offsets[contig]
        return self.read(contig, starts - origins, ends - origins).tobytes()

    def read(self, contig: Ints, starts: Ints, ends: Ints) -> Array:
        """Returns the letters of many stretches, each within its contig, joined end to end."""
        sizes, files = ends - starts, self.contigs.genome_of[contig].clip(max=len(self._paths) - 1)
        layout = self.byte_offsets[contig], np.maximum(self.line_widths[contig], 1)
        stretches = np.stack([files, *layout, starts, ends, np.cumsum(sizes) - sizes], axis=1)
        order = np.argsort(self.contigs.offsets[contig] + starts)
        letters = np.empty(sizes.sum(), np.uint8)
        if (failed := gather(self._paths, stretches.take(order, axis=0), letters)) >= 0:
            storage.read(self.clean_paths[failed], 0, 1)  # says why, if it cannot be opened
            raise _mismatch(self.clean_paths[failed])
        return letters

    @cached_property
    def _paths(self) -> Array:
        return as_c_strings(self.clean_paths)


def open_genome(fasta: InputFile, notes: Notes, aliases: InputFile | None = None) -> Genome:
    """Prepares the FASTA, makes the checks that concern the user, and applies --aliases."""
    genome = prepare(fasta, checked=True)
    if genome.ambiguous:
        notes.tell(
            f"{fasta.path}: {counted(genome.ambiguous, 'IUPAC code')} other than N "
            "(R, Y, K...) count as unknown bases."
        )
    if aliases is None:
        return genome
    contigs = with_aliases(genome.contigs, aliases.path, aliases.encoding, notes)
    return replace(genome, contigs=contigs)


def prepare(fasta: InputFile, checked: bool = False) -> Genome:
    """Checks and indexes a FASTA, or each of a set, unless the cache has done so for its content.

    With `checked`, each is also compared with any index that lies beside it.
    """
    if isinstance(fasta, GenomeSet):
        pool = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
        try:
            return Genome.joined(fasta, list(pool.map(prepare, fasta.files, repeat(checked))))
        finally:
            pool.shutdown(cancel_futures=True)
    must_copy = storage.is_remote(fasta.path) or fasta.path.lower().endswith(_PYFAIDX_UNPACKS)
    folder = fasta.cached("genomes", (_CACHE_VERSION, must_copy), partial(_store, fasta, must_copy))
    stored = Path(folder, "genome.index").read_bytes()  # as a .npz, 1,000 would take a second
    ambiguous, count, edges = np.frombuffer(stored, np.int64, 3).tolist()
    numbers = np.frombuffer(stored, np.int64, 3 + 3 * count + edges)
    layout, unknown = numbers[3 : 3 + 3 * count].reshape(-1, 3), numbers[3 + 3 * count :]
    copy = os.path.join(folder, "genome.fa")
    genome = Genome(
        Contigs(tuple(stored[numbers.nbytes :].decode().split("\n")), layout[:, 0].copy()),
        Spans(unknown[0::2].copy(), unknown[1::2].copy()),
        ambiguous,
        (copy if os.path.exists(copy) else fasta.path,),
        os.path.join(folder, "genome.fai"),
        byte_offsets=layout[:, 1],
        line_widths=layout[:, 2],
        key=os.path.basename(folder),
    )
    if checked:
        _check_against_own_index(fasta.path, genome)
    return genome


def _store(fasta: InputFile, must_copy: bool, folder: str) -> None:
    def text() -> TextFile:
        if fasta.columns is not None:
            return SequenceTable(fasta.path, fasta.encoding, fasta.columns)
        kind = TwoBitFile if is_two_bit(fasta.path) else TextFile
        return kind(fasta.path, fasta.encoding, block_bytes=_BLOCK_BYTES)

    scan = None
    if not must_copy:
        with suppress(NeedsCopy):
            scan = scan_fasta(text())
    if scan is None:
        with Path(folder, "genome.fa").open("wb") as copy:
            scan = scan_fasta(text(), copy)
    # Records go by number in the index, so that pyfaidx never has to parse a user's names.
    long = np.flatnonzero(scan.layout[:, 0] >= _LONG_WINDOW)
    rows = np.column_stack([long, scan.layout[long]]).tolist()
    index = "".join(f"{i}\t{n}\t{at}\t{w}\t{w + 1}\n" for i, n, at, w in rows)
    Path(folder, "genome.fai").write_bytes(index.encode())
    unknown = scan.unknown()
    with Path(folder, "genome.index").open("wb") as file:
        sizes = np.array([scan.ambiguous, len(scan.names), len(unknown)], np.int64)
        file.writelines([sizes.data, scan.layout.data, unknown.data])
        file.write("\n".join(scan.names).encode())


def _check_against_own_index(path: str, genome: Genome) -> None:
    """Refuses a FASTA that the `.fai` beside it shows to be cut short. It has no other use."""
    index_path = path + ".fai"
    try:
        if not storage.exists(index_path):
            return
        rows = [line.split("\t") for _, batch in TextFile(index_path).lines() for line in batch]
        listed = [(row[0], int(row[1])) for row in rows if len(row) >= 5]
        widths = [int(row[3]) for row in rows if len(row) >= 5]
    except (OSError, ValueError):
        return
    found = list(zip(genome.contigs.names, genome.contigs.lengths.tolist(), strict=True))
    last = len(found) - 1
    if found == listed or len(listed) <= last or found[:last] != listed[:last]:
        return
    (name, length), (listed_name, listed_length) = found[last], listed[last]
    if genome.clean_paths == (path,) and genome.line_widths[last] != min(widths[last], length):
        return  # the index is of another version of the file
    if length < listed_length and (name == listed_name if length else listed_name.startswith(name)):
        raise InputError(
            f"{path} is cut short: it stops after {length:,} bases of {quote(listed_name)}, where "
            f"{index_path} lists {listed_length:,}. {_IF_CUT}"
        )
    if found[last] == listed[last]:
        raise InputError(
            f"{path} ends after {quote(name)}, but {index_path} lists "
            f"{counted(len(listed) - len(found), 'more record')}. {_IF_CUT}"
        )


class GenomeReader:
    """Fetches windows by their contigs' names. It is safe to share between threads."""

    def __init__(self, fasta: InputFile) -> None:
        self.genome = prepare(fasta)
        self.index_stat = storage.stat(self.genome.index_path)
        self._fasta = fasta

    def names_of(self, windows: Mapping[str, Any]) -> Array:
        """Returns the full name of the contig of each record of a batch."""
        names = full_names(windows) if self.genome.contigs.genomes else windows["chrom"]
        return np.array(names, object) if isinstance(names, list) else names

    def fetch(self, chrom: str, start: int, end: int) -> bytes:
        """Returns the letters of `start..end`, with N wherever that is outside the contig."""
        genome, number = self.genome, self.genome.contigs.find(chrom)
        assert number is not None
        first, last = max(start, 0), min(end, int(genome.contigs.lengths[number]))
        if first >= last:
            return b"N" * (end - start)
        file, lines = genome.contigs.genome_of[number], b""
        if last - first < _LONG_WINDOW or genome.contigs.genomes:
            offset, width = int(genome.byte_offsets[number]), int(genome.line_widths[number])
            low, high = (offset + base + base // width for base in (first, last))
            lines = storage.read(genome.clean_paths[file], low, high - low)
        else:
            with suppress(UnicodeError):  # bytes lose their line breaks sooner than text does
                text, _ = self._faidx.from_file(str(number), first + 1, last, internals=True)
                lines = text.encode()
        if len(bases := lines.replace(b"\n", b"")) != last - first:
            self._fasta.check_unchanged()
            raise _mismatch(genome.clean_paths[file], f" at {chrom}:{start}-{end}")
        return b"N" * (first - start) + bases + b"N" * (end - last)

    def fetch_all(self, chroms: Array, starts: Ints, ends: Ints) -> Array | list[bytes]:
        """Returns the letters of many windows. The short, unpadded ones are read in bulk.

        If all are such, and of one length, they come as an array of `bytes`.
        """
        genome, sizes, contig = self.genome, ends - starts, self.genome.contigs.numbers(chroms)
        assert (contig >= 0).all()
        in_bulk = (starts >= 0) & (ends <= genome.contigs.lengths[contig]) & (sizes < _LONG_WINDOW)
        found = [b""] * len(chroms)
        if in_bulk.any():
            with changes_blamed([self._fasta]):
                letters = genome.read(contig, starts * in_bulk, ends * in_bulk)
            if in_bulk.all() and 0 < sizes.min() == sizes.max():
                return letters.view(f"S{sizes[0]}")
            found = batches.split(letters.tobytes(), sizes * in_bulk)
        for at in np.flatnonzero(~in_bulk).tolist():
            found[at] = self.fetch(chroms[at], int(starts[at]), int(ends[at]))
        return found

    @cached_property
    def _faidx(self) -> Any:
        """pyfaidx's reader, opened only when needed, since it is slow to load many records."""
        import pyfaidx  # with fsspec, it would add a tenth to every reader's imports

        genome = self.genome
        with warnings.catch_warnings():  # pyfaidx judges an index by its age; ours is by content
            warnings.simplefilter("ignore", RuntimeWarning)
            return pyfaidx.Faidx(
                genome.clean_paths[0], genome.index_path, rebuild=False, build_index=False
            )


def reader(fasta: InputFile) -> GenomeReader:
    """Returns this process's reader for a FASTA."""
    shared = _reader(fasta, cache.root())
    if storage.stat(shared.genome.index_path) != shared.index_stat:  # the cache was made again
        _reader.cache_clear()
        return _reader(fasta, cache.root())
    return shared


@lru_cache(maxsize=2)
def _reader(fasta: InputFile, cache_root: str) -> GenomeReader:
    return GenomeReader(fasta)


def _mismatch(path: str, where: str = "") -> GenobeamError:
    return GenobeamError(
        f"{path} does not match its index{where}. "
        "Run 'genobeam cache --clear', then the command again.",
        code="run-again",
    )
