"""Applies --homology: finds the near-copies between splits, and says or removes what it found."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, Literal, TypeAlias

import numpy as np
from pydantic import BaseModel

from genobeam import tsv
from genobeam.arrays import TEXT, Array, Bools, Columns, connected, distinct
from genobeam.errors import InputError, counted
from genobeam.inputs.genome import Genome
from genobeam.intervals import Intervals, Spans, select
from genobeam.windows.homology.identical import short_copies
from genobeam.windows.homology.pairs import Links, Pairs, WindowIndex
from genobeam.windows.homology.search import (
    PIECE,
    Matches,
    Search,
    Thresholds,
    searches,
)
from genobeam.windows.windows import Windows, formatted_rows

Policy: TypeAlias = Literal["warn", "group", "drop", "error", "off"]

TABLE = "homology.tsv"
_SIDE = {"split": TEXT, "chrom": TEXT, "start": np.int64, "end": np.int64, "copy_start": np.int64}
_COLUMNS: dict[str, Any] = {
    **_SIDE,
    **{f"other_{name}": kind for name, kind in _SIDE.items()},
    "strand": TEXT,
    "shared_length": np.int64,
    "identity": float,
}
_GROUP_MARGIN = 0.05
_FAR_FEWER = 3
_MOST_HELD_OUT, _MOST_TRAINED = 0.15, 0.5
"""The share of a window that its pieces on the other side may add up to."""
_LONGEST_SUMMED = 1 << 15
_SAMPLED_BASES = 1 << 25


class NearCopyCount(BaseModel):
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
    splits: list[NearCopyCount]
    repeats: float
    """The share of the sequence with so many copies that it was compared only with typical ones."""
    limits: list[str] = []
    """How an earlier release's search was cut short, in which case the counts may be too low."""
    found_in_train: float | None = None
    """An estimate of the share of held-out bases that have a copy in train, of `PIECE` bases or as
    long as a near-copy."""
    has_train: bool = True
    """If not, every split is a fold, and the estimate is of copies in another fold."""

    @property
    def meaning(self) -> str:
        """What a near-copy is, in words."""
        return meaning(self.length, self.identity)

    @property
    def estimate(self) -> str | None:
        """`found_in_train` in words."""
        if self.found_in_train is None:
            return None
        where = "in train" if self.has_train else "in another fold"
        return f"about {self.found_in_train:.1%} of the held-out bases are found {where}"

    @property
    def warning(self) -> str:
        """The warning for a dataset that keeps its near-copies."""
        return (
            f"Near-copies: {self.finding} ({self.meaning}). Scores on them may be too high. "
            f"The dataset's {TABLE} lists the pairs."
        )

    @property
    def finding(self) -> str:
        """How many held-out windows have a near-copy, in words."""
        count = (
            f"at least {self.windows:,}" if self.limits and self.windows else f"{self.windows:,}"
        )
        return (
            f"{count} of {counted(self.held_out, 'held-out window')} "
            f"{'has' if self.windows == 1 else 'have'} a near-copy in another split"
        )


SHIFT = "shift of the letters"


