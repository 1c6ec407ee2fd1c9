"""Opens a text input, in any of the usual compressions and encodings, and tells its format."""

import codecs
import io
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from encodings.aliases import aliases
from functools import cached_property
from itertools import chain, islice
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from genobeam import limits, storage
from genobeam.errors import GenobeamError, InputError, Notes, quote
from genobeam.inputs import frames

BLOCK = 60 << 10
"""Small enough that malloc reuses the arrays made from a block, and the CPU's cache holds them."""

_BLOCKS_AHEAD = 512
_NAME_IT = "Name its encoding with --text-encoding, such as cp1250 or shift-jis"
_GUESSES = ("cp1252", "latin_1")
"""Nearly any bytes are valid in these, so nothing shows that the file was saved in them."""
_COMPRESSIONS: dict[bytes, Literal["gz", "bz2", "xz", "zst"]] = {
    b"\x1f\x8b": "gz",
    b"BZh": "bz2",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zst",
}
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

_JUDGED_LINES = 20
_MOST_COMMENTS = 100_000
_COMMENT = re.compile(r"#(?!#gff-v)|$")
_CELL = r"[^\t]*\t"
_WORD = r"(?=[^\t]*[^\t\d.eE+ -])[^\t]*\t"
_NUMBER = r'[ "]*\d[\d.eE+]*[ "]*\t'
_GENES = (
    rf'##gff-version|(?!#){_CELL}{_CELL}{_WORD}{_NUMBER}{_NUMBER}{_CELL}"?[-+.?*]"?\t"?[012.]"?\t'
)
_OTHERS = {
    "vcf": rf"##fileformat=VCF|#CHROM\tPOS\tID\tREF|{_CELL}\d+\t(\.|rs\d+)\t[ACGTN]+\t",
    "sam": r"@(HD\tVN|SQ\tSN):",
    "wiggle": r"(fixed|variable)Step\s",
    "fasta": r">[^\t,;]*$",
    "html": r"(?i)\s*<(!doctype|html|\?xml)",
    "bedgraph": r"track.*(?i:type=bedgraph)",
}


class FileKind(NamedTuple):
    """A file's format, and the line that shows it. Any table of no other format is `bed`."""

    format: str
    line: int


class LineBlock(NamedTuple):
    """Consecutive whole lines of a file, as UTF-8, each with its line end."""

    first_line: int
    line_count: int
    text: bytes

    def lines(self) -> list[str]:
        """Returns the lines as text, without their line ends."""
        return self.text.decode().split("\n")[:-1]


