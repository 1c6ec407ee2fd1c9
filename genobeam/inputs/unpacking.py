"""A text input's bytes, whatever compression it was saved with."""

import io
from collections.abc import Iterator
from typing import Any, BinaryIO

from xopen import xopen

from genobeam import storage
from genobeam.errors import GenobeamError, InputError

BLOCK = 60 << 10
"""Small enough that malloc reuses the arrays made from a block, and the CPU's cache holds them."""

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as text",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as text",
    b"\x43\x27\x41\x1a": "a 2bit genome. Give it to --fasta, uncompressed",
    b"\x1a\x41\x27\x43": "a 2bit genome. Give it to --fasta, uncompressed",
    b"\xeb\xf2\x89\x87": "a bigBed file. Convert it with bigBedToBed",
    b"\x26\xfc\x8f\x88": "a bigWig file. Give it to --targets",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file with git lfs pull",
}
_BGZF_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")


class Unpacked:
    def __init__(self, path: str) -> None:
        self.path = path
        self.is_compressed = False

    def blocks(self) -> Iterator[bytes]:
        try:
            with storage.open_read(self.path) as file:
                _check_bgzf_end(file)
                saved = io.BufferedReader(_Nameless(file))
                # Twice, because a download is sometimes compressed again on its way.
                stream = xopen(xopen(saved, "rb", threads=0), "rb", threads=0)
                self.is_compressed = stream is not saved
                block = stream.read(BLOCK)
                self._check_is_text(block)
                while block:
                    yield block
                    block = stream.read(BLOCK)
        except GenobeamError:
            raise
        except EOFError:
            raise InputError(
                f"{self.path} is cut short: its compressed data ends early. "
                "Download or copy it again."
            ) from None
        except Exception as error:  # each decompressor has an error class of its own
            reason = getattr(error, "strerror", None) or f"its compressed data is damaged ({error})"
            raise InputError(f"{self.path} cannot be read: {reason}.") from None

    def _check_is_text(self, head: bytes) -> None:
        for magic, kind in _NOT_TEXT.items():
            if head.startswith(magic):
                raise InputError(f"{self.path} looks like {kind}.")
        if head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]:
            raise InputError(f"{self.path} looks like a tar archive. Unpack it.")


class _Nameless(io.RawIOBase):
    """Hides a file's name from xopen, which would believe its suffix rather than its content."""

    def __init__(self, file: BinaryIO) -> None:
        self._file: Any = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return int(self._file.readinto(buffer))


def _check_bgzf_end(file: BinaryIO) -> None:
    """A bgzip file that was cut between two blocks is still a sound gzip file."""
    head = file.read(14)
    if head[:4] == _BGZF_END[:4] and head[12:] == b"BC":
        file.seek(max(file.seek(0, io.SEEK_END) - len(_BGZF_END), 0))
        if file.read() != _BGZF_END:
            raise EOFError
    file.seek(0)
