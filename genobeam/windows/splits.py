"""Divides the genome into regions, and deals them to splits and folds.

Regions are cut on the grid of the windows, so a split's share is known in windows, not only in
bases, and is met even on a small genome. A window that would straddle a cut is dropped.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from genobeam.arrays import Array, Ints, run_starts
from genobeam.errors import InputError, Notes, counted, quote, some, suggest
from genobeam.intervals import expand
from genobeam.windows.dealing import NEAR_COPY, STRADDLER, TOLERANCE, Dealer, LinkedDealer
from genobeam.windows.homology.pairs import Links
from genobeam.windows.windows import Windows, window_hashes

Wanted: TypeAlias = Mapping[str, float | list[int]]
"""Each split's share of all windows, or its contigs. The first takes what the others leave."""

_FEW_WINDOWS, _MANY_CONTIGS = 16, 20


def assign(
    windows: Windows,
    wanted: Wanted,
    seed: int,
    given: bool,
    notes: Notes,
    links: Links | None = None,
) -> Windows:
    """Puts every window into a split.

    Args:
        windows: In any order.
        wanted: The splits to make.
        seed: Decides which regions go where.
        given: These are a user's rows, to be dropped only if the shares cannot be met otherwise.
        notes: Hears of shares that were missed.
        links: The windows to keep in one split, among the splits that are given by shares.
    """
    names = tuple(wanted)
    split = np.full(len(windows), -1, np.int16)
    shares = np.zeros(len(names))
    for number, choice in enumerate(wanted.values()):
        if isinstance(choice, list):
            split[np.isin(windows.contig, choice)] = number
        else:
            shares[number] = choice
    free, largest_group = np.flatnonzero(split < 0).astype(np.int32), 0
    if len(free):
        shares[0] = max(len(free) / len(windows) - shares[1:].sum(), 1 / len(windows))
        dealt = np.flatnonzero(shares).astype(np.int16)
        if links is not None and len(dealt) > 1 and (np.bincount(links.group) > 1).any():
            dealer, free = _linked_dealer(windows, free, shares[dealt], seed, links)
            found, largest_group = dealer.deal(given), dealer.largest_group
            del dealer
            split[free], free = np.where(found < 0, found, dealt[found.clip(0)]), free[:0]
        for which, found in _deal_by_genome(windows, free, shares[dealt], seed, given):
            split[which] = np.where(found < 0, found, dealt[found.clip(0)])
    before = len(windows)
    windows = replace(windows, split=split, split_names=names)
    windows = windows.drop(windows.split == NEAR_COPY, "near-copy")
    windows = windows.drop(windows.split == STRADDLER, "split boundary")
    _check(windows, wanted, before, largest_group, notes)
    if given and (lost := int((split == STRADDLER).sum())):
        notes.warn(
            "boundary-rows",
            f"Left out {counted(lost, 'row')} whose windows would share bases "
            "with another split. To keep every row, split by contig: --valid NAME --test NAME.",
        )
    return windows


def _linked_dealer(
    windows: Windows, which: Array, shares: Array, seed: int, links: Links
) -> tuple[LinkedDealer, Array]:
    """Returns a dealer of these windows, and the order in which it has them."""
    hashes = (window_hashes(windows, f"split:{seed}") >> 32).astype(np.uint32)
    which, starts, ends = _sorted_along_axis(windows, which, hashes, shares)
    genome_of, hashes = windows.contigs.genome_of, hashes[which]
    genome = genome_of.astype(np.min_scalar_type(genome_of[-1]))[windows.contig][which]
    return LinkedDealer((starts, ends), hashes, shares, links, which, genome), which


def _deal_by_genome(
    windows: Windows, which: Array, shares: Array, seed: int, given: bool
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
        wanted = shares
        if len(groups) > 1:  # whole numbers of windows, which the first round can meet
            wanted = np.rint(parts * len(group) + owed.clip(-1, 1)).clip(1)
            wanted[parts.argmax()] += len(group) - wanted.sum()
            wanted = wanted.clip(1)
        hashes = window_hashes(own, f"split:{seed}")
        order, starts, ends = _sorted_along_axis(own, np.arange(len(own)), hashes, wanted)
        found = Dealer(starts, ends, hashes[order], wanted).deal(given)
        kept = np.bincount(found[found >= 0], minlength=len(shares))
        owed += parts * kept.sum() - kept
        yield group[order], found


def _sorted_along_axis(
    windows: Windows, which: Array, hashes: Array, shares: Array
) -> tuple[Ints, Ints, Ints]:
    """Sorts these windows along an axis, and returns them with their starts and ends on it.

    Neighbours on the axis are dealt together, and a library may be sorted by what it measured. So
    many small contigs go in the order of their hashes, after the others.
    """
    starts, ends = windows.on_axis()
    starts = starts[which]
    ends = ends[which]
    if not (starts[1:] > starts[:-1]).all():  # tiles are in order already
        order = np.lexsort((ends, starts))
        which, starts, ends = which[order], starts[order], ends[order]
    firsts = run_starts(windows.contig[which])
    counts = np.diff(firsts, append=len(which))
    is_small = counts <= max(Dealer(starts, ends, hashes, shares).cut_size, _FEW_WINDOWS)
    if is_small.sum() <= _MANY_CONTIGS:
        return which, starts, ends
    order = np.argsort(hashes[which[firsts]] * is_small, kind="stable")
    contig = windows.contig[which[firsts[order]]]
    sizes = windows.contigs.lengths[contig] + 1
    owner, moved = expand(firsts[order], counts[order])
    shift = (np.cumsum(sizes) - sizes - windows.contigs.offsets[contig])[owner]
    return which[moved], starts[moved] + shift, ends[moved] + shift


def _check(windows: Windows, wanted: Wanted, before: int, largest: int, notes: Notes) -> None:
    """Refuses an empty split, and warns of missed shares. `largest` is of the linked groups."""
    counts, grouped = windows.counts(), ""
    if largest > max(TOLERANCE * before, 1):
        grouped = (
            f"Near-copies join {largest:,} of {counted(before, 'window')} into one group, which "
            "cannot be divided as asked. Use a shorter --length, raise --homology-length or "
            "--homology-identity, or use --homology warn to allow near-copies in different splits."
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
