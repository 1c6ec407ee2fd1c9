"""Counts the windows that share bases across splits."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
from pydantic import BaseModel

from genobeam.arrays import Array, Bools, Ints
from genobeam.errors import InputError, Notes, counted, some
from genobeam.intervals import Spans
from genobeam.windows.windows import Windows

Policy: TypeAlias = Literal["warn", "drop", "error"]
Intervals: TypeAlias = tuple[Ints, Ints]
"""Starts and ends, on the contigs' common axis."""

HEADLINE = "Leakage: splits share bases."
_PAIRS_DESCRIBED = 3


class Leak(BaseModel):
    """How many windows of `split` share bases with some window of `other`.

    A window's input is all its stored bases, and its target is its labelled span.
    """

    split: str
    other: str
    target_target: int
    target_input: int
    """Its target with the other's input."""
    input_input: int

    @property
    def kinds(self) -> str:
        """How deeply the windows overlap, in words."""
        return (
            f"{self.target_input:,} within the labelled span, "
            f"and {self.target_target:,} within both labelled spans"
        )


def audit(windows: Windows, crop: int) -> list[Leak]:
    """One entry for each ordered pair of splits that share any base.

    The two entries of a pair are neighbours, and the later split's comes first.
    """
    return count(windows.split_names, windows.split, windows.on_axis(), windows.on_axis(crop))


def count(names: Sequence[str], split: Array, inputs: Intervals, targets: Intervals) -> list[Leak]:
    """The audit of windows that are known only by their splits' numbers and their spans."""
    if len(names) < 2:
        return []
    index, found = _Index(split, len(names), inputs), {}
    for other, members in enumerate(index.members):
        their_inputs = Spans.union(*_take(inputs, members))
        hit = index.overlapping(their_inputs, other)
        if len(hit):
            their_targets, own = Spans.union(*_take(targets, members)), _take(targets, hit)
            kinds = (hit[their_targets.overlaps(*own)], hit[their_inputs.overlaps(*own)], hit)
            counts = np.stack([np.bincount(split[k], minlength=len(names)) for k in kinds], axis=1)
            for one in np.flatnonzero(counts[:, -1]).tolist():
                found[min(one, other), max(one, other), other] = (one, *counts[one].tolist())
    return [
        Leak(split=names[one], other=names[other], target_target=a, target_input=b, input_input=c)
        for (_, _, other), (one, a, b, c) in sorted(found.items())
    ]


def without_overlaps(windows: Windows, policy: Policy | None, notes: Notes) -> Windows:
    """Applies --leakage. By default, only a training window gives way, to any held-out one."""
    if policy in ("warn", "error"):
        return windows
    if policy == "drop":
        lost = giving_way(windows, np.argsort(np.argsort(windows.ranks(), kind="stable")))
    else:
        lost = training_side(windows)
    windows = windows.drop(lost, "leakage")
    if lost.any():
        if empty := [name for name, count in windows.counts().items() if not count]:
            raise InputError(
                f"Dropping overlaps would leave {empty[0]} empty: each of its windows shares bases "
                "with another split. Use other splits, or --leakage warn to keep every window."
            )
        notes.tell(
            f"Dropped {counted(int(lost.sum()), 'window')} with bases in a held-out split. To keep "
            "them, as when reproducing a published set, use --leakage warn."
        )
    return windows


def training_side(windows: Windows) -> Bools:
    """The training windows that share a base with a held-out one."""
    return giving_way(windows, (~windows.training_splits()).astype(np.int64))


def report(windows: Windows, crop: int, policy: Policy | None, notes: Notes) -> list[Leak]:
    """Returns the overlaps between splits, and tells of them or stops, as --leakage says."""
    leaks = audit(windows, crop)
    if leaks and policy == "error":
        raise InputError(
            f"{describe(leaks)} Use --leakage drop to remove the training windows, "
            "or --leakage warn to keep them."
        )
    if leaks and policy == "warn":
        notes.warn("leakage", f"{describe(leaks)} --leakage drop removes the training windows.")
    elif leaks:
        notes.tell(
            f"The splits {some(sorted({leak.split for leak in leaks}))} share bases. "
            f"{harmless(windows)} --leakage drop separates them."
        )
    return leaks


def harmless(windows: Windows) -> str:
    """Says why what these splits still share is no leak."""
    if windows.training_splits().any():
        return "Nothing in train is shared with a held-out split."
    return "When you hold folds out, the readers leave the training side out."


def describe(leaks: list[Leak]) -> str:
    """The worst pairs of an audit, each from its held-out side."""
    held_out = sorted(leaks[::2], key=lambda leak: -leak.input_input)
    parts = [
        f"{leak.other} overlaps {counted(leak.input_input, leak.split + ' window')} ({leak.kinds})"
        for leak in held_out[:_PAIRS_DESCRIBED]
    ]
    if (more := len(held_out) - _PAIRS_DESCRIBED) > 0:
        parts.append(f"and {counted(more, 'more pair')} of splits")
    return f"{HEADLINE} The split {'; '.join(parts)}."


class _Index:
    """Windows by position, so that the work grows with the overlaps and not with the pairs."""

    def __init__(self, split: Array, splits: int, spans: Intervals) -> None:
        self._split, self._spans = split, spans
        self._order = order = np.argsort(spans[0])
        self._starts, self._reach = spans[0][order], np.maximum.accumulate(spans[1][order])
        cuts = np.cumsum(np.bincount(split, minlength=splits))[:-1]
        self.members = np.split(order[np.argsort(split[order], kind="stable")], cuts)

    def overlapping(self, bases: Spans, but: int) -> Ints:
        """The windows that hold any of these bases, but for those of one split."""
        near = Spans.union(
            np.searchsorted(self._reach, bases.starts, "right"),
            np.searchsorted(self._starts, bases.ends),
        )
        sizes = near.ends - near.starts
        places = np.arange(sizes.sum()) + np.repeat(near.ends - np.cumsum(sizes), sizes)
        windows = self._order[places]
        windows = windows[self._split[windows] != but]
        return np.asarray(windows[bases.overlaps(*_take(self._spans, windows))])


def _take(spans: Intervals, which: Array) -> Intervals:
    return spans[0][which], spans[1][which]


def giving_way(windows: Windows, ranks: Ints) -> Bools:
    """The windows that share a base with a kept one whose split has a higher rank."""
    lost, levels = np.zeros(len(windows), bool), int(ranks.max()) + 1
    if ranks.min() == ranks.max():
        return lost
    spans = windows.on_axis()
    index = _Index(ranks[windows.split], levels, spans)
    for rank in range(levels - 1, 0, -1):
        members = index.members[rank]
        kept = Spans.union(*_take(spans, members[~lost[members]]))
        lost[index.overlapping(kept, rank)] = True
    return lost
