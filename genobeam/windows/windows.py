"""A set of windows, their order, and the account of those left out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, pairwise
from typing import Any, Self

import numpy as np

from genobeam import tsv
from genobeam.arrays import TEXT, Array, Bools, Columns, Ints, coded, salted_hash
from genobeam.inputs.bad_rows import BadRow
from genobeam.inputs.contigs import Contigs
from genobeam.intervals import Spans

DROPPED_HEADER = b"chrom\tstart\tend\tline\treason\n"
_DROPPED_COLUMNS: dict[str, Any] = {
    "chrom": TEXT,
    "start": int,
    "end": int,
    "line": int,
    "reason": TEXT,
}
SHORTEST_ELEMENT = 32
"""A shorter stretch that varies among a library's sequences is taken for a barcode."""
_BATCH = 100_000
_PART = 1 << 16


@dataclass(frozen=True)
class Windows:
    """A table of windows, held as one array for each column."""

    contig: Ints
    start: Ints
    """Of the stored bases; negative where padded."""
    end: Ints
    minus: Bools
    origin: Ints
    """Each window's index in `drops.origin`."""
    split: Array
    """Each window's index in `split_names`."""
    features: Columns
    """Further features, such as `name` and `label`."""
    drops: "Drops"
    split_names: tuple[str, ...] = ()
    folds: dict[str, list[str]] = field(default_factory=dict)
    """Where folds are held out, the splits that make up each of train, valid and test."""
    flanks: tuple[int, int] = (0, 0)
    """In a library, the real bases at each end of a window that are no part of its element."""

    @classmethod
    def of(cls, drops: "Drops", start: Ints, end: Ints, features: Columns | None = None) -> Self:
        """Returns one forward window, in no split yet, for each tile or row of `drops.origin`."""
        count = len(start)
        minus, split = np.zeros(count, bool), np.zeros(count, np.int16)
        origin, contig = np.arange(count), np.asarray(drops.origin.contig, np.int64)
        return cls(contig, start, end, minus, origin, split, features or {}, drops)

    def __len__(self) -> int:
        return len(self.start)

    @property
    def contigs(self) -> Contigs:
        """The genome's contigs, which `contig` numbers."""
        return self.drops.contigs

    def take(self, which: Array | slice) -> Self:
        """Returns the windows that a mask, a list of numbers or a slice chooses."""
        arrays = ("contig", "start", "end", "minus", "origin", "split")
        features = {name: column[which] for name, column in self.features.items()}
        return replace(self, features=features, **{n: getattr(self, n)[which] for n in arrays})

    def each(self, compute: Callable[[Self], Array]) -> Array:
        """Computes a value for each window, a few windows at a time, which takes little memory."""
        places = replace(self, features={})
        first = compute(places.take(slice(_PART)))
        values = np.empty(len(self), first.dtype)
        values[:_PART] = first
        for at in range(_PART, len(self), _PART):
            values[at : at + _PART] = compute(places.take(slice(at, at + _PART)))
        return values

    def drop(self, which: Bools, reason: str) -> Self:
        """Returns the windows without these, which are entered in `drops` with the reason."""
        if not which.any():
            return self
        self.drops.add(reason, self.origin[which])
        return self.take(~which)

    def on_axis(self, crop: int = 0) -> tuple[Ints, Ints]:
        """Returns each window's real bases, less `crop` a side, on the contigs' common axis."""
        return self.contigs.on_axis(self.contig, self.start + crop, self.end - crop)

    @cached_property
    def bases(self) -> list[Spans]:
        """The stored bases of each split, on the contigs' common axis."""
        shifts = np.arange(len(self.split_names) + 1) * int((self.contigs.lengths + 1).sum())
        starts = self.each(lambda part: part.on_axis()[0] + shifts[part.split])
        ends = self.each(lambda part: part.on_axis()[1] + shifts[part.split])
        laid_apart = Spans.union(starts, ends)
        bounds = pairwise(laid_apart.starts.searchsorted(shifts).tolist())
        parts = (laid_apart.take(slice(*each)) for each in bounds)
        return [Spans(p.starts - by, p.ends - by) for p, by in zip(parts, shifts, strict=False)]

    @property
    def splits_overlap(self) -> bool:
        """Whether any base is in two splits."""
        return sum(spans.size for spans in self.bases) > Spans.joined(self.bases).size

    def elements(self) -> tuple[Ints, Ints]:
        """Returns `on_axis` less the flanks, in each window that is long enough to have them."""
        (starts, ends), (left, right) = self.on_axis(), self.flanks
        if not (left or right):
            return starts, ends
        has_flanks = ends - starts >= left + SHORTEST_ELEMENT + right
        return starts + left * has_flanks, ends - right * has_flanks

    def counts(self) -> dict[str, int]:
        """Returns the number of windows in each split."""
        counts = np.bincount(self.split, minlength=len(self.split_names))
        return dict(zip(self.split_names, counts.tolist(), strict=True))

    def counts_by_genome(self) -> dict[str, dict[str, int]]:
        """Returns how many windows each genome has in each split, or nothing for a single FASTA."""
        genomes, splits = self.contigs.genomes, self.split_names
        if not genomes:
            return {}
        cells = (self.contigs.genome_of * len(splits))[self.contig]
        cells += self.split
        counts = np.bincount(cells, minlength=len(genomes) * len(splits)).reshape(len(genomes), -1)
        rows = (dict(zip(splits, row, strict=True)) for row in counts.tolist())
        return dict(zip(genomes, rows, strict=True))

    def ranks(self) -> Ints:
        """Returns each split's rank. Where two splits clash, the one of lower rank gives way.

        Train gives way to valid, valid to test, and a fold to those numbered above it. Folds that
        make up one of the three share its rank.
        """
        if self.folds:
            rank = {name: at for at, names in enumerate(self.folds.values()) for name in names}
            return np.array([rank[name] for name in self.split_names])
        is_late = [name in ("valid", "test") for name in self.split_names]
        return np.argsort(np.argsort(is_late, kind="stable"))

    def training_splits(self) -> Bools:
        """Returns whether each split is train, or one of the folds that make it up."""
        return np.isin(self.split_names, self.folds.get("train", ["train"]))

    def contig_lengths(self) -> dict[str, int]:
        """Returns the lengths of the contigs that have windows, kept or dropped."""
        used = np.zeros(len(self.contigs.names), bool)
        used[self.drops.origin.contig] = True
        names = compress(self.contigs.names, used.tolist())
        return dict(zip(names, self.contigs.lengths[used].tolist(), strict=True))

    def columns(self) -> Columns:
        """Returns the features that are known before any base is read."""
        places = self.contigs.columns(self.contig)
        return {
            "chrom": places.pop("chrom"),
            "start": self.start,
            "end": self.end,
            "strand": coded(["+", "-"], self.minus.view(np.uint8)),
            **places,
            **self.features,
        }


