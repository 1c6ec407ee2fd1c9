"""One pass over a FASTA or 2bit file: checks it, indexes it, and finds its unknown bases.

py2bit is not used, since it reads only one of the format's two byte orders.
"""

import io
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import BinaryIO, Self

import numpy as np

from genobeam import limits, storage
from genobeam.arrays import Array, Bools, Ints
from genobeam.errors import InputError, quote
from genobeam.inputs.fasta_bytes import IS_IRREGULAR, IS_TOO_LONG, SPACE, STATE, scan_block
from genobeam.inputs.text import BLOCK, TextFile
from genobeam.intervals import Spans

_BYTE_ORDERS = {b"\x43\x27\x41\x1a": "<", b"\x1a\x41\x27\x43": ">"}
_STRETCH = 16 * BLOCK
_LETTERS = np.frombuffer(b"TCAG", np.uint8)[np.arange(256)[:, None] >> [6, 4, 2, 0] & 3]
"""The four bases in each byte of a 2bit file."""
_NOT_RARE = b"ACGTNacgtn" + SPACE


class NeedsCopy(Exception):
    """The file is sound, but its bases cannot be found by arithmetic on its own bytes."""


def scan_fasta(text: TextFile, copy: BinaryIO | None = None) -> "Scan":
    """Reads a FASTA, and refuses one that is not sound DNA.

    `copy` receives the clean form, one line a record, which the layout then describes. Without it,
    a file that is not clean itself raises `NeedsCopy`.
    """
    return Scan(text, copy).run()


