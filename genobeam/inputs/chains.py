"""Reads an alignment of two genomes: a UCSC chain or net, or PAF."""

import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from genobeam import limits
from genobeam.arrays import Bools, Ints
from genobeam.errors import InputError, quote
from genobeam.inputs.text import TextFile

_SMALL_GAP = 50
"""Blocks are joined across gaps up to this size, until the two sides are as far out of step."""
_LONGEST_LINE = 256 << 20
"""In bytes. A chromosome's CIGAR string is far longer than any line of a table."""
_OPERATION = re.compile(r"(\d+)([MIDN=X])")


class Side(NamedTuple):
    """One genome's end of each block. Coordinates are on the forward strand."""

    lengths: dict[str, int | None]
    """Of its contigs, in the order of their numbers. A net gives none for the query."""
    contig: Ints
    start: Ints
    end: Ints


class Alignment(NamedTuple):
    """Blocks, within each of which positions are matched in proportion."""

    path: str
    target: Side
    query: Side
    reverse: Bools


class _Aligned(NamedTuple):
    """The two contigs of one chain, fill or line of PAF."""

    target: str
    target_length: int
    query: str
    query_length: int | None
    reverse: bool


@dataclass
class _Blocks:
    """Collects blocks. On the reverse strand, query positions are negated, so that they rise."""

    names: tuple[dict[str, int], dict[str, int]] = field(default_factory=lambda: ({}, {}))
    lengths: tuple[dict[str, int | None], ...] = field(default_factory=lambda: ({}, {}))
    numbers: "array[int]" = field(default_factory=lambda: array("q"))

    def add(self, pair: _Aligned, target: tuple[int, int], query: tuple[int, int]) -> None:
        if pair.reverse:
            query = -query[1], -query[0]
        sides = (pair.target, pair.target_length, target), (pair.query, pair.query_length, query)
        for at, (name, length, (start, end)) in enumerate(sides):
            if not 0 <= start <= end <= (length or 1 << 40):
                raise ValueError
            self.lengths[at][name] = length
            self.numbers.extend((self.names[at].setdefault(name, len(self.names[at])), start, end))
        self.numbers.append(pair.reverse)

    def walk(self, pair: _Aligned, t: int, q: int, steps: Iterable[tuple[int, int, int]]) -> None:
        """Adds the blocks of some steps: each a run of aligned bases, and a gap on each side."""
        t_start, q_start = t, q
        for size, t_gap, q_gap in steps:
            t, q = t + size, q + size
            drift = (t + t_gap - t_start) - (q + q_gap - q_start)
            if max(t_gap, q_gap, abs(drift)) > _SMALL_GAP:
                self.add(pair, (t_start, t), (q_start, q))
                t_start, q_start = t + t_gap, q + q_gap
            t, q = t + t_gap, q + q_gap
        self.add(pair, (t_start, t), (q_start, q))


def read_alignment(file: TextFile) -> Alignment:
    """Reads a chain, a net or PAF, whichever its first line shows it to be."""
    number, line, blocks = 0, "", _Blocks()

    def content() -> Iterator[str]:
        nonlocal number, line  # for the message, if the line cannot be read
        comments = 0
        for first, batch in file.lines(longest=_LONGEST_LINE):
            for at, text in enumerate(batch, first):
                number = at
                if text.startswith("#"):
                    if (comments := comments + 1) > limits.COMMENTS:
                        raise file.over_limit(f"{limits.COMMENTS:,} comment lines")
                elif text.strip():
                    yield (line := text)

    lines = content()
    first = next(lines, "")
    kind = next((word for word in ("chain", "net") if first.split()[:1] == [word]), "PAF")
    read = {"chain": _read_chain, "net": _read_net, "PAF": _read_paf}[kind]
    try:
        if first:
            read(chain([first], lines), blocks)
    except InputError:
        raise
    except (ValueError, IndexError, OverflowError):
        raise InputError(
            f"{file.path}, line {number}: {quote(line)} is not valid {kind}, or the "
            "file is cut short there. --alignment takes a UCSC chain or net, or PAF."
        ) from None
    columns = np.frombuffer(blocks.numbers, np.int64).reshape(-1, 7).T
    columns = columns[:, (columns[2] > columns[1]) & (columns[5] > columns[4])]
    if not columns.size:
        raise InputError(f"{file.path} holds no alignment.")
    target, query = Side(blocks.lengths[0], *columns[:3]), Side(blocks.lengths[1], *columns[3:6])
    return Alignment(file.path, target, query, columns[6].astype(bool))


