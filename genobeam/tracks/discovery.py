"""Finds the tracks that a user means, recognises them, and checks them against the FASTA."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import TypeVar

import numpy as np
from natsort import natsorted, ns

from genobeam import storage, tsv
from genobeam.arrays import Array, Bools, Ints
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import identify
from genobeam.inputs.paths import is_folder, names_many, paths_among
from genobeam.storage.threads import in_threads
from genobeam.tracks import formats, strands
from genobeam.tracks.spec import Track, TrackSpec
from genobeam.tracks.table import TargetsTable

_INDEX = re.compile(r"\.(bai|csi|crai|tbi|fai)$")
_LEFTOVER = re.compile(
    r"(~|\.(bak\d*|backup|old|orig|save|sw[op]|(gs)?te?mp|(file)?part|partial|(cr|op)?download"
    r"|incomplete))$|\.(bak|te?mp)\.|^[.#~]",
    re.IGNORECASE,
)
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")

_STRETCH = 1 << 16
_STRETCHES = 128
T = TypeVar("T")
_SHOWN = 10
_SHOWN_TRACKS = 12


def is_named_as_track(path: str) -> bool:
    """Returns whether a path has the suffix of a track."""
    return formats.SUFFIX.search(path) is not None


def is_table(given: Sequence[str]) -> bool:
    """Returns whether --targets names a targets table, and not the tracks themselves."""
    if len(given) > 1 or _is_track(given[0]):
        return False
    return not names_many(given[0])


def _find_tracks(given: Sequence[str], notes: Notes) -> list[str]:
    """Returns the files in the order given. In a folder or a pattern, `rep2` precedes `rep10`."""
    found = []
    for path in given:
        if not names_many(path):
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
    """Returns each file's name without its suffix, or more of its path where names repeat."""
    stems = [formats.SUFFIX.sub("", posixpath.basename(path)) for path in paths]
    counts, folders = Counter(stems), [path.split("/")[:-1] for path in paths]
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))))
    return [
        stem if stem and counts[stem] == 1 else "/".join(path.split("/")[shared:])
        for path, stem in zip(paths, stems, strict=True)
    ]


def _tracks_among(given: str, notes: Notes) -> list[str]:
    pattern = "*" if is_folder(given) else posixpath.basename(given)
    paths = [path for path in paths_among(given) if not _INDEX.search(path)]
    wanted = paths if _is_leftover(pattern) else [path for path in paths if not _is_leftover(path)]
    tracks = [path for path in wanted if _is_track(path) and not is_folder(path)]
    others = sorted(tsv.cell(posixpath.basename(path)) for path in set(paths).difference(tracks))
    if not tracks:
        holds = f" It has {some(others)}." if others else ""
        raise InputError(f"{given} has no tracks, such as bigWig, BAM or bedGraph files.{holds}")
    if others:
        notes.tell(f"{given}: left out {counted(len(others), 'name')} of no track: {some(others)}.")
    return natsorted(sorted(tracks), alg=ns.IGNORECASE)


def _is_leftover(path: str) -> bool:
    """Returns whether it is named as a backup or a partial download, or like `a.bw.1`."""
    name = posixpath.basename(path)
    stem, ending = posixpath.splitext(name)
    stems = (stem, stem + re.split(r"[-_ ]", ending)[0])
    is_renamed = any(map(is_named_as_track, stems)) and not is_named_as_track(name)
    return bool(_LEFTOVER.search(name)) or (is_renamed and ending.lower() not in (".txt", ".tsv"))


def _is_track(path: str) -> bool:
    return is_named_as_track(path) or (storage.exists(path) and bool(formats.format_of(path)))


