"""A genome in UCSC's 2bit format, read as the FASTA that it stands for."""

import os
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from genobeam import storage
from genobeam.errors import InputError
from genobeam.inputs.text import TextFile
from genobeam.inputs.unpacking import BLOCK

_MAGIC = b"\x43\x27\x41\x1a"
_STRETCH = 64 * BLOCK


def is_two_bit(path: str) -> bool:
    return storage.read(path, 0, 4) == _MAGIC


class TwoBitFile(TextFile):
    @property
    def verbatim(self) -> bool:
        return False

    def blocks(self, errors: str = "strict") -> Iterator[bytes]:
        try:
            import py2bit
        except ImportError:
            raise InputError(
                f"{self.path} is a 2bit genome, which needs the '2bit' extra. In genobeam's "
                "checkout, run: pip install '.[2bit]'"
            ) from None
        try:
            with storage.local_copy(self.path) as path, closing(py2bit.open(path, True)) as genome:
                if os.path.getsize(path) < _size(genome):  # py2bit would make up the rest
                    raise RuntimeError
                for name, length in genome.chroms().items():
                    yield f">{name}\n".encode()
                    for start in range(0, length, _STRETCH):
                        bases = genome.sequence(name, start, min(start + _STRETCH, length)).encode()
                        yield from (bases[at : at + BLOCK] for at in range(0, len(bases), BLOCK))
                    yield b"\n"
        except RuntimeError:
            raise InputError(
                f"{self.path} is cut short or damaged, or is a 2bit file of the kind that "
                "faToTwoBit -long writes. Download it again, or convert it with twoBitToFa."
            ) from None


def _size(genome: Any) -> int:
    """The bytes that the header, the index and the records take."""
    size = 16
    for name, length in genome.chroms().items():
        masked = [*genome.hardMaskedBlocks(name), *genome.softMaskedBlocks(name)] if length else []
        size += 5 + len(name.encode()) + 16 + 8 * len(masked) + (length + 3) // 4
    return size
