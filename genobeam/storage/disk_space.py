"""The folders that a job fills, and what to tell a user when one has too little room."""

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


class Room(NamedTuple):
    name: str
    folder: str
    way_out: str

    @contextmanager
    def named_if_full(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_here = PurePath(str(error.filename)).is_relative_to(self.folder)
            if is_here and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise GenobeamError(self.full(error)) from None
            raise

    def full(self, error: OSError) -> str:
        """Returns the message for a write that found no space."""
        return (
            f"{self.name}, {self.folder}, is full: {error.strerror}. Make room, or {self.way_out}."
        )


def output(folder: str) -> Room:
    return Room("The output folder", folder, "choose another --out")


def scratch(folder: str) -> Room:
    return Room("The scratch folder", folder, "choose another --scratch")


def cache(folder: str) -> Room:
    return Room("The cache", folder, "set GENOBEAM_CACHE to another folder")


def temporary() -> Room:
    return Room("The temporary folder", tempfile.gettempdir(), "set TMPDIR to another folder")


def check(needs: Iterable[tuple[Room, int]]) -> None:
    """Refuses to start unless each local folder has room for its bytes. They may share a disk."""
    by_disk: Counter[int] = Counter()
    for room, size in needs:
        existing = room.folder
        while not os.path.exists(existing):
            existing = os.path.dirname(existing)
        disk, free = os.stat(existing).st_dev, shutil.disk_usage(existing).free
        by_disk[disk] += size
        if by_disk[disk] > free:
            raise GenobeamError(
                f"Too little disk space: the job needs about {sized(by_disk[disk])} on the disk "
                f"of {room.folder}, which has {sized(free)} free. Make room, or {room.way_out}."
            )
