"""Finds near-copies between two datasets from their records, so that it needs neither genome."""

import tempfile
from contextlib import closing
from typing import IO, NamedTuple

import numpy as np

from genobeam.arrays import TEXT, Array, Columns, Ints
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import counted
from genobeam.inputs.contigs import Contigs
from genobeam.intervals import Spans, select
from genobeam.records.encodings import reverse_complement
from genobeam.report.places import Copy, CopyWindow
from genobeam.windows.homology.audit import meaning
from genobeam.windows.homology.pairs import Pairs, find_identical_windows, find_pairs
from genobeam.windows.homology.search import Search, Thresholds, limit, scales
from genobeam.windows.homology.seeds import Bases

_FAR = 1 << 38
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
    limits: list[str]
    warnings: list[str]


def audit(ours: StoredDataset, theirs: StoredDataset, name: str, thresholds: Thresholds) -> Across:
    """Searches two datasets, which both hold sequence, for near-copies of each other's windows.

    The two training splits are not compared with each other.
    """
    rows = [_rows(ours), _rows(theirs)]
    chrom, start, end = (
        np.concatenate([r[key] for r in rows]) for key in ("chrom", "start", "end")
    )
    names = [*ours.manifest.splits, *theirs.manifest.splits]
    counts = [*ours.manifest.splits.values(), *theirs.manifest.splits.values()]
    split, first_other = np.repeat(np.arange(len(names)), counts), len(rows[0]["start"])
    is_theirs = np.arange(len(split)) >= first_other

    # Windows that overlap are laid over each other, or they would count as copies of a repeat.
    far = _FAR * (np.unique(chrom, return_inverse=True)[1] + is_theirs * len(chrom))
    merged = Spans.union(far + start, far + end)
    layout = Contigs(("",) * len(merged), merged.ends - merged.starts)
    stretch = np.searchsorted(merged.starts, far + start, "right") - 1
    places = layout.offsets[stretch] + far + start - merged.starts[stretch]
    spans = places, places + end - start
    is_held_out = np.array([own != "train" for own in names])[split]

    def union(which: Array) -> Spans:
        return Spans.union(*select(spans, which))

    tasks = []
    for number, own in enumerate(names):
        is_other = is_theirs != (number >= len(ours.manifest.splits))
        tasks.append((union(is_other & (is_held_out | (own != "train"))), union(split == number)))
    with tempfile.NamedTemporaryFile(prefix="genobeam-") as file:
        _write(ours, places[:first_other], file)
        _write(theirs, places[first_other:], file)
        bases = Bases(file.name, layout, layout.offsets, layout.lengths + 1)
        parts, limits = find_identical_windows(bases, spans, split, thresholds), list[str]()
        for length, members, shortest in scales(thresholds, spans):
            search = Search(bases, union(members), length, thresholds.identity, None)
            found = search.run(tasks, None if shortest is None else union(shortest))
            parts += find_pairs(found, spans, split, thresholds)
            limits += filter(None, [limit(union(members), length, thresholds.identity)])
    pairs = Pairs.joined(parts)
    is_across = is_theirs[pairs.one] & ~is_theirs[pairs.other]
    pairs = pairs.take(is_across & (is_held_out[pairs.one] | is_held_out[pairs.other]))
    pairs = pairs.turned(is_theirs[pairs.one])

    kinds, shared = split[pairs.one] * len(names) + split[pairs.other], []
    for kind in np.unique(kinds).tolist():
        windows = (len(np.unique(side[kinds == kind])) for side in (pairs.one, pairs.other))
        shared.append(SharedWindows(names[kind // len(names)], names[kind % len(names)], *windows))

    def end_of(window: int, copy_start: int) -> CopyWindow:
        low, high = int(start[window]), int(end[window])
        copy_start += low - int(places[window])
        return CopyWindow(names[split[window]], str(chrom[window]), low, high, copy_start)

    name_of = np.array(names)[split]
    leaks = pairs.take(name_of[pairs.one] != name_of[pairs.other])
    listed = leaks.take(np.argsort(-leaks.shared, kind="stable")[:_LISTED])
    longest = [
        Copy(end_of(one, at), end_of(other, other_at), "-" if reverse else "+", size, identity)
        for one, other, size, identity, reverse, at, other_at in zip(
            *(column.tolist() for column in listed), strict=True
        )
    ]
    worded = meaning(thresholds.common_length(end - start), thresholds.identity)
    warnings = []
    sides = (
        (leaks.one, ~is_theirs, "this dataset", name),
        (leaks.other, is_theirs, name, "this one"),
    )
    for side, is_own, owner, other in sides:
        if count := int(is_held_out[np.unique(side)].sum()):
            total = counted(int((is_held_out & is_own).sum()), "held-out window")
            warnings.append(
                f"Near-copies: {count:,} of {total} of {owner} {'has' if count == 1 else 'have'} "
                f"a near-copy in a different split of {other} ({worded}). To train on both, build "
                "one with --splits-from the other, and with --alignment if their genomes differ."
            )
    return Across(worded, shared, longest, limits, warnings)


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