class Audit:
    """A search for near-copies among some windows.

    Its methods take any of those windows, in whatever splits they are by then. If the windows have
    the feature `SHIFT`, each one's letters lie that far along the genome from its own place.
    """

    def __init__(self, genome: Genome, windows: Windows, thresholds: Thresholds) -> None:
        self._genome, self._thresholds = genome, thresholds
        self._searches = list(searches(genome, _places(windows), thresholds))
        self._matches = Matches.joined([])
        """All that has been found between splits."""

    def links(self, windows: Windows) -> Links:
        """Returns what joins each family of near-copies into one group.

        An aligner may find a higher identity than is measured here, so pairs that fall a little
        short are joined too.
        """
        places, identity = _places(windows), self._thresholds.identity - _GROUP_MARGIN
        index, looser = (
            WindowIndex(places, None, self._thresholds),
            Thresholds(self._thresholds.length, identity),
        )
        short = index.rows(short_copies(self._genome, places, np.zeros(len(windows), bool), looser))
        del places
        runs = (s.run(s.covered, s.covered, identity, False, index.rows) for s in self._searches)
        return index.links(chain([short], chain.from_iterable(runs)))

    def pairs(self, windows: Windows, sides: Array | None = None) -> Pairs:
        """Pairs each window with at least one in every other split where it has a near-copy.

        The longest come first. `sides` has a number for each split, where those that differ are
        known to share nothing.
        """
        sides = np.zeros(len(windows.split_names)) if sides is None else sides
        if len(set(sides)) == len(sides):
            return Pairs.none()
        splits, numbers = _by_split(windows, windows.split), np.arange(len(sides))
        others = (np.flatnonzero((sides == sides[n]) & (numbers != n)) for n in numbers)
        self._search(
            self._searches, (Spans.joined(splits[n] for n in each) for each in others), splits
        )
        pairs = self._pairs(windows, windows.split)
        return pairs.take(np.argsort(-pairs.shared, kind="stable"))

    def without_training_side(self, windows: Windows, dealt: bool = False) -> Windows:
        """Drops one window of every pair across splits of different ranks.

        Args:
            windows: In their splits.
            dealt: genobeam made every split. Windows that straddle a long copy then go too, and
                the held-out side goes where that costs far fewer windows, and little of itself.
        """
        rank, searched = windows.ranks().astype(np.int16)[windows.split], len(self._matches.whole)
        levels = _by_split(windows, rank)
        asked = Spans.joined(levels)
        self._search(self._searches, levels, (Spans.joined(levels[:n]) for n in range(len(levels))))
        # Every copy of what that found is sought next. Where no search has linked the windows,
        # every copy of the rest is too, as a second chance.
        found = Spans.union(*(edge[searched:] for edge in self._matches[:2])) if dealt else asked
        narrow = [each.narrowed(found) if dealt else each for each in self._searches if found]
        while asked:
            above = (_common(Spans.joined(levels[n + 1 :]), found) for n in range(len(levels)))
            self._search(narrow, (_common(level, asked) for level in levels), above)
            pairs = self._pairs(windows, rank, straddling=dealt)
            pairs = pairs.turned(rank[pairs.one] < rank[pairs.other])
            is_turned = dealt & _is_cheaper_to_drop_held_out(pairs, rank)
            pairs, lost = pairs.turned(is_turned), np.zeros(len(windows), bool)
            lost[pairs.other] = True
            # A held-out window that goes may have stood for others of its family.
            spared = pairs.one[~lost[pairs.one] & is_turned.any()]
            asked = Spans.union(*select(_places(windows), spared))
            windows, rank = _without(windows, lost), rank[~lost]
            levels = _by_split(windows, rank) if asked else []
        return windows

    def without_patchworks(self, windows: Windows, dealt: bool) -> Windows:
        """Drops the windows whose pieces on the other side add up to too much of them.

        These are held-out windows if genobeam made every split, and otherwise training ones.
        """
        lengths, is_training = _lengths(windows), windows.training_splits()[windows.split]
        least = ((_MOST_HELD_OUT if dealt else _MOST_TRAINED) * lengths).astype(np.int32)
        least = least.clip(self._thresholds.length or PIECE)
        # In a longer window, that much in pieces is far more than makes a near-copy.
        is_asked = (is_training != dealt) & (least < lengths) & (lengths <= _LONGEST_SUMMED)
        if not is_asked.any() or not (dealt or is_training.any()):
            return windows
        lost = np.zeros(len(windows), bool)
        lost[is_asked] = self._copied(windows, is_asked) >= least[is_asked]
        return _without(windows, lost)

    def without_juniors(self, windows: Windows, seniority: Array) -> Windows:
        """Drops each window that has a near-copy of higher seniority in another split."""
        # Each seniority is searched as a split of its own, or a junior could stand for a senior.
        kinds = windows.split.astype(np.int64) << 32 | seniority.astype(np.int64)
        kinds, split = np.unique(kinds, return_inverse=True)
        apart = replace(windows, split=split, split_names=tuple(map(str, kinds)))
        pairs, rank = self.pairs(apart), windows.ranks()[windows.split]
        pairs = pairs.turned(seniority[pairs.one] < seniority[pairs.other])
        is_junior = seniority[pairs.other] < seniority[pairs.one]
        lost = np.zeros(len(windows), bool)
        lost[pairs.other[is_junior & (rank[pairs.one] != rank[pairs.other])]] = True
        return windows.drop(lost, "near-copy")

    def summary(self, windows: Windows, pairs: Pairs) -> NearCopies:
        """Returns the counts of these pairs, for the manifest."""
        names, split = windows.split_names, windows.split
        is_held_out = ~windows.training_splits()[split]
        window, partner = np.append(pairs.one, pairs.other), np.append(pairs.other, pairs.one)
        window, partner = window[is_held_out[window]], partner[is_held_out[window]]
        window, other = np.divmod(distinct(window * len(names) + split[partner]), len(names))
        counts = Counter(zip(split[window].tolist(), other.tolist(), strict=True))
        lengths, is_sampled = _lengths(windows), np.zeros(len(windows), bool)
        step = int(lengths[is_held_out].sum()) // _SAMPLED_BASES + 1
        is_sampled[np.flatnonzero(is_held_out)[::step]] = True
        share = self._copied(windows, is_sampled).sum() / max(lengths[is_sampled].sum(), 1)
        return NearCopies(
            length=self._thresholds.common_length(lengths),
            identity=self._thresholds.identity,
            held_out=int(is_held_out.sum()),
            windows=len(distinct(window)),
            pairs=len(pairs.one),
            splits=[
                NearCopyCount(split=names[own], other=names[other], windows=count)
                for (own, other), count in sorted(counts.items())
            ],
            repeats=round(max((each.sketch.repeats for each in self._searches), default=0), 4),
            has_train=not is_held_out.all(),
            found_in_train=round(float(share), 4),
        )

    def _copied(self, windows: Windows, which: Bools) -> Array:
        """Returns how many bases of each of some windows the other side has, or has a copy of.

        The sides are train and the held-out splits. Without a train, each fold is a side.
        """
        places, is_training = _places(windows), windows.training_splits()[windows.split]
        side = is_training.view(np.int8) if is_training.any() else windows.split
        known = [self._matches, short_copies(self._genome, places, side, self._thresholds)]
        longer = [search for search in self._searches if search.length > PIECE]
        copied = np.zeros(len(windows), np.int32)
        for number in np.flatnonzero(np.bincount(side[which])):
            own = select(places, asked := which & (side == number))
            task = Spans.union(*own), Spans.union(*select(places, side != number))
            pieces = [search.matches([task], pieces=True) for search in longer]
            found = Matches.joined([*known, *pieces]).copies_of(task[1])
            copied[asked] = Spans.joined([task[1], found]).covered(*own)
        return copied[which]

    def _search(
        self, among: list[Search], queries: Iterable[Spans], targets: Iterable[Spans]
    ) -> None:
        """Searches for each of the queries in its targets, and keeps the matches."""
        tasks = [task for task in zip(queries, targets, strict=True) if all(task)]
        found = (search.matches(tasks) for search in among)
        self._matches = Matches.joined([self._matches, *found])

    def _pairs(self, windows: Windows, side: Array, straddling: bool = False) -> Pairs:
        """Returns the pairs of windows on different sides, by the matches found so far."""
        places = _places(windows)
        short = short_copies(self._genome, places, side, self._thresholds)
        matches = Matches.joined([self._matches, short])
        if not len(near := np.flatnonzero(matches.may_touch(places))):
            return Pairs.none()
        pairs = WindowIndex(select(places, near), side[near], self._thresholds).pairs(
            matches, straddling
        )
        pairs = pairs._replace(one=near[pairs.one], other=near[pairs.other])
        if (shift := windows.features.get(SHIFT)) is None:
            return pairs
        return pairs._replace(
            one_start=pairs.one_start - shift[pairs.one],
            other_start=pairs.other_start - shift[pairs.other],
        )


