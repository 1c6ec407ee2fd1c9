"""Reads --sequences, a table with a column of DNA.

The table stands in for a genome, with a contig for each distinct sequence. A contig is named by a
hash of its letters, so a sequence is in the same place in every table and version that has it.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice

import numpy as np
import xxhash

from genobeam.arrays import TEXT, Columns, Ints
from genobeam.errors import InputError, Notes, quote, some
from genobeam.inputs import numbers
from genobeam.inputs.rows import (
    EVERY_BLANK,
    ColumnFinder,
    Layout,
    OpenTable,
    RowFormat,
    RowOptions,
    RowParser,
    open_table,
)
from genobeam.inputs.table import INDEX_NAMES, normal_name
from genobeam.inputs.text import BLOCK, TextFile

_HEADINGS = ("sequence", "seq", "sequences", "seqs", "dna")
_ROLE_HEADINGS = {"sequence": _HEADINGS}
_PLAIN = b"ACGTNacgtn"
_LETTERS = "ACGTNURYKMSWBDHVXacgtnurykmswbdhvx-."
_NOT_A_LETTER = re.compile(f"[^{re.escape(_LETTERS)}]")
_RUN = re.compile("[ACGTUNacgtun]{6}")
"""Longer than in any usual word, so it tells a sequence from a heading, a name or an allele."""
_TAGS = re.compile(r"(.*[_.])?(barcode|bc|umi|tag|primer|adapt[eo]r|index|motif)s?([_.\d].*)?")
_NAMES = re.compile(r"(.+[_.])?(id|name)s?|(seq|oligo|element)id|element|oligo|construct|variant")
_AS_DNA = str.maketrans("Uu", "Tt")


class SequenceTable(TextFile):
    """A table of sequences, read as the text of a FASTA. `columns` is what --columns says."""

    def __init__(self, path: str, encoding: str | None, columns: Sequence[str]) -> None:
        super().__init__(path, encoding)
        self._options = RowOptions(columns)

    def blocks(self, errors: str = "strict") -> Iterator[bytes]:
        self.verbatim, seen = False, set[str]()
        for sequences in self._sequences():
            new = [letters for letters in dict.fromkeys(sequences) if letters]
            named = dict(zip(map(contig_name, new), new, strict=True))
            text = "".join(f">{name}\n{named[name]}\n" for name in named if name not in seen)
            seen.update(named)
            yield from (text[at : at + BLOCK].encode() for at in range(0, len(text), BLOCK))
        if not seen:  # every row is bad, and the parser says how
            options = replace(self._options, skip_bad_rows=None)
            SequenceRows(TextFile(self.path, self._given), options).read(Notes())

    def first_lengths(self) -> list[int]:
        """Returns the lengths of its first sequences."""
        return list(map(len, islice(filter(None, chain.from_iterable(self._sequences())), 1000)))

    def _sequences(self) -> Iterator[Sequence[str]]:
        file = TextFile(self.path, self._given)
        table = _open(file, self._options)
        column = _Finder(table.reader, table.first, self._options).sequence_column
        return (_bases(chunk.column(column)) for chunk in table.chunks)


def contig_name(letters: str) -> str:
    """Returns the name of the contig that stands for a sequence."""
    return "seq" + xxhash.xxh3_64_hexdigest(letters.encode())


def _open(file: TextFile, options: RowOptions) -> OpenTable:
    if (table := open_table(file, _Format(options.given))) is None:
        raise InputError(f"{file.path} has no rows. Each needs a sequence.")
    return table


def _bases(cells: Sequence[str]) -> Sequence[str]:
    """Returns each cell's bases, with no spaces and T for U. Any other cell gives none."""
    is_plain = not "".join(cells).encode().translate(None, _PLAIN)
    if is_plain and EVERY_BLANK.isdisjoint(cells):
        return cells
    joined = ("".join(cell.split()).translate(_AS_DNA) for cell in cells)
    return [each if _are_bases(each) else "" for each in joined]


def _are_bases(letters: str) -> bool:
    """Whether most are plain bases, and the rest IUPAC codes, which spell many words too."""
    others = letters.encode().translate(None, _PLAIN).decode()
    is_spelled = 2 * len(others) < len(letters) and not others.strip(_LETTERS)
    return is_spelled and letters not in EVERY_BLANK


def _is_dna(cell: str) -> bool:
    return not cell.strip(_LETTERS + " ") and _RUN.search(cell) is not None


class _Format(RowFormat):
    """Tells the rows of a table by their sequences."""

    def is_row(self, cells: list[str]) -> bool:
        return any(map(_is_dna, cells))

    def is_header(self, cells: list[str]) -> bool:
        names, wanted = set(map(normal_name, cells[:1000])), set(self._headed.values())
        is_named = not names.isdisjoint(_HEADINGS) or bool(wanted and wanted <= names)
        counted = cells[1:] if cells[:1] == [""] else cells  # pandas numbers unnamed columns
        is_counted = bool(counted) and all(cell == str(n) for n, cell in enumerate(counted))
        return (is_named or is_counted) and not self.is_row(cells)

    def may_be_row(self, line: str) -> bool:
        """Whether a line has a run of bases, or a number in a cell of its own."""
        cells = (cell.strip(' "') for cell in re.split(r"[\t;]|,(?! )", line))
        return bool(_RUN.search(line)) or any(map(numbers.looks_numeric, cells))


