"""Divides the genome into regions and deals them to splits that share no base.

Regions are cut on the grid of the windows, so a split's share is known in windows, not only in
bases, and is met even on a small genome. A window that would straddle a cut is dropped.
"""

from dataclasses import replace

import numpy as np

from genobeam.core.arrays import Array, Bools, Ints
from genobeam.core.notes import Notes
from genobeam.core.spans import Spans
from genobeam.errors import InputError, counted, some
from genobeam.windows.groups import connected
from genobeam.windows.order import window_hashes
from genobeam.windows.windows import Windows

TOLERANCE = 0.03
_REGIONS_A_SPLIT = 20
_WINDOWS_A_LOST_ONE = 30
_ROUNDS = 12


def split_order(name: str) -> tuple[int, str]:
    """Sorts train, valid, test, then fold0, fold1 and so on."""
    usual = ("train", "valid", "test")
    return (usual.index(name), "") if name in usual else (len(usual) + len(name), name)


def assign(
    windows: Windows,
    wanted: dict[str, float | list[int]],
    seed: int,
    given: bool,
    notes: Notes,
    links: tuple[Ints, Ints] | None = None,
) -> Windows:
    """Puts every window into a split.

    Args:
        windows: In any order.
        wanted: Each split's share of all windows, or its contigs. The first split's share
            shrinks by what the contigs take.
        seed: Decides which regions go where.
        given: These are a user's rows, to be dropped only if the shares cannot be met otherwise.
        notes: Hears of shares that were missed.
        links: Pairs of windows to keep in one split. No split may then be given by its contigs.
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
        starts, ends = windows.on_axis()
        free = free[np.lexsort((ends[free], starts[free]))]
        hashes = window_hashes(windows, f"split:{seed}")[free]
        dealt = np.flatnonzero(shares)
        dealer = _Dealer(starts[free], ends[free], hashes, shares[dealt])
        if links is not None and len(links[0]):
            place = np.argsort(free)
            found, largest_group = dealer.deal_linked(place[links[0]], place[links[1]])
        else:
            found = dealer.deal(given)
        split[free] = np.where(found < 0, -1, dealt[found])
    before = len(windows)
    windows = replace(windows, split=split, split_names=names).drop(split < 0, "split boundary")
    if largest_group > 1:
        _check_groups(windows, shares, largest_group, before, notes)
    _check(windows, wanted, before, given, notes, tell_shares=largest_group <= 1)
    return windows


class _Dealer:
    """Deals windows, sorted along the genome, by shares. -1 marks one lost at a boundary."""

    def __init__(self, starts: Ints, ends: Ints, hashes: Array, shares: Array) -> None:
        self._starts, self._ends, self._hashes = starts, ends, hashes
        self._shares = shares / shares.sum()
        self._count = len(starts)
        self._region_size = max(1, int(self._count * self._shares.min() / _REGIONS_A_SPLIT))

    def deal(self, given: bool) -> Ints:
        if len(self._shares) == 1:
            return np.zeros(self._count, np.int64)
        uncut = self._deal_uncut() if given else None
        if uncut is not None and self._miss(uncut) <= TOLERANCE:
            return uncut
        cut = self._deal_cut()
        return cut if uncut is None or self._miss(cut) < self._miss(uncut) else uncut

    def _miss(self, split: Ints) -> float:
        """The largest error in a share. An empty split is worse than any."""
        counts = np.bincount(split[split >= 0], minlength=len(self._shares))
        return float(np.abs(counts / counts.sum() - self._shares).max() + (counts == 0).sum())

    def deal_linked(self, one: Ints, other: Ints) -> tuple[Ints, int]:
        """Keeps linked windows together. Also returns how many the largest group holds."""
        position, is_linked = np.arange(self._count), np.zeros(self._count, bool)
        is_linked[one] = is_linked[other] = True
        overlaps = ~self._is_apart()
        best = (np.inf, position, 0)
        # At first no run of overlapping windows is cut. If that misses the shares, only linked
        # runs stay whole, and the rest is cut into ever smaller regions.
        both_linked = overlaps & is_linked & np.roll(is_linked, 1)
        attempts = [(both_linked, max(self._cut_size() >> halved, 1)) for halved in range(6)]
        for joined, size in [(overlaps, self._region_size), *(attempts if overlaps.any() else [])]:
            after = np.flatnonzero(joined)
            group = connected(self._count, np.append(one, after), np.append(other, after - 1))
            largest = int(np.bincount(group)[group[is_linked]].max())
            is_alone = ~np.isin(group, group[is_linked])
            region = np.where(is_alone, self._count + group // size, group)
            _, firsts, region = np.unique(region, return_index=True, return_inverse=True)
            quotas = self._shares * self._count
            for _ in range(_ROUNDS):
                split = self._deal_whole(firsts, np.bincount(region), quotas)[region]
                split[self._straddlers(split, np.argsort(self._shares, kind="stable"))] = -1
                best = min(best, (self._miss(split), split, largest), key=lambda tried: tried[0])
                if best[0] <= TOLERANCE / 3 or split.min() >= 0:
                    break
                quotas = self._corrected(quotas, split)
            if best[0] <= TOLERANCE:
                break
        return best[1], best[2]

    def _is_apart(self) -> Bools:
        """The windows that share no base with any before them."""
        return np.append(True, self._starts[1:] >= np.maximum.accumulate(self._ends)[:-1])

    def _deal_uncut(self) -> Ints:
        """Keeps every run of overlapping windows whole, so that none is lost."""
        firsts = np.flatnonzero(self._is_apart())
        firsts = firsts[np.unique(firsts // self._region_size, return_index=True)[1]]
        sizes = np.diff(firsts, append=self._count)
        return np.repeat(self._deal_whole(firsts, sizes, self._shares * self._count), sizes)

    def _deal_whole(self, firsts: Ints, sizes: Ints, quotas: Array) -> Ints:
        """Gives each region, largest first, to the emptiest split that it fits in."""
        quotas = np.maximum(quotas, 1)
        room, split = quotas.copy(), np.zeros(len(firsts), np.int64)
        for region in np.lexsort((self._hashes[firsts], -sizes)).tolist():
            fits = room >= sizes[region]
            split[region] = np.argmax(np.where(fits, room / quotas, -1) if fits.any() else room)
            room[split[region]] -= sizes[region]
        return split

    def _cut_size(self) -> int:
        """Regions this long lose few of their windows at their ends."""
        reached = np.searchsorted(self._starts, self._ends) - np.arange(self._count) - 1
        return max(self._region_size, int(_WINDOWS_A_LOST_ONE * np.mean(reached)))

    def _corrected(self, quotas: Array, split: Ints) -> Array:
        """Quotas that make up for most of what each split lost at its boundaries."""
        kept = np.bincount(split[split >= 0], minlength=len(quotas))
        return np.asarray(quotas + 0.7 * (self._shares * kept.sum() - kept))

    def _deal_cut(self) -> Ints:
        """Lines regions up in hash order, and cuts the line where the kept shares are right."""
        position, size = np.arange(self._count), self._cut_size()
        line = np.argsort(self._hashes[position - position % size], kind="stable")
        smallest_first = np.argsort(self._shares, kind="stable")
        quotas = self._shares * self._count
        best = (np.inf, position)
        for _ in range(_ROUNDS):
            cuts = np.floor(np.cumsum(np.maximum(quotas[smallest_first], 1))[:-1] + 0.5)
            split = np.empty(self._count, np.int64)
            split[line] = smallest_first[np.searchsorted(cuts, position, "right")]
            split[self._straddlers(split, smallest_first)] = -1
            best = min(best, (self._miss(split), split), key=lambda attempt: attempt[0])
            if best[0] < 0.001:
                break
            quotas = self._corrected(quotas, split)
        return best[1]

    def _straddlers(self, split: Ints, priority: Ints) -> Bools:
        """The windows that share a base with a kept one of a split of higher priority."""
        lost, taken = np.zeros(self._count, bool), Spans.union()
        for number in priority:
            members = np.flatnonzero(split == number)
            starts, ends = self._starts[members], self._ends[members]
            lost[members] = clash = taken.overlaps(starts, ends)
            taken = Spans.union(
                np.append(taken.starts, starts[~clash]), np.append(taken.ends, ends[~clash])
            )
        return lost


def _check_groups(windows: Windows, shares: Array, largest: int, before: int, notes: Notes) -> None:
    why = (
        f"near-copies join {largest:,} of {counted(before, 'window')} into one group, which "
        "--homology group keeps in one split. Raise --homology-length or --homology-identity, "
        "or use --homology drop."
    )
    missed = []
    for (name, count), share in zip(windows.counts().items(), shares.tolist(), strict=True):
        if not count:
            raise InputError(f"The split {name} would be empty: {why}")
        if abs(count / len(windows) - share) > TOLERANCE:
            missed.append(f"{name} has {count / len(windows):.1%} of the windows, not {share:.1%}")
    if missed:
        notes.warn(f"{some(missed, 3)}: {why}")


def _check(
    windows: Windows,
    wanted: dict[str, float | list[int]],
    before: int,
    given: bool,
    notes: Notes,
    tell_shares: bool,
) -> None:
    counts = windows.counts()
    for name, count in sorted(counts.items(), key=lambda item: item[0] == "train"):
        if not count:
            raise InputError(f"The split {name} would be empty. {_why(name, wanted, before)}")
    for name, share in list(wanted.items())[1:]:
        got = counts[name] / len(windows)
        if tell_shares and not isinstance(share, list) and abs(got - share) > TOLERANCE:
            notes.warn(
                f"{name} has {got:.1%} of the windows, not {share:.1%}: "
                f"{counted(len(windows), 'window')} cannot be divided more finely."
            )
    if given and len(windows) < before:
        notes.warn(
            f"Left out {counted(before - len(windows), 'row')} whose windows would share bases "
            "with another split. To keep every row, split by contig: --valid NAME --test NAME."
        )


def _why(name: str, wanted: dict[str, float | list[int]], count: int) -> str:
    if isinstance(wanted[name], list):
        return f"No window is left on the contigs of --{name}. Name others."
    if not any(isinstance(choice, list) for choice in wanted.values()):
        cause = f"{counted(count, 'window')} cannot fill {len(wanted)} splits that share no base."
    else:
        cause = "The contigs held out by name leave too few windows."
    fewer = "fewer --folds" if name.startswith("fold") else "--valid 0 --test 0"
    return f"{cause} Use {fewer}, or a shorter --length."
