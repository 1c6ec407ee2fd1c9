"""What is taken over the whole genome: each track's factor for its depth, and its non-zero mean."""

import re
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from genobeam.arrays import Array, Bools
from genobeam.cores import usable_cores
from genobeam.errors import InputError, Notes, quote, some
from genobeam.inputs import numbers
from genobeam.inputs.contigs import Contigs, is_mitochondrion
from genobeam.tracks.binning import sharing_a_file
from genobeam.tracks.discovery import refuse_all
from genobeam.tracks.formats import FORMATS, open_track
from genobeam.tracks.formats.base import BATCH_BASES, TrackFile, cached_header
from genobeam.tracks.spec import Track, TrackSpec
from genobeam.tracks.table import TargetRow

_CHROMOSOME = re.compile(r"(?i)(chr)?(\d+[a-z]?|[IVX]+|[YZW])")
_THREADS = 8


class _Totals(NamedTuple):
    """Sums over a track's bases, as its file has them."""

    total: float
    positive_bases: float
    negative_bases: float
    on_chromosomes: float
    bases_on_chromosomes: float
    """How many bases of the chromosomes are not 0."""


def with_depths(rows: Sequence[TargetRow], flag: float | None, notes: Notes) -> list[TargetRow]:
    """Returns the rows with each one's `depth`: its own cell or, if that is blank, --depth."""
    found, problems, is_used = [], [], False
    for row in rows:
        cell, holds_peaks = row.cells.get("depth", ""), FORMATS[row.spec.format].holds_peaks
        if flag and not cell and not holds_peaks:
            row, is_used = row._replace(cells=row.cells | {"depth": f"{flag:.15g}"}), True
        try:
            depth = _depth(row.cells, holds_peaks)
            found.append(row.changed(depth=depth) if depth else row)
        except ValueError as error:
            problems.append(f"Track {quote(row.spec.identifier)}: {error}")
    refuse_all(problems)
    if flag and not is_used:
        raise InputError("--depth has no effect, since each track has its own, or holds peaks.")
    for spec in (row.spec for row in found):
        if (pair := found[spec.strand_pair].spec).depth != spec.depth:
            raise InputError(
                f"The strands {quote(spec.identifier)} and {quote(pair.identifier)} differ in "
                "depth. Give both the same, which is the total of the two together."
            )
    own = [new.spec for old, new in zip(rows, found, strict=True) if old.cells.get("depth")]
    if totals := [f"{spec.identifier} to {spec.depth:,.15g}" for spec in own if spec.depth]:
        notes.tell(f"The column depth scales each track's total: {some(totals)}.")
    return found


def _depth(cells: dict[str, str], holds_peaks: bool) -> float | None:
    if (cell := cells.get("depth", "")).lower() in ("", "none"):
        if cells.get("depth_factor"):
            raise ValueError("depth_factor has no effect. Give a depth, or write it under scale.")
        return None
    way_out = "Give a total, or none. If that column is only a note, call it 'note_depth'."
    try:
        depth = float(numbers.number(cell, numbers.has_decimal_comma(cell)))
    except ValueError as error:
        raise ValueError(f"depth {error}. {way_out}") from None
    if holds_peaks or not 0 < depth < np.inf:
        raise ValueError(f"depth cannot be {cell}{' for peaks' * holds_peaks}. {way_out}")
    return depth


def chromosomes(contigs: Contigs) -> Bools:
    """Returns the contigs that `nonzero_mean` is taken over: for human, chr1 to 22, X and Y.

    If most bases are in contigs with other names, they are all the contigs but the mitochondrion.
    """
    named = np.array([_CHROMOSOME.fullmatch(name) is not None for name in contigs.names])
    if 2 * contigs.lengths[named].sum() > contigs.lengths.sum():
        return named
    nuclear = np.array([not is_mitochondrion(name) for name in contigs.names])
    return nuclear if nuclear.any() else ~nuclear


