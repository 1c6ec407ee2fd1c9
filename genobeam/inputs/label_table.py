"""Joins the label columns of a table to rows, by the rows' names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from genobeam.arrays import Array, Bools, Ints
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs import columns, numbers
from genobeam.inputs.rows import LabelledRows
from genobeam.inputs.table import Headings, TableFormat, TableReader, normal_name
from genobeam.inputs.text import TextFile

_KEY_COLUMNS = 3
"""The names are looked for among this many columns on the left."""
_VERSION = re.compile(r"\.\d+(_\d+)?(?=(_PAR_Y)?$)")
_VERSIONED = re.compile(r"ENS[A-Z]*\d{11}|[NX][MRP]_\d+")
"""Ids whose last number is a version. In others, such as AT1G01010.2, it may tell two apart."""
_SAMPLED_CELLS = 1000
_FRACTION = re.compile(r"[+-]?\d*[.,]0*[1-9]\d*([eE]-\d+)?")
_ROW_NUMBERS = re.compile(r"|\.\.\.1|idx|index|level_0|unnamed:_\d+|row(_?(id|n.*))?|(s.?)?no\.?")
_IDS = re.compile(
    r"(.+[_.])?(ids?|name|symbol|accession|barcode)|genes?|transcript|entrez.*|pmid|"
    r"(gene|tax|peak|seq|tx|transcript|element|region|oligo|sample|u)id|.*\(formerly_entrez.*"
)
_PLACES = re.compile(
    r"chr(om(osome)?)?|seqnames?|contig|strand|width|(eff(ective)?_?|gene_|transcript_)?length|"
    r"(.+[_.]|chrom|tx|cds)?(start|end|stop|position|coord(inate)?|version)([\W_]+bp\W)?|"
    r"(tss_)?pos|tss|tes|summit|description|seq(uence)?"
)
"""What annotation tools, featureCounts, Salmon, kallisto and RSEM put beside their values."""


@dataclass(frozen=True)
class Joined(LabelledRows):
    """The lines and labels that a label table has for some rows."""

    is_matched: Bools
    """For each row, whether the table has its name."""
    splits: Array | None
    """For the rows that it has, the splits that it gives."""

    def check_has_no_gaps(self) -> None:
        """Refuses a blank label in any row that the table has."""
        for name, pieces in self.labels.items():
            if len(gaps := np.flatnonzero(~are_present(_cells(pieces)))):
                raise InputError(
                    f"{self.path}, line {self.line[gaps[0]]}, column {name}: the label is missing "
                    f"({len(gaps):,} in that column). Fill it in, or add --keep-missing for a mask."
                )


def are_present(cells: list[str]) -> Bools:
    """Returns whether each cell has a value."""
    if not (blanks := {cell for cell in set(cells) if cell.lower() in numbers.BLANKS}):
        return np.ones(len(cells), bool)
    return np.array([cell not in blanks for cell in cells])


def join_labels(
    path: str,
    names: list[str],
    wanted: Sequence[str],
    encoding: str | None,
    notes: Notes,
    with_splits: bool = True,
) -> Joined:
    """Reads a label table, and finds each of `names` in it.

    `wanted` is --label-column. Without it, every column of measurements is a label.
    """
    names = _composed(names)
    bare_names = set(map(_bare, names))
    table = _LabelTable(TextFile(path, encoding, notes), bare_names, notes)
    headings, flag = Headings(path, table.headings), "--label-column "
    chosen = [at for given in wanted for at in columns.find_columns(headings, given, flag).values()]
    key = _key_column(table, bare_names, chosen)
    keys = _composed(table.cells(key))
    places = _places(path, names, keys, table.lines, notes)
    is_matched = places >= 0
    if not is_matched.any():
        raise InputError(
            f"{path} has none of the rows' names in its first columns. The rows are called "
            f"{some(names, 3)}, and its column {key + 1} has {some(keys, 3)}."
        )
    _tell_of_unmatched(path, names, keys, places, notes)
    taken = places[is_matched].tolist()
    lines, splits = np.array(table.lines)[taken], None
    notes.record(path, names=f"in column {key + 1}")
    if (split := _split_column(table, key) if with_splits else None) is not None:
        if split in chosen:
            raise columns.splits_as_labels(path, split)
        splits = columns.read_splits(path, list(map(table.cells(split).__getitem__, taken)), lines)
        notes.record(path, splits=f"in column {split + 1}")
    may_group = numbers.may_group_with_points(chain(*table.columns), table.delimiter)
    labels = {}
    for at in dict.fromkeys(chosen or _measurements(table, key, split, notes)):
        cells, table.columns[at] = table.cells(at), []
        labels[table.name(at)] = ["\n".join(map(cells.__getitem__, taken))]
    notes.record(path, **{"label columns": some(list(labels), 8)})
    return Joined(path, lines, is_matched, splits, labels=labels, may_group_with_points=may_group)


class _LabelTable:
    """All of a label table, as text. To save memory, a column is in pieces of one cell a line."""

    def __init__(self, file: TextFile, bare_names: set[str], notes: Notes) -> None:
        file.check_size()
        table = TableReader(file, _LabelFormat(bare_names))
        path, headings = file.path, table.dialect.headings
        self.path, self.delimiter = path, table.dialect.delimiter
        self.lines: list[int] = []
        self.columns: list[list[str]] = []
        for chunk in table.chunks():
            if not self.columns:
                self.columns = [[] for _ in range(max(len(headings), len(chunk.columns)))]
            if max(chunk.widths) > (width := len(headings) or len(self.columns)):
                where = f"{path}, line {chunk.lines[np.argmax(np.array(chunk.widths) > width)]}"
                raise InputError(f"{where}: the row has more cells than the first line.")
            self.lines += chunk.lines
            for at, pieces in enumerate(self.columns):
                pieces.append("\n".join(chunk.column(at)))
        if len(self.columns) < 2:
            raise InputError(f"{path} needs a column of names, and at least one of labels.")
        table.report(notes)
        if twice := [name for name, count in Counter(headings).items() if name and count > 1]:
            raise InputError(f"{path} has two columns named {quote(twice[0])}. Rename one.")
        self.headings = headings or [""] * len(self.columns)

    def name(self, at: int) -> str:
        number = str(at + 1)
        return self.headings[at] or (f"column {number}" if number in self.headings else number)

    def cells(self, at: int) -> list[str]:
        return _cells(self.columns[at])

    def sample(self, at: int) -> list[str]:
        """Returns the first cells that are not blank."""
        for piece in self.columns[at]:
            cells = piece.split("\n", _SAMPLED_CELLS)[:_SAMPLED_CELLS]
            if filled := [cell for cell in cells if cell.lower() not in numbers.BLANKS]:
                return filled
        return [cell for cell in self.cells(at) if cell.lower() not in numbers.BLANKS]

    def has_heading(self, at: int, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.fullmatch(normal_name(self.headings[at])))

    def holds_row_numbers(self, at: int) -> bool:
        """Whether it has whole numbers under the heading that R or pandas gives an index."""
        return self.has_heading(at, _ROW_NUMBERS) and all(map(str.isdecimal, self.sample(at)))


def _bare(name: str) -> str:
    """Returns a name without its version. A number has none, but pandas may write 7 as 7.0."""
    stem = _VERSION.sub("", name)
    return name.removesuffix(".0") if stem.isdecimal() else stem


def _composed(names: list[str]) -> list[str]:
    """Joins each accent to its letter, since macOS saves them apart."""
    return unicodedata.normalize("NFC", "\n".join(names)).split("\n")


def _counts_up(cells: Sequence[str]) -> bool:
    first = int(cells[0] == "1") if cells else 0
    return len(cells) > 1 and all(cell == str(n) for n, cell in enumerate(cells, first))


def _cells(pieces: list[str]) -> list[str]:
    return "\n".join(pieces).split("\n")


@dataclass(frozen=True)
class _LabelFormat(TableFormat):
    """Tells the rows of a label table by their names, or by a word that numbers follow."""

    bare_names: set[str]

    def is_row(self, cells: list[str]) -> bool:
        # The second line of a GCT file, which has two counts, is no row.
        has_name = len(cells) > 1 and not numbers.looks_numeric(cells[0])
        has_name = has_name and not _IDS.fullmatch(normal_name(cells[0]))
        return self._is_named(cells) or (has_name and any(map(numbers.looks_numeric, cells[1:])))

    def is_header(self, cells: list[str]) -> bool:
        if len(cells) < 2 or _bare(cells[0]) in self.bare_names:
            return False
        first = normal_name(cells[0])
        if _IDS.fullmatch(first) or (not first and _counts_up(cells[1:])):
            return True
        is_numbered = len(cells) > 3 and (_counts_up(cells) or _counts_up(cells[1:]))
        has_words = not first or not all(map(_is_number_or_blank, cells[1:]))
        return is_numbered or (has_words and not self._is_named(cells))

    def _is_named(self, cells: list[str]) -> bool:
        return any(_bare(cell) in self.bare_names for cell in cells[:_KEY_COLUMNS])


def _key_column(table: _LabelTable, bare_names: set[str], labels: list[int]) -> int:
    """Returns the column of names. Names that are numbers may match row numbers or labels too."""
    ids = [at for at in range(len(table.columns)) if table.has_heading(at, _IDS)]
    leading = range(min(_KEY_COLUMNS, len(table.columns)))
    cells = {at: table.cells(at) for at in sorted({*leading, *ids[:_KEY_COLUMNS]})}
    hits = {at: len(bare_names.intersection(map(_bare, cells[at]))) for at in cells}
    best = max(hits, key=lambda at: (hits[at], at not in labels))
    if not all(map(numbers.looks_numeric, table.sample(best))) or not hits[best]:
        return best
    matching = [at for at in hits if hits[at] and (at not in labels or at == best)]
    if headed := [at for at in matching if at in ids]:
        rivals = [at for at in headed if normal_name(table.headings[at]) == "name"] or headed
    else:
        # Any column of distinct values may be the ids, beside an index that matches by chance.
        # Under another heading, such as R's X, it is in doubt only if they match as well as it.
        is_index = table.holds_row_numbers(first := matching[0])
        others = [at for at in matching[1:] if len(set(cells[at])) == len(cells[at])]
        others = [at for at in others if is_index or hits[at] >= hits[first]]
        is_last = others == [len(table.columns) - 1] and not labels
        rivals = [first, *(() if is_last else others)]
        rivals += ids if is_index and _counts_up(cells[first]) else ()
    if others := [at for at in rivals[1:] if table.cells(at) != cells[rivals[0]]]:
        raise InputError(
            f"{table.path}: the rows' names are numbers, which may stand for column "
            f"{rivals[0] + 1} or for column {others[0] + 1}. Give the right one the heading name."
        )
    return rivals[0]


def _split_column(table: _LabelTable, key: int) -> int | None:
    others = [at for at in range(len(table.columns)) if at != key]
    if headed := [at for at in others if normal_name(table.headings[at]) == "split"]:
        return headed[0]

    def cells(at: int) -> list[str]:
        has_words = any(initial in piece for piece in table.columns[at] for initial in "tTvVfF")
        return table.cells(at) if has_words else table.sample(at)

    candidates = ((at, table.headings[at], cells(at)) for at in others)
    return columns.find_split_column(table.path, candidates, "Give the right one the heading split")


def _is_number_or_blank(cell: str) -> bool:
    return numbers.looks_numeric(cell) or cell.lower() in numbers.BLANKS


def _places(path: str, names: list[str], keys: list[str], lines: list[int], notes: Notes) -> Ints:
    """Finds each name's row, or -1. A version is ignored where only one id has its stem."""
    place, repeats = {key: at for at, key in enumerate(keys)}, Counter(keys)
    for no_name in ("", "."):  # as a VCF writes it
        place.pop(no_name, None)
    ours, theirs = Counter(map(_bare, set(names))), Counter(map(_bare, place))
    by_stem = {stem: key for key in place if theirs[stem := _bare(key)] == ours[stem] == 1}
    found, loosely = [], set()
    for name in names:
        key = name if name in place else by_stem.get(stem := _bare(name))
        if key is not None and key != name:
            key = key if stem in (key, name) or _VERSIONED.match(stem) else None
            loosely.update([name] if key else [])
        if key is not None and repeats[key] > 1:
            raise InputError(
                f"{path}, lines {lines[keys.index(key)]} and {lines[place[key]]}: two rows are "
                f"named {quote(key)}. Keep one."
            )
        found.append(-1 if key is None else place[key])
    if loosely:
        notes.tell(f"{path}: matched {counted(len(loosely), 'name')} by ignoring the version.")
    return np.array(found, np.int64)


