"""Runs a model on every view of a record that is needed: each allele, shift and strand."""

from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from genobeam.arrays import Array, Ints
from genobeam.errors import GenobeamError, InputError, quote
from genobeam.predict.models import CallFailed, Model

Outputs = dict[str, Array]
"""One sequence's outputs by name, with tracks on the last axis."""


def framed(one_hot: Array, first: int, length: int) -> Array:
    """Returns `length` bases, with a sequence's first at index `first`, and N where it has none."""
    row = np.zeros((length, 4), np.float32)
    low, high = max(first, 0), min(first + len(one_hot), length)
    if low < high:
        row[low:high] = one_hot[low - first : high - first]
    return row


@dataclass
class Caller:
    """Calls a model on one-hot sequences, as `fitting` settled. It is sent to the workers."""

    model: Model
    signature: str
    channels_first: bool
    length: int | None
    """The bases that the model takes; None for any number."""
    fixed_batch: int | None
    batch_size: int = 1
    turned: set[str] = field(default_factory=set)
    """The outputs that the model gives as (tracks, bins)."""
    kept: dict[str, Ints | None] | None = None
    """The outputs that are wanted, each with its chosen tracks if not all. None for all."""
    partners: dict[str, Ints] | None = None
    """With --rc, for each output that has strand pairs, each track's opposite."""
    between_bases: set[str] = field(default_factory=set)
    """With --rc, the outputs whose values lie before their bases, as cut sites do."""
    weights: str | None = None
    """Their hash when the job was planned."""

    def offset(self, stored_length: int) -> int:
        """Returns where the first stored base lies in the model's input. Both have one centre."""
        return (self.length or stored_length) // 2 - stored_length // 2

    def placed(self, one_hot: Array, shift: int = 0) -> Array:
        """Returns the model's input: the sequence moved right by `shift`, cropped or padded."""
        return framed(one_hot, self.offset(len(one_hot)) + shift, self.length or len(one_hot))

    def predict(self, rows: list[Array]) -> list[Outputs]:
        """Returns the outputs for each row. With --rc, they are the mean of both strands."""
        forward = self.call(rows)
        if self.partners is None:
            return forward
        for outputs, other in zip(forward, self.call([r[::-1, ::-1] for r in rows]), strict=True):
            for name, values in other.items():
                values = values[::-1] if values.ndim > 1 else values
                if name in self.partners:
                    values = values.take(self.partners[name], axis=-1)
                if name in self.between_bases:  # only the forward strand has the first gap
                    values = np.concatenate([outputs[name][:1], values[:-1]])
                outputs[name] = np.add(outputs[name], values, dtype=np.float32)
                outputs[name] *= 0.5
        return forward

    def call(self, rows: list[Array]) -> list[Outputs]:
        """Returns the model's own outputs for each row."""
        found = []
        for at in range(0, len(rows), self.batch_size):
            some = rows[at : at + self.batch_size]
            outputs = self._call_batch(some)
            found += [{n: v[row] for n, v in outputs.items()} for row in range(len(some))]
        return found

    def has_bins_of(self, output: str, width: int, length: int, bins: int) -> bool:
        """Returns whether moving a random sequence by bins of this width moves an output too."""
        lag = max(bins // 4, 1)
        bases = np.eye(4, dtype=np.float32)[np.random.default_rng(0).integers(4, size=2 * length)]
        rows = [framed(bases, -first, length) for first in (0, lag * width)]
        still, moved = (each[output].reshape(bins, -1) for each in self.call(rows))
        errors = {
            by: np.abs(np.subtract(still[by:], moved[: bins - by], dtype=np.float32)).mean()
            for by in range(lag - 1, min(lag + 2, bins))
        }
        return bool(2 * errors.pop(lag, np.inf) < min(errors.values()))

    def _call_batch(self, rows: list[Array]) -> Outputs:
        loaded = self.model.loaded
        if self.weights not in (None, loaded.weights):
            raise GenobeamError(
                f"{self.model.path} gives other weights in a worker than when the job was planned. "
                "Load them from a file that every worker reads."
            )
        function = loaded.functions[self.signature]
        # A GPU rounds differently for each size of batch, which would pass for a variant's effect.
        count = self.fixed_batch or (self.batch_size if self.model.is_on_gpu else len(rows))
        batch = np.zeros((count, *rows[0].shape), np.float32)
        batch[: len(rows)] = rows
        batch = np.ascontiguousarray(batch.swapaxes(1, 2)) if self.channels_first else batch
        try:
            results = function.call(batch)
        except CallFailed as error:
            raise InputError(
                f"{self.model.path} fails on a batch of shape {batch.shape}: {quote(error, 300)}."
            ) from error
        outputs = {}
        for name, values in results.items():
            stated = function.outputs[name].shape if name in function.outputs else None
            if stated is None and count == 1 and values.shape[:1] != (1,):
                values = values[None]  # a squeeze has taken the batch axis too
            has_rows = stated is None or stated[:1] in ((None,), (self.fixed_batch,))
            if has_rows and values.shape[:1] == (count,) and name in (self.kept or results):
                values = values.swapaxes(1, 2) if name in self.turned else values
                tracks = self.kept[name] if self.kept else None
                outputs[name] = values if tracks is None else values.take(tracks, axis=-1)
        return outputs


Predicted = dict[str, list[Outputs]]
"""By the name of a view, its outputs at each shift."""


class ModelInput(NamedTuple):
    """One view of a record: an allele's sequence, which may be moved."""

    one_hot: Array
    shift: int = 0
    """How far it is moved to the right, besides each of --shifts."""


class Views:
    """Predicts the views of records. Consecutive alleles at a site share REF's prediction."""

    def __init__(self, caller: Caller, shifts: tuple[int, ...]) -> None:
        self._caller, self._shifts = caller, shifts
        self._sequence: Array = np.empty(0)
        self._reference: list[Outputs] = []

    def predict(self, records: list[dict[str, ModelInput]]) -> list[Predicted]:
        """Returns the predictions for each view of each record."""
        records = list(map(self._unshared, records))
        rows = [
            self._caller.placed(view.one_hot, view.shift + shift)
            for views in records
            for view in views.values()
            for shift in self._shifts
        ]
        outputs, found = iter(self._caller.predict(rows)), []
        for views in records:
            predicted = {name: list(islice(outputs, len(self._shifts))) for name in views}
            self._reference = predicted.setdefault("sequence", self._reference)
            found.append(predicted)
        return found

    def _unshared(self, views: dict[str, ModelInput]) -> dict[str, ModelInput]:
        last, self._sequence = self._sequence, views["sequence"].one_hot
        if len(views) > 1 and np.array_equal(last, self._sequence):
            return {name: view for name, view in views.items() if name != "sequence"}
        return views
