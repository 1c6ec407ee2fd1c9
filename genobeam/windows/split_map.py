"""A genome's splits as regions, and how later windows take their splits from them.

The regions come from --splits-from or from the previous version of a dataset. They apply by
position on the same genome, or through an alignment on another.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias

import numpy as np

from genobeam.arrays import TEXT, Array, Bools, Columns, Ints, coded, numbered, run_starts
from genobeam.errors import InputError, Notes, counted, some
from genobeam.inputs.chains import Alignment, Side
from genobeam.inputs.contigs import Contigs, is_mitochondrion
from genobeam.inputs.regions import WHOLE_CONTIG, Regions
from genobeam.intervals import Intervals, Spans, ranges
from genobeam.windows import leakage
from genobeam.windows.homology.pairs import Links
from genobeam.windows.splits import Wanted, split_order
from genobeam.windows.windows import Windows, formatted_rows, place_hashes

AlignedAs: TypeAlias = Literal["target", "query"]

_CONFLICT_BASES = 1000
_CONFLICT_SHARE = 0.1
"""Of a window's aligned bases. Less than both in other splits is an alignment's usual noise."""
_BOUNDARY = "split boundary"
_OTHER_GENOME = "If it is for another assembly or species, give an --alignment of the two."
_PIECES, _PIECES_A_GENOME = 500, 50
_WINDOWS_A_PIECE = 30
_NONE = Spans.union()


@dataclass(frozen=True)
class SplitMap:
    """Regions on the axis of `contigs`, by the name of their split."""

    contigs: Contigs
    used: dict[str, Spans]
    """Where the split has windows, or once had. Those of two splits may overlap."""
    free: dict[str, Spans]
    """Where no split has had a window, and a new one would go to this split."""

    @classmethod
    def empty(cls, contigs: Contigs) -> Self:
        """Returns a map with no regions."""
        return cls(contigs, {}, {})

    @classmethod
    def of(cls, regions: Regions, contigs: Contigs) -> Self:
        """Returns the map of the regions that lie on these contigs."""
        contig = contigs.numbers(regions.chrom)
        starts, ends = contigs.on_axis(contig, regions.start, regions.end)
        is_free = np.zeros(len(contig), bool) if regions.is_free is None else regions.is_free
        names, split = numbered(regions.split)
        used, free = {}, {}
        for name in sorted(names, key=split_order):
            own = (split == names.index(name)) & (contig >= 0)
            used[name] = Spans.union(starts[own & ~is_free], ends[own & ~is_free])
            free[name] = Spans.union(starts[own & is_free], ends[own & is_free])
        return cls(contigs, used, free)

    def all_of(self, name: str) -> Spans:
        """Returns a split's regions, used or free."""
        return Spans.joined([self.used[name], self.free.get(name, _NONE)])

    def with_windows(self, windows: Windows) -> Self:
        """Returns the map with these windows' bases in use by their splits."""
        used = dict(self.used)
        for name, bases in zip(windows.split_names, windows.bases, strict=True):
            used[name] = Spans.joined([used.get(name, _NONE), bases])
        taken = Spans.joined(used.values())
        free = {name: spans.without(taken) for name, spans in self.free.items()}
        return replace(self, used=used, free=free)

    def covering(self, length: int, wanted: Wanted | None = None, seed: int = 0) -> Self:
        """Returns the map with a split for every base that has none.

        A gap goes to the splits on either side of it. A long one is cut into pieces instead, which
        are dealt by the shares, so that new windows there are divided as the old ones were.

        Args:
            length: Of a window.
            wanted: How the splits were made. Where they were given, no gap counts as long, and a
                contig with no region goes to train, or to any split if there is no train.
            seed: Decides which pieces go where.
        """
        contigs, names = self.contigs, list(dict.fromkeys([*self.used, *(wanted or ())]))
        starts, ends, part = self._regions()
        split = np.array([names.index(name) for name in (*self.used, *self.free)])[part]
        gaps = contigs.spans().without(Spans.union(starts, ends))
        left, right = _split_at(gaps.starts, ends, split), _split_at(gaps.ends, starts, split)
        genome_size = int(contigs.lengths.sum()) // len(contigs.firsts)
        piece = max(genome_size // _PIECES, _WINDOWS_A_PIECE * length)
        if contigs.genomes:  # even a small one that joins a series must have its share of each
            piece = min(piece, max(genome_size // _PIECES_A_GENOME // length, 1) * length)
        is_long = (left < 0) & (right < 0)
        if wanted is None:
            wanted = {name: 1 / len(names) for name in (["train"] if "train" in names else names)}
        else:
            is_long |= gaps.ends - gaps.starts > piece
        pieces = gaps.take(is_long).cut(piece)
        dealt = np.array([names.index(name) for name in wanted])[self._deal(pieces, wanted, seed)]
        is_inner = ~is_long & (left == right)
        is_outer = ~is_long & ~is_inner
        middles = np.select(
            [left < 0, right < 0], [gaps.starts, gaps.ends], (gaps.starts + gaps.ends) // 2
        )
        used, free = {}, {}
        for number, name in enumerate(names):
            inner = gaps.take(is_inner & (left == number))
            used[name] = Spans.joined([self.used.get(name, _NONE), inner])
            after = Spans(gaps.starts, middles).take(is_outer & (left == number))
            before = Spans(middles, gaps.ends).take(is_outer & (right == number))
            earlier = self.free.get(name, _NONE)
            free[name] = Spans.joined([earlier, after, before, pieces.take(dealt == number)])
        return replace(self, used=used, free=free)

    def place(self, windows: Windows) -> tuple[Ints, Ints]:
        """Returns each window's split (an index in `used`, or -1), and how many it touches.

        A window whose centre is in some region takes the split whose used bases it touches, or
        else the split of that region.
        """
        contigs, stored = self.contigs, windows.on_axis()
        centre = ((windows.start + windows.end) // 2).clip(0, contigs.lengths[windows.contig] - 1)
        centre = centre + contigs.offsets[windows.contig]
        by_centre, by_touch = np.full((2, len(windows)), -1)
        touched = np.zeros(len(windows), np.int64)
        for number, (name, used) in enumerate(self.used.items()):
            touched += (touches := used.overlaps(*stored))
            by_touch[touches] = number
            by_centre[self.all_of(name).overlaps(centre, centre + 1)] = number
        return np.asarray(np.where((touched > 0) & (by_centre >= 0), by_touch, by_centre)), touched

    def columns(self) -> Columns:
        """Returns `chrom`, `start`, `end`, `split` and `is_free` of each region, in order."""
        starts, ends, part = self._regions()
        order = np.argsort(starts, kind="stable")
        contig = self.contigs.contig_at(starts[order])
        return {
            "chrom": coded(self.contigs.names, contig),
            "start": starts[order] - self.contigs.offsets[contig],
            "end": ends[order] - self.contigs.offsets[contig],
            "split": coded([*self.used, *self.free], part[order]),
            "is_free": part[order] >= len(self.used),
        }

    def _regions(self) -> tuple[Ints, Ints, Ints]:
        """Returns each region's start and end, and its set's number among `used` and `free`."""
        sets = [*self.used.values(), *self.free.values()]
        starts = np.concatenate([spans.starts for spans in sets])
        ends = np.concatenate([spans.ends for spans in sets])
        return starts, ends, np.repeat(np.arange(len(sets)), list(map(len, sets)))

    def _deal(self, pieces: Spans, wanted: Wanted, seed: int) -> Ints:
        """Returns an index in `wanted` for each piece."""
        contig = self.contigs.contig_at(pieces.starts)
        offsets = self.contigs.offsets[contig]
        places = contig, pieces.starts - offsets, pieces.ends - offsets
        draws = place_hashes(self.contigs, *places, f"regions:{seed}") / 2.0**64
        if self.contigs.genomes:  # spread each genome's draws evenly, so that it meets the shares
            genome = self.contigs.genome_of[contig]
            order, firsts = np.lexsort((draws, genome)), run_starts(genome)
            counts = np.diff(firsts, append=len(genome))
            ranks = ranges(0, counts) + draws[firsts].repeat(counts)
            draws[order] = ranks / counts.repeat(counts)
        shares = np.array([0 if isinstance(each, list) else each for each in wanted.values()])
        shares[0] = 1 - shares[1:].sum()
        dealt = np.searchsorted(np.cumsum(shares)[:-1], draws, "right")
        for number, choice in enumerate(wanted.values()):
            if isinstance(choice, list):
                dealt[np.isin(contig, choice)] = number
        return dealt


def bed(regions: Columns) -> Iterator[bytes]:
    """Returns the content of splits.bed, from `SplitMap.columns`."""
    columns = {name: regions[name] for name in ("chrom", "start", "end", "split")}
    return formatted_rows("%s\t%d\t%d\t%s\n", columns)


def _split_at(positions: Ints, edges: Ints, split: Array) -> Ints:
    """Returns the split of the region that has an edge at each position, or -1."""
    order = np.argsort(edges, kind="stable")
    found = order.take(np.searchsorted(edges[order], positions), mode="clip")
    return np.where(edges[found] == positions, split[found], -1)


def of_regions(regions: Regions, contigs: Contigs, length: int, notes: Notes) -> SplitMap:
    """Checks that regions are of this genome and returns their map.

    The map of a dataset that genobeam made covers the whole genome.
    """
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
    windows = _in_splits(windows, list(regions.used), split, reasons, path, notes)
    return _without_overlaps(windows) if any(map(len, regions.free.values())) else windows


def with_their_copies(windows: Windows, links: Links, may_move: Bools, leads: Bools) -> Windows:
    """Moves windows into the split of the near-copies that they are linked to.

    Args:
        windows: In their splits.
        links: What joins near-copies.
        may_move: The windows that nothing ties to their split.
        leads: The windows whose split a group takes, if it has one of them.
    """
    group = links.group
    order = np.lexsort((may_move, ~leads, group))
    leaders = order[run_starts(group[order])]
    of_group = np.zeros_like(windows.split)
    of_group[group[leaders]] = windows.split[leaders]
    return _without_overlaps(
        replace(windows, split=np.where(may_move, of_group[group], windows.split))
    )


def _without_overlaps(windows: Windows) -> Windows:
    """Drops one of any two windows that share free bases across splits."""
    return windows.drop(leakage.giving_way(windows, windows.ranks()), _BOUNDARY)


def by_orthologue(
    windows: Windows, regions: Regions, alignment: Alignment, side: AlignedAs | None, notes: Notes
) -> Windows:
    """Gives each window the split that its bases align to in another genome."""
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
    return _in_splits(windows, list(their_spans), split, reasons, regions.path, notes)


def _lifted(spans: Spans, old: Intervals, new: Intervals, reverse: Bools) -> Spans:
    """Returns what the spans become when each block of `old` is laid over its block of `new`."""
    block, span = spans.overlap_pairs(*old)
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
    """Returns words for why the FASTA is not this side of an alignment, or nothing."""
    # Any two species may share a mitochondrion's name, so that alone does not show the genome.
    if not any(
        (number := contigs.find(name)) is not None
        and (not is_mitochondrion(name) or length in (None, contigs.lengths[number]))
        for name, length in side.lengths.items()
    ):
        return f"it would have {some(list(side.lengths), 3)}"
    return other_length(side.lengths, contigs)


def other_length(lengths: Mapping[str, int | None], contigs: Contigs) -> str:
    """Returns words for the first contig that has two lengths, or nothing.

    Mitochondria are passed over, since hg19's is two bases longer than GRCh37's.
    """
    for name, length in lengths.items():
        if length and not is_mitochondrion(name) and (number := contigs.find(name)) is not None:
            ours = int(contigs.lengths[number])
            if ours not in (length, WHOLE_CONTIG):
                return f"{name} has {length:,} bp in one and {ours:,} bp in the other"
    return ""


def _in_splits(
    windows: Windows,
    names: list[str],
    split: Ints,
    reasons: dict[str, Bools],
    path: str,
    notes: Notes,
) -> Windows:
    """Puts the windows in their splits, less those with a reason to go and any empty split."""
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
