"""A second, plain route from the FASTA to a stored sequence, for validation to compare with.

It shares no reading or encoding code with the route that writes records. From the index it takes
where a contig starts and its length, and confirms both by the headers on either side.
"""

import struct
from functools import cache, lru_cache
from typing import BinaryIO, NamedTuple

from genobeam import limits
from genobeam.errors import quote
from genobeam.inputs.contigs import full_name
from genobeam.inputs.genome import Genome
from genobeam.records.schema import Record
from genobeam.validation.checks import Mismatch

_PAIRS = b"AT CG RY KM BV DH at cg ry km bv dh".split()
_PARTNERS = {one: other for pair in _PAIRS for one, other in (pair, pair[::-1])}
_OPPOSITE = bytes(_PARTNERS.get(byte, byte) for byte in range(256))
_NUMBERS = bytes(b"ACGT".index(byte) if byte in b"ACGT" else 4 for byte in range(256))
_PACKINGS = {"uint8": "<4B", "float16": "<4e", "float32": "<4f"}


def check(genome: Genome, record: Record, encoding: str) -> None:
    """Raises Mismatch unless the record's sequences are what the FASTA gives."""
    chrom, start, end = record["chrom"], int(record["start"]), int(record["end"])
    if genome.contigs.genomes:
        chrom = full_name(record["genome"], chrom)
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


class _Body(NamedTuple):
    """The lines of a FASTA record below its header."""

    path: str
    first_byte: int
    bases: int
    bases_a_line: int

    def byte_of(self, base: int) -> int:
        line, column = divmod(base, self.bases_a_line)
        return self.first_byte + line * (self.bases_a_line + len(b"\n")) + column


def _read(genome: Genome, chrom: str, start: int, end: int) -> bytes:
    """Returns the FASTA's letters, with N outside the contig."""
    body = _body(genome, chrom)
    inside = range(max(start, 0), min(end, body.bases))
    if not inside:
        return b"N" * (end - start)
    with open(body.path, "rb", buffering=0) as file:
        first = file.seek(body.byte_of(inside[0]))
        letters = file.read(body.byte_of(inside[-1]) + 1 - first).replace(b"\n", b"")
    return b"N" * (inside.start - start) + letters + b"N" * (end - inside.stop)


@lru_cache(maxsize=1024)
def _body(genome: Genome, chrom: str) -> _Body:
    """Finds a record, and checks that it lies between its own header and the next record's."""
    contigs, number = genome.contigs, genome.contigs.find(chrom)
    if number is None or contigs.names[number] != chrom:
        raise Mismatch(f"its chrom, {quote(chrom)}, is not in the FASTA")
    which = int(contigs.genome_of[number])
    path, first = genome.clean_paths[which], int(genome.byte_offsets[number])
    is_last, bases = number == contigs.of_genome(which)[-1], int(contigs.lengths[number])
    with open(path, "rb") as file:
        file.seek(_line_before(file, first))
        if _next_name(file) != contigs.own_names[number] or file.tell() != first:
            raise Mismatch(f"the FASTA does not have {quote(chrom)} where its index has")
        body = _Body(path, first, bases, _bases_a_line(file, first, bases))
        file.seek(body.byte_of(bases - 1) + 1 if bases else first)
        if _next_name(file) != (None if is_last else contigs.own_names[number + 1]):
            raise Mismatch(f"{quote(chrom)} does not end where the FASTA's index has it end")
    return body


def _line_before(file: BinaryIO, place: int) -> int:
    """Returns the start of the line that ends at a place."""
    for reach in (256, 2 * limits.LINE_BYTES):
        start = file.seek(max(place - reach, 0))
        if (newline := file.read(place - start).rfind(b"\n", 0, -1)) >= 0:
            break
    return start + newline + 1


def _next_name(file: BinaryIO) -> str | None:
    """Reads the next header, past blank lines and comments. Gives "" for bases, None at the end."""
    for line in file:
        text = line.lstrip(b" \t\n\v\f\x1a")
        if text.startswith(b">"):
            return "".join(text[1:].decode(errors="replace").split(None, 1)[:1])
        if text and not text.startswith(b";"):
            return ""
    return None


def _bases_a_line(file: BinaryIO, first: int, bases: int) -> int:
    """Measures a record's first line. One that is the whole record need not be read."""
    file.seek(first + bases)
    if not bases or file.read(2) in (b"", b"\n", b"\n\n", b"\n>", b"\n;"):
        return bases
    file.seek(first)
    return len(file.readline().rstrip(b"\n"))


def encode(letters: str, encoding: str) -> bytes:
    """Returns the bytes that a record should hold for these letters."""
    return _encoded(letters.encode("ascii", "replace"), encoding)


def _encoded(letters: bytes, encoding: str) -> bytes:
    if encoding == "letters":
        return letters
    numbers = letters.upper().translate(_NUMBERS)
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
    """Returns each byte of a one-hot base by the base's number, or None if it is always 0."""
    rows = [[int(number == base) for base in range(4)] for number in range(5)]
    codes = [struct.pack(_PACKINGS[encoding], *row) for row in rows]
    return [
        bytes(values).ljust(256) if any(values) else None for values in zip(*codes, strict=True)
    ]
