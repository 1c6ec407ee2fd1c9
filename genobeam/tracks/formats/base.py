"""What a track format supplies, and how its contigs are paired with the FASTA's."""

import io
import pickle
import re
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, is_dataclass
from typing import Any, ClassVar, TypeVar, cast

import numpy as np

from genobeam.arrays import Array, Bools, Ints, run_starts
from genobeam.errors import InputError, Notes, some
from genobeam.inputs.contigs import Contigs, is_mitochondrion
from genobeam.inputs.files import InputFile
from genobeam.intervals import Spans
from genobeam.storage import cache
from genobeam.tracks.formats.plain import Steps
from genobeam.tracks.formats.runs import Pooling, Runs
from genobeam.tracks.spec import Track, TrackSpec
from genobeam.version import __version__

BATCH_BASES = 1 << 21
"""About how many bases binning asks a track for at once."""
NEAR = 1 << 15
"""Stretches this close are read together, since an index leads no closer to either."""
_HEADER_VERSION = 1
"""Raise it whenever a format changes what it gives to `cached_header`."""
_SMALL_HEADER = 1 << 14
"""A header of fewer bytes takes no file in the cache."""
_KEPT_HEADER_BYTES = 64 << 20
_PICKLED_NAMES = {
    "builtins": ("range",),
    "numpy": ("dtype", "ndarray", "scalar", "_frombuffer", "_reconstruct"),
}

T = TypeVar("T")


@dataclass(frozen=True)
class Match:
    """A pairing of a track's contigs with the FASTA's. Arrays follow the FASTA's order."""

    path: str
    held: Bools
    """Whether the track has the contig."""
    names: Array
    """The track's own name for it, in UTF-8."""
    conflicts: dict[int, str]
    """For each contig that cannot be the FASTA's, how it differs."""
    notes: Notes
    has_lengths: bool = True
    """Whether the track states its contigs' lengths, which vouch for those that agree."""

    def name(self, contig: int) -> str:
        """Returns the track's own name for a contig of the FASTA."""
        return str(self.names[contig].decode())

    def check_assembly(self, used: Ints, contigs: Contigs) -> None:
        """Refuses the track unless it agrees with the FASTA on the contigs that have windows."""
        nuclear = [n for n in self.conflicts if not is_mitochondrion(contigs.names[n])]
        remedy = "Use the FASTA that the track was made with"
        if len(nuclear) > 1 and not self.has_lengths:  # nothing shows that the others agree
            wrong = nuclear
        else:
            wrong = np.intersect1d(used, list(self.conflicts)).astype(int).tolist()
            remedy += ", or leave that contig out (--exclude-contigs)"
        if wrong:
            raise InputError(
                f"{self.path} is for another assembly: {self.conflicts[wrong[0]]}. {remedy}."
            )


def match_lengths(path: str, lengths: dict[str, int], contigs: Contigs) -> Match:
    """Pairs the contigs that a track lists with the FASTA's. An exact name wins."""
    candidates: dict[int, list[str]] = {}
    for name in lengths:
        if (contig := contigs.find(name)) is not None:
            candidates.setdefault(contig, []).append(name)
    names, conflicts, notes = {}, {}, Notes()
    for contig, found in candidates.items():
        own, length = contigs.names[contig], int(contigs.lengths[contig])
        name = own if own in found else found[0]
        if name != own and (len(found) > 1 or (lengths[name] != length and is_mitochondrion(own))):
            continue
        if lengths[name] != length:
            conflicts[contig] = (
                f"its {name} has {lengths[name]:,} bp, and the FASTA's {own} has {length:,}"
            )
        names[contig] = name
    if not names:
        raise InputError(
            f"{path} shares no contig with the FASTA: it has {some(list(lengths))}, and may be "
            f"for another assembly. {contigs.hint()}"
        )
    contigs.tell_of_spellings("Tracks", {name: contig for contig, name in names.items()}, notes)
    spelled = np.array([names.get(contig, "").encode() for contig in range(len(contigs.names))])
    return Match(path, spelled != b"", spelled, conflicts, notes)


