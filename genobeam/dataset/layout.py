"""The one owner of a dataset's file names."""

import os
import re

from genobeam import storage

MANIFEST = "manifest.json"
STATISTICS = "statistics.json"
SEQUENCES = "sequences.bed"
SPLITS = "splits.bed"
TARGETS = "targets.txt"
DROPPED = "dropped.tsv"
PLAN = "plan.npz.gz"
REPORT = "report.html"
SHARDS = "tfrecords"
INDEXES = "index"
GROUPS = "examples"
WORK = ".genobeam"
LATEST = "latest"

REPORT_MARK = '<meta name="generator" content="genobeam report">'
SHARD_NAME = re.compile(r"(\w+)-(?:[0-9]+-)?([0-9]+)\.tfr", re.ASCII)
"""Split and number. Basenji's datasets of several species put the species' number between."""
GROUP_NAME = re.compile(r"(\w+)\.zarr", re.ASCII)


def shard_file(split: str, number: int) -> str:
    return f"{SHARDS}/{split}-{number}.tfr"


def index_file(split: str, number: int) -> str:
    return f"{INDEXES}/{split}-{number}.idx"


def group_folder(split: str) -> str:
    return f"{GROUPS}/{split}.zarr"


def array_folder(split: str, feature: str) -> str:
    return f"{group_folder(split)}/{feature}"


def is_foreign_report(path: str) -> bool:
    """No manifest lists a report, so only its content tells whether genobeam wrote it."""
    if storage.exists(path):
        return REPORT_MARK.encode() not in storage.read(path, 0, 4096)
    return not storage.is_remote(path) and os.path.lexists(path)


def follow_latest(folder: str) -> str:
    """The version that a folder's `latest` pointer names, or else the folder itself."""
    pointer = storage.join(folder, LATEST)
    if storage.exists(storage.join(folder, MANIFEST)) or not storage.exists(pointer):
        return folder
    name = storage.read(pointer)[:4096].decode(errors="replace").removesuffix("\n")
    is_below = name.isprintable() and not {"", ".."}.intersection(name.split("/"))
    return storage.join(folder, name) if is_below else folder
