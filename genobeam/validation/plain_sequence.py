"""A second, plain route from the FASTA to a stored sequence, for validation to compare with.

It shares no reading or encoding code with the route that writes records.
"""

import struct

from genobeam.errors import quote
from genobeam.inputs.genome import Genome
from genobeam.records.schema import Record
from genobeam.validation.checks import Mismatch

_OPPOSITE = {"A": "T", "C": "G", "G": "C", "T": "A"}
_NUMBERS = bytes(b"ACGT".index(byte) if byte in b"ACGT" else 4 for byte in range(256))
_PACKINGS = {"uint8": "<4B", "float16": "<4e", "float32": "<4f"}


def check(genome: Genome, record: Record, encoding: str) -> None:
    """Raises Mismatch unless the record's sequences are what the FASTA gives."""
    chrom, start, end = record["chrom"], int(record["start"]), int(record["end"])
    letters = _read(genome, chrom, start, end)
    expected = {"sequence": _opposite_strand(letters) if record["strand"] == "-" else letters}
    if "alt_sequence" in record:
        at, removed = int(record["position"]) - start, len(record["ref"])
        longer = _read(genome, chrom, start, end + removed)
        expected["alt_sequence"] = (longer[:at] + record["alt"] + longer[at + removed :])[
            : end - start
        ]
    for name, letters in expected.items():
        if record[name].tobytes() != encode(letters, encoding):
            raise Mismatch(f"its {name} differs from the FASTA at {chrom}:{start}-{end}")


def contig_number(genome: Genome, chrom: str) -> int:
    contig = genome.contigs.find(chrom)
    if contig is None or genome.contigs.names[contig] != chrom:
        raise Mismatch(f"its chrom, {quote(chrom)}, is not in the FASTA")
    return contig


def _read(genome: Genome, chrom: str, start: int, end: int) -> str:
    """Upper-case letters, with N outside the contig."""
    contig = contig_number(genome, chrom)
    offset, width = int(genome.byte_offsets[contig]), int(genome.line_widths[contig])
    inside = range(max(start, 0), min(end, int(genome.contigs.lengths[contig])))
    if not inside:
        return "N" * (end - start)
    first, last = (offset + base + base // width for base in (inside[0], inside[-1]))
    with open(genome.clean_path, "rb") as file:
        file.seek(first)
        letters = "".join(file.read(last + 1 - first).decode("latin-1").split()).upper()
    return "N" * (inside.start - start) + letters + "N" * (end - inside.stop)


def _opposite_strand(letters: str) -> str:
    return "".join([_OPPOSITE.get(letter, "N") for letter in reversed(letters)])


def encode(letters: str, encoding: str) -> bytes:
    """The bytes that a record should hold."""
    numbers = letters.encode("ascii", "replace").translate(_NUMBERS)
    if encoding == "index":
        return numbers
    if encoding == "bits":
        digits = numbers.translate(b"84210".ljust(256)).decode()
        return bytes.fromhex(digits + "0" * (len(digits) % 2))
    rows = [[int(number == base) for base in range(4)] for number in range(5)]
    codes = [struct.pack(_PACKINGS[encoding], *row) for row in rows]
    width = len(codes[0])
    stored = bytearray(width * len(numbers))
    for place in range(width):
        stored[place::width] = numbers.translate(bytes(code[place] for code in codes).ljust(256))
    return bytes(stored)
