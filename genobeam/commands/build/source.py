"""The source of `build`: windows of a FASTA, with their tracks."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from genobeam.commands.build import steps
from genobeam.core.arrays import Columns
from genobeam.inputs import genome
from genobeam.inputs.files import InputFile
from genobeam.jobs import targets
from genobeam.jobs.source import Shard, Source, each_row
from genobeam.records.schema import Record, Schema
from genobeam.tracks.grid import Grid
from genobeam.tracks.store import TrackStore
from genobeam.validation import plain_sequence, plain_targets
from genobeam.validation.checks import Check, Mismatch


@dataclass
class GenomeSource(Source):
    fasta: InputFile
    schema: Schema
    store: TrackStore | None = None
    umap: Grid | None = None
    """Given where records are to hold their unmappable bins."""

    makers: dict[str, bytes] = field(default_factory=dict)
    """The pickled function of each of the user's features. Only `records` unpickles them."""

    def files(self) -> list[InputFile]:
        return [self.fasta]

    def records(self, shard: Shard, rows: Columns) -> Iterator[Record]:
        reader, schema = genome.reader(self.fasta), self.schema
        binned = targets.ShardTargets(self.store, shard) if self.store else None
        makers = {name: pickle.loads(packed) for name, packed in self.makers.items()}
        for window in each_row(shard, rows):
            window |= steps.read_letters(reader, window)
            if binned is not None:
                window["target"] = binned.take(window["strand"])
            if self.umap is not None:
                place = [[self.umap.contigs.find(window["chrom"])], [window["start"] + schema.crop]]
                marked = self.umap.unmappable_bins(*np.array(place))[0]
                window["umap"] = marked[::-1] if window["strand"] == "-" else marked
            window |= steps.make_features(window, makers, schema.features)
            yield window | steps.encode_letters(window, schema.codec)

    @contextmanager
    def checker(self, shard: Shard, rows: Columns, deep: bool) -> Iterator[Check]:
        prepared = genome.reader(self.fasta).genome
        binned = targets.TargetsChecker(self.store, shard, deep) if self.store else None

        def check(index: int, record: Record) -> None:
            plain_sequence.check(prepared, record, self.schema.encoding)
            if binned is not None:
                binned.check(index, record["target"], record["strand"])
            if self.umap is not None:
                contig = plain_sequence.contig_number(prepared, record["chrom"])
                marked = plain_targets.unmappable_bins(
                    self.umap, contig, record["start"] + self.schema.crop
                )
                if (record["umap"] != (marked[::-1] if record["strand"] == "-" else marked)).any():
                    raise Mismatch("its umap differs from the unmappable regions")

        yield check
