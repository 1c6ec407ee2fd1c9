"""Keeps the binned tracks in the cache to a size, least recently used first.

A build holds a lock file in the folder that it uses, and such a folder is never trimmed.
"""

import os
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from genobeam.errors import InputError, quote
from genobeam.storage import cache
from genobeam.storage.locks import locked
from genobeam.tracks.formats.prepared import clear_drafts

_VARIABLE = "GENOBEAM_CACHE_GB"
_DEFAULT_GB = 50


@contextmanager
def in_use(folder: str) -> Iterator[None]:
    """Protects a build's folder for the block. If that ends well, the cache is then trimmed."""
    with ExitStack() as stack:
        # Where the cache cannot be written or locked, nobody can trim it either.
        with suppress(OSError), _one_at_a_time():
            os.makedirs(folder, exist_ok=True)
            stack.enter_context(locked(os.path.join(folder, f"{uuid.uuid4().hex}.lock"), wait=True))
        yield
    trim()


def trim(room_for: int = 0) -> None:
    """Deletes binned tracks until this many more bytes would fit, or only those in use are left."""
    limit = _limit() - room_for
    clear_drafts()
    with suppress(OSError), _one_at_a_time():
        _trim(limit)


def _limit() -> float:
    stated = os.environ.get(_VARIABLE) or str(_DEFAULT_GB)
    with suppress(ValueError):
        if float(stated) >= 0:
            return float(stated) * 1e9
    raise InputError(f"{_VARIABLE} is {quote(stated)}. Give a number of gigabytes, such as 200.")


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    """So that no build starts to use a folder between its check and its removal."""
    with locked(cache.path("tracks", f"{cache.key('trimming')}.lock"), wait=True):
        yield


def _trim(limit: float) -> None:
    top = Path(cache.path("tracks"))
    folders: dict[Path, dict[Path, int]] = defaultdict(dict)
    for file in cache.own_files("tracks"):
        if file.parent.parent == top:
            with suppress(FileNotFoundError):  # a running build's files come and go
                folders[file.parent][file] = file.stat().st_size
    total = sum(sum(sizes.values()) for sizes in folders.values())
    # Each build adds and removes its lock file, which sets the folder's time.
    for folder in sorted(folders, key=lambda folder: folder.stat().st_mtime_ns):
        if total > limit and not any(map(_is_held, folder.glob("*.lock"))):
            total -= sum(folders[folder].values())
            cache.remove(list(folders[folder]))


def _is_held(lock: Path) -> bool:
    try:
        with locked(str(lock), wait=False):
            return False
    except TimeoutError:
        return True
