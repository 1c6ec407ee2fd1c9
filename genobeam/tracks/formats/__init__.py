"""Track files. To add a format, subclass `TrackFile` or `RunsFile`, and list it in `FORMATS`."""

import errno
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from genobeam import storage
from genobeam.errors import GenobeamError, InputError, quote, suggest
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.storage import cache
from genobeam.tracks.formats.bam import Alignments, Bam, Cram, gunzipped
from genobeam.tracks.formats.base import TrackFile
from genobeam.tracks.formats.bigwig import BigWig
from genobeam.tracks.formats.hdf5 import Hdf5
from genobeam.tracks.formats.merged import Member, Merged
from genobeam.tracks.formats.peaks import BigBed, Peaks
from genobeam.tracks.formats.text import BedGraph, Fragments, TagAlign, UnshiftedFragments
from genobeam.tracks.formats.text_rows import PACKED, kind_of_text
from genobeam.tracks.spec import Track

FORMATS: dict[str, type[TrackFile]] = {
    "bigwig": BigWig,
    "bigbed": BigBed,
    "hdf5": Hdf5,
    "bam": Bam,
    "cram": Cram,
    "bedgraph": BedGraph,
    "fragments": Fragments,
    "unshifted-fragments": UnshiftedFragments,
    "tagalign": TagAlign,
    "peaks": Peaks,
}
"""By the name that the targets table and the manifest use. The first that accepts a file has it."""
_SUFFIXES = [kind.suffix for kind in FORMATS.values() if kind.suffix] + [r"\.(wig|sam)"]
SUFFIX = re.compile(f"({'|'.join(_SUFFIXES)}){PACKED}", re.IGNORECASE)
"""The end of a track's name, or that of a file which is refused with advice."""
_CONVERTIBLE = {
    "sam": (rb"@(HD\tVN|SQ\tSN):", "a SAM file of reads", "BAM with samtools sort"),
    "wig": (rb"(?s:(.*\n)?)(fixed|variable)Step\s", "a wiggle file", "bigWig with wigToBigWig"),
}
"""The first bytes of formats that cannot be tracks, what each is, and what to convert it to."""
_BAD_DOWNLOAD = rb"(?i)\s*($|<(!doctype|html|\?xml))|version https://git-lfs"
_HEAD_BYTES = 512
_OUR_SIDE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE)
"""Failures that are no fault of the track."""


def recognise(track: Track) -> Track:
    """Returns the track, with its file's format and that format's settings in its spec.

    The `format` that it comes with is a cell of the targets table.
    """
    path, stated = track.file.path, _format_named(track)
    with _blaming(track.file):
        found = format_of(path)
        if not stated and not found:
            raise _refusal(path)
        if not stated:
            FORMATS[found].check_is_meant(path)
        elif stated != found and any(FORMATS[n].magic for n in (stated, found) if n):
            raise InputError(
                f"{path} is not in the format {track.spec.format}, as the targets table says it "
                "is. Correct that cell, or leave it blank."
            )
        name = stated or found
        update = {"format": name} | FORMATS[name].settings(path)
    return Track(track.spec.model_copy(update=update), track.file)


def own_lengths(track: Track) -> dict[str, int]:
    """Returns the lengths of a track's own contigs; none for reads or peaks."""
    with _blaming(track.file):
        return FORMATS[track.spec.format].own_lengths(track)


def format_of(path: str) -> str:
    """Returns the name of the first format that accepts a file, or nothing if none does."""
    head = storage.read(path, 0, _HEAD_BYTES)
    return next((name for name, kind in FORMATS.items() if kind.accepts(path, head)), "")