def meaning(length: int | None, identity: float) -> str:
    """Returns what a near-copy is, in words."""
    least = f"at least {length:,} bp" if length else "half the shorter window, or 10,000 bp,"
    return f"{least} at about {100 * identity:g}% identity or more"


def pair_table(windows: Windows, pairs: Pairs) -> Columns:
    """Returns the pairs with the columns of homology.tsv, as a dataset's plan keeps them."""
    contigs, table = windows.contigs, {}
    for prefix, which, copy_start in (
        ("", pairs.one, pairs.one_start),
        ("other_", pairs.other, pairs.other_start),
    ):
        contig = windows.contig[which]
        table[prefix + "split"] = np.array(windows.split_names, TEXT)[windows.split[which]]
        table[prefix + "chrom"] = np.array(contigs.names, TEXT)[contig]
        table[prefix + "start"], table[prefix + "end"] = windows.start[which], windows.end[which]
        table[prefix + "copy_start"] = np.maximum(copy_start - contigs.offsets[contig], 0)
    strand = np.array(["+", "-"], TEXT)[pairs.reverse.astype(int)]
    return table | {"strand": strand, "shared_length": pairs.shared, "identity": pairs.identity}


def table_text(table: Columns) -> Iterator[bytes]:
    """Yields the content of homology.tsv, from the columns of `pair_table`."""
    yield tsv.line(*_COLUMNS)
    line = "%s\t" * (len(_COLUMNS) - 1) + "%.3f\n"
    yield from formatted_rows(line, {name: table[name] for name in _COLUMNS})


