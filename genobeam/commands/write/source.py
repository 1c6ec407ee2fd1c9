"""The source of `WriteDataset`: the records that wait in parts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from isal import isal_zlib

from genobeam import storage
from genobeam.commands.write import parts
from genobeam.core.arrays import Columns
from genobeam.inputs.files import InputFile
from genobeam.jobs.source import Shard, Source, each_batch
from genobeam.records import parser
from genobeam.records.batches import Batch
from genobeam.records.schema import Record, Schema
from genobeam.validation.checks import Check, Mismatch


@dataclass
class PartsSource(Source):
    paths: list[str]
    schema: Schema
    """Of the records in the parts."""
    places: Columns
    """Each record's `part`, `offset`, `size` and `digest`, in record order."""

    def files(self) -> list[InputFile]:
        return []

    def batches(self, shard: Shard, rows: Columns) -> Iterator[Batch]:
        own = slice(shard.first, shard.first + shard.count)
        part, offset, size = (self.places[name][own] for name in ("part", "offset", "size"))
        ranges = {}
        for number in np.unique(part).tolist():
            first, last = offset[part == number].min(), (offset + size)[part == number].max()
            ranges[number] = first, storage.read(self.paths[number], int(first), int(last - first))
        parse = parser.Parser(self.schema).parse
        for places, planned in each_batch(shard, rows, self.schema):
            records = []
            for at in range(places.start, places.stop):
                first, content = ranges[part[at]]
                packed = content[offset[at] - first : offset[at] - first + size[at]]
                records.append(isal_zlib.decompress(packed))
            yield planned | parse(records)

    @contextmanager
    def checker(self, shard: Shard, rows: Columns, deep: bool) -> Iterator[Check]:
        def check(index: int, record: Record) -> None:
            given = int(self.places["digest"][shard.first + index])
            if parts.digest(record, self.schema.features) != given:
                raise Mismatch("it differs from the element that WriteDataset was given")

        yield check
