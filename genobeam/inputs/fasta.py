"""One pass over a FASTA or 2bit file: checks it, indexes it, and finds its unknown bases.

py2bit is not used, since it reads only one of the format's two byte orders.
"""

import io
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, Self

import numpy as np

from genobeam import limits, storage
from genobeam.arrays import Array, Bools, Ints
from genobeam.errors import InputError, quote
from genobeam.inputs.text import BLOCK, TextFile
from genobeam.intervals import Spans

_BYTE_ORDERS = {b"\x43\x27\x41\x1a": "<", b"\x1a\x41\x27\x43": ">"}
_STRETCH = 16 * BLOCK
_LETTERS = np.frombuffer(b"TCAG", np.uint8)[np.arange(256)[:, None] >> [6, 4, 2, 0] & 3]
"""The four bases in each byte of a 2bit file."""
_SPACE = b" \t\n\x0b\x0c\x1a"
_USUAL = b"ACGTNacgtn"
_AMBIGUOUS = b"RYKMSWBDHVUXrykmswbdhvux-."
_NEWLINE = 10


class NeedsCopy(Exception):
    """The file is sound, but its bases cannot be found by arithmetic on its own bytes."""


@dataclass
class Entry:
    """One record. Base k is at byte `offset + k + k // width` of the clean file."""

    name: str
    line: int
    offset: int
    length: int = 0
    width: int = 0
    size: int = 0


def scan_fasta(text: TextFile, copy: BinaryIO | None = None) -> "Scan":
    """Reads a FASTA, and refuses one that is not sound DNA.

    `copy` receives the clean form, one line a record, which the entries then describe. Without it,
    a file that is not clean itself raises `NeedsCopy`.
    """
    return Scan(text, copy).run()