def _is_reverse(strand: str) -> bool:
    return bool(("+", "-").index(strand))


def _read_chain(lines: Iterator[str], blocks: _Blocks) -> None:
    def steps() -> Iterator[tuple[int, int, int]]:
        while len(sizes := next(lines, "").split()) == 3:
            yield int(sizes[0]), int(sizes[1]), int(sizes[2])
        (last,) = sizes
        yield int(last), 0, 0

    for line in lines:
        word, _, target, t_length, t_strand, t, _, query, q_length, strand, q, *_ = line.split()
        if word != "chain" or t_strand != "+":
            raise ValueError
        pair = _Aligned(target, int(t_length), query, int(q_length), _is_reverse(strand))
        # A chain counts the reverse strand from the contig's end.
        blocks.walk(pair, int(t), int(q) - int(q_length) if pair.reverse else int(q), steps())


def _read_paf(lines: Iterator[str], blocks: _Blocks) -> None:
    for line in lines:
        cells = line.split()
        query, q_length, q_start, q_end, strand, target, t_length, t_start, t_end = cells[:9]
        if strand == "*" or "tp:A:S" in cells[12:]:  # unaligned, or not the best alignment
            continue
        pair = _Aligned(target, int(t_length), query, int(q_length), _is_reverse(strand))
        q = (-int(q_end), -int(q_start)) if pair.reverse else (int(q_start), int(q_end))
        if cigar := next((cell for cell in cells[12:] if cell.startswith("cg:Z:")), None):
            blocks.walk(pair, int(t_start), q[0], _cigar_steps(cigar))
        else:
            blocks.add(pair, (int(t_start), int(t_end)), q)


def _cigar_steps(cigar: str) -> Iterator[tuple[int, int, int]]:
    for found in _OPERATION.finditer(cigar):
        size = int(found[1])
        yield {"I": (0, 0, size), "D": (0, size, 0), "N": (0, size, 0)}.get(found[2], (size, 0, 0))


@dataclass
class _Fill:
    """What is left of a net's fill, after the gaps that were read so far."""

    depth: int
    pair: _Aligned
    target: tuple[int, int]
    query: tuple[int, int]


def _read_net(lines: Iterator[str], blocks: _Blocks) -> None:
    """Reads a net. A fill's blocks lie between its gaps, which are indented below it."""
    fills: list[_Fill] = []
    target, length = "", 0

    def close(depth: int) -> None:
        while fills and fills[-1].depth >= depth:
            fill = fills.pop()
            blocks.add(fill.pair, fill.target, fill.query)

    for line in lines:
        close(depth := len(line) - len(line.lstrip()))
        word, *cells = line.split()
        if word == "net":
            target, length = cells[0], int(cells[1])
            continue
        t, t_size, q, q_size = (int(cells[n]) for n in (0, 1, 4, 5))
        pair = _Aligned(target, length, cells[2], None, _is_reverse(cells[3]))
        q = -q - q_size if pair.reverse else q
        if word == "fill":
            fills.append(_Fill(depth, pair, (t, t + t_size), (q, q + q_size)))
        elif word == "gap":
            fill = fills[-1]
            blocks.add(fill.pair, (fill.target[0], t), (fill.query[0], max(q, fill.query[0])))
            fill.target = t + t_size, fill.target[1]
            fill.query = min(q + q_size, fill.query[1]), fill.query[1]
        else:
            raise ValueError
    close(0)
