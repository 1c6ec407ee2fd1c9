"""Keeps what is made from a track in the cache, and keeps the cache to a size.

Validation goes round all the tracks again and again, so a cache that holds only some of them
would never be hit. To keep memory flat, values wait in a nameless temporary file, and their arrays
are mapped from it. The file lasts as long as the genome's `Contigs`.

A build holds a lock file in the folder that it uses, and such a folder is never trimmed.
"""

import mmap
import os
import pickle
import tempfile
import threading
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from genobeam import storage
from genobeam.errors import InputError, quote
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile, identify
from genobeam.storage import cache
from genobeam.storage.cache import locked

_CACHE_VERSION = 2


def prepared(
    file: InputFile,
    suffix: str,
    make: Callable[[BinaryIO], None],
    *how: object,
    has_checksums: bool = False,
) -> str:
    """Returns the path of what `make` writes, and makes it if it is missing or damaged.

    Of several processes that ask, one makes it.

    Args:
        file: The track that it is made from.
        suffix: One that the cache knows for its own.
        make: Writes it into an open file, which has a name.
        how: Whatever else its content depends on.
        has_checksums: Its reader sees any damage, so its hash is not kept.
    """
    stem = cache.path("prepared", cache.key(_CACHE_VERSION, file.digest, suffix, *how))
    path = f"{stem}.{suffix}"

    def digest() -> bytes:
        try:
            return identify(path).digest.encode()
        except InputError:
            os.stat(path)
            return b""

    def is_sound() -> bool:
        with suppress(FileNotFoundError):
            return storage.exists(path) and (
                has_checksums or storage.read(f"{stem}.sum") == digest()
            )
        return False

    if not is_sound():
        clear_drafts()
        with locked(f"{stem}.lock", wait=True):
            if not is_sound():
                with storage.publish(path, drafts=stem) as draft, file.held_still():
                    make(draft)
                if not has_checksums:
                    storage.write(f"{stem}.sum", digest(), drafts=stem)
                with suppress(OSError):
                    os.rmdir(stem)
    return path


def clear_drafts() -> None:
    """Deletes the unfinished files of runs that were killed while they prepared a track."""
    top = Path(cache.path("prepared"))
    for draft in list(cache.own_files("prepared")):
        if draft.parent != top:
            # TimeoutError, which says that its run is alive, is an OSError.
            with suppress(OSError), locked(f"{draft.parent}.lock", wait=False):
                cache.remove([draft])


T = TypeVar("T")

_ALIGNMENT = 64
_SMALL_BYTES = 1 << 14
"""An array this small stays in memory."""


class _Memo:
    def __init__(self) -> None:
        self.locks: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)
        self._file: Any = None
        self._entries: dict[Hashable, tuple[bytes, list[slice]]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def put(self, key: Hashable, value: object) -> None:
        places: list[slice] = []

        def stays(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes <= _SMALL_BYTES:
                return True
            places.append(self._write(buffer.raw()))
            return False

        self._entries[key] = pickle.dumps(value, 5, buffer_callback=stays), places

    def get(self, key: Hashable) -> Any:
        pickled, places = self._entries[key]
        if not places:
            return pickle.loads(pickled)
        mapped = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        return pickle.loads(pickled, buffers=[mapped[place] for place in places])

    def _write(self, data: memoryview) -> slice:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="genobeam-")  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            start = self._file.tell()
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            error.filename = tempfile.gettempdir()
            raise
        return slice(start, start + data.nbytes)


_memos: weakref.WeakKeyDictionary[Contigs, _Memo] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def remembered(contigs: Contigs, key: Hashable, make: Callable[[], T]) -> T:
    """What `make` gave the first time. Its arrays must not be changed."""
    with _lock:
        memo = _memos.setdefault(contigs, _Memo())
        making = memo.locks[key]
    with making:  # threads that ask together wait for the first
        if key not in memo:
            value = make()
            with _lock:
                memo.put(key, value)
    return cast(T, memo.get(key))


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
