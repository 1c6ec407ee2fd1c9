"""Finds near-copies between two datasets from their records, so that it needs neither genome."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from typing import IO, NamedTuple

import numpy as np

from genobeam.arrays import TEXT, Array, Columns, Ints, distinct
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import counted
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.genome import Genome
from genobeam.intervals import Spans, select
from genobeam.records.encodings import reverse_complement
from genobeam.report.places import SIDES, Copy, copy_rows
from genobeam.windows.homology.audit import meaning
from genobeam.windows.homology.identical import short_copies
from genobeam.windows.homology.pairs import Pairs, WindowIndex
from genobeam.windows.homology.search import Matches, Thresholds, searches

_LONGEST_CONTIG = 1 << 38
_LISTED = 100


class SharedWindows(NamedTuple):
    """How many windows of a split of each dataset have a near-copy in the other's split."""

    split: str
    other_split: str
    windows: int
    other_windows: int


class Across(NamedTuple):
    """The near-copies between two datasets."""

    meaning: str
    splits: list[SharedWindows]
    longest: list[Copy]
    """Of the pairs whose splits have different names."""
    warnings: list[str]


def audit(ours: StoredDataset, theirs: StoredDataset, name: str, thresholds: Thresholds) -> Across:
    """Searches two datasets, which both hold sequence, for near-copies of each other's windows.

    The two training splits are not compared with each other.
    """
    records = _Records(ours, theirs)
    pairs = _search(records, thresholds)
    name_of = np.array(records.split_names)[records.split]
    leaks = pairs.take(name_of[pairs.one] != name_of[pairs.other])
    listed = leaks.take(np.argsort(-leaks.shared, kind="stable")[:_LISTED])
    worded = meaning(thresholds.common_length(records.end - records.start), thresholds.identity)
    warnings = list(_warnings(records, leaks, name, worded))
    return Across(worded, _counts(records, pairs), _copies(records, listed), warnings)


class _Records:
    """The records of both datasets, ours first, laid out on the contigs of a temporary genome.

    Records that overlap are laid over each other, or they would count as copies of a repeat.
    """

    def __init__(self, ours: StoredDataset, theirs: StoredDataset) -> None:
        self.ours, self.theirs, rows = ours, theirs, [_rows(ours), _rows(theirs)]
        self.chrom, self.start, self.end = (
            np.concatenate([each[key] for each in rows]) for key in ("chrom", "start", "end")
        )
        self.split_names = [*ours.manifest.splits, *theirs.manifest.splits]
        counts = [*ours.manifest.splits.values(), *theirs.manifest.splits.values()]
        self.split = np.repeat(np.arange(len(counts)), counts)
        self.is_theirs = self.split >= len(ours.manifest.splits)
        self.is_held_out = np.array([name != "train" for name in self.split_names])[self.split]

        contig = np.unique(self.chrom, return_inverse=True)[1] + self.is_theirs * len(self.chrom)
        starts, lengths = contig * _LONGEST_CONTIG + self.start, self.end - self.start
        merged = Spans.union(starts, starts + lengths)
        self.contigs = Contigs(("",) * len(merged), merged.ends - merged.starts)
        stretch = np.searchsorted(merged.starts, starts, "right") - 1
        places = self.contigs.offsets[stretch] + starts - merged.starts[stretch]
        self.spans = places, places + lengths

    def bases_of(self, which: Array) -> Spans:
        """Returns the bases of some records, in the temporary genome."""
        return Spans.union(*select(self.spans, which))


def _search(records: _Records, thresholds: Thresholds) -> Pairs:
    """Returns the pairs across the datasets, with ours as `one`."""
    spans, split = records.spans, records.split
    is_theirs, is_held_out, tasks = records.is_theirs, records.is_held_out, []
    for number, name in enumerate(records.split_names):
        is_other = is_theirs != (number >= len(records.ours.manifest.splits))
        queries = records.bases_of(is_other & (is_held_out | (name != "train")))
        tasks.append((queries, records.bases_of(split == number)))
    with tempfile.NamedTemporaryFile(prefix="genobeam-") as file:
        _write(records.ours, spans[0][~is_theirs], file)
        _write(records.theirs, spans[0][is_theirs], file)
        genome = Genome.of_letters(file.name, records.contigs, Spans.union())
        parts = [short_copies(genome, spans, split, thresholds)]
        parts += [search.matches(tasks) for search in searches(genome, spans, thresholds)]
    pairs = WindowIndex(spans, split, thresholds).pairs(Matches.joined(parts))
    is_across = is_theirs[pairs.one] & ~is_theirs[pairs.other]
    pairs = pairs.take(is_across & (is_held_out[pairs.one] | is_held_out[pairs.other]))
    return pairs.turned(is_theirs[pairs.one])


def _counts(records: _Records, pairs: Pairs) -> list[SharedWindows]:
    names, counts = records.split_names, []
    kinds = records.split[pairs.one] * len(names) + records.split[pairs.other]
    for kind in np.unique(kinds).tolist():
        windows = (len(distinct(side[kinds == kind])) for side in (pairs.one, pairs.other))
        counts.append(SharedWindows(names[kind // len(names)], names[kind % len(names)], *windows))
    return counts


def _copies(records: _Records, pairs: Pairs) -> list[Copy]:
    strands = np.where(pairs.reverse, "-", "+")
    table = {"strand": strands, "shared_length": pairs.shared, "identity": pairs.identity}
    for side, which in zip(SIDES, (pairs.one, pairs.other), strict=True):
        table[side + "split"] = np.array(records.split_names)[records.split[which]]
        table[side + "chrom"] = records.chrom[which]
        table[side + "start"], table[side + "end"] = records.start[which], records.end[which]
    return copy_rows(table, range(len(strands)))


def _warnings(records: _Records, leaks: Pairs, name: str, worded: str) -> Iterator[str]:
    for side, is_own, owner, other in (
        (leaks.one, ~records.is_theirs, "this dataset", name),
        (leaks.other, records.is_theirs, name, "this one"),
    ):
        if count := int(records.is_held_out[distinct(side)].sum()):
            total = counted(int((records.is_held_out & is_own).sum()), "held-out window")
            yield (
                f"Near-copies: {count:,} of {total} of {owner} {'has' if count == 1 else 'have'} "
                f"a near-copy in a different split of {other} ({worded}). To train on both, build "
                "one with --splits-from the other, and with --alignment if their genomes differ."
            )


def _rows(dataset: StoredDataset) -> Columns:
    """Returns a dataset's coordinates. Where it has none, each record is a contig of its own."""
    if dataset.coordinates:
        return dataset.coordinates
    count = sum(dataset.manifest.splits.values())
    lengths = np.full(count, dataset.schema.length or 0)
    if dataset.schema.length is None:
        lengths = np.array([record["length"] for record in dataset.records(range(count))])
    names = np.array([f"record {number}" for number in range(count)], TEXT)
    return {"chrom": names, "start": np.zeros(count, np.int64), "end": lengths}


def _write(dataset: StoredDataset, places: Ints, file: IO[bytes]) -> None:
    """Writes each record's letters, on the plus strand, at its place in a file."""
    schema = dataset.schema
    with closing(dataset.records(range(len(places)))) as records:
        for place, record in zip(places.tolist(), records, strict=True):
            length = schema.length or int(record["length"])
            letters = schema.codec.letters(record[schema.sequences[0]], length)
            file.seek(place)
            file.write(reverse_complement(letters) if record.get("strand") == "-" else letters)
    file.flush()
