"""Deals windows to splits by their shares, in regions, and with near-copies together."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from genobeam.arrays import Array, Bools, Ints, connected, run_starts
from genobeam.intervals import IntervalIndex, Intervals, SplitOverlaps
from genobeam.windows.homology.pairs import Links

TOLERANCE = 0.03
"""How far a split's share may be from the one that was asked for."""
STRADDLER, NEAR_COPY = -1, -2
"""What stands for the split of a window that is dropped, by the reason."""
_REGIONS_A_SPLIT = 20
_WINDOWS_A_LOST_ONE = 30
_ROUNDS = 12
_CORRECTION = 0.7
"""How much of its shortfall in one round is added to a split's quota for the next."""
_HALVINGS = 6
_WIDEST_COLUMN = 0.4
"""A group is cut only if each of its columns has less of it than this."""
_LOSS_WEIGHT = 0.25
"""How much a lost share of the windows counts, against the same error in a split's share."""


class Dealer:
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
        return max(self._region_size, int(_WINDOWS_A_LOST_ONE * self._overlapped))

    @cached_property
    def _overlapped(self) -> float:
        """How many later windows share a base with a window, on average."""
        if not self._overlaps_earlier.any():
            return 0
        reached = np.searchsorted(self._starts, self._ends) - np.arange(self._count) - 1
        return float(np.mean(reached))

    def _deal_uncut(self) -> Ints:
        """Keeps every run of overlapping windows whole, so that none is lost."""
        firsts = np.flatnonzero(~self._overlaps_earlier)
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
            split[self._straddlers(split)] = STRADDLER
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
        if not self._overlaps_earlier.any():
            return np.zeros(self._count, bool)
        ranks = np.argsort(self._smallest_first[::-1])
        ranks = np.append(ranks, [0, 0]).astype(np.int16)  # the last two, for dropped windows
        return SplitOverlaps(self._index, ranks[split]).giving_way() & (split >= 0)

    @cached_property
    def _overlaps_earlier(self) -> Bools:
        return np.append(False, self._starts[1:] < np.maximum.accumulate(self._ends)[:-1])

    @cached_property
    def _index(self) -> IntervalIndex:
        return IntervalIndex((self._starts, self._ends), np.arange(self._count))


