"""Track files. To add a format, subclass `TrackFile` and list it in `_FORMATS`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from genobeam import storage
from genobeam.core.arrays import Array, Ints
from genobeam.core.notes import Notes
from genobeam.core.spans import Spans
from genobeam.errors import GenobeamError, InputError, quote, some
from genobeam.inputs import bed
from genobeam.inputs.bad_rows import OR_SKIP
from genobeam.inputs.contigs import Contigs, is_mitochondrion
from genobeam.inputs.files import InputFile
from genobeam.tracks import bigwig_check


class TrackFile(ABC):
    """An open track. Contigs are given by their number in the FASTA."""

    names: dict[int, str]
    """The track's own name for each contig that it has."""
    upstream_reads_float16 = False
    """baskerville holds this file's bases as float16."""

    @abstractmethod
    def __init__(self, file: InputFile, contigs: Contigs, notes: Notes, stack: ExitStack) -> None:
        """Opens the file, with whatever must be closed put on `stack`."""

    @staticmethod
    @abstractmethod
    def accepts(path: str, head: bytes) -> bool: ...

    @abstractmethod
    def bases(self, contig: int, start: int, end: int) -> Array:
        """A float64 for each base of a stretch inside a contig; NaN where not covered."""

    def expect(self, contig: Ints, start: Ints, end: Ints) -> None:
        """Hears of stretches about to be read, and raises if damage would hide their values."""
        return

    def bins(self, contig: int, start: int, end: int, count: int, pool: str) -> Array | None:
        """Exact sums or maxima, with uncovered bases as 0, if the format has a fast way."""
        return None

    def runs(self, contig: int, start: int, end: int) -> Iterator[tuple[int, int, Any]]:
        """(start, end, values) pieces of the stretch, by a route that `bins` does not take."""
        yield start, end, self.bases(contig, start, end)


class _BigWig(TrackFile):
    upstream_reads_float16 = True

    def __init__(self, file: InputFile, contigs: Contigs, notes: Notes, stack: ExitStack) -> None:
        self._path, self._stack, self._layout = file.path, stack, bigwig_check.layout(file)
        self._lengths = contigs.lengths
        self.names, self._numbers, found = _match_bigwig(self._layout, contigs)
        notes.extend(found)

    @cached_property
    def _reader(self) -> Any:
        import pybigtools

        self._layout.check_index()
        path = self._path
        by_path = path.endswith((".bw", ".bigWig", ".bigwig")) and path.isprintable()
        if by_path and not storage.is_remote(path):
            reader = pybigtools.open(path)
        else:
            reader = pybigtools.open(self._stack.enter_context(storage.open_read(path)))
        self._stack.callback(reader.close)
        return reader

    def expect(self, contig: Ints, start: Ints, end: Ints) -> None:
        contig, edges = np.concatenate([contig, contig]), np.concatenate([start, end])
        numbers, edges = self._numbers[contig], edges.clip(0, self._lengths[contig])
        if (held := numbers >= 0).any():
            self._layout.check_edges(numbers[held], edges[held])

    @staticmethod
    def accepts(path: str, head: bytes) -> bool:
        return head[:4] in bigwig_check.BYTE_ORDERS

    def bases(self, contig: int, start: int, end: int) -> Array:
        return np.asarray(self._reader.values(self.names[contig], start, end, fillna=None))

    def bins(self, contig: int, start: int, end: int, count: int, pool: str) -> Array | None:
        options = {"bins": count, "summary": pool, "exact": True, "uncovered": 0, "fillna": None}
        return np.asarray(self._reader.values(self.names[contig], start, end, **options))

    def runs(self, contig: int, start: int, end: int) -> Iterator[tuple[int, int, Any]]:
        for first, last, value in self._reader.records(self.names[contig], start, end):
            yield max(first, start), min(last, end), value


class _Hdf5(TrackFile):
    def __init__(self, file: InputFile, contigs: Contigs, notes: Notes, stack: ExitStack) -> None:
        import h5py

        handle = stack.enter_context(storage.open_read(file.path))
        self._file = stack.enter_context(h5py.File(handle, "r"))
        arrays = {
            name: item
            for name, item in self._file.items()
            if isinstance(item, h5py.Dataset) and item.ndim == 1 and item.dtype.kind in "biuf"
        }
        self._arrays, lengths = arrays, {name: len(item) for name, item in arrays.items()}
        self.upstream_reads_float16 = all(item.dtype == np.float16 for item in arrays.values())
        if not lengths:
            raise InputError(f"{file.path} should hold one 1-D array of numbers for each contig.")
        self.names = _match(file.path, lengths, contigs, notes, may_be_short=True)

    @staticmethod
    def accepts(path: str, head: bytes) -> bool:
        return head.startswith(b"\x89HDF")

    def bases(self, contig: int, start: int, end: int) -> Array:
        values, found = np.zeros(end - start), self._arrays[self.names[contig]][start:end]
        values[: len(found)] = found
        return values


