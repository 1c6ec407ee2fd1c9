"""The masked CRC-32C that frames a record in a TFRecord file."""

import struct
from collections.abc import Sequence

import google_crc32c
import numpy as np

from genobeam.arrays import Array

MASK = 0xA282EAD8


def checksum(*pieces: bytes) -> bytes:
    """Returns the checksum of a record that is given in pieces."""
    crc = 0
    for piece in pieces:
        crc = google_crc32c.extend(crc, piece)
    return _masked(crc)


def checksums(records: Sequence[bytes]) -> Array:
    """Returns the checksum of each record, as a number."""
    crcs = np.fromiter(map(google_crc32c.value, records), "<u4", len(records))
    return np.asarray((crcs >> 15 | crcs << 17) + MASK)


def _masked(crc: int) -> bytes:
    return struct.pack("<I", ((crc >> 15 | crc << 17) + MASK) & 0xFFFFFFFF)
