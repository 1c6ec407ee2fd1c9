"""The source of `predict`: a model's outputs for each record of a dataset."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from genobeam.commands.derived.source import DatasetSource, check_carried
from genobeam.commands.predict.saved_model import SavedModel
from genobeam.commands.predict.tables import Collector, Table
from genobeam.core.arrays import Array, Columns
from genobeam.dataset.output import Output
from genobeam.errors import GenobeamError, InputError, quote
from genobeam.jobs.source import Shard
from genobeam.records import batches
from genobeam.records.batches import Batch
from genobeam.records.schema import Record, StoredFeature
from genobeam.records.tensorflow_setup import tensorflow
from genobeam.validation import plain_sequence
from genobeam.validation.checks import Check, Mismatch, Observer

PREFIXES = {"sequence": "prediction/", "alt_sequence": "alt_prediction/"}
EFFECT, RANKING = "effect/", "top_k/"

_FLOAT16_LIMIT = 65520  # from here on a value rounds to infinity
_TOLERANCE = 0.02
"""Of an output's largest value. Batches of another size, and GPUs, sum in another order."""


@dataclass
class PredictSource(DatasetSource):
    model: SavedModel
    signature: str
    batch_size: int
    top_k: int
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """One record's shape, for each output that is stored."""
    tables: list[Table] = field(default_factory=list)
    needs_tensorflow = True

    def features(self) -> dict[str, StoredFeature]:
        features = {}
        for output, shape in self.shapes.items():
            for sequence in self.dataset.schema.sequences:
                features[PREFIXES[sequence] + output] = StoredFeature.array("float16", *shape)
            if "alt_sequence" in self.dataset.schema.features:
                features[EFFECT + output] = StoredFeature.array("float32", *(shape[-1:] or (1,)))
            if count := self._ranked(shape):
                features[RANKING + output] = StoredFeature(
                    type="int64", dtype="int64", shape=(count,)
                )
        return features

    def _ranked(self, shape: tuple[int, ...]) -> int:
        return min(self.top_k, shape[0]) if len(shape) == 1 else 0

    def batches(self, shard: Shard, rows: Columns) -> Iterator[Batch]:
        with closing(self.originals(shard)) as originals:
            while batch := list(islice(originals, self.batch_size)):
                records = [original for _, original in batch]
                outputs = {
                    name: self.infer(records, name) for name in self.dataset.schema.sequences
                }
                for at, (number, original) in enumerate(batch):
                    self._check_variant_is_seen(number, original)
                    records[at] = original | self._predictions(outputs, at, number)
                yield batches.of(records)

    def infer(self, originals: list[Record], name: str) -> dict[str, Array]:
        """Every output of the model for one sequence feature of these records."""
        schema = self.dataset.schema
        one_hots = [
            schema.codec.decode(record[name], schema.length or int(record["length"]))
            for record in originals
        ]
        return self._call(one_hots)

    @contextmanager
    def checker(self, shard: Shard, rows: Columns, deep: bool) -> Iterator[Check]:
        def check(index: int, record: Record) -> None:
            original = find(index)
            check_carried(record, original, set())
            for name in self.dataset.schema.sequences:
                encoded = plain_sequence.encode(self.proven_letters(original, name), "float32")
                alone = self._call([np.frombuffer(encoded, np.float32).reshape(-1, 4)])
                for output in self.shapes:
                    expected, stored = alone[output][0], record[PREFIXES[name] + output]
                    slack = _TOLERANCE * np.abs(expected).max() + 1e-6
                    if not np.abs(stored.astype(np.float32) - expected).max() <= slack:
                        raise Mismatch(
                            f"the model gives another {quote(output)} for it alone. Export the "
                            "model for inference, with no dropout or batch statistics"
                        )

        with self.original_finder(shard, deep) as find:
            yield check

    @property
    def later_files(self) -> tuple[str, ...]:
        return tuple(table.file for table in self.tables)

    def observer(self, shard: Shard, output: Output) -> Observer | None:
        if not self.tables:
            return None
        return Collector(self.tables, shard, self.originals(shard), output)

    def conclude(self, observed: list[Any]) -> dict[str, Iterator[bytes]]:
        return {
            table.file: table.text([each[table.file] for each in observed]) for table in self.tables
        }

    def _check_variant_is_seen(self, number: int, original: Record) -> None:
        (spec,) = self.model.functions()[self.signature].inputs.values()
        if "position" in original and (length := (spec.shape or (None, None))[1]):
            middle = (original["start"] + original["end"]) // 2
            if not 0 <= original["position"] - middle + length // 2 < length:
                raise InputError(
                    f"--fit crops away the variant of {self.describe(number)}, whose window was "
                    "shifted. Build the variants with --edge pad."
                )

    def _call(self, one_hots: list[Array]) -> dict[str, Array]:
        function = self.model.functions()[self.signature]
        (spec,) = function.inputs.values()
        size, length, _ = spec.shape or (None, None, 4)
        batch = np.zeros((size or len(one_hots), length or len(one_hots[0]), 4), np.float32)
        for row, one_hot in zip(batch, one_hots, strict=False):
            half, rest = min(len(row), len(one_hot)) // 2, (min(len(row), len(one_hot)) + 1) // 2
            to, source = len(row) // 2, len(one_hot) // 2
            row[to - half : to + rest] = one_hot[source - half : source + rest]
        try:
            return function(batch)
        except tensorflow().errors.ResourceExhaustedError as error:
            raise GenobeamError(
                "The model ran out of memory. Lower --batch-size or --workers."
            ) from error
        except tensorflow().errors.OpError as error:
            lines = [
                line for line in error.message.splitlines() if line.strip() and "[[" not in line
            ]
            raise InputError(
                f"{self.model.folder} fails on a batch of shape {batch.shape}: "
                f"{quote(''.join(lines[-1:]), 300)}."
            ) from error

    def _predictions(self, outputs: dict[str, dict[str, Array]], at: int, number: int) -> Record:
        record: Record = {}
        for output, shape in self.shapes.items():
            values = {name: found[output][at].astype(np.float32) for name, found in outputs.items()}
            for name, value in values.items():
                if problem := _problem(value, shape, outputs[name][output].dtype.kind in "iu"):
                    raise GenobeamError(
                        f"The model's output {quote(output)} {problem} for the {name} of "
                        f"{self.describe(number)}. Mend the model, or choose other --outputs."
                    )
                record[PREFIXES[name] + output] = value.astype(np.float16)
            if count := self._ranked(shape):  # before rounding, which could make ties
                record[RANKING + output] = np.argsort(-values["sequence"], kind="stable")[:count]
            if "alt_sequence" in values:  # before rounding, which could swamp a small effect
                change = values["alt_sequence"].astype(np.float64) - values["sequence"]
                record[EFFECT + output] = change.reshape(-1, *(shape[-1:] or (1,))).sum(axis=0)
        return record


def _problem(value: Array, shape: tuple[int, ...], is_whole: bool) -> str | None:
    if value.shape != shape:
        return f"has the shape {value.shape}, where another record's had {shape},"
    if not np.isfinite(value).all():
        return "is NaN or infinite"
    if np.abs(value).max() >= _FLOAT16_LIMIT:
        return "is beyond float16's range"
    is_rounded = is_whole and (value.astype(np.float16) != value).any()
    return "has a whole number that float16 would round" if is_rounded else None
