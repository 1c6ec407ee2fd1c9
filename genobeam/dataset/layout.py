"""The one owner of a dataset's file names."""

import re

from genobeam import storage

MANIFEST = "manifest.json"
STATISTICS = "statistics.json"
SEQUENCES = "sequences.bed"
TARGETS = "targets.txt"
DROPPED = "dropped.tsv"
REPORT = "report.html"
SHARDS = "tfrecords"
WORK = ".genobeam"
LATEST = "latest"

SHARD_NAME = re.compile(r"(\w+)-(?:[0-9]+-)?([0-9]+)\.tfr", re.ASCII)
"""Split and number. Basenji's datasets of several species put the species' number between."""


def shard_file(split: str, number: int) -> str:
    return f"{SHARDS}/{split}-{number}.tfr"


def follow_latest(folder: str) -> str:
    """The version that a folder's `latest` pointer names, or else the folder itself."""
    pointer = storage.join(folder, LATEST)
    if storage.exists(storage.join(folder, MANIFEST)) or not storage.exists(pointer):
        return folder
    name = storage.read(pointer)[:4096].decode(errors="replace").removesuffix("\n")
    is_below = name.isprintable() and not {"", ".."}.intersection(name.split("/"))
    return storage.join(folder, name) if is_below else folder
