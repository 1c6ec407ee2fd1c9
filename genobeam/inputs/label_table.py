"""Joins the label columns of a table to rows, by the rows' names."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from genobeam.core.arrays import Bools, Ints
from genobeam.core.notes import Notes
from genobeam.errors import InputError, counted, quote, some, suggest
from genobeam.inputs import numbers
from genobeam.inputs.columns import column_number, expand_range
from genobeam.inputs.table import DELIMITERS, Table, normal_name
from genobeam.inputs.text import TextFile

_KEY_COLUMNS = 3
"""The names are looked for among this many columns on the left."""
_VERSION = re.compile(r"\.\d+(_\d+)?(?=(_PAR_Y)?$)")
_VERSIONED = re.compile(r"ENS[A-Z]*\d{11}|[NX][MRP]_\d+")
"""Ids whose last number is a version. In others, such as AT1G01010.2, it may tell two apart."""
_SAMPLED_CELLS = 1000
_KEY_NAMES = ("", "id", "name", "gene", "genes", "gene_id", "geneid", "transcript", "transcript_id")
_PLACES = re.compile(r"chr(om)?|start|end|strand|(eff(ective)?_?)?length")
"""Numbers that featureCounts, Salmon, kallisto and RSEM put beside their counts."""


@dataclass(frozen=True)
class Joined:
    path: str
    is_matched: Bools
    """For each row, whether the table has its name."""
    line: Ints
    """For each row that it has, its line in the table."""
    labels: dict[str, list[str]]
    """Each label column, for those rows, with one cell a line."""

    def check_has_no_gaps(self) -> None:
        for name, pieces in self.labels.items():
            if len(gaps := np.flatnonzero(~are_present(_cells(pieces)))):
                raise InputError(
                    f"{self.path}, line {self.line[gaps[0]]}, column {name}: the label is missing "
                    f"({len(gaps):,} in that column). Fill it in, or add --keep-missing for a mask."
                )


def are_present(cells: list[str]) -> Bools:
    if not (blanks := {cell for cell in set(cells) if cell.lower() in numbers.BLANKS}):
        return np.ones(len(cells), bool)
    return np.array([cell not in blanks for cell in cells])


def join_labels(
    path: str, names: list[str], wanted: Sequence[str], encoding: str | None, notes: Notes
) -> Joined:
    """`wanted` is --label-column. Without it, every column of numbers is a label."""
    TextFile(path, encoding).check_size()
    bare_names = set(map(_bare, names))
    headings, lines, columns = _read(path, bare_names, encoding, notes)
    candidates = [_cells(column) for column in columns[:_KEY_COLUMNS]]
    hits = [len(bare_names.intersection(map(_bare, cells))) for cells in candidates]
    key = hits.index(max(hits))
    places = _places(path, names, candidates[key], lines, notes)
    is_matched = places >= 0
    if not is_matched.any():
        raise InputError(
            f"{path} has none of the rows' names in its first columns. The rows are called "
            f"{some(names, 3)}, and its first column has {some(candidates[0], 3)}."
        )
    _tell_of_unmatched(path, names, candidates[key], places, notes)
    chosen = _chosen(path, headings, wanted) or _numeric(path, headings, columns, key, notes)
    taken, labels = places[is_matched].tolist(), {}
    for at in chosen:
        cells, columns[at] = _cells(columns[at]), []
        labels[headings[at]] = ["\n".join(map(cells.__getitem__, taken))]
    notes.record(path, names=f"in column {key + 1}", **{"label columns": some(list(labels), 8)})
    return Joined(path, is_matched, np.array(lines)[taken], labels)


def _bare(name: str) -> str:
    return _VERSION.sub("", name)


def _cells(pieces: list[str]) -> list[str]:
    return "\n".join(pieces).split("\n")


def _read(
    path: str, bare_names: set[str], encoding: str | None, notes: Notes
) -> tuple[list[str], list[int], list[list[str]]]:
    """The headings, each row's line, and each column in pieces that have one cell a line."""

    def is_named(cells: list[str]) -> bool:
        return any(_bare(cell) in bare_names for cell in cells[:_KEY_COLUMNS])

    def is_header(cells: list[str]) -> bool:
        if len(cells) < 2 or is_named(cells):
            return False
        return normal_name(cells[0]) in _KEY_NAMES or not all(map(_is_number_or_blank, cells[1:]))

    def is_row(cells: list[str]) -> bool:
        """The second line of a GCT file, which has two counts, is none."""
        has_name = len(cells) > 1 and not numbers.looks_numeric(cells[0])
        return is_named(cells) or (has_name and any(map(numbers.looks_numeric, cells[1:])))

    table = Table(path, is_row, is_header, encoding=encoding, notes=notes)
    headings = [*(table.header or ())]
    headings += [""] * (table.header_width - len(headings))
    lines: list[int] = []
    columns: list[list[str]] = []
    for chunk in table.chunks():
        if not columns:
            if headings and len(chunk.columns) == len(headings) + 1:
                headings.insert(0, "")  # as R writes row names
            columns = [[] for _ in range(max(len(headings), len(chunk.columns)))]
        if max(chunk.widths) > (width := len(headings) or len(columns)):
            line = next(
                n for n, cells in zip(chunk.lines, chunk.widths, strict=True) if cells > width
            )
            raise InputError(f"{path}, line {line}: the row has more cells than the first line.")
        lines += chunk.lines
        for at, pieces in enumerate(columns):
            pieces.append("\n".join(chunk.column(at)))
    if len(columns) < 2:
        raise InputError(f"{path} needs a column of names, and at least one of labels.")
    table.tell_of_omissions(notes)
    notes.record(path, delimiter=DELIMITERS[table.delimiter], header="yes" if headings else "no")
    headings = [name or str(at + 1) for at, name in enumerate(headings or [""] * len(columns))]
    if twice := [name for name, count in Counter(headings).items() if count > 1]:
        raise InputError(f"{path} has two columns named {quote(twice[0])}. Rename one.")
    return headings, lines, columns


