"""The one way to open a text input, in any of the usual compressions and encodings."""

import codecs
import io
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
from charset_normalizer import from_bytes
from charset_normalizer.utils import iana_name
from xopen import xopen

from genobeam import limits, storage
from genobeam.errors import GenobeamError, InputError, Notes, quote

GUESSES = ("cp1252", "latin_1")
"""Nearly any bytes are valid in these, so nothing shows that the file was saved in them."""


def normal_name(encoding: str) -> str:
    """The one spelling of the name that a user gave for an encoding."""
    try:
        name = iana_name(codecs.lookup(encoding).name.removesuffix("-sig"))
    except (LookupError, ValueError):
        raise ValueError("name an encoding, such as cp1250, shift-jis or utf-8") from None
    if name.startswith(("iso2022", "hz", "utf_7")):  # their files cannot be told from ASCII
        raise ValueError(f"{encoding} is not supported; save the file as UTF-8")
    return name


def is_wide(head: bytes) -> bool:
    """Only UTF-16 and UTF-32 put zero bytes in text."""
    return b"\0" in head[:4]


def detect(sample: bytes, given: str | None) -> str | None:
    """The sample's encoding, if it fits one. A byte-order mark or valid UTF-8 settles it."""
    # With chunks of one byte, the library takes the first encoding that fits. Its judgement of
    # how a text looks is needed for byte order only, and would take short UTF-8 for Windows-1252.
    if is_wide(sample):
        sure, others, chunk_size = ["utf_16", "utf_32"], ["utf_16_le", "utf_16_be"], 512
    else:
        sure, others, chunk_size = ["utf_16", "utf_8"], list(GUESSES), 1
    match = from_bytes(
        sample,
        steps=1,
        chunk_size=chunk_size,
        threshold=float("inf"),
        cp_isolation=sure + ([given] if given else others),
        preemptive_behaviour=False,
    ).best()
    return match.encoding if match else None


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


_NAME_IT = "Name its encoding with --text-encoding, such as cp1250 or shift-jis"


