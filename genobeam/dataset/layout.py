"""A dataset's files: their names, and whether they are still the ones that were written.

Each container names its own shards.
"""

import hashlib
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeAlias

from genobeam import storage
from genobeam.errors import GenobeamError, ValidationError
from genobeam.storage.threads import in_threads

if TYPE_CHECKING:
    from genobeam.dataset.manifest import FileInfo

MANIFEST = "manifest.json"
STATISTICS = "statistics.json"
SEQUENCES = "sequences.bed"
SPLITS = "splits.bed"
TARGETS = "targets.txt"
DROPPED = "dropped.tsv"
PLAN = "plan.npz.gz"
REPORT = "report.html"
CARD = "README.md"
SHARDS = "tfrecords"
WORK = ".genobeam"
LATEST = "latest"
PUBLISHED = ".published"
"""In a version that is or once was `latest`, the time of the run that made it so."""

REPORT_MARK = '<meta name="generator" content="genobeam report">'

Locate: TypeAlias = Callable[[str], str]
"""Returns the path of a dataset's file, given its name."""

_END_BYTES = 1 << 14
_FIRST_CHUNK_BYTES = 1 << 18
_LARGEST_CHUNK_BYTES = 16 << 20
_SECONDS_BETWEEN_LOOKS = 1
_MOST_OPEN_FILES = 1024