def cached_header(
    file: InputFile, contigs: Contigs, what: Hashable, read: Callable[[], T], is_slow: bool = False
) -> T:
    """Returns what `read` finds in a track, and keeps it for when the track is opened again.

    Validation goes round all the tracks again and again, so every value is kept: the small ones
    in memory, and the large ones in the cache and, while they fit, in memory too.

    Args:
        file: The track's file.
        contigs: Those of the FASTA, on which the value may depend.
        what: A JSON-serializable name for the value, with all else that it depends on.
        read: Returns built-in values, arrays and our own dataclasses. Nobody may change them.
        is_slow: Keep the value in the cache, however small it is.
    """

    def pickled() -> bytes:
        with file.held_still():
            return pickle.dumps(read(), protocol=5)

    kept = _kept.get(contigs) or _kept.setdefault(contigs, _Headers(contigs))
    with kept.locks[file, what]:  # threads that ask together wait for the first
        if (file, what) in kept.values:
            return cast(T, kept.values[file, what])
        key = _HEADER_VERSION, __version__, file.path, file.digest, file.encoding, kept.contigs_key
        data = cache.content("headers", (key, what), pickled, least=0 if is_slow else _SMALL_HEADER)
        value: T = _ValueUnpickler(io.BytesIO(data)).load()
        if len(data) < _SMALL_HEADER or kept.size + len(data) < _KEPT_HEADER_BYTES:
            kept.values[file, what] = value
            kept.size += len(data)
        return value


class _Headers:
    """What this process keeps of the tracks that it has opened with one FASTA."""

    def __init__(self, contigs: Contigs) -> None:
        self.contigs_key = cache.key(contigs.names, contigs.lengths.tolist(), dict(contigs.aliases))
        self.values: dict[Hashable, object] = {}
        self.size = 0
        self.locks: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)


_kept: weakref.WeakKeyDictionary[Contigs, _Headers] = weakref.WeakKeyDictionary()


class _ValueUnpickler(pickle.Unpickler):
    """Builds only values, since other users may be able to write to a shared cache."""

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if name in _PICKLED_NAMES.get(package, ()):
            return super().find_class(module, name)
        if package == "genobeam" and is_dataclass(found := super().find_class(module, name)):
            return found
        raise pickle.UnpicklingError(f"a cached header cannot hold {module}.{name}")


