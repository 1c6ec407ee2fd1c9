"""The folders that a job fills, and what to tell a user when one has too little space."""

import errno
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import NamedTuple

from genobeam.errors import GenobeamError, sized


class Folder(NamedTuple):
    """A folder that a job fills, with its name and its remedy as a message gives them."""

    name: str
    path: str
    remedy: str

    @contextmanager
    def named_if_full(self) -> Iterator[None]:
        """Turns a full disk under this folder into an error that names it."""
        try:
            yield
        except OSError as error:
            is_here = PurePath(str(error.filename)).is_relative_to(self.path)
            if is_here and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise GenobeamError(self.full(error)) from None
            raise

    def full(self, error: OSError) -> str:
        """Returns the message for a write that found no space."""
        return f"{self.name}, {self.path}, is full: {error.strerror}. Make room, or {self.remedy}."


def output(path: str) -> Folder:
    """Returns the folder that --out names."""
    return Folder("The output folder", path, "choose another --out")


def scratch(path: str) -> Folder:
    """Returns the folder that --scratch names."""
    return Folder("The scratch folder", path, "choose another --scratch")


def cache(path: str) -> Folder:
    """Returns the cache's folder."""
    return Folder("The cache", path, "set GENOBEAM_CACHE to another folder")


def temporary() -> Folder:
    """Returns the system's temporary folder."""
    return Folder("The temporary folder", tempfile.gettempdir(), "set TMPDIR to another folder")


def check(needs: Iterable[tuple[Folder, int]]) -> None:
    """Refuses to start unless each local folder has space for its bytes. They may share a disk."""
    by_disk: Counter[int] = Counter()
    for folder, size in needs:
        existing = folder.path
        while not os.path.exists(existing):
            existing = os.path.dirname(existing)
        disk, free = os.stat(existing).st_dev, shutil.disk_usage(existing).free
        by_disk[disk] += size
        if by_disk[disk] > free:
            raise GenobeamError(
                f"Too little disk space: the job needs about {sized(by_disk[disk])} on the disk "
                f"of {folder.path}, which has {sized(free)} free. Make room, or {folder.remedy}."
            )