class Scan:
    """One pass over a FASTA, and what it has found."""

    def __init__(self, text: TextFile, copy: BinaryIO | None) -> None:
        self._text, self._copy = text, copy
        self.names: list[str] = []
        self.layout = np.zeros((0, 3), np.int64)
        """Each record's length, offset and width. Base k is at byte `offset + k + k // width`."""
        self.ambiguous = 0
        """The number of unknown bases that are written with another letter than N."""
        self._states = np.zeros(1, STATE)
        self._state = self._states[0]
        self._state["line"], self._state["axis"] = 1, -1
        self._outputs: tuple[Array, ...] = (np.zeros(0),)
        self._edges: list[tuple[int, Array]] = []
        """`unknown`, kept small: places on the axis, each with the edges that count from it."""
        self._headers: list[Ints] = []
        self._seen: set[str] = set()
        self._unended_name, self._edge_count, self._held = b"", 0, 0

    def unknown(self) -> Ints:
        """Returns start, end, start, end... of the unknown stretches, on the contigs' axis."""
        parts = [edges.astype(np.int64) + place for place, edges in self._edges]
        return np.concatenate([*parts, np.full(self._state["in_gap"], self._state["axis"])])

    def run(self) -> Self:
        """Reads the whole file."""
        for block in self._text.blocks("surrogateescape"):  # a description may hold any bytes
            if self._copy is None and not self._text.verbatim:
                raise NeedsCopy
            self._take(block)
        self._take(b"\n")
        path, state = self._text.path, self._state
        if not (total := int(state["axis"] + 1 - state["records"])):
            what = "has headers but no bases" if self.names else "is empty"
            raise InputError(f"{path} {what}. Download or copy it again.")
        if state["uracils"] > 0.05 * total:
            raise InputError(f"{path} looks like RNA: it has U for T. Replace every U by T.")
        if state["unknown_run"] == total > limits.ONLY_UNKNOWN:
            raise InputError(f"{path} has no A, C, G or T. Check that this is the right file.")
        self._write_held()
        _, offsets, origins, widths = np.concatenate(self._headers).T
        lengths = np.diff(origins, append=state["axis"] + 1) - 1
        widths = np.append(widths[1:], state["width"])
        self.layout = np.stack([lengths, offsets, np.where(widths, widths, lengths)], axis=1)
        self.ambiguous = int(state["ambiguous"])
        return self

    def _take(self, block: bytes) -> None:
        state, room, place = self._state, len(block) + 1, int(self._state["axis"])
        if len(self._outputs[0]) < 2 * room:
            texts = np.empty(2 * room, np.uint8), np.empty(room, np.uint8)
            self._outputs = *texts, np.empty((room, 4), np.int64), np.empty(room, np.int64)
        letters, copies = np.frombuffer(block, np.uint8), self._copy is not None
        stop, taken, *filled = scan_block(
            letters, self._states, copies, limits.LINE_BYTES, *self._outputs
        )
        copy, names, headers, edges = (a[:n] for a, n in zip(self._outputs, filled, strict=True))
        self._unended_name += names.tobytes()
        if len(headers):
            self._headers.append(headers.copy())
            ended, _, self._unended_name = self._unended_name.rpartition(b"\n")
            self._take_names(ended.decode(errors="surrogateescape"), headers[:, 0])
        if stop == IS_IRREGULAR:
            raise NeedsCopy
        if stop == IS_TOO_LONG:
            raise self._text.line_too_long(int(state["line"]))
        if stop:
            raise self._illegal(block, taken) if self.names else self._not_fasta(block[taken:])
        if len(edges):
            self._edges.append((place, (edges - place).astype(np.min_scalar_type(room))))
            self._edge_count += len(edges)
        self._check_limits()
        if self._copy is None:
            return
        if state["in_gap"] and (copy == ord("N")).all():  # held, so that a refusal fills no disk
            self._held += len(copy)
        else:
            self._write_held()
            self._copy.write(copy.data)

    def _take_names(self, words: str, lines: Ints) -> None:
        names = words.split("\n")
        if not (all(names) and "".join(names).isprintable()):
            names = list(map(self._name_in, names, lines.tolist()))
        self.names += names
        self._seen.update(names)
        if len(self._seen) == len(self.names):
            return
        first_lines: dict[str, int] = {}
        for name, line in zip(self.names, np.concatenate(self._headers)[:, 0], strict=True):
            if (earlier := first_lines.setdefault(name, line)) != line:
                raise InputError(
                    f"{self._text.path}, lines {earlier} and {line}: two records are named "
                    f"{quote(name)}. A name is the header's first word; rename or remove one."
                )

    def _name_in(self, word: str, line: int) -> str:
        name = "".join(word.split()[:1])  # a no-break space ends a name too
        if not name:
            raise self._error("a record has no name. Put one after the >.", line)
        if not name.isprintable():
            raise self._error(
                f"the name {quote(name)} has unprintable characters. "
                "Rename it, or name the file's encoding with --text-encoding.",
                line,
            )
        return name

    def _write_held(self) -> None:
        while self._copy is not None and self._held:
            self._held -= self._copy.write(b"N" * min(self._held, 1 << 20))

    def _check_limits(self) -> None:
        for count, limit, what in (
            (self._state["comments"], limits.COMMENTS, "comment lines"),
            (len(self.names), limits.WINDOWS, "records"),
            (self._state["unknown_run"], limits.UNKNOWN_RUN, "unknown bases in a row"),
            (-(-self._edge_count // 2), limits.UNKNOWN_STRETCHES, "stretches of unknown bases"),
            (self._state["axis"], limits.BASES, "bases"),
        ):
            if count > limit:
                raise self._text.over_limit(f"{limit:,} {what}")

    def _not_fasta(self, text: bytes) -> InputError:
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
        return self._error(f"this is not FASTA; it looks like {kind}.")

    def _illegal(self, block: bytes, at: int) -> InputError:
        letter, lines = block[at], block[block.rfind(b"\n", 0, at) + 1 :].partition(b"\n>")[0]
        if block.startswith(BOM_UTF8, at):
            return self._error("a byte-order mark shows that files were joined here. Remove it.")
        if letter == ord(">"):
            return self._error("a header starts in mid-line. Put a line break before the >.")
        rare, letters = (len(lines.translate(None, gone)) for gone in (_NOT_RARE, SPACE))
        if rare > 0.2 * letters and letter in b"EFILPQJOZefilpqjoz*":
            return self._error("this looks like protein, not DNA. Give the genome's FASTA.")
        return self._error(
            f"{quote(chr(letter))} is not a base or an IUPAC code. Correct it, or replace it by N."
        )

    def _error(self, message: str, line: int | None = None) -> InputError:
        return InputError(f"{self._text.path}, line {line or self._state['line']}: {message}")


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
