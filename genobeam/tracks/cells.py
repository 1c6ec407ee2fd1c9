"""Pseudobulk tracks: --cells turns a row of a targets table into one for each cluster."""

from collections.abc import Sequence

from genobeam.errors import InputError, Notes, counted, some
from genobeam.inputs.clusters import read_clusters
from genobeam.inputs.files import InputFile
from genobeam.tracks.formats import FORMATS
from genobeam.tracks.table import TargetRow

_MOST_CLUSTERS = 10_000


def by_cluster(rows: Sequence[TargetRow], cells: InputFile, notes: Notes) -> list[TargetRow]:
    """Returns the rows, with each file of single cells' reads given a row for each cluster."""
    if not (split := {at for at, row in enumerate(rows) if _has_all_cells(row)}):
        raise InputError(
            "--cells has no effect, since no track is a fragments, BAM or CRAM file without a list "
            "of barcodes."
        )
    with cells.held_still():
        clusters = read_clusters(cells.path, cells.encoding)
    if len(clusters) > _MOST_CLUSTERS:
        raise InputError(
            f"{cells.path} has {len(clusters):,} clusters, over the limit of {_MOST_CLUSTERS:,}. "
            "Check that its columns are barcodes and then clusters."
        )
    keys = [(at, name) for at in range(len(rows)) for name in (clusters if at in split else [""])]
    places, found = {key: place for place, key in enumerate(keys)}, []
    for at, name in keys:
        row = rows[at]
        if (pair := (row.spec.strand_pair, name)) not in places:
            raise InputError(
                f"--cells applies to only one of the strands {row.spec.identifier} and "
                f"{rows[pair[0]].spec.identifier}. Give both a list of barcodes, or neither."
            )
        row = _of_cluster(row, name, cells, len(split) == 1) if name else row
        found.append(row.changed(strand_pair=places[pair]))
    sizes = [f"{name} ({counted(len(barcodes), 'cell')})" for name, barcodes in clusters.items()]
    notes.tell(f"{cells.path}: a track for each of {some(sizes, 12)}.")
    return found


def _has_all_cells(row: TargetRow) -> bool:
    reads = row.spec.reads
    return bool(
        reads and not reads.barcodes and "barcodes" in FORMATS[row.spec.format].read_columns
    )


def _of_cluster(row: TargetRow, cluster: str, cells: InputFile, is_alone: bool) -> TargetRow:
    assert row.spec.reads
    listed = {"barcodes": cells.path, "barcodes_cluster": cluster}
    written = row.cells | listed
    if written.get("merge"):
        written["merge"] = f"{cluster}_{written['merge']}"
    return TargetRow(row.track, written).changed(
        identifier=cluster if is_alone else f"{cluster}_{row.spec.identifier}",
        description=", ".join(filter(None, [row.spec.description, cluster])),
        reads=row.spec.reads.model_copy(update=listed | {"barcodes_hash": cells.digest}),
    )
