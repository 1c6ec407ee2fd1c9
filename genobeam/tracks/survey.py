"""Checks all tracks against the FASTA before any work starts."""

import os
from collections.abc import Sequence

import numpy as np

from genobeam import storage
from genobeam.arrays import Ints
from genobeam.errors import InputError, counted, some
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile, identify
from genobeam.notes import Notes
from genobeam.tracks.formats import open_track
from genobeam.tracks.store import Track
from genobeam.tracks.transforms import TrackSpec

_SHOWN = 10


def identify_tracks(specs: Sequence[TrackSpec]) -> list[Track]:
    """Hashes each file once, however many rows or links name it."""
    known: dict[str, InputFile] = {}
    tracks = []
    for spec in specs:
        real = spec.file if storage.is_remote(spec.file) else os.path.realpath(spec.file)
        if real not in known:
            known[real] = identify(spec.file, ends_suffice=True)
        file = known[real]
        tracks.append(Track(spec, InputFile(spec.file, file.size, file.digest, file.stamp)))
    return tracks


def survey(tracks: Sequence[Track], contigs: Contigs, window_contigs: Ints, notes: Notes) -> None:
    """Opens each distinct file, and reports every unusable one in a single error."""
    windows = np.bincount(window_contigs, minlength=len(contigs.names))
    problems, lacking = [], []
    for file in {track.file.digest: track.file for track in reversed(tracks)}.values():
        try:
            with open_track(file, contigs, notes) as opened:
                absent = [n for n in np.flatnonzero(windows).tolist() if n not in opened.names]
        except InputError as error:
            problems.append(str(error))
            continue
        if absent:
            lacking.append(
                f"{file.path} lacks {some([contigs.names[n] for n in absent], 3)}, so it is 0 "
                f"in {counted(int(windows[absent].sum()), 'window')}."
            )
    if problems:
        more = [f"And {len(problems) - _SHOWN:,} more tracks."] * (len(problems) > _SHOWN)
        raise InputError("\n".join(problems[::-1][:_SHOWN] + more))
    for message in lacking[::-1][:_SHOWN]:
        notes.warn(message)
    if len(lacking) > _SHOWN:
        notes.warn(f"{len(lacking) - _SHOWN:,} more tracks lack contigs that have windows.")
