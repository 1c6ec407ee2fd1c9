"""A genome's splits as regions, so that later windows can be given the same splits."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from genobeam import tsv
from genobeam.arrays import TEXT, Array, Bools, Columns, Ints, numbered
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.regions import Regions
from genobeam.intervals import Spans, expand
from genobeam.windows.splits import split_order
from genobeam.windows.windows import Windows, place_hashes

Wanted = Mapping[str, float | list[int]]
"""Each split's share of the windows, or its contigs. The first takes what the others leave."""

_PIECES = 500
_WINDOWS_A_PIECE = 30
_BATCH = 100_000


@dataclass(frozen=True)
class SplitMap:
    """Regions on the axis of `contigs`, by the name of their split."""

    contigs: Contigs
    used: dict[str, Spans]
    """Where the split has windows, or once had. Those of two splits may overlap."""
    free: dict[str, Spans]
    """Where no split has had a window, and a new one would go to this split."""

    @classmethod
    def empty(cls, contigs: Contigs) -> Self:
        return cls(contigs, {}, {})

    @classmethod
    def of(cls, regions: Regions, contigs: Contigs) -> Self:
        """The regions that lie on these contigs."""
        contig = contigs.numbers(regions.chrom)
        starts, ends = contigs.on_axis(contig, regions.start, regions.end)
        is_free = np.zeros(len(contig), bool) if regions.is_free is None else regions.is_free
        names, split = numbered(regions.split)
        used, free = {}, {}
        for name in sorted(names, key=split_order):
            own = (split == names.index(name)) & (contig >= 0)
            used[name] = Spans.union(starts[own & ~is_free], ends[own & ~is_free])
            free[name] = Spans.union(starts[own & is_free], ends[own & is_free])
        return cls(contigs, used, free)

    def all_of(self, name: str) -> Spans:
        """A split's regions, used or free."""
        return _joined([self.used[name], self.free.get(name, Spans.union())])

    def with_windows(self, windows: Windows) -> Self:
        """The same map, with these windows' bases in use by their splits."""
        starts, ends = windows.on_axis()
        used = dict(self.used)
        for number, name in enumerate(windows.split_names):
            own = windows.split == number
            used[name] = _joined([used.get(name, Spans.union()), Spans(starts[own], ends[own])])
        taken = _joined(used.values())
        free = {name: spans.without(taken) for name, spans in self.free.items()}
        return replace(self, used=used, free=free)

    def covering(self, length: int, wanted: Wanted | None = None, seed: int = 0) -> Self:
        """The same map, with a split for every base that has none.

        A gap goes to the splits on either side of it. A long one is cut into pieces instead, which
        are dealt by the shares, so that new windows there are divided as the old ones were.

        Args:
            length: Of a window.
            wanted: How the splits were made. Where they were given, no gap counts as long, and a
                contig with no region goes to train, or to any split if there is no train.
            seed: Decides which pieces go where.
        """
        contigs, names = self.contigs, list(dict.fromkeys([*self.used, *(wanted or ())]))
        parts = [(names.index(n), spans) for n, spans in (*self.used.items(), *self.free.items())]
        starts, ends = _edges(spans for _, spans in parts)
        split = np.concatenate([np.full(len(spans), number) for number, spans in parts])
        whole = Spans.union(contigs.offsets, contigs.offsets + contigs.lengths)
        gaps = whole.without(Spans.union(starts, ends))
        left, right = _split_at(gaps.starts, ends, split), _split_at(gaps.ends, starts, split)
        piece = max(int(contigs.lengths.sum()) // _PIECES, _WINDOWS_A_PIECE * length)
        is_long = (left < 0) & (right < 0)
        if wanted is None:
            wanted = {name: 1 / len(names) for name in (["train"] if "train" in names else names)}
        else:
            is_long |= gaps.ends - gaps.starts > piece
        pieces = _cut(_take(gaps, is_long), piece)
        dealt = np.array([names.index(name) for name in wanted])[self._deal(pieces, wanted, seed)]
        is_inner = ~is_long & (left == right)
        is_outer = ~is_long & ~is_inner
        middles = np.select(
            [left < 0, right < 0], [gaps.starts, gaps.ends], (gaps.starts + gaps.ends) // 2
        )
        used, free = {}, {}
        for number, name in enumerate(names):
            inner = _take(gaps, is_inner & (left == number))
            used[name] = _joined([self.used.get(name, Spans.union()), inner])
            after = _take(Spans(gaps.starts, middles), is_outer & (left == number))
            before = _take(Spans(middles, gaps.ends), is_outer & (right == number))
            earlier = self.free.get(name, Spans.union())
            free[name] = _joined([earlier, after, before, _take(pieces, dealt == number)])
        return replace(self, used=used, free=free)

    def place(self, windows: Windows) -> tuple[Ints, Ints]:
        """Each window's split, as a place in `used` or -1, and how many splits' bases it touches.

        A window whose centre is in some region takes the split whose used bases it touches, or
        else the split of that region.
        """
        contigs, stored = self.contigs, windows.on_axis()
        centre = ((windows.start + windows.end) // 2).clip(0, contigs.lengths[windows.contig] - 1)
        centre = centre + contigs.offsets[windows.contig]
        by_centre, by_touch = np.full((2, len(windows)), -1)
        touched = np.zeros(len(windows), np.int64)
        for number, (name, used) in enumerate(self.used.items()):
            touched += (touches := used.overlaps(*stored))
            by_touch[touches] = number
            by_centre[self.all_of(name).overlaps(centre, centre + 1)] = number
        return np.asarray(np.where((touched > 0) & (by_centre >= 0), by_touch, by_centre)), touched

    def columns(self) -> Columns:
        """`chrom`, `start`, `end`, `split` and `is_free` of each region, along the genome."""
        parts, contigs = [*self.used.items(), *self.free.items()], self.contigs
        starts, ends = _edges(spans for _, spans in parts)
        order = np.argsort(starts, kind="stable")
        part = np.repeat(np.arange(len(parts)), [len(spans) for _, spans in parts])[order]
        contig = np.searchsorted(contigs.offsets, starts[order], "right") - 1
        return {
            "chrom": np.array(contigs.names, TEXT)[contig],
            "start": starts[order] - contigs.offsets[contig],
            "end": ends[order] - contigs.offsets[contig],
            "split": np.array([name for name, _ in parts], TEXT)[part],
            "is_free": part >= len(self.used),
        }

    def _deal(self, pieces: Spans, wanted: Wanted, seed: int) -> Ints:
        """A place in `wanted` for each piece."""
        contig = np.searchsorted(self.contigs.offsets, pieces.starts, "right") - 1
        offsets = self.contigs.offsets[contig]
        places = contig, pieces.starts - offsets, pieces.ends - offsets
        draws = place_hashes(self.contigs, *places, f"regions:{seed}") / 2.0**64
        shares = np.array([0 if isinstance(each, list) else each for each in wanted.values()])
        shares[0] = 1 - shares[1:].sum()
        dealt = np.searchsorted(np.cumsum(shares)[:-1], draws, "right")
        for number, choice in enumerate(wanted.values()):
            if isinstance(choice, list):
                dealt[np.isin(contig, choice)] = number
        return dealt


def bed(regions: Columns) -> Iterator[bytes]:
    """The content of splits.bed, from `SplitMap.columns`."""
    for at in range(0, len(regions["start"]), _BATCH):
        cells = (regions[key][at : at + _BATCH] for key in ("chrom", "start", "end", "split"))
        yield "".join(
            f"{tsv.cell(chrom)}\t{start}\t{end}\t{split}\n"
            for chrom, start, end, split in zip(*(c.tolist() for c in cells), strict=True)
        ).encode()


def _edges(sets: Iterable[Spans]) -> tuple[Ints, Ints]:
    listed = [Spans.union(), *sets]
    return np.concatenate([s.starts for s in listed]), np.concatenate([s.ends for s in listed])


def _joined(sets: Iterable[Spans]) -> Spans:
    return Spans.union(*_edges(sets))


def _take(spans: Spans, which: Bools) -> Spans:
    return Spans(spans.starts[which], spans.ends[which])


def _split_at(positions: Ints, edges: Ints, split: Array) -> Ints:
    """The split of the region that has an edge at each position, or -1."""
    order = np.argsort(edges, kind="stable")
    found = order.take(np.searchsorted(edges[order], positions), mode="clip")
    return np.where(edges[found] == positions, split[found], -1)


def _cut(spans: Spans, size: int) -> Spans:
    """Each span, in pieces of at most this size."""
    owner, step = expand(0, -((spans.starts - spans.ends) // size))
    starts = spans.starts[owner] + step * size
    return Spans(starts, np.minimum(starts + size, spans.ends[owner]))
