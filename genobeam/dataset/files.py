"""The files of an open dataset, which a build with --overwrite may replace at any moment."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from genobeam import storage
from genobeam.dataset.manifest import FileInfo
from genobeam.errors import GenobeamError, ValidationError

_END_BYTES = 1 << 14


class Files:
    """Gives only bytes of the dataset that was opened.

    A commit removes the manifest before it touches any other file. So bytes are the opened
    dataset's if the manifest is still the same *after* they were read.

    Args:
        folder: The dataset.
        marks: The files that tell it from any other: its manifest, where it has one.
    """

    def __init__(self, folder: str, marks: Iterable[str]) -> None:
        self.folder = folder
        self._stamps = {path: storage.stat(path) for path in marks}
        self._digests = {path: _digest(path) for path in self._stamps}

    def path(self, name: str) -> str:
        return storage.join(self.folder, name)

    def check_unchanged(self) -> None:
        """Raises a ValidationError if the folder no longer holds the dataset that was opened."""
        for path, digest in self._digests.items():
            stamp = storage.stat(path)
            if stamp != self._stamps[path]:
                if _digest(path) != digest:
                    raise ValidationError(
                        f"{self.folder} was replaced or removed after it was opened. Open it again."
                    ) from None
                self._stamps[path] = stamp  # only touched, or seen from another machine

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Goes around any reading. A replacement is blamed before the fault that it causes."""
        try:
            yield
        except (GenobeamError, OSError, ValueError):
            self.check_unchanged()
            raise
        self.check_unchanged()

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        with self.unchanged():
            return storage.read(self.path(name), start, size)

    def chunks(self, name: str, start: int = 0) -> Iterator[bytes]:
        """A file from `start` on."""
        for size in _chunk_sizes(self.folder):
            chunk = self.read(name, start, size)
            yield chunk
            if len(chunk) < size:
                return
            start += size


def hash_of_ends(path: str, size: int) -> str | None:
    """Returns the SHA-256 of a file's first and last bytes, or None if those are all it has."""
    if size <= 2 * _END_BYTES:
        return None
    ends = (storage.read(path, start, _END_BYTES) for start in (0, size - _END_BYTES))
    return hashlib.sha256(b"".join(ends)).hexdigest()


def has_other_ends(path: str, info: FileInfo) -> bool:
    """Returns whether a file of the right size starts or ends unlike the one that was written."""
    if info.ends:
        return hash_of_ends(path, info.size) != info.ends
    is_known = info.sha256 is not None and info.size <= 2 * _END_BYTES
    return is_known and hashlib.sha256(storage.read(path)).hexdigest() != info.sha256


def _chunk_sizes(path: str) -> Iterator[int]:
    """How much to ask for each time. Requests to an object store grow, since each one is slow."""
    size = 1 << 18
    while True:
        yield size
        if storage.is_remote(path):
            size = min(4 * size, 16 << 20)


def _digest(path: str) -> bytes | None:
    try:
        return hashlib.sha256(storage.read(path)).digest()
    except (FileNotFoundError, NotADirectoryError):
        return None
