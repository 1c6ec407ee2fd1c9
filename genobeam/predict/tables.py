"""Writes the tables of `predict`, a batch at a time, so that memory stays flat."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np

from genobeam import storage
from genobeam.arrays import Array, Columns, coded
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.output import Output
from genobeam.jobs.source import Shard
from genobeam.predict.scores import EXON_SHARE, GENE, GENE_SCORE, SCORE, Scorer
from genobeam.reading.table import arrow_table
from genobeam.records import arrow
from genobeam.records.schema import Record, Schema, widen
from genobeam.report.gather import LabelColumn
from genobeam.tsv import line

Part = tuple[str, str]
"""A shard's split, and the path of what it adds to a table."""


class OutputTable(ABC):
    """A table that `predict` writes beside its records. By default it is tab-separated text."""

    file: str
    header: Sequence[str] = ()

    @property
    def files(self) -> tuple[str, ...]:
        """The names of all its files."""
        return (self.file,)

    @abstractmethod
    def add(self, part: bytearray, batch: Columns, originals: Iterator[Record], split: str) -> None:
        """Adds a batch of stored predictions to a shard's part."""

    def content(self, file: str, parts: list[Part]) -> Iterator[bytes]:
        """Yields the content of one of its files."""
        yield line(*self.header)
        for _, path in parts:
            yield storage.read(path)


@dataclass
class Tables:
    """Gathers the tables of one run. It is an `Accumulator`, and its observer.

    A shard's rows wait in the work folder, and its part is only their paths.
    """

    tables: Sequence[OutputTable]
    shards: Sequence[Shard]
    read_originals: Callable[[Shard], Iterator[tuple[int, Record]]]
    """Reads the numbered records that a shard's predictions were made from."""
    output: Output
    _merged: list[list[Part]] = field(default_factory=list)

    def observer(self, shard: int) -> Self:
        self._shard, self._rows = self.shards[shard], [bytearray() for _ in self.tables]
        self._originals = (record for _, record in self.read_originals(self._shard))
        return self

    def add(self, batch: Columns) -> None:
        for table, rows in zip(self.tables, self._rows, strict=True):
            table.add(rows, batch, self._originals, self._shard.split)

    def result(self) -> list[Part]:
        paths = [self.output.work("tables", f"{self._shard.first}-{t.file}") for t in self.tables]
        for path, rows in zip(paths, self._rows, strict=True):
            self.output.put(path, [bytes(rows)])
        return [(self._shard.split, path) for path in paths]

    def merge(self, part: list[Part]) -> None:
        self._merged.append(part)

    def finish(self, manifest: Manifest) -> dict[str, Iterator[bytes]]:
        """Returns the content of each table's files, by name."""
        return {
            file: table.content(file, [parts[at] for parts in self._merged])
            for at, table in enumerate(self.tables)
            for file in table.files
        }


@dataclass
class TopClasses(OutputTable):
    """The most probable classes of each record, for --top-k."""

    classes: dict[str, list[str]]
    """The class names of each output that is a vector."""
    file = "top_k.tsv"
    header = ("chrom", "start", "end", "name", "split", "output", "rank", "class", "score")

    def add(self, part: bytearray, batch: Columns, originals: Iterator[Record], split: str) -> None:
        for at in range(len(next(iter(batch.values())))):
            where = [batch[n][at] if n in batch else "" for n in ("chrom", "start", "end", "name")]
            for output, names in self.classes.items():
                scores = batch[f"prediction/{output}"][at]
                for rank, best in enumerate(batch[f"top_k/{output}"][at], 1):
                    part += line(*where, split, output, rank, names[best], f"{scores[best]:.4g}")


