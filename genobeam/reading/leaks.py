"""Finds the training records that leak, where what is held out is chosen at reading time."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress, count
from typing import NamedTuple

import numpy as np

from genobeam.arrays import TEXT, Array, Bools, Columns, Ints, numbered
from genobeam.dataset import plan_file
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.genome import Genome
from genobeam.intervals import Spans
from genobeam.records.encodings import ENCODINGS, UNKNOWN_CODE, reverse_complement
from genobeam.records.schema import Record, Schema
from genobeam.windows.homology import audit
from genobeam.windows.homology.audit import Audit
from genobeam.windows.homology.search import DEFAULT_IDENTITY, Thresholds
from genobeam.windows.windows import Drops, Origin, Windows

Chosen = tuple[StoredDataset, Bools]
"""A dataset, and which of its records."""

_MOST_BASES = 50_000_000
_MOST_BYTES = 1_000_000_000
"""More than either would hold up the start of training, on every rank."""

KINDS = {"leakage": "overlap", "homology": "near-copy"}
"""The option of a build that governs each kind of leak, and the kind's name."""

_CONTIG_SPACING = 1 << 36
_PAIRS_COMPARED = 3
_BASES_COMPARED = 200
_SAME_GENOME_IDENTITY = 0.8


class CopiedWindows(NamedTuple):
    """Training windows that have a near-copy, by their midpoints, and where each copy lies."""

    midpoints: Ints
    is_held_out: Bools
    starts: Ints
    ends: Ints


