"""A 2bit genome gives what its FASTA gives."""

import re
import struct

import pytest
from helpers import NO_SPLITS, build, random_bases, shard_bytes, write_fasta

from genobeam import InputError

CONTIGS = {
    "chr2": "N" * 7 + random_bases(300, 1) + random_bases(50, 2).lower() + "NNN" + "ACG",
    "chr1": random_bases(201, 3),
}


def record(bases, order):
    """As UCSC's description of the format lays it out."""
    parts = [len(bases)]
    for pattern in ("[Nn]+", "[a-z]+"):
        blocks = [found.span() for found in re.finditer(pattern, bases)]
        parts += [len(blocks), *(a for a, _ in blocks), *(b - a for a, b in blocks)]
    digits = bases.upper().translate(str.maketrans("TCAGN", "01230")) + "0" * (-len(bases) % 4)
    packed = bytes(int(digits[at : at + 4], 4) for at in range(0, len(digits), 4))
    return struct.pack(f"{order}{len(parts) + 1}I", *parts, 0) + packed


def two_bit(contigs, order="<", version=0):
    index, records = b"", b""
    first = 16 + sum(5 + 4 * version + len(name) for name in contigs)
    for name, bases in contigs.items():
        offset = struct.pack(order + "IQ"[version], first + len(records))
        index += bytes([len(name)]) + name.encode() + offset
        records += record(bases, order)
    return struct.pack(f"{order}4I", 0x1A412743, version, len(contigs), 0) + index + records


@pytest.mark.parametrize("form", [("<", 0), (">", 0), ("<", 1)])
def test_a_2bit_genome_gives_the_shards_of_its_fasta(tmp_path, cli, form):
    (tmp_path / "g.2bit").write_bytes(two_bit(CONTIGS, *form))
    options = {"length": 33, "max_n": 1, **NO_SPLITS}
    build(fasta=tmp_path / "g.2bit", out=tmp_path / "a", **options)
    build(fasta=write_fasta(tmp_path / "g.fa", CONTIGS), out=tmp_path / "b", **options)
    assert shard_bytes(tmp_path / "a") == shard_bytes(tmp_path / "b")
    assert cli("validate", tmp_path / "a", "--deep").status == 0


@pytest.mark.parametrize("size", [10, 30, 100, -5])
def test_a_cut_2bit_genome_is_refused(tmp_path, size):
    (tmp_path / "g.2bit").write_bytes(two_bit(CONTIGS)[:size])
    with pytest.raises(InputError, match="cut short or damaged"):
        build(fasta=tmp_path / "g.2bit", out=tmp_path / "a", length=33)
