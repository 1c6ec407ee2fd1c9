"""The source of `build`: windows of a FASTA, with their tracks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from genobeam.core.arrays import Columns
from genobeam.inputs import genome
from genobeam.inputs.files import InputFile
from genobeam.jobs import targets
from genobeam.jobs.source import Shard, Source, each_row
from genobeam.records.encodings import ENCODINGS, reverse_complement
from genobeam.records.schema import Record
from genobeam.tracks.grid import Grid
from genobeam.tracks.store import TrackStore
from genobeam.validation import plain_sequence, plain_targets
from genobeam.validation.checks import Check, Mismatch


def read_letters(reader: genome.GenomeReader, window: Record) -> dict[str, bytes]:
    """A window's `sequence` on its strand and, for a variant, its `alt_sequence`."""
    chrom, start, end = window["chrom"], int(window["start"]), int(window["end"])
    bases = reader.fetch(chrom, start, end)
    if "alt" not in window or "position" not in window:
        return {"sequence": reverse_complement(bases) if window["strand"] == "-" else bases}
    position = int(window["position"])
    left = (bases[: position - start] + window["alt"].encode())[: end - start]
    after_ref = position + len(window["ref"])
    right = reader.fetch(chrom, after_ref, after_ref + end - start - len(left))
    return {"sequence": bases, "alt_sequence": left + right}


@dataclass
class GenomeSource(Source):
    fasta: InputFile
    encoding: str
    crop: int
    store: TrackStore | None = None
    umap: Grid | None = None
    """Given where records are to hold their unmappable bins."""

    def files(self) -> list[InputFile]:
        return [self.fasta]

    def records(self, shard: Shard, rows: Columns) -> Iterator[Record]:
        reader, encode = genome.reader(self.fasta), ENCODINGS[self.encoding].encode
        binned = targets.ShardTargets(self.store, shard) if self.store else None
        for row in each_row(shard, rows):
            record = {name: encode(bases) for name, bases in read_letters(reader, row).items()}
            if binned is not None:
                record["target"] = binned.take(row["strand"])
            if self.umap is not None:
                window = [[self.umap.contigs.find(row["chrom"])], [row["start"] + self.crop]]
                marked = self.umap.unmappable_bins(*np.array(window))[0]
                record["umap"] = marked[::-1] if row["strand"] == "-" else marked
            yield row | record

    @contextmanager
    def checker(self, shard: Shard, rows: Columns, deep: bool) -> Iterator[Check]:
        prepared = genome.reader(self.fasta).genome

        def check(index: int, record: Record) -> None:
            plain_sequence.check(prepared, record, self.encoding)
            if self.store is not None:
                row = shard.first + index
                targets.check(self.store, row, record["target"], record["strand"], deep)
            if self.umap is not None:
                contig = prepared.contigs.names.index(record["chrom"])
                marked = plain_targets.unmappable_bins(
                    self.umap, contig, record["start"] + self.crop
                )
                if (record["umap"] != (marked[::-1] if record["strand"] == "-" else marked)).any():
                    raise Mismatch("its umap differs from the unmappable regions")

        yield check
