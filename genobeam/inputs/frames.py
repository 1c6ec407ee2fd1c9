"""Turns a data frame, or a Parquet or Feather file, into the text that every table is read from.

So a table is read by the same rules, and gives the same records, in whichever form it comes.
"""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from genobeam import imports, storage
from genobeam.errors import InputError
from genobeam.storage import cache

MAGIC = (b"PAR1\x15", b"ARROW1\0\0")
"""How a Parquet and a Feather file start."""
FOLDER = "frames"

_BATCH_CELLS = 1 << 18
_FEWEST_BATCH_ROWS = 1000


def is_frame(value: object) -> bool:
    """Whether a value is a pandas or Polars frame, an Arrow table, or the like."""
    is_table = any(hasattr(type(value), name) for name in ("columns", "schema"))
    return is_table and any(hasattr(type(value), n) for n in ("__arrow_c_stream__", "iloc", "lazy"))


def save(frame: Any, name: str, scratch: str | None) -> str:
    """Saves the frame that an option was given, at a path that its content decides, and returns it.

    The file goes into `scratch`, which a cluster's workers can reach, or else into the cache.
    """
    table = _as_arrow(frame, name).combine_chunks()
    pieces = list(_text(table.schema, table.to_batches(_batch_rows(table.schema))))
    digest, file_name = xxhash.xxh3_128(), f"{name}.tsv"
    for piece in pieces:
        digest.update(piece)

    def write(folder: str) -> None:
        with storage.publish(storage.join(folder, file_name)) as file:
            file.writelines(pieces)

    if scratch is None:
        return str(Path(cache.entry(FOLDER, (digest.hexdigest(), name), write), file_name))
    folder = storage.join(scratch, FOLDER, digest.hexdigest())
    if not storage.exists(path := storage.join(folder, file_name)):
        write(folder)
    return path


def file_text(file: BinaryIO, path: str, size: int) -> Iterator[bytes]:
    """Yields the text of a Parquet or Feather file, in blocks of at most `size` bytes."""
    imports.require_pipeline()
    import pyarrow as pa
    from pyarrow import parquet

    try:
        if file.read(4) == MAGIC[0][:4]:
            opened = parquet.ParquetFile(file)
            schema = opened.schema_arrow
            batches = opened.iter_batches(_batch_rows(schema), use_threads=False)
        else:
            opened = pa.ipc.open_file(file)
            schema, batches = opened.schema, map(opened.get_batch, range(opened.num_record_batches))
        for text in _text(schema, batches):
            yield from (text[at : at + size] for at in range(0, len(text), size))
    except pa.ArrowException as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Save it again.") from None


def _as_arrow(frame: Any, name: str) -> Any:
    import pyarrow as pa

    if hasattr(type(frame), "collect"):  # Polars' LazyFrame
        frame = frame.collect()
    try:
        if hasattr(type(frame), "iloc"):  # pandas
            frame = frame.astype(
                {key: "string" for key, cells in frame.items() if _is_mixed(cells)}
            )
        return pa.table(frame)
    except (pa.ArrowException, ValueError, TypeError, AttributeError) as error:
        reason = str(error).removesuffix(".")
        raise InputError(f"{name}= cannot be read as a table: {reason}.") from None


def _is_mixed(cells: Any) -> bool:
    """Whether a column of pandas has several types, as it may for the contigs 1, 2 and X."""
    import pyarrow as pa

    with suppress(pa.ArrowInvalid, pa.ArrowTypeError):
        pa.array(cells)
        return False
    return True


def _batch_rows(schema: Any) -> int:
    return max(_BATCH_CELLS // max(len(schema), 1), _FEWEST_BATCH_ROWS)


def _text(schema: Any, batches: Iterable[Any]) -> Iterator[bytes]:
    """Yields a header, and a line for each row. pandas' index comes first, as in `to_csv`.

    Unnamed row numbers are left out, so that filtering a frame does not renumber its columns.
    """
    import pyarrow as pa

    index = (schema.pandas_metadata or {}).get("index_columns", [])
    names: list[str] = schema.names
    unnamed = {at for at, name in enumerate(names) if name.startswith("__index_level_")}
    row_numbers = {at for at in unnamed if pa.types.is_integer(schema.field(at).type)}
    order = sorted({*range(len(names))} - row_numbers, key=lambda at: (names[at] not in index, at))
    ranges = [each for each in index if isinstance(each, dict) and each["name"]]  # not in `names`
    headings = [str(each["name"]) for each in ranges]
    headings += ["" if at in unnamed else names[at] for at in order]
    if not headings:
        return
    yield _lines([pa.array([heading]) for heading in headings])
    done = 0
    for batch in batches:
        rows, done = slice(done, done + len(batch)), done + len(batch)
        counted = [range(each["start"], each["stop"], each["step"])[rows] for each in ranges]
        columns = [pa.array(each, pa.int64()) for each in counted if len(each) == len(batch)]
        blank = [pa.nulls(len(batch))] * (len(ranges) - len(columns))
        yield _lines([*blank, *columns, *(_cells(batch.column(at)) for at in order)])


def _cells(column: Any) -> Any:
    """Returns a column as text. What is missing, or has no form as one cell, is null."""
    import pyarrow as pa
    from pyarrow import compute

    if pa.types.is_dictionary(column.type):
        return _cells(column.dictionary).take(column.indices)
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float32()) if pa.types.is_float16(column.type) else column
        column = compute.if_else(compute.is_nan(column), None, column)
    with suppress(pa.ArrowException):
        # A list of words, such as ALT alleles. Commas between numbers would read as decimal marks.
        if "string" in str(getattr(column.type, "value_type", "")):
            return compute.binary_join(column.cast(pa.list_(pa.string())), ",")
        return column.cast(pa.string())
    return pa.nulls(len(column), pa.string())


def _lines(columns: list[Any]) -> bytes:
    """Returns rows with tabs between their cells, which have quotes only if some need them."""
    import pyarrow as pa
    from pyarrow import csv

    def written(quoting: str) -> bytes:
        options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style=quoting)
        csv.write_csv(pa.record_batch(columns, [""] * len(columns)), out := io.BytesIO(), options)
        return out.getvalue()

    with suppress(pa.ArrowInvalid):
        return written("none")
    return written("needed")
