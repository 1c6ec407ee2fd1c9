"""Checks all tracks against the FASTA before any work starts."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import numpy as np

from genobeam import storage
from genobeam.core.arrays import Ints
from genobeam.core.notes import Notes
from genobeam.errors import InputError, counted, some
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile, identify
from genobeam.tracks.formats import open_track
from genobeam.tracks.store import Track
from genobeam.tracks.transforms import TrackSpec

T = TypeVar("T")

_SHOWN = 10
_REMOTE_THREADS = 16


def identify_tracks(specs: Sequence[TrackSpec]) -> list[Track]:
    """Hashes each file once, however many rows or links name it."""
    real = [s.file if storage.is_remote(s.file) else os.path.realpath(s.file) for s in specs]
    paths = dict(zip(reversed(real), (spec.file for spec in reversed(specs)), strict=True))
    files = _for_each(lambda path: identify(path, ends_suffice=True), list(paths.values()))
    known = dict(zip(paths, files, strict=True))
    return [
        Track(spec, replace(known[name], path=spec.file))
        for spec, name in zip(specs, real, strict=True)
    ]


def survey(tracks: Sequence[Track], contigs: Contigs, window_contigs: Ints, notes: Notes) -> None:
    """Opens each distinct file, and reports every unusable one in a single error."""
    windows = np.bincount(window_contigs, minlength=len(contigs.names))
    used = np.flatnonzero(windows).tolist()
    files: dict[str, InputFile] = {}
    for track in tracks:
        files.setdefault(track.file.digest, track.file)
    by_path = {file.path: file for file in files.values()}

    def look(path: str) -> tuple[list[int], Notes] | InputError:
        found = Notes()
        try:
            with open_track(by_path[path], contigs, found) as opened:
                return [n for n in used if n not in opened.names], found
        except InputError as error:
            return error

    problems, lacking = [], []
    for path, outcome in zip(by_path, _for_each(look, list(by_path)), strict=True):
        if isinstance(outcome, InputError):
            problems.append(str(outcome))
            continue
        absent, found = outcome
        notes.extend(found)
        if absent:
            lacking.append(
                f"{path} lacks {some([contigs.names[n] for n in absent], 3)}, so it is 0 "
                f"in {counted(int(windows[absent].sum()), 'window')}."
            )
    if problems:
        more = [f"And {len(problems) - _SHOWN:,} more tracks."] * (len(problems) > _SHOWN)
        raise InputError("\n".join(problems[:_SHOWN] + more))
    for message in lacking[:_SHOWN]:
        notes.warn(message)
    if len(lacking) > _SHOWN:
        notes.warn(f"{len(lacking) - _SHOWN:,} more tracks lack contigs that have windows.")


def _for_each(action: Callable[[str], T], paths: list[str]) -> list[T]:
    """Results in order. Remote files are looked at several at a time, since waiting is the cost."""
    if not any(map(storage.is_remote, paths)):
        return [action(path) for path in paths]
    pool = ThreadPoolExecutor(_REMOTE_THREADS)
    try:
        return list(pool.map(action, paths))
    finally:
        pool.shutdown(cancel_futures=True)