class TextFile:
    """A text input.

    Args:
        path: The file.
        encoding: What --text-encoding says of files that are not plainly ASCII or Unicode.
        notes: Is told of the encoding, unless the file is ASCII.
    """

    def __init__(self, path: str, encoding: str | None = None, notes: Notes | None = None) -> None:
        self.path = path
        self.encoding: str | None = None
        """As found in the blocks so far; None while they are ASCII."""
        self._given, self._notes = encoding, notes or Notes()
        self._unpacked, self._rewritten = Unpacked(path), False

    @property
    def verbatim(self) -> bool:
        """Whether the blocks so far are the file's own bytes."""
        return not (self._unpacked.is_compressed or self._rewritten)

    def blocks(self, errors: str = "strict") -> Iterator[bytes]:
        """The content as UTF-8, with LF line ends. `errors` is as for `bytes.decode`."""
        after_cr, blank = False, 0
        for block in filter(None, self._as_utf8(errors)):
            if after_cr:
                block = block.removeprefix(b"\n")
            after_cr = block.endswith(b"\r")
            if b"\r" in block:
                self._rewritten = True
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            blank = blank + len(block) if block.isspace() else 0
            if blank > limits.BLANK_BYTES:
                raise self.over_limit(f"{limits.BLANK_BYTES >> 20} MiB of blank lines in a row")
            if block:
                yield block

    def lines(self, cells_needed: int = 0) -> Iterator[tuple[int, list[str]]]:
        """Batches of lines, each with the number of its first.

        With `cells_needed`, a line that is over the limit is cut after that many tabs.
        """
        number, rest, is_cut = 1, b"", False
        for block in self.blocks():
            if is_cut and b"\n" not in block:
                continue
            block, is_cut = rest + (block[block.index(b"\n") :] if is_cut else block), False
            first, newline, others = block.partition(b"\n")
            if len(first) > limits.LINE_BYTES:
                *cells, _ = first[: limits.LINE_BYTES].split(b"\t", cells_needed)
                if not 0 < cells_needed == len(cells):
                    raise self.line_too_long(number)
                block, is_cut = b"\t".join(cells) + newline + others, not newline
            if b"\0" in block:
                line = number + block.count(b"\n", 0, block.index(b"\0"))
                raise InputError(f"{self.path}, line {line}: this is binary data, not text.")
            whole, newline, rest = block.rpartition(b"\n")
            if newline:
                batch = _split(whole)
                yield number, batch
                number += len(batch)
        if rest := rest.rstrip(b"\x1a"):
            yield number, _split(rest)

    def check_size(self, most_rows: int | None = None) -> int:
        """Refuses too many lines, or too many rows, before parsing. Returns the number of rows.

        Every line that is neither empty nor a comment counts as a row.
        """
        lines, rows, line_is_new = 0, 0, True
        for block in self.blocks():
            letters = np.frombuffer(block, np.uint8)
            firsts = letters[np.append(line_is_new, letters[:-1] == ord("\n"))]
            lines += len(firsts)
            rows += int(np.count_nonzero((firsts != ord("\n")) & (firsts != ord("#"))))
            line_is_new = block.endswith(b"\n")
            if lines > limits.LINES:
                raise self.over_limit(f"{limits.LINES:,} lines")
            if most_rows is not None and rows > most_rows:
                raise self.too_many_rows()
        return rows

    def too_many_rows(self) -> InputError:
        return InputError(
            f"{self.path} has more rows than the limit of {limits.WINDOWS:,} windows in one "
            "dataset. Divide it, and build a dataset from each part."
        )

    def line_too_long(self, number: int) -> InputError:
        return InputError(
            f"{self.path}, line {number}: the line is over the limit of 1 MiB. "
            "Check that this is the right file."
        )

    def over_limit(self, limit: str) -> InputError:
        return InputError(
            f"{self.path} is over the limit of {limit}. Check that this is the right file."
        )

    def _as_utf8(self, errors: str) -> Iterator[bytes]:
        """ASCII is the same in every narrow encoding, so the first other block is the sample."""
        blocks = self._unpacked.blocks()
        sample = next(blocks, b"")
        if not is_wide(sample):
            while sample and sample.isascii():
                yield sample
                sample = next(blocks, b"")
        if not sample:
            return
        while not sample[-4:].isascii() and (more := next(blocks, b"")):  # in mid-character
            sample += more
            if len(sample) > 16 * limits.LINE_BYTES:
                raise InputError(f"{self.path} is binary data, not text.")
        decoder = codecs.getincrementaldecoder(self._choose_encoding(sample))(errors)
        self._rewritten |= self.encoding != "utf_8" or sample.startswith(codecs.BOM_UTF8)
        try:
            for block in chain([sample.removeprefix(codecs.BOM_UTF8)], blocks, [b""]):
                yield decoder.decode(block, final=not block).encode("utf-8", errors)
        except UnicodeError:
            raise InputError(
                f"{self.path} begins as {self.encoding}, but not all of it is. {_NAME_IT}, "
                "or save all of it as UTF-8."
            ) from None

    def _choose_encoding(self, sample: bytes) -> str:
        self.encoding = encoding = detect(sample, self._given)
        if encoding is None:
            tried = f"is not {self._given} text" if self._given else "is damaged, or is not text"
            raise InputError(f"{self.path} {tried}. {_NAME_IT}, or save it as UTF-8.")
        if encoding in GUESSES and not self._given:
            word = next(word for word in sample.split() if not word.isascii()).decode(encoding)
            self._notes.warn(
                "text-encoding",
                f"{self.path} is not UTF-8, and was read as {encoding}, which gives "
                f"{quote(word)}. If that is wrong, name its encoding with --text-encoding.",
            )
        else:
            self._notes.tell(f"{self.path}: read as {encoding} text.")
        self._notes.record(self.path, encoding=encoding)
        return encoding


def _split(raw: bytes) -> list[str]:
    """Files that were joined may each have had a byte-order mark."""
    return raw.decode().removeprefix("\ufeff").replace("\n\ufeff", "\n").split("\n")
