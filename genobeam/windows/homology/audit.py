"""Applies --homology: finds the near-copies between splits, and says or removes what it found."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np
from pydantic import BaseModel

from genobeam import storage
from genobeam.core import tsv
from genobeam.core.arrays import Array, Bools, Ints
from genobeam.core.spans import Spans
from genobeam.errors import InputError, counted
from genobeam.inputs.genome import Genome
from genobeam.windows.homology.bases import Bases
from genobeam.windows.homology.pairs import Pairs, find_pairs
from genobeam.windows.homology.search import SHORTEST, Thresholds, Wanted, search
from genobeam.windows.homology.twins import find_twins
from genobeam.windows.leakage import Intervals
from genobeam.windows.windows import Windows

Policy: TypeAlias = Literal["warn", "group", "drop", "error", "off"]

TABLE = "homology.tsv"
_SIDE = ("split", "chrom", "start", "end", "copy_start")
HEADER = (*_SIDE, *(f"other_{name}" for name in _SIDE), "strand", "shared_length", "identity")
_BATCH = 100_000
_GROUP_MARGIN = 0.05


class Copied(BaseModel):
    """How many windows of `split` have a near-copy in `other`."""

    split: str
    other: str
    windows: int


class NearCopies(BaseModel):
    """What a search found. Every split but train is held out."""

    length: int | None
    """The bases that two windows must share. None where it varies with their lengths."""
    identity: float
    held_out: int
    windows: int
    """The held-out windows that have a near-copy in another split."""
    pairs: int
    splits: list[Copied]
    repeats: float
    """The share of the sequence that was passed over as repeats."""
    limits: list[str]
    """How the search was cut short, in which case the counts may be too low."""

    @property
    def meaning(self) -> str:
        return meaning(self.length, self.identity)

    @property
    def warning(self) -> str:
        return (
            f"Near-copies: {self.finding} ({self.meaning}). Scores on them may be too high. "
            f"The dataset's {TABLE} lists the pairs."
        )

    @property
    def finding(self) -> str:
        count = (
            f"at least {self.windows:,}" if self.limits and self.windows else f"{self.windows:,}"
        )
        return (
            f"{count} of {counted(self.held_out, 'held-out window')} "
            f"{'has' if self.windows == 1 else 'have'} a near-copy in another split"
        )


class Audit:
    """One search of a genome. It can then judge any of the windows that it was made for."""

    def __init__(
        self, genome: Genome, windows: Windows, thresholds: Thresholds, policy: Policy
    ) -> None:
        spans, self._thresholds = windows.on_axis(), thresholds
        self._bases = Bases.of(genome)
        self._found = search(
            self._bases,
            Spans.union(*spans),
            shortest_needed(thresholds, spans),
            thresholds.identity,
            wanted=None if policy == "group" else _between_splits(spans, windows.split),
            thorough=policy != "warn",
            cache=storage.parent(genome.index_path),
        )

    def links(self, windows: Windows) -> tuple[Ints, Ints]:
        """The pairs to keep in one split. An aligner that counts a gap once finds a higher
        identity than is measured here, so those that fall a little short are among them."""
        looser = replace(self._thresholds, identity=self._thresholds.identity - _GROUP_MARGIN)
        pairs = self.pairs(windows, looser)
        return pairs.one, pairs.other

    def crossing(self, windows: Windows) -> Pairs:
        """The pairs in different splits, longest first. `other` is the training side."""
        pairs = self.pairs(windows, self._thresholds)
        rank = windows.ranks()[windows.split]
        pairs = pairs.take(rank[pairs.one] != rank[pairs.other])
        pairs = pairs.turned(rank[pairs.one] < rank[pairs.other])
        return pairs.take(np.argsort(-pairs.shared, kind="stable"))

    def without_training_side(self, windows: Windows) -> Windows:
        while len((pairs := self.crossing(windows)).one):
            rank = windows.ranks()[windows.split[pairs.one]]
            lost = np.zeros(len(windows), bool)
            for level in np.unique(rank)[::-1]:
                lost[pairs.other[(rank == level) & ~lost[pairs.one]]] = True
            windows = windows.drop(lost, "near-copy")
        if empty := [name for name, count in windows.counts().items() if not count]:
            raise InputError(
                f"Dropping near-copies would leave {empty[0]} empty: each of its windows has one "
                "in another split. Use --homology warn, or other splits."
            )
        return windows

    def summary(self, windows: Windows, pairs: Pairs) -> NearCopies:
        (starts, ends), names, split = windows.on_axis(), windows.split_names, windows.split
        is_held_out = ~np.isin(names, windows.folds.get("train", ["train"]))[split]
        window, partner = np.append(pairs.one, pairs.other), np.append(pairs.other, pairs.one)
        window, partner = window[is_held_out[window]], partner[is_held_out[window]]
        window, other = np.divmod(np.unique(window * len(names) + split[partner]), len(names))
        counts = Counter(zip(split[window].tolist(), other.tolist(), strict=True))
        return NearCopies(
            length=self._thresholds.common_length(ends - starts),
            identity=self._thresholds.identity,
            held_out=int(is_held_out.sum()),
            windows=len(np.unique(window)),
            pairs=len(pairs.one),
            splits=[
                Copied(split=names[own], other=names[other], windows=count)
                for (own, other), count in sorted(counts.items())
            ],
            repeats=round(self._found.repeats, 4),
            limits=self._found.limits,
        )

    def pairs(self, windows: Windows, thresholds: Thresholds) -> Pairs:
        """Whatever their splits."""
        place = windows.on_axis(), windows.split, thresholds
        pairs = find_pairs(self._found, *place)
        if not (twins := find_twins(self._bases, self._found, *place)):
            return pairs
        pairs = Pairs(*map(np.concatenate, zip(pairs, *twins, strict=True)))
        _, firsts = np.unique(pairs.one * len(windows) + pairs.other, return_index=True)
        return pairs.take(np.sort(firsts))


def shortest_needed(thresholds: Thresholds, spans: Intervals) -> int:
    return max(int(thresholds.needed(spans[1] - spans[0]).min()), SHORTEST)


def meaning(length: int | None, identity: float) -> str:
    """What a near-copy is, in words."""
    least = f"at least {length:,} bp" if length else "half the shorter window, or 10,000 bp,"
    return f"{least} at about {100 * identity:g}% identity or more"


def table(windows: Windows, pairs: Pairs) -> Iterator[bytes]:
    """The content of homology.tsv."""
    yield tsv.line(*HEADER)
    contigs = windows.contigs

    def cells(which: Ints, copy_starts: Ints) -> list[str]:
        contig = windows.contig[which]
        names = {number: tsv.cell(contigs.names[number]) for number in np.unique(contig).tolist()}
        places = (windows.start[which], windows.end[which], copy_starts - contigs.offsets[contig])
        columns = (column.tolist() for column in (windows.split[which], contig, *places))
        return [
            f"{windows.split_names[split]}\t{names[number]}\t{start}\t{end}\t{max(copy, 0)}"
            for split, number, start, end, copy in zip(*columns, strict=True)
        ]

    for at in range(0, len(pairs.one), _BATCH):
        part = pairs.take(np.arange(at, min(at + _BATCH, len(pairs.one))))
        sides = cells(part.one, part.one_start), cells(part.other, part.other_start)
        figures = (column.tolist() for column in (part.reverse, part.shared, part.identity))
        yield "".join(
            f"{one}\t{other}\t{'-' if reverse else '+'}\t{shared}\t{identity:.3f}\n"
            for one, other, reverse, shared, identity in zip(*sides, *figures, strict=True)
        ).encode()


def _between_splits(spans: Intervals, split: Array) -> Wanted:
    def wanted(ours: Intervals, theirs: Intervals) -> Bools:
        here, there, both = np.zeros((3, len(ours[0])), np.int64)
        for number in np.unique(split) if len(here) else ():
            own = Spans.union(spans[0][split == number], spans[1][split == number])
            is_here, is_there = own.overlaps(*ours), own.overlaps(*theirs)
            here, there, both = here + is_here, there + is_there, both + (is_here & is_there)
        return np.asarray(here * there > both)

    return wanted
