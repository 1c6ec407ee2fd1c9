"""What validation learned of each shard, kept in the work folder until the commit.

Only a small reference passes through the graph, since the commit gathers all in one element.
"""

import hashlib
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from genobeam import storage
from genobeam.core.arrays import Array, Columns
from genobeam.core.threads import in_threads
from genobeam.dataset.containers import Container
from genobeam.dataset.manifest import ShardInfo
from genobeam.dataset.output import Output
from genobeam.jobs.job import Stored
from genobeam.report.gather import ShardTally
from genobeam.validation.checks import Observer


@dataclass(frozen=True)
class Result:
    info: ShardInfo
    observed: Any
    """What the source's observer saw."""
    tally: ShardTally | str
    """What the report needs, or why that could not be gathered."""
    totals: Array
    """What the container needs."""


class Totals(Observer):
    def __init__(self, container: Container) -> None:
        self._container, self._sum = container, np.zeros(())

    def add(self, batch: Columns) -> None:
        self._sum = self._sum + self._container.totals(batch)

    def result(self) -> Array:
        return self._sum


class Validated(NamedTuple):
    """A shard's number, and the size and checksum of its stored `Result`."""

    number: int
    size: int
    sha256: str


def keep(output: Output, number: int, result: Result) -> Validated:
    data = pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
    validated = Validated(number, len(data), hashlib.sha256(data).hexdigest())
    storage.write(_path(output, validated), data, output.drafts)
    return validated


def read(output: Output, validated: list[Validated]) -> Iterator[Result]:
    def load(shard: Validated) -> Result:
        result = Stored(_path(output, shard), 0, shard.size, shard.sha256).load()
        assert isinstance(result, Result)
        return result

    return in_threads(load, validated)


def _path(output: Output, validated: Validated) -> str:
    """Named by content, so that two tries of one task cannot replace each other's file."""
    return output.work("jobs", "results", validated.sha256)
