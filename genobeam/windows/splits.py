"""Divides the genome into regions, and deals them to splits and folds.

Regions are cut on the grid of the windows, so a split's share is known in windows, not only in
bases, and is met even on a small genome. A window that would straddle a cut is dropped.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from genobeam.arrays import Array, Bools, Ints, breadth_first, connected, run_starts
from genobeam.errors import InputError, Notes, counted, quote, some, suggest
from genobeam.intervals import IntervalIndex, SplitOverlaps, expand
from genobeam.windows.windows import Windows, window_hashes

Wanted: TypeAlias = Mapping[str, float | list[int]]
"""Each split's share of all windows, or its contigs. The first takes what the others leave."""

TOLERANCE = 0.03
"""How far a split's share may be from the one that was asked for."""
_REGIONS_A_SPLIT = 20
_WINDOWS_A_LOST_ONE = 30
_ROUNDS = 12
_CORRECTION = 0.7
"""How much of its shortfall in one round is added to a split's quota for the next."""
_HALVINGS = 6
_FEW_WINDOWS, _MANY_CONTIGS = 16, 20
_WIDEST_LEVEL, _WIDEST_LEVEL_OF_TILES = 0.1, 0.4
"""A group is cut only if less of it than this lies at any one distance from its first window."""
_SMOOTHINGS = 8
_LOSS_WEIGHT = 0.25
"""How much a lost share of the windows counts, against the same error in a split's share."""
_STRADDLER, _NEAR_COPY = -1, -2
"""What stands for the split of a window that is dropped, by the reason."""


def assign(
    windows: Windows,
    wanted: Wanted,
    seed: int,
    given: bool,
    notes: Notes,
    links: tuple[Ints, Ints] | None = None,
) -> Windows:
    """Puts every window into a split.

    Args:
        windows: In any order.
        wanted: The splits to make.
        seed: Decides which regions go where.
        given: These are a user's rows, to be dropped only if the shares cannot be met otherwise.
        notes: Hears of shares that were missed.
        links: Pairs of windows to keep in one split, among the splits that are given by shares.
    """
    names = tuple(wanted)
    split = np.full(len(windows), -1, np.int16)
    shares = np.zeros(len(names))
    for number, choice in enumerate(wanted.values()):
        if isinstance(choice, list):
            split[np.isin(windows.contig, choice)] = number
        else:
            shares[number] = choice
    free, largest_group = np.flatnonzero(split < 0), 0
    if len(free):
        shares[0] = max(len(free) / len(windows) - shares[1:].sum(), 1 / len(windows))
        dealt = np.flatnonzero(shares)
        if links is not None and len(links[0]) and len(dealt) > 1:
            hashes = window_hashes(windows, f"split:{seed}")
            free, starts, ends = _sorted_along_axis(windows, free, hashes, shares[dealt])
            place = np.full(len(windows), -1)
            place[free] = np.arange(len(free))
            pairs = place[np.array(links, np.int64)]
            if (pairs >= 0).any():
                dealer = _LinkedDealer(starts, ends, hashes[free], shares[dealt], pairs)
                found, largest_group = dealer.deal(given), dealer.largest_group
                split[free], free = np.where(found < 0, found, dealt[found.clip(0)]), free[:0]
        for which, found in _deal_by_genome(windows, free, shares[dealt], seed, given):
            split[which] = np.where(found < 0, found, dealt[found.clip(0)])
    before = len(windows)
    windows = replace(windows, split=split, split_names=names)
    windows = windows.drop(windows.split == _NEAR_COPY, "near-copy")
    windows = windows.drop(windows.split == _STRADDLER, "split boundary")
    _check(windows, wanted, before, largest_group, notes)
    if given and (lost := int((split == _STRADDLER).sum())):
        notes.warn(
            "boundary-rows",
            f"Left out {counted(lost, 'row')} whose windows would share bases "
            "with another split. To keep every row, split by contig: --valid NAME --test NAME.",
        )
    return windows


