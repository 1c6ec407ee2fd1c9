"""The one place where lines of text are cut into cells.

A block of regular lines is cut all at once, by Arrow if it has quotes. `split` cuts all other lines
one at a time, and serves alone for small files and where Arrow is needed but not installed.
"""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from genobeam import limits
from genobeam.errors import InputError
from genobeam.inputs.text import BLOCK, LineBlock, TextFile

PADDING = " \t\xa0\u200b\x0b\x0c\x1a"
_COMMENT = re.compile(
    r"""\s*"?(
        \#(?!N/A\b|[A-Z/0]{3,5}[!?])  # but a spreadsheet's #N/A or #REF! is a cell
        | track\s+"*\w+= | track\s*$ | browser\s+[a-z] | sep=.?"?$ | ```\w*$
    )""",
    re.VERBOSE,
)
_ORDINARY_START = re.compile(r"(?!track|browser|sep=)\w")


def is_blank(line: str) -> bool:
    """Whether a line has nothing but padding, delimiters and quotes."""
    return not line.strip(PADDING + ',;"')


def is_comment(line: str) -> bool:
    """Whether a line is a comment, or speaks to a genome browser or a spreadsheet."""
    return _COMMENT.match(line) is not None


def is_open(line: str, delimiter: str) -> bool:
    """Whether a line ends inside a quoted cell."""
    return line.count('"') % 2 == 1 and len(list(_parse([line + "\n", "x"], delimiter))) == 1


def unclosed_quote(path: str, number: int) -> InputError:
    """Returns the refusal of a line that ends inside a quoted cell."""
    return InputError(f'{path}, line {number}: a quote (") is not closed. Remove it.')


def split(line: str, delimiter: str, cells_needed: int = -1) -> list[str]:
    """Returns a line's cells, unquoted and unpadded, less any empty ones at its end.

    With `cells_needed`, the rest of the line may be left uncut, in one more cell.
    """
    if '"' not in line:
        cells = line.split(None if delimiter == " " else delimiter, cells_needed)
    elif delimiter == " ":
        cells = next(_parse([line.replace("\t", " ").strip()], delimiter))
    else:
        cells = next(_parse([line], delimiter))
    cells = [cell.strip(PADDING) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def split_alone(line: str, delimiters: str = "\t;, ", cells_needed: int = -1) -> list[str]:
    """Returns a line's cells, cut by its own delimiter, for files that are not sniffed."""
    line = line.rstrip("\t;, ")
    delimiter = delimiter_of(line, delimiters)
    cells = split(line, delimiter, cells_needed)
    if '"' in line and (len(cells) == 1 or line.count('"') % 2):
        # The quote is stray, or a spreadsheet has quoted the whole of a line that it did not cut.
        unquoted = delimiter.join(cell.strip(' "') for cell in line.split(delimiter))
        return split(unquoted, delimiter, cells_needed)
    return cells


def delimiter_of(line: str, delimiters: str = "\t;, ") -> str:
    """Returns the first of these delimiters that a line has, or else the last of them."""
    for delimiter in delimiters:
        if delimiter in line:
            break
    return delimiter


def split_lines(file: TextFile, delimiters: str = "\t;, ") -> Iterator[tuple[int, Sequence[str]]]:
    """Yields the number of each line that has cells, and what `split_alone` makes of it."""
    single_cells = re.compile(rf'(?:\w[^{delimiters}"\n]*\w\n)*'.encode())
    for block in file.line_blocks(BLOCK):
        if single_cells.fullmatch(block.text):  # as in a list of a million barcodes
            yield from enumerate(zip(block.lines()), block.first_line)
            continue
        for number, line in enumerate(block.lines(), block.first_line):
            if cells := split_alone(line, delimiters):
                yield number, cells


def _parse(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), 8 * limits.LINE_BYTES))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def regular_columns(
    block: LineBlock, delimiter: str, fewest: int = 3
) -> list[Sequence[str]] | None:
    """Returns what `split` would give, by column, if all lines are rows of `fewest` cells or more.

    Returns None for a block with comments or rows of several widths, or that Arrow may misread.
    """
    text = block.text.decode()
    has_quotes = '"' in text
    if delimiter == " " and not text.replace("\n", "").isprintable():
        return None
    if has_quotes and (f"{delimiter} " in text or "\n " in "\n" + text):
        return None  # Arrow sees a quote only at the very start of a cell
    if delimiter == " " and not has_quotes:  # columns may be aligned with several spaces
        while "  " in text:
            text = text.replace("  ", " ")
        text = text.replace("\n ", "\n").lstrip(" ")
    columns: list[Sequence[str]] = []
    if not has_quotes:
        cells = text.replace("\n", f"{delimiter}\n{delimiter}").split(delimiter)[:-1]
        step = cells.index("\n") + 1
        if cells[step - 1 :: step] == ["\n"] * block.line_count:
            columns = [cells[at::step] for at in range(step - 1)]
    elif (table := arrow_table(block, delimiter)) is not None:
        columns = [column.to_pylist() for column in table.columns]
    if not columns or "\n" in columns[-1][-1]:  # the last line may end inside a quoted cell
        return None
    if has_quotes or any(mark in text for mark in PADDING.replace(delimiter, "")):
        columns = [[cell.strip(PADDING) for cell in column] for column in columns]
    while columns and not any(columns[-1]):
        columns.pop()
    if len(columns) < max(fewest, 1) or not all(columns[-1]):
        return None
    return columns if all(map(_ORDINARY_START.match, set(columns[0]))) else None


def arrow_table(block: LineBlock, delimiter: str, types: Mapping[int, str] | None = None) -> Any:
    """Returns an Arrow table with a row for each line, or None if Arrow cannot give one.

    `types` has the columns to read, by index, each with the name of an Arrow type or `category`.
    Without it, every column is read as text.
    """
    try:
        import pyarrow as pa
        from pyarrow import csv as arrow
    except ImportError:  # an install of the readers alone
        return None
    most_cells = block.text.count(delimiter.encode(), 0, block.text.index(b"\n")) + 1
    category = pa.dictionary(pa.int32(), pa.string())
    by_name = {
        f"f{index}": category if name == "category" else pa.type_for_alias(name)
        for index, name in (types or dict.fromkeys(range(most_cells), "string")).items()
    }
    wanted = list(by_name) if types else None
    try:
        table = arrow.read_csv(
            pa.py_buffer(block.text),
            arrow.ReadOptions(
                autogenerate_column_names=True, use_threads=False, block_size=len(block.text)
            ),
            arrow.ParseOptions(delimiter=delimiter),
            arrow.ConvertOptions(column_types=by_name, include_columns=wanted, null_values=[]),
            pa.system_memory_pool(),  # Arrow's own reserves a gigabyte, which `ulimit -v` counts
        )
    except (pa.ArrowInvalid, pa.ArrowKeyError):
        return None
    return table if len(table) == block.line_count else None