@dataclass
class VariantEffects(OutputTable):
    """Each variant's change in each track, summed over the bins."""

    tracks: dict[str, int]
    """How many tracks each output has."""
    file = "variant_effects.tsv"

    def __post_init__(self) -> None:
        columns = [f"{output}:{n}" for output, count in self.tracks.items() for n in range(count)]
        self.header = ("chrom", "pos", "name", "ref", "alt", *columns)

    def add(self, part: bytearray, batch: Columns, originals: Iterator[Record], split: str) -> None:
        effects = np.concatenate([batch[f"effect/{output}"] for output in self.tracks], axis=1)
        sites = (batch["chrom"], batch["position"] + 1, batch["name"], batch["ref"], batch["alt"])
        for *site, row in zip(*sites, effects.tolist(), strict=True):
            part += line(*site)[:-1] + "".join([f"\t{value:.6g}" for value in row]).encode() + b"\n"


@dataclass
class PredictionTable(OutputTable):
    """Each record's window, name and labels, with a column for each value that was predicted."""

    predictions: list[str]
    """The features that hold them."""
    about: list[str]
    """The features that describe a record."""
    schema: Schema
    """Of the dataset that was predicted on."""
    labels: list[LabelColumn]
    file = "predictions.parquet"

    def add(self, part: bytearray, batch: Columns, originals: Iterator[Record], split: str) -> None:
        import pyarrow as pa

        rows = {name: batch[name] for name in self.about if name in batch}
        count = len(batch[self.predictions[0]])
        rows["split"] = coded([split], np.zeros(count, np.int8))
        table = arrow_table(rows, self.schema, self.labels)
        for name in self.predictions:
            values = widen(batch[name]).reshape(count, -1).T
            for at, column in enumerate(values):
                heading = name if len(values) == 1 else f"{name}:{at}"
                table = table.append_column(heading, arrow.from_column(column))
        with pa.ipc.new_stream(saved := io.BytesIO(), table.schema) as stream:
            stream.write_table(table)
        part += saved.tell().to_bytes(8, "little") + saved.getvalue()

    def content(self, file: str, parts: list[Part]) -> Iterator[bytes]:
        import pyarrow as pa

        tables = (pa.ipc.open_stream(piece).read_all() for piece in _pieces(parts))
        return _drafted(file, partial(_write_parquet, tables=tables))


@dataclass
class Correlations(OutputTable):
    """Pearson's r of each track with its target, over all bins of a split."""

    pairs: list[tuple[str, str]]
    """Each output of the model that is compared, and the feature that holds its targets."""
    identifiers: dict[str, list[str]]
    """The tracks of each such feature."""
    file = "correlations.tsv"
    header = ("split", "output", "track", "identifier", "pearson")

    def add(self, part: bytearray, batch: Columns, originals: Iterator[Record], split: str) -> None:
        if not part:
            part += bytes(8 * 6 * sum(len(self.identifiers[target]) for _, target in self.pairs))
        predictions = [batch[f"prediction/{output}"] for output, _ in self.pairs]
        each_sums = self._by_pair(np.frombuffer(part))
        for at, original in enumerate(islice(originals, len(predictions[0]))):
            for sums, predicted, (_, name) in zip(each_sums, predictions, self.pairs, strict=True):
                bins = min(len(predicted[at]), len(original[name]))
                x, y = (_centre(values, bins) for values in (predicted[at], original[name]))
                sums[0] += bins
                sums[1:] += [values.sum(axis=0) for values in (x, y, x * x, y * y, x * y)]

    def content(self, file: str, parts: list[Part]) -> Iterator[bytes]:
        yield line(*self.header)
        for split in dict.fromkeys(split for split, _ in parts):
            own = (np.frombuffer(storage.read(path)) for name, path in parts if name == split)
            totals = self._by_pair(np.asarray(sum(own)))
            for (output, target), sums in zip(self.pairs, totals, strict=True):
                for track, r in enumerate(_pearson(*sums).tolist()):
                    yield line(split, output, track, self.identifiers[target][track], f"{r:.4f}")

    def _by_pair(self, sums: Array) -> list[Array]:
        """Returns a view of the (6, tracks) of each pair."""
        ends = np.cumsum([len(self.identifiers[target]) for _, target in self.pairs])
        return np.split(sums.reshape(6, -1), ends[:-1], axis=1)