def _deal_by_genome(
    windows: Windows, which: Ints, shares: Array, seed: int, given: bool
) -> Iterator[tuple[Ints, Ints]]:
    """Yields these windows a genome at a time, with a deal that gives the genome its shares.

    Each deal makes up for the rounding in those before it. Genomes that have too few windows for
    every split are dealt together.
    """
    if not len(which):
        return
    parts, groups = shares / shares.sum(), [which]
    if windows.contigs.genomes:
        genome = windows.contigs.genome_of.astype(np.int32)[windows.contig][which]
        genome[(np.bincount(genome) * parts.min() < 1)[genome]] = -1
        order = np.argsort(genome, kind="stable")
        groups = np.split(which[order], run_starts(genome[order])[1:])
        del genome, order
    owed, places = np.zeros(len(shares)), replace(windows, features={})
    for group in groups:
        own = places if len(group) == len(windows) else places.take(group)
        wanted = (shares + shares.sum() * owed.clip(-1, 1) / len(group)).clip(shares / 2)
        hashes = window_hashes(own, f"split:{seed}")
        order, starts, ends = _sorted_along_axis(own, np.arange(len(own)), hashes, wanted)
        found = _Dealer(starts, ends, hashes[order], wanted).deal(given)
        kept = np.bincount(found[found >= 0], minlength=len(shares))
        owed += parts * kept.sum() - kept
        yield group[order], found


def _sorted_along_axis(
    windows: Windows, which: Ints, hashes: Array, shares: Array
) -> tuple[Ints, Ints, Ints]:
    """Sorts these windows along an axis, and returns them with their starts and ends on it.

    Neighbours on the axis are dealt together, and a library may be sorted by what it measured. So
    many small contigs go in the order of their hashes, after the others.
    """
    starts, ends = windows.on_axis()
    which = which[np.lexsort((ends[which], starts[which]))]
    starts, ends = starts[which], ends[which]
    firsts = run_starts(windows.contig[which])
    counts = np.diff(firsts, append=len(which))
    is_small = counts <= max(_Dealer(starts, ends, hashes, shares).cut_size, _FEW_WINDOWS)
    if is_small.sum() <= _MANY_CONTIGS:
        return which, starts, ends
    order = np.argsort(hashes[which[firsts]] * is_small, kind="stable")
    contig = windows.contig[which[firsts[order]]]
    sizes = windows.contigs.lengths[contig] + 1
    owner, moved = expand(firsts[order], counts[order])
    shift = (np.cumsum(sizes) - sizes - windows.contigs.offsets[contig])[owner]
    return which[moved], starts[moved] + shift, ends[moved] + shift


