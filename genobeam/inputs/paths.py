"""Finds the files that a user names with a folder, a pattern or the cell of a table."""

import fnmatch
import glob
import os
import posixpath
import re

from genobeam import storage


def names_many(given: str) -> bool:
    """Returns whether a user's path is a folder or a pattern."""
    return not storage.exists(given) and bool(re.search(r"[*?\[]", given) or is_folder(given))


def is_folder(path: str) -> bool:
    """Returns whether a path is a folder, on a disk or in an object store."""
    if storage.is_remote(path):
        return not storage.exists(path) and bool(storage.listing(path))
    return os.path.isdir(path)


def paths_among(given: str) -> list[str]:
    """Returns all that is in a folder or that a pattern matches, except what is hidden."""
    folder, pattern = (given, "*") if is_folder(given) else posixpath.split(given)
    if not is_folder(folder):
        return glob.glob(given, recursive=True)
    names = fnmatch.filter(storage.listing(folder), pattern)
    return [storage.join(folder, name) for name in names if not name.startswith(".")]


def places_of(name: str, table: str) -> list[str]:
    """Returns where a file that a table names may be: beside it, or else in the working folder."""
    return list(dict.fromkeys(storage.absolute(name, base) for base in (storage.parent(table), "")))
