"""Gives windows the splits of other regions: on the same genome, or through an alignment."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from genobeam.arrays import TEXT, Bools, Ints, connected, numbered, run_starts
from genobeam.errors import InputError, Notes, counted, some
from genobeam.inputs.chains import Alignment, Side
from genobeam.inputs.contigs import Contigs, is_mitochondrion
from genobeam.inputs.regions import WHOLE_CONTIG, Regions
from genobeam.intervals import Spans, expand
from genobeam.windows import leakage
from genobeam.windows.split_map import SplitMap
from genobeam.windows.windows import Windows

AlignedAs: TypeAlias = Literal["target", "query"]

_CONFLICT_BASES = 1000
_CONFLICT_SHARE = 0.1
"""Of a window's aligned bases. Less than both in other splits is an alignment's usual noise."""
_BOUNDARY = "split boundary"
_OTHER_GENOME = "If it is for another assembly or species, give an --alignment of the two."


def split_map(regions: Regions, contigs: Contigs, length: int, notes: Notes) -> SplitMap:
    """The regions on this genome. Those of a dataset that genobeam made then cover all of it."""
    if clash := other_length(regions.lengths, contigs):
        raise InputError(f"{regions.path} is not of this FASTA: {clash}. {_OTHER_GENOME}")
    contig = contigs.numbers(regions.chrom)
    if (contig < 0).all():
        raise InputError(
            f"{regions.path} has no region in the FASTA: it has "
            f"{some(numbered(regions.chrom)[0])}. {contigs.hint()} {_OTHER_GENOME}"
        )
    if lacking := numbered(regions.chrom[contig < 0])[0]:
        notes.tell(f"{regions.path}: ignored {some(lacking)}, which the FASTA lacks.")
    if len(past := np.flatnonzero((contig >= 0) & (regions.start > contigs.lengths[contig]))):
        raise InputError(
            f"{regions.path} has {counted(len(past), 'region')} past the end of a contig, such as "
            f"{regions.chrom[past[0]]}:{regions.start[past[0]]}. {_OTHER_GENOME}"
        )
    found = SplitMap.of(regions, contigs)
    return found if regions.is_free is None else found.covering(length)


def by_position(windows: Windows, regions: SplitMap, path: str, notes: Notes) -> Windows:
    """Gives each window the split of its region, unless it reaches into two splits."""
    split, touched = regions.place(windows)
    reasons = {_BOUNDARY: touched > 1, "in no region": (touched <= 1) & (split < 0)}
    windows = _settled(windows, list(regions.used), split, reasons, path, notes)
    return _apart(windows) if any(map(len, regions.free.values())) else windows


def with_their_copies(
    windows: Windows, links: tuple[Ints, Ints], may_move: Bools, leads: Bools
) -> Windows:
    """Moves windows into the split of the near-copies that they are linked to.

    Args:
        windows: In their splits.
        links: Pairs of near-copies.
        may_move: The windows that nothing ties to their split.
        leads: The windows whose split a group takes, if it has one of them.
    """
    group = connected(len(windows), *links)
    order = np.lexsort((may_move, ~leads, group))
    leaders = order[run_starts(group[order])]
    of_group = np.zeros_like(windows.split)
    of_group[group[leaders]] = windows.split[leaders]
    return _apart(replace(windows, split=np.where(may_move, of_group[group], windows.split)))


def _apart(windows: Windows) -> Windows:
    """Drops one of any two windows that share free bases across splits."""
    ranks = windows.ranks()
    return windows.drop(leakage.giving_way(windows, ranks), _BOUNDARY)


def by_orthologue(
    windows: Windows, regions: Regions, alignment: Alignment, side: AlignedAs | None, notes: Notes
) -> Windows:
    """A window takes the split that its bases align to."""
    side = side or _side_of(alignment, windows.contigs)
    ours, theirs = alignment.target, alignment.query
    if side == "query":
        ours, theirs = theirs, ours
    if misfit := _misfit(ours, windows.contigs):
        raise InputError(f"The FASTA is not the {side} of {alignment.path}: {misfit}.")
    notes.record(alignment.path, FASTA=f"the alignment's {side}")
    lengths = [length or WHOLE_CONTIG for length in theirs.lengths.values()]
    their_contigs = Contigs(tuple(theirs.lengths), np.array(lengths))
    their_map = SplitMap.of(regions, their_contigs)
    their_spans = {name: their_map.all_of(name) for name in their_map.used}
    clash = other_length(regions.lengths, their_contigs)
    if clash or not any(map(len, their_spans.values())):
        raise InputError(
            f"{regions.path} is not of the other genome in {alignment.path}: "
            f"{clash or 'that has ' + some(their_contigs.names)}."
        )

    contig = windows.contigs.numbers(np.array(list(ours.lengths), TEXT))[ours.contig]
    known = contig >= 0
    here = windows.contigs.on_axis(contig[known], ours.start[known], ours.end[known])
    there = their_contigs.on_axis(theirs.contig[known], theirs.start[known], theirs.end[known])
    stored, split = windows.on_axis(), np.full(len(windows), -1)
    most, total = np.zeros((2, len(windows)), np.int64)
    for number, spans in enumerate(their_spans.values()):
        aligned = _lifted(spans, there, here, alignment.reverse[known]).covered(*stored)
        split[aligned > most] = number
        most, total = np.maximum(most, aligned), total + aligned
    in_conflict = total - most > np.minimum(_CONFLICT_BASES, _CONFLICT_SHARE * total)
    reasons = {"orthologues in two splits": in_conflict, "no orthologue in a split": split < 0}
    return _settled(windows, list(their_spans), split, reasons, regions.path, notes)


def _lifted(spans: Spans, old: tuple[Ints, Ints], new: tuple[Ints, Ints], reverse: Bools) -> Spans:
    """What the spans become, where each block of `old` is laid over its block of `new`."""
    first = np.searchsorted(spans.ends, old[0], "right")
    block, span = expand(first, np.maximum(np.searchsorted(spans.starts, old[1]) - first, 0))
    edges = np.stack([spans.starts[span], spans.ends[span]])
    shares = ((edges - old[0][block]) / (old[1] - old[0])[block]).clip(0, 1)
    shares = np.where(reverse[block], 1 - shares[::-1], shares)
    starts, ends = new[0][block] + np.rint(shares * (new[1] - new[0])[block]).astype(np.int64)
    return Spans.union(starts, ends)


def _side_of(alignment: Alignment, contigs: Contigs) -> AlignedAs:
    as_target, as_query = _misfit(alignment.target, contigs), _misfit(alignment.query, contigs)
    if as_target and as_query:
        raise InputError(
            f"The FASTA is neither genome of {alignment.path}. As its target, {as_target}. "
            f"As its query, {as_query}."
        )
    if as_target:
        return "query"
    if as_query or None in alignment.query.lengths.values():  # lengths count for more than names
        return "target"
    raise InputError(
        f"The FASTA's contigs fit both genomes of {alignment.path}. "
        "Say which it is, with --aligned-as target or --aligned-as query."
    )


def _misfit(side: Side, contigs: Contigs) -> str:
    # Any two species may share a mitochondrion's name, so that alone does not show the genome.
    if not any(
        (number := contigs.find(name)) is not None
        and (not is_mitochondrion(name) or length in (None, contigs.lengths[number]))
        for name, length in side.lengths.items()
    ):
        return f"it would have {some(list(side.lengths), 3)}"
    return other_length(side.lengths, contigs)


def other_length(lengths: Mapping[str, int | None], contigs: Contigs) -> str:
    """Words for the first contig that has two lengths, if any does.

    Mitochondria are passed over, since hg19's is two bases longer than GRCh37's.
    """
    for name, length in lengths.items():
        if length and not is_mitochondrion(name) and (number := contigs.find(name)) is not None:
            ours = int(contigs.lengths[number])
            if ours not in (length, WHOLE_CONTIG):
                return f"{name} has {length:,} bp in one and {ours:,} bp in the other"
    return ""


def _settled(
    windows: Windows,
    names: list[str],
    split: Ints,
    reasons: dict[str, Bools],
    path: str,
    notes: Notes,
) -> Windows:
    """Drops the windows that have a reason, and the splits that this leaves empty."""
    is_lost = np.logical_or.reduce(list(reasons.values()))
    lost = [f"{which.sum():,} ({why})" for why, which in reasons.items() if which.any()]
    if is_lost.all():
        raise InputError(f"{path} gives no window a split: {', '.join(lost)}.")
    if lost:
        total = counted(len(windows), "window")
        notes.tell(f"{path} gives no split to {is_lost.sum():,} of {total}: {', '.join(lost)}.")
    for why, which in reasons.items():
        windows.drops.add(why, windows.origin[which])
    used, split = np.unique(split[~is_lost], return_inverse=True)
    kept = tuple(names[number] for number in used)
    if empty := [name for name in names if name not in kept]:
        notes.warn(
            "empty-split",
            f"No window lies in {some(empty)} of {path}, so the dataset has no such split.",
        )
    return replace(windows.take(~is_lost), split=split.astype(np.int16), split_names=kept)
