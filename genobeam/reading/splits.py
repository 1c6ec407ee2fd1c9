"""The splits that a reader can ask for: those stored, and train, valid and test made of folds."""

import copy
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from genobeam.arrays import Bools, Ints, distinct
from genobeam.dataset import layout
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, counted, quote, some, suggest
from genobeam.reading import leaks
from genobeam.reading.options import whole_number
from genobeam.reading.records import NO_RECORDS, ChosenRecords
from genobeam.windows.splits import hold_out

SplitNames: TypeAlias = str | Iterable[str]
Leakage: TypeAlias = Literal["drop", "warn"] | None

_log = logging.getLogger("genobeam")


class Splits:
    """A dataset's splits. The arguments are those of `open_dataset`.

    Attributes:
        folds: The stored splits that make up each of train, valid and test. Empty without a choice.
    """

    def __init__(
        self,
        dataset: StoredDataset,
        test: SplitNames | None = None,
        valid: SplitNames | None = None,
        fold: int | None = None,
        leakage: Leakage = None,
    ) -> None:
        self.dataset, self._leakage = dataset, _checked(leakage)
        self.folds = dataset.manifest.folds
        self._left_out = dict.fromkeys(leaks.KINDS, NO_RECORDS)
        if fold is not None:
            if test is not None or valid is not None:
                raise InputError("fold does not go with test or valid. Leave one out.")
            test, valid = self._held_out_by(whole_number("fold", fold, 0))
        if test is not None or valid is not None:
            self.folds = self._chosen(valid, test)
            self._keep_folds_apart()

    @property
    def counts(self) -> dict[str, int]:
        """The records in each of train, valid and test, or without a choice in each split."""
        return {name: len(self.select(name)) for name in self.folds or self.dataset.manifest.splits}

    def select(self, split: SplitNames) -> ChosenRecords:
        """Returns the records of a split, or of several, in the order given."""
        names, parts = _listed(split), []
        for name in names:
            if name not in self.folds and name not in self.dataset.manifest.splits:
                raise self._unknown(name)
            parts += self.folds.get(name, [name])
        if not parts:
            raise InputError("The list of splits is empty.")
        if twice := [part for part in parts if parts.count(part) > 1]:
            raise InputError(f"The splits asked for hold {twice[0]} twice.")
        left_out = self._all_left_out() if "train" in names else NO_RECORDS
        return ChosenRecords([self.dataset.numbers(part) for part in parts], left_out)

    def left_out(self) -> list[dict[str, Any]]:
        """Returns a row for each record that train leaves out."""
        return [
            {name: column.item(number) for name, column in self.dataset.coordinates.items()}
            | {"reason": leaks.KINDS[kind]}
            for kind, numbers in self._left_out.items()
            for number in numbers.tolist()
        ]

    @classmethod
    def kept_apart(cls, parts: Mapping[str, Self], leakage: Leakage) -> dict[str, Self]:
        """Returns copies of these, whose train gives way to what any of the others holds out."""
        leakage, windows = _checked(leakage), [part._windows() for part in parts.values()]
        narrowed = {name: copy.copy(part) for name, part in parts.items()}
        for (name, part), own in zip(narrowed.items(), windows, strict=True):
            if len(parts) > 1 and part.dataset.is_basenji and not part.dataset.coordinates:
                _log.warning(
                    f"{name} has no {layout.SEQUENCES}, so it is taken for another genome than "
                    "the other datasets. Restore that file to have overlaps between them left out."
                )
            part._leakage = leakage or part._leakage
            search = not part._keeps("homology") and part._option("homology") != "off"
            others = [each for each in windows if each is not own]
            found, gave_up = leaks.between(own, others, search)
            part._leave_out(found, name, "a window that another dataset holds out")
            if gave_up:
                _log.warning(
                    f"{name}: train was not searched for near-copies of what the other datasets "
                    "hold out, since they are too large or store no sequence, or Numba is not "
                    "installed. To give them the same splits, build one with --splits-from the "
                    "other."
                )
        return narrowed

    def _chosen(self, valid: SplitNames | None, test: SplitNames | None) -> dict[str, list[str]]:
        """Returns each role's folds. A role that is not given keeps those of the manifest."""
        given = {"valid": valid, "test": test}
        named = {role: _listed(names) for role, names in given.items() if names is not None}
        taken = {name for names in named.values() for name in names}
        kept = {role: [n for n in self.folds.get(role, []) if n not in taken] for role in given}
        return hold_out(list(self.dataset.manifest.splits), **kept | named)

    def _windows(self) -> leaks.SplitWindows:
        return leaks.SplitWindows(self.dataset, self.folds.get("train", ["train"]))

    def _keep_folds_apart(self) -> None:
        if len(self.folds) == 1:
            return
        if self.dataset.coordinates:
            self._leave_out(leaks.within(self._windows()), self.dataset.folder, "a held-out window")
        elif self._leakage != "warn":
            raise InputError(
                f"{self.dataset.folder} has no {layout.SEQUENCES}, so train cannot be kept from "
                'overlapping the held-out folds. Restore that file, or give leakage="warn".'
            )

    def _option(self, kind: str) -> object:
        """Returns the build's option for a kind of leak, unless it is an older build's default."""
        return self.dataset.manifest.rules and self.dataset.manifest.options.get(kind)

    def _keeps(self, kind: str) -> bool:
        return (self._leakage or self._option(kind)) == "warn"

    def _all_left_out(self) -> Ints:
        return distinct(*self._left_out.values())

    def _leave_out(self, found: dict[str, Bools], name: str, held: str) -> None:
        """Takes the leaking records out of train, or only warns of them if the user asked so."""
        before, kept = self._all_left_out(), NO_RECORDS
        for kind, is_leaking in found.items():
            numbers = np.setdiff1d(
                np.flatnonzero(is_leaking), self._all_left_out(), assume_unique=True
            )
            if self._keeps(kind):
                kept = distinct(kept, numbers)
            else:  # a new dict, since copies share the old one
                self._left_out = self._left_out | {kind: distinct(self._left_out[kind], numbers)}
        after = self._all_left_out()
        fault = f"sharing bases with {held}, or being a near-copy of one"
        if count := len(after) - len(before):
            if not len(self.select("train")):
                raise InputError(
                    f"{name}: every record would be left out of train, for {fault}. Choose other "
                    'splits, or give leakage="warn" to keep them.'
                )
            _log.warning(
                f"{name}: train leaves out {counted(count, 'record')}, for {fault}. The dataset's "
                'left_out lists them, and leakage="warn" keeps them.'
            )
        if count := len(np.setdiff1d(kept, after, assume_unique=True)):
            _log.warning(
                f"{name}: as asked, train keeps {counted(count, 'record')} despite {fault}. Scores "
                'may be too high. leakage="drop" leaves them out.'
            )

    def _held_out_by(self, fold: int) -> tuple[str, str]:
        """Returns test and valid by baskerville's rule: that fold, and the next."""
        count = len(self._fold_names())
        if fold >= count:
            raise InputError(
                f"There is no fold {fold}: {self.dataset.folder} has {count} folds, numbered "
                "from 0. genobeam build --folds makes them."
            )
        return f"fold{fold}", f"fold{(fold + 1) % count}"

    def _fold_names(self) -> list[str]:
        return [name for name in self.dataset.manifest.splits if re.fullmatch(r"fold\d+", name)]

    def _unknown(self, name: str) -> InputError:
        known = list(self.folds | self.dataset.manifest.splits)
        hint = suggest(name, known)
        if name in ("train", "valid", "test") and self._fold_names():
            hint = " To make it from folds, give open_dataset test= and valid=, or fold=."
        return InputError(
            f"{self.dataset.folder} has no split {quote(name)}.{hint} It has {some(known, 12)}."
        )


def _checked(leakage: Leakage) -> Leakage:
    if leakage not in (None, "drop", "warn"):
        raise InputError(f"leakage must be 'drop' or 'warn', not {quote(leakage)}.")
    return leakage


def _listed(names: SplitNames) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        return [str(names)]
    return [str(name) for name in names]