@contextmanager
def open_track(track: Track, contigs: Contigs) -> Iterator[TrackFile]:
    """Opens a track. Any failure to read it, there or inside the block, names the file."""
    path = track.file.path
    with _blaming(track.file), ExitStack() as stack:
        if track.merged:
            members = []
            for each, replicate in zip(track.replicates, track.spec.merged, strict=True):
                file = stack.enter_context(open_track(each, contigs))
                members.append(Member(file, replicate.weight, partial(_blaming, each.file)))
            yield Merged(members)
            return
        name = track.spec.format or format_of(path)  # a manifest may record none
        if name not in FORMATS:
            raise InputError(f"{path} has a format that this version of genobeam cannot read.")
        yield FORMATS[name](track, contigs, stack)


def is_streamed_whole(track: Track) -> bool:
    """Returns whether all of a track must come from its store before any of its values can."""
    return any(
        issubclass(FORMATS.get(spec.format, TrackFile), Alignments) and storage.is_remote(file.path)
        for spec, file, _ in track.replicates
    )


def is_vague(format_cell: str) -> bool:
    """Returns whether a `format` cell leaves it open what the file's rows are."""
    return not format_cell or format_cell.lower().lstrip(".").startswith("bed")


def _refusal(path: str) -> InputError:
    """Returns the error for a file that no format accepts."""
    head = storage.read(path, 0, _HEAD_BYTES)
    if re.match(_BAD_DOWNLOAD, head):
        return InputError(
            f"{path} is not a bigWig or any other track: it is empty, a web page or a Git LFS "
            "pointer. Download it again."
        )
    head = gunzipped(head) or head
    if any(kind.accepts(path, head) for kind in (BigWig, BigBed, Hdf5)):
        return InputError(
            f"{path} is a gzipped bigWig, bigBed or HDF5 file. Unpack it with gunzip."
        )
    for magic, called, other in _CONVERTIBLE.values():
        if re.match(magic, head):
            return InputError(
                f"{path} is {called}, which cannot be a track. Convert it to {other}."
            )
    return InputError(
        f"{path} is not a bigWig, bigBed, HDF5 (w5), BAM or CRAM file, and neither its name nor "
        "its rows say what it is. If it is text, write bedgraph, fragments, tagalign or peaks in "
        "a format column of the targets table."
    )


def _format_named(track: Track) -> str:
    cell = track.spec.format
    word = re.sub(r"^bed\s+|^\.|\.gz$", "", cell.lower())  # ENCODE writes "bed narrowPeak"
    word = "bigbed" if word.startswith("bigbed") else word
    if re.fullmatch(r"bed\d*\+?\d*", word):  # which says nothing of what its rows are
        return "" if kind_of_text(track.file.path) else "peaks"
    for name, kind in FORMATS.items():
        if word == name or word in kind.other_names:
            return name
    if word in _CONVERTIBLE:
        advice = f"Convert it to {_CONVERTIBLE[word][-1]}."
        raise InputError(f"{track.file.path}: the format {cell} cannot be a track. {advice}")
    if word:
        raise InputError(
            f"The format {quote(cell)} in the targets table is not one of {', '.join(FORMATS)}."
            f"{suggest(word, FORMATS)} Leave the cell blank, or rename a column that means "
            "something else."
        )
    return ""


@contextmanager
def _blaming(file: InputFile) -> Iterator[None]:
    """Turns a library's failure to read a track into a refusal that names the file."""
    try:
        yield
    except InputError:
        file.check_unchanged()
        raise
    except (GenobeamError, MemoryError):
        raise
    except BaseException as error:
        is_panic = type(error).__name__ == "PanicException"  # Rust's, which is no Exception
        is_failure = is_panic or isinstance(error, Exception)
        if not is_failure or getattr(error, "errno", None) in _OUR_SIDE:
            raise
        if str(getattr(error, "filename", "")).startswith(cache.path("prepared")):
            if isinstance(error, FileNotFoundError):
                raise cache.vanished(error.filename) from None
            raise
        file.check_unchanged()
        raise InputError(
            f"The track {file.path} cannot be read: {quote(error, 200)}. "
            "It may be damaged; download or make it again."
        ) from error