def _centre(values: Array, bins: int) -> Array:
    first = (len(values) - bins) // 2
    return widen(values[first : first + bins]).astype(np.float64)


def _pearson(n: Array, x: Array, y: Array, xx: Array, yy: Array, xy: Array) -> Array:
    """Returns Pearson's r from its sums, or NaN where either side is constant."""
    spread_x, spread_y = xx - x * x / n, yy - y * y / n
    varies = (spread_x > 1e-12 * xx) & (spread_y > 1e-12 * yy)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(varies, (xy - x * y / n) / np.sqrt(spread_x * spread_y), np.nan)


HDF5, PARQUET, GENE_PARQUET = "scores.h5", "scores.parquet", "gene_scores.parquet"
_SITE = {"snp": "name", "chr": "chrom", "ref_allele": "ref", "alt_allele": "alt"}
"""baskerville's name for each feature of text."""
_PERCENTILES = np.r_[1:100, 100:900:10, 900:1000] / 1000
_RANKED_VARIANTS = 20_000
_RANKED_TRACKS = 256
_GROUP_ROWS = 1 << 19
_GROUP_BYTES = 64 << 20
_TABLE_BYTES = 1 << 13
"""About what an Arrow table takes, however few its rows."""


@dataclass
class ScoreFiles(OutputTable):
    """The scores of --scores: in HDF5 as baskerville writes them, and in Parquet."""

    scorer: Scorer
    file = HDF5

    @property
    def files(self) -> tuple[str, ...]:
        return (HDF5, PARQUET, GENE_PARQUET) if self.scorer.genes else (HDF5, PARQUET)

    def add(self, part: bytearray, batch: Columns, originals: Iterator[Record], split: str) -> None:
        arrays = {key: _encoded(batch[name]) for key, name in _SITE.items()}
        arrays["pos"] = batch["position"] + 1
        arrays |= {name: batch[SCORE + name] for name in self.scorer.names}
        if self.scorer.genes:
            is_gene = batch[GENE] >= 0
            arrays["variant"] = np.nonzero(is_gene)[0]
            for name in (GENE, EXON_SHARE, *(GENE_SCORE + name for name in self.scorer.names)):
                arrays[name] = batch[name][is_gene]
        np.savez(saved := io.BytesIO(), allow_pickle=False, **arrays)
        part += saved.tell().to_bytes(8, "little") + saved.getvalue()

    def content(self, file: str, parts: list[Part]) -> Iterator[bytes]:
        if file == HDF5:
            return _drafted(file, partial(self._write_hdf5, parts=parts))
        rows_of = self._variant_rows if file == PARQUET else self._gene_rows
        return _drafted(file, partial(_write_parquet, tables=map(rows_of, _batches(parts))))

    def _write_hdf5(self, path: str, parts: list[Part]) -> None:
        """Writes each score both at the top and under `cov`, for the two baskervilles."""
        import h5py

        scorer = self.scorer
        with h5py.File(path, "w") as file:
            file["target_ids"] = _encoded([column.name for column in scorer.columns])
            file["target_labels"] = _encoded([column.description for column in scorer.columns])
            count = 0
            for batch in _batches(parts):
                for name in (*_SITE, "pos", *scorer.names):
                    _append(file, name, batch[name])
                if scorer.genes:
                    _append(file, "snp_idx", count + batch["variant"])
                    _append(file, "gene_idx", batch[GENE])
                    for name in scorer.names:
                        _append(file, f"covgene/{name}", batch[GENE_SCORE + name])
                count += len(batch["pos"])
            if scorer.genes:
                file["gene_ids"] = _encoded(scorer.genes.ids)
            file["percentiles"] = file["quantiles"] = _PERCENTILES
            for name in scorer.names:
                file[f"cov/{name}"], file[f"{name}_pct"] = file[name], _percentiles(file[name])
                file[f"cov/{name}_quantiles"] = file[f"{name}_pct"]

    def _variant_rows(self, batch: Columns) -> Any:
        scores = {name: batch[name] for name in self.scorer.names}
        return self._long(_site_columns(batch), scores)

    def _gene_rows(self, batch: Columns) -> Any:
        genes, numbers = self.scorer.genes, batch[GENE]
        assert genes is not None
        about = {name: column[batch["variant"]] for name, column in _site_columns(batch).items()}
        about["gene_id"] = _encoded(genes.ids[numbers])
        about["gene_name"] = _encoded(genes.names[numbers])
        about |= {"strand": _encoded(genes.strands[numbers]), EXON_SHARE: batch[EXON_SHARE]}
        return self._long(about, {name: batch[GENE_SCORE + name] for name in self.scorer.names})

    def _long(self, about: Columns, scores: Columns) -> Any:
        """Returns an Arrow table with a row for each row of `about` and each track."""
        import pyarrow as pa

        count, names = len(about["pos"]), _encoded([each.name for each in self.scorer.columns])
        rows, tracks = np.divmod(np.arange(count * len(names)), len(names))

        def spread(values: Array, places: Array) -> Any:
            array = pa.array(values)
            return (array.cast(pa.string()) if values.dtype.kind == "S" else array).take(places)

        columns = {name: spread(values, rows) for name, values in about.items()}
        columns["track"] = spread(names, tracks)
        return pa.table(columns | {name: values.ravel() for name, values in scores.items()})


