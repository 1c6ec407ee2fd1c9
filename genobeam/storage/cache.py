"""The per-user cache: remembered hashes, prepared genomes, binned tracks, downloaded models."""

import hashlib
import json
import os
from pathlib import Path

import platformdirs

from genobeam import storage

PARTS = ("hashes", "genomes", "tracks", "models")


def root() -> str:
    return storage.absolute(
        os.environ.get("GENOBEAM_CACHE") or platformdirs.user_cache_dir("genobeam")
    )


def path(part: str, *names: str) -> str:
    return storage.join(root(), part, *names)


def key(*values: object) -> str:
    """A name that differs whenever any of the JSON-serializable values does."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def sizes() -> dict[str, int]:
    return {
        part: sum(file.stat().st_size for file in Path(path(part)).rglob("*") if file.is_file())
        for part in PARTS
    }


def clear() -> None:
    """Empties the cache. Other files in its folder stay."""
    for part in PARTS:
        storage.remove_tree(path(part))
