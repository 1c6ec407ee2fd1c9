"""Counts the windows that share bases across splits."""

from itertools import combinations
from typing import Literal, TypeAlias

import numpy as np
from pydantic import BaseModel

from genobeam.arrays import Ints
from genobeam.errors import InputError, counted
from genobeam.notes import Notes
from genobeam.spans import Spans
from genobeam.windows.windows import Windows

Policy: TypeAlias = Literal["warn", "drop", "error"]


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


def audit(windows: Windows, crop: int) -> list[Leak]:
    """One entry for each ordered pair of splits that share any base."""
    inputs, targets = _by_split(windows, 0), _by_split(windows, crop)
    input_sets = [Spans.union(*spans) for spans in inputs]
    target_sets = [Spans.union(*spans) for spans in targets]
    leaks = []
    for first, second in combinations(range(len(inputs)), 2):
        if input_sets[first].overlaps(input_sets[second].starts, input_sets[second].ends).any():
            leaks += [
                Leak(
                    split=windows.split_names[one],
                    other=windows.split_names[other],
                    target_target=int(target_sets[other].overlaps(*targets[one]).sum()),
                    target_input=int(input_sets[other].overlaps(*targets[one]).sum()),
                    input_input=int(input_sets[other].overlaps(*inputs[one]).sum()),
                )
                for one, other in ((second, first), (first, second))
            ]
    return leaks


def enforce(
    windows: Windows, crop: int, policy: Policy, notes: Notes
) -> tuple[Windows, list[Leak]]:
    """Applies --leakage, and returns the windows that stay with the leaks that remain."""
    leaks = audit(windows, crop)
    if leaks and policy == "drop":
        windows = _drop_training_side(windows)
        return windows, audit(windows, crop)
    if leaks and policy == "error":
        raise InputError(
            f"{describe(leaks)} Use --leakage drop to remove the training side, "
            "or --leakage warn to keep them."
        )
    if leaks:
        notes.warn(f"{describe(leaks)} --leakage drop removes the training side.")
    return windows, leaks


def describe(leaks: list[Leak]) -> str:
    held_out = sorted(leaks[::2], key=lambda leak: -leak.input_input)
    parts = [
        f"{counted(leak.input_input, leak.split + ' window')} with {leak.other} "
        f"({leak.target_target:,} target with target, {leak.target_input:,} target with input)"
        for leak in held_out[:3]
    ]
    more = f"; and {len(held_out) - 3} more pairs of splits" if len(held_out) > 3 else ""
    return f"Leakage: splits share bases. {'; '.join(parts)}{more}."


def _by_split(windows: Windows, crop: int) -> list[tuple[Ints, Ints]]:
    starts, ends = windows.on_axis(crop)
    order = np.lexsort((starts, windows.split))
    cuts = np.cumsum(list(windows.counts().values()))[:-1]
    return list(zip(np.split(starts[order], cuts), np.split(ends[order], cuts), strict=True))


def _drop_training_side(windows: Windows) -> Windows:
    """Train gives way to valid, valid to test, and a fold to those numbered above it."""
    starts, ends = windows.on_axis()
    names = windows.split_names
    leaking, kept = np.zeros(len(windows), bool), np.zeros(len(windows), bool)
    for number in sorted(range(len(names)), key=lambda n: (names[n] in ("valid", "test"), n))[::-1]:
        members = windows.split == number
        held = Spans.union(starts[kept], ends[kept])
        leaking[members] = held.overlaps(starts[members], ends[members])
        kept |= members & ~leaking
        if not (kept & members).any():
            raise InputError(
                f"--leakage drop would leave {names[number]} empty: each of its windows shares "
                "bases with another split. Use --leakage warn, or other splits."
            )
    return windows.drop(leaking, "leakage")
