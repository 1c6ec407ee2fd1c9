"""The ways to store records. To add one, subclass `Container` and list it in `CONTAINERS`."""

from genobeam.dataset.containers.base import Container as Container
from genobeam.dataset.containers.tfrecords import TFRecords
from genobeam.dataset.containers.zarr_groups import ZarrGroups
from genobeam.dataset.manifest import Manifest

CONTAINERS: dict[str, type[Container]] = {kind.name: kind for kind in (TFRecords, ZarrGroups)}


def container_of(manifest: Manifest) -> Container:
    return CONTAINERS[manifest.container](manifest)