class LinkedDealer(Dealer):
    """Deals windows so that near-copies stay in one split.

    A group is a set of windows that links and overlaps join, and is named by its first window.
    Groups are dealt whole, except long and thin ones, such as the tiles of several strains. Those
    are cut between their columns, which lie in the order of the first strain that has each.
    """

    def __init__(
        self,
        places: Intervals,
        hashes: Array,
        shares: Array,
        links: Links,
        which: Array,
        genome: Array,
    ) -> None:
        """Takes the numbers that `links` has for these windows, and each one's genome."""
        super().__init__(*places, hashes, shares)
        if not self._overlaps_earlier.any():  # nothing more is asked of the places, so free them
            self._starts = self._ends = np.zeros(0, np.int64)
        place = np.full(len(links.group), -1, np.int32)
        place[which] = self._own = np.arange(self._count, dtype=np.int32)
        self._group, self._column = (self._firsts(sets[which]) for sets in links[:2])
        reaches = place[links.straddler], place[links.reached]
        self._reaches = [side[np.minimum(*reaches) >= 0] for side in reaches]
        del reaches
        self._is_linked = (np.bincount(links.group) > 1)[links.group][which]
        self._barred = [np.isin(sets[which], sets[place < 0]) for sets in links[:2]]
        """The copies of windows on contigs that are held out by name, by group and by column. They
        can be in no split but the first."""
        self._genome, self._is_many = genome, genome.min() < genome.max()
        self.largest_group = 0

    def deal(self, given: bool) -> Ints:
        """Tries ever finer groups until the shares are met, and returns the best deal."""
        best, least = self._group, np.inf
        for joins_previous, region_size in self._attempts(given):
            group, joined = self._group, self._own[joins_previous]
            if len(joined):
                group = connected(self._count, group[joined], group[joined - 1])[group]
            self.largest_group = int(self._sizes(group)[group[self._is_linked]].max(initial=0))
            is_cut = self._in_thin_group(group) & self._is_linked[joined].all()
            # Were most windows kept together, only oddities would be left to hold out.
            must_cut = self._is_many or 2 * is_cut.sum() > self._count
            for cuts in (must_cut, not must_cut) if is_cut.any() else (False,):
                deal = self._deal_groups(group, is_cut & cuts, region_size)
                cost = self._error(deal) + _LOSS_WEIGHT * np.mean(deal < 0)
                if (cost := cost - (cuts and must_cut) * TOLERANCE) < least:
                    best, least = deal, cost
                if self._error(best) <= TOLERANCE:
                    return best
        return best

    def _attempts(self, given: bool) -> Iterator[tuple[Bools, int]]:
        """Yields which windows stay with the one before them, and the size of a region.

        At first no run of a user's overlapping rows is cut. Then only linked runs stay whole, and
        the rest is cut into ever smaller regions.
        """
        overlaps = self._overlaps_earlier
        if given or not overlaps.any():
            yield overlaps, self._region_size
        if overlaps.any():
            both_linked = overlaps & self._is_linked & np.roll(self._is_linked, 1)
            for halved in range(_HALVINGS):
                yield both_linked, max(self.cut_size >> halved, 1)

    def _firsts(self, sets: Array) -> Array:
        """Returns the first window of each window's set."""
        firsts = np.full(sets.max() + 1, self._count, np.int32)
        np.minimum.at(firsts, sets, self._own)
        return np.asarray(firsts[sets])

    def _sizes(self, sets: Array) -> Array:
        """Returns the size of each set, at its first window, in less memory than np.bincount."""
        sizes = np.zeros(self._count, np.int32)
        np.add.at(sizes, sets, np.int32(1))
        return sizes

    def _is_large(self, sets: Array) -> Bools:
        """Says of each set whether it is too much of its genome to be dealt like one window."""
        most = np.bincount(self._genome) * min(TOLERANCE, self._shares.min())
        return np.asarray(self._sizes(sets) > most.clip(1).astype(np.int32)[self._genome])

    def _in_thin_group(self, group: Array) -> Bools:
        """Returns which windows are in a large group of many columns.

        The tiles of several strains form such a group. A family of copies of one element does not.
        """
        widest = np.zeros(self._count, np.int32)
        np.maximum.at(widest, group, self._sizes(self._column))
        is_thin = widest < np.float32(_WIDEST_COLUMN) * self._sizes(group).astype(np.float32)
        return np.asarray((is_thin & self._is_large(group))[group])

    def _deal_groups(self, group: Array, is_cut: Bools, region_size: int) -> Ints:
        """Deals the groups that are cut by their columns, and the others whole.

        Columns lie on a ring for each group, which is cut by the shares. With several genomes each
        has a ring, with all that it is the first to have, so that each gets its share.
        """
        unit, on_ring, ring = np.where(is_cut, self._column, group), is_cut, group
        if self._is_many:
            is_small = np.bincount(self._genome) * self._shares.min() < 1
            on_ring = is_cut | ~(self._is_large(group) & ~is_small[self._genome])[group]
            ring = self._genome
        along = self._along_rings(unit[on_ring], ring)
        region, firsts = self._regions(unit[~on_ring], region_size)
        del unit
        sizes, (straddler, reached) = np.bincount(region), self._reaches
        is_barred = np.where(is_cut, *self._barred[::-1])

        def by_quotas(quotas: Array) -> Array:
            split, shares = np.empty(self._count, np.int16), quotas / quotas.sum()
            split[~on_ring] = self._deal_regions(firsts, sizes, shares * len(region))[region]
            # The rings make up for what the whole groups miss.
            left = (quotas - np.bincount(split[~on_ring], minlength=len(shares))).clip(1e-9)
            cuts = np.cumsum(left[self._smallest_first] / left.sum())[:-1].astype(np.float32)
            passed = np.zeros(len(along), np.int16)
            for cut in cuts:
                passed += along > cut
            split[on_ring] = self._smallest_first.astype(np.int16)[passed]
            split[straddler[split[straddler] != split[reached]]] = NEAR_COPY
            split[is_barred & (split > 0)] = NEAR_COPY
            return split

        return self._best_round(
            by_quotas, is_final=lambda split, error: error <= TOLERANCE / 3 or split.min() >= 0
        )

    def _along_rings(self, unit: Array, ring: Array) -> Array:
        """Returns how far round its ring each window's unit lies, from 0 to 1.

        A ring has runs of neighbouring units in the order of their hashes, and starts by a hash.
        """
        sizes, along = self._sizes(unit), np.zeros(self._count, np.float32)
        units = np.flatnonzero(sizes)
        units = units[np.argsort(ring[units], kind="stable")]
        shortest = int(_WINDOWS_A_LOST_ONE * (self._overlapped + 1))
        for own in np.split(units, run_starts(ring[units]))[1:]:
            run = max(int(len(own) * self._shares.min() / _REGIONS_A_SPLIT), shortest)
            hashes = self._hashes[own[::run]]
            own = own[np.argsort(hashes.repeat(run)[: len(own)], kind="stable")]
            middles = (np.cumsum(sizes[own]) - sizes[own] / 2) / sizes[own].sum()
            along[own] = (middles + hashes[0] % 1024 / 1024) % 1
        return np.asarray(along[unit])

    def _regions(self, group: Array, size: int) -> tuple[Ints, Ints]:
        """Returns the region of each of some windows, and the first window of each region.

        Small groups are bundled into regions of about `size`, and a larger group is one by itself.
        """
        sizes = np.bincount(group)
        firsts, numbers = np.flatnonzero(sizes), np.zeros(len(sizes), np.int64)
        small = sizes[firsts] * (sizes[firsts] <= size)
        bundle = np.where(small, (np.cumsum(small) - small) // size, self._count + firsts)
        _, leaders, numbers[firsts] = np.unique(bundle, return_index=True, return_inverse=True)
        return numbers[group], firsts[leaders]