class Scan:
    """One pass over a FASTA, and what it has found."""

    def __init__(self, text: TextFile, copy: BinaryIO | None) -> None:
        self._text, self._copy = text, copy
        self.entries: list[Entry] = []
        self.ambiguous = 0
        """The number of unknown bases that are written with another letter than N."""
        self._edges: list[tuple[int, Array]] = []
        """`unknown`, kept small: places on the axis, each with the edges that count from it."""
        self._lines_by_name: dict[str, int] = {}
        self._line, self._axis = 1, -1
        self._uracils = self._comments = 0
        self._stretches = self._unknown_run = self._held = 0

    def unknown(self) -> Ints:
        """Returns start, end, start, end... of the unknown stretches, on the contigs' axis."""
        parts = [edges.astype(np.int64) + place for place, edges in self._edges]
        return np.concatenate([np.zeros(0, np.int64), *parts])

    def run(self) -> Self:
        """Reads the whole file."""
        offset = 0
        for is_header, part in self._parts():
            if self._copy is None and not self._text.verbatim:
                raise NeedsCopy
            offset += len(part)
            if is_header:
                self._start_record(part, offset)
                self._line += 1
            elif not self.entries:
                self._check_preamble(part)
            elif self._copy is not None and self._hold_gap(part):
                continue
            elif self._copy is not None or not self._take_in_place(part):
                self._take(part)
        self._check_content()
        self._write(b"")
        for entry in self.entries:
            entry.width = entry.width or entry.length
        return self

    def _parts(self) -> Iterator[tuple[bool, bytes]]:
        """Yields whole `>` and `;` lines, and the stretches between them."""
        header, line_is_new = b"", True
        for block in self._text.blocks("surrogateescape"):  # a description may hold any bytes
            at = 0
            while at < len(block):
                if header or (line_is_new and block[at] in b">;"):
                    end = block.find(b"\n", at) + 1 or len(block)
                    header += block[at:end]
                    if len(header.removesuffix(b"\n")) > limits.LINE_BYTES:
                        raise self._text.line_too_long(self._line)
                    if header.endswith(b"\n"):
                        yield True, header
                        header = b""
                else:
                    end = _find(block, b";", at + 1, _find(block, b">", at + 1, len(block)))
                    part = block[at:end]
                    yield False, part
                    ending = part.rstrip(b" \t")[-1:]
                    line_is_new = ending == b"\n" if ending else line_is_new
                at = end
        if header:
            yield True, header

    def _start_record(self, line: bytes, offset: int) -> None:
        if line.startswith(b";"):
            self._comments += 1
            self._check_limit(self._comments, limits.COMMENTS, "comment lines")
            if self.entries:
                self.entries[-1].size += len(line) + 1  # no base after it is where expected
            return
        first = b"".join(line[1:].split(None, 1)[:1])
        words = first.decode(errors="surrogateescape").split()  # a no-break space ends a name too
        if not words:
            raise self._error("a record has no name. Put one after the >.")
        name = words[0]
        if not name.isprintable():
            raise self._error(
                f"the name {quote(name)} has unprintable characters. "
                "Rename it, or name the file's encoding with --text-encoding."
            )
        if (earlier := self._lines_by_name.setdefault(name, self._line)) != self._line:
            raise InputError(
                f"{self._text.path}, lines {earlier} and {self._line}: two records are named "
                f"{quote(name)}. A name is the header's first word; rename or remove one."
            )
        if self._copy is not None:
            self._write((b"\n>" if self.entries else b">") + name.encode() + b"\n")
            offset = self._copy.tell()
        self._axis += 1
        self.entries.append(Entry(name, self._line, offset))
        self._check_limit(len(self.entries), limits.WINDOWS, "records")

    def _take_in_place(self, part: bytes) -> bool:
        """Checks the layout in place, and takes the stretch if it is nothing but A, C, G and T."""
        entry, size = self.entries[-1], len(part)
        before, entry.size = entry.size, entry.size + size
        if not entry.width and (newline := part.find(b"\n")) >= 0:
            entry.width = entry.length + newline
        tail = part[-256:]
        trailing = len(tail) - len(tail.rstrip(b"\n"))
        if trailing == len(tail):
            trailing = size - len(part.rstrip(b"\n"))
        core = np.frombuffer(part, np.uint8, size - trailing)
        step = entry.width + 1 if entry.width else 1 << 62
        breaks = core[step - 1 - before % step :: step]
        if len(core) and (before - before // step != entry.length or (breaks != _NEWLINE).any()):
            raise NeedsCopy
        bases = len(core) - len(breaks)
        if np.count_nonzero(_is_known(core)) != bases:
            if np.count_nonzero(core > ord(" ")) != bases:
                raise NeedsCopy
            return False
        if bases:
            self._unknown_run = 0
        self._count(bases, len(breaks) + trailing)
        return True

    def _take(self, part: bytes) -> None:
        bases = part.replace(b"\n", b"")
        newlines = len(part) - len(bases)
        letters = np.frombuffer(bases, np.uint8)
        known = _is_known(letters)
        if not known.all() and not (known | (letters & 0xDF == ord("N"))).all():
            bases = self._check_letters(part)
            known = _is_known(np.frombuffer(bases, np.uint8))
        if not known.all():
            edges = np.flatnonzero(np.diff(known, prepend=True, append=True))
            self._take_unknown(edges, len(bases))
        elif bases:
            self._unknown_run = 0
        self._write(bases)
        self._count(len(bases), newlines)

    def _hold_gap(self, part: bytes) -> bool:
        """Takes a stretch of N alone. It is copied later, so that a refusal fills no disk."""
        if b"N" not in part[:2]:
            return False
        letters = np.frombuffer(part, np.uint8)
        gap = int(np.count_nonzero(letters == ord("N")))
        if gap + np.count_nonzero(letters == _NEWLINE) != len(part):
            return False
        self._held += gap
        self._take_unknown(np.array([0, gap]), gap)
        self._count(gap, len(part) - gap)
        return True

    def _write(self, content: bytes) -> None:
        if self._copy is None:
            return
        while self._held:
            self._held -= self._copy.write(b"N" * min(self._held, 1 << 20))
        self._copy.write(content)

    def _take_unknown(self, edges: Ints, bases: int) -> None:
        """Takes the start, end, start, end... of the unknown stretches in the next bases."""
        self._edges.append((self._axis, edges.astype(np.min_scalar_type(bases))))
        self._stretches += len(edges) // 2
        if edges[1] - edges[0] < bases:
            self._unknown_run = 0
        if edges[-1] == bases:
            self._unknown_run += int(edges[-1] - edges[-2])
        self._check_limit(self._unknown_run, limits.UNKNOWN_RUN, "unknown bases in a row")
        self._check_limit(self._stretches, limits.UNKNOWN_STRETCHES, "stretches of unknown bases")

    def _check_letters(self, part: bytes) -> bytes:
        """Returns the bases of a stretch that has spaces or rare letters."""
        bases = part.translate(None, _SPACE)
        others = bases.translate(None, _USUAL)
        if illegal := others.translate(None, _AMBIGUOUS):
            raise self._illegal(part, illegal[0], len(others) / len(bases))
        self.ambiguous += len(others)
        self._uracils += others.upper().count(b"U")
        return bases

    def _count(self, bases: int, newlines: int) -> None:
        self.entries[-1].length += bases
        self._axis += bases
        self._line += newlines
        self._check_limit(self._axis, limits.BASES, "bases")

    def _check_limit(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise self._text.over_limit(f"{limit:,} {what}")

    def _check_preamble(self, part: bytes) -> None:
        text = part.lstrip(_SPACE)
        self._line += part.count(b"\n", 0, len(part) - len(text))
        if not text:
            return
        if text.startswith(b"@"):
            kind = "FASTQ or SAM, which hold reads. Give the assembled genome"
        elif text.startswith((b"<", b"{")):
            kind = "a web page (HTML) or a server's error message. Download it again"
        elif text.startswith((b"LOCUS", b"ID   ")):
            kind = "a GenBank or EMBL entry. Export it as FASTA"
        elif b"\0" in text:
            kind = "binary data. Give a FASTA"
        else:
            first = text[:100].partition(b"\n")[0].decode(errors="replace")
            kind = f"other text, {quote(first)}. A FASTA starts with a line such as >chr1"
        raise self._error(f"this is not FASTA; it looks like {kind}.")

    def _illegal(self, part: bytes, letter: int, share_of_others: float) -> InputError:
        self._line += part.count(b"\n", 0, part.index(letter))
        if BOM_UTF8 in part:
            return self._error("a byte-order mark shows that files were joined here. Remove it.")
        if letter == ord(">"):
            return self._error("a header starts in mid-line. Put a line break before the >.")
        if share_of_others > 0.2 and letter in b"EFILPQJOZefilpqjoz*":
            return self._error("this looks like protein, not DNA. Give the genome's FASTA.")
        return self._error(
            f"{quote(chr(letter))} is not a base or an IUPAC code. Correct it, or replace it by N."
        )

    def _check_content(self) -> None:
        path, total = self._text.path, sum(entry.length for entry in self.entries)
        if not total:
            what = "has headers but no bases" if self.entries else "is empty"
            raise InputError(f"{path} {what}. Download or copy it again.")
        if self._uracils > 0.05 * total:
            raise InputError(f"{path} looks like RNA: it has U for T. Replace every U by T.")
        if self._unknown_run == total > limits.ONLY_UNKNOWN:
            raise InputError(f"{path} has no A, C, G or T. Check that this is the right file.")

    def _error(self, message: str) -> InputError:
        return InputError(f"{self._text.path}, line {self._line}: {message}")


def _find(block: bytes, mark: bytes, start: int, end: int) -> int:
    found = block.find(mark, start, end)
    return end if found < 0 else found


def _is_known(letters: Array) -> Bools:
    upper = letters & 0xDF
    known: Bools = upper == ord("T")
    known |= upper == ord("G")
    upper |= 2  # A and C differ in this bit alone
    known |= upper == ord("C")
    return known


def is_two_bit(path: str) -> bool:
    """Tells whether a file starts as a 2bit file does."""
    return storage.read(path, 0, 4) in _BYTE_ORDERS


class TwoBitFile(TextFile):
    """A 2bit file, read as the text of a FASTA."""

    def blocks(self, errors: str = "strict") -> Iterator[bytes]:
        self.verbatim = False
        try:
            with storage.open_read(self.path) as file:
                self._file, self._size = file, file.seek(0, io.SEEK_END)
                file.seek(0)
                self._order = _BYTE_ORDERS[file.read(4)]
                yield from self._as_fasta()
        except EOFError:
            raise InputError(
                f"{self.path} is a 2bit file that is cut short or damaged. Download it again."
            ) from None

    def _as_fasta(self) -> Iterator[bytes]:
        version, count, _ = self._numbers(3).tolist()
        if version > 1 or not count:
            raise EOFError
        offset_size = 8 if version else 4  # version 1 is what faToTwoBit -long writes
        index = [
            (self._bytes(self._bytes(1)[0]), int(self._numbers(1, offset_size)[0]))
            for _ in range(count)
        ]
        for name, offset in index:
            if not 0 <= offset < self._size:
                raise EOFError
            self._file.seek(offset)
            yield b">" + name + b"\n"
            yield from self._bases()
            yield b"\n"

    def _bases(self) -> Iterator[bytes]:
        length = int(self._numbers(1)[0])
        unknown, masked = self._spans(length), self._spans(length)
        self._bytes(4)
        for start in range(0, length, _STRETCH):
            size = min(_STRETCH, length - start)
            packed = np.frombuffer(self._bytes((size + 3) // 4), np.uint8)
            letters = _LETTERS.take(packed, axis=0).ravel()[:size]
            letters |= _covered(masked, start, size).view(np.uint8) << 5  # lower case
            letters[_covered(unknown, start, size)] = ord("N")
            yield from (letters[at : at + BLOCK].tobytes() for at in range(0, size, BLOCK))

    def _spans(self, length: int) -> Spans:
        starts, sizes = self._numbers(2 * int(self._numbers(1)[0])).reshape(2, -1)
        if (starts + sizes > length).any():
            raise EOFError
        return Spans.union(starts, starts + sizes)

    def _numbers(self, count: int, size: int = 4) -> Ints:
        return np.frombuffer(self._bytes(count * size), f"{self._order}u{size}").astype(np.int64)

    def _bytes(self, size: int) -> bytes:
        if self._file.tell() + size > self._size:
            raise EOFError
        return self._file.read(size)


def _covered(spans: Spans, start: int, size: int) -> Bools:
    edges = np.array(spans.within(start, start + size), np.int64).ravel()
    runs = np.diff(edges, prepend=0, append=size)
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)
