"""The files of scores. They are written a batch at a time, so memory stays flat."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from genobeam import storage
from genobeam.commands.predict.scores.scorer import EXON_SHARE, GENE, GENE_SCORE, SCORE, Scorer
from genobeam.commands.predict.tables import Part, Table
from genobeam.core.arrays import Array, Columns
from genobeam.records.schema import Record

HDF5, PARQUET, GENE_PARQUET = "scores.h5", "scores.parquet", "gene_scores.parquet"
_SITE = {"snp": "name", "chr": "chrom", "ref_allele": "ref", "alt_allele": "alt"}
"""baskerville's name for each feature of text."""
_PERCENTILES = np.r_[1:100, 100:900:10, 900:1000] / 1000
_RANKED_VARIANTS = 20_000
_RANKED_TRACKS = 256
_GROUP_ROWS = 1 << 19


@dataclass
class ScoreFiles(Table):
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

    def contents(self, parts: list[Part]) -> dict[str, Iterator[bytes]]:
        writers: dict[str, Callable[[str, list[Part]], None]] = {
            HDF5: self._write_hdf5,
            PARQUET: partial(_write_parquet, self._variant_rows),
            GENE_PARQUET: partial(_write_parquet, self._gene_rows),
        }
        return {name: _written(name, writers[name], parts) for name in self.files}

    def _write_hdf5(self, path: str, parts: list[Part]) -> None:
        """Each score is at the top, as in baskerville's TensorFlow version, and under `cov`."""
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
        """A row for each row of `about` and each track."""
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


def _batches(parts: list[Part]) -> Iterator[Columns]:
    for _, path in parts:
        with storage.open_read(path) as file:
            while size := int.from_bytes(file.read(8), "little"):
                with np.load(io.BytesIO(file.read(size))) as saved:
                    yield dict(saved)


def _written(
    name: str, write: Callable[[str, list[Part]], None], parts: list[Part]
) -> Iterator[bytes]:
    """Both libraries need a file that they can seek in."""
    with storage.temporary_file(name) as path:
        write(path, parts)
        with open(path, "rb") as file:
            yield from iter(partial(file.read, 1 << 22), b"")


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
    """(tracks, percentiles), of evenly spaced variants where there are many."""
    step = -(-len(scores) // _RANKED_VARIANTS)
    blocks = (
        scores[::step, at : at + _RANKED_TRACKS] for at in range(0, scores.shape[1], _RANKED_TRACKS)
    )
    found = [np.quantile(np.sort(block, axis=0), _PERCENTILES, axis=0).T for block in blocks]
    return np.concatenate(found).astype(np.float32)


def _write_parquet(rows_of: Callable[[Columns], Any], path: str, parts: list[Part]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    tables = map(rows_of, _batches(parts))
    waiting = [next(tables)]
    with parquet.ParquetWriter(path, waiting[0].schema, compression="zstd") as writer:
        rows = len(waiting[0])
        for table in tables:
            if rows >= _GROUP_ROWS:
                writer.write_table(pa.concat_tables(waiting))
                waiting, rows = [], 0
            waiting.append(table)
            rows += len(table)
        writer.write_table(pa.concat_tables(waiting))