class TextFile:
    """A text input, which is read as bytes of UTF-8 or as lines.

    `encoding` is what --text-encoding says of files that are not plainly ASCII or Unicode.
    """

    def __init__(
        self,
        path: str,
        encoding: str | None = None,
        notes: Notes | None = None,
        block_bytes: int | None = None,
    ) -> None:
        self.path, self._given, self._notes = path, encoding, notes or Notes()
        self._block_bytes = block_bytes or BLOCK
        self.verbatim = True
        """Whether the blocks so far are the file's own bytes."""
        self._head: list[bytes] = []
        self._rest: Iterator[bytes] | None = None

    def blocks(self, errors: str = "strict") -> Iterator[bytes]:
        """Yields the content as UTF-8, with LF line ends. `errors` is as for `bytes.decode`."""
        blocks = chain(self._head, self._rest or self._read(errors))
        self._head, self._rest = [], None
        return blocks

    @cached_property
    def kind(self) -> FileKind:
        """The file's format. Its first 30 MiB are kept, and the next read carries on from them."""
        self._rest = self._read()
        self._head = list(islice(self._rest, _BLOCKS_AHEAD))
        blocks = self._whole_lines(self._head)
        return _recognise(line[:10_000] for block in blocks for line in block.lines())

    def lines(
        self, longest: int = limits.LINE_BYTES, cells_needed: int = 0
    ) -> Iterator[tuple[int, list[str]]]:
        """Yields batches of lines, each with the number of its first.

        A line of over `longest` bytes is refused or, with `cells_needed`, cut after that many tabs.
        """
        for block in self._whole_lines(self.blocks(), longest, cells_needed):
            yield block.first_line, block.lines()

    def line_blocks(self, size: float = math.inf, count: float = math.inf) -> Iterator[LineBlock]:
        """Yields blocks of whole lines. Each but the last has `size` bytes or `count` lines."""
        first, pieces, held_bytes, held_lines = 1, [], 0, 0
        for block in self._whole_lines(self.blocks()):
            pieces.append(block.text)
            held_bytes += len(block.text)
            held_lines += block.line_count
            if held_bytes >= size or held_lines >= count:
                joined = LineBlock(first, held_lines, b"".join(pieces))
                first, pieces, held_bytes, held_lines = first + held_lines, [], 0, 0
                yield joined
        if pieces:
            yield LineBlock(first, held_lines, b"".join(pieces))

    def unpacked(self) -> Iterator[bytes]:
        """Yields the file's bytes, decompressed as its content shows, whatever its suffix.

        A Parquet or Feather file gives the text of its table.
        """
        try:
            with storage.open_read(self.path) as file:
                head = file.read(14)
                _check_bgzf_end(file, head)
                file.seek(0)
                if head.startswith(frames.MAGIC):
                    self.verbatim = False
                    yield from frames.file_text(file, self.path, BLOCK)
                    return
                stream = _decompressed(file, head)
                if stream is not file:  # a download is sometimes compressed again on its way
                    self.verbatim = False
                    stream = _decompressed(stream, stream.peek(6))
                block = stream.read(self._block_bytes)
                _check_is_text(self.path, block)
                while block:
                    yield block
                    block = stream.read(self._block_bytes)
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

    def check_size(self, most_rows: float = math.inf) -> int:
        """Refuses too many lines, or too many rows, before parsing. Returns the number of rows.

        Every line that is neither empty nor a comment counts as a row.
        """
        lines, rows, line_is_new = 0, 0, True
        is_all_kept = 0 < len(self._head) < _BLOCKS_AHEAD
        for block in self._head if is_all_kept else self._read():
            letters = np.frombuffer(block, np.uint8)
            firsts = letters[np.append(line_is_new, letters[:-1] == ord("\n"))]
            lines += len(firsts)
            rows += int(np.count_nonzero((firsts != ord("\n")) & (firsts != ord("#"))))
            line_is_new = block.endswith(b"\n")
            if lines > limits.LINES:
                raise self.over_limit(f"{limits.LINES:,} lines")
            if rows > most_rows:
                raise self.too_many_rows()
        return rows

    def too_many_rows(self) -> InputError:
        """Returns the refusal of a file with more rows than a dataset may have windows."""
        return InputError(
            f"{self.path} has more rows than the limit of {limits.WINDOWS:,} windows in one "
            "dataset. Divide it, and build a dataset from each part."
        )

    def line_too_long(self, number: int, longest: int = limits.LINE_BYTES) -> InputError:
        """Returns the refusal of a line that has more than `longest` bytes."""
        return InputError(
            f"{self.path}, line {number}: the line is over the limit of {longest >> 20} MiB. "
            "Check that this is the right file."
        )

    def over_limit(self, limit: str) -> InputError:
        """Returns the refusal of a file that is past some other limit."""
        return InputError(
            f"{self.path} is over the limit of {limit}. Check that this is the right file."
        )

    def _whole_lines(
        self, blocks: Iterable[bytes], longest: int = limits.LINE_BYTES, cells_needed: int = 0
    ) -> Iterator[LineBlock]:
        """Yields the lines that end in each block of bytes."""
        number, unended, is_cut = 1, bytearray(), False
        for block in blocks:
            if b"\0" in block:
                line = number + block.count(b"\n", 0, block.index(b"\0"))
                raise InputError(f"{self.path}, line {line}: this is binary data, not text.")
            first, newline, others = block.partition(b"\n")
            if not is_cut:
                unended += first
            if len(unended) > longest:
                *cells, _ = unended[:longest].split(b"\t", cells_needed)
                if not 0 < cells_needed == len(cells):
                    raise self.line_too_long(number, longest)
                unended, is_cut = bytearray(b"\t").join(cells), True
            if newline:
                whole, last_newline, rest = others.rpartition(b"\n")
                lines = _line_block(number, b"".join([unended, newline, whole, last_newline]))
                number, unended, is_cut = number + lines.line_count, bytearray(rest), False
                yield lines
        if last := bytes(unended).rstrip(b"\x1a"):  # DOS ended files with Ctrl-Z
            yield _line_block(number, last + b"\n")

    def _read(self, errors: str = "strict") -> Iterator[bytes]:
        after_cr, blank = False, 0
        for block in filter(None, self._as_utf8(errors)):
            if after_cr:
                block = block.removeprefix(b"\n")
            after_cr = block.endswith(b"\r")
            if b"\r" in block:
                self.verbatim = False
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            blank = blank + len(block) if block.isspace() else 0
            if blank > limits.BLANK_BYTES:
                raise self.over_limit(f"{limits.BLANK_BYTES >> 20} MiB of blank lines in a row")
            if block:
                yield block

    def _as_utf8(self, errors: str) -> Iterator[bytes]:
        """Yields the content as UTF-8. The first block that is not ASCII shows the encoding."""
        blocks = self.unpacked()
        sample = next(blocks, b"")
        if not _is_wide(sample):
            while sample and sample.isascii():
                yield sample
                sample = next(blocks, b"")
        if not sample:
            return
        more = b"" if sample[-4:].isascii() else next(blocks, b"")  # it may end in mid-character
        sample += more
        encoding = self._choose_encoding(sample, is_whole=not more)
        decoder = codecs.getincrementaldecoder(encoding)(errors)
        self.verbatim &= encoding == "utf_8" and not sample.startswith(codecs.BOM_UTF8)
        try:
            for block in chain([sample.removeprefix(codecs.BOM_UTF8)], blocks, [b""]):
                yield decoder.decode(block, final=not block).encode("utf-8", errors)
        except UnicodeError:
            raise InputError(
                f"{self.path} begins as {encoding}, but not all of it is. {_NAME_IT}, "
                "or save all of it as UTF-8."
            ) from None

    def _choose_encoding(self, sample: bytes, is_whole: bool) -> str:
        for encoding in _possible_encodings(sample, self._given):
            with suppress(UnicodeError):
                codecs.getincrementaldecoder(encoding)().decode(sample, is_whole)
                break
        else:
            tried = f"is not {self._given} text" if self._given else "is damaged, or is not text"
            raise InputError(f"{self.path} {tried}. {_NAME_IT}, or save it as UTF-8.")
        if encoding in _GUESSES and not self._given:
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


