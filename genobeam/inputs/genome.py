"""Prepares a FASTA once, in the cache, and reads windows from it."""

import io
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import repeat

import numpy as np
import pyfaidx

from genobeam import storage
from genobeam.arrays import Ints
from genobeam.errors import GenobeamError, InputError, Notes, counted, from_os_error, quote
from genobeam.inputs.contigs import Contigs, with_aliases
from genobeam.inputs.fasta import NeedsCopy, TwoBitFile, is_two_bit, scan_fasta
from genobeam.inputs.files import InputFile, identify
from genobeam.inputs.text import TextFile
from genobeam.intervals import Spans
from genobeam.storage import cache
from genobeam.storage.cache import locked

_CACHE_VERSION = 1
_IF_CUT = "Download or copy it again; or, if you shortened it on purpose, delete the index."
_PYFAIDX_UNPACKS = (".gz", ".bgz", ".bz2", ".zip")


@dataclass(frozen=True, eq=False)
class Genome:
    contigs: Contigs
    unknown: Spans
    """The bases that are not A, C, G or T, on the axis of `contigs`."""
    ambiguous: int
    clean_path: str
    """The user's file where that is clean, else a copy."""
    index_path: str
    byte_offsets: Ints
    line_widths: Ints


def open_genome(fasta: InputFile, notes: Notes, aliases: InputFile | None = None) -> Genome:
    """Prepares the FASTA, makes the checks that concern the user, and applies --aliases."""
    genome = prepare(fasta)
    _check_against_own_index(fasta.path, genome)
    if genome.ambiguous:
        notes.tell(
            f"{fasta.path}: {counted(genome.ambiguous, 'IUPAC code')} other than N "
            "(R, Y, K...) are stored as unknown."
        )
    if aliases is None:
        return genome
    contigs = with_aliases(genome.contigs, aliases.path, aliases.encoding, notes)
    return replace(genome, contigs=contigs)


def prepare(fasta: InputFile) -> Genome:
    """Checks and indexes a FASTA, unless the cache has done so for the same content."""
    must_copy = storage.is_remote(fasta.path) or fasta.path.lower().endswith(_PYFAIDX_UNPACKS)
    named = [fasta.encoding] if fasta.encoding else []
    folder = cache.path("genomes", cache.key(_CACHE_VERSION, fasta.digest, must_copy, *named))
    try:
        if genome := _load(fasta, folder):
            return genome
        with locked(folder + ".lock", wait=True):
            if not _load(fasta, folder):
                storage.remove_tree(folder)  # drafts of a run that was killed
                try:
                    _store(fasta, folder, must_copy)
                except BaseException:
                    storage.remove_tree(folder)
                    raise
            genome = _load(fasta, folder)
    except OSError as error:
        raise GenobeamError(
            f"The cache cannot be written. {from_os_error(error)} "
            "Or set GENOBEAM_CACHE to another folder."
        ) from None
    if genome is None:
        raise GenobeamError(f"{folder} was cleared while in use. Run the command again.")
    return genome