@dataclass(frozen=True)
class Origin:
    """The tiles or rows that windows came from, as the user would recognise them."""

    contig: Array
    start: Array
    end: Array
    line: Ints | None = None


@dataclass
class Drops:
    """Every tile or row that is not in the dataset, with the reason."""

    contigs: Contigs
    origin: Origin
    bad_rows: list[BadRow] = field(default_factory=list)
    _groups: list[tuple[str, Ints]] = field(default_factory=list)

    def add(self, reason: str, origins: Ints) -> None:
        """Notes that some tiles or rows, by their index in `origin`, were left out."""
        if len(origins):
            self._groups.append((reason, origins))

    def counts(self) -> dict[str, int]:
        """Returns how many were left out for each reason."""
        counts = Counter(row.reason for row in self.bad_rows)
        for reason, origins in self._groups:
            counts[reason] += len(origins)
        return dict(counts)

    def columns(self) -> Columns:
        """Returns `chrom`, `start`, `end`, `line` (0 for a tile) and `reason`, where known."""
        bad = [(row.chrom, row.start, row.end, row.line, row.reason) for row in self.bad_rows]
        known, origin, groups = dropped_columns(bad), self.origin, self._groups
        rows = np.concatenate([np.zeros(0, np.int64), *(origins for _, origins in groups)])
        line = np.zeros(len(rows), np.int64) if origin.line is None else origin.line[rows]
        own, reason = np.arange(count := len(known["line"])), np.arange(len(groups))
        reason = reason.repeat([len(origins) for _, origins in groups])
        names = [*known["chrom"].tolist(), *self.contigs.names]
        reasons = [*known["reason"].tolist(), *(reason for reason, _ in groups)]
        return {
            "chrom": coded(names, np.append(own, origin.contig[rows].astype(np.int64) + count)),
            "start": np.append(known["start"], origin.start[rows]),
            "end": np.append(known["end"], origin.end[rows]),
            "line": np.append(known["line"], line),
            "reason": coded(reasons, np.append(own, reason + count)),
        }

    def table(self) -> Iterator[bytes]:
        """Yields the content of dropped.tsv."""
        yield DROPPED_HEADER
        for row in self.bad_rows:
            yield tsv.line(row.chrom, row.start, row.end, row.line, row.reason)
        origin, names = self.origin, self.contigs.names
        for reason, origins in self._groups:
            for at in range(0, len(origins), _BATCH):
                part = origins[at : at + _BATCH]
                used, contig = np.unique(origin.contig[part], return_inverse=True)
                chrom = coded(tsv.cells([names[number] for number in used.tolist()]), contig)
                blank, why = (coded([text], np.zeros(len(part), np.uint8)) for text in ("", reason))
                line = blank if origin.line is None else origin.line[part]
                yield tsv.lines(chrom, origin.start[part], origin.end[part], line, why)


