"""The splits that a reader can ask for: those stored, and train, valid and test made of folds."""

import re
from collections.abc import Iterable
from typing import TypeAlias

from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, quote, some, suggest
from genobeam.reading.options import whole_number
from genobeam.windows.folds import hold_out

SplitNames: TypeAlias = str | Iterable[str]


class Splits:
    """Arguments replace the choice of folds that the manifest records.

    Attributes:
        folds: The stored splits that make up each of train, valid and test. Empty without a choice.
        counts: The number of records in each of those, or without a choice in each stored split.
    """

    def __init__(
        self,
        dataset: StoredDataset,
        test: SplitNames | None = None,
        valid: SplitNames | None = None,
        fold: int | None = None,
    ) -> None:
        self._dataset = dataset
        stored = dataset.manifest.splits
        if fold is not None:
            if test is not None or valid is not None:
                raise InputError("fold does not go with test or valid. Leave one out.")
            test, valid = self._held_out_by(whole_number("fold", fold, 0))
        self.folds = dataset.manifest.folds
        if test is not None or valid is not None:
            self.folds = hold_out(list(stored), _listed(valid), _listed(test))
        made = {name: sum(stored[part] for part in parts) for name, parts in self.folds.items()}
        self.counts = made or dict(stored)
        self._names = list(made | stored)

    def ranges(self, split: SplitNames) -> list[range]:
        """The numbers of the records of a split, or of several, in the order given."""
        parts = []
        for name in _listed(split):
            if name not in self._names:
                raise self._unknown(name)
            parts += self.folds.get(name, [name])
        if not parts:
            raise InputError("The list of splits is empty.")
        if twice := [part for part in parts if parts.count(part) > 1]:
            raise InputError(f"The splits asked for hold {twice[0]} twice.")
        return [self._dataset.numbers(part) for part in parts]

    def _held_out_by(self, fold: int) -> tuple[str, str]:
        """baskerville's rule: that fold is test, and the next is valid."""
        count = len(self._fold_names())
        if fold >= count:
            raise InputError(
                f"There is no fold {fold}: {self._dataset.folder} has {count} folds, numbered "
                "from 0. genobeam build --folds makes them."
            )
        return f"fold{fold}", f"fold{(fold + 1) % count}"

    def _fold_names(self) -> list[str]:
        return [name for name in self._dataset.manifest.splits if re.fullmatch(r"fold\d+", name)]

    def _unknown(self, name: str) -> InputError:
        known, hint = self._names, suggest(name, self._names)
        if name in ("train", "valid", "test") and self._fold_names():
            hint = " To make it from folds, give open_dataset test= and valid=, or fold=."
        return InputError(
            f"{self._dataset.folder} has no split {quote(name)}.{hint} It has {some(known, 12)}."
        )


def _listed(names: SplitNames | None) -> list[str]:
    if names is None:
        return []
    if isinstance(names, str) or not isinstance(names, Iterable):
        return [str(names)]
    return [str(name) for name in names]