class _Finder(ColumnFinder[RowOptions]):
    """Finds the sequences, and the names, of a table."""

    names = _ROLE_HEADINGS

    def layout(self) -> Layout:
        layout = self._layout_around({"sequence": self.sequence_column})
        if layout.name is None and "name" not in self._options.given:
            layout.name = self._name_column(layout)
        return layout

    @cached_property
    def sequence_column(self) -> int:
        """The column that --columns or its heading names, or else the only one that holds DNA."""
        headed = self._find("sequence")
        if headed is not None and "sequence" in self._options.given:
            return headed
        found = [at for at in range(len(self._first.columns)) if self._holds_dna(at)]
        if headed is not None and (headed in found or not found):
            return headed
        found = [at for at in found if not _TAGS.fullmatch(normal_name(self._names[at]))] or found
        if len(found) == 1:
            return found[0]
        if found:
            listed = some([self._heading(at) for at in found])
            raise InputError(
                f"{self._path} has DNA in several columns: {listed}. Choose one, as in "
                f"--columns sequence={self._heading(found[0])}."
            )
        raise InputError(
            f"{self._path} has no column of DNA. If it has one, name it, as in --columns "
            "sequence=2. If its rows are places in a genome, give it to --intervals or "
            "--variants, with --fasta."
        )

    def measurements(self, layout: Layout) -> list[str]:
        """Names the columns of numbers that have no role."""
        free = (at for at in self._free(layout) if not self._is_index(at))
        return [self._heading(at) for at in free if self._holds_numbers(at)]

    def _name_column(self, layout: Layout) -> int | None:
        """Returns the first column that is headed as ids are, or else a first one of words."""
        free = [at for at in self._free(layout) if not self._holds_dna(at)]
        headings = {at: normal_name(self._names[at]) for at in free}
        if headed := [at for at in free if _NAMES.fullmatch(headings[at])]:
            return min(headed, key=lambda at: headings[at] != "id")
        leading = (at for at in free if at < min(self.sequence_column, 1 + self._is_index(0)))
        return next(
            (at for at in leading if self._filled(at) and not self._holds_numbers(at)), None
        )

    def _free(self, layout: Layout) -> list[int]:
        taken = {*layout.places.values(), *layout.labels.values(), layout.name, layout.split}
        return [at for at in range(len(self._first.columns)) if at not in taken]

    def _heading(self, at: int) -> str:
        name = self._headings.names[at]
        return name if re.fullmatch(r"[^\W\d][\w.-]*", name) else str(at + 1)

    def _is_index(self, at: int) -> bool:
        return bool(self._header) and normal_name(self._names[at]) in INDEX_NAMES

    def _filled(self, at: int) -> list[str]:
        return [cell for cell in self._first.sample(at) if cell not in EVERY_BLANK]

    def _holds_dna(self, at: int) -> bool:
        return 2 * sum(map(_is_dna, cells := self._filled(at))) > len(cells)

    def _holds_numbers(self, at: int) -> bool:
        return 2 * sum(map(numbers.looks_numeric, cells := self._filled(at))) > len(cells)


class SequenceRows(RowParser[Layout, RowOptions]):
    """Parses a table of sequences. Its own column is `chrom`, the name of each row's contig."""

    def __init__(self, file: TextFile, options: RowOptions) -> None:
        table = _open(file, options)
        finder = _Finder(table.reader, table.first, options)
        super().__init__(table, finder.layout(), options)
        self.measurements = finder.measurements(self.layout)
        """The columns of numbers that are not among the labels."""
        self._has_uracil = False

    def read(self, notes: Notes) -> None:
        super().read(notes)
        if self._has_uracil:
            notes.tell(f"{self.bad.path}: read U as T.")

    @property
    def _needs_every_column(self) -> bool:
        return True

    def _places(self, widths: Ints) -> Columns:
        cells = self._chunk.column(self.layout.places["sequence"])
        if (sequences := _bases(cells)) is not cells:
            kept = "".join(cell for cell, bases in zip(cells, sequences, strict=True) if bases)
            self._has_uracil |= "U" in kept.upper()
            for row in self._failing([not bases for bases in sequences]):
                self._set_aside(row, *_fault(cells[row]))
        return {"chrom": np.array(list(map(contig_name, sequences)), TEXT)}


def _fault(cell: str) -> tuple[str, str]:
    """Returns the reason and the detail, for a cell that gives no bases."""
    if cell in EVERY_BLANK:
        return "no sequence", "the sequence is empty"
    odd = _NOT_A_LETTER.search("".join(cell.split()))
    why = f"has {quote(odd[0])}, which is not a base" if odd else "has too few of A, C, G and T"
    return "not DNA", f"the sequence {quote(cell, 20)} {why}"
