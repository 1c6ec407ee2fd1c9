"""The options that keep held-out windows apart from training ones."""

from typing import Annotated, Any, Self

from pydantic import model_validator

from genobeam.core import limits
from genobeam.errors import InputError
from genobeam.options.groups import SPLITS
from genobeam.options.job import JobOptions
from genobeam.options.kinds import AnyCase, Real, Whole, flag, option
from genobeam.windows import leakage as overlaps
from genobeam.windows.homology import audit
from genobeam.windows.homology.search import DEFAULT_IDENTITY, LOWEST_IDENTITY, SHORTEST


class LeakageOptions(JobOptions):
    """What every command that can make a training split takes."""

    leakage: Annotated[overlaps.Policy, AnyCase] | None = option(
        None,
        (SPLITS, "ACTION"),
        "What to do when windows of two splits overlap. By default, a training window that "
        "overlaps a held-out one is dropped. drop also separates valid from test and fold from "
        "fold, and warn keeps every window.",
    )
    homology: Annotated[audit.Policy, AnyCase] = option(
        "group",
        (SPLITS, "ACTION"),
        "What to do about near-copies, which are nearly identical sequence. group keeps them "
        "together in the splits that genobeam makes, and drops the training side in yours. drop "
        "only drops, and also separates valid from test and fold from fold. warn keeps every "
        "window, and off skips the search.",
    )
    homology_length: Whole | None = option(
        None,
        (SPLITS, "BP"),
        "Length of the shortest near-copy to look for. The default is "
        "10,000 bp or half the window, whichever is less.",
        ge=SHORTEST,
        le=limits.WINDOW_LENGTH,
    )
    homology_identity: Real = option(
        DEFAULT_IDENTITY,
        (SPLITS, "F"),
        "The lowest sequence identity that counts as a near-copy, from 0.8 to 1.",
        ge=LOWEST_IDENTITY,
        le=1,
    )

    def resolved(self) -> dict[str, Any]:
        options = super().resolved()
        if self.homology in ("warn", "off"):  # the two give the same records, at any thresholds
            del options["homology_length"], options["homology_identity"]
            options["homology"] = "warn"
        return options

    @model_validator(mode="after")
    def _check_thresholds(self) -> Self:
        for name in ("homology_length", "homology_identity"):
            if self.homology == "off" and self.is_set(name):
                raise InputError(f"{flag(name)} has no effect with --homology off.")
        return self
