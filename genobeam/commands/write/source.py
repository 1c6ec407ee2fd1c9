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
from genobeam.records import batches, parser
from genobeam.records.batches import Batch
from genobeam.records.schema import Record, Schema
from genobeam.validation.checks import Check, Mismatch


@dataclass
class PartsSource(Source):
    paths: list[str]
    schema: Schema
    """Of the records in the parts."""
    places: Columns
    """Each record's `part`, `offset`, `size`, `digest` and `is_widened`, in record order."""

    def _schema_of(self, is_widened: bool) -> Schema:
        return self.schema.widened("target") if is_widened else self.schema

    def files(self) -> list[InputFile]:
        return []

    def batches(self, shard: Shard, rows: Columns) -> Iterator[Batch]:
        own = slice(shard.first, shard.first + shard.count)
        part, offset, size = (self.places[name][own] for name in ("part", "offset", "size"))
        ranges = {}
        for number in np.unique(part).tolist():
            first, last = offset[part == number].min(), (offset + size)[part == number].max()
            ranges[number] = first, storage.read(self.paths[number], int(first), int(last - first))
        widths = self.places["is_widened"][own].tolist()
        parse = {width: parser.Parser(self._schema_of(width)).parse for width in set(widths)}
        for places, planned in each_batch(shard, rows, self.schema):
            records = []
            for at in range(places.start, places.stop):
                first, content = ranges[part[at]]
                packed = content[offset[at] - first : offset[at] - first + size[at]]
                records.append(isal_zlib.decompress(packed))
            if len(parse) == 1:
                yield planned | parse[widths[0]](records)
            else:
                each = zip(widths[places], records, strict=True)
                yield planned | batches.of(batches.first(parse[w]([data])) for w, data in each)

    @contextmanager
    def checker(self, shard: Shard, rows: Columns, deep: bool) -> Iterator[Check]:
        def check(index: int, record: Record) -> None:
            given = int(self.places["digest"][shard.first + index])
            schema = self._schema_of(self.places["is_widened"][shard.first + index])
            if parts.digest(record, schema.features) != given:
                raise Mismatch("it differs from the element that WriteDataset was given")

        yield check