class SplitWindows:
    """A dataset's windows on one axis. All that are not in `train` splits are held out."""

    def __init__(self, dataset: StoredDataset, train: Sequence[str]) -> None:
        self.dataset, self._train, stored = dataset, train, dataset.manifest.splits
        self.is_train: Bools = np.repeat([name in train for name in stored], [*stored.values()])

    @cached_property
    def contigs(self) -> tuple[list[str], Ints]:
        """The names of the contigs that have a window, and each record's number among them."""
        return numbered(self.dataset.coordinates["chrom"])

    def on_axis(self, contig: Ints | None = None) -> Ints:
        """Returns the windows' starts and ends. `contig` gives each another contig's number."""
        offsets = (self.contigs[1] if contig is None else contig) * _CONTIG_SPACING
        return np.stack([offsets + self.dataset.coordinates[edge] for edge in ("start", "end")])

    def held_out(self) -> Spans:
        """Returns the bases of the held-out windows."""
        return Spans.union(*self.on_axis()[:, ~self.is_train])

    def at_midpoints(self, midpoints: Ints) -> Bools:
        """Returns which records are training windows with these midpoints."""
        starts, ends = self.on_axis()
        return self.is_train & np.isin((starts + ends) // 2, midpoints)

    def copies(self) -> CopiedWindows:
        """Reads the near-copies. A midpoint still names a window after it has been widened."""
        pairs = plan_file.table_of(self.dataset, "near_copies") or audit.read_table(b"", ())
        both_ways = self._copies(pairs, "", "other_"), self._copies(pairs, "other_", "")
        return CopiedWindows(*map(np.concatenate, zip(*both_ways, strict=True)))

    def _copies(self, pairs: Columns, own: str, other: str) -> list[Array]:
        """Returns the fields of `CopiedWindows` for the side of each pair with the prefix `own`."""
        train, numbers = np.array(self._train, TEXT), dict(zip(self.contigs[0], count()))
        ours, theirs = (
            np.array([numbers.get(name, -1) for name in pairs[side + "chrom"].tolist()], int)
            for side in (own, other)
        )
        midpoints = ours * _CONTIG_SPACING + (pairs[own + "start"] + pairs[own + "end"]) // 2
        starts = theirs * _CONTIG_SPACING + pairs[other + "copy_start"]
        is_held_out = ~np.isin(pairs[other + "split"], train)
        is_kept = np.isin(pairs[own + "split"], train) & (ours >= 0) & (theirs >= 0)
        fields = midpoints, is_held_out, starts, starts + pairs["shared_length"]
        return [field[is_kept] for field in fields]


def within(own: SplitWindows) -> dict[str, Bools]:
    """Returns, for each kind of leak, which training records leak into the dataset's own folds."""
    copies = own.copies()
    return {
        "leakage": own.is_train & own.held_out().overlaps(*own.on_axis()),
        "homology": own.at_midpoints(copies.midpoints[copies.is_held_out]),
    }


def between(
    own: SplitWindows, others: Sequence[SplitWindows], search: bool
) -> tuple[dict[str, Bools], bool]:
    """Returns which training records leak into what other datasets of the same genome hold out.

    Also returns whether a search for near-copies between them was wanted and could not be made.
    """
    held, unseen = [], []
    for other in (other for other in others if own.is_train.any() and not other.is_train.all()):
        ours, theirs = (set(each.dataset.contig_lengths.values()) for each in (own, other))
        if ours and theirs and ours.isdisjoint(theirs) and not _is_same_fasta(own, other):
            continue  # spares reading their coordinates
        if own.dataset.coordinates and other.dataset.coordinates:
            contig = _matching_contigs(own, other)
            if _is_same_fasta(own, other) or _has_same_bases(own, other, contig):
                starts, ends = places = other.on_axis(contig)
                held.append(places[:, ~other.is_train])
                # What both hold out was searched when this one was built.
                is_new = ~other.is_train & (own.held_out().covered(starts, ends) < ends - starts)
                unseen += [(other.dataset, is_new)] if is_new.any() else []
    if not held:
        return {}, False
    held_out, copies = Spans.union(*np.concatenate(held, axis=1)), own.copies()
    is_covered = 2 * held_out.covered(copies.starts, copies.ends) > copies.ends - copies.starts
    overlaps = own.is_train & held_out.overlaps(*own.on_axis())
    found = {"leakage": overlaps, "homology": own.at_midpoints(copies.midpoints[is_covered])}
    if search and unseen and (rest := own.is_train & ~overlaps).any():
        if (copied := _with_near_copies((own.dataset, rest), unseen)) is None:
            return found, True
        found["homology"] |= copied
    return found, False


def _with_near_copies(train: Chosen, held_out: Sequence[Chosen]) -> Bools | None:
    """Returns which records of `train` copy a held-out one, or None if they cannot be searched."""
    parts = [train, *held_out]
    sizes = [(d.coordinates["end"] - d.coordinates["start"])[which] for d, which in parts]
    if (
        not all(dataset.schema.sequences for dataset, _ in parts)
        or sum(each.sum() for each in sizes) > _MOST_BASES
        or sum(dataset.manifest.shard_bytes or 0 for dataset, _ in parts) > _MOST_BYTES
    ):
        return None
    pieces = [letters for part in parts for letters in _sequences(*part)]
    text, lengths = b"N".join(pieces), np.array([len(letters) for letters in pieces])
    contigs, ends = Contigs(("records",), np.array([len(text)])), np.cumsum(lengths + 1) - 1
    origin = Origin(np.zeros(len(ends), np.int64), ends - lengths, ends)
    windows = replace(
        Windows.of(Drops(contigs, origin), origin.start, origin.end),
        split=(np.arange(len(ends)) >= len(sizes[0])).astype(np.int16),
        split_names=("train", "test"),
    )
    edges = np.flatnonzero(np.diff(np.frombuffer(text, "S1") == b"N", prepend=False, append=False))
    options = train[0].manifest.options
    identity = options.get("homology_identity", DEFAULT_IDENTITY)
    thresholds = Thresholds(options.get("homology_length"), identity)
    with tempfile.TemporaryDirectory(prefix="genobeam-") as folder:
        with open(path := os.path.join(folder, "letters"), "wb") as file:
            file.write(text + b"\n")
        unknown = Spans(edges[::2], edges[1::2])
        genome = Genome.of_letters(path, contigs, unknown)
        try:
            pairs = Audit(genome, windows, thresholds).pairs(windows)
        except InputError as error:
            if error.code == "missing-extra":  # Numba, in an install of the readers alone
                return None
            raise
    found = np.zeros(len(train[1]), bool)
    found[np.flatnonzero(train[1])[pairs.other]] = True
    return found


def _sequences(dataset: StoredDataset, which: Bools) -> Iterator[bytes]:
    names = [dataset.schema.sequences[0], "length"]
    for numbers in map(dataset.numbers, dataset.manifest.splits):
        if (wanted := which[numbers.start : numbers.stop]).any():
            for record in compress(dataset.records(numbers, names), wanted):
                yield _letters(dataset.schema, record)


def _matching_contigs(own: SplitWindows, other: SplitWindows) -> Ints:
    """Returns own's number for the contig of each of other's records, or -1 if it has none."""
    ours, theirs = own.dataset.contig_lengths, other.dataset.contig_lengths
    names, numbers = tuple(own.contigs[0]), []
    contigs = Contigs(names, np.array([ours.get(name, 0) for name in names]))
    for name in other.contigs[0]:
        match = contigs.find(name)
        if match is None or len({int(contigs.lengths[match]), theirs.get(name, 0)} - {0}) > 1:
            match = -1
        numbers.append(match)
    return np.array(numbers)[other.contigs[1]]


def _is_same_fasta(own: SplitWindows, other: SplitWindows) -> bool:
    one, two = (each.dataset.manifest.inputs.get("fasta") for each in (own, other))
    return bool(one and two and one.hash == two.hash)


def _has_same_bases(own: SplitWindows, other: SplitWindows, contig: Ints) -> bool:
    """Tells whether two datasets are of one genome, by the bases of a few windows that overlap.

    Names do not tell human from mouse, and a Basenji dataset records no contig's length.
    """
    one, two = own.dataset, other.dataset
    (starts, ends), (their_starts, their_ends) = own.on_axis(), other.on_axis(contig)
    order = np.argsort(their_starts)
    following = their_starts[order].searchsorted(starts)
    ours = np.tile(np.arange(len(starts)), 2)
    theirs = order.take(np.append(following - 1, following), mode="clip")
    firsts = np.maximum(starts[ours], their_starts[theirs])
    shared = np.minimum(ends[ours], their_ends[theirs]) - firsts
    same = known = 0
    if one.schema.sequences and two.schema.sequences:
        # A shard without an index is read from its start, so early records cost the least.
        depths = _depths(one)[ours] + _depths(two)[theirs]
        best = np.lexsort([depths, -np.minimum(shared, _BASES_COMPARED)])[:_PAIRS_COMPARED]
        for pair in best[shared[best] > 0]:
            a = _codes(one, ours[pair])[firsts[pair] - starts[ours[pair]] :][: shared[pair]]
            b = _codes(two, theirs[pair])[firsts[pair] - their_starts[theirs[pair]] :][: len(a)]
            is_known = (a != UNKNOWN_CODE) & (b != UNKNOWN_CODE)
            same, known = same + (a == b)[is_known].sum(), known + is_known.sum()
    if not known:
        return bool(one.contig_lengths and two.contig_lengths)
    return same > _SAME_GENOME_IDENTITY * known


def _depths(dataset: StoredDataset) -> Ints:
    """Returns each record's place in its shard."""
    return np.concatenate([np.arange(shard.records) for shard in dataset.manifest.shards])


def _codes(dataset: StoredDataset, number: int) -> Array:
    """Returns a record's bases on the genome's plus strand, with A, C, G and T as 0 to 3."""
    (record,) = dataset.records(range(number, number + 1))
    letters = _letters(dataset.schema, record)
    is_minus = record.get("strand") == "-"
    return ENCODINGS["index"].encode(reverse_complement(letters) if is_minus else letters)


def _letters(schema: Schema, record: Record) -> bytes:
    return schema.codec.letters(record[schema.sequences[0]], schema.length or record["length"])
