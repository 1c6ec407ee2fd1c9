"""The one way to open a text input, in any of the usual compressions, encodings and line ends."""

import codecs
from collections.abc import Iterator
from itertools import chain

import numpy as np

from genobeam.core import limits
from genobeam.core.notes import Notes
from genobeam.errors import InputError, quote
from genobeam.inputs import encodings
from genobeam.inputs.unpacking import Unpacked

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
        if not encodings.is_wide(sample):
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
        self.encoding = encoding = encodings.detect(sample, self._given)
        if encoding is None:
            tried = f"is not {self._given} text" if self._given else "is damaged, or is not text"
            raise InputError(f"{self.path} {tried}. {_NAME_IT}, or save it as UTF-8.")
        if encoding in encodings.GUESSES and not self._given:
            word = next(word for word in sample.split() if not word.isascii()).decode(encoding)
            self._notes.warn(
                f"{self.path} is not UTF-8, and was read as {encoding}, which gives "
                f"{quote(word)}. If that is wrong, name its encoding with --text-encoding."
            )
        else:
            self._notes.tell(f"{self.path}: read as {encoding} text.")
        self._notes.record(self.path, encoding=encoding)
        return encoding


def _split(raw: bytes) -> list[str]:
    """Files that were joined may each have had a byte-order mark."""
    return raw.decode().removeprefix("\ufeff").replace("\n\ufeff", "\n").split("\n")
