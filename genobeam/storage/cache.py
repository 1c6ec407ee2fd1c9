"""The per-user cache: remembered hashes, prepared genomes, binned tracks and the like."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock

from genobeam import storage

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def locked(path: str, wait: bool) -> Iterator[None]:
    """Holds a lock file, and removes it afterwards.

    Raises:
        TimeoutError: If another process holds it and `wait` is false.
    """
    # A soft lock would outlive a holder that was killed.
    lock = FileLock(path, blocking=wait, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        with suppress(OSError):
            os.remove(path)
        reason = "This file system has no locks (Lustre needs the 'flock' mount option)"
        raise OSError(error.errno, reason, path) from None
    try:
        yield
    finally:
        with suppress(OSError):  # filelock lets nobody keep a lock on a file that was removed
            os.remove(path)
        lock.release()


DIGEST = re.compile(rb"(ends-|gzip-)?xxh128:[0-9a-f]{32}")
"""The content of a remembered hash."""

_KEY = "[0-9a-f]{32}"
_DRAFT = rf"\.{_KEY}\.draft"
_OWN_FILES = {
    "hashes": rf"{_KEY}|{_DRAFT}",
    "genomes": rf"{_KEY}\.lock|{_KEY}/(genome\.(fa|fai|npz)|sketch(-\d+)+\.seeds|{_DRAFT})",
    "tracks": (
        rf"{_KEY}/({_KEY}\.(json|lock)|{_KEY}-\d+\.f(16|32)|{_DRAFT})"
        rf"|{_KEY}\.lock|drafts/{_KEY}/{_DRAFT}"
    ),
    "models": rf"{_KEY}/(saved_model\.pb|(variables|assets)/[^/]+|{_DRAFT})",
    "prepared": rf"{_KEY}\.(copy|index|rows|sum|lock)|({_KEY}/)?{_DRAFT}",
    "indexes": rf"{_KEY}\.(index|lock)|{_DRAFT}",
}
"""What genobeam writes in each part. The folders may hold a user's own files too."""
PARTS = tuple(_OWN_FILES)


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
    """The bytes that `clear` would free in each part."""
    return {part: sum(file.stat().st_size for file in own_files(part)) for part in PARTS}


def clear() -> None:
    """Deletes the files that genobeam wrote, and the folders that this leaves empty."""
    for folder in Path(path("tracks", "drafts")).glob("*"):
        if re.fullmatch(_KEY, folder.name):
            _remove_while_empty(folder)
    for part in PARTS:
        remove(list(own_files(part)))


def remove(files: list[Path]) -> None:
    """Deletes files of the cache, and the folders that this leaves empty."""
    for file in files:
        file.unlink(missing_ok=True)
        _remove_while_empty(file.parent)


def _remove_while_empty(folder: Path) -> None:
    with suppress(OSError):  # a folder that holds anything stays, and so do those above it
        while folder != Path(root()):
            folder.rmdir()
            folder = folder.parent


def own_files(part: str) -> Iterator[Path]:
    """The files that genobeam wrote in a part of the cache."""
    top = Path(path(part))
    for folder, subfolders, names in os.walk(top):
        if Path(folder) == top:  # a user's folders may be vast, and are not entered
            subfolders[:] = [name for name in subfolders if re.fullmatch(f"{_KEY}|drafts", name)]
        for file in (Path(folder, name) for name in names):
            is_named_so = re.fullmatch(_OWN_FILES[part], file.relative_to(top).as_posix())
            if is_named_so and not file.is_symlink() and not _is_lookalike(file):
                yield file


def _is_lookalike(file: Path) -> bool:
    """Other programs name files and folders by MD5 sums, which look like keys."""
    if re.fullmatch(_KEY, file.name):
        return not DIGEST.fullmatch(storage.read(str(file), 0, 100))
    return file.name in ("genome.fa", "genome.fai") and not file.with_name("genome.npz").exists()
