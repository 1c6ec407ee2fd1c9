"""The source of `build`: windows of a FASTA, with their tracks."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from genobeam.commands.build import steps
from genobeam.core.arrays import Array, Columns
from genobeam.inputs import genome
from genobeam.inputs.files import InputFile
from genobeam.jobs import targets
from genobeam.jobs.source import Shard, Source, each_batch
from genobeam.records import batches
from genobeam.records.batches import Batch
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
    """The pickled function of each of the user's features. Only `batches` unpickles them."""

    def files(self) -> list[InputFile]:
        return [self.fasta]

    def batches(self, shard: Shard, rows: Columns) -> Iterator[Batch]:
        reader, schema = genome.reader(self.fasta), self.schema
        binned = targets.ShardTargets(self.store, shard) if self.store else None
        makers = {name: pickle.loads(packed) for name, packed in self.makers.items()}
        for _, windows in each_batch(shard, rows, schema):
            more: Batch = steps.read_letters(reader, windows)
            if binned is not None:
                more["target"] = [binned.take(strand) for strand in windows["strand"].tolist()]
            if self.umap is not None:
                more["umap"] = self._unmappable(self.umap, windows)
            if makers:
                plain = {name: column.tolist() for name, column in windows.items()} | more
                more |= batches.of(
                    steps.make_features(window, makers, schema.features)
                    for window in batches.rows(plain)
                )
            yield windows | more | steps.encode_letters(more, schema.codec)

    def _unmappable(self, grid: Grid, windows: Batch) -> Array:
        contig = np.array([grid.contigs.find(name) for name in windows["chrom"].tolist()])
        marked = grid.unmappable_bins(contig, windows["start"] + self.schema.crop)
        return np.where((windows["strand"] == "-")[:, None], marked[:, ::-1], marked)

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
