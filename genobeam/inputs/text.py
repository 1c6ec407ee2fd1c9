"""The one way to open a text input. Compression, encoding and line ends are found by content."""

import bz2
import codecs
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from isal import igzip, isal_zlib

from genobeam import storage
from genobeam.core import limits
from genobeam.errors import InputError

BLOCK = 1 << 16
"""Small enough that malloc reuses the arrays made from a block, and the CPU's cache holds them."""

_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": igzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as text",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as text",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive. Unpack it with zstd -d",
    b"\x43\x27\x41\x1a": "a 2bit genome. Convert it with twoBitToFa",
    b"\xeb\xf2\x89\x87": "a bigBed file. Convert it with bigBedToBed",
    b"\x26\xfc\x8f\x88": "a bigWig file. List it in a --targets table",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file with git lfs pull",
}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BGZF_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")


class TextFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self.verbatim = True
        """Whether the blocks so far are the file's own bytes."""

    def blocks(self) -> Iterator[bytes]:
        """The content, unpacked, in an ASCII-compatible encoding, with LF line ends."""
        try:
            yield from self._with_lf(self._decoded(self._unpacked()))
        except EOFError:
            raise self._cut_short() from None
        except UnicodeError:
            raise InputError(
                f"{self.path} is damaged UTF-16 or UTF-32. Save it as UTF-8."
            ) from None
        except (OSError, isal_zlib.error, zlib.error, lzma.LZMAError) as error:
            reason = getattr(error, "strerror", None) or f"its compressed data is damaged ({error})"
            raise InputError(f"{self.path} cannot be read: {reason}.") from None

    def lines(self) -> Iterator[tuple[int, list[str]]]:
        """Batches of lines, each with the number of its first."""
        number, rest = 1, b""
        for block in self.blocks():
            block = rest + block
            if len(block.partition(b"\n")[0]) > limits.LINE_BYTES:
                raise self.line_too_long(number)
            if b"\0" in block:
                line = number + block.count(b"\n", 0, block.index(b"\0"))
                raise InputError(f"{self.path}, line {line}: this is binary data, not text.")
            whole, newline, rest = block.rpartition(b"\n")
            if newline:
                batch = _decode_lines(whole)
                yield number, batch
                number += len(batch)
        if rest := rest.rstrip(b"\x1a"):
            yield number, _decode_lines(rest)

    def line_too_long(self, number: int) -> InputError:
        return InputError(
            f"{self.path}, line {number}: the line is over the limit of 1 MiB. "
            "Check that this is the right file."
        )

    def _cut_short(self) -> InputError:
        return InputError(
            f"{self.path} is cut short: its compressed data ends early. Download or copy it again."
        )

    def _unpacked(self) -> Iterator[bytes]:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(storage.open_read(self.path))
            head = _peek(stream)
            if head[:4] == _BGZF_END[:4] and head[12:14] == b"BC":
                stream.seek(max(stream.seek(0, io.SEEK_END) - len(_BGZF_END), 0))
                if stream.read() != _BGZF_END:  # else a cut between blocks would pass
                    raise self._cut_short()
                stream.seek(0)
            for _ in range(3):  # a download is sometimes compressed twice
                for magic, unpack in _UNPACKERS.items():
                    if head.startswith(magic):
                        stream, self.verbatim = stack.enter_context(unpack(stream)), False
                        head = _peek(stream)
                        break
            for magic, kind in _NOT_TEXT.items():
                if head.startswith(magic):
                    raise InputError(f"{self.path} looks like {kind}.")
            if head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]:
                raise InputError(f"{self.path} looks like a tar archive. Unpack it.")
            while block := stream.read(BLOCK):
                yield block

    def _decoded(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        first = next(blocks, b"")
        encoding = _wide_encoding(first)
        if encoding or first.startswith(codecs.BOM_UTF8):
            self.verbatim = False
        if encoding is None:
            yield first.removeprefix(codecs.BOM_UTF8)
            yield from blocks
            return
        decoder = codecs.getincrementaldecoder(encoding)()
        yield decoder.decode(first).encode()
        for block in blocks:
            yield decoder.decode(block).encode()
        yield decoder.decode(b"", final=True).encode()

    def _with_lf(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        after_cr = False
        for block in filter(None, blocks):
            if after_cr:
                block = block.removeprefix(b"\n")
            after_cr = block.endswith(b"\r")
            if b"\r" in block:
                self.verbatim = False
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if block:
                yield block


def decode(raw: bytes) -> str:
    """UTF-8, or failing that the Western encoding that Windows and spreadsheets use."""
    for encoding in ("utf-8", "cp1252"):
        try:
            return raw.decode(encoding)
        except UnicodeDecodeError:
            continue
    return raw.decode("latin-1")


def _decode_lines(raw: bytes) -> list[str]:
    if raw.isascii():
        return raw.decode().split("\n")
    return [decode(line).removeprefix("\ufeff") for line in raw.split(b"\n")]


def _peek(stream: Any) -> bytes:
    head: bytes = stream.read(512)
    stream.seek(0)
    return head


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0:16:2], head[1:16:2]
    if len(odd) > 1 and all(even) and not any(odd):
        return "utf-16-le"
    if len(odd) > 1 and all(odd) and not any(even):
        return "utf-16-be"
    return None
