"""A folder that baskerville's setup_folds.py made: its shards are links to another dataset's."""

import os

from genobeam import storage
from genobeam.dataset import layout
from genobeam.dataset.manifest import Manifest, ShardInfo, read_manifest
from genobeam.errors import ValidationError


def fold_of(path: str) -> str:
    """The split that a shard was written for, which a link's own name does not tell."""
    return os.path.basename(os.path.realpath(path)).partition("-")[0]


def origin(folder: str) -> str | None:
    """The dataset that the shards lead to, if genobeam wrote it."""
    if storage.is_remote(folder):
        return None
    shards = storage.join(folder, layout.SHARDS)
    first = min(filter(layout.SHARD_NAME.fullmatch, storage.listing(shards)), default=None)
    if first is None:
        return None
    found = storage.parent(storage.parent(os.path.realpath(storage.join(shards, first))))
    return found if storage.exists(storage.join(found, layout.MANIFEST)) else None


def describe(
    folder: str, origin: str, links: dict[str, list[ShardInfo]], claimed: dict[str, object]
) -> Manifest:
    """The manifest of `origin`, with its shards under the names and in the splits of `links`."""
    manifest = read_manifest(origin)
    if manifest is None:
        raise ValidationError(f"{storage.join(origin, layout.MANIFEST)} is missing.")
    originals = {storage.join(origin, shard.file): shard for shard in manifest.shards}
    shards, splits = [], dict.fromkeys(links, 0)
    for link in (link for split in links.values() for link in split):
        path = storage.join(folder, link.file)
        if (original := originals.get(os.path.realpath(path))) is None:
            raise ValidationError(
                f"{path} does not lead to a shard of {origin}. Run setup_folds.py again."
            )
        renamed = {"file": link.file, "split": link.split, "parts": []}  # its index is not here
        shards.append(original.model_copy(update=renamed))
        splits[link.split] += original.records
    for split, count in claimed.items():
        if count != splits.get(split, 0):
            raise ValidationError(
                f"{folder} should have {count} records in {split}, but its links to {origin} "
                f"give {splits.get(split, 0):,}. Run setup_folds.py again."
            )
    changes = {"shards": shards, "splits": splits, "files": [], "warnings": [], "leakage": []}
    return manifest.model_copy(update=changes | {"folds": {}})
