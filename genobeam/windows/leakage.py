"""Counts the windows that share bases across splits."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
from pydantic import BaseModel

from genobeam.core.arrays import Array, Bools, Ints
from genobeam.core.notes import Notes
from genobeam.core.spans import Spans
from genobeam.errors import InputError, counted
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


def enforce(
    windows: Windows, crop: int, policy: Policy, notes: Notes
) -> tuple[Windows, list[Leak]]:
    """Applies --leakage, and returns the windows that stay with the leaks that remain."""
    if policy == "drop":
        windows = windows.drop(_training_side(windows), "leakage")
    leaks = audit(windows, crop)
    if leaks and policy == "error":
        raise InputError(
            f"{describe(leaks)} Use --leakage drop to remove the training windows, "
            "or --leakage warn to keep them."
        )
    if leaks:
        notes.warn(f"{describe(leaks)} --leakage drop removes the training windows.")
    return windows, leaks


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


def _training_side(windows: Windows) -> Bools:
    names, spans = windows.split_names, windows.on_axis()
    index, leaking = _Index(windows.split, len(names), spans), np.zeros(len(windows), bool)
    for number in np.argsort(windows.ranks(), kind="stable")[::-1].tolist():
        members = index.members[number]
        kept = members[~leaking[members]]
        if len(members) and not len(kept):
            raise InputError(
                f"--leakage drop would leave {names[number]} empty: each of its windows shares "
                "bases with another split. Use --leakage warn, or other splits."
            )
        hit = index.overlapping(Spans.union(*_take(spans, kept)), number)
        leaking[hit] = True
    return leaking
