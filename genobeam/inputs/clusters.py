"""Reads a table of single cells, with a barcode and a cluster in each row."""

import re
from collections import defaultdict

from natsort import natsorted

from genobeam.errors import InputError, quote, some
from genobeam.inputs import numbers
from genobeam.inputs.table import INDEX_NAMES, TableFormat, TableReader, normal_name
from genobeam.inputs.text import TextFile

_BARCODE = ("barcode", "barcodes", "cell_barcode", "cb", "cell", "cells", "cell_id")
_CLUSTER = ("cluster", "clusters")
_BASES = re.compile(r"[ACGTN]{6}")


class _CellsFormat(TableFormat):
    def is_row(self, cells: list[str]) -> bool:
        return len(cells) > 1 and not self.is_header(cells)

    def is_header(self, cells: list[str]) -> bool:
        names = [normal_name(cell) for cell in cells[:1000]]
        is_named = not set(names).isdisjoint((*_BARCODE, *_CLUSTER)) or names[:1] == [""]
        return is_named and not any(map(_BASES.search, cells))


def read_clusters(path: str, encoding: str | None) -> dict[str, frozenset[str]]:
    """Returns the barcodes of each cluster, in natural order. A cell with none is left out."""
    (text := TextFile(path, encoding)).check_size()
    table = TableReader(text, _CellsFormat())
    columns, cluster_of = _columns(table), dict[str, str]()
    for chunk in table.chunks():
        for line, barcode, cluster in zip(chunk.lines, *map(chunk.column, columns), strict=True):
            if cluster.lower() in numbers.BLANKS:
                continue
            if not barcode:
                raise InputError(f"{path}, line {line}: the row has a cluster, but no barcode.")
            if (earlier := cluster_of.setdefault(barcode, cluster)) != cluster:
                raise InputError(
                    f"{path}, line {line}: {quote(barcode)} is in both {quote(earlier)} and "
                    f"{quote(cluster)}. Cells are known by their barcode alone, so give a table "
                    "of one sample's cells."
                )
    barcodes = list(cluster_of)
    # A header of words that we do not know.
    if barcodes[1:] and not _BASES.search(barcodes[0]) and all(map(_BASES.search, barcodes[1:9])):
        del cluster_of[barcodes[0]]
    clusters = defaultdict(list)
    for barcode, cluster in cluster_of.items():
        clusters[cluster].append(barcode)
    if not clusters:
        raise InputError(f"{path} has no row with both a barcode and a cluster.")
    return {name: frozenset(clusters[name]) for name in natsorted(sorted(clusters))}


def _columns(table: TableReader) -> tuple[int, int]:
    """Returns the positions of the barcodes and of the clusters."""
    headings, barcode = table.dialect.headings, table.position(*_BARCODE)
    has_index = bool(barcode) and normal_name(headings[0]) in INDEX_NAMES
    cluster = table.position(*_CLUSTER)
    left = [at for at in range(has_index, table.dialect.widest) if at not in (barcode, cluster)]
    if barcode is None and left and (len(left) == 1 or left[0] == 0):
        barcode = left.pop(0)
    if cluster is None and len(left) == 1:
        cluster = left[0]
    if barcode is None or cluster is None:
        has = f" It has {some([quote(name) for name in headings if name], 8)}." if headings else ""
        raise InputError(
            f"{table.path} needs two columns, of barcodes and of clusters, or a header that names "
            f"them barcode and cluster.{has}"
        )
    return barcode, cluster
