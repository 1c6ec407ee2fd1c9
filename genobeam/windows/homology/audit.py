"""Applies --homology: finds the near-copies between splits, and says or removes what it found."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np
from pydantic import BaseModel

from genobeam import tsv
from genobeam.arrays import TEXT, Array, Bools, Columns, Ints
from genobeam.errors import InputError, counted
from genobeam.inputs.genome import Genome
from genobeam.intervals import Intervals, Spans, select
from genobeam.windows.homology.pairs import Pairs, find_identical_windows, find_pairs
from genobeam.windows.homology.search import Found, Thresholds, searches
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
    limits: list[str]
    """How the search was cut short, in which case the counts may be too low."""

    @property
    def meaning(self) -> str:
        """What a near-copy is, in words."""
        return meaning(self.length, self.identity)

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

    def __init__(
        self, genome: Genome, windows: Windows, thresholds: Thresholds, policy: Policy
    ) -> None:
        self._genome, self._thresholds = genome, thresholds
        self._searches = list(searches(genome, _places(windows), thresholds))
        self._found: list[Found] = []
        self._searched: list[Spans] | None = None
        """The splits that `_found` is for."""
        for search in self._searches:
            if search.limit and policy != "warn":
                raise InputError(
                    "The windows cover too much sequence to search it for near-copies of "
                    f"{meaning(search.length, thresholds.identity)}. Raise --homology-length or "
                    "--homology-identity, or use --homology warn to keep any that there are."
                )

    def links(self, windows: Windows) -> tuple[Ints, Ints]:
        """Returns pairs of windows that join each family of near-copies into one group.

        An aligner that counts a gap once finds a higher identity than is measured here, so pairs
        that fall a little short are among them.
        """
        self._found = [search.run([(search.covered, search.covered)]) for search in self._searches]
        self._searched = None
        looser = replace(self._thresholds, identity=self._thresholds.identity - _GROUP_MARGIN)
        pairs = self._pairs(_places(windows), np.zeros(len(windows), int), looser, True)
        return pairs.one, pairs.other

    def pairs(self, windows: Windows, thresholds: Thresholds, straddling: bool = False) -> Pairs:
        """Pairs each window with at least one in every other split where it has a near-copy.

        Some pairs within a split are among them.
        """
        self._search_between(_by_split(windows))
        pairs = self._pairs(_places(windows), windows.split, thresholds, straddling)
        if (shift := windows.features.get(SHIFT)) is None:
            return pairs
        return pairs._replace(
            one_start=pairs.one_start - shift[pairs.one],
            other_start=pairs.other_start - shift[pairs.other],
        )

    def crossing(self, windows: Windows, straddling: bool = False) -> Pairs:
        """Returns the pairs in different splits, longest first, with the training side `other`."""
        pairs = self.pairs(windows, self._thresholds, straddling)
        rank = windows.ranks()[windows.split]
        pairs = pairs.take(rank[pairs.one] != rank[pairs.other])
        pairs = pairs.turned(rank[pairs.one] < rank[pairs.other])
        return pairs.take(np.argsort(-pairs.shared, kind="stable"))

    def without_training_side(self, windows: Windows, dealt: bool = False) -> Windows:
        """Drops one window of every pair across splits.

        Args:
            windows: In their splits.
            dealt: genobeam made every split. Windows that straddle a long copy then go too, and
                the held-out side goes where that costs far fewer windows, and little of itself.
        """
        ranks = windows.ranks()
        while len((pairs := self.crossing(windows, dealt)).one):
            rank = ranks[windows.split[pairs.one]]
            if dealt:
                pairs = pairs.turned(
                    _is_cheaper_to_drop_held_out(pairs, ranks[windows.split], len(ranks))
                )
            # A window is spared if its near-copy goes, unless that one may stand for others.
            lost = np.zeros(len(windows), bool)
            for level in np.unique(rank)[::-1]:
                is_spared = lost[pairs.one] & self._is_exhaustive
                lost[pairs.other[(rank == level) & ~is_spared]] = True
            windows = windows.drop(lost, "near-copy")
            if self._searched and len(set(ranks)) == len(ranks):  # no pair is left to stand for
                self._searched = _by_split(windows)
            if empty := [name for name, count in windows.counts().items() if not count]:
                raise InputError(
                    f"Dropping near-copies would leave {empty[0]} empty: each of its windows has "
                    "one in another split. Choose other splits, raise --homology-length or "
                    "--homology-identity, or use --homology warn to keep the near-copies."
                )
        return windows

    def without_juniors(self, windows: Windows, seniority: Array) -> Windows:
        """Drops each window that has a near-copy of higher seniority in another split."""
        # Each seniority is searched as a split of its own, or a junior could stand for a senior.
        kinds = windows.split.astype(np.int64) << 32 | seniority.astype(np.int64)
        apart = replace(windows, split=np.unique(kinds, return_inverse=True)[1])
        pairs, rank = self.pairs(apart, self._thresholds), windows.ranks()[windows.split]
        pairs = pairs.turned(seniority[pairs.one] < seniority[pairs.other])
        is_junior = seniority[pairs.other] < seniority[pairs.one]
        lost = np.zeros(len(windows), bool)
        lost[pairs.other[is_junior & (rank[pairs.one] != rank[pairs.other])]] = True
        return windows.drop(lost, "near-copy")

    def summary(self, windows: Windows, pairs: Pairs) -> NearCopies:
        """Returns the counts of these pairs, for the manifest."""
        (starts, ends), names, split = windows.on_axis(), windows.split_names, windows.split
        is_held_out = ~windows.training_splits()[split]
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
                NearCopyCount(split=names[own], other=names[other], windows=count)
                for (own, other), count in sorted(counts.items())
            ],
            repeats=round(max((found.repeats for found in self._found), default=0), 4),
            limits=[search.limit for search in self._searches if search.limit],
        )

    @property
    def _is_exhaustive(self) -> bool:
        return bool(self._found) and all(found.is_exhaustive for found in self._found)

    def _search_between(self, splits: list[Spans]) -> None:
        """Searches for each split's copies in the others, unless the last search found them.

        A typical copy stands for its family, so if windows have gone since, others must be found.
        """
        before = self._searched
        if before is None and self._is_exhaustive:
            return
        is_within = before and len(before) == len(splits) and _holds(before, splits)
        if before and is_within and (self._is_exhaustive or _holds(splits, before)):
            return
        others = [Spans.joined(splits[:n] + splits[n + 1 :]) for n in range(len(splits))]
        self._searched, tasks = splits, list(zip(others, splits, strict=True))
        self._found = [search.run(tasks) for search in self._searches]

    def _pairs(
        self, spans: Intervals, split: Array, thresholds: Thresholds, straddling: bool
    ) -> Pairs:
        parts = find_identical_windows(self._genome, spans, split, thresholds)
        for found in self._found:
            parts += find_pairs(found, spans, split, thresholds, straddling)
        return Pairs.joined(parts)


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


def _is_cheaper_to_drop_held_out(pairs: Pairs, rank: Ints, splits: int) -> Bools:
    """Returns the pairs between two splits of which the held-out one would lose far fewer windows.

    `rank` is that of each window's split. The held-out split must also lose little of itself.
    """
    both = rank[pairs.one] * splits + rank[pairs.other]
    held, trained = (np.bincount(np.unique(both << 32 | side) >> 32) for side in pairs[:2])
    sizes = np.bincount(rank)[np.arange(len(held)) // splits]
    return np.asarray((_FAR_FEWER * held < np.minimum(trained, sizes / 2))[both])


def _places(windows: Windows) -> Intervals:
    (starts, ends), shift = windows.on_axis(), windows.features.get(SHIFT, 0)
    return starts + shift, ends + shift


def _by_split(windows: Windows) -> list[Spans]:
    spans = _places(windows)
    return [
        Spans.union(*select(spans, windows.split == number)) for number in np.unique(windows.split)
    ]


def _holds(wholes: list[Spans], parts: list[Spans]) -> bool:
    """Returns whether each of `wholes` contains its part."""
    return not any(map(Spans.without, parts, wholes))
