"""TFRecord framing: length, its checksum, data, its checksum."""

import struct
from collections.abc import Generator, Iterable, Iterator
from typing import BinaryIO

import google_crc32c

from genobeam import storage
from genobeam.core import limits
from genobeam.errors import ValidationError
from genobeam.records.compression import Compression, Inflater

_SMALL = 1 << 14


def frame(records: Iterable[list[bytes]]) -> Iterator[bytes]:
    """The pieces of a TFRecord stream, from the pieces of each record."""
    for pieces in records:
        size = sum(map(len, pieces))
        if size < _SMALL:
            pieces = [b"".join(pieces)]
        length = struct.pack("<Q", size)
        yield length + _checksum(length)
        yield from pieces
        yield _checksum(*pieces)


def read(path: str, compression: Compression | None = None) -> Generator[bytes, None, None]:
    """Streams a file's records, checking every checksum.

    Args:
        path: The file.
        compression: Found from the file's first bytes where None.

    Raises:
        ValidationError: Naming the file, if it is missing, damaged or cut short.
    """
    count = 0
    try:
        with storage.open_read(path) as file:
            compression = compression or sniff(path)
            stream = file if compression == "none" else Inflater(file, compression)
            while head := stream.read(12):
                yield _record(head, stream)
                count += 1
    except FileNotFoundError:
        raise ValidationError(f"{path} is missing.") from None
    except ValueError as error:
        raise ValidationError(f"{path} cannot be read after {count:,} records: {error}.") from None


def sniff(path: str) -> Compression:
    head = storage.read(path, 0, 12)
    if not head or _checksum(head[:8]) == head[8:]:
        return "none"
    return "gzip" if head.startswith(b"\x1f\x8b") else "zlib"


def _record(head: bytes, stream: BinaryIO | Inflater) -> bytes:
    size = int.from_bytes(head[:8], "little")
    if len(head) == 12 and (_checksum(head[:8]) != head[8:] or size > 2 * limits.RECORD_BYTES):
        raise ValueError("a record's length is damaged")
    data = stream.read(size) if len(head) == 12 else b""
    checksum = stream.read(4)
    if len(checksum) < 4:
        raise ValueError("it is cut short")
    if checksum != _checksum(data):
        raise ValueError("a record fails its checksum")
    return data


def _checksum(*pieces: bytes) -> bytes:
    crc = 0
    for piece in pieces:
        crc = google_crc32c.extend(crc, piece)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