def _recognise(lines: Iterable[str]) -> FileKind:
    """Judges a file by its first lines. `genes`, GTF or GFF3, may begin with many comments."""
    head, rows = [], 0
    for number, line in enumerate(islice(lines, _MOST_COMMENTS), 1):
        if re.match(_GENES, line):
            return FileKind("genes", number)
        if number <= _JUDGED_LINES:
            head.append(line)
        rows += not _COMMENT.match(line)
        if rows == _JUDGED_LINES:
            break
    for name, pattern in _OTHERS.items():
        for number, line in enumerate(head, 1):
            if re.match(pattern, line):
                return FileKind(name, number)
    return FileKind("bed", 1)


def _line_block(first_line: int, text: bytes) -> LineBlock:
    if codecs.BOM_UTF8[:1] in text:  # files that were joined may each have had a byte-order mark
        text = text.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    count = np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n"))
    return LineBlock(first_line, int(count), text)


def normal_name(encoding: str) -> str:
    """Returns the one spelling of the name that a user gave for an encoding."""
    try:
        " ".encode(encoding)  # refuses codecs that are not for text, such as base64
    except (LookupError, ValueError):
        raise ValueError("name an encoding, such as cp1250, shift-jis or utf-8") from None
    name = codecs.lookup(encoding).name.removesuffix("-sig").replace("-", "_")
    name = aliases.get(name, name)
    # Files in these cannot be told from ASCII.
    if name.startswith(("iso2022", "hz", "utf_7", "idna", "punycode")) or name.endswith("escape"):
        raise ValueError(f"{encoding} is not supported; save the file as UTF-8")
    return name


def _possible_encodings(sample: bytes, given: str | None) -> list[str]:
    """Returns the encodings to try, in order. A byte-order mark or valid UTF-8 beats `given`."""
    if sample.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return ["utf_32"]
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ["utf_16"]
    if _is_wide(sample):
        return [given or ("utf_16_le" if sample.index(b"\0") % 2 else "utf_16_be")]
    return ["utf_8", given] if given else ["utf_8", *_GUESSES]


def _is_wide(head: bytes) -> bool:
    """Whether text is UTF-16 or UTF-32, the only encodings that put zero bytes in it."""
    return b"\0" in head[:4]


def _check_is_text(path: str, head: bytes) -> None:
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise InputError(f"{path} looks like {kind}.")
    if head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]:
        raise InputError(f"{path} looks like a tar archive. Unpack it.")


def _decompressed(file: BinaryIO, head: bytes) -> Any:
    from xopen import xopen  # late, since no reader of a dataset needs it

    for magic, compression in _COMPRESSIONS.items():
        if head.startswith(magic):
            return xopen(file, "rb", threads=0, format=compression)
    return file


def _check_bgzf_end(file: BinaryIO, head: bytes) -> None:
    """Refuses a bgzip file that was cut between two blocks, which is still a sound gzip file."""
    if head[:4] == _BGZF_END[:4] and head[12:] == b"BC":
        file.seek(max(file.seek(0, io.SEEK_END) - len(_BGZF_END), 0))
        if file.read() != _BGZF_END:
            raise EOFError
