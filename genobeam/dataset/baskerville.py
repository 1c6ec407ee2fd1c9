"""The Zarr groups that baskerville wrote, which no manifest lists."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from genobeam import storage
from genobeam.core.notes import Notes
from genobeam.dataset import layout
from genobeam.dataset.containers.zarr_groups import require_zarr
from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.errors import InputError, ValidationError, some
from genobeam.records.schema import Schema
from genobeam.windows.splits import split_order

_SHARD_BYTES = 128 << 20


def splits(folder: str) -> list[str]:
    names = map(layout.GROUP_NAME.fullmatch, storage.listing(storage.join(folder, layout.GROUPS)))
    return sorted((match[1] for match in names if match), key=split_order)


def array_names(folder: str, split: str) -> set[str]:
    names = storage.listing(storage.join(folder, layout.group_folder(split)))
    if ".zgroup" in names:
        raise InputError(
            f"{storage.join(folder, layout.group_folder(split))} is in Zarr format 2. "
            "genobeam reads format 3, which baskerville writes today."
        )
    return {name for name in names if name != "zarr.json" and not name.startswith(".")}


def files(folder: str, manifest: Manifest) -> list[str]:
    """Returns the names of the files of every array that is read. One of zeros may not exist."""
    require_zarr()
    from genobeam.dataset.containers.zarr_reader import open_array

    names = []
    for split, name in product(manifest.splits, manifest.record_schema.features):
        array = open_array(partial(storage.join, folder), split, name)
        sizes = zip(array.shape, array.shards or array.chunks, strict=True)
        grid = product(*(range(-(-size // chunk)) for size, chunk in sizes))
        keys = ["zarr.json", *map(array.metadata.encode_chunk_key, grid)]
        names += [f"{layout.array_folder(split, name)}/{key}" for key in keys]
    return names


def shards(folder: str, schema: Schema, notes: Notes) -> Iterator[ShardInfo]:
    """Runs of rows, for readers to shuffle and tasks to share. Each has its first file's name."""
    require_zarr()
    from genobeam.dataset.containers.zarr_reader import open_array, rows_in_a_file

    locate, found = partial(storage.join, folder), splits(folder)
    if others := sorted(array_names(folder, found[0]) - schema.features.keys()):
        notes.warn(f"These arrays are not read, and convert leaves them out: {some(others)}.")
    for split in found:
        array = open_array(locate, split, "sequence")
        rows = rows_in_a_file(array)
        step = max(_SHARD_BYTES // schema.fixed_bytes // rows, 1) * rows
        for first in range(0, array.shape[0], step):
            key = array.metadata.encode_chunk_key((first // rows, 0))
            name = f"{layout.array_folder(split, 'sequence')}/{key}"
            if (about := storage.stat(locate(name))) is None:
                raise ValidationError(f"{locate(name)} is missing.")
            records = min(step, array.shape[0] - first)
            yield ShardInfo(file=name, size=about.size, sha256=None, split=split, records=records)
