"""Finds the tracks that a folder, a pattern or a list of files stands for."""

import fnmatch
import glob
import os
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from natsort import natsorted, ns

from genobeam import storage
from genobeam.core import tsv
from genobeam.core.notes import Notes
from genobeam.errors import InputError, counted, quote, some
from genobeam.tracks import formats
from genobeam.tracks.formats.text_kinds import PACKED

_SUFFIX = re.compile(
    r"(\.(bw|bigwig|w5|h5|hdf5|wdf5|bb|bigbed|bam|cram|bg|bdg|bedgraph|tagalign|bed"
    rf"|(narrow|broad|gapped)peak)|\.(wig|sam)|(?:(?<=fragments)|(?<=frags))(\.sorted)?\.tsv){PACKED}",
    re.IGNORECASE,
)
_INDEX = re.compile(r"\.(bai|csi|crai|tbi|fai)$")
_LEFTOVER = re.compile(
    r"(~|\.(bak\d*|backup|old|orig|save|sw[op]|(gs)?te?mp|(file)?part|partial|(cr|op)?download"
    r"|incomplete))$|\.(bak|te?mp)\.|^[.#~]",
    re.IGNORECASE,
)
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def is_named_as_track(path: str) -> bool:
    return _SUFFIX.search(path) is not None


def is_table(given: Sequence[str]) -> bool:
    """Whether --targets names a targets table, and not the tracks themselves."""
    if len(given) > 1 or _is_track(given[0]):
        return False
    return storage.exists(given[0]) or not (_is_pattern(given[0]) or _is_folder(given[0]))


def find_tracks(given: Sequence[str], notes: Notes) -> list[str]:
    """The files in the order given. In a folder or a pattern, `rep2` comes before `rep10`."""
    found = []
    for path in given:
        if storage.exists(path) or not (_is_pattern(path) or _is_folder(path)):
            if len(given) > 1 and not _is_track(path) and storage.exists(path):
                raise InputError(
                    f"{path} is not named as a track. Give either one targets table or tracks."
                )
            found.append(path)
        else:
            found += _tracks_among(path, notes)
    if unprintable := next(filter(_UNPRINTABLE.search, found), None):
        raise InputError(
            f"The path {quote(unprintable, 300)} has a line break, a tab or another character "
            "that targets.txt cannot hold. Rename it."
        )
    return list(dict.fromkeys(found))


def names_of(paths: Sequence[str]) -> list[str]:
    """Each file's name without its suffix. Where that is not enough, it has more of its path."""
    stems = [_SUFFIX.sub("", posixpath.basename(path)) for path in paths]
    counts, folders = Counter(stems), [path.split("/")[:-1] for path in paths]
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))))
    return [
        stem if stem and counts[stem] == 1 else "/".join(path.split("/")[shared:])
        for path, stem in zip(paths, stems, strict=True)
    ]


def _tracks_among(given: str, notes: Notes) -> list[str]:
    folder, pattern = (given, "*") if _is_folder(given) else posixpath.split(given)
    if _is_folder(folder):
        names = fnmatch.filter(storage.listing(folder), pattern)
        paths = [storage.join(folder, name) for name in names if not name.startswith(".")]
    else:
        paths = glob.glob(given, recursive=True)
    paths = [path for path in paths if not _INDEX.search(path)]
    wanted = paths if _is_leftover(pattern) else [path for path in paths if not _is_leftover(path)]
    tracks = [path for path in wanted if _is_track(path) and not _is_folder(path)]
    others = sorted(tsv.cell(posixpath.basename(path)) for path in set(paths).difference(tracks))
    if not tracks:
        holds = f" It has {some(others)}." if others else ""
        raise InputError(f"{given} has no tracks, such as bigWig, BAM or bedGraph files.{holds}")
    if others:
        notes.tell(f"{given}: left out {counted(len(others), 'name')} of no track: {some(others)}.")
    return natsorted(sorted(tracks), alg=ns.IGNORECASE)


def _is_leftover(path: str) -> bool:
    """Whether it is named as a backup or an unfinished download, or like `a.bw.1` or `a.bw_old`."""
    name = posixpath.basename(path)
    stem, ending = posixpath.splitext(name)
    stems = (stem, stem + re.split(r"[-_ ]", ending)[0])
    is_renamed = any(map(is_named_as_track, stems)) and not is_named_as_track(name)
    return bool(_LEFTOVER.search(name)) or (is_renamed and ending.lower() not in (".txt", ".tsv"))


def _is_track(path: str) -> bool:
    return is_named_as_track(path) or (storage.exists(path) and formats.is_track(path))


def _is_pattern(path: str) -> bool:
    return re.search(r"[*?\[]", path) is not None


def _is_folder(path: str) -> bool:
    if storage.is_remote(path):
        return not storage.exists(path) and bool(storage.listing(path))
    return os.path.isdir(path)