class _Peaks(TrackFile):
    """1 inside any interval, else 0."""

    def __init__(self, file: InputFile, contigs: Contigs, notes: Notes, stack: ExitStack) -> None:
        self._spans, found = _read_peaks(file, contigs)
        self._offsets = contigs.offsets
        self.names = dict(enumerate(contigs.names))
        notes.extend(found)

    @staticmethod
    def accepts(path: str, head: bytes) -> bool:
        # By name, since a bedGraph looks the same and its values would be silently lost.
        return re.search(r"\.(bed|narrowpeak|broadpeak)(\.\w{2,3})?$", path.lower()) is not None

    def bases(self, contig: int, start: int, end: int) -> Array:
        values, offset = np.zeros(end - start), int(self._offsets[contig])
        for first, last in self._spans.within(offset + start, offset + end):
            values[first:last] = 1
        return values

    def bins(self, contig: int, start: int, end: int, count: int, pool: str) -> Array | None:
        edges = self._offsets[contig] + np.arange(start, end + 1, (end - start) // count)
        covered = self._spans.covered(edges[:-1], edges[1:]).astype(np.float64)
        return covered if pool == "sum" else np.minimum(covered, 1)


_FORMATS: tuple[type[TrackFile], ...] = (_BigWig, _Hdf5, _Peaks)


@contextmanager
def open_track(
    file: InputFile, contigs: Contigs, notes: Notes | None = None
) -> Iterator[TrackFile]:
    """Opens a track. Any failure to read it, there or inside the block, names the file."""
    try:
        with ExitStack() as stack:
            head = storage.read(file.path, 0, 8)
            kind = next((kind for kind in _FORMATS if kind.accepts(file.path, head)), None)
            if kind is None:
                raise InputError(
                    f"{file.path} is not a bigWig, an HDF5 (w5) file, or a .bed or .narrowPeak "
                    "file of peaks. Download it again, or convert it to bigWig."
                )
            yield kind(file, contigs, notes or Notes(), stack)
    except BaseException as error:
        is_panic = type(error).__name__ == "PanicException"  # Rust's, which is no Exception
        if isinstance(error, GenobeamError) or not (is_panic or isinstance(error, Exception)):
            raise
        file.check_unchanged()
        if isinstance(error, bigwig_check.Damaged):
            raise error.error(file.path) from None
        raise InputError(
            f"The track {file.path} cannot be read: {quote(error, 200)}. "
            "It may be damaged; download or make it again."
        ) from error


@lru_cache(maxsize=64)
def _read_peaks(file: InputFile, contigs: Contigs) -> tuple[Spans, Notes]:
    notes = Notes()
    try:
        return bed.read_spans(file.path, contigs, notes), notes
    except InputError as error:  # a track's rows are never skipped
        raise InputError(str(error).replace(OR_SKIP, "")) from None


@lru_cache(maxsize=64)
def _match_bigwig(
    layout: bigwig_check.Layout, contigs: Contigs
) -> tuple[dict[int, str], Ints, Notes]:
    """The file's name for each FASTA contig that it has, and its number or else -1."""
    notes, path = Notes(), layout.file.path
    names = _match(path, layout.lengths, contigs, notes, may_be_short=False)
    if any(contigs.lengths[contig] >= 2**31 for contig in names):
        raise InputError(f"{path}: bigWig contigs of 2,147,483,648 bp are not supported.")
    names = {} if layout.is_empty else names
    numbers = np.full(len(contigs.names), -1)
    numbers[list(names)] = [layout.numbers[name] for name in names.values()]
    return names, numbers, notes


def _match(
    path: str, lengths: dict[str, int], contigs: Contigs, notes: Notes, may_be_short: bool
) -> dict[int, str]:
    """The track's name for each FASTA contig. An exact name wins over another spelling."""
    candidates: dict[int, list[str]] = {}
    for name in lengths:
        if (contig := contigs.find(name)) is not None:
            candidates.setdefault(contig, []).append(name)
    names, short = {}, []
    for contig, found in candidates.items():
        own, length = contigs.names[contig], int(contigs.lengths[contig])
        name = own if own in found else found[0]
        if name != own and (len(found) > 1 or (lengths[name] != length and is_mitochondrion(own))):
            continue
        if lengths[name] < length and may_be_short:
            short.append(name)
        elif lengths[name] != length:
            raise InputError(
                f"{path} is for another assembly: its {name} has {lengths[name]:,} bp, and the "
                f"FASTA's {own} has {length:,}. Use the FASTA that the track was made with."
            )
        names[contig] = name
    if not names:
        raise InputError(
            f"{path} shares no contig with the FASTA: it has {some(list(lengths))}, and the "
            f"FASTA has {some(contigs.names)}. It may be for another assembly."
        )
    if short:
        notes.warn(f"{path} ends early on {some(short)}; the rest reads as 0. Check its assembly.")
    contigs.tell_of_spellings("Tracks", {name: contig for contig, name in names.items()}, notes)
    return names
