"""A dataset's windows in their splits, and --leakage and --homology, which keep those apart."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from genobeam.arrays import Array, Columns
from genobeam.dataset.plan_file import PlanTables
from genobeam.errors import InputError, Notes, counted
from genobeam.inputs.genome import Genome
from genobeam.options.groups import LeakageOptions
from genobeam.windows import leakage
from genobeam.windows.homology import audit
from genobeam.windows.homology.audit import Audit
from genobeam.windows.homology.search import Thresholds
from genobeam.windows.windows import Windows


@dataclass(frozen=True)
class Selection:
    """A dataset's windows in their splits and in record order, and what was learned of them."""

    windows: Windows
    shuffled: bool = False
    mirrored: bool = True
    """Whether a window's centre has the same index on both strands."""
    classes: dict[str, list[str]] = field(default_factory=dict)
    label_names: list[str] = field(default_factory=list)
    regions: Columns = field(default_factory=dict)
    """The splits, as regions that cover the genome."""
    leaks: list[leakage.Leak] = field(default_factory=list)
    near_copies: audit.NearCopies | None = None
    pairs: Columns = field(default_factory=dict)
    """The near-copies in two splits, if there was a search."""

    def manifest_fields(self) -> dict[str, Any]:
        """Returns what the manifest says of the windows."""
        return {
            "splits": self.windows.counts(),
            "genomes": self.windows.counts_by_genome(),
            "folds": self.windows.folds,
            "shuffled": self.shuffled,
            "classes": self.classes,
            "label_names": self.label_names,
            "contigs": self.windows.contig_lengths(),
            "dropped": self.windows.drops.counts(),
            "bad_rows": len(self.windows.drops.bad_rows),
            "leakage": self.leaks,
            "homology": self.near_copies,
        }

    def tables(self, rows: Columns) -> PlanTables:
        """Returns the plan's tables, given the windows' planned features."""
        return PlanTables(rows, self.windows.drops.columns(), self.regions, self.pairs)


def search(windows: Windows, genome: Genome, config: LeakageOptions) -> Audit:
    """Searches the genome for near-copies among the windows."""
    thresholds = Thresholds(config.homology_length, config.homology_identity)
    return Audit(genome, windows, thresholds)


def separate(
    selection: Selection,
    crop: int,
    genome: Genome | None,
    config: LeakageOptions,
    notes: Notes,
    *,
    found: Audit | None = None,
    is_dealt: bool = False,
    seniority: Array | None = None,
) -> Selection:
    """Drops the windows that would leak, and reports what the splits still share.

    Args:
        selection: The windows, in their splits.
        crop: The unlabelled bases at each end of a window.
        genome: Where to search for near-copies. Without it, only the windows' places count.
        config: What to do about each kind of leak.
        notes: Hears what was dropped, and what is left.
        found: An earlier search of these windows, if there was one.
        is_dealt: genobeam made every split, so any of them may lose a near-copy.
        seniority: A number for each window. Of two near-copies in different splits, the one with
            the lower number goes, whichever is held out.
    """
    policy, near_copies, pairs = config.homology, None, Columns()
    windows = leakage.without_overlaps(selection.windows, config.leakage, notes)
    if genome and policy != "off" and len(windows.split_names) > 1:
        found = found or search(windows, genome, config)
        sides = None
        if policy in ("group", "drop"):
            if seniority is not None:
                seniority = seniority[np.isin(selection.windows.origin, windows.origin)]
                if seniority.min() < seniority.max():
                    windows = found.without_juniors(windows, seniority)
            windows, sides = _without_near_copies(found, windows, policy, is_dealt)
            windows = found.without_patchworks(windows, is_dealt and policy == "group")
            if lost := windows.drops.counts().get("near-copy"):
                notes.tell(
                    f"Dropped {counted(lost, 'window')} with a near-copy in another split. To keep "
                    "them, as when reproducing a published set, use --homology warn."
                )
        near_copies, pairs = _report(found, windows, sides, policy, notes)
    leaks = leakage.report(windows, crop, config.leakage, notes)
    return replace(selection, windows=windows, leaks=leaks, near_copies=near_copies, pairs=pairs)


def _without_near_copies(
    found: Audit, windows: Windows, policy: str, is_dealt: bool
) -> tuple[Windows, Array | None]:
    """Drops the training side of each pair. By default, the user's own splits lose only train's.

    It also returns a number for each split. Those with different numbers now have no pair.
    """
    if is_dealt or policy == "drop":
        return found.without_training_side(windows, policy == "group"), windows.ranks()
    if not (is_training := windows.training_splits()).any():
        return windows, None
    names = np.array(windows.split_names)
    sides = {"train": names[is_training].tolist(), "held out": names[~is_training].tolist()}
    kept = found.without_training_side(replace(windows, folds=sides))
    return replace(kept, folds=windows.folds), is_training


def _report(
    found: Audit, windows: Windows, sides: Array | None, policy: str, notes: Notes
) -> tuple[audit.NearCopies, Columns]:
    """Warns of near-copies or stops, and returns their summary and their table.

    The table has the pairs between training folds too, for the readers.
    """
    rank, pairs = windows.ranks()[windows.split], found.pairs(windows, sides)
    order = replace(windows, folds={}).ranks()[windows.split]
    pairs = pairs.turned(order[pairs.one] < order[pairs.other])
    pairs = pairs.turned(rank[pairs.one] < rank[pairs.other])
    summary = found.summary(windows, pairs.take(rank[pairs.one] != rank[pairs.other]))
    if summary.pairs and policy == "error":
        raise InputError(
            f"Near-copies: {summary.finding} ({summary.meaning}). Leave --homology out to "
            "keep them apart, or use --homology warn to keep and list them."
        )
    if summary.pairs and policy == "warn":
        notes.warn(
            "near-copies", f"{summary.warning} Leave --homology warn out to keep them apart."
        )
    elif summary.pairs:
        notes.tell(
            f"{audit.TABLE} lists {counted(summary.pairs, 'pair')} of near-copies in two "
            f"splits. {leakage.harmless(windows)} --homology drop separates them."
        )
    return summary, audit.pair_table(windows, pairs)
