"""The ways to store records.

To add one, subclass `Container` in a file of its own, list it here, and give it a read-back in
`validation/read_back.py`.
"""

from genobeam.dataset.containers.base import Container as Container
from genobeam.dataset.containers.parquet import ParquetFiles
from genobeam.dataset.containers.tfrecord import TFRecords
from genobeam.dataset.containers.zarr_groups import ZarrGroups
from genobeam.dataset.manifest import Manifest

CONTAINERS: dict[str, type[Container]] = {
    TFRecords.name: TFRecords,
    ZarrGroups.name: ZarrGroups,
    ParquetFiles.name: ParquetFiles,
}
"""The choices of --format. The first is the default."""


def container_of(manifest: Manifest) -> Container:
    """Returns the container that writes and reads this dataset."""
    return CONTAINERS[manifest.container](manifest)
