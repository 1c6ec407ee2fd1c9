"""Files that are made from a track once, and kept in the cache: a copy, an index, or its rows."""

from collections.abc import Callable
from typing import BinaryIO

from genobeam import storage
from genobeam.inputs.files import InputFile
from genobeam.storage import cache
from genobeam.storage.locks import locked

_CACHE_VERSION = 1


def prepared(file: InputFile, suffix: str, make: Callable[[BinaryIO], None], *how: object) -> str:
    """The path of what `make` writes. Of several processes that ask, one makes it.

    Args:
        file: The track that it is made from.
        suffix: One that the cache knows for its own.
        make: Writes it into an open file, which has a name.
        how: Whatever else its content depends on.
    """
    stem = cache.path("prepared", cache.key(_CACHE_VERSION, file.digest, suffix, *how))
    path = f"{stem}.{suffix}"
    if storage.exists(path):
        return path
    with locked(f"{stem}.lock", wait=True):
        if not storage.exists(path):
            with storage.publish(path) as draft:
                make(draft)
                file.check_unchanged()
    return path