def _is_number_or_blank(cell: str) -> bool:
    return numbers.looks_numeric(cell) or cell.lower() in numbers.BLANKS


def _places(path: str, names: list[str], keys: list[str], lines: list[int], notes: Notes) -> Ints:
    """Each name's row in the table, or -1. A version is ignored where only one id has its stem."""
    place, repeats = {key: at for at, key in enumerate(keys)}, Counter(keys)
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
    unused = [keys[at] for at in np.setdiff1d(np.arange(len(keys)), places).tolist()]
    notes.record(
        path,
        matched=f"{len(names) - len(lacking):,} of {counted(len(names), 'row')}",
        unused=f"{len(unused):,} of its {counted(len(keys), 'name')}",
    )
    if lacking:
        notes.warn(
            f"{path} has no labels for {len(lacking):,} of {counted(len(names), 'row')}: "
            f"{some(lacking, 3)}."
        )
    if unused:
        notes.tell(f"{path}: no row has {len(unused):,} of its names: {some(unused, 3)}.")


def _chosen(path: str, headings: list[str], wanted: Sequence[str]) -> list[int]:
    places = {normal_name(name): at for at, name in enumerate(headings)}
    places |= {name: at for at, name in enumerate(headings)}
    chosen = []
    for given in wanted:
        for name in [given] if given in places else expand_range(given):
            at = column_number(name)
            at = places.get(name, places.get(normal_name(name))) if at is None else at
            if at is not None and places.get(name, at) != at:
                raise InputError(
                    f"--label-column {name} is unclear, since {path} has a column with that "
                    f"heading, which is not column {name}. Rename the headings, as in t{name}."
                )
            if at is None or not 0 <= at < len(headings):
                raise InputError(
                    f"--label-column: {path} has no column {quote(name)}."
                    f"{suggest(name, headings)} It has {some(headings, 12)}."
                )
            chosen.append(at)
    return list(dict.fromkeys(chosen))


def _numeric(
    path: str, headings: list[str], columns: list[list[str]], key: int, notes: Notes
) -> list[int]:
    """The columns after the names that are mostly numbers; or all of those, if none is."""
    after, numeric = range(key + 1, len(columns)), []
    for at in after:
        cells = columns[at][0].split("\n", _SAMPLED_CELLS)[:_SAMPLED_CELLS]
        is_place = _PLACES.fullmatch(normal_name(headings[at]))
        if 2 * sum(map(_is_number_or_blank, cells)) > len(cells) and not is_place:
            numeric.append(at)
    chosen = numeric or list(after)
    if not chosen:
        raise InputError(f"{path} has no column after its names. Choose with --label-column.")
    if others := [headings[at] for at in range(len(columns)) if at != key and at not in chosen]:
        notes.tell(f"{path}: {some(others)} gave no labels. Choose others with --label-column.")
    return chosen