class GenomeReader:
    """Fetches bases. Safe to share between threads."""

    def __init__(self, fasta: InputFile) -> None:
        self.genome = genome = prepare(fasta)
        self.index_stat = storage.stat(genome.index_path)
        self._fasta = fasta
        self._numbers = {name: number for number, name in enumerate(genome.contigs.names)}
        with warnings.catch_warnings():  # pyfaidx judges an index by its age; ours is by content
            warnings.simplefilter("ignore", RuntimeWarning)
            self._index = pyfaidx.Faidx(
                genome.clean_path, genome.index_path, rebuild=False, build_index=False
            )

    def fetch(self, chrom: str, start: int, end: int) -> bytes:
        """The letters of `start..end`, with N wherever that is outside the contig."""
        number = self._numbers[chrom]
        key, length = str(number), int(self.genome.contigs.lengths[number])
        first, last = max(start, 0), min(end, length)
        if first >= last:
            return b"N" * (end - start)
        try:
            bases: bytes = self._index.from_file(key, first + 1, last).encode()
        except UnicodeError:
            bases = b""
        if len(bases) != last - first:
            self._fasta.check_unchanged()
            raise GenobeamError(
                f"{self.genome.clean_path} does not match its index at {chrom}:{start}-{end}. "
                "Run 'genobeam cache --clear', then the command again."
            )
        return b"N" * (first - start) + bases + b"N" * (end - last)

    def fetch_all(self, chroms: Sequence[str], starts: Ints, ends: Ints) -> list[bytes]:
        """The same for many windows. Those within their contig cost less to read directly."""
        genome, sizes = self.genome, ends - starts
        contig = np.fromiter(map(self._numbers.__getitem__, chroms), np.int64, len(chroms))
        is_inside = (starts >= 0) & (ends <= genome.contigs.lengths[contig]) & (sizes > 0)
        spans = np.stack([starts, ends]) * is_inside
        widths = np.maximum(genome.line_widths[contig], 1)
        firsts, lasts = genome.byte_offsets[contig] + spans + spans // widths
        file = repeat(self._index.file.fileno())
        lines = map(os.pread, file, (lasts - firsts).tolist(), firsts.tolist())
        found = [each.replace(b"\n", b"") for each in lines]
        for at in np.flatnonzero(np.fromiter(map(len, found), np.int64) != sizes).tolist():
            found[at] = self.fetch(chroms[at], int(starts[at]), int(ends[at]))
        return found


def reader(fasta: InputFile) -> GenomeReader:
    """This process's reader for a FASTA."""
    shared = _reader(fasta, cache.root())
    if storage.stat(shared.genome.index_path) != shared.index_stat:  # the cache was made again
        _reader.cache_clear()
        return _reader(fasta, cache.root())
    return shared


@lru_cache(maxsize=2)
def _reader(fasta: InputFile, cache_root: str) -> GenomeReader:
    return GenomeReader(fasta)


def _store(fasta: InputFile, folder: str, must_copy: bool) -> None:
    scan, files = None, ["genome.fai"]
    text_file = TwoBitFile if is_two_bit(fasta.path) else TextFile
    if not must_copy:
        with suppress(NeedsCopy):
            scan = scan_fasta(text_file(fasta.path, fasta.encoding))
    if scan is None:
        with storage.publish(storage.join(folder, "genome.fa")) as copy:
            scan = scan_fasta(text_file(fasta.path, fasta.encoding), copy)
        files.append("genome.fa")
    fasta.check_unchanged()
    layout = [(e.length, e.offset, e.width) for e in scan.entries]
    # Records go by number in the index, so that pyfaidx never has to parse a user's names.
    index = "".join(f"{i}\t{n}\t{at}\t{w}\t{w + 1}\n" for i, (n, at, w) in enumerate(layout))
    storage.write(storage.join(folder, "genome.fai"), index.encode())
    with storage.publish(storage.join(folder, "genome.npz")) as file:
        np.savez(
            file,
            names=np.frombuffer("\n".join(e.name for e in scan.entries).encode(), np.uint8),
            layout=np.array(layout, np.int64),
            unknown=scan.unknown(),
            ambiguous=scan.ambiguous,
            digests=[(name, identify(storage.join(folder, name)).digest) for name in files],
        )


def _load(fasta: InputFile, folder: str) -> Genome | None:
    try:
        with np.load(io.BytesIO(storage.read(storage.join(folder, "genome.npz")))) as stored:
            names, layout, unknown = stored["names"], stored["layout"], stored["unknown"]
            ambiguous, digests = int(stored["ambiguous"]), dict(stored["digests"].tolist())
        if any(identify(storage.join(folder, name)).digest != was for name, was in digests.items()):
            return None
    except Exception:  # missing, or damaged in any way: it is made again
        return None
    return Genome(
        Contigs(tuple(names.tobytes().decode().split("\n")), layout[:, 0].copy()),
        Spans.union(unknown[0::2], unknown[1::2]),
        ambiguous,
        storage.join(folder, "genome.fa") if "genome.fa" in digests else fasta.path,
        storage.join(folder, "genome.fai"),
        byte_offsets=layout[:, 1],
        line_widths=layout[:, 2],
    )


def _check_against_own_index(path: str, genome: Genome) -> None:
    """A `.fai` beside the FASTA is never used to read it, but it can show that it was cut."""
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
    if genome.clean_path == path and genome.line_widths[last] != min(widths[last], length):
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
