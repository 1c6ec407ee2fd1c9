"""Fuzzes the decoder of bigWig data blocks, with files that are written here byte by byte."""

import random
import struct
import zlib

import numpy as np
import pytest
from tracks.binned import opened

from genobeam.errors import InputError
from genobeam.inputs.contigs import Contigs
from genobeam.tracks.formats import bigwig

LENGTH, WIDTH = 960, 8


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(bigwig, "_PIECE_BLOCKS", 2)


def _bigwig(blocks, order, compressed):
    """A file of one contig, from (first base, last base, bytes) for each block."""
    magic = struct.pack(order + "I", 0x888FFC26)
    names = struct.pack(order + "IIIIQ8xBxH1sII", 0x78CA8C91, 1, 1, 8, 1, 1, 1, b"a", 0, LENGTH)
    data_at = 64 + len(names)
    data, leaves = struct.pack(order + "Q", len(blocks)), b""
    for first, last, block in blocks:
        stored = zlib.compress(block) if compressed else block
        leaves += struct.pack(order + "IIIIQQ", 0, first, 0, last, data_at + len(data), len(stored))
        data += stored
    index_at, count = data_at + len(data), len(blocks)
    index = struct.pack(order + "IIQIIIIQI4x", 0x2468ACE0, 256, count, 0, 0, 0, LENGTH, index_at, 1)
    index += struct.pack(order + "BxH", 1, count) + leaves
    header = struct.pack(order + "HHQQQ20xI8x", 4, 0, 64, data_at, index_at, 4096 * compressed)
    return magic + header + names + data + index + magic


def _random_blocks(pick, order):
    """Blocks of all three kinds, and the bases that they stand for."""
    bases, blocks, at = np.full(LENGTH, np.nan), [], pick.randrange(9)
    while at < LENGTH - 250:
        kind, span, count = pick.randint(1, 3), pick.randint(1, 20), pick.randint(1, 6)
        step, first, items = span + pick.randrange(20), at, b""
        for _ in range(count):
            end = at + (pick.randint(1, 20) if kind == 1 else span)
            bases[at:end] = value = pick.choice([0, 1, 0.5, 3, 2.0**40, 2.0**-20])
            place = {1: [at, end], 2: [at], 3: []}[kind]
            items += struct.pack(f"{order}{len(place)}If", *place, value)
            at = at + step if kind == 3 else end + pick.choice([0, 0, 1, 17])
        head = struct.pack(order + "IIIIIBxH", 0, first, end, step, span, kind, count)
        blocks.append((first, end, head + items))
    return blocks, bases


def _stretches(pick):
    starts = np.array(sorted(pick.sample(range(LENGTH - 80), pick.choice([1, 2, 9]))))
    return starts, starts + [WIDTH * pick.randint(1, 10) for _ in starts]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("compressed", [False, True])
def test_any_sound_blocks_give_their_bases_and_bins(tmp_path, order, compressed):
    contigs = Contigs(("a",), np.array([LENGTH]))
    for seed in range(40):
        pick = random.Random(seed)
        blocks, bases = _random_blocks(pick, order)
        (path := tmp_path / f"{seed}.bw").write_bytes(_bigwig(blocks, order, compressed))
        with opened(path, contigs) as file:
            np.testing.assert_array_equal(file.bases(0, 0, LENGTH), bases)
            for pool in ("sum", "max", "sum"):
                starts, ends = _stretches(pick)
                rows = np.concatenate([bases[a:b] for a, b in zip(starts, ends, strict=True)])
                right = getattr(np, pool)(np.nan_to_num(rows).reshape(-1, WIDTH), axis=1)
                np.testing.assert_allclose(file.bins(0, starts, ends, WIDTH, pool), right, 1e-15)
                plain = file.plain_steps(0, starts, ends).bins(starts, ends, WIDTH, pool)
                np.testing.assert_allclose(plain, right, atol=0.01)  # beside values of 2**40


def _meaning(blocks):
    """The bases that blocks stand for, item by item; None if that is not well defined."""
    bases, covered = np.full(LENGTH, np.nan), np.zeros(LENGTH, bool)
    for _, _, block in blocks:
        try:
            contig, origin, _, step, span, kind, count = struct.unpack_from("<IIIIIBxH", block)
            fields = struct.Struct({1: "<IIf", 2: "<If", 3: "<f"}[kind])
            items = [fields.unpack_from(block, 24 + n * fields.size) for n in range(count)]
        except (struct.error, KeyError):
            return None
        for number, (*place, value) in enumerate(items):
            start = place[0] if place else origin + number * step
            end = place[1] if kind == 1 else start + span
            if contig or end < start or covered[start:end].any():
                return None
            bases[start:end], covered[start:end] = value, True
    return bases


def test_a_mutated_block_is_refused_or_read_as_it_stands(tmp_path):
    contigs, read = Contigs(("a",), np.array([LENGTH])), 0
    for seed in range(600):
        pick = random.Random(seed)
        blocks, _ = _random_blocks(pick, "<")
        first, last, block = blocks[at := pick.randrange(len(blocks))]
        changed = bytearray(block[: pick.randrange(len(block))] if seed % 10 == 0 else block)
        for _ in range(pick.randint(1, 2) if changed else 0):
            changed[pick.randrange(len(changed))] = pick.choice([0, 1, 2, 3, 128, 255, seed % 256])
        blocks[at] = first, last, bytes(changed)
        (path := tmp_path / f"{seed}.bw").write_bytes(_bigwig(blocks, "<", compressed=True))
        try:
            with opened(path, contigs) as file, np.errstate(invalid="ignore"):
                found = file.bases(0, 0, LENGTH)
                bins = file.bins(0, np.array([0]), np.array([LENGTH]), WIDTH, "max")
        except InputError as error:
            assert "is cut short or damaged" in str(error) or "overlap" in str(error), seed
            continue
        right = _meaning(blocks)
        assert right is not None, seed
        np.testing.assert_array_equal(found, right, err_msg=str(seed))
        rows = np.nan_to_num(right).clip(-1e30, 1e30).reshape(-1, WIDTH)
        np.testing.assert_array_equal(bins, rows.max(axis=1), err_msg=str(seed))
        read += 1
    assert 100 < read < 500


def test_no_words_lead_the_parser_out_of_its_arrays():
    chance, states = np.random.default_rng(0), set()
    telling = [0, 1, 2, 3, 2**32 - 1, *(kind | n << 16 for kind in (1, 2, 3) for n in (1, 2, 9))]
    for trial in range(10_000):
        sizes = chance.integers(0, 16, trial % 4)
        words = chance.choice(np.array(telling, np.uint32), sizes.sum())
        blocks = np.tile(np.array([0, 2 ** (8 + trial % 56), 0, 0], np.uint64), (len(sizes), 1))
        runs = [np.empty(len(words), kind) for kind in (np.int64, np.int64, np.float64)]
        state, count = bigwig._parse(words, sizes, blocks, trial % 5 == 0, 0, 0, sizes * 0, *runs)
        states.add(state)
        assert 0 <= count <= len(words)
    assert len(states) == 4