class _Dealer:
    """Deals windows, which are sorted along the genome, to splits by their shares.

    A region is a run of neighbouring windows that are dealt together. A deal is a split's number
    for every window, which is negative for one that is dropped. A quota is the number of windows
    that a split is to be dealt.
    """

    def __init__(self, starts: Ints, ends: Ints, hashes: Array, shares: Array) -> None:
        self._starts, self._ends, self._hashes = starts, ends, hashes
        self._count = len(starts)
        self._shares = shares / shares.sum()
        self._smallest_first = np.argsort(self._shares, kind="stable")
        self._region_size = max(1, int(self._count * self._shares.min() / _REGIONS_A_SPLIT))

    def deal(self, given: bool) -> Ints:
        """Returns a deal. A user's `given` rows are all kept if the shares allow it."""
        if len(self._shares) == 1:
            return np.zeros(self._count, np.int64)
        if not given:
            return self._deal_cut()
        uncut = self._deal_uncut()
        if self._error(uncut) <= TOLERANCE:
            return uncut
        return min(uncut, self._deal_cut(), key=self._error)

    @cached_property
    def cut_size(self) -> int:
        """The number of windows in a region that loses few of them at its ends."""
        reached = np.searchsorted(self._starts, self._ends) - np.arange(self._count) - 1
        return max(self._region_size, int(_WINDOWS_A_LOST_ONE * np.mean(reached)))

    def _deal_uncut(self) -> Ints:
        """Keeps every run of overlapping windows whole, so that none is lost."""
        firsts = np.flatnonzero(~self._overlaps_earlier())
        firsts = firsts[run_starts(firsts // self._region_size)]
        sizes = np.diff(firsts, append=self._count)
        return np.repeat(self._deal_regions(firsts, sizes, self._shares * self._count), sizes)

    def _deal_cut(self) -> Ints:
        """Lines regions up in hash order, and cuts the line where the kept shares are right."""
        position = np.arange(self._count)
        line = np.argsort(self._hashes[position - position % self.cut_size], kind="stable")

        def by_quotas(quotas: Array) -> Ints:
            cuts = np.floor(np.cumsum(quotas[self._smallest_first])[:-1] + 0.5)
            split = np.empty(self._count, np.int64)
            split[line] = self._smallest_first[np.searchsorted(cuts, position, "right")]
            return split

        return self._best_round(by_quotas, is_final=lambda _, error: error < 0.001)

    def _deal_regions(self, firsts: Ints, sizes: Ints, quotas: Array) -> Ints:
        """Gives each region, largest first, to the emptiest split that it fits in."""
        quotas = np.maximum(quotas, 1)
        unfilled, split = quotas.copy(), np.zeros(len(firsts), np.int64)
        for done, region in enumerate(np.lexsort((self._hashes[firsts], -sizes)).tolist()):
            fits, is_empty = unfilled >= sizes[region], unfilled == quotas
            if len(firsts) - done <= is_empty.sum():  # no region can be spared
                need = unfilled * is_empty
            else:
                need = np.where(fits, unfilled / quotas, -1) if fits.any() else unfilled
            split[region] = np.argmax(need)
            unfilled[split[region]] -= sizes[region]
        return split

    def _best_round(
        self, by_quotas: Callable[[Array], Ints], is_final: Callable[[Ints, float], bool]
    ) -> Ints:
        """Deals up to `_ROUNDS` times, and returns the deal with the least error.

        Each round drops the windows that straddle two splits. The next one makes up for most of
        what each split lost, unless `is_final` accepts the deal and its error.
        """
        quotas, least = self._shares * self._count, np.inf
        for _ in range(_ROUNDS):
            split = by_quotas(np.maximum(quotas, 1))
            split[self._straddlers(split)] = _STRADDLER
            error = self._error(split)
            if error < least:
                best, least = split, error
            if is_final(split, error):
                break
            kept = self._kept(split)
            quotas = quotas + _CORRECTION * (self._shares * kept.sum() - kept)
        return best

    def _kept(self, split: Ints) -> Ints:
        return np.bincount(split[split >= 0], minlength=len(self._shares))

    def _error(self, split: Ints) -> float:
        """Returns a deal's largest error in a share. An empty split is worse than any."""
        kept = self._kept(split)
        return float(np.abs(kept / max(kept.sum(), 1) - self._shares).max() + (kept == 0).sum())

    def _straddlers(self, split: Ints) -> Bools:
        """Returns which windows share a base with a kept one of a smaller split."""
        ranks = np.argsort(self._smallest_first[::-1])
        ranks = np.append(ranks, [0, 0]).astype(np.int16)  # the last two, for dropped windows
        return SplitOverlaps(self._index, ranks[split]).giving_way() & (split >= 0)

    def _overlaps_earlier(self) -> Bools:
        return np.append(False, self._starts[1:] < self._index.reach[:-1])

    @cached_property
    def _index(self) -> IntervalIndex:
        return IntervalIndex((self._starts, self._ends), np.arange(self._count))


class _LinkedDealer(_Dealer):
    """Deals windows so that linked ones, which are near-copies, stay in one split.

    A group is a set of windows that links and overlaps join. Groups are dealt whole, unless one is
    too large for that and can be cut with little loss.
    """

    def __init__(self, starts: Ints, ends: Ints, hashes: Array, shares: Array, pairs: Ints) -> None:
        """In the two rows of `pairs`, -1 stands for a window on a contig held out by name."""
        super().__init__(starts, ends, hashes, shares)
        is_inner = (pairs >= 0).all(axis=0)
        self._links = pairs[:, is_inner]
        self._is_linked = np.zeros(self._count, bool)
        self._is_linked[self._links] = True
        partners = pairs[:, ~is_inner].max(axis=0)
        self._barred = partners[partners >= 0]
        """The copies of windows on named contigs. They can be in no split but the first."""
        self.largest_group = 0

    def deal(self, given: bool) -> Ints:
        """Tries ever finer groups until the shares are met, and returns the best deal."""
        tried = []
        for joins_previous, region_size in self._attempts(given):
            joined = np.flatnonzero(joins_previous)
            edges = np.append(self._links, [joined, joined - 1], axis=1)
            group = connected(self._count, *edges)
            self.largest_group = int(np.bincount(group)[group[self._is_linked]].max(initial=0))
            whole = self._deal_groups(group, region_size, line=np.zeros(0, np.int64))
            tried.append((self._cost(whole), whole))
            # Were a group of most windows kept whole, only oddities would be left to hold out.
            is_dominant = 2 * self.largest_group > self._count
            if (is_dominant or self._error(whole) > TOLERANCE) and self._is_linked[joined].all():
                for line in self._lines(group, edges):
                    cut = self._deal_groups(group, region_size, line)
                    tried.append((self._cost(cut) - is_dominant * TOLERANCE, cut))
            _, best = min(tried, key=lambda attempt: attempt[0])
            if self._error(best) <= TOLERANCE:
                break
        return best

    def _attempts(self, given: bool) -> Iterator[tuple[Bools, int]]:
        """Yields which windows stay with the one before them, and the size of a region.

        At first no run of a user's overlapping rows is cut. Then only linked runs stay whole, and
        the rest is cut into ever smaller regions.
        """
        overlaps = self._overlaps_earlier()
        if given or not overlaps.any():
            yield overlaps, self._region_size
        if overlaps.any():
            both_linked = overlaps & self._is_linked & np.roll(self._is_linked, 1)
            for halved in range(_HALVINGS):
                yield both_linked, max(self.cut_size >> halved, 1)

    def _cost(self, split: Ints) -> float:
        return self._error(split) + _LOSS_WEIGHT * float(np.mean(split < 0))

    def _deal_groups(self, group: Ints, region_size: int, line: Ints) -> Ints:
        """Cuts the windows of `line` by the shares, and deals the other groups whole."""
        rest = np.setdiff1d(np.arange(self._count), line, assume_unique=True)
        region, firsts = self._regions(group[rest], region_size)
        rank = np.argsort(self._smallest_first)
        # The largest split lies between the two smallest, so that it bears their boundaries.
        along = np.insert(self._smallest_first[:-1], 1, self._smallest_first[-1])

        def by_quotas(quotas: Array) -> Ints:
            split, shares = np.empty(self._count, np.int64), quotas / quotas.sum()
            cuts = np.rint(np.cumsum(shares[along])[:-1] * len(line))
            split[line] = along[np.searchsorted(cuts, np.arange(len(line)), "right")]
            dealt = self._deal_regions(firsts, np.bincount(region), shares * len(rest))
            split[rest] = dealt[region]
            ranks = rank[split[self._links]]
            split[self._links[ranks > ranks[::-1]]] = _NEAR_COPY  # the one in the larger split
            split[self._barred[split[self._barred] > 0]] = _NEAR_COPY
            return split

        return self._best_round(
            by_quotas, is_final=lambda split, error: error <= TOLERANCE / 3 or split.min() >= 0
        )

    def _regions(self, group: Ints, size: int) -> tuple[Ints, Ints]:
        """Returns the region of each of some windows, and the first window of each region.

        Small groups are bundled into regions of about `size`, and a larger group is one by itself.
        """
        firsts, member, sizes = np.unique(group, return_inverse=True, return_counts=True)
        small = sizes * (sizes <= size)
        bundle = np.where(small, (np.cumsum(small) - small) // size, self._count + firsts)
        _, leaders, region = np.unique(bundle, return_index=True, return_inverse=True)
        return region[member], firsts[leaders]

    def _lines(self, group: Ints, edges: Ints) -> Iterator[Ints]:
        """Yields orders of the windows of large, thin groups, in which linked ones are neighbours.

        The first line starts where the seed decides, and the second from the far end of that.
        """
        is_large = np.bincount(group)[group] > self._count * min(TOLERANCE, self._shares.min())
        members = np.flatnonzero(is_large & self._is_linked)
        members = members[np.argsort(self._hashes[members], kind="stable")]
        roots = members[np.sort(np.unique(group[members], return_index=True)[1])]
        edges = edges[:, is_large[edges[0]]]
        source, target = edges.ravel(), edges[::-1].ravel()
        degree = np.bincount(source, minlength=self._count).clip(1)
        for _ in range(2):
            line, distance = breadth_first(self._count, source, target, roots)
            roots = line[np.roll(distance == 0, -1)]  # the last window of each group
            is_thin = self._in_thin_group(group, line, distance)
            if is_thin.any():
                # Averaging over the links also puts the windows at one distance in order.
                place = np.bincount(line, distance, self._count)
                for _ in range(_SMOOTHINGS):
                    place = (place + np.bincount(source, place[target], self._count) / degree) / 2
                order = np.lexsort((place[line], np.cumsum(distance == 0)))
                yield line[order][is_thin]

    def _in_thin_group(self, group: Ints, line: Ints, distance: Ints) -> Bools:
        """Returns which windows of a line are in a group with few at any distance from its root.

        The tiles of several strains form such a group. A family of copies of one element does not.
        """
        firsts, levels = np.flatnonzero(distance == 0), run_starts(group[line], distance)
        sizes, widths = np.diff(firsts, append=len(line)), np.diff(levels, append=len(line))
        widest = np.maximum.reduceat(widths, np.searchsorted(levels, firsts))
        is_tile = np.append(
            (self._starts[1:] <= self._ends[:-1]) & (group[1:] == group[:-1]), False
        )
        are_tiles = 2 * np.add.reduceat(is_tile[line], firsts, dtype=np.int64) > sizes
        is_thin = widest < np.where(are_tiles, _WIDEST_LEVEL_OF_TILES, _WIDEST_LEVEL) * sizes
        return np.repeat(is_thin, sizes)


def _check(windows: Windows, wanted: Wanted, before: int, largest: int, notes: Notes) -> None:
    """Refuses an empty split, and warns of missed shares. `largest` is of the linked groups."""
    counts, grouped = windows.counts(), ""
    if largest > max(TOLERANCE * before, 1):
        grouped = (
            f"Near-copies join {largest:,} of {counted(before, 'window')} into one group, which "
            "cannot be divided as asked. Raise --homology-length or --homology-identity, or use "
            "--homology warn to allow near-copies in different splits."
        )
    for name, count in sorted(counts.items(), key=lambda item: item[0] == "train"):
        if not count:
            why = "" if isinstance(wanted[name], list) else grouped
            raise InputError(
                f"The split {name} would be empty. {why or _why_empty(name, wanted, before)}"
            )
    missed = [
        f"{name} has {counts[name] / len(windows):.1%} of the windows, not {share:.1%}"
        for name, share in wanted.items()
        if name != "train"
        and not isinstance(share, list)
        and abs(counts[name] / len(windows) - share) > TOLERANCE
    ]
    if missed:
        coarse = f"{counted(len(windows), 'window')} cannot be divided more finely."
        notes.warn("split-shares", f"{some(missed, 3)}. {grouped or coarse}")


def _why_empty(name: str, wanted: Wanted, count: int) -> str:
    if isinstance(wanted[name], list):
        return f"No window is left on the contigs of --{name}. Name others."
    if not any(isinstance(choice, list) for choice in wanted.values()):
        cause = f"{counted(count, 'window')} cannot fill {len(wanted)} splits that share no base."
    else:
        cause = "The contigs held out by name leave too few windows."
    fewer = "fewer --folds" if name.startswith("fold") else "--valid 0 --test 0"
    return f"{cause} Use {fewer}, or a shorter --length."


def split_order(name: str) -> tuple[int, str]:
    """Returns a key that sorts train, valid, test, then fold0, fold1 and so on."""
    usual = ("train", "valid", "test")
    return (usual.index(name), "") if name in usual else (len(usual) + len(name), name)


def hold_out(
    stored: Sequence[str], valid: Sequence[str], test: Sequence[str]
) -> dict[str, list[str]]:
    """Returns the stored splits that make up each of train, valid and test.

    Train has all that are not held out. A stored split that is itself called valid or test stays
    so, unless other splits take its name.
    """
    held = [*valid, *test]
    if unknown := [name for name in held if name not in stored]:
        raise InputError(
            f"There is no fold {quote(unknown[0])} to hold out.{suggest(unknown[0], stored)} "
            f"The splits are {some(stored, 12)}."
        )
    if twice := [name for name in held if held.count(name) > 1]:
        raise InputError(f"{twice[0]} is held out twice. Give each fold to valid or to test.")
    chosen = {"valid": list(valid), "test": list(test)}
    for name, parts in chosen.items():
        if name in stored and name not in held:
            if parts:
                raise InputError(
                    f"There is already a split called {name}, which would become part of train. "
                    f"Add it to those given for {name}."
                )
            parts.append(name)
    train = [name for name in stored if name not in chosen["valid"] + chosen["test"]]
    if not train:
        raise InputError("Every split is held out, which leaves nothing for train.")
    return {name: parts for name, parts in ({"train": train} | chosen).items() if parts}
