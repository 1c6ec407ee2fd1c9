"""A second, plain route from the FASTA to a stored sequence, for validation to compare with.

It shares no reading or encoding code with the route that writes records.
"""

import os
import struct
from functools import cache

from genobeam.errors import quote
from genobeam.inputs.genome import Genome
from genobeam.records.schema import Record
from genobeam.validation.checks import Mismatch

_PAIRS = {"A": "T", "C": "G", "G": "C", "T": "A"}
_OPPOSITE = "".join(_PAIRS.get(chr(byte), "N") for byte in range(256)).encode()
_NUMBERS = bytes(b"ACGT".index(byte) if byte in b"ACGT" else 4 for byte in range(256))
_PACKINGS = {"uint8": "<4B", "float16": "<4e", "float32": "<4f"}


def check(genome: Genome, record: Record, encoding: str) -> None:
    """Raises Mismatch unless the record's sequences are what the FASTA gives."""
    chrom, start, end = record["chrom"], int(record["start"]), int(record["end"])
    removed = len(record["ref"]) if "alt_sequence" in record else 0
    expected = {"sequence": (read := _read(genome, chrom, start, end + removed))}
    if "alt_sequence" in record:
        at = int(record["position"]) - start
        expected["alt_sequence"] = read[:at] + record["alt"].encode() + read[at + removed :]
    for name, letters in expected.items():
        letters = letters[: end - start]
        if record["strand"] == "-":
            letters = letters[::-1].translate(_OPPOSITE)
        if record[name].tobytes() != _encoded(letters, encoding):
            raise Mismatch(f"its {name} differs from the FASTA at {chrom}:{start}-{end}")


def contig_number(genome: Genome, chrom: str) -> int:
    contig = genome.contigs.find(chrom)
    if contig is None or genome.contigs.names[contig] != chrom:
        raise Mismatch(f"its chrom, {quote(chrom)}, is not in the FASTA")
    return contig


def _read(genome: Genome, chrom: str, start: int, end: int) -> bytes:
    """Upper-case letters, with N outside the contig."""
    contig = contig_number(genome, chrom)
    offset, width = int(genome.byte_offsets[contig]), int(genome.line_widths[contig])
    inside = range(max(start, 0), min(end, int(genome.contigs.lengths[contig])))
    if not inside:
        return b"N" * (end - start)
    first, last = (offset + base + base // width for base in (inside[0], inside[-1]))
    file = os.open(genome.clean_path, os.O_RDONLY)
    try:
        letters = os.pread(file, last + 1 - first, first).replace(b"\n", b"").upper()
    finally:
        os.close(file)
    return b"N" * (inside.start - start) + letters + b"N" * (end - inside.stop)


def encode(letters: str, encoding: str) -> bytes:
    """The bytes that a record should hold."""
    return _encoded(letters.encode("ascii", "replace"), encoding)


def _encoded(letters: bytes, encoding: str) -> bytes:
    numbers = letters.translate(_NUMBERS)
    if encoding == "index":
        return numbers
    if encoding == "bits":
        digits = numbers.translate(b"84210".ljust(256)).decode()
        return bytes.fromhex(digits + "0" * (len(digits) % 2))
    tables = _tables(encoding)
    stored = bytearray(len(tables) * len(numbers))
    for place, table in enumerate(tables):
        if table is not None:
            stored[place :: len(tables)] = numbers.translate(table)
    return bytes(stored)


@cache
def _tables(encoding: str) -> list[bytes | None]:
    """For each byte of a one-hot base, its value by the base's number; None if it is always 0."""
    rows = [[int(number == base) for base in range(4)] for number in range(5)]
    codes = [struct.pack(_PACKINGS[encoding], *row) for row in rows]
    return [
        bytes(values).ljust(256) if any(values) else None for values in zip(*codes, strict=True)
    ]