class TrackFile(ABC):
    """An open track. Contigs are given by their number in the FASTA.

    Stretches lie inside a contig that the track holds, and are mostly asked for from left to right.
    """

    suffix: ClassVar[str] = ""
    """A regular expression for the end of its files' names, less any suffix of compression."""
    other_names: ClassVar[tuple[str, ...]] = ()
    """What else the table's `format` column may call it, in lower case."""
    magic: ClassVar[bytes] = b""
    """A regular expression for its files' first bytes. No `format` cell can overrule it."""
    read_columns: ClassVar[tuple[str, ...]] = ()
    """For a file of reads, the columns of the table that say how they are counted."""
    holds_peaks: ClassVar[bool] = False
    """Its bases are 1 inside a peak and 0 elsewhere."""

    match: Match
    upstream_reads_float16 = False
    """baskerville holds this file's bases as float16."""

    @abstractmethod
    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        """Opens the file, with whatever must be closed put on `stack`.

        Validation opens a track again and again, so slow work belongs in `cached_header`.
        """

    @classmethod
    def accepts(cls, path: str, head: bytes) -> bool:
        """Returns whether a file with this name and these first bytes has this format."""
        return bool(cls.magic and re.match(cls.magic, head))

    @staticmethod
    def check_is_meant(path: str) -> None:
        """Refuses a file that was accepted but looks like another kind, unless the table says."""
        return

    @classmethod
    def check_has_reads(cls, path: str) -> None:
        """Refuses a file whose reads' 5' ends are in doubt, unless the table names its format."""
        return

    @staticmethod
    def strands_of_rows(path: str) -> set[str]:
        """Returns the strands that the file's rows state, where its values ignore them."""
        return set()

    @staticmethod
    def settings(path: str) -> dict[str, object]:
        """Returns the fields of a `TrackSpec` that the file itself states."""
        return {}

    @staticmethod
    def own_lengths(track: Track) -> dict[str, int]:
        """Returns the lengths of the file's own contigs.

        Without them the track is never sampled, so a minus strand that is stored as negatives is
        not turned over.
        """
        return {}

    def check(self, notes: Notes) -> None:
        """Refuses or warns of a row of the table that does not suit the file, at plan time."""
        return

    def measured(self) -> Bools:
        """Returns, for each contig of the FASTA, whether the track's zeros there are real."""
        return self.match.held

    def for_tracks(self, tracks: Sequence[TrackSpec]) -> list["TrackFile"]:
        """Returns a view of the file for each of several rows that name it."""
        return [self] * len(tracks)

    @abstractmethod
    def bases(self, contig: int, start: int, end: int) -> Array:
        """Returns a float64 for each base of a stretch, or NaN where it is not covered.

        The array is new, since binning changes it.
        """

    @abstractmethod
    def plain_bases(self, contig: int, start: int, end: int) -> Array:
        """Returns the same for validation, by a route that shares as little as it can."""

    def plain_steps(self, contig: int, starts: Ints, ends: Ints) -> Steps | None:
        """Returns validation's own reading of several stretches, if there is a fast way."""
        return None

    def runs(self, contig: int, starts: Ints, ends: Ints) -> Runs:
        """Returns all the runs that touch these stretches, and perhaps more of the contig's."""
        parts = []
        for start, end in regions(starts, ends):
            bases = self.bases(contig, start, end)
            firsts = run_starts(bases.view(np.int64))
            parts.append((start + firsts, np.append(start + firsts[1:], end), bases[firsts]))
        return Runs(*map(np.concatenate, zip(*parts, strict=True)))

    def bins(self, contig: int, starts: Ints, ends: Ints, width: int, pool: str) -> Array | None:
        """Returns several stretches' `sum`, `max` or `min` bins, if there is a fast way."""
        return None


def regions(starts: Ints, ends: Ints) -> Iterator[tuple[int, int]]:
    """Yields regions to read for some stretches, joining those that are `NEAR` one another."""
    joined = Spans.union(starts, ends + NEAR)
    return zip(joined.starts.tolist(), (joined.ends - NEAR).tolist(), strict=True)


class RunsFile(TrackFile):
    """A track that is made of runs of bases with one value."""

    between_runs: float = np.nan

    @abstractmethod
    def runs(self, contig: int, starts: Ints, ends: Ints) -> Runs:
        """Returns all the runs that touch these stretches, and perhaps more of the contig's."""

    def plain_bases(self, contig: int, start: int, end: int) -> Array:
        steps = self.plain_steps(contig, np.array([start]), np.array([end]))
        assert steps is not None, "A format with no steps supplies its own plain_bases."
        return steps.bases(start, end)

    def bases(self, contig: int, start: int, end: int) -> Array:
        pooling = Pooling(np.array([start]), np.array([end]), 1, "bases", self.between_runs)
        self.pool(contig, pooling)
        return pooling.bins()

    def bins(self, contig: int, starts: Ints, ends: Ints, width: int, pool: str) -> Array:
        self.pool(contig, pooling := Pooling(starts, ends, width, pool))
        return pooling.bins()

    def pool(self, contig: int, pooling: Pooling) -> None:
        """Gives it the runs of its stretches."""
        pooling.add(self.runs(contig, pooling.starts, pooling.ends))
