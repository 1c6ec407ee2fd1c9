"""The source of `build`: windows of a FASTA, with their tracks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from genobeam.arrays import Array, Columns
from genobeam.errors import quote
from genobeam.inputs import genome
from genobeam.inputs.files import InputFile
from genobeam.jobs import plain_sequence, plain_targets
from genobeam.jobs.source import Check, Mismatch, Shard, Source
from genobeam.records.encodings import ENCODINGS, reverse_complement
from genobeam.records.schema import Record
from genobeam.tracks.formats import open_track
from genobeam.tracks.grid import Grid
from genobeam.tracks.store import TrackStore
from genobeam.windows.order import salted_hash

_BATCH_BYTES = 32 << 20
_SAMPLED_TRACKS = 3


def read_window(
    reader: genome.GenomeReader, chrom: str, start: int, end: int, strand: str
) -> bytes:
    bases = reader.fetch(chrom, start, end)
    return reverse_complement(bases) if strand == "-" else bases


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
        reader, codec = genome.reader(self.fasta), ENCODINGS[self.encoding]
        windows = [rows[name].tolist() for name in ("chrom", "start", "end", "strand")]
        targets = stored_targets(self.store, shard, windows[3]) if self.store else None
        for at, (chrom, start, end, strand) in enumerate(zip(*windows, strict=True)):
            bases = read_window(reader, chrom, start, end, strand)
            record = {"sequence": codec.encode(bases)}
            if "alt" in rows:
                position, ref, alt = (rows[name][at] for name in ("position", "ref", "alt"))
                right = reader.fetch(
                    chrom, position + len(ref), max(end - len(alt), position) + len(ref)
                )
                changed = bases[: position - start] + alt.encode() + right
                record["alt_sequence"] = codec.encode(changed[: end - start])
            if targets is not None:
                record["target"] = next(targets)
            if self.umap is not None:
                window = np.array([[self.umap.contigs.find(chrom)], [start + self.crop]])
                record["umap"] = self.umap.unmappable_bins(*window)[
                    0, :: -1 if strand == "-" else 1
                ]
            yield record

    @contextmanager
    def checker(self, shard: Shard, rows: Columns, deep: bool) -> Iterator[Check]:
        prepared = genome.prepare(self.fasta)

        def check(index: int, record: Record) -> None:
            check_sequences(prepared, record, self.encoding)
            if self.store is not None:
                check_targets(self.store, shard.first + index, record["target"], record, deep)
            if self.umap is not None:
                contig = prepared.contigs.names.index(record["chrom"])
                marked = plain_targets.unmappable_bins(
                    self.umap, contig, record["start"] + self.crop
                )
                if not np.array_equal(
                    record["umap"], marked[::-1] if _is_minus(record) else marked
                ):
                    raise Mismatch("its umap differs from the unmappable regions")

        yield check


def stored_targets(store: TrackStore, shard: Shard, strands: list[str]) -> Iterator[Array]:
    """Each record's (bins, tracks), turned to its strand."""
    pairs = [track.spec.strand_pair for track in store.tracks]
    step = max(1, _BATCH_BYTES // (2 * store.grid.bins * len(pairs)))
    for at in range(0, shard.count, step):
        batch = store.read(shard.first + at, min(step, shard.count - at))
        for target, strand in zip(batch, strands[at : at + step], strict=True):
            yield target[::-1].take(pairs, axis=1) if strand == "-" else target


def check_sequences(prepared: genome.Genome, record: Record, encoding: str) -> None:
    chrom, start, end = record["chrom"], int(record["start"]), int(record["end"])
    letters = plain_sequence.read(prepared, chrom, start, end)
    expected = {
        "sequence": plain_sequence.opposite_strand(letters) if _is_minus(record) else letters
    }
    if "alt_sequence" in record:
        middle, removed = (end - start) // 2, len(record["ref"])
        longer = plain_sequence.read(prepared, chrom, start, end + removed)
        changed = longer[:middle] + record["alt"] + longer[middle + removed :]
        expected["alt_sequence"] = changed[: end - start]
    for name, letters in expected.items():
        if record[name].tobytes() != plain_sequence.encode(letters, encoding):
            raise Mismatch(f"its {name} differs from the FASTA at {chrom}:{start}-{end}")


def check_targets(store: TrackStore, row: int, target: Array, record: Record, deep: bool) -> None:
    """Compares the (bins, tracks) of the dataset's record number `row` with per-base values."""
    contig, start = int(store.contig[row]), int(store.start[row])
    columns = np.argsort(salted_hash(str(row), np.arange(len(store.tracks))))
    for column in columns[: None if deep else _SAMPLED_TRACKS].tolist():
        stored, track = target[:, column], store.tracks[column]
        if _is_minus(record):
            stored, track = stored[::-1], store.tracks[track.spec.strand_pair]
        with open_track(track.file, store.grid.contigs) as file:
            low, high = plain_targets.bounds(
                file, track.spec, store.grid, store.rules, contig, start
            )
        if (wrong := ~((low <= stored) & (stored <= high))).any():
            at = int(wrong.argmax())
            raise Mismatch(
                f"track {quote(track.spec.identifier)} is {stored[at]} at "
                f"{store.grid.contigs.names[contig]}:{start + at * store.grid.width}, where its "
                f"file gives {low[at]}. If this recurs, run 'genobeam cache --clear'"
            )


def _is_minus(record: Record) -> bool:
    return bool(record.get("strand") == "-")