def read_table(content: bytes, contig_names: Iterable[str]) -> Columns:
    """Parses the content of a homology.tsv into the columns of `pair_table`."""
    cells, table = content.decode().replace("\n", "\t").split("\t")[len(_COLUMNS) : -1], {}
    unescaped = {tsv.cell(name): name for name in contig_names}
    for at, (name, kind) in enumerate(_COLUMNS.items()):
        column = cells[at :: len(_COLUMNS)]
        if name.endswith("chrom"):
            column = [unescaped.get(cell, cell) for cell in column]
        table[name] = np.array(column, kind)
    return table


def _is_cheaper_to_drop_held_out(pairs: Pairs, rank: Array) -> Bools:
    """Returns the pairs in families of which the held-out side has far fewer windows.

    `rank` is that of each window's split. A held-out split must also lose little of itself.
    """
    family = connected(len(rank), pairs.one, pairs.other)
    held, trained = (np.bincount(family[distinct(side)], minlength=len(rank)) for side in pairs[:2])
    is_cheaper = (_FAR_FEWER * held < trained)[family[pairs.one]]
    sizes = np.bincount(rank)
    losses = np.bincount(rank[distinct(pairs.one[is_cheaper])], minlength=len(sizes))
    return np.asarray(is_cheaper & (2 * _FAR_FEWER * losses < sizes)[rank[pairs.one]])


def _common(one: Spans, other: Spans) -> Spans:
    own, theirs = other.overlap_pairs(one.starts, one.ends)
    starts = np.maximum(one.starts[own], other.starts[theirs])
    return Spans(starts, np.minimum(one.ends[own], other.ends[theirs]))


def _places(windows: Windows) -> Intervals:
    (starts, ends), shift = windows.elements(), windows.features.get(SHIFT)
    return (starts, ends) if shift is None else (starts + shift, ends + shift)


def _lengths(windows: Windows) -> Array:
    starts, ends = _places(windows)
    return (ends - starts).astype(np.int32)


def _by_split(windows: Windows, split: Array) -> list[Spans]:
    places = _places(windows)
    return [Spans.union(*select(places, split == n)) for n in range(len(windows.split_names))]


def _without(windows: Windows, lost: Bools) -> Windows:
    """Drops some windows as near-copies, unless that leaves a split empty."""
    windows = windows.drop(lost, "near-copy")
    if lost.any() and (empty := [name for name, count in windows.counts().items() if not count]):
        raise InputError(
            f"Dropping near-copies would leave {empty[0]} empty: each of its windows has "
            "one in another split. Choose other splits, raise --homology-length or "
            "--homology-identity, or use --homology warn to keep the near-copies."
        )
    return windows
