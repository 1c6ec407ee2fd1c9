"""Keeps what is made from a track in the cache, and keeps the cache to a size.

Validation goes round all the tracks again and again, so a cache that holds only some of them
would never be hit. To keep memory flat, values wait in a nameless temporary file, and their arrays
are mapped from it. The file lasts as long as the genome's `Contigs`.

A build holds a lock file in the folder that it uses, and such a folder is never trimmed.
"""

import mmap
import pickle
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeVar, cast

from genobeam import storage
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.storage import cache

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

    def write(folder: str) -> None:
        with open(storage.join(folder, suffix), "wb") as draft:
            make(draft)

    return storage.join(file.cached("prepared", (suffix, how), write), suffix)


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


@contextmanager
def in_use(folder: str) -> Iterator[None]:
    """Protects a build's folder for the block. If that ends well, the cache is then trimmed."""
    with cache.in_use():
        cache.keep(folder)
        yield
    cache.trim()


def trim(room_for: int = 0) -> None:
    cache.trim(room_for)
