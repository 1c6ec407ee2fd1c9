"""The Parquet container: a file for each shard, and a card that tells Hugging Face the splits.

A feature is a column, with the sequence as text and arrays as lists. A row group is the least that
can be read, so row groups are small. The light install lacks pyarrow, so it is imported only where
it is used.
"""

import io
import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import lru_cache, partial
from itertools import chain, pairwise
from typing import Any

import numpy as np

from genobeam import imports, storage
from genobeam.arrays import Array, Coded, Columns, Ints, run_starts
from genobeam.dataset.containers.base import Container
from genobeam.dataset.layout import CARD, Files
from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.errors import GenobeamError, ValidationError
from genobeam.records import arrow, batches
from genobeam.records.batches import Batch, Features
from genobeam.records.schema import Schema
from genobeam.storage import cache

_GROUP_BYTES = 1 << 19
_BATCH_BYTES = 4 << 20
_FOOTERS_KEPT = 64
_FIRST_COLUMNS = ("sequence", "genome", "chrom", "start", "end")


class ParquetFiles(Container):
    """Stores a shard as one Parquet file."""

    name = folder = "parquet"
    suffix = ".parquet"
    encoding = "letters"
    compressions = ("zstd",)
    names_genome = True
    how_to_load = "Or, as text, with Hugging Face's datasets.load_dataset({!r})."

    def __init__(self, manifest: Manifest) -> None:
        imports.require("parquet", "A Parquet dataset")
        super().__init__(manifest)
        features = manifest.record_schema.features
        first = {name: features[name] for name in _FIRST_COLUMNS if name in features}
        self._features = first | features
        self._open = lru_cache(_FOOTERS_KEPT)(partial(ShardReader, manifest.record_schema))

    def __reduce__(self) -> tuple[Any, ...]:
        return ParquetFiles, (self.manifest,)

    def shard_files(self, split: str, number: int) -> tuple[str, ...]:
        return (f"{self.folder}/{split}-{number:05}{self.suffix}",)

    def side_files(self, totals: Array | None = None) -> dict[str, bytes]:
        return {CARD: _card(self.manifest, list(self._features)).encode()}

    def write(self, batches: Iterable[Batch], level: int | None) -> Iterator[tuple[int, bytes]]:
        import pyarrow.parquet as pq

        groups, sink = self._row_groups(batches), _Sink()
        first = next(groups)
        with pq.ParquetWriter(
            sink,
            first.schema.with_metadata(self._class_names()),
            compression="zstd",
            compression_level=1,
            use_dictionary=False,  # in small row groups, it saves nothing that zstd does not
            write_statistics=False,  # shuffled rows span every range
            write_page_checksum=True,
        ) as writer:
            for group in chain([first], groups):
                writer.write_table(group, row_group_size=len(group))
                yield 0, sink.taken()
        yield 0, sink.taken()

    def stream(
        self, files: Files, shard: ShardInfo, rows: range, features: Features
    ) -> Generator[Batch, None, None]:
        with files.unchanged():
            stream = self._reader(files, shard).stream(rows, features)
        with closing(stream):
            while True:
                with files.unchanged():
                    batch = next(stream, None)
                if batch is None:
                    return
                yield _with_objects(batch)

    def take(
        self, files: Files, shard: ShardInfo, rows: Sequence[int], features: Features
    ) -> Batch:
        parts = list(map(_with_objects, self._reader(files, shard).take(rows, features)))
        if self.manifest.record_schema.length is None:
            return {
                name: [part[name][0] for part in parts]
                if None in feature.shape
                else np.concatenate([part[name] for part in parts])
                for name, feature in features.items()
            }
        return batches.concatenate(parts)

    def _reader(self, files: Files, shard: ShardInfo) -> "ShardReader":
        return self._open(files.path(shard.file), shard.records)

    def _row_groups(self, made: Iterable[Batch]) -> Iterator[Any]:
        """Yields the records as tables, which end at the same records however they are batched."""
        import pyarrow as pa

        schema, held, done, group = self.manifest.record_schema, list[Any](), 0, 0
        for batch in made:
            columns = {n: arrow.from_feature(batch[n], f) for n, f in self._features.items()}
            table = pa.Table.from_arrays(list(columns.values()), list(columns))
            lengths = np.zeros(len(table)) if schema.length else np.asarray(batch["length"])
            sizes = schema.record_bytes(lengths)
            groups = (done + sizes.cumsum() - sizes) // _GROUP_BYTES
            for start, stop in pairwise([*run_starts(groups).tolist(), len(table)]):
                if groups[start] != group:
                    yield pa.concat_tables(held).combine_chunks()
                    held, group = [], groups[start]
                held.append(table[start:stop])
            done += int(sizes.sum())
        yield pa.concat_tables(held).combine_chunks()

    def _class_names(self) -> dict[str, str]:
        """Returns the metadata from which Hugging Face learns the names of a label's classes."""
        schema, classes = self.manifest.record_schema, list(self.manifest.classes.values())
        if not (schema.label and classes) or schema.features[schema.label].shape:
            return {}
        label = {"_type": "ClassLabel", "names": classes[0]}
        return {"huggingface": json.dumps({"info": {"features": {schema.label: label}}})}


class _Sink(io.BytesIO):
    """A file whose content is handed on as it is written. pyarrow keeps count of its size."""

    def taken(self) -> bytes:
        content = self.getvalue()
        self.seek(0)
        self.truncate()
        return content


def _with_objects(batch: Columns) -> Batch:
    return {
        name: column.texts.astype(object)[column.codes] if isinstance(column, Coded) else column
        for name, column in batch.items()
    }