def formatted_rows(line: str, columns: Columns) -> Iterator[bytes]:
    """Yields a table's text in batches. `line` formats a row; contigs' names are escaped."""
    for at in range(0, len(columns["chrom"]), _BATCH):
        cells = {name: column[at : at + _BATCH].tolist() for name, column in columns.items()}
        for name in cells.keys() & {"chrom", "other_chrom"}:
            cells[name] = tsv.cells(cells[name])
        yield "".join([line % row for row in zip(*cells.values(), strict=True)]).encode()


def dropped_columns(rows: Iterable[Sequence[Any]]) -> Columns:
    """Returns rows of dropped.tsv as columns, leaving out those that name no place."""
    placed = []
    for chrom, start, end, line, reason in rows:
        with suppress(ValueError, OverflowError):
            numbers = np.array([int(start), int(end), int(line or 0)], np.int64)
            placed.append((chrom, *numbers.tolist(), reason))
    return {
        name: np.array([row[at] for row in placed], dtype)
        for at, (name, dtype) in enumerate(_DROPPED_COLUMNS.items())
    }


def window_hashes(windows: Windows, salt: str) -> Array:
    """Returns a uint64 for each window, which depends only on where it lies."""
    return place_hashes(windows.contigs, windows.contig, windows.start, windows.end, salt)


def place_hashes(contigs: Contigs, contig: Ints, start: Ints, end: Ints, salt: str) -> Array:
    """Returns a uint64 for each interval, from its contig's name and its coordinates."""
    return salted_hash(salt, contigs.hashes[contig], start, end)


def in_record_order(windows: Windows, seed: int, shuffle: bool) -> Windows:
    """Returns the windows grouped by split, and within each shuffled or as they were."""
    if not shuffle:
        return windows.take(np.argsort(windows.split, kind="stable"))
    # One number holds the split, most of the hash and the index, since numbers sort far sooner.
    salt, bits = f"order:{seed}", len(windows).bit_length()
    top = max(int(windows.split.max(initial=0)).bit_length(), 1)

    def key(part: Windows) -> Array:
        hashes = window_hashes(part, salt) >> top + bits << bits
        return np.asarray(hashes | part.split.astype(np.uint64) << 64 - top)

    keys = windows.each(key)
    keys |= np.arange(len(keys), dtype=np.uint64)
    keys.sort()
    ties = np.flatnonzero(keys[1:] ^ keys[:-1] < 1 << bits)
    keys &= (1 << bits) - 1
    order, ties = keys.view(np.int64), np.union1d(ties, ties + 1)
    tied = replace(windows, features={}).take(order[ties])
    order[ties] = order[ties][np.lexsort([window_hashes(tied, salt), tied.split])]
    return windows.take(order)
