"""Runs a model on every view of a record that is needed: each allele, at each shift."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from genobeam.commands.predict.calling import Caller, Outputs
from genobeam.core.arrays import Array

Predicted = dict[str, list[Outputs]]
"""By the name of a view, its outputs at each shift."""


class View(NamedTuple):
    one_hot: Array
    shift: int = 0
    """How far it is moved to the right, besides each of --shifts."""


class Views:
    """Alleles that follow one another at one site share the reference's prediction."""

    def __init__(self, caller: Caller, shifts: tuple[int, ...]) -> None:
        self._caller, self._shifts = caller, shifts
        self._sequence: Array = np.empty(0)
        self._reference: list[Outputs] = []

    def predict(self, records: list[dict[str, View]]) -> list[Predicted]:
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

    def _unshared(self, views: dict[str, View]) -> dict[str, View]:
        last, self._sequence = self._sequence, views["sequence"].one_hot
        if len(views) > 1 and np.array_equal(last, self._sequence):
            return {name: view for name, view in views.items() if name != "sequence"}
        return views