def measured(
    tracks: Sequence[Track], contigs: Contigs, counted: Collection[str] = ()
) -> list[TrackSpec]:
    """Reads each file whole, and returns the specs with their `depth_factor` and `nonzero_mean`.

    `counted` names the outputs that a model takes as counts, which cannot be negative.
    """
    groups, totals = sharing_a_file(tracks), dict[int, _Totals]()
    read = partial(_totals, contigs=contigs, is_chromosome=chromosomes(contigs))
    pool = ThreadPoolExecutor(min(_THREADS, usable_cores()))
    try:
        found = pool.map(read, ([tracks[at] for at in group] for group in groups))
        for group, own in zip(groups, found, strict=True):
            totals.update(zip(group, own, strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    specs, problems = [], []
    for at, track in enumerate(tracks):
        strands = [(tracks[n].spec, totals[n]) for n in sorted({at, track.spec.strand_pair})]
        try:
            specs.append(track.spec.model_copy(update=_shared(strands, counted)))
        except ValueError as error:
            problems.append(str(error))
    refuse_all(problems)
    return specs


def _shared(strands: list[tuple[TrackSpec, _Totals]], counted: Collection[str]) -> dict[str, float]:
    """Returns the factor and the mean of one track, or of both strands of a pair."""
    factor, depth = 1.0, strands[0][0].depth
    for spec, totals in strands:
        name = f"Track {quote(spec.identifier)} ({spec.file})"
        if not np.isfinite(totals.total):
            raise ValueError(f"{name} has infinite values, so it has no depth or nonzero_mean.")
        is_negative = totals.negative_bases if spec.scale > 0 else totals.positive_bases
        if is_negative and spec.output in counted:
            raise ValueError(
                f"{name} has negative values, and the model takes {spec.output} as counts. For a "
                "minus strand stored as negatives, give a scale of -1. Logarithms will not serve."
            )
        if is_negative and depth:
            raise ValueError(
                f"{name} has negative values, so it cannot be scaled to a depth. Write none in a "
                "depth column or, for a minus strand stored as negatives, give a negative scale."
            )
    if depth:
        if not (total := sum(abs(totals.total) for _, totals in strands)):
            raise ValueError(
                f"{name} is 0 on all of the FASTA's contigs, so it cannot be scaled to a depth. "
                "Leave it out, or write none in a depth column."
            )
        factor = depth / total
    means = [
        factor * spec.scale * totals.on_chromosomes / count if count else 1.0
        for spec, totals in strands
        for count in [totals.bases_on_chromosomes]
    ]
    return {"depth_factor": factor, "nonzero_mean": sum(means) / len(means)}


def _totals(tracks: list[Track], contigs: Contigs, is_chromosome: Bools) -> list[_Totals]:
    """Returns the totals of tracks that share their files. They are kept in the cache."""

    def read() -> Array:
        sums = np.zeros((len(tracks), len(_Totals._fields)))
        with ExitStack() as stack:
            for each in tracks[0].files:
                stack.enter_context(each.held_still())
            file = stack.enter_context(open_track(tracks[0], contigs))
            views = file.for_tracks([track.spec for track in tracks])
            for contig in np.flatnonzero(file.match.held).tolist():
                length = int(contigs.lengths[contig])
                for start in range(0, length, BATCH_BASES):
                    end = min(start + BATCH_BASES, length)
                    own = np.array([_sums(view, contig, start, end) for view in views])
                    sums[:, :3] += own
                    if is_chromosome[contig]:
                        sums[:, 3:] += np.column_stack([own[:, 0], own[:, 1] + own[:, 2]])
        return sums

    what = "totals", [track.bases_key for track in tracks]
    found = cached_header(tracks[0].file, contigs, repr(what), read, is_slow=True)
    return [_Totals(*row) for row in found.tolist()]


def _sums(file: TrackFile, contig: int, start: int, end: int) -> tuple[float, int, int]:
    """Returns the sum of a stretch's bases, and how many are positive and negative."""
    starts, ends, values = file.runs(contig, np.array([start]), np.array([end]))
    sizes = ends.clip(start, end) - starts.clip(start, end)
    positive, negative = sizes * (values > 0), sizes * (values < 0)
    with np.errstate(invalid="ignore"):
        total = np.sum(values * sizes, where=positive + negative > 0)
    return float(total), int(positive.sum()), int(negative.sum())
