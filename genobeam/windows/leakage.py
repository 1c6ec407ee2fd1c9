"""Applies --leakage: counts, and drops, the windows that share bases across splits."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
from pydantic import BaseModel

from genobeam.arrays import Array, Bools, Ints
from genobeam.errors import InputError, Notes, counted, some
from genobeam.intervals import IntervalIndex, Intervals, Spans, SplitOverlaps, select
from genobeam.windows.windows import Windows

Policy: TypeAlias = Literal["warn", "drop", "error"]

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


def without_overlaps(windows: Windows, policy: Policy | None, notes: Notes) -> Windows:
    """Drops the windows that --leakage says to: by default, training ones in a held-out split."""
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


def audit(windows: Windows, crop: int) -> list[Leak]:
    """Counts the overlaps between the splits of some windows. See `count`."""
    if not windows.splits_overlap:
        return []
    return count(windows.split_names, windows.split, windows.on_axis(), windows.on_axis(crop))


def count(names: Sequence[str], split: Array, inputs: Intervals, targets: Intervals) -> list[Leak]:
    """Returns an entry for each ordered pair of splits that share any base.

    The two entries of a pair are neighbours, and the later split's comes first.
    """
    if len(names) < 2:
        return []
    overlaps, found = SplitOverlaps(IntervalIndex(inputs), split), {}
    for other, members in enumerate(overlaps.members):
        their_inputs = overlaps.bases_of(members)
        hit = overlaps.touching(their_inputs, other)
        if len(hit):
            their_targets, own = Spans.union(*select(targets, members)), select(targets, hit)
            kinds = (hit[their_targets.overlaps(*own)], hit[their_inputs.overlaps(*own)], hit)
            counts = np.stack([np.bincount(split[k], minlength=len(names)) for k in kinds], axis=1)
            for one in np.flatnonzero(counts[:, -1]).tolist():
                found[min(one, other), max(one, other), other] = (one, *counts[one].tolist())
    return [
        Leak(split=names[one], other=names[other], target_target=a, target_input=b, input_input=c)
        for (_, _, other), (one, a, b, c) in sorted(found.items())
    ]


def giving_way(windows: Windows, ranks: Ints) -> Bools:
    """Returns which windows share a base with a kept one whose split has a higher rank."""
    if ranks.min() == ranks.max() or not windows.splits_overlap:
        return np.zeros(len(windows), bool)
    return SplitOverlaps(IntervalIndex(windows.on_axis()), ranks[windows.split]).giving_way()


def training_side(windows: Windows) -> Bools:
    """Returns which training windows share a base with a held-out one."""
    return giving_way(windows, (~windows.training_splits()).astype(np.int64))


def harmless(windows: Windows) -> str:
    """Returns a sentence on why what these splits still share is no leak."""
    if windows.training_splits().any():
        return "Nothing in train is shared with a held-out split."
    return "When you hold folds out, the readers leave the training side out."


def describe(leaks: list[Leak]) -> str:
    """Returns a sentence on the worst pairs of splits, each from its held-out side."""
    held_out = sorted(leaks[::2], key=lambda leak: -leak.input_input)
    parts = [
        f"{leak.other} overlaps {counted(leak.input_input, leak.split + ' window')} ({leak.kinds})"
        for leak in held_out[:_PAIRS_DESCRIBED]
    ]
    if (more := len(held_out) - _PAIRS_DESCRIBED) > 0:
        parts.append(f"and {counted(more, 'more pair')} of splits")
    return f"Leakage: splits share bases. The split {'; '.join(parts)}."