def sample(track: Track) -> Iterator[Array]:
    """Yields the bases of evenly spaced stretches, 0 where uncovered; none for peaks or reads."""
    lengths = formats.own_lengths(track)
    if not lengths:
        return
    contigs = Contigs(tuple(lengths), np.array(list(lengths.values())))
    firsts = np.append(0, np.cumsum(-(-contigs.lengths // _STRETCH)))
    with formats.open_track(track, contigs) as file:
        for number in np.unique(np.arange(_STRETCHES) * firsts[-1] // _STRETCHES).tolist():
            contig = int(firsts.searchsorted(number, "right")) - 1
            if contig < len(lengths) and file.match.held[contig]:
                start = (number - int(firsts[contig])) * _STRETCH
                end = min(start + _STRETCH, int(contigs.lengths[contig]))
                yield np.nan_to_num(file.bases(contig, start, end), posinf=0, neginf=0)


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
    refuse_all(problems)
    return outcomes


def measured_contigs(tracks: Sequence[Track], contigs: Contigs) -> Bools:
    """Returns, for each contig of the FASTA, whether any of these tracks has measured it."""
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
    for track in (replicate for each in tracks for replicate in each.replicates):
        reads = track.spec.reads and track.spec.reads.of_all_clusters
        distinct.setdefault((track.file.digest, track.spec.format, reads), track)

    def look(track: Track) -> tuple[Notes, list[str]]:
        path, found, doubts = track.file.path, Notes(), []
        with formats.open_track(track, contigs) as opened:
            match, measured = opened.match, opened.measured()
            found.extend(match.notes)
            opened.check(found)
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
        return found, doubts

    outcomes, problems = _try_each(look, list(distinct.values()))
    refuse_all(problems)
    for found, _ in outcomes:
        notes.extend(found)
    doubts = [doubt for _, found in outcomes for doubt in found]
    if (others := len(doubts) - _SHOWN) > 0:
        doubts[_SHOWN:] = [f"{others:,} more tracks lack contigs, or differ in some."]
    for doubt in doubts:
        notes.warn("track-contigs", doubt)


def _try_each(action: Callable[[Track], T], tracks: Sequence[Track]) -> tuple[list[T], list[str]]:
    """Returns the results in order, and the refusals. Remote files are tried several at a time."""

    def attempt(track: Track) -> T | InputError:
        try:
            return action(track)
        except InputError as error:
            return error

    is_remote = any(storage.is_remote(track.file.path) for track in tracks)
    outcomes = list(in_threads(attempt, tracks) if is_remote else map(attempt, tracks))
    results = [outcome for outcome in outcomes if not isinstance(outcome, InputError)]
    return results, [str(outcome) for outcome in outcomes if isinstance(outcome, InputError)]


def refuse_all(problems: list[str]) -> None:
    """Raises one error that lists these problems of tracks, if there are any."""
    problems = list(dict.fromkeys(problems))
    if len(problems) > _SHOWN:
        problems[_SHOWN:] = [f"And {len(problems) - _SHOWN:,} more tracks."]
    if problems:
        raise InputError("\n".join(problems))


def listed_tracks(given: Sequence[str], encoding: str | None, notes: Notes) -> list[Track]:
    """Returns the tracks that are given with no table: named by file, paired by name, summed."""
    paths = _find_tracks(given, notes)
    names = names_of(paths)
    pairs, look_stranded = strands.pair_by_name(names), strands.look_stranded(names)
    specs = [
        TrackSpec(
            identifier=names[at],
            description=names[at],
            file=path,
            sum_stat="sum",
            strand_pair=pairs[at],
            lone_strand=pairs[at] == at and look_stranded[at],
        )
        for at, path in enumerate(paths)
    ]
    return recognise_tracks(identify_tracks(specs, encoding))


def upright(tracks: Sequence[Track], known_minus: Container[int] = ()) -> list[TrackSpec]:
    """Returns the tracks' specs, with a scale of -1 for each minus strand stored as negatives.

    Args:
        tracks: As `listed_tracks` gives them.
        known_minus: The positions of minus strands whose names may not say so.
    """
    specs, sides = [], strands.strands_of([track.spec for track in tracks])
    for at, track in enumerate(tracks):
        spec, pair = track.spec, track.spec.strand_pair
        is_minus = sides[at] == "-" or at in known_minus or strands.is_named_minus(spec.identifier)
        is_turned = is_minus and _is_negative(track)
        if is_turned and pair != at:  # a plus strand with negative values makes them a ratio
            is_turned = all(bases.min() >= 0 for bases in sample(tracks[pair]))
        specs.append(spec.model_copy(update={"scale": -1.0}) if is_turned else spec)
    return specs


def _is_negative(track: Track) -> bool:
    has_negatives = False
    for bases in sample(track):
        if bases.max() > 0:
            return False
        has_negatives |= bool(bases.min() < 0)
    return has_negatives


def table_of(specs: Sequence[TrackSpec], notes: Notes) -> TargetsTable:
    """Returns the table for tracks that were given with none, and tells what was decided."""
    names = [spec.identifier for spec in specs]
    notes.tell(
        "There is no targets table, so each bin is the sum of its bases, with no clip. "
        f"Found {counted(len(names), 'track')}: {some(names, _SHOWN_TRACKS)}. The table is saved "
        "as the dataset's targets.txt, and 'genobeam targets' writes one to edit."
    )
    tell_of_strands(specs, notes)
    columns = dict.fromkeys(["identifier", "file", "clip", "scale", "sum_stat", "strand_pair"], "")
    return TargetsTable(tuple(specs), tuple(columns | {"file": spec.file} for spec in specs))


def tell_of_strands(specs: Sequence[TrackSpec], notes: Notes) -> None:
    """Tells which tracks were paired, and which were turned over."""
    sides = zip(specs, strands.strands_of(specs), strict=True)
    pairs = [
        f"{spec.identifier} with {specs[spec.strand_pair].identifier}"
        for spec, side in sides
        if side == "+"
    ]
    if pairs:
        notes.tell(f"Paired as plus and minus strands: {some(pairs, _SHOWN_TRACKS)}.")
    if turned := [spec.identifier for spec in specs if spec.scale < 0]:
        notes.tell(f"Turned over, since stored as negatives: {some(turned, _SHOWN_TRACKS)}.")


def warn_of_lone_strands(specs: Sequence[TrackSpec], notes: Notes) -> None:
    """Warns of the tracks that may be one strand, and have no pair."""
    if alone := [spec.identifier for spec in specs if spec.lone_strand]:
        notes.warn(
            "unpaired-strands",
            f"No opposite strand is known for {some(alone)}, so the targets cannot be "
            f"reverse-complemented. {strands.HOW_TO_PAIR}",
        )
