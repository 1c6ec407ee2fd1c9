"""Files that are made from a track once, and kept in the cache: a copy, an index, or its rows."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from genobeam import storage
from genobeam.errors import InputError
from genobeam.inputs.files import InputFile, identify
from genobeam.storage import cache
from genobeam.storage.locks import locked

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