def _tell_of_unmatched(
    path: str, names: list[str], keys: list[str], places: Ints, notes: Notes
) -> None:
    lacking = [names[at] for at in np.flatnonzero(places < 0).tolist()]
    unused = [keys[at] for at in np.delete(np.arange(len(keys)), places[places >= 0]).tolist()]
    rows = counted(len(names), "row")
    notes.record(path, matched=f"{len(names) - len(lacking):,} of {rows}")
    notes.record(path, unused=f"{len(unused):,} of its {counted(len(keys), 'name')}")
    if lacking:
        message = f"{path} has no labels for {len(lacking):,} of {rows}: {some(lacking, 3)}."
        notes.warn("missing-labels", message)
    if unused:
        notes.tell(f"{path}: no row has {len(unused):,} of its names: {some(unused, 3)}.")


def _measurements(table: _LabelTable, key: int, split: int | None, notes: Notes) -> list[int]:
    """Chooses the columns of numbers after the names, or else of words, or else numbers before.

    Ids, row numbers, coordinates, splits and empty columns are left out.
    """
    numeric: list[int] = []
    words: list[int] = []
    for at in range(len(table.columns)):
        cells = table.sample(at)
        if not cells or at in (key, split):
            continue
        is_numeric = 2 * sum(map(numbers.looks_numeric, cells)) > len(cells)
        describes_row = any(table.has_heading(at, kind) for kind in (_IDS, _PLACES))
        describes_row |= columns.is_split_heading(table.headings[at])
        if (any(table.headings) or at < key) and table.holds_row_numbers(at):
            describes_row |= bool(table.headings[at]) or _counts_up(cells)
        if describes_row and is_numeric and not table.headings[at].lower().endswith("length"):
            describes_row = not any(map(_FRACTION.fullmatch, cells))  # as in pct_id
        if not describes_row:
            (numeric if is_numeric else words).append(at)
    after = [[at for at in kind if at > key] for kind in (numeric, words)]
    if not (chosen := after[0] or after[1] or numeric):
        raise InputError(f"{table.path} has no column of labels. Choose with --label-column.")
    used = {key, split, *chosen}
    unused = (at for at in range(len(table.columns)) if at not in used)
    filled = (at for at in unused if table.headings[at] or table.sample(at))
    if others := [table.headings[at] or f"column {at + 1}" for at in filled]:
        notes.tell(
            f"{table.path}: {some(others)} gave no labels. Choose others with --label-column."
        )
    return chosen
