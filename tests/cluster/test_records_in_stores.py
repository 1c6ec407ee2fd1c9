"""Records by position, Zarr, Parquet, and a replaced dataset, on MinIO and the GCS emulator."""

from pathlib import Path

import numpy as np
import pytest
from cluster.rig import local_files
from helpers import build

import genobeam
from genobeam import ValidationError

FIXTURES = Path(__file__).parents[1] / "fixtures"


def upload(place, folder):
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            place.fs.pipe_file(f"{place.out}/{path.relative_to(folder)}", path.read_bytes())


@pytest.mark.parametrize("name", ["containers/indexed", "containers/zarr", "format-1/example"])
def test_records_are_the_local_ones_until_the_dataset_is_replaced(place, name):
    upload(place, FIXTURES / name)
    dataset = genobeam.open_dataset(place.out)
    records, local = dataset.records("train"), genobeam.open_dataset(FIXTURES / name)
    np.testing.assert_equal(records[::-2], list(local.numpy("train"))[::-2])
    upload(place, FIXTURES / "format-1/tiled")
    with pytest.raises(ValidationError, match="was replaced"):
        records[0]
    with pytest.raises(ValidationError, match="was replaced"):
        next(iter(dataset.numpy("train")))


@pytest.mark.parametrize("container", ["zarr", "parquet"])
def test_a_container_built_in_a_store_has_the_local_bytes(place, inputs, tmp_path, container):
    options = {"config": inputs / "job.yaml", "format": container, "records_per_shard": 32}
    build(out=place.out, **options)
    build(out=tmp_path / "out", **options)
    assert place.files() == local_files(tmp_path / "out")
    stored, local = (genobeam.open_dataset(out) for out in (place.out, tmp_path / "out"))
    np.testing.assert_equal(stored.records("train")[::-2], list(local.numpy("train"))[::-2])
