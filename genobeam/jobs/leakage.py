"""Applies --leakage and --homology, for any command that makes a training split."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from genobeam.arrays import Array, Columns, Ints
from genobeam.dataset.manifest import Manifest
from genobeam.errors import InputError, Notes, counted
from genobeam.inputs.genome import Genome
from genobeam.options.groups import LeakageOptions
from genobeam.windows import leakage
from genobeam.windows.homology import audit
from genobeam.windows.homology.search import Thresholds
from genobeam.windows.windows import Windows


class Separated(NamedTuple):
    """The windows that stay, and what their splits still share."""

    windows: Windows
    leaks: list[leakage.Leak]
    near_copies: audit.NearCopies | None
    pairs: Columns
    """The near-copies in two splits, if there was a search."""


class Separator:
    """Keeps held-out windows apart from training ones, by their places and by their sequence.

    It searches the genome at most once, for the first windows that it is asked about. With no
    genome, it goes by their places alone.
    """

    def __init__(self, config: LeakageOptions, genome: Genome | None, notes: Notes) -> None:
        self._config, self._genome, self._notes = config, genome, notes
        self._thresholds = Thresholds(config.homology_length, config.homology_identity)
        self._searched: audit.Audit | None = None

    def links(self, windows: Windows) -> tuple[Ints, Ints] | None:
        """Returns the pairs of windows that the splits should keep together."""
        if self._config.homology != "group":
            return None
        return self._audit(windows, "group").links(windows)

    def separate(
        self, windows: Windows, crop: int, dealt: bool = False, seniority: Array | None = None
    ) -> Separated:
        """Drops the windows that would leak, and reports what is left.

        Args:
            windows: In their splits.
            crop: The unlabelled bases at each end of a window.
            dealt: genobeam made every split, so any of them may lose a near-copy.
            seniority: A number for each window. Of two near-copies in different splits, the
                one with the lower number goes, whichever is held out.
        """
        policy = self._config.homology
        origins = windows.origin
        windows = leakage.without_overlaps(windows, self._config.leakage, self._notes)
        near_copies, pairs = None, Columns()
        if self._genome and policy != "off" and len(windows.split_names) > 1:
            found = self._audit(windows, "drop" if policy == "group" else policy)
            if policy in ("group", "drop"):
                if seniority is not None:
                    seniority = seniority[np.isin(origins, windows.origin)]
                windows = self._thinned(found, windows, dealt, seniority)
            near_copies, pairs = self._report(found, windows)
        leaks = leakage.report(windows, crop, self._config.leakage, self._notes)
        return Separated(windows, leaks, near_copies, pairs)

    def _thinned(
        self, found: audit.Audit, windows: Windows, dealt: bool, seniority: Array | None
    ) -> Windows:
        before = len(windows)
        if seniority is not None and seniority.min() < seniority.max():
            windows = found.without_juniors(windows, seniority)
        if dealt or self._config.homology == "drop":
            windows = found.without_training_side(
                windows, dealt and self._config.homology == "group"
            )
        elif (is_training := windows.training_splits()).any():
            names = np.array(windows.split_names)
            sides = {"train": names[is_training].tolist(), "held out": names[~is_training].tolist()}
            thinned = found.without_training_side(replace(windows, folds=sides))
            windows = replace(thinned, folds=windows.folds)
        if lost := before - len(windows):
            self._notes.tell(
                f"Dropped {counted(lost, 'window')} with a near-copy in another split. To keep "
                "them, as when reproducing a published set, use --homology warn."
            )
        return windows

    def _report(self, found: audit.Audit, windows: Windows) -> tuple[audit.NearCopies, Columns]:
        """Warns or stops. The table has the pairs between training folds too, for the readers."""
        policy, rank = self._config.homology, windows.ranks()[windows.split]
        pairs = found.crossing(replace(windows, folds={}))
        pairs = pairs.turned(rank[pairs.one] < rank[pairs.other])
        summary = found.summary(windows, pairs.take(rank[pairs.one] != rank[pairs.other]))
        if summary.pairs and policy == "error":
            raise InputError(
                f"Near-copies: {summary.finding} ({summary.meaning}). Leave --homology out to "
                "keep them apart, or use --homology warn to keep and list them."
            )
        if summary.pairs and policy == "warn":
            self._notes.warn(
                "near-copies", f"{summary.warning} Leave --homology warn out to keep them apart."
            )
        elif summary.pairs:
            self._notes.tell(
                f"{audit.TABLE} lists {counted(summary.pairs, 'pair')} of near-copies in two "
                f"splits. {leakage.harmless(windows)} --homology drop separates them."
            )
        return summary, audit.pair_table(windows, pairs)

    def _audit(self, windows: Windows, policy: audit.Policy) -> audit.Audit:
        assert self._genome is not None
        if self._searched is None:
            self._searched = audit.Audit(self._genome, windows, self._thresholds, policy)
        return self._searched


def tell_of_other_search(config: LeakageOptions, finished: Manifest, notes: Notes) -> None:
    """Says that new thresholds were not applied. Under `warn` they change no record."""
    searched, length = finished.homology, config.homology_length
    if searched and searched.identity == config.homology_identity:
        is_other = length not in (None, searched.length)
    else:
        is_other = bool(searched or length or config.is_set("homology_identity"))
    if is_other and config.homology == "warn":
        notes.tell(
            "The dataset is finished, so it was not searched for near-copies at these thresholds. "
            "To search it, write plan in place of build."
        )