class ShardReader:
    """Reads rows of a file, with text as `Coded` columns. Ragged records come one to a batch.

    Damage raises a ValidationError that names the file and the record.
    """

    def __init__(self, schema: Schema, path: str, records: int) -> None:
        import pyarrow.parquet as pq

        self._path, self._is_ragged = path, schema.length is None
        group_bytes = _BATCH_BYTES if self._is_ragged else max(schema.fixed_bytes, _GROUP_BYTES)
        self._at_once = max(_BATCH_BYTES // group_bytes, 1)
        try:
            with storage.open_read(path) as file:
                self._metadata = pq.read_metadata(file)
        except Exception as error:
            raise self._blamed(error, "") from None
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        self._firsts = np.cumsum([0, *(group.num_rows for group in groups)])
        if self._firsts[-1] != records:
            raise ValidationError(f"{path} has {self._firsts[-1]:,} records, not {records:,}.")

    def stream(self, rows: range, features: Features) -> Generator[Columns, None, None]:
        """Yields consecutive rows."""
        first, last = self._groups_of([rows.start, rows.stop - 1]).tolist()
        for at in range(first, last + 1, self._at_once):
            groups = range(at, min(at + self._at_once, last + 1))
            low, high = self._firsts[[groups.start, groups.stop]].tolist()
            wanted = np.arange(max(low, rows.start), min(high, rows.stop))
            yield from self._read(wanted, features)

    def take(self, rows: Sequence[int], features: Features) -> Iterator[Columns]:
        """Yields rows that increase."""
        wanted = np.asarray(rows, np.int64)
        cuts = run_starts(self._groups_of(wanted))[self._at_once :: self._at_once]
        for some in np.split(wanted, cuts):
            yield from self._read(some, features)

    def _groups_of(self, rows: Sequence[int] | Ints) -> Ints:
        return np.asarray(self._firsts.searchsorted(rows, side="right") - 1)

    def _read(self, rows: Ints, features: Features) -> list[Columns]:
        try:
            table = self._table(rows, list(features))
            parts = [table[at : at + 1] for at in range(len(rows))] if self._is_ragged else [table]
            return [
                {name: arrow.to_feature(part[name].chunk(0), f) for name, f in features.items()}
                for part in parts
            ]
        except Exception as error:
            failure = self._blamed(error, f" at record {rows[0]}")
        if len(rows) > 1 and isinstance(failure, ValidationError):  # to find the record
            for half in np.array_split(rows, 2):
                self._read(half, features)
        raise failure

    def _table(self, rows: Ints, names: list[str]) -> Any:
        import pyarrow.parquet as pq

        groups, which = np.unique(self._groups_of(rows), return_inverse=True)
        with storage.open_read(self._path) as file:
            table = pq.ParquetFile(
                file,
                metadata=self._metadata,
                pre_buffer=storage.is_remote(self._path),
                page_checksum_verification=True,
            ).read_row_groups(groups.tolist(), names, use_threads=False)
        if len(table) > len(rows):
            ends = np.diff(self._firsts)[groups].cumsum()
            table = table.take(arrow.from_column(rows + (ends - self._firsts[groups + 1])[which]))
        return table.combine_chunks()

    def _blamed(self, error: Exception, where: str) -> Exception:
        """Returns pyarrow's error as damage to the file, and an error of the storage as it is."""
        if isinstance(error, GenobeamError | MemoryError) or getattr(error, "errno", None):
            return error
        reason = str(error).partition("\n")[0].rstrip(". ")
        return ValidationError(f"{self._path} cannot be read{where}: {reason}.")


def _card(manifest: Manifest, columns: list[str]) -> str:
    """Returns the dataset card, whose header is what `datasets.load_dataset` goes by."""
    held = {part for parts in manifest.folds.values() for part in parts}
    splits = manifest.folds | {name: [name] for name in manifest.splits if name not in held}
    if "validation" not in splits:  # without one, Hugging Face's scripts cut it from train
        splits = {"validation" if name == "valid" else name: splits[name] for name in splits}
    pattern = f"{ParquetFiles.folder}/{{}}-*{ParquetFiles.suffix}".format
    files = [{"split": name, "path": list(map(pattern, parts))} for name, parts in splits.items()]
    # Its cache goes by the folder's name and this header, which must so differ as the records do.
    content = cache.key([shard.sha256 for shard in manifest.shards])[:16]
    config = {"config_name": "default", "description": f"Content {content}", "data_files": files}
    header = {"tags": ["biology", "genomics", "dna"], "configs": [config]}
    counts = {name: sum(manifest.splits[part] for part in parts) for name, parts in splits.items()}
    length = manifest.record_schema.length
    import yaml  # late, since no reader needs it

    lines = [
        "---",
        yaml.safe_dump(header, sort_keys=False) + "---",
        "",
        f"# DNA sequences of {f'{length:,} bp' if length else 'varying length'}",
        "",
        "genobeam wrote and validated this dataset. `manifest.json` records its inputs, its",
        "options, and what was done to keep the splits apart.",
        "",
        "| Split | Records |",
        "|---|--:|",
        *(f"| {name} | {count:,} |" for name, count in counts.items()),
        "",
        f"The columns are {', '.join(f'`{name}`' for name in columns)}.",
        "",
        "Coordinates are 0-based, with the end excluded. On the minus strand, `sequence` is the",
        "reverse complement. Lower case is the source's own, and in most genomes marks repeats.",
    ]
    if mask := manifest.record_schema.with_role("label_mask"):
        lines += ["", f"Where `{mask}` is 0, the label is missing. Leave it out of the loss."]
    return "\n".join(lines) + "\n"
