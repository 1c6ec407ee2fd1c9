"""The tables that `predict` writes. Each shard leaves its part in the work folder."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from genobeam import storage
from genobeam.core.arrays import Array, Columns
from genobeam.core.tsv import line
from genobeam.dataset.output import Output
from genobeam.jobs.source import Shard
from genobeam.records.schema import Record, widen
from genobeam.validation.checks import Observer

Part = tuple[str, str]
"""A shard's split, and the path of what it adds to a table."""


class Table(ABC):
    file: str

    @property
    def files(self) -> tuple[str, ...]:
        return (self.file,)

    @abstractmethod
    def add(self, part: bytearray, batch: Columns, originals: Iterator[Record], split: str) -> None:
        """Adds a batch of stored predictions to a shard's part."""

    @abstractmethod
    def contents(self, parts: list[Part]) -> dict[str, Iterator[bytes]]:
        """Of each of its files."""


class TextTable(Table):
    @abstractmethod
    def header(self) -> Iterable[str]: ...

    def contents(self, parts: list[Part]) -> dict[str, Iterator[bytes]]:
        return {self.file: self.text(parts)}

    def text(self, parts: list[Part]) -> Iterator[bytes]:
        yield line(*self.header())
        for _, path in parts:
            yield storage.read(path)


@dataclass
class TopClasses(TextTable):
    classes: dict[str, list[str]]
    """The class names of each output that is a vector."""
    file = "top_k.tsv"

    def header(self) -> Iterable[str]:
        return ("chrom", "start", "end", "name", "split", "output", "rank", "class", "score")

    def add(self, part: bytearray, batch: Columns, originals: Iterator[Record], split: str) -> None:
        for at in range(len(next(iter(batch.values())))):
            where = [batch[n][at] if n in batch else "" for n in ("chrom", "start", "end", "name")]
            for output, names in self.classes.items():
                scores = batch[f"prediction/{output}"][at]
                for rank, best in enumerate(batch[f"top_k/{output}"][at], 1):
                    part += line(*where, split, output, rank, names[best], f"{scores[best]:.4g}")


@dataclass
class VariantEffects(TextTable):
    tracks: dict[str, int]
    """How many tracks each output has."""
    file = "variant_effects.tsv"

    def header(self) -> Iterable[str]:
        columns = [f"{output}:{n}" for output, count in self.tracks.items() for n in range(count)]
        return ("chrom", "pos", "name", "ref", "alt", *columns)

    def add(self, part: bytearray, batch: Columns, originals: Iterator[Record], split: str) -> None:
        effects = np.concatenate([batch[f"effect/{output}"] for output in self.tracks], axis=1)
        sites = (batch["chrom"], batch["position"] + 1, batch["name"], batch["ref"], batch["alt"])
        for *site, row in zip(*sites, effects.tolist(), strict=True):
            part += line(*site)[:-1] + "".join([f"\t{value:.6g}" for value in row]).encode() + b"\n"


@dataclass
class Correlations(TextTable):
    """Pearson's r of each track with its target, over all bins of a split."""

    outputs: list[str]
    identifiers: list[str]
    target: str
    """The feature that holds the dataset's tracks."""
    file = "correlations.tsv"

    def header(self) -> Iterable[str]:
        return ("split", "output", "track", "identifier", "pearson")

    def add(self, part: bytearray, batch: Columns, originals: Iterator[Record], split: str) -> None:
        if not part:
            part += bytes(8 * len(self.outputs) * 6 * len(self.identifiers))
        predictions = [batch[f"prediction/{output}"] for output in self.outputs]
        for at, original in enumerate(islice(originals, len(predictions[0]))):
            for sums, predicted in zip(self._sums(part), predictions, strict=True):
                bins = min(len(predicted[at]), len(original[self.target]))
                x, y = (_centre(values, bins) for values in (predicted[at], original[self.target]))
                sums[0] += bins
                sums[1:] += [values.sum(axis=0) for values in (x, y, x * x, y * y, x * y)]

    def text(self, parts: list[Part]) -> Iterator[bytes]:
        yield line(*self.header())
        for split in dict.fromkeys(split for split, _ in parts):
            totals = sum(self._sums(storage.read(path)) for name, path in parts if name == split)
            for output, sums in zip(self.outputs, np.asarray(totals), strict=True):
                for track, r in enumerate(_pearson(*sums).tolist()):
                    yield line(split, output, track, self.identifiers[track], f"{r:.4f}")

    def _sums(self, part: bytes | bytearray) -> Array:
        return np.frombuffer(part).reshape(len(self.outputs), 6, -1)


class Collector(Observer):
    def __init__(
        self,
        tables: list[Table],
        shard: Shard,
        originals: Iterator[tuple[int, Record]],
        output: Output,
    ) -> None:
        self._tables, self._shard, self._output = tables, shard, output
        self._originals = (record for _, record in originals)
        self._parts = {table.file: bytearray() for table in tables}

    def add(self, batch: Columns) -> None:
        for table in self._tables:
            table.add(self._parts[table.file], batch, self._originals, self._shard.split)

    def result(self) -> dict[str, Part]:
        parts = {}
        for file, content in self._parts.items():
            path = self._output.work("tables", f"{self._shard.first}-{file}")
            self._output.put(path, [bytes(content)])
            parts[file] = (self._shard.split, path)
        return parts


def _centre(values: Array, bins: int) -> Array:
    first = (len(values) - bins) // 2
    return widen(values[first : first + bins]).astype(np.float64)


def _pearson(n: Array, x: Array, y: Array, xx: Array, yy: Array, xy: Array) -> Array:
    """NaN where either side is constant."""
    spread_x, spread_y = xx - x * x / n, yy - y * y / n
    varies = (spread_x > 1e-12 * xx) & (spread_y > 1e-12 * yy)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(varies, (xy - x * y / n) / np.sqrt(spread_x * spread_y), np.nan)
