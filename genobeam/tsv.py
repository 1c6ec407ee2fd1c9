"""Writes the lines of tables that people open in spreadsheets."""

import re
from collections.abc import Collection

import numpy as np

from genobeam.arrays import Array, Bools, Ints, numbered
from genobeam.kernels import kernel

_NUMBER = re.compile(r"[-+]([\d.]+([eE][-+]?\d+)?)?")
_NUMBER_BYTES = 21
"""The most that a whole number takes, with its sign and the tab after it."""


def cell(value: object) -> str:
    """Returns a value as text that neither breaks a table nor runs as a formula."""
    text = str(value)
    text = text if text.isprintable() else text.encode("unicode_escape").decode()
    return "'" + text if is_formula(text) or text.startswith('"') else text


def are_plain(texts: Collection[str]) -> bool:
    """Whether no text needs a second look, to go in a table or a BED file. It is quick."""
    joined, firsts = "".join(texts), {text[:1] for text in texts}
    return joined.isprintable() and " " not in joined and firsts.isdisjoint(["", *'=+-@"#'])


def cells(texts: list[str]) -> list[str]:
    """Returns the `cell` of each text."""
    return texts if are_plain(texts) else list(map(cell, texts))


def is_formula(text: str) -> bool:
    """Whether a spreadsheet would run this text."""
    return text.startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)


def line(*values: object) -> bytes:
    """Returns a line of a table, with tabs between its cells."""
    return ("\t".join(map(cell, values)) + "\n").encode()


def lines(*columns: Array) -> bytes:
    """Returns the lines of some columns of whole numbers, or of text that needs no `cell`."""
    are_texts = np.array([column.dtype.kind == "T" for column in columns])
    values, texts = np.empty((len(columns), len(columns[0])), np.int64), list[bytes]()
    for row, column, is_text in zip(values, columns, are_texts, strict=True):
        distinct, numbers = numbered(column) if is_text else ([], column)
        row[:] = numbers + len(texts) if is_text else numbers
        texts += map(str.encode, distinct)
    letters = np.frombuffer(b"".join(texts), np.uint8)
    sizes = np.fromiter(map(len, texts), np.int64)
    out = np.empty(_NUMBER_BYTES * values.size + sizes[values[are_texts]].sum(), np.uint8)
    return out[_write_lines(out, values, are_texts, letters, sizes.cumsum(), sizes) :].tobytes()


@kernel
def _write_lines(
    out: Array, values: Ints, are_texts: Bools, letters: Array, ends: Ints, sizes: Ints
) -> int:
    """Writes backwards from the end, since digits come that way. Returns where it stopped."""
    at = len(out)
    for row in range(values.shape[1] - 1, -1, -1):
        for column in range(len(values) - 1, -1, -1):
            at, value = at - 1, values[column, row]
            out[at] = ord("\n") if column == len(values) - 1 else ord("\t")
            if are_texts[column]:
                at -= sizes[value]
                for letter in range(sizes[value]):
                    out[at + letter] = letters[ends[value] - sizes[value] + letter]
                continue
            rest, end = np.uint64(abs(value)), at
            while rest or at == end:
                at -= 1
                out[at] = np.uint64(ord("0")) + rest % np.uint64(10)
                rest //= np.uint64(10)
            if value < 0:
                at -= 1
                out[at] = ord("-")
    return at