class _OpenFile:
    """A local file that is open while anything refers to it. Threads and forks can share it."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def read(self, ranges: Sequence[tuple[int, int]]) -> tuple[list[bytes], object]:
        """Returns the ranges, and then a stamp that changes if the file is written or removed."""
        contents = [os.pread(self._descriptor, size, start) for start, size in ranges]
        now = os.fstat(self._descriptor)
        return contents, (now.st_ino, now.st_nlink, now.st_size, now.st_mtime_ns, now.st_ctime_ns)


_KEPT_OPEN: weakref.WeakSet[_OpenFile] = weakref.WeakSet()
"""By all the datasets of this process."""


class Files:
    """Reads a dataset's files, and gives no bytes of a dataset that has since replaced it.

    A commit removes the manifest before it touches any other file. So bytes are the opened
    dataset's if the manifest is still the same *after* they were read. They are also its own if
    they come from a file that has passed that test, and has not changed since.

    Args:
        folder: The dataset.
        marks: The files that tell it from any other: its manifest, where it has one.
    """

    def __init__(self, folder: str, marks: Iterable[str]) -> None:
        self.folder = folder
        self._stamps = {path: storage.stat(path) for path in marks}
        self._digests = {path: _digest(path) for path in self._stamps}
        self._open: dict[str, _OpenFile] = {}
        self._passed: dict[str, object] = {}
        self._next_look = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}, "_passed": {}, "_next_look": 0.0}

    def path(self, name: str) -> str:
        """Returns the path of one of the dataset's files."""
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
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def check_now_and_then(self) -> None:
        """Does `check_unchanged` if a second has passed since it was last done."""
        if time.monotonic() > self._next_look:
            self.check_unchanged()

    @contextmanager
    def unchanged(self, by_ranges: bool = False) -> Iterator[None]:
        """Checks for a replacement after the block, and blames it before any fault it caused.

        A block that reads only `by_ranges` cannot get another dataset's bytes. After it, the
        manifest is looked at only once a second.
        """
        try:
            yield
        except (GenobeamError, OSError, ValueError):
            self.check_unchanged()
            raise
        if by_ranges:
            self.check_now_and_then()
        else:
            self.check_unchanged()

    def ranges(self, name: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Returns parts of a file, each given by its start and size, and keeps the file open.

        A process keeps only so many open. A further one is opened for each call.
        """
        if file := self._open.get(name):
            with suppress(OSError):  # a file server may have forgotten the file
                contents, stamp = file.read(ranges)
                if stamp == self._passed[name]:
                    return contents
            self._open.pop(name, None)
        if storage.is_remote(path := self.path(name)):
            with self.unchanged():
                return list(in_threads(lambda each: storage.read(path, *each), ranges))
        contents, stamp = (file := _OpenFile(path)).read(ranges)
        if stamp != self._passed.get(name):
            self.check_unchanged()
            self._passed[name] = stamp
        if len(_KEPT_OPEN) < min(os.sysconf("SC_OPEN_MAX") // 4, _MOST_OPEN_FILES):
            self._open[name] = file
            _KEPT_OPEN.add(file)
        return contents

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        """Returns a file's content, or `size` bytes of it from `start`."""
        with self.unchanged():
            return storage.read(self.path(name), start, size)

    def chunks(self, name: str, start: int = 0) -> Iterator[bytes]:
        """Yields a file's content from `start` on."""
        size = _FIRST_CHUNK_BYTES
        while True:
            chunk = self.read(name, start, size)
            yield chunk
            if len(chunk) < size:
                return
            start += size
            if storage.is_remote(self.folder):  # each request is slow, so they grow
                size = min(4 * size, _LARGEST_CHUNK_BYTES)


def follow_latest(folder: str) -> str:
    """Returns the version that a folder's `latest` pointer names, or else the folder itself."""
    pointer = storage.join(folder, LATEST)
    if storage.exists(storage.join(folder, MANIFEST)) or not storage.exists(pointer):
        return folder
    name = storage.read(pointer)[:4096].decode(errors="replace").removesuffix("\n")
    is_below = name.isprintable() and not {"", ".."}.intersection(name.split("/"))
    return storage.join(folder, name) if is_below else folder


def is_foreign_report(path: str) -> bool:
    """Returns whether something other than genobeam's report, which no manifest lists, is here."""
    if storage.exists(path):
        return REPORT_MARK.encode() not in storage.read(path, 0, 4096)
    return not storage.is_remote(path) and os.path.lexists(path)


def to_check(infos: Iterable["FileInfo"]) -> list["FileInfo"]:
    """Returns the files that must stay as they were written. The card is its user's to edit."""
    return [info for info in infos if info.file != CARD]


def damage(path: str, info: "FileInfo", thorough: bool = True) -> str | None:
    """Says how a file differs from what was written, if it does. `thorough` reads all of it."""
    found = storage.stat(path)
    if found is None:
        return "is missing"
    if found.size != info.size:
        return f"has {found.size:,} bytes, not {info.size:,}" if found.size else "is empty"
    if thorough and info.sha256 is not None and _sha256(path) != info.sha256:
        return "fails its checksum"
    return None


def check_file(path: str, info: "FileInfo", thorough: bool = True) -> None:
    """Raises a ValidationError that names the file, if it has any `damage`."""
    if problem := damage(path, info, thorough):
        raise ValidationError(f"{path} {problem}.")


def hash_of_ends(path: str, size: int) -> str | None:
    """Returns the SHA-256 of a file's first and last bytes, or None if those are all it has."""
    if size <= 2 * _END_BYTES:
        return None
    ends = (storage.read(path, start, _END_BYTES) for start in (0, size - _END_BYTES))
    return hashlib.sha256(b"".join(ends)).hexdigest()


def has_other_ends(path: str, info: "FileInfo") -> bool:
    """Returns whether a file of the right size starts or ends unlike the one that was written."""
    if info.ends:
        return hash_of_ends(path, info.size) != info.ends
    is_known = info.sha256 is not None and info.size <= 2 * _END_BYTES
    return is_known and _digest(path) != info.sha256


def _sha256(path: str) -> str:
    digest = hashlib.sha256()
    with storage.open_read(path) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _digest(path: str) -> str | None:
    """Returns the SHA-256 of a small file, in one request, or None if it is missing."""
    try:
        return hashlib.sha256(storage.read(path)).hexdigest()
    except (FileNotFoundError, NotADirectoryError):
        return None
