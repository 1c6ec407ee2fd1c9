"""Checks all tracks against the FASTA before any work starts."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from genobeam import storage
from genobeam.core.arrays import Bools, Ints
from genobeam.core.notes import Notes
from genobeam.core.threads import in_threads
from genobeam.errors import InputError, counted, some
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import identify
from genobeam.tracks import formats
from genobeam.tracks.track import Track
from genobeam.tracks.transforms import TrackSpec

T = TypeVar("T")

_SHOWN = 10


def identify_tracks(specs: Sequence[TrackSpec], encoding: str | None = None) -> list[Track]:
    """Hashes each file once, however many rows or links name it."""
    real = [s.file if storage.is_remote(s.file) else os.path.realpath(s.file) for s in specs]
    paths = dict(zip(reversed(real), (spec.file for spec in reversed(specs)), strict=True))
    files = in_threads(lambda path: identify(path, ends_suffice=True), list(paths.values()))
    known = dict(zip(paths, files, strict=True))
    return [
        Track(spec, replace(known[name], path=spec.file, encoding=encoding))
        for spec, name in zip(specs, real, strict=True)
    ]


def recognise_tracks(tracks: Sequence[Track]) -> list[Track]:
    """Settles each track's format, and reports every file that has none in a single error."""
    outcomes, problems = _try_each(formats.recognise, tracks)
    _refuse(problems)
    return outcomes


def measured_contigs(tracks: Sequence[Track], contigs: Contigs) -> Bools:
    """Says for each contig of the FASTA whether any of these recognised tracks has measured it.

    What is read is remembered, so `survey` does not read it again if it gets the same `contigs`.
    """
    measured = np.zeros(len(contigs.names), bool)

    def add(track: Track) -> None:
        with formats.open_track(track, contigs) as opened:
            measured[opened.measured()] = True

    _, problems = _try_each(add, list({track.reading: track for track in tracks}.values()))
    return measured | bool(problems)  # `survey` reports them, together with those that it finds


def survey(tracks: Sequence[Track], contigs: Contigs, window_contigs: Ints, notes: Notes) -> None:
    """Opens each distinct file, and reports every unusable one in a single error."""
    windows = np.bincount(window_contigs, minlength=len(contigs.names))
    used = np.flatnonzero(windows)
    distinct: dict[tuple[object, ...], Track] = {}
    for track in tracks:
        distinct.setdefault((track.file.digest, track.spec.format, track.spec.reads), track)

    def look(track: Track) -> tuple[Notes, list[str]]:
        path, doubts = track.file.path, []
        with formats.open_track(track, contigs) as opened:
            match, measured = opened.match, opened.measured()
            opened.check(match.notes)
        match.check_assembly(used, contigs)
        if len(absent := used[~measured[used]]):
            doubts.append(
                f"{path} lacks {some([contigs.names[n] for n in absent], 3)}, so it is 0 "
                f"in {counted(int(windows[absent].sum()), 'window')}."
            )
        if match.conflicts:
            doubts.append(
                f"{path} may be for another assembly, though no window lies on the "
                f"{counted(len(match.conflicts), 'contig')} where it differs: "
                f"{next(iter(match.conflicts.values()))}."
            )
        return match.notes, doubts

    outcomes, problems = _try_each(look, list(distinct.values()))
    _refuse(problems)
    for found, _ in outcomes:
        notes.extend(found)
    doubts = [doubt for _, found in outcomes for doubt in found]
    for message in doubts[:_SHOWN]:
        notes.warn(message)
    if len(doubts) > _SHOWN:
        notes.warn(f"{len(doubts) - _SHOWN:,} more tracks lack contigs, or differ in some.")


def _try_each(action: Callable[[Track], T], tracks: Sequence[Track]) -> tuple[list[T], list[str]]:
    """The results in order, and the refusals. Remote files are looked at several at a time."""

    def attempt(track: Track) -> T | InputError:
        try:
            return action(track)
        except InputError as error:
            return error

    is_remote = any(storage.is_remote(track.file.path) for track in tracks)
    outcomes = list(in_threads(attempt, tracks) if is_remote else map(attempt, tracks))
    results = [outcome for outcome in outcomes if not isinstance(outcome, InputError)]
    return results, [str(outcome) for outcome in outcomes if isinstance(outcome, InputError)]


def _refuse(problems: list[str]) -> None:
    problems = list(dict.fromkeys(problems))
    if len(problems) > _SHOWN:
        problems[_SHOWN:] = [f"And {len(problems) - _SHOWN:,} more tracks."]
    if problems:
        raise InputError("\n".join(problems))
