"""How a transform learns what genobeam's earlier steps did: from the graph, as it is built."""

from dataclasses import fields, replace
from typing import Any

import apache_beam as beam

from genobeam.commands.write.config import Facts
from genobeam.errors import InputError

Window = dict[str, Any]
"""The element of the per-window transforms: feature values by name."""


class Informative(beam.PTransform):
    """A transform that later ones can ask about its output."""

    facts: dict[str, Any]
    """Fields of `Facts`."""


def facts_of(collection: Any) -> Facts:
    known: dict[Any, Facts] = {}

    def after(step: Any) -> Facts:
        if step in known:
            return known[step]
        branches = [after(given.producer) for given in step.inputs if given.producer is not None]
        found = branches[0] if branches else Facts()
        for name in (field.name for field in fields(Facts)):
            if any(getattr(other, name) != getattr(found, name) for other in branches[1:]):
                found = _merged(found, branches, name)
        holder = step
        while holder is not None and not isinstance(holder.transform, Informative):
            holder = holder.parent
        known[step] = replace(found, **holder.transform.facts) if holder else found
        return known[step]

    return after(collection.producer)


def _merged(found: Facts, branches: list[Facts], name: str) -> Facts:
    """A branch that none of genobeam's steps has touched, as in a join, has no say."""
    values = [getattr(branch, name) for branch in branches if branch != Facts()]
    if any(value != values[0] for value in values):
        raise InputError(f"Windows that differ in their {name} cannot go into one dataset.")
    return replace(found, **{name: values[0]})