def _site_columns(batch: Columns) -> Columns:
    names = {"id": "snp", "chrom": "chr", "pos": "pos", "ref": "ref_allele", "alt": "alt_allele"}
    return {name: batch[key] for name, key in names.items()}


def _encoded(texts: Any) -> Array:
    return np.array([str(text).encode() for text in texts], "S")


def _drafted(file: str, write: Callable[[str], None]) -> Iterator[bytes]:
    """Yields the content of a file that a library must write by its path."""
    with storage.temporary_file(file) as path:
        write(path)
        with open(path, "rb") as written:
            yield from iter(partial(written.read, 1 << 22), b"")


def _pieces(parts: list[Part]) -> Iterator[bytes]:
    """Yields what each batch added, after its size, to the parts."""
    for _, path in parts:
        with storage.open_read(path) as file:
            while size := int.from_bytes(file.read(8), "little"):
                yield file.read(size)


def _batches(parts: list[Part]) -> Iterator[Columns]:
    for piece in _pieces(parts):
        with np.load(io.BytesIO(piece)) as saved:
            yield dict(saved)


def _append(file: Any, name: str, values: Array) -> None:
    import h5py

    if name not in file:
        dtype = h5py.string_dtype() if values.dtype.kind == "S" else values.dtype
        rest = values.shape[1:]
        chunks = (64, min(rest[0], _RANKED_TRACKS)) if rest else (1024,)
        file.create_dataset(name, (0, *rest), dtype, maxshape=(None, *rest), chunks=chunks)
    first = len(file[name])
    file[name].resize(first + len(values), axis=0)
    file[name][first:] = values.astype(object) if values.dtype.kind == "S" else values


def _percentiles(scores: Any) -> Array:
    """Returns (tracks, percentiles), of evenly spaced variants where there are many."""
    step = -(-len(scores) // _RANKED_VARIANTS)
    blocks = (
        scores[::step, at : at + _RANKED_TRACKS] for at in range(0, scores.shape[1], _RANKED_TRACKS)
    )
    found = [np.quantile(np.sort(block, axis=0), _PERCENTILES, axis=0).T for block in blocks]
    return np.concatenate(found).astype(np.float32)


def _write_parquet(path: str, tables: Iterator[Any]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    waiting = [next(tables)]
    with parquet.ParquetWriter(path, waiting[0].schema, compression="zstd") as writer:
        rows, size = len(waiting[0]), waiting[0].nbytes
        for table in tables:
            if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(waiting))
                waiting, rows, size = [], 0, 0
            waiting.append(table)
            rows, size = rows + len(table), size + max(table.nbytes, _TABLE_BYTES)
        writer.write_table(pa.concat_tables(waiting))
